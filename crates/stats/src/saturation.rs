//! The stored result of the information saturation analysis. The decoders are in `mcctl-decoding`.

use serde::{Deserialize, Serialize};

/// The test performance of a linear decoder on one subset of neurons.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DecoderResult {
    #[serde(rename = "neurons")]
    pub neuron_count: usize,
    /// The 0-based index among the subsets of this size.
    #[serde(rename = "subset")]
    pub subset_index: usize,
    /// Whether each neuron's trials were permuted independently, in both training and testing.
    pub shuffled: bool,
    /// The fraction of test trials whose true class had the highest score; `None` with no trials.
    pub accuracy: Option<f64>,
    /// The sensitivity index |m1 - m0| / sqrt((v1 + v0) / 2), averaged over the classes where it is defined. m and v
    /// are the mean and variance of a class's predicted probability in trials of that class (1) and of the others (0).
    pub d_prime: Option<f64>,
    /// The number of classes with no d': those with under two training images, no test image, or zero variance.
    #[serde(rename = "classes_left_out")]
    pub excluded_class_count: usize,
    /// Whether the fit converged for every class.
    pub converged: bool,
}
