//! Collects recordings one at a time, so that the pairwise sums of only one are in memory.

use std::path::Path;

use anyhow::{Context, Result};
use itertools::Itertools;
use mcctl_spec::VERSION;
use mcctl_store::OutputDirectory;
use minijinja::context;

use super::recording::AnalyzedRecording;
use super::summary::{build_summary, format_report_name, format_statistics};
use super::{figures, tables};
use crate::figures::build_figure_table;
use crate::file::ReportFile;
use crate::groups::arrays::LayerArrays;
use crate::{npz, output_directory, page};

/// Figures show every pair of up to 2,048 neurons, and an evenly spaced sample of a larger population's pairs.
const MAX_PLOTTED_PAIRS: usize = 1 << 21;

/// An incremental writer of the report of `mcctl analyze`.
pub struct RecordingReport {
    output: Option<OutputDirectory>,
    recordings: Vec<AnalyzedRecording>,
    /// One entry per plotted recording.
    plotted_arrays: Vec<LayerArrays>,
}

impl RecordingReport {
    /// Starts a report. Without an `output_directory`, no files are written.
    pub fn new(output_directory: Option<&Path>) -> Result<Self> {
        Ok(Self {
            output: output_directory.map(output_directory::open_output_directory).transpose()?,
            recordings: Vec::new(),
            plotted_arrays: Vec::new(),
        })
    }

    /// Stages `recording`'s arrays and discards its pairwise sums. `is_only_recording` determines the array file's name.
    pub fn push(&mut self, mut recording: AnalyzedRecording, is_only_recording: bool) -> Result<()> {
        let mut pair_correlations = None;
        if let Some(output) = &mut self.output {
            let stem = if is_only_recording {
                "variability".into()
            } else {
                format!("recording-{}", self.recordings.len() + 1)
            };
            let array_path = format!("arrays/{stem}.npz");
            npz::write_population(&recording.sums, &output.stage_file(&array_path)?)
                .with_context(|| format!("cannot write the report's {array_path}"))?;
            let is_plotted = self.recordings.len() < figures::MAX_PLOTTED_RECORDINGS;
            pair_correlations =
                is_plotted.then(|| recording.sums.population.sample_pair_correlations(MAX_PLOTTED_PAIRS));
        }
        recording.sums.discard_pair_sums();
        self.plotted_arrays
            .extend(pair_correlations.map(|pairs| LayerArrays { sums: recording.sums.clone(), pairs }));
        self.recordings.push(recording);
        Ok(())
    }

    /// Writes the report, replacing any previous one. Returns the recordings, without their pairwise sums.
    pub fn finish(self) -> Result<Vec<AnalyzedRecording>> {
        let Self { output, recordings, plotted_arrays } = self;
        let Some(output) = output else { return Ok(recordings) };
        let figures = figures::build_figures(&recordings, &plotted_arrays)?;
        drop(plotted_arrays);
        let tables = tables::build_tables(&recordings)?.into_iter().chain([build_figure_table(&figures)?]);
        let mut files = tables.map(ReportFile::from_table).collect::<Result<Vec<_>>>()?;
        let (header, rows) = format_statistics(&recordings);
        let recording_contexts = recordings
            .iter()
            .map(|recording| context! { title => recording.format_title(), notes => recording.list_notes() });
        let template_context = context! {
            name => format_report_name(&recordings),
            recordings => recording_contexts.collect_vec(),
            header,
            rows,
            figures,
            is_basic => recordings.iter().all(AnalyzedRecording::is_basic),
            version => VERSION,
        };
        files.push(page::render_page("recordings.html", template_context)?);
        files.extend(figures.into_iter().filter_map(|figure| figure.into_file()));
        output_directory::commit_files(output, &files, build_summary(&recordings))?;
        Ok(recordings)
    }
}
