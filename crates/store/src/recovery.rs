//! Restores sweeps whose journal records are lost, from their stored plans or from a running
//! coordinator's index. Lost results need no recovery, because their tasks run again.

use anyhow::Result;
use mcctl_spec::{Digest, Plan, State, Status};

use crate::index::UNKNOWN_PLAN_DIGEST;
use crate::{
    CorruptRange, IntegrityChecker, JournalIndex, JournalWriter, Record, Store, StoredSweep, Submission,
};

/// The bytes after the map header of an encoded [`Plan`]: the name of its first field.
const PLAN_SIGNATURE: &[u8; 5] = b"\xA4name";

/// A snapshot of a [`JournalIndex`], used to detect whether a later replay has lost records.
pub struct JournalSummary {
    record_count: u64,
    corrupt_ranges: Vec<CorruptRange>,
}

impl JournalIndex {
    /// Replays the journal, and recovers sweeps whose records are lost. Safe while a coordinator is writing.
    pub fn read(store: &Store) -> Result<Self> {
        let mut journal_index = Self::replay(store)?;
        if journal_index.is_journal_corrupt()
            || journal_index.has_unknown_plan()
            || journal_index.record_count == 0
        {
            journal_index.recover_sweeps()?;
        }
        Ok(journal_index)
    }

    /// Returns the snapshot for [`Self::has_lost_records_since`].
    pub fn summarize(&self) -> JournalSummary {
        JournalSummary { record_count: self.record_count, corrupt_ranges: self.corrupt_ranges.clone() }
    }

    /// Whether this index has fewer records than `previous_summary`, or new corrupt ranges.
    pub fn has_lost_records_since(&self, previous_summary: &JournalSummary) -> bool {
        self.record_count < previous_summary.record_count
            || self.corrupt_ranges.iter().any(|range| !previous_summary.corrupt_ranges.contains(range))
    }

    /// Whether the journal has lost records, and [`JournalWriter::repair_journal`] has not run since.
    pub fn is_journal_corrupt(&self) -> bool {
        !self.corrupt_ranges.is_empty() || !self.unrecorded_sweeps.is_empty()
    }

    /// Adds the sweeps whose plans are stored but whose `Submitted` records are lost.
    pub fn recover_sweeps(&mut self) -> Result<()> {
        let mut unreferenced_blobs = self.store.list_blobs()?;
        let output_blobs = self.results.values().flat_map(|entry| entry.output.list_blob_digests());
        for digest in output_blobs.chain(self.sweeps.iter().map(|sweep| sweep.submission.plan_digest)) {
            unreferenced_blobs.remove(&digest);
        }
        let is_plan = |&digest: &Digest| {
            self.store.read_blob_prefix::<6>(digest).is_ok_and(|prefix| prefix[1..] == *PLAN_SIGNATURE)
        };
        let mut orphan_plans = self.read_plans(unreferenced_blobs.iter().copied().filter(is_plan));
        if orphan_plans.is_empty() && !self.has_unknown_plan() {
            return Ok(());
        }
        let mut referenced_plans =
            self.read_plans(self.sweeps.iter().map(|sweep| sweep.submission.plan_digest));
        for (digest, plan) in referenced_plans.iter().chain(&orphan_plans) {
            plan.list_input_digests()
                .iter()
                .chain([digest])
                .for_each(|blob| _ = unreferenced_blobs.remove(blob));
        }
        for index in 0..self.sweeps.len() {
            let StoredSweep { submission, final_status: Some(final_status) } = &self.sweeps[index] else {
                continue;
            };
            if submission.plan_digest != UNKNOWN_PLAN_DIGEST {
                continue;
            }
            let mut candidate_digests = self.list_matching_plans(&orphan_plans, final_status);
            if candidate_digests.is_empty() && !self.corrupt_ranges.is_empty() {
                // The same file may have been submitted twice.
                candidate_digests = self.list_matching_plans(&referenced_plans, final_status);
            }
            if let [digest] = candidate_digests[..] {
                self.unrecorded_sweeps.insert(submission.id.clone());
                self.sweeps[index].submission.plan_digest = digest;
                referenced_plans
                    .extend(orphan_plans.extract_if(.., |(orphan_digest, _)| *orphan_digest == digest));
            }
        }
        // An interrupted `submit` also leaves an orphan plan, but no corruption and no unreferenced outputs.
        if self.corrupt_ranges.is_empty() && unreferenced_blobs.is_empty() {
            return Ok(());
        }
        for (digest, plan) in orphan_plans {
            if !referenced_plans
                .iter()
                .any(|(_, referenced_plan)| is_equal_ignoring_retrain_index(referenced_plan, &plan))
            {
                self.add_orphan_plan(digest, &plan);
                referenced_plans.push((digest, plan));
            }
        }
        Ok(())
    }

