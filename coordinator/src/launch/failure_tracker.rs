//! Counts failed worker launches. After `MAX_LAUNCH_FAILURES`, the pool's sweeps fail.

use std::path::PathBuf;

use mcctl_store::write_atomically;

const MAX_LAUNCH_FAILURES: usize = 3;

/// The launch failures of one pool.
pub struct LaunchFailureTracker {
    /// The cause of the most recent failure, shown as the sweep's wait reason.
    pub last_error: Option<String>,
    /// The nodes on which a worker failed to start, in order of first failure.
    pub suspected_nodes: Vec<String>,
    /// The cause of each launch failure since a worker last joined.
    launch_errors: Vec<String>,
    /// Allocations that reached their time or memory limit without completing a task, since a new worker last
    /// completed one.
    unproductive_exit_count: usize,
    /// Persists `unproductive_exit_count`, because the coordinator's job may have the same time limit as the
    /// workers' jobs.
    counter_path: PathBuf,
    has_counted_inherited_exit: bool,
}

impl LaunchFailureTracker {
    /// Creates a tracker that resumes from the count stored at `counter_path`.
    pub fn new(counter_path: PathBuf) -> Self {
        let unproductive_exit_count =
            std::fs::read_to_string(&counter_path).ok().and_then(|count| count.parse().ok()).unwrap_or(0);
        let (last_error, suspected_nodes, launch_errors, has_counted_inherited_exit) = Default::default();
        Self {
            last_error,
            suspected_nodes,
            launch_errors,
            unproductive_exit_count,
            counter_path,
            has_counted_inherited_exit,
        }
    }

    /// Sets `last_error`, and logs `cause` unless it repeats the previous error.
    pub fn record_error(&mut self, cause: String) {
        if self.last_error.as_ref() != Some(&cause) {
            tracing::warn!("{cause}");
        }
        self.last_error = Some(cause);
    }

    /// Clears all failure history.
    pub fn reset(&mut self) {
        self.suspected_nodes.clear();
        self.record_worker_join();
        self.record_task_completion();
    }

    /// Clears `last_error` and `launch_errors`.
    pub fn record_worker_join(&mut self) {
        (self.last_error, self.launch_errors) = Default::default();
    }

    /// Resets `unproductive_exit_count` and removes the file at `counter_path`.
    pub fn record_task_completion(&mut self) {
        if std::mem::take(&mut self.unproductive_exit_count) > 0 {
            _ = std::fs::remove_file(&self.counter_path);
        }
    }

    /// Records a worker that failed to start. Its allocation excluded the first `excluded_suspect_count`
    /// suspected nodes. Returns the error to fail the pool with, once the limit is reached.
    pub fn record_launch_failure(
        &mut self,
        cause: String,
        node: Option<String>,
        excluded_suspect_count: usize,
    ) -> Option<String> {
        self.record_error(cause.clone());
        match node
            .as_ref()
            .and_then(|node| self.suspected_nodes.iter().position(|suspected_node| suspected_node == node))
        {
            // A faulty node is always idle, so it receives every allocation submitted before it was excluded.
            Some(index) if index >= excluded_suspect_count => return None,
            Some(_) => {}
            None => self.suspected_nodes.extend(node),
        }
        self.launch_errors.push(cause);
        // Report the first error: later ones may only result from excluding its node.
        self.last_error = self.launch_errors.first().cloned();
        (self.launch_errors.len() >= MAX_LAUNCH_FAILURES)
            .then(|| format!("workers failed to start: {}", self.launch_errors[0]))
    }

    /// Records an allocation that reached a limit without completing a task. Returns the error to fail the
    /// pool with, once the limit is reached. Inherited allocations count as one in total, because they may
    /// have completed tasks under the previous coordinator.
    pub fn record_unproductive_exit(&mut self, cause: String, is_inherited: bool) -> Option<String> {
        self.record_error(cause.clone());
        if !(is_inherited && std::mem::replace(&mut self.has_counted_inherited_exit, true)) {
            self.unproductive_exit_count += 1;
            _ = write_atomically(&self.counter_path, self.unproductive_exit_count.to_string().as_bytes());
        }
        (self.unproductive_exit_count >= MAX_LAUNCH_FAILURES)
            .then(|| format!("{MAX_LAUNCH_FAILURES} workers exited without completing a task: {cause}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeated_failures_count_only_after_the_node_was_excluded() {
        let mut tracker = LaunchFailureTracker::new("unused".into());
        let mut record_failure = |node: &str, excluded_suspect_count| {
            tracker.record_launch_failure(format!("on {node}"), Some(node.into()), excluded_suspect_count)
        };
        assert!((0..6).all(|_| record_failure("n1", 0).is_none()));
        assert_eq!(record_failure("n2", 1), None);
        assert_eq!(record_failure("n1", 2).unwrap(), "workers failed to start: on n1");
        assert_eq!(tracker.last_error.as_deref(), Some("on n1"));
        assert_eq!(tracker.suspected_nodes, ["n1", "n2"]);
    }

    #[test]
    fn unproductive_count_persists_across_coordinators() {
        let directory = tempfile::tempdir().unwrap();
        let create_tracker = || LaunchFailureTracker::new(directory.path().join("count"));
        let record_six_timeouts = |mut tracker: LaunchFailureTracker| {
            (0..6).filter_map(|_| tracker.record_unproductive_exit("timed out".into(), true)).count()
        };
        assert_eq!([(); 2].map(|()| record_six_timeouts(create_tracker())), [0, 0]);
        create_tracker().record_task_completion();
        assert_eq!([(); 3].map(|()| record_six_timeouts(create_tracker())), [0, 0, 6]);
    }
}
