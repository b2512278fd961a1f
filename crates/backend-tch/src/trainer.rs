//! Trains one epoch. All inputs of a step, including the step index, are in device memory, so a step can be
//! replayed as a CUDA graph, and nothing is copied to the host until the epoch ends.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use bytes::Bytes;
use mcctl_backend_api::{ADAM, EpochInput, ImagesView, OptimizerConfig, Progress, TrainingState};
use mcctl_model::{ImageShape, Network};
use tch::{Kind, Tensor};

use crate::device_context::DeviceContext;
use crate::fast_paths::FastPath;
use crate::masks::upload_block_keys;
use crate::tensors::{
    ImmutableTensor, apply_channels_first, download_tensor, slice_dimension, split_into_chunks,
    to_torch_shape,
};
use crate::training_model::{TrainingBatch, TrainingModel};

/// The interpolation and padding modes of `grid_sampler_2d`.
const BILINEAR_INTERPOLATION: i64 = 0;
const BORDER_PADDING: i64 = 1;
/// libtorch initializes lazily during the first steps, which must not be captured.
const GRAPH_WARMUP_STEP_COUNT: usize = 2;
/// The maximum number of queued steps, which bounds the lag of progress reports and cancellation. Their
/// images are augmented in one batch.
const STEPS_PER_SYNC: usize = 32;

/// The context of an error that occurred during graph capture.
#[derive(Debug, thiserror::Error)]
#[error("cannot capture a training step as a CUDA graph")]
pub struct GraphCaptureError;

/// Caches the most recently used data set on the device, for all concurrently training networks.
#[derive(Default)]
pub struct DatasetCache(Mutex<Option<Arc<DeviceDataset>>>);

struct DeviceDataset {
    tensor: ImmutableTensor,
    /// The cache key is this buffer's address, which cannot be reused while the buffer is referenced.
    pixels: Bytes,
}

struct EpochTrainer<'a> {
    context: DeviceContext,
    model: TrainingModel<'a>,
    optimizer: OptimizerConfig,
    first_moment: Tensor,
    second_moment: Tensor,
    dataset: Arc<DeviceDataset>,
    /// This field and the next three have one entry per example.
    image_indices: Tensor,
    labels: Tensor,
    warps: Tensor,
    noise_keys: Tensor,
    /// `[step, 2]`.
    step_size_and_epsilon: Tensor,
    /// `[step, example, row, column, channel]`: the images of the steps until the next synchronization.
    augmented_images: Tensor,
    /// The next step's index, its index in `augmented_images`, and then its example indices.
    cursor: Tensor,
    cursor_increment: Tensor,
    loss_sum: Tensor,
}

/// Trains on `epoch_input`, and returns the mean loss. `state` is updated only on success.
pub fn train_epoch(
    context: DeviceContext,
    dataset_cache: &DatasetCache,
    network: &Network,
    state: &mut TrainingState,
    epoch_input: &EpochInput,
    progress: &Progress,
) -> Result<f64> {
    let (example_count, batch_size) =
        (epoch_input.examples.len(), epoch_input.optimizer.batch_size.min(epoch_input.examples.len()).max(1));
    let mut reported_example_count = 0;
    let run_attempt = || {
        let trainer = EpochTrainer::new(
            context,
            dataset_cache.get_or_upload(context, epoch_input.images)?,
            network,
            state,
            epoch_input,
            batch_size,
        )?;
        let (run_full_step, mut replay) = (|| trainer.run_step(batch_size), None);
        for (step_index, example_range) in split_into_chunks(example_count, batch_size).enumerate() {
            if step_index.is_multiple_of(STEPS_PER_SYNC) {
                trainer.augment_images(
                    example_range.start..example_count.min(example_range.start + STEPS_PER_SYNC * batch_size),
                )?;
            }
            if let Some(accelerator) =
                context.get_accelerator(FastPath::Graphs).filter(|_| step_index == GRAPH_WARMUP_STEP_COUNT)
            {
                replay = Some(accelerator.capture_graph(&run_full_step).context(GraphCaptureError)?);
            }
            let replay = replay.as_ref().filter(|_| example_range.len() == batch_size);
            replay.map_or_else(|| trainer.run_step(example_range.len()), |replay| replay())?;
            if (step_index + 1).is_multiple_of(STEPS_PER_SYNC) {
                context.synchronize()?;
            }
            // A retry after out-of-memory repeats the first steps, which must not be reported twice.
            let completed_example_count = reported_example_count.max(example_range.end);
            progress.advance(
                completed_example_count
                    - std::mem::replace(&mut reported_example_count, completed_example_count),
            )?;
        }
        context.synchronize()?;
        let [weights, first_moment, second_moment] =
            [&trainer.model.flat_weights, &trainer.first_moment, &trainer.second_moment].map(download_tensor);
        let step_count = state.step_count + example_count.div_ceil(batch_size) as u64;
        let trained_state = TrainingState {
            weights: weights?,
            first_moment: first_moment?,
            second_moment: second_moment?,
            step_count,
        };
        Ok((trained_state, trainer.loss_sum.f_double_value(&[])? / example_count as f64))
    };
    let loss;
    (*state, loss) = context.run_operation(true, || false, run_attempt)?;

    Ok(loss)
}

