//! Samples of one quantity over replicates. Arithmetic on samples is paired by seed, fold and stimulus.

use std::collections::BTreeMap;

use itertools::Itertools;
use mcctl_stats::{Bounds, Estimate, fit_line};
use serde::Serialize;

/// A seed and a fold.
pub type Replicate = (u64, usize);

/// The value of a quantity in one trained network.
#[derive(Clone, Debug)]
pub struct Observation {
    pub value: f64,
    /// The value for each stimulus, NaN where undefined. Empty if the quantity is not computed per stimulus.
    pub stimulus_values: Vec<f64>,
}

/// One [`Observation`] for each replicate in which the quantity is defined.
#[derive(Clone, Debug, Default)]
pub struct Sample {
    observations: BTreeMap<Replicate, Observation>,
    /// The range of the quantity, to which its intervals are truncated.
    bounds: Bounds,
}

/// The dimension over which a sample's standard deviation is computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ReplicateAxis {
    Seeds,
    Folds,
    Stimuli,
}

/// A sample's mean, standard deviation and size.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SampleSummary {
    pub estimate: Estimate,
    /// `None` for a single value.
    pub replicate_axis: Option<ReplicateAxis>,
    pub bounds: Bounds,
}

impl SampleSummary {
    /// Returns the 95% confidence interval, or `None` for a single value or tied values.
    pub fn compute_interval(&self) -> Option<[f64; 2]> {
        self.estimate.compute_interval(self.bounds)
    }
}

impl ReplicateAxis {
    /// Returns the serialized name.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Seeds => "seeds",
            Self::Folds => "folds",
            Self::Stimuli => "stimuli",
        }
    }
}

impl From<f64> for Observation {
    fn from(value: f64) -> Self {
        Self { value, stimulus_values: Vec::new() }
    }
}

/// Drops non-finite observations.
impl FromIterator<(Replicate, Observation)> for Sample {
    fn from_iter<I: IntoIterator<Item = (Replicate, Observation)>>(observations: I) -> Self {
        let observations =
            observations.into_iter().filter(|(_, observation)| observation.value.is_finite()).collect();
        Self { observations, bounds: Bounds::UNBOUNDED }
    }
}

impl Sample {
    /// Sets the range to which intervals are truncated.
    pub fn with_bounds(self, bounds: Bounds) -> Self {
        Self { bounds, ..self }
    }

    /// Applies `function` to the values of `samples`, in each replicate that all of them have. The result is unbounded.
    pub fn combine(samples: &[Self], function: impl Fn(&[f64]) -> f64) -> Self {
        let combine_replicate = |replicate: &Replicate| {
            let observations: Vec<_> =
                samples.iter().map(|sample| sample.observations.get(replicate)).collect::<Option<_>>()?;
            let stimulus_count = observations
                .iter()
                .map(|observation| observation.stimulus_values.len())
                .all_equal_value()
                .unwrap_or(0);
            let mut values = observations.iter().map(|observation| observation.value).collect_vec();
            let value = function(&values);
            let combine_stimulus = |stimulus_index: usize| {
                values
                    .iter_mut()
                    .zip(&observations)
                    .for_each(|(value, observation)| *value = observation.stimulus_values[stimulus_index]);
                if values.iter().all(|value| value.is_finite()) { function(&values) } else { f64::NAN }
            };
            Some((
                *replicate,
                Observation { value, stimulus_values: (0..stimulus_count).map(combine_stimulus).collect() },
            ))
        };
        samples
            .iter()
            .take(1)
            .flat_map(|first_sample| first_sample.observations.keys())
            .filter_map(combine_replicate)
            .collect()
    }

    /// Returns the mean of `samples` in each replicate.
    pub fn compute_elementwise_mean(samples: impl IntoIterator<Item = Self>) -> Self {
        Self::aggregate(samples, compute_mean)
    }

    /// Returns the maximum of `samples` in each replicate.
    pub fn compute_elementwise_max(samples: impl IntoIterator<Item = Self>) -> Self {
        Self::aggregate(samples, |values| values.iter().copied().fold(f64::NAN, f64::max))
    }

    /// Combines samples of one statistic with a `function` that stays within that statistic's bounds.
    fn aggregate(samples: impl IntoIterator<Item = Self>, function: fn(&[f64]) -> f64) -> Self {
        let samples = samples.into_iter().collect_vec();
        let bounds = samples.first().map(|sample| sample.bounds).unwrap_or_default();
        Self::combine(&samples, function).with_bounds(bounds)
    }

    /// Returns the least-squares slope in each replicate. The result is empty for fewer than two `points`.
    pub fn fit_slope(points: impl IntoIterator<Item = (f64, Self)>) -> Self {
        let (xs, samples): (Vec<_>, Vec<_>) = points.into_iter().unzip();
        Self::combine(&samples, |ys| fit_line(xs.iter().copied().zip(ys.iter().copied())).1)
    }

    /// Applies `function` to every value. The result is unbounded.
    pub fn map(self, function: impl Fn(f64) -> f64) -> Self {
        Self::combine(&[self], |values| function(values[0]))
    }

    /// Returns the paired difference `self - other`.
    pub fn subtract(self, other: Self) -> Self {
        let bounds = self.bounds.subtract(other.bounds);
        Self::combine(&[self, other], |values| values[0] - values[1]).with_bounds(bounds)
    }

    /// Returns `self / other - 1`. Both must be non-negative.
    pub fn compute_relative_change(self, other: Self) -> Self {
        Self::combine(&[self, other], |values| values[0] / values[1] - 1.0)
            .with_bounds(Bounds::new(-1.0, f64::INFINITY))
    }

