//! Lists the checkpoints, conditions and stimuli of a sweep that a comparison samples.

use std::ops::Range;

use itertools::Itertools;
use mcctl_client::{Sweep, find_matching_points};
use mcctl_spec::{
    Analysis, Digest, LayerInfo, Measurement, Model, Plan, Stimuli, StimulusConfig, Task, TaskKind,
    TaskPayload,
};

use super::options::CompareOptions;
use super::pairing::select_stimuli;
use crate::error::{CompareError, Result};
use crate::preprocess::PreprocessedRecording;

/// One network at one epoch, in one of the conditions that the sweep measured.
pub struct SamplingJob {
    pub point_index: usize,
    pub fold: usize,
    pub epoch: u32,
    pub test_dropout: Option<f64>,
    /// The measured config, with the recording's trial count.
    pub stimulus_config: StimulusConfig,
    /// The analysis that the stimuli are from. Variability takes precedence if both analyses use them.
    pub analysis_kind: TaskKind,
    /// The network's recorded layers.
    pub layers: Vec<LayerInfo>,
    /// The names of the sampled stimuli, in order.
    pub stimulus_names: Vec<String>,
    /// Whether the sampled stimuli are the recording's, in the recording's order.
    pub has_same_stimuli: bool,
    pub tasks: Vec<Task>,
}

/// Returns at least one job, and the number of conditions that are skipped because their network diverged or is not
/// trained yet.
pub fn list_sampling_jobs(
    sweep: &Sweep,
    recording: &PreprocessedRecording,
    options: &CompareOptions,
) -> Result<(Vec<SamplingJob>, usize)> {
    let plan = sweep.plan();
    let point_indices =
        find_matching_points(plan, &options.model_filters).map_err(mcctl_client::Error::from)?;
    let models = point_indices.into_iter().flat_map(|point_index| {
        plan.points[point_index]
            .models
            .iter()
            .enumerate()
            .map(move |(fold, &model)| (point_index, fold, model))
    });
    let trial_count =
        recording.responses_by_stimulus.iter().map(|responses| responses.nrows()).max().unwrap_or(0);
    let (mut jobs, mut skipped_condition_count) = (Vec::<SamplingJob>::new(), 0);
    for (point_index, fold, model) in models.filter(|(_, fold, _)| passes_filter(&options.folds, fold)) {
        let training_config = &plan.runs[model.run_index].training_config.value;
        let (variability_keys, first_job_index) = (list_variability_stimulus_keys(plan, model), jobs.len());
        let measurements = plan.schedules[model.schedule_index].measurements.iter();
        for &(epoch, measurement_index) in
            measurements.filter(|(epoch, _)| passes_filter(&options.epochs, epoch))
        {
            let measurement = &plan.measurements[measurement_index];
            let Some(measured_config) = measurement.analysis.stimulus_config() else { continue };
            let stimulus_config = StimulusConfig { trial_count, ..measured_config };
            let has_diverged = |parent| {
                plan.list_shard_tasks(model.run_index, epoch, measurement_index)
                    .any(|task| sweep.has_diverged(task, parent))
            };
            let Some(parent) =
                sweep.find_checkpoint(model.run_index, epoch).ok().filter(|&parent| !has_diverged(parent))
            else {
                skipped_condition_count += 1;
                continue;
            };
            let stimulus_table = plan.find_stimulus_table(&measurement.analysis);
            let selection =
                select_stimuli(stimulus_table, stimulus_config.stimuli.count(), recording, options)?;
            let get_stimulus_name = |&index: &usize| {
                stimulus_table.map_or_else(|| index.to_string(), |table| table.stimulus_names[index].clone())
            };
            let build_task = |stimulus_range: Range<usize>| {
                let measurement =
                    Measurement::new(Analysis::Variability(stimulus_config), measurement.test_dropout);
                let payload = TaskPayload::Measure { measurement, stimulus_range };
                Task {
                    id: Digest::default(),
                    training_config: training_config.clone(),
                    epoch,
                    payload,
                    parent,
                }
            };
            let job = SamplingJob {
                point_index,
                fold,
                epoch,
                test_dropout: measurement
                    .test_dropout
                    .or(training_config.architecture.get_common_dropout_rate()),
                stimulus_config,
                analysis_kind: match variability_keys.contains(&get_stimulus_key(stimulus_config)) {
                    true => TaskKind::Variability,
                    false => TaskKind::Population,
                },
                layers: training_config.architecture.list_recorded_layers(),
                stimulus_names: selection.stimulus_indices.iter().map(get_stimulus_name).collect(),
                has_same_stimuli: selection.matches_recording,
                tasks: split_into_ranges(&selection.stimulus_indices).map(build_task).collect(),
            };
            // Both analyses may measure the same condition.
            if !jobs[first_job_index..].iter().any(|existing_job| existing_job.has_same_condition(&job)) {
                jobs.push(job);
            }
        }
    }
    match (jobs.len(), skipped_condition_count) {
        (0, 0) => Err(CompareError::NoMeasurements.into()),
        (0, _) => Err(CompareError::NoCheckpoints.into()),
        _ => Ok((jobs, skipped_condition_count)),
    }
}

impl SamplingJob {
    pub fn stimulus_count(&self) -> usize {
        self.stimulus_names.len()
    }

    fn has_same_condition(&self, other: &Self) -> bool {
        (self.epoch, self.test_dropout, self.stimulus_config)
            == (other.epoch, other.test_dropout, other.stimulus_config)
    }
}

fn list_variability_stimulus_keys(plan: &Plan, model: Model) -> Vec<(Stimuli, bool)> {
    let measurements = plan.schedules[model.schedule_index].measurements.iter();
    let keys = measurements.filter_map(|&(_, measurement_index)| {
        match plan.measurements[measurement_index].analysis {
            Analysis::Variability(config) => Some(get_stimulus_key(config)),
            _ => None,
        }
    });
    keys.dedup().collect()
}

/// Returns the fields in which two analyses of the same condition can differ.
fn get_stimulus_key(config: StimulusConfig) -> (Stimuli, bool) {
    (config.stimuli, config.input_noise_per_trial)
}

/// An empty `filter` accepts every value.
fn passes_filter<T: PartialEq>(filter: &[T], value: &T) -> bool {
    filter.is_empty() || filter.contains(value)
}

/// Splits `indices` into ranges of consecutive values.
fn split_into_ranges(indices: &[usize]) -> impl Iterator<Item = Range<usize>> {
    indices.chunk_by(|previous, next| previous + 1 == *next).map(|chunk| chunk[0]..chunk[0] + chunk.len())
}
