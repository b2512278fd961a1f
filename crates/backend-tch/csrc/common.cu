// Types, macros, and vectorized loads and stores that all kernels share, on the GPU and on the host.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

// In a KERNEL, the thread with index `x` processes rows `y`, `y + row_stride`, and so on. `min_blocks` caps
// register use, so that this many blocks can be resident on a multiprocessor.
#ifdef __CUDACC_RTC__
#define INLINE static __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define KERNEL(name, Arguments, min_blocks)                                                            \
  extern "C" __global__ __launch_bounds__(256, min_blocks) void name(Arguments arguments, u32 width) { \
    u32 x = blockIdx.x * blockDim.x + threadIdx.x;                                                     \
    if (x < width) name##_thread(arguments, x, blockIdx.y, gridDim.y);                                 \
  }
#else
#define INLINE static inline
#define UNROLL
#define KERNEL(name, Arguments, min_blocks)                                             \
  extern "C" void mcctl_##name(const Arguments *arguments, u32 width, u32 row_stride) { \
    for (u32 y = 0; y < row_stride; y++)                                                \
      for (u32 x = 0; x < width; x++) name##_thread(*arguments, x, y, row_stride);      \
  }
#define sqrtf __builtin_sqrtf
#define memcpy __builtin_memcpy
#endif

INLINE float float_from_bits(u32 bits) {
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

INLINE u32 float_to_bits(float value) {
  u32 bits;
  memcpy(&bits, &value, 4);
  return bits;
}

// Both functions propagate NaN, so that divergence is detected.
#if __CUDA_ARCH__ >= 800
INLINE float max_propagate_nan(float left, float right) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(left) : "f"(right));
  return left;
}

INLINE u32 to_bf16_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
#else
INLINE float max_propagate_nan(float left, float right) { return right > left || right != right ? right : left; }

INLINE u32 to_bf16(float value) {
  u32 bits = float_to_bits(value);
  return value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

INLINE u32 to_bf16_pair(float low, float high) { return to_bf16(low) | to_bf16(high) << 16; }
#endif

struct alignas(16) Vector128 {
  u32 words[4];
};

// Up to eight consecutive channels. Aligned groups use 16-byte loads and stores.
struct ChannelGroup {
  u32 channel_count;
  bool is_bf16, is_aligned;
};

INLINE void load_channels(const void *feature_map, u64 offset, ChannelGroup group, float *values) {
  if (group.is_aligned && group.is_bf16) {
    Vector128 vector = ((const Vector128 *)feature_map)[offset / 8];
    UNROLL for (u32 i = 0; i < 8; i++)
      values[i] = float_from_bits(vector.words[i / 2] >> (i % 2 * 16) << 16);
  } else if (group.is_aligned) {
    Vector128 vectors[2] = {((const Vector128 *)feature_map)[offset / 4],
                            ((const Vector128 *)feature_map)[offset / 4 + 1]};
    UNROLL for (u32 i = 0; i < 8; i++)
      values[i] = float_from_bits(vectors[i / 4].words[i % 4]);
  } else {
    UNROLL for (u32 i = 0; i < 8; i++) {
      u64 element_index = offset + (i < group.channel_count ? i : 0);
      values[i] = group.is_bf16 ? float_from_bits((u32)((const u16 *)feature_map)[element_index] << 16)
                                : ((const float *)feature_map)[element_index];
    }
  }
}

INLINE void load_f32_channels(const float *vector, u64 offset, ChannelGroup group, float *values) {
  load_channels(vector, offset, {group.channel_count, false, group.is_aligned}, values);
}

INLINE void store_channels(void *feature_map, u64 offset, ChannelGroup group, const float *values) {
  if (group.is_aligned && group.is_bf16) {
    Vector128 vector;
    UNROLL for (u32 i = 0; i < 4; i++)
      vector.words[i] = to_bf16_pair(values[2 * i], values[2 * i + 1]);
    ((Vector128 *)feature_map)[offset / 8] = vector;
  } else if (group.is_aligned) {
    Vector128 vectors[2];
    UNROLL for (u32 i = 0; i < 8; i++)
      vectors[i / 4].words[i % 4] = float_to_bits(values[i]);
    ((Vector128 *)feature_map)[offset / 4] = vectors[0];
    ((Vector128 *)feature_map)[offset / 4 + 1] = vectors[1];
  } else {
    UNROLL for (u32 i = 0; i < 8; i++) {
      if (i < group.channel_count && group.is_bf16) ((u16 *)feature_map)[offset + i] = to_bf16_pair(values[i], 0);
      if (i < group.channel_count && !group.is_bf16) ((float *)feature_map)[offset + i] = values[i];
    }
  }
}
