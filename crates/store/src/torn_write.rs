//! Classifies the bytes between valid journal frames. A crash or a full disk leaves a torn write: a
//! truncated frame that was never acknowledged. Any other invalid bytes are a corrupt committed record.

use std::error::Error;
use std::io;

use mcctl_spec::codec;

use crate::Record;
use crate::frame::{FRAME_MAGIC, HEADER_BYTES, parse_payload_length};

/// After a power loss, zeros may replace unsynced data at the end of a file. No record ends in this many zeros.
const MIN_ZERO_FILL_BYTES: usize = 16;

/// Whether `bytes` are corruption rather than torn writes. `is_segment_start` and `is_segment_end` indicate whether
/// they are at the start and at the end of their segment.
pub(crate) fn is_corruption(mut bytes: &[u8], is_segment_start: bool, is_segment_end: bool) -> bool {
    let zero_count = bytes.iter().rev().take_while(|&&byte| byte == 0).count();
    if is_segment_end && zero_count >= MIN_ZERO_FILL_BYTES {
        bytes = &bytes[..bytes.len() - zero_count];
    }
    // Repeated failed writes leave consecutive truncated frames.
    let mut end = bytes.len();
    for start in (0..end).rev().filter(|&start| start == 0 || bytes[start..].starts_with(&FRAME_MAGIC)) {
        let fragment = &bytes[start..end];
        // A crash may also leave stale disk blocks at the end of a segment.
        let is_stale_tail =
            is_segment_end && !(is_segment_start && start == 0) && !is_complete_frame(fragment);
        if !is_stale_tail && !is_truncated_frame(fragment) {
            return true;
        }
        end = start;
    }
    false
}

fn is_truncated_frame(fragment: &[u8]) -> bool {
    let Some((header, payload)) = fragment.split_at_checked(HEADER_BYTES) else {
        return fragment.iter().zip(FRAME_MAGIC).all(|(&actual, expected)| actual == expected);
    };
    // A corrupt length field may also exceed the payload's length, but then decoding does not fail with EOF.
    parse_payload_length(header).is_some_and(|length| length > payload.len())
        && codec::decode::<Record>(payload)
            .is_err_and(|error| error.source().is_some_and(|source| source.is::<io::Error>()))
}

/// Whether the header or the payload shows that a complete frame was written.
fn is_complete_frame(fragment: &[u8]) -> bool {
    let Some((header, payload)) = fragment.split_at_checked(HEADER_BYTES) else { return false };
    parse_payload_length(header).is_some_and(|length| (1..=payload.len()).contains(&length))
        || codec::decode::<Record>(payload).is_ok()
}
