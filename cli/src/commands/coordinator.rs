//! The `coordinator` command.

use std::sync::Arc;

use mcctl_coordinator::{LOG_NAME, Mode};
use mcctl_store::Store;
use tracing_subscriber::fmt::writer::{BoxMakeWriter, MakeWriterExt};

use crate::error::Result;

/// Run the coordinator in the foreground
#[derive(clap::Args)]
pub struct CoordinatorArgs {
    /// The generation that this coordinator replaces
    #[arg(long = "after", value_name = "AFTER")]
    previous_generation: Option<u64>,
    /// Run as a Slurm job
    #[arg(long = "job")]
    is_slurm_job: bool,
    /// Run as a service, which does not exit when idle
    #[arg(long = "resident")]
    is_resident: bool,
}

impl CoordinatorArgs {
    pub async fn run(self) -> Result<()> {
        let mode = match self {
            Self { is_resident: true, .. } => Mode::Resident,
            Self { is_slurm_job: true, .. } => Mode::SlurmJob,
            Self { previous_generation, .. } => Mode::OnDemand { previous_generation },
        };
        Ok(mcctl_coordinator::run_coordinator(&Store::open_default()?, mode).await?)
    }

    /// Writes to stderr, and for a resident coordinator also to its log file. In the other modes, stderr is already
    /// redirected to that file.
    pub fn create_log_writer(&self) -> BoxMakeWriter {
        let open_log_file = || {
            let store = Store::open_default().ok()?;
            store.create_directories().ok()?;
            store.open_log(LOG_NAME).ok()
        };
        match self.is_resident.then(open_log_file).flatten() {
            Some(log_file) => BoxMakeWriter::new(std::io::stderr.and(Arc::new(log_file))),
            None => BoxMakeWriter::new(std::io::stderr),
        }
    }
}
