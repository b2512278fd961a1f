//! The largest eigenpairs of a symmetric tridiagonal matrix, by bisection and inverse iteration
//! (Golub and Van Loan, Matrix Computations, 8.4).

/// The number of eigenvalues that are bisected in parallel, one per SIMD lane.
const LANE_COUNT: usize = 8;
const BISECTION_COUNT: usize = 52;
const INVERSE_ITERATION_COUNT: usize = 2;
/// The distance from a shift to its eigenvalue, relative to the norm. It makes inverse iteration amplify all
/// eigenvectors of a repeated eigenvalue equally.
const SHIFT_OFFSET: f64 = 1e-13;

/// A symmetric tridiagonal matrix.
pub struct Tridiagonal {
    pub diagonal: Vec<f64>,
    /// Entry `i` is the matrix entry `(i - 1, i)`; entry 0 is 0.
    pub off_diagonal: Vec<f64>,
}

impl Tridiagonal {
    /// Returns the `eigenvalue_count` largest eigenvalues, in descending order.
    #[inline(always)]
    pub fn compute_top_eigenvalues(&self, eigenvalue_count: usize) -> Vec<f64> {
        let (dimension, norm) = (self.diagonal.len(), self.compute_norm_bound());
        // A non-zero minimum avoids 0 / 0: division by a zero pivot then yields an infinity with the correct sign.
        let squared_off_diagonal: Vec<f64> =
            self.off_diagonal.iter().map(|b| (b * b).max(f64::MIN_POSITIVE)).collect();
        let mut eigenvalues = Vec::with_capacity(eigenvalue_count + LANE_COUNT);
        for first_rank in (0..eigenvalue_count).step_by(LANE_COUNT) {
            let (mut midpoint, mut half_width) = ([0.0; LANE_COUNT], norm);
            for _ in 0..BISECTION_COUNT {
                let (mut pivot, mut count_below) = ([1.0; LANE_COUNT], [0u64; LANE_COUNT]);
                for (diagonal, square) in self.diagonal.iter().zip(&squared_off_diagonal) {
                    for lane in 0..LANE_COUNT {
                        pivot[lane] = (diagonal - midpoint[lane]) - square / pivot[lane];
                        count_below[lane] += pivot[lane].to_bits() >> 63;
                    }
                }
                half_width /= 2.0;
                for lane in 0..LANE_COUNT {
                    let count_above = dimension - count_below[lane] as usize;
                    midpoint[lane] += if count_above > first_rank + lane { half_width } else { -half_width };
                }
            }
            eigenvalues.extend(midpoint);
        }
        eigenvalues.truncate(eigenvalue_count);
        eigenvalues
    }

    /// Returns orthonormal eigenvectors for `eigenvalues`, which must be in descending order.
    #[inline(always)]
    pub fn compute_eigenvectors(&self, eigenvalues: &[f64]) -> Vec<Vec<f64>> {
        let norm = self.compute_norm_bound();
        let mut eigenvectors: Vec<Vec<f64>> = Vec::with_capacity(eigenvalues.len());
        for (rank, eigenvalue) in eigenvalues.iter().enumerate() {
            let steps = self.run_gaussian_elimination(eigenvalue + SHIFT_OFFSET * norm, f64::EPSILON * norm);
            let mut vector: Vec<f64> =
                (0..steps.len()).map(|i| hash_to_signed_unit(rank * steps.len() + i)).collect();
            for _ in 0..INVERSE_ITERATION_COUNT {
                solve_system_in_place(&steps, &mut vector);
                for previous_eigenvector in &eigenvectors {
                    let projection = dot(previous_eigenvector, &vector);
                    vector
                        .iter_mut()
                        .zip(previous_eigenvector)
                        .for_each(|(entry, previous_entry)| *entry -= projection * previous_entry);
                }
                let scale = dot(&vector, &vector).sqrt().recip();
                vector.iter_mut().for_each(|entry| *entry *= scale);
            }
            eigenvectors.push(vector);
        }
        eigenvectors
    }

    /// Returns an upper bound on the magnitude of any eigenvalue.
    fn compute_norm_bound(&self) -> f64 {
        let compute_max_abs = |values: &[f64]| values.iter().fold(0.0, |max, value| value.abs().max(max));
        compute_max_abs(&self.diagonal) + 2.0 * compute_max_abs(&self.off_diagonal)
    }

    /// Runs Gaussian elimination with partial pivoting on the matrix minus `shift` times the identity.
    #[inline(always)]
    fn run_gaussian_elimination(&self, shift: f64, min_pivot: f64) -> Vec<EliminationStep> {
        let get_row = |i: usize| {
            let get_off_diagonal = |i: usize| self.off_diagonal.get(i).copied().unwrap_or(0.0);
            [
                get_off_diagonal(i),
                self.diagonal.get(i).map_or(0.0, |diagonal| diagonal - shift),
                get_off_diagonal(i + 1),
            ]
        };
        let mut remainder = [get_row(0)[1], get_row(0)[2], 0.0];
        (1..=self.diagonal.len())
            .map(|row_index| {
                let next_row = get_row(row_index);
                let is_swapped = next_row[0].abs() > remainder[0].abs();
                let (upper, lower) = if is_swapped { (next_row, remainder) } else { (remainder, next_row) };
                let inverse_pivot = if upper[0].abs() < min_pivot { min_pivot } else { upper[0] }.recip();
                let multiplier = lower[0] * inverse_pivot;
                remainder = [lower[1] - multiplier * upper[1], lower[2] - multiplier * upper[2], 0.0];
                EliminationStep {
                    is_swapped,
                    multiplier,
                    inverse_pivot,
                    superdiagonals: [upper[1], upper[2]],
                }
            })
            .collect()
    }
}

struct EliminationStep {
    is_swapped: bool,
    multiplier: f64,
    inverse_pivot: f64,
    superdiagonals: [f64; 2],
}

#[inline(always)]
fn solve_system_in_place(steps: &[EliminationStep], vector: &mut [f64]) {
    let mut remainder = vector[0];
    for (i, step) in steps.iter().enumerate() {
        let next_entry = vector.get(i + 1).copied().unwrap_or(0.0);
        let (upper, lower) = if step.is_swapped { (next_entry, remainder) } else { (remainder, next_entry) };
        vector[i] = upper;
        remainder = lower - step.multiplier * upper;
    }
    let mut solved_entries = [0.0; 2];
    for (entry, step) in vector.iter_mut().zip(steps).rev() {
        *entry = (*entry
            - step.superdiagonals[1] * solved_entries[1]
            - step.superdiagonals[0] * solved_entries[0])
            * step.inverse_pivot;
        solved_entries = [*entry, solved_entries[0]];
    }
}

/// Hashes `index` to [-1, 1]. The resulting initial vector is deterministic, and unlikely to be orthogonal to an
/// eigenvector.
fn hash_to_signed_unit(index: usize) -> f64 {
    let hash = (index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    hash.wrapping_mul(hash >> 29) as i64 as f64 / i64::MAX as f64
}

#[inline(always)]
fn dot(left: &[f64], right: &[f64]) -> f64 {
    ndarray::aview1(left).dot(&ndarray::aview1(right))
}
