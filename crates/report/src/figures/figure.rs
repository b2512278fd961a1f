//! One figure: its SVG, its caption, and its rows of `figures.csv`.

use anyhow::Result;
use itertools::Itertools;
use mcctl_results::ColumnType::{Float, Integer, Text};
use mcctl_results::{ColumnSpec, Schema, Table, TableError};
use serde::Serialize;
use serde_json::{Value, json};

use crate::file::ReportFile;
use crate::plot::{self, Mark, Panel};

/// The columns of `figures.csv`. `x` is a number or a category's name.
pub const FIGURE_COLUMNS: [ColumnSpec; 12] = [
    ("figure", Text),
    ("panel", Text),
    ("series", Text),
    ("x_name", Text),
    ("x", Text),
    ("y_name", Text),
    ("y", Float),
    ("sem", Float),
    ("n", Integer),
    ("over", Text),
    ("low", Float),
    ("high", Float),
];

/// A rendered figure. It is serialized only as a template context.
#[derive(Serialize)]
pub struct Figure {
    name: String,
    title: String,
    /// In a sweep's report, the index of the plotted group.
    pub(super) group_index: usize,
    /// Whether the page hides the figure when another group is selected.
    #[serde(rename = "follows_selector")]
    pub(super) is_group_specific: bool,
    path: String,
    /// `None` if no panel has data.
    svg: Option<String>,
    requirements: &'static str,
    /// The panel letters and text of each part of the caption.
    notes: Vec<(String, String)>,
    #[serde(rename = "error_bars")]
    error_bar_description: String,
    #[serde(skip)]
    panels: Vec<(usize, Panel)>,
}

/// A figure's name, its title, and the input that it requires.
pub type Heading<'a> = (&'a str, &'a str, &'static str);

impl Figure {
    /// Renders `panels`. `source_name` identifies the data in the SVG's title; `file_prefix` prefixes the file name.
    pub fn new(
        (name, title, requirements): Heading,
        source_name: &str,
        file_prefix: &str,
        panels: Vec<Panel>,
    ) -> Result<Self> {
        // Enumerate before filtering, so that the remaining panels keep the paper's letters.
        let panels = panels
            .into_iter()
            .enumerate()
            .filter(|(_, panel)| panel.iter_data_points().next().is_some())
            .collect_vec();
        // Escape before layout, which measures the labels.
        let escaped_panels =
            panels.iter().map(|(index, panel)| (*index, panel.clone().escape_labels())).collect_vec();
        let notes = panels
            .chunk_by(|a, b| a.1.caption == b.1.caption)
            .filter(|chunk| !chunk[0].1.caption.is_empty())
            .map(|chunk| {
                (
                    chunk.iter().map(|(index, _)| plot::get_panel_letter(*index)).join(", "),
                    chunk[0].1.caption.clone(),
                )
            });
        Ok(Self {
            name: name.into(),
            title: title.into(),
            group_index: 0,
            is_group_specific: false,
            path: format!("figures/{file_prefix}{}.svg", name.to_lowercase().replace([' ', '.'], "-")),
            svg: (!panels.is_empty())
                .then(|| plot::render_svg(&format!("{name}. {title} ({source_name})"), &escaped_panels))
                .transpose()?,
            requirements,
            notes: notes.collect(),
            error_bar_description: plot::describe_error_bars(panels.iter().map(|(_, panel)| panel)),
            panels,
        })
    }

    /// Returns the SVG file, or `None` if no panel has data.
    pub fn into_file(self) -> Option<ReportFile> {
        Some(ReportFile { path: self.path, bytes: self.svg?.into_bytes() })
    }

    /// Returns one row of [`FIGURE_COLUMNS`] for each point of each curve.
    pub fn list_rows(&self) -> Vec<Vec<Value>> {
        let mut rows = Vec::new();
        for (index, panel) in &self.panels {
            for series in panel
                .series
                .iter()
                .filter(|series| !matches!(series.mark, Mark::Scatter | Mark::Heatmap | Mark::ReferenceLine))
            {
                rows.extend(series.points.iter().map(|point| {
                    let x = match &panel.x.kind {
                        plot::AxisKind::Categories(names) => json!(names.get(point.x as usize)),
                        _ => json!(point.x),
                    };
                    vec![
                        json!(self.name),
                        json!(plot::get_panel_letter(*index)),
                        json!(series.name),
                        json!(panel.x.name),
                        x,
                        json!(panel.y.name),
                        json!(point.y),
                        json!(point.compute_standard_error()),
                        json!(point.summary.map(|summary| summary.estimate.n)),
                        json!(point.summary.and_then(|summary| summary.replicate_axis)),
                        json!(point.interval.map(|interval| interval[0])),
                        json!(point.interval.map(|interval| interval[1])),
                    ]
                }));
            }
        }
        rows
    }
}

/// Builds the `figures` table of a report without a grid.
pub fn build_figure_table(figures: &[Figure]) -> Result<Table, TableError> {
    Table::from_rows(
        "figures",
        &Schema::default().with_columns(FIGURE_COLUMNS),
        figures.iter().flat_map(Figure::list_rows),
    )
}
