//! Reads delimited text files, and removes the rows that are not data.

mod multi_row_header;

use std::path::Path;

use anyhow::Result;
use itertools::Itertools;
use mcctl_formats::table::{HeaderHints, Table, is_missing, normalize_name};

use crate::interpret::tables;
use crate::names;
use crate::options::{Flag, Options};
use crate::recording::Recording;

/// Reads a delimited text file.
pub fn read_recordings(path: &Path, options: &Options) -> Result<Vec<Recording>> {
    let specified_columns =
        [&options.stimulus_column, &options.trial_column, &options.neuron_column, &options.ignore_column];
    let specified_columns = specified_columns
        .into_iter()
        .flatten()
        .map(String::as_str)
        .filter(|name| !name.eq_ignore_ascii_case("none"));
    let known_names = specified_columns
        .chain(["stimulus", "stim", "condition", "label", "trial", "neuron", "unit"])
        .collect_vec();
    let mut table =
        Table::read_with_hints(path, HeaderHints { has_header: options.header, known_names: &known_names })?;
    multi_row_header::flatten_header(&mut table)?;
    let (mut units, notes) = remove_annotation_rows(&mut table);
    if units.is_empty() && names::describes_rates(&table.preamble) {
        units = vec!["Hz".to_owned(); table.column_count()];
    }
    let mut recordings = tables::read_table(&table, &units, options)?;
    for recording in &mut recordings {
        recording.notes.extend(notes.iter().cloned());
        recording.used_flags.push(Flag::Header);
    }
    Ok(recordings)
}

/// Removes a unit row below the header, and footer rows of totals or comments.
/// Returns the units, and a note for each removed row.
fn remove_annotation_rows(table: &mut Table) -> (Vec<String>, Vec<String>) {
    let iter_columns = || 0..table.column_count();
    let is_blank = |row, column| is_missing(table.get_cell(row, column));
    let is_number =
        |row, column| table.parse_cell(row, column).is_ok_and(|value| value.is_some_and(f64::is_finite));
    let list_text_columns =
        |row| iter_columns().filter(move |&column| !is_blank(row, column) && !is_number(row, column));
    let is_unique_in_column = |row, column| {
        (0..table.row_count()).all(|other_row| {
            other_row == row || table.get_cell(other_row, column) != table.get_cell(row, column)
        })
    };
    let is_annotation_row = |row| {
        !iter_columns().any(|column| is_number(row, column))
            && list_text_columns(row).next().is_some()
            && list_text_columns(row).all(|column| is_unique_in_column(row, column))
    };
    let is_total_row = |row| {
        let total_names = ["total", "totals", "grandtotal", "sum", "mean", "average"];
        list_text_columns(row).next().is_some_and(|column| {
            total_names.contains(&&*normalize_name(table.get_cell(row, column)))
                && is_unique_in_column(row, column)
        })
    };
    let is_footer = |&row: &usize| is_total_row(row) || table.column_count() > 1 && is_annotation_row(row);
    let end_row = table.row_count() - (2..table.row_count()).rev().take(5).take_while(is_footer).count();
    let start_row = usize::from(end_row > 2 && is_annotation_row(0) && !is_annotation_row(1));
    let units = (0..start_row).flat_map(|row| iter_columns().map(move |column| (row, column)));
    let units = units.map(|(row, column)| table.get_cell(row, column).to_owned()).collect();
    let dropped_rows = (0..start_row).chain(end_row..table.row_count());
    let notes = dropped_rows
        .map(|row| format!("Line {} is not a trial, and was excluded.", table.get_line_number(row)))
        .collect();
    table.retain_rows(start_row..end_row);
    (units, notes)
}
