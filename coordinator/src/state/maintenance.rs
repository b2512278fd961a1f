//! Store maintenance: integrity scans, journal reloads and garbage collection.

use std::time::Duration;

use anyhow::Result;
use mcctl_spec::{Digest, Status};
use mcctl_store::Garbage;

use super::Coordinator;
use super::integrity::IntegrityScan;
use crate::scheduler::Time;

/// A scan that took less than this is repeated for every listing of the sweeps.
const MAX_INLINE_SCAN_DURATION: Duration = Duration::from_millis(5);
const SCAN_INTERVAL: Duration = Duration::from_secs(60);

impl Coordinator {
    /// Returns every sweep's status, oldest first, and descriptions of the corruption that no sweep references.
    pub(super) fn list_statuses(&mut self) -> (Vec<Status>, Vec<String>) {
        if self.integrity_scan.duration < MAX_INLINE_SCAN_DURATION {
            self.scan_integrity();
        }
        let statuses = self.journal_index.sweeps().iter().filter_map(|sweep| match &sweep.final_status {
            Some(final_status) => {
                Some(self.integrity_scan.corrupt_sweeps.get(&final_status.id).unwrap_or(final_status).clone())
            }
            None => self.get_status(&sweep.submission.id).ok(),
        });
        (statuses.collect(), self.integrity_scan.store_corruption.clone())
    }

    /// Returns the existing blobs that the stored plan `plan_digest` depends on. Empty if it reuses no result.
    pub(super) fn list_reused_blobs(&self, plan_digest: Digest) -> Result<Vec<Digest>> {
        let mut plan = self.store.read_plan(plan_digest)?;
        let has_result =
            |task_index| self.journal_index.get_output(plan.compute_task_id(task_index)).is_some();
        if !(0..plan.runs.len()).flat_map(|run_index| plan.list_dependent_tasks(run_index, 0)).any(has_result)
        {
            return Ok(Vec::new());
        }
        self.journal_index.choose_retrain_indices(&mut plan);
        Ok(self.journal_index.list_reachable_blobs(&plan).into_iter().collect())
    }

    /// Reloads the journal from disk, so that results whose records are lost are recomputed.
    pub(super) fn reload_journal(&mut self) -> Result<()> {
        tracing::warn!(
            "the journal is corrupt: records are missing that were present when this coordinator read it"
        );
        self.journal_writer.reload_index(&mut self.journal_index)?;
        let active_sweep_ids =
            Vec::from_iter(self.scheduler.active_sweeps().map(|(submission, _)| submission.id.clone()));
        active_sweep_ids.iter().for_each(|sweep_id| self.scheduler.remove_sweep(sweep_id));
        self.resume_paused_sweeps();
        self.scan_integrity();
        Ok(())
    }

    /// Removes unreachable blobs. It runs on the driver thread, so no commit can reference a blob during its
    /// removal.
    pub(super) fn collect_garbage(&mut self, sweeps_to_delete: &[String], dry_run: bool) -> Result<Garbage> {
        let report = self.journal_writer.collect_garbage(&mut self.journal_index, sweeps_to_delete, dry_run);
        self.invalidate_integrity_scan();
        report
    }

    /// Scans the store if `SCAN_INTERVAL` has elapsed since the last scan.
    pub(super) fn scan_integrity_if_due(&mut self, now: Time) {
        if now >= self.integrity_scan.end_time + SCAN_INTERVAL {
            self.scan_integrity();
        }
    }

    /// Makes the next listing scan again. Call after any change that may have repaired corruption.
    pub(super) fn invalidate_integrity_scan(&mut self) {
        if !self.integrity_scan.corrupt_sweeps.is_empty() || !self.integrity_scan.store_corruption.is_empty()
        {
            self.integrity_scan.duration = Duration::ZERO;
        }
    }

    fn scan_integrity(&mut self) {
        self.integrity_scan = IntegrityScan::run(&self.journal_index, self.now());
    }
}
