//! Groups a sweep's results by network configuration, for the figures and the scorecard.

mod ablations;
pub mod arrays;
mod baseline;
mod epoch_series;
mod grouped_results;
mod model_group;
mod paper;
mod sample;
mod selection;
pub mod statistics;
mod test_condition;

pub use ablations::Ablations;
pub use epoch_series::{AnalysisOutput, DecoderResults, EpochSeries, LayerPopulations, LayerSummaries};
pub use grouped_results::GroupedResults;
pub use model_group::ModelGroup;
pub use sample::{ReplicateAxis, Sample, SampleSummary, compute_mean};
pub use selection::SettingSelector;
