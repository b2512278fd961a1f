// C bindings for the libtorch functions that tch does not wrap. Each returns null on success, or an error
// message that is valid until the next error on the same thread.

#include <ATen/Context.h>
#include <ATen/ops/convolution_backward.h>

#include <dlfcn.h>

#include <cstdlib>
#include <string>

#ifdef WITH_CUDA
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAFunctions.h>
#define CALL_CUDA(...) catch_exceptions([&] { __VA_ARGS__; })

struct Graph {
  at::cuda::CUDAGraph *cuda_graph = new at::cuda::CUDAGraph;
  c10::cuda::MempoolId_t pool;

  ~Graph() { delete cuda_graph; }

  void end_capture() {
    try {
      cuda_graph->capture_end();
    } catch (...) {
      // Leaks the graph: after a failed capture, libtorch's allocators may still reference it.
      cuda_graph = nullptr;
      end_pool_if_open([&] { c10::cuda::CUDACachingAllocator::endAllocateToPool(c10::cuda::current_device(), pool); });
      end_pool_if_open([&] { at::getHostAllocator(at::kCUDA)->end_allocate_to_pool(pool); });
      throw;
    }
  }

  // An allocator throws if `capture_end` had already ended its pool.
  template <class Cleanup> static void end_pool_if_open(Cleanup cleanup) {
    try {
      cleanup();
    } catch (const c10::Error &) {
    }
  }
};
#else
#define CALL_CUDA(...) "this libtorch was built without CUDA; install the default torch 2.11.0 wheel"
struct Graph;
#endif

namespace {

template <class Operation> const char *catch_exceptions(Operation operation) {
  thread_local std::string message;
  try {
    operation();
    return nullptr;
  } catch (const std::exception &error) {
    return (message = error.what()).c_str();
  }
}

// Runs before `main`, when no other thread reads the environment. Values that the user set take precedence.
__attribute__((constructor)) void set_library_defaults() {
  // Up to 24 streams would share the driver's default 8 hardware queues.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", false);
  // cuBLAS allocates a workspace for each pair of thread and stream: 1 MiB, where Hopper's default is 32 MiB.
  setenv("CUBLAS_WORKSPACE_CONFIG", ":1024:1", false);
  // LAPACK calls of the statistics bind to libtorch's MKL, to which OpenBLAS's thread limit does not apply.
  setenv("MKL_NUM_THREADS", "1", false);
}

} // namespace

extern "C" {

const char *mcctl_initialize_cuda() {
  return catch_exceptions([] {
    // cuDNN compiles some kernels, and the wheel's NVRTC finds this library only if it is loaded.
    if (Dl_info library_info; dladdr(dlsym(RTLD_DEFAULT, "cudaMalloc"), &library_info)) {
      std::string path = library_info.dli_fname;
      dlopen((path.substr(0, path.rfind('/')) + "/libnvrtc-builtins.so.13.0").c_str(), RTLD_LAZY);
    }
    at::globalContext().setAllowTF32CuDNN(false);
    at::globalContext().setAllowTF32CuBLAS(false);
    at::globalContext().setDeterministicCuDNN(true);
  });
}

// Computes the kernel gradient and, if `needs_input_gradient`, the input gradient of a 3x3 convolution with padding 1.
const char *mcctl_convolution_backward(const at::Tensor *gradient, const at::Tensor *input, const at::Tensor *kernel,
                                       bool needs_input_gradient, at::Tensor **gradients) {
  return catch_exceptions([&] {
    auto results = at::convolution_backward(*gradient, *input, *kernel, {}, {1, 1}, {1, 1}, {1, 1}, false, {0, 0}, 1,
                                            {needs_input_gradient, true, false});
    gradients[0] = new at::Tensor(std::get<1>(results));
    gradients[1] = new at::Tensor(std::get<0>(results));
  });
}

const char *mcctl_set_stream([[maybe_unused]] int device, [[maybe_unused]] void *stream) {
  return CALL_CUDA(at::globalContext().lazyInitDevice(c10::DeviceType::CUDA); c10::cuda::set_device(device);
                   c10::cuda::setCurrentCUDAStream(c10::cuda::getStreamFromExternal((cudaStream_t)stream, device)));
}

const char *mcctl_empty_cache() { return CALL_CUDA(c10::cuda::CUDACachingAllocator::emptyCache()); }

// Begins a capture, reusing the memory pool of `previous_graph` unless that is null.
const char *mcctl_begin_graph([[maybe_unused]] Graph **graph, [[maybe_unused]] const Graph *previous_graph) {
  return CALL_CUDA(*graph = new Graph;
                   (*graph)->pool = previous_graph ? previous_graph->pool : at::cuda::graph_pool_handle();
                   (*graph)->cuda_graph->capture_begin((*graph)->pool, cudaStreamCaptureModeThreadLocal));
}

const char *mcctl_end_graph([[maybe_unused]] Graph *graph) { return CALL_CUDA(graph->end_capture()); }

const char *mcctl_replay_graph([[maybe_unused]] Graph *graph) { return CALL_CUDA(graph->cuda_graph->replay()); }

const char *mcctl_delete_graph([[maybe_unused]] Graph *graph) { return CALL_CUDA(delete graph); }
}
