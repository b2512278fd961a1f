//! The sums over stimuli from which a population's Fano factors and correlations are computed.

use itertools::{Itertools, izip};
use ndarray::{Array1, Array2, ArrayView2, Axis, aview1};
use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::blocks::{BlockMoments, is_large_population, list_blocks, split_into_blocks};
use crate::mean_matching::debias_moments;
use crate::missing::{count_present_trials, has_missing_values};
use crate::moments::{Moments, has_positive_moments};
use crate::pairs::{Block, clamp_correlation, compute_scales, get_pair_range};
use crate::serde_f32;

/// [`PopulationSums::from_stimuli`] splits a small population's stimuli into at most this many parallel shards.
pub(crate) const MAX_SHARDS: usize = 8;
/// A large population's stimuli are added in batches of about this many responses, so that a block of sums stays in
/// cache across several stimuli.
pub(crate) const BATCH_VALUE_COUNT: usize = 1 << 21;

/// Sufficient statistics for Fano factors and pairwise correlations, accumulated over stimuli. Shards can be merged.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PopulationSums {
    #[serde(rename = "neurons")]
    pub(super) neuron_count: usize,
    /// Per stimulus.
    #[serde(rename = "trials")]
    pub(super) trial_counts: Vec<usize>,
    /// Per stimulus: the mean of its defined noise correlations.
    #[serde(with = "serde_f32")]
    #[serde(rename = "stimulus_noise")]
    pub(super) stimulus_noise_correlations: Vec<f64>,
    /// `[stimulus, neuron]`, flattened, as are `variance` and `active_counts`.
    #[serde(with = "serde_f32")]
    pub(super) mean: Vec<f64>,
    #[serde(with = "serde_f32")]
    variance: Vec<f64>,
    #[serde(with = "serde_f32")]
    #[serde(rename = "active")]
    pub(super) active_counts: Vec<f64>,
    /// Per pair: r, summed over the stimuli where both neurons vary.
    #[serde(with = "serde_f32")]
    pub(super) correlation_sum: Vec<f64>,
    /// Per pair: the within-stimulus scatter, summed over stimuli.
    #[serde(with = "serde_f32")]
    pub(super) scatter_sum: Vec<f64>,
    /// Per pair: r for the blank stimulus. Empty until a blank is set.
    #[serde(with = "serde_f32")]
    #[serde(rename = "spontaneous")]
    pub(super) spontaneous_correlations: Vec<f64>,
    /// Present only if values are missing. It is not serialized, because a network's responses are complete.
    #[serde(skip)]
    pub(super) missing_value_sums: Option<MissingValueSums>,
}

/// The quantities that the other sums do not determine when values are missing.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct MissingValueSums {
    /// Per pair: the number of stimuli for which its correlation is defined.
    pub(super) stimulus_counts: Vec<u32>,
    /// Per pair: r over all trials of all stimuli.
    pub(super) pooled_correlations: Vec<f64>,
    /// `[stimulus, neuron]`, flattened.
    pub(super) trial_counts: Vec<usize>,
}

impl PopulationSums {
    /// Creates empty sums for `neuron_count` neurons.
    pub fn new(neuron_count: usize) -> Self {
        let create_pair_zeros = || vec![0.0; neuron_count * neuron_count.saturating_sub(1) / 2];
        Self {
            neuron_count,
            correlation_sum: create_pair_zeros(),
            scatter_sum: create_pair_zeros(),
            ..Self::default()
        }
    }

