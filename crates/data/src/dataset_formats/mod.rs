//! File formats and directory layouts of labeled data sets.
//!
//! To add a format, write a module that builds its [`Dataset`] with [`splits::merge_splits`], and detect its
//! files in [`read_source`].

pub mod cifar;
mod class_directories;
mod directory_layout;
mod idx;
mod npz;
mod splits;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use mcctl_spec::Augmentation;

use crate::dataset::Dataset;
use crate::folds::SubsetOptions;
use crate::image_formats::extensions::is_image_file;
use crate::source_files::{is_numpy_file, list_files};

/// Reads `subset` of the data set at `path`: an `.npz` file, or a directory or archive that contains class
/// directories, IDX files or CIFAR-10 batches.
pub fn read_dataset(path: &Path, subset: SubsetOptions) -> Result<Dataset> {
    let dataset = read_source(path, subset)?;
    let augmentation = if dataset.images.is_cifar10() { Augmentation::PAPER } else { Augmentation::NONE };
    Ok(Dataset { augmentation, ..dataset.select_subset(subset) })
}

/// Detects the format. Its reader may skip the images outside `subset`, unless the data could be CIFAR-10.
fn read_source(path: &Path, subset: SubsetOptions) -> Result<Dataset> {
    let describe_error = || format!("cannot use {}", path.display());
    if is_numpy_file(path) {
        return npz::read_npz(path).with_context(describe_error);
    }
    ensure!(!idx::is_idx_file(path), "{} is one of four IDX files; specify their directory", path.display());
    let matchers = [cifar::is_cifar_file, idx::is_idx_file, is_image_file];
    let mut files = list_files(path, |name| matchers.iter().any(|is_match| is_match(name)))?;
    let [cifar_files, idx_files, image_files] =
        matchers.map(|is_match| Vec::from_iter(files.extract_if(.., |file| is_match(&file.name))));
    if !cifar_files.is_empty() {
        cifar::read_cifar(&cifar_files)
    } else if !idx_files.is_empty() && directory_layout::find_split_roots(&image_files).is_empty() {
        let notes = Vec::from_iter(class_directories::format_skipped_note(
            image_files.iter(),
            "the data set is read from IDX files",
        ));
        idx::read_idx(&idx_files).map(|dataset| Dataset { notes, ..dataset })
    } else {
        class_directories::read_class_directories(&image_files, subset)
    }
    .with_context(describe_error)
}
