//! The eigenmodes of one stimulus's shared variability.

use itertools::Itertools;
use mcctl_algebra::{compute_eigenpairs, compute_gram, scale_symmetrically, select_submatrix};
use ndarray::{Array1, Array2, ArrayView2, Axis};

use super::fit::{COARSE_TOLERANCE, fit_with_tolerance};
use crate::blocks::is_large_population;
use crate::bounds::Bounds;
use crate::moments::{Moments, is_active};
use crate::selection::select_columns;

/// The number of factors in each per-stimulus fit, as in the paper.
pub const FACTOR_COUNT: usize = 8;
/// The minimum neuron count of a fit. With fewer, [`FACTOR_COUNT`] factors have more parameters than the covariance.
pub const MIN_FACTOR_NEURONS: usize = 13;
/// The maximum number of a network layer's neurons that are sampled for its factor analysis.
pub const MAX_FACTOR_NEURONS: usize = 100;

/// The eigenmodes of one stimulus's factor model.
pub(super) struct StimulusModes {
    pub neuron_indices: Vec<usize>,
    pub is_heywood_case: bool,
    /// The eigenvalues on the correlation scale, in descending order.
    pub correlation_eigenvalues: Vec<f64>,
    /// The eigenvalues on the covariance scale, in descending order.
    pub covariance_eigenvalues: Vec<f64>,
    /// One loading per neuron, 0 for excluded neurons. Its outer product is the top mode's covariance.
    pub top_mode: Array1<f64>,
}

pub(super) enum FitFailure {
    Skipped,
    Unconverged,
}

impl StimulusModes {
    pub fn from_moments(moments: &Moments, tolerance: f64) -> Result<Self, FitFailure> {
        let standard_deviations = moments.compute_variance().mapv(f64::sqrt);
        let mut neuron_indices = Vec::new();
        for i in (0..moments.neuron_count()).filter(|&i| {
            standard_deviations[i].is_normal() && is_active(moments.active_counts[i], moments.trial_count)
        }) {
            // With missing values, a pair's correlation can be undefined.
            if neuron_indices.iter().all(|&j| !moments.scatter[[i, j]].is_nan()) {
                neuron_indices.push(i);
            }
        }
        if !(MIN_FACTOR_NEURONS..moments.trial_count).contains(&neuron_indices.len()) {
            return Err(FitFailure::Skipped);
        }
        let correlation =
            covariance_to_correlation(select_submatrix(moments.scatter.view(), &neuron_indices).view());
        let model = fit_with_tolerance(correlation.view(), FACTOR_COUNT, tolerance)
            .ok()
            .filter(|model| model.converged)
            .ok_or(FitFailure::Unconverged)?;
        let (correlation_eigenvalues, _) =
            compute_principal_axes(&model.loadings).ok_or(FitFailure::Unconverged)?;
        let (covariance_eigenvalues, top_loadings) = compute_principal_axes(
            &(&model.loadings * &standard_deviations.select(Axis(0), &neuron_indices).insert_axis(Axis(1))),
        )
        .ok_or(FitFailure::Unconverged)?;
        let mut top_mode = Array1::zeros(moments.neuron_count());
        neuron_indices.iter().zip(top_loadings).for_each(|(&neuron, loading)| top_mode[neuron] = loading);
        Ok(Self {
            neuron_indices,
            is_heywood_case: model.is_heywood_case,
            correlation_eigenvalues,
            covariance_eigenvalues,
            top_mode,
        })
    }
}

/// Returns one stimulus's `top_mode_share` and `top_mode_share_cov`, or `None` if the fit is skipped or does not
/// converge. It uses a coarse tolerance, because it runs once per resample.
pub fn compute_top_mode_shares(moments: &Moments) -> Option<[f64; 2]> {
    StimulusModes::from_moments(moments, COARSE_TOLERANCE).ok().map(|modes| {
        [compute_top_share(&modes.correlation_eigenvalues), compute_top_share(&modes.covariance_eigenvalues)]
    })
}

/// Runs [`compute_top_mode_shares`] on `responses[trial, neuron]`. In a large population, it first drops the neurons
/// that are ineligible for the fit, to limit the size of the scatter matrix.
pub(crate) fn refit_top_mode_shares(mut responses: Array2<f64>) -> Option<[f64; 2]> {
    if is_large_population(responses.ncols()) {
        responses =
            select_columns(responses.view(), &list_fit_candidates(responses.view(), 0..responses.ncols())?);
    }
    compute_top_mode_shares(&Moments::from_responses_with(responses, compute_gram))
}

/// Returns the indices into `neurons` of those that vary and are active in `responses[trial, neuron]`. `None` if
/// their count is below [`MIN_FACTOR_NEURONS`], or not below the trial count.
pub(crate) fn list_fit_candidates(
    responses: ArrayView2<f64>,
    neurons: impl Iterator<Item = usize>,
) -> Option<Vec<usize>> {
    let is_candidate = |neuron: usize| {
        let iter_present_values = || responses.column(neuron).into_iter().filter(|value| !value.is_nan());
        is_active(
            iter_present_values().filter(|&&value| value != 0.0).count() as f64,
            iter_present_values().count(),
        ) && !iter_present_values().all_equal()
    };
    let candidates = neurons.positions(is_candidate).take(responses.nrows()).collect_vec();
    (MIN_FACTOR_NEURONS..responses.nrows()).contains(&candidates.len()).then_some(candidates)
}

pub(super) fn compute_top_share(eigenvalues: &[f64]) -> f64 {
    eigenvalues[0] / eigenvalues.iter().sum::<f64>()
}

/// Converts a covariance or scatter matrix with a positive diagonal to a correlation matrix.
pub fn covariance_to_correlation(covariance: ArrayView2<f64>) -> Array2<f64> {
    let scale = (0..covariance.ncols())
        .map(|i| covariance.get((i, i)).map_or(f64::NAN, |variance| variance.sqrt().recip()));
    scale_symmetrically(covariance.to_owned(), Array1::from_iter(scale).view())
}

/// Returns the eigenvalues of L L^T in descending order, and its first eigenvector scaled by the square root of its
/// eigenvalue. L is `loadings[neuron, factor]`.
pub(super) fn compute_principal_axes(loadings: &Array2<f64>) -> Option<(Vec<f64>, Array1<f64>)> {
    let (values, rotation) = compute_eigenpairs(compute_gram(loadings.view()).view())?;
    Some((values.iter().map(|value| value.max(0.0)).collect(), loadings.dot(&rotation.row(0))))
}

impl Bounds {
    /// The range of the largest of [`FACTOR_COUNT`] eigenvalues divided by their sum.
    pub const TOP_MODE_SHARE: Self = Self::new(1.0 / FACTOR_COUNT as f64, 1.0);
}
