//! Runs Monte Carlo forward passes of a network with fixed weights.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, ensure};
use itertools::iproduct;
use mcctl_backend_api::TrialBatch;
use mcctl_model::{NORM_EPSILON, Network, RegionPlan, Window};
use ndarray::Array3;
use tch::{Kind, Tensor};

use crate::device_context::DeviceContext;
use crate::execution_plan::{ExecutionPlan, LayerPlan};
use crate::fast_paths::FastPath;
use crate::kernels::{ConvolutionInputs, Epilogue, Mask, is_tiling_efficient, pack_kernel};
use crate::masks::{MaskGenerator, upload_block_keys};
use crate::tensors::{
    ImmutableTensor, apply_channels_first, crop_feature_map, download_trials, slice_dimension,
    split_into_chunks, view_parameter,
};

/// A network's weights on the device, in inference mode with noise enabled.
pub struct InferenceModel {
    pub context: DeviceContext,
    network: Network,
    layers: Vec<LayerWeights>,
    /// The classifier's weights, for features flattened as `[row, column, channel]`.
    head_weight: ImmutableTensor,
    head_bias: ImmutableTensor,
    last_mask_generator: Option<MaskGenerator>,
    pub full_plan: ExecutionPlan,
    pub center_plan: ExecutionPlan,
    pub center_row_plan: ExecutionPlan,
    /// The number of times that out-of-memory errors have halved the chunk size.
    chunk_halving_count: AtomicU32,
}

/// A block's weights.
struct LayerWeights {
    kernel: ImmutableTensor,
    /// The weights for the fused convolution, if that supports this layer.
    packed_kernel: Option<ImmutableTensor>,
    bias: ImmutableTensor,
    /// Scale, shift, running mean and running variance.
    norm_parameters: [ImmutableTensor; 4],
    /// For the fused epilogue, in f32, with batch norm as one scale and shift.
    bias_scale_shift: [ImmutableTensor; 3],
    /// Whether no batch norm scale is negative. Pooling then commutes with ReLU and batch norm, and runs
    /// first, so that they process a quarter of the values.
    is_monotonic: bool,
}

/// The state of a chunk of trials after its most recent convolution. Rows are ordered by stimulus, then
/// trial.
pub struct ForwardPass {
    /// Excludes the ReLU, and with the fused epilogue also the bias.
    pub last_preactivations: Tensor,
    /// The block's output, if a fused convolution has already computed it.
    last_output: Option<Tensor>,
    /// Noise keys, `[block, row]`.
    pub noise_keys: Tensor,
    /// `[row, unit]` for each block, if the plan records units.
    recorded_activations: Vec<Tensor>,
}

impl InferenceModel {
    /// Uploads `weights`, and prepares the execution plans.
    pub fn new(context: DeviceContext, network: &Network, weights: &[f32]) -> Result<Self> {
        context.run_operation(false, || false, || Self::upload_weights(context, network, weights))
    }

