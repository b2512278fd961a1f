//! Reads sweep files, and enforces size limits on input files.

use std::path::Path;
use std::{fs, io};

use mcctl_spec::SweepFile;

use crate::error::{Error, Result};

const MAX_SWEEP_FILE_BYTES: u64 = 16 << 20;

/// Reads and parses a sweep file. Use [`SweepFile::parse`] for text that is already in memory.
pub fn read_sweep_file(path: &Path) -> Result<SweepFile> {
    let sweep_toml = check_file_size(path, MAX_SWEEP_FILE_BYTES).and_then(|()| fs::read_to_string(path));
    let sweep_toml = sweep_toml.map_err(|source| match source.kind() {
        io::ErrorKind::InvalidData => Error::SweepFileNotUtf8 { path: path.into() },
        io::ErrorKind::NotFound => Error::SweepFileNotFound { path: path.into() },
        _ => Error::SweepFileUnreadable { path: path.into(), source },
    })?;
    Ok(SweepFile::parse(path, &sweep_toml)?)
}

pub(super) fn check_file_size(path: &Path, max_bytes: u64) -> io::Result<()> {
    if fs::metadata(path)?.len() > max_bytes {
        return Err(io::Error::other(format!("the file exceeds the size limit of {} MiB", max_bytes >> 20)));
    }
    Ok(())
}
