//! Builds a [`Plan`] from a validated sweep file and its decoded inputs.

use std::collections::HashMap;

use itertools::{Itertools, iproduct};

use crate::settings::{Scope, Settings, Variability};
use crate::{
    Analysis, Augmentation, ConfigError, Digest, GridPoint, Hashed, Measurement, Model, OptimizerConfig,
    Plan, PlanInputs, ResolvedPoint, Run, Schedule, Split, StimulusConfig, SweepFile, TrainingConfig,
    WeightSource,
};

const PAPER_POPULATION_SIZES: [usize; 6] = [10, 50, 100, 150, 200, 250];
/// Bounds the plan's size, since each distinct schedule lists its measurements individually.
const MAX_SCHEDULE_ENTRIES: usize = 5_000_000;

impl SweepFile {
    /// Validates the file against `inputs`, which must have an entry for every path in it, and builds the plan.
    pub fn build_plan(&self, inputs: &PlanInputs) -> Result<Plan, ConfigError> {
        self.validate_against_data(&inputs.data)?;
        self.validate_stimuli(inputs)?;
        let mut planner = Planner {
            inputs,
            plan: Plan {
                name: self.name(),
                source_text: self.source_text().to_owned(),
                cluster: self.settings().cluster.clone(),
                data: inputs.data.clone(),
                fold_count: self.settings().data.fold_count,
                axis_names: self.axis_names().map(str::to_owned).collect(),
                points: Vec::new(),
                runs: Vec::new(),
                schedules: Vec::new(),
                measurements: Vec::new(),
                stimulus_tables: inputs.list_distinct_stimulus_tables(),
                augmentation: self.settings().train.augment.resolve(inputs.augmentation),
                duplicate_test_image_counts: Vec::new(),
            },
            run_indices: HashMap::new(),
            schedule_indices: HashMap::new(),
            measurement_indices: HashMap::new(),
            schedule_cache: HashMap::new(),
            schedule_entry_count: 0,
        };
        for point in self.resolve_points() {
            planner.add_point(point);
            if planner.schedule_entry_count > MAX_SCHEDULE_ENTRIES {
                let problem =
                    format!("the models require more than {MAX_SCHEDULE_ENTRIES} distinct measurements");
                return Err(self.create_error(
                    "grid",
                    problem,
                    "measure at fewer epochs, or split the sweep",
                ));
            }
        }
        let mut plan = planner.plan;
        let trained_runs =
            plan.runs.iter().filter(|run| run.training_config.get_imported_weights_digest().is_none());
        if let Ok(common_augmentation) =
            trained_runs.map(|run| run.training_config.augmentation).all_equal_value()
        {
            plan.augmentation = common_augmentation;
        }
        Ok(plan)
    }
}

struct Planner<'a> {
    inputs: &'a PlanInputs,
    plan: Plan,
    run_indices: HashMap<Digest, usize>,
    schedule_indices: HashMap<Schedule, usize>,
    measurement_indices: HashMap<Digest, usize>,
    schedule_cache: HashMap<ScheduleKey, usize>,
    schedule_entry_count: usize,
}

/// The inputs that determine a model's schedule, so that a large grid computes each schedule once.
#[derive(PartialEq, Eq, Hash)]
struct ScheduleKey {
    variant_name: Option<String>,
    fold: usize,
    last_epoch: u32,
    last_channel_count: usize,
    /// The bit pattern of the training rate, if some `test_dropout` lists it.
    listed_rate_bits: Option<u64>,
}

