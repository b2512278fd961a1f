//! The overlap between the noise subspaces of different stimuli, and between the noise and signal subspaces (Pan,
//! Coen-Cagli and Schwartz 2024, Neural Comput 36:621).
//!
//! A subspace is spanned by up to 5 top principal components. Each neuron is first scaled to unit noise variance.
//! Otherwise the most variable neurons would dominate every subspace, and independent noise would appear shared.

use itertools::Itertools;
use mcctl_algebra::{compute_eigenpairs, compute_gram, multiply_matrices, orthonormalize_rows};
use mcctl_random::RngKey;
use ndarray::{Array1, Array2, ArrayView2, Axis, s};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::blocks::is_large_population;
use crate::factor::{Eigensolver, ImplicitGram, SymmetricMatrix};
use crate::inference::compute_quantile;
use crate::missing::{CenteredResponses, has_missing_values};
use crate::moments::{Moments, count_active_trials, is_active};
use crate::population::PopulationSums;
use crate::selection::{as_views, select_columns};

const MAX_DIMENSION_COUNT: usize = 5;
const NEURONS_PER_DIMENSION: usize = 4;
const MAX_STIMULI: usize = 100;
/// Each stimulus is paired with up to this many of the following ones.
const PAIRS_PER_STIMULUS: usize = 10;
const NULL_SAMPLE_COUNT: usize = 200;
const EIGEN_TOLERANCE: f64 = 1e-5;

/// The similarity of subspaces, with a null distribution from random subspaces of the same dimension.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SubspaceOverlap {
    /// The mean squared cosine of the principal angles: 1 for identical subspaces, 0 for orthogonal ones.
    pub value: f64,
    /// The expectation of `value` for random subspaces.
    #[serde(rename = "chance")]
    pub expected_null_overlap: f64,
    /// The 97.5th percentile of `value` for random subspaces.
    pub threshold: f64,
    /// The principal angles in degrees, in ascending order, averaged over the pairs of subspaces.
    pub angles: Vec<f64>,
    /// `angles` for random subspaces.
    #[serde(rename = "chance_angles")]
    pub null_angles: Vec<f64>,
}

/// The top principal components of the neurons that are active for one stimulus.
struct Subspace {
    /// `[dimension, neuron]`, with 0 for inactive neurons.
    basis: Array2<f64>,
    /// 1 for active neurons and 0 for inactive ones.
    neuron_mask: Array1<f64>,
}

impl SubspaceOverlap {
    /// Compares the noise subspaces of up to 100 stimuli. Each of `responses_by_stimulus` is `[trial, neuron]` with no
    /// missing values. `None` with fewer than two usable stimuli or four neurons.
    pub fn compare_noise_subspaces(responses_by_stimulus: &[ArrayView2<f64>], key: RngKey) -> Option<Self> {
        let neuron_count = responses_by_stimulus.first().filter(|_| responses_by_stimulus.len() > 1)?.ncols();
        let dimension_count = choose_dimension_count(
            neuron_count,
            responses_by_stimulus.iter().map(|trials| trials.nrows() / 2).max()?,
        )?;
        let sampled_stimulus_indices = key.sample(responses_by_stimulus.len(), MAX_STIMULI);
        let subspaces: Vec<_> = sampled_stimulus_indices
            .par_iter()
            .filter_map(|&stimulus| {
                Subspace::from_responses(responses_by_stimulus[stimulus], dimension_count)
            })
            .collect();
        let pairs = (1..=PAIRS_PER_STIMULUS)
            .flat_map(|offset| subspaces.iter().zip(subspaces.iter().skip(offset)))
            .collect_vec();
        let squared_cosines: Option<Vec<_>> =
            pairs.par_iter().map(|(a, b)| compute_squared_cosines(&a.basis, &b.basis)).collect();
        let expected_null_overlap = pairs
            .iter()
            .map(|(a, b)| a.neuron_mask.dot(&b.neuron_mask) / (a.neuron_mask.sum() * b.neuron_mask.sum()));
        let expected_null_overlap =
            dimension_count as f64 * expected_null_overlap.sum::<f64>() / pairs.len() as f64;
        Self::from_squared_cosines(&squared_cosines?, expected_null_overlap, key)
    }

