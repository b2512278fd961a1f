//! Content-addressed files. A blob that fails its checksum is treated as missing.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Cursor, Read, Seek, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use mcctl_spec::{Digest, Plan, codec};
use tempfile::NamedTempFile;

use crate::Store;
use crate::file_io::{hash_file, ignore_not_found, persist_durably};

/// The file name suffix of a blob that failed its checksum. The file remains until the blob is stored again.
pub(crate) const QUARANTINE_SUFFIX: &str = ".damaged";
pub(crate) const UPLOAD_PREFIX: &str = ".tmp";

impl Store {
    /// Returns the blob's local path, which may not exist.
    pub fn get_blob_path(&self, digest: Digest) -> PathBuf {
        self.get_blobs_directory().join(digest.to_string())
    }

    /// Whether the blob exists. [`Store::verify_blob`] also checks its contents.
    pub fn has_blob(&self, digest: Digest) -> bool {
        self.remote_blobs
            .as_ref()
            .map_or_else(|| self.get_blob_path(digest).exists(), |remote_store| remote_store.has_blob(digest))
    }

    /// Returns the digests of the local blobs.
    pub(crate) fn list_blobs(&self) -> io::Result<HashSet<Digest>> {
        let mut digests = HashSet::new();
        for entry in ignore_not_found(fs::read_dir(self.get_blobs_directory()))?.into_iter().flatten() {
            digests.extend(entry?.file_name().to_str().and_then(Digest::from_hex));
        }
        Ok(digests)
    }

    /// Reads the first `LENGTH` bytes, without verifying the checksum.
    pub(crate) fn read_blob_prefix<const LENGTH: usize>(&self, digest: Digest) -> io::Result<[u8; LENGTH]> {
        let mut prefix = [0; LENGTH];
        File::open(self.get_blob_path(digest))?.read_exact(&mut prefix).map(|()| prefix)
    }

    /// Stores `bytes` durably, and returns their digest.
    pub fn put_blob(&self, bytes: &[u8]) -> io::Result<Digest> {
        self.copy_blob(bytes)
    }

    /// Streams `contents` into a blob, and returns its digest.
    pub fn copy_blob(&self, mut contents: impl Read) -> io::Result<Digest> {
        let mut writer = self.create_blob_writer()?;
        io::copy(&mut contents, &mut writer)?;
        writer.finish()
    }

    /// Fails if a 1 MiB blob cannot be written. It syncs, because a quota error may appear only then.
    pub fn probe_free_space(&self) -> io::Result<()> {
        let mut writer = self.create_blob_writer()?;
        writer.write_all(&vec![0; 1 << 20]).and_then(|()| writer.file.as_file().sync_all())
    }

    /// Starts a blob in a temporary file.
    pub fn create_blob_writer(&self) -> io::Result<BlobWriter> {
        Ok(BlobWriter {
            store: self.clone(),
            file: NamedTempFile::with_prefix_in(UPLOAD_PREFIX, self.get_blobs_directory())?,
            hasher: blake3::Hasher::new(),
        })
    }

    /// Returns `None` if the blob is missing or corrupt. A corrupt blob is quarantined.
    pub fn read_blob(&self, digest: Digest) -> io::Result<Option<Vec<u8>>> {
        if let Some(remote_store) = &self.remote_blobs {
            return remote_store.read_blob(digest);
        }
        let Some(bytes) = ignore_not_found(fs::read(self.get_blob_path(digest)))? else { return Ok(None) };
        Ok(self.verify_or_quarantine(digest, Digest::hash_bytes(&bytes)).then_some(bytes))
    }

    /// Like [`Store::read_blob`], but returns the size and a reader, for blobs too large to buffer.
    pub(crate) fn open_blob(&self, digest: Digest) -> io::Result<Option<(u64, Box<dyn Read>)>> {
        if let Some(remote_store) = &self.remote_blobs {
            return Ok(remote_store
                .read_blob(digest)?
                .map(|bytes| (bytes.len() as u64, Box::new(Cursor::new(bytes)) as _)));
        }
        let Some(mut file) = ignore_not_found(File::open(self.get_blob_path(digest)))? else {
            return Ok(None);
        };
        let mut hasher = blake3::Hasher::new();
        hasher.update_reader(&file)?;
        file.rewind()?;
        Ok(self
            .verify_or_quarantine(digest, Digest(hasher.finalize().into()))
            .then(|| (hasher.count(), Box::new(file) as _)))
    }

    /// Whether the blob exists and matches its checksum.
    pub fn verify_blob(&self, digest: Digest) -> io::Result<bool> {
        Ok(self.open_blob(digest)?.is_some())
    }

    /// Whether the blob exists and fails its checksum. A corrupt blob is quarantined.
    pub fn is_blob_corrupt(&self, digest: Digest) -> io::Result<bool> {
        let actual_digest = ignore_not_found(hash_file(&self.get_blob_path(digest)))?;
        Ok(actual_digest.is_some_and(|actual_digest| !self.verify_or_quarantine(digest, actual_digest)))
    }

    /// Whether `actual_digest` equals `digest`. If not, renames the blob so that the task that wrote it runs again.
    fn verify_or_quarantine(&self, digest: Digest, actual_digest: Digest) -> bool {
        if actual_digest != digest {
            let path = self.get_blob_path(digest);
            tracing::warn!("blob {} is corrupt: checksum mismatch", path.display());
            // A reader may lack write permission.
            _ = fs::rename(path, self.get_quarantine_path(digest));
        }
        actual_digest == digest
    }

    fn get_quarantine_path(&self, digest: Digest) -> PathBuf {
        self.get_blobs_directory().join(format!("{digest}{QUARANTINE_SUFFIX}"))
    }

    /// Removes the blob, if it exists.
    pub fn remove_blob(&self, digest: Digest) -> io::Result<()> {
        ignore_not_found(fs::remove_file(self.get_blob_path(digest))).map(drop)
    }

    /// Reads and decodes the plan in the blob `digest`.
    pub fn read_plan(&self, digest: Digest) -> Result<Plan> {
        let bytes =
            self.read_blob(digest)?.context("the sweep's plan is missing or corrupt; submit it again")?;
        codec::decode(&bytes).context("the sweep's plan is from a newer version; upgrade mcctl")
    }
}

/// Writes a new blob. Dropping it before [`BlobWriter::finish`] removes the temporary file.
pub struct BlobWriter {
    store: Store,
    file: NamedTempFile,
    hasher: blake3::Hasher,
}

impl Write for BlobWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.hasher.update(bytes);
        self.file.as_file().write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl BlobWriter {
    /// Syncs the blob to disk, and returns its digest.
    pub fn finish(self) -> io::Result<Digest> {
        let digest = Digest(self.hasher.finalize().into());
        persist_durably(self.file, &self.store.get_blob_path(digest))?;
        _ = fs::remove_file(self.store.get_quarantine_path(digest));
        Ok(digest)
    }
}
