//! The largest eigenpairs of a symmetric matrix.
//!
//! A factor fit needs only a few per iteration. LAPACK's `eigh` computes all of them, and a warm-started iterative
//! method converges slowly on shuffled trials, whose eigenvalues are clustered. This is therefore a direct method:
//! Householder reduction to tridiagonal form, followed by only the requested eigenpairs of that matrix.

use ndarray::{Array2, ArrayView2};
use pulp::{Arch, Simd, WithSimd};

use crate::tridiagonal::Tridiagonal;

const ROWS_PER_GROUP: usize = 4;

/// Eigenvalues with their unit eigenvectors.
pub struct Eigenpairs {
    /// In descending order.
    pub values: Vec<f64>,
    /// One eigenvector per row.
    pub vectors: Array2<f64>,
}

/// Returns the `eigenpair_count` largest eigenpairs of `scale[i] * matrix[i, j] * scale[j]`. `eigenpair_count` must
/// not exceed the dimension of `matrix`.
pub fn compute_top_eigenpairs(matrix: ArrayView2<f64>, scale: &[f64], eigenpair_count: usize) -> Eigenpairs {
    compute_top_eigenpairs_with_arch(Arch::new(), matrix, scale, eigenpair_count)
}

/// Like [`compute_top_eigenpairs`], with the instruction set `arch` instead of the widest available one.
pub fn compute_top_eigenpairs_with_arch(
    arch: Arch,
    matrix: ArrayView2<f64>,
    scale: &[f64],
    eigenpair_count: usize,
) -> Eigenpairs {
    arch.dispatch(TopEigenpairsKernel { matrix, scale, eigenpair_count })
}

struct TopEigenpairsKernel<'a, 'b> {
    matrix: ArrayView2<'a, f64>,
    scale: &'b [f64],
    eigenpair_count: usize,
}

impl WithSimd for TopEigenpairsKernel<'_, '_> {
    type Output = Eigenpairs;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> Eigenpairs {
        let dimension = self.scale.len();
        let vectors_per_row = dimension.div_ceil(S::F64_LANES);
        let mut storage = Vec::new();
        let rows = allocate_aligned_zeros::<S>(&mut storage, dimension * vectors_per_row);
        let matrix = self.matrix.as_standard_layout();
        let source_rows = matrix.as_slice().unwrap_or_default().chunks_exact(dimension);
        for ((row, source_row), row_scale) in
            rows.chunks_exact_mut(vectors_per_row).zip(source_rows).zip(self.scale)
        {
            for ((entry, value), column_scale) in
                as_scalars_mut::<S>(row).iter_mut().zip(source_row).zip(self.scale)
            {
                *entry = value * (row_scale * column_scale);
            }
        }
        let tridiagonal = reduce_to_tridiagonal(simd, rows, dimension, vectors_per_row);
        let eigenvalues = tridiagonal.compute_top_eigenvalues(self.eigenpair_count);

        let mut padded_vectors = vec![simd.splat_f64s(0.0); self.eigenpair_count * vectors_per_row];
        for (vector, tridiagonal_vector) in padded_vectors
            .chunks_exact_mut(vectors_per_row)
            .zip(tridiagonal.compute_eigenvectors(&eigenvalues))
        {
            as_scalars_mut::<S>(vector)[..dimension].copy_from_slice(&tridiagonal_vector);
        }
        for (length, reflector) in rows.chunks_exact(vectors_per_row).enumerate() {
            let reflector = &reflector[..length.div_ceil(S::F64_LANES)];
            for vector in padded_vectors.chunks_exact_mut(vectors_per_row) {
                add_scaled_vector(simd, vector, -dot(simd, reflector, vector), reflector);
            }
        }
        let entries = as_scalars::<S>(&padded_vectors);
        let eigenvectors = Array2::from_shape_fn((self.eigenpair_count, dimension), |(k, i)| {
            entries[k * vectors_per_row * S::F64_LANES + i]
        });
        Eigenpairs { values: eigenvalues, vectors: eigenvectors }
    }
}

/// Reduces `rows` to tridiagonal form from the last row up, and stores in each row the vector `u` of its Householder
/// reflection `I - u u^T`.
///
/// A reflection subtracts `u w^T + w u^T` from the rows above. That update is deferred until the next reflection
/// multiplies those rows, so that each step reads them once.
#[inline(always)]
fn reduce_to_tridiagonal<S: Simd>(
    simd: S,
    rows: &mut [S::f64s],
    dimension: usize,
    vectors_per_row: usize,
) -> Tridiagonal {
    let zero = simd.splat_f64s(0.0);
    let mut tridiagonal = Tridiagonal { diagonal: vec![0.0; dimension], off_diagonal: vec![0.0; dimension] };
    let mut storage = [const { Vec::new() }; 3];
    let [pending_u, pending_w, w] =
        storage.each_mut().map(|storage| allocate_aligned_zeros::<S>(storage, vectors_per_row));
    for row_index in (0..dimension).rev() {
        let (upper_rows, u) =
            rows[..(row_index + 1) * vectors_per_row].split_at_mut(row_index * vectors_per_row);
        add_scaled_vector(simd, u, -as_scalars::<S>(pending_u)[row_index], pending_w);
        add_scaled_vector(simd, u, -as_scalars::<S>(pending_w)[row_index], pending_u);
        tridiagonal.diagonal[row_index] = as_scalars::<S>(u)[row_index];
        as_scalars_mut::<S>(u)[row_index..].fill(0.0);
        tridiagonal.off_diagonal[row_index] = build_reflector(simd, u, row_index);

        w.fill(zero);
        let product = &mut w[..row_index.div_ceil(S::F64_LANES)];
        let grouped_row_count = row_index - row_index % ROWS_PER_GROUP;
        for first_row_index in (0..grouped_row_count).step_by(ROWS_PER_GROUP) {
            update_and_multiply_rows::<S, ROWS_PER_GROUP>(
                simd,
                upper_rows,
                first_row_index,
                [pending_u, pending_w],
                u,
                product,
            );
        }
        for first_row_index in grouped_row_count..row_index {
            update_and_multiply_rows::<S, 1>(
                simd,
                upper_rows,
                first_row_index,
                [pending_u, pending_w],
                u,
                product,
            );
        }
        as_scalars_mut::<S>(w)[row_index..].fill(0.0);
        let projection = dot(simd, u, w);
        add_scaled_vector(simd, w, -projection / 2.0, u);
        pending_u.copy_from_slice(u);
        pending_w.copy_from_slice(w);
    }
    tridiagonal
}

