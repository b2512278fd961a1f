//! Labeled images and their safetensors serialization.
use anyhow::{Result, ensure};
use bytes::Bytes;
use mcctl_backend_api::ImagesView;
use mcctl_spec::{Augmentation, DataSummary, Digest, ImageShape};
use rayon::prelude::*;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

/// Labeled images of one shape: the predefined training images, then the predefined test images.
#[derive(Clone, Debug, PartialEq)]
pub struct LabeledImages {
    pub shape: ImageShape,
    /// Layout `[image, row, column, channel]`.
    pub pixels: Bytes,
    /// One class index per image.
    pub labels: Vec<u32>,
    pub test_image_count: usize,
}

/// Labeled images with their class names and import metadata.
#[derive(Clone, Debug, PartialEq)]
pub struct Dataset {
    pub images: LabeledImages,
    /// The class names, indexed by label.
    pub class_names: Vec<String>,
    /// Messages for the user about how the files were interpreted.
    pub notes: Vec<String>,
    /// The default of `train.augment`: the paper's augmentation only if it is known to preserve the labels.
    pub augmentation: Augmentation,
}

impl LabeledImages {
    /// Returns the total number of images.
    pub fn image_count(&self) -> usize {
        self.labels.len()
    }

    /// Returns the number of predefined training images.
    pub fn train_image_count(&self) -> usize {
        self.image_count() - self.test_image_count
    }

    /// Returns the pixels of image `index`, with layout `[row, column, channel]`.
    pub fn get_image(&self, index: usize) -> &[u8] {
        self.view().get_image(index)
    }

    /// Returns the hash of each image's pixels.
    pub(crate) fn hash_images(&self) -> Vec<Digest> {
        self.pixels.par_chunks(self.shape.value_count()).map(Digest::hash_bytes).collect()
    }

    /// Returns a borrowed view of the images, the input type of the back end API.
    pub fn view(&self) -> ImagesView<'_> {
        ImagesView { shape: self.shape, pixels: &self.pixels, labels: &self.labels }
    }

    /// Serializes to safetensors. File and class names are excluded, so the hash identifies the data alone.
    pub fn encode(&self) -> Result<Vec<u8>> {
        let ImageShape { height, width, channel_count } = self.shape;
        let image_count = self.image_count();
        let is_test: Vec<u8> =
            (0..image_count).map(|index| (index >= self.train_image_count()).into()).collect();
        let tensors = [
            (
                "images",
                TensorView::new(Dtype::U8, vec![image_count, height, width, channel_count], &self.pixels)?,
            ),
            ("labels", TensorView::new(Dtype::U32, vec![image_count], bytemuck::cast_slice(&self.labels))?),
            ("is_test", TensorView::new(Dtype::U8, vec![image_count], &is_test)?),
        ];
        Ok(safetensors::serialize(tensors, None)?)
    }

    /// The inverse of [`Self::encode`]. The pixels are a zero-copy slice of `blob`.
    pub fn decode(blob: &Bytes) -> Result<Self> {
        let tensors = SafeTensors::deserialize(blob)?;
        let images = tensors.tensor("images")?;
        let [image_count, height, width, channel_count] = images.shape().try_into()?;
        let labels: Vec<u32> = bytemuck::pod_collect_to_vec(tensors.tensor("labels")?.data());
        ensure!(
            labels.len() == image_count,
            "the stored data set has {image_count} images, but {} labels",
            labels.len()
        );
        Ok(Self {
            shape: ImageShape { height, width, channel_count },
            pixels: blob.slice_ref(images.data()),
            labels,
            test_image_count: tensors.tensor("is_test")?.data().iter().filter(|&&flag| flag == 1).count(),
        })
    }
}

impl Dataset {
    /// Returns the metadata that a plan stores. `source` is the value of `data.source`, and `digest` the hash
    /// of the encoded images.
    pub fn to_summary(&self, source: String, digest: Digest) -> DataSummary {
        let LabeledImages { shape, test_image_count, .. } = self.images;
        DataSummary {
            source,
            digest,
            shape,
            class_names: self.class_names.clone(),
            image_count: self.images.image_count(),
            test_image_count,
        }
    }
}
