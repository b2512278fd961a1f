//! The accuracy and shuffle test measurements.

use std::collections::BTreeMap;
use std::ops::{AddAssign, Range};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use itertools::Itertools;
use mcctl_backend_api::{Sampler, TrialPermutations, split_range_evenly};
use mcctl_spec::codec;
use mcctl_spec::random::{RngKey, RngPurpose};
use mcctl_stats::{AccuracyAccumulator, AccuracyCounter, AccuracyCounts, ShuffleCounts};
use mcctl_task_memory::batching::{BatchPlan, TRIALS_PER_BLOCK, get_shuffle_blocks};
use ndarray::{Array2, Array3};

use crate::context::{InputBatch, TaskContext, ensure_finite};
use crate::parallel::map_reduce_ordered;
use crate::task_io::TaskOutcome;

/// The size limit of a cached permutation table, in `i16` values.
const MAX_CACHED_PERMUTATION_VALUES: usize = 1 << 26;

/// Measures the single-trial, ensemble and no-dropout accuracies on the test images in `shard`.
pub fn measure_accuracy(
    context: &TaskContext,
    test_dropout: Option<f64>,
    shard: Range<usize>,
    trial_count: usize,
) -> Result<TaskOutcome> {
    let (sampler, deterministic_sampler) =
        (context.create_sampler(test_dropout)?, context.create_sampler(Some(0.0))?);
    let count_correct_trials = |image_indices: &[usize]| {
        let input_batch = InputBatch::new(
            &context.images,
            image_indices,
            context.derive_model_key(RngPurpose::AccuracyMasks),
        );
        let create_accumulator = |&image_index: &usize| {
            AccuracyAccumulator::new(context.get_label(image_index), context.network.class_count)
        };
        let mut accumulators: Vec<_> = image_indices.iter().map(create_accumulator).collect();
        for block in split_range_evenly(trial_count, TRIALS_PER_BLOCK) {
            let logits = ensure_finite(sampler.sample_logits(&input_batch.view_trials(block.clone()))?)?;
            accumulators
                .iter_mut()
                .zip(logits.outer_iter())
                .for_each(|(accumulator, logits)| accumulator.add_trials(logits));
            context.progress.advance(image_indices.len() * block.len())?;
        }
        let logits = ensure_finite(deterministic_sampler.sample_logits(&input_batch.view_trials(0..1))?)?;
        let mut counts = AccuracyCounts::default();
        accumulators
            .into_iter()
            .zip(logits.outer_iter())
            .for_each(|(accumulator, logits)| counts += accumulator.finish(logits));
        Ok(counts)
    };
    Ok(TaskOutcome::from_measurement(
        codec::encode(&sum_over_shard(context, shard, (&*sampler, trial_count), count_correct_trials)?),
        None,
    ))
}

/// Measures accuracy with and without per-unit permutation of the trials on the test images in `shard`.
/// `band_height` limits memory use without changing the result.
pub fn measure_shuffle(
    context: &TaskContext,
    test_dropout: Option<f64>,
    shard: Range<usize>,
    trial_count: usize,
    band_height: Option<usize>,
) -> Result<TaskOutcome> {
    let (sampler, network) = (context.create_sampler(test_dropout)?, &context.network);
    // Trials are independent, so all images and all blocks of one length can share the permutations.
    let mut shufflers_by_block_length = BTreeMap::new();
    for trial_count in get_shuffle_blocks(network, trial_count).map(|block| block.len()).unique() {
        let permutations =
            TrialPermutations { key: context.derive_model_key(RngPurpose::TrialOrder), trial_count };
        let shuffler = match band_height {
            Some(band_height) => sampler.create_banded_shuffler(permutations, band_height)?,
            None => sampler.create_shuffler(
                get_permutation_table(permutations, network.last_block().feature_map.value_count()).t(),
            )?,
        };
        shufflers_by_block_length.insert(trial_count, shuffler);
    }
    let count_correct_trials = |image_indices: &[usize]| {
        let input_batch = InputBatch::new(
            &context.images,
            image_indices,
            context.derive_model_key(RngPurpose::ShuffleMasks),
        );
        let score_logits = |logits: Array3<f32>, counter: &mut AccuracyCounter| {
            for (logits, &image_index) in ensure_finite(logits)?.outer_iter().zip(image_indices) {
                *counter += AccuracyCounter::from_logits(logits, context.get_label(image_index));
            }
            anyhow::Ok(())
        };
        let mut counts = ShuffleCounts::default();
        for block in get_shuffle_blocks(network, trial_count) {
            let logits = shufflers_by_block_length[&block.len()]
                .sample_logits(&input_batch.view_trials(block.clone()))?;
            score_logits(logits.intact, &mut counts.intact)?;
            score_logits(logits.shuffled, &mut counts.shuffled)?;
            score_logits(logits.shuffled_after_pool, &mut counts.shuffled_after_pool)?;
            context.progress.advance(image_indices.len() * block.len())?;
        }
        Ok(counts)
    };
    Ok(TaskOutcome::from_measurement(
        codec::encode(&sum_over_shard(context, shard, (&*sampler, trial_count), count_correct_trials)?),
        None,
    ))
}

/// Returns the cached table for `permutations`. A model's shards share it, and generating it is slower than running
/// one shard on a GPU.
fn get_permutation_table(permutations: TrialPermutations, unit_count: usize) -> Arc<Array2<i16>> {
    static PERMUTATION_TABLE_CACHE: Mutex<Vec<(RngKey, Arc<Array2<i16>>)>> = Mutex::new(Vec::new());
    let shape = (unit_count, permutations.trial_count);
    // The cache outlives the task's memory reservation, so large tables are not cached.
    if shape.0 * shape.1 > MAX_CACHED_PERMUTATION_VALUES {
        return Arc::new(permutations.generate_table(unit_count));
    }
    let mut cache = PERMUTATION_TABLE_CACHE.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, table)) =
        cache.iter().find(|(key, table)| (*key, table.dim()) == (permutations.key, shape))
    {
        return table.clone();
    }
    let table = Arc::new(permutations.generate_table(unit_count));
    // Blocks of trials have at most two lengths.
    cache.insert(0, (permutations.key, table.clone()));
    cache.truncate(2);
    table
}

fn sum_over_shard<T: AddAssign + Default + Send>(
    context: &TaskContext,
    shard: Range<usize>,
    (sampler, trial_count): (&dyn Sampler, usize),
    count_correct_trials: impl Fn(&[usize]) -> Result<T> + Sync,
) -> Result<T> {
    context.progress.set_total_count(shard.len() * trial_count);
    let mut total_counts = T::default();
    map_reduce_ordered(
        &context.fold.test_indices[shard],
        BatchPlan::new(sampler, trial_count),
        count_correct_trials,
        |counts| {
            total_counts += counts;
            Ok(())
        },
    )?;
    Ok(total_counts)
}
