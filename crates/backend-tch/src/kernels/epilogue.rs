//! Launches the mask generation kernel and the fused epilogue kernel.

use std::ops::Range;
use std::ptr::null_mut;

use anyhow::{Result, ensure};
use mcctl_model::{Dropout, Gaussian};
use tch::{Kind, Tensor};

use super::launcher::{KernelLauncher, LaunchExtent, Pointer, get_shape, is_aligned};
use crate::accelerator::Kernel;

#[repr(C)]
struct GenerateMaskArguments {
    keys: Pointer,
    offsets: Pointer,
    mask_words: Pointer,
    row_count: u32,
    width: u32,
    first_bit: u32,
    keep_probability_bits: u32,
}

#[repr(C)]
pub(super) struct EpilogueArguments {
    pub input: Pointer,
    bias_scale_shift: [Pointer; 3],
    mask_words: Pointer,
    pub output: Pointer,
    row_count: u32,
    repeat_count: u32,
    channel_count: u32,
    is_bf16: u32,
    pool_size: u32,
    input_size: [u32; 2],
    crop_start: [u32; 2],
    output_size: [u32; 2],
    zero_padding: [u32; 4],
    pub is_aligned: u32,
    gaussian_keys_offsets_factors: [Pointer; 3],
}

/// The operations to apply to a convolution's preactivations, `[image, row, column, channel]`: bias, ReLU,
/// batch norm, pooling, cropping, zero padding and noise.
pub struct Epilogue<'a> {
    pub bias_scale_shift: [&'a Tensor; 3],
    pub has_pooling: bool,
    /// The rows and columns to keep after pooling.
    pub crop: [Range<usize>; 2],
    /// For rows and for columns, the number of zeros to add before and after the crop.
    pub zero_padding: [[usize; 2]; 2],
    /// The number of outputs per input image, each with its own noise.
    pub repeat_count: usize,
    pub mask: Option<&'a Mask<'a>>,
}

/// The noise for each output image of a kernel.
pub enum Mask<'a> {
    /// A bit-packed dropout mask, `[image, row, column, channel group]`.
    DropoutBits(Tensor),
    /// Gaussian noise. It would be as large as the feature map, so the kernel generates it on demand.
    GaussianFactors { keys: Tensor, offsets: &'a Tensor, factor_table: &'a Tensor },
}

impl Epilogue<'_> {
    /// Returns the output shape for an input of the given shape.
    pub(super) fn get_output_shape(&self, [image_count, .., channel_count]: [usize; 4]) -> [usize; 4] {
        let [height, width] =
            [0, 1].map(|axis| self.crop[axis].len() + self.zero_padding[axis].iter().sum::<usize>());
        [image_count * self.repeat_count, height, width, channel_count]
    }
}

impl KernelLauncher {
    /// Returns a bit-packed mask per key, each in the shape of `offsets`: `[1, row, column, channel group]`.
    pub fn generate_mask_words(self, dropout: Dropout, keys: &Tensor, offsets: &Tensor) -> Result<Tensor> {
        let (keys, mut shape) = (keys.f_contiguous()?, offsets.size());
        shape[0] = keys.numel() as i64;
        let mask_words = Tensor::f_empty(shape, (Kind::Int64, self.device))?;
        let (row_count, width) = (keys.numel(), offsets.numel());
        let arguments = GenerateMaskArguments {
            keys: self.get_pointer(&keys, Kind::Int64, row_count)?,
            offsets: self.get_pointer(offsets, Kind::Int64, width)?,
            mask_words: self.get_pointer(&mask_words, Kind::Int64, row_count * width)?,
            row_count: row_count.try_into()?,
            width: width.try_into()?,
            first_bit: dropout.iterate_rate_bits().next().map_or(0, |(bit_index, _)| bit_index as u32),
            keep_probability_bits: dropout
                .iterate_rate_bits()
                .map(|(bit_index, is_set)| u32::from(is_set) << bit_index)
                .sum(),
        };
        self.launch_kernel(Kernel::GenerateMask, &arguments, LaunchExtent::new(width, row_count))
            .map(|()| mask_words)
    }

    /// Returns `mask` as a dense tensor of `shape`.
    pub fn expand_mask(self, mask: &Mask, shape: [usize; 4]) -> Result<Tensor> {
        self.launch_epilogue(self.build_noise_arguments(Some(mask), shape)?, shape)
    }

