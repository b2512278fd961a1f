//! A block's backward pass. The gradient of the convolution's output is never stored: it is recomputed from
//! the block's output gradient, once for the filter gradient and once for the input gradient.

use std::ops::Range;

use itertools::{iproduct, izip};
use mcctl_model::NORM_EPSILON;
use pulp::{Arch, Simd};
use rayon::prelude::*;

use super::model::{BlockOutput, Model, reduce_image_sums};
use crate::buffer::ScratchBuffer;
use crate::map_layout::FeatureMapLayout;
use crate::noise::{GaussianFactors, NoiseMasks};
use crate::simd::{ChannelBlock, SimdExt, flatten, flatten_mut, prefetch, vectorized};
use crate::winograd::{OutputStrip, RowSegment, RowSource, compute_filter_gradient, convolve};

/// The gradient of a block's output before noise, excluding the noise's gain.
pub struct OutputGradient {
    maps: ScratchBuffer,
    /// Layout `[image, 2, channel block]`: the sum of the gradient, and that of its products with the
    /// centered output.
    sums: Vec<ChannelBlock>,
}

/// Backpropagates through the max pool, batch norm and ReLU: `scale * gradient + offset + slope * value`
/// where `value` is positive, and otherwise 0.
struct FeatureMapGradient<'a> {
    arch: Arch,
    map_layout: &'a FeatureMapLayout,
    output: &'a BlockOutput,
    gradient: &'a [ChannelBlock],
    offset: Vec<ChannelBlock>,
    slope: Vec<ChannelBlock>,
}

impl Model<'_> {
    /// Sets the parameter gradients of block `block_index` and returns the previous block's output gradient,
    /// if any.
    pub fn backward_block(
        &mut self,
        block_index: usize,
        gradient: &OutputGradient,
    ) -> Option<OutputGradient> {
        let (gemm_kernel, block, block_layout) =
            (self.gemm_kernel, &self.network.blocks[block_index], &self.layout.blocks[block_index]);
        let (map_layout, previous_output, output) = (
            &FeatureMapLayout::from_shape(block.feature_map),
            &self.outputs[block_index],
            &self.outputs[block_index + 1],
        );
        let (value_count, gain) =
            ((self.image_count * map_layout.window.pixel_count()) as f64, block.noise.get_gain());
        let (offset, slope) = (output.mean.clone(), output.mean.clone());
        let mut source = FeatureMapGradient {
            arch: gemm_kernel.arch,
            map_layout,
            output,
            gradient: &gradient.maps,
            offset,
            slope,
        };
        for (channel, [sum, product_sum]) in
            reduce_image_sums(&gradient.sums, map_layout.channel_block_count).into_iter().enumerate()
        {
            let [scale, mean, variance] = [&output.affine.scale, &output.mean, &output.variance]
                .map(|values| f64::from(flatten(values)[channel]));
            let slope = -scale * product_sum / (value_count * (variance + NORM_EPSILON));
            flatten_mut(&mut source.slope)[channel] = slope as f32;
            flatten_mut(&mut source.offset)[channel] = (-scale * sum / value_count - slope * mean) as f32;
            flatten_mut(&mut self.gradient[block_layout.shift.clone()])[channel] = (gain * sum) as f32;
            flatten_mut(&mut self.gradient[block_layout.scale.clone()])[channel] =
                (gain * product_sum / (variance + NORM_EPSILON).sqrt()) as f32;
        }

        let (filter_gradient, remaining_gradient) = self.gradient.split_at_mut(block_layout.bias.start);
        let (filter_gradient, bias_gradient) = (
            &mut filter_gradient[block_layout.filters.clone()],
            &mut remaining_gradient[..map_layout.channel_block_count],
        );
        let shape = (block.feature_map, block_layout.input_channel_count, self.image_count);
        compute_filter_gradient(
            gemm_kernel,
            shape,
            [&previous_output.view_input(gemm_kernel), &source],
            filter_gradient,
            bias_gradient,
        );

        (block_index > 0).then(|| {
            let filters = block_layout.view_filters(&self.weights).pack_backward(gemm_kernel);
            self.backward_noise(
                previous_output,
                self.get_images_per_job(block.feature_map),
                |images, sink| {
                    convolve(
                        &filters,
                        (map_layout.window.clone(), &map_layout.window),
                        images,
                        &source,
                        sink,
                    );
                },
            )
        })
    }

    /// Backpropagates the strips that `produce_strips` yields through the noise of `output`.
    pub fn backward_noise(
        &self,
        output: &BlockOutput,
        images_per_job: usize,
        produce_strips: impl Fn(Range<usize>, &mut dyn FnMut(&OutputStrip)) + Sync,
    ) -> OutputGradient {
        let (map_length, channel_block_count) =
            (output.map_layout.get_length(), output.map_layout.channel_block_count);
        let (mut maps, mut sums) = (
            ScratchBuffer::new(self.image_count * map_length),
            vec![ChannelBlock::default(); self.image_count * 2 * channel_block_count],
        );
        let jobs = maps
            .par_chunks_mut(images_per_job * map_length)
            .zip(sums.par_chunks_mut(images_per_job * 2 * channel_block_count));
        jobs.enumerate().for_each(|(job_index, (maps, sums))| {
            produce_strips(
                job_index * images_per_job..self.image_count.min((job_index + 1) * images_per_job),
                &mut |strip| {
                    let image = strip.image % images_per_job;
                    let (map, sums) =
                        (&mut maps[image * map_length..], &mut sums[image * 2 * channel_block_count..]);
                    let mut process_strip = |strip: &OutputStrip| {
                        vectorized!(self.gemm_kernel.arch, |simd| backward_noise_strip(
                            simd, strip, output, map, sums
                        ));
                    };
                    match &output.noise {
                        Some(NoiseMasks::Gaussian(factors)) => {
                            let (values, channel_blocks) =
                                (&scale_strip(strip, factors), strip.channel_blocks.clone());
                            process_strip(&OutputStrip {
                                rows: strip.rows.clone(),
                                channel_blocks,
                                values,
                                stride: strip.column_count,
                                ..*strip
                            });
                        }
                        _ => process_strip(strip),
                    }
                },
            );
        });
        OutputGradient { maps, sums }
    }
}

