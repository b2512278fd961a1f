//! Writes a sweep to a pack, a single-file archive.

use std::fs::{self, File, Permissions};
use std::io::BufWriter;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Context;
use mcctl_proto::wire::stored_file::Directory;
use mcctl_spec::{Plan, Run};
use mcctl_store::{JournalIndex, PackReader, PackWriter};

use crate::client::Client;
use crate::error::{Error, Result};
use crate::sweep::Sweep;

/// The result of [`Client::pack_sweep`].
#[derive(Clone, Debug, PartialEq)]
pub struct PackSummary {
    pub sweep_id: String,
    pub sweep_name: String,
    pub size_bytes: u64,
    /// The number of networks whose training cannot be resumed from the pack, because it has no optimizer state
    /// for them.
    pub non_resumable_network_count: usize,
}

impl Client {
    /// Writes a sweep, finished or not, to `output_path` atomically. Replaces an existing file only if it is a pack.
    pub async fn pack_sweep(&self, id_or_name: &str, output_path: &Path) -> Result<PackSummary> {
        let mut sweep = self.open_intact_sweep(id_or_name).await?;
        let output_exists = output_path.symlink_metadata().is_ok();
        if output_exists && !PackReader::is_pack_file(output_path) {
            return Err(Error::OutputNotPack { path: output_path.into() });
        }
        // A symbolic link is preserved, and its target is replaced.
        let target_path = if output_exists { output_path.canonicalize()? } else { output_path.into() };
        let parent_directory = target_path.parent().unwrap_or(Path::new(""));
        let format_error_context = || format!("cannot write {}", output_path.display());
        let temporary_file = fs::create_dir_all(parent_directory)
            .and_then(|()| {
                tempfile::Builder::new()
                    .permissions(Permissions::from_mode(0o666))
                    .tempfile_in(parent_directory)
            })
            .with_context(format_error_context)
            .map_err(Error::InvalidOutput)?;
        let plan = sweep.plan().clone().strip_site_settings().map_err(anyhow::Error::from)?;
        let non_resumable_network_count = self
            .write_pack(temporary_file.as_file(), &mut sweep, &plan)
            .await
            .with_context(format_error_context)?;
        let persist_result = match output_exists {
            true => temporary_file.persist(&target_path),
            false => temporary_file.persist_noclobber(&target_path),
        };
        let size_bytes = persist_result.with_context(format_error_context)?.metadata()?.len();
        Ok(PackSummary {
            sweep_id: sweep.id().into(),
            sweep_name: plan.name,
            size_bytes,
            non_resumable_network_count,
        })
    }

    /// Returns the number of runs whose latest checkpoint could not be included.
    async fn write_pack(&self, file: &File, sweep: &mut Sweep, plan: &Plan) -> anyhow::Result<usize> {
        let mut writer = PackWriter::new(BufWriter::new(file), self.store(), plan.clone())?;
        let mut non_resumable_network_count = 0;
        for (run_index, run) in plan.runs.iter().enumerate() {
            // A running sweep deletes each optimizer state after the next epoch's checkpoint is stored.
            while !writer.add_latest_checkpoint(&sweep.journal, run_index)? {
                if !self.poll_new_epoch(&mut sweep.journal, run).await? {
                    non_resumable_network_count += 1;
                    break;
                }
            }
            writer.add_results(&sweep.journal, run_index)?;
        }
        writer.finish(&sweep.stored_sweep)?.into_inner().map_err(|error| error.into_error())?.sync_all()?;
        Ok(non_resumable_network_count)
    }

    /// Refreshes `journal`, and returns whether `run` has completed another epoch.
    async fn poll_new_epoch(&self, journal: &mut JournalIndex, run: &Run) -> Result<bool> {
        let next_task_id = (1..)
            .map(|epoch| run.compute_epoch_task_id(epoch))
            .find(|&task_id| journal.get_output(task_id).is_none());
        self.sync_mirror(Directory::Journal).await?;
        journal.refresh()?;
        Ok(next_task_id.and_then(|task_id| journal.get_output(task_id)).is_some())
    }
}