    /// Accumulates `responses_by_stimulus`, each `[trial, neuron]` with NaN for missing values.
    pub fn from_stimuli(responses_by_stimulus: &[ArrayView2<f64>]) -> Self {
        let neuron_count = responses_by_stimulus.first().map_or(0, |trials| trials.ncols());
        let has_missing = responses_by_stimulus.par_iter().copied().any(has_missing_values);
        // A large population has a single shard to bound memory, and is parallelized over blocks instead.
        let max_stimulus_size =
            responses_by_stimulus.iter().map(|trials| trials.len()).max().unwrap_or(0).max(1);
        let (shard_count, batch_size) = if is_large_population(neuron_count) {
            (1, (BATCH_VALUE_COUNT / max_stimulus_size).max(1))
        } else {
            (MAX_SHARDS, 1)
        };
        let sum_shard = |shard: &[ArrayView2<f64>]| {
            let mut population = Self::new(neuron_count);
            population.reserve_stimuli(shard.len());
            let mut defined_counts = vec![0; if has_missing { population.scatter_sum.len() } else { 0 }];
            shard.chunks(batch_size).for_each(|batch| population.add_batch(batch, &mut defined_counts));
            (population, defined_counts)
        };
        let shards: Vec<_> = responses_by_stimulus
            .par_chunks(responses_by_stimulus.len().div_ceil(shard_count).max(1))
            .map(sum_shard)
            .collect();
        let merged = shards.into_iter().reduce(|(mut population, mut defined_counts), other| {
            population.reserve_stimuli(responses_by_stimulus.len());
            population.merge(other.0);
            add_elementwise(&mut defined_counts, other.1);
            (population, defined_counts)
        });
        let (population, defined_counts) = merged.unwrap_or_default();
        let concatenated_trials =
            has_missing.then(|| ndarray::concatenate(Axis(0), responses_by_stimulus).ok()).flatten();
        let missing_value_sums = concatenated_trials.map(|all_trials| MissingValueSums {
            trial_counts: responses_by_stimulus.iter().copied().flat_map(count_present_trials).collect(),
            stimulus_counts: defined_counts,
            pooled_correlations: BlockMoments::from_responses(all_trials).scatter.into_correlations(),
        });
        Self { missing_value_sums, ..population }
    }

    /// Reserves exact capacity for `stimulus_count` stimuli, because amortized growth could double the memory.
    fn reserve_stimuli(&mut self, stimulus_count: usize) {
        for values in [&mut self.mean, &mut self.variance, &mut self.active_counts] {
            values.reserve_exact(stimulus_count * self.neuron_count - values.len());
        }
    }

    /// Adds a batch. `defined_counts`, unless empty, counts the stimuli for which each pair's correlation is defined.
    fn add_batch(&mut self, responses_by_stimulus: &[ArrayView2<f64>], defined_counts: &mut [u32]) {
        let moments: Vec<_> = responses_by_stimulus
            .par_iter()
            .map(|trials| BlockMoments::from_responses(trials.to_owned()))
            .collect();
        let scales =
            moments.iter().map(|moments| compute_scales(moments.scatter.diagonal.view())).collect_vec();
        let blocks = izip!(
            list_blocks(self.neuron_count),
            split_into_blocks(&mut self.correlation_sum, self.neuron_count),
            split_into_blocks(&mut self.scatter_sum, self.neuron_count),
            split_into_blocks(defined_counts, self.neuron_count),
        );
        let block_sums_and_counts = blocks.collect_vec().into_par_iter().map(
            |(rows, correlation_sum, scatter_sum, defined_counts)| {
                let add_stimulus = |(moments, scales): (&BlockMoments, &Vec<f64>)| {
                    let block = &moments.scatter.compute_block(rows.clone());
                    if !defined_counts.is_empty() {
                        add_elementwise(
                            defined_counts,
                            block.compute_correlations(scales).iter().map(|r| u32::from(!r.is_nan())),
                        );
                    }
                    Arch::new().dispatch(AddPairsKernel { correlation_sum, scatter_sum, block, scales })
                };
                moments.iter().zip(&scales).map(add_stimulus).collect_vec()
            },
        );
        let block_sums_and_counts: Vec<_> = block_sums_and_counts.collect();
        for (index, moments) in moments.iter().enumerate() {
            let sum_and_count =
                [0, 1].map(|term| block_sums_and_counts.iter().map(|block| block[index][term]).sum());
            self.push_stimulus(
                moments.trial_count,
                sum_and_count,
                [&moments.mean, &moments.compute_variance(), &moments.active_counts],
            );
        }
    }

