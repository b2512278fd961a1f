//! File system helpers: durable writes, hashing and directory listing.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use mcctl_spec::Digest;
use tempfile::NamedTempFile;

/// Atomically and durably replaces the file at `path`. The new file is readable only by its owner.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = NamedTempFile::new_in(get_parent_directory(path))?;
    file.write_all(bytes)?;
    persist_durably(file, path)
}

pub(crate) fn persist_durably(file: NamedTempFile, path: &Path) -> io::Result<()> {
    file.as_file().sync_all()?;
    file.persist(path)?;
    sync_parent_directory(path)
}

pub(crate) fn sync_parent_directory(path: &Path) -> io::Result<()> {
    File::open(get_parent_directory(path))?.sync_all()
}

fn get_parent_directory(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

pub(crate) fn hash_file(path: &Path) -> io::Result<Digest> {
    Ok(Digest(blake3::Hasher::new().update_reader(File::open(path)?)?.finalize().into()))
}

pub(crate) fn ignore_not_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// Returns the entry names in `directory` that are integers, sorted.
pub(crate) fn list_numbered_entries(directory: &Path) -> io::Result<Vec<u64>> {
    let mut numbers = Vec::new();
    for entry in ignore_not_found(fs::read_dir(directory))?.into_iter().flatten() {
        numbers.extend(entry?.file_name().to_str().and_then(|name| name.parse::<u64>().ok()));
    }
    numbers.sort_unstable();
    Ok(numbers)
}
