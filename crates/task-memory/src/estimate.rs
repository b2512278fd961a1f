//! Estimates the peak host memory of each kind of task. Sizes are in bytes: 4 per `f32` and 8 per `f64`.

use itertools::Itertools;
use mcctl_backend_api::memory::{
    BAND_ALIGNMENT, ExecutionTarget, MIB, get_max_size, get_padded_bytes, pad_channel_count,
};
use mcctl_model::{LayerInfo, Network, RegionPlan};
use mcctl_spec::{Analysis, Stimuli, StimulusConfig, Task, TaskPayload, WeightSource};

use crate::batching::{BatchPlan, POPULATION_TRIALS_PER_BLOCK, TRIALS_PER_BLOCK, get_shuffle_blocks};
use crate::limits::ExecutionLimits;

/// Labels, the fold permutation and an epoch's examples.
const INDEX_BYTES_PER_IMAGE: f64 = 128.0;
/// The maximum size of a band. Larger bands would negligibly reduce the recomputation of overlapping rows.
const MAX_BAND_BYTES: f64 = 512.0 * MIB;
/// The factor analysis sums for one stimulus in one layer.
const FACTOR_FIT_BYTES: f64 = 0.2 * MIB;

/// The host memory model of one task on one [`ExecutionTarget`].
pub struct TaskMemory<'a> {
    task: &'a Task,
    target: ExecutionTarget,
    /// Built with the task's dropout rates, which determine the blocks that are computed once per stimulus.
    network: Network,
    /// Whether all trials of each stimulus are returned instead of their statistics.
    returns_trials: bool,
}

/// Totals over the recorded layers.
struct RecordedSizes {
    neuron_count: f64,
    max_neuron_count: f64,
    /// The number of elements in each layer's covariance matrix, summed.
    pair_count: f64,
}

impl<'a> TaskMemory<'a> {
    /// Models running `task` to compute its result.
    pub fn new(task: &'a Task, target: ExecutionTarget) -> Self {
        let test_dropout = match &task.payload {
            TaskPayload::Train => None,
            TaskPayload::Measure { measurement, .. } => measurement.test_dropout,
        };
        let network = Network::new(&task.training_config.architecture, test_dropout);
        Self { task, target, network, returns_trials: false }
    }

    /// Models recomputing and returning the raw trials of `task`.
    pub fn for_raw_trials(task: &'a Task, target: ExecutionTarget) -> Self {
        Self { returns_trials: true, ..Self::new(task, target) }
    }

    /// Returns the size of the data set. A worker's tasks share one copy.
    pub fn get_dataset_bytes(&self) -> usize {
        self.task.training_config.split.image_count * self.network.input.value_count()
    }

    /// Returns the peak memory under `limits`, including the data set.
    pub fn get_peak_bytes(&self, limits: ExecutionLimits) -> usize {
        let index_bytes = INDEX_BYTES_PER_IMAGE * self.task.training_config.split.image_count as f64;
        // One encoded copy and one decoded copy.
        let weight_bytes = 2.0 * 4.0 * self.network.value_count as f64;
        (self.get_dataset_bytes() as f64 + index_bytes + weight_bytes + self.get_payload_bytes(limits))
            as usize
    }

    /// Returns the fastest limits whose peak is within `budget_bytes`, or otherwise those with the lowest
    /// peak.
    pub fn select_limits(&self, max_thread_count: usize, budget_bytes: usize) -> ExecutionLimits {
        let band_heights = self.list_band_heights();
        let min_band_height = band_heights.last().copied().flatten();
        let band_candidates = band_heights
            .iter()
            .map(|&band_height| ExecutionLimits { thread_count: max_thread_count, band_height });
        let thread_candidates = (1..max_thread_count)
            .rev()
            .map(|thread_count| ExecutionLimits { thread_count, band_height: min_band_height });
        let limits_within_budget = band_candidates
            .chain(thread_candidates)
            .find(|&limits| self.get_peak_bytes(limits) <= budget_bytes);
        limits_within_budget.unwrap_or(ExecutionLimits { thread_count: 1, band_height: min_band_height })
    }

    /// Returns the minimum worker memory limit with which the task can run.
    pub fn get_min_worker_bytes(&self) -> usize {
        self.target.get_required_worker_bytes(self.get_peak_bytes(self.select_limits(1, 0)))
    }

