//! Assigns tasks to workers. A pure state machine: it takes events and the current time, and performs no I/O.

mod assignment;
mod failures;
mod leases;
#[cfg(test)]
mod simulation;
mod sweep;
mod task;
mod worker;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use mcctl_spec::{Checkpoint, Digest, Plan, State, Status, TaskId, TaskIndex, TaskOutput, TaskResult};
use mcctl_store::{CompletionState, ResultLookup, Submission};

#[cfg(test)]
pub use simulation::create_test_plan;
use sweep::ActiveSweep;
pub use task::Time;
use task::{SchedulingState, SweepKey, TaskEntry};
pub use worker::PoolDemand;
use worker::{HostEntry, WorkerEntry};

/// The active sweeps, their runnable tasks, and the connected workers.
#[derive(Default)]
pub struct Scheduler {
    sweeps: BTreeMap<SweepKey, ActiveSweep>,
    last_sweep_key: SweepKey,
    /// The tasks that an active sweep needs, whose parent checkpoint exists, and that have no result.
    tasks: HashMap<TaskId, TaskEntry>,
    workers: HashMap<String, WorkerEntry>,
    hosts: HashMap<String, HostEntry>,
    /// The retry time of each task in backoff, in ascending order.
    backoff_queue: VecDeque<(Time, TaskId)>,
    lease_count: u64,
}

impl Scheduler {
    /// Adds a sweep and queues those of its tasks that are runnable and absent from `results`.
    pub fn add_sweep(&mut self, submission: Submission, plan: Arc<Plan>, results: &impl ResultLookup) {
        self.last_sweep_key += 1;
        let sweep_key = self.last_sweep_key;
        self.sweeps.insert(sweep_key, ActiveSweep::new(submission, plan.clone()));
        for run_index in 0..plan.runs.len() {
            results.visit_tasks(&plan, run_index, (0, None), |task_index, completion| {
                self.register_task(sweep_key, task_index, completion)
            });
        }
    }

    /// Removes a sweep, and the tasks that no other sweep needs.
    pub fn remove_sweep(&mut self, sweep_id: &str) {
        let Some((key, sweep)) = self.find_sweep_key(sweep_id).and_then(|key| self.sweeps.remove_entry(&key))
        else {
            return;
        };
        for task_id in sweep.task_ids() {
            let Some(entry) = self.tasks.get_mut(&task_id) else { continue };
            entry.dependents.retain(|&(sweep_key, _)| sweep_key != key);
            if entry.dependents.is_empty() {
                self.remove_task(task_id);
            }
        }
    }

    /// Returns whether `result` should be committed. The first result from any worker is accepted, if it was
    /// computed from the expected parent checkpoint. Otherwise a leased task is requeued.
    pub fn accept_result(&mut self, result: &TaskResult) -> bool {
        let Some(entry) = self.tasks.get(&result.task_id) else { return false };
        let has_expected_parent =
            entry.parent_checkpoint.map(|parent| parent.weights_digest) == result.parent_weights_digest;
        if !has_expected_parent && matches!(entry.state, SchedulingState::Leased(_)) {
            self.set_task_state(result.task_id, SchedulingState::Queued);
        }
        has_expected_parent
    }

    /// Returns a sweep that needs the task, its plan, the task's index in that plan, and the task's parent
    /// checkpoint.
    pub fn find_task(
        &self,
        task_id: TaskId,
    ) -> Option<(&Submission, &Arc<Plan>, TaskIndex, Option<Checkpoint>)> {
        let entry = self.tasks.get(&task_id)?;
        let &(sweep_key, task_index) = entry.dependents.first()?;
        self.sweeps
            .get(&sweep_key)
            .map(|sweep| (&sweep.submission, &sweep.plan, task_index, entry.parent_checkpoint))
    }

    /// Marks a task as complete and queues the tasks that depend on it. Its result must already be in
    /// `results`.
    pub fn complete_task(&mut self, task_id: TaskId, output: TaskOutput, results: &impl ResultLookup) {
        self.record_task_success(task_id);
        for (sweep_key, task_index) in self.remove_task(task_id) {
            self.register_task(sweep_key, task_index, CompletionState::Done(output));
            let Some(sweep) = self.sweeps.get_mut(&sweep_key) else { continue };
            sweep.has_successful_task = true;
            if let TaskOutput::Checkpoint(checkpoint) = output {
                let plan = sweep.plan.clone();
                results.visit_tasks(
                    &plan,
                    task_index.run_index,
                    (task_index.epoch, Some(checkpoint)),
                    |task_index, completion| self.register_task(sweep_key, task_index, completion),
                );
            }
        }
    }

