//! A sweep's tables. Each has one row per model and condition, and nothing is averaged over folds.

use std::str::FromStr;

use itertools::Itertools;
use mcctl_stats::PopulationStatistics;
use serde_json::{Value, json};

use crate::array_tables::{ArrayTables, MEAN_MATCHED_TABLE, TUNING_TABLE, build_array_tables};
use crate::column::ColumnType::{self, Float, Integer, Text};
use crate::error::{ResultsError, TableError};
use crate::fields::{
    ACCURACY_FIELDS, SATURATION_DIAGNOSTIC_FIELDS, SATURATION_FIELDS, SHUFFLE_FIELDS,
    VARIABILITY_DIAGNOSTIC_FIELDS, VARIABILITY_FIELDS,
};
use crate::model::{MeasuredValue, ModelResults};
use crate::model_table::{ModelTableBuilder, build_key_schema};
use crate::population::{self, DISTANCE_FIELDS, INFORMATION_FIELDS, STIMULUS_COLUMNS};
use crate::rows::{
    self, ACCURACY_KEY_COLUMNS, DECODER_KEY_COLUMNS, LAYER_KEY_COLUMNS, MeasurementRow, SAMPLE_SIZE_COLUMNS,
};
use crate::schema::{ColumnSpec, Field, Schema, read_fields};
use crate::sweep::SweepResults;
use crate::table::Table;

/// One of a sweep's tables. It parses from the stem of its CSV file, such as `mean_matched`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TableKind {
    /// Fano factors, correlations and modes, by layer.
    Variability,
    /// Classification accuracy, from training and from `[accuracy]`.
    Accuracy,
    /// Accuracy on intact and on shuffled trials.
    Shuffle,
    /// Decoder performance, by population size.
    Saturation,
    /// Loss, test accuracy and weight norms, by epoch.
    Training,
    /// The statistics of `[population]`, by layer.
    Population,
    /// Fisher information, by layer and population size.
    Information,
    /// Noise correlation, by layer and distance.
    Distance,
    /// Statistics by layer and stimulus, for supplied stimulus sets.
    Stimuli,
    /// Each neuron's mean and variance, by stimulus parameter value.
    Tuning,
    /// Fano factors with the means matched across conditions.
    MeanMatched,
}

impl TableKind {
    /// Every table, in the order of [`build_tables`].
    pub const ALL: [Self; 11] = [
        Self::Variability,
        Self::Accuracy,
        Self::Shuffle,
        Self::Saturation,
        Self::Training,
        Self::Population,
        Self::Information,
        Self::Distance,
        Self::Stimuli,
        Self::Tuning,
        Self::MeanMatched,
    ];

    /// Returns the stem of the table's CSV file.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Variability => "variability",
            Self::Accuracy => "accuracy",
            Self::Shuffle => "shuffle",
            Self::Saturation => "saturation",
            Self::Training => "training",
            Self::Population => "population",
            Self::Information => "information",
            Self::Distance => "distance",
            Self::Stimuli => "stimuli",
            Self::Tuning => TUNING_TABLE,
            Self::MeanMatched => MEAN_MATCHED_TABLE,
        }
    }
}

impl FromStr for TableKind {
    type Err = ResultsError;

    fn from_str(name: &str) -> Result<Self, ResultsError> {
        let kind = Self::ALL.into_iter().find(|kind| kind.as_str() == name);
        kind.ok_or_else(|| ResultsError::UnknownTable {
            name: name.into(),
            expected: Self::ALL.map(Self::as_str).into(),
        })
    }
}

