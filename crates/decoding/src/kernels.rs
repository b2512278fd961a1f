//! SIMD kernels for the matrix products that dominate the run time of a fit. Trials are laid out along the SIMD lanes.

use pulp::{Arch, Simd, WithSimd};

/// Every row is padded to a multiple of this many values, which is two AVX-512 vectors.
const BLOCK_SIZE: usize = 32;
/// The number of rows per register tile, so that each loaded vector is reused for several sums.
const TILE_SIZE: usize = 5;

/// A matrix `[row, trial]`, aligned and padded for SIMD.
#[derive(Clone, Debug, Default)]
pub(crate) struct Panel {
    blocks: Vec<Block>,
    width: usize,
}

#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Block([f32; BLOCK_SIZE]);

impl Panel {
    pub fn zeros(row_count: usize, trial_count: usize) -> Self {
        let mut panel = Self::default();
        panel.reshape(row_count, trial_count);
        panel
    }

    /// Changes the shape, reusing the storage without clearing it.
    pub fn reshape(&mut self, row_count: usize, trial_count: usize) {
        // An odd block count per row maps the entries of a column to different cache sets.
        let blocks_per_row = trial_count.div_ceil(BLOCK_SIZE) | 1;
        self.width = blocks_per_row * BLOCK_SIZE;
        self.blocks.resize(row_count * blocks_per_row, Block::default());
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[f32] {
        &bytemuck::cast_slice(&self.blocks)[row * self.width..][..self.width]
    }

    #[inline(always)]
    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut bytemuck::cast_slice_mut(&mut self.blocks)[row * self.width..][..self.width]
    }
}

/// Runs `operation`, auto-vectorized for this CPU's widest instruction set. Mark the closure `#[inline(always)]`.
#[inline(always)]
pub(crate) fn dispatch_simd<T>(operation: impl FnOnce() -> T) -> T {
    Arch::new().dispatch(operation)
}

/// Sums `term` over `values`, in a fixed order that can be vectorized.
#[inline(always)]
pub(crate) fn sum_by(values: &[f32], term: impl Fn(f32) -> f32) -> f64 {
    let (chunks, remainder) = values.as_chunks::<16>();
    let mut lane_sums = [0.0; 16];
    for chunk in chunks {
        for lane in 0..16 {
            lane_sums[lane] += term(chunk[lane]);
        }
    }
    for (lane_sum, &value) in lane_sums.iter_mut().zip(remainder) {
        *lane_sum += term(value);
    }
    lane_sums.into_iter().map(f64::from).sum()
}

/// Weight vectors, interleaved for [`project_inputs`].
#[derive(Clone, Debug)]
pub(crate) struct PackedWeights {
    tiles: Vec<Vec<[f32; TILE_SIZE]>>,
    vector_count: usize,
}

impl PackedWeights {
    pub fn from_vectors(vectors: &[&[f64]]) -> Self {
        let pack_tile = |vectors: &[&[f64]]| {
            let get_weight =
                |k: usize, feature: usize| vectors.get(k).map_or(0.0, |vector| vector[feature] as f32);
            (0..vectors[0].len()).map(|feature| std::array::from_fn(|k| get_weight(k, feature))).collect()
        };
        Self { tiles: vectors.chunks(TILE_SIZE).map(pack_tile).collect(), vector_count: vectors.len() }
    }
}

/// Sets `scores[k, trial]` to the sum over `i` of `weights[k, i] * inputs[input_rows[i], trial]`.
pub(crate) fn project_inputs(
    weights: &PackedWeights,
    inputs: &Panel,
    input_rows: &[usize],
    scores: &mut Panel,
) {
    struct ProjectInputs<'a>(&'a PackedWeights, &'a Panel, &'a [usize], &'a mut Panel);

    impl WithSimd for ProjectInputs<'_> {
        type Output = ();

        #[inline(always)]
        fn with_simd<S: Simd>(self, simd: S) {
            let Self(weights, inputs, input_rows, scores) = self;
            let simd_vector_pairs =
                S::as_simd_f32s(bytemuck::cast_slice(&inputs.blocks)).0.as_chunks::<2>().0;
            let pairs_per_row = inputs.width / (2 * S::F32_LANES);
            for column in 0..pairs_per_row {
                for (tile_start, tile) in (0..).step_by(TILE_SIZE).zip(&weights.tiles) {
                    let mut sums = [[simd.splat_f32s(0.0); 2]; TILE_SIZE];
                    for (weights, row) in tile.iter().zip(input_rows) {
                        let pair = simd_vector_pairs[row * pairs_per_row + column];
                        for k in 0..TILE_SIZE {
                            let weight = simd.splat_f32s(weights[k]);
                            sums[k][0] = simd.mul_add_e_f32s(weight, pair[0], sums[k][0]);
                            sums[k][1] = simd.mul_add_e_f32s(weight, pair[1], sums[k][1]);
                        }
                    }
                    for (row, sums) in (tile_start..weights.vector_count).zip(sums) {
                        S::as_mut_simd_f32s(scores.row_mut(row)).0.as_chunks_mut().0[column] = sums;
                    }
                }
            }
        }
    }

    scores.reshape(weights.vector_count, inputs.width);
    Arch::new().dispatch(ProjectInputs(weights, inputs, input_rows, scores));
}

/// The entries that [`add_products`] must compute.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum OutputRegion {
    All,
    /// At least the entries on and below the diagonal.
    Lower,
}

