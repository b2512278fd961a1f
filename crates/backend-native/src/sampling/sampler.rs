//! A network's weights, packed for inference.

use std::sync::OnceLock;

use anyhow::Result;
use itertools::iproduct;
use mcctl_model::Network;

use crate::buffer::ScratchBuffer;
use crate::feature_maps::ChannelAffine;
use crate::gemm::{GemmKernel, Lhs, Operand, PackedPanels};
use crate::map_layout::FeatureMapLayout;
use crate::parameter_layout::{BlockLayout, ParameterLayout};
use crate::simd::{ChannelBlock, LANES, add_elementwise, count_channel_blocks, flatten, flatten_mut};
use crate::winograd::{FilterView, TAP_COUNT};

/// The lower bound of an equalization gain. A channel with smaller relative weights is below `f32` precision.
const MIN_EQUALIZATION_GAIN: f32 = 1.0 / (1 << 24) as f32;

/// The native [`mcctl_backend_api::Sampler`].
pub struct NativeSampler {
    pub(super) gemm_kernel: GemmKernel,
    pub(super) network: Network,
    pub(super) layers: Vec<ConvLayer>,
    /// The transform of the input image, then that of each block's output.
    pub(super) affines: Vec<ChannelAffine>,
    /// One matrix per pixel of the last block's output.
    pub(super) head_matrices: Vec<DenseMatrix>,
    pub(super) head_bias: Vec<ChannelBlock>,
    /// After [`equalize_input_channels`], in the layout of [`ParameterLayout`].
    weights: Vec<ChannelBlock>,
}

/// One block's Winograd-transformed filters, bias and batch norm scale.
pub struct ConvLayer {
    pub filters: PackedPanels,
    pub bias: Vec<ChannelBlock>,
    pub scale: Vec<ChannelBlock>,
    block_layout: BlockLayout,
    direct_filters: OnceLock<DenseMatrix>,
}

/// A packed `f32` right operand.
pub struct DenseMatrix(PackedPanels);

impl NativeSampler {
    /// Packs `weights`, in the layout of [`Network::list_parameters`], for `gemm_kernel`.
    pub fn new(gemm_kernel: GemmKernel, network: &Network, weights: &[f32]) -> Result<Self> {
        let layout = ParameterLayout::new(network)?;
        let mut weights = layout.pack_values(weights);
        let mut gains = Vec::from_iter(
            layout.blocks.iter().map(|block_layout| equalize_input_channels(block_layout, &mut weights)),
        );
        gains.push(vec![1.0; network.last_block().feature_map.channel_count.next_multiple_of(LANES)]);

        let mut affines = vec![ChannelAffine::identity(count_channel_blocks(network.input.channel_count))];
        bytemuck::cast_slice_mut(&mut affines[0].scale).copy_from_slice(&gains[0]);
        let mut layers = Vec::new();
        for ((block, block_layout), gains) in network.blocks.iter().zip(&layout.blocks).zip(&gains[1..]) {
            let norm_ranges = [
                &block_layout.scale,
                &block_layout.shift,
                &block_layout.running_mean,
                &block_layout.running_variance,
            ];
            let get_gain = |channel: usize| block.noise.get_gain() * f64::from(gains[channel]);
            affines.push(ChannelAffine::from_batch_norm(
                norm_ranges.map(|range| &weights[range.clone()]),
                get_gain,
            ));
            layers.push(ConvLayer {
                filters: block_layout.view_filters(&weights).pack_forward(gemm_kernel),
                bias: weights[block_layout.bias.clone()].to_vec(),
                scale: weights[block_layout.scale.clone()].to_vec(),
                block_layout: block_layout.clone(),
                direct_filters: OnceLock::new(),
            });
        }
        let (map_layout, class_block_count) = (
            FeatureMapLayout::from_shape(network.last_block().output),
            count_channel_blocks(network.class_count),
        );
        let create_head_matrix = |row: usize, column: usize| {
            let feature_indices = (0..map_layout.channel_block_count * LANES)
                .map(|channel| map_layout.get_value_offset(row, column, channel));
            DenseMatrix::new(
                gemm_kernel,
                &weights[layout.head_weight.clone()],
                feature_indices.map(|feature| feature * class_block_count),
                1,
                class_block_count,
            )
        };
        let pixels = iproduct!(0..map_layout.window.rows.len(), 0..map_layout.window.columns.len());
        Ok(Self {
            gemm_kernel,
            network: network.clone(),
            layers,
            affines,
            head_matrices: pixels.map(|(row, column)| create_head_matrix(row, column)).collect(),
            head_bias: weights[layout.head_bias.clone()].to_vec(),
            weights,
        })
    }

