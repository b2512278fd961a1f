//! Defines the layer and decoder statistics that figures and claims use.

use mcctl_stats::factor::{FACTOR_COUNT, Spectrum};
use mcctl_stats::saturation::DecoderResult;
use mcctl_stats::{AccuracyCounter, Bounds, LayerSummary, ShuffleCounts};

use super::sample::Observation;

/// A scalar statistic of a layer.
#[derive(Clone, Copy)]
pub struct Statistic {
    /// The axis label.
    pub name: &'static str,
    /// Whether the statistic is positive and may span orders of magnitude.
    pub is_ratio: bool,
    pub bounds: Bounds,
    /// Returns `None` where the statistic is undefined.
    pub read_observation: fn(&LayerSummary) -> Option<Observation>,
}

/// The geometric mean of variance over mean.
pub const FANO: Statistic = Statistic {
    name: "Fano factor",
    is_ratio: true,
    bounds: Bounds::NON_NEGATIVE,
    read_observation: |layer| {
        create_observation(layer.population.fano.value, &layer.population.stimulus_fano)
    },
};
/// The mean of the non-zero responses.
pub const NONZERO_ACTIVITY: Statistic = Statistic {
    name: "Mean non-zero activity",
    is_ratio: true,
    bounds: Bounds::NON_NEGATIVE,
    read_observation: |layer| {
        create_observation(layer.population.nonzero_activity, &layer.population.stimulus_nonzero_activity)
    },
};
/// The mean noise correlation over pairs of neurons.
pub const NOISE_CORR: Statistic =
    define_linear_statistic("Noise correlation", Bounds::CORRELATION, |layer| {
        create_observation(layer.population.noise_corr.value, &layer.population.stimulus_noise_corr)
    });
/// The largest eigenvalue's share of the shared variance, on the correlation scale.
pub const TOP_MODE_SHARE: Statistic =
    define_linear_statistic("Top mode's share", Bounds::TOP_MODE_SHARE, |layer| {
        create_observation(layer.modes.top_mode_share, &layer.modes.spectrum.stimulus_share)
    });
/// [`TOP_MODE_SHARE`] for shuffled trials.
pub const TOP_MODE_SHARE_NULL: Statistic =
    define_linear_statistic("Shuffled null", Bounds::TOP_MODE_SHARE, |layer| {
        create_observation(layer.modes.null_share, &layer.modes.null_spectrum.stimulus_share)
    });
/// [`TOP_MODE_SHARE`] on the covariance scale.
pub const TOP_MODE_SHARE_COV: Statistic =
    define_linear_statistic("Top mode's share (covariance)", Bounds::TOP_MODE_SHARE, |layer| {
        create_observation(layer.modes.top_mode_share_cov, &layer.modes.spectrum_cov.stimulus_share)
    });
/// [`TOP_MODE_SHARE_COV`] for shuffled trials.
pub const TOP_MODE_SHARE_COV_NULL: Statistic =
    define_linear_statistic("Shuffled null", Bounds::TOP_MODE_SHARE, |layer| {
        create_observation(layer.modes.null_share_cov, &layer.modes.null_spectrum_cov.stimulus_share)
    });
/// The covariance reconstructed from the top mode can exceed the measured covariance, or have a negative sum.
const POSITIVE_COV_BOUNDS: Bounds = Bounds::UNBOUNDED;
/// The fraction of the positive covariance that the top mode reconstructs.
pub const POSITIVE_COV: Statistic =
    define_linear_statistic("Fraction of positive covariance", POSITIVE_COV_BOUNDS, |layer| {
        create_observation(
            layer.modes.positive_covariance_fraction,
            &layer.modes.stimulus_positive_covariance_fraction,
        )
    });

/// A decoder metric's name, bounds and getter.
pub type DecoderMetric = (&'static str, Bounds, fn(&DecoderResult) -> Option<f64>);

/// A decoder's accuracy and sensitivity index.
pub const DECODER_METRICS: [DecoderMetric; 2] = [
    ("Accuracy", Bounds::FRACTION, |decoder| decoder.accuracy),
    ("d′", Bounds::NON_NEGATIVE, |decoder| decoder.d_prime),
];

/// The range of a difference between two accuracies.
pub const GAIN_BOUNDS: Bounds = Bounds::new(-1.0, 1.0);

/// Returns the accuracy that `get_shuffled_counter` selects, minus intact accuracy.
pub fn compute_shuffle_gain(
    counts: &ShuffleCounts,
    get_shuffled_counter: fn(&ShuffleCounts) -> AccuracyCounter,
) -> Option<f64> {
    Some(get_shuffled_counter(counts).compute_accuracy()? - counts.intact.compute_accuracy()?)
}

/// Reads the eigenvalue at `mode_index`, where 0 is the largest.
pub fn read_eigenvalue(spectrum: &Spectrum, mode_index: usize) -> Option<Observation> {
    let stimulus_values =
        spectrum.stimulus_eigenvalues.iter().skip(mode_index).step_by(FACTOR_COUNT).copied().collect();
    Some(Observation { value: *spectrum.mean.get(mode_index)?, stimulus_values })
}

const fn define_linear_statistic(
    name: &'static str,
    bounds: Bounds,
    read_observation: fn(&LayerSummary) -> Option<Observation>,
) -> Statistic {
    Statistic { name, is_ratio: false, bounds, read_observation }
}

fn create_observation(value: Option<f64>, stimulus_values: &[f64]) -> Option<Observation> {
    Some(Observation { value: value?, stimulus_values: stimulus_values.to_vec() })
}
