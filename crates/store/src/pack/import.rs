//! Imports a pack's sweep into the journal in a terminal state, preserving all existing results.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result, ensure};
use mcctl_spec::{Digest, Plan, Run, State, Status, TaskOperation, TaskOutput, TaskResult, codec};
use serde::de::DeserializeOwned;

use super::format::{PackManifest, PackedResult};
use crate::lookup::is_output_usable;
use crate::{JournalIndex, JournalWriter, Record, Store, Submission};

/// The error after which the caller must store the pack's blobs again.
pub const BLOB_REMOVED_MESSAGE: &str = "a blob of the pack was removed during the import; unpack it again";

/// The epochs whose weights existing sweeps retain, keyed by the digest of the training config.
type RequiredEpochs = HashMap<Digest, BTreeSet<u32>>;

impl JournalWriter {
    /// Imports the pack whose manifest and blobs are already stored, and returns the sweep's id.
    /// It is idempotent, because no usable result is replaced.
    pub fn import_archive(
        &mut self,
        manifest_digest: Digest,
        journal_index: &mut JournalIndex,
    ) -> Result<String> {
        let store = journal_index.store().clone();
        let manifest: PackManifest = read_decoded_blob(&store, manifest_digest)?;
        ensure!(manifest.list_blobs().all(|digest| store.has_blob(digest)), BLOB_REMOVED_MESSAGE);
        self.repair_journal(journal_index)?;
        let plan = journal_index.assign_retrain_indices(&manifest)?;
        for &batch_digest in &manifest.batch_digests {
            let results = read_decoded_blob::<Vec<PackedResult>>(&store, batch_digest)?.into_iter();
            let rekeyed_results = results.map(|packed_result| TaskResult {
                task_id: plan.compute_task_id(packed_result.to_task_index()),
                ..packed_result.result
            });
            let new_records = Vec::from_iter(
                rekeyed_results.filter(|result| !journal_index.has_usable_result(result)).map(Record::Result),
            );
            self.commit(new_records, journal_index)?;
            _ = self.generation.write_heartbeat();
        }
        let (id, records) = journal_index.build_sweep_records(&manifest, &plan)?;
        self.commit(records, journal_index)?;
        manifest
            .batch_digests
            .iter()
            .chain([&manifest_digest])
            .for_each(|&digest| _ = store.remove_blob(digest));
        Ok(id)
    }
}

impl JournalIndex {
    /// Returns the pack's plan, with each run at the lowest retrain index that has no conflicting results.
    fn assign_retrain_indices(&self, manifest: &PackManifest) -> Result<Plan> {
        let mut plan = manifest.plan.clone();
        let mut training_outputs = vec![Vec::new(); plan.runs.len()];
        for &batch_digest in &manifest.batch_digests {
            for packed_result in read_decoded_blob::<Vec<PackedResult>>(&self.store, batch_digest)? {
                ensure!(
                    packed_result.is_in_plan(&plan),
                    "the pack contains a result whose task is not in the pack's plan"
                );
                if packed_result.to_task_index().operation == TaskOperation::Train {
                    training_outputs[packed_result.run_index].push(packed_result.result.output);
                }
            }
        }
        let mut required_epochs = RequiredEpochs::new();
        for plan in self.sweeps().iter().flat_map(|sweep| self.store.read_plan(sweep.submission.plan_digest))
        {
            for run in &plan.runs {
                required_epochs
                    .entry(run.training_config.digest)
                    .or_default()
                    .extend(&plan.schedules[run.schedule_index].retained_epochs);
            }
        }
        for (run, training_outputs) in plan.runs.iter_mut().zip(training_outputs) {
            let mut candidates = (0..=u32::MAX).map(|retrain_index| run.with_retrain_index(retrain_index));
            *run = candidates
                .find(|run| self.can_import_run(run, &training_outputs, &required_epochs))
                .context("every retrain index conflicts with stored results")?;
        }
        Ok(plan)
    }

