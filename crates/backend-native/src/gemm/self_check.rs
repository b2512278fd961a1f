//! Compares a GEMM kernel with an `f64` reference, at startup and in tests.

use itertools::iproduct;
use mcctl_backend_api::Precision;
use mcctl_random::RngKey;

use super::kernel::GemmKernel;
use super::operand::{MAX_PANELS, Operand, PADDING_ROWS};
use super::packed::{PackedPanels, PackedRows};
use crate::simd::{ChannelBlock, LANES, count_channel_blocks, flatten, vectorized};

#[derive(Clone, Copy, Debug)]
struct GemmShape {
    row_count: usize,
    depth: usize,
    panel_count: usize,
}

impl GemmKernel {
    /// Returns whether this kernel multiplies random matrices within its tolerance on this CPU.
    pub fn passes_self_check(self) -> bool {
        let get_element =
            |matrix, row, index| RngKey(matrix).fold_in(row).uniform_signed(index as u64) as f32;
        (1..=MAX_PANELS).all(|panel_count| {
            let shape = GemmShape { row_count: 17 + panel_count, depth: 23 * panel_count, panel_count };
            self.compute_max_error(shape, get_element) <= self.get_tolerance(shape.depth)
        })
    }

    /// Returns the maximum allowed error of a dot product, relative to its operands' norms.
    fn get_tolerance(self, depth: usize) -> f64 {
        match self.precision() {
            Precision::I16 => 1e-4,
            Precision::Bf16 => 2e-5,
            _ => 1e-7 * (depth as f64).sqrt() + 1e-7,
        }
    }

    /// Returns the maximum relative error over both layouts of the left operand. `get_element(0, row, k)`
    /// defines the left operand and `get_element(1, column, k)` the right.
    fn compute_max_error(
        self,
        GemmShape { row_count, depth, panel_count }: GemmShape,
        get_element: impl Fn(u64, usize, usize) -> f32,
    ) -> f64 {
        let pack_operand = |matrix: u64, panel_count: usize, operand: Operand| {
            let mut packed_panels = PackedPanels::new(self, panel_count, 1, depth);
            let stride = packed_panels.get_panel_stride();
            for (panel, out) in packed_panels.data_mut().chunks_mut(stride).enumerate() {
                let get_row = |k| {
                    [ChannelBlock(std::array::from_fn(|lane| get_element(matrix, panel * LANES + lane, k)))]
                };
                self.pack_panel(&Vec::from_iter((0..depth).map(get_row)), operand, out);
            }
            packed_panels
        };
        let (transposed_lhs, rhs) =
            (pack_operand(0, 1, Operand::Lhs), pack_operand(1, panel_count, Operand::Rhs));
        let mut row_major_lhs = PackedRows::new(self, row_count, depth);
        let mut values = vec![[ChannelBlock::default()]; count_channel_blocks(depth) + 1];
        for row in 0..row_count {
            (0..depth).for_each(|k| values[k / LANES][0].0[k % LANES] = get_element(0, row, k));
            vectorized!(self.arch, |simd| row_major_lhs.pack_row(simd, &values, row));
        }

        let compute_dot_product = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        // Returns one row or column with its squared norm.
        let get_vector = |matrix, row| {
            let vector = Vec::from_iter((0..depth).map(|k| f64::from(get_element(matrix, row, k))));
            let squared_norm = compute_dot_product(&vector, &vector);
            (vector, squared_norm)
        };
        let columns = Vec::from_iter((0..panel_count * LANES).map(|column| get_vector(1, column)));
        let mut errors = Vec::new();
        for lhs in
            [row_major_lhs.view_lhs(0, 0..row_count), transposed_lhs.view_lhs(0, 0, row_count.min(LANES))]
        {
            let mut out = vec![ChannelBlock([f32::NAN; LANES]); (row_count + PADDING_ROWS) * panel_count];
            self.multiply(lhs, rhs.view_rhs(0, &(0..panel_count)), &mut out, panel_count);
            let lhs_rows = Vec::from_iter((0..lhs.row_count).map(|row| get_vector(0, row)));
            errors.extend(iproduct!(&lhs_rows, &columns).zip(flatten(&out)).map(
                |(((row, row_squared_norm), (column, column_squared_norm)), &actual)| {
                    let norm_product = (row_squared_norm * column_squared_norm).sqrt().max(f64::MIN_POSITIVE);
                    (f64::from(actual) - compute_dot_product(row, column)).abs() / norm_product
                },
            ));
        }
        // `total_cmp` orders a positive NaN above all numbers.
        errors.into_iter().map(f64::abs).max_by(f64::total_cmp).unwrap_or(0.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gemm::list_gemm_kernels;

    fn list_shapes() -> impl Iterator<Item = GemmShape> + Clone {
        iproduct!([1, 2, 3, 5, 7, 8, 13, 16, 35], [1, 3, 16, 33, 100], 1..=MAX_PANELS)
            .map(|(row_count, depth, panel_count)| GemmShape { row_count, depth, panel_count })
    }

    #[test]
    fn small_integer_gemm_is_exact_in_floating_point() {
        // The elements of `wide_operand` need more significant bits than one bf16 has.
        for (wide_operand, shape, gemm_kernel) in iproduct!(0..2, list_shapes(), list_gemm_kernels()) {
            let get_element = |matrix, row, k| {
                (RngKey(matrix).fold_in(row).uniform_signed(k as u64)
                    * if matrix == wide_operand { 2000.0 } else { 9.0 })
                .round() as f32
            };
            let tolerance = if gemm_kernel.precision() == Precision::I16 {
                gemm_kernel.get_tolerance(shape.depth)
            } else {
                0.0
            };
            let error = gemm_kernel.compute_max_error(shape, get_element);
            assert!(error <= tolerance, "{gemm_kernel}, {shape:?}: {error}");
        }
    }

    #[test]
    fn accumulators_do_not_overflow_and_rows_are_scaled_independently() {
        type ElementFn = fn(u64, usize, usize) -> f32;
        let get_constant_element: ElementFn = |_, _, _| -3.0;
        let get_outlier_element: ElementFn = |_, row, k| if k == row { -1e6 } else { 0.0 };
        let get_mixed_magnitude_element: ElementFn =
            |matrix, row, k| 10f32.powi(row as i32 % 17 - 8) * RngKey(matrix).uniform_signed(k as u64) as f32;
        for (get_element, depth, gemm_kernel) in iproduct!(
            [get_constant_element, get_outlier_element, get_mixed_magnitude_element],
            [2, 64],
            list_gemm_kernels()
        ) {
            let error = gemm_kernel
                .compute_max_error(GemmShape { row_count: 20, depth, panel_count: 2 }, get_element);
            assert!(error <= gemm_kernel.get_tolerance(depth), "{gemm_kernel}, depth {depth}: {error}");
        }
    }

    #[test]
    fn self_check_passes_and_detects_non_finite_values() {
        for (non_finite_value, matrix, gemm_kernel) in
            iproduct!([f32::NAN, f32::INFINITY], 0..2, list_gemm_kernels())
        {
            assert!(gemm_kernel.passes_self_check(), "{gemm_kernel}");
            let get_element =
                |operand, row, k| if (operand, row, k) == (matrix, 1, 2) { non_finite_value } else { 1.0 };
            assert!(
                gemm_kernel
                    .compute_max_error(GemmShape { row_count: 3, depth: 5, panel_count: 1 }, get_element)
                    .is_nan()
            );
        }
    }
}
