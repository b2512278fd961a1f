//! A covariance or correlation matrix, stored either densely or implicitly as its data rows.

use mcctl_algebra::multiply_matrices;
use ndarray::{Array1, Array2, ArrayView2, Axis, aview1};

use crate::blocks::sum_squares;

/// A symmetric, positive semi-definite matrix over neurons.
pub(crate) enum SymmetricMatrix<'a> {
    Dense(Array2<f64>),
    Gram(ImplicitGram<'a>),
}

/// The matrix `scale[i] * (X^T X)[i, j] * scale[j]`, where X is `row_blocks` concatenated. It is never materialized.
pub(crate) struct ImplicitGram<'a> {
    /// Each is `[row, neuron]`.
    row_blocks: Vec<ArrayView2<'a, f64>>,
    scale: Array1<f64>,
    diagonal: Array1<f64>,
}

impl<'a> ImplicitGram<'a> {
    pub fn new(row_blocks: Vec<ArrayView2<'a, f64>>, scale: Array1<f64>) -> Self {
        let diagonal = sum_block_squares(&row_blocks, scale.len()) * scale.pow2();
        Self { row_blocks, scale, diagonal }
    }

    pub fn count_rows(&self) -> usize {
        self.row_blocks.iter().map(|row_block| row_block.nrows()).sum()
    }

    /// Returns the rows whose Gram matrix is `scale[i] * self[i, j] * scale[j]`.
    pub fn stack_scaled_rows(&self, scale: &[f64]) -> Array2<f64> {
        let mut rows = Array2::zeros((self.count_rows(), scale.len()));
        let scale = &self.scale * &aview1(scale);
        for (row, source) in
            rows.rows_mut().into_iter().zip(self.row_blocks.iter().flat_map(|row_block| row_block.rows()))
        {
            ndarray::azip!((entry in row, value in source, scale in &scale) *entry = value * scale);
        }
        rows
    }
}

impl SymmetricMatrix<'_> {
    pub fn get_diagonal(&self) -> Array1<f64> {
        match self {
            Self::Dense(matrix) => matrix.diag().to_owned(),
            Self::Gram(gram) => gram.diagonal.clone(),
        }
    }

    /// Returns `vectors * self`, for `vectors[vector, neuron]`.
    pub fn multiply_vectors(&self, vectors: Array2<f64>) -> Array2<f64> {
        match self {
            Self::Dense(matrix) => multiply_matrices(vectors.view(), matrix.view()),
            Self::Gram(ImplicitGram { row_blocks, scale, .. }) => {
                let scaled_vectors = vectors * scale;
                let matrix_products = row_blocks.iter().map(|row_block| {
                    multiply_matrices(
                        multiply_matrices(scaled_vectors.view(), row_block.t()).view(),
                        row_block.view(),
                    )
                });
                matrix_products
                    .fold(Array2::zeros(scaled_vectors.dim()), |sum, matrix_product| sum + matrix_product)
                    * scale
            }
        }
    }

    /// Returns `w^T self w` for each column w of `weights[neuron, column]`.
    pub fn compute_quadratic_forms(&self, weights: Array2<f64>) -> Array1<f64> {
        let matrix_product = match self {
            Self::Dense(matrix) => multiply_matrices(matrix.view(), weights.view()),
            Self::Gram(_) => self.multiply_vectors(weights.t().to_owned()).reversed_axes(),
        };
        (matrix_product * weights).sum_axis(Axis(0))
    }
}

/// Returns the diagonal of the Gram matrix of `row_blocks` concatenated.
pub(super) fn sum_block_squares(row_blocks: &[ArrayView2<f64>], neuron_count: usize) -> Array1<f64> {
    row_blocks.iter().fold(Array1::zeros(neuron_count), |sum, row_block| sum + sum_squares(row_block.view()))
}
