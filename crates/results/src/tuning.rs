//! Averages responses by the value of a stimulus parameter.

use itertools::Itertools;
use mcctl_stats::{Estimate, PopulationSums};
use ndarray::{Array2, ArrayView1};
use serde_json::{Value, json};

use crate::column::ColumnType::{self, Float, Text};
use crate::schema::Schema;

/// A parameter with more distinct values has no tuning curve.
const MAX_LEVEL_COUNT: usize = 100;

/// The stimuli, grouped by their value of one parameter.
pub struct Tuning<'a> {
    /// The parameter's name.
    pub parameter_name: &'a str,
    /// Each distinct value with its stimulus indices. Numbers are ascending, and text is in order of first occurrence.
    pub levels: Vec<(&'a Value, Vec<usize>)>,
}

impl<'a> Tuning<'a> {
    /// Returns a tuning for each of `parameters` that has 2 to 100 distinct values. A parameter is a name, and one
    /// value per stimulus.
    pub fn from_parameters(parameters: &'a [(String, Vec<Value>)]) -> impl Iterator<Item = Self> {
        let create_tuning = |(parameter_name, values): &'a (String, Vec<Value>)| {
            let defined_stimulus_indices = (0..values.len()).filter(|&stimulus| !values[stimulus].is_null());
            let mut levels =
                Vec::from_iter(defined_stimulus_indices.into_group_map_by(|&stimulus| &values[stimulus]));
            let get_sort_key = |(value, stimulus_indices): &(&Value, Vec<usize>)| {
                value.as_f64().unwrap_or(stimulus_indices[0] as f64)
            };
            levels.sort_by(|a, b| get_sort_key(a).total_cmp(&get_sort_key(b)));
            Self { parameter_name, levels }
        };
        parameters
            .iter()
            .map(create_tuning)
            .filter(|tuning| (2..=MAX_LEVEL_COUNT).contains(&tuning.levels.len()))
    }

    /// Reduces `statistic_matrix` from `[stimulus, neuron]` to `[level, neuron]`, averaging over the other parameters.
    pub fn average_by_level(&self, statistic_matrix: &Array2<f64>) -> Array2<f64> {
        Array2::from_shape_fn((self.levels.len(), statistic_matrix.ncols()), |(level, neuron)| {
            average_over_stimuli(statistic_matrix.column(neuron), &self.levels[level].1).unwrap_or(f64::NAN)
        })
    }

    /// Returns one row of [`build_schema`] per level and neuron. `get_neuron_label` maps a neuron's index to its label.
    pub fn list_rows(
        &self,
        sums: &PopulationSums,
        get_neuron_label: impl Fn(usize) -> Value,
    ) -> Vec<Vec<Value>> {
        let means = self.average_by_level(&sums.to_mean_matrix());
        let variances = self.average_by_level(&sums.to_variance_matrix());
        let rows = means.indexed_iter().map(|((level, neuron), mean)| {
            let variance = Some(variances[[level, neuron]]).filter(|_| !mean.is_nan());
            let value = self.levels[level].0.clone();
            vec![json!(self.parameter_name), value, get_neuron_label(neuron), json!(mean), json!(variance)]
        });
        rows.collect()
    }
}

/// Returns the mean of the finite `values` at `stimulus_indices`, or `None` if there are none.
pub fn average_over_stimuli<'a>(
    values: impl Into<ArrayView1<'a, f64>>,
    stimulus_indices: &[usize],
) -> Option<f64> {
    let values = values.into();
    Some(Estimate::from_values(stimulus_indices.iter().filter_map(|&index| values.get(index).copied()))?.mean)
}

/// Returns the columns of [`Tuning::list_rows`], for a table of all of `tunings`.
pub fn build_schema<'a>(tunings: impl Iterator<Item = Tuning<'a>>, neuron_type: ColumnType) -> Schema {
    let value_type = ColumnType::infer(tunings.flat_map(|tuning| tuning.levels).map(|(value, _)| value));
    Schema::default().with_columns([
        ("parameter", Text),
        ("value", value_type),
        ("neuron", neuron_type),
        ("mean", Float),
        ("variance", Float),
    ])
}
