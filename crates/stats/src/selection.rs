//! Copies and views of subsets of the responses.

use ndarray::{Array2, ArrayView2};

/// Copies the rows `trial_indices` and the columns `neuron_indices` of `responses[trial, neuron]`, in row-major layout.
pub fn select_responses<T: Copy + Into<f64>>(
    responses: ArrayView2<T>,
    trial_indices: &[usize],
    neuron_indices: &[usize],
) -> Array2<f64> {
    let mut selected_responses = Array2::zeros((trial_indices.len(), neuron_indices.len()));
    for (mut row, &trial) in selected_responses.rows_mut().into_iter().zip(trial_indices) {
        let trial_responses = responses.row(trial);
        row.iter_mut()
            .zip(neuron_indices)
            .for_each(|(value, &neuron)| *value = trial_responses[neuron].into());
    }
    selected_responses
}

/// Copies the columns `neuron_indices` of `responses[trial, neuron]`, in row-major layout.
pub fn select_columns<T: Copy + Into<f64>>(
    responses: ArrayView2<T>,
    neuron_indices: &[usize],
) -> Array2<f64> {
    select_responses(responses, &Vec::from_iter(0..responses.nrows()), neuron_indices)
}

/// Borrows each array as a view.
pub fn as_views<T>(arrays: &[Array2<T>]) -> Vec<ArrayView2<'_, T>> {
    arrays.iter().map(|array| array.view()).collect()
}
