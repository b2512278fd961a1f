//! A sweep's state and progress. The final status is serialized into the journal, so a new field needs a default.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

/// The failure cause of a task whose output is [`crate::TaskOutput::Diverged`].
pub const DIVERGED_MESSAGE: &str =
    "the network diverged (its values stopped being finite); lower `train.learning_rate`";

/// A number of tasks and their estimated cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Workload {
    #[serde(rename = "tasks")]
    pub task_count: u64,
    #[serde(rename = "work")]
    pub multiply_adds: f64,
}

/// The lifecycle state of a sweep.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Running,
    /// Unfinished, and no coordinator is running it.
    Paused,
    Finished,
    /// No task is runnable, and at least one has no result.
    Failed,
    Cancelled,
    /// It has ended, but some of its stored data is missing or corrupt. This state is derived, never stored.
    Damaged,
}

/// A task's label and the cause of its failure, both as user-facing text.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub task: String,
    pub cause: String,
}

/// A snapshot of a sweep's progress, as `status --json` prints it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub id: String,
    pub name: String,
    pub state: State,
    /// Unix time, in seconds.
    #[serde(rename = "submitted")]
    pub submitted_at: i64,
    #[serde(rename = "models")]
    pub model_count: usize,
    #[serde(rename = "tasks")]
    pub task_count: u64,
    #[serde(rename = "tasks_done")]
    pub completed_task_count: u64,
    /// The number of completed tasks whose results were already stored at submission.
    #[serde(rename = "tasks_reused")]
    pub reused_task_count: u64,
    #[serde(rename = "tasks_running")]
    pub running_task_count: u64,
    #[serde(rename = "tasks_failed")]
    pub failed_task_count: u64,
    /// The completed fraction of the estimated cost, in [0, 1], including running tasks.
    pub progress: f64,
    pub eta_seconds: Option<f64>,
    /// The reason that the sweep is blocked, if it is.
    #[serde(rename = "waiting")]
    pub wait_reason: Option<String>,
    /// The first failures, which may be fewer than `failed_task_count`.
    pub failures: Vec<Failure>,
}

impl AddAssign for Workload {
    fn add_assign(&mut self, other: Self) {
        self.task_count += other.task_count;
        self.multiply_adds += other.multiply_adds;
    }
}

impl Workload {
    /// Returns `multiply_adds` as a fraction of this workload, capped at 1.
    pub fn compute_fraction(self, multiply_adds: f64) -> f64 {
        if self.multiply_adds > 0.0 { (multiply_adds / self.multiply_adds).min(1.0) } else { 1.0 }
    }
}

impl Status {
    /// Returns a copy in the terminal `state`, with no running tasks and no time estimate.
    pub fn with_final_state(&self, state: State) -> Self {
        let progress = if state == State::Finished { 1.0 } else { self.progress };
        Self { state, progress, running_task_count: 0, eta_seconds: None, wait_reason: None, ..self.clone() }
    }

    /// Returns one line for each missing or corrupt item, with its fix. Empty unless the state is [`State::Damaged`].
    pub fn describe_data_loss(&self) -> Vec<String> {
        let failures = self.failures.iter().filter(|_| self.state == State::Damaged);
        failures
            .map(|Failure { task, cause }| format!("{} ({}): {task}: {cause}", self.name, self.id))
            .collect()
    }
}

impl State {
    /// Whether this is a terminal state.
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Running | Self::Paused)
    }

    /// Returns the lowercase name, as in JSON output.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Finished => "finished",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
            Self::Damaged => "damaged",
        }
    }
}
