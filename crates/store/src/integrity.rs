//! Checks that the data of ended sweeps is still stored, and reports each missing item with its fix.
//! Only the existence of blobs is checked: a corrupt blob is quarantined when it is first read.

use std::collections::HashSet;

use anyhow::{Result, bail};
use mcctl_spec::{Checkpoint, Digest, Failure, Plan, State, Status, TaskIndex, TaskOutput};

use crate::{CompletionState, JournalIndex, ResultLookup, StoredSweep, Submission};

const MAX_FAILURES: usize = 10;

/// Computes sweep statuses, and marks a sweep as damaged if any of its stored data is missing.
pub struct IntegrityChecker<'a> {
    journal_index: &'a JournalIndex,
    /// The blobs in the directory listing. Any other lookup requires a `stat` call.
    listed_blobs: HashSet<Digest>,
}

impl<'a> IntegrityChecker<'a> {
    /// Creates a checker for a single sweep.
    pub fn new(journal_index: &'a JournalIndex) -> Self {
        Self { journal_index, listed_blobs: HashSet::new() }
    }

    /// Creates a checker for many sweeps: one directory listing is faster than a `stat` call per blob.
    pub fn with_listing(journal_index: &'a JournalIndex) -> Self {
        let has_completed_sweep = journal_index.sweeps().iter().any(|sweep| sweep.final_status.is_some());
        let listing = has_completed_sweep.then(|| journal_index.store.list_blobs().ok()).flatten();
        Self { journal_index, listed_blobs: listing.unwrap_or_default() }
    }

    /// Returns the final status of `sweep`, or its current progress. Fails if it is unfinished and its plan is missing.
    pub fn get_status(&self, sweep: &StoredSweep) -> Result<Status> {
        let (submission, plan) =
            (&sweep.submission, self.journal_index.store.read_plan(sweep.submission.plan_digest));
        let compute_status = |plan: &Plan| {
            let (total_workload, completed_workload) = self.journal_index.compute_workloads(plan);
            submission.build_status(plan, total_workload, completed_workload)
        };
        let Some(final_status) = &sweep.final_status else { return Ok(compute_status(&plan?)) };
        let plan = match plan {
            Ok(plan) => plan,
            Err(error) => {
                let cause = format!("{error:#}, or delete it with `mcctl gc --forget {}`", submission.id);
                let failures = vec![Failure { task: "the sweep".into(), cause }];
                return Ok(Status { state: State::Damaged, failures, ..final_status.clone() });
            }
        };
        let failures = self.list_missing_data(submission, &plan, final_status);
        if failures.is_empty() {
            return Ok(final_status.clone());
        }
        let Status { completed_task_count, progress, .. } = compute_status(&plan);
        Ok(Status { state: State::Damaged, failures, completed_task_count, progress, ..final_status.clone() })
    }

    /// Returns the statuses of the damaged sweeps, oldest first.
    pub fn list_damaged_sweeps(&self) -> Vec<Status> {
        let completed_sweeps =
            self.journal_index.sweeps().iter().filter(|sweep| sweep.final_status.is_some());
        let statuses = completed_sweeps.flat_map(|sweep| self.get_status(sweep));
        statuses.filter(|status| status.state == State::Damaged).collect()
    }

    /// Fails if `sweep` has lost results since it ended, because its reported means would change.
    pub fn check_results(&self, sweep: &StoredSweep) -> Result<()> {
        let Some(final_status) = &sweep.final_status else { return Ok(()) };
        let status = self.get_status(sweep)?;
        if status.completed_task_count < final_status.completed_task_count {
            bail!("{}", status.describe_data_loss().join("\n"));
        }
        Ok(())
    }

