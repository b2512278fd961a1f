//! The feature maps that are stored between convolutions.
//!
//! A block stores its ReLU output, after the max pool if it has one. Batch norm and noise are applied when
//! the next block reads it. Pooling can precede batch norm because batch norm is monotonic in each channel:
//! where its scale is negative, the pool selects the minimum.

use itertools::izip;
use mcctl_model::NORM_EPSILON;
use pulp::{Arch, Simd};

use crate::map_layout::FeatureMapLayout;
use crate::noise::NoiseMasks;
use crate::simd::{ChannelBlock, SimdExt, Vector, flatten, flatten_mut, prefetch, vectorized};
use crate::winograd::{RowSegment, RowSource};

/// The sign bit of an `f32`.
pub const SIGN_BIT: u32 = 1 << 31;

/// The per-channel transform `scale * value + shift`.
pub struct ChannelAffine {
    pub scale: Vec<ChannelBlock>,
    pub shift: Vec<ChannelBlock>,
}

/// A view of stored feature maps that applies batch norm and noise on read.
#[derive(Clone, Copy)]
pub struct LayerInput<'a> {
    pub arch: Arch,
    pub map_layout: &'a FeatureMapLayout,
    pub maps: &'a [ChannelBlock],
    /// Image `i` reads map `(first_image_index + i) / repeat_count`, so that a stimulus's trials can share one map.
    pub first_image_index: usize,
    pub repeat_count: usize,
    pub affine: &'a ChannelAffine,
    pub noise: Option<&'a NoiseMasks>,
}

impl ChannelAffine {
    /// Returns the transform with a scale of 1 and a shift of 0.
    pub fn identity(channel_block_count: usize) -> Self {
        Self {
            scale: vec![ChannelBlock([1.0; _]); channel_block_count],
            shift: vec![ChannelBlock::default(); channel_block_count],
        }
    }

    /// Returns batch norm followed by multiplication by `gain(channel)`.
    pub fn from_batch_norm(
        [scale, shift, mean, variance]: [&[ChannelBlock]; 4],
        gain: impl Fn(usize) -> f64,
    ) -> Self {
        let mut affine = Self::identity(scale.len());
        for (channel, scale_and_shift) in
            flatten_mut(&mut affine.scale).iter_mut().zip(flatten_mut(&mut affine.shift)).enumerate()
        {
            let [scale, shift, mean, variance] =
                [scale, shift, mean, variance].map(|parameter| f64::from(flatten(parameter)[channel]));
            let scale = scale / (variance + NORM_EPSILON).sqrt();
            (*scale_and_shift.0, *scale_and_shift.1) =
                ((gain(channel) * scale) as f32, (gain(channel) * (shift - scale * mean)) as f32);
        }
        affine
    }
}

impl RowSource for LayerInput<'_> {
    fn read_segment(&self, segment: &RowSegment, out: &mut [ChannelBlock], stride: usize) {
        vectorized!(self.arch, |simd| self.read_segment_simd(simd, segment, out, stride));
        if let Some(NoiseMasks::Gaussian(factors)) = self.noise {
            factors.apply(segment, out, stride);
        }
    }
}

impl LayerInput<'_> {
    #[inline(always)]
    fn read_segment_simd<S: Simd>(
        &self,
        simd: S,
        segment: &RowSegment,
        out: &mut [ChannelBlock],
        stride: usize,
    ) {
        let (map_index, prefetch_distance) = (
            (self.first_image_index + segment.image) / self.repeat_count,
            self.map_layout.get_prefetch_distance(),
        );
        let dropout_masks = self.noise.and_then(NoiseMasks::as_dropout);
        for (channel_block, out) in segment.channel_blocks.clone().zip(out.chunks_mut(stride)) {
            let values = &self.maps[self.map_layout.get_segment_range(map_index, segment, channel_block)];
            for vector_index in 0..S::VECTORS_PER_BLOCK {
                let (scale, shift) = (
                    simd.get(&self.affine.scale[channel_block], vector_index),
                    simd.get(&self.affine.shift[channel_block], vector_index),
                );
                if let Some(dropout_masks) = dropout_masks {
                    for (out, value, mask_bits) in
                        izip!(&mut *out, values, dropout_masks.iter_bits(segment, channel_block))
                    {
                        prefetch(value, prefetch_distance);
                        *simd.get_mut(out, vector_index) = simd
                            .get(value, vector_index)
                            .mul_add(scale, shift)
                            .apply_mask(mask_bits, vector_index);
                    }
                } else {
                    for (out, value) in out.iter_mut().zip(values) {
                        *simd.get_mut(out, vector_index) =
                            simd.get(value, vector_index).mul_add(scale, shift);
                    }
                }
            }
        }
    }
}

/// Returns vector `vector_index` of the window's maximum, or of its minimum where `scale` is negative.
#[inline(always)]
pub fn max_pool<S: Simd>(
    [a, b, c, d]: [&ChannelBlock; 4],
    vector_index: usize,
    scale: Vector<S>,
) -> Vector<S> {
    let (simd, sign) = (scale.1, scale & scale.1.splat_bits(SIGN_BIT));
    let (a, b, c, d) = (
        simd.get(a, vector_index),
        simd.get(b, vector_index),
        simd.get(c, vector_index),
        simd.get(d, vector_index),
    );
    (a ^ sign).max(b ^ sign).max((c ^ sign).max(d ^ sign)) ^ sign
}

/// Iterates over the 2x2 pooling windows of two adjacent rows.
#[inline(always)]
pub fn iter_pool_windows<'a>(
    top: &'a [ChannelBlock],
    bottom: &'a [ChannelBlock],
) -> impl Iterator<Item = [&'a ChannelBlock; 4]> {
    top.as_chunks().0.iter().zip(bottom.as_chunks().0).map(|([a, b], [c, d])| [a, b, c, d])
}
