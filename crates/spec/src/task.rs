//! The tasks that workers run, and their results.
//!
//! [`TrainingConfig`] and [`Measurement`] are hashed into task ids. A new field must be skipped at its
//! default value so that existing ids are unchanged, and a change to a computation must increment its version.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::cluster::Compute;
use crate::{Architecture, Augmentation, Digest, Hardware, OptimizerConfig, StimulusStep, TaskId, TaskKind};

/// One fold of a data set.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Split {
    #[serde(rename = "data")]
    pub data_digest: Digest,
    #[serde(rename = "images")]
    pub image_count: usize,
    pub seed: u64,
    pub fold: usize,
    /// The range of the test images in the seeded permutation of all images. All others are training images.
    #[serde(rename = "test")]
    pub test_range: Range<usize>,
}

/// Whether weights are trained, or imported from a blob.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum WeightSource {
    Trained(OptimizerConfig),
    Imported(Digest),
}

/// All inputs that determine a network's weights at every epoch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TrainingConfig {
    pub version: u32,
    pub seed: u64,
    pub split: Split,
    pub architecture: Architecture,
    #[serde(rename = "origin")]
    pub weight_source: WeightSource,
    pub compute: Compute,
    /// Incremented when the network must be retrained because required weights were not retained.
    /// Different hardware may produce different weights, so the two runs share no task.
    #[serde(rename = "lineage")]
    pub retrain_index: u32,
    /// Always [`Augmentation::PAPER`] for imported weights, which it does not affect.
    #[serde(default = "Augmentation::paper", skip_serializing_if = "Augmentation::is_paper")]
    pub augmentation: Augmentation,
}

/// The stimuli of a measurement: a number of test images, or a stored stimulus set.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Stimuli {
    TestImages(usize),
    Stored {
        #[serde(rename = "images")]
        images_digest: Digest,
        count: usize,
    },
}

/// The stimuli and presentation parameters of an analysis that records center units.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct StimulusConfig {
    pub stimuli: Stimuli,
    #[serde(rename = "trials")]
    pub trial_count: usize,
    /// Multiplies the normalized image.
    pub contrast: f64,
    /// The standard deviation of the noise that is added to the image.
    pub input_noise: f64,
    /// Whether input noise is sampled for each trial, rather than once per stimulus.
    #[serde(default, skip_serializing_if = "is_default")]
    pub input_noise_per_trial: bool,
}

/// An analysis with its resolved parameters.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Analysis {
    Variability(StimulusConfig),
    Population {
        #[serde(rename = "showing")]
        stimulus_config: StimulusConfig,
        steps: Vec<StimulusStep>,
    },
    Accuracy {
        #[serde(rename = "images")]
        image_count: usize,
        #[serde(rename = "trials")]
        trial_count: usize,
    },
    Shuffle {
        #[serde(rename = "images")]
        image_count: usize,
        #[serde(rename = "trials")]
        trial_count: usize,
    },
    Saturation {
        #[serde(rename = "neurons")]
        neuron_counts: Vec<usize>,
        #[serde(rename = "subsets")]
        subset_count: usize,
        #[serde(rename = "train_images")]
        train_image_count: usize,
        #[serde(rename = "test_images")]
        test_image_count: usize,
        #[serde(rename = "trials")]
        trial_count: usize,
    },
}

/// One condition of one analysis.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Measurement {
    pub version: u32,
    pub analysis: Analysis,
    /// Overrides the training dropout rates. See [`Architecture::resolve_test_rates`].
    pub test_dropout: Option<f64>,
    /// Stimuli per task. It depends only on the settings, so results are independent of the worker count.
    pub shard_size: usize,
}

/// The digests of the blobs that contain the weights and the optimizer state after an epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    #[serde(rename = "weights")]
    pub weights_digest: Digest,
    #[serde(rename = "optimizer")]
    pub optimizer_digest: Digest,
}

