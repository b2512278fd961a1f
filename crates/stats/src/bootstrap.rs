//! Bootstrap confidence intervals for the summary statistics, from resampling each stimulus's trials with replacement.
//!
//! An interval is the estimate ± Student's t times the bootstrap standard error (Efron and Tibshirani 1993, An
//! Introduction to the Bootstrap), extended on one side by the bootstrap bias.

use std::ops::Range;

use mcctl_algebra::multiply_matrices;
use mcctl_random::RngKey;
use ndarray::{Array1, Array2, ArrayView2, Axis, Zip, s};
use rayon::prelude::*;

use crate::bounds::Bounds;
use crate::factor::refit_top_mode_shares;
use crate::inference::{Estimate, TIE_TOLERANCE, compute_log_variance_bias};
use crate::missing::{CANCELLATION_THRESHOLD, CenteredResponses};
use crate::selection::select_responses;

pub(crate) const RESAMPLE_COUNT: usize = 200;
/// The approximate maximum size of one block of a stimulus's `[resample, trial]` weight matrix.
pub(crate) const MAX_BLOCK_WEIGHTS: usize = 1 << 22;
/// The number of stimuli whose sums are in memory at once.
const STIMULI_PER_BATCH: usize = 1024;
/// The total number of factor refits, divided among the stimuli because each is expensive.
const TOTAL_REFIT_COUNT: usize = 100;
/// The minimum number of trials or stimuli to resample. With fewer, the bootstrap underestimates the error.
const MIN_SAMPLE_SIZE: usize = 8;

/// The bootstrap bias and sampling error of a statistic.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BootstrapUncertainty {
    pub bias: f64,
    /// The half-width of a 95% confidence interval.
    pub half_width: f64,
}

/// Sums over stimuli. In each array, entry 0 is for the original trials and each other entry is for one resample.
#[derive(Clone)]
pub struct BootstrapSums {
    /// The log ratio of the resampled Fano factor to the original one, summed over neurons and stimuli.
    log_fano_sums: Array1<f64>,
    neuron_stimulus_counts: Array1<f64>,
    correlation_sums: Array1<f64>,
    pair_counts: Array1<f64>,
    /// The bias of the log Fano factor under Gaussian responses, summed over neurons and stimuli.
    gaussian_bias: f64,
    /// The minimum over stimuli.
    min_trial_count: usize,
    trial_count: usize,
    stimulus_count: usize,
}

impl BootstrapUncertainty {
    /// Returns a 95% confidence interval for `estimate`. It is extended by the bias on one side, so that it contains
    /// both the estimate and its limit for infinitely many trials.
    pub fn compute_interval(self, estimate: f64) -> [f64; 2] {
        [estimate - self.bias.max(0.0) - self.half_width, estimate - self.bias.min(0.0) + self.half_width]
    }

    /// Estimates the errors of the mean top mode share on the correlation and covariance scales. `fitted_shares`
    /// contains each fitted stimulus's index and its two shares, and `neuron_indices` selects the neurons in the fits.
    pub fn from_top_mode_refits(
        responses_by_stimulus: &[ArrayView2<f64>],
        fitted_shares: &[(usize, [f64; 2])],
        neuron_indices: &[usize],
        key: RngKey,
    ) -> [Option<Self>; 2] {
        let sampled_fits = Vec::from_iter(
            key.sample(fitted_shares.len(), TOTAL_REFIT_COUNT / 2)
                .into_iter()
                .map(|index| fitted_shares[index]),
        );
        let compute_share_deviations = |&(stimulus, shares): &(usize, [f64; 2])| {
            let refit_resample = |resample_index: usize| {
                let trial_indices = sample_with_replacement(
                    responses_by_stimulus[stimulus].nrows(),
                    key.fold_in(stimulus).fold_in(resample_index),
                );
                let refitted_shares = refit_top_mode_shares(select_responses(
                    responses_by_stimulus[stimulus],
                    &trial_indices,
                    neuron_indices,
                ))?;
                Some([refitted_shares[0] - shares[0], refitted_shares[1] - shares[1]])
            };
            (0..TOTAL_REFIT_COUNT / sampled_fits.len()).into_par_iter().filter_map(refit_resample).collect()
        };
        let deviations_by_stimulus: Vec<Vec<[f64; 2]>> =
            sampled_fits.par_iter().map(compute_share_deviations).collect();
        [0, 1].map(|scale_index| {
            let estimates = deviations_by_stimulus.iter().filter_map(|deviations| {
                Estimate::from_values(deviations.iter().map(|deviation| deviation[scale_index]))
            });
            let stimulus_moments = Vec::from_iter(
                estimates.filter_map(|estimate| Some((estimate.mean, estimate.sd?.powi(2), estimate.n - 1))),
            );
            let variance = Estimate::from_values(stimulus_moments.iter().map(|moments| moments.1))?.mean;
            let standard_error = (variance / fitted_shares.len() as f64).sqrt();
            Self::new(
                Estimate::from_values(stimulus_moments.iter().map(|moments| moments.0))?.mean,
                standard_error,
                stimulus_moments.iter().map(|moments| moments.2).sum(),
            )
        })
    }

