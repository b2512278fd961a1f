//! The eigenmodes of shared variability, summed over stimuli (Pan, Coen-Cagli and Schwartz 2021, Figure 4).
//!
//! Each stimulus's correlation matrix is fitted as L L^T plus a diagonal, where L is `[neuron, factor]`. The modes are
//! the eigenvectors of L L^T.

use mcctl_algebra::compute_gram;
use mcctl_random::RngKey;
use ndarray::{Array2, ArrayView2};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::fit::GRADIENT_TOLERANCE;
use super::stimulus::{
    FACTOR_COUNT, FitFailure, MIN_FACTOR_NEURONS, StimulusModes, compute_top_share, list_fit_candidates,
};
use crate::blocks::{BlockMoments, is_large_population, list_blocks};
use crate::inference::Estimate;
use crate::moments::{Moments, is_active, shuffle_trials};
use crate::pairs::iter_pairs;
use crate::selection::select_columns;
use crate::serde_f32;

/// Sums over stimuli of the factor fits of one set of neurons.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ModeSums {
    #[serde(rename = "neurons")]
    neuron_count: usize,
    intact: EigenvalueTable,
    null: EigenvalueTable,
    /// The positive covariance fraction per stimulus; NaN where undefined.
    #[serde(with = "serde_f32")]
    positive_fraction: Vec<f64>,
    /// The measured covariance, summed over the fitted stimuli, as a row-major lower triangle.
    #[serde(with = "serde_f32")]
    measured_sum: Vec<f64>,
    /// The covariance reconstructed from the top mode, in the same layout.
    #[serde(with = "serde_f32")]
    top_mode_sum: Vec<f64>,
}

/// The number of stimuli with each fit outcome. Only fitted stimuli contribute to means.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FitCounts {
    /// Stimuli whose fit converged.
    pub fitted: usize,
    /// Stimuli with fewer than 13 active neurons, or no more trials than active neurons.
    pub skipped: usize,
    /// Stimuli whose fit did not converge.
    pub unconverged: usize,
    /// Fitted stimuli with a uniqueness at its lower bound (Heywood cases).
    #[serde(rename = "boundary")]
    pub heywood_case_count: usize,
}

/// The eigenvalues of the shared matrix L L^T on the correlation or covariance scale, in descending order.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Spectrum {
    /// Each mode's mean eigenvalue over the fitted stimuli; empty if there are none.
    #[serde(with = "serde_f32")]
    pub mean: Vec<f64>,
    /// Per stimulus, the largest eigenvalue divided by their sum; NaN where there is no fit.
    #[serde(with = "serde_f32")]
    pub stimulus_share: Vec<f64>,
    /// `[stimulus, mode]`, flattened; NaN where there is no fit. Empty for shuffled trials.
    #[serde(with = "serde_f32")]
    pub stimulus_eigenvalues: Vec<f64>,
}

/// The eigenmode statistics of one population.
///
/// Fields that end in `_cov` are on the covariance scale, and the others on the correlation scale. Fields that start
/// with `null_` are computed from shuffled trials.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ModeSummary {
    /// The largest eigenvalue of L L^T divided by the sum of its eigenvalues, averaged over the fitted stimuli.
    pub top_mode_share: Option<f64>,
    pub top_mode_share_cov: Option<f64>,
    pub null_share: Option<f64>,
    pub null_share_cov: Option<f64>,
    pub spectrum: Spectrum,
    pub spectrum_cov: Spectrum,
    pub null_spectrum: Spectrum,
    pub null_spectrum_cov: Spectrum,
    pub counts: FitCounts,
    pub null_counts: FitCounts,
    /// The top mode's covariance divided by the measured covariance, each summed over the pairs of fitted neurons with
    /// positive measured covariance. Averaged over the fitted stimuli.
    pub positive_covariance_fraction: Option<f64>,
    /// `positive_covariance_fraction` per stimulus; NaN where undefined.
    #[serde(with = "serde_f32")]
    pub stimulus_positive_covariance_fraction: Vec<f64>,
}

impl ModeSums {
    /// Creates empty sums for `neuron_count` neurons.
    pub fn new(neuron_count: usize) -> Self {
        let zeros = vec![0.0; get_triangle_index(neuron_count, 0)];
        Self { neuron_count, measured_sum: zeros.clone(), top_mode_sum: zeros, ..Self::default() }
    }