/// The operation of a [`Task`]: to train an epoch, or to measure a range of stimuli.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum TaskPayload {
    Train,
    Measure {
        measurement: Measurement,
        #[serde(rename = "stimuli")]
        stimulus_range: Range<usize>,
    },
}

/// A self-contained unit of work for a worker.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Task {
    pub id: TaskId,
    #[serde(rename = "recipe")]
    pub training_config: TrainingConfig,
    /// The epoch to train, or to measure.
    pub epoch: u32,
    #[serde(rename = "job")]
    pub payload: TaskPayload,
    /// The input checkpoint. `None` means epoch 0, whose weights `training_config` determines.
    pub parent: Option<Checkpoint>,
}

/// The outcome of a task, with the blobs that it wrote.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TaskOutput {
    Checkpoint(Checkpoint),
    /// The loss or the weights became non-finite. A retry would diverge too.
    Diverged,
    /// `array_blob` is the digest of the measurement's large arrays, if it has any.
    Measured {
        #[serde(rename = "detail")]
        array_blob: Option<Digest>,
    },
}

/// A completed task, as the journal records it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskResult {
    #[serde(rename = "task")]
    pub task_id: TaskId,
    /// The digest of the task's input weights, which prevents mixing results from two different networks.
    #[serde(rename = "parent")]
    pub parent_weights_digest: Option<Digest>,
    #[serde(rename = "product")]
    pub output: TaskOutput,
    /// The encoded statistics. Their type depends on the [`TaskKind`].
    #[serde(with = "serde_bytes")]
    pub summary: Vec<u8>,
    pub hardware: Hardware,
    #[serde(rename = "software")]
    pub mcctl_version: String,
    #[serde(rename = "seconds")]
    pub duration_seconds: f64,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Split {
    /// Returns the number of training images in this fold.
    pub fn train_image_count(&self) -> usize {
        self.image_count - self.test_range.len()
    }
}

impl TaskOutput {
    /// Returns the digests of the blobs that the task wrote.
    pub fn list_blob_digests(self) -> Vec<Digest> {
        match self {
            Self::Checkpoint(checkpoint) => vec![checkpoint.weights_digest, checkpoint.optimizer_digest],
            Self::Diverged => Vec::new(),
            Self::Measured { array_blob } => array_blob.into_iter().collect(),
        }
    }
}

impl TrainingConfig {
    /// The version of the training computation in this build.
    pub const VERSION: u32 = 1;

    /// Returns the digest of the imported weights, or `None` if the network is trained.
    pub fn get_imported_weights_digest(&self) -> Option<Digest> {
        match self.weight_source {
            WeightSource::Imported(weights) => Some(weights),
            WeightSource::Trained(_) => None,
        }
    }
}

impl Stimuli {
    /// Returns the number of stimuli.
    pub fn count(self) -> usize {
        let (Self::TestImages(count) | Self::Stored { count, .. }) = self;
        count
    }
}

impl Analysis {
    /// Returns the kind of this analysis's tasks.
    pub fn kind(&self) -> TaskKind {
        match self {
            Self::Variability { .. } => TaskKind::Variability,
            Self::Population { .. } => TaskKind::Population,
            Self::Accuracy { .. } => TaskKind::Accuracy,
            Self::Shuffle { .. } => TaskKind::Shuffle,
            Self::Saturation { .. } => TaskKind::Saturation,
        }
    }

    /// Returns the version of this analysis's computation in this build.
    pub fn version(&self) -> u32 {
        match self {
            Self::Variability { .. } => 1,
            Self::Population { .. } => 1,
            Self::Accuracy { .. } => 1,
            Self::Shuffle { .. } => 1,
            Self::Saturation { .. } => 1,
        }
    }

    /// Returns the stimulus config of a variability or population analysis.
    pub fn stimulus_config(&self) -> Option<StimulusConfig> {
        match *self {
            Self::Variability(stimulus_config) | Self::Population { stimulus_config, .. } => {
                Some(stimulus_config)
            }
            _ => None,
        }
    }

