//! Imports data sets and stimuli, serializes them for the store, and splits data sets into folds.

mod dataset;
mod dataset_formats;
mod download;
mod folds;
mod grating_dataset;
mod image_formats;
mod limits;
mod overlap;
mod source_files;
mod stimuli;

pub use dataset::{Dataset, LabeledImages};
pub use dataset_formats::cifar::{CIFAR10, get_cifar10_summary};
pub use dataset_formats::read_dataset;
pub use download::Download;
pub use folds::{Fold, SubsetOptions, compute_subset_sizes};
pub use grating_dataset::generate_grating_dataset;
pub use overlap::FoldOverlap;
pub use stimuli::{GratingAxes, StimulusImages, StimulusSet, read_stimuli, render_gratings};
