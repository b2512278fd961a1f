//! The traits that a back end implements, and their inputs.

mod backend;
mod hardware;
mod images;
pub mod memory;
mod progress;
mod ranges;
mod training;

pub use backend::{
    Backend, GpuState, GpuUsage, Sampler, ShuffledLogits, Shuffler, TrialBatch, TrialPermutations,
};
pub use hardware::{Device, Hardware, Precision, read_cpu_name};
pub use images::ImagesView;
pub use progress::{Cancelled, Progress};
pub use ranges::split_range_evenly;
pub use training::{ADAM, AdamHyperparameters, EpochInput, OptimizerConfig, TrainingExample, TrainingState};
