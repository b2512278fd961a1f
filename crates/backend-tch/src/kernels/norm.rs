//! Launches the training kernels: the forward and backward passes of all operations between two convolutions.

use std::ptr::null_mut;

use anyhow::{Result, ensure};
use mcctl_model::{Block, NORM_EPSILON, NORM_MOMENTUM, Parameter};
use tch::{Kind, Tensor};

use super::epilogue::{Epilogue, EpilogueArguments, Mask};
use super::launcher::{KernelLauncher, LaunchExtent, Pointer, ROWS_PER_THREAD, get_shape};
use crate::accelerator::Kernel;
use crate::tensors::view_parameter;

/// Must match `csrc/norm.cu`. The first two coefficients are the epilogue's scale and shift.
const COEFFICIENT_COUNT: i64 = 7;
const SUMS_PER_CHANNEL: usize = 3;
/// A reduction splits the batch into partitions, which are summed in parallel.
const PIXELS_PER_PARTITION: usize = 256;
const MAX_PARTITIONS: usize = 512;

#[repr(C)]
struct NormArguments {
    epilogue: EpilogueArguments,
    output_gradient: Pointer,
    gamma_beta: [Pointer; 2],
    running_mean_variance: [Pointer; 2],
    bias_gamma_beta_gradients: [Pointer; 3],
    coefficients: Pointer,
    partial_sums: Pointer,
    partition_count: u32,
    gain: f32,
    epsilon: f32,
    momentum: f32,
}

/// The bias, ReLU, batch norm, pooling and noise of one block, on one batch.
pub struct FusedNorm<'a> {
    launcher: KernelLauncher,
    block: &'a Block,
    weights: &'a Tensor,
    gradient: &'a Tensor,
    preactivations: Tensor,
    /// `[coefficient, channel]`: intermediate values that are passed between kernels.
    coefficients: Tensor,
    mask: Option<Mask<'a>>,
}

