//! Computes an axis's range and ticks.

use std::ops::Range;

use itertools::Itertools;
use plotters::coord::ranged1d::{KeyPointHint, NoDefaultFormatting, Ranged, ValueFormatter};
use plotters::coord::types::RangedCoordf64;

use super::panel::AxisKind;
use crate::formatting::format_rounded;

/// An [`AxisKind::AutoLog`] axis is logarithmic if its maximum exceeds its minimum by more than this factor.
const MAX_LINEAR_RATIO: f64 = 30.0;
const MAX_TICK_COUNT: usize = 7;

/// The mapping from data values to one axis.
#[derive(Clone)]
pub struct Scale {
    is_log: bool,
    /// Base-10 logarithms if `is_log`.
    extent: Range<f64>,
    ticks: Vec<(f64, String)>,
}

impl Scale {
    /// Fits the range to `values`, each of which is paired with the endpoints of its error bar.
    pub fn new(kind: &AxisKind, values: &[(f64, [f64; 2])]) -> Self {
        let compute_range =
            |values: &mut dyn Iterator<Item = f64>| values.minmax().into_option().unwrap_or((0.0, 1.0));
        let (min, max) = compute_range(&mut values.iter().map(|(value, _)| *value));
        let is_log = matches!(kind, AxisKind::AutoLog) && min > 0.0 && max > MAX_LINEAR_RATIO * min;
        let endpoints = values.iter().flat_map(|(_, error_bar)| *error_bar);
        let endpoints = endpoints.chain(matches!(kind, AxisKind::FromZero).then_some(0.0));
        let (low, high) = compute_range(
            &mut endpoints.map(|value| if is_log { value.max(min / 2.0).log10() } else { value }),
        );
        // Plotters cannot compute ticks for a range that is as small as the rounding error.
        let is_degenerate = high - low <= 1e-6 * high.abs() + 1e-30;
        let margin = match kind {
            AxisKind::Count if is_degenerate => 0.5,
            _ if is_degenerate && high.abs() < 1e-20 => 1.0,
            _ if is_degenerate => 0.6 * high.abs(),
            _ => 0.05 * (high - low),
        };
        let start = if matches!(kind, AxisKind::FromZero) && low == 0.0 { low } else { low - margin };
        let mut extent = start..high + margin;
        let iter_key_points = || RangedCoordf64::from(extent.clone()).key_points(MAX_TICK_COUNT).into_iter();
        let create_tick =
            |value: f64| (value, format_rounded(if value.abs() < 1e-9 * margin { 0.0 } else { value }, 8));
        let iter_integer_key_points =
            || iter_key_points().filter(|value| (value - value.round()).abs() < 1e-9).map(f64::round);
        let ticks = match kind {
            AxisKind::Categories(category_names) => {
                extent = -0.5..category_names.len() as f64 - 0.5;
                category_names.iter().enumerate().map(|(index, name)| (index as f64, name.clone())).collect()
            }
            _ if is_log && high - low < 1.9 => {
                let decades = extent.start.floor() as i32..=extent.end.ceil() as i32;
                let values =
                    decades.flat_map(|exponent| [1.0, 3.0].map(|mantissa| mantissa * 10f64.powi(exponent)));
                create_log_ticks(values.filter(|value| extent.contains(&value.log10())).collect())
            }
            _ if is_log => {
                create_log_ticks(iter_integer_key_points().map(|exponent| 10f64.powf(exponent)).collect())
            }
            AxisKind::Count => iter_integer_key_points().map(create_tick).collect(),
            _ => align_decimals(iter_key_points().map(create_tick).collect()),
        };
        Self { is_log, extent, ticks }
    }

    /// Removes ticks at a regular stride until their labels fit in `max_characters`.
    pub fn with_max_label_width(mut self, max_characters: usize) -> Self {
        let tick_stride =
            (self.ticks.len() * (self.measure_longest_label() + 1)).div_ceil(max_characters).max(1);
        self.ticks = self.ticks.into_iter().step_by(tick_stride).collect();
        self
    }

