//! Computes the network's loss and gradient on a training batch.

use anyhow::Result;
use mcctl_model::{NORM_EPSILON, NORM_MOMENTUM, Network, Parameter, Window};
use tch::{Kind, Reduction, Tensor};

use crate::device_context::DeviceContext;
use crate::fast_paths::FastPath;
use crate::kernels::{FusedNorm, KernelLauncher};
use crate::masks::MaskGenerator;
use crate::tensors::{apply_channels_first, view_parameter};
use crate::torch_ffi::compute_convolution_gradients;

/// A network's weights on the device, in training mode.
pub struct TrainingModel<'a> {
    context: DeviceContext,
    pub network: &'a Network,
    pub flat_weights: Tensor,
    /// Views of `flat_weights`, ordered by offset. Trainable ones require gradients.
    parameter_views: Vec<(&'a Parameter, Tensor)>,
    mask_generators: Vec<Option<MaskGenerator>>,
}

/// The inputs of one training step, on the device.
pub struct TrainingBatch {
    /// `[image, row, column, channel]`, in the precision of the feature maps.
    pub images: Tensor,
    /// Noise keys, `[block, image]`.
    pub noise_keys: Tensor,
    pub labels: Tensor,
}

impl<'a> TrainingModel<'a> {
    /// Uploads `weights`, and creates the parameter views and mask generators.
    pub fn new(context: DeviceContext, network: &'a Network, weights: &[f32]) -> Result<Self> {
        let flat_weights = context.upload_tensor(weights, &[network.value_count])?;
        let mut parameter_views = Vec::new();
        for parameter in network.list_parameters() {
            let is_trainable = parameter.range.start < network.trainable_value_count;
            parameter_views.push((
                parameter,
                view_parameter(&flat_weights, parameter)?.f_data()?.f_set_requires_grad(is_trainable)?,
            ));
        }
        let mask_generators = network
            .blocks
            .iter()
            .map(|block| MaskGenerator::new(context, block.noise, block.output, &Window::full(block.output)));
        Ok(Self {
            context,
            network,
            flat_weights,
            parameter_views,
            mask_generators: mask_generators.collect::<Result<_>>()?,
        })
    }

    fn get_parameter_view(&self, parameter: &Parameter) -> &Tensor {
        &self.parameter_views[self
            .parameter_views
            .partition_point(|(other_parameter, _)| other_parameter.range.start < parameter.range.start)]
        .1
    }

    /// Returns the mean loss and its gradient, in the flat layout of the trainable values. Also updates batch
    /// norm's running statistics.
    pub fn compute_loss_and_gradient(&self, batch: TrainingBatch) -> Result<(Tensor, Tensor)> {
        match self.context.get_launcher(FastPath::Norm) {
            Some(launcher) => self.backpropagate_with_kernels(launcher, batch),
            None => self.backpropagate_with_autograd(batch),
        }
    }

    fn backpropagate_with_autograd(
        &self,
        TrainingBatch { images, noise_keys, labels }: TrainingBatch,
    ) -> Result<(Tensor, Tensor)> {
        let (network, kind) = (self.network, self.context.kind);
        let mut feature_map = images;
        for (block_index, (block, mask_generator)) in
            network.blocks.iter().zip(&self.mask_generators).enumerate()
        {
            let kernel = self
                .get_parameter_view(&block.kernel)
                .f_mul_scalar(network.get_noise(block.input).get_gain())?
                .f_to_kind(kind)?;
            let bias = self.get_parameter_view(&block.bias).f_to_kind(kind)?;
            let [scale, shift, mean, variance] =
                [&block.scale, &block.shift, &block.running_mean, &block.running_variance]
                    .map(|vector| Some(self.get_parameter_view(vector)));
            feature_map = apply_channels_first(&feature_map, |input| {
                let activations = input.f_conv2d(&kernel, Some(&bias), 1, 1, 1, 1)?.f_relu_()?;
                // In channels-last layout, libtorch's CPU kernel sums the batch in one f32, and loses
                // precision.
                let is_cpu_f32 = !self.context.device.is_cuda() && kind == Kind::Float;
                let activations = if is_cpu_f32 { activations.f_contiguous()? } else { activations };
                // `batch_norm` may dispatch to cuDNN, which needs aligned vectors, and these are unaligned
                // views.
                let (normalized, ..) = activations.f_native_batch_norm(
                    scale,
                    shift,
                    mean,
                    variance,
                    true,
                    NORM_MOMENTUM,
                    NORM_EPSILON,
                )?;
                if block.has_pooling {
                    normalized.f_max_pool2d([2, 2], [2, 2], [0, 0], [1, 1], false)
                } else {
                    Ok(normalized)
                }
            })?;
            if let Some(mask_generator) = mask_generator {
                feature_map = feature_map
                    .f_mul(&mask_generator.generate_dense_mask(&noise_keys.f_get(block_index as i64)?)?)?;
            }
        }
        let head_weight = self
            .get_parameter_view(&network.head.weight)
            .f_mul_scalar(network.last_block().noise.get_gain())?;
        let loss = self.compute_loss(&feature_map, &head_weight, &labels)?;
        let trainable_views = Vec::from_iter(
            self.parameter_views.iter().map(|(_, view)| view).filter(|view| view.requires_grad()),
        );
        let gradients = Tensor::f_run_backward(&[&loss], &trainable_views, false, false)?;
        let gradients =
            gradients.iter().map(|gradient| gradient.f_reshape([-1])).collect::<Result<Vec<_>, _>>()?;
        Ok((loss.f_detach()?, Tensor::f_cat(&gradients, 0)?))
    }

