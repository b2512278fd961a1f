//! Populates a store with synthetic results that have known trends, for any sweep file on CIFAR-10.

use std::collections::HashMap;
use std::path::Path;

use mcctl_spec::random::RngKey;
use mcctl_spec::{
    Analysis, Checkpoint, DataSummary, Digest, Hardware, ImageShape, LayerInfo, Measurement, Plan,
    PlanInputs, SweepFile, TaskOperation, TaskOutput, TaskResult, TrainingConfig, WeightSource, codec,
};
use mcctl_stats::factor::{FACTOR_COUNT, ModeSums};
use mcctl_stats::saturation::DecoderResult;
use mcctl_stats::{
    AccuracyCounter, AccuracyCounts, EpochSummary, LayerSummary, LayerSums, Moments, PopulationSums,
    ShuffleCounts,
};
use mcctl_store::{Generation, JournalIndex, JournalWriter, Record, Store, Submission};
use ndarray::Array2;

const TRIAL_COUNT: usize = 120;
const CIFAR10_DIGEST: &str = "71b9a45117e6ec21b798f0c673aa602d95d565899d2434c52a6924562fad63d7";

/// The parameters of the synthetic results.
#[derive(Clone, Copy)]
pub struct Scenario {
    /// 1 generates the paper's trends, and -1 reverses them.
    pub trend_sign: f64,
    /// Tasks after this epoch have no result.
    pub last_completed_epoch: u32,
}

impl Scenario {
    pub const PAPER: Self = Self { trend_sign: 1.0, last_completed_epoch: u32::MAX };
}

/// Plans the sweep file `sweep_toml` on CIFAR-10's metadata.
pub fn create_plan(sweep_toml: &str) -> Plan {
    let data = DataSummary {
        source: "copy/cifar-10-batches-bin".into(),
        digest: Digest::from_hex(CIFAR10_DIGEST).unwrap(),
        shape: ImageShape { height: 32, width: 32, channel_count: 3 },
        class_names: (0..10).map(|class| class.to_string()).collect(),
        image_count: 60_000,
        test_image_count: 10_000,
    };
    let inputs = PlanInputs::new(data);
    SweepFile::parse(Path::new("synthetic.toml"), sweep_toml).unwrap().build_plan(&inputs).unwrap()
}

/// Creates a store in `directory` that contains one sweep with `plan`, and its results.
pub fn populate_store(directory: &Path, plan: &Plan, scenario: Scenario) -> Store {
    let store = Store::open(directory).unwrap();
    store.create_directories().unwrap();
    let mut writer = JournalWriter::new(&store, Generation::claim(&store, None).unwrap().unwrap());
    let mut journal_index = JournalIndex::read(&store).unwrap();
    let [plan_digest, weights_digest] =
        [codec::encode(plan), Vec::new()].map(|bytes| store.put_blob(&bytes).unwrap());
    let submission = Submission {
        id: "synthetic".into(),
        name: plan.name.clone(),
        plan_digest,
        submitted_at: 0,
        reused_task_count: 0,
    };
    let mut records = vec![Record::Submitted(submission)];
    let mut array_cache = HashMap::new();
    for (run_index, config) in plan.runs.iter().map(|run| &run.training_config.value).enumerate() {
        let (layers, replicate) =
            (config.architecture.list_recorded_layers(), (config.seed + config.split.fold as u64) % 2);
        let mut get_or_store_arrays = |stimulus_count: usize| {
            let key = (config.architecture.channels.concat(), stimulus_count, replicate);
            array_cache
                .entry(key)
                .or_insert_with(|| store_arrays(&store, &layers, stimulus_count, replicate))
                .clone()
        };
        let epochs = 0..=plan.get_schedule(run_index).last_epoch();
        let tasks = epochs.flat_map(|epoch| plan.list_dependent_tasks(run_index, epoch));
        for task in tasks.filter(|task| task.epoch <= scenario.last_completed_epoch) {
            let generator =
                ResultGenerator { trend_sign: scenario.trend_sign, config, epoch: task.epoch.into() };
            let (output, summary) = match task.operation {
                TaskOperation::Train => (
                    TaskOutput::Checkpoint(Checkpoint { weights_digest, optimizer_digest: weights_digest }),
                    generator.generate_epoch_summary(),
                ),
                TaskOperation::Measure { measurement_index, .. } => generator
                    .generate_measurement(&plan.measurements[measurement_index], &mut get_or_store_arrays),
            };
            records.push(Record::Result(TaskResult {
                task_id: plan.compute_task_id(task),
                parent_weights_digest: (task.parent_epoch() > 0).then_some(weights_digest),
                output,
                summary,
                hardware: Hardware::default(),
                mcctl_version: "synthetic".into(),
                duration_seconds: 1.0,
            }));
        }
        if records.len() > 10_000 {
            writer.commit(std::mem::take(&mut records), &mut journal_index).unwrap();
        }
    }
    writer.commit(records, &mut journal_index).unwrap();
    store
}

