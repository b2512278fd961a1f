//! The memory layout of feature maps.

use std::ops::Range;

use mcctl_model::{ImageShape, Window};

use crate::simd::{LANES, count_channel_blocks};
use crate::winograd::{RowSegment, TILE_SIZE};

/// The shape of feature maps with layout `[image, row, channel block, column]`.
#[derive(Clone)]
pub struct FeatureMapLayout {
    pub window: Window,
    pub channel_block_count: usize,
}

impl FeatureMapLayout {
    /// Returns the layout of a full feature map of `shape`.
    pub fn from_shape(shape: ImageShape) -> Self {
        Self { window: Window::full(shape), channel_block_count: count_channel_blocks(shape.channel_count) }
    }

    /// Returns the length of one feature map in channel blocks.
    #[inline(always)]
    pub fn get_length(&self) -> usize {
        self.window.pixel_count() * self.channel_block_count
    }

    /// Returns the range of one channel block of a row. `row` is relative to the window's top and continues
    /// into subsequent images.
    #[inline(always)]
    pub fn get_row_range(&self, row: usize, channel_block: usize) -> Range<usize> {
        let start = (row * self.channel_block_count + channel_block) * self.window.columns.len();
        start..start + self.window.columns.len()
    }

    /// Returns the offset of one value, in `f32` values rather than channel blocks.
    pub fn get_value_offset(&self, row: usize, column: usize, channel: usize) -> usize {
        (self.get_row_range(row, channel / LANES).start + column) * LANES + channel % LANES
    }

    /// Returns the range of one channel block of `segment` in map `map_index`.
    #[inline(always)]
    pub fn get_segment_range(
        &self,
        map_index: usize,
        segment: &RowSegment,
        channel_block: usize,
    ) -> Range<usize> {
        let Window { rows, columns } = &self.window;
        let row_range =
            self.get_row_range(map_index * rows.len() + segment.row - rows.start as usize, channel_block);
        let start = row_range.start + segment.columns.start - columns.start as usize;
        start..start + segment.columns.len()
    }

    /// Returns the distance from a channel block to the corresponding one in the next strip.
    #[inline(always)]
    pub fn get_prefetch_distance(&self) -> usize {
        self.get_row_range(TILE_SIZE, 0).start
    }

    /// Returns the layout after a 2x2 max pool.
    pub fn to_pooled(&self) -> Self {
        Self { window: self.window.to_pooled(), channel_block_count: self.channel_block_count }
    }
}
