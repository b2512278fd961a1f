//! The `run` command.

use std::path::PathBuf;

use anyhow::anyhow;
use mcctl_client::{Client, check_finished, read_sweep_file};
use mcctl_spec::{State, Status};

use super::report::ReportOutputArgs;
use super::submit::submit_and_print_note;
use crate::error::{CommandError, Result};
use crate::progress::wait_with_progress;

/// Submit a sweep, show its progress, and write its report
#[derive(clap::Args)]
pub struct RunArgs {
    /// The sweep file
    #[arg(value_name = "FILE")]
    sweep_path: PathBuf,
    #[command(flatten)]
    output: ReportOutputArgs,
}

impl RunArgs {
    pub async fn run(self, client: &Client) -> Result<()> {
        let sweep = client.prepare_sweep(&read_sweep_file(&self.sweep_path)?).await?;
        mcctl_report::check_output_directory(&self.output.output_directory)
            .map_err(CommandError::from_invalid_input)?;
        let mut status = wait_interruptibly(client, submit_and_print_note(client, sweep).await?).await?;
        // Submission verifies reused results, so this corruption occurred while the sweep ran.
        if status.state == State::Damaged {
            status = wait_interruptibly(client, client.retry_validated_sweep(&status.id).await?).await?;
        }
        self.output.write_report(client, &status.id).await?;
        Ok(check_finished(&status)?)
    }
}

/// Like [`wait_with_progress`], but fails on Ctrl-C.
async fn wait_interruptibly(client: &Client, status: Status) -> Result<Status> {
    let sweep_id = status.id.clone();
    tokio::select! {
        result = wait_with_progress(client, status) => result,
        _ = tokio::signal::ctrl_c() => Err(anyhow!(
            "interrupted, but the sweep is still running: `mcctl wait {sweep_id}` waits for it, and `mcctl cancel {sweep_id}` \
             stops it"
        ).into()),
    }
}
