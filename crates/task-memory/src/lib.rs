//! Estimates a task's peak host memory and selects limits under which it fits a budget. The engine batches
//! its work with [`batching`], so the estimate and the execution use the same sizes.

pub mod batching;
mod estimate;
mod limits;

pub use estimate::TaskMemory;
pub use limits::ExecutionLimits;
pub use mcctl_backend_api::memory::ExecutionTarget;
