//! Assembles a sweep's table from the rows of each of its models.

use rayon::prelude::*;
use serde_json::{Value, json};

use crate::column::ColumnType::{Float, Integer};
use crate::error::TableError;
use crate::model::ModelResults;
use crate::schema::Schema;
use crate::sweep::SweepResults;
use crate::table::Table;

/// Builds a table whose columns are the grid point, `fold`, `epoch` and `test_dropout`, then those of a given schema.
///
/// A model's rows start at `epoch`; the builder supplies the cells before it.
pub struct ModelTableBuilder<'a> {
    results: &'a SweepResults,
    name: &'static str,
    schema: Schema,
}

impl<'a> ModelTableBuilder<'a> {
    /// Creates a builder for the table `name`, whose columns are the key columns followed by `schema`.
    pub fn new(results: &'a SweepResults, name: &'static str, schema: Schema) -> Self {
        Self { results, name, schema: build_key_schema(results).with_schema(schema) }
    }

    /// Builds the table from `list_rows` of every model, in parallel.
    pub fn build(
        &self,
        list_rows: impl Fn(&'a ModelResults) -> Vec<Vec<Value>> + Sync,
    ) -> Result<Table, TableError> {
        let partitions =
            self.results.models.par_iter().map(|model| self.build_partition(model, list_rows(model)));
        Ok(self.concatenate_partitions(partitions.collect::<Result<_, _>>()?))
    }

    /// Builds a table of only `model`'s `rows`.
    pub fn build_partition(&self, model: &ModelResults, rows: Vec<Vec<Value>>) -> Result<Table, TableError> {
        let point = &self.results.plan.points[model.point_index];
        let key_cells = [&point.axis_values[..], &[json!(point.variant_name), json!(model.fold)]].concat();
        Table::from_prefixed_rows(self.name, &self.schema, &key_cells, rows)
    }

    /// Concatenates tables from [`Self::build_partition`].
    pub fn concatenate_partitions(&self, partitions: Vec<Table>) -> Table {
        Table::from_partitions(self.name, &self.schema, partitions)
    }
}

/// Returns the columns with which every table of `results` starts.
pub fn build_key_schema(results: &SweepResults) -> Schema {
    let model_columns = [("fold", Integer), ("epoch", Integer), ("test_dropout", Float)];
    Schema::default().with_grid_point(&results.plan).with_columns(model_columns)
}
