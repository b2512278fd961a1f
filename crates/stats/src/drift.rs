//! Removal of slow drift, which would otherwise be measured as shared variability.

use itertools::Itertools;
use mcctl_algebra::{compute_eigenpairs, compute_gram};
use ndarray::{Array1, Array2, Axis, s};
use rayon::prelude::*;

use crate::moments::is_active;

const TRIALS_PER_DEGREE: usize = 40;
const MAX_DEFAULT_DEGREE: usize = 10;
const MAX_BATCH_REGRESSORS: usize = 1 << 26;
/// Eigenvalues of the regressors' Gram matrix below this fraction of the largest are treated as zero.
const RANK_TOLERANCE: f64 = 1e-10;

/// The trials of one neuron for one stimulus.
struct NeuronStimulusTrials {
    stimulus_index: usize,
    trial_indices: Vec<usize>,
    mean: f64,
}

/// Subtracts a least-squares polynomial in time from each neuron's responses, preserving each stimulus's mean.
///
/// The model of neuron i's response to stimulus s at time t is `mean[s, i] + p(t) + mean[s, i] * q(t)`, where the
/// polynomials p (additive drift) and q (gain drift) span the whole session. `responses_by_stimulus[s]` is
/// `[trial, neuron]`, and `times_by_stimulus[s]` contains its trials' times. `degree` defaults to one per 40 trials,
/// clamped to 1..=10. Returns the degree that was used.
pub fn detrend(
    responses_by_stimulus: &mut [Array2<f64>],
    times_by_stimulus: &[Vec<f64>],
    degree: Option<usize>,
) -> usize {
    let all_times = times_by_stimulus.concat();
    let distinct_time_count = all_times.iter().map(|time| time.to_bits()).unique().count();
    let degree = choose_degree(all_times.len(), degree).min(distinct_time_count.saturating_sub(1));
    let Some((start_time, end_time)) = all_times.into_iter().minmax().into_option().filter(|_| degree > 0)
    else {
        return 0;
    };
    let evaluate_chebyshev = |times: &Vec<f64>| {
        let compute_angle =
            |trial: usize| (2.0 * (times[trial] - start_time) / (end_time - start_time) - 1.0).acos();
        Array2::from_shape_fn((times.len(), degree), |(trial, order)| {
            ((order + 1) as f64 * compute_angle(trial)).cos()
        })
    };
    let polynomials = times_by_stimulus.iter().map(evaluate_chebyshev).collect_vec();
    let neuron_indices = (0..responses_by_stimulus[0].ncols()).collect_vec();
    for neuron_batch in
        neuron_indices.chunks(choose_batch_size(times_by_stimulus.iter().map(Vec::len).sum(), degree))
    {
        let detrended_neurons: Vec<_> = neuron_batch
            .par_iter()
            .map(|&neuron| detrend_neuron(responses_by_stimulus, &polynomials, neuron))
            .collect();
        for (&neuron, (trial_groups, residuals)) in
            neuron_batch.iter().zip(detrended_neurons).filter_map(|entry| Some((entry.0, entry.1?)))
        {
            let indices = trial_groups.iter().flat_map(|trial_group| {
                trial_group.trial_indices.iter().map(move |&trial| (trial_group, trial))
            });
            indices.zip(residuals).for_each(|((trial_group, trial), residual)| {
                responses_by_stimulus[trial_group.stimulus_index][[trial, neuron]] =
                    trial_group.mean + residual
            });
        }
    }
    degree
}

/// Estimates the peak memory of [`detrend`], including the responses. `trial_count` is the total over all stimuli.
pub fn estimate_detrend_bytes(trial_count: usize, neuron_count: usize, degree: Option<usize>) -> usize {
    let degree = choose_degree(trial_count, degree);
    let batch_size = choose_batch_size(trial_count, degree).min(neuron_count);
    // Per trial: the responses, times and polynomials, and each neuron's regressors, indices and residuals.
    size_of::<f64>() * trial_count * (neuron_count + 2 + degree + batch_size * (3 * degree + 4))
}

