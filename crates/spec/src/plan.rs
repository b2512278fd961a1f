//! A sweep's stored plan. Tasks are generated on demand from its runs and schedules, so its size is
//! proportional to the number of models rather than the number of tasks.

use std::collections::BTreeSet;
use std::ops::{Deref, Range};

use serde::{Deserialize, Serialize};

use crate::cluster::Cluster;
use crate::{
    Analysis, Augmentation, Checkpoint, Digest, ImageShape, Measurement, StimulusTable, Task, TaskId,
    TaskKind, TaskPayload, TrainingConfig,
};

/// The digest of the complete CIFAR-10 data set as a blob, in its published order.
const CIFAR10_DIGEST: &str = "71b9a45117e6ec21b798f0c673aa602d95d565899d2434c52a6924562fad63d7";

/// The tasks of a sweep, and the settings that reports need to interpret their results.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub name: String,
    /// The text of the submitted sweep file.
    #[serde(rename = "text")]
    pub source_text: String,
    pub cluster: Cluster,
    pub data: DataSummary,
    #[serde(rename = "folds")]
    pub fold_count: usize,
    /// The keys of `[grid]`.
    #[serde(rename = "axes")]
    pub axis_names: Vec<String>,
    /// The grid's points, then the variants.
    pub points: Vec<GridPoint>,
    /// The distinct training runs. Models with the same training config share a run.
    pub runs: Vec<Run>,
    /// The distinct schedules, which models and runs refer to by index.
    pub schedules: Vec<Schedule>,
    /// The distinct measurements, which schedules refer to by index.
    pub measurements: Vec<Hashed<Measurement>>,
    /// The metadata of the stored stimulus sets that the measurements use.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[serde(rename = "stimuli")]
    pub stimulus_tables: Vec<StimulusTable>,
    /// The default of `train.augment` in a file that continues from this sweep by `sweep:ID`.
    #[serde(default = "Augmentation::paper", skip_serializing_if = "Augmentation::is_paper")]
    pub augmentation: Augmentation,
    /// For each fold, the number of test images that are identical to a training image. Empty if
    /// no fold has any.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[serde(rename = "duplicate_test_images")]
    pub duplicate_test_image_counts: Vec<usize>,
}

/// The metadata of a decoded data set.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DataSummary {
    /// The value of `data.source`.
    pub source: String,
    /// The digest of the blob that contains the images.
    pub digest: Digest,
    pub shape: ImageShape,
    #[serde(rename = "classes")]
    pub class_names: Vec<String>,
    #[serde(rename = "images")]
    pub image_count: usize,
    /// The number of images in the data set's predefined test split.
    #[serde(rename = "test_images")]
    pub test_image_count: usize,
}

/// One combination of the grid's values, or one variant.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GridPoint {
    /// The variant's name, or `None` for a point of the grid.
    #[serde(rename = "variant")]
    pub variant_name: Option<String>,
    /// Its value on each axis.
    #[serde(rename = "values")]
    pub axis_values: Vec<serde_json::Value>,
    /// One per fold, in order. A fold that a variant skips has an empty schedule.
    pub models: Vec<Model>,
}

/// One grid point in one fold, as indices into [`Plan::runs`] and [`Plan::schedules`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Model {
    #[serde(rename = "run")]
    pub run_index: usize,
    #[serde(rename = "schedule")]
    pub schedule_index: usize,
}

/// The training of one network, with the measurements of all models that share it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    #[serde(rename = "recipe")]
    pub training_config: Hashed<TrainingConfig>,
    /// The index of the first grid point that uses this run.
    #[serde(rename = "point")]
    pub point_index: usize,
    /// The index of the union of its models' schedules.
    #[serde(rename = "schedule")]
    pub schedule_index: usize,
}

/// The epochs at which a network is checkpointed and measured.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Schedule {
    /// The epochs whose weights are retained, sorted: each measured epoch, and each model's last epoch.
    #[serde(rename = "kept")]
    pub retained_epochs: Vec<u32>,
    /// Sorted pairs of an epoch and an index into [`Plan::measurements`].
    pub measurements: Vec<(u32, usize)>,
}

/// A value with the hash computed at planning time, so that task ids are stable across serialization changes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hashed<T> {
    #[serde(rename = "key")]
    pub digest: Digest,
    pub value: T,
}

