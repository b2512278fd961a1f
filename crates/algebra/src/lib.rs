//! Single-threaded dense linear algebra on ndarray matrices, without BLAS.
//!
//! `mcctl analyze` runs on login nodes, where OpenBLAS would start a thread per core at load time. This is a separate
//! crate with no generic public functions, so that faer is compiled once.

mod householder;
mod tridiagonal;

use std::ops::Range;

use faer::linalg::matmul::triangular::{self, BlockStructure};
use faer::linalg::solvers::{DenseSolveCore, LltError};
use faer::linalg::{matmul::matmul, triangular_solve};
use faer::{Accum, Mat, MatMut, MatRef, Par, Side};
use ndarray::{Array1, Array2, ArrayView1, ArrayView2, Axis};

pub use householder::{Eigenpairs, compute_top_eigenpairs, compute_top_eigenpairs_with_arch};

/// A variable is linearly dependent if the preceding ones leave less than this fraction of its variance unexplained.
const DEPENDENCE_THRESHOLD: f64 = 1e-9;
const TILE_SIZE: usize = 16;

/// Returns the matrix product `left * right`.
pub fn multiply_matrices(left: ArrayView2<f64>, right: ArrayView2<f64>) -> Array2<f64> {
    build_matrix(left.nrows(), right.ncols(), |target| {
        with_faer_view(left, |left| {
            with_faer_view(right, |right| matmul(target, Accum::Replace, left, right, 1.0, Par::Seq))
        })
    })
}

/// Returns the Gram matrix `rows^T rows`. It is exactly symmetric, and takes half the operations of a general product.
pub fn compute_gram(rows: ArrayView2<f64>) -> Array2<f64> {
    let (dimension, mut gram) = (rows.ncols(), compute_upper_gram(rows));
    for tile_start in (0..dimension).step_by(TILE_SIZE) {
        for i in tile_start..dimension {
            (tile_start..i.min(tile_start + TILE_SIZE)).for_each(|j| gram[[i, j]] = gram[[j, i]]);
        }
    }
    gram
}

/// Returns the upper triangle of `rows^T rows`, with zeros below the diagonal.
pub fn compute_upper_gram(rows: ArrayView2<f64>) -> Array2<f64> {
    build_matrix(rows.ncols(), rows.ncols(), |target| {
        let (lower_triangle, rectangular) = (BlockStructure::TriangularLower, BlockStructure::Rectangular);
        with_faer_view(rows, |rows| {
            let (target, left) = (target.transpose_mut(), rows.transpose());
            triangular::matmul(
                target,
                lower_triangle,
                Accum::Replace,
                left,
                rectangular,
                rows,
                rectangular,
                1.0,
                Par::Seq,
            );
        })
    })
}

/// Returns the rows `row_range` of `left^T right`, starting at column `row_range.start`. Neither input is copied.
pub fn compute_cross_product_rows(
    left: ArrayView2<f64>,
    right: ArrayView2<f64>,
    row_range: Range<usize>,
) -> Array2<f64> {
    let column_count = right.ncols() - row_range.start;
    build_matrix(row_range.len(), column_count, |target| {
        with_faer_view(left, |left| {
            with_faer_view(right, |right| {
                let left = left.subcols(row_range.start, row_range.len()).transpose();
                matmul(
                    target,
                    Accum::Replace,
                    left,
                    right.subcols(row_range.start, column_count),
                    1.0,
                    Par::Seq,
                );
            })
        })
    })
}

/// Returns the eigenvalues of a symmetric `matrix` in descending order, and its eigenvectors as rows. `None` if the
/// decomposition does not converge.
pub fn compute_eigenpairs(matrix: ArrayView2<f64>) -> Option<(Array1<f64>, Array2<f64>)> {
    let decomposition = with_faer_view(matrix, |matrix| matrix.self_adjoint_eigen(Side::Lower)).ok()?;
    let eigenvalues = decomposition.S().column_vector().iter().rev().copied().collect();
    Some((eigenvalues, to_ndarray(decomposition.U().reverse_cols().transpose())))
}

/// Orthonormalizes `rows` by QR decomposition, so the first n output rows span the first n input rows for every n.
/// `rows` must have no more rows than columns.
pub fn orthonormalize_rows(rows: ArrayView2<f64>) -> Array2<f64> {
    to_ndarray(with_faer_view(rows, |rows| rows.transpose().qr()).compute_thin_Q().transpose())
}

/// Returns the diagonal of the inverse of `matrix`, or `None` if `matrix` is not positive definite.
pub fn compute_inverse_diagonal(matrix: ArrayView2<f64>) -> Option<Array1<f64>> {
    let inverse = with_faer_view(matrix, |matrix| matrix.llt(Side::Lower)).ok()?.inverse();
    Some(inverse.diagonal().column_vector().iter().copied().collect())
}

