//! Maximum-likelihood factor analysis, by bounded optimization over the log uniquenesses (Jöreskog 1967,
//! Psychometrika 32:443).

use std::cell::RefCell;
use std::convert::Infallible;

use basin::{
    BoxBounds, ConstraintDescription, ConstraintSet, Constraints, CostFunction, Executor, FirstOrderState,
    Gradient, Lbfgsb,
};
use mcctl_algebra::Eigenpairs;
use ndarray::{Array1, Array2, ArrayView2, Axis, aview1};

use super::subspace::Eigensolver;
use super::symmetric::SymmetricMatrix;

/// The lower bound on a uniqueness, the same as in MATLAB's `factoran`.
pub const MIN_UNIQUENESS: f64 = 0.005;
const MAX_ITERATIONS: u64 = 2000;
/// L-BFGS-B sometimes stops at a non-zero gradient, and continues after a restart clears its history.
const MAX_RESTARTS: usize = 3;
pub(super) const GRADIENT_TOLERANCE: f64 = 1e-6;
/// The gradient tolerance for held-out likelihoods and resamples, whose sampling error is far larger.
pub(super) const COARSE_TOLERANCE: f64 = CONVERGENCE_THRESHOLD;
/// The eigensolver's tolerance as a fraction of the gradient tolerance.
const EIGEN_TOLERANCE_RATIO: f64 = 0.1;
const COST_TOLERANCE: f64 = 1e-12;
/// A fit has converged if no entry of the projected gradient exceeds this, regardless of why the optimizer stopped.
const CONVERGENCE_THRESHOLD: f64 = 1e-3;
/// The maximum deviation of the input from a valid correlation matrix. It allows for `f32` rounding.
const INPUT_TOLERANCE: f64 = 1e-5;

/// The model `correlation = loadings * loadings^T + diag(uniquenesses)`.
#[derive(Clone, Debug, PartialEq)]
pub struct FactorModel {
    /// `[neuron, factor]`, unrotated, in descending order of eigenvalue. A redundant factor is all zeros.
    pub loadings: Array2<f64>,
    /// Each neuron's private variance as a fraction of its total, from [`MIN_UNIQUENESS`] to 1.
    pub uniquenesses: Array1<f64>,
    /// Whether the projected gradient is within tolerance.
    pub converged: bool,
    /// Whether any uniqueness is at [`MIN_UNIQUENESS`].
    pub is_heywood_case: bool,
    /// The Gaussian log likelihood per trial of the standardized responses, as in scikit-learn's `score`.
    pub log_likelihood: f64,
}

/// Invalid input to [`fit_factor_model`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FactorError {
    #[error(
        "invalid correlation matrix: expected a symmetric matrix with entries in [-1, 1] and a unit diagonal; remove constant neurons"
    )]
    NotACorrelationMatrix,
    #[error(
        "cannot fit {factor_count} factors to {neuron_count} neurons: the factor count must be less than the neuron count"
    )]
    TooManyFactors { factor_count: usize, neuron_count: usize },
}

/// Fits a model with `factor_count` factors, which may be 0, to `correlation[neuron, neuron]`.
///
/// With weak correlations the likelihood has several local maxima. This returns the one that L-BFGS-B reaches from
/// Jöreskog's initial point, which is deterministic but not always the global maximum.
pub fn fit_factor_model(
    correlation: ArrayView2<f64>,
    factor_count: usize,
) -> Result<FactorModel, FactorError> {
    fit_with_tolerance(correlation, factor_count, GRADIENT_TOLERANCE)
}

pub(super) fn fit_with_tolerance(
    correlation: ArrayView2<f64>,
    factor_count: usize,
    tolerance: f64,
) -> Result<FactorModel, FactorError> {
    let neuron_count = correlation.nrows();
    let is_valid_entry = |((i, j), &r): ((usize, usize), &f64)| {
        let expected = if i == j { 1.0 } else { correlation[[j, i]].clamp(-1.0, 1.0) };
        (r - expected).abs() <= INPUT_TOLERANCE
    };
    if !correlation.is_square() || !correlation.indexed_iter().all(is_valid_entry) {
        return Err(FactorError::NotACorrelationMatrix);
    }
    if factor_count >= neuron_count {
        return Err(FactorError::TooManyFactors { factor_count, neuron_count });
    }
    let symmetric_correlation =
        Array2::from_shape_fn((neuron_count, neuron_count), |(i, j)| correlation[[i.max(j), i.min(j)]]);
    let initial_point = compute_initial_point(&symmetric_correlation, factor_count)?;
    Ok(WarmStartFitter {
        log_uniquenesses: initial_point,
        ..WarmStartFitter::new(SymmetricMatrix::Dense(symmetric_correlation))
    }
    .fit_with_restarts(factor_count, tolerance))
}

