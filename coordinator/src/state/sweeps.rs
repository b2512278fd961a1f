//! The sweep lifecycle: submission, resumption, replanning after data loss, and completion.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use mcctl_spec::settings::Cluster;
use mcctl_spec::{Digest, Plan, State, Status, codec};
use mcctl_store::{CompletionState, Record, ResultLookup, StoredSweep, Submission};

use super::Coordinator;
use crate::event::create_stopping_error;

impl Coordinator {
    /// Starts a new sweep from the stored plan `plan_digest`.
    pub(super) fn submit_sweep(&mut self, plan_digest: Digest) -> Result<Status> {
        let mut plan = self.store.read_plan(plan_digest)?;
        ensure!(
            plan.list_input_digests().into_iter().all(|input| self.store.has_blob(input)),
            "an uploaded input was removed from the store during submission; submit the sweep again"
        );
        self.repair_journal()?;
        let sweep_id = self.generate_sweep_id()?;
        let submitted_at = jiff::Timestamp::now().as_second();
        let submission = Submission {
            id: sweep_id.clone(),
            name: plan.name.clone(),
            plan_digest,
            submitted_at,
            reused_task_count: 0,
        };
        let is_plan_modified = self.journal_index.choose_retrain_indices(&mut plan);
        self.start_sweep(submission, plan, is_plan_modified)?;
        self.get_status(&sweep_id)
    }

    /// Imports a pack's sweep as an ended sweep.
    pub(super) fn import_archive(&mut self, manifest_digest: Digest) -> Result<Status> {
        let import_result = self.journal_writer.import_archive(manifest_digest, &mut self.journal_index);
        // Even a failed import may have committed results for tasks that are queued or running.
        let stale_sweeps = self.scheduler.active_sweeps().filter(|(_, plan)| self.has_stale_tasks(plan));
        let stale_sweeps =
            Vec::from_iter(stale_sweeps.map(|(submission, plan)| (submission.clone(), Plan::clone(plan))));
        stale_sweeps.iter().for_each(|(submission, _)| self.scheduler.remove_sweep(&submission.id));
        stale_sweeps.into_iter().for_each(|(submission, plan)| self.schedule_sweep(submission, plan));
        self.invalidate_integrity_scan();
        let sweep_id = import_result?;
        self.retention_policy
            .add_plan(&self.store.read_plan(self.find_stored_sweep(&sweep_id)?.submission.plan_digest)?);
        self.get_status(&sweep_id)
    }

    /// Restarts a sweep, so that its tasks without results run again.
    pub(super) fn retry_sweep(&mut self, id_or_name: &str) -> Result<Status> {
        let submission = self.find_stored_sweep(id_or_name)?.submission.clone();
        let mut plan = self.store.read_plan(submission.plan_digest)?;
        ensure!(
            plan.list_input_digests().into_iter().all(|input| self.store.has_blob(input)),
            "a stored input of {} is missing or corrupt; submit the sweep again, or unpack it again",
            plan.name
        );
        self.repair_journal()?;
        let is_plan_modified = self.journal_index.choose_retrain_indices(&mut plan);
        self.start_sweep(submission.clone(), plan, is_plan_modified)?;
        self.get_status(&submission.id)
    }

    /// Cancels a sweep unless it has already ended.
    pub(super) fn cancel_sweep(&mut self, id_or_name: &str) -> Result<Status> {
        let status = self.get_status(id_or_name)?;
        if !status.state.has_ended() {
            let final_status = status.with_final_state(State::Cancelled);
            self.store.clone().write_with_reserve(|| self.finalize_sweep(final_status.clone()))?;
        }
        self.get_status(id_or_name)
    }

    /// Returns the status of the sweep that `id_or_name` identifies.
    pub(super) fn get_status(&self, id_or_name: &str) -> Result<Status> {
        let stored_sweep = self.find_stored_sweep(id_or_name)?;
        let Some((status, pool_id)) =
            self.scheduler.get_sweep_status(&stored_sweep.submission.id, self.now())
        else {
            let status = self.journal_index.get_status(stored_sweep)?;
            let wait_reason = self.storage_error.clone().filter(|_| status.state == State::Paused);
            return Ok(Status { wait_reason, ..status });
        };
        let pool_wait_reason = self.wait_reasons.get(&pool_id).filter(|_| status.running_task_count == 0);
        Ok(Status { wait_reason: self.storage_error.as_ref().or(pool_wait_reason).cloned(), ..status })
    }

