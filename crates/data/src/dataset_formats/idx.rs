//! MNIST's IDX format: a magic number, the axis lengths as big-endian `u32` values, then the data.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use mcctl_spec::ImageShape;

use super::splits::{DatasetSplit, merge_splits};
use crate::dataset::Dataset;
use crate::limits::{MAX_DATASET_BYTES, check_side_lengths};
use crate::source_files::{SourceFile, read_exact_bytes};

/// The image and label file names of the training split, then of the test split.
const FILE_NAMES: [[&str; 2]; 2] = [
    ["train-images-idx3-ubyte", "train-labels-idx1-ubyte"],
    ["t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"],
];

fn normalize_file_name(name: &Path) -> String {
    let name = name.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.trim_end_matches(".gz").replace(['.', '_'], "-").replace("test-", "t10k-")
}

/// Returns whether `name` is one of the four IDX files, allowing for common naming variants.
pub fn is_idx_file(name: &Path) -> bool {
    FILE_NAMES.as_flattened().contains(&normalize_file_name(name).as_str())
}

/// Reads a data set from the files that [`is_idx_file`] accepts.
pub fn read_idx(files: &[SourceFile]) -> Result<Dataset> {
    let (mut splits, mut pixels, mut shapes) = (Vec::new(), Vec::new(), Vec::new());
    for [image_file_name, label_file_name] in FILE_NAMES {
        let ([image_count, height, width], bytes) =
            read_array(files, image_file_name, MAX_DATASET_BYTES - pixels.len() as u64)?;
        let ([label_count], labels) = read_array(files, label_file_name, MAX_DATASET_BYTES)?;
        ensure!(
            image_count == label_count,
            "{image_file_name} has {image_count} images, but {label_file_name} has {label_count} labels"
        );
        check_side_lengths(image_file_name, width, height)?;
        shapes.push(ImageShape { height, width, channel_count: 1 });
        splits.push(DatasetSplit { name: label_file_name.into(), labels });
        pixels.extend(bytes);
    }
    ensure!(
        shapes[0] == shapes[1],
        "the training images are {}, but the test images are {}",
        shapes[0],
        shapes[1]
    );
    let mut dataset = merge_splits(&splits, shapes[0])?;
    dataset.images.pixels = pixels.into();
    Ok(dataset)
}

/// Returns the shape and data of the IDX file `file_name`. Duplicates with equal data are accepted, because
/// torchvision stores each file both compressed and uncompressed.
fn read_array<const RANK: usize>(
    files: &[SourceFile],
    file_name: &str,
    max_bytes: u64,
) -> Result<([usize; RANK], Vec<u8>)> {
    let parse_file = |file: &SourceFile| {
        parse_array(&file.read_bytes()?, max_bytes)
            .with_context(|| format!("cannot read {}", file.name.display()))
    };
    let mut matching_files = files.iter().filter(|file| normalize_file_name(&file.name) == file_name);
    let Some(first_file) = matching_files.next() else {
        bail!("{file_name} is missing; put all four IDX files in one directory")
    };
    let array = parse_file(first_file)?;
    for duplicate_file in matching_files {
        let (first_name, duplicate_name) = (first_file.name.display(), duplicate_file.name.display());
        ensure!(
            parse_file(duplicate_file)? == array,
            "found both {first_name} and {duplicate_name}, which differ; specify the path of a single data set"
        );
    }
    Ok(array)
}

fn parse_array<const RANK: usize>(bytes: &[u8], max_bytes: u64) -> Result<([usize; RANK], Vec<u8>)> {
    // Detect gzip by its magic number, because browsers may decompress a download without renaming it.
    let mut stream: Box<dyn Read> = match bytes {
        [0x1F, 0x8B, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(bytes)),
        _ => Box::new(bytes),
    };
    let (mut magic, mut shape_bytes) = ([0; 4], [[0; 4]; RANK]);
    stream.read_exact(&mut magic).context(CORRUPT_FILE_MESSAGE)?;
    ensure!(magic == [0, 0, 8, RANK as u8], "not an IDX file of unsigned bytes with {RANK} axes");
    stream.read_exact(shape_bytes.as_flattened_mut()).context(CORRUPT_FILE_MESSAGE)?;
    let shape = shape_bytes.map(|length| u32::from_be_bytes(length) as usize);
    let byte_count = shape.iter().fold(1u64, |byte_count, &length| byte_count.saturating_mul(length as u64));
    ensure!(byte_count > 0, "the array is empty");
    ensure!(
        byte_count <= max_bytes,
        "the header declares the shape {shape:?}, but the limit for a data set is 4 GiB"
    );
    Ok((shape, read_exact_bytes(stream, byte_count).context(CORRUPT_FILE_MESSAGE)?))
}

const CORRUPT_FILE_MESSAGE: &str = "the file is corrupt or truncated; copy or download it again";
