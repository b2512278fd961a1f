//! The records that the journal stores. Their serialized names are part of the store format.

use mcctl_spec::{Digest, Plan, State, Status, TaskResult, Workload};
use serde::{Deserialize, Serialize};

/// One entry of the journal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Record {
    /// A later record with the same id replaces the sweep's plan.
    Submitted(Submission),
    /// The sweep reached a terminal state.
    #[serde(rename = "Ended")]
    Completed(Status),
    /// The sweep with this id was deleted, so `gc` may remove its files.
    #[serde(rename = "Forgotten")]
    Deleted(String),
    /// A later record for the same task is written only if the previous result is unusable.
    Result(TaskResult),
    /// The sweeps whose records were in these ranges have been recorded again.
    Repaired(Vec<CorruptRange>),
}

/// The metadata of a submitted sweep.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Submission {
    pub id: String,
    pub name: String,
    #[serde(rename = "plan")]
    pub plan_digest: Digest,
    /// Unix time, in seconds.
    #[serde(rename = "time")]
    pub submitted_at: i64,
    #[serde(rename = "tasks_reused")]
    pub reused_task_count: u64,
}

/// A byte range of a segment whose committed records are missing or fail their checksums.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct CorruptRange {
    #[serde(rename = "segment")]
    pub(crate) segment_number: u64,
    pub(crate) start: u64,
    pub(crate) end: u64,
}

impl Submission {
    /// Returns the status of this sweep as paused, with no running or failed tasks.
    pub fn build_status(
        &self,
        plan: &Plan,
        total_workload: Workload,
        completed_workload: Workload,
    ) -> Status {
        Status {
            id: self.id.clone(),
            name: self.name.clone(),
            state: State::Paused,
            submitted_at: self.submitted_at,
            model_count: plan.count_models(),
            task_count: total_workload.task_count,
            completed_task_count: completed_workload.task_count,
            reused_task_count: self.reused_task_count,
            running_task_count: 0,
            failed_task_count: 0,
            progress: if completed_workload.task_count == total_workload.task_count {
                1.0
            } else {
                total_workload.compute_fraction(completed_workload.multiply_adds)
            },
            eta_seconds: None,
            wait_reason: None,
            failures: Vec::new(),
        }
    }
}