    /// Fits the neurons `factor_neuron_indices` for every stimulus, each `[trial, neuron]`. `key` seeds the trial
    /// shuffles of the null model.
    pub(crate) fn from_stimuli(
        responses_by_stimulus: &[ArrayView2<f64>],
        factor_neuron_indices: &[usize],
        key: RngKey,
    ) -> Self {
        let is_large = is_large_population(factor_neuron_indices.len());
        let fit_stimulus = |(index, &trials): (usize, &ArrayView2<f64>)| {
            let candidates = match is_large {
                true => Some(list_fit_candidates(trials, factor_neuron_indices.iter().copied())?),
                false => Self::is_fit_possible(trials, factor_neuron_indices).then_some(None)?,
            };
            let compute_moments = |responses: &Array2<f64>| match &candidates {
                Some(candidates) => {
                    Moments::from_responses_with(select_columns(responses.view(), candidates), compute_gram)
                }
                None => Moments::from_responses(responses.view()),
            };
            let mut responses = select_columns(trials, factor_neuron_indices);
            let intact_moments = compute_moments(&responses);
            shuffle_trials(responses.view_mut(), key.fold_in(index));
            Some((Self::from_stimulus(&intact_moments, &compute_moments(&responses)), candidates))
        };
        // A large population's pair sums are allocated lazily, because all of its fits are usually skipped.
        let mut sums = if is_large {
            Self { neuron_count: factor_neuron_indices.len(), ..Self::default() }
        } else {
            Self::new(factor_neuron_indices.len())
        };
        // Batching bounds memory, because each fit allocates `[neuron, neuron]` matrices.
        let batch_size =
            Self::get_fits_per_thread(factor_neuron_indices.len()) * rayon::current_num_threads();
        for batch in Vec::from_iter(responses_by_stimulus.iter().enumerate()).chunks(batch_size) {
            let fits: Vec<_> = batch.par_iter().copied().map(fit_stimulus).collect();
            for (fit, (_, trials)) in fits.into_iter().zip(batch) {
                match fit {
                    Some((fit, Some(candidates))) => sums.merge_subset(
                        fit,
                        &candidates,
                        select_columns(trials.view(), factor_neuron_indices),
                    ),
                    Some((fit, None)) => sums.merge(fit),
                    None => sums.merge(Self::from_skipped_stimulus()),
                }
            }
        }
        sums
    }

    /// Returns the number of completed fits that [`Self::from_stimuli`] buffers per thread.
    pub(crate) fn get_fits_per_thread(factor_neuron_count: usize) -> usize {
        if is_large_population(factor_neuron_count) { 1 } else { 8 }
    }

    /// Appends one stimulus's `fit` of the neurons `subset`. `responses[trial, neuron]` includes all neurons.
    fn merge_subset(&mut self, mut fit: Self, subset: &[usize], responses: Array2<f64>) {
        if fit.intact.counts.fitted > 0 {
            for sum in [&mut self.measured_sum, &mut self.top_mode_sum] {
                sum.resize(get_triangle_index(self.neuron_count, 0), 0.0);
            }
            for ((i, j), value) in iter_lower_triangle(subset.len()).zip(&fit.top_mode_sum) {
                self.top_mode_sum[get_triangle_index(subset[i], subset[j])] += value;
            }
            let (degrees_of_freedom, moments) =
                ((responses.nrows() - 1) as f64, BlockMoments::from_responses(responses));
            for rows in list_blocks(self.neuron_count) {
                let (first_row, block) = (rows.start, moments.scatter.compute_block(rows));
                for (row, scatters) in (first_row..).zip(block.values.columns()) {
                    let sums = &mut self.measured_sum
                        [get_triangle_index(row, first_row)..=get_triangle_index(row, row)];
                    sums.iter_mut()
                        .zip(scatters)
                        .for_each(|(sum, scatter)| *sum += scatter / degrees_of_freedom);
                }
            }
        }
        fit.discard_pair_sums();
        self.merge(fit);
    }

    pub(crate) fn discard_pair_sums(&mut self) {
        (self.measured_sum, self.top_mode_sum) = Default::default();
    }

