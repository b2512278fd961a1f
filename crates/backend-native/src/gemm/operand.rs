//! Borrowed views of packed GEMM operands.

use crate::simd::{ChannelBlock, LANES, flatten};

/// The maximum number of panels in one GEMM call.
pub const MAX_PANELS: usize = 4;
/// The number of rows that AMX may access past the end of an operand or output.
pub const PADDING_ROWS: usize = LANES - 1;

/// The side of the product for which a matrix is packed.
#[derive(Clone, Copy, PartialEq)]
pub enum Operand {
    Lhs,
    Rhs,
}

/// A left operand, with shape `[row, word]`.
#[derive(Clone, Copy)]
pub struct Lhs<'a> {
    pub(super) words: &'a [f32],
    pub(super) scales: &'a [f32],
    /// The distance between consecutive rows' scales.
    pub(super) scale_stride: usize,
    pub(super) row_count: usize,
    /// Either `row_stride` or `word_stride` is 1.
    pub(super) row_stride: usize,
    pub(super) word_stride: usize,
}

/// A right operand. Each panel has one channel block of scales, then one per word.
#[derive(Clone, Copy)]
pub struct Rhs<'a> {
    pub(super) data: &'a [ChannelBlock],
    pub(super) panel_count: usize,
    /// In channel blocks.
    pub(super) panel_stride: usize,
    pub(super) word_count: usize,
}

impl<'a> Lhs<'a> {
    /// Borrows unpacked rows. Valid only for an `f32` kernel; see [`super::GemmKernel::to_f32_kernel`].
    pub fn from_f32_rows(values: &'a [ChannelBlock], row_count: usize) -> Self {
        Self {
            words: flatten(values),
            scales: &[],
            scale_stride: 0,
            row_count,
            row_stride: values.len() / row_count * LANES,
            word_stride: 1,
        }
    }
}

/// Returns the number of words needed for `depth` 16-bit values.
pub fn count_pairs(depth: usize) -> usize {
    let remainder = depth % (2 * LANES);
    depth / (2 * LANES) * LANES + if remainder > LANES { LANES } else { remainder.div_ceil(2) }
}
