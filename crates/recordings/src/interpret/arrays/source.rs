//! The interface that readers implement for files of named arrays.

use std::fmt::Display;

use anyhow::{Result, bail};
use itertools::Itertools;
use mcctl_formats::table::normalize_name;
use ndarray::{Array2, ArrayD};

use crate::labels::{self, Labels, format_quoted_list};
use crate::names;

/// The names of attributes or variables that list an array's dimensions.
pub const DIMENSION_KEYS: [&str; 9] = [
    "DIMENSION_LABELS",
    "_ARRAY_DIMENSIONS",
    "dims",
    "dimensions",
    "dim_names",
    "dimnames",
    "dimord",
    "axes",
    "axis_names",
];

/// The type of a variable's contents.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum VariableKind {
    Numbers,
    /// Strings, or cells that each contain one string or number.
    Labels,
    /// Cells of arrays: a MATLAB cell array, or one field of a struct array.
    Arrays,
    /// A dataset that the HDF5 library cannot open.
    Unreadable,
    #[default]
    Other,
}

impl VariableKind {
    /// Classifies a cell array from the kind and the value count of each cell.
    pub fn from_cells(cells: impl Iterator<Item = (Self, usize)>) -> Self {
        let cells = cells.collect_vec();
        if cells.iter().all(|&(kind, count)| ![Self::Other, Self::Unreadable].contains(&kind) && count <= 1) {
            Self::Labels
        } else if cells.iter().all(|&(kind, _)| kind == Self::Numbers) {
            Self::Arrays
        } else {
            Self::Other
        }
    }
}

/// The metadata of one named array.
#[derive(Clone, Default)]
pub struct Variable {
    /// The full path, such as `session.counts` or `session/counts`.
    pub name: String,
    pub shape: Vec<usize>,
    pub kind: VariableKind,
    /// The name of each axis. Empty if the file declares no dimension names.
    pub dimension_names: Vec<String>,
    /// The unit of measurement. Empty if the file declares none.
    pub unit: String,
}

/// The loaded contents of a variable.
#[derive(Clone)]
pub enum Value {
    Numbers(ArrayD<f64>),
    Strings(Vec<String>),
    Cells(Vec<Value>),
}

/// A file of named arrays.
pub trait ArraySource {
    /// Returns the metadata of every variable, without loading its data.
    fn list_variables(&self) -> Vec<Variable>;

    /// Loads the variable whose full path is `name`.
    fn load_variable(&mut self, name: &str) -> Result<Value>;

    /// Loads a 3-D array as one matrix per index of its first axis. Returns `None` if that would need a copy.
    fn load_matrices(&mut self, _name: &str) -> Result<Option<Vec<Array2<f64>>>> {
        Ok(None)
    }

    /// Returns whether MATLAB conventions apply: column-major order, and no trailing axes of length 1.
    fn is_matlab(&self) -> bool {
        false
    }
}

impl Variable {
    /// Returns the last component of `name`.
    pub fn base_name(&self) -> &str {
        self.name.rsplit(['/', '.']).next().unwrap_or_default()
    }

    /// Returns whether the name matches `spike_times`, or the path ends with `spikes.times`.
    pub fn is_spike_time(&self) -> bool {
        names::is_spike_time(self.base_name()) || normalize_name(&self.name).ends_with("spikestimes")
    }

    /// Returns the ticks per second of a variable of times, inferred from its unit or name.
    pub fn get_clock_rate(&self) -> f64 {
        names::get_clock_rate(&format!("{} {}", self.base_name(), self.unit))
    }

    /// Returns the element count if the variable is a row or column vector of labels or numbers.
    pub fn vector_length(&self) -> Option<usize> {
        (is_vector(&self.shape) && matches!(self.kind, VariableKind::Numbers | VariableKind::Labels))
            .then(|| self.shape.iter().product())
    }
}

/// Returns whether at most one axis of `shape` is longer than 1.
pub fn is_vector(shape: &[usize]) -> bool {
    shape.iter().filter(|&&length| length > 1).count() <= 1
}

/// Splits a single entry such as `trial, neuron` or `rpt_chan_time` into dimension names.
pub fn split_dimension_names(entries: Vec<String>) -> Vec<String> {
    let [entry] = &entries[..] else { return entries };
    let separators: &[char] = if entry.contains([',', ' ', ':']) {
        &[',', ' ', ':', '(', ')', '[', ']', '"', '\'']
    } else {
        &['_']
    };
    entry.split(separators).filter(|name| !["", "x"].contains(name)).map(str::to_owned).collect()
}

