//! The largest eigenpairs of a large matrix, by subspace iteration with a Chebyshev filter (Zhou and Saad 2007).

use mcctl_algebra::{
    Eigenpairs, compute_eigenpairs, compute_gram, compute_top_eigenpairs, multiply_matrices,
    orthonormalize_rows,
};
use mcctl_random::RngKey;
use ndarray::{Array2, ArrayView2, Axis, Zip, aview1, s};

use super::symmetric::{ImplicitGram, SymmetricMatrix};

/// Up to this dimension, the direct method is at least as fast as iteration.
const MAX_DIRECT_DIMENSION: usize = 256;
/// Extra basis vectors, which separate the requested eigenvalues from those that the filter damps.
const OVERSAMPLING: usize = 16;
const MAX_ITERATIONS: usize = 60;
/// The iteration limit for an implicit matrix. It exceeds [`MAX_ITERATIONS`] because the direct method is unavailable.
const MAX_MATRIX_FREE_ITERATIONS: usize = 400;
/// Up to this row count, the eigenpairs of X^T X are computed faster from the dual matrix X X^T.
pub(crate) const MAX_DUAL_ROWS: usize = 1024;
const MAX_FILTER_DEGREE: f64 = 10.0;
/// The maximum amplification of the top vector. With more, its rounding error would dominate the other vectors.
const MAX_FILTER_GAIN: f64 = 1e8;

/// Solves a sequence of similar eigenproblems, warm-starting each from the previous solution.
#[derive(Default)]
pub struct Eigensolver {
    /// `[vector, entry]`.
    basis: Array2<f64>,
}

impl Eigensolver {
    /// Returns the `eigenpair_count` largest eigenpairs of `scale[i] * matrix[i, j] * scale[j]`, to a relative residual
    /// of `tolerance`. Convergence is slow if the matrix has negative eigenvalues.
    pub fn solve_dense(
        &mut self,
        matrix: ArrayView2<f64>,
        scale: &[f64],
        eigenpair_count: usize,
        tolerance: f64,
    ) -> Eigenpairs {
        if eigenpair_count == 0 {
            return Eigenpairs { values: Vec::new(), vectors: Array2::zeros((0, scale.len())) };
        }
        let is_large = scale.len() > MAX_DIRECT_DIMENSION.max(4 * (eigenpair_count + OVERSAMPLING));
        let multiply_vectors = |vectors: Array2<f64>| multiply_matrices(vectors.view(), matrix);
        let iterated_eigenpairs = is_large
            .then(|| {
                self.run_subspace_iteration(
                    &multiply_vectors,
                    scale,
                    eigenpair_count,
                    tolerance,
                    MAX_ITERATIONS,
                )
            })
            .flatten();
        iterated_eigenpairs.unwrap_or_else(|| compute_top_eigenpairs(matrix, scale, eigenpair_count))
    }

    /// Like [`Self::solve_dense`], for a dense or implicit matrix.
    pub fn solve(
        &mut self,
        matrix: &SymmetricMatrix,
        scale: &[f64],
        eigenpair_count: usize,
        tolerance: f64,
    ) -> Eigenpairs {
        match matrix {
            SymmetricMatrix::Dense(matrix) => {
                self.solve_dense(matrix.view(), scale, eigenpair_count, tolerance)
            }
            SymmetricMatrix::Gram(_) if eigenpair_count == 0 => {
                self.solve_dense(Array2::zeros((0, 0)).view(), scale, eigenpair_count, tolerance)
            }
            SymmetricMatrix::Gram(gram) if gram.count_rows() <= MAX_DUAL_ROWS => {
                self.solve_dual(gram, scale, eigenpair_count, tolerance)
            }
            SymmetricMatrix::Gram(gram) => self
                .solve_operator(
                    &|vectors| matrix.multiply_vectors(vectors),
                    scale,
                    eigenpair_count,
                    tolerance,
                )
                .unwrap_or_else(|| Self::default().solve_dual(gram, scale, eigenpair_count, tolerance)),
        }
    }

    /// Like [`Self::solve_dense`], for the linear operator `multiply_vectors`, which maps `[vector, entry]` arrays.
    /// `None` if the iteration does not converge.
    pub fn solve_operator(
        &mut self,
        multiply_vectors: &dyn Fn(Array2<f64>) -> Array2<f64>,
        scale: &[f64],
        eigenpair_count: usize,
        tolerance: f64,
    ) -> Option<Eigenpairs> {
        self.run_subspace_iteration(
            multiply_vectors,
            scale,
            eigenpair_count,
            tolerance,
            MAX_MATRIX_FREE_ITERATIONS,
        )
    }

