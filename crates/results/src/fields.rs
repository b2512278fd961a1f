//! The columns of each analysis's statistics. The names are documented CSV columns and JSON keys.

use mcctl_stats::saturation::DecoderResult;
use mcctl_stats::{AccuracyCounts, LayerSummary, ShuffleCounts};
use serde_json::json;

use crate::column::ColumnType::{Boolean, Float, Integer};
use crate::schema::Field;

/// A layer's or recording's variability statistics.
#[rustfmt::skip]
pub const VARIABILITY_FIELDS: &[Field<LayerSummary>] = &[
    Field::new("fano", Float, |layer| json!(layer.population.fano.value)),
    Field::new("cv2", Float, |layer| json!(layer.population.cv2.value)),
    Field::new("noise_corr", Float, |layer| json!(layer.population.noise_corr.value)),
    Field::new("signal_corr", Float, |layer| json!(layer.population.signal_corr.value)),
    Field::new("pooled_corr", Float, |layer| json!(layer.population.pooled_corr.value)),
    Field::new("spontaneous_corr", Float, |layer| json!(layer.population.spontaneous_corr.value)),
    Field::new("top_mode_share", Float, |layer| json!(layer.modes.top_mode_share)),
    Field::new("top_mode_share_cov", Float, |layer| json!(layer.modes.top_mode_share_cov)),
    Field::new("top_mode_share_null", Float, |layer| json!(layer.modes.null_share)),
    Field::new("top_mode_share_cov_null", Float, |layer| json!(layer.modes.null_share_cov)),
    Field::new("top_mode_positive_cov", Float, |layer| json!(layer.modes.positive_covariance_fraction)),
    Field::new("nonzero_activity", Float, |layer| json!(layer.population.nonzero_activity)),
];

/// The errors and sample sizes of [`VARIABILITY_FIELDS`].
#[rustfmt::skip]
pub(crate) const VARIABILITY_DIAGNOSTIC_FIELDS: &[Field<LayerSummary>] = &[
    Field::new("fano_error_factor", Float, |layer| json!(layer.population.fano.error_factor)),
    Field::new("cv2_error_factor", Float, |layer| json!(layer.population.cv2.error_factor)),
    Field::new("neurons", Integer, |layer| json!(layer.population.neuron_count)),
    Field::new("cells", Integer, |layer| json!(layer.population.fano.neuron_stimulus_count)),
    Field::new("cells_left_out", Integer, |layer| json!(layer.population.fano.excluded_count)),
    Field::new("noise_pairs", Integer, |layer| json!(layer.population.noise_corr.pair_count)),
    Field::new("noise_pairs_left_out", Integer, |layer| json!(layer.population.noise_corr.excluded_count)),
    Field::new("signal_pairs_left_out", Integer, |layer| json!(layer.population.signal_corr.excluded_count)),
    Field::new("pooled_pairs_left_out", Integer, |layer| json!(layer.population.pooled_corr.excluded_count)),
    Field::new("spontaneous_pairs_left_out", Integer, |layer| json!(layer.population.spontaneous_corr.excluded_count)),
    Field::new("fits", Integer, |layer| json!(layer.modes.counts.fitted)),
    Field::new("fits_skipped", Integer, |layer| json!(layer.modes.counts.skipped)),
    Field::new("fits_unconverged", Integer, |layer| json!(layer.modes.counts.unconverged)),
    Field::new("fits_at_boundary", Integer, |layer| json!(layer.modes.counts.heywood_case_count)),
];

/// Accuracy without dropout, of single trials, and of the softmax averaged over trials.
pub const ACCURACY_FIELDS: &[Field<AccuracyCounts>] = &[
    Field::new("deterministic", Float, |counts| json!(counts.deterministic.compute_accuracy())),
    Field::new("single_trial", Float, |counts| json!(counts.single_trial.compute_accuracy())),
    Field::new("averaged", Float, |counts| json!(counts.averaged.compute_accuracy())),
];

/// The accuracy that training measures after each epoch.
pub const TEST_ACCURACY_FIELDS: &[Field<AccuracyCounts>] =
    &[Field::new("test_accuracy", Float, |counts| json!(counts.single_trial.compute_accuracy()))];

/// Single-trial accuracy in each condition of the shuffle test.
pub const SHUFFLE_FIELDS: &[Field<ShuffleCounts>] = &[
    Field::new("intact", Float, |counts| json!(counts.intact.compute_accuracy())),
    Field::new("shuffled", Float, |counts| json!(counts.shuffled.compute_accuracy())),
    Field::new("shuffled_after_pool", Float, |counts| json!(counts.shuffled_after_pool.compute_accuracy())),
];

/// A decoder's performance.
pub const SATURATION_FIELDS: &[Field<DecoderResult>] = &[
    Field::new("accuracy", Float, |decoder| json!(decoder.accuracy)),
    Field::new("d_prime", Float, |decoder| json!(decoder.d_prime)),
];

pub(crate) const SATURATION_DIAGNOSTIC_FIELDS: &[Field<DecoderResult>] = &[
    Field::new("classes_left_out", Integer, |decoder| json!(decoder.excluded_class_count)),
    Field::new("converged", Boolean, |decoder| json!(decoder.converged)),
];
