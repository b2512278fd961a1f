//! A block's training forward pass, including the batch norm statistics.

use itertools::{iproduct, izip};
use mcctl_model::{NORM_MOMENTUM, TensorSource, Window};
use mcctl_random::RngKey;
use pulp::Simd;
use rayon::prelude::*;

use super::model::{Model, reduce_image_sums};
use crate::feature_maps::{ChannelAffine, SIGN_BIT, max_pool};
use crate::map_layout::FeatureMapLayout;
use crate::noise::NoiseMasks;
use crate::simd::{ChannelBlock, SimdExt, flatten, flatten_mut, prefetch, vectorized};
use crate::winograd::{OutputStrip, convolve};

impl Model<'_> {
    /// Computes the output of block `block_index` and updates its running statistics. `noise_keys` has one key
    /// per image.
    pub fn forward_block(&mut self, block_index: usize, noise_keys: &[RngKey]) {
        let (gemm_kernel, block, block_layout) =
            (self.gemm_kernel, &self.network.blocks[block_index], &self.layout.blocks[block_index]);
        let (map_layout, images_per_job) =
            (FeatureMapLayout::from_shape(block.feature_map), self.get_images_per_job(block.feature_map));
        let filters = block_layout.view_filters(&self.weights).pack_forward(gemm_kernel);
        let [bias, scale, shift, mean_estimate] =
            [&block_layout.bias, &block_layout.scale, &block_layout.shift, &block_layout.running_mean]
                .map(|range| &self.weights[range.clone()]);
        let (previous_outputs, next_outputs) = self.outputs.split_at_mut(block_index + 1);
        let (input, output) = (previous_outputs[block_index].view_input(gemm_kernel), &mut next_outputs[0]);

        let mut sums = vec![ChannelBlock::default(); self.image_count * 2 * map_layout.channel_block_count];
        let mut unpooled_maps = output.unpooled_maps.chunks_mut(images_per_job * map_layout.get_length());
        let jobs = output
            .maps
            .chunks_mut(images_per_job * output.map_layout.get_length())
            .zip(sums.chunks_mut(images_per_job * 2 * map_layout.channel_block_count));
        let jobs = Vec::from_iter(jobs.map(|(maps, sums)| (maps, unpooled_maps.next(), sums)));
        jobs.into_par_iter().enumerate().for_each(|(job_index, (maps, mut unpooled_maps, sums))| {
            let images = job_index * images_per_job..self.image_count.min((job_index + 1) * images_per_job);
            convolve(
                &filters,
                (map_layout.window.clone(), &map_layout.window),
                images,
                &input,
                &mut |strip| {
                    let image = strip.image % images_per_job;
                    let (map, sums) = (
                        &mut maps[image * output.map_layout.get_length()..],
                        &mut sums[image * 2 * map_layout.channel_block_count..],
                    );
                    let (activations, pooled_map) = match &mut unpooled_maps {
                        Some(unpooled_maps) => {
                            (&mut unpooled_maps[image * map_layout.get_length()..], Some(map))
                        }
                        None => (map, None),
                    };
                    vectorized!(gemm_kernel.arch, |simd| {
                        apply_bias_relu(simd, strip, [bias, mean_estimate], &map_layout, activations, sums);
                        if let Some(pooled_map) = pooled_map {
                            pool_and_mark_argmax(simd, strip, &map_layout, scale, activations, pooled_map);
                        }
                    })
                },
            );
        });

        let value_count = (self.image_count * map_layout.window.pixel_count()) as f64;
        (output.mean, output.variance) = (mean_estimate.to_vec(), mean_estimate.to_vec());
        let statistics = flatten_mut(&mut output.mean).iter_mut().zip(flatten_mut(&mut output.variance));
        for ((mean, variance), [sum, sum_of_squares]) in
            statistics.zip(reduce_image_sums(&sums, map_layout.channel_block_count))
        {
            *mean = (f64::from(*mean) + sum / value_count) as f32;
            *variance = (sum_of_squares / value_count - (sum / value_count).powi(2)).abs() as f32;
        }
        output.affine =
            ChannelAffine::from_batch_norm([scale, shift, &output.mean, &output.variance], |_| {
                block.noise.get_gain()
            });
        output.noise = NoiseMasks::new(
            gemm_kernel.arch,
            self.network,
            TensorSource::Block(block_index),
            Window::full(block.output),
            noise_keys,
        );

        let bessel_correction = value_count / (value_count - 1.0).max(1.0);
        for (running_range, values, factor) in [
            (&block_layout.running_mean, &output.mean, 1.0),
            (&block_layout.running_variance, &output.variance, bessel_correction),
        ] {
            for (running_statistic, &value) in
                flatten_mut(&mut self.weights[running_range.clone()]).iter_mut().zip(flatten(values))
            {
                *running_statistic = ((1.0 - NORM_MOMENTUM) * f64::from(*running_statistic)
                    + NORM_MOMENTUM * factor * f64::from(value)) as f32;
            }
        }
    }
}

