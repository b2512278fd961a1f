//! The shuffle test: the last max pool and the head, with each unit's trials permuted independently.

use std::array;
use std::ops::Range;

use anyhow::{Result, ensure};
use itertools::iproduct;
use mcctl_backend_api::memory::BAND_ALIGNMENT;
use mcctl_backend_api::{ShuffledLogits, Shuffler, TrialBatch, TrialPermutations};
use mcctl_model::{RegionPlan, Window};
use ndarray::{ArrayView2, s};

use super::output::concatenate_by_stimulus;
use super::pass::{PassOutput, PassRunner, PassTarget};
use super::sampler::NativeSampler;
use crate::buffer::ScratchBuffer;
use crate::feature_maps::{LayerInput, max_pool};
use crate::map_layout::FeatureMapLayout;
use crate::simd::{ChannelBlock, LANES, SimdExt, count_channel_blocks, vectorized};
use crate::winograd::TILE_SIZE;

const _: () = assert!(BAND_ALIGNMENT == TILE_SIZE);

/// The native [`Shuffler`].
pub struct NativeShuffler<'a> {
    sampler: &'a NativeSampler,
    permutations: PermutationSource,
    trial_count: usize,
    /// The number of rows of the last feature map that are stored at a time.
    band_height: usize,
}

enum PermutationSource {
    /// Precomputed, with layout `[pixel, channel block, trial]`.
    Table(Vec<[u16; LANES]>),
    /// Generated on each use.
    Keyed(TrialPermutations),
}

/// A range of rows of the last feature map, for all trials.
struct Band {
    map_layout: FeatureMapLayout,
    /// One chunk per forward pass, with layout `[unit, trial]`.
    pass_chunks: Vec<ScratchBuffer>,
}

impl<'a> NativeShuffler<'a> {
    /// Copies `permutations[trial, unit]` into a table. The last feature map is stored in full.
    pub fn new(sampler: &'a NativeSampler, permutations: ArrayView2<i16>) -> Self {
        let (map_shape, trial_count) = (sampler.network.last_block().feature_map, permutations.nrows());
        let mut table = vec![
            [0; LANES];
            map_shape.height
                * map_shape.width
                * count_channel_blocks(map_shape.channel_count)
                * trial_count
        ];
        for (unit, permutation) in permutations.columns().into_iter().enumerate() {
            let (pixel, channel) = (unit / map_shape.channel_count, unit % map_shape.channel_count);
            let unit_table = &mut table
                [(pixel * count_channel_blocks(map_shape.channel_count) + channel / LANES) * trial_count..];
            unit_table
                .iter_mut()
                .zip(permutation)
                .for_each(|(entry, &trial)| entry[channel % LANES] = trial as u16);
        }
        Self {
            sampler,
            permutations: PermutationSource::Table(table),
            trial_count,
            band_height: map_shape.height,
        }
    }

    /// Stores `band_height` rows at a time, rounded up to a multiple of [`TILE_SIZE`].
    pub fn with_bands(
        sampler: &'a NativeSampler,
        permutations: TrialPermutations,
        band_height: usize,
    ) -> Self {
        let band_height = band_height.max(1).next_multiple_of(TILE_SIZE);
        Self {
            sampler,
            permutations: PermutationSource::Keyed(permutations),
            trial_count: permutations.trial_count,
            band_height,
        }
    }

    /// Returns the intact, shuffled and shuffled-after-pool logits of one stimulus.
    fn compute_stimulus_logits(&self, trials: &TrialBatch) -> [Vec<ChannelBlock>; 3] {
        let mut logits = array::from_fn(|_| self.sampler.head_bias.repeat(self.trial_count));
        for start_row in (0..2 * self.sampler.network.last_block().output.height).step_by(self.band_height) {
            self.accumulate_band(trials, start_row..start_row + self.band_height, &mut logits);
        }
        logits
    }

