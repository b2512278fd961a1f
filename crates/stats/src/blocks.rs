//! Scatter matrices over pairs of neurons, computed one block of rows at a time.
//!
//! A matrix over 10,000 neurons takes 800 MB, so a large population's per-stimulus matrix is never materialized. Block
//! sizes depend only on the neuron count, so results do not depend on the available memory.

use std::ops::Range;

use mcctl_algebra::{compute_cross_product_rows, compute_upper_gram};
use ndarray::{Array1, Array2, ArrayView2};

use crate::missing::{CenteredResponses, PairSums, extrapolate_diagonal};
use crate::moments::{Moments, count_active_trials};
use crate::pairs::{Block, compute_scales, get_pair_range};

/// Up to this neuron count, all pairs form a single block.
const MAX_UNBLOCKED_NEURONS: usize = 1024;
pub(crate) const BLOCK_ROWS: usize = 64;

/// Returns whether matrices over `neuron_count` neurons are computed in blocks of [`BLOCK_ROWS`] rows.
pub(crate) fn is_large_population(neuron_count: usize) -> bool {
    neuron_count > MAX_UNBLOCKED_NEURONS
}

/// Partitions `0..neuron_count` into blocks of rows.
pub(crate) fn list_blocks(neuron_count: usize) -> impl Iterator<Item = Range<usize>> + use<> {
    let block_size = if is_large_population(neuron_count) { BLOCK_ROWS } else { neuron_count.max(1) };
    (0..neuron_count).step_by(block_size).map(move |start| start..neuron_count.min(start + block_size))
}

/// Splits per-pair `values` into one slice per block. If `values` is empty, so is every slice.
pub(crate) fn split_into_blocks<T>(mut values: &mut [T], neuron_count: usize) -> Vec<&mut [T]> {
    let split_block =
        |rows| values.split_off_mut(..get_pair_range(neuron_count, &rows).len()).unwrap_or_default();
    list_blocks(neuron_count).map(split_block).collect()
}

/// A scatter matrix that is read in the blocks of [`list_blocks`].
pub(crate) struct BlockScatter {
    pub diagonal: Array1<f64>,
    source: ScatterSource,
}

enum ScatterSource {
    /// The materialized matrix of a small population. Only its upper triangle is read.
    Matrix(Array2<f64>),
    /// Deviations `[trial, neuron]`, whose Gram matrix is the scatter matrix.
    Deviations(Array2<f64>),
    /// The inputs of pairwise deletion, for responses with missing values. Each array is `[trial, neuron]`.
    Pairwise { deviations: Array2<f64>, squares: Array2<f64>, presence_mask: Array2<f64> },
}

/// The equivalent of [`Moments`] whose scatter matrix is a [`BlockScatter`].
pub(crate) struct BlockMoments {
    pub trial_count: usize,
    pub mean: Array1<f64>,
    pub active_counts: Array1<f64>,
    pub scatter: BlockScatter,
}

impl BlockScatter {
    /// Represents the Gram matrix of `rows[trial, neuron]`.
    pub fn from_rows(rows: Array2<f64>) -> Self {
        if is_large_population(rows.ncols()) {
            Self { diagonal: sum_squares(rows.view()), source: ScatterSource::Deviations(rows) }
        } else {
            Self::from_matrix(compute_upper_gram(rows.view()))
        }
    }

    fn from_matrix(matrix: Array2<f64>) -> Self {
        Self { diagonal: matrix.diag().to_owned(), source: ScatterSource::Matrix(matrix) }
    }

    pub fn compute_block(&self, rows: Range<usize>) -> Block<'_> {
        let multiply_block = |left: &Array2<f64>, right: &Array2<f64>| {
            compute_cross_product_rows(left.view(), right.view(), rows.clone())
        };
        let values = match &self.source {
            ScatterSource::Matrix(matrix) => matrix.view().into(),
            ScatterSource::Deviations(deviations) => multiply_block(deviations, deviations).into(),
            ScatterSource::Pairwise { deviations, squares, presence_mask } => {
                let (shared_counts, products) =
                    (multiply_block(presence_mask, presence_mask), multiply_block(deviations, deviations));
                let [sums, squares] = [deviations, squares].map(|terms| {
                    [multiply_block(terms, presence_mask), multiply_block(presence_mask, terms)]
                });
                let compute_entry = |entry @ (i, j): (usize, usize)| {
                    let pair = PairSums {
                        shared_count: shared_counts[entry],
                        product_sum: products[entry],
                        sums: [sums[0][entry], sums[1][entry]],
                        sums_of_squares: [squares[0][entry], squares[1][entry]],
                    };
                    let diagonal = [i, j].map(|index| self.diagonal[rows.start + index]);
                    if i == j { diagonal[0] } else { pair.extrapolate_scatter(diagonal) }
                };
                Array2::from_shape_fn(products.dim(), compute_entry).into()
            }
        };
        Block { first_row: rows.start, values }
    }

    /// Yields Pearson's r for the pairs `i < j`, one block at a time.
    pub fn into_correlation_blocks(self) -> impl Iterator<Item = Vec<f64>> {
        let scales = compute_scales(self.diagonal.view());
        list_blocks(scales.len()).map(move |rows| self.compute_block(rows).compute_correlations(&scales))
    }

    pub fn into_correlations(self) -> Vec<f64> {
        let neuron_count = self.diagonal.len();
        let mut correlations = Vec::with_capacity(get_pair_range(neuron_count, &(0..neuron_count)).len());
        self.into_correlation_blocks().for_each(|block| correlations.extend(block));
        correlations
    }
}

impl BlockMoments {
    /// Computes the moments of `responses[trial, neuron]`, where NaN marks a missing value.
    pub fn from_responses(responses: Array2<f64>) -> Self {
        let trial_count = responses.nrows();
        if !is_large_population(responses.ncols()) {
            let Moments { mean, scatter, active_counts, .. } =
                Moments::from_responses_with(responses, compute_upper_gram);
            return Self { trial_count, mean, active_counts, scatter: BlockScatter::from_matrix(scatter) };
        }
        let active_counts = count_active_trials(responses.view());
        let CenteredResponses { mean, deviations, presence_mask } =
            CenteredResponses::from_responses(responses);
        let Some(presence_mask) = presence_mask else {
            return Self { trial_count, mean, active_counts, scatter: BlockScatter::from_rows(deviations) };
        };
        let (squares, present_counts) = (sum_squares(deviations.view()), sum_squares(presence_mask.view()));
        let [diagonal, active_counts] =
            extrapolate_diagonal(squares.view(), active_counts, present_counts.view(), trial_count);
        let source = ScatterSource::Pairwise { squares: deviations.pow2(), deviations, presence_mask };
        Self { trial_count, mean, active_counts, scatter: BlockScatter { diagonal, source } }
    }

    /// Returns each neuron's sample variance, which is 0 with fewer than two trials.
    pub fn compute_variance(&self) -> Array1<f64> {
        &self.scatter.diagonal / (self.trial_count.max(2) - 1) as f64
    }
}

/// Returns each column's sum of squares, which is the diagonal of the Gram matrix of `rows`.
pub(crate) fn sum_squares(rows: ArrayView2<f64>) -> Array1<f64> {
    let mut sums = Array1::zeros(rows.ncols());
    rows.rows().into_iter().for_each(|row| sums.zip_mut_with(&row, |sum, value| *sum += value * value));
    sums
}
