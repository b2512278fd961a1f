//! The `logs` command.

use std::time::Duration;

use mcctl_client::{Client, LogOptions};

use crate::error::Result;
use crate::output::try_print_line;

const POLL_INTERVAL: Duration = Duration::from_millis(300);

/// Show the logs of the coordinator and its workers, merged by timestamp
#[derive(clap::Args)]
pub struct LogsArgs {
    /// Show only the log lines of this sweep: an id, or a name (selects the latest)
    #[arg(value_name = "SWEEP")]
    id_or_name: Option<String>,
    /// Show only this log: a worker's name, `coordinator` or `nats`
    #[arg(long = "worker", value_name = "NAME")]
    log_name: Option<String>,
    /// The number of most recent lines to show
    #[arg(long = "lines", short = 'n', value_name = "LINES", default_value_t = 200)]
    line_count: usize,
    /// Keep printing new lines as they are written
    #[arg(long, short)]
    follow: bool,
}

impl LogsArgs {
    pub async fn run(self, client: &Client) -> Result<()> {
        let mut reader = client
            .open_logs(&LogOptions { sweep_id_or_name: self.id_or_name, log_name: self.log_name })
            .await?;
        let mut max_entry_count = self.line_count;
        loop {
            let entries = reader.read_new_entries().await?;
            for entry in &entries[entries.len().saturating_sub(max_entry_count)..] {
                if !try_print_line(format_args!("{}: {}", entry.log_name, entry.text))? {
                    return Ok(());
                }
            }
            if !self.follow {
                return Ok(());
            }
            max_entry_count = usize::MAX;
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}