/// Returns `vector^T covariance^-1 vector` and the number of variables used. Constant variables, and those that
/// depend linearly on preceding ones, are excluded.
pub fn compute_inverse_quadratic_form(covariance: ArrayView2<f64>, vector: ArrayView1<f64>) -> (f64, usize) {
    let mut variable_indices = Vec::from_iter((0..vector.len()).filter(|&i| covariance[[i, i]] > 0.0));
    loop {
        let matrix = Mat::from_fn(variable_indices.len(), variable_indices.len(), |i, j| {
            covariance[[variable_indices[j], variable_indices[i]]]
        });
        let dependent_index = match matrix.llt(Side::Lower) {
            Err(LltError::NonPositivePivot { index }) => index,
            Ok(cholesky) => {
                match (0..variable_indices.len())
                    .find(|&i| cholesky.L()[(i, i)].powi(2) < DEPENDENCE_THRESHOLD * matrix[(i, i)])
                {
                    Some(index) => index,
                    None => {
                        let mut whitened =
                            Mat::from_fn(variable_indices.len(), 1, |i, _| vector[variable_indices[i]]);
                        triangular_solve::solve_lower_triangular_in_place(
                            cholesky.L(),
                            whitened.as_mut(),
                            Par::Seq,
                        );
                        return (whitened.squared_norm_l2(), variable_indices.len());
                    }
                }
            }
        };
        variable_indices.remove(dependent_index.min(variable_indices.len() - 1));
    }
}

/// Returns the principal submatrix of a square `matrix` with the rows and columns `indices`.
pub fn select_submatrix(matrix: ArrayView2<f64>, indices: &[usize]) -> Array2<f64> {
    Array2::from_shape_fn((indices.len(), indices.len()), |(i, j)| matrix[[indices[i], indices[j]]])
}

/// Returns the matrix with entries `scale[i] * matrix[i, j] * scale[j]`.
pub fn scale_symmetrically(mut matrix: Array2<f64>, scale: ArrayView1<f64>) -> Array2<f64> {
    for (mut row, row_scale) in matrix.axis_iter_mut(Axis(0)).zip(scale) {
        row.zip_mut_with(&scale, |entry, column_scale| *entry *= row_scale * column_scale);
    }
    matrix
}

/// Calls `operation` with a faer view of `matrix`, which is copied only if it is not contiguous.
fn with_faer_view<T>(matrix: ArrayView2<f64>, operation: impl FnOnce(MatRef<f64>) -> T) -> T {
    let (row_count, column_count) = matrix.dim();
    match matrix.t().as_slice() {
        Some(values) => operation(MatRef::from_column_major_slice(values, row_count, column_count)),
        None => {
            let matrix = matrix.as_standard_layout();
            operation(MatRef::from_row_major_slice(
                matrix.as_slice().unwrap_or_default(),
                row_count,
                column_count,
            ))
        }
    }
}

fn build_matrix(row_count: usize, column_count: usize, fill: impl FnOnce(MatMut<f64>)) -> Array2<f64> {
    let mut matrix = Array2::zeros((row_count, column_count));
    fill(MatMut::from_row_major_slice_mut(
        matrix.as_slice_mut().unwrap_or_default(),
        row_count,
        column_count,
    ));
    matrix
}

fn to_ndarray(matrix: MatRef<f64>) -> Array2<f64> {
    Array2::from_shape_fn(matrix.shape(), |index| matrix[index])
}

#[cfg(test)]
mod tests {
    use super::*;
    use ndarray::{array, s};

    fn create_integer_matrix(row_count: usize, column_count: usize) -> Array2<f64> {
        Array2::from_shape_fn((row_count, column_count), |(i, j)| {
            ((i * 31 + j * 17 + i * j * j) % 11) as f64 - 5.0
        })
    }

    #[test]
    fn products_are_exact_on_small_integers_in_any_layout() {
        for (row_count, column_count) in [(0, 3), (3, 0), (1, 1), (7, 37), (50, 131)] {
            let matrix = create_integer_matrix(2 * row_count, column_count);
            for view in [matrix.view(), matrix.t(), matrix.slice(s![..;2, ..])] {
                assert_eq!(compute_gram(view), view.t().dot(&view));
                assert_eq!(multiply_matrices(view, view.t()), view.dot(&view.t()));
                let (start, end) = (view.ncols() / 3, view.ncols() / 2);
                assert_eq!(
                    compute_cross_product_rows(view, view, start..end),
                    compute_gram(view).slice(s![start..end, start..])
                );
            }
        }
    }

    #[test]
    fn inverse_quadratic_form_excludes_constant_and_duplicate_variables() {
        let rows = array![[1.0, 0.0, 1.0, 0.0], [0.0, 0.0, 0.0, 2.0]];
        assert_eq!(
            compute_inverse_quadratic_form(
                compute_gram(rows.view()).view(),
                array![3.0, 7.0, 3.0, 4.0].view()
            ),
            (13.0, 2)
        );
        assert_eq!(compute_inverse_quadratic_form(array![[0.0]].view(), array![1.0].view()), (0.0, 0));
    }
}