    /// Returns the digest of a sweep's plan. If the journal has no record of `id_or_name`, also searches the
    /// stored plans.
    pub(super) fn find_plan(&mut self, id_or_name: &str) -> Result<Digest> {
        if self.journal_index.find_sweep(id_or_name).is_none() {
            self.journal_index.recover_sweeps()?;
        }
        Ok(self.find_stored_sweep(id_or_name)?.submission.plan_digest)
    }

    /// Returns a sweep's `[cluster]` table.
    pub(super) fn get_cluster(&self, id_or_name: &str) -> Result<Cluster> {
        let submission = &self.find_stored_sweep(id_or_name)?.submission;
        match self
            .scheduler
            .active_sweeps()
            .find(|(active_submission, _)| active_submission.id == submission.id)
        {
            Some((_, plan)) => Ok(plan.cluster.clone()),
            None => Ok(self.store.read_plan(submission.plan_digest)?.cluster),
        }
    }

    /// Loads every stored plan into the retention policy, and resumes the unfinished sweeps.
    pub(super) fn restore_sweeps(&mut self) {
        self.journal_index
            .describe_corruption()
            .iter()
            .for_each(|corruption| tracing::error!("{corruption}"));
        for StoredSweep { submission, .. } in self.journal_index.sweeps() {
            match self.store.read_plan(submission.plan_digest) {
                Ok(plan) => self.retention_policy.add_plan(&plan),
                Err(_) => self.retention_policy.retain_all_weights(),
            }
        }
        self.resume_paused_sweeps();
    }

    /// Schedules the unfinished sweeps that are not active. Returns whether any is still blocked by a storage
    /// error.
    pub(super) fn resume_paused_sweeps(&mut self) -> bool {
        let is_paused = |StoredSweep { submission, final_status }: &&StoredSweep| {
            final_status.is_none()
                && self
                    .scheduler
                    .active_sweeps()
                    .all(|(active_submission, _)| active_submission.id != submission.id)
        };
        let paused_sweeps = Vec::from_iter(self.journal_index.sweeps().iter().filter(is_paused).cloned());
        let mut has_blocked_sweep = false;
        for StoredSweep { submission, .. } in paused_sweeps {
            // A missing plan is restored when its sweep file is submitted again.
            if let Ok(plan) = self.store.read_plan(submission.plan_digest) {
                has_blocked_sweep |= self.resume_sweep(submission, plan).is_err();
            }
        }
        has_blocked_sweep
    }

    /// Commits the final status of each sweep that has ended.
    pub(super) fn finalize_ended_sweeps(&mut self) {
        for status in self.scheduler.list_ended_sweeps(self.now()) {
            // If the commit fails, the sweep stays active and the next iteration retries.
            _ = self.finalize_sweep(status);
        }
    }

    /// Handles a worker's report that `blob_digest` is missing or corrupt. If it is a checkpoint, its network is
    /// retrained.
    pub(super) fn recover_missing_blob(&mut self, blob_digest: Digest) {
        if self.store.verify_blob(blob_digest).is_ok_and(|is_intact| !is_intact) {
            let active_sweeps = self
                .scheduler
                .active_sweeps()
                .map(|(submission, plan)| (submission.clone(), Plan::clone(plan)));
            for (submission, mut plan) in Vec::from_iter(active_sweeps) {
                if self.journal_index.choose_retrain_indices(&mut plan) {
                    _ = self.replan_sweep(submission, plan);
                }
            }
        }
    }

