//! Detects the title rows and the header row of a text table.

use anyhow::{Result, bail, ensure};
use itertools::Itertools;

use super::split::{SAMPLE_ROW_COUNT, detect_separator, find_most_common_width};
use super::{HeaderHints, Table, normalize_name};
use crate::decimal::{is_missing, is_number};

/// Returns the length in bytes of the leading `#` comment lines of `text`. `#1` and `#N/A` are cells.
pub fn get_comment_prefix_length(text: &str) -> usize {
    let is_comment = |line: &&str| line.split_whitespace().next().is_none_or(|token| token == "#");
    text.split_inclusive(['\n', '\r']).take_while(is_comment).map(str::len).sum()
}

impl Table {
    /// Removes title rows and the header row, and sets `header` and the column count.
    pub(super) fn extract_header(
        &mut self,
        hints: HeaderHints,
        comments: &str,
        separator: u8,
        ends_with_newline: bool,
    ) -> Result<()> {
        let (common_width, _) = find_most_common_width(
            (0..self.row_count().min(SAMPLE_ROW_COUNT)).map(|row| self.get_trimmed_length(row)),
        );
        let is_title = |row: usize| {
            let width = self.get_trimmed_length(row);
            let is_short = width == 1 || width + 1 < common_width || self.is_header_like(row + 1);
            width < common_width && is_short && self.iter_cells(row).any(is_text)
        };
        let title_row_count = (0..self.row_count() - 1).take_while(|&row| is_title(row)).count();
        self.row_starts.drain(..title_row_count);
        self.leading_empty_column_count = (0..self.row_count())
            .map(|row| self.iter_cells(row).take_while(|cell| cell.is_empty()).count())
            .min()
            .unwrap_or(0);
        self.column_count = (0..self.row_count()).map(|row| self.get_trimmed_length(row)).max().unwrap_or(0);

        let last_row = self.row_count() - 1;
        let is_truncated = !ends_with_newline
            && last_row > 0
            && self.iter_cells(last_row).len() < self.iter_cells(last_row - 1).len().min(self.column_count);
        ensure!(
            !is_truncated,
            "line {} is incomplete: the file is truncated; copy or save it again",
            self.get_line_number(last_row)
        );
        let has_known_name = self.iter_cells(0).any(|cell| {
            is_text(cell) && hints.known_names.iter().any(|name| normalize_name(name) == normalize_name(cell))
        });
        if hints.has_header != Some(false)
            && self.extract_comment_header(comments, separator, has_known_name, hints)?
        {
            return Ok(());
        }
        if !hints
            .has_header
            .unwrap_or_else(|| has_known_name || self.is_header_like(0) || self.has_pandas_default_header())
        {
            return Ok(());
        }
        let mut header = self.iter_cells(0).map(str::to_owned).collect_vec();
        if header.len() + 1 == self.column_count
            && (1..self.row_count()).all(|row| self.iter_cells(row).len() == self.column_count)
        {
            // R writes no header cell for its row names.
            ensure!(
                (1..self.row_count()).map(|row| self.get_cell(row, 0)).all_unique(),
                "the header on line {} has one field fewer than the data rows; name every column",
                self.get_line_number(0)
            );
            header.insert(0, String::new());
        }
        if let Some(row) = (1..self.row_count()).find(|&row| self.get_trimmed_length(row) > header.len()) {
            bail!(
                "line {} has {} cells, but the header has {}; quote any cell that contains the separator",
                self.get_line_number(row),
                self.get_trimmed_length(row),
                header.len()
            );
        }
        if let Some(max_width) = (1..self.row_count()).map(|row| self.iter_cells(row).len()).max() {
            ensure!(
                max_width >= self.get_trimmed_length(0),
                "the header on line {} has {} names, but no row has more than {max_width} cells; give each \
                 column one name, and quote any that contains the separator",
                self.get_line_number(0),
                self.get_trimmed_length(0)
            );
        }
        header.truncate(self.column_count);
        self.row_starts.remove(0);
        self.header = Some(header);
        Ok(())
    }

