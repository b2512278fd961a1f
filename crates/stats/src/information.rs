//! Bias-corrected linear Fisher information (Kanitscheider et al. 2015, PLoS Comput Biol 11:e1004218), and its
//! scaling with population size (Kafashan et al. 2021, Nat Commun 12:473).
//!
//! For N neurons and two stimuli a step d apart, with T trials each, whose means differ by m and whose pooled
//! covariance is S: I = m^T S^-1 m / d^2 * (2T - N - 3) / (2T - 2) - 2N / (T d^2).

use mcctl_algebra::{compute_gram, compute_inverse_quadratic_form};
use mcctl_random::RngKey;
use ndarray::{Array1, Array2, ArrayView2, Axis, s};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::bounds::Bounds;
use crate::inference::{Estimate, fit_line};
use crate::missing::{CANCELLATION_THRESHOLD, CenteredResponses};
use crate::moments::{count_active_trials, is_active};
use crate::selection::select_columns;

/// The jackknife omits each of this many groups of trials in turn.
const JACKKNIFE_GROUP_COUNT: usize = 10;
/// Limits the largest subset of the scaling curve. The estimator's variance diverges as this ratio approaches 1.
const MAX_NEURONS_PER_DEGREE_OF_FREEDOM: f64 = 0.6;

/// The indices of two stimuli, and the difference between their parameter values.
pub type StimulusStep = (usize, usize, f64);

/// Linear Fisher information, in inverse squared units of the stimulus parameter.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FisherInformation {
    /// The full population's information for each step. `None` where N >= 2T - 3.
    pub steps: Vec<Option<StepInformation>>,
    /// The mean of the defined entries of `steps`.
    #[serde(rename = "whole")]
    pub full_population: Option<f64>,
    /// Information by ascending subset size, averaged over the steps with at least 10 trials per stimulus.
    pub curve: Vec<InformationAtSize>,
    /// The fit to `curve`. `None` with fewer than three sizes, or if any jackknife replicate is not positive.
    #[serde(rename = "growth")]
    pub scaling: Option<InformationScaling>,
}

/// The information about one [`StimulusStep`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct StepInformation {
    pub step: StimulusStep,
    /// The number of neurons that are active and linearly independent.
    #[serde(rename = "neurons")]
    pub neuron_count: usize,
    pub value: f64,
    /// The analytic standard error for Gaussian responses. `None` where N >= 2T - 5.
    pub standard_error: Option<f64>,
}

/// The mean information over a partition of the population into subsets of equal size. For independent neurons it is
/// proportional to the size, even if they are heterogeneous.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct InformationAtSize {
    /// The mean subset size.
    #[serde(rename = "neurons")]
    pub neuron_count: f64,
    pub value: f64,
    /// The jackknife standard error of `value`.
    pub standard_error: f64,
}

/// The least-squares fit of 1/I = 1/(cN) + 1/I_max, for information I in N neurons.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct InformationScaling {
    /// c, the information per neuron in small populations.
    pub per_neuron: f64,
    /// 1/I_max, which is 0 if information grows linearly.
    pub inverse_limit: f64,
    /// The 95% jackknife confidence interval of `inverse_limit`.
    pub inverse_limit_interval: [f64; 2],
}

/// The sufficient statistics of the responses to the two stimuli of a step.
struct Contrast {
    trial_counts: [usize; 2],
    step_size: f64,
    /// The difference between the two mean responses.
    mean_difference: Array1<f64>,
    /// The sum of the two within-stimulus scatter matrices.
    scatter: Array2<f64>,
}