    /// Returns the length of the longest tick label, in characters.
    pub fn measure_longest_label(&self) -> usize {
        self.ticks.iter().map(|(_, label)| label.chars().count()).max().unwrap_or(0)
    }

    /// Whether the axis is logarithmic.
    pub fn is_log(&self) -> bool {
        self.is_log
    }

    /// Whether `value` is within the axis range.
    pub fn contains(&self, value: f64) -> bool {
        self.range().contains(&value)
    }
}

/// Labels `values`, which have one significant digit, all in the same notation.
fn create_log_ticks(values: Vec<f64>) -> Vec<(f64, String)> {
    let is_fixed_notation = values.iter().all(|value| (9e-4..1e4).contains(value));
    let format_label = |value: f64| {
        if is_fixed_notation { format_rounded(value, 1) } else { format!("{value:.0e}").replace('-', "−") }
    };
    values.into_iter().map(|value| (value, format_label(value))).collect()
}

/// Pads every label to the same number of decimals.
fn align_decimals(ticks: Vec<(f64, String)>) -> Vec<(f64, String)> {
    let count_decimals = |label: &str| label.split_once('.').map_or(0, |(_, decimals)| decimals.len());
    let max_decimals = ticks.iter().map(|tick| count_decimals(&tick.1)).max().unwrap_or(0);
    if max_decimals == 0 || ticks.iter().any(|tick| tick.1.contains('e')) {
        return ticks;
    }
    let pad_label = |label: String| {
        let decimal_point = if label.contains('.') { "" } else { "." };
        format!("{label}{decimal_point}{}", "0".repeat(max_decimals - count_decimals(&label)))
    };
    ticks.into_iter().map(|(value, label)| (value, pad_label(label))).collect()
}

impl Ranged for Scale {
    type FormatOption = NoDefaultFormatting;
    type ValueType = f64;

    /// Clamps values outside the range to its edge.
    fn map(&self, &value: &f64, (start, end): (i32, i32)) -> i32 {
        let value = if self.is_log { value.max(0.0).log10() } else { value };
        let fraction = ((value - self.extent.start) / (self.extent.end - self.extent.start)).clamp(0.0, 1.0);
        start + (fraction * f64::from(end - start)).round() as i32
    }

    fn key_points<Hint: KeyPointHint>(&self, _: Hint) -> Vec<f64> {
        self.ticks.iter().map(|tick| tick.0).collect()
    }

    fn range(&self) -> Range<f64> {
        if self.is_log {
            10f64.powf(self.extent.start)..10f64.powf(self.extent.end)
        } else {
            self.extent.clone()
        }
    }
}

impl ValueFormatter<f64> for Scale {
    fn format_ext(&self, value: &f64) -> String {
        self.ticks.iter().find(|tick| tick.0 == *value).map(|tick| tick.1.clone()).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list_tick_labels(kind: AxisKind, values: &[f64]) -> Vec<String> {
        let values = values.iter().map(|&value| (value, [value; 2])).collect_vec();
        Scale::new(&kind, &values).ticks.into_iter().map(|tick| tick.1).collect()
    }

    #[test]
    fn tick_labels_match_axis_kind() {
        assert_eq!(list_tick_labels(AxisKind::AutoLog, &[1e-5, 1e-3]), ["1e−5", "1e−4", "1e−3"]);
        assert_eq!(list_tick_labels(AxisKind::Count, &[0.0, 2.0]), ["0", "1", "2"]);
        assert_eq!(list_tick_labels(AxisKind::Linear, &[-0.1, 0.3]), ["−0.1", "0.0", "0.1", "0.2", "0.3"]);
    }

    #[test]
    fn degenerate_ranges_have_multiple_ticks() {
        for values in [[0.0, 0.0], [1e30, 1e30], [0.3, 0.1 + 0.2], [1e-40, 2e-40], [1e-30, 1e30]] {
            for kind in [AxisKind::Linear, AxisKind::AutoLog] {
                assert!(list_tick_labels(kind, &values).len() > 1, "{values:?}");
            }
        }
    }
}