/// Adds the bias to `strip`, applies ReLU and writes to `map`. Adds the deviations from `mean_estimate`, and
/// their squares, to `sums[2, channel block]`.
#[inline(always)]
fn apply_bias_relu<S: Simd>(
    simd: S,
    strip: &OutputStrip,
    [bias, mean_estimate]: [&[ChannelBlock]; 2],
    map_layout: &FeatureMapLayout,
    map: &mut [ChannelBlock],
    sums: &mut [ChannelBlock],
) {
    let prefetch_distance = map_layout.get_prefetch_distance();
    for (channel_block, vector_index) in iproduct!(strip.channel_blocks.clone(), 0..S::VECTORS_PER_BLOCK) {
        let (bias, mean_estimate) = (
            simd.get(&bias[channel_block], vector_index),
            simd.get(&mean_estimate[channel_block], vector_index),
        );
        let (mut sum, mut sum_of_squares) = (simd.splat(0.0), simd.splat(0.0));
        for row in strip.rows.clone() {
            for (out, value) in map[map_layout.get_row_range(row, channel_block)]
                .iter_mut()
                .zip(strip.get_row(row, channel_block))
            {
                let value = (simd.get(value, vector_index) + bias).relu();
                prefetch(out, prefetch_distance);
                *simd.get_mut(out, vector_index) = value;
                (sum, sum_of_squares) = (
                    sum + (value - mean_estimate),
                    (value - mean_estimate) * (value - mean_estimate) + sum_of_squares,
                );
            }
        }
        *simd.get_mut(&mut sums[channel_block], vector_index) += sum;
        *simd.get_mut(&mut sums[map_layout.channel_block_count + channel_block], vector_index) +=
            sum_of_squares;
    }
}

/// Max-pools the rows of `map` in `strip`, and sets the sign bit of the first selected value in each window.
#[inline(always)]
fn pool_and_mark_argmax<S: Simd>(
    simd: S,
    strip: &OutputStrip,
    map_layout: &FeatureMapLayout,
    scale: &[ChannelBlock],
    map: &mut [ChannelBlock],
    pooled_map: &mut [ChannelBlock],
) {
    let pooled_layout = map_layout.to_pooled();
    for (row, channel_block) in
        iproduct!(strip.rows.start / 2..strip.rows.end / 2, strip.channel_blocks.clone())
    {
        let (upper_rows, lower_rows) =
            map.split_at_mut(map_layout.get_row_range(2 * row + 1, channel_block).start);
        let (top, bottom) = (
            upper_rows[map_layout.get_row_range(2 * row, channel_block)].as_chunks_mut().0,
            lower_rows.as_chunks_mut().0,
        );
        for (out, [a, b], [c, d]) in
            izip!(&mut pooled_map[pooled_layout.get_row_range(row, channel_block)], top, bottom)
        {
            for vector_index in 0..S::VECTORS_PER_BLOCK {
                let selected_value =
                    max_pool([a, b, c, d], vector_index, simd.get(&scale[channel_block], vector_index));
                *simd.get_mut(out, vector_index) = selected_value;
                let mut pending_sign = simd.splat_bits(SIGN_BIT);
                for value in [&mut *a, b, c, d] {
                    let value = simd.get_mut(value, vector_index);
                    let remaining_sign = pending_sign.zero_unless_above((*value - selected_value).abs(), 0.0);
                    (*value, pending_sign) = (*value | (pending_sign ^ remaining_sign), remaining_sign);
                }
            }
        }
    }
}
