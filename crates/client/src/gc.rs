//! Garbage collection: deletes sweeps on request, and the files that no remaining sweep references.

use itertools::Itertools;
use mcctl_coordinator::encode_gc_report;
use mcctl_proto::wire;
use mcctl_store::{JournalIndex, is_storage_full};

use crate::client::{Client, JournalWriter, check_version};
use crate::error::{Error, Result};

/// The options of [`Client::collect_garbage`].
#[derive(Clone, Debug, Default)]
pub struct GcOptions {
    /// The ids or names of ended sweeps to delete permanently before collecting.
    pub sweeps_to_delete: Vec<String>,
    /// Reports what would be deleted without deleting it.
    pub is_dry_run: bool,
}

/// The sweeps and files that a garbage collection deleted, or would delete in a dry run.
#[derive(Clone, Debug, PartialEq)]
pub struct GcSummary {
    pub deleted_sweep_ids: Vec<String>,
    pub file_count: u64,
    pub byte_count: u64,
    /// Descriptions of corruption in the store. If there is any, only the deleted sweeps' own files are removed.
    pub corruption_messages: Vec<String>,
}

impl Client {
    /// Deletes the requested sweeps, and then every file that no remaining sweep references.
    pub async fn collect_garbage(&self, options: &GcOptions) -> Result<GcSummary> {
        let mut journal = self.read_journal().await?;
        journal.recover_sweeps()?;
        let sweeps: Vec<_> = options
            .sweeps_to_delete
            .iter()
            .map(|id_or_name| self.find_sweep(&journal, id_or_name))
            .try_collect()?;
        let sweep_ids = sweeps.iter().map(|sweep| sweep.submission.id.clone()).unique().collect_vec();
        let response = self.run_garbage_collection(&mut journal, &sweep_ids, options.is_dry_run).await?;
        Ok(GcSummary {
            deleted_sweep_ids: sweep_ids,
            file_count: response.file_count,
            byte_count: response.byte_count,
            corruption_messages: response.corruption,
        })
    }

    async fn run_garbage_collection(
        &self,
        journal: &mut JournalIndex,
        sweep_ids: &[String],
        is_dry_run: bool,
    ) -> Result<wire::GcResponse> {
        if is_dry_run && !self.is_remote() {
            return Ok(encode_gc_report(journal.find_garbage(sweep_ids)?));
        }
        match self.open_journal_writer().await {
            // The write lock cannot be created even with the reserved space, so no other process can be writing.
            Err(Error::StoreWrite { source, .. } | Error::Other(source)) if is_storage_full(&source) => {
                let garbage = journal.find_garbage(sweep_ids)?;
                garbage.free_space();
                collect_garbage_with_writer(self.open_journal_writer().await?, sweep_ids, false).await?;
                Ok(encode_gc_report(garbage))
            }
            writer => collect_garbage_with_writer(writer?, sweep_ids, is_dry_run).await,
        }
    }
}

async fn collect_garbage_with_writer(
    writer: JournalWriter,
    sweep_ids: &[String],
    is_dry_run: bool,
) -> Result<wire::GcResponse> {
    Ok(match writer {
        JournalWriter::Coordinator(connection) => {
            check_version(connection)?.collect_garbage(sweep_ids.to_vec(), is_dry_run).await?
        }
        JournalWriter::Offline(mut writer) => encode_gc_report(writer.collect_garbage(sweep_ids)?),
    })
}
