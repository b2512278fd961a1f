//! Linear decoders that measure how accuracy saturates with population size, on intact and on shuffled trials (Pan,
//! Coen-Cagli and Schwartz 2021).
//!
//! Collect the training trials in a [`TrainingSet`], fit [`Decoders`], score each test image, merge the [`Scores`] in
//! image order, and summarize them. No result depends on the thread count.
//!
//! This is the only crate that links OpenBLAS, so only the worker may depend on it, directly or indirectly.

mod blas;
mod decoders;
mod design_matrix;
mod error;
mod hessian;
mod kernels;
mod margins;
mod newton;
mod platt;
mod scores;
mod svm;
mod training_set;

pub use blas::disable_blas_threading;
pub use decoders::Decoders;
pub use error::{DecodingError, IsCancelledFn};
pub use scores::Scores;
pub use svm::Svm;
pub use training_set::{ShuffleFn, TrainingSet};
