// A 3x3 convolution in bf16 on Hopper's tensor cores, fused with its epilogue.
//
// A block of 128 threads computes one tile at a time: 64 channels of 4x4 pixels of 16 images. Images are the
// rows of the matrix product, so each filter tap reads the same tile layout at another address, for any map size.

struct ConvolveArguments {
  // Its `input` and zero padding are unused. If its `output` is null, only `preactivations` is written.
  EpilogueArguments epilogue;
  const u16 *input;
  // [64 outputs, 32 inputs, tap, 16 inputs, thread], in the register layout of wgmma.
  const Vector128 *weights;
  u16 *preactivations;
  u32 input_channel_count, input_height, input_width, pad_rows, pad_columns;
  // The window of the feature map that is written to `preactivations`.
  u32 window_row, window_column, window_height, window_width;
};

enum : u32 {
  TILE_SIZE = 4,
  TILE_IMAGE_COUNT = 16,
  TILE_OUTPUT_CHANNEL_COUNT = 64,
  TILE_INPUT_CHANNEL_COUNT = 32,
  THREAD_COUNT = 128,
  TILE_VECTOR_COUNT = TILE_SIZE * TILE_SIZE * THREAD_COUNT
};

struct Tile {
  u32 channel, row, column;
};

INLINE Tile get_tile(const EpilogueArguments &args, u32 x) {
  u32 channel_tile_count = args.channel_count / TILE_OUTPUT_CHANNEL_COUNT,
      column_tile_count = (args.input_width + TILE_SIZE - 1) / TILE_SIZE;
  return {x % channel_tile_count * TILE_OUTPUT_CHANNEL_COUNT, x / channel_tile_count / column_tile_count * TILE_SIZE,
          x / channel_tile_count % column_tile_count * TILE_SIZE};
}

// Returns the offset of eight channels in a tile. The XOR swizzle avoids shared memory bank conflicts.
INLINE u32 get_tile_offset(u32 pixel, u32 image, u32 group) {
  return (pixel * TILE_IMAGE_COUNT + image) * 8 + (group ^ image % 8);
}

template <u32 POOL_SIZE>
INLINE void apply_epilogue_to_tile(const EpilogueArguments &args, Tile tile, const Vector128 *preactivations, u32 image,
                                   u32 group) {
  const u32 POOLED_SIZE = TILE_SIZE / POOL_SIZE, channel = tile.channel + group * 8;
  const ChannelGroup full_group = {8, true, true};
  const NormParameters norm = load_norm_parameters(args, channel, full_group);
  // Before the start of the crop these unsigned values wrap around, and so fail the bounds checks.
  const u32 top = tile.row / POOL_SIZE - args.crop_row, left = tile.column / POOL_SIZE - args.crop_column;
  const u64 first_pixel = ((long long)image * args.height + (int)top) * args.width + (int)left;
  const u8 *bits = get_mask_byte(args, first_pixel, channel);
  u16 *destination = (u16 *)args.output + first_pixel * args.channel_count + channel;
  u32 keep_bits[POOLED_SIZE * POOLED_SIZE];
  UNROLL for (u32 pooled_pixel = 0; pooled_pixel < POOLED_SIZE * POOLED_SIZE; pooled_pixel++) {
    u32 row = pooled_pixel / POOLED_SIZE, column = pooled_pixel % POOLED_SIZE;
    bool is_masked = (args.mask_words != 0) & (top + row < args.height) & (left + column < args.width);
    keep_bits[pooled_pixel] = is_masked ? bits[(row * args.width + column) * (args.channel_count / 8)] : 0xFF;
  }
  UNROLL for (u32 pooled_pixel = 0; pooled_pixel < POOLED_SIZE * POOLED_SIZE; pooled_pixel++) {
    u32 row = pooled_pixel / POOLED_SIZE, column = pooled_pixel % POOLED_SIZE;
    float values[8], output[8] = {};
    UNROLL for (u32 element = 0; element < POOL_SIZE * POOL_SIZE; element++) {
      u32 pixel = (row * POOL_SIZE + element / 2) * TILE_SIZE + column * POOL_SIZE + element % 2;
      load_channels(preactivations + get_tile_offset(pixel, image % TILE_IMAGE_COUNT, group), 0, full_group, values);
      accumulate_max_pool(norm, values, element == 0, output);
    }
    apply_dropout(keep_bits[pooled_pixel], output);
    if (top + row < args.height && left + column < args.width)
      store_channels(destination + (row * args.width + column) * args.channel_count, 0, full_group, output);
  }
}

