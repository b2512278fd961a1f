//! Aggregates a grid point's measurements over its folds.

use std::collections::BTreeMap;

use itertools::Itertools;
use mcctl_results::rows::MeasurementRow;
use mcctl_results::{Field, ModelResults};
use mcctl_stats::{AccuracyCounter, Estimate, ShuffleCounts, TTest};
use serde_json::json;

use crate::groups::statistics::compute_shuffle_gain;

/// One condition's rows, from each fold that measured it.
pub struct FoldGroup<'a, T: Clone> {
    /// The fold of each of `rows`.
    pub folds: Vec<usize>,
    /// Never empty.
    pub rows: Vec<MeasurementRow<'a, T>>,
}

/// The paired test of shuffled against intact accuracy, over folds.
pub struct ShuffleGain {
    /// Shuffled minus intact accuracy, in each fold.
    pub differences: Vec<f64>,
    pub estimate: Option<Estimate>,
    /// The t-test, or the reason why it is undefined.
    pub t_test: Result<TTest, &'static str>,
}

/// Groups the rows of all `fold_results` by condition, in order of first occurrence.
pub fn group_rows_by_condition<'a, T: Clone>(
    fold_results: &'a [ModelResults],
    list_rows: impl Fn(&'a ModelResults) -> Vec<MeasurementRow<'a, T>>,
) -> Vec<FoldGroup<'a, T>> {
    let (mut groups, mut group_indices) = (Vec::new(), BTreeMap::new());
    for model in fold_results {
        for row in list_rows(model) {
            let key = (row.epoch, json!([row.test_dropout, row.keys]).to_string());
            let index = *group_indices.entry(key).or_insert_with(|| {
                groups.push(FoldGroup { folds: Vec::new(), rows: Vec::new() });
                groups.len() - 1
            });
            groups[index].folds.push(model.fold);
            groups[index].rows.push(row);
        }
    }
    groups
}

/// Like [`group_rows_by_condition`], for only the last epoch that any fold has measured.
pub fn group_last_epoch_rows<'a, T: Clone>(
    fold_results: &'a [ModelResults],
    list_rows: impl Fn(&'a ModelResults) -> Vec<MeasurementRow<'a, T>>,
) -> Vec<FoldGroup<'a, T>> {
    let mut rows_by_fold = fold_results.iter().map(list_rows).collect_vec();
    let last_epoch = rows_by_fold.iter().filter_map(|rows| rows.last().map(|row| row.epoch)).max();
    rows_by_fold.iter_mut().for_each(|rows| rows.retain(|row| Some(row.epoch) == last_epoch));
    group_rows_by_condition(fold_results, |model| rows_by_fold[model.fold].clone())
}

impl<T: Clone> FoldGroup<'_, T> {
    /// Returns the mean and standard deviation of `field`, over the folds in which it is defined.
    pub fn estimate_field(&self, field: &Field<T>) -> Option<Estimate> {
        Estimate::from_values(self.rows.iter().filter_map(|row| (field.read_value)(&row.value).as_f64()))
    }
}

impl FoldGroup<'_, ShuffleCounts> {
    /// Tests the accuracy that `get_shuffled_counter` selects against intact accuracy.
    pub fn compute_gain(&self, get_shuffled_counter: fn(&ShuffleCounts) -> AccuracyCounter) -> ShuffleGain {
        let differences = self
            .rows
            .iter()
            .filter_map(|row| compute_shuffle_gain(&row.value, get_shuffled_counter))
            .collect_vec();
        let estimate = Estimate::from_values(differences.iter().copied());
        let t_test = estimate.ok_or("nothing was measured").and_then(|estimate| estimate.run_t_test());
        ShuffleGain { differences, estimate, t_test }
    }
}
