//! A sweep's figures that are not in the paper: tuning, and the statistics of `[population]`.

use itertools::Itertools;
use mcctl_results::tuning::{Tuning, average_over_stimuli};
use mcctl_stats::ExtendedStatistics;

use super::panels::{PRIMARY_COLOR, build_layer_series, create_count_axis};
use super::populations::{self, PlottedPopulation};
use super::tuning::{build_parameter_axis, iter_level_positions, plot_tuning_curves};
use crate::groups::{LayerPopulations, LayerSummaries, ModelGroup};
use crate::plot::{Axis, AxisKind, Color, Panel, Series};

const MAX_PLOTTED_PARAMETERS: usize = 8;

/// Plots the first network's cross-validation, then dimensionality and shared variance by layer.
pub fn plot_dimensionality(group: &ModelGroup) -> Vec<Panel> {
    let mut panels = plot_first_network(group, populations::plot_dimensionality);
    panels.extend([
        plot_statistic_by_layer(group, "Shared dimensionality", |extended| {
            Some(extended.dimensionality.as_ref()?.shared_dimensionality as f64)
        }),
        plot_statistic_by_layer(group, "Percent shared variance", |extended| {
            Some(extended.dimensionality.as_ref()?.percent_shared_variance)
        }),
    ]);
    panels
}

/// Plots the first network's information curves, then the full population's information by layer.
pub fn plot_information(group: &ModelGroup) -> Vec<Panel> {
    let mut panels = plot_first_network(group, populations::plot_information);
    panels.push(plot_statistic_by_layer(group, "Fisher information", |extended| {
        extended.information.as_ref()?.full_population
    }));
    panels
}

/// Plots the first network's subspace angles and its correlation by distance.
pub fn plot_geometry(group: &ModelGroup) -> Vec<Panel> {
    plot_first_network(group, populations::plot_geometry)
}

/// For each stimulus parameter, plots the last layer's tuning curves, and every layer's Fano factor and noise
/// correlation.
pub fn plot_tuning(group: &ModelGroup) -> Vec<Panel> {
    let (epoch_series, statistics) =
        (group.select_baseline::<LayerSummaries>(), group.load_array_statistics());
    let stimulus_table = epoch_series
        .planned_conditions
        .first()
        .and_then(|condition| group.results.plan.find_stimulus_table(&condition.analysis));
    let last_layer = statistics
        .first_replicate
        .as_ref()
        .and_then(|(replicate, layers)| Some((replicate.1, layers.last()?)));
    let Some((stimulus_table, (fold, last_layer))) = stimulus_table.zip(last_layer) else {
        return Vec::new();
    };
    let plot_parameter = |tuning: Tuning| {
        let plot_statistic = |name: &str, get_values: fn(&mcctl_stats::PopulationSummary) -> &[f64]| {
            let series = build_layer_series(group, |layer, name, color| {
                let sample_stimuli = |stimulus_indices: &[usize]| {
                    epoch_series.sample_epoch(statistics.epoch, |layers| {
                        let summary = layers.iter().find(|summary| summary.layer == layer)?;
                        average_over_stimuli(get_values(&summary.population), stimulus_indices)
                    })
                };
                Series::from_samples(
                    name,
                    color,
                    iter_level_positions(&tuning)
                        .map(|(x, stimulus_indices)| (x, sample_stimuli(stimulus_indices))),
                )
            });
            Panel::new(
                format!("Epoch {}", statistics.epoch),
                build_parameter_axis(&tuning),
                Axis::new(name, AxisKind::AutoLog),
                series,
            )
            .with_caption("Each layer's Fano factor and noise correlation, with the same averaging.")
        };
        let neuron_names = (0..last_layer.sums.population.to_mean_matrix().ncols())
            .map(|neuron| neuron.to_string())
            .collect_vec();
        [
            plot_tuning_curves(
                &tuning,
                format!("Layer {}, fold {fold}", last_layer.sums.layer),
                &last_layer.sums.population,
                &neuron_names,
            ),
            plot_statistic("Fano factor", |population| &population.stimulus_fano),
            plot_statistic("Noise correlation", |population| &population.stimulus_noise_corr),
        ]
    };
    Tuning::from_parameters(&stimulus_table.parameters)
        .take(MAX_PLOTTED_PARAMETERS)
        .flat_map(plot_parameter)
        .collect()
}

fn plot_first_network(
    group: &ModelGroup,
    build_panels: fn(&[PlottedPopulation]) -> Vec<Panel>,
) -> Vec<Panel> {
    let epoch_series = group.select_baseline::<LayerPopulations>();
    let epoch = epoch_series.find_last_measured_epoch();
    let Some(((_, fold), measurement)) = epoch_series.iter_measurements(epoch).next() else {
        return Vec::new();
    };
    let plotted_populations =
        measurement.value.iter().enumerate().map(|(index, statistics)| PlottedPopulation {
            name: format!("L{}", statistics.basic.layer),
            color: Color::Indexed(index, measurement.value.len()),
            statistics,
        });
    let extend_title =
        |panel: Panel| Panel { title: format!("{}: epoch {epoch}, fold {fold}", panel.title), ..panel };
    build_panels(&plotted_populations.collect_vec()).into_iter().map(extend_title).collect()
}

fn plot_statistic_by_layer(
    group: &ModelGroup,
    name: &str,
    get_value: fn(&ExtendedStatistics) -> Option<f64>,
) -> Panel {
    let epoch_series = group.select_baseline::<LayerPopulations>();
    let epoch = epoch_series.find_last_measured_epoch();
    let sample_layer = |layer: usize| {
        let sample = epoch_series.sample_epoch(epoch, |layers| {
            get_value(&layers.iter().find(|statistics| statistics.basic.layer == layer)?.extended)
        });
        (layer as f64, sample)
    };
    let series = Series::from_samples(
        "",
        PRIMARY_COLOR,
        group.list_varying_layer_numbers().into_iter().map(sample_layer),
    );
    Panel::new(
        format!("Epoch {epoch}"),
        create_count_axis("Layer"),
        Axis::new(name, AxisKind::FromZero),
        [series],
    )
    .with_caption("Each layer's value, over all networks.")
}