    /// Appends one stimulus, whose `moments` must have no missing values.
    pub fn add_stimulus(&mut self, moments: &Moments) {
        let sum_and_count = Arch::new().dispatch(AddPairsKernel {
            correlation_sum: &mut self.correlation_sum,
            scatter_sum: &mut self.scatter_sum,
            block: &moments.as_block(),
            scales: &compute_scales(moments.scatter.diag()),
        });
        self.push_stimulus(
            moments.trial_count,
            sum_and_count,
            [&moments.mean, &moments.compute_variance(), &moments.active_counts],
        );
    }

    fn push_stimulus(
        &mut self,
        trial_count: usize,
        [sum, count]: [f64; 2],
        [mean, variance, active_counts]: [&Array1<f64>; 3],
    ) {
        self.trial_counts.push(trial_count);
        self.stimulus_noise_correlations.push(sum / count);
        self.mean.extend(mean);
        self.variance.extend(variance);
        self.active_counts.extend(active_counts);
    }

    /// Like [`Self::set_blank`], from the blank's `responses[trial, neuron]`. Returns each neuron's mean and variance.
    pub(crate) fn set_blank_responses(&mut self, responses: ArrayView2<f64>) -> Vec<(f64, f64)> {
        let moments = BlockMoments::from_responses(responses.to_owned());
        let neuron_moments = moments.mean.iter().copied().zip(moments.compute_variance()).collect();
        self.spontaneous_correlations = moments.scatter.into_correlations();
        neuron_moments
    }

    /// Frees the per-pair sums, which dominate a large population's memory. Correlations are undefined afterwards.
    pub(crate) fn discard_pair_sums(&mut self) {
        (self.correlation_sum, self.scatter_sum, self.spontaneous_correlations) = Default::default();
        if let Some(sums) = &mut self.missing_value_sums {
            (sums.stimulus_counts, sums.pooled_correlations) = Default::default();
        }
    }

    /// Sets the spontaneous correlations from the `moments` of the blank stimulus.
    pub fn set_blank(&mut self, moments: &Moments) {
        self.spontaneous_correlations = moments.compute_correlations();
    }

    /// Appends the stimuli of `other`, which must have the same neurons.
    pub fn merge(&mut self, other: Self) {
        self.trial_counts.extend(other.trial_counts);
        self.stimulus_noise_correlations.extend(other.stimulus_noise_correlations);
        self.mean.extend(other.mean);
        self.variance.extend(other.variance);
        self.active_counts.extend(other.active_counts);
        add_elementwise(&mut self.correlation_sum, other.correlation_sum);
        add_elementwise(&mut self.scatter_sum, other.scatter_sum);
        if self.spontaneous_correlations.is_empty() {
            self.spontaneous_correlations = other.spontaneous_correlations;
        }
    }

    /// Returns the mean responses, `[stimulus, neuron]`.
    pub fn to_mean_matrix(&self) -> Array2<f64> {
        self.reshape_by_stimulus(&self.mean)
    }

    /// Returns the variances over trials, `[stimulus, neuron]`.
    pub fn to_variance_matrix(&self) -> Array2<f64> {
        self.reshape_by_stimulus(&self.variance)
    }

    /// Returns, per stimulus, the (mean, variance) of each neuron for which both are positive.
    pub fn list_positive_moments(&self) -> Vec<Vec<(f64, f64)>> {
        (0..self.trial_counts.len())
            .map(|stimulus| self.iter_moments(stimulus..stimulus + 1).filter(has_positive_moments).collect())
            .collect()
    }

    /// Like [`Self::list_positive_moments`], with variances corrected for small-sample bias, as input to
    /// [`compute_mean_matched_fano`](crate::compute_mean_matched_fano). Entries with under five trials are excluded.
    pub fn list_debiased_moments(&self) -> Vec<Vec<(f64, f64)>> {
        let correct_bias = |flat_index: usize| {
            let trial_count = self
                .missing_value_sums
                .as_ref()
                .map_or(self.trial_counts[flat_index / self.neuron_count], |sums| {
                    sums.trial_counts[flat_index]
                });
            debias_moments((self.mean[flat_index], self.variance[flat_index]), trial_count)
        };
        (0..self.trial_counts.len())
            .map(|stimulus| {
                (stimulus * self.neuron_count..(stimulus + 1) * self.neuron_count)
                    .filter_map(correct_bias)
                    .collect()
            })
            .collect()
    }