    /// Returns records that switch damaged sweeps to the plan of `finished_submission`, if their plans differ from it
    /// only in retrain indices. Resubmitting a damaged sweep's file therefore repairs that sweep too.
    pub fn list_repair_records(&self, finished_submission: &Submission, plan: &Plan) -> Vec<Record> {
        if plan.runs.iter().all(|run| run.training_config.retrain_index == 0) {
            return Vec::new();
        }
        let is_repaired = |sweep: &&StoredSweep| {
            let Submission { name, plan_digest, .. } = &sweep.submission;
            *name == finished_submission.name
                && *plan_digest != finished_submission.plan_digest
                && self
                    .store
                    .read_plan(*plan_digest)
                    .is_ok_and(|sweep_plan| is_equal_ignoring_retrain_index(&sweep_plan, plan))
                && IntegrityChecker::new(self)
                    .get_status(sweep)
                    .is_ok_and(|status| status.state == State::Damaged)
        };
        let repaired_sweeps = self.sweeps.iter().filter(is_repaired).map(|sweep| StoredSweep {
            submission: Submission {
                plan_digest: finished_submission.plan_digest,
                ..sweep.submission.clone()
            },
            final_status: sweep.final_status.clone(),
        });
        repaired_sweeps.flat_map(StoredSweep::into_records).collect()
    }

    pub(crate) fn has_unknown_plan(&self) -> bool {
        self.sweeps.iter().any(|sweep| sweep.submission.plan_digest == UNKNOWN_PLAN_DIGEST)
    }

    /// Adds `plan` as a cancelled sweep, so that no task runs until the user retries it.
    fn add_orphan_plan(&mut self, digest: Digest, plan: &Plan) {
        let modification_time =
            self.store.get_blob_path(digest).metadata().and_then(|metadata| metadata.modified());
        let timestamp =
            modification_time.ok().and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok());
        let (total_workload, completed_workload) = self.compute_workloads(plan);
        let submission = Submission {
            id: digest.to_short_hex()[..8].into(),
            name: plan.name.clone(),
            plan_digest: digest,
            submitted_at: timestamp.map_or(0, |timestamp| timestamp.as_secs() as i64),
            reused_task_count: 0,
        };
        let final_status = Some(
            submission
                .build_status(plan, total_workload, completed_workload)
                .with_final_state(State::Cancelled),
        );
        self.unrecorded_sweeps.insert(submission.id.clone());
        self.insert_lost_sweep(StoredSweep { submission, final_status });
    }

    /// Returns the readable plans, deduplicated and sorted by digest.
    fn read_plans(&self, digests: impl Iterator<Item = Digest>) -> Vec<(Digest, Plan)> {
        let digests = std::collections::BTreeSet::from_iter(digests);
        digests.into_iter().filter_map(|digest| Some((digest, self.store.read_plan(digest).ok()?))).collect()
    }

    fn list_matching_plans(&self, plans: &[(Digest, Plan)], final_status: &Status) -> Vec<Digest> {
        let is_match = |plan: &Plan| {
            let (total_workload, completed_workload) = self.compute_workloads(plan);
            plan.name == final_status.name
                && total_workload.task_count == final_status.task_count
                && completed_workload.task_count >= final_status.completed_task_count
        };
        plans.iter().filter(|(_, plan)| is_match(plan)).map(|&(digest, _)| digest).collect()
    }
}

impl JournalWriter {
    /// Replays the journal after it has lost records. The sweeps in `journal_index` are preserved.
    pub fn reload_index(&mut self, journal_index: &mut JournalIndex) -> Result<()> {
        let mut reloaded_index = JournalIndex::replay(journal_index.store())?;
        let replayed_sweeps = std::mem::replace(&mut reloaded_index.sweeps, journal_index.sweeps.clone());
        let is_changed =
            |sweep: &&StoredSweep| !replayed_sweeps.contains(sweep) || !journal_index.sweeps.contains(sweep);
        let changed_sweeps = replayed_sweeps.iter().chain(&journal_index.sweeps).filter(is_changed);
        reloaded_index.unrecorded_sweeps = changed_sweeps.map(|sweep| sweep.submission.id.clone()).collect();
        reloaded_index.rebuild_sweep_indices();
        *journal_index = reloaded_index;
        self.close_segment();
        Ok(())
    }

    /// Records the recovered sweeps again, and marks the corrupt ranges as repaired. Sweeps that lost
    /// results in those ranges are still reported as damaged.
    pub fn repair_journal(&mut self, journal_index: &mut JournalIndex) -> Result<()> {
        if !journal_index.is_journal_corrupt() {
            return Ok(());
        }
        let list_records = |id: &String| match journal_index.find_sweep_by_id(id) {
            Some(sweep) => sweep.clone().into_records(),
            None => vec![Record::Deleted(id.clone())],
        };
        let mut records = Vec::from_iter(journal_index.unrecorded_sweeps.iter().flat_map(list_records));
        if !journal_index.corrupt_ranges.is_empty() {
            records.push(Record::Repaired(journal_index.corrupt_ranges.clone()));
        }
        self.commit_with_reserve(records, journal_index)
    }
}

impl StoredSweep {
    fn into_records(self) -> Vec<Record> {
        [Record::Submitted(self.submission)]
            .into_iter()
            .chain(self.final_status.map(Record::Completed))
            .collect()
    }
}

fn is_equal_ignoring_retrain_index(first: &Plan, second: &Plan) -> bool {
    let normalize_plan = |plan: &Plan| Plan {
        runs: plan.runs.iter().map(|run| run.with_retrain_index(0)).collect(),
        ..plan.clone()
    };
    first.source_text == second.source_text && normalize_plan(first) == normalize_plan(second)
}