    /// Returns the result of applying `epilogue` to `preactivations`.
    pub fn apply_epilogue(self, preactivations: &Tensor, epilogue: &Epilogue) -> Result<Tensor> {
        let (preactivations, input_shape) = (preactivations.f_contiguous()?, get_shape(preactivations)?);
        let arguments = EpilogueArguments {
            input: self.get_feature_map_pointer(&preactivations, input_shape)?,
            ..self.build_epilogue_arguments(epilogue, input_shape)?
        };
        self.launch_epilogue(arguments, epilogue.get_output_shape(input_shape))
    }

    fn launch_epilogue(self, arguments: EpilogueArguments, shape: [usize; 4]) -> Result<Tensor> {
        let ([row_count, height, width, channel_count], output) = (shape, self.allocate_feature_map(shape)?);
        let arguments =
            EpilogueArguments { output: self.get_feature_map_pointer(&output, shape)?, ..arguments };
        self.launch_kernel(
            Kernel::Epilogue,
            &arguments,
            LaunchExtent::new(height * width * channel_count.div_ceil(8), row_count),
        )?;
        Ok(output)
    }

    /// Returns the kernel's arguments for `input_shape`, with null `input` and `output` pointers.
    pub(super) fn build_epilogue_arguments(
        self,
        epilogue: &Epilogue,
        input_shape: [usize; 4],
    ) -> Result<EpilogueArguments> {
        let Epilogue { bias_scale_shift, has_pooling, ref crop, zero_padding, repeat_count, mask } =
            *epilogue;
        let ([_, height, width, channel_count], pool_size) = (input_shape, 1 + usize::from(has_pooling));
        ensure!(
            crop[0].end * pool_size <= height && crop[1].end * pool_size <= width,
            "the crop {crop:?} with pool size {pool_size} exceeds the {height}x{width} feature map"
        );
        let [bias, scale, shift] =
            bias_scale_shift.map(|vector| self.get_pointer(vector, Kind::Float, channel_count));
        let bias_scale_shift = [bias?, scale?, shift?];
        Ok(EpilogueArguments {
            bias_scale_shift,
            repeat_count: repeat_count.try_into()?,
            pool_size: pool_size as u32,
            input_size: [height.try_into()?, width.try_into()?],
            crop_start: [crop[0].start as u32, crop[1].start as u32],
            zero_padding: [zero_padding[0][0], zero_padding[0][1], zero_padding[1][0], zero_padding[1][1]]
                .map(|padding| padding as u32),
            is_aligned: (channel_count.is_multiple_of(8) && bias_scale_shift.into_iter().all(is_aligned))
                .into(),
            ..self.build_noise_arguments(mask, epilogue.get_output_shape(input_shape))?
        })
    }

    fn build_noise_arguments(self, mask: Option<&Mask>, shape: [usize; 4]) -> Result<EpilogueArguments> {
        let [row_count, height, width, channel_count] = shape;
        let count_words_per_image =
            |channels_per_word| height * width * channel_count.div_ceil(channels_per_word);
        let (mut mask_words, mut gaussian_keys_offsets_factors) = (null_mut(), [null_mut(); 3]);
        match mask {
            None => {}
            Some(Mask::DropoutBits(bits)) => {
                mask_words = self.get_pointer(
                    bits,
                    Kind::Int64,
                    row_count * count_words_per_image(Dropout::CHANNELS_PER_WORD),
                )?;
            }
            Some(Mask::GaussianFactors { keys, offsets, factor_table }) => {
                gaussian_keys_offsets_factors = [
                    self.get_pointer(keys, Kind::Int64, row_count)?,
                    self.get_pointer(
                        offsets,
                        Kind::Int64,
                        count_words_per_image(Gaussian::CHANNELS_PER_WORD),
                    )?,
                    self.get_pointer(factor_table, Kind::Float, Gaussian::LEVEL_COUNT)?,
                ];
            }
        }
        Ok(EpilogueArguments {
            input: null_mut(),
            bias_scale_shift: [null_mut(); 3],
            mask_words,
            output: null_mut(),
            row_count: row_count.try_into()?,
            repeat_count: 1,
            channel_count: channel_count.try_into()?,
            is_bf16: (self.kind == Kind::BFloat16).into(),
            pool_size: 1,
            input_size: [0; 2],
            crop_start: [0; 2],
            output_size: [height.try_into()?, width.try_into()?],
            zero_padding: [0; 4],
            is_aligned: channel_count.is_multiple_of(8).into(),
            gaussian_keys_offsets_factors,
        })
    }
}
