//! Figures 4 and S8: the modes of shared variability.

use itertools::{Itertools, iproduct};
use mcctl_stats::factor::FACTOR_COUNT;
use ndarray::Array2;

use super::panels::{
    MAX_SCATTER_POINTS, PRIMARY_COLOR, build_epoch_curve, build_identity_line, build_scatter,
    build_spectrum_series, create_count_axis, create_empty_panel, create_linear_axis, plot_layers_by_epoch,
    plot_spectra, select_stage_epochs,
};
use crate::formatting::{format_rounded, subsample_evenly};
use crate::groups::statistics::{
    POSITIVE_COV, Statistic, TOP_MODE_SHARE, TOP_MODE_SHARE_COV, TOP_MODE_SHARE_COV_NULL, TOP_MODE_SHARE_NULL,
};
use crate::groups::{EpochSeries, LayerSummaries, ModelGroup};
use crate::plot::{Color, Mark, Panel, Series};

const MAX_HEATMAP_NEURONS: usize = 20;
/// The number of heatmap color levels on each side of zero.
const COLOR_LEVEL_COUNT: i32 = 4;

/// Figure 4: eigenvalue spectra, and the top mode's share by epoch.
pub fn plot_dimensionality(group: &ModelGroup) -> Vec<Panel> {
    let (epoch_series, layer) = (group.select_baseline::<LayerSummaries>(), group.get_last_layer_number());
    let last_epoch = epoch_series.find_last_measured_epoch();
    let plot_epoch = |epoch: u32| {
        let selection = (&epoch_series, epoch, layer);
        let null_series =
            build_spectrum_series("shuffled null", Color::Gray, selection, |modes| &modes.null_spectrum)
                .with_mark(Mark::Dashed);
        plot_spectra(
            epoch,
            layer,
            [build_spectrum_series("intact", PRIMARY_COLOR, selection, |modes| &modes.spectrum), null_series],
        )
        .with_caption(format!(
            "The largest eigenvalues of the shared component of the correlation matrix, from \
             {FACTOR_COUNT} factors fitted to each \
             stimulus. The null is the same fit with each neuron's trials shuffled."
        ))
    };
    let mut panels = Vec::from(
        select_stage_epochs(&epoch_series, [0.01, 0.1, 1.0])
            .map(|epoch| epoch.map_or_else(create_empty_panel, plot_epoch)),
    );
    let mut covariance_panel = plot_spectra(
        last_epoch,
        layer,
        [build_spectrum_series("", PRIMARY_COLOR, (&epoch_series, last_epoch, layer), |modes| {
            &modes.spectrum_cov
        })],
    );
    covariance_panel.y.name += " (covariance)";
    let fit_note = format!(
        "At epoch {last_epoch}, {} fits converged, {} of them with a uniqueness at its lower bound; {} did not, and {} were skipped.",
        epoch_series.sum_counts(last_epoch, |summary| summary.modes.counts.fitted),
        epoch_series.sum_counts(last_epoch, |summary| summary.modes.counts.heywood_case_count),
        epoch_series.sum_counts(last_epoch, |summary| summary.modes.counts.unconverged),
        epoch_series.sum_counts(last_epoch, |summary| summary.modes.counts.skipped),
    );
    panels.extend([
        covariance_panel.with_caption(
            "The eigenvalues with loadings rescaled by each neuron's s.d., as in studies of cortex.",
        ),
        plot_top_mode_shares(&epoch_series, TOP_MODE_SHARE, TOP_MODE_SHARE_NULL).with_caption(format!(
            "The first eigenvalue over the sum of all, which cannot fall below 1/{FACTOR_COUNT}. {fit_note}"
        )),
        plot_top_mode_shares(&epoch_series, TOP_MODE_SHARE_COV, TOP_MODE_SHARE_COV_NULL)
            .with_caption("That share on the covariance scale."),
    ]);
    panels
}

fn plot_top_mode_shares(
    epoch_series: &EpochSeries<LayerSummaries>,
    share_statistic: Statistic,
    null_statistic: Statistic,
) -> Panel {
    let name = format!("L{} shuffled", epoch_series.group.get_last_layer_number());
    let null_curve = build_epoch_curve(name, Color::Gray, epoch_series.list_epochs(), |epoch| {
        epoch_series.sample_last_layer(epoch, null_statistic)
    });
    let Panel { title, x, y, series, .. } = plot_layers_by_epoch(epoch_series, share_statistic);
    Panel::new(title, x, y, series.into_iter().chain([null_curve.with_mark(Mark::Dashed)]))
}

