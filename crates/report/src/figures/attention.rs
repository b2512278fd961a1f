//! Figures 5 and S9 to S11: the baseline test dropout rate against a reduced one.

use mcctl_stats::AccuracyCounts;

use super::panels::{
    PRIMARY_COLOR, SECONDARY_COLOR, build_colored_series, build_epoch_curve, build_spectrum_series,
    create_count_axis, create_empty_panel, create_linear_axis, plot_series_by_epoch, plot_series_by_layer,
    plot_spectra, select_stage_epochs,
};
use crate::groups::statistics::{FANO, NOISE_CORR, NONZERO_ACTIVITY, TOP_MODE_SHARE};
use crate::groups::{AnalysisOutput, EpochSeries, LayerSummaries, ModelGroup};
use crate::plot::{Color, Mark, Panel, Series};

const STAGE_FRACTIONS: [f64; 3] = [0.2, 0.4, 1.0];
const MAX_EARLIER_LAYERS: usize = 6;

type SeriesPair<'a, T> = [(String, EpochSeries<'a, T>); 2];

fn select_series_pair<'a, T: AnalysisOutput>(group: &'a ModelGroup) -> Option<SeriesPair<'a, T>> {
    Some(
        group
            .pair_with_reduced_dropout()?
            .map(|epoch_series| (epoch_series.condition.describe_dropout(), epoch_series)),
    )
}

fn plot_paired_spectra(series_pair: &SeriesPair<LayerSummaries>, epoch: u32, layer: usize) -> Panel {
    let series = build_colored_series(series_pair, |(name, epoch_series), color| {
        build_spectrum_series(name, color, (epoch_series, epoch, layer), |modes| &modes.spectrum)
    });
    plot_spectra(epoch, layer, series)
}

/// Figure 5: the last layer's noise correlation and spectrum at the baseline and reduced test dropout rates.
pub fn plot_last_layer(group: &ModelGroup) -> Vec<Panel> {
    let Some(series_pair) = select_series_pair(group) else { return Vec::new() };
    let layer = group.get_last_layer_number();
    let note = "Eigenvalues of the shared component of the correlation matrix.";
    let spectrum_panels = select_stage_epochs(&series_pair[1].1, STAGE_FRACTIONS).map(|epoch| {
        epoch.map_or_else(create_empty_panel, |epoch| {
            plot_paired_spectra(&series_pair, epoch, layer).with_caption(note)
        })
    });
    let curve_panels = [
        plot_series_by_epoch(&series_pair, layer, NOISE_CORR)
            .with_caption("The last layer's noise correlation, in the same networks at two test rates."),
        plot_series_by_epoch(&series_pair, layer, TOP_MODE_SHARE)
            .with_caption("Its top mode's share of shared variance."),
    ];
    curve_panels.into_iter().chain(spectrum_panels).collect()
}

/// Figure S9: the spectra of earlier layers at the baseline and reduced test dropout rates.
pub fn plot_earlier_layers(group: &ModelGroup) -> Vec<Panel> {
    let Some(series_pair) = select_series_pair(group) else { return Vec::new() };
    let Some(epoch) = select_stage_epochs(&series_pair[1].1, STAGE_FRACTIONS).into_iter().flatten().next()
    else {
        return Vec::new();
    };
    let layers = group.list_intermediate_layer_numbers().into_iter().take(MAX_EARLIER_LAYERS);
    layers
        .map(|layer| {
            plot_paired_spectra(&series_pair, epoch, layer)
                .with_caption("Eigenvalues as in Figure 5, for earlier layers.")
        })
        .collect()
}

/// Figure S10: the Fano factor and non-zero activity at the baseline and reduced test dropout rates.
pub fn plot_single_neurons(group: &ModelGroup) -> Vec<Panel> {
    let Some(series_pair) = select_series_pair(group) else { return Vec::new() };
    let panels = [FANO, NONZERO_ACTIVITY].into_iter().flat_map(|statistic| {
        [
            plot_series_by_layer(&series_pair, statistic)
                .with_caption(format!("{} in each layer, at two test rates.", statistic.name)),
            plot_series_by_epoch(&series_pair, group.get_last_layer_number(), statistic)
                .with_caption("The same statistic in the last layer, by epoch."),
        ]
    });
    panels.collect()
}

/// Figure S11: single-trial accuracy at the baseline and reduced test dropout rates.
pub fn plot_accuracy(group: &ModelGroup) -> Vec<Panel> {
    let Some([(baseline_name, baseline_series), (reduced_name, reduced_series)]) =
        select_series_pair::<AccuracyCounts>(group)
    else {
        return Vec::new();
    };
    let accuracy_difference_curve =
        build_epoch_curve("", SECONDARY_COLOR, baseline_series.list_epochs(), |epoch| {
            reduced_series
                .sample_single_trial_accuracy(epoch)
                .subtract(baseline_series.sample_single_trial_accuracy(epoch))
        });
    let deterministic_curve =
        build_epoch_curve("no dropout", Color::Gray, baseline_series.list_epochs(), |epoch| {
            baseline_series.sample_epoch(epoch, |counts| counts.deterministic.compute_accuracy())
        });
    let series = [
        build_epoch_curve(baseline_name, PRIMARY_COLOR, baseline_series.list_epochs(), |epoch| {
            baseline_series.sample_single_trial_accuracy(epoch)
        }),
        build_epoch_curve(reduced_name, SECONDARY_COLOR, reduced_series.list_epochs(), |epoch| {
            reduced_series.sample_single_trial_accuracy(epoch)
        }),
        deterministic_curve.with_mark(Mark::Dashed),
    ];
    vec![
        Panel::new("Through training", create_count_axis("Epoch"), create_linear_axis("Accuracy on sampled images"), series).with_caption(format!(
            "Single-trial accuracy over {}, at two test rates and without dropout. Batch norm's running variances were \
             estimated at the training rate, so a lower rate need not increase accuracy.",
            baseline_series.describe_sampling()
        )),
        Panel::new("Lower rate minus usual", create_count_axis("Epoch"), create_linear_axis("Change in accuracy"), [Series::create_zero_line(), accuracy_difference_curve])
            .with_caption("The paired difference."),
    ]
}
