//! Generates a block's keyed [`Noise`] on the device.

use anyhow::Result;
use itertools::iproduct;
use mcctl_model::{Dropout, Gaussian, ImageShape, Noise, Window};
use mcctl_random::{GAMMA, LAST_SHIFT, MIX_ROUNDS, RngKey};
use tch::{Kind, Tensor};

use crate::device_context::DeviceContext;
use crate::fast_paths::FastPath;
use crate::kernels::Mask;
use crate::tensors::{ImmutableTensor, slice_dimension};

/// Generates the masks for one window of one feature map. Dropout masks contain 0 and 1: the scale factor
/// of the kept units is folded into the next layer's weights.
pub struct MaskGenerator {
    context: DeviceContext,
    /// `None` for Gaussian noise.
    dropout: Option<Dropout>,
    /// `[1, row, column, channel group]`: the offset that is added to a key for each random word.
    offsets: ImmutableTensor,
    /// Maps parts of a random word to mask values: `[byte, bit]` for dropout, or an f32 factor per Gaussian
    /// level.
    lookup_table: ImmutableTensor,
    channel_count: usize,
}

impl MaskGenerator {
    /// Returns `None` if `noise` is [`Noise::None`].
    pub fn new(
        context: DeviceContext,
        noise: Noise,
        shape: ImageShape,
        window: &Window,
    ) -> Result<Option<Self>> {
        let (dropout, channels_per_word, lookup_table) = match noise {
            Noise::None => return Ok(None),
            Noise::Dropout(dropout) => {
                let bits = Vec::from_iter(iproduct!(0..=u8::MAX, 0..8).map(|(byte, bit)| byte >> bit & 1));
                (
                    Some(dropout),
                    Dropout::CHANNELS_PER_WORD,
                    context.upload_tensor(&bits, &[256, 8])?.f_to_kind(context.kind)?,
                )
            }
            Noise::Gaussian(gaussian) => (
                None,
                Gaussian::CHANNELS_PER_WORD,
                context.upload_tensor(&gaussian.compute_factors(), &[Gaussian::LEVEL_COUNT])?,
            ),
        };
        let (channel_count, group_count) =
            (shape.channel_count, shape.channel_count.div_ceil(channels_per_word));
        let word_positions = iproduct!(window.rows.clone(), window.columns.clone(), 0..group_count);
        let offsets = Vec::from_iter(word_positions.map(|(row, column, group)| {
            // Outside the feature map the input is 0, so the mask value is irrelevant.
            let pixel = (row * shape.width as isize + column).max(0) as usize;
            let counter = match dropout {
                Some(dropout) => dropout.compute_counter(pixel, group, channel_count),
                None => Gaussian::compute_counter(pixel, group, channel_count),
            };
            GAMMA.wrapping_mul(counter) as i64
        }));
        let offsets =
            context.upload_tensor(&offsets, &[1, window.rows.len(), window.columns.len(), group_count])?;
        Ok(Some(Self {
            context,
            dropout,
            offsets: offsets.into(),
            lookup_table: lookup_table.into(),
            channel_count,
        }))
    }

    /// Returns one mask per key, in the representation that the fused kernels read.
    pub fn generate_packed_mask(&self, keys: &Tensor) -> Result<Mask<'_>> {
        Ok(match self.dropout {
            Some(dropout) => Mask::DropoutBits(self.generate_keep_bits(dropout, keys)?),
            None => Mask::GaussianFactors {
                keys: keys.f_contiguous()?,
                offsets: &self.offsets,
                factor_table: &self.lookup_table,
            },
        })
    }

    /// Returns one mask per key, as `[key, row, column, channel]`.
    pub fn generate_dense_mask(&self, keys: &Tensor) -> Result<Tensor> {
        let (key_count, (_, height, width, _)) = (keys.numel(), self.offsets.size4()?);
        if let Some(launcher) = self.context.get_launcher(FastPath::Masks) {
            return launcher.expand_mask(
                &self.generate_packed_mask(keys)?,
                [key_count, height as usize, width as usize, self.channel_count],
            );
        }
        let (table_indices, lookup_table) = if let Some(dropout) = self.dropout {
            let bytes = self.generate_keep_bits(dropout, keys)?.f_view_dtype(Kind::Uint8)?;
            (
                slice_dimension(&bytes, 3, 0..self.channel_count.div_ceil(8))?.f_to_kind(Kind::Int)?,
                &*self.lookup_table,
            )
        } else {
            let halfwords = self.generate_random_words(keys, 0)?.f_view_dtype(Kind::Int16)?;
            let levels = halfwords.f_to_kind(Kind::Int)?.f_bitwise_and_(Gaussian::LEVEL_COUNT as i64 - 1)?;
            (levels, &self.lookup_table.f_to_kind(self.context.kind)?)
        };
        let mask = lookup_table.f_index_select(0, &table_indices.f_reshape([-1])?)?;
        slice_dimension(&mask.f_view([key_count as i64, height, width, -1])?, 3, 0..self.channel_count)
    }

    /// Returns bit-packed dropout masks, as `[key, row, column, channel group]`.
    fn generate_keep_bits(&self, dropout: Dropout, keys: &Tensor) -> Result<Tensor> {
        if let Some(launcher) = self.context.get_launcher(FastPath::Masks) {
            return launcher.generate_mask_words(dropout, keys, &self.offsets);
        }
        let mut keep_bits: Option<Tensor> = None;
        for (bit_index, is_set) in dropout.iterate_rate_bits() {
            let mut word = self.generate_random_words(keys, bit_index)?;
            keep_bits = Some(match keep_bits {
                None => word,
                Some(keep_bits) if is_set => word.f_bitwise_or_tensor_(&keep_bits)?,
                Some(keep_bits) => word.f_bitwise_and_tensor_(&keep_bits)?,
            });
        }
        Ok(keep_bits.unwrap_or_default())
    }

    /// Returns each key's random words, with `counter_offset` added to their counters.
    fn generate_random_words(&self, keys: &Tensor, counter_offset: u64) -> Result<Tensor> {
        mix_bits(
            keys.f_view([-1, 1, 1, 1])?
                .f_add_scalar(GAMMA.wrapping_mul(counter_offset) as i64)?
                .f_add(&self.offsets)?,
        )
    }
}

/// Derives and uploads the noise key of each block and example, as `[block, example]`.
pub fn upload_block_keys(
    context: DeviceContext,
    block_count: usize,
    example_keys: &[RngKey],
) -> Result<Tensor> {
    let keys = Vec::from_iter(
        iproduct!(0..block_count, example_keys).map(|(block, key)| key.fold_in(block).0 as i64),
    );
    context.upload_tensor(&keys, &[block_count, example_keys.len()])
}

/// The SplitMix64 finalizer, applied elementwise.
fn mix_bits(mut word: Tensor) -> Result<Tensor> {
    // libtorch's right shift is arithmetic, so the AND clears the sign extension.
    let apply_xor_shift = |word: &mut Tensor, shift: u32| {
        let mut shifted = word.f_bitwise_right_shift_tensor_scalar(i64::from(shift))?;
        word.f_bitwise_xor_tensor_(&shifted.f_bitwise_and_((u64::MAX >> shift) as i64)?)
    };
    for (shift, factor) in MIX_ROUNDS {
        word = apply_xor_shift(&mut word, shift)?.f_mul_scalar_(factor as i64)?;
    }
    Ok(apply_xor_shift(&mut word, LAST_SHIFT)?)
}
