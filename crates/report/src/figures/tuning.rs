//! Plots responses against a stimulus parameter.

use itertools::Itertools;
use mcctl_results::tuning::Tuning;
use mcctl_stats::{Estimate, PopulationSums};

use crate::plot::{Axis, AxisKind, Color, Mark, Panel, Series};

const PLOTTED_NEURON_COUNT: usize = 6;

/// Iterates over each level's position on [`build_parameter_axis`], and its stimulus indices.
pub fn iter_level_positions<'a>(tuning: &'a Tuning) -> impl Iterator<Item = (f64, &'a [usize])> {
    let levels = tuning.levels.iter().enumerate();
    levels.map(|(index, (value, stimulus_indices))| {
        (value.as_f64().unwrap_or(index as f64), &stimulus_indices[..])
    })
}

/// Builds a categorical axis if every level is text, and otherwise a linear one.
pub fn build_parameter_axis(tuning: &Tuning) -> Axis {
    let category_names = tuning.levels.iter().map(|(value, _)| value.as_str().map(String::from)).collect();
    Axis::new(tuning.parameter_name, Option::map_or(category_names, AxisKind::Linear, AxisKind::Categories))
}

/// Plots the tuning curves of the neurons whose mean response varies most across levels.
pub fn plot_tuning_curves(
    tuning: &Tuning,
    title: String,
    population_sums: &PopulationSums,
    neuron_names: &[String],
) -> Panel {
    let means_by_level = tuning.average_by_level(&population_sums.to_mean_matrix());
    let compute_modulation = |neuron: usize| {
        Estimate::from_values(means_by_level.column(neuron).iter().copied())
            .and_then(|estimate| estimate.sd)
            .unwrap_or(0.0)
    };
    let ranked_neurons = (0..means_by_level.ncols())
        .map(|neuron| (compute_modulation(neuron), neuron))
        .sorted_by(|a, b| b.0.total_cmp(&a.0));
    let series = ranked_neurons.take(PLOTTED_NEURON_COUNT).enumerate().map(|(rank, (_, neuron))| {
        let points =
            iter_level_positions(tuning).zip(means_by_level.column(neuron)).map(|((x, _), &mean)| (x, mean));
        Series::from_points(
            format!("#{}", neuron_names[neuron]),
            Color::Indexed(rank, PLOTTED_NEURON_COUNT),
            Mark::Line,
            points,
        )
    });
    let note = format!(
        "Tuning curves of the {PLOTTED_NEURON_COUNT} most modulated neurons, averaged over any other parameters. \
         tables/tuning.csv contains all neurons."
    );
    Panel::new(title, build_parameter_axis(tuning), Axis::new("Mean response", AxisKind::FromZero), series)
        .with_caption(note)
}
