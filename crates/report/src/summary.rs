//! Builds a sweep's `summary.json`: provenance, missing results, and each grid point's means over folds.

use itertools::Itertools;
use mcctl_results::fields::{
    ACCURACY_FIELDS, SATURATION_FIELDS, SHUFFLE_FIELDS, TEST_ACCURACY_FIELDS, VARIABILITY_FIELDS,
};
use mcctl_results::population::EXTENDED_FIELDS;
use mcctl_results::rows::{self, MeasurementRow, SAMPLE_SIZE_COLUMNS};
use mcctl_results::{Field, ModelResults, SweepResults};
use mcctl_spec::{Hardware, VERSION};
use rayon::prelude::*;
use serde_json::{Map, Value, json};

use crate::folds::{FoldGroup, ShuffleGain, group_last_epoch_rows, group_rows_by_condition};
use crate::groups::statistics::GAIN_BOUNDS;
use crate::scorecard::Scorecard;
use crate::status::get_state_name;

/// Builds the summary, except for the list of files, which is added when they are written.
pub fn build_summary(results: &SweepResults, scorecard: &Scorecard) -> Value {
    let SweepResults { status, plan, .. } = results;
    let device_entries = results.sum_hardware_usage().into_iter().map(|(Hardware { device, model, backend, precision }, (task_count, duration_seconds))| {
        json!({ "device": device, "model": model, "backend": backend, "precision": precision, "tasks": task_count, "seconds": duration_seconds })
    });
    let incomplete_models =
        results.models.iter().filter(|model| !model.missing_results.is_empty()).map(|model| {
            let mut entry = build_point_entry(results, model.point_index);
            entry
                .extend([("fold".into(), json!(model.fold)), ("lacks".into(), json!(model.missing_results))]);
            entry
        });
    json!({
        "mcctl": VERSION,
        "id": status.id,
        "name": status.name,
        "state": get_state_name(status),
        "complete": results.is_complete(),
        "tasks": status.task_count,
        "tasks_done": status.completed_task_count,
        "data": {
            "source": plan.data.source,
            "hash": plan.data.digest.to_string(),
            "images": plan.data.image_count,
            "shape": plan.data.shape,
            "classes": plan.data.class_names,
            "folds": plan.fold_count,
            "duplicate_test_images": plan.duplicate_test_image_counts,
        },
        "devices": device_entries.collect_vec(),
        "computed_by": results.list_versions(),
        "scorecard": scorecard,
        "missing": incomplete_models.collect_vec(),
        "failures": status.failures,
        "points": (0..plan.points.len()).into_par_iter().map(|index| summarize_point(results, index)).collect::<Vec<_>>(),
        "sweep_file": plan.source_text,
    })
}

fn build_point_entry(results: &SweepResults, point_index: usize) -> Map<String, Value> {
    let point = &results.plan.points[point_index];
    let grid_values =
        Map::from_iter(results.plan.axis_names.iter().cloned().zip(point.axis_values.iter().cloned()));
    Map::from_iter([("grid".into(), grid_values.into()), ("variant".into(), json!(point.variant_name))])
}

/// Summarizes every epoch of the shuffle test, and the last epoch of the other analyses.
fn summarize_point(results: &SweepResults, point_index: usize) -> Map<String, Value> {
    let fold_models = results.get_point_models(point_index);
    let shuffle_entries =
        group_rows_by_condition(fold_models, rows::list_shuffle_rows).into_iter().map(|group| {
            let mut entry = summarize_condition(&group, SHUFFLE_FIELDS);
            entry.insert("gain".into(), summarize_gain(group.compute_gain(|counts| counts.shuffled)));
            entry.insert(
                "gain_after_pool".into(),
                summarize_gain(group.compute_gain(|counts| counts.shuffled_after_pool)),
            );
            Value::from(entry)
        });
    let list_accuracy_rows = |model| rows::list_accuracy_rows(results, model);
    let list_test_accuracy_rows = |model| rows::list_test_accuracy_rows(results, model);
    let analysis_entries = [
        ("variability", summarize_last_epoch(fold_models, rows::list_variability_rows, VARIABILITY_FIELDS)),
        ("accuracy", summarize_last_epoch(fold_models, list_accuracy_rows, ACCURACY_FIELDS)),
        ("test_accuracy", summarize_last_epoch(fold_models, list_test_accuracy_rows, TEST_ACCURACY_FIELDS)),
        ("population", summarize_last_epoch(fold_models, rows::list_extended_rows, EXTENDED_FIELDS)),
        ("shuffle", shuffle_entries.collect()),
        ("saturation", summarize_last_epoch(fold_models, rows::list_saturation_rows, SATURATION_FIELDS)),
    ];
    let mut entry = build_point_entry(results, point_index);
    entry.extend(analysis_entries.map(|(name, value)| (name.to_owned(), value)));
    entry
}

fn summarize_last_epoch<'a, T: Clone + 'a>(
    fold_models: &'a [ModelResults],
    list_rows: impl Fn(&'a ModelResults) -> Vec<MeasurementRow<'a, T>>,
    fields: &[Field<T>],
) -> Value {
    group_last_epoch_rows(fold_models, list_rows)
        .iter()
        .map(|group| Value::from(summarize_condition(group, fields)))
        .collect()
}

fn summarize_condition<T: Clone>(group: &FoldGroup<T>, fields: &[Field<T>]) -> Map<String, Value> {
    let MeasurementRow { epoch, test_dropout, keys, sample_sizes, .. } = &group.rows[0];
    [("epoch", json!(epoch)), ("test_dropout", json!(test_dropout))]
        .into_iter()
        .chain(SAMPLE_SIZE_COLUMNS.iter().map(|(name, _)| *name).zip(sample_sizes.clone()))
        .chain(keys.iter().cloned())
        .chain([("folds", json!(group.folds))])
        .chain(fields.iter().map(|field| (field.name, json!(group.estimate_field(field)))))
        .map(|(name, value)| (name.to_owned(), value))
        .collect()
}

fn summarize_gain(ShuffleGain { differences, estimate, t_test: test }: ShuffleGain) -> Value {
    json!({
        "differences": differences,
        "mean": estimate.map(|estimate| estimate.mean),
        "interval": estimate.and_then(|estimate| estimate.compute_interval(GAIN_BOUNDS)),
        "t_test": test.ok(),
        "no_t_test_because": test.err(),
    })
}
