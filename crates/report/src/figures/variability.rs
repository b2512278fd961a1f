//! Figures 2, 3 and S13: Fano factors and noise correlations.

use itertools::Itertools;
use mcctl_stats::LayerSummary;

use super::pairs;
use super::panels::{
    MAX_SCATTER_POINTS, PRIMARY_COLOR, SECONDARY_COLOR, build_identity_line, build_layer_series,
    build_scatter, create_empty_panel, create_linear_axis, create_statistic_axis, plot_layers_by_epoch,
    plot_series_by_layer,
};
use crate::formatting::format_rounded;
use crate::groups::statistics::{FANO, NOISE_CORR};
use crate::groups::{EpochSeries, LayerSummaries, ModelGroup, SettingSelector};
use crate::plot::{Axis, AxisKind, Panel, Series};

/// Figure 2: variance against mean, and the Fano factor by layer and by epoch.
pub fn plot_single_neurons(group: &ModelGroup) -> Vec<Panel> {
    let epoch_series = group.select_baseline::<LayerSummaries>();
    let exclusion_note = describe_exclusions(
        &epoch_series,
        "cells",
        |layer| layer.population.fano.neuron_stimulus_count,
        |layer| layer.population.fano.excluded_count,
    );
    vec![
        plot_variance_against_mean(&epoch_series).unwrap_or_else(create_empty_panel),
        plot_series_by_layer(&[(String::new(), group.select_baseline())], FANO).with_caption(format!(
            "Each layer's Fano factor: the geometric mean of variance over mean, across neurons and stimuli. {exclusion_note}"
        )),
        plot_layers_by_epoch(&epoch_series, FANO).with_caption(
            "Fano factor by epoch. The Fano factor scales with activity, so a value near 1 does not mean Poisson.",
        ),
    ]
}

fn plot_variance_against_mean(epoch_series: &EpochSeries<LayerSummaries>) -> Option<Panel> {
    let statistics = epoch_series.group.load_array_statistics();
    let (replicate, layers) = statistics.first_replicate.as_ref()?;
    let sums = &layers.last()?.sums;
    let (_, fano) = epoch_series
        .sample_last_layer(statistics.epoch, FANO)
        .iter_values()
        .find(|(candidate, _)| candidate == replicate)?;
    let mean_variance_points = sums.population.list_positive_moments().concat();
    let note = format!(
        "Variance against mean over trials, in fold {}. A point is one neuron and one stimulus; {} of {} are plotted. \
         Their Fano factor is {}.",
        replicate.1,
        mean_variance_points.len().min(MAX_SCATTER_POINTS),
        mean_variance_points.len(),
        format_rounded(fano, 3)
    );
    let scatter = build_scatter("", PRIMARY_COLOR, mean_variance_points);
    let identity_line = build_identity_line("Fano factor 1", &scatter);
    let [x_axis, y_axis] = ["Mean", "Variance"].map(|name| Axis::new(name, AxisKind::AutoLog));
    Some(
        Panel::new(
            format!("Layer {}, epoch {}", sums.layer, statistics.epoch),
            x_axis,
            y_axis,
            [scatter, identity_line],
        )
        .with_caption(note),
    )
}

/// Figure 3: noise correlation by layer, epoch, accuracy and tuning similarity.
pub fn plot_correlations(group: &ModelGroup) -> Vec<Panel> {
    let epoch_series = group.select_baseline::<LayerSummaries>();
    let exclusion_note = describe_exclusions(
        &epoch_series,
        "pairs",
        |layer| layer.population.noise_corr.pair_count,
        |layer| layer.population.noise_corr.excluded_count,
    );
    vec![
        pairs::plot_layer_histograms(group).unwrap_or_else(create_empty_panel),
        plot_layers_by_epoch(&epoch_series, NOISE_CORR)
            .with_caption(format!("Each layer's mean noise correlation. {exclusion_note}")),
        plot_correlation_against_accuracy(&epoch_series),
        pairs::plot_correlation_against_tuning(group, 0).unwrap_or_else(create_empty_panel),
        pairs::plot_correlation_by_tuning_similarity(group),
        pairs::plot_correlation_against_tuning(group, 1).unwrap_or_else(create_empty_panel),
    ]
}

