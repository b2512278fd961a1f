// Mask generation, and the epilogue: all operations between two convolutions.

// SplitMix64, as in mcctl_random.
#define GAMMA 0x9E3779B97F4A7C15ull

INLINE u64 mix_bits(u64 word) {
  word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9ull;
  word = (word ^ word >> 27) * 0x94D049BB133111EBull;
  return word ^ word >> 31;
}

// Generates the bit-packed mask that mcctl_model::Dropout defines.
struct GenerateMaskArguments {
  const u64 *keys, *offsets;
  u64 *mask_words;
  u32 row_count, width, first_bit, keep_probability_bits;
};

INLINE void generate_mask_thread(const GenerateMaskArguments &args, u32 x, u32 y, u32 row_stride) {
  for (u32 row = y; row < args.row_count; row += row_stride) {
    u64 bits = 0;
    for (u32 bit_index = args.first_bit; bit_index < 16; bit_index++) {
      u64 word = mix_bits(args.keys[row] + args.offsets[x] + bit_index * GAMMA);
      bits = args.keep_probability_bits >> bit_index & 1 ? bits | word : bits & word;
    }
    args.mask_words[(u64)row * args.width + x] = bits;
  }
}
KERNEL(generate_mask, GenerateMaskArguments, 4)

// Computes a convolution's input from the previous one's preactivations: bias, ReLU, batch norm, max pooling,
// cropping, zero padding and noise. If `input` is null, writes the dense mask instead.
struct EpilogueArguments {
  const void *input;
  const float *bias, *scale, *shift;
  const u64 *mask_words;
  void *output;
  u32 row_count, repeat_count, channel_count, is_bf16, pool_size;
  u32 input_height, input_width, crop_row, crop_column;
  u32 height, width, top, bottom, left, right;
  // Whether every group of eight channels is 16-byte aligned.
  u32 is_aligned;
  // Inputs of mcctl_model::Gaussian noise, which replace `mask_words`.
  const u64 *keys, *offsets;
  const float *factor_table;
};

// The parameters of a thread's eight channels.
struct NormParameters {
  float bias[8], scale[8], shift[8];
};

struct Specialization {
  ChannelGroup group;
  u32 pool_size;
};

// Specializes `function` for the common cases (aligned bf16, pool size 1 or 2), so that its loads can be batched.
#define CALL_SPECIALIZED(function, epilogue, channel, ...)                                              \
  (!epilogue.is_bf16 || !epilogue.is_aligned                                                            \
       ? function({{epilogue.channel_count - channel, epilogue.is_bf16 != 0, epilogue.is_aligned != 0}, \
                   epilogue.pool_size},                                                                 \
                  __VA_ARGS__)                                                                          \
   : epilogue.pool_size == 1 ? function({{8, true, true}, 1}, __VA_ARGS__)                              \
                             : function({{8, true, true}, 2}, __VA_ARGS__))

#define FOR_EACH_POOL_ELEMENT(element, pool_size) UNROLL \
  for (u32 element = 0; element < 4; element++)          \
    if (element < pool_size * pool_size)

INLINE NormParameters load_norm_parameters(const EpilogueArguments &args, u32 channel, ChannelGroup group) {
  NormParameters norm;
  load_f32_channels(args.bias, channel, group, norm.bias);
  load_f32_channels(args.scale, channel, group, norm.scale);
  load_f32_channels(args.shift, channel, group, norm.shift);
  return norm;
}

INLINE float compute_activation(const NormParameters &norm, const float *preactivations, u32 i) {
  return max_propagate_nan(preactivations[i] + norm.bias[i], 0);
}

INLINE float compute_normalized(const NormParameters &norm, const float *preactivations, u32 i) {
  return compute_activation(norm, preactivations, i) * norm.scale[i] + norm.shift[i];
}

