//! Computes the variability statistics of recordings.

use std::path::{Path, PathBuf};

use itertools::Itertools;
use mcctl_recordings::Reader;
use mcctl_report::format_count;
use mcctl_report::recordings::{AnalyzedRecording, RecordingReport};
use mcctl_spec::random::{RngKey, RngPurpose};
use mcctl_spec::{StimulusStep, find_parameter_steps};
use mcctl_stats::factor::MIN_FACTOR_NEURONS;
use mcctl_stats::{AnalysisOptions, DistanceRegression, MemoryModel, PopulationStatistics, as_views};

use crate::error::{Error, RecordingError, Result};
use crate::labels::ParameterColumn;
use crate::memory::run_within_memory_limit;
use crate::preprocess::{PreprocessOptions, PreprocessedRecording, preprocess_recording};

/// Selects the statistics of an analysis. By default, all are computed on all neurons.
#[derive(Clone, Debug, Default)]
pub struct AnalyzeOptions {
    /// Computes only Fano factors, correlations and the top mode, without intervals.
    pub is_basic: bool,
    /// The number of randomly sampled neurons in the top mode's factor fits. Default: all.
    pub factor_neuron_count: Option<usize>,
    /// The label column for Fisher information. Default: the first numeric column that is not an id.
    pub parameter: Option<String>,
    /// The parameter difference between consecutively numbered stimuli. Takes precedence over `parameter`.
    pub step_size: Option<f64>,
    /// The seed of all random sampling.
    pub seed: u64,
}

/// Analyzes every recording in the files at `paths`, and writes a report if `output_directory` is set.
///
/// The results omit the sums over neuron pairs, so that only one recording's sums are in memory at a time.
pub fn analyze_files(
    paths: &[PathBuf],
    preprocess_options: &PreprocessOptions,
    options: &AnalyzeOptions,
    output_directory: Option<&Path>,
) -> Result<Vec<AnalyzedRecording>> {
    output_directory.map_or(Ok(()), mcctl_report::check_output_directory).map_err(Error::InvalidOutput)?;
    let mut report = RecordingReport::new(output_directory)?;
    let mut reader = Reader::new(preprocess_options.resolve_read_options(), paths.len());
    for path in paths {
        let recordings = reader.read(path).map_err(Error::Read)?;
        let is_only_recording = paths.len() == 1 && recordings.len() == 1;
        for recording in recordings {
            let recording = preprocess_recording(&path.display().to_string(), recording, preprocess_options)?;
            report.push(analyze_recording(recording, options)?, is_only_recording)?;
        }
    }
    Ok(report.finish()?)
}

/// Computes the statistics of one recording. Fails first if their estimated peak exceeds the memory limit.
pub fn analyze_recording(
    recording: PreprocessedRecording,
    options: &AnalyzeOptions,
) -> Result<AnalyzedRecording> {
    let parameters = recording.parse_parameters();
    let PreprocessedRecording {
        name,
        mut notes,
        neuron_names,
        positions,
        labels,
        responses_by_stimulus,
        blank_responses,
        response_kind,
        ..
    } = recording;
    let wrap_error = |source| Error::InvalidRecording { name: name.clone(), source };
    let steps = select_stimulus_steps(&parameters, options, &mut notes).map_err(wrap_error)?;
    let factor_neuron_indices =
        sample_factor_neurons(neuron_names.len(), options, &mut notes).map_err(wrap_error)?;
    let rng_key = RngKey::new(options.seed, RngPurpose::Resampling);
    let is_basic = options.is_basic;
    let analysis_options = AnalysisOptions {
        layer: 0,
        factor_neuron_indices,
        steps: &steps,
        response_kind,
        is_basic,
        key: rng_key,
    };
    let (responses_by_stimulus, blank_responses) = (
        as_views(&responses_by_stimulus),
        blank_responses.as_ref().map(|blank_responses| blank_responses.view()),
    );
    let positions = positions.as_deref().filter(|_| !is_basic);
    let memory_model =
        MemoryModel::new(&responses_by_stimulus, blank_responses, &analysis_options, positions.is_some());
    let (statistics, sums) = run_within_memory_limit(&name, memory_model, || {
        let (mut statistics, sums) =
            PopulationStatistics::compute(&responses_by_stimulus, blank_responses, &analysis_options);
        statistics.extended.distance_regression = positions
            .and_then(|positions| DistanceRegression::from_population(&sums.population, positions, rng_key));
        (statistics, sums)
    })?;
    Ok(AnalyzedRecording {
        name,
        notes,
        neuron_names,
        stimulus_labels: labels,
        stimulus_parameters: parameters,
        statistics,
        sums,
    })
}

