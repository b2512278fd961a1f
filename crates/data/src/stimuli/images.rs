//! Stimulus images and their safetensors serialization.

use anyhow::Result;
use bytes::Bytes;
use mcctl_spec::ImageShape;
use ndarray::Array4;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::dataset::LabeledImages;

/// Stimuli of one shape: either 8-bit, stored as [`LabeledImages`], or `f32` normalized to [-1, 1].
#[derive(Clone, Debug, PartialEq)]
pub struct StimulusImages(Storage);

#[derive(Clone, Debug, PartialEq)]
enum Storage {
    Bytes(LabeledImages),
    /// Layout `[image, row, column, channel]`. Stored as bytes, because a blob may be unaligned.
    Floats {
        shape: ImageShape,
        image_count: usize,
        values: Bytes,
    },
}

impl From<LabeledImages> for StimulusImages {
    fn from(images: LabeledImages) -> Self {
        Self(Storage::Bytes(images))
    }
}

impl StimulusImages {
    /// Creates stimuli from 8-bit `pixels` with layout `[image, row, column, channel]`.
    pub(crate) fn from_bytes(shape: ImageShape, pixels: Vec<u8>) -> Self {
        let labels = vec![0; pixels.len() / shape.value_count()];
        LabeledImages { shape, pixels: pixels.into(), labels, test_image_count: 0 }.into()
    }

    /// Creates stimuli from `values` in [-1, 1] with layout `[image, row, column, channel]`.
    pub(crate) fn from_floats(shape: ImageShape, values: &[f32]) -> Self {
        let image_count = values.len() / shape.value_count();
        Self(Storage::Floats {
            shape,
            image_count,
            values: Bytes::copy_from_slice(bytemuck::cast_slice(values)),
        })
    }

    /// The inverse of [`Self::encode`]; also accepts an encoded data set. The pixels are a zero-copy slice of
    /// `blob`.
    pub fn decode(blob: &Bytes) -> Result<Self> {
        let images = SafeTensors::deserialize(blob)?.tensor("images")?;
        if images.dtype() != Dtype::F32 {
            return Ok(LabeledImages::decode(blob)?.into());
        }
        let [image_count, height, width, channel_count] = images.shape().try_into()?;
        let shape = ImageShape { height, width, channel_count };
        Ok(Self(Storage::Floats { shape, image_count, values: blob.slice_ref(images.data()) }))
    }

    /// Serializes to safetensors.
    pub fn encode(&self) -> Result<Vec<u8>> {
        match &self.0 {
            Storage::Bytes(images) => images.encode(),
            Storage::Floats { shape, image_count, values } => {
                let tensor_shape = vec![*image_count, shape.height, shape.width, shape.channel_count];
                Ok(safetensors::serialize(
                    [("images", TensorView::new(Dtype::F32, tensor_shape, values)?)],
                    None,
                )?)
            }
        }
    }

    /// Returns the shape of each stimulus.
    pub fn shape(&self) -> ImageShape {
        match &self.0 {
            Storage::Bytes(LabeledImages { shape, .. }) | Storage::Floats { shape, .. } => *shape,
        }
    }

    /// Returns the number of stimuli.
    pub fn image_count(&self) -> usize {
        match &self.0 {
            Storage::Bytes(images) => images.image_count(),
            Storage::Floats { image_count, .. } => *image_count,
        }
    }

    /// Returns the stimuli at `indices`, normalized to [-1, 1], with shape `[image, row, column, channel]`.
    pub fn gather_normalized(&self, indices: &[usize]) -> Array4<f32> {
        match &self.0 {
            Storage::Bytes(images) => images.view().gather_normalized_images(indices),
            Storage::Floats { shape, values, .. } => {
                let (values, values_per_image) = (values.as_chunks().0, shape.value_count());
                let mut normalized_images =
                    Array4::zeros((indices.len(), shape.height, shape.width, shape.channel_count));
                let selected_value_bytes =
                    indices.iter().flat_map(|&index| &values[index * values_per_image..][..values_per_image]);
                normalized_images
                    .iter_mut()
                    .zip(selected_value_bytes)
                    .for_each(|(value, &bytes)| *value = f32::from_le_bytes(bytes));
                normalized_images
            }
        }
    }

    /// Returns the pixels of stimulus `index`, or `None` if the stimuli are floating-point.
    pub fn get_image_bytes(&self, index: usize) -> Option<&[u8]> {
        match &self.0 {
            Storage::Bytes(images) => Some(images.get_image(index)),
            Storage::Floats { .. } => None,
        }
    }
}
