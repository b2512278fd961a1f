//! Reads stimulus parameters from a CSV file.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use mcctl_formats::table::{HeaderHints, Table, is_missing, normalize_name};
use serde_json::Value;
use unicode_normalization::UnicodeNormalization;

/// Named columns, each with one value per stimulus.
pub type ParameterColumns = Vec<(String, Vec<Value>)>;

/// Candidate headers of the file name column, in priority order.
const FILE_COLUMN_HEADERS: [&str; 12] = [
    "file",
    "filename",
    "filepath",
    "path",
    "imagefile",
    "imagename",
    "image",
    "img",
    "stimulus",
    "stim",
    "name",
    "id",
];
const MAX_REPORTED_ERRORS: usize = 50;

/// Reads a table with one row for each of `stimulus_count` stimuli, in stimulus order.
pub fn read_parameters_by_row_order(path: &Path, stimulus_count: usize) -> Result<ParameterColumns> {
    read_table(path, |table, header| {
        let row_count = table.row_count();
        ensure!(
            row_count == stimulus_count,
            "the table has {row_count} data rows, but the array has {stimulus_count} stimuli"
        );
        parse_columns(table, header, &Vec::from_iter(0..stimulus_count), None)
    })
}

/// Reads a table with one row for each of `file_names`, in any order.
pub fn read_parameters_by_file_name(path: &Path, file_names: &[String]) -> Result<ParameterColumns> {
    read_table(path, |table, header| {
        let file_name_index = FileNameIndex::new(file_names);
        let column = find_file_column(table, header, &file_name_index).with_context(|| {
            format!(
                "no column contains image file names, such as {}; add one with the header `file`",
                file_names[0]
            )
        })?;
        parse_columns(table, header, &match_rows(table, column, &file_name_index)?, Some(column))
    })
}

fn read_table(
    path: &Path,
    parse_table: impl FnOnce(&Table, &[String]) -> Result<ParameterColumns>,
) -> Result<ParameterColumns> {
    let read_parameters = || {
        let table = Table::read_with_hints(
            path,
            HeaderHints { has_header: None, known_names: &FILE_COLUMN_HEADERS },
        )?;
        parse_table(
            &table,
            table
                .header
                .as_ref()
                .context("the table has no header; put the column names in the first row")?,
        )
    };
    read_parameters().with_context(|| format!("cannot use {}", path.display()))
}

/// Looks up files by name, ignoring case, extension and leading directories.
struct FileNameIndex<'a> {
    file_names: &'a [String],
    /// Keyed by normalized path, with and without the extension, after removing the common directory prefix.
    indices_by_full_path: HashMap<String, Vec<usize>>,
    /// Like `indices_by_full_path`, with one or more further leading directories removed.
    indices_by_suffix: HashMap<String, Vec<usize>>,
}

/// Lowercases `path` and converts it to NFC, because macOS stores file names in decomposed form.
fn normalize_path(path: &str) -> String {
    path.to_lowercase().nfc().collect()
}

/// Iterates over `path` and its suffixes with successive leading directories removed.
fn iter_path_suffixes(path: &str) -> impl Iterator<Item = &str> {
    [path].into_iter().chain(path.match_indices('/').map(|(index, _)| &path[index + 1..]))
}

impl<'a> FileNameIndex<'a> {
    fn new(file_names: &'a [String]) -> Self {
        let directory_prefixes = file_names[0].match_indices('/').map(|(index, _)| &file_names[0][..=index]);
        let common_prefix = directory_prefixes
            .take_while(|directory| file_names.iter().all(|name| name.starts_with(directory)))
            .last();
        let mut file_name_index =
            Self { file_names, indices_by_full_path: HashMap::new(), indices_by_suffix: HashMap::new() };
        for (index, name) in file_names.iter().enumerate() {
            let name = normalize_path(&name[common_prefix.map_or(0, str::len)..]);
            for variant in [&name[..]].into_iter().chain(name.rsplit_once('.').map(|(stem, _)| stem)) {
                file_name_index.indices_by_full_path.entry(variant.into()).or_default().push(index);
                iter_path_suffixes(variant).skip(1).for_each(|suffix| {
                    file_name_index.indices_by_suffix.entry(suffix.into()).or_default().push(index)
                });
            }
        }
        file_name_index
    }

    fn find_matches(&self, cell_text: &str) -> &[usize] {
        let cell_text = cell_text.replace('\\', "/");
        let normalized_path = normalize_path(&cell_text);
        let matches = (self
            .indices_by_full_path
            .get(&normalized_path)
            .or_else(|| self.indices_by_suffix.get(&normalized_path)))
        .or_else(|| {
            iter_path_suffixes(&normalized_path).find_map(|suffix| self.indices_by_full_path.get(suffix))
        })
        .map_or(&[][..], Vec::as_slice);
        // Case is significant only where it distinguishes two files, such as `A.png` and `a.png`.
        let file_name = iter_path_suffixes(&cell_text).last().unwrap_or_default();
        let has_matching_case = |index: &usize| {
            iter_path_suffixes(&self.file_names[*index])
                .last()
                .is_some_and(|name| name.starts_with(file_name))
        };
        match matches {
            [first, second] if has_matching_case(first) != has_matching_case(second) => {
                &matches[usize::from(has_matching_case(second))..][..1]
            }
            _ => matches,
        }
    }
}