impl Planner<'_> {
    fn add_point(&mut self, mut point: ResolvedPoint) {
        // `GridPoint::axis_values` records the resolved setting.
        let augment = &mut point.settings.train.augment;
        *augment = augment.resolve(self.inputs.augmentation).into();
        let models = (0..self.plan.fold_count).map(|fold| self.add_model(&point, fold)).collect();
        let variant = point.variant_name.map(str::to_owned);
        self.plan.points.push(GridPoint {
            variant_name: variant,
            axis_values: point.into_axis_values(),
            models,
        });
    }

    fn add_model(&mut self, point: &ResolvedPoint, fold: usize) -> Model {
        let settings = &point.settings;
        let training_config = Hashed::new(self.build_training_config(settings, fold));
        let is_listed_test_rate = |rate: &f64| {
            settings.list_scopes().any(|(_, scope)| scope.test_dropout.iter().flatten().contains(rate))
        };
        let key = ScheduleKey {
            variant_name: point.variant_name.map(str::to_owned),
            fold,
            last_epoch: settings.last_epoch(),
            last_channel_count: settings.model.last_channel_count(),
            listed_rate_bits: training_config
                .architecture
                .get_common_dropout_rate()
                .filter(is_listed_test_rate)
                .map(f64::to_bits),
        };
        let schedule_index = self.schedule_cache.get(&key).copied().unwrap_or_else(|| {
            let schedule_index = self.build_schedule(settings, &training_config);
            self.schedule_cache.insert(key, schedule_index);
            schedule_index
        });
        let run_index = *self.run_indices.entry(training_config.digest).or_insert_with(|| {
            self.plan.runs.push(Run { training_config, point_index: self.plan.points.len(), schedule_index });
            self.plan.runs.len() - 1
        });
        self.plan.runs[run_index].schedule_index =
            self.merge_schedules(self.plan.runs[run_index].schedule_index, schedule_index);
        Model { run_index, schedule_index }
    }

    fn build_training_config(&self, settings: &Settings, fold: usize) -> TrainingConfig {
        let (data, train) = (&self.inputs.data, &settings.train);
        let optimizer = OptimizerConfig {
            batch_size: train.batch_size,
            learning_rate: train.learning_rate,
            l2: train.l2,
        };
        let imported_weights =
            settings.model.weights_path.as_ref().map(|path| self.inputs.weight_digests[path]);
        let test_range = data.get_test_range(settings.data.fold_count, fold);
        TrainingConfig {
            version: TrainingConfig::VERSION,
            seed: settings.seed,
            split: Split {
                data_digest: data.digest,
                image_count: data.image_count,
                seed: settings.data.seed,
                fold,
                test_range,
            },
            architecture: settings.build_architecture(data),
            weight_source: imported_weights.map_or(WeightSource::Trained(optimizer), WeightSource::Imported),
            compute: settings.cluster.compute,
            retrain_index: 0,
            augmentation: match imported_weights {
                Some(_) => Augmentation::PAPER,
                None => train.augment.resolve(self.inputs.augmentation),
            },
        }
    }

    fn build_schedule(&mut self, settings: &Settings, training_config: &TrainingConfig) -> usize {
        if settings.folds.as_ref().is_some_and(|folds| !folds.contains(&training_config.split.fold)) {
            return self.intern_schedule(Schedule::default());
        }
        let last_epoch = settings.last_epoch();
        let mut measurements = Vec::new();
        for (scope, analysis) in self.list_analyses(settings, &training_config.split) {
            if scope.folds.as_ref().is_some_and(|folds| !folds.contains(&training_config.split.fold)) {
                continue;
            }
            let rates = scope.test_dropout.as_ref().map_or(vec![None], |rates| {
                let differs_from_training =
                    |&rate: &f64| Some(rate) != training_config.architecture.get_common_dropout_rate();
                rates.iter().map(|&rate| Some(rate).filter(differs_from_training)).collect()
            });
            for test_dropout in rates {
                let measurement = Hashed::new(Measurement::new(analysis.clone(), test_dropout));
                let measurement_index =
                    *self.measurement_indices.entry(measurement.digest).or_insert_with(|| {
                        self.plan.measurements.push(measurement);
                        self.plan.measurements.len() - 1
                    });
                measurements.extend(
                    scope
                        .epochs
                        .as_deref()
                        .unwrap_or(&[last_epoch])
                        .iter()
                        .map(|&epoch| (epoch, measurement_index)),
                );
            }
        }
        let retained_epochs = measurements.iter().map(|&(epoch, _)| epoch).chain([last_epoch]).collect();
        self.intern_schedule(Schedule { retained_epochs, measurements })
    }

    /// Returns each requested analysis condition, with image counts capped at the fold's sizes.
    fn list_analyses<'s>(&self, settings: &'s Settings, split: &Split) -> Vec<(&'s Scope, Analysis)> {
        let clamp_to_test_set = |requested_count: usize| requested_count.min(split.test_range.len());
        let mut analyses = Vec::new();
        let list_stimulus_configs = |config: &'s Variability| {
            let stimuli = self.inputs.resolve_stimuli(config, split.test_range.len());
            iproduct!(&config.contrast, &config.input_noise).map(move |(&contrast, &input_noise)| {
                StimulusConfig {
                    stimuli,
                    trial_count: config.trial_count,
                    contrast,
                    input_noise,
                    input_noise_per_trial: config.input_noise_per_trial && input_noise > 0.0,
                }
            })
        };
        if let Some(config) = &settings.variability {
            analyses.extend(
                list_stimulus_configs(config)
                    .map(|stimulus_config| (&config.scope, Analysis::Variability(stimulus_config))),
            );
        }
        if let Some(config) = &settings.population {
            let steps = self.inputs.find_stimulus_steps(config).unwrap_or_default();
            let create_analysis =
                |stimulus_config| Analysis::Population { stimulus_config, steps: steps.clone() };
            analyses.extend(
                list_stimulus_configs(&config.variability)
                    .map(|stimulus_config| (&config.variability.scope, create_analysis(stimulus_config))),
            );
        }
        if let Some(config) = &settings.accuracy {
            analyses.push((
                &config.scope,
                Analysis::Accuracy {
                    image_count: clamp_to_test_set(config.image_count),
                    trial_count: config.trial_count,
                },
            ));
        }
        if let Some(config) = &settings.shuffle {
            analyses.push((
                &config.scope,
                Analysis::Shuffle {
                    image_count: clamp_to_test_set(config.image_count),
                    trial_count: config.trial_count,
                },
            ));
        }
        if let Some(config) = &settings.saturation {
            let channel_count = settings.model.last_channel_count();
            let population_sizes = config.neuron_counts.as_deref().unwrap_or(&PAPER_POPULATION_SIZES);
            let analysis = Analysis::Saturation {
                neuron_counts: population_sizes
                    .iter()
                    .map(|&size| size.min(channel_count))
                    .sorted()
                    .dedup()
                    .collect(),
                subset_count: config.subset_count,
                train_image_count: config.train_image_count.min(split.train_image_count()),
                test_image_count: clamp_to_test_set(config.test_image_count),
                trial_count: config.trial_count,
            };
            analyses.push((&config.scope, analysis));
        }
        analyses
    }

    fn merge_schedules(&mut self, first_index: usize, second_index: usize) -> usize {
        if first_index == second_index {
            return first_index;
        }
        let [first, second] = [first_index, second_index].map(|index| &self.plan.schedules[index]);
        self.intern_schedule(Schedule {
            retained_epochs: [&first.retained_epochs[..], &second.retained_epochs].concat(),
            measurements: [&first.measurements[..], &second.measurements].concat(),
        })
    }

    fn intern_schedule(&mut self, schedule: Schedule) -> usize {
        let schedule = Schedule {
            retained_epochs: schedule.retained_epochs.into_iter().sorted().dedup().collect(),
            measurements: schedule.measurements.into_iter().sorted().dedup().collect(),
        };
        *self.schedule_indices.entry(schedule).or_insert_with_key(|schedule| {
            self.schedule_entry_count += schedule.retained_epochs.len() + schedule.measurements.len();
            self.plan.schedules.push(schedule.clone());
            self.plan.schedules.len() - 1
        })
    }
}
