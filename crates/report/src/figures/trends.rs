//! Plots results along one grid axis, with the other axes fixed at the reference's values.

use itertools::Itertools;
use mcctl_stats::ShuffleCounts;
use serde_json::Value;

use super::panels::{PRIMARY_COLOR, create_category_axis, create_linear_axis, create_statistic_axis};
use crate::formatting::{format_exact, subsample_evenly};
use crate::groups::statistics::{FANO, NOISE_CORR, Statistic, TOP_MODE_SHARE};
use crate::groups::{GroupedResults, LayerSummaries, ModelGroup, Sample};
use crate::plot::{Axis, AxisKind, MAX_AXIS_CHARACTERS, Mark, Panel, Series};

const MAX_PLOTTED_VALUES: usize = 40;

/// Plots accuracy, the last layer's statistics and the shuffle gain against the grid axis `axis_index`.
pub fn plot_grid_axis(grouped_results: &GroupedResults, axis_index: usize) -> Vec<Panel> {
    let (plan, reference_values) =
        (&grouped_results.results.plan, &grouped_results.get_reference().get_first_point().axis_values);
    let axis_key = &plan.axis_names[axis_index];
    let point_indices = plan.points.iter().positions(|point| {
        let matches_reference = |other_axis: usize| {
            other_axis == axis_index
                || plan.axis_names[other_axis] == "seed"
                || point.axis_values[other_axis] == reference_values[other_axis]
        };
        point.variant_name.is_none() && (0..reference_values.len()).all(matches_reference)
    });
    let get_value = |point_index: usize| &plan.points[point_index].axis_values[axis_index];
    let mut point_groups = point_indices
        .into_group_map_by(|&index| get_value(index).to_string())
        .into_values()
        .sorted()
        .collect_vec();
    point_groups.sort_by(|a, b| {
        get_value(a[0]).as_f64().unwrap_or(0.0).total_cmp(&get_value(b[0]).as_f64().unwrap_or(0.0))
    });
    let (value_count, point_groups) =
        (point_groups.len(), subsample_evenly(point_groups, MAX_PLOTTED_VALUES));
    let (x_axis, positions, legend) = build_axis(
        axis_key,
        &point_groups.iter().map(|group_point_indices| get_value(group_point_indices[0])).collect_vec(),
    );
    let groups = point_groups
        .into_iter()
        .map(|group_point_indices| ModelGroup::new(grouped_results.results, group_point_indices))
        .collect_vec();

    let subsampling_note = if groups.len() < value_count {
        format!(" {} of the {value_count} values are plotted.", groups.len())
    } else {
        String::new()
    };
    let note = format!(
        "Any other axis is at the reference's value, each network is in its own baseline test condition, and unfinished models are excluded.{subsampling_note} {legend}"
    );
    let mark = if matches!(x_axis.kind, AxisKind::Categories(_)) { Mark::Markers } else { Mark::Line };
    let plot_sample = |title: &str, y_axis: Axis, sample_group: &dyn Fn(&ModelGroup) -> Sample| {
        let series = Series::from_samples(
            "",
            PRIMARY_COLOR,
            positions.iter().copied().zip(groups.iter().map(sample_group)),
        );
        Panel::new(title, x_axis.clone(), y_axis, [series.with_mark(mark)]).with_caption(&note)
    };
    let plot_last_layer = |statistic: Statistic| {
        plot_sample("Last layer", create_statistic_axis(statistic), &|group| {
            let epoch_series = group.select_baseline::<LayerSummaries>();
            epoch_series.sample_last_layer(epoch_series.get_last_planned_epoch(), statistic)
        })
    };
    vec![
        plot_sample("Single trials", create_linear_axis("Test accuracy"), &|group| {
            group.sample_test_accuracy(group.last_epoch)
        }),
        plot_last_layer(FANO),
        plot_last_layer(NOISE_CORR),
        plot_last_layer(TOP_MODE_SHARE),
        plot_sample("Shuffle test", create_linear_axis("Gain in accuracy"), &|group| {
            let epoch_series = group.select_baseline::<ShuffleCounts>();
            epoch_series.sample_gain(epoch_series.get_last_planned_epoch(), |counts| counts.shuffled)
        }),
    ]
}

/// Returns the axis, the position of each of `values` on it, and a legend if the labels are too long for ticks.
fn build_axis(axis_key: &str, values: &[&Value]) -> (Axis, Vec<f64>, String) {
    let numeric_values: Option<Vec<f64>> = values.iter().map(|value| value.as_f64()).collect();
    // L2 coefficients need a logarithmic axis, which cannot represent 0.
    let is_numeric_axis = |numeric_values: &Vec<f64>| {
        axis_key != "seed" && !(axis_key == "train.l2" && numeric_values.contains(&0.0))
    };
    if let Some(numeric_values) = numeric_values.filter(is_numeric_axis) {
        let kind =
            if values.iter().all(|value| value.is_u64()) { AxisKind::Count } else { AxisKind::AutoLog };
        return (Axis::new(axis_key, kind), numeric_values, String::new());
    }
    let positions = (0..values.len()).map(|index| index as f64).collect();
    let format_label =
        |value: &&Value| value.as_f64().filter(|_| value.is_f64()).map_or(value.to_string(), format_exact);
    let labels = values.iter().map(format_label).collect_vec();
    if labels.iter().all(|label| (label.chars().count() + 1) * labels.len() <= MAX_AXIS_CHARACTERS) {
        return (create_category_axis(axis_key, labels), positions, String::new());
    }
    let legend =
        (1..).zip(&labels).map(|(number, label): (usize, _)| format!("{number} is {label}")).join("; ");
    (
        create_category_axis(axis_key, (1..=labels.len()).map(|number| number.to_string())),
        positions,
        format!("On the axis, {legend}."),
    )
}
