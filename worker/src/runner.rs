//! Runs tasks on a back end, and determines how many can run concurrently.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use mcctl_backend_api::{Backend, GpuState, GpuUsage, Progress};
use mcctl_engine::{TaskInputs, TaskOutcome};
use mcctl_proto::wire;
use mcctl_spec::{Hardware, Task, TaskPayload};
use mcctl_task_memory::TaskMemory;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::memory::MemoryBudget;

/// The bounds on concurrent measurement tasks per GPU, where setup can take longer than sampling.
const MEASUREMENT_SLOT_RANGE: std::ops::RangeInclusive<usize> = 2..=8;
const CORES_PER_MEASUREMENT: usize = 2;

/// Computes tasks for a [`crate::Worker`].
pub trait TaskRunner: Send + Sync + 'static {
    /// Returns the hardware to record in each result.
    fn get_hardware(&self) -> Hardware;

    /// Runs `task` on the calling thread, and fails if `progress` is canceled.
    fn run_task(&self, task: &Task, inputs: &TaskInputs, progress: &Progress) -> Result<TaskOutcome>;

    /// Returns the GPU state to report in heartbeats, or `None` on a CPU.
    fn get_gpu_state(&self) -> Option<wire::GpuInfo> {
        None
    }

    /// Returns whether any task is running.
    fn is_busy(&self) -> bool {
        false
    }

    /// Returns `None` if tasks need no memory reservation.
    fn memory_budget(&self) -> Option<Arc<MemoryBudget>> {
        None
    }
}

/// The [`TaskRunner`] that runs tasks through the engine, on one back end.
pub struct EngineRunner {
    backend: Box<dyn Backend>,
    core_count: usize,
    memory_budget: Arc<MemoryBudget>,
    /// The GPU's initial training slot count, which is also its maximum. `None` on a CPU.
    training_slot_count: Option<usize>,
    /// One single-thread pool per network on a GPU, so that its evaluation does not queue behind statistics.
    /// Pools are reused because libtorch caches convolution plans per thread.
    idle_training_pools: Mutex<Vec<ThreadPool>>,
    /// Each running task holds a clone.
    running_token: Arc<()>,
}

impl EngineRunner {
    /// `core_count` is this worker's share of the CPU cores. Workers of one process share `memory_budget`.
    pub fn new(backend: Box<dyn Backend>, core_count: usize, memory_budget: Arc<MemoryBudget>) -> Self {
        let (training_slot_count, (idle_training_pools, running_token)) =
            (backend.get_gpu_state().map(|gpu_state| gpu_state.training_slot_count), Default::default());
        Self { backend, core_count, memory_budget, training_slot_count, idle_training_pools, running_token }
    }

    /// Returns the maximum number of concurrent tasks.
    pub fn get_slot_count(&self) -> usize {
        self.training_slot_count.map_or(self.core_count, |training_slot_count| {
            training_slot_count + self.get_measurement_slot_count()
        })
    }

    fn get_measurement_slot_count(&self) -> usize {
        (self.core_count / CORES_PER_MEASUREMENT)
            .clamp(*MEASUREMENT_SLOT_RANGE.start(), *MEASUREMENT_SLOT_RANGE.end())
    }
}

impl TaskRunner for EngineRunner {
    fn get_hardware(&self) -> Hardware {
        self.backend.get_hardware()
    }

    fn run_task(&self, task: &Task, inputs: &TaskInputs, progress: &Progress) -> Result<TaskOutcome> {
        let limits = self.memory_budget.select_limits(&TaskMemory::new(task, self.memory_budget.target()))?;
        let (_running_token, run_with_limits) = (self.running_token.clone(), || {
            mcctl_engine::run_task_with_limits(&*self.backend, task, inputs, progress, limits)
        });
        if self.training_slot_count.is_none() || task.payload != TaskPayload::Train {
            return run_with_limits();
        }
        let lock_idle_pools = || self.idle_training_pools.lock().unwrap_or_else(PoisonError::into_inner);
        let idle_pool = lock_idle_pools().pop();
        let training_pool = idle_pool.map_or_else(|| ThreadPoolBuilder::new().num_threads(1).build(), Ok)?;
        let outcome = training_pool.install(run_with_limits);
        lock_idle_pools().push(training_pool);
        outcome
    }

    fn get_gpu_state(&self) -> Option<wire::GpuInfo> {
        let GpuState { training_slot_count: training_slots, usage, fast_paths } =
            self.backend.get_gpu_state()?;
        let usage = usage.map(|GpuUsage { total_bytes, used_bytes, utilization_percent }| wire::GpuUsage {
            total_bytes,
            used_bytes,
            utilization_percent,
        });
        Some(wire::GpuInfo {
            training_slots: training_slots as u32,
            measurement_slots: self.get_measurement_slot_count() as u32,
            fast_paths,
            usage,
        })
    }

    fn is_busy(&self) -> bool {
        Arc::strong_count(&self.running_token) > 1
    }

    fn memory_budget(&self) -> Option<Arc<MemoryBudget>> {
        Some(self.memory_budget.clone())
    }
}
