//! Converts a [`RegionPlan`] into the cropping, padding and noise that each layer applies to its input.

use std::ops::Range;

use anyhow::Result;
use mcctl_backend_api::memory::MAX_TORCH_CHUNK_SIZE;
use mcctl_model::{LayerRegion, Network, RegionPlan, TensorSource, Window};
use tch::Tensor;

use crate::device_context::DeviceContext;
use crate::masks::MaskGenerator;
use crate::tensors::crop_feature_map;

/// The per-layer operations that compute the regions of a [`RegionPlan`].
pub struct ExecutionPlan {
    pub layers: Vec<LayerPlan>,
    /// Trials per forward pass, before any reduction after out-of-memory errors.
    pub chunk_size: usize,
}

/// How one layer derives its input from the previous layer's output, and which units it records.
pub struct LayerPlan {
    /// The height and width of the region that this layer computes.
    pub map_size: [usize; 2],
    /// The rows and columns to record, relative to that region.
    pub recorded_window: Option<[Range<usize>; 2]>,
    /// The rows and columns of the previous layer's output to read.
    pub crop: [Range<usize>; 2],
    /// Per axis, the zeros to add before and after the crop, in addition to the convolution's `padding`.
    pub zero_padding: [[usize; 2]; 2],
    pub padding: [i64; 2],
    pub mask_generator: Option<MaskGenerator>,
}

impl ExecutionPlan {
    /// Plans each layer of `region_plan`, and uploads its mask generator's tables.
    pub fn new(context: DeviceContext, network: &Network, region_plan: RegionPlan) -> Result<Self> {
        let (mut previous_window, mut layers) = (Window::full(network.input), Vec::new());
        for (block, region) in network.blocks.iter().zip(&region_plan.regions) {
            layers.push(LayerPlan::new(context, network, block.input, region, &previous_window)?);
            previous_window = if block.has_pooling {
                region.output_window.to_pooled()
            } else {
                region.output_window.clone()
            };
        }
        Ok(Self {
            layers,
            chunk_size: (context.get_chunk_value_count() / region_plan.get_max_window_size(network))
                .clamp(1, MAX_TORCH_CHUNK_SIZE),
        })
    }
}

impl LayerPlan {
    fn new(
        context: DeviceContext,
        network: &Network,
        input: TensorSource,
        region: &LayerRegion,
        previous_window: &Window,
    ) -> Result<Self> {
        let (read_window, shape) = (&region.input_window, network.get_shape(input));
        let valid_window = read_window.clip_to(shape);
        // Per axis: the crop, the explicit zero padding, the convolution's padding, and the range to mask.
        let plan_axis =
            |read_range: &Range<isize>, valid_range: &Range<isize>, previous_range: &Range<isize>| {
                let (padding_before, padding_after) =
                    (valid_range.start - read_range.start, read_range.end - valid_range.end);
                let symmetric_padding = padding_before.min(padding_after);
                (
                    get_relative_range(valid_range, previous_range),
                    [padding_before - symmetric_padding, padding_after - symmetric_padding]
                        .map(|count| count as usize),
                    symmetric_padding as i64,
                    read_range.start + symmetric_padding..read_range.end - symmetric_padding,
                )
            };
        let (crop_rows, row_zero_padding, row_padding, mask_rows) =
            plan_axis(&read_window.rows, &valid_window.rows, &previous_window.rows);
        let (crop_columns, column_zero_padding, column_padding, mask_columns) =
            plan_axis(&read_window.columns, &valid_window.columns, &previous_window.columns);
        Ok(Self {
            map_size: [region.output_window.rows.len(), region.output_window.columns.len()],
            recorded_window: region.recorded_window.as_ref().map(|window| {
                [
                    get_relative_range(&window.rows, &region.output_window.rows),
                    get_relative_range(&window.columns, &region.output_window.columns),
                ]
            }),
            crop: [crop_rows, crop_columns],
            zero_padding: [row_zero_padding, column_zero_padding],
            padding: [row_padding, column_padding],
            mask_generator: MaskGenerator::new(
                context,
                network.get_noise(input),
                shape,
                &Window { rows: mask_rows, columns: mask_columns },
            )?,
        })
    }

    /// Crops and zero-pads the previous block's `output` to the window that this layer reads.
    pub fn crop_and_pad(&self, output: &Tensor) -> Result<Tensor> {
        let cropped = crop_feature_map(output, &self.crop)?;
        let [[top, bottom], [left, right]] = self.zero_padding.map(|axis| axis.map(|count| count as i64));
        Ok(if self.zero_padding == [[0; 2]; 2] {
            cropped
        } else {
            cropped.f_constant_pad_nd([0, 0, left, right, top, bottom])?
        })
    }
}

/// Returns `inner` relative to the start of `outer`.
fn get_relative_range(inner: &Range<isize>, outer: &Range<isize>) -> Range<usize> {
    (inner.start - outer.start) as usize..(inner.end - outer.start) as usize
}