    /// Returns false if a fit of `neurons` in `responses[trial, neuron]` is certain to be skipped. This check needs no
    /// `[neuron, neuron]` matrix.
    pub(crate) fn is_fit_possible(responses: ArrayView2<f64>, neurons: &[usize]) -> bool {
        let is_candidate = |neuron: &&usize| {
            let trials = responses.column(**neuron);
            let active_count = trials.iter().filter(|value| value.abs() > 0.0).count();
            is_active(active_count as f64, trials.len())
                && trials.iter().any(|value| (value - trials[0]).abs() > 0.0)
        };
        let trial_count = responses.nrows();
        neurons.len() >= MIN_FACTOR_NEURONS
            && (neurons.len() < trial_count
                || neurons.iter().filter(is_candidate).take(trial_count).count() < trial_count)
    }

    /// Returns the sums of one skipped stimulus, for merging.
    fn from_skipped_stimulus() -> Self {
        let skipped_table = EigenvalueTable::from_modes(&Err(FitFailure::Skipped));
        Self {
            intact: skipped_table.clone(),
            null: skipped_table,
            positive_fraction: vec![f64::NAN],
            ..Self::default()
        }
    }

    /// Fits one stimulus. `shuffled_moments` is computed from the same responses, with each neuron's trials permuted.
    pub fn from_stimulus(intact_moments: &Moments, shuffled_moments: &Moments) -> Self {
        let modes = StimulusModes::from_moments(intact_moments, GRADIENT_TOLERANCE);
        let mut sums = Self {
            intact: EigenvalueTable::from_modes(&modes),
            null: EigenvalueTable::from_modes(&StimulusModes::from_moments(
                shuffled_moments,
                GRADIENT_TOLERANCE,
            )),
            positive_fraction: vec![f64::NAN],
            ..Self::new(intact_moments.neuron_count())
        };
        if let Ok(StimulusModes { top_mode, neuron_indices, .. }) = modes {
            let covariance = &intact_moments.scatter / (intact_moments.trial_count - 1) as f64;
            sums.measured_sum = iter_lower_triangle(sums.neuron_count).map(|pair| covariance[pair]).collect();
            sums.top_mode_sum =
                iter_lower_triangle(sums.neuron_count).map(|(i, j)| top_mode[i] * top_mode[j]).collect();
            let (reconstructed, measured) = iter_pairs(neuron_indices.len())
                .map(|(i, j)| {
                    (
                        top_mode[neuron_indices[i]] * top_mode[neuron_indices[j]],
                        covariance[[neuron_indices[i], neuron_indices[j]]],
                    )
                })
                .filter(|&(_, measured)| measured > 0.0)
                .fold((0.0, 0.0), |sum, pair| (sum.0 + pair.0, sum.1 + pair.1));
            if measured > 0.0 {
                sums.positive_fraction[0] = reconstructed / measured;
            }
        }
        sums
    }

    /// Appends the stimuli of `other`, which must have the same neurons.
    pub fn merge(&mut self, other: Self) {
        self.intact.merge(other.intact);
        self.null.merge(other.null);
        self.positive_fraction.extend(other.positive_fraction);
        self.measured_sum.iter_mut().zip(other.measured_sum).for_each(|(sum, term)| *sum += term);
        self.top_mode_sum.iter_mut().zip(other.top_mode_sum).for_each(|(sum, term)| *sum += term);
    }

    /// Computes the statistics of the stimuli added so far.
    pub fn summarize(&self) -> ModeSummary {
        let [spectrum, spectrum_cov] = self.intact.to_spectra();
        let [null_spectrum, null_spectrum_cov] =
            self.null.to_spectra().map(|null| Spectrum { stimulus_eigenvalues: Vec::new(), ..null });
        ModeSummary {
            top_mode_share: compute_mean(&spectrum.stimulus_share),
            top_mode_share_cov: compute_mean(&spectrum_cov.stimulus_share),
            null_share: compute_mean(&null_spectrum.stimulus_share),
            null_share_cov: compute_mean(&null_spectrum_cov.stimulus_share),
            spectrum,
            spectrum_cov,
            null_spectrum,
            null_spectrum_cov,
            counts: self.intact.counts,
            null_counts: self.null.counts,
            positive_covariance_fraction: compute_mean(&self.positive_fraction),
            stimulus_positive_covariance_fraction: self.positive_fraction.clone(),
        }
    }

    /// Returns the noise covariance `[neuron, neuron]`, averaged over the fitted stimuli. `None` if there are none.
    pub fn compute_measured_covariance(&self) -> Option<Array2<f64>> {
        self.compute_mean_matrix(&self.measured_sum)
    }

