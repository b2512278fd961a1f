//! Maximum-likelihood factor analysis, and the eigenmodes and dimensionality of shared variability.

mod dimensionality;
mod fit;
mod modes;
mod stimulus;
mod subspace;
mod symmetric;

pub use dimensionality::Dimensionality;
pub(crate) use dimensionality::{FOLD_COUNT, is_matrix_free};
pub use fit::{FactorError, FactorModel, MIN_UNIQUENESS, fit_factor_model};
pub use modes::{FitCounts, ModeSummary, ModeSums, Spectrum};
pub use stimulus::{
    FACTOR_COUNT, MAX_FACTOR_NEURONS, MIN_FACTOR_NEURONS, compute_top_mode_shares, covariance_to_correlation,
};
pub(crate) use stimulus::{list_fit_candidates, refit_top_mode_shares};
pub(crate) use subspace::{Eigensolver, MAX_DUAL_ROWS};
pub(crate) use symmetric::{ImplicitGram, SymmetricMatrix};
