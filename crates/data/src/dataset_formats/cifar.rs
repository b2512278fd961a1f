//! CIFAR-10's binary format. Each record is a label byte, then the red, green and blue planes in row-major
//! order.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use mcctl_spec::{Augmentation, DataSummary, Digest, ImageShape};

use crate::dataset::{Dataset, LabeledImages};
use crate::download::Download;
use crate::folds::compute_subset_sizes;
use crate::source_files::SourceFile;

/// The published CIFAR-10 binary archive.
pub const CIFAR10: Download = Download {
    url: "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
    file_name: "cifar-10-binary.tar.gz",
    size_bytes: 170_052_171,
    sha256: "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
};

const SHAPE: ImageShape = ImageShape { height: 32, width: 32, channel_count: 3 };
const IMAGE_COUNT: usize = 60_000;
/// [`LabeledImages::hash_content`] of the published archive.
const CONTENT_HASH: &str = "45cd1a8fab91d941a50837d8dce3f162980ee1bf7b907837d434cee9cce214ed";
const PLANE_BYTES: usize = 1024;
const RECORD_BYTES: usize = 1 + 3 * PLANE_BYTES;
const CLASS_NAMES: [&str; 10] =
    ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"];
const CLASS_NAMES_FILE: &str = "batches.meta.txt";
const BATCH_FILES: [&str; 6] = [
    "data_batch_1.bin",
    "data_batch_2.bin",
    "data_batch_3.bin",
    "data_batch_4.bin",
    "data_batch_5.bin",
    "test_batch.bin",
];

/// Returns the summary of CIFAR-10 with at most `limit` images, without downloading it. `digest` is a placeholder.
pub fn get_cifar10_summary(limit: Option<usize>) -> DataSummary {
    let (image_count, test_image_count) = compute_subset_sizes(IMAGE_COUNT, 10_000, limit);
    let class_names = CLASS_NAMES.map(String::from).to_vec();
    DataSummary {
        source: "cifar10".into(),
        digest: Digest::default(),
        shape: SHAPE,
        class_names,
        image_count,
        test_image_count,
    }
}

/// Returns whether a data set has CIFAR-10's image count and shape.
pub fn has_cifar10_size(image_count: usize, shape: ImageShape) -> bool {
    (image_count, shape) == (IMAGE_COUNT, SHAPE)
}

impl LabeledImages {
    /// Returns whether `self` contains CIFAR-10's images and labels, in any order and with any split.
    pub(crate) fn is_cifar10(&self) -> bool {
        has_cifar10_size(self.image_count(), self.shape) && self.hash_content().to_string() == CONTENT_HASH
    }

    fn hash_content(&self) -> Digest {
        Digest::hash_value(&self.hash_images().into_iter().zip(&self.labels).sorted().collect_vec())
    }
}

/// Returns whether `name` is a CIFAR-10 batch file or the class names file.
pub fn is_cifar_file(name: &Path) -> bool {
    BATCH_FILES.iter().chain([&CLASS_NAMES_FILE]).any(|file_name| name.ends_with(file_name))
}

/// Reads a data set from the files that [`is_cifar_file`] accepts.
pub fn read_cifar(files: &[SourceFile]) -> Result<Dataset> {
    let find_file = |file_name: &str| match Vec::from_iter(
        files.iter().filter(|file| file.name.ends_with(file_name)),
    )[..]
    {
        [] => Ok(None),
        [file] => Ok(Some(file)),
        [first_file, second_file, ..] => {
            bail!(
                "found both {} and {}; specify the path of a single data set",
                first_file.name.display(),
                second_file.name.display()
            )
        }
    };
    let class_names: Vec<String> = match find_file(CLASS_NAMES_FILE)? {
        Some(file) => {
            String::from_utf8_lossy(&file.read_bytes()?).split_whitespace().map(String::from).collect()
        }
        None => CLASS_NAMES.map(String::from).to_vec(),
    };
    let (mut pixels, mut labels, mut last_batch_size) = (Vec::new(), Vec::new(), 0);
    for batch_file_name in BATCH_FILES {
        let bytes = find_file(batch_file_name)?
            .with_context(|| format!("{batch_file_name} is missing; extract the complete archive"))?
            .read_bytes()?;
        let (records, remainder) = bytes.as_chunks::<RECORD_BYTES>();
        ensure!(
            remainder.is_empty() && !records.is_empty(),
            "{batch_file_name} is truncated: its size is not a positive multiple of the record size, \
             {RECORD_BYTES} bytes; extract the archive again"
        );
        for (index, [label, planes @ ..]) in records.iter().enumerate() {
            ensure!(
                usize::from(*label) < class_names.len(),
                "record {index} of {batch_file_name} has the unknown label {label}"
            );
            labels.push(u32::from(*label));
            let rgb_pixels: [[u8; 3]; PLANE_BYTES] =
                std::array::from_fn(|pixel| [0, 1, 2].map(|plane| planes[plane * PLANE_BYTES + pixel]));
            pixels.extend_from_slice(rgb_pixels.as_flattened());
        }
        last_batch_size = records.len();
    }
    Ok(Dataset {
        images: LabeledImages {
            shape: SHAPE,
            pixels: pixels.into(),
            labels,
            test_image_count: last_batch_size,
        },
        class_names,
        notes: Vec::new(),
        augmentation: Augmentation::NONE,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn content_hash_depends_on_pixels_and_labels_but_not_on_order_or_split() {
        let compute_hash = |pixels: [u8; 3], labels: [u32; 3], test_image_count| {
            let shape = ImageShape { height: 1, width: 1, channel_count: 1 };
            LabeledImages { shape, pixels: pixels.to_vec().into(), labels: labels.to_vec(), test_image_count }
                .hash_content()
        };
        let original_hash = compute_hash([7, 8, 9], [0, 1, 1], 1);
        assert_eq!(compute_hash([9, 7, 8], [1, 0, 1], 0), original_hash);
        assert_ne!(compute_hash([7, 8, 10], [0, 1, 1], 1), original_hash);
        assert_ne!(compute_hash([7, 8, 9], [1, 0, 1], 1), original_hash);
        // `CONTENT_HASH` is valid only while the hash definition is unchanged.
        assert_eq!(original_hash.to_short_hex(), "f636dc8a7fd6");
    }
}
