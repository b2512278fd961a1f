//! The `wait` command.

use mcctl_client::{Client, check_finished};

use crate::error::Result;
use crate::output::print_note;
use crate::progress::wait_with_progress;

/// Wait for a sweep to terminate; exit 0 only if every task succeeded
#[derive(clap::Args)]
pub struct WaitArgs {
    /// A sweep id, or a name (selects the latest sweep with that name)
    #[arg(value_name = "SWEEP")]
    id_or_name: String,
}

impl WaitArgs {
    pub async fn run(self, client: &Client) -> Result<()> {
        let status = wait_with_progress(client, client.get_status(&self.id_or_name).await?).await?;
        check_finished(&status)?;
        print_note(format!("{} has finished. Next: mcctl report {} --out report", status.name, status.id));
        Ok(())
    }
}
