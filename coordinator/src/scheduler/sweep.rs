//! An active sweep's task queues, failures and progress.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use mcctl_spec::{CostModel, Digest, Failure, Plan, State, Status, TaskId, TaskIndex, TaskOutput, Workload};
use mcctl_store::Submission;

use super::task::{SchedulingState, SlotKind, Time};

const MAX_REPORTED_FAILURES: usize = 10;
/// A sweep is aborted when this many tasks have failed with the same error and none has succeeded.
const MAX_IDENTICAL_FAILURES: usize = 50;
/// No ETA is reported until throughput has been measured for this long.
const MIN_ETA_SAMPLE_DURATION: Duration = Duration::from_secs(2);

/// The scheduler's record of a sweep that has not ended.
pub struct ActiveSweep {
    pub submission: Submission,
    pub plan: Arc<Plan>,
    pub pool_id: Digest,
    pub has_successful_task: bool,
    /// The scheduler's `lease_count` when this sweep was last granted a lease.
    pub last_lease_number: u64,
    /// The sweep's tasks that have a scheduler entry.
    task_ids: HashMap<TaskIndex, TaskId>,
    /// The queued tasks, indexed by `SlotKind`.
    queues: [BTreeMap<Priority, TaskId>; 2],
    leased_tasks: BTreeMap<TaskIndex, TaskId>,
    /// The number of tasks that are queued, in backoff or leased.
    open_task_count: usize,
    failures: BTreeMap<TaskIndex, String>,
    abort_cause: Option<String>,
    cost_models: Vec<CostModel>,
    total_workload: Workload,
    completed_workload: Workload,
    /// The time of the first lease, and the multiply-adds completed at that time.
    eta_baseline: Option<(Time, f64)>,
}

/// Lower runs first: the earliest parent epoch, so that few checkpoints are retained; then training, on which
/// other tasks depend.
type Priority = (u32, SlotKind, TaskIndex);

fn get_priority(task_index: TaskIndex) -> Priority {
    (task_index.parent_epoch(), SlotKind::from(task_index), task_index)
}

impl ActiveSweep {
    /// Creates a sweep with no indexed tasks, and estimates the total workload of `plan`.
    pub fn new(submission: Submission, plan: Arc<Plan>) -> Self {
        let cost_models = Vec::from_iter(plan.runs.iter().map(|run| CostModel::new(&run.training_config)));
        let mut total_workload = Workload::default();
        cost_models.iter().enumerate().for_each(|(run_index, cost_model)| {
            total_workload += cost_model.estimate_run_workload(&plan, run_index)
        });
        Self {
            submission,
            pool_id: plan.cluster.compute_pool_id(),
            plan,
            has_successful_task: false,
            last_lease_number: 0,
            task_ids: HashMap::new(),
            queues: Default::default(),
            leased_tasks: BTreeMap::new(),
            open_task_count: 0,
            failures: BTreeMap::new(),
            abort_cause: None,
            cost_models,
            total_workload,
            completed_workload: Workload::default(),
            eta_baseline: None,
        }
    }

    /// Adds a task to the indexes for `state`.
    pub fn index_task(&mut self, task_index: TaskIndex, task_id: TaskId, state: &SchedulingState) {
        self.task_ids.insert(task_index, task_id);
        self.open_task_count += usize::from(!matches!(state, SchedulingState::Failed(_)));
        match state {
            SchedulingState::Queued => {
                _ = self.queues[SlotKind::from(task_index) as usize].insert(get_priority(task_index), task_id)
            }
            SchedulingState::Backoff => {}
            SchedulingState::Leased(_) => _ = self.leased_tasks.insert(task_index, task_id),
            SchedulingState::Failed(cause) => self.record_failure(task_index, cause),
        }
    }

    /// Removes a task from the indexes for `state`.
    pub fn unindex_task(&mut self, task_index: TaskIndex, state: &SchedulingState) {
        self.task_ids.remove(&task_index);
        self.open_task_count -= usize::from(!matches!(state, SchedulingState::Failed(_)));
        match state {
            SchedulingState::Queued => {
                _ = self.queues[SlotKind::from(task_index) as usize].remove(&get_priority(task_index))
            }
            SchedulingState::Backoff => {}
            SchedulingState::Leased(_) => _ = self.leased_tasks.remove(&task_index),
            SchedulingState::Failed(_) => _ = self.failures.remove(&task_index),
        }
    }

