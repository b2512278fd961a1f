//! Writes a report's output directory, which may contain a previous report and unrelated user files.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use mcctl_store::{OutputDirectory, OutputKind};
use serde_json::Value;

use crate::file::ReportFile;

const SUMMARY_FILE_NAME: &str = "summary.json";
const REPORT_OUTPUT: OutputKind = OutputKind {
    description: "a report",
    manifest_name: SUMMARY_FILE_NAME,
    list_unverified_files: list_report_files,
};

/// Checks that a report can be written to `directory` without overwriting files that no report created.
///
/// Call it before a long computation, to fail early.
pub fn check_output_directory(directory: &Path) -> Result<()> {
    let output = open_output_directory(directory)?;
    output.check_writable(&["index.html"])?;
    // The report's file names are not known yet, so any file in these subdirectories might collide with one.
    for path in ["tables", "figures", "arrays"].map(|name| directory.join(name)) {
        let is_empty =
            !path.exists() || fs::read_dir(&path).is_ok_and(|mut entries| entries.next().is_none());
        ensure!(
            is_empty || output.has_previous_output(),
            "{} is not from a report that mcctl wrote, so its files could be overwritten; specify \
             another directory with --out",
            path.display()
        );
    }
    Ok(())
}

/// Writes `files` and `summary.json`. On failure, `directory` is unchanged.
pub fn write_files(directory: &Path, files: &[ReportFile], summary: Value) -> Result<()> {
    commit_files(open_output_directory(directory)?, files, summary)
}

/// Like [`write_files`], for an `output` in which large files are already staged.
pub fn commit_files(mut output: OutputDirectory, files: &[ReportFile], mut summary: Value) -> Result<()> {
    summary["files"] = files.iter().map(|file| file.path.as_str()).chain(output.staged_names()).collect();
    files.iter().try_for_each(|file| output.write(&file.path, &file.bytes))?;
    output.commit(summary).map(drop)
}

/// Opens `directory` for staging a report's files.
pub fn open_output_directory(directory: &Path) -> Result<OutputDirectory> {
    OutputDirectory::open(directory, REPORT_OUTPUT)
        .with_context(|| format!("cannot write the report in {}", directory.display()))
}

/// Returns the file names listed in `directory`'s `summary.json`, and that file's own name.
fn list_report_files(directory: &Path) -> Vec<String> {
    let read_file_names = || {
        let summary: Value =
            serde_json::from_slice(&fs::read(directory.join(SUMMARY_FILE_NAME)).ok()?).ok()?;
        let file_names =
            summary.get("mcctl").and(summary["files"].as_array())?.iter().filter_map(Value::as_str);
        Some(file_names.chain([SUMMARY_FILE_NAME]).map(String::from).collect())
    };
    read_file_names().unwrap_or_default()
}
