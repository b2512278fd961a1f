//! Prepares a recording for analysis: separates the blank, excludes low-rate neurons and removes drift.

use std::path::Path;

use itertools::Itertools;
use mcctl_recordings::{Options as ReadOptions, Recording, Stimulus};
use mcctl_report::format_count;
use mcctl_stats::{Estimate, ResponseKind, detrend, estimate_detrend_bytes};
use ndarray::{Array1, Array2};
use rayon::prelude::*;

use crate::error::{Error, RecordingError, Result};
use crate::labels::{ParameterColumn, is_same_label, parse_parameters};
use crate::memory::check_memory_limit;

/// The fourth powers of larger responses would overflow.
const MAX_RESPONSE_MAGNITUDE: f64 = 1e30;

/// How a recording is read and preprocessed. By default, the responses are used unchanged.
#[derive(Clone, Debug, Default)]
pub struct PreprocessOptions {
    /// How to interpret the file's axes, columns and variables.
    pub read_options: ReadOptions,
    /// The label of the stimulus that is spontaneous activity. `NaN` selects the unlabeled trials.
    pub blank_label: Option<String>,
    /// Excludes neurons whose mean count per trial, ignoring the blank, is below this.
    pub min_rate: Option<f64>,
    /// Subtracts a polynomial in time from each neuron's responses.
    pub detrend: Option<Detrend>,
}

/// The degree of the polynomial that models drift.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detrend {
    /// One degree per 40 trials, from 1 to 10.
    Auto,
    /// From 1 to [`Self::MAX_DEGREE`].
    Degree(u8),
}

/// A recording that is ready for analysis.
#[derive(Clone, Debug)]
pub struct PreprocessedRecording {
    /// The file's path, followed by the group if the file was split.
    pub name: String,
    /// Sentences that describe how the recording was read and preprocessed.
    pub notes: Vec<String>,
    pub neuron_names: Vec<String>,
    /// The neurons' coordinates, as `[neuron][axis]`.
    pub positions: Option<Vec<Vec<f64>>>,
    /// The label of each element of `responses_by_stimulus`.
    pub labels: Vec<String>,
    /// The column or variable that the labels are from.
    pub label_name: Option<String>,
    /// The `[trial, neuron]` responses to each stimulus except the blank. NaN is a missing value.
    pub responses_by_stimulus: Vec<Array2<f64>>,
    /// The `[trial, neuron]` responses to the blank.
    pub blank_responses: Option<Array2<f64>>,
    pub response_kind: ResponseKind,
}

impl Detrend {
    /// The largest valid value of [`Self::Degree`].
    pub const MAX_DEGREE: u8 = 50;
}

impl PreprocessOptions {
    pub(crate) fn resolve_read_options(&self) -> ReadOptions {
        let keep_unlabeled = self.blank_label.as_ref().is_some_and(|label| label.eq_ignore_ascii_case("NaN"));
        ReadOptions { keep_unlabeled, ..self.read_options.clone() }
    }
}

impl PreprocessedRecording {
    /// Returns whether no response was negative before detrending.
    pub(crate) fn is_nonnegative(&self) -> bool {
        self.response_kind != ResponseKind::Signed
    }

    /// Returns the mean count per trial over all neurons, or 0 if the responses are rates.
    pub(crate) fn compute_mean_count(&self) -> f64 {
        let estimate = Estimate::from_values(compute_neuron_means(self.responses_by_stimulus.iter()));
        estimate.filter(|_| self.response_kind != ResponseKind::Rates).map_or(0.0, |estimate| estimate.mean)
    }

    pub(crate) fn parse_parameters(&self) -> Vec<ParameterColumn> {
        parse_parameters(self.label_name.as_deref().unwrap_or("stimulus"), &self.labels)
    }
}

/// Reads a file as one recording, and preprocesses it.
pub fn load_recording(path: &Path, options: &PreprocessOptions) -> Result<PreprocessedRecording> {
    let recording =
        mcctl_recordings::read_recording(path, &options.resolve_read_options()).map_err(Error::Read)?;
    preprocess_recording(&path.display().to_string(), recording, options)
}

/// Preprocesses a recording that is already in memory. `source_name` identifies it in reports and errors.
pub fn preprocess_recording(
    source_name: &str,
    recording: Recording,
    options: &PreprocessOptions,
) -> Result<PreprocessedRecording> {
    let name =
        recording.group.as_ref().map_or(source_name.into(), |group| format!("{source_name} [{group}]"));
    apply_preprocess_options(name.clone(), recording, options)
        .map_err(|source| Error::InvalidRecording { name, source })
}

fn apply_preprocess_options(
    name: String,
    mut recording: Recording,
    options: &PreprocessOptions,
) -> Result<PreprocessedRecording, RecordingError> {
    let min_response = check_response_range(&recording)?;
    let is_signed = min_response < 0.0;
    if is_signed {
        let note =
            format!("Some responses are negative (minimum {min_response:.3}), so there is no Fano factor.");
        recording.notes.push(note);
    }
    let blank_index =
        options.blank_label.as_ref().map(|label| find_blank_index(&recording, label)).transpose()?;
    if let Some(min_rate) = options.min_rate {
        if is_signed {
            return Err(RecordingError::NegativeResponses);
        }
        exclude_low_rate_neurons(&mut recording, min_rate, blank_index)?;
    }
    if let Some(detrend) = options.detrend {
        remove_drift(&mut recording, detrend)?;
    }
    let Recording { mut stimuli, neuron_names, label_name, positions, mut notes, is_rate, .. } = recording;
    let blank = blank_index.map(|index| stimuli.remove(index));
    if let Some(Stimulus { label, trial_times, .. }) = &blank {
        notes.push(format!("`{label}` is the blank, with {}.", format_count(trial_times.len(), "trial")));
    }
    if !stimuli.iter().any(|stimulus| stimulus.trial_times.len() > 1) {
        return Err(RecordingError::NoRepeatedTrials { notes });
    }
    let (labels, responses_by_stimulus) =
        stimuli.into_iter().map(|stimulus| (stimulus.label, stimulus.responses)).unzip();
    Ok(PreprocessedRecording {
        name,
        notes,
        neuron_names,
        positions,
        labels,
        label_name,
        responses_by_stimulus,
        blank_responses: blank.map(|stimulus| stimulus.responses),
        response_kind: match options.detrend {
            _ if is_signed => ResponseKind::Signed,
            _ if is_rate => ResponseKind::Rates,
            Some(_) => ResponseKind::Detrended,
            None => ResponseKind::Nonnegative,
        },
    })
}

