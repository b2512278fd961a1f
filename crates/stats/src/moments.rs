//! The first and second moments of a population's responses to one stimulus.
use mcctl_algebra::{compute_gram, multiply_matrices, select_submatrix};
use mcctl_random::RngKey;
use ndarray::{Array1, Array2, ArrayView2, ArrayViewMut2, Axis, Zip, aview1};

use crate::missing::{CenteredResponses, PairSums, extrapolate_diagonal};
use crate::pairs::{Block, compute_scales};

/// A neuron is included in multivariate methods if it is non-zero in at least one trial in this many.
const MAX_TRIALS_PER_ACTIVE_TRIAL: f64 = 10.0;

/// First and second moments of a population's responses to one stimulus.
#[derive(Clone, Debug, PartialEq)]
pub struct Moments {
    pub trial_count: usize,
    /// Each neuron's mean response.
    pub mean: Array1<f64>,
    /// Summed products of deviations from the mean, `[neuron, neuron]`, in row-major layout.
    pub scatter: Array2<f64>,
    /// Each neuron's number of non-zero trials.
    pub active_counts: Array1<f64>,
}

impl Moments {
    /// Computes the moments of `responses[trial, neuron]`. NaN marks a missing value, handled by pairwise deletion.
    pub fn from_responses<T: Copy + Into<f64>>(responses: ArrayView2<T>) -> Self {
        Self::from_responses_with(responses.mapv(Into::into), compute_gram)
    }

    /// Like [`Self::from_responses`], with `gram_function` computing the scatter matrix from the deviations.
    pub(crate) fn from_responses_with(
        responses: Array2<f64>,
        gram_function: fn(ArrayView2<f64>) -> Array2<f64>,
    ) -> Self {
        let (trial_count, active_counts) = (responses.nrows(), count_active_trials(responses.view()));
        match CenteredResponses::from_responses(responses) {
            CenteredResponses { mean, deviations, presence_mask: Some(presence_mask) } => {
                Self::from_pairwise_deletion(mean, deviations, presence_mask, active_counts)
            }
            CenteredResponses { mean, deviations, .. } => {
                Self { trial_count, mean, scatter: gram_function(deviations.view()), active_counts }
            }
        }
    }

    /// Uses pairwise deletion: each neuron's moments are over its present trials, and each pair's correlation is over
    /// the trials where both are present. Sums are rescaled to the full trial count. An undefined correlation is NaN.
    fn from_pairwise_deletion(
        mean: Array1<f64>,
        deviations: Array2<f64>,
        presence_mask: Array2<f64>,
        active_counts: Array1<f64>,
    ) -> Self {
        let trial_count = deviations.nrows();
        let (shared_counts, products) = (compute_gram(presence_mask.view()), compute_gram(deviations.view()));
        // Entry (i, j) of `sums` and `sums_of_squares` sums neuron i over the trials where neuron j is present.
        let sums = multiply_matrices(deviations.t(), presence_mask.view());
        let sums_of_squares = multiply_matrices(deviations.pow2().t(), presence_mask.view());
        let [diagonal, active_counts] =
            extrapolate_diagonal(products.diag(), active_counts, shared_counts.diag(), trial_count);
        let scatter = Array2::from_shape_fn(products.dim(), |(i, j)| {
            let pair = PairSums {
                shared_count: shared_counts[[i, j]],
                product_sum: products[[i, j]],
                sums: [sums[[i, j]], sums[[j, i]]],
                sums_of_squares: [sums_of_squares[[i, j]], sums_of_squares[[j, i]]],
            };
            if i == j { diagonal[i] } else { pair.extrapolate_scatter([diagonal[i], diagonal[j]]) }
        });
        Self { trial_count, mean, scatter, active_counts }
    }

    /// Adds the trials of `other`, which must have the same neurons (Chan, Golub and LeVeque's pairwise update).
    pub fn merge(&mut self, other: &Self) {
        if other.trial_count == 0 {
            return;
        }
        let other_fraction = other.trial_count as f64 / (self.trial_count + other.trial_count) as f64;
        let weight = self.trial_count as f64 * other_fraction;
        let mean_difference = &other.mean - &self.mean;
        Zip::indexed(&mut self.scatter)
            .and(&other.scatter)
            .for_each(|(i, j), sum, &term| *sum += term + weight * mean_difference[i] * mean_difference[j]);
        self.mean.scaled_add(other_fraction, &mean_difference);
        self.active_counts += &other.active_counts;
        self.trial_count += other.trial_count;
    }

