//! Reads the CSV file of neuron coordinates that `--positions` specifies.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use mcctl_formats::table::Table;

use crate::names::{Role, infer_role};

/// Returns the coordinates of each of `neuron_names`. Rows match by name, or by order if there is no name column.
pub fn read_positions(path: &Path, neuron_names: &[String]) -> Result<Vec<Vec<f64>>> {
    let table = Table::read(path)?;
    let header = table.header.clone().unwrap_or_default();
    let is_axis = |name: &str, axis: &str| {
        name.split(|c: char| !c.is_alphanumeric()).any(|token| token.eq_ignore_ascii_case(axis))
    };
    let mut coordinate_columns = ["x", "y", "z"]
        .iter()
        .filter_map(|axis| header.iter().position(|name| is_axis(name, axis)))
        .collect_vec();
    let mut name_column = header.iter().position(|name| infer_role(name) == Some(Role::Neuron));
    if coordinate_columns.is_empty() {
        let first_column = *name_column.get_or_insert(0);
        coordinate_columns = (first_column + 1..table.column_count()).collect();
    }
    ensure!(
        (1..=3).contains(&coordinate_columns.len()),
        "expected 1 to 3 coordinate columns; use the columns neuron, x, y and optionally z"
    );
    let rows = match name_column.or((!coordinate_columns.contains(&0)).then_some(0)) {
        Some(column) => {
            let mut rows_by_name = HashMap::new();
            for row in 0..table.row_count() {
                let name = table.get_cell(row, column);
                ensure!(
                    rows_by_name.insert(name, row).is_none(),
                    "line {} duplicates neuron `{name}`",
                    table.get_line_number(row)
                );
            }
            let format_missing_error = |name| {
                format!(
                    "no row for neuron `{name}`; use the recording's neuron names, or remove the name \
                     column to match rows by order"
                )
            };
            neuron_names
                .iter()
                .map(|name| {
                    rows_by_name.get(name.as_str()).copied().with_context(|| format_missing_error(name))
                })
                .try_collect()?
        }
        None => {
            ensure!(
                table.row_count() == neuron_names.len(),
                "the file has {} rows for {} neurons; provide one row per neuron, or add a `neuron` column",
                table.row_count(),
                neuron_names.len()
            );
            (0..neuron_names.len()).collect_vec()
        }
    };
    let parse_coordinate = |row, column| {
        let value = table.parse_number(row, column)?;
        ensure!(
            value.is_finite(),
            "{}: the position is missing; provide coordinates for every neuron",
            table.format_location(row, column)
        );
        Ok(value)
    };
    rows.into_iter()
        .map(|row| coordinate_columns.iter().map(|&column| parse_coordinate(row, column)).collect())
        .collect()
}