/// Returns the column that matches the most files. Numeric cells match only under a header in
/// [`FILE_COLUMN_HEADERS`], because parameter values may coincide with numeric file names.
fn find_file_column(table: &Table, header: &[String], file_name_index: &FileNameIndex) -> Option<usize> {
    let score_column = |column: usize| {
        let header_priority =
            FILE_COLUMN_HEADERS.iter().rev().position(|name| *name == normalize_name(&header[column]));
        let has_match = |&row: &usize| {
            let is_text = || matches!(table.parse_cell(row, column), Ok(None));
            (header_priority.is_some() || is_text())
                && !file_name_index.find_matches(table.get_cell(row, column)).is_empty()
        };
        // A column with the header `file` always takes priority, so that its errors are reported.
        let has_file_header = matches!(&normalize_name(&header[column])[..], "file" | "filename");
        (has_file_header, (0..table.row_count()).filter(has_match).count(), header_priority)
    };
    let (column, (has_file_header, match_count, _)) = (0..header.len())
        .rev()
        .map(|candidate| (candidate, score_column(candidate)))
        .max_by_key(|candidate| candidate.1)?;
    (has_file_header || match_count > 0).then_some(column)
}

/// Returns the table row of each file.
fn match_rows(table: &Table, column: usize, file_name_index: &FileNameIndex) -> Result<Vec<usize>> {
    let (file_names, mut row_by_file, mut errors) =
        (file_name_index.file_names, vec![None; file_name_index.file_names.len()], Vec::new());
    for row in 0..table.row_count() {
        let (line_number, cell) = (table.get_line_number(row), table.get_cell(row, column));
        match *file_name_index.find_matches(cell) {
            [] => errors.push(format!("line {line_number} names `{cell}`, which matches no file")),
            [stimulus_index] => errors.extend(row_by_file[stimulus_index].replace(row).map(|previous_row| {
                format!(
                    "lines {} and {line_number} both name {}",
                    table.get_line_number(previous_row),
                    file_names[stimulus_index]
                )
            })),
            [first, second, ..] => errors.push(format!(
                "line {line_number} names `{cell}`, which could be {} or {}",
                file_names[first], file_names[second]
            )),
        }
    }
    errors.extend(
        row_by_file
            .iter()
            .positions(Option::is_none)
            .map(|stimulus_index| format!("{} has no row", file_names[stimulus_index])),
    );
    if !errors.is_empty() {
        let omitted_count = errors.len().saturating_sub(MAX_REPORTED_ERRORS);
        errors.truncate(MAX_REPORTED_ERRORS);
        errors.extend((omitted_count > 0).then(|| format!("and {omitted_count} more")));
        bail!("expected one row for each image, but {}", errors.join("; "));
    }
    Ok(row_by_file.into_iter().flatten().collect())
}

fn parse_columns(
    table: &Table,
    header: &[String],
    rows: &[usize],
    file_column: Option<usize>,
) -> Result<ParameterColumns> {
    let (mut parameters, mut unique_names) = (Vec::new(), HashSet::new());
    for (column, name) in header.iter().enumerate().filter(|&(column, _)| Some(column) != file_column) {
        // pandas and R write the row index as an unnamed first column.
        if name.is_empty() || name.starts_with("Unnamed: ") {
            let non_empty_row =
                rows.iter().find(|&&row| name.is_empty() && !table.get_cell(row, column).is_empty());
            if let Some(&row) = non_empty_row.filter(|_| column > 0) {
                bail!(
                    "{} has a value, but the column has no name; name it, or delete it",
                    table.format_location(row, column)
                );
            }
            continue;
        }
        ensure!(unique_names.insert(name), "two columns are named `{name}`; rename one");
        parameters.push((name.clone(), parse_column(table, column, rows)?));
    }
    Ok(parameters)
}

fn parse_column(table: &Table, column: usize, rows: &[usize]) -> Result<Vec<Value>> {
    let non_empty_rows = rows.iter().filter(|&&row| !is_missing(table.get_cell(row, column)));
    let (text_rows, numeric_rows): (Vec<usize>, Vec<usize>) =
        non_empty_rows.partition(|&&row| matches!(table.parse_cell(row, column), Ok(None)));
    if let Some(&row) = text_rows.iter().min().filter(|_| text_rows.len() < numeric_rows.len()) {
        bail!(
            "{}: `{}` is not a number, although most of the column is numeric; enter a number or \
             leave the cell empty, or, if the column is categorical, start each value with a letter",
            table.format_location(row, column),
            table.get_cell(row, column)
        );
    }
    let parse_cell = |&row: &usize| {
        let cell = table.get_cell(row, column);
        if !text_rows.is_empty() {
            // In a text column, `none` is a valid category rather than a missing value.
            let is_present = !is_missing(cell) || cell.eq_ignore_ascii_case("none");
            return Ok(if is_present { cell.into() } else { Value::Null });
        }
        let number = table.parse_number(row, column)?;
        ensure!(
            !number.is_infinite(),
            "{}: `{cell}` is infinite; enter a finite number or leave the cell empty",
            table.format_location(row, column)
        );
        Ok(number.into())
    };
    rows.iter().map(parse_cell).collect()
}
