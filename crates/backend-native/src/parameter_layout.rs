//! The layout of the network's parameters with channels padded to channel blocks.

use std::ops::Range;

use anyhow::{Result, ensure};
use itertools::iproduct;
use mcctl_model::{Network, Parameter};

use crate::map_layout::FeatureMapLayout;
use crate::simd::{ChannelBlock, LANES, count_channel_blocks, flatten, flatten_mut};
use crate::winograd::{FilterView, TAP_COUNT};

/// Ranges, in channel blocks, of the packed parameter buffer. As in the network's flat buffer, the filters
/// come first, then the other trainable parameters, then the running statistics.
pub struct ParameterLayout<'a> {
    network: &'a Network,
    pub blocks: Vec<BlockLayout>,
    /// Layout `[feature, class block]`, with features in the order of [`FeatureMapLayout`].
    pub head_weight: Range<usize>,
    pub head_bias: Range<usize>,
    pub filter_length: usize,
    pub trainable_length: usize,
    total_length: usize,
}

/// The channel counts and parameter ranges of one network block.
#[derive(Clone, Default)]
pub struct BlockLayout {
    pub input_channel_count: usize,
    pub output_channel_count: usize,
    /// In the layout of [`FilterView`].
    pub filters: Range<usize>,
    pub bias: Range<usize>,
    pub scale: Range<usize>,
    pub shift: Range<usize>,
    pub running_mean: Range<usize>,
    pub running_variance: Range<usize>,
}

impl<'a> ParameterLayout<'a> {
    /// Fails if `network` is not sequential.
    pub fn new(network: &'a Network) -> Result<Self> {
        ensure!(network.is_sequential(), "the native back end supports only sequential networks");
        let mut end = 0;
        let mut allocate_range = |length: usize| {
            end += length;
            end - length..end
        };
        let mut blocks = Vec::from_iter(network.blocks.iter().map(|block| {
            let (input_channel_count, output_channel_count) =
                (network.get_shape(block.input).channel_count, block.feature_map.channel_count);
            let filters = allocate_range(
                count_channel_blocks(output_channel_count)
                    * FilterView::get_panel_length(input_channel_count),
            );
            BlockLayout { input_channel_count, output_channel_count, filters, ..BlockLayout::default() }
        }));
        let filter_length = allocate_range(0).end;
        for block in &mut blocks {
            [block.bias, block.scale, block.shift] =
                [count_channel_blocks(block.output_channel_count); 3].map(&mut allocate_range);
        }
        let feature_count = FeatureMapLayout::from_shape(network.last_block().output).get_length() * LANES;
        let [head_weight, head_bias] = [feature_count, 1]
            .map(|row_count| allocate_range(row_count * count_channel_blocks(network.class_count)));
        let trainable_length = head_bias.end;
        for block in &mut blocks {
            [block.running_mean, block.running_variance] =
                [count_channel_blocks(block.output_channel_count); 2].map(&mut allocate_range);
        }
        Ok(Self {
            network,
            blocks,
            head_weight,
            head_bias,
            filter_length,
            trainable_length,
            total_length: end,
        })
    }

    /// Converts `values` from PyTorch's layout. They may be all parameters or only the trainable prefix.
    pub fn pack_values(&self, values: &[f32]) -> Vec<ChannelBlock> {
        let mut packed = vec![ChannelBlock::default(); self.total_length];
        let packed_values = flatten_mut(&mut packed);
        self.for_each_value(|torch_index, packed_index| {
            packed_values[packed_index] = values.get(torch_index).copied().unwrap_or(0.0)
        });
        packed
    }

    /// The inverse of [`Self::pack_values`].
    pub fn unpack_values(&self, packed: &[ChannelBlock], values: &mut [f32]) {
        self.for_each_value(|torch_index, packed_index| {
            values.get_mut(torch_index).into_iter().for_each(|value| *value = flatten(packed)[packed_index])
        });
    }

    /// Calls `visit(torch_index, packed_index)` for every parameter value.
    fn for_each_value(&self, mut visit: impl FnMut(usize, usize)) {
        let Network { blocks, head, class_count, .. } = self.network;
        let mut vector_parameters: Vec<(&Parameter, _)> = vec![(&head.bias, &self.head_bias)];
        for (block, block_layout) in blocks.iter().zip(&self.blocks) {
            iproduct!(0..block_layout.output_channel_count, 0..block_layout.input_channel_count * TAP_COUNT)
                .enumerate()
                .for_each(|(index, (output_channel, tap))| {
                    let offset = block_layout.filters.start
                        + output_channel / LANES
                            * FilterView::get_panel_length(block_layout.input_channel_count)
                        + tap;
                    visit(block.kernel.range.start + index, offset * LANES + output_channel % LANES);
                });
            vector_parameters.extend([
                (&block.bias, &block_layout.bias),
                (&block.scale, &block_layout.scale),
                (&block.shift, &block_layout.shift),
                (&block.running_mean, &block_layout.running_mean),
                (&block.running_variance, &block_layout.running_variance),
            ]);
        }
        for (vector, range) in vector_parameters {
            vector
                .range
                .clone()
                .zip(range.start * LANES..)
                .for_each(|(torch_index, packed_index)| visit(torch_index, packed_index));
        }
        let (shape, map_layout) = (
            self.network.last_block().output,
            FeatureMapLayout::from_shape(self.network.last_block().output),
        );
        let weight_indices =
            iproduct!(0..*class_count, 0..shape.channel_count, 0..shape.height, 0..shape.width);
        weight_indices.enumerate().for_each(|(index, (class, channel, row, column))| {
            let offset = self.head_weight.start
                + map_layout.get_value_offset(row, column, channel) * count_channel_blocks(*class_count);
            visit(head.weight.range.start + index, offset * LANES + class);
        });
    }
}

impl BlockLayout {
    /// Returns this block's filters in the packed buffer `weights`.
    pub fn view_filters<'a>(&self, weights: &'a [ChannelBlock]) -> FilterView<'a> {
        FilterView {
            values: &weights[self.filters.clone()],
            input_channel_count: self.input_channel_count,
            output_channel_count: self.output_channel_count,
        }
    }
}