INLINE void accumulate_max_pool(const NormParameters &norm, const float *preactivations, bool is_first, float *output) {
  UNROLL for (u32 i = 0; i < 8; i++)
    output[i] = is_first ? compute_normalized(norm, preactivations, i)
                         : max_propagate_nan(output[i], compute_normalized(norm, preactivations, i));
}

// Returns the dropout mask byte of eight channels. `pixel_index` is a flat index into the pixels of all images.
INLINE const u8 *get_mask_byte(const EpilogueArguments &args, u64 pixel_index, u32 channel) {
  return (const u8 *)args.mask_words + pixel_index * ((args.channel_count + 63) / 64 * 8) + channel / 8;
}

INLINE void apply_dropout(u32 keep_bits, float *values) {
  UNROLL for (u32 i = 0; i < 8; i++)
    values[i] = keep_bits >> i & 1 ? values[i] : 0;
}

INLINE void apply_noise(const EpilogueArguments &args, u32 image, u32 pixel, u32 channel, float *values) {
  if (args.mask_words)
    apply_dropout(*get_mask_byte(args, (u64)image * args.height * args.width + pixel, channel), values);
  if (!args.keys) return;
  u64 counter = args.keys[image] + args.offsets[(u64)pixel * ((args.channel_count + 3) / 4) + channel / 4];
  u64 words[2] = {mix_bits(counter), mix_bits(counter + GAMMA)};
  UNROLL for (u32 i = 0; i < 8; i++)
    values[i] *= args.factor_table[words[i / 4] >> (i % 4 * 16) & 4095];
}

// Returns the offset in `input` of `channel` at one `element` (0 to 3) of a pooling window.
INLINE u64 get_input_offset(const EpilogueArguments &args, u32 image, u32 row, u32 column, u32 element, u32 channel) {
  u64 first_pixel =
      ((u64)image * args.input_height + row * args.pool_size) * args.input_width + column * args.pool_size;
  return (first_pixel + (element / 2 * args.input_width + element % 2)) * args.channel_count + channel;
}

INLINE void apply_epilogue_to_rows(Specialization variant, const EpilogueArguments &args, u32 pixel, u32 channel, u32 y,
                                   u32 row_stride) {
  u32 row = pixel / args.width, column = pixel % args.width;
  bool is_in_bounds =
      row >= args.top && row + args.bottom < args.height && column >= args.left && column + args.right < args.width;
  NormParameters norm = args.input ? load_norm_parameters(args, channel, variant.group) : NormParameters{};
  float pooled[8], preactivations[8], output[8];
  UNROLL for (u32 i = 0; i < 8; i++)
    pooled[i] = is_in_bounds;
  // The repeats of an image differ only in their noise.
  for (u32 image = y, next_input_row = 0; image < args.row_count; image += row_stride) {
    if (args.input && is_in_bounds && image >= next_input_row) {
      u32 input_image = image / args.repeat_count;
      next_input_row = (input_image + 1) * args.repeat_count;
      FOR_EACH_POOL_ELEMENT (element, variant.pool_size) {
        u64 offset = get_input_offset(args, input_image, row - args.top + args.crop_row,
                                      column - args.left + args.crop_column, element, channel);
        load_channels(args.input, offset, variant.group, preactivations);
        accumulate_max_pool(norm, preactivations, element == 0, pooled);
      }
    }
    UNROLL for (u32 i = 0; i < 8; i++)
      output[i] = pooled[i];
    apply_noise(args, image, pixel, channel, output);
    store_channels(args.output, ((u64)image * args.height * args.width + pixel) * args.channel_count + channel,
                   variant.group, output);
  }
}

INLINE void epilogue_thread(const EpilogueArguments &args, u32 x, u32 y, u32 row_stride) {
  u32 group_count = (args.channel_count + 7) / 8, channel = x % group_count * 8;
  CALL_SPECIALIZED(apply_epilogue_to_rows, args, channel, args, x / group_count, channel, y, row_stride);
}
KERNEL(epilogue, EpilogueArguments, 3)
