//! Estimates the peak memory of [`PopulationStatistics::compute`](crate::PopulationStatistics::compute) from the shape
//! of its input.
//!
//! Algorithms are selected by shape only. A memory budget limits only the thread count, which affects no result. Sizes
//! in this module are counts of `f64` values, unless their names end in `bytes`.

use ndarray::ArrayView2;

use crate::analysis::AnalysisOptions;
use crate::blocks::{BLOCK_ROWS, is_large_population};
use crate::bootstrap::{MAX_BLOCK_WEIGHTS, RESAMPLE_COUNT};
use crate::factor::{
    FOLD_COUNT, MAX_DUAL_ROWS, MIN_FACTOR_NEURONS, ModeSums, is_matrix_free, list_fit_candidates,
};
use crate::geometry::is_noise_matrix_free;
use crate::missing::has_missing_values;
use crate::population::{BATCH_VALUE_COUNT, MAX_SHARDS};

/// The properties of a recording that determine the memory usage of its analysis.
#[derive(Clone, Copy, Debug)]
pub struct MemoryModel {
    neuron_count: usize,
    stimulus_count: usize,
    /// The total over all stimuli and the blank.
    total_trial_count: usize,
    max_trial_count: usize,
    has_missing_values: bool,
    has_blank: bool,
    has_steps: bool,
    has_positions: bool,
    is_basic: bool,
    factor_neuron_count: usize,
    /// The maximum neuron count of any stimulus's factor fit.
    max_fit_neuron_count: usize,
}

/// The memory of one stage of the analysis: a shared part, and a part for each thread.
struct StageMemory {
    shared_size: usize,
    per_thread_size: usize,
}

impl MemoryModel {
    /// Models the analysis of `responses_by_stimulus` and `blank_responses`, each `[trial, neuron]`. `has_positions`
    /// includes the memory of a [`DistanceRegression`](crate::DistanceRegression).
    pub fn new(
        responses_by_stimulus: &[ArrayView2<f64>],
        blank_responses: Option<ArrayView2<f64>>,
        options: &AnalysisOptions,
        has_positions: bool,
    ) -> Self {
        let iter_responses = || {
            responses_by_stimulus
                .iter()
                .map(|trials| trials.view())
                .chain(blank_responses.as_ref().map(|blank_responses| blank_responses.view()))
        };
        let count_fit_neurons = |trials: &ArrayView2<f64>| match options.factor_neuron_indices.len() {
            neuron_count if is_large_population(neuron_count) => {
                list_fit_candidates(trials.view(), options.factor_neuron_indices.iter().copied())
                    .map_or(0, |neurons| neurons.len())
            }
            ..MIN_FACTOR_NEURONS => 0,
            neuron_count => neuron_count,
        };
        Self {
            neuron_count: responses_by_stimulus.first().map_or(0, |trials| trials.ncols()),
            stimulus_count: responses_by_stimulus.len(),
            total_trial_count: iter_responses().map(|trials| trials.nrows()).sum(),
            max_trial_count: iter_responses().map(|trials| trials.nrows()).max().unwrap_or(0),
            has_missing_values: iter_responses().any(has_missing_values),
            has_blank: blank_responses.is_some(),
            has_steps: !options.steps.is_empty(),
            has_positions,
            is_basic: options.is_basic,
            factor_neuron_count: options.factor_neuron_indices.len(),
            max_fit_neuron_count: responses_by_stimulus.iter().map(count_fit_neurons).max().unwrap_or(0),
        }
    }

    /// Returns the model with [`AnalysisOptions::is_basic`] set.
    pub fn with_basic(self) -> Self {
        Self { is_basic: true, ..self }
    }

    /// Returns the model with at most `neuron_count` neurons in [`AnalysisOptions::factor_neuron_indices`].
    pub fn with_factor_neuron_count(self, neuron_count: usize) -> Self {
        let factor_neuron_count = self.factor_neuron_count.min(neuron_count);
        Self { factor_neuron_count, max_fit_neuron_count: factor_neuron_count, ..self }
    }

