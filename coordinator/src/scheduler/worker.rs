//! The scheduler's records of workers and their hosts.

use std::collections::{BTreeMap, BTreeSet};

use mcctl_proto::wire;
use mcctl_spec::{Digest, TaskId};

use super::task::Time;

/// A host is quarantined when its `failure_count` reaches this.
pub const MAX_HOST_FAILURES: u32 = 3;

/// The scheduler's record of a connected worker.
pub struct WorkerEntry {
    pub info: wire::WorkerInfo,
    pub pool_id: Digest,
    pub is_draining: bool,
    pub completed_task_count: u64,
    /// Each leased task, with its progress from 0 to 1.
    pub leased_tasks: BTreeMap<TaskId, f64>,
    /// Tasks whose leases the next pull response releases.
    pub released_tasks: BTreeSet<TaskId>,
    pub free_slot_count: usize,
    /// The sequence number of the latest pull request.
    pub sequence_number: u64,
    pub last_heartbeat_time: Time,
    pub last_busy_time: Time,
}

impl WorkerEntry {
    /// Moves `task_id` from `leased_tasks` to `released_tasks`.
    pub fn release_task(&mut self, task_id: TaskId) {
        self.leased_tasks.remove(&task_id);
        self.released_tasks.insert(task_id);
    }

    /// Returns the progress of `task_id` from 0 to 1, or 0 if it is not leased to this worker.
    pub fn get_progress(&self, task_id: TaskId) -> f64 {
        self.leased_tasks.get(&task_id).copied().unwrap_or(0.0)
    }
}

/// The scheduler's record of a host on which tasks have failed.
#[derive(Default)]
pub struct HostEntry {
    /// Since the host's last success: the number of tasks that failed on it and then succeeded on another
    /// host.
    pub failure_count: u32,
}

impl HostEntry {
    /// Returns whether the host's workers are shut down, and new ones excluded from it.
    pub fn is_quarantined(&self) -> bool {
        self.failure_count >= MAX_HOST_FAILURES
    }
}

/// A pool's runnable tasks and connected workers.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PoolDemand {
    /// An active sweep in the pool, for new workers to join.
    pub sweep_id: Option<String>,
    /// The number of tasks that are queued, in backoff or leased.
    pub open_task_count: usize,
    /// The number of connected workers in each allocation.
    pub worker_counts: BTreeMap<String, usize>,
    /// The allocations with a worker that has completed a task.
    pub productive_allocations: BTreeSet<String>,
    pub quarantined_hosts: BTreeSet<String>,
    /// Whether launching workers is suspended.
    pub is_paused: bool,
}
