//! Read access to a stored sweep.

use mcctl_results::SweepResults;
use mcctl_spec::{Checkpoint, Digest, Plan, TaskIndex, TaskOutput};
use mcctl_store::{CompletionState, IntegrityChecker, JournalIndex, ResultLookup, Store, StoredSweep};

use crate::client::Client;
use crate::error::{Error, Result};

/// A stored sweep, finished or not, with the results that it had when it was opened.
pub struct Sweep {
    pub(crate) journal: JournalIndex,
    pub(crate) stored_sweep: StoredSweep,
    plan: Plan,
}

impl Client {
    /// Opens a sweep by id, or the latest one with that name. Does not start a coordinator.
    pub async fn open_sweep(&self, id_or_name: &str) -> Result<Sweep> {
        let journal = self.read_journal().await?;
        let stored_sweep = self.find_sweep(&journal, id_or_name)?.clone();
        Sweep::new(journal, stored_sweep)
    }

    /// Like [`Self::open_sweep`], but fails if any result of the sweep has been lost.
    pub async fn open_intact_sweep(&self, id_or_name: &str) -> Result<Sweep> {
        let journal = self.read_journal().await?;
        let stored_sweep = self.find_sweep(&journal, id_or_name)?.clone();
        IntegrityChecker::new(&journal).check_results(&stored_sweep)?;
        Sweep::new(journal, stored_sweep)
    }
}

impl Sweep {
    fn new(journal: JournalIndex, stored_sweep: StoredSweep) -> Result<Self> {
        Ok(Self {
            plan: journal.store().read_plan(stored_sweep.submission.plan_digest)?,
            journal,
            stored_sweep,
        })
    }

    /// The id that the sweep was assigned on submission.
    pub fn id(&self) -> &str {
        &self.stored_sweep.submission.id
    }

    /// The sweep's grid points, runs and measurements.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Loads every complete measurement and training epoch.
    pub fn load_results(&self) -> Result<SweepResults> {
        Ok(SweepResults::load(&self.journal, &self.stored_sweep)?)
    }

    /// Returns the checkpoint of a run after `epoch`, or `None` for epoch 0.
    ///
    /// Fails with [`Error::ModelDiverged`] or [`Error::ModelNotTrained`] if training did not reach `epoch`.
    pub fn find_checkpoint(&self, run_index: usize, epoch: u32) -> Result<Option<Checkpoint>> {
        (1..=epoch).try_fold(None, |parent_checkpoint, epoch| {
            match self.journal.get_completion_state(
                &self.plan,
                TaskIndex::train(run_index, epoch),
                parent_checkpoint,
            ) {
                CompletionState::Done(TaskOutput::Checkpoint(checkpoint)) => Ok(Some(checkpoint)),
                CompletionState::Done(_) => Err(Error::ModelDiverged { epoch }),
                CompletionState::Ready(_) => Err(Error::ModelNotTrained { trained_epoch: epoch - 1 }),
            }
        })
    }

    /// Returns whether the task at `task_index`, run from `parent_checkpoint`, is stored as diverged.
    pub fn has_diverged(&self, task_index: TaskIndex, parent_checkpoint: Option<Checkpoint>) -> bool {
        let state = self.journal.get_completion_state(&self.plan, task_index, parent_checkpoint);
        matches!(state, CompletionState::Done(TaskOutput::Diverged))
    }

    pub(crate) fn store(&self) -> &Store {
        self.journal.store()
    }

    /// Reads a blob that must exist.
    pub(crate) fn read_blob(&self, digest: Digest) -> Result<Vec<u8>> {
        self.store()
            .read_blob(digest)?
            .ok_or_else(|| Error::MissingBlob { path: self.store().get_blob_path(digest) })
    }
}