impl DatasetCache {
    fn get_or_upload(&self, context: DeviceContext, images: ImagesView) -> Result<Arc<DeviceDataset>> {
        let mut cached_dataset = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(dataset) =
            cached_dataset.as_ref().filter(|dataset| std::ptr::eq(&*dataset.pixels, &**images.pixels))
        {
            return Ok(dataset.clone());
        }
        let ImageShape { height, width, channel_count } = images.shape;
        // The copy is synchronous, so other streams may read the tensor afterwards.
        let tensor =
            context.upload_tensor(images.pixels, &[images.labels.len(), height, width, channel_count])?;
        let dataset = DeviceDataset { tensor: tensor.into(), pixels: images.pixels.clone() };
        Ok(cached_dataset.insert(Arc::new(dataset)).clone())
    }
}

impl<'a> EpochTrainer<'a> {
    fn new(
        context: DeviceContext,
        dataset: Arc<DeviceDataset>,
        network: &'a Network,
        state: &TrainingState,
        epoch_input: &EpochInput,
        batch_size: usize,
    ) -> Result<Self> {
        let (examples, example_count, step_count) = (
            &epoch_input.examples,
            epoch_input.examples.len(),
            epoch_input.examples.len().div_ceil(batch_size),
        );
        let labels = Vec::from_iter(
            examples.iter().map(|example| i64::from(epoch_input.images.labels[example.image_index])),
        );
        let step_size_and_epsilon = (1..=step_count as u64).map(|step| {
            ADAM.apply_bias_correction(epoch_input.optimizer.learning_rate, state.step_count + step)
        });
        let step_size_and_epsilon = Vec::from_iter(
            step_size_and_epsilon.flat_map(|(step_size, epsilon)| [step_size as f32, epsilon as f32]),
        );
        let shape = epoch_input.images.shape;
        let augmented_shape =
            [step_count.min(STEPS_PER_SYNC), batch_size, shape.height, shape.width, shape.channel_count];
        Ok(Self {
            context,
            model: TrainingModel::new(context, network, &state.weights)?,
            optimizer: epoch_input.optimizer,
            first_moment: context.upload_tensor(&state.first_moment, &[network.trainable_value_count])?,
            second_moment: context.upload_tensor(&state.second_moment, &[network.trainable_value_count])?,
            dataset,
            image_indices: context.upload_tensor(
                &Vec::from_iter(examples.iter().map(|example| example.image_index as i64)),
                &[example_count],
            )?,
            labels: context.upload_tensor(&labels, &[example_count])?,
            warps: context.upload_tensor(
                &Vec::from_iter(examples.iter().flat_map(|example| example.warp).flatten()),
                &[example_count, 2, 3],
            )?,
            noise_keys: upload_block_keys(
                context,
                network.blocks.len(),
                &Vec::from_iter(examples.iter().map(|example| example.noise_key)),
            )?,
            step_size_and_epsilon: context.upload_tensor(&step_size_and_epsilon, &[step_count, 2])?,
            augmented_images: Tensor::f_empty(
                to_torch_shape(&augmented_shape),
                (context.kind, context.device),
            )?,
            cursor: context.upload_tensor(
                &Vec::from_iter([0, 0].into_iter().chain(0..batch_size as i64)),
                &[2 + batch_size],
            )?,
            cursor_increment: context.upload_tensor(
                &[vec![1, 1], vec![batch_size as i64; batch_size]].concat(),
                &[2 + batch_size],
            )?,
            loss_sum: Tensor::f_zeros([], (Kind::Double, context.device))?,
        })
    }