    /// Returns the candidate values of [`ExecutionLimits::band_height`], fastest first.
    fn list_band_heights(&self) -> Vec<Option<usize>> {
        let mut band_heights = vec![None];
        if let TaskPayload::Measure { measurement, .. } = &self.task.payload
            && let Analysis::Shuffle { trial_count, .. } = measurement.analysis
            && self.target == ExecutionTarget::Native
        {
            let block_length = self.list_shuffle_block_lengths(trial_count).into_iter().max().unwrap_or(0);
            let is_valid_band_height = |&height: &usize| {
                height == BAND_ALIGNMENT
                    || height < self.network.last_block().feature_map.height
                        && self.target.get_shuffled_map_bytes(&self.network, height, block_length)
                            <= MAX_BAND_BYTES
            };
            band_heights.extend(
                (0..u8::BITS)
                    .rev()
                    .map(|exponent| BAND_ALIGNMENT << exponent)
                    .filter(is_valid_band_height)
                    .map(Some),
            );
        }
        band_heights
    }

    fn list_shuffle_block_lengths(&self, trial_count: usize) -> Vec<usize> {
        get_shuffle_blocks(&self.network, trial_count).map(|block| block.len()).unique().collect()
    }

    fn get_payload_bytes(&self, limits: ExecutionLimits) -> f64 {
        let TaskPayload::Measure { measurement, stimulus_range } = &self.task.payload else {
            return self.get_epoch_bytes(limits.thread_count);
        };
        let (thread_count, stimulus_count) = (limits.thread_count, stimulus_range.len());
        let stimulus_bytes =
            match measurement.analysis.stimulus_config().map(|stimulus_config| stimulus_config.stimuli) {
                Some(Stimuli::Stored { count, .. }) => {
                    (4.0 * (count * self.network.input.value_count()) as f64).min(4096.0 * MIB)
                }
                _ => 0.0,
            };
        let analysis_bytes = match measurement.analysis {
            Analysis::Variability(stimulus_config) => {
                self.get_variability_bytes(stimulus_config, stimulus_count, thread_count)
            }
            Analysis::Population { stimulus_config, .. } => {
                self.get_population_bytes(stimulus_config, thread_count)
            }
            // The accuracy task has a second sampler, without dropout.
            Analysis::Accuracy { trial_count, .. } => {
                self.target.get_sampler_bytes(&self.network)
                    + self.get_logits_bytes(stimulus_count, trial_count, thread_count)
            }
            Analysis::Shuffle { trial_count, .. } => {
                self.get_shuffle_bytes(stimulus_count, trial_count, limits)
            }
            Analysis::Saturation { train_image_count, trial_count, .. } => {
                self.get_saturation_bytes(train_image_count, trial_count, thread_count)
            }
        };
        stimulus_bytes + self.target.get_sampler_bytes(&self.network) + analysis_bytes
    }

    fn get_epoch_bytes(&self, thread_count: usize) -> f64 {
        let Self { task, target, network, .. } = self;
        let WeightSource::Trained(optimizer) = task.training_config.weight_source else { return 0.0 };
        let (split, weight_bytes) = (&task.training_config.split, 4.0 * network.value_count as f64);
        // Each network on a GPU has one thread.
        let thread_count = if *target == ExecutionTarget::Gpu { 1 } else { thread_count };
        let batch_size = optimizer.batch_size.min(split.train_image_count());
        let phase_bytes = [
            target.get_training_bytes(network, batch_size, thread_count),
            target.get_sampler_bytes(network)
                + self.get_logits_bytes(split.test_range.len(), 1, thread_count),
            // The new checkpoint.
            3.0 * weight_bytes,
        ];
        // The training state and the encoded optimizer state.
        5.0 * weight_bytes + get_max_size(phase_bytes)
    }

    fn get_logits_bytes(&self, stimulus_count: usize, trial_count: usize, thread_count: usize) -> f64 {
        let batch_plan = self.get_batch_plan(trial_count);
        let row_count =
            (batch_plan.group_size.min(stimulus_count) * trial_count.min(TRIALS_PER_BLOCK)) as f64;
        let logit_bytes = 2.0 * 4.0 * row_count * pad_channel_count(self.network.class_count);
        self.get_sampling_bytes(
            &RegionPlan::full(&self.network),
            batch_plan,
            stimulus_count,
            logit_bytes,
            thread_count,
        )
    }

