//! The dimensionality of shared variability (Williamson et al. 2016, PLoS Comput Biol 12:e1005141).
//!
//! A trial's deviation from its stimulus mean is modeled as Gaussian with covariance L L^T plus a diagonal, where the
//! loadings L are `[neuron, factor]`. The factor count is chosen by five-fold cross-validation.

use mcctl_algebra::{compute_gram, scale_symmetrically, select_submatrix};
use ndarray::{Array1, Array2, ArrayView2, Axis};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::fit::{FactorModel, GRADIENT_TOLERANCE, WarmStartFitter, fit_factor_model};
use super::stimulus::{compute_principal_axes, covariance_to_correlation};
use super::symmetric::{ImplicitGram, SymmetricMatrix, sum_block_squares};
use crate::blocks::{is_large_population, sum_squares};
use crate::moments::count_active_trials;
use crate::selection::{as_views, select_columns};

pub(crate) const FOLD_COUNT: usize = 5;
const MAX_FACTORS: usize = 100;
/// The search increases the factor count by 1 up to this count, and by 25% beyond it.
const UNIT_STEP_LIMIT: usize = 20;
/// The search stops once this many consecutive factor counts have scored below the best.
const MAX_NON_IMPROVING_STEPS: usize = 2;
const SHARED_VARIANCE_FRACTION: f64 = 0.95;
/// A neuron that is active in fewer trials would be constant in some folds.
const MIN_ACTIVE_TRIALS: f64 = 2.0 * FOLD_COUNT as f64;
const ROWS_PER_PRODUCT: usize = 512;
/// Dense cross-validation allocates 12 `[neuron, neuron]` matrices, which total 1.6 GB at this size.
const MAX_DENSE_NEURONS: usize = 4096;

/// The result of one cross-validated factor model, fitted to every trial's deviation from its stimulus mean.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Dimensionality {
    /// The number of neurons in the model, which excludes inactive and constant neurons.
    #[serde(rename = "neurons")]
    pub neuron_count: usize,
    /// The factor count with the highest held-out likelihood. It can be 0.
    #[serde(rename = "factors")]
    pub factor_count: usize,
    /// Whether `factor_count` is the largest count that the data allowed, so that it is only a lower bound.
    pub is_capped: bool,
    /// Whether the final fit converged.
    pub converged: bool,
    /// The minimum number of modes that explain 95% of the shared variance.
    pub shared_dimensionality: usize,
    /// 100 times the mean over neurons of shared / (shared + private) variance.
    pub percent_shared_variance: f64,
    /// The eigenvalues of the shared covariance, in descending order.
    pub spectrum: Vec<f64>,
    /// Each evaluated factor count, with its held-out log likelihood per trial relative to the zero-factor model.
    #[serde(rename = "held_out")]
    pub held_out_scores: Vec<(usize, f64)>,
}

struct Fold<'a> {
    fitter: WarmStartFitter<'a>,
    /// The held-out scatter matrix, in units of the training standard deviations.
    test_scatter: SymmetricMatrix<'a>,
    test_row_count: usize,
}

/// Returns whether the fits use the contrasts directly, where that takes less time or memory than scatter matrices.
pub(crate) fn is_matrix_free(neuron_count: usize, row_count: usize) -> bool {
    neuron_count > MAX_DENSE_NEURONS || is_large_population(neuron_count) && 2 * row_count < neuron_count
}

impl Dimensionality {
    /// Fits the model to `responses_by_stimulus`, each `[trial, neuron]` with no missing values. `None` with fewer than
    /// 3 usable neurons or 20 degrees of freedom.
    pub fn from_stimuli(responses_by_stimulus: &[ArrayView2<f64>]) -> Option<Self> {
        let row_count = responses_by_stimulus.iter().map(|trials| trials.nrows().saturating_sub(1)).sum();
        if row_count < 4 * FOLD_COUNT {
            None
        } else if is_matrix_free(responses_by_stimulus.first()?.ncols(), row_count) {
            Self::from_contrasts(responses_by_stimulus, row_count)
        } else {
            Self::from_scatters(responses_by_stimulus, row_count)
        }
    }

