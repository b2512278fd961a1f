//! The mean-matched Fano factor (Churchland et al. 2010, Nat Neurosci 13:369).

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::inference::compute_log_variance_bias;
use crate::moments::has_positive_moments;

/// The ratio between the edges of each logarithmic bin of means.
const BIN_RATIO: f64 = 1.15;
/// With fewer trials, the Gaussian bias correction is inaccurate for counts.
const MIN_TRIALS: usize = 5;

/// One condition's geometric mean Fano factor, weighted to the greatest common distribution of means.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MeanMatchedFano {
    /// `None` if the conditions' distributions of means do not overlap.
    pub fano: Option<f64>,
    /// The exponential of the standard error of `ln(fano)`.
    pub error_factor: Option<f64>,
    /// The number of neuron-stimulus pairs in the common distribution.
    #[serde(rename = "cells")]
    pub neuron_stimulus_count: usize,
}

/// Returns `mean`, and `variance` corrected for the small-sample bias of a geometric mean of variances.
/// Uncorrected, unequal trial counts would appear as a difference between conditions.
pub(crate) fn debias_moments((mean, variance): (f64, f64), trial_count: usize) -> Option<(f64, f64)> {
    let correct_bias = || (mean, variance * (-compute_log_variance_bias(trial_count as f64)).exp());
    (trial_count >= MIN_TRIALS).then(correct_bias).filter(has_positive_moments)
}

/// Returns the mean-matched Fano factor of each condition. A condition is a list of one (mean, variance) per neuron and
/// stimulus, both positive.
///
/// Churchland et al. discard entries at random until each bin has its minimum count over the conditions, and average
/// over repetitions. Weighting each entry by its probability of being retained computes the limit of that average.
pub fn compute_mean_matched_fano(conditions: &[Vec<(f64, f64)>]) -> Vec<MeanMatchedFano> {
    let get_bin_index = |mean: f64| mean.log(BIN_RATIO).round() as i64;
    let build_histogram = |condition_moments: &Vec<(f64, f64)>| {
        let mut counts = BTreeMap::<i64, usize>::new();
        condition_moments
            .iter()
            .for_each(|moments| *counts.entry(get_bin_index(moments.0)).or_default() += 1);
        counts
    };
    let histograms = Vec::from_iter(conditions.iter().map(build_histogram));
    let get_min_count =
        |bin: &i64| histograms.iter().map(|counts| counts.get(bin).copied().unwrap_or(0)).min();
    let bins = histograms.iter().take(1).flat_map(BTreeMap::keys);
    let common_histogram = BTreeMap::from_iter(bins.filter_map(|bin| Some((*bin, get_min_count(bin)?))));
    let matched_count: usize = common_histogram.values().sum();
    let compute_matched_fano = |(condition_moments, counts): (&Vec<(f64, f64)>, &BTreeMap<i64, usize>)| {
        let weighted_log_fanos = Vec::from_iter(condition_moments.iter().filter_map(|&(mean, variance)| {
            let weight = *common_histogram.get(&get_bin_index(mean))? as f64
                / (counts[&get_bin_index(mean)] * matched_count) as f64;
            Some((weight, (variance / mean).ln()))
        }));
        let mean_log_fano: f64 = weighted_log_fanos.iter().map(|(weight, value)| weight * value).sum();
        let sum_of_squares: f64 =
            weighted_log_fanos.iter().map(|(weight, value)| (weight * (value - mean_log_fano)).powi(2)).sum();
        let compute_error_factor =
            || (sum_of_squares * matched_count as f64 / (matched_count - 1) as f64).sqrt().exp();
        MeanMatchedFano {
            fano: (matched_count > 0).then(|| mean_log_fano.exp()),
            error_factor: (matched_count > 1).then(compute_error_factor),
            neuron_stimulus_count: matched_count,
        }
    };
    conditions.iter().zip(&histograms).map(compute_matched_fano).collect()
}