/// Formats the names and shapes of `variables` for a message.
pub fn format_variables<'a>(variables: impl IntoIterator<Item = &'a Variable>) -> String {
    format_quoted_list(
        variables
            .into_iter()
            .map(|variable| format!("{} ({})", variable.name, variable.shape.iter().join(" x "))),
    )
}

/// Returns each variable's path without the common prefix and suffix: `ori_0` for `day/ori_0/counts`.
pub fn strip_common_path_components(variables: &[&Variable], is_matlab: bool) -> Vec<String> {
    // In other formats a dot can be part of a name, as in `ori_22.5`.
    let separator = if is_matlab { "." } else { "/" };
    let paths = variables.iter().map(|variable| variable.name.split(separator).collect_vec()).collect_vec();
    let max_stripped_count = paths.iter().map(|path| path.len() - 1).min().unwrap_or(0);
    let prefix_length =
        (0..max_stripped_count).take_while(|&index| paths.iter().map(|path| path[index]).all_equal()).count();
    let is_common_suffix = |&index: &usize| paths.iter().map(|path| path[path.len() - 1 - index]).all_equal();
    let suffix_length = (0..max_stripped_count - prefix_length).take_while(is_common_suffix).count();
    paths.iter().map(|path| path[prefix_length..path.len() - suffix_length].join(separator)).collect()
}

/// Returns the variable named `name`, or else the only one whose path ends with `name`, ignoring case.
pub fn find_variable<'a>(variables: &'a [Variable], name: &str) -> Option<&'a Variable> {
    let normalize_path =
        |name: &str| format!("/{}", name.trim_start_matches('/').replace('.', "/").to_lowercase());
    let exact_match = variables.iter().find(|variable| variable.name == name.trim_start_matches('/'));
    exact_match.or_else(|| {
        variables
            .iter()
            .filter(|variable| normalize_path(&variable.name).ends_with(&normalize_path(name)))
            .exactly_one()
            .ok()
    })
}

impl Value {
    /// Returns the numeric array, or an error for strings and cells.
    pub fn into_numbers(self) -> Result<ArrayD<f64>> {
        match self {
            Self::Numbers(array) => Ok(array),
            Self::Strings(_) => bail!("expected numbers, but the variable contains text"),
            Self::Cells(_) => bail!("expected numbers, but the variable is a cell array"),
        }
    }

    /// Converts the elements to labels, with `name` as their source.
    pub fn into_labels(self, name: &str) -> Labels {
        Labels::new(name, self.into_label_strings())
    }

    /// Converts the elements to a table column.
    pub fn into_column(self) -> Column {
        match self {
            Self::Numbers(array) => Column::Numbers(array.into_iter().collect()),
            value => Column::Strings(
                value.into_label_strings().into_iter().map(Option::unwrap_or_default).collect(),
            ),
        }
    }

    /// Converts each element to a normalized label, or to `None` if it is missing.
    pub fn into_label_strings(self) -> Vec<Option<String>> {
        match self {
            Self::Numbers(array) => array.iter().map(|&value| labels::format_number_label(value)).collect(),
            Self::Strings(strings) => strings.iter().map(|string| labels::parse_label(string)).collect(),
            Self::Cells(cells) => {
                cells.into_iter().map(|cell| cell.into_label_strings().pop().flatten()).collect()
            }
        }
    }
}

/// A table column decoded from a binary file.
pub enum Column {
    Numbers(Vec<f64>),
    Strings(Vec<String>),
}

impl Column {
    /// Returns the number of rows.
    pub fn len(&self) -> usize {
        match self {
            Self::Numbers(numbers) => numbers.len(),
            Self::Strings(strings) => strings.len(),
        }
    }

    /// Returns the cell at `row`, or an empty string if `row` is out of range.
    pub fn get(&self, row: usize) -> &dyn Display {
        let cell = match self {
            Self::Numbers(numbers) => numbers.get(row).map(|number| number as &dyn Display),
            Self::Strings(strings) => strings.get(row).map(|string| string as &dyn Display),
        };
        cell.unwrap_or(&"")
    }
}
