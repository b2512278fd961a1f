//! Selects grid points and variants by name.

use itertools::Itertools;
use mcctl_spec::{GridPoint, Plan};
use serde_json::Value;

use crate::error::SelectionError;

/// Returns the indices of the points in `plan` that match every filter, and fails if there is none.
///
/// A filter is a variant's name, or `KEY=VALUE` for a grid axis. With no filters, every point matches.
pub fn find_matching_points(plan: &Plan, filters: &[String]) -> Result<Vec<usize>, SelectionError> {
    let point_indices =
        plan.points.iter().positions(|point| matches_filters(plan, point, filters)).collect_vec();
    match point_indices.is_empty() {
        true => Err(SelectionError::NoModel { model_names: list_point_names(plan) }),
        false => Ok(point_indices),
    }
}

/// Returns the only point that matches every filter. With no filters, variants are ignored.
pub(crate) fn find_unique_point<'a>(
    plan: &'a Plan,
    filters: &[String],
) -> Result<&'a GridPoint, SelectionError> {
    let is_match = |point: &&GridPoint| match filters {
        [] => point.variant_name.is_none(),
        _ => matches_filters(plan, point, filters),
    };
    let points = plan.points.iter().filter(is_match);
    points.exactly_one().map_err(|_| SelectionError::ModelNotUnique { model_names: list_point_names(plan) })
}

fn matches_filters(plan: &Plan, point: &GridPoint, filters: &[String]) -> bool {
    filters.iter().all(|filter| match &point.variant_name {
        Some(variant_name) => variant_name == filter,
        None => plan.axis_names.iter().zip(&point.axis_values).any(|(axis, value)| {
            let value_text =
                filter.strip_prefix(axis).and_then(|suffix| suffix.trim_start().strip_prefix('='));
            value_text.is_some_and(|value_text| parses_as_value(value_text, value))
        }),
    })
}

fn list_point_names(plan: &Plan) -> Vec<String> {
    plan.points.iter().map(|point| plan.describe_point(point)).filter(|name| !name.is_empty()).collect()
}

/// Returns whether `value_text` parses as `value`. For example, `1e-3` parses as 0.001.
fn parses_as_value(value_text: &str, value: &Value) -> bool {
    match (value_text.trim().parse::<f64>(), value.as_f64()) {
        (Ok(actual), Some(expected)) => actual == expected,
        _ => {
            value.as_str() == Some(value_text.trim())
                || serde_json::from_str::<Value>(value_text).is_ok_and(|parsed_value| parsed_value == *value)
        }
    }
}
