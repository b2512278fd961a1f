//! Panels of pairwise correlations, for Figures 3 and S7.

use itertools::{Itertools, iproduct};

use super::panels::{
    MAX_SCATTER_POINTS, PRIMARY_COLOR, SECONDARY_COLOR, build_layer_series, build_scatter,
    create_category_axis, create_linear_axis,
};
use crate::groups::arrays::{
    FLUCTUATION_MEASURES, PairMeasure, SIMILAR_TUNING_THRESHOLD, TUNING_MEASURES, list_defined_pairs,
};
use crate::groups::{ModelGroup, compute_mean};
use crate::plot::{Axis, AxisKind, Color, Mark, Panel, Series};

const HISTOGRAM_BIN_COUNT: usize = 40;
const TUNING_BINS_PER_UNIT: f64 = 10.0;
const MIN_PAIRS_PER_BIN: usize = 5;

/// Plots each layer's distribution of noise correlations, in the first replicate.
pub fn plot_layer_histograms(group: &ModelGroup) -> Option<Panel> {
    let statistics = group.load_array_statistics();
    let ((_, fold), layers) = statistics.first_replicate.as_ref()?;
    let layer_correlations = layers.iter().enumerate().map(|(index, layer)| {
        (format!("L{}", layer.sums.layer), Color::Indexed(index, layers.len()), &layer.pairs.noise[..])
    });
    Some(plot_histogram(&format!("Epoch {}", statistics.epoch), layer_correlations.collect()).with_caption(
        format!("Noise correlation of every pair in fold {fold}. The markers above mark each layer's mean."),
    ))
}

/// Plots the distribution of noise correlations in each of `populations`.
pub fn plot_histogram(title: &str, populations: Vec<(String, Color, &[f64])>) -> Panel {
    let defined_correlations = populations
        .iter()
        .map(|population| {
            population.2.iter().copied().filter(|correlation| correlation.is_finite()).collect_vec()
        })
        .collect_vec();
    let (low, high) =
        defined_correlations.iter().flatten().copied().minmax().into_option().unwrap_or_default();
    let bin_width = ((high - low) / HISTOGRAM_BIN_COUNT as f64).max(1e-6);
    let histogram_series = populations.iter().zip(&defined_correlations).map(|((name, color, _), values)| {
        // An empty bin at each end closes the outline.
        let mut counts = [0; HISTOGRAM_BIN_COUNT + 2];
        values.iter().for_each(|correlation| {
            counts[1 + (((correlation - low) / bin_width) as usize).min(HISTOGRAM_BIN_COUNT - 1)] += 1
        });
        let bins = (0..).zip(counts).map(|(bin, count): (i32, u32)| {
            (low + (f64::from(bin) - 0.5) * bin_width, f64::from(count) / values.len() as f64)
        });
        Series::from_points(name, *color, Mark::Steps, bins)
    });
    let mut series = histogram_series.collect_vec();
    let max_fraction =
        series.iter().flat_map(|outline| &outline.points).map(|point| point.y).fold(0.0, f64::max);
    series.extend((1..).zip(populations.iter().zip(&defined_correlations)).map(
        |(rank, ((_, color, _), values))| {
            Series::from_points(
                "",
                *color,
                Mark::Markers,
                [(compute_mean(values), max_fraction * (1.0 + 0.04 * f64::from(rank)))],
            )
        },
    ));
    series.push(Series::from_points("", Color::Gray, Mark::ReferenceLine, [(0.0, 0.0), (0.0, 2.0)]));
    Panel::new(
        title,
        create_linear_axis("Noise correlation"),
        Axis::new("Fraction of pairs", AxisKind::FromZero),
        series,
    )
}

/// Plots the last layer's fluctuation correlations against `TUNING_MEASURES[tuning_index]`.
pub fn plot_correlation_against_tuning(group: &ModelGroup, tuning_index: usize) -> Option<Panel> {
    let statistics = group.load_array_statistics();
    let ((_, fold), layers) = statistics.first_replicate.as_ref()?;
    let (last_layer, (name, _)) = (layers.last()?, TUNING_MEASURES[tuning_index]);
    let scatters = FLUCTUATION_MEASURES.into_iter().zip([PRIMARY_COLOR, SECONDARY_COLOR]).map(
        |(fluctuation_measure, color)| {
            build_scatter(
                fluctuation_measure.0,
                color,
                list_defined_pairs(last_layer, TUNING_MEASURES[tuning_index], fluctuation_measure),
            )
        },
    );
    let definitions = [
        "r over all trials of all stimuli, which the paper calls signal correlation although it includes the noise",
        "r between trial means, over stimuli",
    ];
    let title = format!("Layer {}, epoch {}", last_layer.sums.layer, statistics.epoch);
    Some(Panel::new(title, create_measure_axis(TUNING_MEASURES[tuning_index]), create_linear_axis("Correlation over trials"), scatters).with_caption(format!(
        "Noise and spontaneous correlation against {name} correlation ({}), for up to {MAX_SCATTER_POINTS} pairs of fold {fold}.",
        definitions[tuning_index]
    )))
}