impl<'a> FusedNorm<'a> {
    /// `preactivations` is the convolution's output. `weights` and `gradient` are the network's flat buffers.
    pub fn new(
        launcher: KernelLauncher,
        block: &'a Block,
        [weights, gradient]: [&'a Tensor; 2],
        preactivations: &Tensor,
        mask: Option<Mask<'a>>,
    ) -> Result<Self> {
        let [image_count, height, width, channel_count] = get_shape(preactivations)?;
        ensure!(
            image_count * height * width < 1 << 30,
            "a batch of {image_count} {height}x{width} feature maps has 2^30 pixels or more; reduce `train.batch_size`"
        );
        let coefficients =
            Tensor::f_empty([COEFFICIENT_COUNT, channel_count as i64], (Kind::Float, launcher.device))?;
        Ok(Self {
            launcher,
            block,
            weights,
            gradient,
            preactivations: preactivations.f_contiguous()?,
            coefficients,
            mask,
        })
    }

    /// Returns the block's output, scaled by dropout's gain, and updates the running statistics.
    pub fn forward(&self) -> Result<Tensor> {
        self.with_epilogue(|epilogue| {
            self.launch_reduction(
                [Kernel::Moments, Kernel::NormCoefficients],
                &mut self.build_arguments(epilogue)?,
            )?;
            self.launcher.apply_epilogue(&self.preactivations, epilogue)
        })
    }

    /// Returns the gradient of the preactivations, and writes the bias, scale and shift gradients.
    pub fn backward(&self, output_gradient: &Tensor) -> Result<Tensor> {
        let (launcher, input_shape, output_gradient) =
            (self.launcher, get_shape(&self.preactivations)?, output_gradient.f_contiguous()?);
        let ([image_count, height, width, channel_count], input_gradient) =
            (input_shape, launcher.allocate_feature_map(input_shape)?);
        self.with_epilogue(|epilogue| {
            let mut arguments = self.build_arguments(epilogue)?;
            arguments.output_gradient =
                launcher.get_feature_map_pointer(&output_gradient, epilogue.get_output_shape(input_shape))?;
            arguments.epilogue.output = launcher.get_feature_map_pointer(&input_gradient, input_shape)?;
            self.launch_reduction([Kernel::GradientSums, Kernel::NormGradients], &mut arguments)?;
            let pool_size = 1 + usize::from(self.block.has_pooling);
            let group_count =
                height.div_ceil(pool_size) * width.div_ceil(pool_size) * channel_count.div_ceil(8);
            // A 2x2 pooling window is as much work as four rows.
            let row_stride = (image_count * pool_size * pool_size).div_ceil(ROWS_PER_THREAD).min(image_count);
            launcher.launch_kernel(
                Kernel::NormBackward,
                &arguments,
                LaunchExtent { width: group_count, row_count: image_count, row_stride },
            )
        })?;
        Ok(input_gradient)
    }

    /// Runs `partial_kernel` to sum each partition, and then `final_kernel` to combine the partial sums.
    fn launch_reduction(
        &self,
        [partial_kernel, final_kernel]: [Kernel; 2],
        arguments: &mut NormArguments,
    ) -> Result<()> {
        let [row_count, height, width, channel_count] = get_shape(&self.preactivations)?;
        let partition_count = (row_count * height * width).div_ceil(PIXELS_PER_PARTITION).min(MAX_PARTITIONS);
        let value_count = partition_count * SUMS_PER_CHANNEL * channel_count;
        let partial_sums = Tensor::f_empty([value_count as i64], (Kind::Float, self.launcher.device))?;
        arguments.partial_sums = self.launcher.get_pointer(&partial_sums, Kind::Float, value_count)?;
        arguments.partition_count = partition_count as u32;
        self.launcher.launch_kernel(
            partial_kernel,
            arguments,
            LaunchExtent { width: channel_count, row_count, row_stride: partition_count },
        )?;
        self.launcher.launch_kernel(
            final_kernel,
            arguments,
            LaunchExtent { width: channel_count, row_count, row_stride: 1 },
        )
    }

    fn with_epilogue<T>(&self, operation: impl FnOnce(&Epilogue) -> Result<T>) -> Result<T> {
        let Block { has_pooling, output, bias, .. } = self.block;
        operation(&Epilogue {
            bias_scale_shift: [
                &view_parameter(self.weights, bias)?,
                &self.coefficients.f_get(0)?,
                &self.coefficients.f_get(1)?,
            ],
            has_pooling: *has_pooling,
            crop: [0..output.height, 0..output.width],
            zero_padding: [[0; 2]; 2],
            repeat_count: 1,
            mask: self.mask.as_ref(),
        })
    }

    fn build_arguments(&self, epilogue: &Epilogue) -> Result<NormArguments> {
        let (launcher, input_shape) = (self.launcher, get_shape(&self.preactivations)?);
        let Block { bias, scale, shift, running_mean, running_variance, noise, .. } = self.block;
        let get_vector_pointer = |buffer, vector: &Parameter| {
            launcher.get_pointer(&view_parameter(buffer, vector)?, Kind::Float, input_shape[3])
        };
        let (get_weight_pointer, get_gradient_pointer) = (
            |vector| get_vector_pointer(self.weights, vector),
            |vector| get_vector_pointer(self.gradient, vector),
        );
        let mut epilogue_arguments = launcher.build_epilogue_arguments(epilogue, input_shape)?;
        epilogue_arguments.input = launcher.get_feature_map_pointer(&self.preactivations, input_shape)?;
        Ok(NormArguments {
            epilogue: epilogue_arguments,
            output_gradient: null_mut(),
            gamma_beta: [get_weight_pointer(scale)?, get_weight_pointer(shift)?],
            running_mean_variance: [get_weight_pointer(running_mean)?, get_weight_pointer(running_variance)?],
            bias_gamma_beta_gradients: [
                get_gradient_pointer(bias)?,
                get_gradient_pointer(scale)?,
                get_gradient_pointer(shift)?,
            ],
            coefficients: launcher.get_pointer(
                &self.coefficients,
                Kind::Float,
                COEFFICIENT_COUNT as usize * input_shape[3],
            )?,
            partial_sums: null_mut(),
            partition_count: 0,
            gain: noise.get_gain() as f32,
            epsilon: NORM_EPSILON as f32,
            momentum: NORM_MOMENTUM as f32,
        })
    }
}
