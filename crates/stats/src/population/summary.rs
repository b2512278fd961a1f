//! Summary statistics of a population: means over its neuron-stimulus pairs, and over its pairs of neurons.

use serde::{Deserialize, Serialize};

use super::correlations::CorrelationKind;
use super::sums::PopulationSums;
use crate::inference::Estimate;
use crate::moments::has_positive_moments;
use crate::serde_f32;

/// A geometric mean over the neuron-stimulus pairs whose mean and variance are positive.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct GeometricMean {
    /// `None` if every neuron-stimulus pair is excluded.
    pub value: Option<f64>,
    /// The multiplicative standard error, exp(sd(ln x) / sqrt(neuron_stimulus_count)).
    pub error_factor: Option<f64>,
    #[serde(rename = "cells")]
    pub neuron_stimulus_count: usize,
    /// The number of neuron-stimulus pairs whose mean or variance is not positive.
    #[serde(rename = "left_out")]
    pub excluded_count: usize,
}

/// A mean over the pairs whose correlation is defined.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PairMean {
    /// `None` if every pair is excluded.
    pub value: Option<f64>,
    #[serde(rename = "pairs")]
    pub pair_count: usize,
    /// The number of pairs whose correlation is undefined.
    #[serde(rename = "left_out")]
    pub excluded_count: usize,
}

/// A population's mean Fano factor and correlations. [`PairCorrelations`](crate::PairCorrelations) defines each kind
/// of correlation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PopulationSummary {
    #[serde(rename = "neurons")]
    pub neuron_count: usize,
    #[serde(rename = "stimuli")]
    pub stimulus_count: usize,
    /// The Fano factor, variance / mean.
    pub fano: GeometricMean,
    /// The squared coefficient of variation, variance / mean^2.
    pub cv2: GeometricMean,
    pub noise_corr: PairMean,
    pub signal_corr: PairMean,
    pub pooled_corr: PairMean,
    pub spontaneous_corr: PairMean,
    /// The mean of all non-zero responses.
    pub nonzero_activity: Option<f64>,
    /// The `stimulus_` fields contain one value per stimulus, NaN where undefined, for intervals over stimuli.
    #[serde(with = "serde_f32")]
    pub stimulus_fano: Vec<f64>,
    #[serde(with = "serde_f32")]
    pub stimulus_noise_corr: Vec<f64>,
    #[serde(with = "serde_f32")]
    pub stimulus_nonzero_activity: Vec<f64>,
}

impl PopulationSums {
    /// Computes the summary statistics of the stimuli added so far.
    pub fn summarize(&self) -> PopulationSummary {
        let average_correlations = |kind| PairMean::from_values(self.iter_correlation_blocks(kind).flatten());
        let iter_stimulus_indices = || 0..self.trial_counts.len();
        let get_index_range =
            |stimulus: usize| stimulus * self.neuron_count..(stimulus + 1) * self.neuron_count;
        let compute_fano =
            |stimulus| GeometricMean::from_moments(self.iter_moments(stimulus..stimulus + 1), 1).value;
        let sum_responses = |stimulus| {
            self.mean[get_index_range(stimulus)].iter().filter(|mean| !mean.is_nan()).sum::<f64>()
                * self.trial_counts[stimulus] as f64
        };
        let count_active_responses =
            |stimulus| self.active_counts[get_index_range(stimulus)].iter().sum::<f64>();
        let nonzero_activity = iter_stimulus_indices().map(sum_responses).sum::<f64>()
            / iter_stimulus_indices().map(count_active_responses).sum::<f64>();
        PopulationSummary {
            neuron_count: self.neuron_count,
            stimulus_count: self.trial_counts.len(),
            fano: GeometricMean::from_moments(self.iter_moments(iter_stimulus_indices()), 1),
            cv2: GeometricMean::from_moments(self.iter_moments(iter_stimulus_indices()), 2),
            noise_corr: average_correlations(CorrelationKind::Noise),
            signal_corr: average_correlations(CorrelationKind::Signal),
            pooled_corr: average_correlations(CorrelationKind::Pooled),
            spontaneous_corr: average_correlations(CorrelationKind::Spontaneous),
            nonzero_activity: nonzero_activity.is_finite().then_some(nonzero_activity),
            stimulus_fano: iter_stimulus_indices()
                .map(|stimulus| compute_fano(stimulus).unwrap_or(f64::NAN))
                .collect(),
            stimulus_noise_corr: self.stimulus_noise_correlations.clone(),
            stimulus_nonzero_activity: iter_stimulus_indices()
                .map(|stimulus| sum_responses(stimulus) / count_active_responses(stimulus))
                .collect(),
        }
    }
}

impl PopulationSummary {
    /// Clears the statistics that divide by a mean, which are meaningless if responses can be negative.
    pub(crate) fn clear_ratios(&mut self) {
        self.clear_fano();
        self.cv2 = self.fano;
        self.clear_activity();
    }

    pub(crate) fn clear_fano(&mut self) {
        self.fano = GeometricMean {
            value: None,
            error_factor: None,
            neuron_stimulus_count: 0,
            excluded_count: self.neuron_count * self.stimulus_count,
        };
        self.stimulus_fano.fill(f64::NAN);
    }

    /// Clears the non-zero activity, for responses where zero does not mean that a neuron is inactive.
    pub(crate) fn clear_activity(&mut self) {
        self.nonzero_activity = None;
        self.stimulus_nonzero_activity.fill(f64::NAN);
    }
}

impl GeometricMean {
    /// Averages variance / mean^`power` over `moments`, each a (mean, variance).
    pub(crate) fn from_moments(moments: impl ExactSizeIterator<Item = (f64, f64)>, power: i32) -> Self {
        let total_count = moments.len();
        let estimate = Estimate::from_values(
            moments.filter(has_positive_moments).map(|(mean, variance)| (variance / mean.powi(power)).ln()),
        );
        let neuron_stimulus_count = estimate.map_or(0, |estimate| estimate.n);
        Self {
            value: estimate.map(|estimate| estimate.mean.exp()),
            error_factor: estimate.and_then(|estimate| estimate.compute_standard_error()).map(f64::exp),
            neuron_stimulus_count,
            excluded_count: total_count - neuron_stimulus_count,
        }
    }
}

impl PairMean {
    /// Averages `correlations`, excluding NaN.
    pub fn from_correlations(correlations: &[f64]) -> Self {
        Self::from_values(correlations.iter().copied())
    }

    fn from_values(correlations: impl Iterator<Item = f64>) -> Self {
        let (sum, pair_count, excluded_count) =
            correlations.fold((0.0, 0, 0), |(sum, pair_count, excluded_count), r| {
                if r.is_nan() {
                    (sum, pair_count, excluded_count + 1)
                } else {
                    (sum + r, pair_count + 1, excluded_count)
                }
            });
        Self { value: (pair_count > 0).then(|| sum / pair_count as f64), pair_count, excluded_count }
    }
}
