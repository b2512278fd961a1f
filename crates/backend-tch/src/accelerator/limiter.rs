//! Limits concurrent GPU operations so that they fit in device memory.
//!
//! On CUDA out-of-memory, an operation is retried with the concurrency limit halved, which changes no result.
//! Its own memory use is reduced only if it fails at concurrency 1.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use anyhow::Result;

/// The concurrency limit doubles after this many operations without an out-of-memory error.
const SUCCESSES_PER_LIMIT_INCREASE: usize = 50;

/// A semaphore with two priorities, whose limit adapts to out-of-memory errors.
pub struct ConcurrencyLimiter {
    max_limit: usize,
    state: Mutex<LimiterState>,
    state_changed: Condvar,
}

struct LimiterState {
    limit: usize,
    running_count: usize,
    high_priority_waiter_count: usize,
    success_count: usize,
    acquisition_count: u64,
}

struct Permit<'a> {
    limiter: &'a ConcurrencyLimiter,
    /// The value of `acquisition_count` at acquisition, if no other permit was held then.
    exclusive_acquisition_index: Option<u64>,
}

impl ConcurrencyLimiter {
    /// Creates a limiter whose concurrency limit starts at, and never exceeds, `max_limit`.
    pub fn new(max_limit: usize) -> Self {
        Self {
            max_limit,
            state: Mutex::new(LimiterState {
                limit: max_limit,
                running_count: 0,
                high_priority_waiter_count: 0,
                success_count: 0,
                acquisition_count: 0,
            }),
            state_changed: Condvar::new(),
        }
    }

    /// Returns the current concurrency limit.
    pub fn limit(&self) -> usize {
        self.lock_state().limit
    }

    /// Runs `attempt` under a permit. After an out-of-memory error, calls `recover` with whether the attempt
    /// ran exclusively, and retries if that returns `true`.
    pub fn run_with_retries<T>(
        &self,
        is_high_priority: bool,
        mut attempt: impl FnMut() -> Result<T>,
        mut recover: impl FnMut(bool) -> Result<bool>,
    ) -> Result<T> {
        loop {
            let permit = self.acquire_permit(is_high_priority);
            match attempt() {
                Err(error) if is_out_of_memory(&error) => {
                    let mut state = self.lock_state();
                    let was_exclusive = permit.exclusive_acquisition_index == Some(state.acquisition_count);
                    if !was_exclusive {
                        (state.limit, state.success_count) =
                            (state.limit.min(state.running_count / 2).max(1), 0);
                    }
                    tracing::warn!(concurrency_limit = state.limit, was_exclusive, "CUDA out of memory");
                    drop(state);
                    if !recover(was_exclusive)? {
                        return Err(error.context(
"CUDA out of memory at concurrency 1; reduce `train.batch_size` or `model.channels`, \
                             or use a GPU with more memory"));
                    }
                }
                result => {
                    let mut state = self.lock_state();
                    state.success_count += 1;
                    if state.success_count.is_multiple_of(SUCCESSES_PER_LIMIT_INCREASE) {
                        state.limit = self.max_limit.min(2 * state.limit);
                    }
                    return result;
                }
            }
        }
    }

    fn acquire_permit(&self, is_high_priority: bool) -> Permit<'_> {
        let mut state = self.lock_state();
        state.high_priority_waiter_count += usize::from(is_high_priority);
        let must_wait = |state: &mut LimiterState| {
            state.running_count >= state.limit || !is_high_priority && state.high_priority_waiter_count > 0
        };
        let mut state =
            self.state_changed.wait_while(state, must_wait).unwrap_or_else(PoisonError::into_inner);
        state.high_priority_waiter_count -= usize::from(is_high_priority);
        state.running_count += 1;
        state.acquisition_count += 1;
        self.state_changed.notify_all();
        Permit {
            limiter: self,
            exclusive_acquisition_index: (state.running_count == 1).then_some(state.acquisition_count),
        }
    }

    fn lock_state(&self) -> MutexGuard<'_, LimiterState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.limiter.lock_state().running_count -= 1;
        self.limiter.state_changed.notify_all();
    }
}

/// Matches on the message, because libtorch's errors are untyped. cuDNN reports "unable to find an engine"
/// when it cannot allocate a workspace.
pub fn is_out_of_memory(error: &anyhow::Error) -> bool {
    let message = format!("{error:#}");
    ["out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED", "unable to find an engine"]
        .iter()
        .any(|pattern| message.contains(pattern))
}
