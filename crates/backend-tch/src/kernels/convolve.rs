//! Launches the kernel that fuses a convolution with its epilogue, on Hopper GPUs.

use std::ops::Range;
use std::ptr::null_mut;

use anyhow::{Result, ensure};
use tch::{Kind, Tensor};

use super::epilogue::{Epilogue, EpilogueArguments, Mask};
use super::launcher::{KernelLauncher, LaunchExtent, Pointer, get_shape};
use crate::accelerator::Kernel;

/// The tile dimensions, which must match `csrc/convolve.cu`.
const TILE_SIZE: usize = 4;
const TILE_IMAGE_COUNT: usize = 16;
const TILE_OUTPUT_CHANNEL_COUNT: usize = 64;
const TILE_INPUT_CHANNEL_COUNT: usize = 32;
/// Large enough to amortize block startup, and small enough not to delay high-priority training kernels.
const TILES_PER_BLOCK: usize = 4;

#[repr(C)]
struct ConvolveArguments {
    epilogue: EpilogueArguments,
    input: Pointer,
    weights: Pointer,
    preactivations: Pointer,
    input_channel_count: u32,
    input_size: [u32; 2],
    padding: [u32; 2],
    window_start: [u32; 2],
    window_size: [u32; 2],
}

/// The inputs of a 3x3 convolution.
pub struct ConvolutionInputs<'a> {
    pub input: &'a Tensor,
    /// The output of [`pack_kernel`].
    pub kernel: &'a Tensor,
    pub padding: [i64; 2],
    /// The rows and columns whose preactivations are returned.
    pub window: [Range<usize>; 2],
}

/// Reorders `[output, input, 3, 3]` weights into the tensor cores' register layout. Returns `None` if the
/// channel counts are not multiples of the tile's.
pub fn pack_kernel(kernel: &Tensor) -> Result<Option<Tensor>> {
    let [output_channel_count, input_channel_count, ..] = get_shape(kernel)?;
    if !output_channel_count.is_multiple_of(TILE_OUTPUT_CHANNEL_COUNT)
        || !input_channel_count.is_multiple_of(TILE_INPUT_CHANNEL_COUNT)
    {
        return Ok(None);
    }
    let split_shape = [
        (output_channel_count / TILE_OUTPUT_CHANNEL_COUNT) as i64,
        4,
        2,
        8,
        (input_channel_count / TILE_INPUT_CHANNEL_COUNT) as i64,
        2,
        2,
        4,
        2,
        9,
    ];
    Ok(Some(kernel.f_reshape(split_shape)?.f_permute([0, 4, 9, 5, 1, 3, 7, 6, 2, 8])?.f_contiguous()?))
}

/// Returns whether a `height` x `width` feature map is at least half of its area after padding to whole tiles.
pub fn is_tiling_efficient([height, width]: [usize; 2]) -> bool {
    2 * height * width >= height.next_multiple_of(TILE_SIZE) * width.next_multiple_of(TILE_SIZE)
}

impl Epilogue<'_> {
    /// Returns whether the convolution kernel can apply this epilogue itself.
    fn is_fusable(&self) -> bool {
        self.repeat_count == 1
            && self.zero_padding == [[0; 2]; 2]
            && !matches!(self.mask, Some(Mask::GaussianFactors { .. }))
    }
}

impl KernelLauncher {
    /// Returns the preactivations in the convolution's `window`, and the epilogue's output for the full map.
    pub fn convolve(self, convolution: ConvolutionInputs, epilogue: &Epilogue) -> Result<(Tensor, Tensor)> {
        let ConvolutionInputs { input, kernel, padding, window } = convolution;
        let ([image_count, input_height, input_width, input_channel_count], input) =
            (get_shape(input)?, input.f_contiguous()?);
        let [height, width] = [(input_height, padding[0]), (input_width, padding[1])]
            .map(|(size, padding)| size + 2 * padding as usize - 2);
        let output_channel_count = epilogue.bias_scale_shift[0].numel();
        let map_shape = [image_count, height, width, output_channel_count];
        let mut epilogue_arguments = self.build_epilogue_arguments(epilogue, map_shape)?;
        let is_tileable = output_channel_count.is_multiple_of(TILE_OUTPUT_CHANNEL_COUNT)
            && input_channel_count.is_multiple_of(TILE_INPUT_CHANNEL_COUNT)
            && epilogue_arguments.is_aligned == 1;
        let is_in_bounds = window[0].end <= height && window[1].end <= width;
        ensure!(
            is_tileable && is_in_bounds && self.kind == Kind::BFloat16,
            "the fused convolution does not support {input_channel_count} input channels, output shape {map_shape:?} \
             and window {window:?} in {:?}",
            self.kind
        );

        let fused_output = epilogue
            .is_fusable()
            .then(|| self.allocate_feature_map(epilogue.get_output_shape(map_shape)))
            .transpose()?;
        if let Some(output) = &fused_output {
            epilogue_arguments.output =
                self.get_feature_map_pointer(output, epilogue.get_output_shape(map_shape))?;
        }
        let stored_window = if fused_output.is_some() { window.clone() } else { [0..height, 0..width] };
        let window_shape =
            [image_count, stored_window[0].len(), stored_window[1].len(), output_channel_count];
        let preactivations = self.allocate_feature_map(window_shape)?;
        let arguments = ConvolveArguments {
            epilogue: epilogue_arguments,
            input: self.get_feature_map_pointer(
                &input,
                [image_count, input_height, input_width, input_channel_count],
            )?,
            weights: self
                .get_feature_map_pointer(kernel, [output_channel_count, 3, 3, input_channel_count])?,
            preactivations: if preactivations.numel() == 0 {
                null_mut()
            } else {
                self.get_feature_map_pointer(&preactivations, window_shape)?
            },
            input_channel_count: input_channel_count.try_into()?,
            input_size: [input_height.try_into()?, input_width.try_into()?],
            padding: padding.map(|padding| padding as u32),
            window_start: stored_window.each_ref().map(|range| range.start as u32),
            window_size: stored_window.each_ref().map(|range| range.len() as u32),
        };
        let tile_count = output_channel_count / TILE_OUTPUT_CHANNEL_COUNT
            * height.div_ceil(TILE_SIZE)
            * width.div_ceil(TILE_SIZE);
        let row_stride = image_count.div_ceil(TILE_IMAGE_COUNT * TILES_PER_BLOCK);
        self.launch_kernel(
            Kernel::Convolve,
            &arguments,
            LaunchExtent { width: tile_count, row_count: image_count, row_stride },
        )?;
        match fused_output {
            Some(output) => Ok((preactivations, output)),
            None => Ok((
                crate::tensors::crop_feature_map(&preactivations, &window)?,
                self.apply_epilogue(&preactivations, epilogue)?,
            )),
        }
    }
}
