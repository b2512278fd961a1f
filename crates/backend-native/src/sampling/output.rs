//! Converts forward pass results to the arrays that a sampler returns.

use anyhow::Result;
use mcctl_backend_api::TrialBatch;
use ndarray::Array3;

use crate::simd::{ChannelBlock, count_channel_blocks, flatten};

/// Concatenates chunks with layout `[row, pixel, channel block]` into `[stimulus, trial, unit]`.
pub fn concatenate_by_stimulus<'a>(
    chunks: impl Iterator<Item = &'a [ChannelBlock]> + Clone,
    channel_count: usize,
    trials: &TrialBatch,
) -> Result<Array3<f32>> {
    let pixel_count =
        chunks.clone().map(<[ChannelBlock]>::len).sum::<usize>() / count_channel_blocks(channel_count);
    let mut values = Vec::with_capacity(pixel_count * channel_count);
    for pixel in chunks.flat_map(|chunk| chunk.chunks(count_channel_blocks(channel_count))) {
        values.extend_from_slice(&flatten(pixel)[..channel_count]);
    }
    let unit_count =
        values.len().checked_div(trials.noise_keys.len() * trials.trial_range.len()).unwrap_or(channel_count);
    Ok(Array3::from_shape_vec((trials.noise_keys.len(), trials.trial_range.len(), unit_count), values)?)
}
