//! Builders of the axes, series and panels that several figures share.

use itertools::Itertools;
use mcctl_stats::factor::{ModeSummary, Spectrum};

use crate::formatting::subsample_evenly;
use crate::groups::statistics::{Statistic, read_eigenvalue};
use crate::groups::{EpochSeries, LayerSummaries, ModelGroup, Sample};
use crate::plot::{Axis, AxisKind, Color, Mark, Panel, Point, Series};

/// A scatter plot with more points is subsampled.
pub const MAX_SCATTER_POINTS: usize = 300;
/// A curve with more epochs is subsampled.
const MAX_PLOTTED_EPOCHS: usize = 51;
const PLOTTED_MODE_COUNT: usize = 5;

/// The color of the first of two series.
pub const PRIMARY_COLOR: Color = Color::Indexed(0, 2);
/// The color of the second of two series.
pub const SECONDARY_COLOR: Color = Color::Indexed(1, 2);

/// Creates a linear axis with the label `name`.
pub fn create_linear_axis(name: impl Into<String>) -> Axis {
    Axis::new(name, AxisKind::Linear)
}

/// Creates a linear axis with integer ticks.
pub fn create_count_axis(name: &str) -> Axis {
    Axis::new(name, AxisKind::Count)
}

/// Creates a categorical axis with the label `name` and one category for each of `tick_labels`.
pub fn create_category_axis(name: &str, tick_labels: impl IntoIterator<Item = impl Into<String>>) -> Axis {
    Axis::new(name, AxisKind::Categories(tick_labels.into_iter().map(Into::into).collect()))
}

/// Creates an axis with `statistic`'s label, which may be logarithmic for a ratio.
pub fn create_statistic_axis(statistic: Statistic) -> Axis {
    Axis::new(statistic.name, if statistic.is_ratio { AxisKind::AutoLog } else { AxisKind::Linear })
}

/// Builds a line through `sample_epoch` at each of `epochs`.
pub fn build_epoch_curve(
    name: impl Into<String>,
    color: Color,
    epochs: Vec<u32>,
    sample_epoch: impl Fn(u32) -> Sample,
) -> Series {
    Series::from_samples(
        name,
        color,
        subsample_evenly(epochs, MAX_PLOTTED_EPOCHS)
            .into_iter()
            .map(|epoch| (epoch.into(), sample_epoch(epoch))),
    )
}

/// Builds one series per item, each in a distinct color.
pub fn build_colored_series<T>(
    items: impl IntoIterator<Item = T>,
    build_series: impl Fn(T, Color) -> Series,
) -> Vec<Series> {
    let items = items.into_iter().collect_vec();
    let color_count = items.len();
    items
        .into_iter()
        .enumerate()
        .map(|(index, item)| build_series(item, Color::Indexed(index, color_count)))
        .collect()
}

/// Builds one series per varying layer. A layer has the same color in every figure.
pub fn build_layer_series(
    group: &ModelGroup,
    build_series: impl Fn(usize, String, Color) -> Series,
) -> Vec<Series> {
    build_colored_series(group.list_varying_layer_numbers(), |layer, color| {
        build_series(layer, format!("L{layer}"), color)
    })
}

/// Plots `statistic` against epoch, with one curve per layer.
pub fn plot_layers_by_epoch(epoch_series: &EpochSeries<LayerSummaries>, statistic: Statistic) -> Panel {
    let series = build_layer_series(epoch_series.group, |layer, name, color| {
        build_epoch_curve(name, color, epoch_series.list_epochs(), |epoch| {
            epoch_series.sample_layer(epoch, layer, statistic)
        })
    });
    Panel::new("Each layer", create_count_axis("Epoch"), create_statistic_axis(statistic), series)
}

/// Plots `statistic` of `layer` against epoch, with one curve per entry of `named_series`.
pub fn plot_series_by_epoch(
    named_series: &[(String, EpochSeries<LayerSummaries>)],
    layer: usize,
    statistic: Statistic,
) -> Panel {
    let series = build_colored_series(named_series, |(name, epoch_series), color| {
        build_epoch_curve(name, color, epoch_series.list_epochs(), |epoch| {
            epoch_series.sample_layer(epoch, layer, statistic)
        })
    });
    Panel::new(format!("Layer {layer}"), create_count_axis("Epoch"), create_statistic_axis(statistic), series)
}

