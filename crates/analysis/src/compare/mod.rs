//! Ranks a sweep's layers, epochs and grid points by their similarity to a recording.

mod evaluator;
mod options;
mod pairing;
mod sampling_jobs;

use std::path::Path;

use itertools::Itertools;
use mcctl_client::Sweep;
use mcctl_report::comparison::{Candidate, Comparison};
use mcctl_report::format_count;
use mcctl_spec::LayerInfo;
use mcctl_spec::random::{RngKey, RngPurpose};
use mcctl_stats::as_views;
use mcctl_stats::factor::MAX_FACTOR_NEURONS;
use mcctl_stats::similarity::{Distance, FEATURES, SubsamplingPlan, compute_mean_features, select_features};

use crate::error::{CompareError, Error, Result};
use crate::memory::check_comparison_memory;
use crate::preprocess::PreprocessedRecording;
use evaluator::CandidateEvaluator;
pub use evaluator::SamplingProgress;
pub use options::{CompareOptions, StimulusOrder};
use sampling_jobs::{SamplingJob, list_sampling_jobs};

const MAX_LISTED_PAIRS: usize = 30;

/// Ranks the layers of `sweep` by their distance from `recording`, and writes a report if `output_directory` is set.
///
/// The layers are sampled on this machine. Open the sweep with [`mcctl_client::Client::open_intact_sweep`], because
/// a lost checkpoint is otherwise skipped as untrained.
pub fn compare_recording<'a>(
    sweep: &'a Sweep,
    recording: &PreprocessedRecording,
    options: &CompareOptions,
    output_directory: Option<&Path>,
    on_progress: impl Fn(SamplingProgress),
) -> Result<Comparison<'a>> {
    let poisson_mean_count = options.has_poisson_noise.then(|| recording.compute_mean_count());
    if poisson_mean_count.is_some_and(|mean_count| !(recording.is_nonnegative() && mean_count > 0.0)) {
        return Err(CompareError::NoSpikeCounts { recording_name: recording.name.clone() }.into());
    }
    let (jobs, skipped_condition_count) = list_sampling_jobs(sweep, recording, options)?;
    output_directory.map_or(Ok(()), mcctl_report::check_output_directory).map_err(Error::InvalidOutput)?;

    let layer_sizes = jobs.iter().flat_map(|job| &job.layers).map(LayerInfo::neuron_count);
    let neuron_count = layer_sizes.fold(recording.neuron_names.len().min(MAX_FACTOR_NEURONS), usize::min);
    let stimulus_count =
        jobs.iter().map(SamplingJob::stimulus_count).fold(recording.responses_by_stimulus.len(), usize::min);
    let (responses, rng_key) =
        (as_views(&recording.responses_by_stimulus), RngKey::new(options.seed, RngPurpose::Comparison));
    let subsampling = SubsamplingPlan::new(&responses, neuron_count, stimulus_count, rng_key);
    let estimate_job_bytes = |job: &SamplingJob| {
        subsampling
            .estimate_peak_bytes(job.layers.iter().map(LayerInfo::neuron_count).sum(), job.stimulus_count())
    };
    check_comparison_memory(jobs.iter().map(estimate_job_bytes).max().unwrap_or(0))
        .map_err(CompareError::InsufficientMemory)?;
    let recording_draws = subsampling.sample_features(&responses);
    if compute_mean_features(&recording_draws)[0].is_nan() {
        return Err(CompareError::TooFewNeurons { recording_name: recording.name.clone() }.into());
    }
    let evaluator = CandidateEvaluator {
        sweep,
        jobs: &jobs,
        subsampling: &subsampling,
        poisson_mean_count,
        on_progress: &on_progress,
    };
    let mut ranking = evaluator.evaluate_candidates()?;

    let has_same_stimuli = jobs.iter().all(|job| job.has_same_stimuli);
    let is_applicable = |feature_index: usize| {
        (has_same_stimuli || !FEATURES[feature_index].requires_same_stimuli)
            && (recording.is_nonnegative() || !FEATURES[feature_index].requires_nonnegative_responses)
    };
    let candidate_draws = ranking.iter().map(|(_, candidate)| &candidate.feature_samples[..]).collect_vec();
    let feature_indices = select_features(&recording_draws, &candidate_draws, is_applicable);
    for (_, candidate) in &mut ranking {
        candidate.distance =
            Distance::from_samples(&candidate.feature_samples, &recording_draws, &feature_indices);
    }
    let get_distance =
        |candidate: &Candidate| candidate.distance.map_or(f64::INFINITY, |distance| distance.value);
    ranking.sort_by(|(_, left), (_, right)| get_distance(left).total_cmp(&get_distance(right)));

    let mut examples = vec![evaluator.compute_example_statistics(None, &responses, recording.response_kind)];
    examples.extend(evaluator.compute_layer_examples(&ranking)?);
    let mut notes = recording.notes.clone();
    notes.push(describe_subsampling(recording, &subsampling));
    notes.push(describe_pairing(recording, has_same_stimuli.then_some(&jobs[0].stimulus_names), options));
    notes.push(describe_poisson_noise(poisson_mean_count));
    if skipped_condition_count > 0 {
        notes.push(format!(
            "Skipped as diverged or not yet trained: {}.",
            format_count(skipped_condition_count, "condition")
        ));
    }
    let comparison = Comparison {
        plan: sweep.plan(),
        notes,
        recording_path: recording.name.clone(),
        neuron_count,
        stimulus_count,
        has_same_stimuli,
        has_poisson_noise: options.has_poisson_noise,
        feature_indices,
        recording_samples: recording_draws,
        ranking: ranking.into_iter().map(|(_, candidate)| candidate).collect(),
        plotted_samples: examples,
    };
    output_directory.map_or(Ok(()), |directory| comparison.write_report(directory))?;
    Ok(comparison)
}

fn describe_subsampling(recording: &PreprocessedRecording, subsampling: &SubsamplingPlan) -> String {
    format!(
        "Each draw samples {} of the recording's {} and {} of its {} {}, and equally many from a layer, with the same \
         trial counts.",
        subsampling.neuron_count,
        format_count(recording.neuron_names.len(), "neuron"),
        subsampling.stimulus_count,
        recording.responses_by_stimulus.len(),
        if recording.responses_by_stimulus.len() == 1 { "stimulus" } else { "stimuli" }
    )
}

/// `matched_names` has the sweep's name for each of the recording's stimuli, or is `None` if the stimuli differ.
fn describe_pairing(
    recording: &PreprocessedRecording,
    matched_names: Option<&[String]>,
    options: &CompareOptions,
) -> String {
    match matched_names {
        Some(names) if options.has_same_stimuli => {
            let pairs = recording.labels.iter().zip(names).map(|(label, name)| format!("{label} is {name}"));
            let pairs = pairs.take(MAX_LISTED_PAIRS).format(", ");
            format!("As --same-stimuli specifies, the recording's stimuli are the sweep's: {pairs}.")
        }
        Some(_) => "The stimuli are the same: each of the recording's labels matches one of the sweep's.".into(),
        None => "The stimuli differ according to their labels, so signal_corr is not in the distance. They can affect \
                 the other statistics too."
            .into(),
    }
}

fn describe_poisson_noise(mean_count: Option<f64>) -> String {
    match mean_count {
        Some(mean_count) => format!("Layer responses are Poisson spike counts, at a mean count of {mean_count:.3}."),
        None => "Layers do not spike. Spiking noise reduces a recording's correlations, and --poisson adds it to the \
                 layers."
            .into(),
    }
}
