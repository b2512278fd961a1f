//! Mark-and-sweep garbage collection of blobs.

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use mcctl_spec::{Digest, Plan, Status, TaskOutput};

use crate::blobs::{QUARANTINE_SUFFIX, UPLOAD_PREFIX};
use crate::file_io::ignore_not_found;
use crate::{
    CompletionState, Generation, IntegrityChecker, JournalIndex, JournalWriter, Record, ResultLookup,
    is_storage_full,
};

/// A temporary upload file that is unmodified for this long is treated as abandoned.
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(3600);
const REMOVALS_PER_HEARTBEAT: usize = 256;

/// The files that `gc` removes.
#[derive(Debug, Default)]
pub struct Garbage {
    /// Each path with its size in bytes.
    files: Vec<(PathBuf, u64)>,
    /// The plans of the deleted sweeps, which are removed last.
    plan_files: Vec<(PathBuf, u64)>,
    /// Descriptions of corruption in the store. If there are any, only the deleted sweeps' files are listed.
    pub corruption_messages: Vec<String>,
}

impl Garbage {
    /// Returns the number of files, including plans.
    pub fn file_count(&self) -> u64 {
        (self.files.len() + self.plan_files.len()) as u64
    }

    /// Returns the total size of the files, including plans.
    pub fn byte_count(&self) -> u64 {
        self.files.iter().chain(&self.plan_files).map(|(_, size_bytes)| size_bytes).sum()
    }

    /// Removes all files but the plans, when the disk is too full even to record the deletions. The plans
    /// remain so that the same `gc` command can be retried.
    pub fn free_space(&self) {
        remove_files(&self.files);
    }
}

impl JournalWriter {
    /// Deletes the ended sweeps in `deleted_sweep_ids`, and removes unreachable files. With `dry_run`, only lists them.
    pub fn collect_garbage(
        &mut self,
        journal_index: &mut JournalIndex,
        deleted_sweep_ids: &[String],
        dry_run: bool,
    ) -> Result<Garbage> {
        let garbage = journal_index.find_garbage(deleted_sweep_ids)?;
        if dry_run {
            return Ok(garbage);
        }
        let generation = self.generation.clone();
        let mut commit_deletions = || {
            self.repair_journal(journal_index)?;
            self.commit_with_reserve(
                deleted_sweep_ids.iter().cloned().map(Record::Deleted).collect(),
                journal_index,
            )
        };
        match commit_deletions() {
            Err(error) if is_storage_full(&error) => {
                remove_files_while_current(&garbage.files, &generation)?;
                commit_deletions()?;
            }
            result => result.and_then(|()| remove_files_while_current(&garbage.files, &generation))?,
        }
        remove_files_while_current(&garbage.plan_files, &generation)?;
        journal_index.store().fill_reserve();
        Ok(garbage)
    }
}

impl JournalIndex {
    /// Returns the files that are unreachable once `deleted_sweep_ids` are deleted. In a corrupt store an
    /// unreachable file may be referenced by a lost record, so only the deleted sweeps' files are returned.
    pub fn find_garbage(&mut self, deleted_sweep_ids: &[String]) -> Result<Garbage> {
        self.recover_sweeps()?;
        let mut deleted_plans = Vec::new();
        for id in deleted_sweep_ids {
            let sweep = self.find_sweep_by_id(id).with_context(|| format!("sweep {id:?} not found"))?;
            let plan = self.store.read_plan(sweep.submission.plan_digest).ok();
            // A sweep whose plan is missing can neither finish nor be cancelled.
            ensure!(
                sweep.final_status.is_some() || plan.is_none(),
                "sweep {id} has not ended; cancel it first"
            );
            deleted_plans.push((sweep.submission.plan_digest, plan));
        }
        let corruption_messages = self.describe_remaining_corruption(deleted_sweep_ids);
        if deleted_sweep_ids.is_empty() && !corruption_messages.is_empty() {
            bail!("no file is removed while the home is corrupt:\n  {}", corruption_messages.join("\n  "));
        }
        let mut reachable_blobs = HashSet::new();
        for submission in self.sweeps().iter().map(|sweep| &sweep.submission) {
            let id = &submission.id;
            if deleted_sweep_ids.contains(id) {
                continue;
            }
            let plan = self.store.read_plan(submission.plan_digest).map_err(|error| {
                anyhow!("cannot list the files of sweep {id}: {error:#}, or delete it with `mcctl gc --forget {id}`")
            })?;
            reachable_blobs.insert(submission.plan_digest);
            let blobs = match corruption_messages.is_empty() {
                true => self.list_reachable_blobs(&plan),
                false => self.list_recorded_blobs(&plan),
            };
            reachable_blobs.extend(blobs);
        }
        let plan_digests = HashSet::<_>::from_iter(deleted_plans.iter().map(|&(digest, _)| digest));
        let plans = deleted_plans.iter().filter_map(|(_, plan)| plan.as_ref());
        let mut deleted_blobs = plan_digests.clone();
        deleted_blobs.extend(plans.flat_map(|plan| self.list_recorded_blobs(plan)));

        let mut garbage = Garbage { corruption_messages, ..Garbage::default() };
        for entry in ignore_not_found(fs::read_dir(self.store.get_blobs_directory()))?.into_iter().flatten() {
            let entry = entry?;
            // A concurrent upload may rename or remove its file.
            let (Ok(metadata), Ok(file_name)) = (entry.metadata(), entry.file_name().into_string()) else {
                continue;
            };
            let file = (entry.path(), metadata.len());
            match Digest::from_hex(file_name.strip_suffix(QUARANTINE_SUFFIX).unwrap_or(&file_name)) {
                Some(digest) if reachable_blobs.contains(&digest) => {}
                Some(digest) if plan_digests.contains(&digest) => garbage.plan_files.push(file),
                Some(digest) if garbage.corruption_messages.is_empty() || deleted_blobs.contains(&digest) => {
                    garbage.files.push(file)
                }
                None if file_name.starts_with(UPLOAD_PREFIX)
                    && metadata.modified()?.elapsed().is_ok_and(|age| age > UPLOAD_TIMEOUT) =>
                {
                    garbage.files.push(file)
                }
                _ => {}
            }
        }
        Ok(garbage)
    }

