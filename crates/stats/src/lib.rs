//! Statistics of trial-to-trial variability. This crate does no I/O, and all randomness comes from the caller's key.
//!
//! Responses are indexed `[trial, neuron]`. Variances divide by n - 1, and sums are centered and accumulated in `f64`.
//! An undefined statistic is `None`, and means report how many terms were excluded. [`PopulationStatistics::compute`]
//! is the entry point that computes every statistic.

mod accuracy;
mod analysis;
mod blocks;
mod bootstrap;
mod bounds;
mod distance_regression;
mod drift;
pub mod factor;
mod geometry;
mod inference;
pub mod information;
mod mean_matching;
mod memory;
mod missing;
mod moments;
mod pairs;
mod population;
mod results;
pub mod saturation;
mod selection;
mod serde_f32;
pub mod similarity;

pub use accuracy::{AccuracyAccumulator, AccuracyCounter, AccuracyCounts, ShuffleCounts};
pub use analysis::{
    AnalysisOptions, ConfidenceIntervals, ExtendedStatistics, PopulationStatistics, ResponseKind,
};
pub use bounds::Bounds;
pub use distance_regression::{DistanceBin, DistanceRegression};
pub use drift::{detrend, estimate_detrend_bytes};
pub use geometry::SubspaceOverlap;
pub use inference::{Estimate, TTest, compute_correlation, compute_quantile, fit_line};
pub use information::FisherInformation;
pub use mean_matching::{MeanMatchedFano, compute_mean_matched_fano};
pub use memory::MemoryModel;
pub use moments::{Moments, shuffle_trials};
pub use population::{
    CorrelationKind, GeometricMean, PairCorrelations, PairMean, PopulationSummary, PopulationSums,
};
pub use results::{EpochSummary, LayerSummary, LayerSums};
pub use selection::{as_views, select_columns, select_responses};
