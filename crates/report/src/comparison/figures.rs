//! The figures of `mcctl compare`, which plot the recording together with the model's layers.

use anyhow::Result;
use itertools::Itertools;
use mcctl_spec::Plan;
use mcctl_stats::similarity::{FEATURES, compute_mean_features};

use super::ranking::{Candidate, Comparison, ModelKey};
use crate::figures::panels::{PRIMARY_COLOR, build_colored_series, create_count_axis, create_linear_axis};
use crate::figures::populations::{self, PlottedPopulation};
use crate::figures::{Figure, Heading};
use crate::groups::arrays::LayerArrays;
use crate::plot::{Axis, AxisKind, Color, Mark, Panel, Series};

const MAX_PLOTTED_RANKS: usize = 30;
const MAX_PLOTTED_MODELS: usize = 5;
const MAX_TITLE_CHARACTERS: usize = 42;

/// Builds every figure of `comparison`.
pub fn build_figures(comparison: &Comparison) -> Result<Vec<Figure>> {
    let ranking = &comparison.ranking;
    let arrays =
        comparison.plotted_samples.iter().map(|(_, _, sums)| LayerArrays::new(sums.clone())).collect_vec();
    let deepest_candidate = ranking.iter().max_by_key(|candidate| candidate.layer);
    let color_count =
        deepest_candidate.map_or(0, |candidate| find_layer_index(comparison.plan, candidate)) + 1;
    let plotted_populations =
        comparison.plotted_samples.iter().map(|(rank_index, statistics, _)| match *rank_index {
            None => PlottedPopulation { name: "recording".into(), color: Color::Gray, statistics },
            Some(rank_index) => PlottedPopulation {
                name: format!("L{} (rank {})", ranking[rank_index].layer, rank_index + 1),
                color: Color::Indexed(find_layer_index(comparison.plan, &ranking[rank_index]), color_count),
                statistics,
            },
        });
    let populations_with_arrays = plotted_populations.zip(&arrays).collect_vec();
    let requirements = "a layer with non-zero variance";
    let figures: [(Heading, Vec<Panel>); 5] = [
        (("Distance", "How far each layer is from the recording", requirements), plot_distances(comparison)),
        (
            ("Features", "What the distance is made of, in the nearest model", requirements),
            plot_features(comparison),
        ),
        (
            (
                "Figure 2",
                "Single neurons, in the recording and in each layer's nearest candidate. A layer's scale is arbitrary",
                requirements,
            ),
            vec![populations::plot_variance_against_mean(&populations_with_arrays)],
        ),
        (
            ("Figure 3", "Their correlations", requirements),
            populations::plot_correlations(&populations_with_arrays),
        ),
        (
            (
                "Figure 4",
                "Their modes of shared variability",
                "13 active neurons, and more trials than neurons",
            ),
            populations::plot_modes(&populations_with_arrays),
        ),
    ];
    figures
        .into_iter()
        .map(|(heading, panels)| Figure::new(heading, &comparison.format_title(), "", panels))
        .collect()
}

/// Returns the index of `candidate`'s layer among the recorded layers of its network.
fn find_layer_index(plan: &Plan, candidate: &Candidate) -> usize {
    let run_index = plan.points[candidate.point_index].models[candidate.fold].run_index;
    let layers = plan.runs[run_index].training_config.architecture.list_recorded_layers();
    layers.iter().position(|layer| layer.number == candidate.layer).unwrap_or(0)
}

fn plot_distances(comparison: &Comparison) -> Vec<Panel> {
    let create_point = |x: f64, candidate: &Candidate| {
        candidate.distance.map(|distance| (x, distance.value, distance.interval))
    };
    let create_distance_axis = || Axis::new("Distance", AxisKind::FromZero);
    let ranked_points = (1..)
        .map(f64::from)
        .zip(&comparison.ranking)
        .take(MAX_PLOTTED_RANKS)
        .filter_map(|(rank, candidate)| create_point(rank, candidate));
    let ranked_series = Series::from_intervals("", PRIMARY_COLOR, ranked_points).with_mark(Mark::Markers);
    let epoch_panels =
        iter_nearest_candidate_per_network(comparison).take(MAX_PLOTTED_MODELS).map(|nearest_candidate| {
            let series = build_layer_curves(comparison, nearest_candidate, |candidate| {
                create_point(candidate.epoch.into(), candidate)
            });
            Panel::new(
                comparison
                    .describe_network(nearest_candidate)
                    .chars()
                    .take(MAX_TITLE_CHARACTERS)
                    .collect::<String>(),
                create_count_axis("Epoch"),
                create_distance_axis(),
                series,
            )
            .with_caption("Each layer by epoch, in the nearest models.")
        });
    let rank_panel =
        Panel::new("The nearest", create_count_axis("Rank"), create_distance_axis(), [ranked_series])
            .with_caption("The candidates, in rank order.");
    [rank_panel].into_iter().chain(epoch_panels).collect()
}

fn plot_features(comparison: &Comparison) -> Vec<Panel> {
    let Some(nearest_candidate) = iter_nearest_candidate_per_network(comparison).next() else {
        return Vec::new();
    };
    let plot_feature = |(feature_index, recording_value): (usize, f64)| {
        let mut series = build_layer_curves(comparison, nearest_candidate, |candidate| {
            Some((
                candidate.epoch.into(),
                compute_mean_features(&candidate.feature_samples)[feature_index],
                None,
            ))
        });
        let epoch_range =
            series.iter().flat_map(|curve| &curve.points).map(|point| point.x).minmax().into_option();
        let endpoints = epoch_range
            .into_iter()
            .flat_map(|(first, last)| [first, last])
            .dedup()
            .map(|epoch| (epoch, recording_value));
        series.push(Series::from_points("recording", Color::Gray, Mark::Dashed, endpoints));
        let title =
            if comparison.feature_indices.contains(&feature_index) { "" } else { "Not in the distance" };
        Panel::new(
            title,
            create_count_axis("Epoch"),
            create_linear_axis(FEATURES[feature_index].name),
            series,
        )
        .with_caption("Each layer, sampled with the recording's numbers of neurons and trials.")
    };
    compute_mean_features(&comparison.recording_samples)
        .into_iter()
        .enumerate()
        .filter(|(_, value)| !value.is_nan())
        .map(plot_feature)
        .collect()
}

/// Iterates over the nearest candidate of each network and condition.
fn iter_nearest_candidate_per_network<'a>(comparison: &'a Comparison) -> impl Iterator<Item = &'a Candidate> {
    comparison.ranking.iter().unique_by(|candidate| get_network_key(candidate))
}

fn get_network_key(candidate: &Candidate) -> (ModelKey, usize) {
    (candidate.get_model_key(), candidate.fold)
}

fn build_layer_curves(
    comparison: &Comparison,
    nearest_candidate: &Candidate,
    create_point: impl Fn(&Candidate) -> Option<(f64, f64, Option<[f64; 2]>)>,
) -> Vec<Series> {
    let candidates = comparison
        .ranking
        .iter()
        .filter(|candidate| get_network_key(candidate) == get_network_key(nearest_candidate));
    let candidates = candidates.sorted_by_key(|candidate| (candidate.layer, candidate.epoch)).collect_vec();
    build_colored_series(candidates.chunk_by(|a, b| a.layer == b.layer), |layer_candidates, color| {
        Series::from_intervals(
            format!("L{}", layer_candidates[0].layer),
            color,
            layer_candidates.iter().filter_map(|candidate| create_point(candidate)),
        )
    })
}
