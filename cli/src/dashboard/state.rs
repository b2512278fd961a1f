//! The data that the dashboard displays.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use mcctl_client::SweepWatcher;

const THROUGHPUT_WINDOW: Duration = Duration::from_secs(120);

/// The watched sweep, and the state of the user interface.
pub struct DashboardState<'a> {
    pub watcher: SweepWatcher<'a>,
    /// The index of the grid point whose curves and statistics are shown.
    pub selected_point_index: usize,
    /// The error of the last refresh, if it failed.
    pub refresh_error: Option<String>,
    /// The number of completed tasks at each refresh within [`THROUGHPUT_WINDOW`].
    completion_history: VecDeque<(Instant, u64)>,
}

impl<'a> DashboardState<'a> {
    pub fn new(watcher: SweepWatcher<'a>) -> Self {
        Self { watcher, selected_point_index: 0, refresh_error: None, completion_history: VecDeque::new() }
    }

    /// Refreshes the watcher, and records a throughput sample or the error.
    pub async fn refresh(&mut self) {
        self.refresh_error = self.watcher.refresh().await.err().map(|error| error.format_chain());
        if self.refresh_error.is_none() {
            self.completion_history.retain(|(time, _)| time.elapsed() < THROUGHPUT_WINDOW);
            self.completion_history.push_back((Instant::now(), self.watcher.status.completed_task_count));
        }
    }

    /// Returns `None` until there are two samples.
    pub fn compute_tasks_per_minute(&self) -> Option<f64> {
        let &(start_time, start_count) = self.completion_history.front()?;
        let &(end_time, end_count) = self.completion_history.back()?;
        let elapsed_seconds = (end_time - start_time).as_secs_f64();
        (elapsed_seconds > 0.0).then(|| 60.0 * end_count.saturating_sub(start_count) as f64 / elapsed_seconds)
    }
}
