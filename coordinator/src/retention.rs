//! The checkpoint retention policy. Weights are retained at each epoch that a stored sweep measures or ends
//! at. Optimizer state is retained only at the latest epoch.

use std::collections::HashMap;
use std::sync::Arc;

use mcctl_spec::{Checkpoint, Digest, Plan, Run, TaskIndex, TaskOutput};
use mcctl_store::JournalIndex;

/// The epochs whose weights the stored sweeps need.
#[derive(Default)]
pub struct RetentionPolicy {
    /// Keyed by training config, ignoring the retrain index: imported weights may be identical to locally
    /// trained ones.
    entries: HashMap<Digest, Vec<RetentionEntry>>,
    /// Set when a stored plan is unreadable, because it might reference any weights.
    retains_all_weights: bool,
}

struct RetentionEntry {
    run: Run,
    epochs: Arc<[u32]>,
}

impl RetentionPolicy {
    /// Retains the epochs that `plan` needs.
    pub fn add_plan(&mut self, plan: &Plan) {
        let retained_epochs_by_schedule = Vec::from_iter(
            plan.schedules.iter().map(|schedule| Arc::<[u32]>::from(&schedule.retained_epochs[..])),
        );
        for run in &plan.runs {
            let (entries, epochs) = (
                self.entries.entry(hash_training_config(run)).or_default(),
                &retained_epochs_by_schedule[run.schedule_index],
            );
            if !entries.iter().any(|entry| {
                entry.run.training_config.digest == run.training_config.digest && entry.epochs == *epochs
            }) {
                entries.push(RetentionEntry { run: run.clone(), epochs: epochs.clone() });
            }
        }
    }

    /// Disables the pruning of weights.
    pub fn retain_all_weights(&mut self) {
        self.retains_all_weights = true;
    }

    /// Removes the blobs of `parent` that are no longer needed, now that `task_index` has trained the next
    /// epoch from it.
    pub fn prune_parent_checkpoint(
        &self,
        journal_index: &JournalIndex,
        plan: &Plan,
        task_index: TaskIndex,
        parent: Checkpoint,
    ) {
        let (entries, parent_epoch) = (
            self.entries.get(&hash_training_config(&plan.runs[task_index.run_index])),
            task_index.parent_epoch(),
        );
        let has_parent = |entry: &&RetentionEntry| {
            journal_index.get_output(entry.run.compute_epoch_task_id(parent_epoch))
                == Some(TaskOutput::Checkpoint(parent))
        };
        let list_dependents = || entries.into_iter().flatten().filter(has_parent);
        if list_dependents().any(|entry| {
            journal_index.get_output(entry.run.compute_epoch_task_id(task_index.epoch)).is_none()
        }) {
            return;
        }
        let retains_weights = self.retains_all_weights
            || list_dependents().any(|entry| entry.epochs.binary_search(&parent_epoch).is_ok());
        for blob in
            [parent.optimizer_digest].into_iter().chain((!retains_weights).then_some(parent.weights_digest))
        {
            if let Err(error) = journal_index.store().remove_blob(blob) {
                tracing::warn!(?blob, "cannot remove an old checkpoint: {error}");
            }
        }
    }
}

fn hash_training_config(run: &Run) -> Digest {
    run.with_retrain_index(0).training_config.digest
}