impl FisherInformation {
    /// Estimates the information for `steps`. Each stimulus is `[trial, neuron]` with no missing values, and `key`
    /// seeds the partition of the neurons into subsets.
    pub fn from_stimuli(
        responses_by_stimulus: &[ArrayView2<f64>],
        steps: &[StimulusStep],
        key: RngKey,
    ) -> Self {
        let permutation = key.permutation(responses_by_stimulus.first().map_or(0, |trials| trials.ncols()));
        let estimate_step = |&step: &StimulusStep| {
            let neurons = mask_inactive_neurons(responses_by_stimulus, step, &permutation)
                .into_iter()
                .flatten()
                .collect::<Vec<_>>();
            let trial_counts = [step.0, step.1].map(|stimulus| responses_by_stimulus[stimulus].nrows());
            let is_defined =
                !trial_counts.contains(&0) && neurons.len() + 3 < trial_counts[0] + trial_counts[1];
            is_defined.then(|| {
                Contrast::new(&center_step_responses(responses_by_stimulus, step, &neurons), step.2)
                    .estimate_with_error(step)
            })
        };
        let step_estimates: Vec<_> = steps.par_iter().map(estimate_step).collect();
        let get_trial_counts =
            |step: &StimulusStep| [step.0, step.1].map(|stimulus| responses_by_stimulus[stimulus].nrows());
        let eligible_steps = Vec::from_iter(
            steps
                .iter()
                .filter(|step| get_trial_counts(step).iter().all(|&count| count >= JACKKNIFE_GROUP_COUNT)),
        );
        let degrees_of_freedom =
            eligible_steps.iter().map(|step| get_trial_counts(step).iter().sum::<usize>() - 2).min();
        let subset_counts = degrees_of_freedom.map_or(Vec::new(), |degrees_of_freedom| {
            list_subset_counts(permutation.len(), degrees_of_freedom)
        });
        let information_sums: Vec<_> = eligible_steps
            .par_iter()
            .map(|&&step| sum_subset_information(responses_by_stimulus, step, &permutation, &subset_counts))
            .collect();
        let information_sums = information_sums
            .iter()
            .fold(Array2::zeros((JACKKNIFE_GROUP_COUNT + 1, subset_counts.len())), |sum, step_sums| {
                sum + step_sums
            });
        let information_estimates = information_sums
            / Array1::from_iter(
                subset_counts.iter().map(|&subset_count| (subset_count * eligible_steps.len()) as f64),
            );
        let subset_sizes = Vec::from_iter(
            subset_counts.iter().map(|&subset_count| permutation.len() as f64 / subset_count as f64),
        );
        let create_curve_point =
            |(&neuron_count, information_estimates): (&f64, ndarray::ArrayView1<f64>)| {
                let standard_error =
                    compute_jackknife_estimate(&information_estimates.to_vec())?.compute_standard_error()?;
                Some(InformationAtSize { neuron_count, value: information_estimates[0], standard_error })
            };
        Self {
            full_population: Estimate::from_values(step_estimates.iter().flatten().map(|step| step.value))
                .map(|estimate| estimate.mean),
            steps: step_estimates,
            curve: subset_sizes
                .iter()
                .zip(information_estimates.columns())
                .filter_map(create_curve_point)
                .collect(),
            scaling: InformationScaling::fit(&subset_sizes, information_estimates.view()),
        }
    }
}

impl InformationScaling {
    /// N/I is linear in N, with intercept 1/c and slope 1/I_max. `information_estimates` is `[replicate, size]`.
    fn fit(subset_sizes: &[f64], information_estimates: ArrayView2<f64>) -> Option<Self> {
        if subset_sizes.len() < 3 || !information_estimates.iter().all(|&value| value > 0.0) {
            return None;
        }
        let lines = information_estimates
            .rows()
            .into_iter()
            .map(|row| fit_line(subset_sizes.iter().zip(row).map(|(&n, i)| (n, n / i))));
        let (intercepts, slopes): (Vec<f64>, Vec<f64>) = lines.unzip();
        let inverse_limit_interval =
            compute_jackknife_estimate(&slopes)?.compute_interval(Bounds::UNBOUNDED)?;
        Some(Self { per_neuron: intercepts[0].recip(), inverse_limit: slopes[0], inverse_limit_interval })
    }

    /// Returns I_max, or `None` if the confidence interval includes linear growth.
    pub fn compute_limit(&self) -> Option<f64> {
        (self.inverse_limit_interval[0] > 0.0).then(|| self.inverse_limit.recip())
    }

    /// Returns the 95% confidence interval of I_max. An unbounded endpoint is `None`.
    pub fn compute_limit_interval(&self) -> [Option<f64>; 2] {
        [1, 0].map(|end| Some(self.inverse_limit_interval[end].recip()).filter(|&limit| limit > 0.0))
    }
}

/// `replicates` contains the estimate from all trials, followed by the estimate without each group.
fn compute_jackknife_estimate(replicates: &[f64]) -> Option<Estimate> {
    let pseudo_values = replicates[1..].iter().map(|value| value * (JACKKNIFE_GROUP_COUNT - 1) as f64);
    Some(Estimate { mean: replicates[0], ..Estimate::from_values(pseudo_values)? })
}

