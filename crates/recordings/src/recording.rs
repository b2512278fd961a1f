//! The recording type that every reader returns.

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use ndarray::{Array2, Axis};

use crate::labels::format_quoted_list;
use crate::options::Flag;

/// The responses of a set of neurons to repeated presentations of stimuli.
#[derive(Clone, Debug, Default)]
pub struct Recording {
    /// In array order if the file has a stimulus axis. Otherwise sorted by label, numbers first.
    pub stimuli: Vec<Stimulus>,
    /// One name per column of [`Stimulus::responses`]. Unnamed neurons are `0`, `1` and so on.
    pub neuron_names: Vec<String>,
    /// The column or variable that the stimulus labels are from. Several names are joined by `/`, like the labels.
    pub label_name: Option<String>,
    /// One to three coordinates per neuron, if known.
    pub positions: Option<Vec<Vec<f64>>>,
    /// Messages for the user that describe how the file was interpreted and what was excluded.
    pub notes: Vec<String>,
    /// With `--by`, the column and its value, as in `session=s0`.
    pub group: Option<String>,
    /// Whether the responses are rates, for which the Fano factor is undefined.
    pub is_rate: bool,
    /// Whether the reader computed the responses by counting spikes, in which case zeros are not padding.
    pub(crate) is_spike_count: bool,
    /// The flags that applied to the file.
    pub(crate) used_flags: Vec<Flag>,
}

/// All trials of one stimulus.
#[derive(Clone, Debug)]
pub struct Stimulus {
    pub label: String,
    /// Shape `[trial, neuron]`, in standard layout. NaN is a missing value.
    /// No row is all NaN, and no value is infinite.
    pub responses: Array2<f64>,
    /// The time of each trial in the session: its start time, or else its number, or else its row index.
    pub trial_times: Vec<f64>,
}

/// Returns the default names `0`, `1`, ... for `name_count` items.
pub(crate) fn generate_index_names(name_count: usize) -> Vec<String> {
    (0..name_count).map(|index| index.to_string()).collect()
}

/// Returns the default times 0, 1, ... for `trial_count` trials without timestamps.
pub(crate) fn generate_index_times(trial_count: usize) -> Vec<f64> {
    (0..trial_count).map(|trial| trial as f64).collect()
}

impl Recording {
    /// Retains only the neurons at `indices`, with their names and positions.
    pub fn select_neurons(&mut self, indices: &[usize]) {
        fn select_indices<T: Clone>(values: &mut Vec<T>, indices: &[usize]) {
            *values = indices.iter().map(|&index| values[index].clone()).collect();
        }
        for Stimulus { responses, .. } in &mut self.stimuli {
            let shape = (responses.nrows(), indices.len());
            *responses = Array2::from_shape_fn(shape, |(trial, neuron)| responses[[trial, indices[neuron]]]);
        }
        select_indices(&mut self.neuron_names, indices);
        self.positions.iter_mut().for_each(|positions| select_indices(positions, indices));
    }

    /// Drops the trials and stimuli that have no values. Returns an error for an infinite value.
    pub(crate) fn drop_missing_trials(&mut self) -> Result<()> {
        let (mut dropped_trial_count, mut missing_value_count) = (0, 0);
        for Stimulus { label, responses, trial_times } in &mut self.stimuli {
            let mut valid_trials = Vec::new();
            for (trial, row) in responses.outer_iter().enumerate() {
                let nonfinite_count =
                    row.fold(0, |nonfinite_count, value| nonfinite_count + usize::from(!value.is_finite()));
                if nonfinite_count > 0
                    && let Some(neuron) = row.iter().position(|value| value.is_infinite())
                {
                    let neuron_name = &self.neuron_names[neuron];
                    bail!(
                        "stimulus {label}, trial {trial}, neuron {neuron_name} is infinite; write NaN for a \
                         missing value"
                    );
                }
                if nonfinite_count < row.len() {
                    valid_trials.push(trial);
                    missing_value_count += nonfinite_count;
                }
            }
            if valid_trials.len() < trial_times.len() {
                dropped_trial_count += trial_times.len() - valid_trials.len();
                *responses = responses.select(Axis(0), &valid_trials);
                *trial_times = valid_trials.iter().map(|&trial| trial_times[trial]).collect();
            }
            if !responses.is_standard_layout() {
                *responses = responses.as_standard_layout().into_owned();
            }
        }
        let empty_stimuli =
            self.stimuli.extract_if(.., |stimulus| stimulus.trial_times.is_empty()).collect_vec();
        ensure!(!self.stimuli.is_empty(), "the file contains no responses: every value or label is missing");
        if dropped_trial_count > 0 {
            self.notes.push(format!("Trials with no values were excluded: {dropped_trial_count}."));
        }
        if !empty_stimuli.is_empty() {
            let label_list_text = format_quoted_list(empty_stimuli.iter().map(|stimulus| &stimulus.label));
            self.notes.push(format!("Stimuli with no trials were excluded: {label_list_text}."));
        }
        if missing_value_count > 0 {
            self.notes.push(format!("Missing values: {missing_value_count}."));
        }
        Ok(())
    }
}