    /// Adds the contribution of `rows` of the last feature map to `logits`. The summation order is
    /// independent of the band height.
    fn accumulate_band(&self, trials: &TrialBatch, rows: Range<usize>, logits: &mut [Vec<ChannelBlock>; 3]) {
        let (sampler, block) = (self.sampler, self.sampler.network.last_block());
        let (arch, channel_block_count) =
            (sampler.gemm_kernel.arch, count_channel_blocks(block.feature_map.channel_count));
        let plan = RegionPlan::from_last_block_rows(&sampler.network, rows, TILE_SIZE);
        let map_layout = FeatureMapLayout {
            window: plan.regions[sampler.layers.len() - 1].output_window.clone(),
            channel_block_count,
        };
        let (pooled_window, runner) = (
            map_layout.window.to_pooled(),
            PassRunner::new(sampler, PassTarget::LastFeatureMap, plan, trials),
        );
        let band = Band { map_layout, pass_chunks: runner.run_passes(transpose_trials) };
        let noise = sampler.generate_head_noise(pooled_window.clone(), runner.noise_keys());
        let mut outputs = array::from_fn(|_| ScratchBuffer::new(self.trial_count * channel_block_count));
        for (row, column) in iproduct!(pooled_window.rows, pooled_window.columns) {
            let window = Window { rows: row..row + 1, columns: column..column + 1 };
            let (row, column) = (row as usize, column as usize);
            (0..channel_block_count).for_each(|channel_block| {
                self.pool_channel_block(&band, (row, column, channel_block), &mut outputs)
            });
            let (map_layout, affine) =
                (&FeatureMapLayout { window, channel_block_count }, &sampler.affines[sampler.layers.len()]);
            for (maps, logits) in outputs.iter().zip(&mut *logits) {
                let input = LayerInput {
                    arch,
                    map_layout,
                    maps,
                    first_image_index: 0,
                    repeat_count: 1,
                    affine,
                    noise: noise.as_ref(),
                };
                sampler.accumulate_logits(&input, (row, column), logits);
            }
        }
    }

    /// Writes one channel block of one pooled pixel to each of the three `outputs[trial, channel block]`.
    fn pool_channel_block(
        &self,
        Band { map_layout, pass_chunks: chunks }: &Band,
        (row, column, channel_block): (usize, usize, usize),
        outputs: &mut [ScratchBuffer; 3],
    ) {
        let (block, trial_count) = (self.sampler.network.last_block(), self.trial_count);
        let scale = &self.sampler.layers[self.sampler.layers.len() - 1].scale[channel_block];
        let [mut intact, mut shuffled] =
            [4, 4].map(|window_size| ScratchBuffer::new(window_size * trial_count));
        for (window_index, (intact, shuffled)) in
            intact.chunks_mut(trial_count).zip(shuffled.chunks_mut(trial_count)).enumerate()
        {
            let (row, column) = (2 * row + window_index / 2, 2 * column + window_index % 2);
            let (unit, mut offset) = (
                map_layout.get_row_range(row - map_layout.window.rows.start as usize, channel_block).start
                    + column,
                0,
            );
            for chunk in chunks {
                let chunk_trial_count = chunk.len() / map_layout.get_length();
                intact[offset..offset + chunk_trial_count]
                    .copy_from_slice(&chunk[unit * chunk_trial_count..][..chunk_trial_count]);
                offset += chunk_trial_count;
            }
            self.permute_trials(row * block.feature_map.width + column, channel_block, intact, shuffled);
        }
        for window_values in [&mut intact, &mut shuffled] {
            vectorized!(self.sampler.gemm_kernel.arch, |simd| for (trial, vector_index) in
                iproduct!(0..trial_count, 0..simd.count_vectors())
            {
                let window = [
                    &window_values[trial],
                    &window_values[trial_count + trial],
                    &window_values[2 * trial_count + trial],
                    &window_values[3 * trial_count + trial],
                ];
                *simd.get_mut(&mut window_values[trial], vector_index) =
                    max_pool(window, vector_index, simd.get(scale, vector_index));
            });
        }
        let (intact, shuffled_after_pool) = intact.split_at_mut(trial_count);
        self.permute_trials(
            row * block.output.width + column,
            channel_block,
            intact,
            &mut shuffled_after_pool[..trial_count],
        );
        for (output, pooled) in outputs.iter_mut().zip([&*intact, &shuffled, shuffled_after_pool]) {
            output[channel_block..]
                .iter_mut()
                .step_by(map_layout.channel_block_count)
                .zip(pooled)
                .for_each(|(out, pooled)| *out = *pooled);
        }
    }

