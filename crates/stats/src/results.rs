//! The results of training and variability tasks. These types are stored, so a new field needs a serde default.

use serde::{Deserialize, Serialize};

use crate::accuracy::AccuracyCounter;
use crate::factor::{ModeSummary, ModeSums};
use crate::population::{PopulationSummary, PopulationSums};

/// The metrics of one training epoch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EpochSummary {
    /// The mean cross-entropy over the epoch's examples, without the L2 term.
    pub loss: f64,
    /// The test accuracy, from one trial per image.
    #[serde(rename = "test")]
    pub test_accuracy: AccuracyCounter,
    /// The Euclidean norm of each layer's kernel.
    pub weight_norms: Vec<f64>,
}

/// One layer's sums over a shard of stimuli.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LayerSums {
    /// The 1-based layer number, or 0 for a recording.
    pub layer: usize,
    pub population: PopulationSums,
    /// The indices of the neurons in `modes`.
    #[serde(rename = "drawn")]
    pub factor_neuron_indices: Vec<usize>,
    pub modes: ModeSums,
}

/// The paper's statistics of one layer, computed from its [`LayerSums`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LayerSummary {
    /// The 1-based layer number, or 0 for a recording.
    pub layer: usize,
    pub population: PopulationSummary,
    pub modes: ModeSummary,
}

impl LayerSums {
    /// Appends the stimuli of `other`, a subsequent shard of the same layer.
    pub fn merge(&mut self, other: Self) {
        self.population.merge(other.population);
        self.modes.merge(other.modes);
    }

    /// Frees the per-pair sums. Per-neuron and per-stimulus values remain.
    pub fn discard_pair_sums(&mut self) {
        self.population.discard_pair_sums();
        self.modes.discard_pair_sums();
    }

    /// Computes the statistics of the stimuli added so far.
    pub fn summarize(&self) -> LayerSummary {
        LayerSummary {
            layer: self.layer,
            population: self.population.summarize(),
            modes: self.modes.summarize(),
        }
    }
}