/// Builds one table. It has all of its columns, but no rows, if the sweep has no such measurement.
pub fn build_table(results: &SweepResults, kind: TableKind) -> Result<Table, ResultsError> {
    let name = kind.as_str();
    let table = match kind {
        TableKind::Variability => {
            let field_lists = [VARIABILITY_FIELDS, VARIABILITY_DIAGNOSTIC_FIELDS];
            build_field_table(results, name, &LAYER_KEY_COLUMNS, &field_lists, rows::list_variability_rows)
        }
        TableKind::Accuracy => build_accuracy_table(results, name),
        TableKind::Shuffle => {
            build_field_table(results, name, &[], &[SHUFFLE_FIELDS], rows::list_shuffle_rows)
        }
        TableKind::Saturation => {
            let field_lists = [SATURATION_FIELDS, SATURATION_DIAGNOSTIC_FIELDS];
            build_field_table(results, name, &DECODER_KEY_COLUMNS, &field_lists, rows::list_saturation_rows)
        }
        TableKind::Training => build_training_table(results, name),
        TableKind::Population => build_population_table(results, name),
        TableKind::Information => {
            build_curve_table(results, name, INFORMATION_FIELDS, population::get_information_curve)
        }
        TableKind::Distance => {
            build_curve_table(results, name, DISTANCE_FIELDS, population::get_distance_bins)
        }
        TableKind::Stimuli => build_stimulus_table(results, name),
        TableKind::Tuning => Ok(build_array_tables(results)?.tuning),
        TableKind::MeanMatched => Ok(build_array_tables(results)?.mean_matched),
    };
    Ok(table?)
}

/// Builds every table of [`TableKind::ALL`], loading each array file once.
pub fn build_tables(results: &SweepResults) -> Result<Vec<Table>, ResultsError> {
    let ArrayTables { tuning, mean_matched } = build_array_tables(results)?;
    let kinds =
        TableKind::ALL.into_iter().filter(|kind| !matches!(kind, TableKind::Tuning | TableKind::MeanMatched));
    kinds.map(|kind| build_table(results, kind)).chain([Ok(tuning), Ok(mean_matched)]).collect()
}

