//! The inference forward pass, in batches of a few dozen trials. The *stem*, the blocks before the first
//! noise, is computed once per stimulus.

use std::ops::Range;

use itertools::{iproduct, izip};
use mcctl_backend_api::{TrialBatch, split_range_evenly};
use mcctl_model::{RegionPlan, Window};
use mcctl_random::RngKey;
use pulp::Simd;
use rayon::prelude::*;

use super::sampler::{ConvLayer, NativeSampler};
use crate::buffer::ScratchBuffer;
use crate::feature_maps::{LayerInput, iter_pool_windows, max_pool};
use crate::map_layout::FeatureMapLayout;
use crate::noise::NoiseMasks;
use crate::simd::{ChannelBlock, SimdExt, flatten_mut, vectorized};
use crate::winograd::{OutputStrip, RowSegment, RowSource, TAP_COUNT, TILE_SIZE, convolve};

/// The output that a forward pass must compute.
#[derive(Clone, Copy, PartialEq)]
pub enum PassTarget {
    /// Only the neurons that the plan records.
    RecordedResponses,
    /// The last block's pooled feature map.
    PooledOutput,
    /// The last block's feature map before pooling.
    LastFeatureMap,
}

/// Runs the forward passes of one sampler call. A *row* is one trial of one stimulus, in stimulus-major
/// order.
pub struct PassRunner<'a> {
    sampler: &'a NativeSampler,
    target: PassTarget,
    plan: RegionPlan,
    noise_keys: Vec<RngKey>,
    stem_block_count: usize,
    /// The stem's output for each stimulus.
    stem: Activations,
    repeat_count: usize,
}

/// The output of the blocks computed so far.
struct Activations {
    map_layout: FeatureMapLayout,
    maps: ScratchBuffer,
    /// For each block, the recorded responses with layout `[row, column, channel block]`.
    recorded_responses: Vec<Vec<ChannelBlock>>,
}

/// The result of one forward pass over a range of rows.
pub struct PassOutput<'a> {
    pub noise_keys: &'a [RngKey],
    pub last_input: LayerInput<'a>,
    pub recorded_responses: Vec<Vec<ChannelBlock>>,
}

impl<'a> PassRunner<'a> {
    /// Derives the noise keys of `trials` and computes each stimulus's stem.
    pub fn new(
        sampler: &'a NativeSampler,
        target: PassTarget,
        plan: RegionPlan,
        trials: &TrialBatch,
    ) -> Self {
        let network = &sampler.network;
        let map_layout = FeatureMapLayout::from_shape(network.input);
        let mut maps = ScratchBuffer::zeroed(trials.noise_keys.len() * map_layout.get_length());
        for ((image, row, column, channel), &value) in trials.images.indexed_iter() {
            flatten_mut(&mut maps)
                [map_layout.get_value_offset(image * network.input.height + row, column, channel)] = value;
        }
        let rows = iproduct!(0..trials.noise_keys.len(), trials.trial_range.clone());
        let mut runner = Self {
            sampler,
            target,
            plan,
            noise_keys: rows.map(|(stimulus, trial)| trials.get_noise_key(stimulus, trial)).collect(),
            stem_block_count: network.count_deterministic_blocks(),
            stem: Activations { map_layout, maps, recorded_responses: Vec::new() },
            repeat_count: 1,
        };
        // With one trial per stimulus nothing is shared, and a precomputed stem would be evicted from the
        // cache.
        if trials.trial_range.len() == 1 {
            runner.stem_block_count = 0;
        }
        for block_index in 0..runner.stem_block_count {
            let mut activations = runner.forward_block(
                block_index,
                runner.view_input(block_index, &runner.stem),
                trials.noise_keys,
            );
            activations.recorded_responses.splice(..0, runner.stem.recorded_responses.drain(..));
            runner.stem = activations;
        }
        Self { repeat_count: trials.trial_range.len(), ..runner }
    }

    /// Runs the passes in parallel and returns the result of `finalize` for each, in row order.
    pub fn run_passes<T: Send>(&self, finalize: impl Fn(PassOutput) -> T + Sync) -> Vec<T> {
        let row_ranges = Vec::from_iter(split_range_evenly(self.noise_keys.len(), self.get_rows_per_pass()));
        row_ranges.into_par_iter().with_max_len(1).map(|rows| self.run_pass(rows, &finalize)).collect()
    }

    /// Returns the noise key of each row.
    pub fn noise_keys(&self) -> &[RngKey] {
        &self.noise_keys
    }

