//! Divides a process's memory limit among the tasks of its workers.

use std::sync::Arc;

use anyhow::{Result, ensure};
use mcctl_backend_api::Backend;
use mcctl_spec::memory::format_insufficient_memory;
use mcctl_spec::{Digest, Task};
use mcctl_task_memory::{ExecutionLimits, ExecutionTarget, TaskMemory};
use tokio::sync::{Mutex, watch};

/// Admits tasks in FIFO order, as long as their estimated peak memory fits.
pub struct MemoryBudget {
    target: ExecutionTarget,
    thread_count: usize,
    /// The process's memory limit. A task that needs more is rejected.
    granted_bytes: usize,
    /// This process's share of the limit, given other local workers. A task that needs more runs exclusively.
    share_bytes: usize,
    admitted_requests: watch::Sender<Vec<MemoryRequest>>,
    /// Admits tasks in order, so that small ones do not starve a large one.
    admission_lock: Mutex<()>,
}

#[derive(Clone, Copy, PartialEq)]
struct MemoryRequest {
    dataset_digest: Digest,
    dataset_bytes: usize,
    /// Excludes the data set, which tasks share.
    task_bytes: usize,
}

/// Releases a task's memory when it is dropped.
pub struct Reservation {
    budget: Arc<MemoryBudget>,
    request: MemoryRequest,
}

/// Returns the memory model that applies to `backend`.
pub fn get_execution_target(backend: &dyn Backend) -> ExecutionTarget {
    match backend.get_gpu_state() {
        Some(_) => ExecutionTarget::Gpu,
        None if backend.get_hardware().backend == "native" => ExecutionTarget::Native,
        None => ExecutionTarget::TorchCpu,
    }
}

impl MemoryBudget {
    /// `granted_bytes` is the process's memory limit, and `share_bytes` its share among local workers.
    pub fn new(
        target: ExecutionTarget,
        thread_count: usize,
        granted_bytes: usize,
        share_bytes: usize,
    ) -> Self {
        let (admitted_requests, admission_lock) = Default::default();
        Self { target, thread_count, granted_bytes, share_bytes, admitted_requests, admission_lock }
    }

    /// Returns the memory model of this process's back end.
    pub fn target(&self) -> ExecutionTarget {
        self.target
    }

    /// Returns the capacity of each cache. Caches use memory that is excluded from the task budget.
    pub fn get_cache_bytes(&self) -> usize {
        self.share_bytes / 32
    }

    /// Returns the limits at which a task fits in the budget. Fails if it exceeds the process's memory limit.
    pub fn select_limits(&self, task_memory: &TaskMemory) -> Result<ExecutionLimits> {
        let required_bytes = task_memory.get_min_worker_bytes();
        ensure!(
            required_bytes <= self.granted_bytes,
            "the task {}; increase the worker's memory, or see `mcctl plan` for the settings to reduce",
            format_insufficient_memory(required_bytes, self.granted_bytes)
        );
        Ok(task_memory.select_limits(self.thread_count, self.target.get_task_budget_bytes(self.share_bytes)))
    }

    /// Waits until `task` fits in addition to the existing reservations.
    pub async fn reserve(self: Arc<Self>, task: &Task) -> Result<Reservation> {
        let task_memory = TaskMemory::new(task, self.target);
        let dataset_bytes = task_memory.get_dataset_bytes();
        let task_bytes = task_memory.get_peak_bytes(self.select_limits(&task_memory)?) - dataset_bytes;
        let request = MemoryRequest {
            dataset_digest: task.training_config.split.data_digest,
            dataset_bytes,
            task_bytes,
        };
        let budget_bytes = self.target.get_task_budget_bytes(self.share_bytes);
        let _admission_guard = self.admission_lock.lock().await;
        let fits_in_budget = |requests: &Vec<MemoryRequest>| {
            requests.is_empty() || sum_requested_bytes(requests, request) <= budget_bytes
        };
        drop(self.admitted_requests.subscribe().wait_for(fits_in_budget).await?);
        self.admitted_requests.send_modify(|requests| requests.push(request));
        Ok(Reservation { budget: self.clone(), request })
    }
}

/// Returns the total bytes of `requests` and `new_request`, counting each data set once.
fn sum_requested_bytes(requests: &[MemoryRequest], new_request: MemoryRequest) -> usize {
    let mut dataset_digests = std::collections::HashSet::new();
    let get_bytes = |request: &MemoryRequest| {
        request.task_bytes
            + if dataset_digests.insert(request.dataset_digest) { request.dataset_bytes } else { 0 }
    };
    requests.iter().chain([&new_request]).map(get_bytes).sum()
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.admitted_requests.send_modify(|requests| {
            if let Some(index) = requests.iter().position(|request| *request == self.request) {
                requests.swap_remove(index);
            }
        });
    }
}
