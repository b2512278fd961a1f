//! Assembles and writes the report of a sweep.

use std::path::Path;

use anyhow::Result;
use mcctl_results::SweepResults;

use crate::figures::FigureSet;
use crate::file::ReportFile;
use crate::groups::GroupedResults;
use crate::scorecard::Scorecard;
use crate::{output_directory, page, summary};

/// Writes the report of `results`, replacing any previous one in `directory`. Other files are preserved.
///
/// Fails without modifying `directory` if a required array file is unreadable.
pub fn write_report(results: &SweepResults, directory: &Path) -> Result<()> {
    let grouped_results = GroupedResults::new(results);
    let scorecard = Scorecard::evaluate(&grouped_results);
    let (table_files, figure_set) =
        rayon::join(|| build_table_files(results), || FigureSet::build(&grouped_results));
    let (mut files, figure_set) = (table_files?, figure_set?);
    files.push(ReportFile::from_table(scorecard.build_table(&grouped_results)?)?);
    files.push(page::render_sweep_page(&grouped_results, &scorecard, &figure_set)?);
    files.extend(figure_set.into_files(&grouped_results)?);
    results.check_array_errors()?;
    output_directory::write_files(directory, &files, summary::build_summary(results, &scorecard))
}

fn build_table_files(results: &SweepResults) -> Result<Vec<ReportFile>> {
    mcctl_results::build_tables(results)?.into_iter().map(ReportFile::from_table).collect()
}
