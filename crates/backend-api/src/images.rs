//! A borrowed view of labeled images.

use bytes::Bytes;
use mcctl_model::ImageShape;
use ndarray::Array4;

/// 8-bit images of one shape, with one class index per image.
#[derive(Clone, Copy, Debug)]
pub struct ImagesView<'a> {
    pub shape: ImageShape,
    /// Layout `[image, row, column, channel]`.
    pub pixels: &'a Bytes,
    pub labels: &'a [u32],
}

impl<'a> ImagesView<'a> {
    /// Returns the pixels of image `index`, with layout `[row, column, channel]`.
    pub fn get_image(self, index: usize) -> &'a [u8] {
        &self.pixels[index * self.shape.value_count()..][..self.shape.value_count()]
    }

    /// Maps a pixel value from [0, 255] to [-1, 1].
    #[inline]
    pub fn normalize_pixel(pixel: f32) -> f32 {
        pixel / 127.5 - 1.0
    }

    /// Returns the images at `indices`, normalized to [-1, 1], with shape `[image, row, column, channel]`.
    pub fn gather_normalized_images(self, indices: &[usize]) -> Array4<f32> {
        let ImageShape { height, width, channel_count } = self.shape;
        let mut normalized = Array4::zeros((indices.len(), height, width, channel_count));
        let pixels = indices.iter().flat_map(|&index| self.get_image(index));
        normalized
            .iter_mut()
            .zip(pixels)
            .for_each(|(value, &pixel)| *value = Self::normalize_pixel(pixel.into()));
        normalized
    }
}