    fn upload_weights(context: DeviceContext, network: &Network, weights: &[f32]) -> Result<Self> {
        ensure!(network.is_sequential(), "the tch back end supports only sequential networks");

        let flat_weights = context.upload_tensor(weights, &[weights.len()])?;
        let mut layers = Vec::new();
        for block in &network.blocks {
            let kernel = view_parameter(&flat_weights, &block.kernel)?
                .f_mul_scalar(network.get_noise(block.input).get_gain())?;
            let kernel = kernel.f_permute([0, 2, 3, 1])?.f_contiguous()?.f_permute([0, 3, 1, 2])?;
            let [scale, shift, mean, variance] =
                [&block.scale, &block.shift, &block.running_mean, &block.running_variance]
                    .map(|vector| view_parameter(&flat_weights, vector));
            let [scale, shift, mean, variance, bias] =
                [scale?, shift?, mean?, variance?, view_parameter(&flat_weights, &block.bias)?];
            let gain = scale.f_div(&variance.f_add_scalar(NORM_EPSILON)?.f_sqrt()?)?;
            // The bias is copied so that it is aligned.
            let (offset, aligned_bias) = (shift.f_sub(&gain.f_mul(&mean)?)?, bias.f_mul_scalar(1.0)?);
            let kernel = kernel.f_to_kind(context.kind)?;
            let packed_kernel =
                context.get_launcher(FastPath::Convolution).map(|_| pack_kernel(&kernel)).transpose()?;
            layers.push(LayerWeights {
                kernel: kernel.into(),
                packed_kernel: packed_kernel.flatten().map(ImmutableTensor::from),
                bias: bias.f_to_kind(context.kind)?.into(),
                norm_parameters: [scale, shift, mean, variance].map(ImmutableTensor::from),
                bias_scale_shift: [aligned_bias, gain, offset].map(ImmutableTensor::from),
                is_monotonic: weights[block.scale.range.clone()].iter().all(|&scale| scale >= 0.0),
            });
        }
        let last_block = network.last_block();
        let head_weight =
            view_parameter(&flat_weights, &network.head.weight)?.f_mul_scalar(last_block.noise.get_gain())?;
        let head_weight = head_weight
            .f_view([network.class_count as i64, last_block.output.channel_count as i64, -1])?
            .f_transpose(1, 2)?;
        Ok(Self {
            context,
            network: network.clone(),
            layers,
            head_weight: head_weight.f_flatten(1, 2)?.into(),
            head_bias: view_parameter(&flat_weights, &network.head.bias)?.into(),
            last_mask_generator: MaskGenerator::new(
                context,
                last_block.noise,
                last_block.output,
                &Window::full(last_block.output),
            )?,
            full_plan: ExecutionPlan::new(context, network, RegionPlan::full(network))?,
            center_plan: ExecutionPlan::new(
                context,
                network,
                RegionPlan::from_center_receptive_field(network),
            )?,
            center_row_plan: ExecutionPlan::new(
                context,
                network,
                RegionPlan::from_center_row_receptive_field(network),
            )?,
            chunk_halving_count: AtomicU32::new(0),
        })
    }

    /// Runs `operation`, which executes `plan`. Halves the chunk size until it fits in GPU memory.
    pub fn run_operation<T>(&self, plan: &ExecutionPlan, operation: impl FnMut() -> Result<T>) -> Result<T> {
        let halve_chunk_size =
            || self.get_chunk_size(plan) > 1 && self.chunk_halving_count.fetch_add(1, Relaxed) < usize::BITS;
        self.context.run_operation(false, halve_chunk_size, operation)
    }

    /// Returns the current number of trials per forward pass of `plan`.
    pub fn get_chunk_size(&self, plan: &ExecutionPlan) -> usize {
        (plan.chunk_size >> self.chunk_halving_count.load(Relaxed)).max(1)
    }