    /// Returns the covariance reconstructed from each stimulus's top mode, averaged over the fitted stimuli. A neuron
    /// that was excluded from a fit contributes 0 for that stimulus.
    pub fn compute_top_mode_covariance(&self) -> Option<Array2<f64>> {
        self.compute_mean_matrix(&self.top_mode_sum)
    }

    fn compute_mean_matrix(&self, sum: &[f64]) -> Option<Array2<f64>> {
        let fitted_count = self.intact.counts.fitted;
        (fitted_count > 0 && sum.len() == get_triangle_index(self.neuron_count, 0)).then(|| {
            Array2::from_shape_fn((self.neuron_count, self.neuron_count), |(i, j)| {
                sum[get_triangle_index(i.max(j), i.min(j))] / fitted_count as f64
            })
        })
    }
}

impl Spectrum {
    /// Returns the mean and standard deviation of one eigenvalue over the fitted stimuli. Mode 0 is the largest.
    pub fn estimate_eigenvalue(&self, mode_index: usize) -> Option<Estimate> {
        Estimate::from_values(
            self.stimulus_eigenvalues
                .chunks(FACTOR_COUNT)
                .filter_map(|values| values.get(mode_index).copied()),
        )
    }

    fn from_eigenvalues(eigenvalues: &[f64]) -> Self {
        let mut spectrum = Self {
            mean: Vec::new(),
            stimulus_share: eigenvalues.chunks(FACTOR_COUNT).map(compute_top_share).collect(),
            stimulus_eigenvalues: eigenvalues.to_vec(),
        };
        spectrum.mean =
            (0..FACTOR_COUNT).filter_map(|mode| Some(spectrum.estimate_eigenvalue(mode)?.mean)).collect();
        spectrum
    }
}

/// Eigenvalues `[stimulus, mode]`, flattened; NaN where there is no fit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct EigenvalueTable {
    counts: FitCounts,
    #[serde(with = "serde_f32")]
    #[serde(rename = "correlation")]
    correlation_eigenvalues: Vec<f64>,
    #[serde(with = "serde_f32")]
    #[serde(rename = "covariance")]
    covariance_eigenvalues: Vec<f64>,
}

impl EigenvalueTable {
    fn from_modes(modes: &Result<StimulusModes, FitFailure>) -> Self {
        let zero_counts = FitCounts::default();
        let create_unfitted_table = |counts| Self {
            counts,
            correlation_eigenvalues: vec![f64::NAN; FACTOR_COUNT],
            covariance_eigenvalues: vec![f64::NAN; FACTOR_COUNT],
        };
        match modes {
            Ok(modes) => Self {
                counts: FitCounts {
                    fitted: 1,
                    heywood_case_count: modes.is_heywood_case.into(),
                    ..zero_counts
                },
                correlation_eigenvalues: modes.correlation_eigenvalues.clone(),
                covariance_eigenvalues: modes.covariance_eigenvalues.clone(),
            },
            Err(FitFailure::Skipped) => create_unfitted_table(FitCounts { skipped: 1, ..zero_counts }),
            Err(FitFailure::Unconverged) => {
                create_unfitted_table(FitCounts { unconverged: 1, ..zero_counts })
            }
        }
    }

    fn merge(&mut self, other: Self) {
        self.counts.fitted += other.counts.fitted;
        self.counts.skipped += other.counts.skipped;
        self.counts.unconverged += other.counts.unconverged;
        self.counts.heywood_case_count += other.counts.heywood_case_count;
        self.correlation_eigenvalues.extend(other.correlation_eigenvalues);
        self.covariance_eigenvalues.extend(other.covariance_eigenvalues);
    }

    fn to_spectra(&self) -> [Spectrum; 2] {
        [
            Spectrum::from_eigenvalues(&self.correlation_eigenvalues),
            Spectrum::from_eigenvalues(&self.covariance_eigenvalues),
        ]
    }
}

fn compute_mean(values: &[f64]) -> Option<f64> {
    Some(Estimate::from_values(values.iter().copied())?.mean)
}

fn iter_lower_triangle(dimension: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..dimension).flat_map(|row| (0..=row).map(move |column| (row, column)))
}

fn get_triangle_index(row: usize, column: usize) -> usize {
    row * (row + 1) / 2 + column
}
