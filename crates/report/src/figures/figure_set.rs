//! Lists the figures of a sweep's report, in the paper's order, and builds their files.

use anyhow::Result;
use itertools::Itertools;
use mcctl_results::{Schema, Table};
use rayon::prelude::*;

use super::figure::{FIGURE_COLUMNS, Figure, Heading};
use super::populations::{DIMENSIONALITY_HEADING, GEOMETRY_HEADING, INFORMATION_HEADING};
use super::{ablations, attention, decoding, extended, modes, pairs, training, trends, variability};
use crate::file::ReportFile;
use crate::groups::{Ablations, GroupedResults, ModelGroup};
use crate::npz;
use crate::plot::Panel;

/// Each group's figures add about 0.5 MB to the page.
const MAX_PLOTTED_GROUPS: usize = 24;

enum PanelBuilder {
    /// Built once for each plotted group.
    PerGroup(fn(&ModelGroup) -> Vec<Panel>),
    /// Built once, comparing the reference with its ablations.
    Ablation(fn(&ModelGroup, &Ablations) -> Vec<Panel>),
}

/// Each figure's name, title, requirements on the sweep, and panel builder.
#[rustfmt::skip]
const FIGURES: &[(&str, &str, &str, PanelBuilder)] = &[
    ("Figure 2", "Variability of single neurons", "[variability], with dropout", PanelBuilder::PerGroup(variability::plot_single_neurons)),
    ("Figure 3", "Correlations between neurons", "[variability], with dropout", PanelBuilder::PerGroup(variability::plot_correlations)),
    ("Figure 4", "Modes of shared variability", "[variability], with dropout and 13 active neurons", PanelBuilder::PerGroup(modes::plot_dimensionality)),
    ("Figure 5", "Less test dropout, as a model of attention", "a second, lower variability.test_dropout", PanelBuilder::PerGroup(attention::plot_last_layer)),
    ("Figure 6", "Decoding from growing populations", "[saturation]", PanelBuilder::PerGroup(decoding::plot_saturation)),
    ("Shuffle test", "Accuracy of the unchanged network on shuffled trials", "[shuffle]", PanelBuilder::PerGroup(decoding::plot_shuffle_test)),
    ("Figure S1", "Training", "training, or [accuracy]", PanelBuilder::PerGroup(training::plot_learning_curves)),
    ("Figure S2", "Training dropout and the Fano factor", "networks that differ only in model.dropout", PanelBuilder::Ablation(ablations::plot_training_dropout)),
    ("Figure S3", "L2 and variability", "networks that differ only in train.l2", PanelBuilder::Ablation(ablations::plot_l2_ablation)),
    ("Figure S4", "A deeper network", "a network with more layers of the same widths", PanelBuilder::Ablation(ablations::plot_deeper_network)),
    ("Figure S5", "Weights through training", "training", PanelBuilder::Ablation(training::plot_weight_norms)),
    ("Figure S6", "What follows the last layer", "dropout after the last layer, or one more layer", PanelBuilder::Ablation(ablations::plot_output_ablations)),
    ("Figure S7", "Tuning and correlation in every layer", "[variability], with dropout and two stimuli", PanelBuilder::PerGroup(pairs::plot_tuning_by_layer)),
    ("Figure S8", "Covariance rebuilt from the top mode", "[variability], with dropout and 13 active neurons", PanelBuilder::PerGroup(modes::plot_reconstruction)),
    ("Figure S9", "Less test dropout in earlier layers", "a second, lower variability.test_dropout", PanelBuilder::PerGroup(attention::plot_earlier_layers)),
    ("Figure S10", "Less test dropout in single neurons", "a second, lower variability.test_dropout", PanelBuilder::PerGroup(attention::plot_single_neurons)),
    ("Figure S11", "Test dropout and accuracy", "a second, lower accuracy.test_dropout", PanelBuilder::PerGroup(attention::plot_accuracy)),
    ("Figure S12", "Decoding through training", "[saturation] at more than one epoch", PanelBuilder::PerGroup(decoding::plot_saturation_by_epoch)),
    ("Figure S13", "Input noise and contrast", "more than one variability.contrast or input_noise", PanelBuilder::PerGroup(variability::plot_input_effects)),
    ("Tuning", "Responses against the stimuli's parameters", "a [stimuli.NAME] set with parameters, as variability.stimuli", PanelBuilder::PerGroup(extended::plot_tuning)),
    (DIMENSIONALITY_HEADING.0, DIMENSIONALITY_HEADING.1, "[population]", PanelBuilder::PerGroup(extended::plot_dimensionality)),
    (INFORMATION_HEADING.0, INFORMATION_HEADING.1, "[population], on a [stimuli.NAME] set with a numeric parameter", PanelBuilder::PerGroup(extended::plot_information)),
    (GEOMETRY_HEADING.0, GEOMETRY_HEADING.1, "[population]", PanelBuilder::PerGroup(extended::plot_geometry)),
];

