//! Detects multi-frame image files, of which the decoders would return only the first frame.

use std::io::Cursor;

use anyhow::Result;
use image::codecs::gif::GifDecoder;
use image::codecs::png::PngDecoder;
use image::codecs::pnm::PnmDecoder;
use image::codecs::webp::WebPDecoder;
use image::{AnimationDecoder, DynamicImage, ImageFormat};
use serde_json::Value;
use tiff::decoder::Decoder;
use tiff::tags::Tag;

/// The bit of `NewSubfileType` that marks a thumbnail or a pyramid level.
const REDUCED_RESOLUTION_FLAG: u32 = 1;

/// Returns whether the image file in `bytes` is a stack or an animation. Thumbnails are not counted.
pub fn has_multiple_frames(bytes: &[u8], format: Option<ImageFormat>) -> Result<bool> {
    let mut reader = Cursor::new(bytes);
    Ok(match format {
        Some(ImageFormat::Tiff) => is_tiff_stack(Decoder::new(reader)?)?,
        Some(ImageFormat::Gif) => has_second_frame(GifDecoder::new(reader)?),
        Some(ImageFormat::Png) => {
            let decoder = PngDecoder::new(reader)?;
            decoder.is_apng()? && has_second_frame(decoder.apng()?)
        }
        Some(ImageFormat::WebP) => {
            let decoder = WebPDecoder::new(reader)?;
            decoder.has_animation() && has_second_frame(decoder)
        }
        // Netpbm concatenates images, each with a header such as `P5`.
        Some(ImageFormat::Pnm) => {
            DynamicImage::from_decoder(PnmDecoder::new(&mut reader)?)?;
            let remainder = bytes.get(reader.position() as usize..).unwrap_or_default();
            matches!(remainder.trim_ascii_start(), [b'P', b'1'..=b'7', ..])
        }
        _ => false,
    })
}

fn has_second_frame<'a>(decoder: impl AnimationDecoder<'a>) -> bool {
    decoder.into_frames().nth(1).is_some()
}

fn is_tiff_stack(mut decoder: Decoder<Cursor<&[u8]>>) -> Result<bool> {
    // ImageJ and tifffile may write a single IFD for a stack and record the frame count only in this tag.
    let description = decoder.get_tag_ascii_string(Tag::ImageDescription).unwrap_or_default();
    let image_count = description.lines().find_map(|line| line.strip_prefix("images=")?.parse::<u64>().ok());
    let is_truncated =
        serde_json::from_str::<Value>(&description).is_ok_and(|metadata| metadata["truncated"] == true);
    if is_truncated || description.starts_with("ImageJ=") && image_count > Some(1) {
        return Ok(true);
    }
    while decoder.more_images() {
        decoder.next_image()?;
        if decoder.find_tag_unsigned::<u32>(Tag::NewSubfileType)?.unwrap_or(0) & REDUCED_RESOLUTION_FLAG == 0
        {
            return Ok(true);
        }
    }
    Ok(false)
}
