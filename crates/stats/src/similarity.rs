//! The similarity between a recording and a network layer, when both are subsampled to the same size.
//!
//! Each sample is reduced to a vector of scale-invariant [`FEATURES`]. [`Distance`] is the root mean square difference
//! between the mean vectors, with each feature divided by its unit.

use itertools::Itertools;
use mcctl_random::RngKey;
use ndarray::{Array2, ArrayView2, Zip};
use rand_distr::{Distribution, Poisson};
use rand_xoshiro::Xoshiro256PlusPlus;
use rand_xoshiro::rand_core::SeedableRng;
use rayon::prelude::*;

use crate::bootstrap::sample_with_replacement;
use crate::factor::compute_top_mode_shares;
use crate::inference::{Estimate, TIE_TOLERANCE, compute_correlation, compute_quantile, fit_line};
use crate::missing::has_missing_values;
use crate::moments::Moments;
use crate::population::{PairMean, PopulationSums};
use crate::selection::{as_views, select_responses};

/// The number of leading samples that use each trial once, from which the distance is computed. The remaining samples
/// resample trials with replacement, and determine its interval.
const UNRESAMPLED_SAMPLE_COUNT: usize = 12;
/// The number of samples taken from a recording or a layer.
pub const SAMPLE_COUNT: usize = UNRESAMPLED_SAMPLE_COUNT + 40;
/// The number of stimuli per sample for which a factor model is fitted.
const FITS_PER_SAMPLE: usize = 4;
/// The maximum number of responses in concurrent samples. A single sample may exceed it.
const MAX_BATCH_VALUES: usize = 1 << 25;

/// A statistic that is invariant to the scale of the responses.
pub struct Feature {
    /// The feature's name in tables and JSON output.
    pub name: &'static str,
    /// The difference that is normalized to 1 in the distance.
    pub unit: f64,
    /// Whether the feature is comparable only if the recording and the layer had the same stimuli.
    pub requires_same_stimuli: bool,
    /// Whether the feature is undefined for responses that can be negative.
    pub requires_nonnegative_responses: bool,
}

/// The features that a [`Distance`] can include.
pub const FEATURES: [Feature; 6] = [
    Feature::new("noise_corr", 0.05),
    Feature::new("noise_corr_sd", 0.05),
    Feature::new("noise_signal_r", 0.2),
    Feature::new("top_mode_share_cov", 0.1),
    Feature { requires_nonnegative_responses: true, ..Feature::new("variance_power", 0.25) },
    Feature { requires_same_stimuli: true, ..Feature::new("signal_corr", 0.1) },
];

/// Feature values in the order of [`FEATURES`]; NaN where undefined.
pub type FeatureVector = [f64; FEATURES.len()];

/// The sample size and seed with which a recording and every layer are subsampled.
pub struct SubsamplingPlan<'a> {
    /// `[trial, neuron]` for each stimulus, with NaN for missing values.
    recording_responses: &'a [ArrayView2<'a, f64>],
    /// The number of neurons per sample.
    pub neuron_count: usize,
    /// The number of stimuli per sample.
    pub stimulus_count: usize,
    pub key: RngKey,
    has_missing_values: bool,
}

/// The distance between a layer and a recording in feature space.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Distance {
    /// The root mean square difference of the feature means, each divided by its unit.
    pub value: f64,
    /// The central 95% of the distances of single resamples, extended to contain `value`. `None` if they are all equal.
    pub interval: Option<[f64; 2]>,
}

impl Feature {
    const fn new(name: &'static str, unit: f64) -> Self {
        Self { name, unit, requires_same_stimuli: false, requires_nonnegative_responses: false }
    }
}