    fn new(bias: f64, standard_error: f64, degrees_of_freedom: usize) -> Option<Self> {
        let n = degrees_of_freedom + 1;
        let [_, half_width] = Estimate { n, mean: 0.0, sd: Some(standard_error * (n as f64).sqrt()) }
            .compute_interval(Bounds::UNBOUNDED)?;
        // Every bootstrapped statistic is dimensionless, so an absolute tolerance detects tied resamples.
        (half_width > TIE_TOLERANCE).then_some(Self { bias, half_width })
    }
}

impl BootstrapSums {
    /// Resamples each stimulus's `[trial, neuron]` responses. `None` if the mean trial count is below
    /// [`MIN_SAMPLE_SIZE`].
    pub fn from_stimuli(responses_by_stimulus: &[ArrayView2<f64>], key: RngKey) -> Option<Self> {
        let eligible_stimuli =
            Vec::from_iter(responses_by_stimulus.iter().enumerate().filter(|(_, trials)| trials.nrows() > 1));
        let resample_batch = |batch: &[(usize, &ArrayView2<f64>)]| -> Vec<Self> {
            let resample_stimulus = |&(index, trials): &(usize, &ArrayView2<f64>)| {
                Self::from_stimulus(trials.view(), key.fold_in(index), MAX_BLOCK_WEIGHTS)
            };
            batch.par_iter().map(resample_stimulus).collect()
        };
        let sum =
            eligible_stimuli.chunks(STIMULI_PER_BATCH).flat_map(resample_batch).reduce(|sum, next| Self {
                log_fano_sums: sum.log_fano_sums + next.log_fano_sums,
                neuron_stimulus_counts: sum.neuron_stimulus_counts + next.neuron_stimulus_counts,
                correlation_sums: sum.correlation_sums + next.correlation_sums,
                pair_counts: sum.pair_counts + next.pair_counts,
                gaussian_bias: sum.gaussian_bias + next.gaussian_bias,
                min_trial_count: sum.min_trial_count.min(next.min_trial_count),
                trial_count: sum.trial_count + next.trial_count,
                stimulus_count: sum.stimulus_count + next.stimulus_count,
            });
        sum.filter(|sum| sum.trial_count >= MIN_SAMPLE_SIZE * sum.stimulus_count)
    }

    /// Estimates the error of the logarithm of the Fano factor.
    pub fn estimate_log_fano_error(&self) -> Option<BootstrapUncertainty> {
        let error = self
            .estimate_error(&self.log_fano_sums / &self.neuron_stimulus_counts)
            .filter(|_| self.min_trial_count >= MIN_SAMPLE_SIZE)?;
        // Sparse counts have so few distinct values that the bootstrap underestimates the bias.
        Some(BootstrapUncertainty {
            bias: error.bias.min(self.gaussian_bias / self.neuron_stimulus_counts[0]),
            ..error
        })
    }