INLINE void write_tile(const ConvolveArguments &args, Tile tile, const Vector128 *preactivations, u32 first_image,
                       u32 thread) {
  u32 image = first_image + thread / 8, group = thread % 8;
  if (image >= args.epilogue.row_count) return;
  if (args.epilogue.output && args.epilogue.pool_size == 1)
    apply_epilogue_to_tile<1>(args.epilogue, tile, preactivations, image, group);
  if (args.epilogue.output && args.epilogue.pool_size == 2)
    apply_epilogue_to_tile<2>(args.epilogue, tile, preactivations, image, group);
  for (u32 row_offset = 0; args.preactivations && row_offset < TILE_SIZE; row_offset++) {
    u32 row = tile.row + row_offset - args.window_row;
    if (row >= args.window_height) continue;
    UNROLL for (u32 column_offset = 0; column_offset < TILE_SIZE; column_offset++) {
      u32 column = tile.column + column_offset - args.window_column;
      u64 pixel_index = ((u64)image * args.window_height + row) * args.window_width + column;
      if (column < args.window_width)
        ((Vector128 *)(args.preactivations + pixel_index * args.epilogue.channel_count + tile.channel))[group] =
            preactivations[get_tile_offset(row_offset * TILE_SIZE + column_offset, thread / 8, group)];
    }
  }
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// A stage contains 32 channels of the 6x6 pixels that a tile reads. The two stages are double-buffered.
enum : u32 {
  HALO_SIZE = TILE_SIZE + 2,
  PIXEL_BYTES = TILE_IMAGE_COUNT * TILE_INPUT_CHANNEL_COUNT * 2,
  STAGE_BYTES = HALO_SIZE * HALO_SIZE * PIXEL_BYTES
};

#define EIGHT_OPERANDS(constraint, array)                                                                       \
  constraint(array[0]), constraint(array[1]), constraint(array[2]), constraint(array[3]), constraint(array[4]), \
      constraint(array[5]), constraint(array[6]), constraint(array[7])

// Adds [64 outputs, 16 inputs] times [16 inputs, 4 pixels of 16 images], the latter at `address`.
INLINE void multiply_accumulate(float (&accumulators)[32], const Vector128 &weights, u32 address) {
  // Eight rows of 64 bytes, swizzled, every 512 bytes.
  u64 descriptor = 2ull << 62 | 32ull << 32 | (1u << 16) + address;
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, "
      "%14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, {%32, %33, %34, %35}, "
      "%36, 1, 1, 1, 0;"
      : EIGHT_OPERANDS("+f", accumulators), EIGHT_OPERANDS("+f", (accumulators + 8)),
        EIGHT_OPERANDS("+f", (accumulators + 16)), EIGHT_OPERANDS("+f", (accumulators + 24))
      : "r"(weights.words[0]), "r"(weights.words[1]), "r"(weights.words[2]), "r"(weights.words[3]), "l"(descriptor));
}

// A compiler barrier on the accumulators, which wgmma writes asynchronously.
INLINE void fence_accumulators(float (&preactivations)[TILE_SIZE][32]) {
  UNROLL for (u32 i = 0; i < TILE_SIZE * 32; i++)
    asm volatile("" : "+f"(preactivations[i / 32][i % 32])::"memory");
}

// Each thread copies eight channels of one image at every second pixel. Out-of-bounds pixels are zero-filled.
INLINE void fill_stage(const ConvolveArguments &args, Tile tile, u32 stage, u32 first_image, u32 first_channel) {
  u32 group = threadIdx.x % 4, image = threadIdx.x / 4 % TILE_IMAGE_COUNT, pixel_parity = threadIdx.x / 64;
  u32 top = tile.row - args.pad_rows, left = tile.column - args.pad_columns + pixel_parity;
  long long pixel_index =
      ((long long)min(first_image + image, args.epilogue.row_count - 1) * args.input_height + (int)top) *
          args.input_width +
      (int)left;
  const u16 *source = args.input + pixel_index * args.input_channel_count + first_channel + group * 8;
  u32 destination = stage + pixel_parity * PIXEL_BYTES + image * 64 + (group ^ image / 2 % 4) * 16;
  UNROLL for (u32 pixel = 0; pixel < HALO_SIZE * HALO_SIZE; pixel += 2) {
    u32 row = pixel / HALO_SIZE, column = pixel % HALO_SIZE;
    u32 byte_count = top + row < args.input_height && left + column < args.input_width ? 16 : 0;
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(destination + pixel * PIXEL_BYTES),
                 "l"(source + (row * args.input_width + column) * args.input_channel_count), "r"(byte_count)
                 : "memory");
  }
}

