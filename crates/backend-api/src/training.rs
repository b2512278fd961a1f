//! The inputs and state of training.

use mcctl_model::Network;
use mcctl_random::RngKey;
use serde::{Deserialize, Serialize};

use crate::ImagesView;

/// The configurable training hyperparameters. They are hashed into task ids.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct OptimizerConfig {
    pub batch_size: usize,
    pub learning_rate: f64,
    /// The coefficient of the L2 penalty on the convolution filters.
    pub l2: f64,
}

/// Adam's fixed hyperparameters (Kingma and Ba 2015).
pub struct AdamHyperparameters {
    /// The exponential decay rate of the first moment.
    pub beta1: f64,
    /// The exponential decay rate of the second moment.
    pub beta2: f64,
    pub epsilon: f64,
}

/// TensorFlow's defaults, which the paper used.
pub const ADAM: AdamHyperparameters = AdamHyperparameters { beta1: 0.9, beta2: 0.999, epsilon: 1e-7 };

/// The weights and optimizer state, in the layout of [`Network::list_parameters`].
#[derive(Clone, Debug, PartialEq)]
pub struct TrainingState {
    pub weights: Vec<f32>,
    /// Adam's first moment. Both moments have entries only for the trainable parameters.
    pub first_moment: Vec<f32>,
    pub second_moment: Vec<f32>,
    /// The number of optimizer steps taken.
    pub step_count: u64,
}

/// The inputs of one training epoch.
pub struct EpochInput<'a> {
    pub images: ImagesView<'a>,
    /// In training order. The last batch may be smaller than `optimizer.batch_size`.
    pub examples: Vec<TrainingExample>,
    pub optimizer: OptimizerConfig,
}

/// One training image with its augmentation and noise.
pub struct TrainingExample {
    /// An index into [`EpochInput::images`].
    pub image_index: usize,
    /// The affine transform from an output pixel's (x, y, 1) to source coordinates (x, y), where the image
    /// edges are -1 and 1. Sampling is bilinear, with edge replication.
    pub warp: [[f32; 3]; 2],
    /// Each block folds its own index into this key.
    pub noise_key: RngKey,
}

impl TrainingState {
    /// Returns the state before the first step, with zero moments.
    pub fn new(network: &Network, weights: Vec<f32>) -> Self {
        let zeros = vec![0.0; network.trainable_value_count];
        Self { weights, first_moment: zeros.clone(), second_moment: zeros, step_count: 0 }
    }
}

impl AdamHyperparameters {
    /// Returns the step size and epsilon for step number `step_count`. The bias correction is folded into
    /// these two scalars, which avoids extra passes over the moments.
    pub fn apply_bias_correction(&self, learning_rate: f64, step_count: u64) -> (f64, f64) {
        let [first_correction, second_correction] =
            [self.beta1, self.beta2].map(|beta| 1.0 - beta.powf(step_count as f64));
        (learning_rate * second_correction.sqrt() / first_correction, self.epsilon * second_correction.sqrt())
    }
}
