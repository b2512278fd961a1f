//! The training task: one epoch's example order and augmentation, test set evaluation and checkpoint.

use anyhow::{Result, bail};
use mcctl_backend_api::{EpochInput, TrainingExample, TrainingState};
use mcctl_model::weights;
use mcctl_spec::random::{RngKey, RngPurpose};
use mcctl_spec::{Augmentation, Checkpoint, Digest, ImageShape, TaskOutput, WeightSource, codec};
use mcctl_stats::{AccuracyCounter, EpochSummary};
use mcctl_task_memory::batching::BatchPlan;

use crate::context::{Diverged, InputBatch, TaskContext, ensure_finite};
use crate::parallel::map_reduce_ordered;
use crate::task_io::TaskOutcome;

/// The number of test images whose evaluation has about the compute cost of training on one image.
const TEST_IMAGES_PER_PROGRESS_UNIT: usize = 4;

/// Trains for one epoch from the parent checkpoint and returns the new checkpoint.
pub fn train_epoch(context: &TaskContext) -> Result<TaskOutcome> {
    let TaskContext { task, network, fold, .. } = context;
    let WeightSource::Trained(optimizer) = task.training_config.weight_source else {
        bail!("imported weights are not trained")
    };
    let mut state = restore_state(context)?;

    context
        .progress
        .set_total_count(fold.train_indices.len() + fold.test_indices.len() / TEST_IMAGES_PER_PROGRESS_UNIT);
    let epoch_input =
        EpochInput { images: context.images.view(), examples: generate_examples(context), optimizer };
    let loss = context.backend.train_epoch(network, &mut state, &epoch_input, context.progress)?;
    let mut state_values = state.weights.iter().chain(&state.first_moment).chain(&state.second_moment);
    if !(loss.is_finite() && state_values.all(|value| value.is_finite())) {
        bail!(Diverged);
    }

    let compute_norm =
        |kernel: &[f32]| kernel.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
    let weight_norms =
        network.blocks.iter().map(|block| compute_norm(&state.weights[block.kernel.range.clone()])).collect();
    let summary =
        EpochSummary { loss, test_accuracy: evaluate_test_set(context, &state.weights)?, weight_norms };

    // The label makes each checkpoint's blobs unique, so that they can be deleted independently.
    let parent =
        task.get_input_weights_digest().map_or("initial weights".into(), |parent| parent.to_string());
    let checkpoint_label = format!("task {}, epoch {}, from {parent}", task.id, task.epoch);
    let blobs = [
        weights::encode_weights(network, &state.weights, state.step_count, Some(&checkpoint_label))?,
        weights::encode_optimizer_state(
            [&state.first_moment, &state.second_moment],
            state.step_count,
            &checkpoint_label,
        )?,
    ];
    let checkpoint = Checkpoint {
        weights_digest: Digest::hash_bytes(&blobs[0]),
        optimizer_digest: Digest::hash_bytes(&blobs[1]),
    };
    Ok(TaskOutcome {
        output: TaskOutput::Checkpoint(checkpoint),
        summary: codec::encode(&summary),
        blobs: blobs.map(Into::into).into(),
    })
}

/// Returns the state to resume from. Without a parent checkpoint, Adam's moments start at zero.
fn restore_state(context: &TaskContext) -> Result<TrainingState> {
    let weights = context.weights.clone();
    let Some(parent) = context.task.parent else { return Ok(TrainingState::new(&context.network, weights)) };
    let ([first_moment, second_moment], step_count) =
        weights::decode_optimizer_state(context.inputs.get_blob(parent.optimizer_digest)?)?;
    Ok(TrainingState { weights, first_moment, second_moment, step_count })
}

fn generate_examples(context: &TaskContext) -> Vec<TrainingExample> {
    let derive_key = |purpose| context.derive_model_key(purpose).fold_in(context.task.epoch as usize);
    let mut example_order = context.fold.train_indices.clone();
    derive_key(RngPurpose::BatchOrder).shuffle(&mut example_order);
    let (warp_key, noise_key) = (derive_key(RngPurpose::Augmentation), derive_key(RngPurpose::TrainingMasks));
    let create_example = |image_index| TrainingExample {
        image_index,
        warp: sample_warp(
            context.task.training_config.augmentation,
            warp_key.fold_in(image_index),
            context.images.shape,
        ),
        noise_key: noise_key.fold_in(image_index),
    };
    example_order.into_iter().map(create_example).collect()
}

