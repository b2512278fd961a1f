//! Splits delimited text into cells, and detects its separator.

use anyhow::Result;
use itertools::Itertools;

use super::Table;
use crate::decimal::DecimalMark;

/// The number of leading rows that separator detection and header detection inspect.
pub const SAMPLE_ROW_COUNT: usize = 100;

impl Table {
    /// Splits `text` into cells, starting at byte `start_offset`. Line numbers are relative to the start of `text`.
    pub(super) fn split_rows(
        text: &str,
        start_offset: usize,
        separator: u8,
        max_row_count: usize,
    ) -> Result<Self> {
        let mut reader_builder = csv::ReaderBuilder::new();
        let mut reader = reader_builder
            .has_headers(false)
            .flexible(true)
            .delimiter(separator)
            .from_reader(&text.as_bytes()[start_offset..]);
        let (mut cell_text, mut cell_offsets, mut row_starts) = (String::new(), vec![0], Vec::new());
        let (mut record, mut scanned_bytes, mut line_number, bytes) =
            (csv::StringRecord::new(), 0, 1, text.as_bytes());
        while row_starts.len() < max_row_count && reader.read_record(&mut record)? {
            // The csv crate's line count omits bare CRs and the empty lines before a record.
            let record_offset =
                start_offset + record.position().map_or(0, |position| position.byte() as usize);
            while scanned_bytes < record_offset || matches!(bytes.get(scanned_bytes), Some(b'\r' | b'\n')) {
                line_number +=
                    u32::from(matches!(bytes[scanned_bytes..], [b'\n', ..] | [b'\r', ..=9 | 11.., ..]));
                scanned_bytes += 1;
            }
            if record.iter().all(|cell| cell.trim().is_empty()) {
                continue;
            }
            row_starts.push((cell_offsets.len() as u32 - 1, line_number));
            for cell in record.iter().filter(|cell| separator != b' ' || !cell.is_empty()) {
                // The csv crate does not strip quotes that follow whitespace.
                let cell = cell.trim();
                cell_text
                    .push_str(cell.strip_prefix('"').and_then(|cell| cell.strip_suffix('"')).unwrap_or(cell));
                cell_offsets.push(u32::try_from(cell_text.len())?);
            }
        }
        row_starts.push((cell_offsets.len() as u32 - 1, line_number));
        Ok(Self {
            header: None,
            preamble: String::new(),
            text: cell_text,
            cell_offsets,
            row_starts,
            leading_empty_column_count: 0,
            column_count: 0,
            decimal_mark: DecimalMark::Ambiguous,
        })
    }
}

/// Returns the most common of `widths` and its frequency. In a tie, returns the greater width.
pub fn find_most_common_width(widths: impl Iterator<Item = usize>) -> (usize, usize) {
    widths.counts().into_iter().max_by_key(|&(width, row_count)| (row_count, width)).unwrap_or_default()
}

/// Returns the separator that yields the most rows of equal width.
/// Commas and spaces also occur inside cells, so they have the lowest priority in a tie.
pub fn detect_separator(text: &str) -> u8 {
    let count_consistent_rows = |separator: u8| {
        let Ok(sample_table) = Table::split_rows(text, 0, separator, SAMPLE_ROW_COUNT) else { return 0 };
        let rows = (0..sample_table.row_count()).filter(|&row| {
            separator != b' '
                || sample_table.iter_cells(row).all(|cell| !cell.contains([',', ';', '\t', '|']))
        });
        let (_, consistent_row_count) = find_most_common_width(
            rows.map(|row| sample_table.iter_cells(row).len()).filter(|&width| width > 1),
        );
        // In a single-column file, a few names that contain spaces do not imply a second column.
        if separator == b' ' && consistent_row_count * 2 <= sample_table.row_count() {
            0
        } else {
            consistent_row_count
        }
    };
    let best_candidate = b" |,;\t"
        .iter()
        .map(|&separator| (count_consistent_rows(separator), separator))
        .max_by_key(|&(row_count, _)| row_count);
    best_candidate.map_or(b'\t', |(_, separator)| separator)
}
