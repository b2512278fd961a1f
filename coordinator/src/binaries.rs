//! Locates the binaries that mcctl starts, and stages copies of them in the home.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use mcctl_proto::BUNDLE_DIRECTORY;
use mcctl_spec::Digest;
use mcctl_store::Store;

/// The file name of the CLI, which also runs the coordinator.
pub const CLI_BINARY: &str = "mcctl";
/// The file name of the worker.
pub const WORKER_BINARY: &str = "mcctl-worker";
/// The file name of the NATS server.
pub const NATS_BINARY: &str = "nats-server";

/// Returns the path of `mcctl-worker`, searching this binary's directory and then `PATH`.
pub fn find_worker_binary() -> Result<PathBuf> {
    find_binary(WORKER_BINARY).with_context(|| {
        format!("{WORKER_BINARY} is missing; install it in the same directory as {CLI_BINARY}")
    })
}

/// Returns the path of `nats-server`, searching this binary's directory, `PATH` and `/usr/sbin`.
pub fn find_nats_binary() -> Result<PathBuf> {
    find_binary(NATS_BINARY).with_context(|| {
        format!("{NATS_BINARY} is missing; put version 2.9 or later on PATH, from your distribution or conda-forge")
    })
}

/// Searches this binary's directory, `PATH`, and `/usr/sbin`, where Debian installs NATS.
fn find_binary(binary_name: &str) -> Option<PathBuf> {
    let sibling_path =
        std::env::current_exe().ok().map(|current_binary| current_binary.with_file_name(binary_name));
    sibling_path
        .into_iter()
        .chain([binary_name.into(), Path::new("/usr/sbin").join(binary_name)])
        .find_map(|path| which::which(path).ok())
}

/// Maps each file's relative path in the staging directory to its source path.
fn list_source_files() -> Result<BTreeMap<PathBuf, PathBuf>> {
    let worker_path = find_worker_binary()?;
    let bundle_directory = fs::canonicalize(&worker_path)?.with_file_name(BUNDLE_DIRECTORY);
    let binaries = [
        (CLI_BINARY, std::env::current_exe()?),
        (WORKER_BINARY, worker_path),
        (NATS_BINARY, find_nats_binary()?),
    ];
    let mut source_paths = BTreeMap::from(binaries.map(|(name, path)| (name.into(), path)));
    if bundle_directory.exists() {
        for entry in fs::read_dir(bundle_directory)? {
            let entry = entry?;
            source_paths.insert(Path::new(BUNDLE_DIRECTORY).join(entry.file_name()), entry.path());
        }
    }
    Ok(source_paths)
}

/// Returns the staging directory for this build, named by a hash of the files' sizes and modification times.
pub fn get_staging_directory(store: &Store) -> Result<PathBuf> {
    let read_fingerprint = |path: &PathBuf| {
        fs::metadata(path).map(|metadata| (metadata.len(), metadata.mtime(), metadata.mtime_nsec()))
    };
    let fingerprints = list_source_files()?.values().map(read_fingerprint).collect::<Result<Vec<_>, _>>()?;
    Ok(store.get_binaries_directory().join(Digest::hash_value(&fingerprints).to_short_hex()))
}

/// Returns the bytes that staging this build's binaries would add to the home: 0 if they are already staged.
pub fn count_unstaged_bytes(store: &Store) -> Result<u64> {
    if get_staging_directory(store)?.exists() {
        return Ok(0);
    }
    list_source_files()?.values().map(|path| Ok(fs::metadata(path)?.len())).sum()
}

/// Copies the binaries into the home, so that an upgrade cannot affect a running sweep. Returns the staging
/// directory.
pub fn stage_binaries(store: &Store) -> Result<PathBuf> {
    let (source_paths, staging_directory) = (list_source_files()?, get_staging_directory(store)?);
    if !staging_directory.exists() {
        let copy_files = || {
            let temporary_directory = tempfile::tempdir_in(store.get_binaries_directory())?;
            for (relative_path, source_path) in &source_paths {
                let destination_path = temporary_directory.path().join(relative_path);
                fs::create_dir_all(destination_path.parent().unwrap_or(&destination_path))?;
                // A system-installed NATS may load libraries relative to its own path, so link to it instead
                // of copying.
                if relative_path == Path::new(NATS_BINARY)
                    && !source_path.with_file_name(BUNDLE_DIRECTORY).exists()
                {
                    std::os::unix::fs::symlink(fs::canonicalize(source_path)?, destination_path)?;
                } else {
                    fs::copy(source_path, &destination_path)
                        .and_then(|_| fs::File::open(destination_path)?.sync_all())?;
                }
            }
            // A concurrent command may have staged the same build.
            fs::rename(temporary_directory.path(), &staging_directory)
                .or_else(|error| if staging_directory.exists() { Ok(()) } else { Err(error) })
        };
        copy_files().with_context(|| {
            format!("cannot copy mcctl into {}", store.get_binaries_directory().display())
        })?;
    }
    Ok(staging_directory)
}

/// Removes the staging directories older than this binary's. Call only when no worker is running.
pub fn remove_older_binaries(store: &Store) -> Result<()> {
    let current_binary = std::env::current_exe()?;
    let read_modified_time = |directory: &Path| anyhow::Ok(fs::metadata(directory)?.modified()?);
    for directory in store.list_binary_copies() {
        if read_modified_time(&directory)?
            < read_modified_time(current_binary.parent().unwrap_or(&current_binary))?
        {
            fs::remove_dir_all(directory)?;
        }
    }
    Ok(())
}