    fn from_scatters(responses_by_stimulus: &[ArrayView2<f64>], row_count: usize) -> Option<Self> {
        let fold_scatters: Vec<_> = (0..FOLD_COUNT)
            .into_par_iter()
            .map(|fold| compute_fold_scatter(responses_by_stimulus, fold))
            .collect();
        let selected_neurons = select_neurons(
            responses_by_stimulus,
            &Vec::from_iter(fold_scatters.iter().map(|fold_scatter| fold_scatter.0.diag().to_owned())),
        )?;
        let fold_scatters =
            Vec::from_iter(fold_scatters.into_iter().map(|(scatter, row_count)| {
                (select_submatrix(scatter.view(), &selected_neurons), row_count)
            }));
        let total_scatter = fold_scatters.iter().fold(
            Array2::zeros((selected_neurons.len(), selected_neurons.len())),
            |total_scatter, fold_scatter| total_scatter + &fold_scatter.0,
        );
        let create_fold = |(test_scatter, test_row_count): (Array2<f64>, usize)| {
            let training_covariance = (&total_scatter - &test_scatter) / (row_count - test_row_count) as f64;
            let test_scatter = SymmetricMatrix::Dense(scale_symmetrically(
                test_scatter,
                training_covariance.diag().powf(-0.5).view(),
            ));
            Fold {
                fitter: WarmStartFitter::new(SymmetricMatrix::Dense(covariance_to_correlation(
                    training_covariance.view(),
                ))),
                test_scatter,
                test_row_count,
            }
        };
        let fit_all_rows = |factor_count| {
            fit_factor_model(covariance_to_correlation(total_scatter.view()).view(), factor_count).ok()
        };
        Self::cross_validate(
            fold_scatters.into_par_iter().map(create_fold).collect(),
            total_scatter.diag().to_owned(),
            fit_all_rows,
        )
    }

    fn from_contrasts(responses_by_stimulus: &[ArrayView2<f64>], row_count: usize) -> Option<Self> {
        let neuron_count = responses_by_stimulus.first()?.ncols();
        let collect_contrasts = |fold: usize| {
            let mut contrasts =
                Array2::zeros(((row_count + FOLD_COUNT - 1 - fold) / FOLD_COUNT, neuron_count));
            let mut rows_iter = contrasts.rows_mut().into_iter();
            for_each_contrast(responses_by_stimulus, fold, |contrast| {
                rows_iter.next().into_iter().for_each(|mut row| row.assign(contrast))
            });
            contrasts
        };
        let mut fold_contrasts: Vec<_> = (0..FOLD_COUNT).into_par_iter().map(collect_contrasts).collect();
        let selected_neurons = select_neurons(
            responses_by_stimulus,
            &Vec::from_iter(fold_contrasts.iter().map(|contrasts| sum_squares(contrasts.view()))),
        )?;
        if selected_neurons.len() < neuron_count {
            fold_contrasts
                .iter_mut()
                .for_each(|contrasts| *contrasts = select_columns(contrasts.view(), &selected_neurons));
        }
        let fold_contrasts = as_views(&fold_contrasts);
        let create_fold = |fold_index: usize| {
            let mut training_contrasts = fold_contrasts.clone();
            let test_contrasts = training_contrasts.remove(fold_index);
            let scale = sum_block_squares(&training_contrasts, selected_neurons.len()).powf(-0.5);
            let test_scale = &scale * ((row_count - test_contrasts.nrows()) as f64).sqrt();
            Fold {
                fitter: WarmStartFitter::new(SymmetricMatrix::Gram(ImplicitGram::new(
                    training_contrasts,
                    scale,
                ))),
                test_scatter: SymmetricMatrix::Gram(ImplicitGram::new(vec![test_contrasts], test_scale)),
                test_row_count: test_contrasts.nrows(),
            }
        };
        let sums_of_squares = sum_block_squares(&fold_contrasts, selected_neurons.len());
        // Jöreskog's initial point is not used, because it needs the inverse of the matrix.
        let fitter = WarmStartFitter::new(SymmetricMatrix::Gram(ImplicitGram::new(
            fold_contrasts.clone(),
            sums_of_squares.powf(-0.5),
        )));
        let fit_all_rows = |factor_count| Some(fitter.fit_with_restarts(factor_count, GRADIENT_TOLERANCE));
        Self::cross_validate((0..FOLD_COUNT).map(create_fold).collect(), sums_of_squares, fit_all_rows)
    }

