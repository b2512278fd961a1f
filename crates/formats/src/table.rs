//! A table of text cells, parsed from CSV or TSV as written by spreadsheets, pandas, R, NumPy and MATLAB.

mod header;
mod parse;
mod split;

use std::fmt::{Display, Write};

use anyhow::{Context, Result, ensure};

use crate::decimal::{self, DecimalMark};

pub use crate::decimal::is_missing;

/// The maximum size of a table's text. Cell offsets are stored as `u32`.
pub const MAX_FILE_BYTES: u64 = 2 << 30;
const TOO_LARGE_MESSAGE: &str = "the table exceeds the limit of 2 GiB of text; save it as .npy";

/// Lowercases `name` and removes everything but letters and digits, for comparing names.
pub fn normalize_name(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// Overrides for header detection. By default, the header is inferred from the cells.
#[derive(Clone, Copy, Default)]
pub struct HeaderHints<'a> {
    /// Whether the first row is the header. `None` infers it.
    pub has_header: Option<bool>,
    /// Column names that identify the first row as the header if it contains one of them.
    pub known_names: &'a [&'a str],
}

/// A table of trimmed cells, excluding empty rows, title rows and leading comments.
///
/// Row and column indices start at 0. Row 0 is the first row after the header.
pub struct Table {
    /// The unmodified name of each column. The name of a pandas index or of R's row names is empty.
    pub header: Option<Vec<String>>,
    /// The title and comments above the header.
    pub preamble: String,
    text: String,
    /// The start offset of each cell in `text`, followed by the end offset of the last cell.
    cell_offsets: Vec<u32>,
    /// The first cell index and the line number of each row, followed by a sentinel entry.
    row_starts: Vec<(u32, u32)>,
    leading_empty_column_count: usize,
    column_count: usize,
    decimal_mark: DecimalMark,
}

impl Table {
    /// Creates an empty table, which a reader of a binary format fills with [`Self::push_row`].
    pub fn with_header(header: Vec<String>) -> Self {
        let (column_count, header, row_starts) = (header.len(), Some(header), vec![(0, 1)]);
        Self {
            header,
            preamble: String::new(),
            text: String::new(),
            cell_offsets: vec![0],
            row_starts,
            leading_empty_column_count: 0,
            column_count,
            decimal_mark: DecimalMark::Point,
        }
    }

    /// Appends a row. Its line number is that of the previous row plus one.
    pub fn push_row(&mut self, cells: impl IntoIterator<Item = impl Display>) -> Result<()> {
        for cell in cells {
            write!(self.text, "{cell}")?;
            self.cell_offsets.push(self.text.len() as u32);
        }
        ensure!((self.text.len() + self.cell_offsets.len()) as u64 <= MAX_FILE_BYTES, TOO_LARGE_MESSAGE);
        self.row_starts
            .push((self.cell_offsets.len() as u32 - 1, self.get_line_number(self.row_count()) as u32 + 1));
        Ok(())
    }

    /// Returns a copy that contains only `rows`, with their original line numbers.
    pub fn select_rows(&self, rows: &[usize]) -> Result<Self> {
        let (header, empty_table) = (self.header.clone(), Self::with_header(Vec::new()));
        let mut selected_table =
            Self { header, column_count: self.column_count, decimal_mark: self.decimal_mark, ..empty_table };
        for (index, &row) in rows.iter().enumerate() {
            selected_table.row_starts[index].1 = self.row_starts[row].1;
            selected_table.push_row(self.iter_cells(row))?;
        }
        Ok(selected_table)
    }

    fn iter_cells(&self, row: usize) -> impl ExactSizeIterator<Item = &str> + DoubleEndedIterator {
        let cell_indices = self.row_starts[row].0 as usize + self.leading_empty_column_count
            ..self.row_starts[row + 1].0 as usize;
        cell_indices.map(|cell_index| {
            &self.text[self.cell_offsets[cell_index] as usize..self.cell_offsets[cell_index + 1] as usize]
        })
    }

    /// Returns the number of cells in `row`, excluding trailing empty cells.
    fn get_trimmed_length(&self, row: usize) -> usize {
        self.iter_cells(row).rposition(|cell| !cell.is_empty()).map_or(0, |last_index| last_index + 1)
    }

    /// Returns the number of rows, excluding the header.
    pub fn row_count(&self) -> usize {
        self.row_starts.len() - 1
    }

    /// Removes all rows outside the range `rows`.
    pub fn retain_rows(&mut self, rows: std::ops::Range<usize>) {
        self.row_starts.truncate(rows.end + 1);
        self.row_starts.drain(..rows.start);
    }

    /// Returns the number of columns.
    pub fn column_count(&self) -> usize {
        self.column_count
    }

    /// Returns the index of the column `name`. An exact match takes precedence over a match by [`normalize_name`].
    pub fn find_column(&self, name: &str) -> Option<usize> {
        let header = self.header.as_ref()?;
        let exact_match = header.iter().position(|candidate| candidate == name);
        exact_match
            .or_else(|| header.iter().position(|candidate| normalize_name(candidate) == normalize_name(name)))
    }

    /// Returns the 1-based line number of `row` in the file.
    pub fn get_line_number(&self, row: usize) -> usize {
        self.row_starts[row].1 as usize
    }

    /// Returns the text of a cell, or an empty string if `row` has fewer cells.
    pub fn get_cell(&self, row: usize, column: usize) -> &str {
        let cell_index = self.row_starts[row].0 as usize + self.leading_empty_column_count + column;
        match cell_index < self.row_starts[row + 1].0 as usize {
            true => {
                &self.text[self.cell_offsets[cell_index] as usize..self.cell_offsets[cell_index + 1] as usize]
            }
            false => "",
        }
    }

    /// Parses a cell. Returns NaN for a missing value, `None` for text, and an error for an ambiguous number.
    pub fn parse_cell(&self, row: usize, column: usize) -> Result<Option<f64>> {
        decimal::parse_number(self.get_cell(row, column), self.decimal_mark)
            .with_context(|| self.format_location(row, column))
    }

    /// Like [`Self::parse_cell`], but returns an error for text.
    pub fn parse_number(&self, row: usize, column: usize) -> Result<f64> {
        let format_error = || {
            format!("{}: `{}` is not a number", self.format_location(row, column), self.get_cell(row, column))
        };
        self.parse_cell(row, column)?.with_context(format_error)
    }

    /// Formats a cell's line and column for an error message.
    pub fn format_location(&self, row: usize, column: usize) -> String {
        match self.header.as_ref().and_then(|header| header.get(column)).filter(|name| !name.is_empty()) {
            Some(name) => format!("line {}, column `{name}`", self.get_line_number(row)),
            None => format!(
                "line {}, column {}",
                self.get_line_number(row),
                self.leading_empty_column_count + column + 1
            ),
        }
    }
}