impl<'a> SubsamplingPlan<'a> {
    /// Creates a plan. `neuron_count` and `stimulus_count` must not exceed those of the recording or of any layer.
    pub fn new(
        recording_responses: &'a [ArrayView2<'a, f64>],
        neuron_count: usize,
        stimulus_count: usize,
        key: RngKey,
    ) -> Self {
        Self {
            recording_responses,
            neuron_count,
            stimulus_count,
            key,
            has_missing_values: recording_responses.iter().copied().any(has_missing_values),
        }
    }

    /// Returns the features of [`SAMPLE_COUNT`] samples of `source_responses`, which is the recording or a layer, with
    /// one `[trial, neuron]` array per stimulus.
    pub fn sample_features<T: Copy + Into<f64> + Sync>(
        &self,
        source_responses: &[ArrayView2<T>],
    ) -> Vec<FeatureVector> {
        let compute_batch = |sample_indices: &[usize]| -> Vec<FeatureVector> {
            sample_indices
                .par_iter()
                .map(|&sample_index| compute_features(&self.sample_responses(sample_index, source_responses)))
                .collect()
        };
        Vec::from_iter(0..SAMPLE_COUNT).chunks(self.get_batch_size()).flat_map(compute_batch).collect()
    }

    /// Estimates the peak memory of a comparison, including the recording. The network's layers have
    /// `layer_neuron_count` neurons in total, whose responses to `stimulus_count` stimuli are stored as `f32`.
    pub fn estimate_peak_bytes(&self, layer_neuron_count: usize, stimulus_count: usize) -> usize {
        let recording_size: usize = self.recording_responses.iter().map(|trials| trials.len()).sum();
        // A sample's responses, a centered copy and, with missing values, its squares and mask.
        let copy_count = if self.has_missing_values { 4 } else { 2 };
        let samples_size =
            copy_count * self.count_sample_values() * self.get_batch_size().min(rayon::current_num_threads());
        let layers_size = layer_neuron_count * stimulus_count * self.count_max_trials();
        (recording_size + samples_size) * size_of::<f64>() + layers_size * size_of::<f32>()
    }

    fn count_max_trials(&self) -> usize {
        self.recording_responses.iter().map(|trials| trials.nrows()).max().unwrap_or(0)
    }

    fn count_sample_values(&self) -> usize {
        self.stimulus_count * self.count_max_trials() * self.neuron_count
    }

    /// Returns the maximum number of samples that are processed concurrently.
    fn get_batch_size(&self) -> usize {
        (MAX_BATCH_VALUES / self.count_sample_values().max(1)).clamp(1, SAMPLE_COUNT)
    }

    /// Returns one sample of `source_responses`, from the recording or a layer. A layer's sample has the recording's
    /// trial counts and missing values. If the layer has as many stimuli or neurons as the recording, the same indices
    /// are selected in both, so a recording of the layer itself is at distance 0.
    pub fn sample_responses<T: Copy + Into<f64>>(
        &self,
        sample_index: usize,
        source_responses: &[ArrayView2<T>],
    ) -> Vec<Array2<f64>> {
        let (key, is_unresampled) = (self.key.fold_in(sample_index), sample_index < UNRESAMPLED_SAMPLE_COUNT);
        let sample_subset =
            |total_count: usize, count: usize, stream: usize| key.fold_in(stream).sample(total_count, count);
        let neuron_indices = sample_subset(source_responses[0].ncols(), self.neuron_count, 0);
        let recorded_neuron_indices =
            sample_subset(self.recording_responses[0].ncols(), self.neuron_count, 0);
        let stimulus_index_pairs = sample_subset(source_responses.len(), self.stimulus_count, 1)
            .into_iter()
            .zip(sample_subset(self.recording_responses.len(), self.stimulus_count, 1));
        let responses = stimulus_index_pairs.map(|(stimulus, recorded_stimulus)| {
            let (trial_count, key) = (
                self.recording_responses[recorded_stimulus].nrows(),
                key.fold_in(2).fold_in(recorded_stimulus),
            );
            let trial_indices = if is_unresampled {
                (0..trial_count).collect()
            } else {
                sample_with_replacement(trial_count, key)
            };
            let mut responses = select_responses(source_responses[stimulus], &trial_indices, &neuron_indices);
            if self.has_missing_values {
                let recorded_responses = select_responses(
                    self.recording_responses[recorded_stimulus],
                    &trial_indices,
                    &recorded_neuron_indices,
                );
                responses.zip_mut_with(&recorded_responses, |value, recorded_value| {
                    *value = if recorded_value.is_nan() { f64::NAN } else { *value }
                });
            }
            responses
        });
        responses.collect()
    }
}

fn compute_features(responses_by_stimulus: &[Array2<f64>]) -> FeatureVector {
    let population = PopulationSums::from_stimuli(&as_views(responses_by_stimulus));
    let correlations = population.compute_pair_correlations();
    let noise_estimate = Estimate::from_values(correlations.noise.iter().copied());
    let points = correlations
        .noise
        .iter()
        .copied()
        .zip(correlations.signal.iter().copied())
        .filter(|point| (point.0 + point.1).is_finite());
    let shares = responses_by_stimulus
        .iter()
        .take(FITS_PER_SAMPLE)
        .filter_map(|trials| compute_top_mode_shares(&Moments::from_responses(trials.view())));
    let positive_moments = population.list_positive_moments().concat();
    [
        noise_estimate.map(|estimate| estimate.mean),
        noise_estimate.and_then(|estimate| estimate.sd),
        Some(compute_correlation(points)),
        Estimate::from_values(shares.map(|shares| shares[1])).map(|estimate| estimate.mean),
        Some(fit_line(positive_moments.iter().map(|(mean, variance)| (mean.ln(), variance.ln()))).1),
        PairMean::from_correlations(&correlations.signal).value,
    ]
    .map(|value| value.unwrap_or(f64::NAN))
}