    /// Returns an upper estimate of the peak memory on `thread_count` threads, including the responses.
    pub fn estimate_peak_bytes(&self, thread_count: usize) -> usize {
        let compute_peak_size =
            |stage: &StageMemory| stage.shared_size + thread_count * stage.per_thread_size;
        let extended_stages = self.list_extended_stages();
        // One thread runs the stages sequentially. With more, all stages are concurrent, but each thread runs only one.
        let extended_peak = match thread_count {
            _ if self.is_basic => 0,
            1 => extended_stages.iter().map(compute_peak_size).max().unwrap_or(0),
            _ => compute_peak_size(&StageMemory {
                shared_size: extended_stages.iter().map(|stage| stage.shared_size).sum(),
                per_thread_size: extended_stages.iter().map(|stage| stage.per_thread_size).max().unwrap_or(0),
            }),
        };
        let complete_cases_size =
            usize::from(self.has_missing_values && !self.is_basic) * self.get_input_size();
        let (mode_sums_size, population_sums_size) = self.get_sum_sizes();
        let post_fit_peak = self
            .list_basic_stages()
            .iter()
            .map(compute_peak_size)
            .fold(complete_cases_size + extended_peak, usize::max);
        // The factor fits finish before the population sums are allocated.
        let working_set_size =
            compute_peak_size(&self.get_fit_stage()).max(population_sums_size + post_fit_peak);
        let peak_bytes = (self.get_input_size() + mode_sums_size + working_set_size) * size_of::<f64>();
        // The allocator retains some freed memory.
        peak_bytes + peak_bytes / 16
    }

    fn get_input_size(&self) -> usize {
        self.total_trial_count * self.neuron_count
    }

    fn get_stimulus_size(&self) -> usize {
        self.max_trial_count * self.neuron_count
    }

    fn count_neuron_stimulus_pairs(&self) -> usize {
        self.stimulus_count * self.neuron_count
    }

    fn count_pairs(&self) -> usize {
        self.neuron_count.pow(2) / 2
    }

    /// Returns the number of arrays that centering allocates: the deviations and, with missing values, a mask and squares.
    fn count_centered_copies(&self) -> usize {
        if self.has_missing_values { 3 } else { 1 }
    }

    /// Returns the sizes of `ModeSums` and `PopulationSums`.
    fn get_sum_sizes(&self) -> (usize, usize) {
        let (missing_flag, blank_flag) = (usize::from(self.has_missing_values), usize::from(self.has_blank));
        let pair_sums_size = (4 + 2 * blank_flag + 3 * missing_flag) * self.count_pairs() / 2;
        let mode_sums_size = usize::from(self.max_fit_neuron_count > 0) * self.factor_neuron_count.pow(2);
        (mode_sums_size, pair_sums_size + (3 + missing_flag) * self.count_neuron_stimulus_pairs())
    }

    fn get_fit_stage(&self) -> StageMemory {
        let responses_size =
            usize::from(self.max_fit_neuron_count > 0) * self.max_trial_count * self.factor_neuron_count;
        // Two scatter matrices, the correlation matrix and its inversion, plus the buffered fits.
        let matrix_count = 8 + ModeSums::get_fits_per_thread(self.factor_neuron_count);
        let matrices_size = matrix_count * self.max_fit_neuron_count.pow(2);
        StageMemory {
            shared_size: 0,
            per_thread_size: (1 + self.count_centered_copies()) * responses_size + matrices_size,
        }
    }

