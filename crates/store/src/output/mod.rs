//! A directory that a command writes for the user, such as a report.
//!
//! New files are staged in a subdirectory and then renamed, so a failure leaves the directory unchanged.
//! A file is replaced or removed only if it still matches its checksum in the manifest.

mod layout;
mod manifest;
mod previous;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rayon::prelude::*;
use serde_json::Value;
use tempfile::TempDir;

use crate::file_io::{hash_file, ignore_not_found};
pub use layout::OutputKind;
use layout::{NEW_FILES_DIRECTORY, OLD_FILES_DIRECTORY, STAGING_PREFIX};
use previous::PreviousOutput;

const BACKUP_PREFIX: &str = "mcctl-backup-";

/// A locked output directory. Dropping it without [`OutputDirectory::commit`] removes all staged files.
pub struct OutputDirectory {
    path: PathBuf,
    kind: OutputKind,
    previous_output: PreviousOutput,
    staged_names: BTreeSet<String>,
    // Fields drop in order: the staging directory, then its parents, then the lock.
    staging_directory: TempDir,
    created_directories: CreatedDirectories,
    _lock: File,
}

/// On drop, removes the listed directories that are still empty.
#[derive(Default)]
struct CreatedDirectories(Vec<PathBuf>);

impl OutputDirectory {
    /// Creates `path` if it is missing, and locks it. Blocks while another command holds the lock.
    pub fn open(path: &Path, kind: OutputKind) -> Result<Self> {
        let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        let mut created_directories = CreatedDirectories::default();
        let lock = loop {
            created_directories.create(path)?;
            // The previous holder of the lock may have created the directory, and removed it again.
            let Some(directory) = ignore_not_found(File::open(path))? else { continue };
            // Network file systems may refuse to lock a directory. Staging directories are unique regardless.
            _ = directory.lock();
            if ignore_not_found(fs::metadata(path))?.map(|actual| actual.ino())
                == Some(directory.metadata()?.ino())
            {
                break directory;
            }
        };
        let previous_output = PreviousOutput::read(path, kind)?;
        let staging_directory = TempDir::with_prefix_in(STAGING_PREFIX, path)?;
        fs::create_dir(staging_directory.path().join(NEW_FILES_DIRECTORY))?;
        Ok(Self {
            path: path.into(),
            kind,
            previous_output,
            staged_names: BTreeSet::new(),
            staging_directory,
            created_directories,
            _lock: lock,
        })
    }

    /// Whether the directory contains files from a previous run of the command.
    pub fn has_previous_output(&self) -> bool {
        !self.previous_output.is_empty()
    }

    /// Returns the relative paths of the staged files, sorted.
    pub fn staged_names(&self) -> impl Iterator<Item = &str> {
        self.staged_names.iter().map(String::as_str)
    }

    /// Fails if [`Self::commit`] could not write `relative_paths`, so that a command fails before a long computation.
    pub fn check_writable(&self, relative_paths: &[&str]) -> Result<()> {
        self.previous_output.check_unmodified()?;
        relative_paths
            .iter()
            .chain([&self.kind.manifest_name])
            .try_for_each(|relative_path| self.previous_output.check_replaceable(relative_path))
    }

    /// Returns the staging path for `relative_path`, which is relative to the output directory.
    pub fn stage_file(&mut self, relative_path: &str) -> Result<PathBuf> {
        self.previous_output.check_replaceable(relative_path)?;
        let path = self.get_staged_path(relative_path);
        path.parent()
            .map_or(Ok(()), fs::create_dir_all)
            .with_context(|| self.describe_failure(relative_path))?;
        self.staged_names.insert(relative_path.into());
        Ok(path)
    }

    /// Stages the file `relative_path` with `contents`.
    pub fn write(&mut self, relative_path: &str, contents: &[u8]) -> Result<()> {
        fs::write(self.stage_file(relative_path)?, contents)
            .with_context(|| self.describe_failure(relative_path))
    }

