//! Task leases: granting them, renewing them on each pull, and expiring them.

use std::collections::BTreeSet;
use std::time::Duration;

use itertools::Itertools;
use mcctl_proto::{Lease, PullRequest, PullResponse, TaskState, wire};
use mcctl_spec::{Digest, TaskId};

use super::Scheduler;
use super::task::{SchedulingState, Time};
use super::worker::{PoolDemand, WorkerEntry};

/// A worker's leases expire when it has sent no pull request for this long.
pub const LEASE_TIMEOUT: Duration = Duration::from_secs(30);
/// A worker that has had no task for this long is shut down, which frees its allocation.
const IDLE_TIMEOUT: Duration = Duration::from_secs(20);

impl Scheduler {
    /// Reconciles the worker's leases with those listed in `request`. Returns false if a newer request was
    /// already handled.
    pub fn handle_pull(&mut self, request: PullRequest, now: Time) -> bool {
        let PullRequest {
            worker: info,
            pool_id,
            sequence_number: sequence,
            free_slot_count: free_slots,
            leased_tasks,
            is_draining,
        } = request;
        let (worker_id, gpu) = (info.id.clone(), info.gpu.clone());
        let worker = self.workers.entry(worker_id.clone()).or_insert_with(|| {
            tracing::info!(worker = info.allocation, host = info.host, device = info.model, "worker joined");
            let (leased_tasks, released_tasks) = Default::default();
            WorkerEntry {
                info,
                pool_id,
                is_draining,
                completed_task_count: 0,
                leased_tasks,
                released_tasks,
                free_slot_count: free_slots,
                sequence_number: 0,
                last_heartbeat_time: now,
                last_busy_time: now,
            }
        });
        if sequence <= worker.sequence_number {
            return false;
        }
        (worker.sequence_number, worker.free_slot_count, worker.is_draining, worker.last_heartbeat_time) =
            (sequence, free_slots, is_draining, now);
        worker.info.gpu = gpu;
        let reported_task_ids = BTreeSet::from_iter(leased_tasks.iter().map(|&(task_id, _)| task_id));
        let undelivered_task_ids = Vec::from_iter(
            worker.leased_tasks.keys().copied().filter(|task_id| !reported_task_ids.contains(task_id)),
        );
        undelivered_task_ids
            .into_iter()
            .for_each(|task_id| self.set_task_state(task_id, SchedulingState::Queued));
        self.update_worker(&worker_id, |worker| worker.released_tasks.clear());

        for (task_id, state) in leased_tasks {
            let is_lease_holder = self.tasks.get(&task_id).is_some_and(
                |entry| matches!(&entry.state, SchedulingState::Leased(holder) if *holder == worker_id),
            );
            let progress = match state {
                TaskState::Running(progress) => progress,
                TaskState::Finished => 1.0,
                TaskState::Failed(error) => {
                    if is_lease_holder {
                        self.record_task_error(task_id, &worker_id, error.cause, now);
                    }
                    self.update_worker(&worker_id, |worker| worker.release_task(task_id));
                    continue;
                }
            };
            // After a coordinator restart or a lease timeout, grant the lease again instead of restarting the
            // task.
            if is_lease_holder || self.is_leasable(task_id, pool_id) {
                if !is_lease_holder {
                    self.lease_task(task_id, &worker_id, now);
                }
                self.update_worker(&worker_id, |worker| _ = worker.leased_tasks.insert(task_id, progress));
            } else {
                self.update_worker(&worker_id, |worker| worker.release_task(task_id));
            }
        }
        true
    }

    /// Returns whether [`Self::build_pull_response`] could have updates. It is much cheaper, and most pending
    /// pulls have none.
    pub fn may_have_updates(&self, worker_id: &str) -> bool {
        self.workers.get(worker_id).is_some_and(|worker| {
            worker.is_draining
                || !worker.released_tasks.is_empty()
                || worker.free_slot_count > 0 && self.select_next_task(worker).is_some()
        })
    }

    /// Leases tasks to the worker and returns its response. If `should_shutdown` is set, the response requests
    /// that it exit instead.
    pub fn build_pull_response(&mut self, worker_id: &str, should_shutdown: bool, now: Time) -> PullResponse {
        let mut response = PullResponse::default();
        let Some(worker) = self.workers.get(worker_id) else { return response };
        let is_quarantined = self.is_quarantined(worker);
        let free_slot_count =
            if should_shutdown || is_quarantined || worker.is_draining { 0 } else { worker.free_slot_count };
        while response.leases.len() < free_slot_count
            && let Some((sweep_key, task_index, task_id)) = self.select_next_task(&self.workers[worker_id])
        {
            self.lease_task(task_id, worker_id, now);
            self.lease_count += 1;
            let Some(sweep) = self.sweeps.get_mut(&sweep_key) else { break };
            sweep.last_lease_number = self.lease_count;
            let task = sweep.plan.build_task(task_index, self.tasks[&task_id].parent_checkpoint);
            response.leases.push(Lease {
                task,
                sweep_id: sweep.submission.id.clone(),
                description: sweep.plan.describe_task(task_index),
            });
        }
        let Some(worker) = self.workers.get_mut(worker_id) else { return response };
        worker.free_slot_count -= response.leases.len();
        response.released_task_ids = std::mem::take(&mut worker.released_tasks).into_iter().collect();
        if !worker.leased_tasks.is_empty() {
            worker.last_busy_time = now;
        }
        response.should_shutdown = should_shutdown
            || is_quarantined
            || worker.leased_tasks.is_empty()
                && (worker.is_draining || now - worker.last_busy_time >= IDLE_TIMEOUT);
        if response.should_shutdown {
            tracing::info!(worker = worker.info.allocation, "shutting down worker");
            self.remove_worker(worker_id, None);
        }
        response
    }

