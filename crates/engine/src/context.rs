//! The state that every kind of task needs: its images, weights and RNG keys.

use std::ops::Range;

use anyhow::{Result, ensure};
use mcctl_backend_api::{Backend, Progress, Sampler, TrialBatch};
use mcctl_data::{Fold, LabeledImages};
use mcctl_model::Network;
use mcctl_model::weights::{decode_weights, initialize_weights};
use mcctl_spec::Task;
use mcctl_spec::random::{RngKey, RngPurpose};
use ndarray::{Array3, Array4};

use crate::task_io::TaskInputs;

/// The error for a non-finite loss, weight or activation.
#[derive(Debug, thiserror::Error)]
#[error("the network diverged: a weight or activation is NaN or infinite")]
pub struct Diverged;

/// A task with its decoded inputs and the back end that runs it.
pub struct TaskContext<'a> {
    pub backend: &'a dyn Backend,
    pub task: &'a Task,
    pub inputs: &'a TaskInputs,
    pub progress: &'a Progress,
    pub images: LabeledImages,
    pub fold: Fold,
    /// Built with the training dropout rates.
    pub network: Network,
    /// The weights at the start of the task.
    pub weights: Vec<f32>,
}

/// Normalized stimuli with one noise key each.
pub struct InputBatch {
    pub images: Array4<f32>,
    pub noise_keys: Vec<RngKey>,
}

impl<'a> TaskContext<'a> {
    /// Decodes the task's data set and weights. Fails if another version of mcctl planned `task`.
    pub fn new(
        backend: &'a dyn Backend,
        task: &'a Task,
        inputs: &'a TaskInputs,
        progress: &'a Progress,
    ) -> Result<Self> {
        ensure!(
            task.is_current_version(),
            "this task was planned by a different version of mcctl; submit the sweep again"
        );
        let config = &task.training_config;
        let images = LabeledImages::decode(inputs.get_blob(config.split.data_digest)?)?;
        let network = Network::new(&config.architecture, None);
        let weights = match task.get_input_weights_digest() {
            Some(digest) => decode_weights(&network, inputs.get_blob(digest)?)?,
            None => initialize_weights(&network, config.seed, config.split.fold),
        };
        Ok(Self {
            backend,
            task,
            inputs,
            progress,
            fold: images.get_fold(&config.split),
            images,
            network,
            weights,
        })
    }

    /// Returns the model's key for `purpose`. Grid points share it, so that comparisons between them are
    /// paired.
    pub fn derive_model_key(&self, purpose: RngPurpose) -> RngKey {
        RngKey::new(self.task.training_config.seed, purpose).fold_in(self.task.training_config.split.fold)
    }

    /// Returns the key for selecting stimuli and neurons, which all models share.
    pub fn derive_data_key(&self, purpose: RngPurpose) -> RngKey {
        RngKey::new(self.task.training_config.split.seed, purpose)
    }

    /// Creates a sampler with `test_dropout`, or with the training rates if it is `None`.
    pub fn create_sampler(&self, test_dropout: Option<f64>) -> Result<Box<dyn Sampler>> {
        self.backend.create_sampler(
            &Network::new(&self.task.training_config.architecture, test_dropout),
            &self.weights,
        )
    }

    /// Returns the class index of the image at `image_index`.
    pub fn get_label(&self, image_index: usize) -> usize {
        self.images.labels[image_index] as usize
    }
}

impl InputBatch {
    /// Normalizes the images at `indices`, and folds each index into `noise_key`.
    pub fn new(images: &LabeledImages, indices: &[usize], noise_key: RngKey) -> Self {
        Self {
            images: images.view().gather_normalized_images(indices),
            noise_keys: indices.iter().map(|&index| noise_key.fold_in(index)).collect(),
        }
    }

    /// Returns a batch that samples the trials in `range` of every stimulus.
    pub fn view_trials(&self, range: Range<usize>) -> TrialBatch<'_> {
        TrialBatch { images: self.images.view(), noise_keys: &self.noise_keys, trial_range: range }
    }
}

/// Returns `values` if all of them are finite.
pub fn ensure_finite(values: Array3<f32>) -> Result<Array3<f32>, Diverged> {
    if values.fold(true, |all_finite, value| all_finite & value.is_finite()) {
        Ok(values)
    } else {
        Err(Diverged)
    }
}