    /// Returns the population size.
    pub fn neuron_count(&self) -> usize {
        self.mean.len()
    }

    /// Returns each neuron's sample variance, which is 0 with fewer than two trials.
    pub fn compute_variance(&self) -> Array1<f64> {
        &self.scatter.diag() / (self.trial_count.max(2) - 1) as f64
    }

    /// Returns the moments of the neurons at `neuron_indices`.
    pub fn select_neurons(&self, neuron_indices: &[usize]) -> Self {
        Self {
            trial_count: self.trial_count,
            mean: self.mean.select(Axis(0), neuron_indices),
            scatter: select_submatrix(self.scatter.view(), neuron_indices),
            active_counts: self.active_counts.select(Axis(0), neuron_indices),
        }
    }

    /// Returns Pearson's r for the pairs `i < j` in row-major order; NaN where either neuron is constant.
    pub fn compute_correlations(&self) -> Vec<f64> {
        self.as_block().compute_correlations(&compute_scales(self.scatter.diag()))
    }

    pub(crate) fn as_block(&self) -> Block<'_> {
        Block { first_row: 0, values: self.scatter.view().into() }
    }
}

/// Returns each neuron's number of trials that are neither zero nor missing.
pub(crate) fn count_active_trials(responses: ArrayView2<f64>) -> Array1<f64> {
    let mut active_counts = Array1::zeros(responses.ncols());
    for trial in responses.rows() {
        active_counts
            .zip_mut_with(&trial, |count, value| *count += if value.abs() > 0.0 { 1.0 } else { 0.0 });
    }
    active_counts
}

pub(crate) fn is_active(active_count: f64, trial_count: usize) -> bool {
    active_count * MAX_TRIALS_PER_ACTIVE_TRIAL >= trial_count as f64
}

/// Permutes each neuron's trials in `responses[trial, neuron]` independently, which removes noise correlations.
pub fn shuffle_trials<T: Copy>(mut responses: ArrayViewMut2<T>, key: RngKey) {
    let mut trials = Vec::new();
    for (neuron, mut column) in responses.columns_mut().into_iter().enumerate() {
        trials.clear();
        trials.extend(column.iter().copied());
        key.fold_in(neuron).shuffle(&mut trials);
        column.assign(&aview1(&trials));
    }
}

/// Returns whether the Fano factor `variance / mean` has a finite logarithm.
pub(crate) fn has_positive_moments(&(mean, variance): &(f64, f64)) -> bool {
    mean > 0.0 && variance > 0.0
}

#[cfg(test)]
mod tests {
    use super::*;
    use ndarray::{array, s};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn constant_neuron_has_exactly_zero_variance() {
        let responses = Array2::from_shape_fn((1000, 3), |(trial, i)| [0.1f32, 0.0, trial as f32][i]);
        let mut moments = Moments::from_responses(responses.slice(s![..333, ..]));
        moments.merge(&Moments::from_responses(responses.slice(s![333.., ..])));
        assert_eq!(moments.compute_variance().slice(s![..2]), array![0.0, 0.0]);
        assert!(moments.compute_correlations().iter().all(|r| r.is_nan()));
        assert_eq!(moments.active_counts, array![1000.0, 0.0, 999.0]);
    }

    #[test]
    fn correlation_is_invariant_to_a_large_offset() {
        let responses = array![[1.0, 2.0], [2.0, 1.0], [3.0, 4.0], [4.0, 3.0], [5.0, 5.0]];
        let expected = Moments::from_responses(responses.view()).compute_correlations();
        assert!((expected[0] - 0.8).abs() < 1e-15);
        assert_eq!(Moments::from_responses((responses + 1e8).view()).compute_correlations(), expected);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn merging_blocks_equals_one_pass(values in prop::collection::vec(-9.0..9.0f64, 60), split_index in 0..=20usize) {
            let responses = Array2::from_shape_vec((20, 3), values).unwrap();
            let expected = Moments::from_responses(responses.view());
            let mut merged = Moments::from_responses(responses.slice(s![..split_index, ..]));
            merged.merge(&Moments::from_responses(responses.slice(s![split_index.., ..])));
            prop_assert_eq!(merged.trial_count, 20);
            prop_assert!((&merged.mean - &expected.mean).iter().all(|error| error.abs() < 1e-12));
            prop_assert!((&merged.scatter - &expected.scatter).iter().all(|error| error.abs() < 1e-10));
        }
    }
}