    /// Aborts every sweep in the pool `pool_id` with `cause`.
    pub fn fail_pool(&mut self, pool_id: Digest, cause: &str) {
        self.sweeps
            .values_mut()
            .filter(|sweep| sweep.pool_id == pool_id)
            .for_each(|sweep| sweep.abort(cause));
    }

    /// Returns the final status of each sweep that has no runnable task. They remain until
    /// [`Self::remove_sweep`].
    pub fn list_ended_sweeps(&self, now: Time) -> Vec<Status> {
        let statuses = self.sweeps.values().filter(|sweep| sweep.has_ended()).map(|sweep| {
            let status = self.compute_status(sweep, now);
            status.with_final_state(if status.completed_task_count == status.task_count {
                State::Finished
            } else {
                State::Failed
            })
        });
        statuses.collect()
    }

    /// Returns an active sweep's status and pool id.
    pub fn get_sweep_status(&self, sweep_id: &str, now: Time) -> Option<(Status, Digest)> {
        self.find_sweep_key(sweep_id).map(|sweep_key| {
            (self.compute_status(&self.sweeps[&sweep_key], now), self.sweeps[&sweep_key].pool_id)
        })
    }

    /// Returns the sweeps that have not ended, oldest first.
    pub fn active_sweeps(&self) -> impl Iterator<Item = (&Submission, &Arc<Plan>)> {
        self.sweeps.values().map(|sweep| (&sweep.submission, &sweep.plan))
    }

    /// Returns whether any worker is connected.
    pub fn has_workers(&self) -> bool {
        !self.workers.is_empty()
    }

    /// Returns whether there is no active sweep and no connected worker.
    pub fn is_idle(&self) -> bool {
        self.sweeps.is_empty() && !self.has_workers()
    }

    fn compute_status(&self, sweep: &ActiveSweep, now: Time) -> Status {
        sweep.compute_status(now, |task_id| match self.tasks.get(&task_id).map(|entry| &entry.state) {
            Some(SchedulingState::Leased(worker_id)) => {
                self.workers.get(worker_id).map_or(0.0, |worker| worker.get_progress(task_id))
            }
            _ => 0.0,
        })
    }

    fn find_sweep_key(&self, sweep_id: &str) -> Option<SweepKey> {
        self.sweeps.iter().find(|(_, sweep)| sweep.submission.id == sweep_id).map(|(&sweep_key, _)| sweep_key)
    }

    fn register_task(&mut self, sweep_key: SweepKey, task_index: TaskIndex, completion: CompletionState) {
        let Some(sweep) = self.sweeps.get_mut(&sweep_key) else { return };
        let parent = match completion {
            CompletionState::Done(output) => return sweep.record_completion(task_index, output),
            CompletionState::Ready(parent) => parent,
        };
        let task_id = sweep.plan.compute_task_id(task_index);
        let create_entry = || TaskEntry {
            dependents: Vec::new(),
            parent_checkpoint: parent,
            state: SchedulingState::Queued,
            failed_hosts: Vec::new(),
            crash_count: 0,
        };
        let entry = self.tasks.entry(task_id).or_insert_with(create_entry);
        entry.dependents.push((sweep_key, task_index));
        sweep.index_task(task_index, task_id, &entry.state);
        if matches!(entry.state, SchedulingState::Failed(_)) {
            (entry.failed_hosts, entry.crash_count) = (Vec::new(), 0);
            self.set_task_state(task_id, SchedulingState::Queued);
        }
    }

    /// Performs every state transition, and keeps the sweeps' and workers' indexes consistent.
    fn set_task_state(&mut self, task_id: TaskId, state: SchedulingState) {
        let Some(entry) = self.tasks.get_mut(&task_id) else { return };
        let previous_state = std::mem::replace(&mut entry.state, state);
        for &(sweep_key, task_index) in &entry.dependents {
            if let Some(sweep) = self.sweeps.get_mut(&sweep_key) {
                sweep.unindex_task(task_index, &previous_state);
                sweep.index_task(task_index, task_id, &entry.state);
            }
        }
        if let SchedulingState::Leased(worker_id) = &previous_state
            && let Some(worker) = self.workers.get_mut(worker_id)
        {
            worker.release_task(task_id);
        }
    }

    /// Removes a task and returns its dependents.
    fn remove_task(&mut self, task_id: TaskId) -> Vec<(SweepKey, TaskIndex)> {
        self.set_task_state(task_id, SchedulingState::Backoff);
        let dependents = self.tasks.remove(&task_id).map(|entry| entry.dependents).unwrap_or_default();
        for (sweep_key, task_index) in &dependents {
            if let Some(sweep) = self.sweeps.get_mut(sweep_key) {
                sweep.unindex_task(*task_index, &SchedulingState::Backoff);
            }
        }
        dependents
    }
}
