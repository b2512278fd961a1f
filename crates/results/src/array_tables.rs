//! The `tuning` and `mean_matched` tables, which require per-neuron arrays. The arrays are large, so only the last
//! epoch's are loaded, once for both tables.

use itertools::Itertools;
use mcctl_stats::{LayerSummary, MeanMatchedFano, compute_mean_matched_fano};
use rayon::prelude::*;
use serde_json::{Value, json};

use crate::column::ColumnType::{Float, Integer};
use crate::error::ResultsError;
use crate::model::{MeasuredValue, ModelResults};
use crate::model_table::ModelTableBuilder;
use crate::rows::{LAYER_KEY_COLUMNS, build_layer_row};
use crate::schema::{Field, Schema, read_fields};
use crate::sweep::SweepResults;
use crate::table::Table;
use crate::tuning::{self, Tuning};

/// The name of the table of tuning curves.
pub const TUNING_TABLE: &str = "tuning";
/// The name of the table of mean-matched Fano factors.
pub const MEAN_MATCHED_TABLE: &str = "mean_matched";

const MEAN_MATCHED_FIELDS: &[Field<MeanMatchedFano>] = &[
    Field::new("fano_matched", Float, |matched| json!(matched.fano)),
    Field::new("error_factor", Float, |matched| json!(matched.error_factor)),
    Field::new("cells_matched", Integer, |matched| json!(matched.neuron_stimulus_count)),
];

type VariabilityMeasurement = MeasuredValue<Vec<LayerSummary>>;
/// The mean and variance of each (stimulus, neuron) pair of each layer.
type MomentsByLayer = Vec<Vec<(f64, f64)>>;

/// The result of [`build_array_tables`].
pub struct ArrayTables {
    pub tuning: Table,
    pub mean_matched: Table,
}

/// Builds both tables. Fails if a required array file is unreadable.
pub fn build_array_tables(results: &SweepResults) -> Result<ArrayTables, ResultsError> {
    let tunings =
        results.plan.stimulus_tables.iter().flat_map(|table| Tuning::from_parameters(&table.parameters));
    let key_schema = Schema::default().with_columns(LAYER_KEY_COLUMNS);
    let tuning_schema = key_schema.clone().with_schema(tuning::build_schema(tunings, Integer));
    let tuning_builder = ModelTableBuilder::new(results, TUNING_TABLE, tuning_schema);
    let mean_matched_builder =
        ModelTableBuilder::new(results, MEAN_MATCHED_TABLE, key_schema.with_fields(MEAN_MATCHED_FIELDS));
    let partitions = results.models.par_iter().map(|model| {
        let [tuning_rows, matched_rows] = list_array_rows(results, model)?;
        Ok((
            tuning_builder.build_partition(model, tuning_rows)?,
            mean_matched_builder.build_partition(model, matched_rows)?,
        ))
    });
    let (tuning_partitions, matched_partitions) = partitions.collect::<Result<_, ResultsError>>()?;
    Ok(ArrayTables {
        tuning: tuning_builder.concatenate_partitions(tuning_partitions),
        mean_matched: mean_matched_builder.concatenate_partitions(matched_partitions),
    })
}

/// Returns the `tuning` rows and the `mean_matched` rows of `model`.
fn list_array_rows(
    results: &SweepResults,
    model: &ModelResults,
) -> Result<[Vec<Vec<Value>>; 2], ResultsError> {
    let last_epoch = model.variability.last().map(|measurement| measurement.condition.epoch);
    let measurements = model
        .variability
        .iter()
        .filter(|measurement| Some(measurement.condition.epoch) == last_epoch)
        .collect_vec();
    let has_fano = |measurement: &VariabilityMeasurement| {
        measurement.value.iter().any(|layer| layer.population.fano.value.is_some())
    };
    let can_match_means = measurements.iter().filter(|measurement| has_fano(measurement)).count() > 1;
    let (mut tuning_rows, mut conditions_to_match) = (Vec::new(), Vec::new());
    for measurement in measurements {
        let stimulus_table = results.plan.find_stimulus_table(&measurement.condition.analysis);
        let tunings =
            stimulus_table.iter().flat_map(|table| Tuning::from_parameters(&table.parameters)).collect_vec();
        let is_matched = can_match_means && has_fano(measurement);
        if tunings.is_empty() && !is_matched {
            continue;
        }
        let layer_sums = results.load_layer_sums(measurement)?;
        for (sums, tuning) in layer_sums.iter().cartesian_product(&tunings) {
            let rows = tuning.list_rows(&sums.population, |neuron| json!(neuron));
            tuning_rows.extend(
                rows.into_iter().map(|cells| build_layer_row(&measurement.condition, sums.layer, cells)),
            );
        }
        if is_matched {
            let layer_moments =
                layer_sums.iter().map(|sums| sums.population.list_debiased_moments().concat());
            conditions_to_match.push((measurement, layer_moments.collect_vec()));
        }
    }
    Ok([tuning_rows, list_mean_matched_rows(conditions_to_match)])
}

/// Matches the distributions of means across `conditions`, separately in each layer.
fn list_mean_matched_rows(mut conditions: Vec<(&VariabilityMeasurement, MomentsByLayer)>) -> Vec<Vec<Value>> {
    let mut rows = Vec::new();
    for layer_index in 0..conditions.iter().map(|(_, layers)| layers.len()).min().unwrap_or(0) {
        let moments_by_condition =
            conditions.iter_mut().map(|(_, layers)| std::mem::take(&mut layers[layer_index])).collect_vec();
        for ((measurement, _), matched_fano) in
            conditions.iter().zip(compute_mean_matched_fano(&moments_by_condition))
        {
            let layer = measurement.value[layer_index].layer;
            rows.push(build_layer_row(
                &measurement.condition,
                layer,
                read_fields(MEAN_MATCHED_FIELDS, &matched_fano),
            ));
        }
    }
    rows
}
