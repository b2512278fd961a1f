//! The region of each feature map that a forward pass computes.

use std::ops::Range;

use crate::{ImageShape, Network, TensorSource};

/// A rectangle in a feature map. It may extend one pixel into the zero padding.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Window {
    pub rows: Range<isize>,
    pub columns: Range<isize>,
}

/// The region of one block that a pass computes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LayerRegion {
    /// The window of the block's input that is read, including padding.
    pub input_window: Window,
    /// The window of the ReLU's output that is computed.
    pub output_window: Window,
    /// The recorded part of `output_window`, which is one row high.
    pub recorded_window: Option<Window>,
}

/// The regions that a forward pass computes, one per block.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RegionPlan {
    pub regions: Vec<LayerRegion>,
}

impl Window {
    /// Returns the window that spans every row and column of `shape`.
    pub fn full(shape: ImageShape) -> Self {
        Self { rows: 0..shape.height as isize, columns: 0..shape.width as isize }
    }

    /// Returns the window's area.
    pub fn pixel_count(&self) -> usize {
        self.rows.len() * self.columns.len()
    }

    /// Returns the intersection with a feature map of `shape`, which excludes the padding.
    pub fn clip_to(&self, shape: ImageShape) -> Self {
        let clip_range =
            |range: &Range<isize>, length: usize| range.start.max(0)..range.end.min(length as isize);
        Self { rows: clip_range(&self.rows, shape.height), columns: clip_range(&self.columns, shape.width) }
    }

    /// Returns the corresponding window after a 2x2 pool.
    pub fn to_pooled(&self) -> Self {
        self.map_ranges(|range| range.start / 2..range.end / 2)
    }

    fn center(shape: ImageShape) -> Self {
        let get_center_range = |length: usize| length as isize / 2..length as isize / 2 + 1;
        Self { rows: get_center_range(shape.height), columns: get_center_range(shape.width) }
    }

    fn center_row(shape: ImageShape) -> Self {
        Self { rows: Self::center(shape).rows, ..Self::full(shape) }
    }

    /// Returns the bounding box of both windows.
    fn compute_bounding_box(&self, other: &Self) -> Self {
        let join_ranges = |first: &Range<isize>, second: &Range<isize>| {
            first.start.min(second.start)..first.end.max(second.end)
        };
        Self {
            rows: join_ranges(&self.rows, &other.rows),
            columns: join_ranges(&self.columns, &other.columns),
        }
    }

    fn map_ranges(&self, transform: impl Fn(&Range<isize>) -> Range<isize>) -> Self {
        Self { rows: transform(&self.rows), columns: transform(&self.columns) }
    }
}

impl LayerRegion {
    fn new(output_window: Window, recorded_window: Option<Window>) -> Self {
        Self {
            input_window: output_window.map_ranges(|range| range.start - 1..range.end + 1),
            output_window,
            recorded_window,
        }
    }
}

impl RegionPlan {
    /// Returns the plan that computes every feature map entirely.
    pub fn full(network: &Network) -> Self {
        Self {
            regions: network
                .blocks
                .iter()
                .map(|block| LayerRegion::new(Window::full(block.feature_map), None))
                .collect(),
        }
    }

    /// Returns the plan that computes only the receptive fields of the center units.
    pub fn from_center_receptive_field(network: &Network) -> Self {
        Self::from_recorded_windows(network, Window::center)
    }

    /// Returns the plan that computes only the receptive fields of the center rows.
    pub fn from_center_row_receptive_field(network: &Network) -> Self {
        Self::from_recorded_windows(network, Window::center_row)
    }

    /// Returns the plan that computes only the receptive field of `rows` in the last block's feature map. Every
    /// window starts and ends at a multiple of `alignment` rows, or at the feature map's edge.
    pub fn from_last_block_rows(network: &Network, rows: Range<usize>, alignment: usize) -> Self {
        let (mut rows, mut regions) = (rows, Vec::new());
        for block in network.blocks.iter().rev() {
            let end_row = rows.end.next_multiple_of(alignment).min(block.feature_map.height);
            let aligned_rows = (rows.start / alignment * alignment) as isize..end_row as isize;
            let region =
                LayerRegion::new(Window { rows: aligned_rows, ..Window::full(block.feature_map) }, None);
            if let TensorSource::Block(input_index) = block.input {
                let stride = if network.blocks[input_index].has_pooling { 2 } else { 1 };
                let input_rows = region.input_window.clip_to(network.blocks[input_index].output).rows;
                rows = input_rows.start as usize * stride..input_rows.end as usize * stride;
            }
            regions.push(region);
        }
        regions.reverse();
        Self { regions }
    }

