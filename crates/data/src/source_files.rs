//! A uniform interface to the files in a directory or archive.

use std::borrow::Cow;
use std::fs;
use std::io::{BufReader, Read, Seek};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use walkdir::WalkDir;

use crate::limits::MAX_DATASET_BYTES;

/// A file on disk or extracted from an archive.
pub struct SourceFile {
    /// The path relative to the directory or archive root.
    pub name: PathBuf,
    contents: Contents,
}

enum Contents {
    OnDisk(PathBuf),
    InMemory(Vec<u8>),
}

impl SourceFile {
    /// Returns the file's contents.
    pub fn read_bytes(&self) -> Result<Cow<'_, [u8]>> {
        let read_file = |path: &Path| {
            ensure!(
                fs::metadata(path)?.len() <= MAX_DATASET_BYTES,
                "the file exceeds the size limit of 4 GiB"
            );
            Ok(fs::read(path)?.into())
        };
        match &self.contents {
            Contents::OnDisk(path) => {
                read_file(path).with_context(|| format!("cannot read {}", self.name.display()))
            }
            Contents::InMemory(bytes) => Ok(bytes.into()),
        }
    }
}

/// Returns the non-hidden files in the directory or archive `path` that `is_included` accepts, sorted by
/// name.
pub fn list_files(path: &Path, is_included: impl Fn(&Path) -> bool) -> Result<Vec<SourceFile>> {
    let list_unsorted_files = || {
        if fs::metadata(path)?.is_dir() {
            walk_directory(path, &is_included)
        } else {
            extract_archive(path, &is_included)
        }
    };
    let mut files = list_unsorted_files().with_context(|| format!("cannot read {}", path.display()))?;
    files.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(files)
}

fn is_hidden(name: &std::ffi::OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b".") || name == "__MACOSX"
}

fn walk_directory(root: &Path, is_included: impl Fn(&Path) -> bool) -> Result<Vec<SourceFile>> {
    let mut files = Vec::new();
    let entries = WalkDir::new(root).min_depth(1).follow_links(true).into_iter();
    for entry in entries.filter_entry(|entry| !is_hidden(entry.file_name())) {
        let entry = entry?;
        let name = entry.path().strip_prefix(root)?.to_owned();
        if entry.file_type().is_file() && is_included(&name) {
            files.push(SourceFile { name, contents: Contents::OnDisk(entry.into_path()) });
        }
    }
    Ok(files)
}

fn extract_archive(path: &Path, is_included: impl Fn(&Path) -> bool) -> Result<Vec<SourceFile>> {
    let reader = BufReader::new(fs::File::open(path)?);
    let stream: Box<dyn Read> = match get_extension(path).as_str() {
        "zip" => return extract_zip(reader, is_included),
        "tar" => Box::new(reader),
        "gz" | "tgz" => Box::new(flate2::bufread::MultiGzDecoder::new(reader)),
        "xz" | "txz" => Box::new(liblzma::bufread::XzDecoder::new_multi_decoder(reader)),
        "tif" | "tiff" | "gif" => bail!(
            "a single image file or a stack of frames is not supported as an image set; save each \
             frame as a separate file, and specify their directory"
        ),
        _ => {
            bail!(
                "expected a directory, a .zip, .tar, .tar.gz or .tar.xz archive, or an .npz file; extract \
                 the file and specify its directory"
            )
        }
    };
    let mut archive = tar::Archive::new(stream);
    let files = read_tar_entries(&mut archive, is_included)?;
    // Read to the end to verify the compressed stream's trailing checksum.
    std::io::copy(&mut archive.into_inner(), &mut std::io::sink()).context(CORRUPT_ARCHIVE_MESSAGE)?;
    Ok(files)
}

const CORRUPT_ARCHIVE_MESSAGE: &str = "the archive is corrupt or truncated; copy or download it again";