/// The figures and array files of a sweep's report.
pub struct FigureSet {
    /// The indices of the groups that have figures, starting with the reference.
    pub plotted_group_indices: Vec<usize>,
    /// The figures of [`FIGURES`].
    pub main_figures: Vec<Figure>,
    /// One figure per grid axis.
    pub trend_figures: Vec<Figure>,
    array_files: Vec<ReportFile>,
}

impl FigureSet {
    /// Builds and renders every figure, in parallel.
    pub fn build(grouped_results: &GroupedResults) -> Result<Self> {
        let other_indices =
            (0..grouped_results.groups.len()).filter(|&index| index != grouped_results.reference_index);
        let plotted_group_indices = [grouped_results.reference_index]
            .into_iter()
            .chain(other_indices)
            .take(MAX_PLOTTED_GROUPS)
            .collect_vec();
        // Load each group's arrays first, so that the threads that build figures do not block on that load.
        let array_files = plotted_group_indices.par_iter().map(|&index| {
            npz::build_group_archive(&grouped_results.groups[index], get_arrays_path(grouped_results, index))
        });
        let array_files = array_files.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect();

        let ablations = Ablations::new(grouped_results);
        let requested_figures = FIGURES.iter().flat_map(|figure| match figure.3 {
            PanelBuilder::PerGroup(_) => plotted_group_indices.iter().map(|&index| (figure, index)).collect(),
            PanelBuilder::Ablation(_) => vec![(figure, grouped_results.reference_index)],
        });
        let main_figures = requested_figures.collect_vec().into_par_iter().map(
            |((name, title, requirements, builder), index)| {
                let (panels, is_group_specific) = match builder {
                    PanelBuilder::PerGroup(build_panels) => {
                        (build_panels(&grouped_results.groups[index]), true)
                    }
                    PanelBuilder::Ablation(build_panels) => {
                        (build_panels(grouped_results.get_reference(), &ablations), false)
                    }
                };
                build_figure(grouped_results, index, (name, title, requirements), is_group_specific, panels)
            },
        );
        let trend_figures =
            grouped_results.results.plan.axis_names.iter().enumerate().map(|(axis_index, key)| {
                let heading = (&*format!("Along {key}"), "At the last epoch", "a finished model");
                build_figure(
                    grouped_results,
                    grouped_results.reference_index,
                    heading,
                    false,
                    trends::plot_grid_axis(grouped_results, axis_index),
                )
            });
        Ok(Self {
            main_figures: main_figures.collect::<Result<_>>()?,
            trend_figures: trend_figures.collect::<Result<_>>()?,
            plotted_group_indices,
            array_files,
        })
    }

    /// Returns `figures.csv`, which has every point of every curve, then the SVG files and the array files.
    pub fn into_files(self, grouped_results: &GroupedResults) -> Result<Vec<ReportFile>> {
        let figures = self.main_figures.into_iter().chain(self.trend_figures).collect_vec();
        let rows = figures.iter().flat_map(|figure| {
            let key_cells = grouped_results.groups[figure.group_index].list_key_cells();
            figure.list_rows().into_iter().map(move |cells| [key_cells.clone(), cells].concat())
        });
        let schema =
            Schema::default().with_grid_point(&grouped_results.results.plan).with_columns(FIGURE_COLUMNS);
        let table_file = ReportFile::from_table(Table::from_rows("figures", &schema, rows)?)?;
        Ok([table_file]
            .into_iter()
            .chain(figures.into_iter().filter_map(Figure::into_file))
            .chain(self.array_files)
            .collect())
    }
}

fn build_figure(
    grouped_results: &GroupedResults,
    group_index: usize,
    heading: Heading,
    is_group_specific: bool,
    panels: Vec<Panel>,
) -> Result<Figure> {
    let source_name = format!(
        "{}, {}",
        grouped_results.results.status.name,
        grouped_results.groups[group_index].format_label()
    );
    let mut figure =
        Figure::new(heading, &source_name, &get_file_prefix(grouped_results, group_index), panels)?;
    (figure.group_index, figure.is_group_specific) = (group_index, is_group_specific);
    Ok(figure)
}

/// Returns the path of a group's `.npz` file, relative to the output directory.
pub fn get_arrays_path(grouped_results: &GroupedResults, group_index: usize) -> String {
    format!("arrays/{}variability.npz", get_file_prefix(grouped_results, group_index))
}

/// The reference's files have no prefix. Paths use the point index, so that they never contain user input.
fn get_file_prefix(grouped_results: &GroupedResults, group_index: usize) -> String {
    if group_index == grouped_results.reference_index {
        String::new()
    } else {
        format!("point-{}-", grouped_results.groups[group_index].point_indices[0])
    }
}
