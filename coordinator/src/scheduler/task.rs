//! The scheduler's record of a task.

use std::time::Duration;

use mcctl_spec::{Checkpoint, TaskIndex, TaskOperation};

/// Monotonic time since the coordinator started.
pub type Time = Duration;

/// Identifies an active sweep. Keys increase in the order in which sweeps were added.
pub type SweepKey = u64;

/// A runnable task. Sweeps that contain the same task id share one entry.
pub struct TaskEntry {
    /// Each sweep that needs the task, with the task's index in that sweep's plan.
    pub dependents: Vec<(SweepKey, TaskIndex)>,
    pub parent_checkpoint: Option<Checkpoint>,
    pub state: SchedulingState,
    /// The host of each attempt that returned an error.
    pub failed_hosts: Vec<String>,
    /// The number of attempts whose worker crashed or timed out.
    pub crash_count: u32,
}

/// A task's state in the scheduler.
#[derive(Clone, Debug, PartialEq)]
pub enum SchedulingState {
    Queued,
    /// Waiting to be retried after an error.
    Backoff,
    /// Leased to the worker with this id.
    Leased(String),
    /// Failed permanently, with this cause.
    Failed(String),
}

/// The kind of worker slot that a task occupies. Cast to `usize`, it indexes arrays in the order of
/// [`Self::ALL`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SlotKind {
    Training,
    Measurement,
}

impl SlotKind {
    /// Every variant, in discriminant order.
    pub const ALL: [Self; 2] = [Self::Training, Self::Measurement];
}

impl From<TaskIndex> for SlotKind {
    fn from(task_index: TaskIndex) -> Self {
        if task_index.operation == TaskOperation::Train { Self::Training } else { Self::Measurement }
    }
}
