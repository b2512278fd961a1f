//! Progress reporting and cooperative cancellation.
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

/// A running task's progress counter and cancellation flag, shared between threads.
#[derive(Debug, Default)]
pub struct Progress {
    completed_count: AtomicUsize,
    total_count: AtomicUsize,
    is_cancelled: AtomicBool,
}

/// The error with which a task stops after [`Progress::cancel`].
#[derive(Debug, thiserror::Error)]
#[error("the task was cancelled")]
pub struct Cancelled;

impl Progress {
    /// Sets the total number of work units.
    pub fn set_total_count(&self, unit_count: usize) {
        self.total_count.store(unit_count, Relaxed);
    }

    /// Adds `unit_count` completed work units. Fails if the task has been cancelled.
    pub fn advance(&self, unit_count: usize) -> Result<(), Cancelled> {
        self.completed_count.fetch_add(unit_count, Relaxed);
        if self.is_cancelled() { Err(Cancelled) } else { Ok(()) }
    }

    /// Returns the completed fraction, from 0 to 1.
    pub fn get_completed_fraction(&self) -> f64 {
        (self.completed_count.load(Relaxed) as f64 / self.total_count.load(Relaxed).max(1) as f64).min(1.0)
    }

    /// Makes every later call of [`Self::advance`] fail.
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
    }

    /// Returns whether [`Self::cancel`] has been called.
    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Relaxed)
    }
}
