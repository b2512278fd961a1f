//! Fano factors and pairwise correlations of one population, over many stimuli (Pan, Coen-Cagli and Schwartz 2021,
//! Figures 2 and 3).

mod correlations;
mod summary;
mod sums;

pub use correlations::{CorrelationKind, PairCorrelations};
pub use summary::{GeometricMean, PairMean, PopulationSummary};
pub use sums::PopulationSums;
pub(crate) use sums::{BATCH_VALUE_COUNT, MAX_SHARDS};
