//! The `workers` command.

use mcctl_client::Client;
use serde_json::json;

use crate::error::Result;
use crate::format::format_worker_table;
use crate::output::{print_json, print_line, print_note};

/// List the workers and their running tasks
#[derive(clap::Args)]
pub struct WorkersArgs {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl WorkersArgs {
    pub async fn run(self, client: &Client) -> Result<()> {
        let workers = client.list_workers().await?;
        if self.json {
            print_json(&json!(workers))
        } else if workers.is_empty() {
            print_note("No workers are running.");
            Ok(())
        } else {
            print_line(format_worker_table(&workers))
        }
    }
}
