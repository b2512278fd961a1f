//! Compares stimulus labels, and parses them into parameter values.

use itertools::Itertools;
use serde_json::{Value, json};

/// The name of a stimulus parameter, and its value for each stimulus.
pub type ParameterColumn = (String, Vec<Value>);

/// Returns whether two labels are equal ignoring ASCII case, or parse as the same number.
pub fn is_same_label(left: &str, right: &str) -> bool {
    let (left, right) = (left.trim(), right.trim());
    left.eq_ignore_ascii_case(right) || left.parse::<f64>().is_ok_and(|number| right.parse() == Ok(number))
}

/// Splits `label_name` and `labels` at `/` into the columns that they were joined from. A column is numeric if
/// every value parses as a number.
pub fn parse_parameters(label_name: &str, labels: &[String]) -> Vec<ParameterColumn> {
    let is_joined = labels.iter().all(|label| label.matches('/').count() == label_name.matches('/').count());
    let max_field_count = if is_joined { usize::MAX } else { 1 };
    let rows = labels.iter().map(|label| label.splitn(max_field_count, '/').collect_vec()).collect_vec();
    let parse_column = |(index, name): (usize, &str)| {
        let numbers: Option<Vec<Value>> =
            rows.iter().map(|fields| fields[index].parse::<f64>().ok().map(Value::from)).collect();
        (name.into(), numbers.unwrap_or_else(|| rows.iter().map(|fields| json!(fields[index])).collect()))
    };
    label_name.splitn(max_field_count, '/').enumerate().map(parse_column).collect()
}
