//! The directory layout and format version of the store.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use mcctl_spec::Digest;

use crate::OutputConflict;
use crate::file_io::{ignore_not_found, list_numbered_entries, write_atomically};

/// The version of the on-disk format.
const FORMAT_VERSION: u32 = 1;

/// A handle to the home directory, which contains all of a user's sweeps.
#[derive(Clone)]
pub struct Store {
    root: PathBuf,
    pub(crate) remote_blobs: Option<Arc<dyn RemoteBlobStore>>,
}

/// Access to the blobs of a store on another host, whose journal is replicated locally.
pub trait RemoteBlobStore: Send + Sync {
    /// Whether the remote store has the blob.
    fn has_blob(&self, digest: Digest) -> bool;

    /// Downloads the blob. Returns `None` if it is missing or corrupt.
    fn read_blob(&self, digest: Digest) -> io::Result<Option<Vec<u8>>>;
}

impl Store {
    /// Opens `$MCCTL_HOME`, or `mcctl` in the user's data directory.
    pub fn open_default() -> Result<Self> {
        let configured_root =
            std::env::var_os("MCCTL_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
        let root = configured_root.or_else(|| Some(dirs::data_dir()?.join("mcctl")));
        Self::open(&root.context(
            "cannot determine the user's data directory; set MCCTL_HOME to a directory for mcctl's results",
        )?)
    }

    /// Checks the format version, and writes nothing. A nonexistent `root` is an empty store.
    pub fn open(root: &Path) -> Result<Self> {
        let store = Self { root: std::path::absolute(root)?, remote_blobs: None };
        if let Some(bytes) = ignore_not_found(fs::read(store.get_format_path()))
            .with_context(|| format!("cannot use {} as MCCTL_HOME", root.display()))?
        {
            let format_version: u32 =
                String::from_utf8_lossy(&bytes).trim().parse().ok().with_context(|| {
                    format!(
                        "{} is corrupt: expected a store format version; if this is mcctl's home, set the \
                     file's contents to {FORMAT_VERSION}",
                        store.get_format_path().display()
                    )
                })?;
            ensure!(
                format_version == FORMAT_VERSION,
                "{} is in store format {format_version}, and this version reads format {FORMAT_VERSION}; \
                 upgrade mcctl",
                root.display()
            );
        }
        Ok(store)
    }

    /// Returns a store that reads its blobs from `remote_blobs`.
    pub fn with_remote_blobs(self, remote_blobs: Arc<dyn RemoteBlobStore>) -> Self {
        Self { remote_blobs: Some(remote_blobs), ..self }
    }

    /// Initializes the store if necessary. Fails if `root` has unrelated files at the store's paths.
    pub fn create_directories(&self) -> Result<()> {
        let directories = [
            self.get_blobs_directory(),
            self.get_journal_directory(),
            self.get_logs_directory(),
            self.get_generations_directory(),
            self.get_binaries_directory(),
            self.get_scripts_directory(),
        ];
        if !self.is_initialized() {
            // Files at these paths are later replaced or removed, so they must not belong to the user.
            let mut paths =
                directories.iter().cloned().chain([self.get_ticket_path(), self.get_credentials_path()]);
            let is_in_use = |path: &PathBuf| {
                fs::read_dir(path).map_or(path.exists(), |mut entries| entries.next().is_some())
            };
            // Another command may be initializing the store concurrently.
            if let Some(path) = paths.find(is_in_use).filter(|_| !self.is_initialized()) {
                let path = path.display();
                bail!(OutputConflict(format!(
                    "{path} was not created by mcctl; set MCCTL_HOME to a new or empty directory"
                )));
            }
        }
        let create_layout = || {
            for directory in &directories {
                DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
            }
            if !self.get_format_path().exists() {
                write_atomically(&self.get_format_path(), format!("{FORMAT_VERSION}\n").as_bytes())?;
            }
            io::Result::Ok(())
        };
        create_layout().with_context(|| {
            format!("cannot write in {}; set MCCTL_HOME to another directory", self.root.display())
        })
    }

    /// Returns the absolute path of the home directory.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Returns the directory of content-addressed blobs.
    pub fn get_blobs_directory(&self) -> PathBuf {
        self.root.join("blobs")
    }

    /// Returns the directory of text logs.
    pub fn get_logs_directory(&self) -> PathBuf {
        self.root.join("logs")
    }

    /// Returns the cache directory for downloaded data sets.
    pub fn get_downloads_directory(&self) -> PathBuf {
        self.root.join("downloads")
    }

    /// Returns the directory of the coordinator's private copies of the binaries.
    pub fn get_binaries_directory(&self) -> PathBuf {
        self.root.join("programs")
    }

    /// Returns the subdirectories of [`Self::get_binaries_directory`] that mcctl created, including partial copies.
    pub fn list_binary_copies(&self) -> Vec<PathBuf> {
        let is_copy = |name: &str| {
            name.starts_with(".tmp") || name.len() == 12 && name.bytes().all(|byte| byte.is_ascii_hexdigit())
        };
        let entries = fs::read_dir(self.get_binaries_directory()).into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.file_name().to_str().is_some_and(is_copy))
            .map(|entry| entry.path())
            .collect()
    }

    /// Returns the directory of the scripts that were submitted to `sbatch`.
    pub fn get_scripts_directory(&self) -> PathBuf {
        self.root.join("scripts")
    }

    /// Returns the path of the ticket, which contains the running coordinator's connection details.
    pub fn get_ticket_path(&self) -> PathBuf {
        self.root.join("coordinator.json")
    }

    /// Returns the path of the coordinator's credentials.
    pub fn get_credentials_path(&self) -> PathBuf {
        self.root.join("credentials.json")
    }

    /// Returns the directory of journal segments.
    pub fn get_journal_directory(&self) -> PathBuf {
        self.root.join("journal")
    }

    pub(crate) fn get_segment_path(&self, segment_number: u64) -> PathBuf {
        self.get_journal_directory().join(segment_number.to_string())
    }

    /// Returns each journal segment's number and length in bytes.
    pub(crate) fn list_segment_lengths(&self) -> io::Result<Vec<(u64, u64)>> {
        let read_length = |segment_number| {
            Ok((segment_number, File::open(self.get_segment_path(segment_number))?.metadata()?.len()))
        };
        list_numbered_entries(&self.get_journal_directory())?.into_iter().map(read_length).collect()
    }

    pub(crate) fn get_generations_directory(&self) -> PathBuf {
        self.root.join("generations")
    }

    pub(crate) fn get_reserve_directory(&self) -> PathBuf {
        self.root.join("reserve")
    }

    fn is_initialized(&self) -> bool {
        let has_owner =
            |number: &u64| self.get_generations_directory().join(number.to_string()).join("owner").exists();
        self.get_format_path().exists()
            || list_numbered_entries(&self.get_generations_directory())
                .is_ok_and(|numbers| numbers.iter().any(has_owner))
            || list_numbered_entries(&self.get_journal_directory()).is_ok_and(|segments| !segments.is_empty())
    }

    fn get_format_path(&self) -> PathBuf {
        self.root.join("format")
    }
}