/// Figure S8: the measured covariance against its reconstruction from the top mode.
pub fn plot_reconstruction(group: &ModelGroup) -> Vec<Panel> {
    let mut panels = Vec::from(
        plot_covariance_matrices(group)
            .unwrap_or_else(|| [create_empty_panel(), create_empty_panel(), create_empty_panel()]),
    );
    panels.push(plot_layers_by_epoch(&group.select_baseline(), POSITIVE_COV).with_caption(
        "Over the pairs that covary positively, the top mode's summed covariance as a fraction of the measured sum.",
    ));
    panels
}

fn plot_covariance_matrices(group: &ModelGroup) -> Option<[Panel; 3]> {
    let statistics = group.load_array_statistics();
    let ((_, fold), layers) = statistics.first_replicate.as_ref()?;
    let sums = &layers.last()?.sums;
    let (measured_covariance, reconstructed_covariance) =
        (sums.modes.compute_measured_covariance()?, sums.modes.compute_top_mode_covariance()?);
    let neurons_by_weight = (0..reconstructed_covariance.nrows())
        .sorted_by(|&a, &b| reconstructed_covariance[[b, b]].total_cmp(&reconstructed_covariance[[a, a]]));
    let plotted_neurons = subsample_evenly(neurons_by_weight.collect(), MAX_HEATMAP_NEURONS);
    let magnitudes =
        plotted_neurons.iter().tuple_combinations().map(|(&a, &b)| measured_covariance[[a, b]].abs());
    let magnitudes = magnitudes.sorted_by(f64::total_cmp).collect_vec();
    // Clip at the 95th percentile, because a few large covariances would map all others to the zero color level.
    let color_limit = *magnitudes.get(magnitudes.len() * 19 / 20)?;
    let covariance_pairs = (0..reconstructed_covariance.nrows())
        .tuple_combinations()
        .map(|(a, b)| (measured_covariance[[a, b]], reconstructed_covariance[[a, b]]));
    let scatter = build_scatter("", PRIMARY_COLOR, covariance_pairs.collect());
    let identity_line = build_identity_line("equal", &scatter);
    let title = format!("Layer {}, epoch {}", sums.layer, statistics.epoch);
    Some([
        plot_heatmap("Measured covariance", &measured_covariance, &plotted_neurons, color_limit).with_caption(format!(
            "Noise covariance in the last layer of fold {fold}, averaged over stimuli, for {} of the {} neurons of the \
             factor analysis, ranked by their weight in the top mode. The diagonal is blank, and values outside \
             the color range are clipped.",
            plotted_neurons.len(),
            reconstructed_covariance.nrows()
        )),
        plot_heatmap("Rebuilt from the top mode", &reconstructed_covariance, &plotted_neurons, color_limit).with_caption("The same from each stimulus's top mode alone."),
        Panel::new(title, create_linear_axis("Measured covariance"), create_linear_axis("Rebuilt covariance"), [scatter, identity_line])
            .with_caption(format!("Reconstructed against measured covariance, for up to {MAX_SCATTER_POINTS} pairs.")),
    ])
}

fn plot_heatmap(title: &str, matrix: &Array2<f64>, neuron_indices: &[usize], color_limit: f64) -> Panel {
    let iter_ranked_neurons =
        || neuron_indices.iter().enumerate().map(|(rank, neuron)| (rank as f64 + 1.0, neuron));
    let quantize_value =
        |value: f64| ((value / color_limit).clamp(-1.0, 1.0) * f64::from(COLOR_LEVEL_COUNT)).round() as i32;
    let mut entries_by_color_level = iproduct!(iter_ranked_neurons(), iter_ranked_neurons())
        .filter(|(a, b)| a.1 != b.1)
        .into_group_map_by(|(a, b)| quantize_value(matrix[[*a.1, *b.1]]));
    let series = (-COLOR_LEVEL_COUNT..=COLOR_LEVEL_COUNT).map(|color_level| {
        let normalized_level = f64::from(color_level) / f64::from(COLOR_LEVEL_COUNT);
        let positions = entries_by_color_level
            .remove(&color_level)
            .unwrap_or_default()
            .into_iter()
            .map(|(a, b)| (a.0, b.0));
        Series::from_points(
            format_rounded(normalized_level * color_limit, 2),
            Color::Diverging(normalized_level),
            Mark::Heatmap,
            positions,
        )
    });
    Panel::new(title, create_count_axis("Neuron"), create_count_axis("Neuron"), series)
}
