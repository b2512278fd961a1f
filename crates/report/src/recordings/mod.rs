//! The report of `mcctl analyze`.

mod figures;
mod recording;
mod report;
mod summary;
mod tables;

pub use recording::AnalyzedRecording;
pub use report::RecordingReport;
pub use summary::{build_summary, format_terminal_summary};
