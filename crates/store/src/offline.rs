//! Writes the journal without a coordinator. Starting a coordinator would resume every paused sweep,
//! and needs more disk space than a record does.

use anyhow::{Context, Result};
use mcctl_spec::{Digest, State, Status};

use crate::{Garbage, Generation, JournalIndex, JournalWriter, Record, Store};

/// A journal writer for a single command. Its generation stays claimed until it is dropped.
pub struct OfflineWriter {
    journal_writer: JournalWriter,
    journal_index: JournalIndex,
    /// False if the previous coordinator may have left workers running, which the next one must find.
    should_release: bool,
}

impl OfflineWriter {
    /// Claims the next generation. Returns `None` if another process has claimed one since `previous_generation`.
    pub fn claim(store: &Store, previous_generation: Option<Generation>) -> Result<Option<Self>> {
        let should_release = previous_generation.as_ref().is_none_or(Generation::is_released);
        // Read before the claim, because the heartbeat could expire during a long read.
        let journal_index = JournalIndex::read(store)?;
        let claim_generation = || {
            store.create_directories()?;
            Ok(Generation::claim(store, previous_generation.as_ref().map(|generation| generation.number))?)
        };
        let Some(generation) = store.write_with_reserve(claim_generation)? else { return Ok(None) };
        let mut writer =
            Self { journal_writer: JournalWriter::new(store, generation), journal_index, should_release };
        writer.journal_index.refresh()?;
        Ok(Some(writer))
    }

    /// Marks the sweep `sweep_id` as cancelled, unless it has already ended.
    pub fn cancel_sweep(&mut self, sweep_id: &str) -> Result<Status> {
        let status = self.get_status(sweep_id)?;
        if !status.state.has_ended() {
            self.journal_writer.commit_with_reserve(
                vec![Record::Completed(status.with_final_state(State::Cancelled))],
                &mut self.journal_index,
            )?;
        }
        self.get_status(sweep_id)
    }

    /// See [`JournalWriter::import_archive`].
    pub fn import_archive(&mut self, manifest_digest: Digest) -> Result<Status> {
        let sweep_id = self.journal_writer.import_archive(manifest_digest, &mut self.journal_index)?;
        self.get_status(&sweep_id)
    }

    /// See [`JournalWriter::collect_garbage`].
    pub fn collect_garbage(&mut self, deleted_sweep_ids: &[String]) -> Result<Garbage> {
        self.journal_writer.collect_garbage(&mut self.journal_index, deleted_sweep_ids, false)
    }

    fn get_status(&self, sweep_id: &str) -> Result<Status> {
        self.journal_index.get_status(
            self.journal_index
                .find_sweep_by_id(sweep_id)
                .with_context(|| format!("sweep {sweep_id:?} not found"))?,
        )
    }
}

impl Drop for OfflineWriter {
    fn drop(&mut self) {
        if self.should_release
            && let Err(error) = self.journal_writer.generation.release()
        {
            tracing::warn!("cannot release generation {}: {error:#}", self.journal_writer.generation.number);
        }
        self.journal_index.store().fill_reserve();
    }
}
