// Batch norm statistics for training, and the backward pass of the epilogue.

// One block of the network, in one training step.
struct NormArguments {
  // Its scale and shift are rows of `coefficients`. Its `output` receives the gradient of its `input`.
  EpilogueArguments epilogue;
  // The gradient of the forward pass's output.
  const void *output_gradient;
  const float *gamma, *beta;
  float *running_mean, *running_variance, *bias_gradient, *gamma_gradient, *beta_gradient;
  // [coefficient, channel] and [partition, sum, channel].
  float *coefficients, *partial_sums;
  u32 partition_count;
  // `gain` is dropout's scale factor, 1 / (1 - rate).
  float gain, epsilon, momentum;
};

enum Coefficient { SCALE, SHIFT, MEAN, INVERSE_STD, ACTIVE_COUNT, SLOPE, OFFSET };

// A REDUCTION computes three sums per channel in a deterministic order. Each lane accumulates eight channels
// over rows `stride` apart, and `finalize` receives each channel's totals over the lanes of a partition.
enum : u32 { LANE_COUNT = 32, BLOCK_CHANNELS = 64 };
typedef float Sums[3][8];

#ifdef __CUDACC_RTC__
#define REDUCTION(name, accumulate, finalize)                                                             \
  extern "C" __global__ __launch_bounds__(256, 2) void name(NormArguments args, u32 width) {              \
    __shared__ float shared_sums[3][LANE_COUNT][BLOCK_CHANNELS];                                          \
    u32 lane = threadIdx.x / 8, group = threadIdx.x % 8 * 8, first_channel = blockIdx.x * BLOCK_CHANNELS; \
    Sums sums = {};                                                                                       \
    if (first_channel + group < width)                                                                    \
      CALL_SPECIALIZED(accumulate, args.epilogue, (first_channel + group), args, first_channel + group,   \
                       blockIdx.y * LANE_COUNT + lane, gridDim.y * LANE_COUNT, sums);                     \
    UNROLL for (u32 i = 0; i < 24; i++)                                                                   \
      shared_sums[i / 8][lane][group + i % 8] = sums[i / 8][i % 8];                                       \
    __syncthreads();                                                                                      \
    if (threadIdx.x >= BLOCK_CHANNELS || first_channel + threadIdx.x >= width) return;                    \
    double totals[3] = {};                                                                                \
    UNROLL for (u32 i = 0; i < 3 * LANE_COUNT; i++)                                                       \
      totals[i % 3] += shared_sums[i % 3][i / 3][threadIdx.x];                                            \
    finalize(args, first_channel + threadIdx.x, blockIdx.y, totals);                                      \
  }
#else
#define REDUCTION(name, accumulate, finalize)                                                  \
  extern "C" void mcctl_##name(const NormArguments *args, u32 width, u32 partition_count) {    \
    for (u32 partition = 0; partition < partition_count; partition++)                          \
      for (u32 first_channel = 0; first_channel < width; first_channel += 8) {                 \
        double totals[8][3] = {};                                                              \
        for (u32 lane = 0; lane < LANE_COUNT; lane++) {                                        \
          Sums sums = {};                                                                      \
          CALL_SPECIALIZED(accumulate, args->epilogue, first_channel, *args, first_channel,    \
                           partition * LANE_COUNT + lane, partition_count * LANE_COUNT, sums); \
          for (u32 i = 0; i < 24; i++) totals[i % 8][i / 8] += sums[i / 8][i % 8];             \
        }                                                                                      \
        for (u32 i = 0; i < 8 && first_channel + i < width; i++)                               \
          finalize(*args, first_channel + i, partition, totals[i]);                            \
      }                                                                                        \
  }
#endif

INLINE u32 count_input_pixels(const EpilogueArguments &args) {
  return args.row_count * args.input_height * args.input_width;
}

INLINE float *get_coefficients(const NormArguments &args, Coefficient coefficient) {
  return args.coefficients + coefficient * args.epilogue.channel_count;
}

INLINE void store_partial_sums(const NormArguments &args, u32 channel, u32 partition, const double *totals) {
  UNROLL for (u32 sum_index = 0; sum_index < 3; sum_index++)
    args.partial_sums[(partition * 3 + sum_index) * args.epilogue.channel_count + channel] = totals[sum_index];
}

