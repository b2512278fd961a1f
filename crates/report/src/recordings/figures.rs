//! The figures of `mcctl analyze`. Each recording has the same color in every figure.

use std::path::Path;

use anyhow::Result;
use itertools::Itertools;
use mcctl_results::tuning::Tuning;
use rayon::prelude::*;

use super::recording::AnalyzedRecording;
use super::summary::format_report_name;
use crate::figures::panels::{create_category_axis, create_linear_axis};
use crate::figures::populations::{
    self, DIMENSIONALITY_HEADING, GEOMETRY_HEADING, INFORMATION_HEADING, PlottedPopulation,
};
use crate::figures::tuning::plot_tuning_curves;
use crate::figures::{Figure, Heading};
use crate::groups::arrays::LayerArrays;
use crate::plot::{Color, Mark, Panel, Series};

/// More recordings would occlude one another.
pub const MAX_PLOTTED_RECORDINGS: usize = 12;
const MAX_NAME_LENGTH: usize = 30;

/// Builds every figure. `arrays` has one entry per plotted recording.
pub fn build_figures(recordings: &[AnalyzedRecording], arrays: &[LayerArrays]) -> Result<Vec<Figure>> {
    let (source_name, recordings) =
        (format_report_name(recordings), &recordings[..recordings.len().min(MAX_PLOTTED_RECORDINGS)]);
    let iter_populations = || {
        recordings.iter().enumerate().map(|(index, recording)| {
            let name = if recordings.len() == 1 {
                String::new()
            } else {
                format!("{}. {}", index + 1, format_short_name(recording))
            };
            PlottedPopulation {
                name,
                color: Color::Indexed(index, recordings.len()),
                statistics: &recording.statistics,
            }
        })
    };
    let (populations, populations_with_arrays) =
        (iter_populations().collect_vec(), iter_populations().zip(arrays).collect_vec());
    let tuning_panels = recordings.iter().flat_map(|recording| {
        Tuning::from_parameters(&recording.stimulus_parameters).map(|tuning| {
            plot_tuning_curves(
                &tuning,
                format_short_name(recording),
                &recording.sums.population,
                &recording.neuron_names,
            )
        })
    });
    let is_basic = recordings.iter().all(AnalyzedRecording::is_basic);
    let adjust_requirements = |(name, title, requirements): Heading<'static>| {
        (name, title, if is_basic { "a run without --basic" } else { requirements })
    };
    let figures: [(Heading, Vec<Panel>); 7] = [
        (
            ("Variability", "Single neurons", "non-negative counts with non-zero variance"),
            vec![populations::plot_variance_against_mean(&populations_with_arrays), plot_fano(&populations)],
        ),
        (
            ("Correlations", "Pairs of neurons", "two neurons with non-zero variance"),
            populations::plot_correlations(&populations_with_arrays),
        ),
        (
            ("Modes", "Modes of shared variability", "13 active neurons, and more trials than neurons"),
            populations::plot_modes(&populations_with_arrays),
        ),
        (adjust_requirements(DIMENSIONALITY_HEADING), populations::plot_dimensionality(&populations)),
        (adjust_requirements(INFORMATION_HEADING), populations::plot_information(&populations)),
        (adjust_requirements(GEOMETRY_HEADING), populations::plot_geometry(&populations)),
        (("Tuning", "Mean responses", "2 to 100 stimuli"), tuning_panels.collect()),
    ];
    figures.into_par_iter().map(|(heading, panels)| Figure::new(heading, &source_name, "", panels)).collect()
}

/// Returns the file stem, truncated, with the ` [column=value]` suffix that `--by` adds to a recording's name.
fn format_short_name(recording: &AnalyzedRecording) -> String {
    let name = &recording.name;
    let suffix_start = name.rfind(" [").filter(|_| name.ends_with(']')).unwrap_or(name.len());
    let (path, suffix) = name.split_at(suffix_start);
    let stem = Path::new(path).file_stem().unwrap_or_default().to_string_lossy();
    let stem_length = MAX_NAME_LENGTH.saturating_sub(suffix.chars().count());
    stem.chars().take(stem_length).chain(suffix.chars()).collect::<String>().trim_start().to_owned()
}

fn plot_fano(populations: &[PlottedPopulation]) -> Panel {
    let series = populations.iter().map(|PlottedPopulation { name, color, statistics }| {
        let extended_statistics = &statistics.extended;
        let mean_matched_estimates = extended_statistics.mean_matched.map(|mean_matched_estimates| {
            (
                mean_matched_estimates.fano,
                mean_matched_estimates.fano.zip(mean_matched_estimates.error_factor).map(
                    |(fano, error_factor)| [-1.96, 1.96].map(|z_score| fano * error_factor.powf(z_score)),
                ),
            )
        });
        let values = [
            (statistics.basic.population.fano.value, extended_statistics.intervals.fano),
            (extended_statistics.blank_fano, None),
            mean_matched_estimates[0],
            mean_matched_estimates[1],
        ];
        let points = (0..)
            .zip(values)
            .filter_map(|(index, (value, interval))| Some((f64::from(index), value?, interval)));
        Series::from_intervals(name, *color, points).with_mark(Mark::Markers)
    });
    let has_blank = populations.iter().any(|population| population.statistics.extended.blank_fano.is_some());
    let category_names = &["stimuli", "blank", "stimuli*", "blank*"][..if has_blank { 4 } else { 1 }];
    let matching_note =
        if has_blank { " An asterisk marks values with the two conditions' means matched." } else { "" };
    Panel::new(
        "Fano factor",
        create_category_axis("", category_names.iter().copied()),
        create_linear_axis("Fano factor"),
        series,
    )
    .with_caption(format!("The geometric mean of variance over mean.{matching_note}"))
}