    fn get_shuffle_bytes(&self, stimulus_count: usize, trial_count: usize, limits: ExecutionLimits) -> f64 {
        let Self { target, network, .. } = self;
        let (block_lengths, map_shape, batch_plan) = (
            self.list_shuffle_block_lengths(trial_count),
            network.last_block().feature_map,
            self.get_batch_plan(trial_count),
        );
        let max_block_length = block_lengths.iter().copied().max().unwrap_or(0);
        let row_count = limits.band_height.map_or(map_shape.height, |height| height.min(map_shape.height));
        let group_size = batch_plan.group_size.min(stimulus_count);
        // The native back end shuffles one stimulus at a time.
        let map_count = if *target == ExecutionTarget::Native { 1 } else { group_size };
        let group_bytes = map_count as f64
            * target.get_shuffled_map_bytes(network, row_count, max_block_length)
            + 3.0
                * 2.0
                * 4.0
                * (group_size * max_block_length) as f64
                * pad_channel_count(network.class_count);
        let sampling_bytes = self.get_sampling_bytes(
            &RegionPlan::full(network),
            batch_plan,
            stimulus_count,
            group_bytes,
            limits.thread_count,
        );
        // Each native pass transposes its unpooled rows into a new buffer.
        let band_bytes = get_padded_bytes(map_shape) * row_count as f64 / map_shape.height as f64;
        let transpose_bytes = match target {
            ExecutionTarget::Native => {
                limits.thread_count as f64
                    * band_bytes.max((max_block_length as f64 * band_bytes).min(32.0 * MIB))
            }
            _ => 0.0,
        };
        let permutation_bytes = match limits.band_height {
            Some(_) => 0.0,
            None => {
                2.0 * (max_block_length * map_shape.value_count()) as f64
                    + target.get_permutation_bytes(network, block_lengths.iter().sum())
            }
        };
        sampling_bytes + transpose_bytes + permutation_bytes
    }

    fn get_variability_bytes(
        &self,
        stimulus_config: StimulusConfig,
        stimulus_count: usize,
        thread_count: usize,
    ) -> f64 {
        let RecordedSizes { neuron_count, max_neuron_count, pair_count } = self.get_recorded_sizes();
        let (region_plan, trial_count) =
            (RegionPlan::from_center_receptive_field(&self.network), stimulus_config.trial_count as f64);
        let batch_plan = self.get_batch_plan(stimulus_config.trial_count);
        let batch_plan = match self.returns_trials {
            true => batch_plan.with_result_bytes((4.0 * trial_count * neuron_count) as usize),
            false => batch_plan.with_result_bytes(
                (8.0 * pair_count + FACTOR_FIT_BYTES * self.network.blocks.len() as f64) as usize,
            ),
        };
        let row_count = (batch_plan.group_size.min(stimulus_count + 1)
            * stimulus_config.trial_count.min(TRIALS_PER_BLOCK)) as f64;
        // The responses, both in chunks and concatenated, plus one layer's in `f64`. Merging copies each
        // result.
        let group_bytes = row_count
            * (2.0 * 4.0 * self.count_padded_neurons() + 2.0 * 8.0 * max_neuron_count)
            + batch_plan.result_bytes as f64
            + self.get_noisy_image_bytes(stimulus_config, &region_plan);
        let sum_bytes = if self.returns_trials {
            0.0
        } else {
            40.0 * pair_count + 64.0 * neuron_count * stimulus_count as f64
        };
        sum_bytes
            + self.get_sampling_bytes(&region_plan, batch_plan, stimulus_count + 1, group_bytes, thread_count)
    }

    fn get_population_bytes(&self, stimulus_config: StimulusConfig, thread_count: usize) -> f64 {
        let RecordedSizes { neuron_count, max_neuron_count, .. } = self.get_recorded_sizes();
        let (region_plan, trial_count, stimulus_count) = (
            RegionPlan::from_center_row_receptive_field(&self.network),
            stimulus_config.trial_count as f64,
            stimulus_config.stimuli.count() + 1,
        );
        let batch_plan = self
            .get_batch_plan(stimulus_config.trial_count)
            .with_result_bytes((4.0 * trial_count * neuron_count) as usize);
        let count_row_units =
            |layer: &LayerInfo| layer.shape.width as f64 * pad_channel_count(layer.neuron_count());
        let row_unit_count: f64 = self.network.list_layers().iter().map(count_row_units).sum();
        let count_row_pairs = |layer: &LayerInfo| layer.neuron_count() * layer.shape.width.pow(2);
        let row_pair_count: usize = self.network.list_recorded_layers().iter().map(count_row_pairs).sum();
        let group_bytes =
            2.0 * 4.0 * row_unit_count * stimulus_config.trial_count.min(POPULATION_TRIALS_PER_BLOCK) as f64
                + 8.0 * row_pair_count as f64
                + 2.0 * batch_plan.result_bytes as f64
                + self.get_noisy_image_bytes(stimulus_config, &region_plan);
        let sampling_bytes =
            self.get_sampling_bytes(&region_plan, batch_plan, stimulus_count, group_bytes, thread_count);
        // One layer in `f64` with its pairwise matrices, plus one stimulus's resamples per thread.
        let resample_bytes =
            8.0 * trial_count * (1000.0 + 4.0 * max_neuron_count) + 48.0 * max_neuron_count.powi(2);
        let statistics_bytes = 8.0 * stimulus_count as f64 * (trial_count + 16.0) * max_neuron_count
            + 160.0 * max_neuron_count.powi(2)
            + thread_count.min(stimulus_count) as f64 * resample_bytes;
        4.0 * stimulus_count as f64 * trial_count * neuron_count + sampling_bytes.max(statistics_bytes)
    }

