//! A column-oriented table, built from rows of JSON values.

use serde_json::Value;

use crate::column::Column;
use crate::error::TableError;
use crate::schema::Schema;

/// A named table of typed columns of equal length.
#[derive(Clone, Debug, PartialEq)]
pub struct Table {
    name: String,
    columns: Vec<Column>,
    row_count: usize,
}

impl Table {
    /// Builds a table from `rows`, in which null is a missing value. Fails if a row does not match `schema`.
    pub fn from_rows(
        name: &str,
        schema: &Schema,
        rows: impl IntoIterator<Item = Vec<Value>>,
    ) -> Result<Self, TableError> {
        Self::from_prefixed_rows(name, schema, &[], rows)
    }

    /// Like [`Self::from_rows`], with `prefix_cells` at the start of every row.
    pub(crate) fn from_prefixed_rows(
        name: &str,
        schema: &Schema,
        prefix_cells: &[Value],
        rows: impl IntoIterator<Item = Vec<Value>>,
    ) -> Result<Self, TableError> {
        let mut table = Self::new(name, schema);
        for row in rows {
            let (expected, actual) = (table.columns.len(), prefix_cells.len() + row.len());
            if actual != expected {
                return Err(TableError::RowLength { table: table.name, expected, actual });
            }
            for (column, cell) in table.columns.iter_mut().zip(prefix_cells.iter().chain(&row)) {
                if !column.try_push(cell) {
                    let (column, expected) = (column.name().to_owned(), column.get_type());
                    return Err(TableError::CellType {
                        table: table.name,
                        column,
                        expected,
                        actual: cell.to_string(),
                    });
                }
            }
            table.row_count += 1;
        }
        Ok(table)
    }

    /// Concatenates the rows of `partitions`, all of which were built with `schema`.
    pub(crate) fn from_partitions(name: &str, schema: &Schema, partitions: Vec<Self>) -> Self {
        let mut table = Self::new(name, schema);
        for partition in partitions {
            table
                .columns
                .iter_mut()
                .zip(partition.columns)
                .for_each(|(column, suffix)| column.append(suffix));
            table.row_count += partition.row_count;
        }
        table
    }

    fn new(name: &str, schema: &Schema) -> Self {
        let columns =
            schema.columns.iter().map(|(name, column_type)| Column::new(name.clone(), *column_type));
        Self { name: name.into(), columns: columns.collect(), row_count: 0 }
    }

    /// Returns the name, which is the stem of the CSV file.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the columns, in the order of the CSV file.
    pub fn columns(&self) -> &[Column] {
        &self.columns
    }

    /// Returns the length of every column.
    pub fn row_count(&self) -> usize {
        self.row_count
    }

    /// Returns the first column with `name`.
    pub fn find_column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name() == name)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::column::ColumnType::{self, Boolean, Float, Integer, Text};
    use crate::column::ColumnValues;

    #[test]
    fn inferred_type_is_the_narrowest_that_represents_every_cell() {
        for (cells, expected) in [
            (json!([1, null, -2]), Integer),
            (json!([0, 0.5]), Float),
            (json!([null]), Float),
            (json!([true, null]), Boolean),
            (json!([true, 1]), Text),
            (json!([0.5, [0.5, 0]]), Text),
            (json!([u64::MAX]), Text),
        ] {
            assert_eq!(ColumnType::infer(cells.as_array().unwrap()), expected, "{cells}");
        }
    }

    #[test]
    fn columns_have_the_declared_type_even_if_every_value_is_missing() {
        let schema =
            Schema::default().with_columns([("count", Integer), ("rate", Float), ("channels", Text)]);
        let rows =
            [vec![json!(null), json!(0), json!([4, 8])], vec![json!(null), json!(f64::NAN), json!(null)]];
        let table = Table::from_rows("test", &schema, rows).unwrap();
        let get_values = |name| table.find_column(name).unwrap().values();
        assert_eq!(table.row_count(), 2);
        assert_eq!(get_values("count"), &ColumnValues::Integer(vec![None, None]));
        assert_eq!(get_values("rate"), &ColumnValues::Float(vec![Some(0.0), None]));
        assert_eq!(get_values("channels"), &ColumnValues::Text(vec![Some("[4,8]".into()), None]));
    }

    #[test]
    fn rows_that_do_not_match_the_schema_are_rejected() {
        let schema = Schema::default().with_columns([("count", Integer)]);
        let get_error = |row| Table::from_rows("test", &schema, [row]).unwrap_err();
        assert!(matches!(get_error(vec![json!(0.5)]), TableError::CellType { expected: Integer, .. }));
        assert!(matches!(get_error(Vec::new()), TableError::RowLength { expected: 1, actual: 0, .. }));
    }
}
