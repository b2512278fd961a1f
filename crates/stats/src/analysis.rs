//! Computes every statistic of one population from its trials, for both recordings and network layers.

use mcctl_random::RngKey;
use ndarray::ArrayView2;
use serde::{Deserialize, Serialize};

use crate::bootstrap::{BootstrapSums, BootstrapUncertainty};
use crate::bounds::Bounds;
use crate::distance_regression::DistanceRegression;
use crate::factor::{Dimensionality, ModeSums};
use crate::geometry::SubspaceOverlap;
use crate::information::{FisherInformation, StimulusStep};
use crate::mean_matching::{MeanMatchedFano, compute_mean_matched_fano, debias_moments};
use crate::missing::{CompleteCases, count_present_trials};
use crate::population::{GeometricMean, PopulationSums};
use crate::results::{LayerSummary, LayerSums};

/// The options and metadata of [`PopulationStatistics::compute`].
pub struct AnalysisOptions<'a> {
    /// The 1-based layer number, or 0 for a recording.
    pub layer: usize,
    /// The indices of the neurons in the per-stimulus factor analysis.
    pub factor_neuron_indices: Vec<usize>,
    /// The stimulus pairs for Fisher information. Empty if the stimuli have no parameter.
    pub steps: &'a [StimulusStep],
    pub response_kind: ResponseKind,
    /// Whether to skip [`PopulationStatistics::extended`].
    pub is_basic: bool,
    /// Seeds all shuffles, resamples and permutations.
    pub key: RngKey,
}

/// The kind of response values, which determines the statistics that are defined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResponseKind {
    /// Spike counts or rectified activations, for which every statistic is defined.
    Nonnegative,
    /// Non-negative responses after [`detrend`](crate::detrend), which preserves means but not zeros.
    Detrended,
    /// Non-negative rates with no counting window. They have no Fano factor, since it would depend on the time unit.
    Rates,
    /// Residuals or z-scores, which have no Fano factor.
    Signed,
}

/// Every statistic of one population.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PopulationStatistics {
    /// The paper's statistics.
    pub basic: LayerSummary,
    /// The default value if [`AnalysisOptions::is_basic`] is set.
    #[serde(rename = "further")]
    pub extended: ExtendedStatistics,
}

/// The statistics beyond those in the paper. Each is `None` where the data do not define it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ExtendedStatistics {
    pub intervals: ConfidenceIntervals,
    /// The Fano factor for the blank stimulus.
    pub blank_fano: Option<f64>,
    /// The mean-matched Fano factors of the stimuli and of the blank.
    #[serde(rename = "matched")]
    pub mean_matched: [MeanMatchedFano; 2],
    /// The neuron and trial counts of the complete cases, on which `dimensionality`, `information` and
    /// `noise_overlap` are computed.
    #[serde(rename = "complete")]
    pub complete_case_counts: Option<[usize; 2]>,
    pub dimensionality: Option<Dimensionality>,
    pub information: Option<FisherInformation>,
    /// The overlap between the noise subspaces of different stimuli.
    pub noise_overlap: Option<SubspaceOverlap>,
    /// The overlap between the noise and signal subspaces.
    pub signal_overlap: Option<SubspaceOverlap>,
    /// Set by the caller, if the positions of the neurons are known.
    #[serde(rename = "falloff")]
    pub distance_regression: Option<DistanceRegression>,
}

/// 95% bootstrap confidence intervals, conditional on the neurons and stimuli. `signal_corr` resamples stimuli, and
/// the others resample trials.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ConfidenceIntervals {
    pub fano: Option<[f64; 2]>,
    pub noise_corr: Option<[f64; 2]>,
    pub signal_corr: Option<[f64; 2]>,
    pub spontaneous_corr: Option<[f64; 2]>,
    pub top_mode_share: Option<[f64; 2]>,
    pub top_mode_share_cov: Option<[f64; 2]>,
}

impl PopulationStatistics {
    /// Analyzes `responses_by_stimulus` and `blank_responses`, each `[trial, neuron]` with NaN for missing values. Also
    /// returns the sums, from which figures and exported arrays are derived.
    pub fn compute(
        responses_by_stimulus: &[ArrayView2<f64>],
        blank_responses: Option<ArrayView2<f64>>,
        options: &AnalysisOptions,
    ) -> (Self, LayerSums) {
        let mode_sums = ModeSums::from_stimuli(
            responses_by_stimulus,
            &options.factor_neuron_indices,
            options.key.fold_in(0),
        );
        let mut population = PopulationSums::from_stimuli(responses_by_stimulus);
        let blank_moments = blank_responses.map(|responses| population.set_blank_responses(responses));
        let sums = LayerSums {
            layer: options.layer,
            population,
            factor_neuron_indices: options.factor_neuron_indices.clone(),
            modes: mode_sums,
        };
        let mut basic_summary = sums.summarize();
        match options.response_kind {
            ResponseKind::Nonnegative => {}
            ResponseKind::Detrended => basic_summary.population.clear_activity(),
            ResponseKind::Rates => {
                basic_summary.population.clear_fano();
                basic_summary.population.clear_activity();
            }
            ResponseKind::Signed => basic_summary.population.clear_ratios(),
        }
        let extended_statistics = match options.is_basic {
            true => ExtendedStatistics::default(),
            false => ExtendedStatistics::compute(
                responses_by_stimulus,
                blank_responses.zip(blank_moments),
                options,
                &sums.population,
                &basic_summary,
            ),
        };
        (Self { basic: basic_summary, extended: extended_statistics }, sums)
    }
}

