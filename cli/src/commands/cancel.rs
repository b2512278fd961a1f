//! The `cancel` command.

use mcctl_client::Client;

use crate::error::Result;
use crate::format::format_status_line;
use crate::output::print_note;

/// Cancel a sweep, and retain its results
#[derive(clap::Args)]
pub struct CancelArgs {
    /// A sweep id, or a name (selects the latest sweep with that name)
    #[arg(value_name = "SWEEP")]
    id_or_name: String,
}

impl CancelArgs {
    pub async fn run(self, client: &Client) -> Result<()> {
        print_note(format_status_line(&client.cancel_sweep(&self.id_or_name).await?));
        Ok(())
    }
}