    /// Returns whether the scheduler has an entry for a task of `plan` that already has a result.
    fn has_stale_tasks(&self, plan: &Plan) -> bool {
        let mut is_stale = false;
        for run_index in 0..plan.runs.len() {
            self.journal_index.visit_tasks(plan, run_index, (0, None), |task_index, completion| {
                is_stale |= matches!(completion, CompletionState::Done(_))
                    && self.scheduler.find_task(plan.compute_task_id(task_index)).is_some();
            });
        }
        is_stale
    }

    fn generate_sweep_id(&self) -> Result<String> {
        loop {
            let sweep_id = hex::encode(getrandom::u32()?.to_be_bytes());
            if self.journal_index.find_sweep(&sweep_id).is_none() {
                return Ok(sweep_id);
            }
        }
    }

    fn find_stored_sweep(&self, id_or_name: &str) -> Result<&StoredSweep> {
        self.journal_index.find_sweep(id_or_name).with_context(|| format!("there is no sweep {id_or_name:?}"))
    }

    fn repair_journal(&mut self) -> Result<()> {
        self.invalidate_integrity_scan();
        self.journal_writer.repair_journal(&mut self.journal_index)
    }

    fn resume_sweep(&mut self, submission: Submission, mut plan: Plan) -> Result<()> {
        if self.journal_index.choose_retrain_indices(&mut plan) {
            return self.replan_sweep(submission, plan);
        }
        tracing::info!(sweep = submission.id, "resuming");
        self.schedule_sweep(submission, plan);
        Ok(())
    }

    /// Stores and schedules a modified plan. If it cannot be stored, the sweep is paused and each heartbeat
    /// retries.
    fn replan_sweep(&mut self, submission: Submission, plan: Plan) -> Result<()> {
        let sweep_id = submission.id.clone();
        if let Err(error) = self.start_sweep(submission, plan, true) {
            self.scheduler.remove_sweep(&sweep_id);
            self.set_storage_error(Some(error.root_cause().to_string()));
            return Err(error);
        }
        tracing::warn!(
            sweep = sweep_id,
            "a checkpoint is missing or corrupt; retraining its network from epoch 0"
        );
        Ok(())
    }

    /// Commits a submission and schedules it. If `is_plan_modified` is set, first stores `plan` as a new
    /// blob.
    fn start_sweep(&mut self, mut submission: Submission, plan: Plan, is_plan_modified: bool) -> Result<()> {
        ensure!(self.stop_request.is_none(), create_stopping_error());
        if is_plan_modified {
            submission.plan_digest =
                self.store.put_blob(&codec::encode(&plan)).context("cannot store the sweep's plan")?;
        }
        submission.reused_task_count = self.journal_index.compute_workloads(&plan).1.task_count;
        self.commit_records(vec![Record::Submitted(submission.clone())])?;
        tracing::info!(
            sweep = submission.id,
            name = submission.name,
            model_count = plan.count_models(),
            "submitted"
        );
        self.schedule_sweep(submission, plan);
        self.finalize_ended_sweeps();
        Ok(())
    }

    fn schedule_sweep(&mut self, submission: Submission, plan: Plan) {
        self.retention_policy.add_plan(&plan);
        _ = self.cluster_sender.send(plan.cluster.clone());
        self.scheduler.remove_sweep(&submission.id);
        self.scheduler.add_sweep(submission, Arc::new(plan), &self.journal_index);
    }

    fn finalize_sweep(&mut self, status: Status) -> Result<()> {
        let mut records = vec![Record::Completed(status.clone())];
        let active_sweep = self.scheduler.active_sweeps().find(|(submission, _)| submission.id == status.id);
        if let Some((submission, plan)) = active_sweep.filter(|_| status.state == State::Finished) {
            records.extend(self.journal_index.list_repair_records(submission, plan));
        }
        self.commit_records(records)?;
        self.invalidate_integrity_scan();
        self.scheduler.remove_sweep(&status.id);
        for failure in &status.failures {
            tracing::error!(sweep = status.id, task = failure.task, "{}", failure.cause);
        }
        tracing::info!(
            sweep = status.id,
            tasks_done = status.completed_task_count,
            task_count = status.task_count,
            "{}",
            status.state.as_str()
        );
        Ok(())
    }
}
