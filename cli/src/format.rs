//! Text formats that several commands share.

use indicatif::BinaryBytes;
use mcctl_client::{GpuInfo, WorkerInfo};
use mcctl_report::format_table;
use mcctl_spec::{Failure, State, Status};

/// Formats a duration to about two significant digits, such as `45 s` or `3.5 h`.
pub fn format_duration(seconds: f64) -> String {
    match seconds {
        ..90.0 => format!("{:.0} s", seconds.ceil()),
        ..5400.0 => format!("{:.0} min", seconds / 60.0),
        ..172_800.0 => format!("{:.1} h", seconds / 3600.0),
        _ => format!("{:.1} days", seconds / 86_400.0),
    }
}

/// Rounds down, so that 100% means complete.
pub fn format_percent(fraction: f64) -> String {
    format!("{:.0}%", (100.0 * fraction).floor())
}

/// Formats progress as in `40%, 8 of 20 tasks, 3 min left`.
pub fn format_progress(status: &Status) -> String {
    let eta_text = status
        .eta_seconds
        .map(|seconds| format!(", {} remaining", format_duration(seconds)))
        .unwrap_or_default();
    format!(
        "{}, {} of {} tasks{eta_text}",
        format_percent(status.progress),
        status.completed_task_count,
        status.task_count
    )
}

/// Formats a sweep's name, id, state and progress on one line.
pub fn format_status_line(status: &Status) -> String {
    format!("{} ({}) is {}: {}", status.name, status.id, status.state.as_str(), format_progress(status))
}

/// Returns a line for `status.wait_reason`, if it is set, and then one for each of `status.failures`.
pub fn list_status_messages(status: &Status) -> impl Iterator<Item = String> {
    let label = if status.state == State::Damaged { "damaged" } else { "failed" };
    let failure_messages =
        status.failures.iter().map(move |Failure { task, cause }| format!("{label}: {task}: {cause}"));
    status.wait_reason.iter().map(|reason| format!("waiting: {reason}")).chain(failure_messages)
}

/// Formats `workers` as a table with one row per worker.
pub fn format_worker_table(workers: &[WorkerInfo]) -> String {
    let build_row = |worker: &WorkerInfo| {
        let mut device_text = format!("{} ({}, {})", worker.device_model, worker.device, worker.precision);
        if let Some(GpuInfo {
            memory_bytes: Some(memory_bytes),
            used_bytes: Some(used_bytes),
            utilization_percent: Some(percent),
            ..
        }) = worker.gpu
        {
            device_text +=
                &format!("\n{} of {}, {percent}% busy", BinaryBytes(used_bytes), BinaryBytes(memory_bytes));
        }
        vec![
            worker.name.clone(),
            worker.host.clone(),
            device_text,
            worker.completed_task_count.to_string(),
            format!("{:.0} s ago", worker.seconds_since_heartbeat),
            worker.running_tasks.join("\n"),
        ]
    };
    format_table(["worker", "host", "device", "done", "heartbeat", "running"], workers.iter().map(build_row))
}
