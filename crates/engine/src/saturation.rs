//! The saturation measurement: linear decoders of the last layer's center units. The training set is not
//! stored.

use anyhow::{Context, Result};
use itertools::iproduct;
use mcctl_decoding::{Decoders, Scores, TrainingSet};
use mcctl_spec::codec;
use mcctl_spec::random::RngPurpose;
use mcctl_stats::shuffle_trials;
use mcctl_task_memory::batching::BatchPlan;
use ndarray::{Array3, ArrayViewMut2, Axis};
use rayon::prelude::*;

use crate::context::{InputBatch, TaskContext, ensure_finite};
use crate::parallel::map_reduce_ordered;
use crate::task_io::TaskOutcome;

/// Fits and scores `subset_count` decoders for each of `population_sizes`.
pub fn measure_saturation(
    context: &TaskContext,
    test_dropout: Option<f64>,
    population_sizes: &[usize],
    subset_count: usize,
    [train_image_count, test_image_count]: [usize; 2],
    trial_count: usize,
) -> Result<TaskOutcome> {
    let (train_indices, test_indices) =
        (&context.fold.train_indices[..train_image_count], &context.fold.test_indices[..test_image_count]);
    let neuron_count = context.network.last_block().feature_map.channel_count;
    let sampler = context.create_sampler(test_dropout)?;
    context.progress.set_total_count((train_image_count + test_image_count) * trial_count);
    let sample_last_layer = |image_indices: &[usize]| -> Result<Array3<f32>> {
        let input_batch = InputBatch::new(
            &context.images,
            image_indices,
            context.derive_model_key(RngPurpose::SaturationMasks),
        );
        let last_layer_responses = sampler
            .sample_center_units(&input_batch.view_trials(0..trial_count))?
            .pop()
            .context("the network has no layers")?;
        context.progress.advance(image_indices.len() * trial_count)?;
        Ok(ensure_finite(last_layer_responses)?)
    };
    let permutation_key = context.derive_model_key(RngPurpose::TrialOrder);

    let mut training_set = TrainingSet::new(neuron_count, trial_count);
    map_reduce_ordered(
        train_indices,
        BatchPlan::new(&*sampler, trial_count)
            .with_result_bytes(size_of::<f32>() * trial_count * neuron_count),
        sample_last_layer,
        |responses| {
            for responses in responses.outer_iter() {
                training_set.push(responses, context.get_label(train_indices[training_set.image_count()]))?;
            }
            Ok(())
        },
    )?;
    // The populations of one subset are nested, so that its curve isolates the effect of adding neurons.
    let sample_population = |(&size, subset_index)| {
        context.derive_data_key(RngPurpose::DecoderNeurons).fold_in(subset_index).sample(neuron_count, size)
    };
    let populations = Vec::from_iter(iproduct!(population_sizes, 0..subset_count).map(sample_population));
    let shuffle_training_image = |training_image_index: usize, responses: ArrayViewMut2<f32>| {
        shuffle_trials(responses, permutation_key.fold_in(train_indices[training_image_index]))
    };
    let is_cancelled = || context.progress.is_cancelled();
    let decoders = Decoders::fit(
        training_set,
        context.network.class_count,
        &populations,
        &shuffle_training_image,
        &is_cancelled,
    )?;

    let score_images = |image_indices: &[usize]| {
        let responses = sample_last_layer(image_indices)?;
        let score_image = |(index, &image_index): (usize, &usize)| {
            let intact_responses = responses.index_axis(Axis(0), index);
            let mut shuffled_responses = intact_responses.to_owned();
            shuffle_trials(shuffled_responses.view_mut(), permutation_key.fold_in(image_index));
            Ok(decoders.score_image(
                intact_responses,
                shuffled_responses.view(),
                context.get_label(image_index),
            )?)
        };
        image_indices.par_iter().enumerate().map(score_image).collect()
    };
    let mut total_scores = Scores::default();
    map_reduce_ordered(
        test_indices,
        BatchPlan::new(&*sampler, trial_count),
        score_images,
        |scores: Vec<Scores>| {
            scores.into_iter().for_each(|scores| total_scores.merge(scores));
            Ok(())
        },
    )?;
    Ok(TaskOutcome::from_measurement(codec::encode(&decoders.summarize(&total_scores)), None))
}
