//! Loads a sweep's results from the store as tables of typed columns. It does not require a coordinator.
//!
//! [`SweepResults::load`] reads the results. [`build_table`] converts them to a [`Table`], whose [`Column`]s contain
//! booleans, integers, floats or text, with missing values. [`Table::to_csv`] serializes a report's `tables/*.csv`.

mod array_tables;
mod column;
mod csv_writer;
mod error;
pub mod fields;
mod model;
mod model_table;
pub mod population;
pub mod rows;
mod schema;
mod sweep;
mod sweep_tables;
mod table;
pub mod tuning;

pub use column::{Column, ColumnType, ColumnValues};
pub use error::{ResultsError, TableError};
pub use model::{MeasuredValue, MeasurementCondition, MissingResult, ModelResults};
pub use schema::{ColumnSpec, Field, Schema, read_fields};
pub use sweep::SweepResults;
pub use sweep_tables::{TableKind, build_table, build_tables};
pub use table::Table;