fn read_tar_entries(
    archive: &mut tar::Archive<impl Read>,
    is_included: impl Fn(&Path) -> bool,
) -> Result<Vec<SourceFile>> {
    let mut extracted_files = ExtractedFiles::default();
    for entry in archive.entries()? {
        let entry = entry.context(CORRUPT_ARCHIVE_MESSAGE)?;
        let entry_type = entry.header().entry_type();
        if let Some(name) = filter_entry_path(&entry.path()?, &is_included).filter(|_| !entry_type.is_dir()) {
            extracted_files.add_entry(name, entry_type.is_file(), entry.size(), entry)?;
        }
    }
    Ok(extracted_files.files)
}

fn extract_zip(reader: impl Read + Seek, is_included: impl Fn(&Path) -> bool) -> Result<Vec<SourceFile>> {
    const FILE_TYPE_MASK: u32 = 0o170_000;
    const SYMLINK_TYPE: u32 = 0o120_000;
    let mut archive = zip::ZipArchive::new(reader).context(CORRUPT_ARCHIVE_MESSAGE)?;
    let mut extracted_files = ExtractedFiles::default();
    for index in 0..archive.len() {
        let entry = archive
            .by_index(index)
            .context("cannot extract the archive; extract it manually and specify its directory")?;
        // macOS does not set the UTF-8 flag on entry names, and PowerShell writes backslashes.
        let name = str::from_utf8(entry.name_raw()).unwrap_or(entry.name()).replace('\\', "/");
        if let Some(name) = filter_entry_path(name.as_ref(), &is_included).filter(|_| !entry.is_dir()) {
            let is_file = entry.unix_mode().is_none_or(|mode| mode & FILE_TYPE_MASK != SYMLINK_TYPE);
            extracted_files.add_entry(name, is_file, entry.size(), entry)?;
        }
    }
    Ok(extracted_files.files)
}

fn filter_entry_path(path: &Path, is_included: impl Fn(&Path) -> bool) -> Option<PathBuf> {
    let name: PathBuf =
        path.components().filter(|component| matches!(component, Component::Normal(_))).collect();
    (!name.iter().any(is_hidden) && is_included(&name)).then_some(name)
}

#[derive(Default)]
struct ExtractedFiles {
    files: Vec<SourceFile>,
    total_bytes: u64,
}

impl ExtractedFiles {
    fn add_entry(&mut self, name: PathBuf, is_file: bool, byte_count: u64, entry: impl Read) -> Result<()> {
        ensure!(is_file, "{} is a link; extract the archive and specify its directory", name.display());
        self.total_bytes = self.total_bytes.saturating_add(byte_count);
        ensure!(self.total_bytes <= MAX_DATASET_BYTES, "the extracted files exceed the size limit of 4 GiB");
        let bytes = read_exact_bytes(entry, byte_count)
            .with_context(|| format!("at {}: {CORRUPT_ARCHIVE_MESSAGE}", name.display()))?;
        self.files.push(SourceFile { name, contents: Contents::InMemory(bytes) });
        Ok(())
    }
}

/// Reads exactly `byte_count` bytes and checks for the end of `stream`, which verifies a trailing checksum.
pub fn read_exact_bytes(stream: impl Read, byte_count: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(byte_count as usize)?;
    let actual_byte_count = stream.take(byte_count + 1).read_to_end(&mut bytes)? as u64;
    ensure!(
        actual_byte_count >= byte_count,
        "the header declares {byte_count} bytes, but only {actual_byte_count} follow"
    );
    ensure!(
        actual_byte_count == byte_count,
        "the data is longer than the {byte_count} bytes that the header declares"
    );
    Ok(bytes)
}

/// Returns the lowercase extension, or an empty string.
pub fn get_extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Returns whether `path` has the extension `.npy` or `.npz` and is not a directory.
pub fn is_numpy_file(path: &Path) -> bool {
    matches!(get_extension(path).as_str(), "npy" | "npz") && !path.is_dir()
}