    /// Returns the number of images that the analysis presents.
    pub fn stimulus_count(&self) -> usize {
        match *self {
            Self::Variability(stimulus_config) | Self::Population { stimulus_config, .. } => {
                stimulus_config.stimuli.count()
            }
            Self::Accuracy { image_count, .. } | Self::Shuffle { image_count, .. } => image_count,
            Self::Saturation { train_image_count, test_image_count, .. } => {
                train_image_count + test_image_count
            }
        }
    }

    /// Returns the digest of the stored stimuli, or `None` if they are sampled from the data set.
    pub fn get_stored_stimuli_digest(&self) -> Option<Digest> {
        match self.stimulus_config()?.stimuli {
            Stimuli::Stored { images_digest, .. } => Some(images_digest),
            Stimuli::TestImages(_) => None,
        }
    }

    /// Returns the number of trials per stimulus.
    pub fn trial_count(&self) -> usize {
        match *self {
            Self::Variability(StimulusConfig { trial_count, .. })
            | Self::Population { stimulus_config: StimulusConfig { trial_count, .. }, .. }
            | Self::Accuracy { trial_count, .. }
            | Self::Shuffle { trial_count, .. }
            | Self::Saturation { trial_count, .. } => trial_count,
        }
    }
}

impl Measurement {
    /// Creates a measurement at the current version, and chooses its shard size.
    pub fn new(analysis: Analysis, test_dropout: Option<f64>) -> Self {
        // Variability shards are larger, because each returns pairwise matrices rather than a few counts.
        let shard_size = match analysis {
            Analysis::Variability(StimulusConfig { trial_count, .. }) => {
                (100_000 / trial_count).clamp(1, 1000)
            }
            Analysis::Accuracy { trial_count, .. } | Analysis::Shuffle { trial_count, .. } => {
                (20_000 / trial_count).max(1)
            }
            Analysis::Population { .. } | Analysis::Saturation { .. } => analysis.stimulus_count(),
        };
        Self { version: analysis.version(), analysis, test_dropout, shard_size }
    }

    /// Returns the number of tasks that the measurement is split into.
    pub fn shard_count(&self) -> usize {
        self.analysis.stimulus_count().div_ceil(self.shard_size)
    }

    /// Returns the range of stimuli in the shard at `shard_index`.
    pub fn get_shard_range(&self, shard_index: usize) -> Range<usize> {
        let start = shard_index * self.shard_size;
        start..self.analysis.stimulus_count().min(start + self.shard_size)
    }
}

impl Task {
    /// Returns whether this task trains, or which analysis it computes.
    pub fn kind(&self) -> TaskKind {
        match &self.payload {
            TaskPayload::Train => TaskKind::Training,
            TaskPayload::Measure { measurement, .. } => measurement.analysis.kind(),
        }
    }

    /// Whether this build implements the computation versions that the task id hashes.
    pub fn is_current_version(&self) -> bool {
        self.training_config.version == TrainingConfig::VERSION
            && match &self.payload {
                TaskPayload::Train => true,
                TaskPayload::Measure { measurement, .. } => {
                    measurement.version == measurement.analysis.version()
                }
            }
    }

    /// Returns the digests of the blobs that the task reads.
    pub fn list_input_digests(&self) -> Vec<Digest> {
        let mut input_digests = vec![self.training_config.split.data_digest];
        input_digests.extend(self.get_input_weights_digest());
        match &self.payload {
            TaskPayload::Train => input_digests.extend(self.parent.map(|parent| parent.optimizer_digest)),
            TaskPayload::Measure { measurement, .. } => {
                input_digests.extend(measurement.analysis.get_stored_stimuli_digest())
            }
        }
        input_digests
    }

    /// Returns the digest of the input weights, or `None` for the seeded initial weights.
    pub fn get_input_weights_digest(&self) -> Option<Digest> {
        self.training_config.get_imported_weights_digest().or(self.parent.map(|parent| parent.weights_digest))
    }
}
