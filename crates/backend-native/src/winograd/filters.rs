//! Transforms and packs a layer's filters for the forward convolution or for the input gradient.

use rayon::prelude::*;

use super::tile::{FILTER_BLOCK_LENGTH, POSITION_COUNT, TAP_COUNT};
use super::transforms::{FilterTransform, transform_tile};
use crate::buffer::ScratchBuffer;
use crate::gemm::{GemmKernel, Operand, PackedPanels};
use crate::simd::{ChannelBlock, LANES, count_channel_blocks, transpose_tile, vectorized};

/// Filters with layout `[output block, input, tap]`. Input channels are padded to a multiple of 16.
#[derive(Clone, Copy)]
pub struct FilterView<'a> {
    pub values: &'a [ChannelBlock],
    pub input_channel_count: usize,
    pub output_channel_count: usize,
}

impl FilterView<'_> {
    /// Returns the length, in channel blocks, of the filters of 16 output channels.
    pub fn get_panel_length(input_channel_count: usize) -> usize {
        TAP_COUNT * input_channel_count.next_multiple_of(LANES)
    }

    /// Returns the right operands of the forward convolution.
    pub fn pack_forward(self, gemm_kernel: GemmKernel) -> PackedPanels {
        let panel_length = Self::get_panel_length(self.input_channel_count);
        build_panels(gemm_kernel, self.input_channel_count, self.output_channel_count, |panel_index, out| {
            transform_panel(
                gemm_kernel,
                &self.values[panel_index * panel_length..][..panel_length],
                self.input_channel_count,
                out,
            );
        })
    }

    /// Returns the right operands of the input gradient: a convolution with the filters rotated by 180
    /// degrees and input and output channels swapped.
    pub fn pack_backward(self, gemm_kernel: GemmKernel) -> PackedPanels {
        let input_block_count = count_channel_blocks(self.input_channel_count);
        build_panels(gemm_kernel, self.output_channel_count, self.input_channel_count, |input_block, out| {
            let mut flipped_filters = ScratchBuffer::new(Self::get_panel_length(self.output_channel_count));
            let (filter_blocks, flipped_blocks) = (
                self.values.as_chunks::<FILTER_BLOCK_LENGTH>().0,
                flipped_filters.as_chunks_mut::<FILTER_BLOCK_LENGTH>().0,
            );
            vectorized!(gemm_kernel.arch, |_simd| for (output_block, flipped_block) in
                flipped_blocks.iter_mut().enumerate()
            {
                for tap in 0..TAP_COUNT {
                    let mut tile = [ChannelBlock::default(); LANES];
                    (0..LANES).for_each(|row| {
                        tile[row] = filter_blocks[output_block * input_block_count + input_block]
                            [row * TAP_COUNT + tap]
                    });
                    transpose_tile(&mut tile);
                    (0..LANES)
                        .for_each(|row| flipped_block[row * TAP_COUNT + TAP_COUNT - 1 - tap] = tile[row]);
                }
            });
            transform_panel(gemm_kernel, &flipped_filters, self.output_channel_count, out);
        })
    }
}

fn build_panels(
    gemm_kernel: GemmKernel,
    input_channel_count: usize,
    output_channel_count: usize,
    fill_panel: impl Fn(usize, &mut [ChannelBlock]) + Sync,
) -> PackedPanels {
    let mut panels = PackedPanels::new(
        gemm_kernel,
        count_channel_blocks(output_channel_count),
        POSITION_COUNT,
        input_channel_count,
    );
    let stride = panels.get_panel_stride();
    panels
        .data_mut()
        .par_chunks_mut(stride)
        .enumerate()
        .for_each(|(panel_index, out)| fill_panel(panel_index, out));
    panels
}

fn transform_panel(
    gemm_kernel: GemmKernel,
    taps: &[ChannelBlock],
    input_channel_count: usize,
    out: &mut [ChannelBlock],
) {
    let mut positions = ScratchBuffer::new(input_channel_count * POSITION_COUNT);
    let positions = positions.as_chunks_mut().0;
    vectorized!(gemm_kernel.arch, |simd| for (taps, positions) in
        taps.chunks_exact(TAP_COUNT).zip(&mut *positions)
    {
        transform_tile(simd, FilterTransform, [taps, &taps[3..], &taps[6..]], 0, positions);
    });
    gemm_kernel.pack_panel(positions, Operand::Rhs, out);
}