    /// Compares the noise covariance, pooled over stimuli, with the covariance of the stimulus means, corrected for
    /// their sampling noise. `population` must be computed from `responses_by_stimulus`, each `[trial, neuron]`.
    pub fn compare_signal_and_noise(
        responses_by_stimulus: &[ArrayView2<f64>],
        population: &PopulationSums,
        key: RngKey,
    ) -> Option<Self> {
        let (means, variances, trial_counts) =
            (population.to_mean_matrix(), population.compute_noise_variances(), population.trial_counts());
        let is_defined =
            |i: usize| variances[i].is_normal() && !means.column(i).iter().any(|mean| mean.is_nan());
        let selected_neurons = (0..variances.len()).filter(|&i| is_defined(i)).collect_vec();
        let dimension_count = choose_dimension_count(selected_neurons.len(), means.nrows().checked_sub(1)?)?;
        let (means, variances) =
            (select_columns(means.view(), &selected_neurons), variances.select(Axis(0), &selected_neurons));

        let is_matrix_free = is_noise_matrix_free(selected_neurons.len(), trial_counts.iter().sum())
            && !responses_by_stimulus.iter().copied().any(has_missing_values);
        let center_responses = |trials: &ArrayView2<f64>| {
            CenteredResponses::from_responses(select_columns(trials.view(), &selected_neurons)).deviations
        };
        let deviations =
            responses_by_stimulus.iter().filter(|_| is_matrix_free).map(center_responses).collect_vec();
        // Concatenated, because one large matrix product is faster than one per stimulus.
        let deviations = ndarray::concatenate(Axis(0), &as_views(&deviations)).ok();
        let noise_covariance = match &deviations {
            Some(deviations) => {
                let scale = Array1::from_elem(
                    selected_neurons.len(),
                    population.count_degrees_of_freedom().powf(-0.5),
                );
                SymmetricMatrix::Gram(ImplicitGram::new(vec![deviations.view()], scale))
            }
            None => SymmetricMatrix::Dense(population.select_noise_covariance(&selected_neurons)),
        };
        let scale = variances.powf(-0.5).to_vec();
        let noise_eigenpairs =
            Eigensolver::default().solve(&noise_covariance, &scale, dimension_count, EIGEN_TOLERANCE);

        let noise_weight = trial_counts.iter().map(|&trial_count| 1.0 / trial_count as f64).sum::<f64>()
            / trial_counts.len() as f64;
        let degrees_of_freedom = (means.nrows() - 1) as f64;
        // A diagonal shift that makes every eigenvalue non-negative and changes no eigenvector of the scaled matrix.
        let shift = variances * (noise_weight * noise_eigenpairs.values[0]);
        let signal_eigenpairs = match &noise_covariance {
            SymmetricMatrix::Dense(noise_covariance) if !is_large_population(selected_neurons.len()) => {
                let mut signal_covariance =
                    Moments::from_responses(means.view()).scatter / degrees_of_freedom;
                signal_covariance.scaled_add(-noise_weight, noise_covariance);
                signal_covariance.diag_mut().scaled_add(1.0, &shift);
                Eigensolver::default().solve_dense(
                    signal_covariance.view(),
                    &scale,
                    dimension_count,
                    EIGEN_TOLERANCE,
                )
            }
            _ => {
                let centered_means = CenteredResponses::from_responses(means).deviations;
                let mean_scale = Array1::from_elem(selected_neurons.len(), degrees_of_freedom.powf(-0.5));
                let mean_covariance =
                    SymmetricMatrix::Gram(ImplicitGram::new(vec![centered_means.view()], mean_scale));
                let multiply_vectors = |vectors: Array2<f64>| {
                    &vectors * &shift + mean_covariance.multiply_vectors(vectors.clone())
                        - noise_covariance.multiply_vectors(vectors) * noise_weight
                };
                Eigensolver::default().solve_operator(
                    &multiply_vectors,
                    &scale,
                    dimension_count,
                    EIGEN_TOLERANCE,
                )?
            }
        };
        let expected_null_overlap = dimension_count as f64 / selected_neurons.len() as f64;
        Self::from_squared_cosines(
            &[compute_squared_cosines(&noise_eigenpairs.vectors, &signal_eigenpairs.vectors)?],
            expected_null_overlap,
            key,
        )
    }

