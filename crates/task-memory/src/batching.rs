//! How a measurement's trials are split into blocks, and its stimuli into groups.

use std::ops::Range;

use mcctl_backend_api::{Sampler, split_range_evenly};
use mcctl_model::Network;

/// The maximum number of trials of one stimulus in memory at a time.
pub const TRIALS_PER_BLOCK: usize = 4096;
/// The block size of the population measurement, whose center rows are about ten times as large as the
/// center units.
pub const POPULATION_TRIALS_PER_BLOCK: usize = 512;
/// The target number of last feature map values in one block of permuted trials.
const SHUFFLE_BLOCK_VALUE_COUNT: usize = 1 << 24;
/// With fewer trials per block, too many pairs of units would be assigned the same trial.
const MIN_SHUFFLE_BLOCK_TRIALS: usize = 256;
/// The maximum size of one thread's unmerged results.
const MAX_GROUP_BYTES: usize = 32 << 20;

/// Returns the blocks of trials within which units are permuted. They affect the result, so they depend only
/// on the task.
pub fn get_shuffle_blocks(network: &Network, trial_count: usize) -> impl Iterator<Item = Range<usize>> {
    let max_block_length = SHUFFLE_BLOCK_VALUE_COUNT / network.last_block().feature_map.value_count();
    split_range_evenly(trial_count, max_block_length.clamp(MIN_SHUFFLE_BLOCK_TRIALS, TRIALS_PER_BLOCK))
}

/// How stimuli are grouped into sampler calls.
#[derive(Clone, Copy)]
pub struct BatchPlan {
    /// The number of stimuli per sampler call.
    pub group_size: usize,
    /// The size of one stimulus's result until it is merged.
    pub result_bytes: usize,
}

impl BatchPlan {
    /// Like [`Self::from_batch_size`], with the batch size of `sampler`.
    pub fn new(sampler: &dyn Sampler, trial_count: usize) -> Self {
        Self::from_batch_size(sampler.get_batch_size(), trial_count)
    }

    /// Groups enough stimuli of `trial_count` trials to fill the sampler's `batch_size`.
    pub fn from_batch_size(batch_size: usize, trial_count: usize) -> Self {
        Self { group_size: (batch_size / trial_count).max(1), result_bytes: 1 }
    }

    /// Returns the maximum number of unmerged groups per thread.
    pub fn get_groups_per_thread(self) -> usize {
        (MAX_GROUP_BYTES / (self.group_size * self.result_bytes)).clamp(1, 8)
    }

    /// Sets the result size per stimulus, and shrinks the group so that its results fit in one thread's
    /// limit.
    pub fn with_result_bytes(self, result_bytes: usize) -> Self {
        let result_bytes = result_bytes.max(1);
        Self { group_size: self.group_size.min(MAX_GROUP_BYTES / result_bytes).max(1), result_bytes }
    }
}