/// Returns `strip` multiplied by its Gaussian factors, with layout `[row, channel block, column]`.
fn scale_strip(strip: &OutputStrip, factors: &GaussianFactors) -> ScratchBuffer {
    let (column_count, row_stride) = (strip.column_count, strip.channel_blocks.len() * strip.column_count);
    let mut values = ScratchBuffer::new(strip.rows.len() * row_stride);
    for (row, values) in strip.rows.clone().zip(values.chunks_mut(row_stride)) {
        for (channel_block, values) in strip.channel_blocks.clone().zip(values.chunks_mut(column_count)) {
            values.copy_from_slice(strip.get_row(row, channel_block));
        }
        let segment = RowSegment {
            image: strip.image,
            row,
            columns: 0..column_count,
            channel_blocks: strip.channel_blocks.clone(),
        };
        factors.apply(&segment, values, column_count);
    }
    values
}

#[inline(always)]
fn backward_noise_strip<S: Simd>(
    simd: S,
    strip: &OutputStrip,
    output: &BlockOutput,
    map: &mut [ChannelBlock],
    sums: &mut [ChannelBlock],
) {
    let (map_layout, prefetch_distance) = (&output.map_layout, output.map_layout.get_prefetch_distance());
    let dropout_masks = output.noise.as_ref().and_then(NoiseMasks::as_dropout);
    for (channel_block, vector_index) in iproduct!(strip.channel_blocks.clone(), 0..S::VECTORS_PER_BLOCK) {
        let (mean, mut sum, mut product_sum) =
            (simd.get(&output.mean[channel_block], vector_index), simd.splat(0.0), simd.splat(0.0));
        for row in strip.rows.clone() {
            let segment = RowSegment {
                image: strip.image,
                row,
                columns: 0..strip.column_count,
                channel_blocks: channel_block..channel_block + 1,
            };
            let mut mask_bits =
                dropout_masks.map(|dropout_masks| dropout_masks.iter_bits(&segment, channel_block));
            let values = &output.maps[map_layout.get_segment_range(segment.image, &segment, channel_block)];
            for (out, gradient, value) in izip!(
                &mut map[map_layout.get_row_range(row, channel_block)],
                strip.get_row(row, channel_block),
                values
            ) {
                let gradient = simd
                    .get(gradient, vector_index)
                    .apply_mask(mask_bits.as_mut().and_then(Iterator::next).unwrap_or(!0), vector_index);
                prefetch(value, prefetch_distance);
                prefetch(out, prefetch_distance);
                *simd.get_mut(out, vector_index) = gradient;
                (sum, product_sum) =
                    (sum + gradient, gradient * (simd.get(value, vector_index) - mean) + product_sum);
            }
        }
        *simd.get_mut(&mut sums[channel_block], vector_index) += sum;
        *simd.get_mut(&mut sums[map_layout.channel_block_count + channel_block], vector_index) += product_sum;
    }
}