/// Adds the dot product of row `i` of `left` and row `j` of `right` to `sums[i * column_count + j]`.
pub(crate) fn add_products(
    left: &Panel,
    right: &Panel,
    region: OutputRegion,
    column_count: usize,
    sums: &mut [f64],
) {
    struct AddProducts<'a>(&'a Panel, &'a Panel, OutputRegion, usize, &'a mut [f64]);

    impl WithSimd for AddProducts<'_> {
        type Output = ();

        #[inline(always)]
        fn with_simd<S: Simd>(self, simd: S) {
            let Self(left, right, region, column_count, sums) = self;
            let (row_count, vectors_per_row) = (sums.len() / column_count, left.width / S::F32_LANES);
            for tile_start in (0..row_count).step_by(TILE_SIZE) {
                // A partial tile repeats the last row, and the extra sums are discarded.
                let left_rows: [&[S::f32s]; TILE_SIZE] =
                    std::array::from_fn(|k| S::as_simd_f32s(left.row((tile_start + k).min(row_count - 1))).0);
                let end_column = if region == OutputRegion::Lower {
                    column_count.min(tile_start + TILE_SIZE)
                } else {
                    column_count
                };
                for column in (0..end_column).step_by(2) {
                    let first_row = &S::as_simd_f32s(right.row(column)).0[..vectors_per_row];
                    let second_row =
                        &S::as_simd_f32s(right.row((column + 1).min(end_column - 1))).0[..vectors_per_row];
                    assert!(left_rows.iter().all(|row| row.len() == vectors_per_row));
                    let mut tile = [[simd.splat_f32s(0.0); 2]; TILE_SIZE];
                    for index in 0..vectors_per_row {
                        for k in 0..TILE_SIZE {
                            tile[k][0] =
                                simd.mul_add_e_f32s(left_rows[k][index], first_row[index], tile[k][0]);
                            tile[k][1] =
                                simd.mul_add_e_f32s(left_rows[k][index], second_row[index], tile[k][1]);
                        }
                    }
                    for (left_index, pair) in (tile_start..row_count).zip(tile) {
                        for (column, lanes) in (column..end_column).zip(pair) {
                            sums[left_index * column_count + column] +=
                                f64::from(simd.reduce_sum_f32s(lanes));
                        }
                    }
                }
            }
        }
    }

    Arch::new().dispatch(AddProducts(left, right, region, column_count, sums));
}

/// With `s = slack - step * slack_change`, sums `s * slack_change` and `slack_change^2` over the trials where `s > 0`.
pub(crate) fn compute_hinge_sums(slack: &[f32], slack_change: &[f32], step: f32) -> [f64; 2] {
    struct HingeSums<'a>(&'a [f32], &'a [f32], f32);

    impl WithSimd for HingeSums<'_> {
        type Output = [f64; 2];

        #[inline(always)]
        fn with_simd<S: Simd>(self, simd: S) -> [f64; 2] {
            let (zero, negative_step) = (simd.splat_f32s(0.0), simd.splat_f32s(-self.2));
            let (mut product_sum, mut square_sum) = (zero, zero);
            for (&slack, &slack_change) in S::as_simd_f32s(self.0).0.iter().zip(S::as_simd_f32s(self.1).0) {
                let slack = simd.mul_add_e_f32s(negative_step, slack_change, slack);
                let slack_change = simd.select_f32s(simd.greater_than_f32s(slack, zero), slack_change, zero);
                product_sum = simd.mul_add_e_f32s(slack, slack_change, product_sum);
                square_sum = simd.mul_add_e_f32s(slack_change, slack_change, square_sum);
            }
            [simd.reduce_sum_f32s(product_sum).into(), simd.reduce_sum_f32s(square_sum).into()]
        }
    }

    Arch::new().dispatch(HingeSums(slack, slack_change, step))
}

#[cfg(test)]
mod tests {
    use super::*;
    use ndarray::{Array2, Axis};

    /// Returns equal matrices of small integers, whose sums are exact in any order.
    fn create_integer_panel(row_count: usize, trial_count: usize) -> (Array2<f64>, Panel) {
        let values = Array2::from_shape_fn((row_count, trial_count), |(i, j)| {
            ((i * 7 + j * j + row_count) % 9) as f64 - 4.0
        });
        let mut panel = Panel::zeros(row_count, trial_count);
        values.indexed_iter().for_each(|((i, j), &value)| panel.row_mut(i)[j] = value as f32);
        (values, panel)
    }

    #[test]
    fn kernels_match_reference_products_at_unaligned_sizes() {
        for (output_count, feature_count, trial_count) in [(1, 1, 1), (5, 2, 32), (7, 13, 70), (10, 11, 129)]
        {
            let (inputs, input_panel) = create_integer_panel(feature_count, trial_count);
            let (weights, _) = create_integer_panel(output_count, feature_count);
            let vectors: Vec<&[f64]> = weights.as_slice().unwrap().chunks(feature_count).collect();
            let input_rows: Vec<usize> = (0..feature_count).rev().collect();
            let mut scores = Panel::default();
            project_inputs(&PackedWeights::from_vectors(&vectors), &input_panel, &input_rows, &mut scores);
            let expected = weights.dot(&inputs.select(Axis(0), &input_rows));
            assert!(expected.indexed_iter().all(|((k, j), &score)| f64::from(scores.row(k)[j]) == score));

            let mut sums = vec![0.0; output_count * feature_count];
            add_products(&scores, &input_panel, OutputRegion::All, feature_count, &mut sums);
            assert!(expected.dot(&inputs.t()).iter().eq(&sums));

            let mut sums = vec![0.0; feature_count * feature_count];
            add_products(&input_panel, &input_panel, OutputRegion::Lower, feature_count, &mut sums);
            let gram = inputs.dot(&inputs.t());
            assert!(gram.indexed_iter().all(|((i, j), &sum)| j > i || sums[i * feature_count + j] == sum));
        }
    }
}
