//! Typed columns with missing values.

use std::sync::Arc;

use serde_json::Value;

/// The type of a column's values. Any column can also have missing values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ColumnType {
    Boolean,
    Integer,
    Float,
    Text,
}

impl ColumnType {
    /// Returns the narrowest type that represents all of `cells`, or `Float` if all are null.
    ///
    /// Returns `Float` for integers mixed with floats, and `Text` for any other mixture, arrays and objects.
    pub fn infer<'a>(cells: impl IntoIterator<Item = &'a Value>) -> Self {
        let cell_types = cells.into_iter().filter(|cell| !cell.is_null()).map(|cell| match cell {
            Value::Bool(_) => Self::Boolean,
            _ if cell.is_i64() => Self::Integer,
            _ if cell.is_f64() => Self::Float,
            _ => Self::Text,
        });
        let widen_type = |first, second| match (first, second) {
            _ if first == second => first,
            (Self::Integer, Self::Float) | (Self::Float, Self::Integer) => Self::Float,
            _ => Self::Text,
        };
        cell_types.reduce(widen_type).unwrap_or(Self::Float)
    }
}

/// A column's values, one per row. `None` is a missing or undefined value, so floats are always finite.
#[derive(Clone, Debug, PartialEq)]
pub enum ColumnValues {
    Boolean(Vec<Option<bool>>),
    Integer(Vec<Option<i64>>),
    Float(Vec<Option<f64>>),
    /// Arrays and objects, such as a grid's values of `model.channels`, are JSON text.
    Text(Vec<Option<Arc<str>>>),
}

/// A named column of a table.
#[derive(Clone, Debug, PartialEq)]
pub struct Column {
    name: String,
    values: ColumnValues,
    /// The row index and value of each integer in a float column, in row order. CSV output preserves the notation of
    /// user input such as `[0, 0.5]`.
    integer_cells: Vec<(usize, i64)>,
}

impl Column {
    pub(crate) fn new(name: String, column_type: ColumnType) -> Self {
        let values = match column_type {
            ColumnType::Boolean => ColumnValues::Boolean(Vec::new()),
            ColumnType::Integer => ColumnValues::Integer(Vec::new()),
            ColumnType::Float => ColumnValues::Float(Vec::new()),
            ColumnType::Text => ColumnValues::Text(Vec::new()),
        };
        Self { name, values, integer_cells: Vec::new() }
    }

    /// Returns the name in the CSV header.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns one value per row.
    pub fn values(&self) -> &ColumnValues {
        &self.values
    }

    /// Returns the type of [`Self::values`].
    pub fn get_type(&self) -> ColumnType {
        match self.values {
            ColumnValues::Boolean(_) => ColumnType::Boolean,
            ColumnValues::Integer(_) => ColumnType::Integer,
            ColumnValues::Float(_) => ColumnType::Float,
            ColumnValues::Text(_) => ColumnType::Text,
        }
    }

    /// Returns the value at `row_index` of a float column, if it was pushed as an integer.
    pub(crate) fn find_integer_cell(&self, row_index: usize) -> Option<i64> {
        let cell_index = self.integer_cells.binary_search_by_key(&row_index, |cell| cell.0).ok()?;
        Some(self.integer_cells[cell_index].1)
    }

    /// Appends `cell`, or returns false if the column's type cannot represent it.
    #[must_use]
    pub(crate) fn try_push(&mut self, cell: &Value) -> bool {
        match (&mut self.values, cell) {
            (ColumnValues::Boolean(values), Value::Null | Value::Bool(_)) => values.push(cell.as_bool()),
            (ColumnValues::Integer(values), _) if cell.is_null() || cell.is_i64() => {
                values.push(cell.as_i64())
            }
            (ColumnValues::Float(values), Value::Null | Value::Number(_)) => {
                self.integer_cells.extend(cell.as_i64().map(|integer| (values.len(), integer)));
                values.push(cell.as_f64());
            }
            (ColumnValues::Text(values), Value::Null) => values.push(None),
            (ColumnValues::Text(values), Value::String(text)) => push_text(values, text),
            (ColumnValues::Text(values), _) => push_text(values, &cell.to_string()),
            _ => return false,
        }
        true
    }

    /// Appends the values of `other`, which has the same type.
    pub(crate) fn append(&mut self, other: Self) {
        match (&mut self.values, other.values) {
            (ColumnValues::Boolean(values), ColumnValues::Boolean(suffix)) => values.extend(suffix),
            (ColumnValues::Integer(values), ColumnValues::Integer(suffix)) => values.extend(suffix),
            (ColumnValues::Float(values), ColumnValues::Float(suffix)) => {
                let row_offset = values.len();
                let integer_cells = other.integer_cells.into_iter();
                self.integer_cells
                    .extend(integer_cells.map(|(index, integer)| (row_offset + index, integer)));
                values.extend(suffix);
            }
            (ColumnValues::Text(values), ColumnValues::Text(suffix)) => values.extend(suffix),
            _ => unreachable!("the partitions of a table have the same schema"),
        }
    }
}

/// Consecutive equal values share one allocation, because key columns repeat a value for many rows.
fn push_text(values: &mut Vec<Option<Arc<str>>>, text: &str) {
    let previous = values.last().and_then(Option::as_ref).filter(|previous| previous.as_ref() == text);
    values.push(Some(previous.map_or_else(|| text.into(), Arc::clone)));
}
