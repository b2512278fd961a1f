//! The input and output interfaces of a convolution.

use std::ops::Range;

use crate::simd::ChannelBlock;

/// A range of columns and channel blocks in one row of a feature map.
#[derive(Clone, Debug)]
pub struct RowSegment {
    pub image: usize,
    pub row: usize,
    pub columns: Range<usize>,
    pub channel_blocks: Range<usize>,
}

/// Supplies the input of a convolution, one row segment at a time.
pub trait RowSource: Sync {
    /// Writes `out[channel block, column]`, with channel blocks `stride` apart.
    fn read_segment(&self, segment: &RowSegment, out: &mut [ChannelBlock], stride: usize);
}

/// Full-width rows of a convolution's output for a range of channel blocks. Coordinates are relative to the
/// output window.
pub struct OutputStrip<'a> {
    pub image: usize,
    pub rows: Range<usize>,
    pub column_count: usize,
    pub channel_blocks: Range<usize>,
    /// Layout `[row, channel block, column]`.
    pub values: &'a [ChannelBlock],
    /// The distance between consecutive channel blocks.
    pub stride: usize,
}

impl OutputStrip<'_> {
    /// Returns all columns of one row and channel block.
    #[inline(always)]
    pub fn get_row(&self, row: usize, channel_block: usize) -> &[ChannelBlock] {
        let index =
            (row - self.rows.start) * self.channel_blocks.len() + channel_block - self.channel_blocks.start;
        &self.values[index * self.stride..][..self.column_count]
    }
}
