//! Measures a GEMM kernel's peak throughput, the baseline for benchmarks.

use std::time::Instant;

use mcctl_backend_api::Precision;

use super::kernel::GemmKernel;
use super::operand::{MAX_PANELS, PADDING_ROWS};
use super::packed::{PackedPanels, PackedRows};
use crate::simd::{ChannelBlock, LANES};

const ROW_COUNT: usize = 30;
const REPEAT_COUNT: usize = 200;

impl GemmKernel {
    /// Returns multiply-adds per second on one core, with operands that fit in the L1 cache.
    pub fn measure_peak_throughput(self) -> f64 {
        let depth = if self.precision() == Precision::I16 { 128 } else { 64 };
        let (mut lhs, mut rhs) =
            (PackedRows::<1>::new(self, ROW_COUNT, depth), PackedPanels::new(self, MAX_PANELS, 1, depth));
        lhs.data.fill(ChannelBlock::default());
        rhs.data_mut().fill(ChannelBlock::default());
        let mut out = vec![ChannelBlock::default(); (ROW_COUNT + PADDING_ROWS) * MAX_PANELS];
        let measure_elapsed_seconds = |_| {
            let start_time = Instant::now();
            (0..REPEAT_COUNT).for_each(|_| {
                self.multiply(
                    lhs.view_lhs(0, 0..ROW_COUNT),
                    rhs.view_rhs(0, &(0..MAX_PANELS)),
                    &mut out,
                    MAX_PANELS,
                )
            });
            start_time.elapsed().as_secs_f64()
        };
        (REPEAT_COUNT * ROW_COUNT * depth * MAX_PANELS * LANES) as f64
            / (0..2000).map(measure_elapsed_seconds).fold(f64::MAX, f64::min)
    }
}