/// Returns the mean of each feature over the unresampled entries of `samples`, which has [`SAMPLE_COUNT`] entries.
pub fn compute_mean_features(samples: &[FeatureVector]) -> FeatureVector {
    average_features(&samples[..UNRESAMPLED_SAMPLE_COUNT])
}

/// Averages each feature over the samples where it is defined.
fn average_features(samples: &[FeatureVector]) -> FeatureVector {
    std::array::from_fn(|feature| {
        Estimate::from_values(samples.iter().map(|sample| sample[feature]))
            .map_or(f64::NAN, |estimate| estimate.mean)
    })
}

/// Returns the indices of the features that pass `is_allowed`, and are defined for the recording and for at least
/// 75% of the layers that have trial-to-trial variability.
pub fn select_features(
    recording_features: &[FeatureVector],
    features_by_layer: &[&[FeatureVector]],
    is_allowed: impl Fn(usize) -> bool,
) -> Vec<usize> {
    let get_defined_mask =
        |samples: &[FeatureVector]| compute_mean_features(samples).map(|value| !value.is_nan());
    let varying_layers = features_by_layer
        .iter()
        .map(|samples| get_defined_mask(samples))
        .filter(|is_defined| is_defined[0])
        .collect_vec();
    let is_common = |feature: usize| {
        4 * varying_layers.iter().filter(|is_defined| is_defined[feature]).count() >= 3 * varying_layers.len()
    };
    (0..FEATURES.len())
        .filter(|&feature| {
            is_allowed(feature) && get_defined_mask(recording_features)[feature] && is_common(feature)
        })
        .collect()
}

impl Distance {
    /// Computes the distance over the features `feature_indices`, from [`SAMPLE_COUNT`] samples of each population.
    /// `None` if one of those features is undefined for the layer.
    pub fn from_samples(
        layer_features: &[FeatureVector],
        recording_features: &[FeatureVector],
        feature_indices: &[usize],
    ) -> Option<Self> {
        let compute_differences = |(a, b): (&FeatureVector, &FeatureVector)| {
            std::array::from_fn(|feature| (a[feature] - b[feature]) / FEATURES[feature].unit)
        };
        let differences: Vec<FeatureVector> =
            layer_features.iter().zip(recording_features).map(compute_differences).collect();
        let (unresampled, resampled) = differences.split_at(UNRESAMPLED_SAMPLE_COUNT);
        let (mean, resampled_mean) = (average_features(unresampled), average_features(resampled));
        let compute_rms = |get_difference: &dyn Fn(usize) -> f64| {
            (feature_indices.iter().map(|&feature| get_difference(feature).powi(2)).sum::<f64>()
                / feature_indices.len() as f64)
                .sqrt()
        };
        let value = Some(compute_rms(&|feature| mean[feature])).filter(|value| value.is_finite())?;
        // Resampling biases the features, so only each resample's deviation from the mean of the resamples is used.
        let compute_resampled_distance = |sample: &FeatureVector| {
            compute_rms(&|feature| {
                mean[feature]
                    + Some(sample[feature] - resampled_mean[feature])
                        .filter(|deviation| !deviation.is_nan())
                        .unwrap_or(0.0)
            })
        };
        let distances = resampled.iter().map(compute_resampled_distance).collect_vec();
        let [low, high] = [compute_quantile(distances.clone(), 0.025)?, compute_quantile(distances, 0.975)?];
        let interval = (high - low > TIE_TOLERANCE).then_some([low.min(value), high.max(value)]);
        Some(Self { value, interval })
    }
}

/// Replaces a layer's responses with Poisson counts. The rates are the responses times one gain, which is chosen so
/// that the mean count is `mean_count`.
pub fn sample_poisson_counts(responses_by_stimulus: &mut [Array2<f32>], mean_count: f64, key: RngKey) {
    let means = responses_by_stimulus
        .iter()
        .map(|trials| trials.fold(0.0, |sum, &value| sum + f64::from(value)) / trials.len() as f64);
    let gain = mean_count * responses_by_stimulus.len() as f64 / means.sum::<f64>();
    responses_by_stimulus.par_iter_mut().enumerate().for_each(|(stimulus, trials)| {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(key.fold_in(stimulus).0);
        Zip::from(trials).for_each(|value| {
            *value = Poisson::new(gain * f64::from(*value))
                .map_or(0.0, |distribution| distribution.sample(&mut rng) as f32);
        });
    });
}