    fn list_basic_stages(&self) -> [StageMemory; 6] {
        let (copy_count, neuron_stimulus_count) =
            (self.count_centered_copies(), self.count_neuron_stimulus_pairs());
        let product_count = if self.has_missing_values { 8 } else { 1 };
        let sums_stage = match is_large_population(self.neuron_count) {
            true => StageMemory {
                shared_size: copy_count
                    * self.get_stimulus_size().max(BATCH_VALUE_COUNT.min(self.get_input_size())),
                per_thread_size: product_count * BLOCK_ROWS * self.neuron_count,
            },
            false => StageMemory {
                shared_size: MAX_SHARDS.min(self.stimulus_count) * 3 * self.count_pairs()
                    + 3 * neuron_stimulus_count,
                per_thread_size: copy_count * self.get_stimulus_size()
                    + product_count * 2 * self.count_pairs(),
            },
        };
        let create_serial_stage = |shared_size| StageMemory { shared_size, per_thread_size: 0 };
        let has_distance_regression = self.has_positions && !self.is_basic;
        [
            sums_stage,
            // The pooled correlations, which need all trials concatenated if values are missing.
            create_serial_stage(usize::from(self.has_missing_values) * copy_count * self.get_input_size()),
            create_serial_stage(2 * neuron_stimulus_count),
            // The report's copies of the means and variances, which are allocated after the responses are freed.
            create_serial_stage((10 * neuron_stimulus_count).saturating_sub(self.get_input_size())),
            // A matrix of `ModeSums`, for export.
            create_serial_stage(self.get_sum_sizes().0),
            // The correlations, the sorted points and the sort's buffer.
            create_serial_stage(usize::from(has_distance_regression) * 4 * self.count_pairs()),
        ]
    }

    fn list_extended_stages(&self) -> [StageMemory; 7] {
        let (neuron_count, neuron_stimulus_count, stimulus_size) =
            (self.neuron_count, self.count_neuron_stimulus_pairs(), self.get_stimulus_size());
        let (input_size, row_count) = (self.get_input_size(), self.total_trial_count);
        // The eigensolver's vectors at the maximum factor count.
        let solver_size = 8 * 128 * neuron_count;
        let dimensionality_stage =
            match is_matrix_free(neuron_count, row_count.saturating_sub(self.stimulus_count)) {
                true => StageMemory {
                    shared_size: input_size + input_size / FOLD_COUNT,
                    per_thread_size: solver_size + row_count.min(MAX_DUAL_ROWS) * neuron_count,
                },
                false => StageMemory {
                    shared_size: (2 * FOLD_COUNT + 1) * neuron_count.pow(2),
                    per_thread_size: solver_size + 2 * neuron_count.pow(2),
                },
            };
        let get_bootstrap_size = |trial_count: usize| {
            let weight_count = ((RESAMPLE_COUNT + 1) * trial_count).min(MAX_BLOCK_WEIGHTS.max(trial_count));
            self.count_centered_copies().max(2) * trial_count * neuron_count
                + 6 * (weight_count + RESAMPLE_COUNT * neuron_count)
        };
        let noise_size = if is_noise_matrix_free(neuron_count, row_count) && !self.has_missing_values {
            2 * input_size
        } else {
            neuron_count.pow(2)
        };
        let max_rank = self.max_trial_count.min(neuron_count);
        let information_size =
            5 * stimulus_size / 2 + 5 * (2 * self.max_trial_count).min(neuron_count).pow(2);
        let blank_size = usize::from(self.has_blank) * 4 * neuron_stimulus_count;
        [
            dimensionality_stage,
            StageMemory { shared_size: 0, per_thread_size: get_bootstrap_size(self.max_trial_count) },
            StageMemory {
                shared_size: neuron_stimulus_count + get_bootstrap_size(self.stimulus_count).max(blank_size),
                per_thread_size: 0,
            },
            StageMemory { shared_size: neuron_stimulus_count, ..self.get_fit_stage() },
            StageMemory {
                shared_size: noise_size + 3 * neuron_stimulus_count + solver_size,
                per_thread_size: 0,
            },
            StageMemory {
                shared_size: 0,
                per_thread_size: usize::from(self.stimulus_count > 1)
                    * (2 * stimulus_size + 2 * max_rank.pow(2)),
            },
            StageMemory { shared_size: 0, per_thread_size: usize::from(self.has_steps) * information_size },
        ]
    }
}
