//! Lock-free single-writer fencing. A writer claims the next generation number with `mkdir`, which is
//! atomic on NFS, and the previous writer's commits fail from then on.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::file_io::{ignore_not_found, list_numbered_entries};
use crate::{Store, write_atomically};

const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(30);

/// One writer's exclusive ownership of the store. Its `number` is the fencing token, and names its journal segment.
#[derive(Clone)]
pub struct Generation {
    pub(crate) store: Store,
    pub number: u64,
    /// The directory that this process claimed. Keeping it open prevents reuse of its inode number.
    claimed_directory: Option<Arc<File>>,
}

/// The process that claimed a generation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    pub host: String,
    pub pid: u32,
    #[serde(rename = "released")]
    is_released: bool,
    /// The identity of the generation's directory when it was claimed.
    #[serde(default)]
    #[serde(rename = "directory")]
    directory_id: Option<DirectoryId>,
    /// The minimum length of each journal segment, which distinguishes truncation from a torn write.
    #[serde(default)]
    segment_lengths: BTreeMap<u64, u64>,
}

/// Distinguishes a directory from a copy of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct DirectoryId {
    device: u64,
    inode: u64,
    canonical_path: String,
}

impl DirectoryId {
    fn read(path: &Path) -> io::Result<Self> {
        let (metadata, canonical_path) =
            (fs::metadata(path)?, fs::canonicalize(path)?.to_string_lossy().into());
        Ok(Self { device: metadata.dev(), inode: metadata.ino(), canonical_path })
    }
}

impl Owner {
    /// Returns this process's host name and pid.
    pub fn from_current_process() -> Self {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        Self {
            host,
            pid: std::process::id(),
            is_released: false,
            directory_id: None,
            segment_lengths: BTreeMap::new(),
        }
    }

    /// Whether the owner's host name equals this host's.
    pub fn is_on_local_host(&self) -> bool {
        self.host == Self::from_current_process().host
    }

    /// Whether the owner is known to have exited. A remote owner that crashed cannot be detected.
    pub fn has_exited(&self) -> bool {
        // `/proc/PID/exe` is unreadable for a zombie, and for a pid that another user's process has reused.
        self.is_released
            || self.is_on_local_host() && fs::read_link(format!("/proc/{}/exe", self.pid)).is_err()
    }

    /// Whether the owner claimed a directory other than `path`, in which case `path` is a copy.
    fn has_claimed_other_directory(&self, path: &Path) -> bool {
        let Ok(actual_id) = DirectoryId::read(path) else { return false };
        let Some(claimed_id) = &self.directory_id else {
            return self.is_running_from_other_store(Path::new(&actual_id.canonical_path));
        };
        // A snapshot preserves inode numbers. Device numbers and mount points differ between hosts, and either may change.
        let is_other_volume =
            claimed_id.device != actual_id.device && claimed_id.canonical_path != actual_id.canonical_path;
        claimed_id.inode != actual_id.inode || is_other_volume && self.is_on_local_host()
    }

    /// Whether the owner's executable is in the binaries directory of a store that does not contain `generation_path`.
    fn is_running_from_other_store(&self, generation_path: &Path) -> bool {
        let executable = fs::read_link(format!("/proc/{}/exe", self.pid)).unwrap_or_default();
        let binaries_directory = executable.ancestors().nth(2).filter(|path| path.ends_with("programs"));
        let store_root = binaries_directory
            .and_then(Path::parent)
            .filter(|store_root| store_root.join("generations").is_dir());
        self.is_on_local_host()
            && store_root.is_some_and(|store_root| generation_path.ancestors().nth(2) != Some(store_root))
    }
}

impl Generation {
    fn new(store: &Store, number: u64) -> Self {
        Self { store: store.clone(), number, claimed_directory: None }
    }

    /// Returns the generation with the highest number, if any has been claimed.
    pub fn find_latest(store: &Store) -> io::Result<Option<Self>> {
        Ok(list_numbered_entries(&store.get_generations_directory())?
            .last()
            .map(|&number| Self::new(store, number)))
    }