INLINE void wait_for_stage() { asm volatile("cp.async.wait_all; fence.proxy.async.shared::cta;" ::: "memory"); }

// Prefetches one row of filter taps. The asm is volatile because the compiler would defer read-only loads.
INLINE void load_taps(Vector128 (&taps)[6], const Vector128 *source) {
  UNROLL for (u32 i = 0; i < 6; i++) {
    u32 *destination = taps[i].words;
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(destination[0]), "=r"(destination[1]), "=r"(destination[2]), "=r"(destination[3])
                 : "l"(source + i * THREAD_COUNT)
                 : "memory");
  }
}

// Transposes the accumulators' [channel, image] to the tile's [image, channel].
INLINE void store_accumulators(const float (&preactivations)[TILE_SIZE][32], u32 tile) {
  u32 lane = threadIdx.x % 32,
      destination = tile + 16 * get_tile_offset(0, lane / 16 * 8 + lane % 8, threadIdx.x / 32 * 2 + lane / 8 % 2);
  UNROLL for (u32 pixel = 0; pixel < TILE_SIZE * TILE_SIZE; pixel++) {
    const float *accumulators = preactivations[pixel / TILE_SIZE] + pixel % TILE_SIZE * 8;
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(destination +
                                                                                       pixel * THREAD_COUNT * 16),
        "r"(to_bf16_pair(accumulators[0], accumulators[1])), "r"(to_bf16_pair(accumulators[2], accumulators[3])),
        "r"(to_bf16_pair(accumulators[4], accumulators[5])), "r"(to_bf16_pair(accumulators[6], accumulators[7]))
        : "memory");
  }
}

// Two blocks share a multiprocessor, so that one's matrix products overlap the other's stores.
extern "C" __global__ __launch_bounds__(THREAD_COUNT, 2) void convolve(ConvolveArguments args, u32) {
  extern __shared__ __align__(1024) Vector128 shared[];
  const Tile tile = get_tile(args.epilogue, blockIdx.x);
  const u32 tile_address = __cvta_generic_to_shared(shared), stages = tile_address + TILE_VECTOR_COUNT * 16;
  const u32 image_stride = gridDim.y * TILE_IMAGE_COUNT, vectors_per_tap_row = 6 * THREAD_COUNT,
            vectors_per_slice = 3 * vectors_per_tap_row,
            slice_count = args.input_channel_count / TILE_INPUT_CHANNEL_COUNT;
  const Vector128 *weights =
      args.weights + tile.channel / TILE_OUTPUT_CHANNEL_COUNT * slice_count * vectors_per_slice + threadIdx.x;
  Vector128 taps[3][6];
  u32 stage_index = 0;
  fill_stage(args, tile, stages, blockIdx.y * TILE_IMAGE_COUNT, 0);
  load_taps(taps[0], weights);
  load_taps(taps[1], weights + vectors_per_tap_row);
  wait_for_stage();
  for (u32 image = blockIdx.y * TILE_IMAGE_COUNT; image < args.epilogue.row_count; image += image_stride) {
    float preactivations[TILE_SIZE][32] = {};
    fence_accumulators(preactivations);
    for (u32 slice = 0; slice < slice_count; slice++, stage_index ^= 1) {
      const u32 next_slice = slice + 1 < slice_count ? slice + 1 : 0,
                next_image = next_slice ? image : image + image_stride;
      const u32 stage = (stages + stage_index * STAGE_BYTES) / 16;
      __syncthreads();
      UNROLL for (u32 row_offset = 0; row_offset < 3; row_offset++) {
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        UNROLL for (u32 i = 0; i < 6 * TILE_SIZE; i++) {
          u32 row = i % TILE_SIZE, tap = i / TILE_SIZE;
          multiply_accumulate(preactivations[row], taps[row_offset][tap],
                              stage + (((row + row_offset) * HALO_SIZE + tap / 2) * PIXEL_BYTES + tap % 2 * 32) / 16);
        }
        // Waits for the previous row of taps, whose registers can then be reused.
        asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
        if (row_offset == 2) wait_for_stage();
        load_taps(taps[(row_offset + 2) % 3], weights + (row_offset ? next_slice : slice) * vectors_per_slice +
                                                  (row_offset + 2) % 3 * vectors_per_tap_row);
        if (row_offset == 0) __syncthreads();
        if (row_offset == 0 && next_image < args.epilogue.row_count)
          fill_stage(args, tile, stages + (stage_index ^ 1) * STAGE_BYTES, next_image,
                     next_slice * TILE_INPUT_CHANNEL_COUNT);
      }
    }
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    fence_accumulators(preactivations);
    store_accumulators(preactivations, tile_address);
    __syncthreads();
    write_tile(args, tile, shared, image, threadIdx.x);
  }
}