    fn list_missing_data(&self, submission: &Submission, plan: &Plan, final_status: &Status) -> Vec<Failure> {
        let (mut completed_count, mut missing_results, mut missing_weights) = (0, Vec::new(), Vec::new());
        for run_index in 0..plan.runs.len() {
            self.visit_tasks(plan, run_index, (0, None), |task_index, state| match state {
                CompletionState::Done(TaskOutput::Diverged) => {}
                CompletionState::Done(output) => {
                    completed_count += 1;
                    if let TaskOutput::Checkpoint(checkpoint) = output
                        && plan.get_schedule(run_index).is_retained(task_index.epoch)
                        && !self.has_blob(checkpoint.weights_digest)
                    {
                        missing_weights.push(task_index);
                    }
                }
                CompletionState::Ready(_) if final_status.state == State::Finished => {
                    missing_results.push(task_index)
                }
                CompletionState::Ready(_) => {}
            });
        }
        let mut failures = Vec::new();
        let mut add_failure = |task_description: String, cause: String| {
            failures.push(Failure { task: task_description, cause })
        };
        for input in plan.list_input_digests().into_iter().filter(|&input| !self.has_blob(input)) {
            let cause = "the stored file is missing or corrupt; submit the sweep again, or unpack it again";
            add_failure(format!("input {}", input.to_short_hex()), cause.into());
        }
        let retry_command = format!("`mcctl retry {}`", submission.id);
        if self.journal_index.unrecorded_sweeps.contains(&submission.id) {
            add_failure(
                "the sweep".into(),
                format!("its journal record is missing or corrupt; {retry_command} restores it"),
            );
        }
        let result_cause =
            format!("the stored result is missing or corrupt; {retry_command} computes it again");
        if completed_count < final_status.completed_task_count && missing_results.is_empty() {
            let task_description = format!(
                "{} of {} finished tasks",
                final_status.completed_task_count - completed_count,
                final_status.completed_task_count
            );
            add_failure(task_description, result_cause.clone());
        }
        for &task_index in missing_results.iter().take(MAX_FAILURES) {
            add_failure(plan.describe_task(task_index), result_cause.clone());
        }
        for &task_index in missing_weights.iter().take(MAX_FAILURES) {
            let cause = format!(
                "the stored weights are missing or corrupt; {retry_command} trains the network again"
            );
            add_failure(plan.describe_task(task_index), cause);
        }
        failures.truncate(MAX_FAILURES);
        failures
    }

    fn has_blob(&self, digest: Digest) -> bool {
        self.listed_blobs.contains(&digest) || self.journal_index.store.has_blob(digest)
    }
}

impl ResultLookup for IntegrityChecker<'_> {
    fn get_completion_state(
        &self,
        plan: &Plan,
        task_index: TaskIndex,
        parent: Option<Checkpoint>,
    ) -> CompletionState {
        self.journal_index.resolve_completion_state(plan, task_index, parent, |digest| self.has_blob(digest))
    }
}

impl JournalIndex {
    /// See [`IntegrityChecker::get_status`].
    pub fn get_status(&self, sweep: &StoredSweep) -> Result<Status> {
        IntegrityChecker::new(self).get_status(sweep)
    }

    /// Returns one line for each problem that no sweep's status reports: unrepaired ranges of the
    /// journal, and unfinished sweeps whose plan or input is missing.
    pub fn describe_corruption(&self) -> Vec<String> {
        // Retrying a finished sweep recomputes only its missing results.
        let is_finished = |sweep: &&StoredSweep| {
            sweep.final_status.as_ref().is_some_and(|final_status| final_status.state == State::Finished)
        };
        let repair_command = match self.sweeps().iter().rfind(is_finished).or(self.sweeps().last()) {
            Some(newest_sweep) => format!("`mcctl retry {}`, or any `submit`,", newest_sweep.submission.id),
            None => "`mcctl gc`".into(),
        };
        let range_messages = self.corrupt_ranges.iter().take(MAX_FAILURES).map(|range| {
            let (path, start, end) =
                (self.store.get_segment_path(range.segment_number), range.start, range.end);
            format!(
                "the journal is corrupt: bytes {start} to {end} of {} are missing or fail their checksum; \
                 {repair_command} repairs it",
                path.display()
            )
        });
        let unfinished_sweeps = self.sweeps().iter().filter(|sweep| sweep.final_status.is_none());
        let blocked_sweep_messages = unfinished_sweeps.filter_map(|StoredSweep { submission, .. }| {
            let Submission { id, name, plan_digest, .. } = submission;
            let cause = match self.store.read_plan(*plan_digest) {
                Ok(plan) if plan.list_input_digests().into_iter().all(|input| self.store.has_blob(input)) => {
                    return None;
                }
                Ok(_) => "a stored input is missing or corrupt; submit the sweep again".into(),
                Err(error) => format!("{error:#}, or delete it with `mcctl gc --forget {id}`"),
            };
            Some(format!("{name} ({id}): {cause}"))
        });
        range_messages.chain(blocked_sweep_messages).collect()
    }
}
