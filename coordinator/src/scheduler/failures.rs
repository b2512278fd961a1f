//! The retry policy: whether a failed task is retried, and whether the failure is attributed to the task or its
//! host.

use std::time::Duration;

use mcctl_spec::TaskId;

use super::Scheduler;
use super::task::{SchedulingState, Time};
use super::worker::{MAX_HOST_FAILURES, WorkerEntry};

/// A task fails permanently after this many attempts that return an error.
pub const MAX_TASK_ERRORS: usize = 3;
/// A worker crash is rarely caused by its task, so the limit is high. It fails a task that always exhausts
/// memory.
pub const MAX_TASK_CRASHES: u32 = 20;
const RETRY_BACKOFF: Duration = Duration::from_secs(2);

impl Scheduler {
    /// Records an attempt that returned an error. Retries the task after a backoff, up to `MAX_TASK_ERRORS`
    /// attempts.
    pub(super) fn record_task_error(&mut self, task_id: TaskId, worker_id: &str, cause: String, now: Time) {
        let Some(host) = self.workers.get(worker_id).map(|worker| worker.info.host.clone()) else { return };
        if let Some((sweep, plan, task_index, _)) = self.find_task(task_id) {
            tracing::warn!(
                sweep = sweep.id,
                task = plan.describe_task(task_index),
                host,
                "attempt failed: {cause}"
            );
        }
        let Some(entry) = self.tasks.get_mut(&task_id) else { return };
        entry.failed_hosts.push(host);
        if entry.failed_hosts.len() < MAX_TASK_ERRORS {
            self.backoff_queue.push_back((now + RETRY_BACKOFF, task_id));
            self.set_task_state(task_id, SchedulingState::Backoff);
        } else {
            self.set_task_state(task_id, SchedulingState::Failed(cause));
        }
    }

    /// Records an attempt whose worker crashed. Requeues the task, up to `MAX_TASK_CRASHES` attempts.
    pub(super) fn record_worker_crash(&mut self, task_id: TaskId, crash_cause: &str) {
        let Some(entry) = self.tasks.get_mut(&task_id) else { return };
        entry.crash_count += 1;
        let state = match entry.crash_count {
            MAX_TASK_CRASHES.. => SchedulingState::Failed(format!(
                "the task's worker crashed {MAX_TASK_CRASHES} times; last cause: {crash_cause}"
            )),
            _ => SchedulingState::Queued,
        };
        self.set_task_state(task_id, state);
    }

    /// Returns whether the task has failed on `worker`'s host and a worker on an untried host is available.
    pub(super) fn should_retry_on_other_host(&self, task_id: TaskId, worker: &WorkerEntry) -> bool {
        let failed_hosts = &self.tasks[&task_id].failed_hosts;
        let is_untried = |candidate: &WorkerEntry| {
            !failed_hosts.contains(&candidate.info.host) && self.can_substitute(candidate, worker)
        };
        failed_hosts.contains(&worker.info.host) && self.workers.values().any(is_untried)
    }

    /// Resets the failure count of the host on which the task succeeded, and increments it for each other
    /// host on which it failed.
    pub(super) fn record_task_success(&mut self, task_id: TaskId) {
        let Some(entry) = self.tasks.get(&task_id) else { return };
        let SchedulingState::Leased(worker_id) = &entry.state else { return };
        let Some(worker) = self.workers.get_mut(worker_id) else { return };
        worker.completed_task_count += 1;
        self.hosts.remove(&worker.info.host);
        let mut other_hosts =
            Vec::from_iter(entry.failed_hosts.iter().filter(|&host| *host != worker.info.host).cloned());
        other_hosts.sort();
        other_hosts.dedup();
        for host_name in other_hosts {
            let host_entry = self.hosts.entry(host_name.clone()).or_default();
            host_entry.failure_count += 1;
            if host_entry.failure_count == MAX_HOST_FAILURES {
                tracing::warn!(
                    host = host_name,
                    "quarantining a host: tasks that failed on it succeeded on other hosts"
                );
                self.clear_host_failures(&host_name);
            }
        }
    }

    /// Discards the errors that occurred on `host`, and requeues the tasks that had failed because of them.
    fn clear_host_failures(&mut self, host: &str) {
        let mut requeued_task_ids = Vec::new();
        for (&task_id, entry) in self
            .tasks
            .iter_mut()
            .filter(|(_, entry)| entry.failed_hosts.iter().any(|failed_host| failed_host == host))
        {
            entry.failed_hosts.retain(|failed_host| failed_host != host);
            requeued_task_ids.extend(matches!(entry.state, SchedulingState::Failed(_)).then_some(task_id));
        }
        requeued_task_ids
            .into_iter()
            .for_each(|task_id| self.set_task_state(task_id, SchedulingState::Queued));
    }
}
