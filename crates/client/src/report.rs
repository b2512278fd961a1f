//! Writes the report of a sweep.

use std::path::Path;

use mcctl_results::SweepResults;
use mcctl_spec::Status;

use crate::client::Client;
use crate::error::{Error, Result};

/// The result of [`Client::write_report`].
pub struct ReportOutcome {
    /// The results that the report shows.
    pub results: SweepResults,
    /// One message for each lost item that the report does not depend on, such as weights.
    pub warnings: Vec<String>,
}

impl Client {
    /// Writes the report of a sweep, finished or not. If results that the report needs are corrupt, fails and leaves
    /// `output_directory` unchanged.
    pub async fn write_report(&self, id_or_name: &str, output_directory: &Path) -> Result<ReportOutcome> {
        let journal = self.read_journal().await?;
        let sweep = self.find_sweep(&journal, id_or_name)?;
        mcctl_report::check_output_directory(output_directory).map_err(Error::InvalidOutput)?;
        self.emit_warnings(journal.describe_corruption());
        let (results, status) = rayon::join(
            || SweepResults::load(&journal, sweep),
            || sweep.final_status.is_some().then(|| journal.get_status(sweep)).transpose(),
        );
        let (results, status) = (results?, status?);
        mcctl_report::write_report(&results, output_directory)?;
        Ok(ReportOutcome { results, warnings: status.iter().flat_map(Status::describe_data_loss).collect() })
    }
}