    /// Runs `trials` in chunks, and calls `on_pass` with each in order. Blocks that precede all noise run
    /// once per stimulus.
    pub fn run_forward_passes(
        &self,
        plan: &ExecutionPlan,
        trials: &TrialBatch,
        mut on_pass: impl FnMut(ForwardPass) -> Result<()>,
    ) -> Result<()> {
        let (stimulus_count, trial_count, block_count) =
            (trials.noise_keys.len(), trials.trial_range.len(), self.layers.len());
        let noise_keys = iproduct!(0..stimulus_count, trials.trial_range.clone())
            .map(|(stimulus, trial)| trials.get_noise_key(stimulus, trial));
        let noise_keys = upload_block_keys(self.context, block_count, &Vec::from_iter(noise_keys))?;
        let pixels = Vec::from_iter(trials.images.iter().copied());
        let images =
            self.context.upload_tensor(&pixels, trials.images.shape())?.f_to_kind(self.context.kind)?;
        let deterministic_block_count = self.network.count_deterministic_blocks();

        let chunk_size = self.get_chunk_size(plan);
        for stimulus_range in split_into_chunks(stimulus_count, (chunk_size / trial_count).max(1)) {
            let (mut stem, mut stem_activations) =
                (slice_dimension(&images, 0, stimulus_range.clone())?, Vec::new());
            for (block_index, layer_plan) in plan.layers.iter().enumerate().take(deterministic_block_count) {
                stem = self.convolve(
                    block_index,
                    layer_plan,
                    &self.compute_block_input(block_index, layer_plan, &stem, 1, &noise_keys)?,
                )?;
                stem_activations.extend(self.extract_recorded_activations(block_index, layer_plan, &stem)?);
            }
            for trial_range in split_into_chunks(trial_count, chunk_size) {
                let first_row = stimulus_range.start * trial_count + trial_range.start;
                let noise_keys = slice_dimension(
                    &noise_keys,
                    1,
                    first_row..first_row + stimulus_range.len() * trial_range.len(),
                )?;
                let recorded_activations = stem_activations
                    .iter()
                    .map(|activations| repeat_rows(activations, trial_range.len()))
                    .collect::<Result<_>>()?;
                let mut pass = ForwardPass {
                    last_preactivations: stem.shallow_clone(),
                    last_output: None,
                    noise_keys,
                    recorded_activations,
                };
                let mut repeat_count = trial_range.len();
                for block_index in deterministic_block_count..block_count {
                    self.forward_block(
                        &mut pass,
                        plan,
                        block_index,
                        std::mem::replace(&mut repeat_count, 1),
                    )?;
                }
                on_pass(ForwardPass {
                    last_preactivations: repeat_rows(&pass.last_preactivations, repeat_count)?,
                    ..pass
                })?;
            }
        }
        // Synchronizing here releases the capture lock. Blocking in a download would delay other threads'
        // captures.
        self.context.synchronize()
    }

    /// Advances `pass` through block `block_index`, with each input image repeated `repeat_count` times.
    fn forward_block(
        &self,
        pass: &mut ForwardPass,
        plan: &ExecutionPlan,
        block_index: usize,
        repeat_count: usize,
    ) -> Result<()> {
        let (layer_plan, next_plan) = (&plan.layers[block_index], plan.layers.get(block_index + 1));
        let fused_input = pass.last_output.take();
        let input = fused_input.map_or_else(
            || {
                self.compute_block_input(
                    block_index,
                    layer_plan,
                    &pass.last_preactivations,
                    repeat_count,
                    &pass.noise_keys,
                )
            },
            Ok,
        )?;
        let fused_convolution = self
            .context
            .get_launcher(FastPath::Convolution)
            .zip(self.layers[block_index].packed_kernel.as_ref());
        let Some((launcher, kernel)) = fused_convolution.filter(|_| is_tiling_efficient(layer_plan.map_size))
        else {
            pass.last_preactivations = self.convolve(block_index, layer_plan, &input)?;
            pass.recorded_activations.extend(self.extract_recorded_activations(
                block_index,
                layer_plan,
                &pass.last_preactivations,
            )?);
            return Ok(());
        };
        let mask = next_plan
            .map(|next_plan| generate_packed_mask(next_plan, &pass.noise_keys, block_index))
            .transpose()?
            .flatten();
        let mut epilogue = self.build_epilogue(block_index, next_plan, mask.as_ref());
        let mut window = layer_plan.recorded_window.clone().unwrap_or_default();
        match (next_plan, &layer_plan.recorded_window) {
            (None, None) => window = layer_plan.map_size.map(|size| 0..size),
            // A recording plan does not need the last block's output.
            (None, Some(_)) => epilogue.crop = Default::default(),
            (Some(_), _) => {}
        }
        let convolution = ConvolutionInputs { input: &input, kernel, padding: layer_plan.padding, window };
        let (preactivations, output) = launcher.convolve(convolution, &epilogue)?;
        pass.recorded_activations.extend(
            layer_plan
                .recorded_window
                .is_some()
                .then(|| self.compute_activations(block_index, &preactivations))
                .transpose()?,
        );
        (pass.last_preactivations, pass.last_output) = (preactivations, Some(output));
        Ok(())
    }