    /// Writes the augmented images of `example_range` to `augmented_images`.
    fn augment_images(&self, example_range: Range<usize>) -> Result<()> {
        let pixels = self
            .dataset
            .tensor
            .f_index_select(0, &slice_dimension(&self.image_indices, 0, example_range.clone())?)?;
        let normalized_images = pixels.f_to_kind(Kind::Float)?.f_div_scalar_(127.5)?.f_sub_scalar_(1.0)?;
        let warps = slice_dimension(&self.warps, 0, example_range.clone())?;
        let warped_images = apply_channels_first(&normalized_images, |images| {
            let grid = Tensor::f_affine_grid_generator(&warps, images.size(), false)?;
            images.f_grid_sampler_2d(&grid, BILINEAR_INTERPOLATION, BORDER_PADDING, false)
        })?;
        slice_dimension(&self.augmented_images.f_flatten(0, 1)?, 0, 0..example_range.len())?
            .f_copy_(&warped_images)?;
        _ = self.cursor.f_get(1)?.f_zero_()?;
        Ok(())
    }

    /// Runs the next training step, on `batch_size` examples.
    fn run_step(&self, batch_size: usize) -> Result<()> {
        let [step_index, buffer_index, example_indices] =
            [0..1, 1..2, 2..2 + batch_size].map(|range| slice_dimension(&self.cursor, 0, range));
        let example_indices = example_indices?;
        let (loss, gradient) = self.model.compute_loss_and_gradient(TrainingBatch {
            images: slice_dimension(
                &self.augmented_images.f_index_select(0, &buffer_index?)?.f_get(0)?,
                0,
                0..batch_size,
            )?,
            noise_keys: self.noise_keys.f_index_select(1, &example_indices)?,
            labels: self.labels.f_index_select(0, &example_indices)?,
        })?;
        self.apply_adam(gradient, &self.step_size_and_epsilon.f_index_select(0, &step_index?)?.f_view([2])?)?;
        _ = self.loss_sum.shallow_clone().f_add_(&loss.f_mul_scalar(batch_size as f64)?)?;
        _ = self.cursor.shallow_clone().f_add_(&self.cursor_increment)?;
        Ok(())
    }

    fn apply_adam(&self, mut gradient: Tensor, step_size_and_epsilon: &Tensor) -> Result<()> {
        let Network { kernel_value_count, trainable_value_count, .. } = *self.model.network;
        let (mut weights, weight_decay) = (
            slice_dimension(&self.model.flat_weights, 0, 0..trainable_value_count)?,
            2.0 * self.optimizer.l2,
        );
        let [mut first_moment, mut second_moment] =
            [&self.first_moment, &self.second_moment].map(Tensor::shallow_clone);
        if let Some(launcher) = self.context.get_launcher(FastPath::Adam) {
            return launcher.apply_adam(
                [&weights, &first_moment, &second_moment],
                &gradient,
                step_size_and_epsilon,
                (kernel_value_count, weight_decay),
            );
        }
        _ = slice_dimension(&gradient, 0, 0..kernel_value_count)?
            .f_add_(&slice_dimension(&weights, 0, 0..kernel_value_count)?.f_mul_scalar(weight_decay)?)?;
        _ = first_moment.f_lerp_(&gradient, 1.0 - ADAM.beta1)?;
        _ = second_moment.f_lerp_(&gradient.f_square_()?, 1.0 - ADAM.beta2)?;
        let divisor = second_moment
            .f_sqrt()?
            .f_add_(&step_size_and_epsilon.f_get(1)?)?
            .f_div_(&step_size_and_epsilon.f_get(0)?.f_neg()?)?;
        _ = weights.f_addcdiv_(&first_moment, &divisor)?;
        Ok(())
    }
}
