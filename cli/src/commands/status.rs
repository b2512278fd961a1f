//! The `status` command.

use std::io::IsTerminal;

use mcctl_client::Client;
use mcctl_report::format_table;
use mcctl_spec::{State, Status};
use serde_json::json;

use crate::dashboard::show_dashboard;
use crate::error::Result;
use crate::format::{format_duration, format_percent, list_status_messages};
use crate::output::{print_json, print_line, print_note};
use crate::progress::wait_with_progress;

/// Show the progress of sweeps; this resumes any sweep interrupted by a reboot or a shutdown
#[derive(clap::Args)]
pub struct StatusArgs {
    /// A sweep id, or a name (selects the latest sweep with that name) [default: all]
    #[arg(value_name = "SWEEP")]
    id_or_name: Option<String>,
    /// Show a live dashboard of the sweep, or of the latest one, until it terminates
    #[arg(long, conflicts_with = "json")]
    watch: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl StatusArgs {
    pub async fn run(self, client: &Client) -> Result<()> {
        let is_single_sweep = self.id_or_name.is_some();
        let mut statuses = match &self.id_or_name {
            Some(id_or_name) => vec![client.get_status(id_or_name).await?],
            None => client.list_statuses().await?,
        };
        if self.json {
            return print_json(&if is_single_sweep { json!(statuses[0]) } else { json!(statuses) });
        }
        if self.watch
            && let Some(latest_status) = statuses.pop()
        {
            statuses = vec![match std::io::stdout().is_terminal() && !latest_status.state.has_ended() {
                true => show_dashboard(client, latest_status).await?,
                false => wait_with_progress(client, latest_status).await?,
            }];
        }
        if statuses.is_empty() {
            let home_directory = client.store().root().display();
            print_note(format!("There are no sweeps in {home_directory}. `mcctl init` writes a sweep file."));
            return Ok(());
        }
        let header = ["id", "name", "state", "done", "tasks", "running", "failed", "left", "submitted"];
        print_line(format_table(header, statuses.iter().map(build_status_row)))?;
        let is_active_or_damaged = |state: State| !state.has_ended() || state == State::Damaged;
        for status in statuses.iter().filter(|status| is_single_sweep || is_active_or_damaged(status.state)) {
            list_status_messages(status)
                .try_for_each(|message| print_line(format!("{} {message}", status.id)))?;
        }
        Ok(())
    }
}

fn build_status_row(status: &Status) -> Vec<String> {
    let submission_time = jiff::Timestamp::from_second(status.submitted_at)
        .unwrap_or_default()
        .to_zoned_datetime(jiff::tz::TimeZone::system());
    vec![
        status.id.clone(),
        status.name.clone(),
        status.state.as_str().into(),
        format_percent(status.progress),
        format!("{}/{}", status.completed_task_count, status.task_count),
        status.running_task_count.to_string(),
        status.failed_task_count.to_string(),
        status.eta_seconds.map_or("-".into(), format_duration),
        submission_time.strftime("%Y-%m-%d %H:%M").to_string(),
    ]
}
