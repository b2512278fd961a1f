//! Classifies the responses and trials that have no row in a long table as missing or zero.

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use ndarray::{Array2, Axis};

use crate::interpret::trials::TrialMatrix;
use crate::interpret::zero_runs::estimate_zero_probability;
use crate::labels::Labels;
use crate::limits::check_value_count;
use crate::options::{EmptyResponse, Flag, Options};
use crate::recording::Recording;

/// If the minimum count is positive and at most this value, the table is assumed to omit its zeros.
const ZERO_TRUNCATION_THRESHOLD: f64 = 3.0;
const INTEGER_MULTIPLE_TOLERANCE: f64 = 0.05;
/// The maximum ratio of absent trial numbers to expected zero-spike trials at which they may be zero-spike trials.
const MAX_ABSENT_TRIAL_RATIO: f64 = 20.0;
/// Fewer absent trial numbers than this, in a table with no other absent row, are treated as unrecorded trials.
const MIN_ZERO_SPIKE_TRIALS: usize = 2;
/// If a trailing run of zero-spike trials has a lower probability than this, the stimulus had fewer trials.
const MIN_RUN_PROBABILITY: f64 = 1e-3;

/// Returns whether `values` contain no zero, although their minimum suggests that some responses were zero.
pub fn omits_zeros(values: &[Option<f64>], is_rate: bool) -> bool {
    let iter_values = || values.iter().flatten().copied().filter(|value| !value.is_nan());
    let min_value = iter_values().fold(f64::INFINITY, f64::min);
    let is_repeated = iter_values().filter(|&value| value == min_value).nth(1).is_some();
    // Counts divided by a window's duration are multiples of the minimum, up to rounding.
    let is_multiple =
        |value: f64| (value / min_value - (value / min_value).round()).abs() < INTEGER_MULTIPLE_TOLERANCE;
    let is_discrete = match is_rate {
        true => is_repeated,
        false => {
            min_value <= ZERO_TRUNCATION_THRESHOLD && iter_values().all(|value| value.fract() == 0.0)
                || is_repeated
                    && iter_values().all(is_multiple)
                    && iter_values().any(|value| value > 1.5 * min_value)
        }
    };
    min_value > 0.0 && is_discrete
}

/// The responses of a long table that have no row.
pub struct AbsentRows {
    /// Whether each response has a row, in `[trial, neuron]` order.
    pub has_row: Vec<bool>,
    pub omits_zeros: bool,
    /// Whether rows are spikes, so that a response with no row is zero by default.
    pub are_rows_spikes: bool,
}

impl AbsentRows {
    /// Applies `--absent-rows` and `--zero-trials` to `trials`. `trial_labels` has one label per trial.
    pub fn fill_responses(
        &self,
        trials: &mut TrialMatrix,
        trial_labels: &Labels,
        recording: &mut Recording,
        options: &Options,
    ) -> Result<()> {
        recording.used_flags.push(Flag::AbsentRows);
        let absent_count = self.has_row.iter().filter(|&&has_row| !has_row).count();
        let absent_count_text = format!("{absent_count} of {}", self.has_row.len());
        let absent_row_policy = options.absent_rows.or(self.are_rows_spikes.then_some(EmptyResponse::Zero));
        match absent_row_policy {
            _ if absent_count == 0 => {}
            None if self.omits_zeros => bail!(
                "{absent_count_text} responses have no row, and no row is zero, as when spikes are counted with \
                 `groupby`; pass `--absent-rows zero`, or `--absent-rows missing` if they were not \
                 recorded"
            ),
            None | Some(EmptyResponse::Missing) => {
                recording
                    .notes
                    .push(format!("Responses with no row are missing, not zero: {absent_count_text}."));
            }
            Some(EmptyResponse::Zero) => {
                let absent_responses =
                    trials.responses.iter_mut().zip(&self.has_row).filter(|(_, has_row)| !**has_row);
                absent_responses.for_each(|(response, _)| *response = 0.0);
                recording.notes.push(format!("Responses with no row are zero: {absent_count_text}."));
            }
        }
        recording.is_spike_count |= absent_row_policy == Some(EmptyResponse::Zero);
        let zero_trial_policy = options.zero_trials.or(options.absent_rows);
        if self.omits_zeros && zero_trial_policy != Some(EmptyResponse::Missing) {
            let zero_spike_trials = find_zero_spike_trials(trials, trial_labels, recording.is_rate)?;
            if zero_spike_trials.len() < MIN_ZERO_SPIKE_TRIALS
                && absent_row_policy.or(zero_trial_policy).is_none()
            {
                return Ok(());
            }
            ensure!(
                zero_spike_trials.is_empty() || zero_trial_policy.is_some(),
                "{} trial numbers have no row, and given the mean spike count they may be trials with zero \
                 spikes; pass `--zero-trials zero` if so, or `--zero-trials missing` if they were not \
                 recorded",
                zero_spike_trials.len()
            );
            append_zero_spike_trials(trials, &zero_spike_trials, recording)?;
        }
        Ok(())
    }
}

