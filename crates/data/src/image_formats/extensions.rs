//! Recognizes image files by their extensions.

use std::path::Path;

use anyhow::{Result, bail};
use image::ImageFormat;

use crate::source_files::{SourceFile, get_extension};

/// The supported formats, as listed in messages.
pub const SUPPORTED_FORMATS: &str = "PNG, JPEG, BMP, TIFF, GIF, WebP, PGM or PPM";
/// The names and extensions of image formats that the `image` crate does not recognize.
const UNSUPPORTED_FORMATS: [(&str, &[&str]); 5] = [
    ("HEIC", &["heic", "heif", "hif"]),
    ("JPEG 2000", &["jp2", "j2k"]),
    ("JPEG XL", &["jxl"]),
    ("DICOM", &["dcm"]),
    ("camera raw", &["dng", "cr2", "cr3", "nef", "arw", "orf", "raf", "rw2"]),
];

/// Returns whether `name` has an image extension. Unsupported formats are included, so that they are rejected
/// rather than skipped.
pub fn is_image_file(name: &Path) -> bool {
    ImageFormat::from_path(name).is_ok_and(|format| format != ImageFormat::Ico)
        || find_unsupported_format(name).is_some()
}

fn find_unsupported_format(name: &Path) -> Option<&'static str> {
    let extension = get_extension(name);
    UNSUPPORTED_FORMATS
        .iter()
        .find(|(_, extensions)| extensions.contains(&extension.as_str()))
        .map(|&(format, _)| format)
}

/// Rejects unsupported formats by extension, because a camera raw file also decodes as a TIFF of its
/// thumbnail.
pub fn check_formats(files: &[&SourceFile]) -> Result<()> {
    let mut unsupported_files =
        files.iter().filter_map(|file| Some((&file.name, find_unsupported_format(&file.name)?)));
    let Some((name, format)) = unsupported_files.next() else { return Ok(()) };
    let affected_files_text = match unsupported_files.count() {
        0 => "it".into(),
        other_count => format!("it and {other_count} more"),
    };
    bail!(
        "{} is a {format} image, which is not supported; replace {affected_files_text} with PNG or JPEG",
        name.display()
    )
}