    /// Claims the generation after `previous_number`. Returns `None` if another process claimed it first.
    pub fn claim(store: &Store, previous_number: Option<u64>) -> io::Result<Option<Self>> {
        let mut generation =
            Self::new(store, previous_number.map_or(1, |previous_number| previous_number + 1));
        match fs::create_dir(generation.get_directory()) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(None),
            result => result?,
        }
        let generation_numbers = list_numbered_entries(&store.get_generations_directory())?;
        if generation_numbers.last() != Some(&generation.number) {
            return Ok(None);
        }
        let predecessors = generation_numbers.iter().filter(|&&number| number < generation.number);
        let predecessors = Vec::from_iter(predecessors.map(|&number| Self::new(store, number)));
        let mut take_ownership = || {
            // Job names derive from the credentials, so a copied store that reused them would cancel the original's jobs.
            if predecessors.iter().any(Self::is_copy) {
                ignore_not_found(fs::remove_file(store.get_ticket_path()))?;
                ignore_not_found(fs::remove_file(store.get_credentials_path()))?;
            }
            generation.claimed_directory = Some(Arc::new(File::open(generation.get_directory())?));
            generation.write_owner(false)
        };
        if let Err(error) = take_ownership() {
            // A generation without an owner would be treated as alive, and block commands until its heartbeat expired.
            _ = fs::remove_dir(generation.get_directory());
            return Err(error);
        }
        // Oldest first, so that every remaining predecessor has a successor.
        predecessors.iter().for_each(|predecessor| _ = fs::remove_dir_all(predecessor.get_directory()));
        Ok(Some(generation))
    }

    /// Returns the generation's directory, which only its owner writes and its successor removes.
    pub fn get_directory(&self) -> PathBuf {
        self.store.get_generations_directory().join(self.number.to_string())
    }

    /// Returns false once a successor exists, or the store has been removed, moved or replaced.
    pub fn is_current(&self) -> bool {
        let get_file_id = |metadata: io::Result<fs::Metadata>| {
            metadata.ok().map(|metadata| (metadata.dev(), metadata.ino()))
        };
        let is_claimed = |directory: &Arc<File>| {
            get_file_id(directory.metadata()) == get_file_id(fs::metadata(self.get_directory()))
        };
        // A stale claim may recreate a removed generation's directory, but never its owner file.
        !self.has_successor()
            && self.get_owner_path().exists()
            && self.claimed_directory.as_ref().is_none_or(is_claimed)
    }

    /// Fails unless [`Self::is_current`].
    pub(crate) fn ensure_current(&self) -> anyhow::Result<()> {
        anyhow::ensure!(
            self.is_current(),
            "generation {} is no longer current: another coordinator has claimed {}",
            self.number,
            self.store.root().display()
        );
        Ok(())
    }

    /// Reads the owner file. In a copied store the original's owner is treated as released, because its
    /// process and workers use the original store.
    pub fn get_owner(&self) -> Option<Owner> {
        let owner = self.read_owner()?;
        Some(Owner {
            is_released: owner.is_released || owner.has_claimed_other_directory(&self.get_directory()),
            ..owner
        })
    }

    /// Whether the owner shut down cleanly and left no workers running.
    pub fn is_released(&self) -> bool {
        self.get_owner().is_some_and(|owner| owner.is_released)
    }

    /// Updates the directory's modification time, which signals liveness to hosts that cannot connect to the owner.
    pub fn write_heartbeat(&self) -> io::Result<()> {
        fs::File::open(self.get_directory())?.set_modified(std::time::SystemTime::now())
    }

    /// Whether the owner may still be running: it has not exited, and its heartbeat has not timed out.
    pub fn is_alive(&self) -> bool {
        !self.has_successor()
            && self.get_directory().exists()
            && self.get_heartbeat_age().is_ok_and(|heartbeat_age| heartbeat_age < HEARTBEAT_TIMEOUT)
            && self.get_owner().is_none_or(|owner| !owner.has_exited())
    }

    /// Returns the time since the claim or the last heartbeat.
    pub fn get_heartbeat_age(&self) -> io::Result<Duration> {
        let Some(directory) = ignore_not_found(fs::File::open(self.get_directory()))? else {
            return Ok(Duration::ZERO);
        };
        Ok(directory.metadata()?.modified()?.elapsed().unwrap_or_default())
    }

    /// Returns the files in the generation's directory that the owner recreates on demand.
    pub(crate) fn list_scratch_files(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.get_directory()).into_iter().flatten().flatten();
        entries.map(|entry| entry.path()).filter(|path| *path != self.get_owner_path()).collect()
    }

    /// Returns each journal segment's length at the most recent claim or release.
    pub(crate) fn read_segment_lengths(store: &Store) -> io::Result<BTreeMap<u64, u64>> {
        let generation_numbers = list_numbered_entries(&store.get_generations_directory())?;
        let owner = generation_numbers.iter().rev().find_map(|&number| Self::new(store, number).read_owner());
        Ok(owner.map(|owner| owner.segment_lengths).unwrap_or_default())
    }

    fn is_copy(&self) -> bool {
        self.read_owner().is_some_and(|owner| owner.has_claimed_other_directory(&self.get_directory()))
    }

    fn read_owner(&self) -> Option<Owner> {
        serde_json::from_slice(&fs::read(self.get_owner_path()).ok()?).ok()
    }

    pub(crate) fn write_owner(&self, is_released: bool) -> io::Result<()> {
        let directory_id = Some(DirectoryId::read(&self.get_directory())?);
        let mut segment_lengths = Self::read_segment_lengths(&self.store)?;
        for (segment_number, length) in self.store.list_segment_lengths()? {
            let recorded_length = segment_lengths.entry(segment_number).or_default();
            *recorded_length = length.max(*recorded_length);
        }
        let owner = Owner { is_released, directory_id, segment_lengths, ..Owner::from_current_process() };
        write_atomically(&self.get_owner_path(), &serde_json::to_vec(&owner)?)
    }

    fn get_owner_path(&self) -> PathBuf {
        self.get_directory().join("owner")
    }

    fn has_successor(&self) -> bool {
        Self::new(&self.store, self.number + 1).get_directory().exists()
    }
}
