//! Reads and verifies a pack.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use mcctl_spec::{Digest, codec};

use super::format::{FORMAT_ENTRY, FORMAT_VERSION, MANIFEST_DIRECTORY, PackManifest};

const CORRUPT_PACK_MESSAGE: &str = "the pack is corrupt or truncated; copy it again, or request a new one";

/// The byte offset and size of each entry.
type EntryRanges = HashMap<Digest, (u64, u64)>;

/// An open pack whose checksums have all been verified.
pub struct PackReader {
    pub manifest: PackManifest,
    file: File,
    entry_ranges: EntryRanges,
}

impl PackReader {
    /// Whether `path` starts with a pack's format entry and has no unknown entries. Checksums are not verified.
    pub fn is_pack_file(path: &Path) -> bool {
        let is_unknown_entry = |entry: tar::Entry<File>| {
            let name = entry.path_bytes().rsplit(|&byte| byte == b'/').next().map(Vec::from);
            name.and_then(|name| Digest::from_hex(str::from_utf8(&name).ok()?)).is_none()
        };
        let has_unknown_entry = |file: File| {
            let mut archive = tar::Archive::new(file);
            archive
                .entries_with_seek()
                .is_ok_and(|entries| entries.skip(1).map_while(Result::ok).any(is_unknown_entry))
        };
        open_regular_file(path).is_ok_and(|mut file| {
            read_format_version(&file).is_some() && file.rewind().is_ok() && !has_unknown_entry(file)
        })
    }

    /// Opens the pack at `path`, and verifies its format version, checksums and manifest.
    pub fn open(path: &Path) -> Result<Self> {
        let mut file = open_regular_file(path)?;
        let format_version = read_format_version(&file).context("not a file that `mcctl pack` wrote")?;
        let format_version: u32 = format_version.trim().parse().context(CORRUPT_PACK_MESSAGE)?;
        ensure!(
            format_version == FORMAT_VERSION,
            "the file is in pack format {format_version}, and this version reads format \
             {FORMAT_VERSION}; upgrade mcctl"
        );
        file.rewind()?;
        let (entry_ranges, manifest_digest) =
            verify_entries(&file).ok().flatten().context(CORRUPT_PACK_MESSAGE)?;
        let mut manifest_bytes = Vec::new();
        open_entry(&file, entry_ranges[&manifest_digest])?.read_to_end(&mut manifest_bytes)?;
        let manifest: PackManifest =
            codec::decode(&manifest_bytes).context("the pack is from a newer version; upgrade mcctl")?;
        let is_complete = manifest
            .list_blobs()
            .chain(manifest.plan.list_input_digests())
            .all(|digest| entry_ranges.contains_key(&digest));
        ensure!(is_complete && manifest.is_valid(), CORRUPT_PACK_MESSAGE);
        Ok(Self { manifest, file, entry_ranges })
    }

    /// Yields a reader for each blob. They share one file offset, so read each before advancing the iterator.
    pub fn iterate_blobs(&self) -> impl Iterator<Item = io::Result<(Digest, impl Read)>> {
        self.manifest
            .list_blobs()
            .map(|digest| Ok((digest, open_entry(&self.file, self.entry_ranges[&digest])?)))
    }
}

fn open_regular_file(path: &Path) -> Result<File> {
    ensure!(fs::metadata(path)?.is_file(), "expected a regular file, not a directory or a pipe");
    Ok(File::open(path)?)
}

fn read_format_version(file: &File) -> Option<String> {
    let mut archive = tar::Archive::new(file);
    let first_entry = archive.entries().ok()?.raw(true).next()?.ok()?;
    (*first_entry.path_bytes() == *FORMAT_ENTRY.as_bytes())
        .then(|| io::read_to_string(first_entry.take(20)).unwrap_or_default())
}

/// Returns the entry ranges and the manifest's digest, or `None` if a checksum fails or the manifest is missing.
fn verify_entries(file: &File) -> io::Result<Option<(EntryRanges, Digest)>> {
    let mut entry_ranges = EntryRanges::new();
    for entry in tar::Archive::new(file).entries()?.raw(true).skip(1) {
        let mut entry = entry?;
        let digest = Digest(blake3::Hasher::new().update_reader(&mut entry)?.finalize().into());
        if !entry.path()?.ends_with(digest.to_string()) {
            break;
        }
        entry_ranges.insert(digest, (entry.raw_file_position(), entry.size()));
        if entry.path()?.starts_with(MANIFEST_DIRECTORY) {
            return Ok(Some((entry_ranges, digest)));
        }
    }
    Ok(None)
}

fn open_entry(mut file: &File, (start, size): (u64, u64)) -> io::Result<impl Read> {
    file.seek(SeekFrom::Start(start)).map(|_| file.take(size))
}