    /// Returns the number of trials of each stimulus.
    pub fn trial_counts(&self) -> &[usize] {
        &self.trial_counts
    }

    /// Returns the noise covariance of `neuron_indices`, pooled over stimuli. The indices must be in ascending order.
    pub(crate) fn select_noise_covariance(&self, neuron_indices: &[usize]) -> Array2<f64> {
        let mut covariance =
            Array2::from_diag(&self.compute_noise_variances().select(Axis(0), neuron_indices));
        let degrees_of_freedom = self.count_degrees_of_freedom();
        for (row, &i) in neuron_indices.iter().enumerate() {
            let row_scatters =
                self.scatter_sum.get(get_pair_range(self.neuron_count, &(i..i + 1))).unwrap_or_default();
            for (column, &j) in neuron_indices.iter().enumerate().skip(row + 1) {
                let value =
                    row_scatters.get(j - i - 1).map_or(f64::NAN, |scatter| scatter / degrees_of_freedom);
                (covariance[[row, column]], covariance[[column, row]]) = (value, value);
            }
        }
        covariance
    }

    /// Returns each neuron's variance over trials, pooled over stimuli.
    pub(crate) fn compute_noise_variances(&self) -> Array1<f64> {
        self.sum_within_stimulus_squares() / self.count_degrees_of_freedom()
    }

    pub(crate) fn count_degrees_of_freedom(&self) -> f64 {
        (self.trial_counts.iter().sum::<usize>() - self.trial_counts.len()) as f64
    }

    /// Returns each neuron's within-stimulus sum of squares.
    pub(super) fn sum_within_stimulus_squares(&self) -> Array1<f64> {
        Array1::from_iter(self.trial_counts.iter().map(|&trial_count| trial_count as f64 - 1.0))
            .dot(&self.to_variance_matrix())
    }

    /// Yields the (mean, variance) of every neuron, for each stimulus in `stimulus_range`.
    pub(super) fn iter_moments(
        &self,
        stimulus_range: std::ops::Range<usize>,
    ) -> impl ExactSizeIterator<Item = (f64, f64)> {
        (stimulus_range.start * self.neuron_count..stimulus_range.end * self.neuron_count)
            .map(|flat_index| (self.mean[flat_index], self.variance[flat_index]))
    }

    fn reshape_by_stimulus(&self, values: &[f64]) -> Array2<f64> {
        Array2::from_shape_fn((self.trial_counts.len(), self.neuron_count), |(stimulus, i)| {
            values[stimulus * self.neuron_count + i]
        })
    }
}

/// Adds one block of a stimulus's scatter matrix to that block's sums. It implements [`WithSimd`] because a closure
/// would not be compiled for the widest instruction set.
struct AddPairsKernel<'a, 'b> {
    correlation_sum: &'a mut [f64],
    scatter_sum: &'a mut [f64],
    block: &'a Block<'b>,
    scales: &'a [f64],
}

impl WithSimd for AddPairsKernel<'_, '_> {
    /// The sum and the count of the block's defined correlations.
    type Output = [f64; 2];

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) -> [f64; 2] {
        let nan_to_zero = |value: f64| if value.is_nan() { 0.0 } else { value };
        let (scales, mut offset) = (self.scales, 0);
        // One accumulator per column avoids a loop-carried dependency, so the loop can be vectorized.
        let (mut column_sums, mut column_counts) = (vec![0.0; scales.len()], vec![0.0; scales.len()]);
        for (i, row) in self.block.iter_rows() {
            let sums = izip!(&mut self.correlation_sum[offset..], &mut self.scatter_sum[offset..]);
            let columns = izip!(&scales[i + 1..], &mut column_sums[i + 1..], &mut column_counts[i + 1..]);
            for (&scatter, (correlation_sum, scatter_sum), (scale, column_sum, column_count)) in
                izip!(row, sums, columns)
            {
                let r = clamp_correlation(scatter * scales[i] * scale);
                *correlation_sum += nan_to_zero(r);
                *scatter_sum += nan_to_zero(scatter);
                *column_sum += nan_to_zero(r);
                *column_count += if r.is_nan() { 0.0 } else { 1.0 };
            }
            offset += row.len();
        }
        [aview1(&column_sums).sum(), aview1(&column_counts).sum()]
    }
}

