//! Data sets in `.npz` files, with the array naming conventions of Keras, MedMNIST and others.

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use mcctl_formats::element::ElementKind;
use mcctl_formats::numpy::{ArrayInfo, NumpyFile};
use mcctl_formats::table::normalize_name;

use super::splits::{DatasetSplit, SplitKind, merge_splits};
use crate::dataset::Dataset;
use crate::image_formats::numpy::{ImageArray, PixelRange, PixelValues, describe_array};
use crate::limits::{MAX_DATASET_BYTES, check_side_lengths, check_total_bytes};

const IMAGE_ARRAY_NAMES: [&str; 7] = ["x", "images", "image", "imgs", "img", "data", "inputs"];
/// In priority order, because an array named `classes` may contain only the class names.
const LABEL_ARRAY_NAMES: [&str; 9] =
    ["y", "labels", "label", "targets", "target", "classes", "class", "arr1", "arr0"];
const NAMING_HINT: &str =
    "name the arrays `images` and `labels`, or `x_train`, `y_train`, `x_test` and `y_test`";

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    Number(i64),
    Text(String),
}

impl fmt::Display for Label {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(formatter),
            Self::Text(text) => text.fmt(formatter),
        }
    }
}

/// Reads a data set from the `.npz` file at `path`.
pub fn read_npz(path: &Path) -> Result<Dataset> {
    let mut numpy_file = NumpyFile::open(path)?;
    let members = numpy_file.arrays().to_vec();
    let image_label_pairs = pair_images_with_labels(&members)?;
    let image_arrays: Vec<ImageArray> =
        image_label_pairs.iter().map(|[images, _]| ImageArray::new(images)).try_collect()?;
    let Some(first_array @ ImageArray { shape, .. }) = image_arrays.first() else {
        bail!("found no image array; {NAMING_HINT}")
    };
    check_side_lengths(&first_array.name, shape.width, shape.height)?;
    check_total_bytes(image_arrays.iter().map(|image_array| image_array.image_count).sum(), *shape, 1)?;
    let mut splits = Vec::new();
    for (image_array, [_, label_member]) in image_arrays.iter().zip(&image_label_pairs) {
        ensure!(
            image_array.shape == *shape,
            "{} is {shape}, but {} is {}",
            first_array.name,
            image_array.name,
            image_array.shape
        );
        splits.push(DatasetSplit {
            name: describe_array(label_member),
            labels: read_labels(&mut numpy_file, label_member, image_array)?,
        });
    }
    let mut dataset = merge_splits(&splits, *shape)?;

    let (mut pixels, mut float_range) = (Vec::new(), None::<(&str, PixelRange)>);
    for image_array in &image_arrays {
        match image_array.read_pixels(&mut numpy_file)? {
            PixelValues::Bytes(bytes) => pixels.extend(bytes),
            PixelValues::Floats(values, range) => {
                let (first_name, first_range) = *float_range.get_or_insert((&image_array.name, range));
                let (name, expected, actual) = (&image_array.name, first_range.as_str(), range.as_str());
                ensure!(
                    first_range == range,
                    "{first_name} has the range {expected}, but {name} has the range {actual}; convert both \
                     to the same range"
                );
                pixels.extend(
                    values.iter().map(|&value| (127.5 * (range.normalize(value) + 1.0)).round() as u8),
                );
            }
        }
    }
    dataset.images.pixels = pixels.into();
    let format_rounding_note = |(_, range): (_, PixelRange)| {
        format!("The pixels are read as {}, from black to white, and rounded to 8 bits", range.as_str())
    };
    dataset.notes.extend(float_range.map(format_rounding_note));
    let unused_members = members.iter().filter(|member| {
        image_label_pairs.as_flattened().iter().all(|paired_member| paired_member.name != member.name)
    });
    let unused_names_text = unused_members.map(describe_array).join(", ");
    dataset.notes.extend(
        (!unused_names_text.is_empty()).then(|| format!("These arrays are ignored: {unused_names_text}")),
    );
    Ok(dataset)
}

