//! Generates a block's [`Noise`] for a window of its output and a batch of trials.

use itertools::iproduct;
use mcctl_model::{Dropout, Gaussian, ImageShape, Network, Noise, TensorSource, Window};
use mcctl_random::RngKey;
use pulp::Arch;

use crate::map_layout::FeatureMapLayout;
use crate::simd::{ChannelBlock, LANES, vectorized};
use crate::winograd::RowSegment;

const CHANNEL_BLOCKS_PER_WORD: usize = Dropout::CHANNELS_PER_WORD / LANES;
const WORDS_PER_CHANNEL_BLOCK: usize = LANES / Gaussian::CHANNELS_PER_WORD;

/// The multiplicative noise of one block.
pub enum NoiseMasks {
    Dropout(DropoutMasks),
    Gaussian(GaussianFactors),
}

/// Bit-packed dropout masks, which are applied inside the loops that read the feature map.
pub struct DropoutMasks {
    /// The layout of `words`, with one 64-channel word per element instead of one channel block.
    map_layout: FeatureMapLayout,
    words: Vec<u64>,
}

/// Gaussian noise factors. They are as large as the feature maps, so they are regenerated on each use.
pub struct GaussianFactors {
    shape: ImageShape,
    keys: Vec<RngKey>,
    factor_table: Box<[f32; Gaussian::LEVEL_COUNT]>,
}

impl NoiseMasks {
    /// Returns `None` if `source` has no noise.
    pub fn new(
        arch: Arch,
        network: &Network,
        source: TensorSource,
        window: Window,
        trial_keys: &[RngKey],
    ) -> Option<Self> {
        let TensorSource::Block(block) = source else { return None };
        let (shape, keys) = (network.get_shape(source), trial_keys.iter().map(|key| key.fold_in(block)));
        match network.get_noise(source) {
            Noise::None => None,
            Noise::Dropout(dropout) => {
                Some(Self::Dropout(DropoutMasks::new(arch, dropout, shape, window, keys.collect())))
            }
            Noise::Gaussian(gaussian) => Some(Self::Gaussian(GaussianFactors {
                shape,
                keys: keys.collect(),
                factor_table: gaussian.compute_factors().into(),
            })),
        }
    }

    /// Returns `None` for Gaussian noise.
    #[inline(always)]
    pub fn as_dropout(&self) -> Option<&DropoutMasks> {
        if let Self::Dropout(masks) = self { Some(masks) } else { None }
    }
}

impl DropoutMasks {
    fn new(arch: Arch, dropout: Dropout, shape: ImageShape, window: Window, keys: Vec<RngKey>) -> Self {
        let group_count = shape.channel_count.div_ceil(Dropout::CHANNELS_PER_WORD);
        let mut counters = Vec::with_capacity(window.pixel_count() * group_count);
        iproduct!(window.rows.clone(), 0..group_count, window.columns.clone()).for_each(
            |(row, group, column)| {
                counters.push(dropout.compute_counter(
                    row as usize * shape.width + column as usize,
                    group,
                    shape.channel_count,
                ));
            },
        );
        let mut words = vec![0; keys.len() * counters.len()];
        vectorized!(arch, |_simd| for (words, key) in words.chunks_exact_mut(counters.len()).zip(keys) {
            dropout.generate_mask(key, &counters, words);
        });
        Self { map_layout: FeatureMapLayout { window, channel_block_count: group_count }, words }
    }

    /// Iterates over each pixel's mask bits for one channel block of `segment`.
    #[inline(always)]
    pub fn iter_bits(&self, segment: &RowSegment, channel_block: usize) -> impl Iterator<Item = u16> {
        let words = &self.words[self.map_layout.get_segment_range(
            segment.image,
            segment,
            channel_block / CHANNEL_BLOCKS_PER_WORD,
        )];
        bytemuck::cast_slice(words)
            .iter()
            .map(move |masks: &[u16; CHANNEL_BLOCKS_PER_WORD]| masks[channel_block % CHANNEL_BLOCKS_PER_WORD])
    }
}

impl GaussianFactors {
    /// Multiplies `values[channel block, column]` by the factors of `segment`; channel blocks are `stride`
    /// apart. Not `vectorized`, because AVX-512 gathers take twice as long as scalar loads.
    pub fn apply(&self, segment: &RowSegment, values: &mut [ChannelBlock], stride: usize) {
        let (key, ImageShape { width, channel_count, .. }) = (self.keys[segment.image], self.shape);
        let factor_table = &*self.factor_table;
        for (channel_block, values) in segment.channel_blocks.clone().zip(values.chunks_mut(stride)) {
            for (column, value) in segment.columns.clone().zip(values) {
                let first_counter = Gaussian::compute_counter(
                    segment.row * width + column,
                    channel_block * WORDS_PER_CHANNEL_BLOCK,
                    channel_count,
                );
                for (group, counter) in value
                    .0
                    .as_chunks_mut::<{ Gaussian::CHANNELS_PER_WORD }>()
                    .0
                    .iter_mut()
                    .zip(first_counter..)
                {
                    let word = key.random_u64(counter);
                    *group = std::array::from_fn(|channel| {
                        group[channel] * factor_table[Gaussian::extract_level(word, channel)]
                    });
                }
            }
        }
    }
}