/// Applies the pending reflection to `ROW_COUNT` rows, and adds their contribution to `matrix * u` to `product`.
#[inline(always)]
fn update_and_multiply_rows<S: Simd, const ROW_COUNT: usize>(
    simd: S,
    matrix: &mut [S::f64s],
    first_row_index: usize,
    [pending_u, pending_w]: [&[S::f64s]; 2],
    u: &[S::f64s],
    product: &mut [S::f64s],
) {
    let vectors_per_row = u.len();
    let rows = &mut matrix[first_row_index * vectors_per_row..][..ROW_COUNT * vectors_per_row];
    let mut factors = [[simd.splat_f64s(0.0); 3]; ROW_COUNT];
    for (i, factors) in (first_row_index..).zip(&mut factors) {
        factors[0] = simd.splat_f64s(-as_scalars::<S>(pending_u)[i]);
        factors[1] = simd.splat_f64s(-as_scalars::<S>(pending_w)[i]);
        factors[2] = simd.splat_f64s(as_scalars::<S>(u)[i]);
    }
    for (j, ((product, &u_j), &w_j)) in product.iter_mut().zip(pending_u).zip(pending_w).enumerate() {
        let mut sum = *product;
        for (row_offset, &[minus_u_i, minus_w_i, weight]) in factors.iter().enumerate() {
            let entry = &mut rows[row_offset * vectors_per_row + j];
            *entry = simd.mul_add_e_f64s(minus_u_i, w_j, simd.mul_add_e_f64s(minus_w_i, u_j, *entry));
            sum = simd.mul_add_e_f64s(weight, *entry, sum);
        }
        *product = sum;
    }
}

/// Overwrites the first `length` entries of `row` with the Householder vector that reflects them onto entry
/// `length - 1`. Returns that entry's value after the reflection.
#[inline(always)]
fn build_reflector<S: Simd>(simd: S, row: &mut [S::f64s], length: usize) -> f64 {
    let squared_norm = dot(simd, row, row);
    let entries = as_scalars_mut::<S>(row);
    if !squared_norm.is_normal() {
        entries.fill(0.0);
        return 0.0;
    }
    let last_entry = entries[length - 1];
    let reflected_entry = -squared_norm.sqrt().copysign(last_entry);
    entries[length - 1] -= reflected_entry;
    let scale = (squared_norm - reflected_entry * last_entry).sqrt().recip();
    entries.iter_mut().for_each(|entry| *entry *= scale);
    reflected_entry
}

#[inline(always)]
fn dot<S: Simd>(simd: S, left: &[S::f64s], right: &[S::f64s]) -> f64 {
    let mut sum = simd.splat_f64s(0.0);
    for (&left, &right) in left.iter().zip(right) {
        sum = simd.mul_add_e_f64s(left, right, sum);
    }
    simd.reduce_sum_f64s(sum)
}

#[inline(always)]
fn add_scaled_vector<S: Simd>(simd: S, target: &mut [S::f64s], scale: f64, source: &[S::f64s]) {
    let scale = simd.splat_f64s(scale);
    for (target, &source) in target.iter_mut().zip(source) {
        *target = simd.mul_add_e_f64s(scale, source, *target);
    }
}

/// Returns zeroed SIMD vectors in `storage`, aligned so that none crosses a cache line.
#[inline(always)]
fn allocate_aligned_zeros<S: Simd>(storage: &mut Vec<f64>, vector_count: usize) -> &mut [S::f64s] {
    *storage = vec![0.0; (vector_count + 1) * S::F64_LANES];
    let padding = storage.as_ptr().align_offset(size_of::<S::f64s>()).min(S::F64_LANES);
    &mut S::as_mut_simd_f64s(&mut storage[padding..]).0[..vector_count]
}

#[inline(always)]
fn as_scalars<S: Simd>(vectors: &[S::f64s]) -> &[f64] {
    bytemuck::cast_slice(vectors)
}

#[inline(always)]
fn as_scalars_mut<S: Simd>(vectors: &mut [S::f64s]) -> &mut [f64] {
    bytemuck::cast_slice_mut(vectors)
}