/// Returns an array's split kind and base name. `x_train`, `trainX` and `train_set_x` are equivalent.
fn parse_array_name(member: &ArrayInfo) -> (SplitKind, String) {
    let name = normalize_name(&member.name);
    let name_partitions = name.char_indices().rev().map(|(index, _)| name.split_at(index));
    let is_known_name =
        |base_name: &str| IMAGE_ARRAY_NAMES.contains(&base_name) || LABEL_ARRAY_NAMES.contains(&base_name);
    let mut candidates = name_partitions
        .flat_map(|(prefix, suffix)| [(prefix, suffix), (suffix, prefix)])
        .filter(|candidate| is_known_name(candidate.1));
    candidates
        .find_map(|(split_name, base_name)| Some((SplitKind::from_token(split_name)?, base_name.to_owned())))
        .unwrap_or_else(|| (SplitKind::from_name(&member.name).unwrap_or(SplitKind::Train), name.clone()))
}

/// Returns each split's image and label arrays, in [`SplitKind`] order.
fn pair_images_with_labels(members: &[ArrayInfo]) -> Result<Vec<[&ArrayInfo; 2]>> {
    let parsed_members = members.iter().map(|member| (parse_array_name(member), member)).collect_vec();
    let mut image_label_pairs = Vec::new();
    for kind in [SplitKind::Train, SplitKind::Validation, SplitKind::Test] {
        let split_members = parsed_members
            .iter()
            .filter(|((member_kind, _), _)| *member_kind == kind)
            .map(|((_, base_name), member)| (&base_name[..], *member));
        let (mut image_members, other_members): (Vec<_>, Vec<_>) = split_members
            .partition(|(base_name, member)| IMAGE_ARRAY_NAMES.contains(base_name) || member.shape.len() > 2);
        if image_members.iter().any(|(base_name, _)| IMAGE_ARRAY_NAMES.contains(base_name)) {
            image_members.retain(|(base_name, _)| IMAGE_ARRAY_NAMES.contains(base_name));
        }
        let label_member = LABEL_ARRAY_NAMES
            .iter()
            .find_map(|name| other_members.iter().find(|(base_name, _)| base_name == name));
        match (&image_members[..], label_member) {
            ([], _) => {}
            ([(_, images)], Some((_, labels))) => image_label_pairs.push([*images, *labels]),
            ([(_, images)], None) => bail!("{} has no labels; {NAMING_HINT}", describe_array(images)),
            ([(_, first), (_, second), ..], _) => {
                bail!("both `{}` and `{}` could be the image array; {NAMING_HINT}", first.name, second.name)
            }
        }
    }
    Ok(image_label_pairs)
}

fn read_labels(
    numpy_file: &mut NumpyFile,
    member: &ArrayInfo,
    image_array: &ImageArray,
) -> Result<Vec<Label>> {
    let (name, image_count, is_text) =
        (describe_array(member), image_array.image_count, member.element_type.kind == ElementKind::Text);
    let column_count = match member.shape[..] {
        [length] | [1, length] | [length, 1] if length == image_count => 1,
        [length, column_count] if length == image_count && column_count > 1 && !is_text => column_count,
        _ => bail!(
            "{name} has the shape {:?}, but {} has {image_count} images along its first axis; provide \
             one label per image",
            member.shape,
            image_array.name
        ),
    };
    let byte_count = image_count
        .saturating_mul(column_count)
        .saturating_mul(member.element_type.byte_count.max(size_of::<f64>()));
    ensure!(byte_count as u64 <= MAX_DATASET_BYTES, "{name} exceeds the size limit of 4 GiB");
    if is_text {
        return Ok(numpy_file.read_strings(&member.name)?.into_iter().map(Label::Text).collect());
    }
    let parse_label = |(index, row): (usize, &[f64])| {
        let number = match row {
            [label] => Some(*label as i64).filter(|&integer| integer as f64 == *label),
            _ => (row.iter().positions(|&value| value != 0.0).exactly_one().ok())
                .and_then(|hot_index| (row[hot_index] == 1.0).then_some(hot_index as i64)),
        };
        number.map(Label::Number).with_context(|| {
            format!("row {index} of {name} is not a valid label; use integers, strings or one-hot rows")
        })
    };
    numpy_file.read_numbers(&member.name)?.chunks(column_count).enumerate().map(parse_label).collect()
}