/// Plots `statistic` against layer, at the last measured epoch of the first entry of `named_series`.
pub fn plot_series_by_layer(
    named_series: &[(String, EpochSeries<LayerSummaries>)],
    statistic: Statistic,
) -> Panel {
    let epoch = named_series.first().map_or(0, |(_, epoch_series)| epoch_series.find_last_measured_epoch());
    let series = build_colored_series(named_series, |(name, epoch_series), color| {
        let layer_numbers =
            epoch_series.group.list_varying_layer_numbers().into_iter().map(|layer| layer as f64);
        Series::from_samples(name, color, layer_numbers.zip(epoch_series.sample_all_layers(epoch, statistic)))
    });
    Panel::new(format!("Epoch {epoch}"), create_count_axis("Layer"), create_statistic_axis(statistic), series)
}

/// Builds a line through the largest eigenvalues of one layer at one epoch.
pub fn build_spectrum_series(
    name: &str,
    color: Color,
    (epoch_series, epoch, layer): (&EpochSeries<LayerSummaries>, u32, usize),
    get_spectrum: fn(&ModeSummary) -> &Spectrum,
) -> Series {
    let sample_mode = |mode: usize| {
        (
            mode as f64 + 1.0,
            epoch_series.sample_layer_with(epoch, layer, |summary| {
                read_eigenvalue(get_spectrum(&summary.modes), mode)
            }),
        )
    };
    Series::from_samples(name, color, (0..PLOTTED_MODE_COUNT).map(sample_mode))
}

/// Plots `series` from [`build_spectrum_series`].
pub fn plot_spectra(epoch: u32, layer: usize, series: impl IntoIterator<Item = Series>) -> Panel {
    Panel::new(
        format!("Layer {layer}, epoch {epoch}"),
        create_count_axis("Mode"),
        Axis::new("Eigenvalue", AxisKind::FromZero),
        series,
    )
}

/// Selects distinct, ascending measured epochs near `fractions` of the last one. Trailing entries are `None` if
/// fewer than three epochs were measured.
pub fn select_stage_epochs(
    epoch_series: &EpochSeries<LayerSummaries>,
    fractions: [f64; 3],
) -> [Option<u32>; 3] {
    let (mut epochs, last_epoch) =
        (epoch_series.list_measured_epochs(), epoch_series.find_last_measured_epoch());
    epochs.retain(|&epoch| epoch > 0 || last_epoch == 0);
    let mut next_index = 0;
    [0, 1, 2].map(|stage| {
        let remaining_stage_count = fractions.len() - 1 - stage;
        let candidate_indices = next_index
            ..epochs.len().saturating_sub(remaining_stage_count).max(next_index + 1).min(epochs.len());
        let target_epoch = (fractions[stage] * f64::from(last_epoch)).round() as u32;
        let selected_index = candidate_indices.min_by_key(|&index| epochs[index].abs_diff(target_epoch))?;
        next_index = selected_index + 1;
        Some(epochs[selected_index])
    })
}

/// Creates a placeholder that reserves a panel letter.
pub fn create_empty_panel() -> Panel {
    Panel::new("", create_linear_axis(""), create_linear_axis(""), [])
}

/// Builds a scatter series of at most [`MAX_SCATTER_POINTS`] of `points`.
pub fn build_scatter(name: &str, color: Color, points: Vec<(f64, f64)>) -> Series {
    Series::from_points(name, color, Mark::Scatter, subsample_evenly(points, MAX_SCATTER_POINTS))
}

/// Builds the line y = x, over the intersection of `scatter`'s x and y ranges.
pub fn build_identity_line(name: &str, scatter: &Series) -> Series {
    let compute_range =
        |get_coordinate: fn(&Point) -> f64| scatter.points.iter().map(get_coordinate).minmax().into_option();
    let shared_range = compute_range(|point| point.x)
        .zip(compute_range(|point| point.y))
        .map(|(x, y)| [x.0.max(y.0), x.1.min(y.1)]);
    let endpoints = shared_range.filter(|[low, high]| low < high).into_iter().flatten();
    Series::from_points(name, Color::Gray, Mark::ReferenceLine, endpoints.map(|value| (value, value)))
}
