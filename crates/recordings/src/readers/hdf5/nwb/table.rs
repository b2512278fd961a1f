//! Reads the columns of an NWB `DynamicTable`.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use hdf5_reader::group::Group;
use hdf5_reader::{Dataset, Hdf5File};
use itertools::Itertools;
use mcctl_formats::table::normalize_name;

use crate::interpret::arrays::source::VariableKind;
use crate::labels::{Labels, format_quoted_list};
use crate::limits::check_value_count;
use crate::readers::hdf5::dataset::{get_variable_kind, read_numbers, read_value};
use crate::readers::hdf5::decode::get_base_name;

/// An HDF5 group with one dataset per column.
pub struct DynamicTable {
    pub group: Group,
    pub row_count: usize,
}

impl DynamicTable {
    /// Opens the table whose group is at `path`.
    pub fn open(file: &Hdf5File, path: &str) -> Result<Self> {
        let group = file.group(path)?;
        Ok(Self { row_count: group.dataset("id")?.num_elements()? as usize, group })
    }

    /// Returns the names of the numeric and string columns, including ragged ones.
    pub fn list_columns(&self) -> Result<Vec<String>> {
        let (_, mut names) = self.group.member_names()?;
        let is_column = |column: Dataset| {
            get_variable_kind(&column) != VariableKind::Other
                && column.attribute("target").is_err()
                && self.compute_row_ranges(&column, 1).is_ok()
        };
        names.retain(|name| self.group.dataset(name).is_ok_and(is_column));
        Ok(names)
    }

    fn open_column(&self, name: &str) -> Result<Dataset> {
        if let Ok(column) = self.group.dataset(name) {
            return Ok(column);
        }
        let names = self.list_columns()?;
        let actual_name =
            names.iter().find(|actual_name| normalize_name(actual_name) == normalize_name(name));
        let actual_name = actual_name.with_context(|| {
            format!("`{}` has no column `{name}`, only {}", self.group.name(), format_quoted_list(&names))
        })?;
        Ok(self.group.dataset(actual_name)?)
    }

    /// Returns each row's range in the values of `column`. A ragged column's index counts items of `width` values.
    fn compute_row_ranges(&self, column: &Dataset, width: usize) -> Result<Vec<Range<usize>>> {
        let (name, length) = (get_base_name(column.name()), column.num_elements()? as usize);
        let end_offsets = match self.group.dataset(&format!("{name}_index")) {
            Ok(index) => {
                read_numbers(&index)?.iter().map(|&end| (end as usize).saturating_mul(width)).collect_vec()
            }
            // MATLAB writes a column as 1 x N.
            Err(_)
                if length == self.row_count
                    || self.row_count == 1
                    || column.shape().first() == Some(&(self.row_count as u64)) =>
            {
                check_value_count(&[self.row_count])?;
                (1..=self.row_count).map(|row| row * (length / self.row_count)).collect()
            }
            Err(_) => Vec::new(),
        };
        let is_consistent = end_offsets.len() == self.row_count
            && end_offsets.is_sorted()
            && end_offsets.last().is_none_or(|&last| last <= length);
        ensure!(
            is_consistent,
            "`{name}` does not match the {} rows of `{}`: the file is corrupt",
            self.row_count,
            self.group.name()
        );
        Ok([0].into_iter().chain(end_offsets).tuple_windows().map(|(start, end)| start..end).collect())
    }

    /// Reads one number per row. An empty list is NaN.
    pub fn read_numbers(&self, name: &str) -> Result<Vec<f64>> {
        let (values, ranges) = self.read_ragged_column(name, 1)?;
        ensure!(
            ranges.iter().all(|range| range.len() <= 1),
            "`{name}` has multiple values per row; select a scalar column"
        );
        Ok(ranges.into_iter().map(|range| values[range].first().map_or(f64::NAN, |&value| value)).collect())
    }

    /// Reads one label per row. The items of a list are joined by `+`.
    pub fn read_labels(&self, name: &str) -> Result<Labels> {
        let column = self.open_column(name)?;
        let (ranges, cells) =
            (self.compute_row_ranges(&column, 1)?, read_value(&column)?.into_label_strings());
        let join_items = |range: Range<usize>| {
            Some(cells.get(range)?.iter().flatten().join("+")).filter(|label| !label.is_empty())
        };
        Ok(Labels::new(column.name(), ranges.into_iter().map(join_items)))
    }

    /// Reads a column of lists whose items have `width` numbers. Returns all numbers, and each row's range in them.
    pub fn read_ragged_column(&self, name: &str, width: usize) -> Result<(Vec<f64>, Vec<Range<usize>>)> {
        let column = self.open_column(name)?;
        Ok((read_numbers(&column)?, self.compute_row_ranges(&column, width)?))
    }

    /// Returns whether the table has a dataset named exactly `name`.
    pub fn has_column(&self, name: &str) -> bool {
        self.group.dataset(name).is_ok()
    }
}