fn add_elementwise<T: std::ops::AddAssign>(sums: &mut [T], terms: impl IntoIterator<Item = T>) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::population::PairMean;
    use ndarray::{Array3, ArrayView3, array, s};

    fn sum_stimuli(responses: ArrayView3<f64>) -> PopulationSums {
        let mut population = PopulationSums::new(responses.dim().2);
        responses.outer_iter().for_each(|trials| population.add_stimulus(&Moments::from_responses(trials)));
        population
    }

    fn create_responses() -> Array3<f64> {
        Array3::from_shape_fn((5, 30, 4), |(stimulus, trial, i)| {
            (((stimulus * 131 + trial * 17 + i * 7) as f64).powi(2).sin() + (stimulus * (i + 1) % 3) as f64)
                .max(0.0)
        })
    }

    fn is_close(a: &[f64], b: &[f64]) -> bool {
        a.len() == b.len() && a.iter().zip(b).all(|(a, b)| (a - b).abs() < 1e-12)
    }

    #[test]
    fn identical_linear_responses_match_closed_form_statistics() {
        let summary = sum_stimuli(array![[[1.0, 1.0], [2.0, 2.0], [3.0, 3.0]]].view()).summarize();
        assert!(is_close(&[summary.fano.value.unwrap(), summary.cv2.value.unwrap()], &[0.5, 0.25]));
        assert!(is_close(&[summary.noise_corr.value.unwrap()], &[1.0]));
        assert_eq!(summary.nonzero_activity, Some(2.0));
        assert_eq!(summary.signal_corr, PairMean { value: None, pair_count: 0, excluded_count: 1 });
    }

    #[test]
    fn noise_correlation_averages_over_stimuli_where_both_neurons_vary() {
        let responses = array![
            [[1.0, 3.0, 0.1], [2.0, 2.0, 0.1], [3.0, 1.0, 0.1]],
            [[1.0, 0.0, 0.1], [2.0, 0.0, 0.1], [3.0, 0.0, 0.1]],
        ];
        let summary = sum_stimuli(responses.view()).summarize();
        assert!(is_close(&[summary.noise_corr.value.unwrap()], &[-1.0]));
        assert_eq!((summary.noise_corr.pair_count, summary.noise_corr.excluded_count), (1, 2));
        assert_eq!((summary.fano.neuron_stimulus_count, summary.fano.excluded_count), (3, 3));
        assert_eq!(summary.pooled_corr.excluded_count, 2);
    }

    #[test]
    fn without_noise_only_signal_statistics_are_defined() {
        let responses = Array3::from_shape_fn((4, 9, 2), |(stimulus, _, i)| 0.1 * (stimulus + i) as f64);
        let summary = sum_stimuli(responses.view()).summarize();
        assert_eq!((summary.fano.value, summary.noise_corr.value), (None, None));
        assert!(is_close(
            &[summary.signal_corr.value.unwrap(), summary.pooled_corr.value.unwrap()],
            &[1.0; 2]
        ));
    }

    #[test]
    fn pooled_correlation_equals_that_of_concatenated_trials() {
        let responses = create_responses();
        let concatenated_trials = Moments::from_responses(responses.to_shape((150, 4)).unwrap().view());
        assert!(is_close(
            &sum_stimuli(responses.view()).compute_pair_correlations().pooled,
            &concatenated_trials.compute_correlations()
        ));
    }

    #[test]
    fn merged_shards_equal_a_single_pass() {
        let responses = create_responses();
        let mut merged = sum_stimuli(responses.slice(s![..2, .., ..]));
        merged.merge(sum_stimuli(responses.slice(s![2.., .., ..])));
        let (merged, expected) =
            (merged.compute_pair_correlations(), sum_stimuli(responses.view()).compute_pair_correlations());
        assert!(is_close(&merged.noise, &expected.noise));
        assert!(is_close(&merged.signal, &expected.signal));
        assert!(is_close(&merged.pooled, &expected.pooled));
    }
}