    /// Returns enough rows to fill every layer's GEMM, limited by the feature map size.
    fn get_rows_per_pass(&self) -> usize {
        const MAX_PASS_LENGTH: usize = 1 << 17;
        let (mut row_count, mut max_map_length) = (8, 1);
        for (block, layer, region) in
            izip!(&self.sampler.network.blocks, &self.sampler.layers, &self.plan.regions)
                .skip(self.stem_block_count)
        {
            let tile_count = region.output_window.rows.len().div_ceil(TILE_SIZE)
                * region.output_window.columns.len().div_ceil(TILE_SIZE);
            let stored_pixel_count = if block.has_pooling {
                region.output_window.to_pooled().pixel_count()
            } else {
                region.output_window.pixel_count()
            };
            row_count = row_count.max(layer.filters.get_rows_per_gemm().div_ceil(tile_count));
            max_map_length = max_map_length.max(stored_pixel_count * layer.bias.len());
        }
        row_count.min(MAX_PASS_LENGTH / max_map_length)
    }

    fn run_pass<T>(&self, rows: Range<usize>, finalize: impl Fn(PassOutput) -> T) -> T {
        let (noise_keys, block_count) = (&self.noise_keys[rows.clone()], self.sampler.layers.len());
        let stem = LayerInput {
            first_image_index: rows.start,
            repeat_count: self.repeat_count,
            ..self.view_input(self.stem_block_count, &self.stem)
        };
        let mut recorded_responses =
            Vec::from_iter(self.stem.recorded_responses.iter().map(|stem_responses| {
                let row_length = stem_responses.len() * self.repeat_count / self.noise_keys.len();
                let get_row_responses =
                    |row: usize| &stem_responses[row / self.repeat_count * row_length..][..row_length];
                Vec::from_iter(rows.clone().flat_map(get_row_responses).copied())
            }));
        let mut activations = None;
        for block_index in self.stem_block_count..block_count {
            let mut next_activations = self.forward_block(
                block_index,
                activations.as_ref().map_or(stem, |activations| self.view_input(block_index, activations)),
                noise_keys,
            );
            recorded_responses.append(&mut next_activations.recorded_responses);
            activations = Some(next_activations);
        }
        finalize(PassOutput {
            noise_keys,
            last_input: activations
                .as_ref()
                .map_or(stem, |activations| self.view_input(block_count, activations)),
            recorded_responses,
        })
    }

    fn view_input<'b>(
        &'b self,
        block_index: usize,
        Activations { map_layout, maps, .. }: &'b Activations,
    ) -> LayerInput<'b> {
        let (arch, affine) = (self.sampler.gemm_kernel.arch, &self.sampler.affines[block_index]);
        LayerInput { arch, map_layout, maps, first_image_index: 0, repeat_count: 1, affine, noise: None }
    }

    fn forward_block(&self, block_index: usize, input: LayerInput, noise_keys: &[RngKey]) -> Activations {
        let NativeSampler { gemm_kernel, network, layers, .. } = self.sampler;
        let (block, layer, region) =
            (&network.blocks[block_index], &layers[block_index], &self.plan.regions[block_index]);
        let valid_window = region.input_window.clip_to(network.get_shape(block.input));
        let noise = NoiseMasks::new(gemm_kernel.arch, network, block.input, valid_window.clone(), noise_keys);
        let input = LayerInput { noise: noise.as_ref(), ..input };
        let recorded_responses = Vec::from_iter(
            region
                .recorded_window
                .iter()
                .map(|window| self.compute_responses(block_index, window, &input, noise_keys.len())),
        );

        let is_last_block = block_index + 1 == layers.len();
        let map_layout =
            FeatureMapLayout { window: region.output_window.clone(), channel_block_count: layer.bias.len() };
        if is_last_block && self.target == PassTarget::RecordedResponses {
            return Activations { map_layout, maps: ScratchBuffer::new(0), recorded_responses };
        }
        let has_pooling = block.has_pooling && !(is_last_block && self.target == PassTarget::LastFeatureMap);
        let map_layout = if has_pooling { map_layout.to_pooled() } else { map_layout };
        let mut maps = ScratchBuffer::new(noise_keys.len() * map_layout.get_length());
        convolve(
            &layer.filters,
            (valid_window, &region.output_window),
            0..noise_keys.len(),
            &input,
            &mut |strip| {
                let map = &mut maps[strip.image * map_layout.get_length()..];
                vectorized!(gemm_kernel.arch, |simd| apply_bias_relu(
                    simd,
                    strip,
                    layer,
                    has_pooling,
                    &map_layout,
                    map
                ))
            },
        );
        Activations { map_layout, maps, recorded_responses }
    }

    /// Computes the responses in a one-row `window` by direct convolution, with layout `[row, column, channel
    /// block]`.
    fn compute_responses(
        &self,
        block_index: usize,
        window: &Window,
        input: &LayerInput,
        row_count: usize,
    ) -> Vec<ChannelBlock> {
        let (layer, map_shape, channel_block_count) = (
            &self.sampler.layers[block_index],
            self.sampler.network.blocks[block_index].feature_map,
            input.map_layout.channel_block_count,
        );
        let get_neighborhood = |center: usize, size: usize| center.saturating_sub(1)..size.min(center + 2);
        let (center_row, position_count) = (window.rows.start as usize, row_count * window.columns.len());
        let mut patches = ScratchBuffer::zeroed(position_count * TAP_COUNT * channel_block_count);
        let positions = iproduct!(0..row_count, window.columns.start as usize..window.columns.end as usize);
        for (patch, (image, column)) in patches.chunks_mut(TAP_COUNT * channel_block_count).zip(positions) {
            let columns = get_neighborhood(column, map_shape.width);
            for row in get_neighborhood(center_row, map_shape.height) {
                let start = (row + 1 - center_row) * 3 * channel_block_count + columns.start + 1 - column;
                input.read_segment(
                    &RowSegment {
                        image,
                        row,
                        columns: columns.clone(),
                        channel_blocks: 0..channel_block_count,
                    },
                    &mut patch[start..],
                    3,
                );
            }
        }
        let mut responses = layer.bias.repeat(position_count);
        self.sampler.get_direct_filters(block_index).multiply_accumulate(&patches, &mut responses);
        flatten_mut(&mut responses)
            .iter_mut()
            .for_each(|value| *value = if *value <= 0.0 { 0.0 } else { *value });
        responses
    }
}

