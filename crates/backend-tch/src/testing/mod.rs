//! Support for tests and benchmarks without a GPU. Compiled only with the `testing` feature.

mod op_counts;
mod simulated_gpu;

pub use op_counts::OpCounts;
pub(crate) use op_counts::record_download;
pub use simulated_gpu::{SimulatedGpu, create_simulated_gpus};
