//! Reads the journal, which has one append-only segment file per generation.
//!
//! The reader resynchronizes after invalid bytes, so corruption loses only the records that it overlaps.
//! Skipped bytes are reported as corrupt unless they are a torn write.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufReader, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use anyhow::Result;

use crate::file_io::{ignore_not_found, list_numbered_entries};
use crate::frame::{HEADER_BYTES, read_frame};
use crate::{CorruptRange, Generation, Record, Store, torn_write};

const MAX_READ_BUFFER_BYTES: u64 = 1 << 20;

/// The start of a frame: a segment number and a byte offset.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct JournalPosition {
    pub segment_number: u64,
    pub offset: u64,
}

/// Receives the contents of the journal, in order.
pub(crate) trait JournalVisitor {
    fn apply_record(&mut self, record: Record, position: JournalPosition);

    fn add_corrupt_range(&mut self, range: CorruptRange);
}

/// Passes everything from `start_position` onward to `visitor`, and returns the end of the last valid record.
pub(crate) fn replay_journal(
    store: &Store,
    start_position: JournalPosition,
    visitor: &mut impl JournalVisitor,
) -> Result<JournalPosition> {
    // Not cached between replays: every claim and release updates the segment lengths that detect truncation.
    let expected_lengths = Generation::read_segment_lengths(store)?;
    let mut segment_numbers = BTreeSet::from_iter(list_numbered_entries(&store.get_journal_directory())?);
    segment_numbers.extend(expected_lengths.keys());
    let (mut next_position, mut frame) = (start_position, Vec::new());
    for &segment_number in segment_numbers.range(start_position.segment_number..) {
        let find_truncation = |segment_length: u64| {
            let end =
                *expected_lengths.get(&segment_number).filter(|&&expected| expected > segment_length)?;
            Some(CorruptRange { segment_number, start: segment_length, end })
        };
        let Some(file) = ignore_not_found(File::open(store.get_segment_path(segment_number)))? else {
            find_truncation(0).into_iter().for_each(|range| visitor.add_corrupt_range(range));
            continue;
        };
        let segment_length = file.metadata()?.len();
        let find_corruption = |start: u64, end: u64| {
            let mut bytes = vec![0; end.saturating_sub(start) as usize];
            file.read_exact_at(&mut bytes, start)?;
            let is_corrupt = torn_write::is_corruption(&bytes, start == 0, end == segment_length);
            io::Result::Ok(is_corrupt.then_some(CorruptRange { segment_number, start, end }))
        };
        let mut offset =
            if segment_number == start_position.segment_number { start_position.offset } else { 0 };
        let buffer_bytes = segment_length.saturating_sub(offset).min(MAX_READ_BUFFER_BYTES);
        let mut reader = BufReader::with_capacity(buffer_bytes as usize, &file);
        reader.seek(SeekFrom::Start(offset))?;
        let mut valid_end_offset = offset;
        while offset + HEADER_BYTES as u64 <= segment_length {
            let Some(record) = read_frame(&mut reader, segment_length - offset, &mut frame)? else {
                reader.seek_relative(1 - frame.len() as i64)?;
                offset += 1;
                continue;
            };
            find_corruption(valid_end_offset, offset)?
                .into_iter()
                .for_each(|range| visitor.add_corrupt_range(range));
            visitor.apply_record(record, JournalPosition { segment_number, offset });
            offset += frame.len() as u64;
            valid_end_offset = offset;
            next_position = JournalPosition { segment_number, offset };
        }
        let ranges = find_corruption(valid_end_offset, segment_length)?
            .into_iter()
            .chain(find_truncation(segment_length));
        ranges.for_each(|range| visitor.add_corrupt_range(range));
    }
    Ok(next_position)
}

/// Returns the record at `position`, or `None` if no valid frame starts there.
pub(crate) fn read_record_at(store: &Store, position: JournalPosition) -> Result<Option<Record>> {
    let mut file = File::open(store.get_segment_path(position.segment_number))?;
    let remaining_bytes = file.metadata()?.len().saturating_sub(position.offset);
    file.seek(SeekFrom::Start(position.offset))?;
    read_frame(&mut file, remaining_bytes, &mut Vec::with_capacity(HEADER_BYTES))
}
