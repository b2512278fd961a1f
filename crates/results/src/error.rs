//! The errors of loading results and building tables.

use crate::column::ColumnType;

type BoxedError = Box<dyn std::error::Error + Send + Sync>;

/// A failure to load a sweep's results, or to build one of its tables.
#[derive(Debug, thiserror::Error)]
pub enum ResultsError {
    /// The sweep's plan is missing from the store, or is corrupt.
    #[error(transparent)]
    UnreadablePlan(BoxedError),
    /// Results that the sweep had when it ended are no longer in the store, so its means would change.
    #[error(transparent)]
    LostResults(BoxedError),
    /// A task result or array file cannot be read or decoded.
    #[error(
        "{sweep_name} ({sweep_id}): {cause}; run `mcctl retry {sweep_id}` to recompute the missing results"
    )]
    UnreadableResult { sweep_name: String, sweep_id: String, cause: String },
    /// No table has `name`. `expected` lists the valid names.
    #[error("unknown table `{name}`; expected one of {}", expected.join(", "))]
    UnknownTable { name: String, expected: Vec<&'static str> },
    #[error(transparent)]
    Table(#[from] TableError),
}

/// A failure to build or serialize a table.
#[derive(Debug, thiserror::Error)]
pub enum TableError {
    /// A row has more or fewer cells than the schema has columns.
    #[error("table `{table}` has {expected} columns, but a row has {actual} cells")]
    RowLength { table: String, expected: usize, actual: usize },
    /// A column's type cannot represent a cell. `actual` is the cell as JSON.
    #[error("column `{column}` of table `{table}` has type {expected:?}, which cannot represent {actual}")]
    CellType { table: String, column: String, expected: ColumnType, actual: String },
    #[error("cannot serialize a table as CSV")]
    Csv(#[from] csv::Error),
}
