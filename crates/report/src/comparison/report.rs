//! Writes a comparison as JSON, terminal text and report files.

use std::path::Path;

use anyhow::Result;
use itertools::Itertools;
use mcctl_results::ColumnType::{Float, Integer, Text};
use mcctl_results::{Schema, Table};
use mcctl_spec::VERSION;
use mcctl_stats::similarity::{Distance, FEATURES, FeatureVector, compute_mean_features};
use minijinja::context;
use serde_json::{Map, Value, json};

use super::figures;
use super::ranking::{CONDITION_COLUMNS, Candidate, Comparison};
use crate::escape::escape_controls;
use crate::figures::build_figure_table;
use crate::file::ReportFile;
use crate::formatting::{format_rounded, format_table};
use crate::{output_directory, page};

const MAX_TERMINAL_ROWS: usize = 10;
const MAX_PAGE_ROWS: usize = 50;

impl Comparison<'_> {
    /// Builds the object that `compare --json` prints.
    pub fn build_summary(&self) -> Value {
        let serialize_features = |values: FeatureVector| {
            Map::from_iter(
                FEATURES.iter().zip(values).map(|(feature, value)| (feature.name.into(), json!(value))),
            )
        };
        let schema = self.build_schema();
        let ranking = self
            .list_rows()
            .map(|cells| Map::from_iter(schema.iter_column_names().map(String::from).zip(cells)));
        let units = self
            .feature_indices
            .iter()
            .map(|&index| (FEATURES[index].name.into(), json!(FEATURES[index].unit)));
        json!({
            "mcctl": VERSION,
            "sweep": self.plan.name,
            "file": self.recording_path,
            "neurons": self.neuron_count,
            "stimuli": self.stimulus_count,
            "same_stimuli": self.has_same_stimuli,
            "poisson": self.has_poisson_noise,
            "distance": self.describe_distance(),
            "units": Map::from_iter(units),
            "notes": self.notes,
            "recording": serialize_features(compute_mean_features(&self.recording_samples)),
            "ranking": ranking.collect_vec(),
        })
    }

    /// Formats the notes, the first `MAX_TERMINAL_ROWS` rows of the ranking and the nearest candidate.
    pub fn format_terminal_summary(&self) -> String {
        let (header, rows) = self.format_ranking_table(MAX_TERMINAL_ROWS);
        let notes = self.notes.iter().map(|note| escape_controls(note)).join("\n  ");
        format!(
            "{}\n  {notes}\n\n{}\n\n{}\n{}",
            escape_controls(&self.format_title()),
            format_table(header, rows),
            self.describe_distance(),
            escape_controls(&self.describe_nearest_candidate())
        )
    }

    /// Writes the report, replacing any previous one in `directory`. Other files are preserved.
    pub fn write_report(&self, directory: &Path) -> Result<()> {
        let figures = figures::build_figures(self)?;
        let (header, rows) = self.format_ranking_table(MAX_PAGE_ROWS);
        let template_context = context! {
            name => self.format_title(),
            notes => self.notes,
            distance_definition => self.describe_distance(),
            nearest_description => self.describe_nearest_candidate(),
            candidate_count => self.ranking.len(),
            header,
            rows,
            figures,
            version => VERSION,
        };
        let mut files = vec![
            page::render_page("comparison.html", template_context)?,
            ReportFile::from_table(Table::from_rows("ranking", &self.build_schema(), self.list_rows())?)?,
            ReportFile::from_table(build_figure_table(&figures)?)?,
        ];
        files.extend(figures.into_iter().filter_map(|figure| figure.into_file()));
        output_directory::write_files(directory, &files, self.build_summary())
    }

    /// Returns the columns of [`Self::list_rows`].
    fn build_schema(&self) -> Schema {
        Schema::default()
            .with_columns([("rank", Integer)])
            .with_grid_point(self.plan)
            .with_columns([("fold", Integer), ("epoch", Integer)])
            .with_columns(CONDITION_COLUMNS.map(|name| (name, Float)))
            .with_columns([
                ("layer", Integer),
                ("distance", Float),
                ("distance_low", Float),
                ("distance_high", Float),
            ])
            .with_columns(FEATURES.iter().map(|feature| (feature.name, Float)))
            .with_columns([("distance_over_folds", Float), ("analysis", Text)])
    }

    fn list_rows(&self) -> impl Iterator<Item = Vec<Value>> {
        let mean_distances = self.average_distances_over_folds();
        self.ranking.iter().enumerate().map(move |(rank_index, candidate)| {
            let (point, distance) = (&self.plan.points[candidate.point_index], candidate.distance);
            let fixed_cells = [
                json!(point.variant_name),
                json!(candidate.fold),
                json!(candidate.epoch),
                json!(candidate.test_dropout),
                json!(candidate.stimulus_config.contrast),
                json!(candidate.stimulus_config.input_noise),
                json!(candidate.layer),
                json!(distance.map(|distance| distance.value)),
                json!(distance.and_then(|distance| Some(distance.interval?[0]))),
                json!(distance.and_then(|distance| Some(distance.interval?[1]))),
            ];
            let leading_cells = [json!(distance.map(|_| rank_index + 1))]
                .into_iter()
                .chain(point.axis_values.iter().cloned())
                .chain(fixed_cells);
            leading_cells
                .chain(compute_mean_features(&candidate.feature_samples).map(Value::from))
                .chain([
                    json!(mean_distances.get(&candidate.get_key_without_fold())),
                    json!(candidate.analysis_name),
                ])
                .collect()
        })
    }

    /// Returns the header and rows of a display table of the recording and the nearest `max_rows` candidates.
    fn format_ranking_table(&self, max_rows: usize) -> (Vec<String>, Vec<Vec<String>>) {
        let format_features = |feature_samples: &[FeatureVector]| {
            let means = compute_mean_features(feature_samples);
            self.feature_indices.iter().map(move |&index| {
                if means[index].is_nan() { "-".into() } else { format_rounded(means[index], 3) }
            })
        };
        let format_row = |(rank_index, candidate): (usize, &Candidate)| {
            let (rank_text, distance_text) =
                candidate.distance.map_or(("-".into(), "-".into()), |Distance { value, interval }| {
                    let interval_text = interval.map(|[low, high]| format!(" [{low:.2}, {high:.2}]"));
                    ((rank_index + 1).to_string(), format!("{value:.2}{}", interval_text.unwrap_or_default()))
                });
            [
                rank_text,
                self.describe_network(candidate),
                candidate.epoch.to_string(),
                candidate.layer.to_string(),
                distance_text,
            ]
            .into_iter()
            .chain(format_features(&candidate.feature_samples))
            .collect()
        };
        let recording_row = ["", "the recording", "", "", ""]
            .map(String::from)
            .into_iter()
            .chain(format_features(&self.recording_samples));
        let header = ["rank", "model", "epoch", "layer", "distance [95%]"]
            .into_iter()
            .chain(self.feature_indices.iter().map(|&index| FEATURES[index].name));
        (
            header.map(String::from).collect(),
            [recording_row.collect()]
                .into_iter()
                .chain(self.ranking.iter().enumerate().take(max_rows).map(format_row))
                .collect(),
        )
    }
}
