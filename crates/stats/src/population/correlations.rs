//! The correlations of each pair of neurons, derived from a population's sums.

use std::ops::Range;

use ndarray::{Array1, Axis};

use super::sums::PopulationSums;
use crate::blocks::{BlockMoments, BlockScatter, list_blocks};
use crate::pairs::{clamp_correlation, compute_scales, get_pair_range};

/// Selects one field of [`PairCorrelations`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CorrelationKind {
    Noise,
    Signal,
    Pooled,
    Spontaneous,
}

/// Four kinds of correlation for the pairs `i < j`, in row-major order; NaN where undefined.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PairCorrelations {
    /// Pearson's r over the trials of each stimulus, averaged over the stimuli where both neurons vary.
    pub noise: Vec<f64>,
    /// Pearson's r of the mean responses over stimuli. It needs three stimuli, because with two it is always 1 or -1.
    pub signal: Vec<f64>,
    /// Pearson's r over all trials of all stimuli.
    pub pooled: Vec<f64>,
    /// Pearson's r over the trials of the blank stimulus.
    pub spontaneous: Vec<f64>,
}

type CorrelationBlocks<'a> = Box<dyn Iterator<Item = Vec<f64>> + 'a>;

impl PopulationSums {
    /// Returns the number of unordered pairs of neurons.
    pub fn count_pairs(&self) -> usize {
        get_pair_range(self.neuron_count, &(0..self.neuron_count)).len()
    }

    /// Returns the correlations of every pair.
    pub fn compute_pair_correlations(&self) -> PairCorrelations {
        self.sample_pair_correlations(usize::MAX)
    }

    /// Returns the correlations of every pair if there are at most `max_count`, and otherwise of about `max_count`
    /// evenly spaced pairs.
    pub fn sample_pair_correlations(&self, max_count: usize) -> PairCorrelations {
        let step = self.count_pairs().div_ceil(max_count).max(1);
        let sample_correlation_kind = |kind| self.sample_correlations(kind, step);
        PairCorrelations {
            noise: sample_correlation_kind(CorrelationKind::Noise),
            signal: sample_correlation_kind(CorrelationKind::Signal),
            pooled: sample_correlation_kind(CorrelationKind::Pooled),
            spontaneous: sample_correlation_kind(CorrelationKind::Spontaneous),
        }
    }

    pub(crate) fn sample_correlations(&self, kind: CorrelationKind, step: usize) -> Vec<f64> {
        let mut sample = Vec::with_capacity(self.count_pairs() / step);
        self.iter_correlation_blocks(kind).for_each(|block| sample.extend(block.iter().step_by(step)));
        sample
    }

    /// Yields the correlations of one `kind` in consecutive blocks, which bounds the memory for a large population.
    pub fn iter_correlation_blocks(&self, kind: CorrelationKind) -> CorrelationBlocks<'_> {
        let has_sums = !self.trial_counts.is_empty() && self.scatter_sum.len() == self.count_pairs();
        match (kind, &self.missing_value_sums) {
            (CorrelationKind::Signal, _) if has_sums && self.trial_counts.len() >= 3 => Box::new(
                BlockMoments::from_responses(self.to_mean_matrix()).scatter.into_correlation_blocks(),
            ),
            (CorrelationKind::Noise, Some(sums)) if has_sums => self.map_blocks(|_, pair_range| {
                pair_range
                    .map(|pair| self.correlation_sum[pair] / f64::from(sums.stimulus_counts[pair]))
                    .collect()
            }),
            (CorrelationKind::Noise, None) if has_sums => self.iter_noise_blocks(),
            (CorrelationKind::Pooled, Some(sums)) if has_sums => {
                self.map_blocks(|_, pair_range| sums.pooled_correlations[pair_range].to_vec())
            }
            (CorrelationKind::Pooled, None) if has_sums => self.iter_pooled_blocks(),
            (CorrelationKind::Spontaneous, _) if !self.spontaneous_correlations.is_empty() => {
                self.map_blocks(|_, pair_range| self.spontaneous_correlations[pair_range].to_vec())
            }
            _ => self.map_blocks(|_, pair_range| vec![f64::NAN; pair_range.len()]),
        }
    }

    /// Calls `compute_block` with each block's range of rows and range of pair indices.
    fn map_blocks<'a>(
        &self,
        compute_block: impl Fn(Range<usize>, Range<usize>) -> Vec<f64> + 'a,
    ) -> CorrelationBlocks<'a> {
        let neuron_count = self.neuron_count;
        Box::new(
            list_blocks(neuron_count)
                .map(move |rows| compute_block(rows.clone(), get_pair_range(neuron_count, &rows))),
        )
    }

    fn iter_noise_blocks(&self) -> CorrelationBlocks<'_> {
        let joint_variance_counts = BlockScatter::from_rows(
            self.to_variance_matrix().mapv_into(|variance| f64::from(variance > 0.0)),
        );
        self.map_blocks(move |rows, pair_range| {
            let (mut means, stimulus_counts) =
                (self.correlation_sum[pair_range].to_vec(), joint_variance_counts.compute_block(rows));
            let mut remaining_pairs = means.iter_mut();
            for (_, counts) in stimulus_counts.iter_rows() {
                counts.iter().zip(&mut remaining_pairs).for_each(|(count, sum)| *sum /= count);
            }
            means
        })
    }

    /// The total scatter is the between-stimulus scatter plus the within-stimulus scatter.
    fn iter_pooled_blocks(&self) -> CorrelationBlocks<'_> {
        let trial_counts: Array1<f64> =
            self.trial_counts.iter().map(|&trial_count| trial_count as f64).collect();
        let mut deviations = self.to_mean_matrix();
        deviations -= &deviations.row(0).to_owned();
        deviations -= &(trial_counts.dot(&deviations) / trial_counts.sum());
        deviations *= &trial_counts.sqrt().insert_axis(Axis(1));
        let between_scatter = BlockScatter::from_rows(deviations);
        let scales = compute_scales((&between_scatter.diagonal + self.sum_within_stimulus_squares()).view());
        self.map_blocks(move |rows, pair_range| {
            let mut correlations = self.scatter_sum[pair_range].to_vec();
            let mut remaining_pairs = correlations.iter_mut();
            for (i, row) in between_scatter.compute_block(rows).iter_rows() {
                for ((between_entry, scale), within_entry) in
                    row.iter().zip(&scales[i + 1..]).zip(&mut remaining_pairs)
                {
                    *within_entry = clamp_correlation((between_entry + *within_entry) * scales[i] * scale);
                }
            }
            correlations
        })
    }
}