    /// Estimates the error of the mean correlation over pairs.
    pub fn estimate_correlation_error(&self) -> Option<BootstrapUncertainty> {
        self.estimate_error(&self.correlation_sums / &self.pair_counts)
    }

    fn estimate_error(&self, values: Array1<f64>) -> Option<BootstrapUncertainty> {
        let deviation_estimate = Estimate::from_values(values.iter().skip(1).map(|value| value - values[0]))?;
        let degrees_of_freedom = self.trial_count - self.stimulus_count;
        // Corrects the bootstrap variance, which is too low by a factor of (n - 1) / n.
        let standard_error =
            deviation_estimate.sd? * (self.trial_count as f64 / degrees_of_freedom as f64).sqrt();
        BootstrapUncertainty::new(
            deviation_estimate.mean,
            standard_error,
            degrees_of_freedom.min(RESAMPLE_COUNT - 1),
        )
    }

    /// A resample is a vector of trial weights, so its sums are matrix products. The sum of all pairwise correlations
    /// follows from the sum of the standardized responses, so no `[neuron, neuron]` matrix is needed.
    fn from_stimulus(responses: ArrayView2<f64>, key: RngKey, max_block_weights: usize) -> Self {
        let trial_count = responses.nrows();
        let CenteredResponses { mean, deviations, presence_mask: present } =
            CenteredResponses::from_responses(responses.to_owned());
        let squares = deviations.pow2();
        let (mut log_fano_sums, mut neuron_stimulus_counts, mut correlation_sums, mut pair_counts) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let (mut original_fano, mut gaussian_bias) = (Array1::zeros(0), 0.0);
        let block_size = (max_block_weights / trial_count).max(1);
        for block_start in (0..=RESAMPLE_COUNT).step_by(block_size) {
            let weights = sample_trial_weights(
                block_start..(block_start + block_size).min(RESAMPLE_COUNT + 1),
                trial_count,
                key,
            );
            let compute_weighted_sums =
                |values: &Array2<f64>| multiply_matrices(weights.view(), values.view());
            let (mut offsets, mut scales) =
                (compute_weighted_sums(&deviations), compute_weighted_sums(&squares));
            let present_counts = present
                .as_ref()
                .map_or_else(|| Array2::from_elem(offsets.dim(), trial_count as f64), compute_weighted_sums);
            let mut fano = Array2::zeros(offsets.dim());
            Zip::from(&mut offsets)
                .and(&mut scales)
                .and(&mut fano)
                .and(&present_counts)
                .and_broadcast(&mean)
                .for_each(|offset, scale, fano, &count, &mean| {
                    let (shift, squares) = (*offset / count, *scale);
                    let centered_squares = squares - shift * *offset;
                    let has_variance = centered_squares > CANCELLATION_THRESHOLD * squares;
                    *scale = if has_variance { (count / centered_squares).sqrt() } else { 0.0 };
                    *offset = if has_variance { shift * *scale } else { 0.0 };
                    *fano =
                        if has_variance { centered_squares / ((count - 1.0) * (mean + shift)) } else { 0.0 };
                });
            if block_start == 0 {
                // A resample's variance estimates the original variance with the denominator n instead of n - 1.
                original_fano = &fano.row(0) * (1.0 - present_counts.row(0).recip());
                let neuron_trial_counts = present_counts
                    .row(0)
                    .into_iter()
                    .zip(&original_fano)
                    .filter(|(_, original_fano)| **original_fano > 0.0);
                gaussian_bias =
                    neuron_trial_counts.map(|(&trial_count, _)| compute_log_variance_bias(trial_count)).sum();
            }
            for (sum, count) in fano.rows().into_iter().map(|row| sum_log_ratios(row, &original_fano)) {
                log_fano_sums.push(sum);
                neuron_stimulus_counts.push(count);
            }

            let variance_mask = scales.mapv(|scale| f64::from(scale > 0.0));
            let sum_per_trial = |values: &Array2<f64>| match &present {
                Some(present) => multiply_matrices(values.view(), present.t()),
                None => values.sum_axis(Axis(1)).insert_axis(Axis(1)),
            };
            let (standardized_sums, neuron_counts) = (
                multiply_matrices(scales.view(), deviations.t()) - sum_per_trial(&offsets),
                sum_per_trial(&variance_mask),
            );
            let weighted_squares = standardized_sums
                .mapv_into(|standardized_sum| standardized_sum * standardized_sum)
                * &weights;
            correlation_sums.extend(
                weighted_squares.sum_axis(Axis(1)) - (variance_mask * present_counts).sum_axis(Axis(1)),
            );
            pair_counts.extend((weights * (&neuron_counts * (&neuron_counts - 1.0))).sum_axis(Axis(1)));
        }
        log_fano_sums[0] = 0.0;
        let [correlation_sums, pair_counts] =
            [correlation_sums, pair_counts].map(|sums| Array1::from(sums) / trial_count as f64);
        Self {
            log_fano_sums: log_fano_sums.into(),
            neuron_stimulus_counts: neuron_stimulus_counts.into(),
            correlation_sums,
            pair_counts,
            gaussian_bias,
            min_trial_count: trial_count,
            trial_count,
            stimulus_count: 1,
        }
    }
}

