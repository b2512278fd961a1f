//! Data sets of image files with one directory per class.

use std::collections::HashSet;

use anyhow::{Result, bail};
use mcctl_spec::ImageShape;
use rayon::prelude::*;

use super::cifar;
use super::directory_layout::detect_splits;
use super::splits::{DatasetSplit, merge_splits};
use crate::dataset::{Dataset, LabeledImages};
use crate::folds::SubsetOptions;
use crate::image_formats::conform::TargetShape;
use crate::image_formats::decode::{decode_image, decode_images, is_grayscale_file};
use crate::image_formats::extensions::check_formats;
use crate::source_files::SourceFile;

/// Reads a data set from `image_files`. May decode only the images in `subset`.
pub fn read_class_directories(image_files: &[SourceFile], subset: SubsetOptions) -> Result<Dataset> {
    let (mut splits, mut files) = (Vec::new(), Vec::new());
    for (name, labeled_files) in detect_splits(image_files)? {
        files.extend(labeled_files.iter().map(|(_, file)| *file));
        splits
            .push(DatasetSplit { name, labels: labeled_files.into_iter().map(|(class, _)| class).collect() });
    }
    let Some(first_file) = files.first() else {
        bail!(
            "found no images in class directories, no IDX files and no CIFAR-10 binary batches (for \
             NumPy arrays, specify the path of the .npz file)"
        )
    };
    check_formats(&files)?;
    let first_image = decode_image(first_file)?;
    let grayscale_shape = ImageShape {
        height: first_image.height() as usize,
        width: first_image.width() as usize,
        channel_count: 1,
    };
    let mut dataset = merge_splits(&splits, grayscale_shape)?;
    let shape = ImageShape {
        channel_count: if files.par_iter().all(|file| is_grayscale_file(file)) { 1 } else { 3 },
        ..grayscale_shape
    };

    // Recognizing CIFAR-10 requires all of its images.
    let subset = if cifar::has_cifar10_size(files.len(), shape) { SubsetOptions::default() } else { subset };
    let (selected_indices, images) = dataset.images.select_indices(subset);
    let selected_files = Vec::from_iter(selected_indices.into_iter().map(|index| files[index]));
    let reference_name = &first_file.name.display().to_string();
    let target_shape =
        TargetShape { shape, reference_name, resize: false, hint: "resize all images to the same size" };
    let pixels = decode_images(&selected_files, target_shape)?.into();

    let labeled_file_names: HashSet<_> = files.iter().map(|file| &file.name).collect();
    dataset.notes.extend(format_skipped_note(
        image_files.iter().filter(|file| !labeled_file_names.contains(&file.name)),
        "not in a class directory",
    ));
    Ok(Dataset { images: LabeledImages { shape, pixels, ..images }, ..dataset })
}

/// Returns a note that `files` were skipped for `reason`, or `None` if there are none.
pub fn format_skipped_note<'a>(
    mut files: impl Iterator<Item = &'a SourceFile>,
    reason: &str,
) -> Option<String> {
    let first_name = files.next()?.name.display();
    Some(match files.count() {
        0 => format!("Skipped {first_name}: {reason}"),
        other_count => format!("Skipped {first_name} and {other_count} more: {reason}"),
    })
}