    /// Returns the inputs of `plan`, and its array blobs, retained weights and latest checkpoints.
    pub fn list_reachable_blobs(&self, plan: &Plan) -> HashSet<Digest> {
        let mut reachable_blobs = HashSet::from_iter(plan.list_input_digests());
        for run_index in 0..plan.runs.len() {
            let mut latest_checkpoint_blobs = Vec::new();
            self.visit_tasks(plan, run_index, (0, None), |task_index, state| match state {
                CompletionState::Done(output @ TaskOutput::Checkpoint(checkpoint)) => {
                    reachable_blobs.extend(
                        plan.get_schedule(run_index)
                            .is_retained(task_index.epoch)
                            .then_some(checkpoint.weights_digest),
                    );
                    latest_checkpoint_blobs = output.list_blob_digests();
                }
                CompletionState::Done(output) => reachable_blobs.extend(output.list_blob_digests()),
                CompletionState::Ready(_) => {}
            });
            reachable_blobs.extend(latest_checkpoint_blobs);
        }
        reachable_blobs
    }

    /// Returns the inputs of `plan` and every blob that its results reference, even past a lost record.
    fn list_recorded_blobs(&self, plan: &Plan) -> HashSet<Digest> {
        let task_indices = (0..plan.runs.len()).flat_map(|run_index| {
            (0..=plan.get_schedule(run_index).last_epoch())
                .flat_map(move |epoch| plan.list_dependent_tasks(run_index, epoch))
        });
        let outputs = task_indices.filter_map(|task_index| self.get_output(plan.compute_task_id(task_index)));
        outputs.flat_map(TaskOutput::list_blob_digests).chain(plan.list_input_digests()).collect()
    }

    fn describe_remaining_corruption(&self, deleted_sweep_ids: &[String]) -> Vec<String> {
        let mut damaged_sweeps = IntegrityChecker::with_listing(self).list_damaged_sweeps();
        damaged_sweeps.retain(|status| !deleted_sweep_ids.contains(&status.id));
        // An ended sweep's status reports its missing data, so journal corruption matters only for unfinished sweeps.
        let mut remaining_sweeps =
            self.sweeps().iter().filter(|sweep| !deleted_sweep_ids.contains(&sweep.submission.id));
        let may_hide_data_loss =
            remaining_sweeps.any(|sweep| deleted_sweep_ids.is_empty() || sweep.final_status.is_none());
        let mut corruption_messages = Vec::new();
        if may_hide_data_loss && !self.corrupt_ranges.is_empty() {
            corruption_messages = self.describe_corruption();
        }
        corruption_messages.extend(damaged_sweeps.iter().flat_map(Status::describe_data_loss));
        corruption_messages
    }
}

/// Fails if another process has claimed the store, because that process may need `files`.
fn remove_files_while_current(files: &[(PathBuf, u64)], generation: &Generation) -> Result<()> {
    for chunk in files.chunks(REMOVALS_PER_HEARTBEAT) {
        generation.ensure_current()?;
        _ = generation.write_heartbeat();
        remove_files(chunk);
    }
    Ok(())
}

fn remove_files(files: &[(PathBuf, u64)]) {
    files.iter().for_each(|(path, _)| _ = fs::remove_file(path));
}
