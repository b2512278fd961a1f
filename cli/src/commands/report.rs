//! The `report` command.

use std::path::PathBuf;

use mcctl_client::{Client, ReportOutcome};

use crate::error::Result;
use crate::output::{print_line, print_report_location, print_warning};

/// Write the report of a sweep, finished or not
#[derive(clap::Args)]
pub struct ReportArgs {
    /// A sweep id, or a name (selects the latest sweep with that name)
    #[arg(value_name = "SWEEP")]
    id_or_name: String,
    #[command(flatten)]
    output: ReportOutputArgs,
}

/// The arguments that `report` and `run` share.
#[derive(clap::Args)]
pub struct ReportOutputArgs {
    /// The report's output directory
    #[arg(long = "out", value_name = "DIR", default_value = "report")]
    pub output_directory: PathBuf,
    /// Print summary.json instead of the text summary
    #[arg(long)]
    json: bool,
}

impl ReportArgs {
    pub async fn run(self, client: &Client) -> Result<()> {
        self.output.write_report(client, &self.id_or_name).await
    }
}

impl ReportOutputArgs {
    /// Writes the report, and prints its summary.
    pub async fn write_report(&self, client: &Client, id_or_name: &str) -> Result<()> {
        let ReportOutcome { results, warnings } =
            client.write_report(id_or_name, &self.output_directory).await?;
        if self.json {
            print_line(std::fs::read_to_string(self.output_directory.join("summary.json"))?.trim_end())?;
        } else {
            print_line(mcctl_report::format_terminal_summary(&results))?;
        }
        warnings.iter().for_each(print_warning);
        print_report_location(&self.output_directory);
        Ok(())
    }
}
