//! Imports a pack into the store.

use std::io::Read;
use std::path::Path;
use std::time::{Duration, Instant};

use mcctl_spec::{Plan, Status, codec};
use mcctl_store::{BLOB_REMOVED_MESSAGE, PackReader};

use crate::client::{Client, JournalWriter, check_version};
use crate::error::{Error, Result};

const RETRY_TIMEOUT: Duration = Duration::from_secs(120);

/// The result of [`Client::unpack_sweep`].
#[derive(Debug)]
pub struct UnpackedSweep {
    pub status: Status,
    plan: Plan,
}

impl UnpackedSweep {
    /// Returns the text of a sweep file that continues this sweep with `data.source = "sweep:ID"`.
    pub fn format_continuation(&self) -> Result<String> {
        Ok(self.plan.format_continuation_toml(&self.status.id).map_err(anyhow::Error::from)?)
    }
}

impl Client {
    /// Stores the sweep in the pack at `path`. No task is started.
    pub async fn unpack_sweep(&self, path: &Path) -> Result<UnpackedSweep> {
        let pack = open_pack(path).map_err(|source| Error::InvalidPack { path: path.into(), source })?;
        let mut first_failure_time = None;
        loop {
            let result = match self.is_remote() {
                true => self.upload_pack(&pack).await,
                false => self.copy_pack(&pack, first_failure_time.is_none()).await,
            };
            match result {
                // A running sweep deletes superseded checkpoints, and `gc` deletes blobs that no sweep references
                // yet. Either can race with the import, which is then retried.
                Err(error)
                    if error.to_string() == BLOB_REMOVED_MESSAGE
                        && first_failure_time.get_or_insert_with(Instant::now).elapsed() < RETRY_TIMEOUT => {}
                result => return Ok(UnpackedSweep { status: result?, plan: pack.manifest.plan }),
            }
        }
    }

    async fn upload_pack(&self, pack: &PackReader) -> Result<Status> {
        let connection = self.connect_same_version().await?;
        for blob in pack.iterate_blobs() {
            let mut bytes = Vec::new();
            blob?.1.read_to_end(&mut bytes)?;
            connection.put_blob(bytes.into()).await?;
        }
        let manifest_digest = connection.put_blob(codec::encode(&pack.manifest).into()).await?;
        Ok(connection.import_archive(manifest_digest).await?)
    }

    /// With `should_verify`, also replaces the stored blobs that fail their checksums.
    async fn copy_pack(&self, pack: &PackReader, should_verify: bool) -> Result<Status> {
        let store = self.store();
        store.create_directories()?;
        let copy_blobs = || {
            for blob in pack.iterate_blobs() {
                let (digest, contents) = blob?;
                if !store.has_blob(digest) || should_verify && !store.verify_blob(digest)? {
                    store.copy_blob(contents)?;
                }
            }
            store.put_blob(&codec::encode(&pack.manifest))
        };
        let manifest_digest = copy_blobs()
            .map_err(|source| Error::StoreWrite { home: store.root().into(), source: source.into() })?;
        Ok(match self.open_journal_writer().await? {
            JournalWriter::Coordinator(connection) => {
                check_version(connection)?.import_archive(manifest_digest).await?
            }
            JournalWriter::Offline(mut writer) => writer.import_archive(manifest_digest)?,
        })
    }
}

fn open_pack(path: &Path) -> anyhow::Result<PackReader> {
    let mut pack = PackReader::open(path)?;
    pack.manifest.plan = pack.manifest.plan.strip_site_settings()?;
    Ok(pack)
}