/// Identifies a task within a plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TaskIndex {
    pub run_index: usize,
    pub epoch: u32,
    pub operation: TaskOperation,
}

/// The operation of a [`TaskIndex`]: to train an epoch, or to compute one shard of a measurement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum TaskOperation {
    Train,
    Measure { measurement_index: usize, shard_index: usize },
}

impl DataSummary {
    /// Returns the range of a fold's test images in the seeded permutation. The permutation starts with
    /// the predefined test split, so fold 0 of six folds of CIFAR-10 is the official split.
    pub fn get_test_range(&self, fold_count: usize, fold: usize) -> Range<usize> {
        if fold_count == 1 {
            0..self.test_image_count
        } else {
            fold * self.image_count / fold_count..(fold + 1) * self.image_count / fold_count
        }
    }

    /// Whether the images are CIFAR-10: either the download, or a complete copy of it.
    pub fn is_cifar10(&self) -> bool {
        self.source == "cifar10" || Some(self.digest) == Digest::from_hex(CIFAR10_DIGEST)
    }
}

impl<T: Serialize> Hashed<T> {
    /// Hashes `value` with the current serialization.
    pub fn new(value: T) -> Self {
        Self { digest: Digest::hash_value(&value), value }
    }
}

impl<T> Deref for Hashed<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl Schedule {
    /// Returns the last epoch to train, or 0 for an empty schedule.
    pub fn last_epoch(&self) -> u32 {
        self.retained_epochs.last().copied().unwrap_or(0)
    }

    /// Whether the weights of `epoch` are retained.
    pub fn is_retained(&self, epoch: u32) -> bool {
        self.retained_epochs.binary_search(&epoch).is_ok()
    }

    /// Returns the measurements at `epoch` and later.
    pub fn get_measurements_from(&self, epoch: u32) -> &[(u32, usize)] {
        &self.measurements
            [self.measurements.partition_point(|&(scheduled_epoch, _)| scheduled_epoch < epoch)..]
    }
}

impl TaskIndex {
    /// Returns the index of the task that trains `epoch`, which is at least 1.
    pub fn train(run_index: usize, epoch: u32) -> Self {
        Self { run_index, epoch, operation: TaskOperation::Train }
    }

    /// Returns the epoch whose weights are the task's input.
    pub fn parent_epoch(&self) -> u32 {
        if self.operation == TaskOperation::Train { self.epoch - 1 } else { self.epoch }
    }
}

impl Run {
    /// Returns the id of the task that trains `epoch`.
    pub fn compute_epoch_task_id(&self, epoch: u32) -> TaskId {
        Digest::hash_value(&(self.training_config.digest, epoch))
    }

    /// Changes the run's task ids, so that the network is retrained from its initial weights.
    pub fn increment_retrain_index(&mut self) {
        *self = self.with_retrain_index(self.training_config.retrain_index + 1);
    }

    /// Returns a copy with `retrain_index`. The training config is rehashed only if the index changes.
    pub fn with_retrain_index(&self, retrain_index: u32) -> Self {
        if retrain_index == self.training_config.retrain_index {
            return self.clone();
        }
        let training_config = TrainingConfig { retrain_index, ..self.training_config.value.clone() };
        Self { training_config: Hashed::new(training_config), ..*self }
    }
}

impl Plan {
    /// Returns the number of models, excluding the folds that a variant skips.
    pub fn count_models(&self) -> usize {
        let models = self.points.iter().flat_map(|point| &point.models);
        models.filter(|model| !self.schedules[model.schedule_index].retained_epochs.is_empty()).count()
    }

    /// Returns the digests of the blobs stored at submission: the data set, imported weights and stimuli.
    pub fn list_input_digests(&self) -> BTreeSet<Digest> {
        let weight_digests =
            self.runs.iter().filter_map(|run| run.training_config.get_imported_weights_digest());
        let stimulus_digests = self
            .measurements
            .iter()
            .filter_map(|measurement| measurement.analysis.get_stored_stimuli_digest());
        weight_digests.chain(stimulus_digests).chain([self.data.digest]).collect()
    }

