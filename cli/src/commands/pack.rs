//! The `pack` command.

use std::path::PathBuf;

use indicatif::DecimalBytes;
use mcctl_client::{Client, PackSummary};
use mcctl_report::format_count;

use crate::error::Result;
use crate::output::{print_note, print_warning};

/// Write a sweep, finished or not, to a single file for sharing
#[derive(clap::Args)]
pub struct PackArgs {
    /// A sweep id, or a name (selects the latest sweep with that name)
    #[arg(value_name = "SWEEP")]
    id_or_name: String,
    /// The output file, such as study.mcctl
    #[arg(long = "out", value_name = "FILE")]
    output_path: PathBuf,
}

impl PackArgs {
    pub async fn run(self, client: &Client) -> Result<()> {
        let PackSummary {
            sweep_id,
            sweep_name,
            size_bytes,
            non_resumable_network_count: non_resumable_count,
        } = client.pack_sweep(&self.id_or_name, &self.output_path).await?;
        if non_resumable_count > 0 {
            print_warning(format!(
                "{} cannot be trained further from this pack: the optimizer state is lost, or was superseded by a \
                 sweep with more epochs, which you can pack too",
                format_count(non_resumable_count, "network")
            ));
        }
        let (path, size) = (self.output_path.display(), DecimalBytes(size_bytes));
        print_note(format!("Packed {sweep_name} ({sweep_id}) into {path}: {size}"));
        Ok(())
    }
}
