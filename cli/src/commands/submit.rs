//! The `submit` command.

use std::path::PathBuf;

use mcctl_client::{Client, PreparedSweep, read_sweep_file};
use mcctl_report::format_count;
use mcctl_spec::Status;
use serde_json::json;

use crate::error::Result;
use crate::output::{print_json, print_line, print_note};

/// Start a sweep, print its id, and return; you may then log out
#[derive(clap::Args)]
pub struct SubmitArgs {
    /// The sweep file
    #[arg(value_name = "FILE")]
    sweep_path: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl SubmitArgs {
    pub async fn run(self, client: &Client) -> Result<()> {
        let sweep = client.prepare_sweep(&read_sweep_file(&self.sweep_path)?).await?;
        let status = submit_and_print_note(client, sweep).await?;
        if self.json { print_json(&json!(status)) } else { print_line(&status.id) }
    }
}

/// Submits `sweep`, and prints its id and size to stderr.
pub async fn submit_and_print_note(client: &Client, sweep: PreparedSweep) -> Result<Status> {
    let status = client.submit_sweep(sweep).await?;
    let Status { id, name, model_count, task_count, reused_task_count, .. } = &status;
    print_note(format!(
        "Submitted {name} as {id}: {}, {}, {reused_task_count} already computed",
        format_count(model_count, "model"),
        format_count(task_count, "task")
    ));
    Ok(status)
}