    /// Returns a block's filters as an im2col matrix. Recorded neurons are computed with it, in `f32`, so
    /// that rounding errors from the rest of a Winograd tile do not affect them.
    pub(super) fn get_direct_filters(&self, block_index: usize) -> &DenseMatrix {
        let ConvLayer { block_layout, direct_filters, .. } = &self.layers[block_index];
        direct_filters.get_or_init(|| {
            DenseMatrix::from_filters(self.gemm_kernel, block_layout.view_filters(&self.weights))
        })
    }
}

/// Rescales each input channel's weights to a similar magnitude and returns the compensating power-of-two
/// gains for the inputs. Quantization error is then proportional to each channel's contribution.
fn equalize_input_channels(block_layout: &BlockLayout, weights: &mut [ChannelBlock]) -> Vec<f32> {
    let filters = &mut weights[block_layout.filters.clone()];
    let mut gains = vec![0f32; FilterView::get_panel_length(block_layout.input_channel_count) / TAP_COUNT];
    for panel in filters.chunks(gains.len() * TAP_COUNT) {
        for (max_weight, taps) in gains.iter_mut().zip(panel.chunks(TAP_COUNT)) {
            *max_weight =
                flatten(taps).iter().fold(*max_weight, |max_weight, weight| max_weight.max(weight.abs()));
        }
    }
    let max_weight = gains.iter().copied().fold(0.0, f32::max);
    for gain in gains.iter_mut().filter(|gain| **gain > 0.0) {
        const EXPONENT_MASK: u32 = 0xFF << 23;
        *gain = f32::from_bits((*gain / max_weight).max(MIN_EQUALIZATION_GAIN).to_bits() & EXPONENT_MASK);
    }
    for (taps, gain) in filters.chunks_mut(TAP_COUNT).zip(gains.iter().cycle()) {
        flatten_mut(taps).iter_mut().for_each(|weight| *weight /= gain.max(MIN_EQUALIZATION_GAIN));
    }
    gains
}

impl DenseMatrix {
    /// Packs a matrix whose row `i` is `output_block_count` channel blocks of `values`, starting at
    /// `offsets[i]` and `stride` apart.
    fn new(
        gemm_kernel: GemmKernel,
        values: &[ChannelBlock],
        offsets: impl Iterator<Item = usize>,
        stride: usize,
        output_block_count: usize,
    ) -> Self {
        let (gemm_kernel, offsets) = (gemm_kernel.to_f32_kernel(), Vec::from_iter(offsets));
        let mut panels = PackedPanels::new(gemm_kernel, output_block_count, 1, offsets.len());
        for (channel_block, out) in panels.data_mut().chunks_mut(1 + offsets.len()).enumerate() {
            gemm_kernel.pack_panel(
                &Vec::from_iter(offsets.iter().map(|offset| [values[offset + channel_block * stride]])),
                Operand::Rhs,
                out,
            );
        }
        Self(panels)
    }

    fn from_filters(gemm_kernel: GemmKernel, filters: FilterView) -> Self {
        let input_indices =
            iproduct!(0..3, 0..count_channel_blocks(filters.input_channel_count), 0..3, 0..LANES);
        let offsets = input_indices.map(|(row, channel_block, column, lane)| {
            (channel_block * LANES + lane) * TAP_COUNT + row * 3 + column
        });
        Self::new(
            gemm_kernel,
            filters.values,
            offsets,
            FilterView::get_panel_length(filters.input_channel_count),
            count_channel_blocks(filters.output_channel_count),
        )
    }

    /// Adds the product of `inputs[row, channel block]` and this matrix to `sums[row, channel block]`.
    pub fn multiply_accumulate(&self, inputs: &[ChannelBlock], sums: &mut [ChannelBlock]) {
        let (Self(panels), panel_count) = (self, self.0.panel_count());
        let (lhs, mut products) =
            (Lhs::from_f32_rows(inputs, sums.len() / panel_count), ScratchBuffer::new(sums.len()));
        for panel_group in panels.iter_panel_groups() {
            panels.gemm_kernel.multiply(
                lhs,
                panels.view_rhs(0, &panel_group),
                &mut products[panel_group.start..],
                panel_count,
            );
        }
        add_elementwise(sums, &products);
    }
}