    /// Removes the workers whose leases have expired, and requeues the tasks whose backoff has elapsed.
    pub fn handle_timeouts(&mut self, now: Time) {
        let expired_worker_ids = self
            .workers
            .iter()
            .filter(|(_, worker)| now - worker.last_heartbeat_time >= LEASE_TIMEOUT)
            .map(|(worker_id, _)| worker_id.clone());
        for worker_id in expired_worker_ids.sorted() {
            self.remove_worker(&worker_id, Some("the worker's heartbeat timed out"));
        }
        while let Some((_, task_id)) = self.backoff_queue.pop_front_if(|(retry_time, _)| *retry_time <= now) {
            if self.tasks.get(&task_id).is_some_and(|entry| entry.state == SchedulingState::Backoff) {
                self.set_task_state(task_id, SchedulingState::Queued);
            }
        }
    }

    /// Removes the workers of an allocation that has exited. Their tasks' `crash_count` is incremented only if
    /// `crash_cause` is set.
    pub fn handle_allocation_exit(&mut self, allocation_name: &str, crash_cause: Option<&str>) {
        let exited_workers =
            self.workers.iter().filter(|(_, worker)| worker.info.allocation == allocation_name);
        for worker_id in Vec::from_iter(exited_workers.map(|(worker_id, _)| worker_id.clone())) {
            self.remove_worker(&worker_id, crash_cause);
        }
    }

    /// Returns the runnable tasks and connected workers of the pool `pool_id`.
    pub fn get_demand(&self, pool_id: Digest) -> PoolDemand {
        let list_pool_sweeps =
            || self.sweeps.values().filter(|sweep| sweep.pool_id == pool_id && !sweep.has_ended());
        let list_pool_workers = || self.workers.values().filter(|worker| worker.pool_id == pool_id);
        let get_allocation_name = |worker: &WorkerEntry| worker.info.allocation.clone();
        PoolDemand {
            is_paused: false,
            sweep_id: list_pool_sweeps().next().map(|sweep| sweep.submission.id.clone()),
            open_task_count: list_pool_sweeps().map(|sweep| sweep.open_task_count()).sum(),
            worker_counts: list_pool_workers().map(get_allocation_name).counts().into_iter().collect(),
            productive_allocations: list_pool_workers()
                .filter(|worker| worker.completed_task_count > 0)
                .map(get_allocation_name)
                .collect(),
            quarantined_hosts: self
                .hosts
                .iter()
                .filter(|(_, host)| host.is_quarantined())
                .map(|(host_name, _)| host_name.clone())
                .collect(),
        }
    }

    /// Returns the status of every worker, sorted by allocation name.
    pub fn list_workers(&self, now: Time) -> Vec<wire::WorkerStatus> {
        let describe_task = |&task_id: &TaskId| {
            self.find_task(task_id).map(|(sweep, plan, task_index, _)| {
                format!("{}: {}", sweep.name, plan.describe_task(task_index))
            })
        };
        let get_status = |worker: &WorkerEntry| wire::WorkerStatus {
            worker: Some(worker.info.clone()),
            task_descriptions: worker.leased_tasks.keys().filter_map(describe_task).collect(),
            completed_task_count: worker.completed_task_count,
            seconds_since_heartbeat: (now - worker.last_heartbeat_time).as_secs_f64(),
        };
        self.workers.values().sorted_by_key(|worker| &worker.info.allocation).map(get_status).collect()
    }

    fn is_leasable(&self, task_id: TaskId, pool_id: Digest) -> bool {
        self.tasks.get(&task_id).is_some_and(|entry| {
            matches!(entry.state, SchedulingState::Queued | SchedulingState::Backoff)
                && entry.dependents.iter().any(|(sweep_key, _)| self.sweeps[sweep_key].pool_id == pool_id)
        })
    }

    fn lease_task(&mut self, task_id: TaskId, worker_id: &str, now: Time) {
        self.set_task_state(task_id, SchedulingState::Leased(worker_id.into()));
        self.update_worker(worker_id, |worker| _ = worker.leased_tasks.insert(task_id, 0.0));
        for (sweep_key, _) in self.tasks.get(&task_id).into_iter().flat_map(|entry| &entry.dependents) {
            self.sweeps.entry(*sweep_key).and_modify(|sweep| sweep.set_eta_baseline(now));
        }
    }

    fn remove_worker(&mut self, worker_id: &str, crash_cause: Option<&str>) {
        let Some(worker) = self.workers.remove(worker_id) else { return };
        // A draining worker was preempted or reached its time limit, so its exit does not increment its tasks'
        // `crash_count`.
        let crash_cause = crash_cause.filter(|_| !worker.is_draining);
        if !worker.leased_tasks.is_empty() {
            tracing::warn!(
                worker = worker.info.allocation,
                task_count = worker.leased_tasks.len(),
                cause = crash_cause,
                "worker exited with leased tasks"
            );
        }
        for &task_id in worker.leased_tasks.keys() {
            match crash_cause {
                Some(crash_cause) => self.record_worker_crash(task_id, crash_cause),
                None => self.set_task_state(task_id, SchedulingState::Queued),
            }
        }
    }

    fn update_worker(&mut self, worker_id: &str, update: impl FnOnce(&mut WorkerEntry)) {
        self.workers.get_mut(worker_id).map(update);
    }
}
