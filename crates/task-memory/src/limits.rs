//! Limits that trade speed for lower memory use.

use anyhow::Result;

/// Bounds on a task's parallelism and buffering. They never affect its result.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ExecutionLimits {
    /// The maximum number of threads.
    pub thread_count: usize,
    /// The number of rows of the last feature map that the shuffle test stores at a time. `None` stores all.
    pub band_height: Option<usize>,
}

impl ExecutionLimits {
    /// No limits.
    pub const NONE: Self = Self { thread_count: usize::MAX, band_height: None };

    /// Runs `operation` in the current rayon pool, or in a smaller one if `thread_count` requires it.
    pub fn install<T: Send>(self, operation: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        if self.thread_count >= rayon::current_num_threads() {
            return operation();
        }
        rayon::ThreadPoolBuilder::new().num_threads(self.thread_count).build()?.install(operation)
    }
}