    /// `sums_of_squares` is the diagonal of the scatter matrix of all rows. `fit_all_rows` fits the final model.
    fn cross_validate(
        mut folds: Vec<Fold>,
        sums_of_squares: Array1<f64>,
        fit_all_rows: impl FnOnce(usize) -> Option<FactorModel>,
    ) -> Option<Self> {
        let (neuron_count, row_count) =
            (sums_of_squares.len(), folds.iter().map(|fold| fold.test_row_count).sum::<usize>());
        // Ledermann's bound: more factors would have more parameters than the covariance has.
        let is_identified = |&factor_count: &usize| {
            factor_count < neuron_count && (neuron_count - factor_count).pow(2) >= neuron_count + factor_count
        };
        let get_next_factor_count = |&factor_count: &usize| {
            Some(factor_count + if factor_count < UNIT_STEP_LIMIT { 1 } else { factor_count / 4 })
        };
        let (mut scores, mut best_index) = (Vec::<(usize, f64)>::new(), 0);
        for factor_count in std::iter::successors(Some(0), get_next_factor_count).take_while(is_identified) {
            if factor_count > MAX_FACTORS.min(row_count / 2)
                || scores.len() > best_index + MAX_NON_IMPROVING_STEPS
            {
                break;
            }
            let fold_scores: Vec<f64> =
                folds.par_iter_mut().map(|fold| fold.compute_held_out_likelihood(factor_count)).collect();
            scores.push((factor_count, fold_scores.iter().sum::<f64>() / row_count as f64));
            if scores[scores.len() - 1].1 > scores[best_index].1 {
                best_index = scores.len() - 1;
            }
        }
        drop(folds);
        let factor_count = scores[best_index].0;
        let FactorModel { loadings, uniquenesses, converged, .. } = fit_all_rows(factor_count)?;
        let shared_variance = loadings.pow2().sum_axis(Axis(1));
        let standard_deviations = (sums_of_squares / row_count as f64).sqrt().insert_axis(Axis(1));
        let spectrum = if factor_count == 0 {
            Vec::new()
        } else {
            compute_principal_axes(&(loadings * standard_deviations))?.0
        };
        let target_variance = SHARED_VARIANCE_FRACTION * spectrum.iter().sum::<f64>();
        let cumulative_variance =
            spectrum.iter().scan(0.0, |sum, value| Some(std::mem::replace(sum, *sum + value)));
        Some(Self {
            neuron_count,
            factor_count,
            is_capped: best_index + 1 == scores.len(),
            converged,
            shared_dimensionality: cumulative_variance
                .take_while(|&variance| variance < target_variance)
                .count(),
            percent_shared_variance: 100.0 * (&shared_variance / (&shared_variance + uniquenesses)).mean()?,
            held_out_scores: scores
                .iter()
                .map(|&(factor_count, score)| (factor_count, score - scores[0].1))
                .collect(),
            spectrum,
        })
    }
}

impl Fold<'_> {
    /// Returns the log likelihood of the held-out rows up to a constant, using Woodbury's identity.
    fn compute_held_out_likelihood(&mut self, factor_count: usize) -> f64 {
        let FactorModel { loadings, uniquenesses, .. } = self.fitter.fit_coarsely(factor_count);
        let weights = &loadings / &uniquenesses.view().insert_axis(Axis(1));
        // Unrotated loadings make `loadings^T weights` diagonal.
        let eigenvalues = (&loadings * &weights).sum_axis(Axis(0)) + 1.0;
        let explained_variance = self.test_scatter.compute_quadratic_forms(weights) / &eigenvalues;
        let log_determinant = uniquenesses.ln().sum() + eigenvalues.ln().sum();
        let squared_mahalanobis_distance =
            (self.test_scatter.get_diagonal() / &uniquenesses).sum() - explained_variance.sum();
        -(self.test_row_count as f64 * log_determinant + squared_mahalanobis_distance) / 2.0
    }
}

/// Returns the neurons that are active in at least [`MIN_ACTIVE_TRIALS`] trials and vary in at least two folds. `None`
/// if there are fewer than 3.
fn select_neurons(
    responses_by_stimulus: &[ArrayView2<f64>],
    fold_sums_of_squares: &[Array1<f64>],
) -> Option<Vec<usize>> {
    let active_counts =
        responses_by_stimulus.iter().copied().map(count_active_trials).reduce(|sum, next| sum + next)?;
    let has_variance = |i: usize| {
        fold_sums_of_squares.iter().filter(|sums_of_squares| sums_of_squares[i].is_normal()).count() > 1
    };
    let selected_neurons = Vec::from_iter(
        (0..active_counts.len()).filter(|&i| active_counts[i] >= MIN_ACTIVE_TRIALS && has_variance(i)),
    );
    (selected_neurons.len() >= 3).then_some(selected_neurons)
}

