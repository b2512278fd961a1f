//! Caches the zero-padded input rows of the current strip.

use std::ops::Range;

use mcctl_model::Window;

use super::io::{RowSegment, RowSource};
use super::tile::{INPUT_TILE_SIZE, TILE_SIZE};
use crate::buffer::ScratchBuffer;
use crate::simd::ChannelBlock;

/// Columns before the first output: one for the filter, and one for a centered span's offset.
pub const LEFT_PADDING: usize = 2;

/// A ring buffer of the most recently read rows of a [`RowSource`].
pub struct RowCache<'a> {
    source: &'a dyn RowSource,
    channel_blocks: Range<usize>,
    /// The part of the input window that lies inside the source.
    valid_window: Window,
    /// The offset of the source's first column in a cached row.
    first_column: usize,
    /// The padded row width.
    pub stride: usize,
    /// The ring buffer's rows, then one row of zeros.
    rows: ScratchBuffer,
    cached_row_keys: [Option<(usize, isize)>; INPUT_TILE_SIZE],
}

impl<'a> RowCache<'a> {
    /// Creates an empty cache for the input rows that `output_window` depends on.
    pub fn new(
        source: &'a dyn RowSource,
        channel_blocks: Range<usize>,
        valid_window: Window,
        output_window: &Window,
    ) -> Self {
        let stride = LEFT_PADDING + output_window.columns.len().next_multiple_of(TILE_SIZE) + 1;
        let first_column =
            (valid_window.columns.start - output_window.columns.start + LEFT_PADDING as isize) as usize;
        let rows = ScratchBuffer::zeroed((INPUT_TILE_SIZE + 1) * channel_blocks.len() * stride);
        Self {
            source,
            channel_blocks,
            valid_window,
            first_column,
            stride,
            rows,
            cached_row_keys: [None; INPUT_TILE_SIZE],
        }
    }

    /// Returns `ROW_COUNT` rows starting at `first_row`, each with layout `[channel block, column]`.
    pub fn load_rows<const ROW_COUNT: usize>(
        &mut self,
        image: usize,
        first_row: isize,
    ) -> [&[ChannelBlock]; ROW_COUNT] {
        let slots: [usize; ROW_COUNT] =
            std::array::from_fn(|offset| self.load_row(image, first_row + offset as isize));
        let row_stride = self.channel_blocks.len() * self.stride;
        slots.map(|slot| &self.rows[slot * row_stride..][..row_stride])
    }

    fn load_row(&mut self, image: usize, row: isize) -> usize {
        if !self.valid_window.rows.contains(&row) {
            return INPUT_TILE_SIZE;
        }
        let slot = row as usize % INPUT_TILE_SIZE;
        if self.cached_row_keys[slot].replace((image, row)) != Some((image, row)) {
            let columns = self.valid_window.columns.start as usize..self.valid_window.columns.end as usize;
            let segment =
                RowSegment { image, row: row as usize, columns, channel_blocks: self.channel_blocks.clone() };
            self.source.read_segment(
                &segment,
                &mut self.rows[slot * self.channel_blocks.len() * self.stride + self.first_column..],
                self.stride,
            );
        }
        slot
    }
}