    /// X^T X has the same non-zero eigenvalues as X X^T, and X^T maps the eigenvectors of X X^T to those of X^T X.
    /// Beyond the rank of X, the eigenvalues are 0 and the vectors are arbitrary.
    fn solve_dual(
        &mut self,
        matrix: &ImplicitGram,
        scale: &[f64],
        eigenpair_count: usize,
        tolerance: f64,
    ) -> Eigenpairs {
        let rows = matrix.stack_scaled_rows(scale);
        let max_rank = eigenpair_count.min(rows.nrows());
        let dual_eigenpairs =
            self.solve_dense(compute_gram(rows.t()).view(), &vec![1.0; rows.nrows()], max_rank, tolerance);
        let mut vectors = Array2::zeros((eigenpair_count, scale.len()));
        vectors
            .slice_mut(s![..max_rank, ..])
            .assign(&multiply_matrices(dual_eigenpairs.vectors.view(), rows.view()));
        let values =
            dual_eigenpairs.values.into_iter().chain(std::iter::repeat(0.0)).take(eigenpair_count).collect();
        Eigenpairs { values, vectors: orthonormalize_rows(vectors.view()) }
    }

    fn run_subspace_iteration(
        &mut self,
        multiply_vectors: &dyn Fn(Array2<f64>) -> Array2<f64>,
        scale: &[f64],
        eigenpair_count: usize,
        tolerance: f64,
        max_iterations: usize,
    ) -> Option<Eigenpairs> {
        let scale = aview1(scale);
        let apply_scaled_matrix = |vectors: &Array2<f64>| multiply_vectors(vectors * &scale) * scale;
        let get_initial_entry = |(row, entry)| {
            self.basis
                .get((row, entry))
                .copied()
                .unwrap_or(RngKey(0).fold_in(row).uniform_signed(entry as u64))
        };
        let mut filtered_basis =
            Array2::from_shape_fn((eigenpair_count + OVERSAMPLING, scale.len()), get_initial_entry);
        for _ in 0..max_iterations {
            let basis = orthonormalize_rows(filtered_basis.view());
            let image = apply_scaled_matrix(&basis);
            let (values, rotation) = compute_eigenpairs(multiply_matrices(basis.view(), image.t()).view())?;
            let [basis, image] =
                [basis, image].map(|vectors| multiply_matrices(rotation.view(), vectors.view()));
            let residuals = (&image - &basis * &values.view().insert_axis(Axis(1))).pow2().sum_axis(Axis(1));
            if (0..eigenpair_count).all(|pair| residuals[pair].sqrt() <= tolerance * values[pair].max(1.0)) {
                self.basis = basis;
                let vectors = self.basis.slice(s![..eigenpair_count, ..]).to_owned();
                return Some(Eigenpairs { values: values.slice(s![..eigenpair_count]).to_vec(), vectors });
            }
            // The Chebyshev polynomial is bounded between 0 and the smallest Ritz value, and grows fastest above it.
            let interval_center = values[values.len() - 1].max(values[0] * 1e-6) / 2.0;
            let degree = (MAX_FILTER_GAIN.ln() / (values[0] / interval_center - 1.0).acosh())
                .clamp(1.0, MAX_FILTER_DEGREE);
            filtered_basis = image / interval_center - &basis;
            let mut previous = basis;
            for _ in 1..degree as usize {
                Zip::from(&mut previous)
                    .and(&apply_scaled_matrix(&filtered_basis))
                    .and(&filtered_basis)
                    .for_each(|previous, image, current| {
                        *previous = 2.0 * (image / interval_center - current) - *previous;
                    });
                std::mem::swap(&mut previous, &mut filtered_basis);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn iteration_matches_the_direct_method_on_clustered_and_low_rank_spectra() {
        for trial_count in [5, 600] {
            let responses = Array2::from_shape_fn((trial_count, 300), |(trial, neuron)| {
                RngKey(1).fold_in(trial).normal(neuron as u64) + RngKey(2).normal(trial as u64)
            });
            let (matrix, scale) =
                (mcctl_algebra::compute_gram(responses.view()), vec![(trial_count as f64).powf(-0.5); 300]);
            let expected = compute_top_eigenpairs(matrix.view(), &scale, 8);
            let row_blocks = responses.axis_chunks_iter(Axis(0), 250).collect();
            let implicit_matrix =
                SymmetricMatrix::Gram(ImplicitGram::new(row_blocks, ndarray::Array1::ones(300)));
            let multiply_vectors = |vectors| implicit_matrix.multiply_vectors(vectors);
            let iterated_eigenpairs = Eigensolver::default()
                .run_subspace_iteration(&multiply_vectors, &scale, 8, 1e-9, MAX_ITERATIONS)
                .unwrap();
            for actual in
                [iterated_eigenpairs, Eigensolver::default().solve(&implicit_matrix, &scale, 8, 1e-9)]
            {
                assert!(expected.values.iter().zip(&actual.values).all(|(a, b)| (a - b).abs() < 1e-9));
                let cosines = (&expected.vectors * actual.vectors).sum_axis(Axis(1));
                assert!(
                    cosines.iter().take(trial_count).all(|cosine| (cosine.abs() - 1.0).abs() < 1e-9),
                    "{cosines}"
                );
            }
        }
    }
}