    /// Iterates in order of seed, then fold.
    pub fn iter_values(&self) -> impl Iterator<Item = (Replicate, f64)> {
        self.observations.iter().map(|(&replicate, observation)| (replicate, observation.value))
    }

    /// Returns the mean of [`Self::summarize`].
    pub fn compute_mean(&self) -> Option<f64> {
        Some(self.summarize()?.estimate.mean)
    }

    /// Summarizes over seeds (each the mean of its folds) if there are several, else over folds, else over stimuli.
    /// Returns `None` for an empty sample.
    pub fn summarize(&self) -> Option<SampleSummary> {
        let values_by_seed = self.iter_values().chunk_by(|&((seed, _), _)| seed);
        let seed_means = values_by_seed
            .into_iter()
            .map(|(_, fold_values)| compute_mean(&fold_values.map(|entry| entry.1).collect_vec()));
        let seed_estimate = Estimate::from_values(seed_means)?;
        let fold_estimate = Estimate::from_values(self.iter_values().map(|entry| entry.1))?;
        let estimate_over_stimuli = || {
            let stimulus_estimate =
                Estimate::from_values(self.observations.values().next()?.stimulus_values.iter().copied())?;
            // Report the same mean as the CSV tables, which can differ from the mean over stimuli.
            Some(Estimate { mean: fold_estimate.mean, ..stimulus_estimate }).filter(|estimate| estimate.n > 1)
        };
        let (estimate, replicate_axis) = match (seed_estimate.n, fold_estimate.n) {
            (2.., _) => (seed_estimate, Some(ReplicateAxis::Seeds)),
            (_, 2..) => (fold_estimate, Some(ReplicateAxis::Folds)),
            _ => estimate_over_stimuli().map_or((fold_estimate, None), |stimulus_estimate| {
                (stimulus_estimate, Some(ReplicateAxis::Stimuli))
            }),
        };
        Some(SampleSummary { estimate, replicate_axis, bounds: self.bounds })
    }
}

/// Returns the arithmetic mean, or NaN if `values` is empty.
pub fn compute_mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_sample(values: &[(u64, usize, f64)]) -> Sample {
        let create_observation =
            |value: f64| Observation { value, stimulus_values: vec![value - 1.0, f64::NAN, value + 3.0] };
        values.iter().map(|&(seed, fold, value)| ((seed, fold), create_observation(value))).collect()
    }

    fn summarize_sample(sample: Sample) -> (Option<ReplicateAxis>, usize, f64) {
        let SampleSummary { estimate, replicate_axis, .. } = sample.summarize().unwrap();
        (replicate_axis, estimate.n, estimate.mean)
    }

    #[test]
    fn replicate_axis_prefers_seeds_then_folds_then_stimuli() {
        assert_eq!(
            summarize_sample(create_sample(&[(0, 0, 1.0), (0, 1, 3.0), (7, 0, 6.0)])),
            (Some(ReplicateAxis::Seeds), 2, 4.0)
        );
        assert_eq!(
            summarize_sample(create_sample(&[(0, 0, 1.0), (0, 1, 3.0)])),
            (Some(ReplicateAxis::Folds), 2, 2.0)
        );
        assert_eq!(
            summarize_sample(create_sample(&[(0, 0, 1.0), (0, 1, f64::NAN)])),
            (Some(ReplicateAxis::Stimuli), 2, 1.0)
        );
        assert_eq!(summarize_sample(Sample::from_iter([((0, 0), 5.0.into())])), (None, 1, 5.0));
        assert_eq!(create_sample(&[]).summarize(), None);
    }

    #[test]
    fn subtraction_is_paired_by_replicate_and_stimulus() {
        let difference =
            create_sample(&[(0, 0, 1.0), (0, 1, 30.0)]).subtract(create_sample(&[(0, 1, 28.0), (0, 2, 9.0)]));
        let estimate = Estimate { n: 2, mean: 2.0, sd: Some(0.0) };
        let expected = SampleSummary {
            estimate,
            replicate_axis: Some(ReplicateAxis::Stimuli),
            bounds: Bounds::UNBOUNDED,
        };
        assert_eq!(difference.summarize(), Some(expected));
    }

    #[test]
    fn arithmetic_propagates_bounds_to_the_interval() {
        let create_fractions =
            |first, second| create_sample(&[(0, 0, first), (0, 1, second)]).with_bounds(Bounds::FRACTION);
        let compute_sample_interval =
            |sample: Sample| sample.summarize().unwrap().compute_interval().unwrap();
        let (wide_sample, narrow_sample) = (create_fractions(0.1, 0.9), create_fractions(0.5, 0.6));
        assert_eq!(
            compute_sample_interval(Sample::compute_elementwise_mean([
                wide_sample.clone(),
                narrow_sample.clone()
            ])),
            [0.0, 1.0]
        );
        assert_eq!(
            compute_sample_interval(Sample::compute_elementwise_max([
                wide_sample.clone(),
                narrow_sample.clone()
            ])),
            [0.0, 1.0]
        );
        assert_eq!(compute_sample_interval(wide_sample.clone().subtract(narrow_sample.clone())), [-1.0, 1.0]);
        assert_eq!(compute_sample_interval(wide_sample.compute_relative_change(narrow_sample))[0], -1.0);
    }

    #[test]
    fn fit_slope_requires_two_points() {
        let create_point = |x: f64| (x, create_sample(&[(0, 0, 3.0 * x)]));
        assert_eq!(
            Sample::fit_slope([create_point(1.0), create_point(2.0), create_point(6.0)]).compute_mean(),
            Some(3.0)
        );
        assert_eq!(Sample::fit_slope([create_point(1.0)]).compute_mean(), None);
    }
}
