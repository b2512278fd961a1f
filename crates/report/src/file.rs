//! An in-memory file of a report.

use anyhow::Result;
use mcctl_results::Table;

/// A file's path and contents.
pub struct ReportFile {
    /// Relative to the output directory.
    pub path: String,
    pub bytes: Vec<u8>,
}

impl ReportFile {
    /// Serializes `table` as `tables/NAME.csv`.
    pub fn from_table(table: Table) -> Result<Self> {
        Ok(Self { path: format!("tables/{}.csv", table.name()), bytes: table.to_csv()? })
    }
}