/// Builds a table of `key_columns`, then the fields in `field_lists`, then the sample sizes.
fn build_field_table<'a, T: Clone + 'a>(
    results: &'a SweepResults,
    name: &'static str,
    key_columns: &[ColumnSpec],
    field_lists: &[&[Field<T>]],
    list_rows: impl Fn(&'a ModelResults) -> Vec<MeasurementRow<'a, T>> + Sync,
) -> Result<Table, TableError> {
    let key_schema = Schema::default().with_columns(key_columns.iter().copied());
    let schema =
        field_lists.iter().copied().fold(key_schema, Schema::with_fields).with_columns(SAMPLE_SIZE_COLUMNS);
    let read_cells = |value: &T| field_lists.iter().flat_map(|fields| read_fields(fields, value)).collect();
    ModelTableBuilder::new(results, name, schema)
        .build(|model| list_rows(model).into_iter().map(|row| row.into_cells(read_cells)).collect())
}

/// Builds a table with one row for each point of each layer's `get_curve`.
fn build_curve_table<T: Clone>(
    results: &SweepResults,
    name: &'static str,
    fields: &[Field<T>],
    get_curve: fn(&PopulationStatistics) -> &[T],
) -> Result<Table, TableError> {
    build_field_table(results, name, &LAYER_KEY_COLUMNS, &[fields], |model| {
        rows::list_population_rows(model, get_curve)
    })
}

/// The key column `source` is last in this table.
fn build_accuracy_table(results: &SweepResults, name: &'static str) -> Result<Table, TableError> {
    let schema = Schema::default()
        .with_fields(ACCURACY_FIELDS)
        .with_columns(SAMPLE_SIZE_COLUMNS)
        .with_columns(ACCURACY_KEY_COLUMNS);
    ModelTableBuilder::new(results, name, schema).build(|model| {
        let rows = rows::list_accuracy_rows(results, model).into_iter().map(|mut row| {
            let keys = std::mem::take(&mut row.keys);
            let mut cells = row.into_cells(|counts| read_fields(ACCURACY_FIELDS, counts).collect());
            cells.extend(keys.into_iter().map(|(_, key)| key));
            cells
        });
        rows.collect()
    })
}

fn build_training_table(results: &SweepResults, name: &'static str) -> Result<Table, TableError> {
    let architectures = results.plan.runs.iter().map(|run| &run.training_config.architecture);
    let layers =
        architectures.map(|architecture| architecture.list_layers()).max_by_key(Vec::len).unwrap_or_default();
    let schema = Schema::default()
        .with_columns([("loss", Float), ("test_accuracy", Float)])
        .with_columns(layers.iter().map(|layer| (format!("weight_norm_{}", layer.number), Float)));
    ModelTableBuilder::new(results, name, schema).build(|model| {
        let dropout_rate = results.get_training_config(model).architecture.get_common_dropout_rate();
        let rows = (1..).zip(&model.epoch_summaries).map(|(epoch, summary): (u32, _)| {
            let cells = [
                json!(epoch),
                json!(dropout_rate),
                json!(summary.loss),
                json!(summary.test_accuracy.compute_accuracy()),
            ];
            let weight_norm_cells =
                layers.iter().map(|layer| json!(summary.weight_norms.get(layer.block_index())));
            cells.into_iter().chain(weight_norm_cells).collect()
        });
        rows.collect()
    })
}

fn build_population_table(results: &SweepResults, name: &'static str) -> Result<Table, TableError> {
    let schema = Schema::default()
        .with_columns(LAYER_KEY_COLUMNS)
        .with_schema(population::build_schema())
        .with_columns(SAMPLE_SIZE_COLUMNS);
    ModelTableBuilder::new(results, name, schema).build(|model| {
        let rows = rows::list_population_rows(model, std::slice::from_ref);
        rows.into_iter().map(|row| row.into_cells(population::read_cells)).collect()
    })
}

/// A parameter whose name collides with another column's is prefixed with `stimulus_`.
fn build_stimulus_table(results: &SweepResults, name: &'static str) -> Result<Table, TableError> {
    let plan = &results.plan;
    let key_schema = Schema::default()
        .with_columns(LAYER_KEY_COLUMNS)
        .with_columns([("stimulus", Integer), ("name", Text)]);
    let reserved_schema =
        build_key_schema(results).with_schema(key_schema.clone()).with_columns(STIMULUS_COLUMNS);
    let iter_parameters = || plan.stimulus_tables.iter().flat_map(|table| &table.parameters);
    let parameter_names = iter_parameters().map(|(name, _)| name).unique().collect_vec();
    let parameter_columns = parameter_names.iter().map(|&name| {
        let values =
            iter_parameters().filter(|parameter| parameter.0 == *name).flat_map(|(_, values)| values);
        let prefix =
            if reserved_schema.iter_column_names().contains(name.as_str()) { "stimulus_" } else { "" };
        (format!("{prefix}{name}"), ColumnType::infer(values))
    });
    let schema = key_schema.with_columns(parameter_columns).with_columns(STIMULUS_COLUMNS);
    ModelTableBuilder::new(results, name, schema).build(|model| {
        let mut rows = Vec::new();
        for MeasuredValue { condition, value: layers, .. } in &model.variability {
            let Some(stimulus_table) = plan.find_stimulus_table(&condition.analysis) else { continue };
            let find_parameter =
                |name: &&String| stimulus_table.parameters.iter().find(|parameter| parameter.0 == **name);
            let parameters = parameter_names.iter().map(find_parameter).collect_vec();
            for (summary, (stimulus_index, stimulus_name)) in
                layers.iter().cartesian_product(stimulus_table.stimulus_names.iter().enumerate())
            {
                let parameter_cells = parameters.iter().map(|parameter| {
                    parameter.map_or(Value::Null, |(_, values)| values[stimulus_index].clone())
                });
                let cells = [json!(stimulus_index), json!(stimulus_name)].into_iter().chain(parameter_cells);
                let cells = cells.chain(population::read_stimulus_cells(summary, stimulus_index));
                rows.push(rows::build_layer_row(condition, summary.layer, cells));
            }
        }
        rows
    })
}