/// Returns the scatter matrix of a fold's contrasts, and their count.
fn compute_fold_scatter(responses_by_stimulus: &[ArrayView2<f64>], fold: usize) -> (Array2<f64>, usize) {
    let neuron_count = responses_by_stimulus.first().map_or(0, |trials| trials.ncols());
    let (mut scatter, mut buffer) =
        (Array2::zeros((neuron_count, neuron_count)), Array2::zeros((ROWS_PER_PRODUCT, neuron_count)));
    let mut row_count = 0;
    for_each_contrast(responses_by_stimulus, fold, |contrast| {
        buffer.row_mut(row_count % ROWS_PER_PRODUCT).assign(contrast);
        row_count += 1;
        if row_count % ROWS_PER_PRODUCT == 0 {
            scatter += &compute_gram(buffer.view());
        }
    });
    (scatter + compute_gram(buffer.slice(ndarray::s![..row_count % ROWS_PER_PRODUCT, ..])), row_count)
}

/// Visits the Helmert contrasts of `fold`. Each is a scaled difference between a trial and the mean of the preceding
/// trials. Unlike deviations from the mean, contrasts are uncorrelated, so there is no leakage between folds.
fn for_each_contrast(
    responses_by_stimulus: &[ArrayView2<f64>],
    fold: usize,
    mut visit_contrast: impl FnMut(&Array1<f64>),
) {
    let mut contrast = Array1::zeros(responses_by_stimulus.first().map_or(0, |trials| trials.ncols()));
    let mut contrast_count = 0;
    for trials in responses_by_stimulus.iter().filter(|trials| trials.nrows() > 0) {
        let mut mean = trials.row(0).to_owned();
        for (preceding_count, trial) in trials.rows().into_iter().enumerate().skip(1) {
            let mean_weight = 1.0 / (preceding_count + 1) as f64;
            if contrast_count % FOLD_COUNT == fold {
                let weight = (1.0 - mean_weight).sqrt();
                ndarray::azip!((entry in &mut contrast, value in trial, mean in &mean) *entry = weight * (value - mean));
                visit_contrast(&contrast);
            }
            mean.zip_mut_with(&trial, |mean, value| *mean += mean_weight * (value - *mean));
            contrast_count += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use mcctl_random::RngKey;

    use super::*;

    #[test]
    fn contrasts_and_scatter_matrices_produce_the_same_model() {
        // Fewer contrasts than neurons, more contrasts than neurons, and more contrasts than `MAX_DUAL_ROWS`.
        for (trial_count, neuron_count) in [(25, 120), (101, 40), (702, 90)] {
            let generate_responses = |stimulus: u64| {
                Array2::from_shape_fn((trial_count, neuron_count), |(trial, neuron)| {
                    let key = RngKey(stimulus).fold_in(trial);
                    let shared_terms =
                        (0..3).map(|factor| key.normal(factor) * RngKey(9).fold_in(neuron).normal(factor));
                    if neuron == 7 {
                        1.0
                    } else {
                        shared_terms.sum::<f64>() + 2.0 * key.normal(3 + neuron as u64)
                    }
                })
            };
            let responses_by_stimulus = [0, 1].map(generate_responses);
            let (responses_by_stimulus, row_count) =
                (as_views(&responses_by_stimulus), 2 * (trial_count - 1));
            let expected = Dimensionality::from_scatters(&responses_by_stimulus, row_count).unwrap();
            let actual = Dimensionality::from_contrasts(&responses_by_stimulus, row_count).unwrap();
            assert_eq!(
                (actual.neuron_count, actual.factor_count, actual.converged),
                (neuron_count - 1, 3, true)
            );
            assert_eq!(
                (expected.factor_count, expected.shared_dimensionality),
                (3, actual.shared_dimensionality)
            );
            assert!((actual.percent_shared_variance - expected.percent_shared_variance).abs() < 1e-3);
            for (actual, expected) in actual.held_out_scores.iter().zip(&expected.held_out_scores).take(4) {
                assert!((actual.1 - expected.1).abs() < 1e-3, "{actual:?} {expected:?}");
            }
        }
    }
}