/// Fails if a response exceeds [`MAX_RESPONSE_MAGNITUDE`]. Returns the minimum response, or 0 if none is negative.
fn check_response_range(recording: &Recording) -> Result<f64, RecordingError> {
    let is_negative_or_too_large = |value: &&f64| **value < 0.0 || **value > MAX_RESPONSE_MAGNITUDE;
    let compute_range = |stimulus: &Stimulus| {
        let values = stimulus.responses.iter().filter(is_negative_or_too_large);
        values.fold([0.0f64; 2], |[min, max], &value| [min.min(value), max.max(value)])
    };
    let [min_response, max_response] = recording
        .stimuli
        .par_iter()
        .map(compute_range)
        .reduce(|| [0.0; 2], |left, right| [left[0].min(right[0]), left[1].max(right[1])]);
    match max_response.max(-min_response) <= MAX_RESPONSE_MAGNITUDE {
        true => Ok(min_response),
        false => Err(RecordingError::ResponseTooLarge { limit: MAX_RESPONSE_MAGNITUDE }),
    }
}

fn find_blank_index(recording: &Recording, blank_label: &str) -> Result<usize, RecordingError> {
    let labels = recording.stimuli.iter().map(|stimulus| &stimulus.label);
    let index = (labels.clone().position(|label| label == blank_label))
        .or_else(|| labels.clone().positions(|label| is_same_label(label, blank_label)).exactly_one().ok());
    match index {
        Some(_) if recording.stimuli.len() == 1 => {
            Err(RecordingError::OnlyBlank { label: blank_label.into() })
        }
        Some(index) => Ok(index),
        None => {
            Err(RecordingError::UnknownBlank { label: blank_label.into(), labels: labels.cloned().collect() })
        }
    }
}

fn exclude_low_rate_neurons(
    recording: &mut Recording,
    min_rate: f64,
    blank_index: Option<usize>,
) -> Result<(), RecordingError> {
    let evoked_stimuli =
        recording.stimuli.iter().enumerate().filter(|&(index, _)| Some(index) != blank_index);
    let rates = compute_neuron_means(evoked_stimuli.map(|(_, stimulus)| &stimulus.responses));
    let neuron_indices = rates.iter().positions(|&rate| rate >= min_rate).collect_vec();
    if neuron_indices.is_empty() {
        let max_rate = rates.iter().copied().fold(0.0, f64::max);
        return Err(RecordingError::NoNeuronAboveMinRate { min_rate, max_rate });
    }
    let excluded_count = rates.len() - neuron_indices.len();
    recording.notes.push(format!("--min-rate excluded {}.", format_count(excluded_count, "neuron")));
    recording.select_neurons(&neuron_indices);
    Ok(())
}

fn remove_drift(recording: &mut Recording, detrend_option: Detrend) -> Result<(), RecordingError> {
    let degree = match detrend_option {
        Detrend::Auto => None,
        Detrend::Degree(degree @ 1..=Detrend::MAX_DEGREE) => Some(usize::from(degree)),
        Detrend::Degree(degree) => {
            return Err(RecordingError::InvalidDetrendDegree { degree, max_degree: Detrend::MAX_DEGREE });
        }
    };
    let trial_count = recording.stimuli.iter().map(|stimulus| stimulus.trial_times.len()).sum();
    check_memory_limit(estimate_detrend_bytes(trial_count, recording.neuron_names.len(), degree))
        .map_err(|shortage| RecordingError::InsufficientDetrendMemory { trial_count, shortage })?;
    let (mut responses, trial_times): (Vec<_>, Vec<_>) = recording
        .stimuli
        .iter_mut()
        .map(|stimulus| (std::mem::take(&mut stimulus.responses), stimulus.trial_times.clone()))
        .unzip();
    let degree = detrend(&mut responses, &trial_times, degree);
    recording
        .stimuli
        .iter_mut()
        .zip(responses)
        .for_each(|(stimulus, responses)| stimulus.responses = responses);
    recording.notes.push(format!(
        "A polynomial of degree {degree} in time was subtracted from each neuron's responses."
    ));
    Ok(())
}

/// Returns each neuron's mean response over its non-missing trials.
fn compute_neuron_means<'a>(responses_by_stimulus: impl Iterator<Item = &'a Array2<f64>>) -> Vec<f64> {
    let mut trials = responses_by_stimulus.flat_map(|responses| responses.rows()).peekable();
    let zeros = Array1::<f64>::zeros(trials.peek().map_or(0, |trial| trial.len()));
    let (mut sums, mut trial_counts) = (zeros.clone(), zeros);
    for trial in trials {
        sums.zip_mut_with(&trial, |sum, &value| *sum += if value.is_nan() { 0.0 } else { value });
        trial_counts.zip_mut_with(&trial, |count, value| *count += if value.is_nan() { 0.0 } else { 1.0 });
    }
    (sums / trial_counts).to_vec()
}
