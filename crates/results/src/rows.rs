//! Flattens a model's measurements into rows, each of which pairs a value with its condition.

use std::borrow::Cow;

use mcctl_stats::saturation::DecoderResult;
use mcctl_stats::{AccuracyCounts, ExtendedStatistics, LayerSummary, PopulationStatistics, ShuffleCounts};
use serde_json::{Value, json};

use crate::column::ColumnType::{Boolean, Float, Integer, Text};
use crate::model::{MeasuredValue, MeasurementCondition, ModelResults};
use crate::schema::ColumnSpec;
use crate::sweep::SweepResults;

/// The columns of [`MeasurementRow::sample_sizes`].
pub const SAMPLE_SIZE_COLUMNS: [ColumnSpec; 2] = [("images", Integer), ("trials", Integer)];

pub(crate) const LAYER_KEY_COLUMNS: [ColumnSpec; 4] =
    [("contrast", Float), ("input_noise", Float), ("input_noise_per_trial", Boolean), ("layer", Integer)];
pub(crate) const DECODER_KEY_COLUMNS: [ColumnSpec; 3] =
    [("neurons", Integer), ("subset", Integer), ("shuffled", Boolean)];
/// Whether `training` or the `accuracy` analysis measured an accuracy. They use different images.
pub(crate) const ACCURACY_KEY_COLUMNS: [ColumnSpec; 1] = [("source", Text)];

/// Column names with their cells.
pub type KeyCells = Vec<(&'static str, Value)>;

/// One value of one model, with the cells that identify its condition.
#[derive(Clone)]
pub struct MeasurementRow<'a, T: Clone> {
    pub epoch: u32,
    /// `None` for training rates that differ between layers.
    pub test_dropout: Option<f64>,
    /// The key columns that are specific to the table, such as `layer`.
    pub keys: KeyCells,
    /// The numbers of images and of trials per image, which can differ between folds.
    pub sample_sizes: [Value; 2],
    pub value: Cow<'a, T>,
}

impl<'a, T: Clone> MeasurementRow<'a, T> {
    fn new(condition: &MeasurementCondition, keys: KeyCells, value: &'a T) -> Self {
        Self {
            epoch: condition.epoch,
            test_dropout: condition.test_dropout,
            keys,
            sample_sizes: [
                json!(condition.analysis.stimulus_count()),
                json!(condition.analysis.trial_count()),
            ],
            value: Cow::Borrowed(value),
        }
    }

    /// Returns the epoch, the test dropout rate, the keys, the cells from `read_cells`, and the sample sizes.
    pub(crate) fn into_cells(self, read_cells: impl Fn(&T) -> Vec<Value>) -> Vec<Value> {
        [json!(self.epoch), json!(self.test_dropout)]
            .into_iter()
            .chain(self.keys.into_iter().map(|(_, key)| key))
            .chain(read_cells(&self.value))
            .chain(self.sample_sizes)
            .collect()
    }
}

/// Returns one row per `[variability]` measurement and layer.
pub fn list_variability_rows(model: &ModelResults) -> Vec<MeasurementRow<'_, LayerSummary>> {
    let rows = model.variability.iter().flat_map(|MeasuredValue { condition, value, .. }| {
        value
            .iter()
            .map(|summary| MeasurementRow::new(condition, list_layer_keys(condition, summary.layer), summary))
    });
    rows.collect()
}

/// Returns one row per `[population]` measurement and layer, with the statistics that `[variability]` does not have.
pub fn list_extended_rows(model: &ModelResults) -> Vec<MeasurementRow<'_, ExtendedStatistics>> {
    list_population_rows(model, |statistics| std::slice::from_ref(&statistics.extended))
}

/// Returns one row per `[population]` measurement, layer, and element of that layer's `get_values`.
pub(crate) fn list_population_rows<T: Clone>(
    model: &ModelResults,
    get_values: fn(&PopulationStatistics) -> &[T],
) -> Vec<MeasurementRow<'_, T>> {
    let mut rows = Vec::new();
    for MeasuredValue { condition, value: layers, .. } in &model.population {
        for statistics in layers {
            let keys = list_layer_keys(condition, statistics.basic.layer);
            rows.extend(
                get_values(statistics)
                    .iter()
                    .map(|value| MeasurementRow::new(condition, keys.clone(), value)),
            );
        }
    }
    rows
}