    /// Returns the metadata of the stimuli of `analysis`, or `None` if it uses test images.
    pub fn find_stimulus_table(&self, analysis: &Analysis) -> Option<&StimulusTable> {
        self.stimulus_tables
            .iter()
            .find(|table| Some(table.images_digest) == analysis.get_stored_stimuli_digest())
    }

    /// Returns the schedule of the run at `run_index`.
    pub fn get_schedule(&self, run_index: usize) -> &Schedule {
        &self.schedules[self.runs[run_index].schedule_index]
    }

    /// Returns the id under which a task's result is stored.
    pub fn compute_task_id(&self, task_index: TaskIndex) -> TaskId {
        let run = &self.runs[task_index.run_index];
        match task_index.operation {
            TaskOperation::Train => run.compute_epoch_task_id(task_index.epoch),
            TaskOperation::Measure { measurement_index, shard_index } => Digest::hash_value(&(
                run.training_config.digest,
                task_index.epoch,
                self.measurements[measurement_index].digest,
                shard_index,
            )),
        }
    }

    /// Returns whether a task trains, or which analysis it computes.
    pub fn get_task_kind(&self, task_index: TaskIndex) -> TaskKind {
        match task_index.operation {
            TaskOperation::Train => TaskKind::Training,
            TaskOperation::Measure { measurement_index, .. } => {
                self.measurements[measurement_index].analysis.kind()
            }
        }
    }

    /// Builds the task for a worker. `parent_checkpoint` is the checkpoint at [`TaskIndex::parent_epoch`].
    pub fn build_task(&self, task_index: TaskIndex, parent_checkpoint: Option<Checkpoint>) -> Task {
        let payload = match task_index.operation {
            TaskOperation::Train => TaskPayload::Train,
            TaskOperation::Measure { measurement_index, shard_index } => {
                let measurement = self.measurements[measurement_index].value.clone();
                TaskPayload::Measure { stimulus_range: measurement.get_shard_range(shard_index), measurement }
            }
        };
        let training_config = self.runs[task_index.run_index].training_config.value.clone();
        Task {
            id: self.compute_task_id(task_index),
            training_config,
            epoch: task_index.epoch,
            payload,
            parent: parent_checkpoint,
        }
    }

    /// Returns the tasks of one measurement, in the order in which their results are merged.
    pub fn list_shard_tasks(
        &self,
        run_index: usize,
        epoch: u32,
        measurement_index: usize,
    ) -> impl Iterator<Item = TaskIndex> + use<> {
        let shard_indices = 0..self.measurements[measurement_index].shard_count();
        shard_indices.map(move |shard_index| TaskIndex {
            run_index,
            epoch,
            operation: TaskOperation::Measure { measurement_index, shard_index },
        })
    }

    /// Returns the tasks that depend on a run's weights at `epoch`: the next epoch, then the measurements.
    pub fn list_dependent_tasks(&self, run_index: usize, epoch: u32) -> impl Iterator<Item = TaskIndex> {
        let schedule = self.get_schedule(run_index);
        let training_task = (epoch < schedule.last_epoch()).then(|| TaskIndex::train(run_index, epoch + 1));
        let scheduled_measurements = schedule
            .get_measurements_from(epoch)
            .iter()
            .take_while(move |&&(scheduled_epoch, _)| scheduled_epoch == epoch);
        training_task.into_iter().chain(scheduled_measurements.flat_map(move |&(_, measurement_index)| {
            self.list_shard_tasks(run_index, epoch, measurement_index)
        }))
    }

    /// Returns a point's variant name or axis values, such as `train.l2=0.001`. Empty if there is no grid.
    pub fn describe_point(&self, point: &GridPoint) -> String {
        let pairs =
            self.axis_names.iter().zip(&point.axis_values).map(|(axis, value)| format!("{axis}={value}"));
        point.variant_name.clone().unwrap_or_else(|| pairs.collect::<Vec<_>>().join(" "))
    }

    /// Returns a task's label for messages, such as `train.l2=0.001 fold 2 epoch 5 training`.
    pub fn describe_task(&self, task_index: TaskIndex) -> String {
        let fold = self.runs[task_index.run_index].training_config.split.fold;
        let point_label = self.describe_point(&self.points[self.runs[task_index.run_index].point_index]);
        let kind = self.get_task_kind(task_index);
        format!("{point_label} fold {fold} epoch {} {kind}", task_index.epoch).trim_start().to_owned()
    }
}
