//! The traits that a back end implements. Their arguments and return values use only host arrays.

use std::ops::Range;

use anyhow::{Result, bail};
use mcctl_model::Network;
use mcctl_random::RngKey;
use ndarray::{Array2, Array3, ArrayView2, ArrayView4};

use crate::{EpochInput, Hardware, Progress, TrainingState};

/// Runs training epochs and inference on one device.
pub trait Backend: Send + Sync {
    /// Describes the device and precision, for recording with each result.
    fn get_hardware(&self) -> Hardware;

    /// Returns the GPU's current state, or `None` on a CPU.
    fn get_gpu_state(&self) -> Option<GpuState> {
        None
    }

    /// Takes one optimizer step per batch of `epoch` and advances `progress` by one unit per example. Returns
    /// the mean cross-entropy.
    fn train_epoch(
        &self,
        network: &Network,
        state: &mut TrainingState,
        epoch: &EpochInput,
        progress: &Progress,
    ) -> Result<f64>;

    /// Prepares `weights`, in the layout of [`Network::list_parameters`], for inference.
    fn create_sampler(&self, network: &Network, weights: &[f32]) -> Result<Box<dyn Sampler>>;
}

/// A snapshot of one GPU, for status reports.
#[derive(Clone, Debug, PartialEq)]
pub struct GpuState {
    /// The number of networks that should train on this GPU concurrently.
    pub training_slot_count: usize,
    /// `None` if the driver does not report usage.
    pub usage: Option<GpuUsage>,
    /// The names of the fast paths that passed their self-tests.
    pub fast_paths: Vec<String>,
}

/// A GPU's memory use and utilization, summed over all processes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GpuUsage {
    pub total_bytes: u64,
    pub used_bytes: u64,
    pub utilization_percent: u32,
}

/// Runs inference with fixed weights. Returned arrays have the shape `[stimulus, trial, unit]`.
pub trait Sampler: Sync {
    /// Returns the number of trials per call that amortizes the call overhead.
    fn get_batch_size(&self) -> usize;

    /// Returns the center units of each block, one unit per channel.
    fn sample_center_units(&self, trials: &TrialBatch) -> Result<Vec<Array3<f32>>>;

    /// Returns row `height / 2` of each block's ReLU feature map, with the same noise as
    /// [`Self::sample_center_units`]. Units are ordered `[column, channel]`.
    fn sample_center_rows(&self, trials: &TrialBatch) -> Result<Vec<Array3<f32>>>;

    /// Returns the classifier's logits, one unit per class.
    fn sample_logits(&self, trials: &TrialBatch) -> Result<Array3<f32>>;

    /// Prepares the shuffle test. `permutations[trial, unit]` is the trial from which a unit of the last
    /// feature map takes its response. Units are ordered `[row, column, channel]`; the pooled map uses a
    /// prefix of them.
    fn create_shuffler(&self, permutations: ArrayView2<i16>) -> Result<Box<dyn Shuffler + '_>>;

    /// Like [`Self::create_shuffler`], with bit-identical results but less memory: stores `band_height` rows
    /// of the last feature map at a time and generates each permutation on demand.
    fn create_banded_shuffler(
        &self,
        _permutations: TrialPermutations,
        _band_height: usize,
    ) -> Result<Box<dyn Shuffler + '_>> {
        bail!("banded shuffling is supported only by the native back end")
    }
}

/// Defines one permutation of the trials per unit for the shuffle test.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TrialPermutations {
    pub key: RngKey,
    pub trial_count: usize,
}

/// Computes logits with and without per-unit permutation of the trials.
pub trait Shuffler: Sync {
    /// `trials.trial_range` must have the same length as the permutations.
    fn sample_logits(&self, trials: &TrialBatch) -> Result<ShuffledLogits>;
}

/// The shuffle test's logits, each of shape `[stimulus, trial, class]`.
pub struct ShuffledLogits {
    /// Without permutation.
    pub intact: Array3<f32>,
    /// With trials permuted before the last max pool.
    pub shuffled: Array3<f32>,
    /// With trials permuted after the last max pool.
    pub shuffled_after_pool: Array3<f32>,
}

/// A batch of stimuli and the range of trials to sample for each.
pub struct TrialBatch<'a> {
    /// Shape `[stimulus, row, column, channel]`, normalized to [-1, 1].
    pub images: ArrayView4<'a, f32>,
    /// One noise key per stimulus.
    pub noise_keys: &'a [RngKey],
    /// The trial indices.
    pub trial_range: Range<usize>,
}

impl TrialPermutations {
    /// Writes the permutation of `unit_index` into `permutation`, whose length must be `trial_count`.
    pub fn generate_permutation(&self, unit_index: usize, permutation: &mut [i16]) {
        permutation.iter_mut().zip(0..).for_each(|(entry, trial)| *entry = trial);
        self.key.fold_in(unit_index).shuffle(permutation);
    }

    /// Returns the permutations of units `0..unit_count`, with shape `[unit, trial]`.
    pub fn generate_table(&self, unit_count: usize) -> Array2<i16> {
        let mut table = Array2::zeros((unit_count, self.trial_count));
        for (unit_index, permutation) in table.rows_mut().into_iter().enumerate() {
            self.generate_permutation(unit_index, permutation.into_slice().unwrap_or_default());
        }
        table
    }
}

impl TrialBatch<'_> {
    /// Returns the noise key of one trial. Each block folds its own index into this key.
    pub fn get_noise_key(&self, stimulus_index: usize, trial_index: usize) -> RngKey {
        self.noise_keys[stimulus_index].fold_in(trial_index)
    }
}
