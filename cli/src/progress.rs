//! Shows progress bars and library events on stderr.

use std::collections::HashSet;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use mcctl_analysis::SamplingProgress;
use mcctl_client::{Client, Event};
use mcctl_report::escape_controls;
use mcctl_spec::Status;

use crate::error::Result;
use crate::format::{format_progress, list_status_messages};
use crate::output::{print_note, print_warning};

/// The interval between progress lines when stderr is not a terminal.
const LOG_INTERVAL: Duration = Duration::from_secs(15);
const SWEEP_BAR_LENGTH: u64 = 1000;

/// Returns a handler that prints a client's warnings and download progress.
pub fn create_event_handler() -> impl Fn(Event) + Send + Sync {
    let download_bar = Mutex::new(ProgressBar::hidden());
    move |event| {
        let mut bar = download_bar.lock().unwrap_or_else(PoisonError::into_inner);
        match event {
            Event::Warning(message) => print_warning(message),
            Event::DatasetNote { path, message } => print_note(format!("{}: {message}", path.display())),
            Event::DownloadStarted { name, url, total_bytes } => {
                print_note(format!("Downloading {name} from {url}"));
                *bar = create_progress_bar(
                    total_bytes,
                    "{wide_bar} {decimal_bytes} of {decimal_total_bytes}, {eta} remaining",
                );
            }
            Event::DownloadProgress { downloaded_bytes } => bar.set_position(downloaded_bytes),
            Event::DownloadEnded => bar.finish_and_clear(),
        }
    }
}

/// Returns a handler that shows a bar for each sampling pass of a comparison.
pub fn create_sampling_handler() -> impl Fn(SamplingProgress) {
    let bar = create_progress_bar(0, "Sampling {wide_bar} {pos} of {len}, {eta} remaining");
    move |SamplingProgress { completed_count, total_count }| {
        if completed_count == 0 {
            bar.set_length(total_count as u64);
            bar.reset();
        }
        bar.set_position(completed_count as u64);
        if completed_count == total_count {
            bar.finish_and_clear();
        }
    }
}

/// Shows a sweep's progress and failures until it ends, and returns its final status.
pub async fn wait_with_progress(client: &Client, status: Status) -> Result<Status> {
    let bar = create_progress_bar(SWEEP_BAR_LENGTH, "{prefix} {wide_bar} {msg}")
        .with_prefix(escape_controls(&status.name));
    let (mut printed_messages, mut last_log_time) = (HashSet::new(), Instant::now());
    let show_status = |status: &Status| {
        for message in list_status_messages(status).filter(|message| printed_messages.insert(message.clone()))
        {
            bar.suspend(|| print_note(message));
        }
        if status.state.has_ended() {
            bar.finish_and_clear();
            return;
        }
        bar.set_position((status.progress * SWEEP_BAR_LENGTH as f64) as u64);
        bar.set_message(format_progress(status));
        if bar.is_hidden() && last_log_time.elapsed() >= LOG_INTERVAL {
            last_log_time = Instant::now();
            print_note(format!("{}: {}", status.name, format_progress(status)));
        }
    };
    Ok(client.wait_for_sweep(status, show_status).await?)
}

fn create_progress_bar(length: u64, template: &'static str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("progress bar templates are valid constants");
    ProgressBar::new(length).with_style(style)
}
