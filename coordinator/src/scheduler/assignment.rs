//! Selects the next task for a worker.

use mcctl_spec::{TaskId, TaskIndex};

use super::Scheduler;
use super::task::{SlotKind, SweepKey};
use super::worker::WorkerEntry;

impl Scheduler {
    /// Selects from the sweep in the worker's pool with the fewest running tasks. Ties are broken by the lowest
    /// `last_lease_number`.
    pub(super) fn select_next_task(&self, worker: &WorkerEntry) -> Option<(SweepKey, TaskIndex, TaskId)> {
        let sweeps =
            self.sweeps.iter().filter(|(_, sweep)| sweep.pool_id == worker.pool_id && !sweep.has_ended());
        let has_queued_tasks = |kind: SlotKind| sweeps.clone().any(|(_, sweep)| sweep.has_queued_tasks(kind));
        // No load balancing is needed if there are enough tasks to assign every worker one more than `worker` has.
        let has_enough_tasks = || {
            sweeps.clone().map(|(_, sweep)| sweep.open_task_count()).sum::<usize>()
                >= self.workers.len() * (worker.leased_tasks.len() + 1)
        };
        let is_eligible_by_slot_kind = SlotKind::ALL.map(|kind| {
            has_queued_tasks(kind)
                && self.has_free_slot(worker, kind)
                && (has_enough_tasks() || !self.has_less_loaded_worker(worker, kind))
        });
        let candidates = sweeps.clone().filter_map(|(&sweep_key, sweep)| {
            let candidate = sweep
                .queued_tasks(is_eligible_by_slot_kind)
                .find(|&(_, task_id)| self.can_assign(worker, task_id))?;
            Some(((sweep.running_task_count(), sweep.last_lease_number), sweep_key, candidate))
        });
        candidates.min().map(|(_, sweep_key, (task_index, task_id))| (sweep_key, task_index, task_id))
    }

    /// Returns whether `worker`'s host is quarantined.
    pub(super) fn is_quarantined(&self, worker: &WorkerEntry) -> bool {
        self.hosts.get(&worker.info.host).is_some_and(|host| host.is_quarantined())
    }

    /// Returns whether `candidate` is eligible to run a task instead of `worker`.
    pub(super) fn can_substitute(&self, candidate: &WorkerEntry, worker: &WorkerEntry) -> bool {
        candidate.pool_id == worker.pool_id && !candidate.is_draining && !self.is_quarantined(candidate)
    }

    fn can_assign(&self, worker: &WorkerEntry, task_id: TaskId) -> bool {
        !worker.released_tasks.contains(&task_id) && !self.should_retry_on_other_host(task_id, worker)
    }

    /// Returns whether a worker with fewer leases has a free slot. This load-balances a small sweep across all
    /// its workers.
    fn has_less_loaded_worker(&self, worker: &WorkerEntry, kind: SlotKind) -> bool {
        !worker.leased_tasks.is_empty()
            && self.workers.values().any(|candidate| {
                candidate.leased_tasks.len() < worker.leased_tasks.len()
                    && candidate.free_slot_count > 0
                    && self.can_substitute(candidate, worker)
                    && self.has_free_slot(candidate, kind)
            })
    }

    /// A GPU has separate slots for training and measurement, so that queued measurements cannot leave it
    /// idle.
    fn has_free_slot(&self, worker: &WorkerEntry, kind: SlotKind) -> bool {
        let Some(gpu) = &worker.info.gpu else { return true };
        let slot_count = match kind {
            SlotKind::Training => gpu.training_slots,
            SlotKind::Measurement => gpu.measurement_slots,
        };
        let leased_tasks =
            worker.leased_tasks.keys().filter_map(|task_id| self.tasks.get(task_id)?.dependents.first());
        leased_tasks.filter(|&&(_, task_index)| SlotKind::from(task_index) == kind).count()
            < slot_count as usize
    }
}