    fn get_saturation_bytes(&self, train_image_count: usize, trial_count: usize, thread_count: usize) -> f64 {
        let (neuron_count, trials_per_image) =
            (self.network.last_block().feature_map.channel_count as f64, trial_count as f64);
        let batch_plan = self
            .get_batch_plan(trial_count)
            .with_result_bytes((4.0 * trials_per_image * neuron_count) as usize);
        let group_bytes = (batch_plan.group_size * trial_count) as f64
            * (2.0 * 4.0 * self.count_padded_neurons() + 12.0 * neuron_count);
        let sampling_bytes = self.get_sampling_bytes(
            &RegionPlan::from_center_receptive_field(&self.network),
            batch_plan,
            train_image_count,
            group_bytes,
            thread_count,
        );
        // The 16-bit training rows with their scales, plus a subsampled copy.
        let row_bytes = train_image_count as f64
            * neuron_count
            * (2.0 * trials_per_image + 16.0 + (0.5 * trials_per_image).min(32.0 + 0.1 * trials_per_image));
        // Up to 10 classifiers are fitted concurrently, each with two margins per row and a Hessian.
        let classifier_count = self.network.class_count.min(10) as f64;
        let calibration_row_count =
            (0.1 * train_image_count as f64 * trials_per_image).min(20_000.0 + train_image_count as f64);
        let fit_bytes = train_image_count as f64 * trials_per_image * (4.0 + 8.0 * classifier_count)
            + 8.0 * neuron_count.powi(2) * (classifier_count + thread_count.min(10) as f64)
            + 4.0 * calibration_row_count * (neuron_count + self.network.class_count as f64);
        row_bytes + sampling_bytes.max(fit_bytes)
    }

    /// Returns the memory of the engine's parallel map-reduce over stimuli. `group_bytes` is the
    /// task-specific memory of one running group.
    fn get_sampling_bytes(
        &self,
        region_plan: &RegionPlan,
        batch_plan: BatchPlan,
        stimulus_count: usize,
        group_bytes: f64,
        thread_count: usize,
    ) -> f64 {
        let call_bytes =
            self.target.get_call_bytes(&self.network, region_plan, batch_plan.group_size.min(stimulus_count));
        let running_group_count = thread_count.min(stimulus_count.div_ceil(batch_plan.group_size));
        let unmerged_result_count =
            stimulus_count.min(batch_plan.group_size * batch_plan.get_groups_per_thread() * thread_count);
        running_group_count as f64 * (call_bytes + group_bytes)
            + unmerged_result_count as f64 * batch_plan.result_bytes as f64
            + thread_count as f64 * self.target.get_pass_bytes(&self.network, region_plan)
    }

    /// With per-trial input noise, each sampler call takes a full batch of images.
    fn get_noisy_image_bytes(&self, stimulus_config: StimulusConfig, region_plan: &RegionPlan) -> f64 {
        if !stimulus_config.input_noise_per_trial {
            return 0.0;
        }
        let image_count = self
            .target
            .get_batch_size(&self.network)
            .min(stimulus_config.trial_count * stimulus_config.stimuli.count());
        self.target.get_call_bytes(&self.network, region_plan, image_count)
    }

    fn get_batch_plan(&self, trial_count: usize) -> BatchPlan {
        BatchPlan::from_batch_size(self.target.get_batch_size(&self.network), trial_count)
    }

    fn count_padded_neurons(&self) -> f64 {
        self.network.blocks.iter().map(|block| pad_channel_count(block.feature_map.channel_count)).sum()
    }

    fn get_recorded_sizes(&self) -> RecordedSizes {
        let layers = self.network.list_recorded_layers();
        let list_neuron_counts = || layers.iter().map(|layer| layer.neuron_count() as f64);
        RecordedSizes {
            neuron_count: list_neuron_counts().sum(),
            max_neuron_count: get_max_size(list_neuron_counts()),
            pair_count: list_neuron_counts().map(|count| count * count).sum(),
        }
    }
}
