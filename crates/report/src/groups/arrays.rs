//! Statistics that require a measurement's per-neuron and per-pair arrays. The arrays are large, so a group loads
//! them for one condition only, and retains those of one replicate.

use itertools::Itertools;
use mcctl_results::{MeasuredValue, SweepResults};
use mcctl_stats::{Bounds, LayerSummary, LayerSums, PairCorrelations, compute_correlation};

use super::sample::{Observation, Replicate, Sample, compute_mean};

/// Pairs whose tuning correlation exceeds this threshold are classified as similarly tuned.
pub const SIMILAR_TUNING_THRESHOLD: f64 = 0.4;

/// The name and getter of one kind of pairwise correlation.
pub type PairMeasure = (&'static str, fn(&PairCorrelations) -> &[f64]);

/// The correlations that measure tuning similarity.
pub const TUNING_MEASURES: [PairMeasure; 2] =
    [("pooled", |pairs| &pairs.pooled), ("signal", |pairs| &pairs.signal)];
/// The correlations that measure shared trial-to-trial fluctuation.
pub const FLUCTUATION_MEASURES: [PairMeasure; 2] =
    [("noise", |pairs| &pairs.noise), ("spontaneous", |pairs| &pairs.spontaneous)];

/// The array statistics of a group's baseline condition, at its last measured epoch.
#[derive(Default)]
pub struct ArrayStatistics {
    pub epoch: u32,
    /// The first replicate whose arrays could be loaded, and its layers.
    pub first_replicate: Option<(Replicate, Vec<LayerArrays>)>,
    last_layer_statistics: Vec<(Replicate, LastLayerStatistics)>,
}

/// One population's sums, and the pairwise correlations computed from them.
pub struct LayerArrays {
    pub sums: LayerSums,
    pub pairs: PairCorrelations,
}

struct LastLayerStatistics {
    mean_variance_correlation: Observation,
    /// Indexed by [`TUNING_MEASURES`], then by [`FLUCTUATION_MEASURES`].
    relations: [[TuningRelation; 2]; 2],
}

/// How a fluctuation correlation depends on a tuning correlation, over pairs. Undefined values are NaN.
pub struct TuningRelation {
    /// Pearson's r over pairs.
    pub correlation: f64,
    /// The mean over the pairs above [`SIMILAR_TUNING_THRESHOLD`].
    pub similar_mean: f64,
    /// The mean over the other pairs.
    pub dissimilar_mean: f64,
}

impl ArrayStatistics {
    /// Loads the arrays of each replicate's measurement at `epoch`, skipping those that are unreadable.
    pub fn load<'a>(
        results: &SweepResults,
        epoch: u32,
        measurements: impl Iterator<Item = (Replicate, &'a MeasuredValue<Vec<LayerSummary>>)>,
    ) -> Self {
        let mut statistics = Self { epoch, ..Self::default() };
        for (replicate, measurement) in measurements {
            // `SweepResults::check_array_errors` reports the error.
            let Ok(mut layers) = results.load_layer_sums(measurement) else { continue };
            if statistics.first_replicate.is_some() {
                layers.drain(..layers.len().saturating_sub(1));
            }
            let layers = layers.into_iter().map(LayerArrays::new).collect_vec();
            statistics.last_layer_statistics.extend(
                layers.last().map(|last_layer| (replicate, LastLayerStatistics::compute(last_layer))),
            );
            statistics.first_replicate.get_or_insert((replicate, layers));
        }
        statistics
    }

    /// Returns the correlation of log variance with log mean, over the last layer's neuron-stimulus combinations.
    pub fn sample_mean_variance_correlation(&self) -> Sample {
        let observations = self
            .last_layer_statistics
            .iter()
            .map(|(replicate, layer)| (*replicate, layer.mean_variance_correlation.clone()));
        Sample::from_iter(observations).with_bounds(Bounds::CORRELATION)
    }

    /// Applies `get_value` to each replicate's last layer. The indices are into [`TUNING_MEASURES`] and
    /// [`FLUCTUATION_MEASURES`].
    pub fn sample_relation(
        &self,
        tuning_index: usize,
        fluctuation_index: usize,
        get_value: fn(&TuningRelation) -> f64,
    ) -> Sample {
        let read_observation =
            |layer: &LastLayerStatistics| get_value(&layer.relations[tuning_index][fluctuation_index]).into();
        let observations =
            self.last_layer_statistics.iter().map(|(replicate, layer)| (*replicate, read_observation(layer)));
        Sample::from_iter(observations).with_bounds(Bounds::CORRELATION)
    }
}

impl LayerArrays {
    /// Computes the correlations of every pair.
    pub fn new(sums: LayerSums) -> Self {
        Self { pairs: sums.population.compute_pair_correlations(), sums }
    }
}

impl LastLayerStatistics {
    fn compute(arrays: &LayerArrays) -> Self {
        let mut log_moments_by_stimulus = arrays.sums.population.list_positive_moments();
        log_moments_by_stimulus
            .iter_mut()
            .flatten()
            .for_each(|moments| *moments = (moments.0.ln(), moments.1.ln()));
        let compute_relation = |tuning_measure: PairMeasure, fluctuation_measure| {
            TuningRelation::compute(&list_defined_pairs(arrays, tuning_measure, fluctuation_measure))
        };
        Self {
            mean_variance_correlation: Observation {
                value: compute_correlation(log_moments_by_stimulus.iter().flatten().copied()),
                stimulus_values: log_moments_by_stimulus
                    .iter()
                    .map(|log_moments| compute_correlation(log_moments.iter().copied()))
                    .collect(),
            },
            relations: TUNING_MEASURES.map(|tuning_measure| {
                FLUCTUATION_MEASURES
                    .map(|fluctuation_measure| compute_relation(tuning_measure, fluctuation_measure))
            }),
        }
    }
}

impl TuningRelation {
    fn compute(pairs: &[(f64, f64)]) -> Self {
        let average_pairs = |is_similar: bool| {
            compute_mean(
                &pairs
                    .iter()
                    .filter(|pair| (pair.0 > SIMILAR_TUNING_THRESHOLD) == is_similar)
                    .map(|pair| pair.1)
                    .collect_vec(),
            )
        };
        Self {
            correlation: compute_correlation(pairs.iter().copied()),
            similar_mean: average_pairs(true),
            dissimilar_mean: average_pairs(false),
        }
    }
}

/// Returns the tuning and fluctuation correlations of each pair for which both are defined. Empty for a single
/// stimulus, whose pooled correlation equals its noise correlation.
pub fn list_defined_pairs(
    arrays: &LayerArrays,
    (_, get_tuning): PairMeasure,
    (_, get_fluctuation): PairMeasure,
) -> Vec<(f64, f64)> {
    if arrays.sums.population.trial_counts().len() < 2 {
        return Vec::new();
    }
    let pairs = get_tuning(&arrays.pairs).iter().copied().zip(get_fluctuation(&arrays.pairs).iter().copied());
    pairs.filter(|(x, y)| x.is_finite() && y.is_finite()).collect()
}