    /// Uses the last comment line as the header if it has one name per column, and returns whether it did.
    /// `numpy.savetxt` writes its header as a comment, with an arbitrary separator.
    fn extract_comment_header(
        &mut self,
        comments: &str,
        separator: u8,
        has_known_name: bool,
        hints: HeaderHints,
    ) -> Result<bool> {
        let has_numbers = self.iter_cells(0).any(is_number);
        // A data row such as `blank 3 1` can match one header indicator, so two are required.
        if [has_known_name, self.has_text_above_number(0), !has_numbers]
            .into_iter()
            .filter(|&is_present| is_present)
            .count()
            > 1
        {
            return Ok(false);
        }
        let strip_comment_marker = |line: &str| line.replacen('#', "", 1).trim().to_owned();
        let split_column_names = |line: &str, separator: u8| match Self::split_rows(line, 0, separator, 1) {
            Ok(table) if table.row_count() > 0 => {
                table.iter_cells(0).take(table.get_trimmed_length(0)).map(str::to_owned).collect()
            }
            _ => Vec::new(),
        };
        let parse_header_line = |line: &str| {
            let content = strip_comment_marker(line);
            let names_by_detected_separator =
                has_numbers.then(|| split_column_names(&content, detect_separator(&content)));
            // A spreadsheet may name its first column `#`.
            let names_with_marker = (separator != b' ').then(|| split_column_names(line, separator));
            [names_by_detected_separator, Some(split_column_names(&content, separator)), names_with_marker]
                .into_iter()
                .flatten()
                .find(|names| names.len() == self.column_count)
        };
        let comment_lines = comments.rsplit(['\n', '\r']).filter(|line| line.contains(char::is_alphanumeric));
        let comment_lines = comment_lines.take(SAMPLE_ROW_COUNT).collect_vec();
        let Some(last_line) = comment_lines.first() else { return Ok(false) };
        if let Some(header) = parse_header_line(last_line) {
            self.header = Some(header);
            return Ok(true);
        }
        let name_count = split_column_names(&strip_comment_marker(last_line), separator).len();
        let is_free_text = (name_count == 1 || name_count + 1 < self.column_count)
            && comment_lines.iter().all(|line| parse_header_line(line).is_none());
        ensure!(
            is_free_text || has_known_name || hints.has_header.is_some() || self.is_header_like(0),
            "the last `#` line above line {} has {name_count} names for {} columns; give each column one \
             name there, or remove the `#` lines if they are not a header",
            self.get_line_number(0),
            self.column_count
        );
        Ok(false)
    }

    fn has_text_above_number(&self, row: usize) -> bool {
        let is_above_number = |column: usize| {
            let mut cells_below =
                (row + 1..self.row_count()).take(SAMPLE_ROW_COUNT).map(|row| self.get_cell(row, column));
            cells_below.find(|cell| !is_missing(cell)).is_some_and(is_number)
        };
        self.iter_cells(row).enumerate().any(|(column, cell)| is_text(cell) && is_above_number(column))
    }

    /// Returns whether `row` has a text cell above a numeric cell, or contains only text.
    fn is_header_like(&self, row: usize) -> bool {
        let is_all_text = self.iter_cells(row).any(is_text) && !self.iter_cells(row).any(is_number);
        self.has_text_above_number(row)
            || is_all_text && self.iter_cells(row).skip(1).all(|cell| cell.is_empty() || is_text(cell))
    }

    /// Returns whether row 0 is a default pandas header: column names 0, 1, 2, ..., or an empty index name.
    fn has_pandas_default_header(&self) -> bool {
        let numeric_cells =
            self.iter_cells(0).take(self.column_count).skip_while(|cell| !is_number(cell)).collect_vec();
        let is_range_index = numeric_cells.len() > 2
            && numeric_cells.iter().enumerate().all(|(index, cell)| *cell == index.to_string());
        let is_first_cell_empty = self.get_cell(0, 0).is_empty() && self.row_count() > 1;
        let has_integer_index =
            || (1..self.row_count()).all(|row| self.get_cell(row, 0) == (row - 1).to_string());
        let has_text_index = || (1..self.row_count()).all(|row| is_text(self.get_cell(row, 0)));
        is_range_index || is_first_cell_empty && (has_integer_index() || has_text_index())
    }
}

fn is_text(cell: &str) -> bool {
    !is_missing(cell) && !is_number(cell)
}
