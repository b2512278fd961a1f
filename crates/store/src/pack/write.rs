//! Writes a pack.

use std::collections::BTreeSet;
use std::io::{self, Read, Write};

use anyhow::{Result, ensure};
use mcctl_spec::{Digest, Plan, TaskOutput, codec};

use super::format::{
    BLOBS_DIRECTORY, FORMAT_ENTRY, FORMAT_VERSION, MANIFEST_DIRECTORY, PackManifest, PackedResult,
};
use crate::{CompletionState, JournalIndex, ResultLookup, Store, StoredSweep};

const RESULTS_PER_BATCH: usize = 2000;

/// Streams one sweep into a pack. The pack is valid only after [`PackWriter::finish`].
pub struct PackWriter<W: Write> {
    archive: tar::Builder<W>,
    plan: Plan,
    batch: Vec<PackedResult>,
    batch_digests: Vec<Digest>,
    blob_digests: BTreeSet<Digest>,
}

impl<W: Write> PackWriter<W> {
    /// Starts a pack in `file`, and writes the plan's inputs.
    pub fn new(file: W, store: &Store, plan: Plan) -> Result<Self> {
        let (batch, batch_digests, blob_digests) = Default::default();
        let mut writer = Self { archive: tar::Builder::new(file), plan, batch, batch_digests, blob_digests };
        let format_text = format!("{FORMAT_VERSION}\n");
        writer.append_entry(FORMAT_ENTRY, format_text.len() as u64, format_text.as_bytes())?;
        for input in writer.plan.list_input_digests() {
            ensure!(
                writer.add_blob(store, input)?,
                "input {input:?} is missing or corrupt; submit the sweep again"
            );
        }
        Ok(writer)
    }

    /// Adds a run's latest checkpoint. Returns false if it is missing, or was removed after further training.
    pub fn add_latest_checkpoint(&mut self, journal_index: &JournalIndex, run_index: usize) -> Result<bool> {
        let mut latest_checkpoint = None;
        journal_index.visit_tasks(&self.plan, run_index, (0, None), |_, state| {
            if let CompletionState::Done(TaskOutput::Checkpoint(checkpoint)) = state {
                latest_checkpoint = Some(checkpoint);
            }
        });
        let Some(latest_checkpoint) = latest_checkpoint else { return Ok(true) };
        Ok(self.add_blob(journal_index.store(), latest_checkpoint.weights_digest)?
            && self.add_blob(journal_index.store(), latest_checkpoint.optimizer_digest)?)
    }

    /// Adds a run's results, with their array blobs and retained weights.
    pub fn add_results(&mut self, journal_index: &JournalIndex, run_index: usize) -> Result<()> {
        let mut completed_tasks = Vec::new();
        journal_index.visit_tasks(&self.plan, run_index, (0, None), |task_index, state| {
            if let CompletionState::Done(output) = state {
                completed_tasks.push((task_index, output));
            }
        });
        for (task_index, output) in completed_tasks {
            let blob_digest = match output {
                TaskOutput::Checkpoint(checkpoint) => self
                    .plan
                    .get_schedule(run_index)
                    .is_retained(task_index.epoch)
                    .then_some(checkpoint.weights_digest),
                TaskOutput::Measured { array_blob } => array_blob,
                TaskOutput::Diverged => None,
            };
            if let Some(blob_digest) = blob_digest {
                ensure!(
                    self.add_blob(journal_index.store(), blob_digest)?,
                    "the output of {} is missing or corrupt; `mcctl retry` computes it again",
                    self.plan.describe_task(task_index)
                );
            }
            self.batch.push(PackedResult::new(
                task_index,
                journal_index.read_result(self.plan.compute_task_id(task_index))?,
            ));
            if self.batch.len() == RESULTS_PER_BATCH {
                self.flush_batch()?;
            }
        }
        Ok(())
    }

    /// Writes the manifest, and returns the underlying writer.
    pub fn finish(mut self, sweep: &StoredSweep) -> Result<W> {
        self.flush_batch()?;
        // Only divergence is exported, because other causes quote logs from the sender's cluster.
        let failures = sweep.final_status.iter().flat_map(|final_status| &final_status.failures);
        let manifest = PackManifest {
            id: sweep.submission.id.clone(),
            submitted_at: sweep.submission.submitted_at,
            plan: self.plan.clone(),
            failures: failures
                .filter(|failure| failure.cause == mcctl_spec::DIVERGED_MESSAGE)
                .cloned()
                .collect(),
            batch_digests: std::mem::take(&mut self.batch_digests),
            blob_digests: self.blob_digests.iter().copied().collect(),
        };
        self.append_hashed_entry(MANIFEST_DIRECTORY, &codec::encode(&manifest))?;
        Ok(self.archive.into_inner()?)
    }

    fn flush_batch(&mut self) -> io::Result<()> {
        let encoded_batch = codec::encode(&std::mem::take(&mut self.batch));
        self.append_hashed_entry(BLOBS_DIRECTORY, &encoded_batch)
            .map(|digest| self.batch_digests.push(digest))
    }

    /// Adds a blob once. Returns false if it is missing or corrupt.
    fn add_blob(&mut self, store: &Store, digest: Digest) -> io::Result<bool> {
        if !self.blob_digests.contains(&digest) {
            let Some((size, blob_reader)) = store.open_blob(digest)? else { return Ok(false) };
            self.append_entry(&format!("{BLOBS_DIRECTORY}/{digest}"), size, blob_reader)?;
            self.blob_digests.insert(digest);
        }
        Ok(true)
    }

    fn append_hashed_entry(&mut self, directory: &str, bytes: &[u8]) -> io::Result<Digest> {
        let digest = Digest::hash_bytes(bytes);
        self.append_entry(&format!("{directory}/{digest}"), bytes.len() as u64, bytes).map(|()| digest)
    }

    fn append_entry(&mut self, name: &str, size: u64, contents: impl Read) -> io::Result<()> {
        let mut header = tar::Header::new_gnu();
        header.set_size(size);
        header.set_mode(0o644);
        self.archive.append_data(&mut header, name, contents)
    }
}
