//! Size and memory limits, checked before a recording is allocated.

use anyhow::{Result, ensure};
use itertools::Itertools;
use mcctl_formats::element::count_elements;
use mcctl_spec::memory::{format_insufficient_memory, get_memory_limit_bytes};

/// The maximum number of values in one array or recording.
pub const MAX_VALUE_COUNT: usize = 1 << 31;

/// The maximum number of neurons in a recording.
pub const MAX_NEURON_COUNT: usize = 10_000;

/// The maximum number of stimuli in a recording.
pub const MAX_STIMULUS_COUNT: usize = 100_000;

/// Smaller allocations skip the memory check, because querying the limit is slow.
const MIN_CHECKED_BYTES: usize = 64 << 20;

/// Returns an error if an `f64` array of `shape` exceeds [`MAX_VALUE_COUNT`] or the memory limit.
pub(crate) fn check_value_count(shape: &[usize]) -> Result<()> {
    let is_within_limit = count_elements(shape).is_some_and(|count| count <= MAX_VALUE_COUNT)
        && shape.iter().all(|&length| length <= MAX_VALUE_COUNT);
    ensure!(
        is_within_limit,
        "{} values exceed the limit of 2^31; save a subset of the data",
        shape.iter().join(" x ")
    );
    check_memory(shape, 1)
}

/// Returns an error if `copy_count` `f64` arrays of `shape` exceed the process's memory limit.
pub(crate) fn check_memory(shape: &[usize], copy_count: usize) -> Result<()> {
    let required_bytes = count_elements(shape).unwrap_or(usize::MAX).saturating_mul(8 * copy_count);
    if required_bytes < MIN_CHECKED_BYTES {
        return Ok(());
    }
    let granted_bytes = get_memory_limit_bytes();
    ensure!(
        required_bytes <= granted_bytes,
        "reading {} values {}; request more memory, or save a subset of the data",
        shape.iter().join(" x "),
        format_insufficient_memory(required_bytes, granted_bytes)
    );
    Ok(())
}

/// Checks a recording's dimensions before it is allocated. `trial_count` is the total over all stimuli.
pub(crate) fn check_dimensions(stimulus_count: usize, trial_count: usize, neuron_count: usize) -> Result<()> {
    check_value_count(&[trial_count, neuron_count])?;
    let hint = "check how the file is read (--axes, or the column flags), or save a subset of the data";
    ensure!(
        neuron_count <= MAX_NEURON_COUNT,
        "{neuron_count} neurons exceed the limit of {MAX_NEURON_COUNT}; {hint}"
    );
    ensure!(
        stimulus_count <= MAX_STIMULUS_COUNT,
        "{stimulus_count} stimuli exceed the limit of {MAX_STIMULUS_COUNT}; {hint}"
    );
    ensure!(
        trial_count > 0 && neuron_count > 0,
        "the file contains no responses ({trial_count} trials x {neuron_count} neurons)"
    );
    Ok(())
}