/// Each neuron's mean and variance.
type NeuronMoments = Vec<(f64, f64)>;

impl ExtendedStatistics {
    fn compute(
        responses_by_stimulus: &[ArrayView2<f64>],
        blank_responses: Option<(ArrayView2<f64>, NeuronMoments)>,
        options: &AnalysisOptions,
        population: &PopulationSums,
        basic_summary: &LayerSummary,
    ) -> Self {
        let (blank_responses, blank_moments) = blank_responses.unzip();
        let complete_cases = CompleteCases::from_stimuli(responses_by_stimulus);
        let complete_responses =
            Vec::from_iter(complete_cases.responses_by_stimulus.iter().map(|trials| trials.view()));
        let key = options.key;
        let mut statistics = Self {
            complete_case_counts: Some([
                complete_cases.neuron_count,
                complete_responses.iter().map(|trials| trials.nrows()).sum(),
            ]),
            ..Self::default()
        };
        rayon::scope(|scope| {
            scope.spawn(|_| statistics.dimensionality = Dimensionality::from_stimuli(&complete_responses));
            scope.spawn(|_| {
                statistics.intervals = ConfidenceIntervals::compute(
                    responses_by_stimulus,
                    blank_responses,
                    options,
                    population,
                    basic_summary,
                )
            });
            scope.spawn(|_| {
                statistics.noise_overlap =
                    SubspaceOverlap::compare_noise_subspaces(&complete_responses, key.fold_in(1))
            });
            scope.spawn(|_| {
                statistics.signal_overlap = SubspaceOverlap::compare_signal_and_noise(
                    responses_by_stimulus,
                    population,
                    key.fold_in(2),
                )
            });
            statistics.information = (!options.steps.is_empty())
                .then(|| FisherInformation::from_stimuli(&complete_responses, options.steps, key.fold_in(3)));
        });
        if let Some((blank_responses, neuron_moments)) = blank_responses.zip(blank_moments)
            && !matches!(options.response_kind, ResponseKind::Rates | ResponseKind::Signed)
        {
            statistics.blank_fano = GeometricMean::from_moments(neuron_moments.iter().copied(), 1).value;
            let moments_and_trial_counts =
                neuron_moments.into_iter().zip(count_present_trials(blank_responses));
            let debiased_moments = moments_and_trial_counts
                .filter_map(|(moments, trial_count)| debias_moments(moments, trial_count))
                .collect();
            let conditions = [population.list_debiased_moments().concat(), debiased_moments];
            statistics.mean_matched = compute_mean_matched_fano(&conditions).try_into().unwrap_or_default();
        }
        statistics
    }
}

impl ConfidenceIntervals {
    fn compute(
        responses_by_stimulus: &[ArrayView2<f64>],
        blank: Option<ArrayView2<f64>>,
        options: &AnalysisOptions,
        population: &PopulationSums,
        LayerSummary { population: population_summary, modes, .. }: &LayerSummary,
    ) -> Self {
        let key = options.key.fold_in(4);
        let compute_interval = |error: Option<BootstrapUncertainty>, value: Option<f64>, bounds: Bounds| {
            Some(bounds.truncate(error?.compute_interval(value?), value?))
        };
        let estimate_correlation_error =
            |trials, key| BootstrapSums::from_stimuli(&[trials], key)?.estimate_correlation_error();
        let bootstrap_sums = BootstrapSums::from_stimuli(responses_by_stimulus, key.fold_in(0));
        let compute_fano_interval = || {
            Some(
                bootstrap_sums
                    .as_ref()?
                    .estimate_log_fano_error()?
                    .compute_interval(population_summary.fano.value?.ln())
                    .map(f64::exp),
            )
        };
        let shares = modes.spectrum.stimulus_share.iter().zip(&modes.spectrum_cov.stimulus_share);
        let fitted_shares = Vec::from_iter(
            shares.map(|(&a, &b)| [a, b]).enumerate().filter(|(_, shares)| !shares[0].is_nan()),
        );
        let [share_error, share_cov_error] = BootstrapUncertainty::from_top_mode_refits(
            responses_by_stimulus,
            &fitted_shares,
            &options.factor_neuron_indices,
            key.fold_in(1),
        );
        let means = population.to_mean_matrix();
        let spontaneous_error = blank.and_then(|blank_responses| {
            estimate_correlation_error(blank_responses.reborrow(), key.fold_in(3))
        });
        Self {
            fano: compute_fano_interval(),
            noise_corr: compute_interval(
                bootstrap_sums.as_ref().and_then(BootstrapSums::estimate_correlation_error),
                population_summary.noise_corr.value,
                Bounds::CORRELATION,
            ),
            signal_corr: compute_interval(
                estimate_correlation_error(means.view(), key.fold_in(2)),
                population_summary.signal_corr.value,
                Bounds::CORRELATION,
            ),
            spontaneous_corr: compute_interval(
                spontaneous_error,
                population_summary.spontaneous_corr.value,
                Bounds::CORRELATION,
            ),
            top_mode_share: compute_interval(share_error, modes.top_mode_share, Bounds::TOP_MODE_SHARE),
            top_mode_share_cov: compute_interval(
                share_cov_error,
                modes.top_mode_share_cov,
                Bounds::TOP_MODE_SHARE,
            ),
        }
    }
}