    /// Replaces the previous output with the staged files, and writes `document` with their checksums as
    /// the manifest. Returns the paths that were written.
    pub fn commit(mut self, document: Value) -> Result<Vec<PathBuf>> {
        let sync_and_hash = |relative_path: &String| {
            let path = self.get_staged_path(relative_path);
            let checksum =
                File::open(&path).and_then(|file| file.sync_data()).and_then(|()| hash_file(&path));
            Ok((relative_path.clone(), checksum.with_context(|| self.describe_failure(relative_path))?))
        };
        let checksums =
            self.staged_names.par_iter().map(sync_and_hash).collect::<Result<manifest::Checksums>>()?;
        let manifest_name = self.kind.manifest_name;
        let manifest_path = self.get_staged_path(manifest_name);
        fs::write(&manifest_path, manifest::encode_manifest(document, manifest_name, checksums.clone())?)
            .and_then(|()| File::open(&manifest_path)?.sync_data())
            .with_context(|| self.describe_failure(manifest_name))?;
        let mut relative_paths = Vec::from_iter(checksums.keys().map(String::as_str));
        self.check_writable(&relative_paths)?;
        relative_paths.push(manifest_name);

        let mut backup_paths = (1..u32::MAX).map(|number| self.path.join(format!("{BACKUP_PREFIX}{number}")));
        let backup_directory = backup_paths.find(|path| path.symlink_metadata().is_err()).unwrap_or_default();
        let mut old_relative_paths = Vec::from_iter(
            self.previous_output.checksums.keys().chain(&self.previous_output.unverified_paths),
        );
        old_relative_paths.sort_by_key(|&relative_path| (relative_path != manifest_name, relative_path));
        old_relative_paths.dedup();
        // The manifest is removed first and written last, so a directory with a manifest is always consistent.
        let mut renames = Vec::new();
        for relative_path in old_relative_paths {
            let path = self.path.join(relative_path);
            if path.symlink_metadata().is_ok_and(|metadata| metadata.is_file()) {
                let can_delete = !self.previous_output.unverified_paths.contains(relative_path)
                    || hash_file(&path).is_ok_and(|actual| checksums.get(relative_path) == Some(&actual));
                let destination_directory = if can_delete {
                    self.staging_directory.path().join(OLD_FILES_DIRECTORY)
                } else {
                    backup_directory.clone()
                };
                renames.push((path, destination_directory.join(relative_path)));
            }
        }
        renames.extend(
            relative_paths
                .iter()
                .map(|relative_path| (self.get_staged_path(relative_path), self.path.join(relative_path))),
        );
        self.rename_all(&renames)?;
        self.previous_output.interrupted_directories.iter().for_each(|path| _ = fs::remove_dir_all(path));
        if backup_directory.exists() {
            tracing::warn!(
                "the previous files in {} have no checksums and may have been modified, so they were moved to {}",
                self.path.display(),
                backup_directory.display()
            );
        }
        Ok(relative_paths.iter().map(|relative_path| self.path.join(relative_path)).collect())
    }

    /// Renames each source to its destination. On failure, rolls back the completed renames.
    fn rename_all(&mut self, renames: &[(PathBuf, PathBuf)]) -> Result<()> {
        let parents = BTreeSet::from_iter(renames.iter().filter_map(|(_, destination)| destination.parent()));
        for parent in parents {
            self.created_directories
                .create(parent)
                .with_context(|| format!("cannot create {}", parent.display()))?;
        }
        for (index, (source, destination)) in renames.iter().enumerate() {
            if let Err(error) = fs::rename(source, destination) {
                renames[..index]
                    .iter()
                    .rev()
                    .for_each(|(source, destination)| _ = fs::rename(destination, source));
                let error_context = format!("cannot move {} to {}", source.display(), destination.display());
                return Err(error).context(error_context);
            }
        }
        Ok(())
    }

    fn get_staged_path(&self, relative_path: &str) -> PathBuf {
        self.staging_directory.path().join(NEW_FILES_DIRECTORY).join(relative_path)
    }

    fn describe_failure(&self, relative_path: &str) -> String {
        format!("cannot write {}, so nothing is replaced", self.path.join(relative_path).display())
    }
}

impl CreatedDirectories {
    fn create(&mut self, path: &Path) -> io::Result<()> {
        // Its parents are not recorded, because another command may be about to write in them.
        self.0.extend(path.symlink_metadata().is_err().then(|| path.into()));
        fs::create_dir_all(path)
    }
}

impl Drop for CreatedDirectories {
    fn drop(&mut self) {
        self.0.iter().rev().for_each(|path| _ = fs::remove_dir(path));
    }
}