/// Stores generated sums for each of `layers`. Returns their blob's digest and their summaries.
fn store_arrays(
    store: &Store,
    layers: &[LayerInfo],
    stimulus_count: usize,
    replicate: u64,
) -> (Digest, Vec<LayerSummary>) {
    let sums = layers
        .iter()
        .map(|layer| generate_layer_sums(layer.number, layer.neuron_count(), stimulus_count, replicate));
    let sums = Vec::from_iter(sums);
    (store.put_blob(&codec::encode(&sums)).unwrap(), sums.iter().map(LayerSums::summarize).collect())
}

/// Generates neurons with cosine tuning, whose noise correlation increases with tuning similarity, and whose variance
/// is proportional to their mean.
fn generate_layer_sums(
    layer: usize,
    neuron_count: usize,
    stimulus_count: usize,
    replicate: u64,
) -> LayerSums {
    let generate_moments = |stimulus: usize| {
        let key = RngKey(replicate).fold_in(layer).fold_in(stimulus);
        let responses = Array2::from_shape_fn((TRIAL_COUNT, neuron_count), |(trial, neuron)| {
            let (angle, sample_uniform) =
                (neuron as f64, |index: usize| key.fold_in(trial).uniform_signed(index as u64));
            let mean = 3.0 + 2.5 * (angle - stimulus as f64).cos();
            mean + mean.sqrt()
                * (sample_uniform(neuron + 2)
                    + 0.5 * (angle.cos() * sample_uniform(0) + angle.sin() * sample_uniform(1)))
        });
        Moments::from_responses(responses.view())
    };
    let (blank_moments, factor_neuron_indices) =
        (generate_moments(stimulus_count), Vec::from_iter(0..neuron_count.min(100)));
    let stimulus_mode_sums = ModeSums::from_stimulus(
        &blank_moments.select_neurons(&factor_neuron_indices),
        &blank_moments.select_neurons(&factor_neuron_indices),
    );
    let (mut population, mut modes) =
        (PopulationSums::new(neuron_count), ModeSums::new(factor_neuron_indices.len()));
    population.set_blank(&blank_moments);
    for stimulus in 0..stimulus_count {
        population.add_stimulus(&generate_moments(stimulus));
        modes.merge(stimulus_mode_sums.clone());
    }
    LayerSums { layer, population, factor_neuron_indices, modes }
}

struct ResultGenerator<'a> {
    trend_sign: f64,
    config: &'a TrainingConfig,
    epoch: f64,
}

