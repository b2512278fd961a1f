//! The hyperparameters that define a network.

use serde::{Deserialize, Serialize};

use crate::{ImageShape, choice};

choice!(
    /// The distribution of the multiplicative noise: `model.noise`.
    NoiseKind: Dropout = "dropout", Channel = "channel", Gaussian = "gaussian"
);

/// The hyperparameters of the built-in convolutional network. It is hashed into task ids.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Architecture {
    pub input: ImageShape,
    #[serde(rename = "classes")]
    pub class_count: usize,
    /// The channel count of each layer, in groups. A 2x2 max pool follows each group.
    pub channels: Vec<Vec<usize>>,
    /// The dropout rate after each layer during training.
    pub dropout: Vec<f64>,
    #[serde(default, skip_serializing_if = "NoiseKind::is_default")]
    pub noise: NoiseKind,
}

impl NoiseKind {
    fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

impl Architecture {
    /// Returns the dropout rate after each layer at test time. `test_dropout` replaces every nonzero
    /// training rate; if all training rates are 0, it applies to every layer but the last.
    pub fn resolve_test_rates(&self, test_dropout: Option<f64>) -> Vec<f64> {
        let Some(rate) = test_dropout else { return self.dropout.clone() };
        let is_trained_without_dropout = self.dropout.iter().all(|&rate| rate == 0.0);
        let last_index = self.dropout.len() - 1;
        let has_noise = |layer_index: usize| {
            self.dropout[layer_index] > 0.0 || is_trained_without_dropout && layer_index < last_index
        };
        (0..=last_index).map(|layer_index| if has_noise(layer_index) { rate } else { 0.0 }).collect()
    }

    /// Returns the training rate that all layers with dropout share, or `None` if their rates differ.
    pub fn get_common_dropout_rate(&self) -> Option<f64> {
        let max_rate = self.dropout.iter().copied().fold(0.0, f64::max);
        self.dropout.iter().all(|&rate| rate == 0.0 || rate == max_rate).then_some(max_rate)
    }
}
