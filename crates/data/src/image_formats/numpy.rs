//! Images in NumPy arrays: infers the axis order and the range of pixel values.

use anyhow::{Result, bail, ensure};
use mcctl_formats::element::ElementKind;
use mcctl_formats::numpy::{ArrayInfo, NumpyFile, format_array_name};
use mcctl_spec::ImageShape;

use mcctl_backend_api::ImagesView;

use crate::limits::MAX_DATASET_BYTES;

/// The limit for element types other than `uint8`, which are read as `f64`.
const MAX_NON_U8_VALUE_COUNT: usize = 500_000_000;
/// The amount by which `f32` rounding error may exceed the bounds of a range.
const RANGE_TOLERANCE: f64 = 1e-5;
/// A maximum between 1 and this value more likely means an overshoot of [0, 1] than a dark image in [0, 255].
const BYTE_RANGE_DETECTION_THRESHOLD: f64 = 8.0;

/// The metadata of an array of images, parsed from its header.
pub struct ImageArray {
    member: ArrayInfo,
    /// The array's name in messages.
    pub name: String,
    pub image_count: usize,
    pub shape: ImageShape,
    channels_first: bool,
}

/// Pixel values with layout `[image, row, column, channel]`.
pub enum PixelValues {
    Bytes(Vec<u8>),
    Floats(Vec<f64>, PixelRange),
}

/// The floating-point values that represent black and white.
#[derive(Clone, Copy, PartialEq)]
pub enum PixelRange {
    /// 0 to 1.
    Unit,
    /// -1 to 1.
    Signed,
    /// 0 to 255.
    Bytes,
}

/// Returns the array's name in messages.
pub fn describe_array(member: &ArrayInfo) -> String {
    format_array_name(&member.name)
}

impl ImageArray {
    /// Infers the axis order from the array's shape, and checks the size limits.
    pub fn new(member: &ArrayInfo) -> Result<Self> {
        let (name, axis_lengths) = (describe_array(member), &member.shape);
        ensure!(!axis_lengths.contains(&0), "{name} is empty");
        let (image_count, height, width, channel_count, channels_first) = match axis_lengths[..] {
            [_, 1 | 3, _, 1 | 3] | [_, _, 3] => bail!(
                "{name} has the shape {axis_lengths:?}, whose axes are ambiguous; save it as (image, row, column, channel)"
            ),
            [image_count, height, width] => (image_count, height, width, 1, false),
            [image_count, height, width, channel_count @ (1 | 3)] => {
                (image_count, height, width, channel_count, false)
            }
            [image_count, channel_count @ (1 | 3), height, width] => {
                (image_count, height, width, channel_count, true)
            }
            _ => bail!(
                "{name} has the shape {axis_lengths:?}; save it as (image, row, column), or with 1 or 3 channels as its \
                 second or last axis"
            ),
        };
        let value_count =
            axis_lengths.iter().fold(1usize, |value_count, &length| value_count.saturating_mul(length));
        ensure!(value_count as u64 <= MAX_DATASET_BYTES, "{name} exceeds the size limit of 4 GiB");
        ensure!(
            member.element_type.is_u8() || value_count <= MAX_NON_U8_VALUE_COUNT,
            "{name} exceeds the limit of {MAX_NON_U8_VALUE_COUNT} values for element types other than uint8"
        );
        let shape = ImageShape { height, width, channel_count };
        Ok(Self { member: member.clone(), name, image_count, shape, channels_first })
    }

    /// Returns whether the element type is floating-point.
    pub fn is_float(&self) -> bool {
        self.member.element_type.kind == ElementKind::Float
    }

    /// Returns whether the axes could also be (row, column, image), the MATLAB convention.
    pub fn may_have_image_axis_last(&self) -> bool {
        matches!(self.member.shape[..], [first, second, third] if first == second && second != third)
    }

    /// Reads the values, converts them to channels-last order and checks their range.
    pub fn read_pixels(&self, numpy_file: &mut NumpyFile) -> Result<PixelValues> {
        let (name, ArrayInfo { name: key, element_type, .. }) = (&self.name, &self.member);
        let bytes = if element_type.is_u8() {
            self.to_channels_last(numpy_file.read_bytes(key)?)
        } else {
            let values = self.to_channels_last(numpy_file.read_numbers(key)?);
            ensure!(
                values.iter().all(|value| value.is_finite()),
                "{name} contains NaN or infinity; replace them with finite pixel values"
            );
            let extend_range = |(min, max): (f64, f64), &value| (min.min(value), max.max(value));
            let (min, max) = values.iter().fold((f64::MAX, f64::MIN), extend_range);
            if self.is_float() {
                return Ok(PixelValues::Floats(values, PixelRange::infer_from_bounds(name, min, max)?));
            }
            ensure!(
                min >= 0.0 && max <= 255.0,
                "{name} contains integers from {min} to {max}; rescale them to 0 to 255, or to floats from 0 to 1"
            );
            let multiplier = if element_type.kind == ElementKind::Bool { u8::MAX } else { 1 };
            values.iter().map(|&value| (value as u8).saturating_mul(multiplier)).collect()
        };
        ensure!(
            bytes.iter().max() != Some(&1),
            "{name} contains only the integers 0 and 1, which are both black; multiply it by 255, or save it as bool"
        );
        Ok(PixelValues::Bytes(bytes))
    }

    fn to_channels_last<T: Copy>(&self, mut values: Vec<T>) -> Vec<T> {
        let ImageShape { height, width, channel_count } = self.shape;
        if self.channels_first {
            for image in values.chunks_mut(self.shape.value_count()) {
                let planes = image.to_vec();
                for (index, value) in image.iter_mut().enumerate() {
                    *value = planes[index % channel_count * height * width + index / channel_count];
                }
            }
        }
        values
    }
}

impl PixelRange {
    fn infer_from_bounds(name: &str, min: f64, max: f64) -> Result<Self> {
        let (is_signed, is_within_unit_range) =
            (min < -RANGE_TOLERANCE, min.abs().max(max) <= 1.0 + RANGE_TOLERANCE);
        match (is_signed, is_within_unit_range) {
            (false, true) => Ok(Self::Unit),
            // A small negative minimum is more likely filter undershoot of [0, 1].
            (true, true) if -min >= max / 10.0 => Ok(Self::Signed),
            (false, false)
                if (BYTE_RANGE_DETECTION_THRESHOLD..=255.0 * (1.0 + RANGE_TOLERANCE)).contains(&max) =>
            {
                Ok(Self::Bytes)
            }
            _ => bail!(
                "{name} contains floats from {} to {}, which matches no known pixel range; rescale or clip \
                 them to 0 to 1",
                min as f32,
                max as f32
            ),
        }
    }

    /// Maps `value` from this range to [-1, 1].
    pub fn normalize(self, value: f64) -> f32 {
        let normalized = match self {
            Self::Unit => (2.0 * value - 1.0) as f32,
            Self::Signed => value as f32,
            Self::Bytes => ImagesView::normalize_pixel(value as f32),
        };
        normalized.clamp(-1.0, 1.0)
    }

    /// Returns the range as text for messages.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Unit => "0 to 1",
            Self::Signed => "-1 to 1",
            Self::Bytes => "0 to 255",
        }
    }
}
