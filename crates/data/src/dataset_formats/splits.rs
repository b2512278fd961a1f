//! Recognizes the names of training, validation and test splits, and merges splits into one data set.

use std::collections::BTreeSet;
use std::fmt::Display;

use anyhow::{Result, bail, ensure};
use bytes::Bytes;
use itertools::Itertools;
use mcctl_spec::{Augmentation, ImageShape};

use crate::dataset::{Dataset, LabeledImages};

/// The purpose of a split. Splits are stored in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum SplitKind {
    Train,
    Validation,
    Test,
}

impl SplitKind {
    /// Parses one lowercase token.
    pub fn from_token(token: &str) -> Option<Self> {
        match ["dataset", "set", "data"].iter().find_map(|suffix| token.strip_suffix(suffix)).unwrap_or(token)
        {
            "train" | "training" => Some(Self::Train),
            "val" | "valid" | "validation" | "dev" => Some(Self::Validation),
            "test" | "testing" => Some(Self::Test),
            _ => None,
        }
    }

    /// Parses a name such as `Training`, `test_set` or `val2017`.
    pub fn from_name(name: &str) -> Option<Self> {
        tokenize_name(name).iter().filter_map(|token| Self::from_token(token)).all_equal_value().ok()
    }
}

/// Splits `name` into lowercase alphabetic tokens.
fn tokenize_name(name: &str) -> Vec<String> {
    name.split(|character: char| !character.is_alphabetic())
        .filter(|token| !token.is_empty())
        .map(str::to_lowercase)
        .collect()
}

/// The labels of one split's images.
pub struct DatasetSplit<L> {
    /// The split's name in messages.
    pub name: String,
    pub labels: Vec<L>,
}

/// Returns a data set without pixels from `splits` in [`SplitKind`] order. The first split defines the
/// classes; if there are several, the last is the test set.
pub fn merge_splits<L: Ord + Display>(splits: &[DatasetSplit<L>], shape: ImageShape) -> Result<Dataset> {
    let [first_split, remaining_splits @ ..] = splits else { bail!("found no images") };
    let classes = Vec::from_iter(BTreeSet::from_iter(&first_split.labels));
    let mut labels = Vec::new();
    for DatasetSplit { name, labels: split_labels } in splits {
        for label in split_labels {
            let Ok(class_index) = classes.binary_search(&label) else {
                bail!("the class \"{label}\" is in {name} but has no images in {}", first_split.name)
            };
            labels.push(class_index as u32);
        }
    }
    ensure!(classes.len() > 1, "{} has only one class, but at least two are required", first_split.name);
    let notes = match remaining_splits {
        [validation_split, _] => {
            vec![format!("The images of {} are merged into {}", validation_split.name, first_split.name)]
        }
        [last_split] if SplitKind::from_name(&last_split.name) == Some(SplitKind::Validation) => {
            vec![format!("The images of {} are the test set", last_split.name)]
        }
        _ => Vec::new(),
    };
    let test_image_count = remaining_splits.last().map_or(0, |split| split.labels.len());
    Ok(Dataset {
        images: LabeledImages { shape, pixels: Bytes::new(), labels, test_image_count },
        class_names: classes.iter().map(ToString::to_string).collect(),
        notes,
        augmentation: Augmentation::NONE,
    })
}
