//! Rejects folds whose test accuracy would not measure generalization.

use itertools::Itertools;
use mcctl_data::{FoldOverlap, LabeledImages};
use mcctl_spec::{ConfigError, DataSummary, SweepFile};

const MAX_DUPLICATE_PERCENT: usize = 5;
const MAX_LISTED_CLASSES: usize = 5;
/// With this many images per class, every class is in both the training and the test split of each fold.
const RECOMMENDED_CLASS_SIZE: usize = 10;

/// Returns the value of [`mcctl_spec::Plan::duplicate_test_image_counts`].
pub fn check_folds(
    sweep_file: &SweepFile,
    data_summary: &DataSummary,
    images: &LabeledImages,
) -> Result<Vec<usize>, ConfigError> {
    let settings = &sweep_file.settings().data;
    let test_ranges = (0..settings.fold_count)
        .map(|fold| data_summary.get_test_range(settings.fold_count, fold))
        .collect_vec();
    let overlaps = images.get_fold_overlaps(settings.seed, &test_ranges);
    // Imported weights need no training images, but the decoders of [saturation] do.
    let uses_training_images = sweep_file
        .resolve_points()
        .any(|point| point.settings.model.weights_path.is_none() || point.settings.saturation.is_some());
    for (fold, overlap) in overlaps.iter().enumerate() {
        check_duplicate_images(sweep_file, fold, overlap)?;
        if uses_training_images {
            check_untrained_classes(sweep_file, data_summary, fold, &overlap.untrained_classes)?;
        }
    }
    let duplicate_counts = overlaps.iter().map(|overlap| overlap.duplicate_count).collect_vec();
    Ok(if duplicate_counts.iter().any(|&count| count > 0) { duplicate_counts } else { Vec::new() })
}

fn check_duplicate_images(
    sweep_file: &SweepFile,
    fold: usize,
    overlap: &FoldOverlap,
) -> Result<(), ConfigError> {
    let FoldOverlap { test_count, duplicate_count, .. } = overlap;
    if 100 * duplicate_count <= MAX_DUPLICATE_PERCENT * test_count {
        return Ok(());
    }
    let problem = format!(
        "`data.source`: {duplicate_count} of the {test_count} test images of fold {fold} are identical to training \
         images, which inflates the test accuracy; the limit is {MAX_DUPLICATE_PERCENT}%"
    );
    Err(sweep_file.create_error(
        "data.source",
        problem,
        "remove the duplicate images from the data, so that each occurs once",
    ))
}

fn check_untrained_classes(
    sweep_file: &SweepFile,
    data_summary: &DataSummary,
    fold: usize,
    untrained_classes: &[u32],
) -> Result<(), ConfigError> {
    if untrained_classes.is_empty() {
        return Ok(());
    }
    let quoted_class_names = untrained_classes
        .iter()
        .take(MAX_LISTED_CLASSES)
        .map(|&class| format!("{:?}", data_summary.class_names[class as usize]));
    let problem = format!(
        "in fold {fold}, {} of the {} classes have test images but no training images: {}",
        untrained_classes.len(),
        data_summary.class_names.len(),
        quoted_class_names
            .chain((untrained_classes.len() > MAX_LISTED_CLASSES).then(|| "...".into()))
            .format(", ")
    );
    let recommended_limit = RECOMMENDED_CLASS_SIZE * data_summary.class_names.len();
    Err(match sweep_file.settings().data.image_limit {
        Some(limit) if limit == data_summary.image_count && limit < recommended_limit => sweep_file
            .create_error(
                "data.limit",
                format!("`data.limit` = {limit} is too small: {problem}"),
                format!("increase `data.limit` to {recommended_limit} or more, or remove it"),
            ),
        _ => sweep_file.create_error(
            "data.source",
            format!("`data.source`: {problem}"),
            "add images to those classes, or remove those classes from the data",
        ),
    })
}
