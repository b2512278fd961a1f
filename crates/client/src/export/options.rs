//! The options of an export.

use serde::Serialize;

/// Selects what [`crate::Sweep::export_model`] writes.
#[derive(Clone, Debug, Default)]
pub struct ExportOptions {
    /// A variant's name, or `KEY=VALUE` for each grid axis. May be empty if the sweep has no grid.
    pub model_filters: Vec<String>,
    /// The fold index, from 0.
    pub fold: usize,
    /// Default: the last epoch at which `trial_condition` was measured, or else the last epoch.
    pub epoch: Option<u32>,
    pub format: ArrayFormat,
    /// The condition whose raw trials are resampled on this machine. Default: no trials are exported.
    pub trial_condition: Option<TrialCondition>,
}

/// Selects one of the conditions that a sweep measured. A field that is `None` matches any value. The first match
/// is used, and conditions with the training dropout rate take precedence.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TrialCondition {
    pub test_dropout: Option<f64>,
    pub contrast: Option<f64>,
    pub input_noise: Option<f64>,
}

/// The file format of exported arrays.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ArrayFormat {
    /// One NumPy file per array.
    #[default]
    Npy,
    /// MATLAB files: `weights.mat` and `trials.mat`.
    Mat,
}