INLINE void accumulate_partial_sums(Specialization variant, const NormArguments &args, u32 channel, u32 lane,
                                    u32 stride, Sums sums) {
  for (u32 partition = lane; partition < args.partition_count; partition += stride) {
    float values[8];
    UNROLL for (u32 sum_index = 0; sum_index < 3; sum_index++) {
      load_f32_channels(args.partial_sums, (partition * 3 + sum_index) * args.epilogue.channel_count + channel,
                        variant.group, values);
      UNROLL for (u32 i = 0; i < 8; i++)
        sums[sum_index][i] += values[i];
    }
  }
}

INLINE void accumulate_moments(Specialization variant, const NormArguments &args, u32 channel, u32 lane, u32 stride,
                               Sums sums) {
  NormParameters norm;
  load_f32_channels(args.epilogue.bias, channel, variant.group, norm.bias);
  // Four pixels at a time, so that their loads are in flight together.
  for (u32 pixel = lane, pixel_count = count_input_pixels(args.epilogue); pixel < pixel_count; pixel += 4 * stride) {
    UNROLL for (u32 unroll_index = 0; unroll_index < 4; unroll_index++) {
      bool is_in_bounds = pixel + unroll_index * stride < pixel_count;
      float values[8];
      load_channels(args.epilogue.input,
                    (u64)(is_in_bounds ? pixel + unroll_index * stride : pixel) * args.epilogue.channel_count + channel,
                    variant.group, values);
      UNROLL for (u32 i = 0; i < 8; i++) {
        float value = is_in_bounds ? compute_activation(norm, values, i) : 0;
        sums[0][i] += value, sums[1][i] += value * value, sums[2][i] += value > 0;
      }
    }
  }
}
REDUCTION(moments, accumulate_moments, store_partial_sums)

INLINE void finalize_moments(const NormArguments &args, u32 channel, u32, const double *totals) {
  double pixel_count = count_input_pixels(args.epilogue), mean = totals[0] / pixel_count;
  float variance = max_propagate_nan(totals[1] / pixel_count - mean * mean, 0),
        inverse_std = 1 / sqrtf(variance + args.epsilon);
  float scale = args.gain * args.gamma[channel] * inverse_std;
  get_coefficients(args, SCALE)[channel] = scale;
  get_coefficients(args, SHIFT)[channel] = args.gain * args.beta[channel] - scale * mean;
  get_coefficients(args, MEAN)[channel] = mean;
  get_coefficients(args, INVERSE_STD)[channel] = inverse_std;
  get_coefficients(args, ACTIVE_COUNT)[channel] = totals[2];
  args.running_mean[channel] += args.momentum * (mean - args.running_mean[channel]);
  args.running_variance[channel] +=
      args.momentum * (variance * pixel_count / (pixel_count - 1) - args.running_variance[channel]);
}
REDUCTION(norm_coefficients, accumulate_partial_sums, finalize_moments)

// Loads the gradient of eight channels of an output pixel, and backpropagates it through the noise.
INLINE void load_gradient(Specialization variant, const NormArguments &args, u32 image, u32 pixel, u32 channel,
                          float *gradient) {
  load_channels(args.output_gradient,
                ((u64)image * args.epilogue.height * args.epilogue.width + pixel) * args.epilogue.channel_count +
                    channel,
                variant.group, gradient);
  apply_noise(args.epilogue, image, pixel, channel, gradient);
}

// Returns the index of the element that max pooling selected; on a tie, the lowest index.
INLINE u32 find_pool_argmax(const NormParameters &norm, const float (*pool_values)[8], u32 pool_size, u32 i) {
  u32 argmax = 0;
  float max_value = compute_normalized(norm, pool_values[0], i);
  FOR_EACH_POOL_ELEMENT (element, pool_size) {
    float value = compute_normalized(norm, pool_values[element], i);
    if (value > max_value) argmax = element, max_value = value;
  }
  return argmax;
}

INLINE void accumulate_gradients(Specialization variant, const NormArguments &args, u32 channel, u32 lane, u32 stride,
                                 Sums sums) {
  const EpilogueArguments &epilogue = args.epilogue;
  const NormParameters norm = load_norm_parameters(epilogue, channel, variant.group);
  float mean[8], gradient[8], pool_values[4][8];
  load_f32_channels(get_coefficients(args, MEAN), channel, variant.group, mean);
  for (u32 pixel_index = lane, pixel_count = epilogue.height * epilogue.width;
       pixel_index < epilogue.row_count * pixel_count; pixel_index += stride) {
    u32 image = pixel_index / pixel_count, pixel = pixel_index % pixel_count;
    FOR_EACH_POOL_ELEMENT (element, variant.pool_size) {
      load_channels(epilogue.input,
                    get_input_offset(epilogue, image, pixel / epilogue.width, pixel % epilogue.width, element, channel),
                    variant.group, pool_values[element]);
    }
    load_gradient(variant, args, image, pixel, channel, gradient);
    UNROLL for (u32 i = 0; i < 8; i++) {
      u32 argmax = find_pool_argmax(norm, pool_values, variant.pool_size, i);
      float value = 0;
      FOR_EACH_POOL_ELEMENT (element, variant.pool_size)
        value = element == argmax ? compute_activation(norm, pool_values[element], i) : value;
      sums[0][i] += gradient[i], sums[1][i] += gradient[i] * (value - mean[i]),
          sums[2][i] += value > 0 ? gradient[i] : 0;
    }
  }
}
REDUCTION(gradient_sums, accumulate_gradients, store_partial_sums)