/// Adds the bias to `strip`, applies ReLU and, if `has_pooling`, the max pool, and writes to `map`.
#[inline(always)]
fn apply_bias_relu<S: Simd>(
    simd: S,
    strip: &OutputStrip,
    layer: &ConvLayer,
    has_pooling: bool,
    map_layout: &FeatureMapLayout,
    map: &mut [ChannelBlock],
) {
    for (channel_block, vector_index) in iproduct!(strip.channel_blocks.clone(), 0..S::VECTORS_PER_BLOCK) {
        let (bias, scale) = (
            simd.get(&layer.bias[channel_block], vector_index),
            simd.get(&layer.scale[channel_block], vector_index),
        );
        if has_pooling {
            for row in strip.rows.start / 2..strip.rows.end / 2 {
                let windows = iter_pool_windows(
                    strip.get_row(2 * row, channel_block),
                    strip.get_row(2 * row + 1, channel_block),
                );
                for (out, window) in map[map_layout.get_row_range(row, channel_block)].iter_mut().zip(windows)
                {
                    *simd.get_mut(out, vector_index) = (max_pool(window, vector_index, scale) + bias).relu();
                }
            }
        } else {
            for row in strip.rows.clone() {
                for (out, value) in map[map_layout.get_row_range(row, channel_block)]
                    .iter_mut()
                    .zip(strip.get_row(row, channel_block))
                {
                    *simd.get_mut(out, vector_index) = (simd.get(value, vector_index) + bias).relu();
                }
            }
        }
    }
}

impl NativeSampler {
    /// Returns the logits with layout `[row, class block]`.
    pub(super) fn compute_logits(&self, pass: &PassOutput) -> Vec<ChannelBlock> {
        let noise = self.generate_head_noise(pass.last_input.map_layout.window.clone(), pass.noise_keys);
        let mut logits = self.head_bias.repeat(pass.noise_keys.len());
        let Window { rows, columns } = &pass.last_input.map_layout.window;
        for pixel in iproduct!(0..rows.len(), 0..columns.len()) {
            self.accumulate_logits(
                &LayerInput { noise: noise.as_ref(), ..pass.last_input },
                pixel,
                &mut logits,
            );
        }
        logits
    }

    pub(super) fn generate_head_noise(&self, window: Window, noise_keys: &[RngKey]) -> Option<NoiseMasks> {
        NoiseMasks::new(self.gemm_kernel.arch, &self.network, self.network.head.input, window, noise_keys)
    }

    /// Adds the contribution of one pixel of the last block's output to `logits`.
    pub(super) fn accumulate_logits(
        &self,
        input: &LayerInput,
        (row, column): (usize, usize),
        logits: &mut [ChannelBlock],
    ) {
        let channel_block_count = input.map_layout.channel_block_count;
        let mut features = ScratchBuffer::new(logits.len() / self.head_bias.len() * channel_block_count);
        for (image, out) in features.chunks_mut(channel_block_count).enumerate() {
            input.read_segment(
                &RowSegment {
                    image,
                    row,
                    columns: column..column + 1,
                    channel_blocks: 0..channel_block_count,
                },
                out,
                1,
            );
        }
        self.head_matrices[row * self.network.last_block().output.width + column]
            .multiply_accumulate(&features, logits);
    }
}
