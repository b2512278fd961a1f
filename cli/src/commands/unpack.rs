//! The `unpack` command.

use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::Context;
use mcctl_client::Client;
use mcctl_spec::Status;
use serde_json::json;

use crate::error::{CommandError, Result};
use crate::output::{print_json, print_line, print_note, write_new_file};

/// Import a packed sweep, print its id, and write a sweep file that continues it; no task is started
#[derive(clap::Args)]
pub struct UnpackArgs {
    /// A file that `mcctl pack` wrote
    #[arg(value_name = "FILE")]
    pack_path: PathBuf,
    /// The sweep file to create; an existing file is not overwritten [default: sweep-ID.toml]
    #[arg(long = "out", value_name = "FILE")]
    output_path: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl UnpackArgs {
    pub async fn run(self, client: &Client) -> Result<()> {
        let sweep = client.unpack_sweep(&self.pack_path).await?;
        let Status { id, name, task_count, completed_task_count, .. } = &sweep.status;
        print_note(format!(
            "Unpacked {name} as {id}: {completed_task_count} of {task_count} tasks are done. Next: mcctl report {id} --out report"
        ));

        let output_path = self.output_path.unwrap_or_else(|| format!("sweep-{id}.toml").into());
        let displayed_path = output_path.display();
        match write_new_file(&output_path, &sweep.format_continuation()?) {
            Ok(()) if completed_task_count < task_count => {
                print_note(format!("To finish it, run {displayed_path}."))
            }
            Ok(()) => print_note(format!("To add measurements or epochs, edit and run {displayed_path}.")),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => print_note(format!(
                "{displayed_path} exists, and was not overwritten; --out specifies another file."
            )),
            result => result
                .with_context(|| format!("cannot write {displayed_path}"))
                .map_err(CommandError::from_invalid_input)?,
        }
        if self.json { print_json(&json!(sweep.status)) } else { print_line(id) }
    }
}
