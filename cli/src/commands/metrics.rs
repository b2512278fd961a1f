//! The `metrics` command.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Context;
use axum::http::StatusCode;
use mcctl_client::{Client, CoordinatorSnapshot};
use mcctl_spec::{State, Status};

use crate::error::{CommandError, Result};
use crate::output::{print_line, print_note};

/// The name, help text and value getter of a gauge that is reported for each active sweep.
type SweepGauge = (&'static str, &'static str, fn(&Status) -> Option<f64>);

const SWEEP_GAUGES: [SweepGauge; 6] = [
    ("tasks", "Tasks in the sweep", |status| Some(status.task_count as f64)),
    ("tasks_done", "Tasks with a committed result", |status| Some(status.completed_task_count as f64)),
    ("tasks_running", "Tasks leased to a worker", |status| Some(status.running_task_count as f64)),
    ("tasks_failed", "Tasks that failed or diverged", |status| Some(status.failed_task_count as f64)),
    ("progress_ratio", "Completed fraction of the computation", |status| Some(status.progress)),
    ("remaining_seconds", "Estimated time to completion", |status| status.eta_seconds),
];

/// Print Prometheus metrics, or serve them; they contain ids and counts, and no names or results
#[derive(clap::Args)]
pub struct MetricsArgs {
    /// Serve /metrics without authentication at this address, such as 127.0.0.1:9464
    #[arg(long = "listen", value_name = "ADDRESS")]
    listen_address: Option<SocketAddr>,
}

impl MetricsArgs {
    pub async fn run(self, client: Client) -> Result<()> {
        let Some(address) = self.listen_address else {
            return print_line(format_metrics(client.get_coordinator_snapshot().await?).trim_end());
        };
        let listener = tokio::net::TcpListener::bind(address)
            .await
            .with_context(|| format!("cannot listen on {address}"))
            .map_err(CommandError::from_invalid_input)?;
        print_note(format!("Serving http://{}/metrics", listener.local_addr()?));
        let client = Arc::new(client);
        let handle_scrape = move || async move {
            client
                .get_coordinator_snapshot()
                .await
                .map(format_metrics)
                .map_err(|_| StatusCode::SERVICE_UNAVAILABLE)
        };
        Ok(axum::serve(listener, axum::Router::new().route("/metrics", axum::routing::get(handle_scrape)))
            .await?)
    }
}

/// Formats the Prometheus text exposition. `snapshot` is `None` if no coordinator is running.
fn format_metrics(snapshot: Option<CoordinatorSnapshot>) -> String {
    let is_up = snapshot.is_some();
    let CoordinatorSnapshot { statuses, workers } = snapshot.unwrap_or_default();
    let mut exposition =
        format_gauge("up", "Whether the coordinator responds", [(String::new(), is_up.into())]);
    exposition += &format_gauge("workers", "Connected workers", [(String::new(), workers.len() as f64)]);
    let states = [State::Running, State::Finished, State::Failed, State::Cancelled, State::Damaged];
    let state_samples = states.map(|state| {
        let sweep_count = statuses.iter().filter(|status| status.state == state).count();
        (format!("{{state=\"{}\"}}", state.as_str()), sweep_count as f64)
    });
    exposition += &format_gauge("sweeps", "Stored sweeps", state_samples);
    for (name, help, get_value) in SWEEP_GAUGES {
        let samples = statuses
            .iter()
            .filter(|status| !status.state.has_ended())
            .filter_map(|status| Some((format!("{{sweep=\"{}\"}}", status.id), get_value(status)?)));
        exposition += &format_gauge(name, help, samples);
    }
    exposition
}

/// Each sample is a formatted label set and a value.
fn format_gauge(name: &str, help: &str, samples: impl IntoIterator<Item = (String, f64)>) -> String {
    let mut gauge_text = format!("# HELP mcctl_{name} {help}\n# TYPE mcctl_{name} gauge\n");
    gauge_text.extend(samples.into_iter().map(|(labels, value)| format!("mcctl_{name}{labels} {value}\n")));
    gauge_text
}