fn sample_factor_neurons(
    neuron_count: usize,
    options: &AnalyzeOptions,
    notes: &mut Vec<String>,
) -> Result<Vec<usize>, RecordingError> {
    let max_count = options.factor_neuron_count.unwrap_or(usize::MAX);
    if max_count < MIN_FACTOR_NEURONS {
        return Err(RecordingError::TooFewFactorNeurons {
            neuron_count: max_count,
            min_count: MIN_FACTOR_NEURONS,
        });
    }
    let neuron_indices =
        RngKey::new(options.seed, RngPurpose::Neurons).sorted_sample(neuron_count, max_count);
    if neuron_indices.len() < neuron_count {
        notes.push(format!(
            "The top mode is fitted to {} sampled at random.",
            format_count(neuron_indices.len(), "neuron")
        ));
    }
    Ok(neuron_indices)
}

/// Selects the stimulus pairs for Fisher information, and describes the selection in `notes`.
fn select_stimulus_steps(
    parameters: &[ParameterColumn],
    options: &AnalyzeOptions,
    notes: &mut Vec<String>,
) -> Result<Vec<StimulusStep>, RecordingError> {
    if let Some(step_size) = options.step_size {
        let steps = list_consecutive_steps(parameters, step_size)?;
        notes.push(format!(
            "Fisher information assumes that stimuli with consecutive indices differ by {step_size}."
        ));
        return Ok(steps);
    }
    let is_id_column = |name: &str, steps: &[StimulusStep]| {
        name.to_lowercase().ends_with("id") || steps.iter().all(|&(_, _, difference)| difference == 1.0)
    };
    let column = find_parameter_steps(parameters).find(|(name, steps)| match &options.parameter {
        Some(requested_name) => requested_name.eq_ignore_ascii_case(name),
        None => !is_id_column(name, steps),
    });
    if let (None, Some(parameter)) = (&column, &options.parameter) {
        let column_names = parameters.iter().map(|(name, _)| name.clone()).collect();
        return Err(RecordingError::UnknownParameter { parameter: parameter.clone(), columns: column_names });
    }
    let stimulus_count = parameters.first().map_or(0, |(_, values)| values.len());
    if options.is_basic || stimulus_count < 2 {
        return Ok(Vec::new());
    }
    notes.push(match &column {
        Some((name, _)) => {
            format!("Fisher information is with respect to `{name}`, between its adjacent values.")
        }
        None => "The labels are not a parameter's values, so Fisher information is undefined; see --step \
         and --labels."
            .into(),
    });
    Ok(column.map(|(_, steps)| steps).unwrap_or_default())
}

/// Returns the stimulus pairs whose numbers differ by 1. The step size across a gap, such as the blank's number, is
/// unknown.
fn list_consecutive_steps(
    parameters: &[ParameterColumn],
    step_size: f64,
) -> Result<Vec<StimulusStep>, RecordingError> {
    if !(1e-30..=1e30).contains(&step_size) {
        return Err(RecordingError::InvalidStepSize { step_size });
    }
    let steps = find_parameter_steps(parameters)
        .take(1)
        .flat_map(|(_, steps)| steps)
        .filter(|&(_, _, difference)| difference == 1.0)
        .map(|(first_index, second_index, _)| (first_index, second_index, step_size))
        .collect_vec();
    if steps.is_empty() { Err(RecordingError::StimuliNotConsecutive) } else { Ok(steps) }
}