/// Returns the rows of [`list_sampled_accuracy_rows`], and those of [`list_test_accuracy_rows`] for the epochs at
/// which `[accuracy]` did not measure the training rate. They are sorted by epoch.
pub fn list_accuracy_rows<'a>(
    results: &SweepResults,
    model: &'a ModelResults,
) -> Vec<MeasurementRow<'a, AccuracyCounts>> {
    let is_sampled = |epoch: u32| {
        let mut conditions = model.accuracy.iter().map(|measurement| &measurement.condition);
        conditions.any(|condition| condition.epoch == epoch && condition.is_training_rate)
    };
    let mut rows = list_sampled_accuracy_rows(model);
    rows.extend(list_test_accuracy_rows(results, model).into_iter().filter(|row| !is_sampled(row.epoch)));
    rows.sort_by_key(|row| row.epoch);
    rows
}

/// Returns one row per `[accuracy]` measurement, which is computed on `accuracy.images` images.
pub fn list_sampled_accuracy_rows(model: &ModelResults) -> Vec<MeasurementRow<'_, AccuracyCounts>> {
    let rows = model.accuracy.iter().map(|MeasuredValue { condition, value, .. }| {
        MeasurementRow::new(condition, zip_keys(ACCURACY_KEY_COLUMNS, [json!("accuracy")]), value)
    });
    rows.collect()
}

/// Returns one row per training epoch, which is computed on one trial of every test image.
pub fn list_test_accuracy_rows<'a>(
    results: &SweepResults,
    model: &'a ModelResults,
) -> Vec<MeasurementRow<'a, AccuracyCounts>> {
    let rows = (1..).zip(&model.epoch_summaries).map(|(epoch, summary)| MeasurementRow {
        epoch,
        test_dropout: results.get_training_config(model).architecture.get_common_dropout_rate(),
        keys: zip_keys(ACCURACY_KEY_COLUMNS, [json!("training")]),
        sample_sizes: [json!(summary.test_accuracy.total_count), json!(1)],
        value: Cow::Owned(AccuracyCounts {
            single_trial: summary.test_accuracy,
            ..AccuracyCounts::default()
        }),
    });
    rows.collect()
}

/// Returns one row per `[shuffle]` measurement.
pub fn list_shuffle_rows(model: &ModelResults) -> Vec<MeasurementRow<'_, ShuffleCounts>> {
    model
        .shuffle
        .iter()
        .map(|measurement| MeasurementRow::new(&measurement.condition, Vec::new(), &measurement.value))
        .collect()
}

/// Returns one row per `[saturation]` measurement and decoder.
pub fn list_saturation_rows(model: &ModelResults) -> Vec<MeasurementRow<'_, DecoderResult>> {
    let rows = model.saturation.iter().flat_map(|MeasuredValue { condition, value, .. }| {
        value.iter().map(|decoder| {
            let cells = [json!(decoder.neuron_count), json!(decoder.subset_index), json!(decoder.shuffled)];
            MeasurementRow::new(condition, zip_keys(DECODER_KEY_COLUMNS, cells), decoder)
        })
    });
    rows.collect()
}

/// Returns the epoch, the test dropout rate and the cells of [`LAYER_KEY_COLUMNS`], followed by `cells`.
pub(crate) fn build_layer_row(
    condition: &MeasurementCondition,
    layer: usize,
    cells: impl IntoIterator<Item = Value>,
) -> Vec<Value> {
    let keys = list_layer_keys(condition, layer).into_iter().map(|(_, key)| key);
    [json!(condition.epoch), json!(condition.test_dropout)].into_iter().chain(keys).chain(cells).collect()
}

fn list_layer_keys(condition: &MeasurementCondition, layer: usize) -> KeyCells {
    let stimulus_config = condition.analysis.stimulus_config();
    let cells = [
        json!(stimulus_config.map(|config| config.contrast)),
        json!(stimulus_config.map(|config| config.input_noise)),
        json!(stimulus_config.map(|config| config.input_noise_per_trial)),
        json!(layer),
    ];
    zip_keys(LAYER_KEY_COLUMNS, cells)
}

fn zip_keys<const N: usize>(columns: [ColumnSpec; N], cells: [Value; N]) -> KeyCells {
    columns.into_iter().map(|(name, _)| name).zip(cells).collect()
}
