//! Splits a matrix with one row per trial into `--by` groups and stimuli.

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use ndarray::{Array2, Axis};

use super::covariates;
use crate::labels::{self, Labels, format_quoted_list};
use crate::limits::check_dimensions;
use crate::options::{Flag, Options};
use crate::recording::{Recording, Stimulus};

/// The responses of all trials, with per-row labels and times.
pub struct TrialMatrix {
    /// Shape `[trial, neuron]`.
    pub responses: Array2<f64>,
    pub stimuli: Labels,
    pub times: Vec<f64>,
    /// The indices of the rows to include, in output order.
    pub row_order: Vec<usize>,
    /// Per-trial columns that no flag specifies, and across whose values the trials would be pooled.
    pub covariates: Vec<Labels>,
}

impl TrialMatrix {
    /// Groups the rows by stimulus, and stores them in `recording`.
    pub fn into_recording(self, mut recording: Recording, options: &Options) -> Result<Recording> {
        let stimuli = self.stimuli.select_rows(&self.row_order);
        check_dimensions(stimuli.names.len(), self.responses.nrows(), self.responses.ncols())?;
        let covariates =
            self.covariates.iter().map(|labels| labels.select_rows(&self.row_order)).collect_vec();
        covariates::check_names(&covariates, &stimuli)?;
        let unlabeled_count = stimuli.codes.iter().filter(|code| code.is_none()).count();
        if unlabeled_count > 0 {
            recording.notes.push(format!(
                "Trials with no stimulus label were excluded: {unlabeled_count}. `--blank NaN` makes them \
                 the blank."
            ));
        }
        let indices_by_stimulus = stimuli.group_rows();
        recording.label_name = stimuli.get_source_name();
        for (label, indices) in stimuli.names.into_iter().zip(&indices_by_stimulus) {
            let rows = indices.iter().map(|&index| self.row_order[index]).collect_vec();
            let (responses, times) =
                (self.responses.select(Axis(0), &rows), rows.iter().map(|&row| self.times[row]));
            recording.stimuli.push(Stimulus { label, responses, trial_times: times.collect() });
        }
        covariates::check_effects(&covariates, &recording.stimuli, &indices_by_stimulus, options)?;
        Ok(recording)
    }

    /// Returns one recording per value of `group_labels`, the `--by` column, or a single recording without it.
    pub fn split_into_groups(
        self,
        recording: Recording,
        group_labels: Option<Labels>,
        options: &Options,
    ) -> Result<Vec<Recording>> {
        let Some(group_labels) = group_labels else {
            return Ok(vec![self.into_recording(recording, options)?]);
        };
        map_groups(group_labels.select_rows(&self.row_order), options, |indices| {
            let rows = indices.iter().map(|&index| self.row_order[index]).collect_vec();
            let trials = Self {
                responses: self.responses.select(Axis(0), &rows),
                stimuli: self.stimuli.select_rows(&rows),
                times: rows.iter().map(|&row| self.times[row]).collect(),
                row_order: (0..rows.len()).collect(),
                covariates: self.covariates.iter().map(|labels| labels.select_rows(&rows)).collect(),
            };
            trials.into_recording(recording.clone(), options)
        })
    }
}

/// Calls `read_rows` with the row indices of each value of `group_labels` that `--by` selects.
pub fn map_groups(
    group_labels: Labels,
    options: &Options,
    read_rows: impl Fn(&[usize]) -> Result<Recording>,
) -> Result<Vec<Recording>> {
    let group_labels = group_labels.resolve_similar_labels(options)?;
    if let Some(row) = group_labels.codes.iter().position(Option::is_none) {
        bail!(
            "--by: row {} has no value in `{}`; add a value, or remove the row",
            row + 1,
            group_labels.source_name
        );
    }
    let selected_value = options.parse_by_flag().1.map(labels::parse_label);
    let is_selected =
        |name: &String| selected_value.as_ref().is_none_or(|value| value.as_ref() == Some(name));
    if !group_labels.names.iter().any(is_selected) {
        bail!(
            "--by: value not found in `{}`, whose values are {}",
            group_labels.source_name,
            format_quoted_list(&group_labels.names)
        );
    }
    let read_group = |(name, rows): (&String, Vec<usize>)| {
        let group = format!("{}={name}", group_labels.source_name);
        let mut recording = with_group_context(read_rows(&rows), Some(&group))?;
        recording.group = Some(group);
        recording.used_flags.push(Flag::By);
        Ok(recording)
    };
    group_labels
        .names
        .iter()
        .zip(group_labels.group_rows())
        .filter(|(name, _)| is_selected(name))
        .map(read_group)
        .collect()
}

/// Adds the `--by` group, if any, to the context of an error.
pub fn with_group_context<T>(result: Result<T>, group: Option<&str>) -> Result<T> {
    match group {
        Some(group) => result.with_context(|| format!("where {group}")),
        None => result,
    }
}