fn sample_warp(augmentation: Augmentation, key: RngKey, shape: ImageShape) -> [[f32; 3]; 2] {
    let (sin, cos) = libm::sincos((augmentation.rotation * key.uniform_signed(0)).to_radians());
    // Each axis spans -1 to 1.
    let max_shift = 2.0 * augmentation.shift;
    let flip_sign = if augmentation.flip && key.uniform_signed(3) < 0.0 { -1.0 } else { 1.0 };
    // Both axes span -1 to 1, so without this correction a rotation would shear a non-square image.
    let aspect_ratio = shape.width as f64 / shape.height as f64;
    let x = [cos * flip_sign, -sin / aspect_ratio, max_shift * key.uniform_signed(1)];
    let y = [sin * flip_sign * aspect_ratio, cos, max_shift * key.uniform_signed(2)];
    [x, y].map(|row| row.map(|value| value as f32))
}

/// Evaluates one trial of each test image.
fn evaluate_test_set(context: &TaskContext, weights: &[f32]) -> Result<AccuracyCounter> {
    let sampler = context.backend.create_sampler(&context.network, weights)?;
    let noise_key = context.derive_model_key(RngPurpose::TestMasks).fold_in(context.task.epoch as usize);
    let score_images = |image_indices: &[usize]| {
        let logits =
            ensure_finite(sampler.sample_logits(
                &InputBatch::new(&context.images, image_indices, noise_key).view_trials(0..1),
            )?)?;
        context.progress.advance(image_indices.len() / TEST_IMAGES_PER_PROGRESS_UNIT)?;
        Ok(logits
            .outer_iter()
            .zip(image_indices)
            .map(|(logits, &image_index)| {
                AccuracyCounter::from_logits(logits, context.get_label(image_index))
            })
            .collect())
    };
    let mut total_accuracy = AccuracyCounter::default();
    map_reduce_ordered(
        &context.fold.test_indices,
        BatchPlan::new(&*sampler, 1),
        score_images,
        |counters: Vec<AccuracyCounter>| {
            counters.into_iter().for_each(|counter| total_accuracy += counter);
            Ok(())
        },
    )?;
    Ok(total_accuracy)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn warp_is_a_bounded_rigid_transform_in_pixel_space() {
        let shape = ImageShape { height: 10, width: 40, channel_count: 1 };
        let warps = Vec::from_iter(
            (0..1000).map(|image| sample_warp(Augmentation::PAPER, RngKey(3).fold_in(image), shape)),
        );
        for [[a, b, x], [c, d, y]] in &warps {
            let (b, c) = (b * 4.0, c / 4.0);
            assert!((a * a + c * c - 1.0).abs() < 1e-5 && (a * b + c * d).abs() < 1e-5);
            assert!(*d >= 15f32.to_radians().cos() && x.abs() <= 0.2 && y.abs() <= 0.2);
        }
        assert!((450..550).contains(&warps.iter().filter(|warp| warp[0][0] < 0.0).count()));
    }

    #[test]
    fn each_augmentation_setting_bounds_only_its_own_transform() {
        let shape = ImageShape { height: 8, width: 8, channel_count: 1 };
        // Returns each coefficient's maximum difference from the identity, in hundredths.
        let compute_max_deviations = |augmentation| {
            let warps = Vec::from_iter(
                (0..2000).map(|image| sample_warp(augmentation, RngKey(3).fold_in(image), shape)),
            );
            let identity = [1.0, 0.0, 0.0, 0.0, 1.0, 0.0];
            std::array::from_fn::<_, 6, _>(|index| {
                let deviations =
                    warps.iter().map(|warp| (warp.as_flattened()[index] - identity[index]).abs());
                (100.0 * deviations.fold(0.0, f32::max)).round() as u32
            })
        };
        let no_augmentation = Augmentation::NONE;
        assert_eq!(sample_warp(no_augmentation, RngKey(3), shape), [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]]);
        assert_eq!(
            compute_max_deviations(Augmentation { flip: true, ..no_augmentation }),
            [200, 0, 0, 0, 0, 0]
        );
        assert_eq!(
            compute_max_deviations(Augmentation { shift: 0.25, ..no_augmentation }),
            [0, 0, 50, 0, 0, 50]
        );
        assert_eq!(
            compute_max_deviations(Augmentation { rotation: 30.0, ..no_augmentation }),
            [13, 50, 0, 50, 13, 0]
        );
    }
}