/// Returns each trial's multiplicity in each resample, as `[resample, trial]`. Resample 0 is the original sample.
fn sample_trial_weights(resample_indices: Range<usize>, trial_count: usize, key: RngKey) -> Array2<f64> {
    let mut weights = Array2::zeros((resample_indices.len(), trial_count));
    for (resample_index, mut weights) in resample_indices.zip(weights.rows_mut()) {
        match resample_index {
            0 => weights.fill(1.0),
            _ => sample_with_replacement(trial_count, key.fold_in(resample_index))
                .into_iter()
                .for_each(|trial| weights[trial] += 1.0),
        }
    }
    weights
}

/// Returns the sum of `ln(values[i] / references[i])` over the entries where both are positive, and their count.
fn sum_log_ratios(values: ndarray::ArrayView1<f64>, references: &Array1<f64>) -> (f64, f64) {
    // The ratios are near 1, so a product of 16 cannot overflow, and needs only one logarithm.
    const RATIOS_PER_LOGARITHM: usize = 16;
    let (mut sum, mut count) = (0.0, 0);
    for chunk_start in (0..references.len()).step_by(RATIOS_PER_LOGARITHM) {
        let chunk = s![chunk_start..references.len().min(chunk_start + RATIOS_PER_LOGARITHM)];
        let ratio = Zip::from(values.slice(chunk)).and(references.slice(chunk)).fold(
            1.0,
            |product, &value, &reference| {
                let is_defined = value > 0.0 && reference > 0.0;
                count += usize::from(is_defined);
                if is_defined { product * (value / reference) } else { product }
            },
        );
        sum += ratio.ln();
    }
    (sum, count as f64)
}

/// Samples `count` indices from `0..count` with replacement.
pub fn sample_with_replacement(count: usize, key: RngKey) -> Vec<usize> {
    (0..count).map(|index| (key.uniform(index as u64) * count as f64) as usize).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sums_do_not_depend_on_the_block_size() {
        let mut responses =
            Array2::from_shape_fn((30, 4), |(trial, neuron)| RngKey(1).fold_in(trial).uniform(neuron as u64));
        for value in [1.0, f64::NAN] {
            responses[[3, 2]] = value;
            let [expected, actual] = [usize::MAX, 7 * 30].map(|max_block_weights| {
                let sums = BootstrapSums::from_stimulus(responses.view(), RngKey(2), max_block_weights);
                [
                    sums.log_fano_sums.to_vec(),
                    sums.neuron_stimulus_counts.to_vec(),
                    sums.correlation_sums.to_vec(),
                    sums.pair_counts.to_vec(),
                    vec![sums.gaussian_bias],
                ]
                .concat()
            });
            assert_eq!(actual.len(), 4 * (RESAMPLE_COUNT + 1) + 1);
            assert!(actual.iter().zip(&expected).all(|(actual, expected)| (actual - expected).abs() < 1e-12));
        }
    }
}