/// Returns the stimulus code, if known, and the number of each absent trial that may have had no spikes.
fn find_zero_spike_trials(
    trials: &TrialMatrix,
    trial_labels: &Labels,
    is_rate: bool,
) -> Result<Vec<(Option<u32>, i64)>> {
    let parse_trial_number = |trial| trial_labels.get_name(trial)?.parse::<i32>().ok().map(i64::from);
    let Some(trial_numbers) =
        (0..trial_labels.codes.len()).map(parse_trial_number).collect::<Option<Vec<_>>>()
    else {
        return Ok(Vec::new());
    };
    let Some((&first_number, &last_number)) = trial_numbers.iter().minmax().into_option() else {
        return Ok(Vec::new());
    };
    // Trial numbers that restart for each stimulus also identify a zero-spike trial's stimulus.
    let groups = match trials.stimuli.names.len() == 1 || !trial_numbers.iter().all_unique() {
        true => (0..).map(Some).zip(trials.stimuli.group_rows()).collect(),
        false => vec![(None, (0..trial_numbers.len()).collect_vec())],
    };
    let single_spike_rate =
        trials.responses.iter().copied().filter(|&value| is_rate && value > 0.0).reduce(f64::min);
    let mut zero_spike_trials = Vec::new();
    for (stimulus, rows) in groups {
        let sum_trial = |&row: &usize| trials.responses.row(row).fold(0.0, |sum, value| sum + value.max(0.0));
        let trial_spike_counts =
            rows.iter().map(|row| sum_trial(row) / single_spike_rate.unwrap_or(1.0)).collect_vec();
        // A count of 0 implies that trials with no spike in the window still have rows, from spikes outside it.
        let zero_probability = if trial_spike_counts.contains(&0.0) {
            0.0
        } else {
            estimate_zero_spike_probability(&trial_spike_counts)
        };
        let present_numbers = rows.iter().map(|&row| trial_numbers[row]).sorted().collect_vec();
        let group_last_number = present_numbers.last().copied().unwrap_or(last_number);
        let last_number =
            if zero_probability.powf((last_number - group_last_number) as f64) < MIN_RUN_PROBABILITY {
                group_last_number
            } else {
                last_number
            };
        let trial_count = (last_number - first_number + 1) as f64;
        let absent_trial_count = trial_count - present_numbers.len() as f64;
        let zero_probability = zero_probability.max(estimate_zero_probability(&trial_spike_counts));
        if absent_trial_count <= MAX_ABSENT_TRIAL_RATIO * zero_probability * trial_count
            && absent_trial_count <= 100.0 * present_numbers.len() as f64
        {
            check_value_count(&[trial_count as usize, trials.responses.ncols()])?;
            let absent_trial_numbers =
                (first_number..=last_number).filter(|number| present_numbers.binary_search(number).is_err());
            zero_spike_trials.extend(absent_trial_numbers.map(|number| (stimulus, number)));
        }
    }
    Ok(zero_spike_trials)
}

/// Estimates the probability of zero spikes from the zero-truncated sample `trial_spike_counts`.
fn estimate_zero_spike_probability(trial_spike_counts: &[f64]) -> f64 {
    let truncated_mean = trial_spike_counts.iter().sum::<f64>() / trial_spike_counts.len() as f64;
    // The fixed point is the mean of the untruncated Poisson distribution.
    let mean = (0..50).fold(truncated_mean, |mean, _| truncated_mean * (1.0 - (-mean).exp()));
    (-mean).exp()
}

fn append_zero_spike_trials(
    trials: &mut TrialMatrix,
    zero_spike_trials: &[(Option<u32>, i64)],
    recording: &mut Recording,
) -> Result<()> {
    if zero_spike_trials.is_empty() {
        return Ok(());
    }
    ensure!(
        zero_spike_trials.iter().all(|(stimulus, _)| stimulus.is_some()),
        "{} trials have no row, so their stimuli are unknown; add a row with a count of zero for each. \
         Only if they were not recorded, pass `--zero-trials missing`",
        zero_spike_trials.len()
    );
    trials
        .responses
        .append(Axis(0), Array2::zeros((zero_spike_trials.len(), trials.responses.ncols())).view())?;
    trials.stimuli.codes.extend(zero_spike_trials.iter().map(|&(stimulus, _)| stimulus));
    trials.times.extend(zero_spike_trials.iter().map(|&(_, number)| number as f64));
    trials.row_order =
        (0..trials.times.len()).sorted_by(|&a, &b| trials.times[a].total_cmp(&trials.times[b])).collect();
    // The new trials have no value in other columns.
    trials.covariates.clear();
    recording.is_spike_count = true;
    recording
        .notes
        .push(format!("Trial numbers with no row are trials with no spikes: {}.", zero_spike_trials.len()));
    Ok(())
}
