//! The `shutdown` command.

use mcctl_client::{Client, ShutdownOutcome};

use crate::error::Result;
use crate::output::print_note;

/// Stop the coordinator, NATS and the workers; unfinished sweeps resume with the next command
#[derive(clap::Args)]
pub struct ShutdownArgs {}

impl ShutdownArgs {
    pub async fn run(self, client: &Client) -> Result<()> {
        print_note(match client.shut_down_coordinator().await? {
            ShutdownOutcome::NotRunning => "No coordinator is running.",
            ShutdownOutcome::Stopped => "The coordinator has stopped.",
        });
        Ok(())
    }
}
