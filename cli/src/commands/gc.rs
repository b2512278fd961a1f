//! The `gc` command.

use indicatif::DecimalBytes;
use mcctl_client::{Client, GcOptions};
use mcctl_report::format_count;
use serde_json::json;

use crate::error::Result;
use crate::output::{print_json, print_line, print_warning};

/// Remove the files that no stored sweep references
#[derive(clap::Args)]
pub struct GcArgs {
    /// First delete this terminated sweep permanently: an id, or a name (selects the latest). May be repeated
    #[arg(long = "forget", value_name = "SWEEP")]
    sweeps_to_delete: Vec<String>,
    /// Only report the files that would be removed
    #[arg(long)]
    dry_run: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl GcArgs {
    pub async fn run(self, client: &Client) -> Result<()> {
        let options = GcOptions { sweeps_to_delete: self.sweeps_to_delete, is_dry_run: self.dry_run };
        let summary = client.collect_garbage(&options).await?;
        if !summary.corruption_messages.is_empty() {
            print_warning("the home is corrupt, so no file is removed except those of the --forget sweeps");
            summary.corruption_messages.iter().for_each(print_warning);
        }
        if self.json {
            return print_json(&json!({
                "dry_run": self.dry_run,
                "forgotten": summary.deleted_sweep_ids,
                "files": summary.file_count,
                "bytes": summary.byte_count,
            }));
        }
        print_line(format!(
            "{} {} and {}: {}",
            if self.dry_run { "Would remove" } else { "Removed" },
            format_count(summary.deleted_sweep_ids.len(), "sweep"),
            format_count(summary.file_count, "file"),
            DecimalBytes(summary.byte_count)
        ))
    }
}
