//! Determines which tasks of a plan have usable results. The coordinator, `plan` and the report all
//! use this module, so they report the same tasks as complete.

use mcctl_spec::{Checkpoint, CostModel, Digest, Plan, TaskIndex, TaskOperation, TaskOutput, Workload};

use crate::JournalIndex;

/// The state of a task whose input weights have been trained.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CompletionState {
    Done(TaskOutput),
    /// Runnable from this checkpoint, or from the initial weights if it is `None`.
    Ready(Option<Checkpoint>),
}

/// A source of task completion states.
pub trait ResultLookup {
    /// Returns the state of the task at `task_index`, whose input is `parent_checkpoint`.
    fn get_completion_state(
        &self,
        plan: &Plan,
        task_index: TaskIndex,
        parent_checkpoint: Option<Checkpoint>,
    ) -> CompletionState;

    /// Calls `visit` for each task of a run that depends on `checkpoint` (its weights at `epoch`), or on
    /// a later recorded checkpoint.
    fn visit_tasks(
        &self,
        plan: &Plan,
        run_index: usize,
        (mut epoch, mut checkpoint): (u32, Option<Checkpoint>),
        mut visit: impl FnMut(TaskIndex, CompletionState),
    ) {
        loop {
            let mut next_checkpoint = None;
            for task_index in plan.list_dependent_tasks(run_index, epoch) {
                let state = self.get_completion_state(plan, task_index, checkpoint);
                if let CompletionState::Done(TaskOutput::Checkpoint(output_checkpoint)) = state {
                    next_checkpoint = Some(output_checkpoint);
                }
                visit(task_index, state);
            }
            let Some(next_checkpoint) = next_checkpoint else { return };
            (epoch, checkpoint) = (epoch + 1, Some(next_checkpoint));
        }
    }
}

impl ResultLookup for JournalIndex {
    fn get_completion_state(
        &self,
        plan: &Plan,
        task_index: TaskIndex,
        parent_checkpoint: Option<Checkpoint>,
    ) -> CompletionState {
        self.resolve_completion_state(plan, task_index, parent_checkpoint, |digest| {
            self.store.has_blob(digest)
        })
    }
}

impl JournalIndex {
    /// A result is usable only if it was computed from `parent_checkpoint` and its array blob still exists.
    pub(crate) fn resolve_completion_state(
        &self,
        plan: &Plan,
        task_index: TaskIndex,
        parent_checkpoint: Option<Checkpoint>,
        has_blob: impl Fn(Digest) -> bool,
    ) -> CompletionState {
        let parent_weights = parent_checkpoint.map(|checkpoint| checkpoint.weights_digest);
        let entry = self.results.get(&plan.compute_task_id(task_index));
        let entry = entry.filter(|entry| {
            entry.parent_weights == parent_weights && is_output_usable(entry.output, has_blob)
        });
        entry.map_or(CompletionState::Ready(parent_checkpoint), |entry| CompletionState::Done(entry.output))
    }

    /// Returns the total and the completed workload of `plan`.
    pub fn compute_workloads(&self, plan: &Plan) -> (Workload, Workload) {
        let (mut total_workload, mut completed_workload) = (Workload::default(), Workload::default());
        for run_index in 0..plan.runs.len() {
            let cost_model = CostModel::new(&plan.runs[run_index].training_config);
            total_workload += cost_model.estimate_run_workload(plan, run_index);
            self.visit_tasks(plan, run_index, (0, None), |task_index, state| {
                if matches!(state, CompletionState::Done(output) if output != TaskOutput::Diverged) {
                    completed_workload += cost_model.estimate_task_workload(plan, task_index);
                }
            });
        }
        (total_workload, completed_workload)
    }

    /// Advances each run to the first retrain index at which all of its tasks can be completed.
    /// Returns whether any run changed.
    pub fn choose_retrain_indices(&self, plan: &mut Plan) -> bool {
        let mut has_changed = false;
        for run_index in 0..plan.runs.len() {
            while !self.can_complete_run(plan, run_index) {
                plan.runs[run_index].increment_retrain_index();
                has_changed = true;
            }
        }
        has_changed
    }

    fn can_complete_run(&self, plan: &Plan, run_index: usize) -> bool {
        let mut is_completable = true;
        self.visit_tasks(plan, run_index, (0, None), |task_index, state| {
            is_completable &= match state {
                // Retraining an epoch that has successors would orphan another sweep's results.
                CompletionState::Ready(parent_checkpoint) if task_index.operation == TaskOperation::Train => {
                    parent_checkpoint.is_none_or(|checkpoint| {
                        self.store.has_blob(checkpoint.weights_digest)
                            && self.store.has_blob(checkpoint.optimizer_digest)
                    }) && !self
                        .results
                        .contains_key(&plan.runs[run_index].compute_epoch_task_id(task_index.epoch + 1))
                }
                CompletionState::Done(TaskOutput::Checkpoint(checkpoint))
                    if plan.get_schedule(run_index).is_retained(task_index.epoch) =>
                {
                    self.store.has_blob(checkpoint.weights_digest)
                }
                _ => true,
            }
        });
        is_completable
    }
}

/// Whether the array blob of `output` exists, if it has one.
pub(crate) fn is_output_usable(output: TaskOutput, has_blob: impl Fn(Digest) -> bool) -> bool {
    !matches!(output, TaskOutput::Measured { array_blob: Some(digest) } if !has_blob(digest))
}