fn plot_correlation_against_accuracy(epoch_series: &EpochSeries<LayerSummaries>) -> Panel {
    let compute_point = |epoch| {
        let noise_correlation = epoch_series.sample_last_layer(epoch, NOISE_CORR);
        Some((
            epoch,
            noise_correlation.compute_mean()?,
            (epoch_series.group.sample_test_accuracy(epoch).compute_mean()?, noise_correlation),
        ))
    };
    let trajectory = epoch_series.list_trained_epochs().into_iter().filter_map(compute_point).collect_vec();
    let Some(peak_index) = trajectory.iter().position_max_by(|a, b| a.1.total_cmp(&b.1)) else {
        return create_empty_panel();
    };
    let segments =
        [(&trajectory[..=peak_index], PRIMARY_COLOR), (&trajectory[peak_index..], SECONDARY_COLOR)]
            .into_iter();
    let series = segments.filter(|(segment, _)| segment.len() > 1).map(|(segment, color)| {
        let name = format!("epochs {} to {}", segment[0].0, segment[segment.len() - 1].0);
        Series::from_samples(name, color, segment.iter().map(|point| point.2.clone()))
    });
    Panel::new(format!("Layer {}", epoch_series.group.get_last_layer_number()), create_linear_axis("Test accuracy"), create_statistic_axis(NOISE_CORR), series).with_caption(
        "The last layer's noise correlation against test accuracy, connected in epoch order: up to its maximum, \
         and after it.",
    )
}

/// Figure S13: the Fano factor against input noise and contrast.
pub fn plot_input_effects(group: &ModelGroup) -> Vec<Panel> {
    let epoch = group.select_baseline::<LayerSummaries>().find_last_measured_epoch();
    let plot_setting = |name: &str, select_setting: SettingSelector| {
        let series_by_level = group.select_levels::<LayerSummaries>(select_setting);
        let mut series = build_layer_series(group, |layer, name, color| {
            Series::from_samples(
                name,
                color,
                series_by_level
                    .iter()
                    .map(|(level, epoch_series)| (*level, epoch_series.sample_layer(epoch, layer, FANO))),
            )
        });
        series.retain(|series| series.points.len() > 1);
        Panel::new(format!("Epoch {epoch}"), create_linear_axis(name), create_statistic_axis(FANO), series)
    };
    let series_by_noise_level =
        group.select_levels::<LayerSummaries>(|condition| Some(&mut condition.input_noise));
    let noise_sampling_description =
        if series_by_noise_level.iter().any(|(_, epoch_series)| epoch_series.condition.input_noise_per_trial)
        {
            "for each trial"
        } else {
            "once per stimulus"
        };
    vec![
        plot_setting("Input noise (s.d.)", |condition| Some(&mut condition.input_noise)).with_caption(format!(
            "Each layer's Fano factor with Gaussian noise added to the pixels, sampled {noise_sampling_description}."
        )),
        plot_setting("Contrast", |condition| Some(&mut condition.contrast))
            .with_caption("Each layer's Fano factor with the scaled image multiplied by a contrast."),
    ]
}

type CountGetter = fn(&LayerSummary) -> usize;

fn describe_exclusions(
    epoch_series: &EpochSeries<LayerSummaries>,
    noun: &str,
    get_used_count: CountGetter,
    get_excluded_count: CountGetter,
) -> String {
    let epoch = epoch_series.find_last_measured_epoch();
    let (used_count, excluded_count) =
        (epoch_series.sum_counts(epoch, get_used_count), epoch_series.sum_counts(epoch, get_excluded_count));
    format!(
        "At epoch {epoch}, {excluded_count} of {} {noun} are undefined and excluded.",
        used_count + excluded_count
    )
}
