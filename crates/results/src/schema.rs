//! The names and types of a table's columns, and the fields that populate them.

use mcctl_spec::Plan;
use serde_json::Value;

use crate::column::ColumnType;

/// A column's name and type.
pub type ColumnSpec = (&'static str, ColumnType);

/// A column whose cells are read from values of type `T`.
pub struct Field<T> {
    pub name: &'static str,
    pub column_type: ColumnType,
    /// Returns null where the field is undefined.
    pub read_value: fn(&T) -> Value,
}

impl<T> Field<T> {
    pub(crate) const fn new(
        name: &'static str,
        column_type: ColumnType,
        read_value: fn(&T) -> Value,
    ) -> Self {
        Self { name, column_type, read_value }
    }
}

/// Reads one cell from `value` for each of `fields`.
pub fn read_fields<T>(fields: &[Field<T>], value: &T) -> impl Iterator<Item = Value> {
    fields.iter().map(move |field| (field.read_value)(value))
}

/// The names and types of a table's columns, in order.
#[derive(Clone, Debug, Default)]
pub struct Schema {
    pub(crate) columns: Vec<(String, ColumnType)>,
}

impl Schema {
    /// Appends `columns`.
    pub fn with_columns(
        mut self,
        columns: impl IntoIterator<Item = (impl Into<String>, ColumnType)>,
    ) -> Self {
        self.columns.extend(columns.into_iter().map(|(name, column_type)| (name.into(), column_type)));
        self
    }

    /// Appends one column for each of `fields`.
    pub fn with_fields<T>(self, fields: &[Field<T>]) -> Self {
        self.with_columns(fields.iter().map(|field| (field.name, field.column_type)))
    }

    /// Appends the columns that identify a grid point: one for each of `plan`'s axes, then `variant`.
    pub fn with_grid_point(self, plan: &Plan) -> Self {
        let axis_columns = plan.axis_names.iter().enumerate().map(|(axis_index, name)| {
            (name, ColumnType::infer(plan.points.iter().map(|point| &point.axis_values[axis_index])))
        });
        self.with_columns(axis_columns).with_columns([("variant", ColumnType::Text)])
    }

    /// Appends the columns of `other`.
    pub fn with_schema(self, other: Self) -> Self {
        self.with_columns(other.columns)
    }

    /// Iterates over the column names, in order.
    pub fn iter_column_names(&self) -> impl Iterator<Item = &str> {
        self.columns.iter().map(|(name, _)| name.as_str())
    }
}
