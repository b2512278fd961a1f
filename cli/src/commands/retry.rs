//! The `retry` command.

use mcctl_client::Client;

use crate::error::Result;
use crate::format::format_status_line;
use crate::output::print_note;

/// Run the missing tasks of a failed, cancelled or damaged sweep
#[derive(clap::Args)]
pub struct RetryArgs {
    /// A sweep id, or a name (selects the latest sweep with that name)
    #[arg(value_name = "SWEEP")]
    id_or_name: String,
}

impl RetryArgs {
    pub async fn run(self, client: &Client) -> Result<()> {
        print_note(format_status_line(&client.retry_sweep(&self.id_or_name).await?));
        Ok(())
    }
}
