//! Sums over test images, from which accuracy and d' are computed.

use mcctl_stats::AccuracyCounter;

use crate::kernels::sum_by;

/// Every decoder's sums over a set of test images. The default is the empty set.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scores {
    pub(crate) decoder_scores: Vec<DecoderScores>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct DecoderScores {
    pub accuracy: AccuracyCounter,
    /// Per calibrated class: the moments of its predicted probability in trials of that class, and in the others.
    pub probability_moments: Vec<[ScalarMoments; 2]>,
}

impl Scores {
    /// Adds the images of `other`, scored by the same decoders. The rounding of d' depends on the merge order.
    pub fn merge(&mut self, other: Self) {
        if self.decoder_scores.is_empty() {
            *self = other;
            return;
        }
        for (sums, other_sums) in self.decoder_scores.iter_mut().zip(other.decoder_scores) {
            sums.accuracy += other_sums.accuracy;
            let moments = sums.probability_moments.iter_mut().flatten();
            moments
                .zip(other_sums.probability_moments.into_iter().flatten())
                .for_each(|(sum, term)| sum.merge(term));
        }
    }
}

impl DecoderScores {
    /// Yields d' for each class where it is defined.
    pub fn iter_d_primes(&self) -> impl Iterator<Item = f64> {
        self.probability_moments.iter().filter_map(|[positive, negative]| {
            let variance = (positive.compute_variance()? + negative.compute_variance()?) / 2.0;
            (variance > 0.0).then(|| (positive.mean - negative.mean).abs() / variance.sqrt())
        })
    }
}

/// The moments of one variable.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct ScalarMoments {
    pub count: f64,
    pub mean: f64,
    /// Summed squares of deviations from the mean.
    pub scatter: f64,
}

impl ScalarMoments {
    #[inline(always)]
    pub fn from_values(values: &[f32]) -> Self {
        // Subtracting the first value makes a constant exactly 0; subtracting its rounded mean would not.
        let Some(&first) = values.first() else { return Self::default() };
        let count = values.len() as f64;
        let mean = f64::from(first) + sum_by(values, |value| value - first) / count;
        let rounded_mean = mean as f32;
        Self { count, mean, scatter: sum_by(values, |value| (value - rounded_mean) * (value - rounded_mean)) }
    }

    pub fn merge(&mut self, other: Self) {
        if other.count > 0.0 {
            let (other_fraction, mean_difference) =
                (other.count / (self.count + other.count), other.mean - self.mean);
            self.scatter += other.scatter + self.count * other_fraction * mean_difference * mean_difference;
            self.mean += other_fraction * mean_difference;
            self.count += other.count;
        }
    }

    fn compute_variance(self) -> Option<f64> {
        (self.count > 1.0).then(|| self.scatter / (self.count - 1.0))
    }
}
