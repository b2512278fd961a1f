//! The `doctor` command.

use std::path::PathBuf;

use anyhow::anyhow;
use mcctl_client::{CheckResult, CheckState, Client, read_sweep_file};
use mcctl_report::format_table;
use serde_json::json;

use crate::error::Result;
use crate::output::{print_json, print_line};

/// Check this installation, its stored results and a sweep file's [cluster] table, and suggest fixes
#[derive(clap::Args)]
pub struct DoctorArgs {
    /// A sweep file whose [cluster] table is validated
    #[arg(value_name = "FILE")]
    sweep_path: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl DoctorArgs {
    pub async fn run(self, client: &Client) -> Result<()> {
        let sweep_file = self.sweep_path.as_deref().map(read_sweep_file).transpose()?;
        let check_results = client
            .run_diagnostics(sweep_file.as_ref().map(|sweep_file| &sweep_file.settings().cluster))
            .await;
        if self.json {
            let build_json_object = |result: &CheckResult| json!({ "check": result.name, "state": result.state.as_str(), "detail": result.detail });
            print_json(&check_results.iter().map(build_json_object).collect())?;
        } else {
            let build_row = |result: &CheckResult| {
                vec![result.name.into(), result.state.as_str().into(), result.detail.clone()]
            };
            print_line(format_table(["check", "state", "detail"], check_results.iter().map(build_row)))?;
        }
        if check_results.iter().any(|result| result.state == CheckState::Failed) {
            return Err(anyhow!("some checks failed").into());
        }
        Ok(())
    }
}
