//! Decodes image files to 8-bit pixels.

use std::io::Cursor;

use anyhow::{Context, Result, anyhow, ensure};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader};
use rayon::prelude::*;

use super::conform::{TargetShape, copy_channels, has_equal_channels};
use super::extensions::SUPPORTED_FORMATS;
use super::frames::has_multiple_frames;
use crate::limits::{check_side_lengths, check_total_bytes};
use crate::source_files::SourceFile;

const MAX_MEGAPIXELS: u64 = 128;

/// Returns whether a file is grayscale. BMP, GIF and WebP always decode to RGB, so their pixels are compared.
pub fn is_grayscale_file(file: &SourceFile) -> bool {
    use ImageFormat::{Bmp, Gif, WebP};
    decode_image(file).is_ok_and(|image| match ImageFormat::from_path(&file.name) {
        Ok(Bmp | Gif | WebP) => has_equal_channels(&image),
        _ => !image.color().has_color(),
    })
}

/// Returns the image with its EXIF orientation applied. Reads only the header until `check_size` has accepted
/// the oriented width and height.
fn load_image(
    file: &SourceFile,
    check_size: impl FnOnce(usize, usize) -> Result<()>,
) -> Result<DynamicImage> {
    use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
    let (bytes, name) = (file.read_bytes()?, file.name.display());
    let reader = ImageReader::new(Cursor::new(&bytes[..])).with_guessed_format()?;
    let format = reader.format();
    ensure!(
        format != Some(ImageFormat::Jpeg) || has_jpeg_end_marker(&bytes),
        "{name} is truncated; copy or save it again"
    );
    let describe_error = |error: ImageError| {
        let message = match error {
            ImageError::Unsupported(_) => {
                format!("{name} uses an unsupported image encoding; save it as an 8-bit PNG")
            }
            _ => format!("{name} is not a valid {SUPPORTED_FORMATS} image; save it again"),
        };
        anyhow!(error).context(message)
    };
    let mut decoder = reader.into_decoder().map_err(describe_error)?;
    let (width, height) = decoder.dimensions();
    let pixel_count = u64::from(width) * u64::from(height);
    ensure!(
        (1..=MAX_MEGAPIXELS * 1_000_000).contains(&pixel_count),
        "{name} is {width}x{height}, but an image must have from 1 to {MAX_MEGAPIXELS} million pixels"
    );
    let orientation = decoder.orientation().map_err(describe_error)?;
    match orientation {
        Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH => check_size(height as usize, width as usize)?,
        _ => check_size(width as usize, height as usize)?,
    }
    let mut image = DynamicImage::from_decoder(decoder).map_err(describe_error)?;
    ensure!(
        !has_multiple_frames(&bytes, format)
            .with_context(|| format!("cannot count the frames of {name}; save each frame as an 8-bit PNG"))?,
        "{name} is a stack or an animation with more than one frame; save each frame as a separate file, or \
         all frames as a NumPy array with the axes (image, row, column)"
    );
    image.apply_orientation(orientation);
    Ok(image)
}

/// Returns whether the end-of-image marker 0xFFD9 is present. The decoder would fill a truncated JPEG with
/// gray.
fn has_jpeg_end_marker(mut jpeg: &[u8]) -> bool {
    // Skip the metadata segments, because an embedded thumbnail has its own end-of-image marker.
    jpeg = jpeg.get(2..).unwrap_or_default();
    while let [0xFF, 0xE0..=0xEF, high, low, ..] = *jpeg {
        jpeg = jpeg.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    jpeg.windows(2).rev().any(|marker| marker == [0xFF, 0xD9])
}

/// Decodes one data set image, checking its size with [`check_side_lengths`].
pub fn decode_image(file: &SourceFile) -> Result<DynamicImage> {
    let check_size = |width, height| check_side_lengths(&file.name.display().to_string(), width, height);
    load_image(file, check_size)
}

/// Decodes `files` in parallel and returns their pixels with layout `[image, row, column, channel]`.
pub fn decode_images(files: &[&SourceFile], target_shape: TargetShape) -> Result<Vec<u8>> {
    check_total_bytes(files.len(), target_shape.shape, 1)?;
    let mut pixels = vec![0; files.len() * target_shape.shape.value_count()];
    let buffer_file_pairs = pixels.par_chunks_mut(target_shape.shape.value_count()).zip(files);
    buffer_file_pairs
        .find_map_first(|(pixels, file)| decode_image_into(file, target_shape, pixels).err())
        .map_or(Ok(pixels), Err)
}

fn decode_image_into(file: &SourceFile, target_shape: TargetShape, pixels: &mut [u8]) -> Result<()> {
    let name = file.name.display().to_string();
    let image = load_image(file, |width, height| target_shape.check_size(&name, width, height))?;
    check_opaque_8_bit(&name, &image)?;
    copy_channels(&target_shape.conform_image(&name, image)?.into_rgb8(), target_shape.shape, pixels);
    Ok(())
}

fn check_opaque_8_bit(name: &str, image: &DynamicImage) -> Result<()> {
    let color_type = image.color();
    let bit_depth = color_type.bits_per_pixel() / u16::from(color_type.channel_count());
    // A 16-bit image converts losslessly only if it was widened from 8 bits.
    let was_widened = || bit_depth == 16 && image.to_rgb16().iter().all(|value| value % 257 == 0);
    ensure!(
        bit_depth == 8 || was_widened(),
        "{name} has {bit_depth} bits per channel, but only 8 are supported; rescale the images \
         and save them as 8-bit"
    );
    ensure!(
        !color_type.has_alpha() || image.to_rgba8().pixels().all(|pixel| pixel[3] == u8::MAX),
        "{name} has transparent pixels; save it with an opaque background"
    );
    Ok(())
}
