//! The framing of journal records: a magic number, the payload's length, a prefix of its hash, and the payload.

use std::io::Read;

use anyhow::{Context, Result};
use mcctl_spec::{Digest, codec};

use crate::Record;

pub(crate) const FRAME_MAGIC: [u8; 4] = *b"\xC1mcr";
const CHECKSUM_BYTES: usize = 8;
pub(crate) const HEADER_BYTES: usize = FRAME_MAGIC.len() + size_of::<u32>() + CHECKSUM_BYTES;

/// Appends the frame of `record` to `buffer`.
pub(crate) fn append_frame(record: &Record, buffer: &mut Vec<u8>) -> Result<()> {
    let payload = codec::encode(record);
    buffer.extend(FRAME_MAGIC);
    buffer.extend(u32::try_from(payload.len())?.to_le_bytes());
    buffer.extend(&Digest::hash_bytes(&payload).0[..CHECKSUM_BYTES]);
    buffer.extend(payload);
    Ok(())
}

/// Reads a frame of at most `max_bytes`, and returns its record if it is valid. On return, `buffer`
/// contains exactly the bytes that were consumed.
pub(crate) fn read_frame(
    reader: &mut impl Read,
    max_bytes: u64,
    buffer: &mut Vec<u8>,
) -> Result<Option<Record>> {
    buffer.clear();
    let header_length = reader.take(HEADER_BYTES as u64).read_to_end(buffer)?;
    let payload_length =
        parse_payload_length(buffer).filter(|length| (HEADER_BYTES + length) as u64 <= max_bytes);
    let Some(payload_length) = payload_length else { return Ok(None) };
    buffer.reserve(payload_length);
    reader.take(payload_length as u64).read_to_end(buffer)?;
    let (header, payload) = buffer.split_at(header_length);
    let is_valid = header[HEADER_BYTES - CHECKSUM_BYTES..] == Digest::hash_bytes(payload).0[..CHECKSUM_BYTES];
    let record = is_valid.then(|| codec::decode(payload));
    record.transpose().context("the journal contains a record from a newer version; upgrade mcctl")
}

/// Returns the length field of `header`, or `None` if it does not start with [`FRAME_MAGIC`].
pub(crate) fn parse_payload_length(header: &[u8]) -> Option<usize> {
    Some(u32::from_le_bytes(*header.strip_prefix(&FRAME_MAGIC)?.first_chunk()?) as usize)
}