/// Returns the subset count of each partition, in descending order. The first partition has one neuron per subset,
/// and the other counts differ by factors of 2.
fn list_subset_counts(neuron_count: usize, degrees_of_freedom: usize) -> Vec<usize> {
    let min_subset_count = (neuron_count as f64
        / (MAX_NEURONS_PER_DEGREE_OF_FREEDOM * degrees_of_freedom as f64))
        .ceil() as usize;
    let doubled_counts =
        std::iter::successors(Some(min_subset_count.max(1)), |subset_count| Some(2 * subset_count));
    let mut subset_counts = Vec::from_iter(
        doubled_counts.take_while(|subset_count| 2 * subset_count <= neuron_count).chain([neuron_count]),
    );
    subset_counts.reverse();
    subset_counts
}

/// Returns one step's information, summed over the subsets of each partition, as `[replicate, partition]`.
fn sum_subset_information(
    responses_by_stimulus: &[ArrayView2<f64>],
    step: StimulusStep,
    permutation: &[usize],
    subset_counts: &[usize],
) -> Array2<f64> {
    let masked_neurons = mask_inactive_neurons(responses_by_stimulus, step, permutation);
    // An inactive neuron is included in its subset's size, and contributes no information.
    let mut active_prefix_counts = vec![0];
    masked_neurons.iter().for_each(|neuron| {
        active_prefix_counts
            .push(active_prefix_counts[active_prefix_counts.len() - 1] + usize::from(neuron.is_some()))
    });
    let active_neurons = Vec::from_iter(masked_neurons.into_iter().flatten());
    let get_subset_start =
        |subset: usize, subset_count: usize| active_prefix_counts[subset * permutation.len() / subset_count];
    let mut information_sums = Array2::zeros((JACKKNIFE_GROUP_COUNT + 1, subset_counts.len()));
    let min_subset_count = subset_counts[subset_counts.len() - 1];
    for coarse_subset in 0..min_subset_count {
        let (start, end) = (
            get_subset_start(coarse_subset, min_subset_count),
            get_subset_start(coarse_subset + 1, min_subset_count),
        );
        let centered_responses =
            center_step_responses(responses_by_stimulus, step, &active_neurons[start..end]);
        let full_contrast = Contrast::new(&centered_responses, step.2);
        for (replicate, mut replicate_sums) in information_sums.rows_mut().into_iter().enumerate() {
            let jackknife_contrast = replicate
                .checked_sub(1)
                .map(|group_index| full_contrast.exclude_group(&centered_responses, group_index));
            let contrast = jackknife_contrast.as_ref().unwrap_or(&full_contrast);
            replicate_sums[0] += (0..end - start)
                .map(|neuron| contrast.compute_information(neuron..neuron + 1).0)
                .sum::<f64>();
            for (information_sum, &subset_count) in replicate_sums.iter_mut().zip(subset_counts).skip(1) {
                let nested_subsets = coarse_subset * subset_count / min_subset_count
                    ..(coarse_subset + 1) * subset_count / min_subset_count;
                let get_neuron_range = |subset| {
                    get_subset_start(subset, subset_count) - start
                        ..get_subset_start(subset + 1, subset_count) - start
                };
                *information_sum += nested_subsets
                    .map(|subset| contrast.compute_information(get_neuron_range(subset)).0)
                    .sum::<f64>();
            }
        }
    }
    information_sums
}

/// Returns `permutation`, with `None` for each neuron that is inactive in the step's trials.
fn mask_inactive_neurons(
    responses_by_stimulus: &[ArrayView2<f64>],
    (first, second, _): StimulusStep,
    permutation: &[usize],
) -> Vec<Option<usize>> {
    let responses = [first, second].map(|stimulus| responses_by_stimulus[stimulus]);
    let (active_counts, trial_count) = (
        count_active_trials(responses[0]) + count_active_trials(responses[1]),
        responses[0].nrows() + responses[1].nrows(),
    );
    permutation
        .iter()
        .map(|&neuron| is_active(active_counts[neuron], trial_count).then_some(neuron))
        .collect()
}