/// Returns Jöreskog's initial log uniquenesses.
fn compute_initial_point(correlation: &Array2<f64>, factor_count: usize) -> Result<Vec<f64>, FactorError> {
    let shrinkage = 1.0 - factor_count as f64 / (2 * correlation.nrows()) as f64;
    let precisions = compute_precisions(correlation).ok_or(FactorError::NotACorrelationMatrix)?;
    Ok(precisions.iter().map(|precision| (shrinkage / precision).clamp(MIN_UNIQUENESS, 1.0).ln()).collect())
}

/// Fits a sequence of models to one correlation matrix. Each fit starts from the previous solution, and the first
/// from uniquenesses of 1.
pub(super) struct WarmStartFitter<'a> {
    correlation: SymmetricMatrix<'a>,
    log_uniquenesses: Vec<f64>,
    solver: RefCell<Eigensolver>,
}

impl<'a> WarmStartFitter<'a> {
    pub fn new(correlation: SymmetricMatrix<'a>) -> Self {
        Self {
            log_uniquenesses: vec![0.0; correlation.get_diagonal().len()],
            correlation,
            solver: RefCell::default(),
        }
    }

    /// Fits to [`COARSE_TOLERANCE`], without restarts.
    pub fn fit_coarsely(&mut self, factor_count: usize) -> FactorModel {
        self.optimize(factor_count, COARSE_TOLERANCE)
    }

    /// Restarts the optimizer until the fit converges, at most [`MAX_RESTARTS`] times.
    pub fn fit_with_restarts(mut self, factor_count: usize, tolerance: f64) -> FactorModel {
        let mut model = self.optimize(factor_count, tolerance);
        for _ in 0..MAX_RESTARTS {
            if model.converged {
                break;
            }
            model = self.optimize(factor_count, tolerance);
        }
        model
    }

    fn optimize(&mut self, factor_count: usize, tolerance: f64) -> FactorModel {
        let (correlation, solver, bounds) =
            (&self.correlation, &self.solver, &create_bounds(self.log_uniquenesses.len()));
        let profile_likelihood = ProfileLikelihood { correlation, factor_count, bounds, solver, tolerance };
        self.log_uniquenesses = profile_likelihood.minimize(std::mem::take(&mut self.log_uniquenesses));
        profile_likelihood.build_model(&self.log_uniquenesses)
    }
}

/// Returns the lower and upper bounds of the log uniquenesses.
fn create_bounds(neuron_count: usize) -> [Vec<f64>; 2] {
    [vec![MIN_UNIQUENESS.ln(); neuron_count], vec![0.0; neuron_count]]
}

/// The cost log|S| + trace(S^-1 R) of a model covariance S for the correlation matrix R, as a function of the log
/// uniquenesses only. Given those, the optimal loadings follow from the top eigenvectors of R scaled by them.
#[derive(Clone, Copy)]
struct ProfileLikelihood<'a, 'b> {
    correlation: &'a SymmetricMatrix<'b>,
    factor_count: usize,
    bounds: &'a [Vec<f64>; 2],
    solver: &'a RefCell<Eigensolver>,
    /// The projected gradient tolerance.
    tolerance: f64,
}

struct Evaluation {
    cost: f64,
    gradient: Vec<f64>,
    /// `[factor, neuron]`, in units of each neuron's unique standard deviation.
    loadings: Array2<f64>,
}

impl ProfileLikelihood<'_, '_> {
    /// Returns the point at which L-BFGS-B stops, or `initial_point` if it fails.
    fn minimize(self, initial_point: Vec<f64>) -> Vec<f64> {
        let solver = Lbfgsb::new()
            .with_absolute_projected_gradient_tolerance(self.tolerance)
            .with_relative_cost_reduction_tolerance(COST_TOLERANCE);
        let executor =
            Executor::new(self, solver, FirstOrderState::new(initial_point.clone())).max_iter(MAX_ITERATIONS);
        executor.run().map_or(initial_point, |result| result.param().clone())
    }

