//! Resolves export options to a model, a measurement and an epoch.

use itertools::Itertools;
use mcctl_spec::{GridPoint, Measurement, Model, Plan};
use serde_json::{Value, json};

use super::options::{ExportOptions, TrialCondition};
use crate::error::SelectionError;
use crate::grid_points::find_unique_point;

/// The parts of a plan that an export reads.
pub struct ExportSelection<'a> {
    pub point: &'a GridPoint,
    pub model: Model,
    /// The measurement whose trials are exported.
    pub measurement: Option<&'a Measurement>,
    pub epoch: u32,
}

impl<'a> ExportSelection<'a> {
    pub fn new(plan: &'a Plan, options: &ExportOptions) -> Result<Self, SelectionError> {
        let fold = options.fold;
        let point = find_unique_point(plan, &options.model_filters)?;
        let model = *point
            .models
            .get(fold)
            .ok_or(SelectionError::FoldOutOfRange { fold, fold_count: plan.fold_count })?;
        let schedule = &plan.schedules[model.schedule_index];
        if schedule.retained_epochs.is_empty() {
            return Err(SelectionError::FoldSkipped { fold });
        }
        let measurement = options
            .trial_condition
            .map(|condition| find_measurement(plan, model, fold, condition))
            .transpose()?;
        let last_measured_epoch = schedule
            .measurements
            .iter()
            .filter(|&&(_, measurement_index)| {
                Some(&plan.measurements[measurement_index].value) == measurement
            })
            .map(|&(epoch, _)| epoch)
            .max();
        let epoch = options.epoch.or(last_measured_epoch).unwrap_or(schedule.last_epoch());
        if epoch != 0 && !schedule.is_retained(epoch) {
            let retained_epochs = schedule.retained_epochs.clone();
            return Err(SelectionError::EpochNotRetained { epoch, retained_epochs });
        }
        Ok(Self { point, model, measurement, epoch })
    }
}

/// Returns the `trials` object of `model.json`.
pub fn describe_condition(measurement: &Measurement, training_dropout_rate: Option<f64>) -> Value {
    let Some(stimulus_config) = measurement.analysis.stimulus_config() else { return Value::Null };
    json!({
        "test_dropout": measurement.test_dropout.or(training_dropout_rate),
        "contrast": stimulus_config.contrast,
        "input_noise": stimulus_config.input_noise,
        "input_noise_per_trial": stimulus_config.input_noise_per_trial,
    })
}

fn find_measurement(
    plan: &Plan,
    model: Model,
    fold: usize,
    condition: TrialCondition,
) -> Result<&Measurement, SelectionError> {
    let training_dropout_rate =
        plan.runs[model.run_index].training_config.architecture.get_common_dropout_rate();
    let measurement_indices = plan.schedules[model.schedule_index]
        .measurements
        .iter()
        .map(|&(_, measurement_index)| measurement_index)
        .sorted()
        .dedup();
    let candidates = measurement_indices
        .map(|measurement_index| &plan.measurements[measurement_index].value)
        .filter_map(|measurement| Some((measurement, measurement.analysis.stimulus_config()?)))
        .sorted_by_key(|(measurement, _)| measurement.test_dropout.is_some())
        .collect_vec();
    if candidates.is_empty() {
        return Err(SelectionError::NoTrials { fold });
    }
    let is_match = |expected: Option<f64>, actual: Option<f64>| expected.is_none() || expected == actual;
    let first_match = candidates.iter().find(|(measurement, stimulus_config)| {
        is_match(condition.test_dropout, measurement.test_dropout.or(training_dropout_rate))
            && is_match(condition.contrast, Some(stimulus_config.contrast))
            && is_match(condition.input_noise, Some(stimulus_config.input_noise))
    });
    first_match.map(|&(measurement, _)| measurement).ok_or_else(|| SelectionError::ConditionNotMeasured {
        conditions: candidates
            .iter()
            .map(|(measurement, _)| describe_condition(measurement, training_dropout_rate))
            .collect(),
    })
}
