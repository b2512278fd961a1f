//! Formats numbers, lists and tables for display.

use std::fmt::Display;

use comfy_table::{Table, presets};
use itertools::Itertools;

use crate::escape::escape_controls;

/// Formats `value` with `digit_count` significant digits and a Unicode minus sign.
pub fn format_rounded(value: f64, digit_count: usize) -> String {
    let value: f64 = format!("{value:.*e}", digit_count - 1).parse().unwrap_or(value);
    format_exact(value)
}

/// Formats both endpoints with 3 significant digits, or with the fewest that make them differ.
pub fn format_interval(interval: [f64; 2]) -> [String; 2] {
    let candidates =
        (3..=12).map(|digit_count| interval.map(|endpoint| format_rounded(endpoint, digit_count)));
    candidates.find_or_last(|[low, high]| low != high).unwrap_or_default()
}

/// Formats `value` without rounding, as for a dropout rate or an L2 coefficient.
pub fn format_exact(value: f64) -> String {
    let text = match value.abs() {
        0.0 => "0".into(),
        1e-4..1e6 => value.to_string(),
        _ => format!("{value:e}"),
    };
    text.replace('-', "−")
}

/// Formats `count` and `noun`, pluralized with `s`: `1 model`, `12 models`.
pub fn format_count(count: impl Display, noun: &str) -> String {
    let count = count.to_string();
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}

/// Joins `items` as an English list: `1, 2 and 5`.
pub fn format_list(items: impl IntoIterator<Item = impl Display>) -> String {
    let items = items.into_iter().collect_vec();
    match items.split_last() {
        Some((last_item, leading_items)) if !leading_items.is_empty() => {
            format!("{} and {last_item}", leading_items.iter().format(", "))
        }
        _ => items.iter().join(""),
    }
}

/// Formats `noun` followed by `items`: `seed 0`, `seeds 0 and 1`.
pub fn format_labeled_list(noun: &str, items: &[impl Display]) -> String {
    format!("{noun}{} {}", if items.len() == 1 { "" } else { "s" }, format_list(items))
}

/// Formats `noun` followed by the range of `sorted_items`: `epoch 5`, `epochs 1 to 45`.
pub fn format_range<T: Display + PartialEq>(noun: &str, sorted_items: &[T]) -> String {
    match sorted_items {
        [first, .., last] if first != last => format!("{noun}s {first} to {last}"),
        [item, ..] => format!("{noun} {item}"),
        [] => format!("no {noun}"),
    }
}

/// Formats a table with aligned columns and no borders. Control characters in cells are escaped.
pub fn format_table(
    header: impl IntoIterator<Item = impl ToString>,
    rows: impl IntoIterator<Item = Vec<String>>,
) -> String {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(header.into_iter().map(|name| escape_controls(&name.to_string())))
        .add_rows(rows.into_iter().map(|row| row.into_iter().map(|cell| escape_controls(&cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

/// Returns at most `max_count` evenly spaced `items`, including the first and the last.
pub fn subsample_evenly<T>(items: Vec<T>, max_count: usize) -> Vec<T> {
    let (last_index, step_count) = (items.len().saturating_sub(1).max(1), max_count.saturating_sub(1));
    items
        .into_iter()
        .enumerate()
        .dedup_by(|a, b| a.0 * step_count / last_index == b.0 * step_count / last_index)
        .map(|entry| entry.1)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_rounded_rounds_to_significant_digits() {
        let formatted = [0.68049, -0.0012345, 1234.5, 1e-5, 0.0, -0.0].map(|value| format_rounded(value, 3));
        assert_eq!(formatted, ["0.68", "−0.00123", "1230", "1e−5", "0", "0"]);
    }

    #[test]
    fn format_interval_keeps_endpoints_distinct() {
        assert_eq!(format_interval([0.68049, 0.9]), ["0.68", "0.9"]);
        assert_eq!(format_interval([0.99951, 1.0012]), ["0.9995", "1.001"]);
    }

    #[test]
    fn subsample_evenly_includes_first_and_last_items() {
        assert_eq!(subsample_evenly((0..=100).collect(), 5), [0, 25, 50, 75, 100]);
        assert_eq!(subsample_evenly(vec![1, 2, 3], 5), [1, 2, 3]);
    }
}