impl ResultGenerator<'_> {
    fn get_training_progress(&self) -> f64 {
        self.epoch / 100.0
    }

    /// Returns a factor near 1 that differs between replicates, because tied replicates have no interval.
    fn get_jitter_factor(&self) -> f64 {
        1.0 + 0.005 * self.config.split.fold as f64 + 0.003 * self.config.seed as f64
    }

    /// Returns 1 at `peak_epoch`, and less at other epochs. Fold 1 peaks five epochs later.
    fn compute_peak_curve(&self, peak_epoch: f64) -> f64 {
        let peak_epoch = if self.config.split.fold == 1 { peak_epoch + 5.0 } else { peak_epoch };
        (-((self.epoch + 1.0) / (peak_epoch + 1.0)).ln().powi(2)).exp()
    }

    /// Returns the base-10 logarithm of the L2 coefficient relative to the paper's.
    fn get_log_l2_ratio(&self) -> f64 {
        let WeightSource::Trained(optimizer) = self.config.weight_source else { return 0.0 };
        (optimizer.l2 / 1e-4).log10()
    }

    fn generate_accuracy(&self, gain: f64) -> AccuracyCounter {
        let fraction = 0.82
            + 0.002 * self.config.split.fold as f64
            + self.trend_sign
                * self.get_jitter_factor()
                * (gain - 0.1 * (1.0 - self.get_training_progress()));
        AccuracyCounter { correct_count: (1e4 * fraction).round() as u64, total_count: 10_000 }
    }

    fn generate_epoch_summary(&self) -> Vec<u8> {
        let weight_norms = vec![
            5.0 - self.get_jitter_factor()
                * self.trend_sign
                * self.get_log_l2_ratio()
                * self.get_training_progress();
            self.config.architecture.dropout.len()
        ];
        codec::encode(&EpochSummary {
            loss: 2.0 - self.get_training_progress(),
            test_accuracy: self.generate_accuracy(0.0),
            weight_norms,
        })
    }

    fn generate_measurement(
        &self,
        measurement: &Measurement,
        mut get_or_store_arrays: impl FnMut(usize) -> (Digest, Vec<LayerSummary>),
    ) -> (TaskOutput, Vec<u8>) {
        // 0 at a test rate of 0.5, and 1 at 0.2.
        let dropout_reduction =
            (0.5 - measurement.test_dropout.unwrap_or(self.config.architecture.dropout[0])) / 0.3;
        let mut array_blob = None;
        let summary = match &measurement.analysis {
            Analysis::Population { .. } => unreachable!("no test sweep has a `[population]` section"),
            Analysis::Variability(mcctl_spec::StimulusConfig { contrast, input_noise, .. }) => {
                let (blob_digest, mut layers) = get_or_store_arrays(measurement.analysis.stimulus_count());
                layers.iter_mut().for_each(|layer| {
                    self.apply_trends(layer, dropout_reduction, contrast - 1.0 + input_noise)
                });
                array_blob = Some(blob_digest);
                codec::encode(&layers)
            }
            Analysis::Accuracy { .. } => {
                let [deterministic, single_trial, averaged] =
                    [0.03, 0.01 * dropout_reduction, 0.04].map(|gain| self.generate_accuracy(gain));
                codec::encode(&AccuracyCounts { deterministic, single_trial, averaged })
            }
            Analysis::Shuffle { .. } => {
                let gain = 0.025 + 1e-4 * (self.config.split.fold % 2) as f64;
                let [intact, shuffled, shuffled_after_pool] =
                    [0.0, gain, 0.02].map(|gain| self.generate_accuracy(gain));
                codec::encode(&ShuffleCounts { intact, shuffled, shuffled_after_pool })
            }
            Analysis::Saturation { neuron_counts, subset_count, .. } => {
                let decoders = itertools::iproduct!(neuron_counts, 0..*subset_count, [false, true]).map(
                    |(&neuron_count, subset, shuffled)| {
                        let plateau = self.generate_accuracy(0.05 * f64::from(shuffled)).compute_accuracy();
                        let accuracy = plateau
                            .map(|plateau| plateau * neuron_count as f64 / (neuron_count as f64 + 20.0));
                        let d_prime = accuracy.map(|accuracy| 3.0 * accuracy);
                        DecoderResult {
                            neuron_count,
                            subset_index: subset,
                            shuffled,
                            accuracy,
                            d_prime,
                            excluded_class_count: 0,
                            converged: true,
                        }
                    },
                );
                codec::encode(&Vec::from_iter(decoders))
            }
        };
        (TaskOutput::Measured { array_blob }, summary)
    }

    fn apply_trends(
        &self,
        LayerSummary { layer, population, modes }: &mut LayerSummary,
        dropout_reduction: f64,
        input_effect: f64,
    ) {
        let (architecture, effect_size) =
            (&self.config.architecture, self.trend_sign * self.get_jitter_factor());
        let (depth, last_channel_count) =
            (architecture.dropout.len(), architecture.channels.concat().pop().unwrap());
        let last_layer_indicator = f64::from(*layer == depth);
        let alternation = if depth > 8 { (*layer % 2) as f64 } else { 0.0 };
        let trend = 0.1 * (*layer as f64 - 6.0) + alternation + 1.0
            - self.get_training_progress()
            - dropout_reduction
            - 0.1 * self.get_log_l2_ratio()
            + input_effect;
        let fano =
            0.68 * (effect_size * trend + self.get_jitter_factor() * (architecture.dropout[0] - 0.5)).exp();
        let time_course =
            if *layer <= depth / 2 { self.get_training_progress() } else { self.compute_peak_curve(15.0) };
        let last_layer_effect =
            5.0 - self.get_log_l2_ratio() - dropout_reduction * f64::from(self.epoch < 50.0);
        let output_effect = 0.01 * architecture.dropout[depth - 1] + 1e-5 * last_channel_count as f64;
        let noise_correlation = 0.1
            + output_effect
            + 0.01 * effect_size * (time_course + last_layer_indicator * last_layer_effect);
        let top_mode_share = 0.2
            + last_layer_indicator
                * (0.25 + effect_size * (0.2 * self.compute_peak_curve(10.0) - 0.05 * dropout_reduction));

        let stimulus_count = population.stimulus_count;
        let jitter = self.get_jitter_factor();
        let set_statistic = |value: &mut Option<f64>, stimulus_values: &mut Vec<f64>, target: f64| {
            *value = Some(jitter * target);
            // Noise that differs between conditions, so that paired differences are not tied.
            let sample_noise =
                |stimulus: usize| 1e-4 * RngKey(target.to_bits()).uniform_signed(stimulus as u64);
            *stimulus_values = (0..stimulus_count)
                .map(|stimulus| jitter * target * (1.0 + sample_noise(stimulus)))
                .collect();
        };
        set_statistic(&mut population.fano.value, &mut population.stimulus_fano, fano);
        set_statistic(
            &mut population.noise_corr.value,
            &mut population.stimulus_noise_corr,
            noise_correlation,
        );
        set_statistic(
            &mut population.nonzero_activity,
            &mut population.stimulus_nonzero_activity,
            1.0 + 0.05 * effect_size * dropout_reduction,
        );
        set_statistic(&mut modes.top_mode_share, &mut modes.spectrum.stimulus_share, top_mode_share);
        set_statistic(
            &mut modes.top_mode_share_cov,
            &mut modes.spectrum_cov.stimulus_share,
            top_mode_share + 0.05,
        );
        set_statistic(
            &mut modes.null_share,
            &mut modes.null_spectrum.stimulus_share,
            top_mode_share - 0.05 * effect_size,
        );
        set_statistic(
            &mut modes.positive_covariance_fraction,
            &mut modes.stimulus_positive_covariance_fraction,
            0.5 + 0.2 * effect_size,
        );
        modes.spectrum.mean = vec![1.0; FACTOR_COUNT];
        modes.spectrum.mean[0] = 10.0 - effect_size * dropout_reduction;
        modes.spectrum.stimulus_eigenvalues = modes.spectrum.mean.repeat(stimulus_count);
    }
}
