//! Splits an index range into batches.

use std::ops::Range;

/// Splits `0..length` into the minimum number of near-equal ranges of at most `max_length`.
pub fn split_range_evenly(length: usize, max_length: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
    let range_count = length.div_ceil(max_length.max(1));
    (0..range_count).map(move |index| index * length / range_count..(index + 1) * length / range_count)
}