    fn permute_trials(
        &self,
        pixel: usize,
        channel_block: usize,
        values: &[ChannelBlock],
        out: &mut [ChannelBlock],
    ) {
        let channel_count = self.sampler.network.last_block().feature_map.channel_count;
        match &self.permutations {
            PermutationSource::Table(table) => {
                for (out, permutation) in out.iter_mut().zip(
                    &table
                        [(pixel * count_channel_blocks(channel_count) + channel_block) * self.trial_count..],
                ) {
                    for lane in 0..LANES {
                        out.0[lane] = values[usize::from(permutation[lane])].0[lane];
                    }
                }
            }
            PermutationSource::Keyed(permutations) => {
                // Padding lanes have no permutation, and their weights in the dense layer are 0.
                out.fill(values[0]);
                let mut permutation = vec![0; self.trial_count];
                for (lane, channel) in (channel_block * LANES..channel_count).take(LANES).enumerate() {
                    permutations.generate_permutation(pixel * channel_count + channel, &mut permutation);
                    out.iter_mut()
                        .zip(&permutation)
                        .for_each(|(out, &trial)| out.0[lane] = values[trial as usize].0[lane]);
                }
            }
        }
    }
}

/// Returns a pass's feature maps with the trial axis innermost.
fn transpose_trials(PassOutput { noise_keys: keys, last_input, .. }: PassOutput) -> ScratchBuffer {
    let (map_length, row_count) = (last_input.map_layout.get_length(), keys.len());
    let maps = Vec::from_iter((0..row_count).map(|row| {
        &last_input.maps[(last_input.first_image_index + row) / last_input.repeat_count * map_length..]
            [..map_length]
    }));
    let mut transposed_maps = ScratchBuffer::new(map_length * row_count);
    for (unit, trial_values) in transposed_maps.chunks_mut(row_count).enumerate() {
        trial_values.iter_mut().zip(&maps).for_each(|(trial_value, map)| *trial_value = map[unit]);
    }
    transposed_maps
}

impl Shuffler for NativeShuffler<'_> {
    fn sample_logits(&self, trials: &TrialBatch) -> Result<ShuffledLogits> {
        ensure!(
            trials.trial_range.len() == self.trial_count,
            "the permutations are for {} trials, but the batch has {}",
            self.trial_count,
            trials.trial_range.len()
        );
        let stimulus_logits = Vec::from_iter((0..trials.noise_keys.len()).map(|stimulus_index| {
            let images = trials.images.slice(s![stimulus_index..=stimulus_index, .., .., ..]);
            self.compute_stimulus_logits(&TrialBatch {
                images,
                noise_keys: &trials.noise_keys[stimulus_index..=stimulus_index],
                trial_range: trials.trial_range.clone(),
            })
        }));
        let concatenate_logits = |output_index: usize| {
            concatenate_by_stimulus(
                stimulus_logits.iter().map(|logits| &logits[output_index][..]),
                self.sampler.network.class_count,
                trials,
            )
        };
        Ok(ShuffledLogits {
            intact: concatenate_logits(0)?,
            shuffled: concatenate_logits(1)?,
            shuffled_after_pool: concatenate_logits(2)?,
        })
    }
}