    fn from_recorded_windows(network: &Network, get_recorded_window: fn(ImageShape) -> Window) -> Self {
        let mut windows: Vec<Window> =
            network.blocks.iter().map(|block| get_recorded_window(block.feature_map)).collect();
        let mut regions = Vec::new();
        for (index, block) in network.blocks.iter().enumerate().rev() {
            let region =
                LayerRegion::new(windows[index].clone(), Some(get_recorded_window(block.feature_map)));
            if let TensorSource::Block(input_index) = block.input {
                let stride = if network.blocks[input_index].has_pooling { 2 } else { 1 };
                let required_window = region.input_window.clip_to(network.blocks[input_index].output);
                windows[input_index] = required_window
                    .map_ranges(|range| range.start * stride..range.end * stride)
                    .compute_bounding_box(&windows[input_index]);
            }
            regions.push(region);
        }
        regions.reverse();
        Self { regions }
    }

    /// Returns the multiply-adds of the blocks whose input satisfies `is_counted`.
    pub fn count_multiply_adds(&self, network: &Network, is_counted: impl Fn(TensorSource) -> bool) -> usize {
        let regions = network.blocks.iter().zip(&self.regions).filter(|(block, _)| is_counted(block.input));
        regions.map(|(block, region)| region.output_window.pixel_count() * block.kernel.range.len()).sum()
    }

    /// Returns the number of values in the largest output window, for one trial.
    pub fn get_max_window_size(&self, network: &Network) -> usize {
        let window_value_counts = network
            .blocks
            .iter()
            .zip(&self.regions)
            .map(|(block, region)| region.output_window.pixel_count() * block.feature_map.channel_count);
        window_value_counts.max().unwrap_or(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Architecture;

    #[test]
    fn paper_network_has_the_published_size_and_receptive_field() {
        let architecture = Architecture {
            input: ImageShape { height: 32, width: 32, channel_count: 3 },
            class_count: 10,
            channels: vec![vec![64, 64], vec![128, 128], vec![256, 256]],
            dropout: vec![0.5, 0.5, 0.5, 0.5, 0.5, 0.0],
            noise: Default::default(),
        };
        let network = Network::new(&architecture, None);
        let plan = RegionPlan::from_center_receptive_field(&network);
        let recorded_regions = &plan.regions[1..];
        assert_eq!(
            Vec::from_iter(recorded_regions.iter().map(|region| region.input_window.rows.len())),
            [30, 14, 12, 5, 3]
        );
        let get_center_offset = |region: &LayerRegion| {
            region.recorded_window.as_ref().unwrap().columns.start - region.output_window.columns.start
        };
        assert_eq!(Vec::from_iter(recorded_regions.iter().map(get_center_offset)), [12, 5, 4, 1, 0]);
        for ((row_region, center_region), block) in RegionPlan::from_center_row_receptive_field(&network)
            .regions
            .iter()
            .zip(&plan.regions)
            .zip(&network.blocks)
        {
            assert_eq!(
                row_region.output_window,
                Window { rows: center_region.output_window.rows.clone(), ..Window::full(block.feature_map) }
            );
        }
        assert_eq!(plan.count_multiply_adds(&network, |source| network.is_stochastic(source)) / 100_000, 575);
        assert_eq!(RegionPlan::full(&network).count_multiply_adds(&network, |_| true) / 100_000, 1527);
        assert!(
            !network.is_stochastic(network.blocks[0].input) && network.is_stochastic(network.blocks[1].input)
        );
        assert_eq!(
            network.list_parameters().iter().map(|parameter| parameter.range.len()).sum::<usize>(),
            network.value_count
        );
    }
}
