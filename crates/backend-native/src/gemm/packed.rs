//! Storage for batches of packed matrices.

use std::ops::Range;

use mcctl_backend_api::Precision;

use super::kernel::GemmKernel;
use super::operand::{Lhs, MAX_PANELS, PADDING_ROWS, Rhs};
use crate::buffer::ScratchBuffer;
use crate::simd::{ChannelBlock, LANES, count_channel_blocks, flatten};

/// A batch of equally shaped matrices, with layout `[panel, matrix, 1 + word]`.
pub struct PackedPanels {
    pub gemm_kernel: GemmKernel,
    pub depth: usize,
    panel_count: usize,
    matrix_count: usize,
    word_count: usize,
    data: ScratchBuffer,
}

/// A batch of equally shaped left operands, with layout `[matrix, row, word]`.
pub struct PackedRows<const MATRIX_COUNT: usize> {
    pub(super) gemm_kernel: GemmKernel,
    pub(super) depth: usize,
    pub(super) row_capacity: usize,
    /// In channel blocks.
    pub(super) row_stride: usize,
    pub(super) data: ScratchBuffer,
    /// Layout `[row, matrix]`.
    pub(super) scales: Vec<[f32; MATRIX_COUNT]>,
}

impl PackedPanels {
    /// Allocates `matrix_count` matrices of `depth` rows and `panel_count` panels, with unspecified contents.
    pub fn new(gemm_kernel: GemmKernel, panel_count: usize, matrix_count: usize, depth: usize) -> Self {
        let word_count = gemm_kernel.count_words(depth);
        Self {
            gemm_kernel,
            depth,
            panel_count,
            matrix_count,
            word_count,
            data: ScratchBuffer::new(panel_count * matrix_count * (1 + word_count)),
        }
    }

    /// Returns the number of panels in each matrix.
    pub fn panel_count(&self) -> usize {
        self.panel_count
    }

    /// Returns the length, in channel blocks, of one panel of all the matrices.
    #[inline(always)]
    pub fn get_panel_stride(&self) -> usize {
        self.matrix_count * (1 + self.word_count)
    }

    /// Returns the number of left operand rows that amortizes reading these matrices. More would evict the
    /// products from the L2 cache.
    pub fn get_rows_per_gemm(&self) -> usize {
        const MAX_CACHED_BYTES: usize = 512 << 10;
        let fits_in_cache = size_of_val(&*self.data) <= MAX_CACHED_BYTES;
        match self.gemm_kernel.precision() {
            Precision::Bf16 if fits_in_cache => 32,
            Precision::Bf16 => 64,
            _ if fits_in_cache => 24,
            _ => 32,
        }
    }

    /// Returns the storage, to be filled by one [`GemmKernel::pack_panel`] call per panel.
    pub fn data_mut(&mut self) -> &mut [ChannelBlock] {
        &mut self.data
    }

    /// Iterates over ranges of at most [`MAX_PANELS`] panels.
    pub fn iter_panel_groups(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let panel_count = self.panel_count();
        (0..panel_count).step_by(MAX_PANELS).map(move |start| start..panel_count.min(start + MAX_PANELS))
    }

    /// Returns the panels `panel_range` of one matrix as a right operand.
    #[inline(always)]
    pub fn view_rhs(&self, matrix_index: usize, panel_range: &Range<usize>) -> Rhs<'_> {
        Rhs {
            data: self.get_panel_data(matrix_index, panel_range.start),
            panel_count: panel_range.len(),
            panel_stride: self.get_panel_stride(),
            word_count: self.word_count,
        }
    }

    /// Returns the transpose of a panel's first `row_count` columns as a left operand.
    #[inline(always)]
    pub fn view_lhs(&self, matrix_index: usize, panel_index: usize, row_count: usize) -> Lhs<'_> {
        let (scales, words) = flatten(self.get_panel_data(matrix_index, panel_index)).split_at(LANES);
        Lhs { words, scales, scale_stride: 1, row_count, row_stride: 1, word_stride: LANES }
    }

    #[inline(always)]
    fn get_panel_data(&self, matrix_index: usize, panel_index: usize) -> &[ChannelBlock] {
        &self.data[panel_index * self.get_panel_stride() + matrix_index * (1 + self.word_count)..]
    }
}

impl<const MATRIX_COUNT: usize> PackedRows<MATRIX_COUNT> {
    /// Allocates matrices of `row_count` rows of `depth` values, to be filled by [`Self::pack_row`].
    pub fn new(gemm_kernel: GemmKernel, row_count: usize, depth: usize) -> Self {
        // An odd capacity avoids cache set conflicts between the matrices.
        let (row_capacity, row_stride) =
            (row_count | 1, count_channel_blocks(gemm_kernel.count_words(depth)));
        let data = ScratchBuffer::new((MATRIX_COUNT * row_capacity + PADDING_ROWS) * row_stride);
        Self {
            gemm_kernel,
            depth,
            row_capacity,
            row_stride,
            data,
            scales: vec![[0.0; MATRIX_COUNT]; row_count],
        }
    }

    /// Returns the rows `row_range` of one matrix as a left operand.
    #[inline(always)]
    pub fn view_lhs(&self, matrix_index: usize, row_range: Range<usize>) -> Lhs<'_> {
        let row_stride = self.row_stride;
        Lhs {
            words: flatten(&self.data[(matrix_index * self.row_capacity + row_range.start) * row_stride..]),
            scales: &self.scales.as_flattened()[row_range.start * MATRIX_COUNT + matrix_index..],
            scale_stride: MATRIX_COUNT,
            row_count: row_range.len(),
            row_stride: row_stride * LANES,
            word_stride: 1,
        }
    }
}
