//! The entry names and serialized types of the pack format.

use mcctl_spec::{Digest, Failure, Plan, TaskIndex, TaskOperation, TaskResult};
use serde::{Deserialize, Serialize};

pub(super) const FORMAT_VERSION: u32 = 1;
pub(super) const FORMAT_ENTRY: &str = "mcctl-pack-format";
pub(super) const BLOBS_DIRECTORY: &str = "blobs";
pub(super) const MANIFEST_DIRECTORY: &str = "manifest";

/// The metadata and table of contents of a pack.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PackManifest {
    /// The sweep's id in the source store.
    pub id: String,
    /// Unix time, in seconds.
    #[serde(rename = "time")]
    pub submitted_at: i64,
    pub plan: Plan,
    pub failures: Vec<Failure>,
    /// Blobs that each contain a list of `PackedResult`. Each run's epochs are in ascending order.
    #[serde(rename = "batches")]
    pub(super) batch_digests: Vec<Digest>,
    /// The inputs, checkpoints and arrays.
    #[serde(rename = "blobs")]
    pub(super) blob_digests: Vec<Digest>,
}

/// A result with its task index, which unlike its task id does not depend on the run's retrain index.
#[derive(Serialize, Deserialize)]
pub(super) struct PackedResult {
    #[serde(rename = "run")]
    pub(super) run_index: usize,
    epoch: u32,
    /// The measurement index and shard index, or `None` for training.
    #[serde(rename = "measured")]
    measurement_shard: Option<(usize, usize)>,
    pub(super) result: TaskResult,
}

impl PackedResult {
    pub(super) fn new(TaskIndex { run_index, epoch, operation }: TaskIndex, result: TaskResult) -> Self {
        let measurement_shard = match operation {
            TaskOperation::Train => None,
            TaskOperation::Measure { measurement_index, shard_index } => {
                Some((measurement_index, shard_index))
            }
        };
        Self { run_index, epoch, measurement_shard, result }
    }

    pub(super) fn to_task_index(&self) -> TaskIndex {
        let operation =
            self.measurement_shard.map_or(TaskOperation::Train, |(measurement_index, shard_index)| {
                TaskOperation::Measure { measurement_index, shard_index }
            });
        TaskIndex { run_index: self.run_index, epoch: self.epoch, operation }
    }

    pub(super) fn is_in_plan(&self, plan: &Plan) -> bool {
        self.run_index < plan.runs.len()
            && self.measurement_shard.is_none_or(|(index, _)| index < plan.measurements.len())
    }
}

impl PackManifest {
    pub(super) fn list_blobs(&self) -> impl Iterator<Item = Digest> {
        self.batch_digests.iter().chain(&self.blob_digests).copied()
    }

    /// Whether the id is hexadecimal and the plan's indices are in bounds. Other code indexes without checks.
    pub(super) fn is_valid(&self) -> bool {
        let Plan { points, runs, schedules, measurements, fold_count, .. } = &self.plan;
        let mut models = points.iter().flat_map(|point| &point.models);
        let mut scheduled_measurements = schedules.iter().flat_map(|schedule| &schedule.measurements);
        self.id.chars().all(|character| character.is_ascii_hexdigit())
            && !runs.is_empty()
            && points.iter().all(|point| point.models.len() == *fold_count)
            && models.all(|model| model.run_index < runs.len() && model.schedule_index < schedules.len())
            && runs.iter().all(|run| run.point_index < points.len() && run.schedule_index < schedules.len())
            && scheduled_measurements.all(|&(_, index)| index < measurements.len())
            && measurements.iter().all(|measurement| measurement.shard_size > 0)
    }
}