impl RowSource for FeatureMapGradient<'_> {
    fn read_segment(&self, segment: &RowSegment, out: &mut [ChannelBlock], stride: usize) {
        vectorized!(self.arch, |simd| if self.output.unpooled_maps.is_empty() {
            self.read_segment_simd::<_, 1>(simd, &self.output.maps, segment, out, stride)
        } else {
            self.read_segment_simd::<_, 2>(simd, &self.output.unpooled_maps, segment, out, stride)
        })
    }
}

impl FeatureMapGradient<'_> {
    /// `POOL_SIZE` is the side length of the pooling window. `segment` must be a full row.
    #[inline(always)]
    fn read_segment_simd<S: Simd, const POOL_SIZE: usize>(
        &self,
        simd: S,
        maps: &[ChannelBlock],
        segment: &RowSegment,
        out: &mut [ChannelBlock],
        stride: usize,
    ) {
        // The pool never selects a trailing odd row or column, so clamping its gradient index is harmless.
        let (pooled_layout, height) = (&self.output.map_layout, self.output.map_layout.window.rows.len());
        let (prefetch_distance, pooled_prefetch_distance) =
            (self.map_layout.get_prefetch_distance(), pooled_layout.get_prefetch_distance());
        let row = segment.image * height + (segment.row / POOL_SIZE).min(height - 1);
        for (channel_block, out) in segment.channel_blocks.clone().zip(out.chunks_mut(stride)) {
            let (values, gradients) = (
                &maps[self.map_layout.get_segment_range(segment.image, segment, channel_block)],
                &self.gradient[pooled_layout.get_row_range(row, channel_block)],
            );
            for vector_index in 0..S::VECTORS_PER_BLOCK {
                let scale = simd.get(&self.output.affine.scale[channel_block], vector_index);
                let (offset, slope) = (
                    simd.get(&self.offset[channel_block], vector_index),
                    simd.get(&self.slope[channel_block], vector_index),
                );
                for (column, (out, value)) in out.iter_mut().zip(values).enumerate() {
                    prefetch(value, prefetch_distance);
                    prefetch(
                        &gradients[(column / POOL_SIZE).min(gradients.len() - 1)],
                        pooled_prefetch_distance,
                    );
                    let mut value = simd.get(value, vector_index);
                    let mut gradient =
                        simd.get(&gradients[(column / POOL_SIZE).min(gradients.len() - 1)], vector_index);
                    if POOL_SIZE > 1 {
                        (gradient, value) =
                            (gradient.zero_unless_above(value.abs() - value, 0.0), value.abs());
                    }
                    *simd.get_mut(out, vector_index) =
                        gradient.mul_add(scale, value.mul_add(slope, offset)).zero_unless_above(value, 0.0);
                }
            }
        }
    }
}
