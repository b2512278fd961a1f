//! Size limits on data sets and stimulus sets.

use anyhow::{Result, ensure};
use mcctl_spec::ImageShape;

/// A data set is loaded into memory on the submitting machine and on each worker.
pub const MAX_DATASET_BYTES: u64 = 4 << 30;
/// The maximum width or height of a data set image, in pixels.
const MAX_SIDE_LENGTH: usize = 1024;
const MAX_STIMULUS_COUNT: usize = 1_000_000;

/// Checks the image `name` against [`MAX_SIDE_LENGTH`].
pub fn check_side_lengths(name: &str, width: usize, height: usize) -> Result<()> {
    ensure!(
        width.max(height) <= MAX_SIDE_LENGTH,
        "{name} is {width}x{height}, but the limit is {MAX_SIDE_LENGTH} pixels per side; \
         downscale the images"
    );
    Ok(())
}

/// Checks the total size of `image_count` images of `shape` at `bytes_per_value` against [`MAX_DATASET_BYTES`].
pub fn check_total_bytes(image_count: usize, shape: ImageShape, bytes_per_value: usize) -> Result<()> {
    ensure!(
        image_count.saturating_mul(shape.value_count() * bytes_per_value) as u64 <= MAX_DATASET_BYTES,
        "{image_count} images of {shape} exceed the size limit of 4 GiB"
    );
    Ok(())
}

/// Like [`check_total_bytes`], and also limits the number of stimuli.
pub fn check_stimulus_set_size(
    stimulus_count: usize,
    shape: ImageShape,
    bytes_per_value: usize,
) -> Result<()> {
    ensure!(
        stimulus_count <= MAX_STIMULUS_COUNT,
        "{stimulus_count} stimuli exceed the limit of {MAX_STIMULUS_COUNT}"
    );
    check_total_bytes(stimulus_count, shape, bytes_per_value)
}
