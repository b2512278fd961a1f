//! Estimates the computational cost of tasks, for progress bars and time estimates.

use mcctl_model::{Network, RegionPlan};

use crate::{Analysis, Plan, TaskIndex, TaskOperation, TrainingConfig, Workload};

// The costs of operations other than convolution, in multiply-add equivalents. `tests/baseline/commands.py`
// compares them with measured times.
const COST_PER_ACTIVATION: f64 = 100.0;
const COST_PER_TRAINING_ACTIVATION: f64 = 1500.0;
const COST_PER_SHUFFLED_VALUE: f64 = 1500.0;
const COST_PER_DECODED_VALUE: f64 = 5e4;
/// Includes the null model, and is independent of the layer's size.
const COST_PER_FACTOR_FIT: f64 = 1.75e9;
/// Includes cross-validation and refitting.
const COST_PER_POPULATION_NEURON: f64 = 5e9;
/// Channel counts are padded to a multiple of the SIMD width.
const SIMD_LANE_COUNT: usize = 16;

/// The cost of one run's passes in multiply-adds, and the sizes that determine the cost of its statistics.
#[derive(Clone, Copy, Debug)]
pub struct CostModel {
    epoch_cost: f64,
    center_pass_cost: f64,
    full_pass_cost: f64,
    last_feature_map_size: f64,
    last_channel_count: f64,
    /// The total over the recorded layers.
    neuron_count: f64,
    /// The number of recorded layers that are large enough for factor analysis.
    fitted_layer_count: f64,
}

impl CostModel {
    /// The minimum population size for factor analysis. It duplicates the constant in `mcctl-stats`, which
    /// the coordinator must not link; the engine asserts that they are equal.
    pub const MIN_FACTOR_FIT_NEURONS: usize = 13;

    /// Builds the cost model of the run that `config` defines.
    pub fn new(config: &TrainingConfig) -> Self {
        let mut padded_architecture = config.architecture.clone();
        padded_architecture
            .channels
            .iter_mut()
            .flatten()
            .for_each(|channel_count| *channel_count = channel_count.next_multiple_of(SIMD_LANE_COUNT));
        let network = Network::new(&padded_architecture, None);
        let count_pass_operations = |region_plan: RegionPlan| {
            let window_sizes =
                network.blocks.iter().zip(&region_plan.regions).map(|(block, region)| {
                    region.output_window.pixel_count() * block.feature_map.channel_count
                });
            [region_plan.count_multiply_adds(&network, |_| true) as f64, window_sizes.sum::<usize>() as f64]
        };
        let [full_pass_counts, center_pass_counts] =
            [RegionPlan::full(&network), RegionPlan::from_center_receptive_field(&network)]
                .map(count_pass_operations);
        let [full_pass_cost, center_pass_cost] = [full_pass_counts, center_pass_counts]
            .map(|[multiply_adds, activation_count]| multiply_adds + COST_PER_ACTIVATION * activation_count);
        // The backward pass costs twice as much as the forward pass.
        let example_cost = 3.0 * full_pass_counts[0] + COST_PER_TRAINING_ACTIVATION * full_pass_counts[1];
        let (channel_counts, recorded_layers) =
            (config.architecture.channels.concat(), network.list_recorded_layers());
        // `network` has padded channel counts, but statistics use the unpadded counts.
        let neuron_counts = recorded_layers.iter().map(|layer| channel_counts[layer.block_index()]);
        Self {
            epoch_cost: example_cost * config.split.train_image_count() as f64
                + full_pass_cost * config.split.test_range.len() as f64,
            center_pass_cost,
            full_pass_cost,
            last_feature_map_size: network.last_block().feature_map.value_count() as f64,
            last_channel_count: network.last_block().feature_map.channel_count as f64,
            neuron_count: neuron_counts.clone().sum::<usize>() as f64,
            fitted_layer_count: neuron_counts.filter(|&count| count >= Self::MIN_FACTOR_FIT_NEURONS).count()
                as f64,
        }
    }

    /// Returns the workload of one task of this run.
    pub fn estimate_task_workload(&self, plan: &Plan, task_index: TaskIndex) -> Workload {
        let multiply_adds = match task_index.operation {
            TaskOperation::Train => self.epoch_cost,
            TaskOperation::Measure { measurement_index, shard_index } => {
                let measurement = &plan.measurements[measurement_index];
                self.estimate_analysis_cost(
                    &measurement.analysis,
                    measurement.get_shard_range(shard_index).len(),
                )
            }
        };
        Workload { task_count: 1, multiply_adds }
    }

    /// Returns the total workload of all tasks of the run at `run_index`.
    pub fn estimate_run_workload(&self, plan: &Plan, run_index: usize) -> Workload {
        let schedule = plan.get_schedule(run_index);
        let epoch_count = schedule.last_epoch();
        let mut total_workload = Workload {
            task_count: epoch_count.into(),
            multiply_adds: self.epoch_cost * f64::from(epoch_count),
        };
        for measurement in schedule.measurements.iter().map(|&(_, index)| &plan.measurements[index]) {
            let multiply_adds =
                self.estimate_analysis_cost(&measurement.analysis, measurement.analysis.stimulus_count());
            total_workload += Workload { task_count: measurement.shard_count() as u64, multiply_adds };
        }
        total_workload
    }

    fn estimate_analysis_cost(&self, analysis: &Analysis, stimulus_count: usize) -> f64 {
        let total_trial_count = stimulus_count as f64 * analysis.trial_count() as f64;
        let factor_fit_cost = COST_PER_FACTOR_FIT * self.fitted_layer_count * stimulus_count as f64;
        match *analysis {
            Analysis::Variability(_) => self.center_pass_cost * total_trial_count + factor_fit_cost,
            // Computes full rows of every feature map, and the statistics cost about as much as the forward passes.
            Analysis::Population { .. } => {
                2.0 * self.full_pass_cost * total_trial_count
                    + factor_fit_cost
                    + COST_PER_POPULATION_NEURON * self.neuron_count
            }
            Analysis::Accuracy { .. } => self.full_pass_cost * total_trial_count,
            Analysis::Shuffle { .. } => {
                (self.full_pass_cost + COST_PER_SHUFFLED_VALUE * self.last_feature_map_size)
                    * total_trial_count
            }
            Analysis::Saturation { train_image_count, trial_count, .. } => {
                self.center_pass_cost * total_trial_count
                    + COST_PER_DECODED_VALUE
                        * self.last_channel_count
                        * (train_image_count * trial_count) as f64
            }
        }
    }
}
