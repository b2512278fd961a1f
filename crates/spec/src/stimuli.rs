//! Stimulus metadata: names and parameters.

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Digest;

/// The indices of two stimuli that differ in one parameter, and its increase from the first to the second.
pub type StimulusStep = (usize, usize, f64);

/// The metadata of a stored stimulus set.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StimulusTable {
    /// The name of the `[stimuli.NAME]` table, or the path of the images.
    pub name: String,
    #[serde(rename = "images")]
    pub images_digest: Digest,
    /// One per stimulus.
    #[serde(rename = "names")]
    pub stimulus_names: Vec<String>,
    /// Named columns with one value per stimulus: a number, a string, or null.
    pub parameters: Vec<(String, Vec<Value>)>,
}

/// Returns each numeric parameter that varies while all others are constant, with its steps.
pub fn find_parameter_steps(
    parameters: &[(String, Vec<Value>)],
) -> impl Iterator<Item = (&str, Vec<StimulusStep>)> {
    let steps_by_parameter = parameters.iter().enumerate().map(|(column_index, (name, values))| {
        let format_other_values = |stimulus_index: usize| {
            let other_columns = parameters
                .iter()
                .enumerate()
                .filter(|&(other_column_index, _)| other_column_index != column_index);
            other_columns.map(|(_, (_, values))| &values[stimulus_index]).join("\n")
        };
        let numeric_values =
            values.iter().enumerate().filter_map(|(stimulus, value)| Some((stimulus, value.as_f64()?)));
        let series =
            numeric_values.into_group_map_by(|&(stimulus, _)| format_other_values(stimulus)).into_values();
        (name.as_str(), series.sorted_by_key(|series| series[0].0).flat_map(compute_steps).collect_vec())
    });
    steps_by_parameter.filter(|(_, steps)| !steps.is_empty())
}

/// Returns a step from each stimulus to the stimulus with the next higher value.
fn compute_steps(mut values: Vec<(usize, f64)>) -> Vec<StimulusStep> {
    values.sort_by(|(_, first), (_, second)| first.total_cmp(second));
    let steps = values.into_iter().tuple_windows().map(|(low, high)| (low.0, high.0, high.1 - low.1));
    steps.filter(|step| step.2 > 0.0).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn each_step_changes_exactly_one_parameter() {
        let create_column = |name: &str, values: Value| (name.to_owned(), values.as_array().unwrap().clone());
        let parameters = [
            create_column("angle", json!([30, 0, 10, 0, 10, null])),
            create_column("shape", json!(["bar", "bar", "bar", "dot", "dot", "dot"])),
            create_column("size", json!([1, 1, 1, 1, 1, 1])),
        ];
        assert_eq!(
            find_parameter_steps(&parameters).collect_vec(),
            [("angle", vec![(1, 2, 10.0), (2, 0, 20.0), (3, 4, 10.0)])]
        );
    }
}
