//! Distinguishes the files that a previous command wrote in an output directory from the user's files.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use mcctl_spec::Digest;
use rayon::prelude::*;

use super::layout::{NEW_FILES_DIRECTORY, OLD_FILES_DIRECTORY, OutputKind, STAGING_PREFIX};
use super::manifest;
use crate::OutputConflict;
use crate::file_io::hash_file;

/// The files in an output directory that mcctl wrote.
pub struct PreviousOutput {
    directory: PathBuf,
    kind: OutputKind,
    /// A file has two checksums after an interrupted commit: the old and the new.
    pub checksums: BTreeMap<String, Vec<Digest>>,
    /// Files of an output that has no checksums, so that edits to them cannot be detected.
    pub unverified_paths: BTreeSet<String>,
    /// The staging directories of interrupted commits.
    pub interrupted_directories: Vec<PathBuf>,
}

impl PreviousOutput {
    /// Reads the manifests in `directory`, and removes staging directories whose commit never started.
    pub fn read(directory: &Path, kind: OutputKind) -> Result<Self> {
        let (checksums, unverified_paths, interrupted_directories) = Default::default();
        let mut previous_output =
            Self { directory: directory.into(), kind, checksums, unverified_paths, interrupted_directories };
        if !previous_output.add_manifest(directory) {
            let relative_paths = (kind.list_unverified_files)(directory).into_iter();
            previous_output.unverified_paths =
                relative_paths.filter(|relative_path| manifest::is_contained_path(relative_path)).collect();
        }
        for entry in fs::read_dir(directory)? {
            let entry = entry?;
            let (path, name) = (entry.path(), entry.file_name());
            if name.to_string_lossy().starts_with(STAGING_PREFIX) && path.join(NEW_FILES_DIRECTORY).is_dir() {
                if previous_output.add_manifest(&path.join(NEW_FILES_DIRECTORY)) {
                    previous_output.add_manifest(&path.join(OLD_FILES_DIRECTORY));
                    previous_output.interrupted_directories.push(path);
                } else {
                    _ = fs::remove_dir_all(path);
                }
            }
        }
        Ok(previous_output)
    }

    pub fn is_empty(&self) -> bool {
        self.checksums.is_empty() && self.unverified_paths.is_empty()
    }

    /// Fails with [`OutputConflict`] if a file differs from its checksum.
    pub fn check_unmodified(&self) -> Result<()> {
        let check_file = |(relative_path, expected_checksums): (&String, &Vec<Digest>)| {
            let path = self.directory.join(relative_path);
            let Ok(metadata) = fs::symlink_metadata(&path) else { return Ok(()) };
            let compute_checksum =
                || hash_file(&path).with_context(|| format!("cannot read {}", path.display()));
            // If only the manifest were moved, the other files would be treated as the user's.
            let move_target =
                if relative_path == self.kind.manifest_name { "its directory" } else { "that file" };
            ensure!(
                metadata.is_file() && expected_checksums.contains(&compute_checksum()?),
                OutputConflict(format!(
                    "{} was modified after mcctl wrote it, so nothing is replaced; move or rename {move_target}, \
                     or specify another directory with --out",
                    path.display()
                ))
            );
            Ok(())
        };
        self.checksums.par_iter().map(check_file).collect::<Vec<_>>().into_iter().collect()
    }

    /// Fails with [`OutputConflict`] if writing `relative_path` would replace a file that mcctl did not write.
    pub fn check_replaceable(&self, relative_path: &str) -> Result<()> {
        let path = self.directory.join(relative_path);
        let is_replaceable = match fs::symlink_metadata(&path) {
            Ok(metadata) => {
                metadata.is_file()
                    && (self.checksums.contains_key(relative_path)
                        || self.unverified_paths.contains(relative_path))
            }
            Err(error) => error.kind() != ErrorKind::NotADirectory,
        };
        ensure!(
            is_replaceable,
            OutputConflict(format!(
                "{} is not from {} that mcctl wrote, so nothing is replaced; move or rename it, or \
                 specify another directory with --out",
                path.display(),
                self.kind.description
            ))
        );
        Ok(())
    }

    /// Adds the checksums from the manifest in `directory`. Returns false if it is missing or has no checksums.
    fn add_manifest(&mut self, directory: &Path) -> bool {
        let path = directory.join(self.kind.manifest_name);
        let manifest_json = path.is_file().then(|| fs::read_to_string(path).ok()).flatten();
        let Some(checksums) = manifest_json
            .and_then(|manifest_json| manifest::decode_manifest(&manifest_json, self.kind.manifest_name))
        else {
            return false;
        };
        for (relative_path, checksum) in checksums {
            self.checksums.entry(relative_path).or_default().push(checksum);
        }
        true
    }
}