    fn evaluate(&self, log_uniquenesses: &[f64]) -> Evaluation {
        let scale: Vec<f64> =
            log_uniquenesses.iter().map(|log_uniqueness| (-log_uniqueness / 2.0).exp()).collect();
        let Eigenpairs { values, vectors: mut loadings } = self.solver.borrow_mut().solve(
            self.correlation,
            &scale,
            self.factor_count,
            EIGEN_TOLERANCE_RATIO * self.tolerance,
        );
        let diagonal = self.correlation.get_diagonal() * &aview1(&scale).pow2();
        let mut cost = aview1(log_uniquenesses).sum() + diagonal.sum();
        let mut gradient = 1.0 - diagonal;
        for (value, mut loading) in values.into_iter().zip(loadings.outer_iter_mut()) {
            let excess_eigenvalue = (value - 1.0).max(0.0);
            cost += excess_eigenvalue.ln_1p() - excess_eigenvalue;
            loading *= excess_eigenvalue.sqrt();
            gradient.zip_mut_with(&loading, |derivative, loading| *derivative += loading * loading);
        }
        Evaluation { cost, gradient: gradient.to_vec(), loadings }
    }

    fn build_model(&self, log_uniquenesses: &[f64]) -> FactorModel {
        let Evaluation { cost, gradient, loadings } = self.evaluate(log_uniquenesses);
        let lower_bound = MIN_UNIQUENESS.ln();
        let is_stationary = |(log_uniqueness, derivative): (&f64, f64)| {
            ((log_uniqueness - derivative).clamp(lower_bound, 0.0) - log_uniqueness).abs()
                <= CONVERGENCE_THRESHOLD
        };
        let uniquenesses = aview1(log_uniquenesses).exp().clamp(MIN_UNIQUENESS, 1.0);
        FactorModel {
            loadings: loadings.reversed_axes() * uniquenesses.sqrt().insert_axis(Axis(1)),
            converged: log_uniquenesses.iter().zip(gradient).all(is_stationary),
            is_heywood_case: log_uniquenesses
                .iter()
                .any(|log_uniqueness| log_uniqueness - lower_bound <= GRADIENT_TOLERANCE),
            log_likelihood: -(cost + uniquenesses.len() as f64 * std::f64::consts::TAU.ln()) / 2.0,
            uniquenesses,
        }
    }
}

/// Returns the diagonal of the inverse of `correlation`, or of its pseudo-inverse if it is singular.
fn compute_precisions(correlation: &Array2<f64>) -> Option<Array1<f64>> {
    const SINGULARITY_THRESHOLD: f64 = 1e-13;
    let cholesky_precisions = mcctl_algebra::compute_inverse_diagonal(correlation.view());
    cholesky_precisions
        .filter(|precisions| precisions.iter().all(|precision| precision * SINGULARITY_THRESHOLD < 1.0))
        .or_else(|| {
            let (values, vectors) = mcctl_algebra::compute_eigenpairs(correlation.view())?;
            Some(
                values
                    .mapv(|value| if value > SINGULARITY_THRESHOLD { value.recip() } else { 0.0 })
                    .dot(&vectors.pow2()),
            )
        })
}

impl CostFunction for ProfileLikelihood<'_, '_> {
    type Param = Vec<f64>;
    type Output = f64;
    type Error = Infallible;

    fn cost(&self, log_uniquenesses: &Vec<f64>) -> Result<f64, Infallible> {
        Ok(self.evaluate(log_uniquenesses).cost)
    }
}

impl Gradient for ProfileLikelihood<'_, '_> {
    type Gradient = Vec<f64>;

    fn gradient(&self, log_uniquenesses: &Vec<f64>) -> Result<Vec<f64>, Infallible> {
        Ok(self.evaluate(log_uniquenesses).gradient)
    }

    fn cost_and_gradient(&self, log_uniquenesses: &Vec<f64>) -> Result<(f64, Vec<f64>), Infallible> {
        let Evaluation { cost, gradient, .. } = self.evaluate(log_uniquenesses);
        Ok((cost, gradient))
    }
}

impl Constraints for ProfileLikelihood<'_, '_> {
    type Set = ConstraintSet<BoxBounds<Vec<f64>>>;

    fn constraints(&self) -> <Self::Set as ConstraintDescription>::Borrowed<'_> {
        ConstraintSet::new().with_bounds(BoxBounds::new(Some(&self.bounds[0]), Some(&self.bounds[1])))
    }
}