#elif !defined(__CUDACC_RTC__)

// The host implementation: scalar loops over the same tiles and packed weights.
extern "C" void mcctl_convolve(const ConvolveArguments *arguments, u32 tile_count, u32) {
  const ConvolveArguments &args = *arguments;
  const u32 values_per_slice = 9 * TILE_INPUT_CHANNEL_COUNT * TILE_OUTPUT_CHANNEL_COUNT,
            slice_count = args.input_channel_count / TILE_INPUT_CHANNEL_COUNT;
  for (u32 x = 0; x < tile_count; x++)
    for (u32 first_image = 0; first_image < args.epilogue.row_count; first_image += TILE_IMAGE_COUNT) {
      const Tile tile = get_tile(args.epilogue, x);
      float preactivations[TILE_SIZE * TILE_SIZE * TILE_IMAGE_COUNT][TILE_OUTPUT_CHANNEL_COUNT] = {},
                                                   weights[9][TILE_INPUT_CHANNEL_COUNT][TILE_OUTPUT_CHANNEL_COUNT];
      for (u32 slice = 0; slice < slice_count; slice++) {
        const u16 *packed =
            (const u16 *)args.weights +
            (tile.channel / TILE_OUTPUT_CHANNEL_COUNT * slice_count + slice) * values_per_slice;
        for (u32 offset = 0; offset < values_per_slice; offset++) {
          u32 thread = offset / 8 % THREAD_COUNT,
              input = offset / 1024 % 2 * 16 + offset / 4 % 2 * 8 + thread % 4 * 2 + offset % 2;
          weights[offset / 2048][input][thread / 32 * 16 + offset / 2 % 2 * 8 + thread / 4 % 8] =
              float_from_bits((u32)packed[offset] << 16);
        }
        for (u32 offset = 0; offset < TILE_SIZE * TILE_SIZE * TILE_IMAGE_COUNT * 9; offset++) {
          u32 tap = offset % 9, image = first_image + offset / 9 % TILE_IMAGE_COUNT,
              pixel = offset / 9 / TILE_IMAGE_COUNT;
          u32 row = tile.row + pixel / TILE_SIZE + tap / 3 - args.pad_rows,
              column = tile.column + pixel % TILE_SIZE + tap % 3 - args.pad_columns;
          if (image >= args.epilogue.row_count || row >= args.input_height || column >= args.input_width) continue;
          const u16 *source =
              args.input +
              (((u64)image * args.input_height + row) * args.input_width + column) * args.input_channel_count;
          for (u32 input = 0; input < TILE_INPUT_CHANNEL_COUNT; input++) {
            float value = float_from_bits((u32)source[slice * TILE_INPUT_CHANNEL_COUNT + input] << 16);
            for (u32 output = 0; output < TILE_OUTPUT_CHANNEL_COUNT; output++)
              preactivations[offset / 9][output] += value * weights[tap][input][output];
          }
        }
      }
      Vector128 bf16_tile[TILE_VECTOR_COUNT];
      for (u32 offset = 0; offset < TILE_VECTOR_COUNT; offset++)
        store_channels(bf16_tile + get_tile_offset(offset / THREAD_COUNT, offset / 8 % TILE_IMAGE_COUNT, offset % 8), 0,
                       {8, true, true}, preactivations[offset / 8] + offset % 8 * 8);
      for (u32 thread = 0; thread < THREAD_COUNT; thread++) write_tile(args, tile, bf16_tile, first_image, thread);
    }
}

#endif