fn center_step_responses(
    responses_by_stimulus: &[ArrayView2<f64>],
    (first, second, _): StimulusStep,
    neurons: &[usize],
) -> [CenteredResponses; 2] {
    [first, second].map(|stimulus| {
        CenteredResponses::from_responses(select_columns(responses_by_stimulus[stimulus], neurons))
    })
}

impl Contrast {
    fn new([first, second]: &[CenteredResponses; 2], step_size: f64) -> Self {
        Self {
            trial_counts: [first, second].map(|responses| responses.deviations.nrows()),
            step_size,
            mean_difference: &second.mean - &first.mean,
            scatter: compute_gram(first.deviations.view()) + compute_gram(second.deviations.view()),
        }
    }

    /// Returns the statistics without one jackknife group: every [`JACKKNIFE_GROUP_COUNT`]th trial, starting at
    /// `group_index`.
    fn exclude_group(&self, centered_responses: &[CenteredResponses; 2], group_index: usize) -> Self {
        let (mut trial_counts, mut mean_difference) = (self.trial_counts, self.mean_difference.clone());
        let mut removed_rows = Array2::zeros((0, mean_difference.len()));
        for ((responses, trial_count), sign) in
            centered_responses.iter().zip(&mut trial_counts).zip([1.0, -1.0])
        {
            let excluded_trials = responses.deviations.slice(s![group_index..;JACKKNIFE_GROUP_COUNT, ..]);
            *trial_count -= excluded_trials.nrows();
            let sum = excluded_trials.sum_axis(Axis(0));
            mean_difference.scaled_add(sign / *trial_count as f64, &sum);
            // The extra row recenters the scatter on the mean of the remaining trials.
            let recentering_row = sum / (*trial_count as f64).sqrt();
            excluded_trials
                .rows()
                .into_iter()
                .chain([recentering_row.view()])
                .for_each(|row| _ = removed_rows.push_row(row));
        }
        let mut scatter = &self.scatter - compute_gram(removed_rows.view());
        scatter.diag_mut().zip_mut_with(&self.scatter.diag(), |reduced_squares, full_squares| {
            *reduced_squares *= f64::from(*reduced_squares > CANCELLATION_THRESHOLD * full_squares);
        });
        Self { trial_counts, step_size: self.step_size, mean_difference, scatter }
    }

    /// Returns the information in `neuron_range`, and its number of non-constant, linearly independent neurons.
    fn compute_information(&self, neuron_range: std::ops::Range<usize>) -> (f64, usize) {
        let (quadratic_form, neuron_count) = match neuron_range.start {
            neuron if neuron_range.len() == 1 && self.scatter[[neuron, neuron]] > 0.0 => {
                (self.mean_difference[neuron].powi(2) / self.scatter[[neuron, neuron]], 1)
            }
            _ => compute_inverse_quadratic_form(
                self.scatter.slice(s![neuron_range.clone(), neuron_range.clone()]),
                self.mean_difference.slice(s![neuron_range]),
            ),
        };
        let unbiased_information = (self.count_degrees_of_freedom() - neuron_count as f64 - 1.0)
            * quadratic_form
            / self.step_size.powi(2);
        (unbiased_information - neuron_count as f64 * self.compute_bias_per_neuron(), neuron_count)
    }

    fn estimate_with_error(&self, step: StimulusStep) -> StepInformation {
        let (value, neuron_count) = self.compute_information(0..self.mean_difference.len());
        let (clamped_value, bias, degrees_of_freedom) =
            (value.max(0.0), self.compute_bias_per_neuron(), self.count_degrees_of_freedom());
        let variance_numerator = clamped_value * clamped_value
            + (degrees_of_freedom - 1.0) * bias * (2.0 * clamped_value + neuron_count as f64 * bias);
        let residual_degrees_of_freedom = degrees_of_freedom - neuron_count as f64 - 3.0;
        StepInformation {
            step,
            neuron_count,
            value,
            standard_error: (residual_degrees_of_freedom > 0.0)
                .then(|| (2.0 * variance_numerator / residual_degrees_of_freedom).sqrt()),
        }
    }

    fn count_degrees_of_freedom(&self) -> f64 {
        (self.trial_counts[0] + self.trial_counts[1] - 2) as f64
    }

    fn compute_bias_per_neuron(&self) -> f64 {
        self.trial_counts.iter().map(|&trial_count| 1.0 / trial_count as f64).sum::<f64>()
            / self.step_size.powi(2)
    }
}
