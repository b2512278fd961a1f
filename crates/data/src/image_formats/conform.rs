//! Checks or converts decoded images to the required size and channel count.

use anyhow::{Result, ensure};
use image::DynamicImage;
use image::imageops::FilterType;
use mcctl_spec::ImageShape;

/// The required image shape, and how to handle images of another shape.
#[derive(Clone, Copy)]
pub struct TargetShape<'a> {
    pub shape: ImageShape,
    /// The name, in messages, of the file or input that defines `shape`.
    pub reference_name: &'a str,
    /// Whether to crop, scale and convert mismatched images instead of rejecting them.
    pub resize: bool,
    /// The suggested fix in a shape mismatch error.
    pub hint: &'a str,
}

impl TargetShape<'_> {
    /// Returns an error if `width` and `height` of the image `name` differ from `shape` and `resize` is false.
    pub fn check_size(&self, name: &str, width: usize, height: usize) -> Result<()> {
        let Self { shape, reference_name, hint, .. } = self;
        ensure!(
            self.resize || (width, height) == (shape.width, shape.height),
            "{name} is {width}x{height}, but {reference_name} is {}x{}; {hint}",
            shape.width,
            shape.height
        );
        Ok(())
    }

    /// Returns `image` with the target size, and with equal channels if the target is grayscale.
    pub fn conform_image(&self, name: &str, image: DynamicImage) -> Result<DynamicImage> {
        let Self { shape, reference_name, hint, resize } = *self;
        let image = if resize { crop_and_scale_image(image, shape) } else { image };
        if shape.channel_count == 3 || has_equal_channels(&image) {
            return Ok(image);
        }
        ensure!(resize, "{name} is in color, but {reference_name} is grayscale; {hint}");
        Ok(image.grayscale())
    }
}

/// Returns whether the red, green and blue values are equal in every pixel of `image`.
pub fn has_equal_channels(image: &DynamicImage) -> bool {
    !image.color().has_color()
        || image.to_rgb32f().pixels().all(|pixel| pixel[0] == pixel[1] && pixel[0] == pixel[2])
}

/// Copies `rgb_values` to `pixels`, or only the red channel if `shape` is grayscale.
pub fn copy_channels<T: Copy>(rgb_values: &[T], shape: ImageShape, pixels: &mut [T]) {
    for (pixel, rgb_pixel) in pixels.chunks_mut(shape.channel_count).zip(rgb_values.chunks(3)) {
        pixel.copy_from_slice(&rgb_pixel[..shape.channel_count]);
    }
}

/// Center-crops `image` to the aspect ratio of `shape`, then scales it to that size.
fn crop_and_scale_image(image: DynamicImage, shape: ImageShape) -> DynamicImage {
    let (width, height) = (image.width(), image.height());
    let aspect_ratio = shape.width as f64 / shape.height as f64;
    let clamp_length = |length: u32, max_length: f64| length.min(max_length.round() as u32).max(1);
    let (crop_width, crop_height) = (
        clamp_length(width, f64::from(height) * aspect_ratio),
        clamp_length(height, f64::from(width) / aspect_ratio),
    );
    let cropped_image =
        image.crop_imm((width - crop_width) / 2, (height - crop_height) / 2, crop_width, crop_height);
    drop(image);
    cropped_image.resize_exact(shape.width as u32, shape.height as u32, FilterType::Lanczos3)
}