fn choose_degree(trial_count: usize, requested_degree: Option<usize>) -> usize {
    requested_degree.unwrap_or((trial_count / TRIALS_PER_DEGREE).clamp(1, MAX_DEFAULT_DEGREE))
}

/// Returns the number of neurons per batch, which bounds the memory of the regressors and residuals.
fn choose_batch_size(trial_count: usize, degree: usize) -> usize {
    (MAX_BATCH_REGRESSORS / (2 * degree * trial_count).max(1)).clamp(1, 64)
}

/// Returns a neuron's trial groups and its regression residuals, rescaled for the degrees of freedom that the fit used.
fn detrend_neuron(
    responses_by_stimulus: &[Array2<f64>],
    polynomials: &[Array2<f64>],
    neuron: usize,
) -> Option<(Vec<NeuronStimulusTrials>, Array1<f64>)> {
    let create_trial_group = |(stimulus, responses): (usize, &Array2<f64>)| {
        let trial_indices = responses.column(neuron).iter().positions(|value| !value.is_nan()).collect_vec();
        let values = trial_indices.iter().map(|&trial| responses[[trial, neuron]]).collect_vec();
        // Sparse responses are not detrended, so their zeros are preserved and they are still excluded as inactive.
        let is_used = is_active(values.iter().filter(|&&value| value != 0.0).count() as f64, values.len());
        let mean = values.iter().sum::<f64>() / values.len() as f64;
        (is_used && !values.iter().all_equal()).then_some(NeuronStimulusTrials {
            stimulus_index: stimulus,
            trial_indices,
            mean,
        })
    };
    let trial_groups = responses_by_stimulus.iter().enumerate().filter_map(create_trial_group).collect_vec();
    let (min_mean, max_mean) =
        trial_groups.iter().map(|trial_group| trial_group.mean).minmax().into_option()?;
    let (row_count, degree) = (
        trial_groups.iter().map(|trial_group| trial_group.trial_indices.len()).sum(),
        polynomials[0].ncols(),
    );
    let (mut regressors, mut deviations) =
        (Array2::zeros((row_count, 2 * degree)), Vec::with_capacity(row_count));
    for NeuronStimulusTrials { stimulus_index: stimulus, trial_indices: trials, mean } in &trial_groups {
        let mut polynomial = polynomials[*stimulus].select(Axis(0), trials);
        polynomial -= &polynomial.mean_axis(Axis(0))?;
        let rows = deviations.len()..deviations.len() + trials.len();
        let relative_mean = if max_mean > min_mean { (mean - min_mean) / (max_mean - min_mean) } else { 0.0 };
        regressors.slice_mut(s![rows.clone(), ..degree]).assign(&polynomial);
        regressors.slice_mut(s![rows, degree..]).scaled_add(relative_mean, &polynomial);
        deviations
            .extend(trials.iter().map(|&trial| responses_by_stimulus[*stimulus][[trial, neuron]] - mean));
    }
    let deviations = Array1::from(deviations);
    let (eigenvalues, eigenvectors) = compute_eigenpairs(compute_gram(regressors.view()).view())?;
    let inverse_eigenvalues = eigenvalues.mapv(|eigenvalue| {
        if eigenvalue > RANK_TOLERANCE * eigenvalues[0].max(1.0) { eigenvalue.recip() } else { 0.0 }
    });
    let weights = (eigenvectors.dot(&deviations.dot(&regressors)) * &inverse_eigenvalues).dot(&eigenvectors);
    let degrees_of_freedom = row_count - trial_groups.len();
    let residual_degrees_of_freedom = degrees_of_freedom
        .checked_sub(inverse_eigenvalues.iter().filter(|&&inverse| inverse > 0.0).count())
        .filter(|&residual_degrees_of_freedom| residual_degrees_of_freedom > 0)?;
    Some((
        trial_groups,
        (deviations - regressors.dot(&weights))
            * (degrees_of_freedom as f64 / residual_degrees_of_freedom as f64).sqrt(),
    ))
}
