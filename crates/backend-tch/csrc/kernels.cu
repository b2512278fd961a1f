// The fused kernels. NVRTC compiles them for GPUs, and the host compiler for the simulated GPU.
// Each arguments struct must match the layout of the `#[repr(C)]` struct of the same name in src/kernels.

#include "common.cu"
#include "epilogue.cu"

#include "convolve.cu"
#include "norm.cu"

// L2 regularization and the Adam update. `step_size_and_epsilon` is in device memory, so that it can change
// between replays of a CUDA graph.
struct AdamArguments {
  float *weights, *first_moment, *second_moment;
  const float *gradient, *step_size_and_epsilon;
  u32 decayed_count;
  float decay, first_moment_rate, second_moment_rate;
};

INLINE void adam_thread(const AdamArguments &args, u32 x, u32, u32) {
  float weight = args.weights[x], gradient = args.gradient[x] + (x < args.decayed_count ? args.decay * weight : 0);
  float first_moment = args.first_moment[x] + args.first_moment_rate * (gradient - args.first_moment[x]);
  float second_moment = args.second_moment[x] + args.second_moment_rate * (gradient * gradient - args.second_moment[x]);
  args.first_moment[x] = first_moment;
  args.second_moment[x] = second_moment;
  args.weights[x] =
      weight - args.step_size_and_epsilon[0] * first_moment / (sqrtf(second_moment) + args.step_size_and_epsilon[1]);
}
KERNEL(adam, AdamArguments, 4)