// An active unit's gradient is scale * output gradient + slope * activation + offset.
// The bias gradient is its sum over all active units.
INLINE void finalize_gradients(const NormArguments &args, u32 channel, u32, const double *totals) {
  double pixel_count = count_input_pixels(args.epilogue), scale = get_coefficients(args, SCALE)[channel],
         mean = get_coefficients(args, MEAN)[channel];
  double inverse_std = get_coefficients(args, INVERSE_STD)[channel];
  double slope = -scale * inverse_std * inverse_std * totals[1] / pixel_count,
         offset = -scale * totals[0] / pixel_count - slope * mean;
  get_coefficients(args, SLOPE)[channel] = slope;
  get_coefficients(args, OFFSET)[channel] = offset;
  args.bias_gradient[channel] =
      scale * totals[2] + slope * mean * pixel_count + offset * get_coefficients(args, ACTIVE_COUNT)[channel];
  args.gamma_gradient[channel] = args.gain * inverse_std * totals[1];
  args.beta_gradient[channel] = args.gain * totals[0];
}
REDUCTION(norm_gradients, accumulate_partial_sums, finalize_gradients)

// The last row and column of an odd-sized map are in no pooling window, but they affect the batch statistics.
INLINE void backpropagate_rows(Specialization variant, const NormArguments &args, u32 window_index, u32 channel, u32 y,
                               u32 stride) {
  const EpilogueArguments &epilogue = args.epilogue;
  const NormParameters norm = load_norm_parameters(epilogue, channel, variant.group);
  const u32 column_count = (epilogue.input_width + variant.pool_size - 1) / variant.pool_size,
            row = window_index / column_count, column = window_index % column_count;
  auto is_in_bounds = [&](u32 element) {
    return row * variant.pool_size + element / 2 < epilogue.input_height &&
           column * variant.pool_size + element % 2 < epilogue.input_width;
  };
  float slope[8], offset[8], gradient[8] = {}, pool_values[4][8];
  load_f32_channels(get_coefficients(args, SLOPE), channel, variant.group, slope);
  load_f32_channels(get_coefficients(args, OFFSET), channel, variant.group, offset);
  for (u32 image = y; image < epilogue.row_count; image += stride) {
    FOR_EACH_POOL_ELEMENT (element, variant.pool_size) {
      load_channels(epilogue.input,
                    get_input_offset(epilogue, image, row, column, is_in_bounds(element) ? element : 0, channel),
                    variant.group, pool_values[element]);
    }
    if (row < epilogue.height && column < epilogue.width)
      load_gradient(variant, args, image, row * epilogue.width + column, channel, gradient);
    UNROLL for (u32 i = 0; i < 8; i++) {
      u32 argmax = find_pool_argmax(norm, pool_values, variant.pool_size, i);
      FOR_EACH_POOL_ELEMENT (element, variant.pool_size) {
        float value = compute_activation(norm, pool_values[element], i),
              direct_gradient = element == argmax ? norm.scale[i] * gradient[i] : 0;
        pool_values[element][i] = value <= 0 ? 0 : direct_gradient + slope[i] * value + offset[i];
      }
    }
    FOR_EACH_POOL_ELEMENT (element, variant.pool_size) {
      if (is_in_bounds(element))
        store_channels(epilogue.output, get_input_offset(epilogue, image, row, column, element, channel), variant.group,
                       pool_values[element]);
    }
  }
}

INLINE void norm_backward_thread(const NormArguments &args, u32 x, u32 y, u32 stride) {
  u32 group_count = (args.epilogue.channel_count + 7) / 8, channel = x % group_count * 8;
  CALL_SPECIALIZED(backpropagate_rows, args.epilogue, channel, args, x / group_count, channel, y, stride);
}
KERNEL(norm_backward, NormArguments, 2)