/// Plots the last layer's mean correlations in dissimilarly and similarly tuned pairs.
pub fn plot_correlation_by_tuning_similarity(group: &ModelGroup) -> Panel {
    let statistics = group.load_array_statistics();
    let series = iproduct!(0..TUNING_MEASURES.len(), 0..FLUCTUATION_MEASURES.len()).map(
        |(tuning_index, fluctuation_index)| {
            let name =
                format!("{}, by {}", ["noise", "spont."][fluctuation_index], TUNING_MEASURES[tuning_index].0);
            let means = [
                (
                    0.0,
                    statistics.sample_relation(tuning_index, fluctuation_index, |relation| {
                        relation.dissimilar_mean
                    }),
                ),
                (
                    1.0,
                    statistics
                        .sample_relation(tuning_index, fluctuation_index, |relation| relation.similar_mean),
                ),
            ];
            Series::from_samples(name, [PRIMARY_COLOR, SECONDARY_COLOR][fluctuation_index], means)
                .with_mark([Mark::Line, Mark::Dashed][tuning_index])
        },
    );
    let x_axis = create_category_axis(
        "Pooled or signal correlation",
        ["≤", ">"].map(|operator| format!("{operator} {SIMILAR_TUNING_THRESHOLD}")),
    );
    Panel::new(
        format!("Layer {}, epoch {}", group.get_last_layer_number(), statistics.epoch),
        x_axis,
        create_linear_axis("Mean correlation"),
        series,
    )
    .with_caption(
        "Mean correlations over pairs with dissimilar and similar tuning, by either tuning measure.",
    )
}

/// Figure S7: each fluctuation correlation against each tuning correlation, for every layer.
pub fn plot_tuning_by_layer(group: &ModelGroup) -> Vec<Panel> {
    let statistics = group.load_array_statistics();
    let Some(((_, fold), layers)) = &statistics.first_replicate else { return Vec::new() };
    let panels =
        iproduct!(TUNING_MEASURES, FLUCTUATION_MEASURES).map(|(tuning_measure, fluctuation_measure)| {
            let series = build_layer_series(group, |layer, name, color| {
                let pairs = layers
                    .iter()
                    .find(|arrays| arrays.sums.layer == layer)
                    .map(|arrays| list_defined_pairs(arrays, tuning_measure, fluctuation_measure));
                Series::from_points(name, color, Mark::Line, compute_bin_means(&pairs.unwrap_or_default()))
            });
            Panel::new(
                format!("Epoch {}, fold {fold}", statistics.epoch),
                create_measure_axis(tuning_measure),
                create_measure_axis(fluctuation_measure),
                series,
            )
            .with_caption(format!(
                "Mean {} correlation in bins of {} correlation.",
                fluctuation_measure.0, tuning_measure.0
            ))
        });
    let mut panels = panels.collect_vec();
    panels[0].caption +=
        &format!(" A bin has width {} and at least {MIN_PAIRS_PER_BIN} pairs.", 1.0 / TUNING_BINS_PER_UNIT);
    panels
}

/// Bins `pairs` by x, a correlation, and returns the mean x and y of each bin with `MIN_PAIRS_PER_BIN` or more pairs.
pub fn compute_bin_means(pairs: &[(f64, f64)]) -> Vec<(f64, f64)> {
    let mut bins = [(0.0, 0.0, 0); 2 * TUNING_BINS_PER_UNIT as usize + 1];
    for (x, y) in pairs {
        let bin = &mut bins[((x.clamp(-1.0, 1.0) + 1.0) * TUNING_BINS_PER_UNIT) as usize];
        *bin = (bin.0 + x, bin.1 + y, bin.2 + 1);
    }
    let populated_bins = bins.into_iter().filter(|bin| bin.2 >= MIN_PAIRS_PER_BIN);
    populated_bins.map(|(x, y, count)| (x / count as f64, y / count as f64)).collect()
}

fn create_measure_axis((name, _): PairMeasure) -> Axis {
    create_linear_axis(format!("{}{} correlation", name[..1].to_uppercase(), &name[1..]))
}