    /// Computes the input of block `block_index` from the previous block's `preactivations`, with each image
    /// repeated `repeat_count` times.
    fn compute_block_input(
        &self,
        block_index: usize,
        layer_plan: &LayerPlan,
        preactivations: &Tensor,
        repeat_count: usize,
        noise_keys: &Tensor,
    ) -> Result<Tensor> {
        let Some(previous_block_index) = block_index.checked_sub(1) else {
            return layer_plan.crop_and_pad(preactivations);
        };
        let Some(launcher) = self.context.get_launcher(FastPath::Epilogue) else {
            let input = repeat_rows(
                &layer_plan
                    .crop_and_pad(&self.compute_block_output(previous_block_index, preactivations)?)?,
                repeat_count,
            )?;
            return apply_noise(layer_plan.mask_generator.as_ref(), noise_keys, previous_block_index, input);
        };
        let mask = generate_packed_mask(layer_plan, noise_keys, previous_block_index)?;
        launcher.apply_epilogue(
            preactivations,
            &Epilogue {
                repeat_count,
                ..self.build_epilogue(previous_block_index, Some(layer_plan), mask.as_ref())
            },
        )
    }

    /// Returns the epilogue that computes the input of `next_plan`, or the block's full output if it is `None`.
    fn build_epilogue<'a>(
        &'a self,
        block_index: usize,
        next_plan: Option<&LayerPlan>,
        mask: Option<&'a Mask>,
    ) -> Epilogue<'a> {
        let (block, layer) = (&self.network.blocks[block_index], &self.layers[block_index]);
        let full_extent = ([0..block.output.height, 0..block.output.width], [[0; 2]; 2]);
        let (crop, zero_padding) =
            next_plan.map_or(full_extent, |next_plan| (next_plan.crop.clone(), next_plan.zero_padding));
        let bias_scale_shift = layer.bias_scale_shift.each_ref().map(|vector| &**vector);
        Epilogue {
            bias_scale_shift,
            has_pooling: block.has_pooling,
            crop,
            zero_padding,
            repeat_count: 1,
            mask,
        }
    }

    fn is_epilogue_fused(&self) -> bool {
        self.context.get_launcher(FastPath::Epilogue).is_some()
    }

    fn convolve(&self, block_index: usize, layer_plan: &LayerPlan, input: &Tensor) -> Result<Tensor> {
        let LayerWeights { kernel, bias, .. } = &self.layers[block_index];
        let bias = (!self.is_epilogue_fused()).then_some(&**bias);
        apply_channels_first(input, |input| input.f_conv2d(kernel, bias, 1, layer_plan.padding, 1, 1))
    }

    fn extract_recorded_activations(
        &self,
        block_index: usize,
        layer_plan: &LayerPlan,
        preactivations: &Tensor,
    ) -> Result<Option<Tensor>> {
        layer_plan
            .recorded_window
            .as_ref()
            .map(|window| self.compute_activations(block_index, &crop_feature_map(preactivations, window)?))
            .transpose()
    }

    /// Returns the ReLU activations, as `[row, unit]`.
    fn compute_activations(&self, block_index: usize, preactivations: &Tensor) -> Result<Tensor> {
        let activations = match self.is_epilogue_fused() {
            true => preactivations.f_add(&self.layers[block_index].bias_scale_shift[0])?.f_relu_()?,
            false => preactivations.f_relu()?,
        };
        Ok(activations.f_flatten(1, 3)?)
    }

    /// Returns the units that `plan` records, as `[stimulus, trial, unit]` for each block.
    pub fn record_activations(&self, plan: &ExecutionPlan, trials: &TrialBatch) -> Result<Vec<Array3<f32>>> {
        self.run_operation(plan, || {
            let mut layer_chunks = Vec::from_iter(self.layers.iter().map(|_| Vec::new()));
            self.run_forward_passes(plan, trials, |pass| {
                layer_chunks
                    .iter_mut()
                    .zip(pass.recorded_activations)
                    .for_each(|(chunks, chunk)| chunks.push(chunk));
                Ok(())
            })?;
            layer_chunks
                .iter()
                .map(|chunks| download_trials(chunks, trials.noise_keys.len(), trials.trial_range.len()))
                .collect()
        })
    }

    /// Applies the ReLU, batch norm and pooling of block `block_index`, but not its noise.
    fn compute_block_output(&self, block_index: usize, preactivations: &Tensor) -> Result<Tensor> {
        let layer = &self.layers[block_index];
        let [scale, shift, mean, variance] = layer.norm_parameters.each_ref().map(|vector| Some(&**vector));
        let apply_batch_norm = |preactivations: Tensor| {
            apply_channels_first(&preactivations, |preactivations| {
                // `batch_norm` may dispatch to cuDNN, which needs aligned vectors, and these are unaligned
                // views.
                Ok(preactivations
                    .f_native_batch_norm(scale, shift, mean, variance, false, 0.0, NORM_EPSILON)?
                    .0)
            })
        };
        match (self.network.blocks[block_index].has_pooling, layer.is_monotonic) {
            (false, _) => apply_batch_norm(preactivations.f_relu()?),
            (true, true) => apply_batch_norm(apply_max_pool(preactivations)?.f_relu_()?),
            (true, false) => apply_max_pool(&apply_batch_norm(preactivations.f_relu()?)?),
        }
    }

    /// Returns the last block's output, before its noise.
    pub fn compute_last_output(&self, last_preactivations: &Tensor) -> Result<Tensor> {
        let last_block_index = self.layers.len() - 1;
        match self.context.get_launcher(FastPath::Epilogue) {
            Some(launcher) => launcher
                .apply_epilogue(last_preactivations, &self.build_epilogue(last_block_index, None, None)),
            None => self.compute_block_output(last_block_index, last_preactivations),
        }
    }

    /// Returns the last block's output for a `pass` of the full plan, computing it if necessary.
    pub fn take_last_output(&self, pass: &mut ForwardPass) -> Result<Tensor> {
        pass.last_output.take().map_or_else(|| self.compute_last_output(&pass.last_preactivations), Ok)
    }

    /// Applies the last block's noise and the classifier head to that block's `output`.
    pub fn compute_head_logits(&self, output: Tensor, noise_keys: &Tensor) -> Result<Tensor> {
        let features =
            apply_noise(self.last_mask_generator.as_ref(), noise_keys, self.layers.len() - 1, output)?;
        Ok(features
            .f_flatten(1, 3)?
            .f_to_kind(Kind::Float)?
            .f_linear(&self.head_weight, Some(&*self.head_bias))?)
    }
}