    /// `squared_cosines_by_pair` contains the squared cosines of the principal angles of each pair of subspaces.
    fn from_squared_cosines(
        squared_cosines_by_pair: &[Array1<f64>],
        expected_null_overlap: f64,
        key: RngKey,
    ) -> Option<Self> {
        let dimension_count = squared_cosines_by_pair.first().filter(|_| expected_null_overlap > 0.0)?.len();
        // The ambient dimension at which random subspaces have a mean overlap of `expected_null_overlap`.
        let ambient_dimension =
            ((dimension_count as f64 / expected_null_overlap).round() as usize).max(dimension_count);
        let sample_null_cosines = |sample_index: usize| {
            let sample_normal = |(row, column)| key.fold_in(sample_index).fold_in(row).normal(column as u64);
            let basis = orthonormalize_rows(
                Array2::from_shape_fn((dimension_count, ambient_dimension), sample_normal).view(),
            );
            compute_squared_cosines(
                &basis.slice(s![.., ..dimension_count]).to_owned(),
                &Array2::eye(dimension_count),
            )
        };
        let null_squared_cosines =
            (0..NULL_SAMPLE_COUNT).into_par_iter().map(sample_null_cosines).collect::<Option<Vec<_>>>()?;
        let compute_overlaps = |squared_cosines_by_pair: &[Array1<f64>]| {
            Array1::from_iter(
                squared_cosines_by_pair.iter().filter_map(|squared_cosines| squared_cosines.mean()),
            )
        };
        let compute_mean_angles = |squared_cosines_by_pair: &[Array1<f64>]| {
            let pair_angles = squared_cosines_by_pair
                .iter()
                .map(|squared_cosines| squared_cosines.sqrt().mapv(f64::acos).to_degrees());
            (pair_angles.fold(Array1::zeros(dimension_count), |sum, angles| sum + angles)
                / squared_cosines_by_pair.len() as f64)
                .to_vec()
        };
        // Overlaps of random subspaces are pairwise independent, even when two pairs share a subspace.
        let margin = (compute_quantile(compute_overlaps(&null_squared_cosines).to_vec(), 0.975)?
            - expected_null_overlap)
            / (squared_cosines_by_pair.len() as f64).sqrt();
        let value = compute_overlaps(squared_cosines_by_pair).mean()?;
        Some(Self {
            value,
            expected_null_overlap,
            threshold: expected_null_overlap + margin,
            angles: compute_mean_angles(squared_cosines_by_pair),
            null_angles: compute_mean_angles(&null_squared_cosines),
        })
    }
}

impl Subspace {
    fn from_responses(responses: ArrayView2<f64>, dimension_count: usize) -> Option<Self> {
        let (trial_count, active_counts) = (responses.nrows(), count_active_trials(responses));
        let mut deviations = CenteredResponses::from_responses(responses.to_owned()).deviations;
        let mut scale = deviations.pow2().sum_axis(Axis(0)).powf(-0.5);
        scale.zip_mut_with(&active_counts, |scale, &active_count| {
            *scale = if scale.is_normal() && is_active(active_count, trial_count) { *scale } else { 0.0 };
        });
        let neuron_mask = scale.mapv(|scale| f64::from(scale > 0.0));
        if trial_count <= dimension_count || neuron_mask.sum() < 2.0 * dimension_count as f64 {
            return None;
        }
        deviations *= &scale;
        let compute_top_eigenvectors = |rows: ArrayView2<f64>| {
            Eigensolver::default()
                .solve_dense(
                    compute_gram(rows).view(),
                    &vec![1.0; rows.ncols()],
                    dimension_count,
                    EIGEN_TOLERANCE,
                )
                .vectors
        };
        let basis = match trial_count < neuron_mask.len() {
            true => orthonormalize_rows(
                multiply_matrices(compute_top_eigenvectors(deviations.t()).view(), deviations.view()).view(),
            ),
            false => compute_top_eigenvectors(deviations.view()),
        };
        Some(Self { basis, neuron_mask })
    }
}

/// Returns whether multiplying by the noise covariance is faster through the deviations than the dense matrix.
pub(crate) fn is_noise_matrix_free(neuron_count: usize, trial_count: usize) -> bool {
    is_large_population(neuron_count) && 2 * trial_count < neuron_count
}

fn choose_dimension_count(neuron_count: usize, rank: usize) -> Option<usize> {
    Some(MAX_DIMENSION_COUNT.min(neuron_count / NEURONS_PER_DIMENSION).min(rank)).filter(|&count| count > 0)
}

/// Returns the squared cosines of the principal angles between two orthonormal row bases, in descending order.
fn compute_squared_cosines(first_basis: &Array2<f64>, second_basis: &Array2<f64>) -> Option<Array1<f64>> {
    Some(
        compute_eigenpairs(
            compute_gram(multiply_matrices(first_basis.view(), second_basis.t()).view()).view(),
        )?
        .0
        .clamp(0.0, 1.0),
    )
}