    /// Uses the fused kernels for the blocks, and autograd only for the classifier head.
    fn backpropagate_with_kernels(
        &self,
        launcher: KernelLauncher,
        TrainingBatch { images, noise_keys, labels }: TrainingBatch,
    ) -> Result<(Tensor, Tensor)> {
        let Network { blocks, head, trainable_value_count, .. } = self.network;
        let gradient = Tensor::f_empty([*trainable_value_count as i64], (Kind::Float, self.context.device))?;
        let (mut feature_map, mut saved_for_backward) = (images, Vec::new());
        for (block_index, (block, mask_generator)) in blocks.iter().zip(&self.mask_generators).enumerate() {
            let kernel = self.cast_kernel(&block.kernel)?;
            let preactivations = apply_channels_first(&feature_map, |input| {
                input.f_conv2d(&kernel, None::<Tensor>, 1, 1, 1, 1)
            })?;
            let mask = mask_generator
                .as_ref()
                .map(|mask_generator| {
                    mask_generator.generate_packed_mask(&noise_keys.f_get(block_index as i64)?)
                })
                .transpose()?;
            let fused_norm =
                FusedNorm::new(launcher, block, [&self.flat_weights, &gradient], &preactivations, mask)?;
            let input = std::mem::replace(&mut feature_map, fused_norm.forward()?);
            saved_for_backward.push((input, kernel, fused_norm));
        }

        let (output, [weight, bias]) = (feature_map.f_set_requires_grad(true)?, [&head.weight, &head.bias]);
        let loss = self.compute_loss(&output, self.get_parameter_view(weight), &labels)?;
        let head_gradients = Tensor::f_run_backward(
            &[&loss],
            &[self.get_parameter_view(weight), self.get_parameter_view(bias), &output],
            false,
            false,
        )?;
        for (parameter, head_gradient) in [weight, bias].into_iter().zip(&head_gradients) {
            view_parameter(&gradient, parameter)?.f_copy_(head_gradient)?;
        }

        let mut output_gradient = head_gradients[2].shallow_clone();
        for (block_index, (input, kernel, fused_norm)) in saved_for_backward.into_iter().enumerate().rev() {
            let [preactivation_gradient, input] = [fused_norm.backward(&output_gradient)?, input]
                .map(|feature_map| feature_map.f_permute([0, 3, 1, 2]));
            let [kernel_gradient, input_gradient] =
                compute_convolution_gradients([&preactivation_gradient?, &input?, &kernel], block_index > 0)?;
            view_parameter(&gradient, &blocks[block_index].kernel)?.f_copy_(&kernel_gradient)?;
            if block_index > 0 {
                output_gradient = input_gradient.f_permute([0, 2, 3, 1])?;
            }
        }
        Ok((loss.f_detach()?, gradient))
    }

    /// Returns a convolution's weights in the precision of the feature maps, in channels-last layout.
    fn cast_kernel(&self, kernel: &Parameter) -> Result<Tensor> {
        let source = view_parameter(&self.flat_weights, kernel)?.f_permute([0, 2, 3, 1])?;
        let mut converted_kernel = Tensor::f_empty(source.size(), (self.context.kind, self.context.device))?;
        converted_kernel.f_copy_(&source)?;
        Ok(converted_kernel.f_permute([0, 3, 1, 2])?)
    }

    fn compute_loss(&self, output: &Tensor, head_weight: &Tensor, labels: &Tensor) -> Result<Tensor> {
        let features = output.f_permute([0, 3, 1, 2])?.f_flatten(1, 3)?.f_to_kind(Kind::Float)?;
        let logits =
            features.f_linear(head_weight, Some(self.get_parameter_view(&self.network.head.bias)))?;
        Ok(logits.f_cross_entropy_loss(labels, None::<Tensor>, Reduction::Mean, -1, 0.0)?)
    }
}