/// Repeats each row `repeat_count` times consecutively.
fn repeat_rows(rows: &Tensor, repeat_count: usize) -> Result<Tensor> {
    let mut shape = rows.size();
    shape.insert(1, repeat_count as i64);
    Ok(rows.f_unsqueeze(1)?.f_expand(shape, false)?.f_flatten(0, 1)?)
}

/// Returns the noise of block `block_index`, in the window that `layer_plan` reads.
fn generate_packed_mask<'a>(
    layer_plan: &'a LayerPlan,
    noise_keys: &Tensor,
    block_index: usize,
) -> Result<Option<Mask<'a>>> {
    layer_plan
        .mask_generator
        .as_ref()
        .map(|mask_generator| mask_generator.generate_packed_mask(&noise_keys.f_get(block_index as i64)?))
        .transpose()
}

/// Applies the noise of block `block_index` to its `output`.
fn apply_noise(
    mask_generator: Option<&MaskGenerator>,
    noise_keys: &Tensor,
    block_index: usize,
    output: Tensor,
) -> Result<Tensor> {
    let Some(mask_generator) = mask_generator else { return Ok(output) };
    Ok(mask_generator.generate_dense_mask(&noise_keys.f_get(block_index as i64)?)?.f_mul_(&output)?)
}

/// Applies 2x2 max pooling. libtorch's `max_pool2d` is slower, because it also stores argmax indices.
fn apply_max_pool(feature_map: &Tensor) -> Result<Tensor> {
    let pool_axis = |feature_map: &Tensor, axis: i64| {
        let end = feature_map.size()[axis as usize] / 2 * 2;
        feature_map.f_slice(axis, 0, end, 2)?.f_maximum(&feature_map.f_slice(axis, 1, end, 2)?)
    };
    Ok(pool_axis(&pool_axis(feature_map, 1)?, 2)?)
}
