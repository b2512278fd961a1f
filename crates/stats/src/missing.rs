//! Handling of missing values, which are NaN: centering, pairwise deletion and complete-case selection.

use ndarray::{Array1, Array2, ArrayView1, ArrayView2, Axis, CowArray, Ix2};

use crate::selection::select_responses;

/// The minimum number of trials in which both neurons are present. With two trials, r is always 1 or -1.
const MIN_SHARED_TRIALS: f64 = 3.0;
/// A centered sum of squares below this fraction of the uncentered sum is rounding error, and is treated as zero.
pub(crate) const CANCELLATION_THRESHOLD: f64 = 1e-10;

/// Responses minus each neuron's mean, with 0 for missing values.
pub(crate) struct CenteredResponses {
    pub mean: Array1<f64>,
    pub deviations: Array2<f64>,
    /// A mask that is 1 for present and 0 for missing values. `None` if no value is missing.
    pub presence_mask: Option<Array2<f64>>,
}

pub(crate) fn has_missing_values(responses: ArrayView2<f64>) -> bool {
    responses.sum().is_nan()
}

/// Returns each neuron's number of non-missing trials.
pub(crate) fn count_present_trials(responses: ArrayView2<f64>) -> Vec<usize> {
    responses
        .columns()
        .into_iter()
        .map(|trials| trials.iter().filter(|value| !value.is_nan()).count())
        .collect()
}

impl CenteredResponses {
    pub fn from_responses(responses: Array2<f64>) -> Self {
        let mut deviations = responses;
        let presence_mask = has_missing_values(deviations.view())
            .then(|| deviations.mapv(|value| f64::from(!value.is_nan())));
        let nan_to_zero = |value: f64| if value.is_nan() { 0.0 } else { value };
        // Subtracting one trial first makes a constant neuron exactly 0; subtracting its rounded mean would not.
        let first_values = deviations
            .columns()
            .into_iter()
            .map(|column| column.iter().copied().find(|value| !value.is_nan()));
        let first_values = Array1::from_iter(first_values.map(|value| value.unwrap_or(0.0)));
        deviations
            .zip_mut_with(&first_values, |value, first_value| *value = nan_to_zero(*value - first_value));
        let offset = match &presence_mask {
            Some(presence_mask) => deviations.sum_axis(Axis(0)) / presence_mask.sum_axis(Axis(0)),
            None => deviations.sum_axis(Axis(0)) / deviations.nrows().max(1) as f64,
        };
        deviations -= &offset.mapv(nan_to_zero);
        presence_mask.iter().for_each(|presence_mask| deviations *= presence_mask);
        Self { mean: first_values + offset, deviations, presence_mask }
    }
}

/// Rescales each neuron's `sums_of_squares` and `active_counts` from its `present_counts` trials to `trial_count`.
pub(crate) fn extrapolate_diagonal(
    sums_of_squares: ArrayView1<f64>,
    active_counts: Array1<f64>,
    present_counts: ArrayView1<f64>,
    trial_count: usize,
) -> [Array1<f64>; 2] {
    [
        &sums_of_squares * (trial_count - 1) as f64 / present_counts.mapv(|count| (count - 1.0).max(1.0)),
        active_counts * trial_count as f64 / present_counts.mapv(|count| count.max(1.0)),
    ]
}

/// Sums of two neurons' deviations, over the trials where both are present.
pub(crate) struct PairSums {
    pub shared_count: f64,
    pub product_sum: f64,
    pub sums: [f64; 2],
    pub sums_of_squares: [f64; 2],
}

impl PairSums {
    /// Returns the scatter entry that equals the pair's correlation when normalized by the two `diagonal` entries.
    pub fn extrapolate_scatter(&self, diagonal: [f64; 2]) -> f64 {
        let Self { shared_count, product_sum, sums, sums_of_squares } = *self;
        let compute_centered_squares = |index: usize| {
            let centered_squares = sums_of_squares[index] - sums[index].powi(2) / shared_count;
            if centered_squares > CANCELLATION_THRESHOLD * sums_of_squares[index] {
                centered_squares
            } else {
                f64::NAN
            }
        };
        match diagonal[0] * diagonal[1] {
            0.0 => 0.0,
            _ if shared_count < MIN_SHARED_TRIALS => f64::NAN,
            diagonal_product => {
                (product_sum - sums[0] * sums[1] / shared_count)
                    * (diagonal_product / (compute_centered_squares(0) * compute_centered_squares(1))).sqrt()
            }
        }
    }
}

/// A subset of neurons and trials with no missing values, for methods that need complete trials. Neurons are added
/// in ascending order of missing count, and the subset with the most responses is chosen.
pub(crate) struct CompleteCases<'a> {
    pub neuron_count: usize,
    pub responses_by_stimulus: Vec<CowArray<'a, f64, Ix2>>,
}

impl<'a> CompleteCases<'a> {
    pub fn from_stimuli(responses_by_stimulus: &[ArrayView2<'a, f64>]) -> Self {
        let neuron_count = responses_by_stimulus.first().map_or(0, |trials| trials.ncols());
        if !responses_by_stimulus.iter().copied().any(has_missing_values) {
            return Self {
                neuron_count,
                responses_by_stimulus: responses_by_stimulus.iter().map(|&trials| trials.into()).collect(),
            };
        }
        let iter_trials = || responses_by_stimulus.iter().flat_map(|trials| trials.rows());
        let mut missing_counts = Array1::<usize>::zeros(neuron_count);
        iter_trials().for_each(|trial| {
            missing_counts
                .zip_mut_with(&trial, |missing_count, value| *missing_count += usize::from(value.is_nan()))
        });
        let mut selected_neurons = Vec::from_iter(0..neuron_count);
        selected_neurons.sort_by_key(|&neuron| missing_counts[neuron]);
        // Entry n counts the trials in which the first n + 1 of `selected_neurons` are all present.
        let mut complete_trial_counts = vec![0; neuron_count];
        for trial in iter_trials() {
            complete_trial_counts
                .iter_mut()
                .zip(&selected_neurons)
                .take_while(|(_, neuron)| !trial[**neuron].is_nan())
                .for_each(|(count, _)| *count += 1);
        }
        selected_neurons.truncate(
            (1..=neuron_count).max_by_key(|&count| count * complete_trial_counts[count - 1]).unwrap_or(0),
        );
        selected_neurons.sort_unstable();
        let select_complete_trials = |trials: &ArrayView2<f64>| {
            let is_complete =
                |&trial: &usize| selected_neurons.iter().all(|&neuron| !trials[[trial, neuron]].is_nan());
            select_responses(
                *trials,
                &Vec::from_iter((0..trials.nrows()).filter(is_complete)),
                &selected_neurons,
            )
            .into()
        };
        Self {
            neuron_count: selected_neurons.len(),
            responses_by_stimulus: responses_by_stimulus.iter().map(select_complete_trials).collect(),
        }
    }
}