    /// Epochs present in both stores must have identical outputs. Imported epochs must include the weights
    /// that existing sweeps retain, and a checkpoint from which those sweeps can resume training.
    fn can_import_run(
        &self,
        run: &Run,
        training_outputs: &[TaskOutput],
        required_epochs: &RequiredEpochs,
    ) -> bool {
        let (required_epochs, has_blob) =
            (required_epochs.get(&run.training_config.digest), |digest| self.store.has_blob(digest));
        (1..).zip(training_outputs).all(|(epoch, &imported_output)| {
            match (self.get_output(run.compute_epoch_task_id(epoch)), imported_output, required_epochs) {
                (Some(local_output), ..) => local_output == imported_output,
                (None, TaskOutput::Checkpoint(_), Some(_)) if epoch as usize == training_outputs.len() => {
                    imported_output.list_blob_digests().into_iter().all(has_blob)
                }
                (None, TaskOutput::Checkpoint(checkpoint), Some(required_epochs)) => {
                    !required_epochs.contains(&epoch) || has_blob(checkpoint.weights_digest)
                }
                (None, ..) => true,
            }
        })
    }

    fn has_usable_result(&self, result: &TaskResult) -> bool {
        self.results.get(&result.task_id).is_some_and(|entry| {
            entry.parent_weights == result.parent_weights_digest
                && is_output_usable(entry.output, |digest| self.store.has_blob(digest))
        })
    }

    /// Returns the sweep's id and its records. The id is the manifest's, unless a different sweep already has it.
    fn build_sweep_records(&self, manifest: &PackManifest, plan: &Plan) -> Result<(String, Vec<Record>)> {
        let has_lost_plan = |existing_submission: &Submission| {
            (&existing_submission.name, existing_submission.submitted_at)
                == (&plan.name, manifest.submitted_at)
                && self.store.verify_blob(existing_submission.plan_digest).is_ok_and(|is_intact| !is_intact)
        };
        let is_other_sweep = |existing_submission: &Submission| match self
            .store
            .read_plan(existing_submission.plan_digest)
        {
            Ok(stored_plan) => {
                Plan { source_text: plan.source_text.clone(), cluster: plan.cluster.clone(), ..stored_plan }
                    != *plan
            }
            Err(_) => !has_lost_plan(existing_submission),
        };
        let mut id = manifest.id.clone();
        while self.find_sweep_by_id(&id).is_some_and(|sweep| is_other_sweep(&sweep.submission)) {
            id = Digest::hash_bytes(id.as_bytes()).to_string()[..8].into();
        }
        let (total_workload, completed_workload) = self.compute_workloads(plan);
        let mut records = Vec::new();
        let submission = match self
            .find_sweep_by_id(&id)
            .filter(|existing_sweep| !has_lost_plan(&existing_sweep.submission))
        {
            Some(existing_sweep)
                if existing_sweep
                    .final_status
                    .as_ref()
                    .is_none_or(|status| status.completed_task_count >= completed_workload.task_count) =>
            {
                return Ok((id, records));
            }
            Some(existing_sweep) => existing_sweep.submission.clone(),
            None => {
                let (name, plan_digest) = (plan.name.clone(), self.store.put_blob(&codec::encode(plan))?);
                let submission = Submission {
                    id: id.clone(),
                    name,
                    plan_digest,
                    submitted_at: manifest.submitted_at,
                    reused_task_count: 0,
                };
                records.push(Record::Submitted(submission.clone()));
                submission
            }
        };
        let state = match &manifest.failures[..] {
            _ if completed_workload.task_count == total_workload.task_count => State::Finished,
            [] => State::Cancelled,
            _ => State::Failed,
        };
        let (failures, status) = (
            manifest.failures.clone(),
            submission.build_status(plan, total_workload, completed_workload).with_final_state(state),
        );
        records.push(Record::Completed(Status {
            failed_task_count: failures.len() as u64,
            failures,
            ..status
        }));
        Ok((id, records))
    }
}

fn read_decoded_blob<T: DeserializeOwned>(store: &Store, digest: Digest) -> Result<T> {
    codec::decode(&store.read_blob(digest)?.context(BLOB_REMOVED_MESSAGE)?)
        .context("the pack is from a newer version; upgrade mcctl")
}
