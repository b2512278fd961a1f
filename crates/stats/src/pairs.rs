//! The layout of per-pair lists, and the conversion of scatter matrix rows to correlations.

use std::ops::Range;

use ndarray::{ArrayView1, CowArray, Ix2};

/// Yields the pairs `i < j` in row-major order, which is the order of every per-pair list.
pub(crate) fn iter_pairs(neuron_count: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..neuron_count).flat_map(move |i| (i + 1..neuron_count).map(move |j| (i, j)))
}

/// Returns the index range, in a row-major list of the pairs `i < j`, of the pairs whose `i` is in `rows`.
pub(crate) fn get_pair_range(neuron_count: usize, rows: &Range<usize>) -> Range<usize> {
    let get_offset = |row: usize| row * neuron_count - row * (row + 1) / 2;
    get_offset(rows.start)..get_offset(rows.end)
}

/// Consecutive rows of a symmetric matrix, starting at the column `first_row`.
pub(crate) struct Block<'a> {
    pub first_row: usize,
    /// In row-major layout.
    pub values: CowArray<'a, f64, Ix2>,
}

impl Block<'_> {
    /// Yields each row's index and its entries to the right of the diagonal.
    pub fn iter_rows(&self) -> impl Iterator<Item = (usize, &[f64])> {
        let rows = self.values.rows().into_iter().enumerate();
        rows.filter_map(|(index, row)| Some((self.first_row + index, &row.to_slice()?[index + 1..])))
    }

    /// Returns Pearson's r for each pair in the block. `scales` comes from [`compute_scales`].
    pub fn compute_correlations(&self, scales: &[f64]) -> Vec<f64> {
        let mut correlations = Vec::with_capacity(self.values.len());
        for (i, row) in self.iter_rows() {
            correlations.extend(
                row.iter()
                    .zip(&scales[i + 1..])
                    .map(|(sum, scale)| clamp_correlation(sum * scales[i] * scale)),
            );
        }
        correlations
    }
}

/// Returns the factors that normalize a scatter matrix with this `diagonal`; NaN for a constant neuron.
pub(crate) fn compute_scales(diagonal: ArrayView1<f64>) -> Vec<f64> {
    diagonal.iter().map(|&sum| if sum > 0.0 { sum.sqrt().recip() } else { f64::NAN }).collect()
}

/// Clamps `r` to [-1, 1], which rounding error can exceed.
#[inline(always)]
pub(crate) fn clamp_correlation(r: f64) -> f64 {
    r.clamp(-1.0, 1.0)
}
