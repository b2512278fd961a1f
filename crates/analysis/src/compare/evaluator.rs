//! Samples the layers of each job, and computes their features.

use std::collections::BTreeMap;

use itertools::Itertools;
use mcctl_client::{Sweep, TrialSampler};
use mcctl_report::comparison::Candidate;
use mcctl_spec::settings::Compute;
use mcctl_stats::similarity::{SAMPLE_COUNT, SubsamplingPlan, sample_poisson_counts};
use mcctl_stats::{AnalysisOptions, LayerSums, PopulationStatistics, ResponseKind, as_views};
use ndarray::{Array2, ArrayView2};

use super::sampling_jobs::SamplingJob;
use crate::error::Result;

/// The number of jobs that one worker process receives. It loads all of their weights into memory.
const JOBS_PER_WORKER: usize = 32;

/// The progress of a sampling pass. A comparison runs one pass to rank the layers, and one for the figures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SamplingProgress {
    /// The number of sampled conditions. It is 0 at the start of a pass and `total_count` at the end.
    pub completed_count: usize,
    pub total_count: usize,
}

/// A candidate's index in the ranking, or `None` for the recording, and the statistics of its first draw.
pub type ExampleStatistics = (Option<usize>, PopulationStatistics, LayerSums);

/// Computes the features of a sweep's layers with the same subsampling as the recording's.
pub struct CandidateEvaluator<'a> {
    pub sweep: &'a Sweep,
    pub jobs: &'a [SamplingJob],
    pub subsampling: &'a SubsamplingPlan<'a>,
    /// If set, responses are converted to Poisson spike counts with this mean.
    pub poisson_mean_count: Option<f64>,
    pub on_progress: &'a dyn Fn(SamplingProgress),
}

impl CandidateEvaluator<'_> {
    /// Returns a candidate without a distance for each layer of each job, paired with the job's index.
    pub fn evaluate_candidates(&self) -> Result<Vec<(usize, Candidate)>> {
        let mut candidates = Vec::new();
        self.sample_jobs(&(0..self.jobs.len()).collect_vec(), |job_index, layer_responses| {
            let job = &self.jobs[job_index];
            for (layer, responses) in job.layers.iter().zip(layer_responses) {
                let candidate = Candidate {
                    point_index: job.point_index,
                    fold: job.fold,
                    epoch: job.epoch,
                    layer: layer.number,
                    test_dropout: job.test_dropout,
                    stimulus_config: job.stimulus_config,
                    analysis_name: job.analysis_kind.as_str(),
                    feature_samples: self.subsampling.sample_features(&as_views(&responses)),
                    distance: None,
                };
                candidates.push((job_index, candidate));
            }
        })?;
        Ok(candidates)
    }

    /// Resamples the nearest candidate of each layer in `ranking`, and returns the examples in layer order.
    pub fn compute_layer_examples(&self, ranking: &[(usize, Candidate)]) -> Result<Vec<ExampleStatistics>> {
        let nearest_ranks = ranking
            .iter()
            .positions(|(_, candidate)| candidate.distance.is_some())
            .unique_by(|&rank| ranking[rank].1.layer)
            .collect_vec();
        let job_indices = nearest_ranks.iter().map(|&rank| ranking[rank].0).unique().collect_vec();
        let mut examples = BTreeMap::new();
        self.sample_jobs(&job_indices, |job_index, layer_responses| {
            for (layer, responses) in self.jobs[job_index].layers.iter().zip(layer_responses) {
                let is_current =
                    |&rank: &usize| (ranking[rank].0, ranking[rank].1.layer) == (job_index, layer.number);
                if let Some(rank) = nearest_ranks.iter().copied().find(is_current) {
                    let response_kind =
                        if layer.is_non_negative { ResponseKind::Nonnegative } else { ResponseKind::Signed };
                    examples.insert(
                        layer.number,
                        self.compute_example_statistics(Some(rank), &as_views(&responses), response_kind),
                    );
                }
            }
        })?;
        Ok(examples.into_values().collect())
    }

    /// Computes the basic statistics of the first draw from `responses_by_stimulus`: `[trial, neuron]` arrays.
    pub fn compute_example_statistics<T: Copy + Into<f64>>(
        &self,
        rank: Option<usize>,
        responses_by_stimulus: &[ArrayView2<T>],
        response_kind: ResponseKind,
    ) -> ExampleStatistics {
        let options = AnalysisOptions {
            layer: 0,
            factor_neuron_indices: (0..self.subsampling.neuron_count).collect(),
            steps: &[],
            response_kind,
            is_basic: true,
            key: self.subsampling.key,
        };
        let responses = self.subsampling.sample_responses(0, responses_by_stimulus);
        let (statistics, sums) = PopulationStatistics::compute(&as_views(&responses), None, &options);
        (rank, statistics, sums)
    }

    /// Calls `on_responses` with each job's index and its `[layer][stimulus]` arrays of shape `[trial, neuron]`.
    fn sample_jobs(
        &self,
        job_indices: &[usize],
        mut on_responses: impl FnMut(usize, Vec<Vec<Array2<f32>>>),
    ) -> Result<()> {
        let mut progress = SamplingProgress { completed_count: 0, total_count: job_indices.len() };
        (self.on_progress)(progress);
        for batch in job_indices.chunks(JOBS_PER_WORKER) {
            let tasks = batch.iter().flat_map(|&job_index| self.jobs[job_index].tasks.clone()).collect_vec();
            // Uses the default device, because the sweep's may be a GPU that this machine does not have.
            let mut sampler = TrialSampler::start(self.sweep, Compute::default(), &tasks)?;
            for &job_index in batch {
                on_responses(job_index, self.read_responses(&mut sampler, &self.jobs[job_index])?);
                progress.completed_count += 1;
                (self.on_progress)(progress);
            }
            sampler.finish()?;
        }
        Ok(())
    }

    fn read_responses(&self, sampler: &mut TrialSampler, job: &SamplingJob) -> Result<Vec<Vec<Array2<f32>>>> {
        let mut layer_responses = vec![Vec::new(); job.layers.len()];
        for _ in 0..job.stimulus_count() {
            let arrays = sampler.read_stimulus(job.stimulus_config.trial_count, &job.layers)?;
            layer_responses.iter_mut().zip(arrays).for_each(|(responses, array)| responses.push(array));
        }
        if let Some(mean_count) = self.poisson_mean_count {
            let rng_key = self.subsampling.key.fold_in(SAMPLE_COUNT).fold_in(job.fold);
            layer_responses
                .iter_mut()
                .for_each(|responses| sample_poisson_counts(responses, mean_count, rng_key));
        }
        Ok(layer_responses)
    }
}