    /// Counts a task that has a result. A diverged network counts as a failure.
    pub fn record_completion(&mut self, task_index: TaskIndex, output: TaskOutput) {
        if output == TaskOutput::Diverged {
            self.failures.insert(task_index, mcctl_spec::DIVERGED_MESSAGE.into());
        } else {
            self.completed_workload +=
                self.cost_models[task_index.run_index].estimate_task_workload(&self.plan, task_index);
        }
    }

    fn record_failure(&mut self, task_index: TaskIndex, cause: &str) {
        self.failures.insert(task_index, cause.into());
        if !self.has_successful_task
            && self.failures.len() == MAX_IDENTICAL_FAILURES
            && self.failures.values().all(|other_cause| other_cause == cause)
        {
            self.abort(&format!(
                "{MAX_IDENTICAL_FAILURES} tasks failed with the same error and none succeeded, so the remaining tasks were skipped"
            ));
        }
    }

    /// Ends the sweep with `cause`, unless it is already aborted.
    pub fn abort(&mut self, cause: &str) {
        self.abort_cause.get_or_insert_with(|| cause.into());
    }

    /// Records the start of the ETA measurement. Only the first call takes effect.
    pub fn set_eta_baseline(&mut self, now: Time) {
        self.eta_baseline.get_or_insert((now, self.completed_workload.multiply_adds));
    }

    /// Returns whether the sweep is aborted or has no open task.
    pub fn has_ended(&self) -> bool {
        self.open_task_count == 0 || self.abort_cause.is_some()
    }

    /// Returns the number of tasks that are queued, in backoff or leased.
    pub fn open_task_count(&self) -> usize {
        self.open_task_count
    }

    /// Returns the number of leased tasks.
    pub fn running_task_count(&self) -> usize {
        self.leased_tasks.len()
    }

    /// Returns whether any task of `kind` is queued.
    pub fn has_queued_tasks(&self, kind: SlotKind) -> bool {
        !self.queues[kind as usize].is_empty()
    }

    /// Returns the queued tasks in priority order, filtered by `is_eligible_by_slot_kind`.
    pub fn queued_tasks(
        &self,
        is_eligible_by_slot_kind: [bool; 2],
    ) -> impl Iterator<Item = (TaskIndex, TaskId)> {
        let [training_tasks, measurement_tasks] = SlotKind::ALL.map(|kind| {
            is_eligible_by_slot_kind[kind as usize]
                .then_some(&self.queues[kind as usize])
                .into_iter()
                .flatten()
        });
        training_tasks.merge(measurement_tasks).map(|(&(_, _, task_index), &task_id)| (task_index, task_id))
    }

    /// Returns the ids of the sweep's tasks that have a scheduler entry.
    pub fn task_ids(&self) -> impl Iterator<Item = TaskId> {
        self.task_ids.values().copied()
    }

    /// Returns the sweep's status. `get_progress` returns the completed fraction of a leased task.
    pub fn compute_status(&self, now: Time, get_progress: impl Fn(TaskId) -> f64) -> Status {
        let estimate_partial_multiply_adds = |(&task_index, &task_id): (&TaskIndex, &TaskId)| {
            self.cost_models[task_index.run_index]
                .estimate_task_workload(&self.plan, task_index)
                .multiply_adds
                * get_progress(task_id)
        };
        let completed_multiply_adds = self.completed_workload.multiply_adds
            + self.leased_tasks.iter().map(estimate_partial_multiply_adds).sum::<f64>();
        let baseline = self.eta_baseline.filter(|&(start_time, initial_multiply_adds)| {
            now - start_time >= MIN_ETA_SAMPLE_DURATION && completed_multiply_adds > initial_multiply_adds
        });
        let abort_failure =
            self.abort_cause.iter().map(|cause| Failure { task: "the sweep".into(), cause: cause.clone() });
        let failures = self.failures.iter().map(|(&task_index, cause)| Failure {
            task: self.plan.describe_task(task_index),
            cause: cause.clone(),
        });
        Status {
            state: State::Running,
            running_task_count: self.leased_tasks.len() as u64,
            failed_task_count: self.failures.len() as u64,
            progress: self.total_workload.compute_fraction(completed_multiply_adds),
            eta_seconds: baseline.map(|(start_time, initial_multiply_adds)| {
                (self.total_workload.multiply_adds - completed_multiply_adds).max(0.0)
                    * (now - start_time).as_secs_f64()
                    / (completed_multiply_adds - initial_multiply_adds)
            }),
            failures: abort_failure.chain(failures).take(MAX_REPORTED_FAILURES).collect(),
            ..self.submission.build_status(&self.plan, self.total_workload, self.completed_workload)
        }
    }
}
