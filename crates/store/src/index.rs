//! An in-memory index of the journal. Result summaries stay on disk until they are requested.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result, bail};
use mcctl_spec::{Digest, Status, TaskId, TaskOutput, TaskResult};

use crate::journal::{self, JournalPosition, JournalVisitor};
use crate::{CorruptRange, Record, Store, Submission};

/// The plan digest of a sweep that has only a `Completed` record.
pub(crate) const UNKNOWN_PLAN_DIGEST: Digest = Digest([0; 32]);

/// A sweep in the journal. `final_status` is `None` until it ends.
#[derive(Clone, Debug, PartialEq)]
pub struct StoredSweep {
    pub submission: Submission,
    pub final_status: Option<Status>,
}

pub(crate) struct ResultEntry {
    pub parent_weights: Option<Digest>,
    pub output: TaskOutput,
    position: JournalPosition,
}

/// The sweeps and task results in a store's journal.
pub struct JournalIndex {
    pub(crate) store: Store,
    pub(crate) sweeps: Vec<StoredSweep>,
    sweep_indices: HashMap<String, usize>,
    pub(crate) results: HashMap<TaskId, ResultEntry>,
    read_position: JournalPosition,
    pub(crate) record_count: u64,
    /// The corrupt ranges that no [`Record::Repaired`] lists.
    pub(crate) corrupt_ranges: Vec<CorruptRange>,
    /// The ids of the sweeps whose state was recovered, and is not in the journal.
    pub(crate) unrecorded_sweeps: BTreeSet<String>,
    /// The index at which to insert a recovered sweep: the number of sweeps before the last corrupt range.
    lost_sweep_index: Option<usize>,
}

impl JournalIndex {
    /// Replays the journal without recovery.
    pub(crate) fn replay(store: &Store) -> Result<Self> {
        let mut journal_index = Self {
            store: store.clone(),
            sweeps: Vec::new(),
            sweep_indices: HashMap::new(),
            results: HashMap::new(),
            read_position: JournalPosition::default(),
            record_count: 0,
            corrupt_ranges: Vec::new(),
            unrecorded_sweeps: BTreeSet::new(),
            lost_sweep_index: None,
        };
        journal_index.refresh().map(|()| journal_index)
    }

    /// Applies the records that were appended since the last read.
    pub fn refresh(&mut self) -> Result<()> {
        let store = self.store.clone();
        self.read_position = journal::replay_journal(&store, self.read_position, self)
            .with_context(|| format!("cannot read the journal in {}", store.root().display()))?;
        Ok(())
    }

    /// Returns the store whose journal this indexes.
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Returns all sweeps, oldest first.
    pub fn sweeps(&self) -> &[StoredSweep] {
        &self.sweeps
    }

    /// Returns the sweep with this id, or otherwise the newest sweep with this name.
    pub fn find_sweep(&self, id_or_name: &str) -> Option<&StoredSweep> {
        let find_by_name = || self.sweeps.iter().rev().find(|sweep| sweep.submission.name == id_or_name);
        self.find_sweep_by_id(id_or_name).or_else(find_by_name)
    }

    /// Returns the sweep with exactly this `id`.
    pub fn find_sweep_by_id(&self, id: &str) -> Option<&StoredSweep> {
        self.sweep_indices.get(id).map(|&index| &self.sweeps[index])
    }

    /// Returns a task's recorded output, without checking that its blobs exist.
    pub fn get_output(&self, task_id: TaskId) -> Option<TaskOutput> {
        self.results.get(&task_id).map(|entry| entry.output)
    }

    /// Reads a task's full result from the journal. Fails if it has none.
    pub fn read_result(&self, task_id: TaskId) -> Result<TaskResult> {
        let entry = self.results.get(&task_id).with_context(|| format!("task {task_id:?} has no result"))?;
        match journal::read_record_at(&self.store, entry.position)? {
            Some(Record::Result(result)) => Ok(result),
            _ => bail!("the journal changed while task {task_id:?} was being read"),
        }
    }

    /// Preserves submission order, so that a name still resolves to the newest sweep.
    pub(crate) fn insert_lost_sweep(&mut self, sweep: StoredSweep) {
        let index = self.lost_sweep_index.unwrap_or(usize::MAX).min(self.sweeps.len());
        self.sweeps.insert(index, sweep);
        self.lost_sweep_index = self.lost_sweep_index.map(|_| index + 1);
        self.rebuild_sweep_indices();
    }

    pub(crate) fn rebuild_sweep_indices(&mut self) {
        self.sweep_indices = self.sweeps.iter().map(|sweep| sweep.submission.id.clone()).zip(0..).collect();
    }
}

impl JournalVisitor for JournalIndex {
    fn apply_record(&mut self, record: Record, position: JournalPosition) {
        self.record_count += 1;
        match record {
            Record::Submitted(submission) => {
                self.unrecorded_sweeps.remove(&submission.id);
                let index = *self.sweep_indices.entry(submission.id.clone()).or_insert(self.sweeps.len());
                let sweep = StoredSweep { submission, final_status: None };
                match self.sweeps.get_mut(index) {
                    Some(existing_sweep) => *existing_sweep = sweep,
                    None => self.sweeps.push(sweep),
                }
            }
            Record::Completed(status) => match self.sweep_indices.get(&status.id) {
                Some(&index) => self.sweeps[index].final_status = Some(status),
                None => {
                    let Status { id, name, submitted_at, reused_task_count, .. } = status.clone();
                    let submission = Submission {
                        id,
                        name,
                        plan_digest: UNKNOWN_PLAN_DIGEST,
                        submitted_at,
                        reused_task_count,
                    };
                    self.insert_lost_sweep(StoredSweep { submission, final_status: Some(status) });
                }
            },
            Record::Deleted(id) => {
                self.unrecorded_sweeps.remove(&id);
                if let Some(&index) = self.sweep_indices.get(&id) {
                    self.sweeps.remove(index);
                    self.lost_sweep_index =
                        self.lost_sweep_index.map(|lost_index| lost_index - usize::from(index < lost_index));
                    self.rebuild_sweep_indices();
                }
            }
            Record::Result(TaskResult { task_id, parent_weights_digest: parent_weights, output, .. }) => {
                self.results.insert(task_id, ResultEntry { parent_weights, output, position });
            }
            Record::Repaired(ranges) => self.corrupt_ranges.retain(|range| !ranges.contains(range)),
        }
    }

    fn add_corrupt_range(&mut self, range: CorruptRange) {
        // Each refresh reads a corrupt tail again.
        if !self.corrupt_ranges.contains(&range) {
            self.corrupt_ranges.push(range);
            self.lost_sweep_index = Some(self.sweeps.len());
        }
    }
}
