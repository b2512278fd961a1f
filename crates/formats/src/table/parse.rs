//! Parses a text file into a [`Table`].

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

use super::split::detect_separator;
use super::{HeaderHints, MAX_FILE_BYTES, TOO_LARGE_MESSAGE, Table, header};
use crate::decimal;

impl Table {
    /// Reads and parses the file at `path`, inferring the header.
    pub fn read(path: &Path) -> Result<Self> {
        Self::read_with_hints(path, HeaderHints::default())
    }

    /// Reads and parses the file at `path`, using `hints` to identify the header.
    pub fn read_with_hints(path: &Path, hints: HeaderHints) -> Result<Self> {
        ensure!(fs::metadata(path)?.len() <= MAX_FILE_BYTES, TOO_LARGE_MESSAGE);
        Self::parse(&fs::read(path)?, hints)
    }

    /// Parses UTF-8, or UTF-16 with a byte-order mark, detecting the separator, header and decimal mark.
    pub fn parse(bytes: &[u8], hints: HeaderHints) -> Result<Self> {
        let (text, _, has_decode_errors) = encoding_rs::UTF_8.decode(bytes);
        ensure!(
            !has_decode_errors && !text.contains('\0'),
            "the file is not UTF-8 text; save it as \"CSV UTF-8\""
        );
        let (text, declared_separator) = match text.trim_start_matches('"').as_bytes() {
            [b's' | b'S', b'e' | b'E', b'p' | b'P', b'=', separator, ..] => {
                (text.trim_start_matches(|c| c != '\n' && c != '\r'), Some(*separator))
            }
            _ => (&*text, None),
        };
        let (comments, body) = text.split_at(header::get_comment_prefix_length(text));
        let separator = declared_separator.unwrap_or_else(|| detect_separator(body));
        let mut table = Self::split_rows(text, comments.len(), separator, usize::MAX)?;
        ensure!(table.row_count() > 0, "the file is empty");
        let ends_with_newline = text.ends_with(['\n', '\r']);
        table.extract_header(hints, comments, separator, ends_with_newline)?;
        let preamble_line_count =
            table.get_line_number(0).saturating_sub(1 + usize::from(table.header.is_some()));
        table.preamble = text.lines().take(preamble_line_count).collect::<Vec<_>>().join("\n");
        let cells = (0..table.row_count()).flat_map(|row| table.iter_cells(row));
        table.decimal_mark = decimal::detect_decimal_mark(cells, separator);
        Ok(table)
    }
}
