//! Reads stimulus sets and their parameters from image files or NumPy arrays.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use image::{Rgb, Rgb32FImage, RgbImage};
use mcctl_formats::numpy::NumpyFile;
use mcctl_spec::ImageShape;
use rayon::prelude::*;

use super::images::StimulusImages;
use super::parameters;
use super::set::{StimulusSet, generate_index_names};
use crate::image_formats::conform::{TargetShape, copy_channels};
use crate::image_formats::decode::decode_images;
use crate::image_formats::extensions::{SUPPORTED_FORMATS, check_formats, is_image_file};
use crate::image_formats::numpy::{ImageArray, PixelValues};
use crate::limits::check_stimulus_set_size;
use crate::source_files::{is_numpy_file, list_files};

const RESIZE_HINT: &str = "set `resize = true` in a `[stimuli.NAME]` table";

/// Reads `source`: a directory or archive of images, sorted by name, or a NumPy array. `table_path` is a CSV
/// file of their parameters. If `resize` is set, images are cropped and scaled to `shape`.
pub fn read_stimuli(
    source: &Path,
    table_path: Option<&Path>,
    resize: bool,
    shape: ImageShape,
) -> Result<StimulusSet> {
    let target_shape =
        TargetShape { shape, reference_name: "the network's input", resize, hint: RESIZE_HINT };
    let describe_error = || format!("cannot use {}", source.display());
    if is_numpy_file(source) {
        let images = read_array(source, target_shape).with_context(describe_error)?;
        let parameters = table_path
            .map(|table_path| parameters::read_parameters_by_row_order(table_path, images.image_count()))
            .transpose()?;
        let stimulus_names = generate_index_names(images.image_count());
        return Ok(StimulusSet { images, names: stimulus_names, parameters: parameters.unwrap_or_default() });
    }
    let files = list_files(source, is_image_file)?;
    ensure!(!files.is_empty(), "{} contains no {SUPPORTED_FORMATS} images", source.display());
    let files = Vec::from_iter(&files);
    check_formats(&files).with_context(describe_error)?;
    check_stimulus_set_size(files.len(), shape, 1).with_context(describe_error)?;
    let stimulus_names = Vec::from_iter(files.iter().map(|file| file.name.display().to_string()));
    let parameters = table_path
        .map(|table_path| parameters::read_parameters_by_file_name(table_path, &stimulus_names))
        .transpose()?
        .unwrap_or_default();
    let pixels = decode_images(&files, target_shape).with_context(describe_error)?;
    Ok(StimulusSet { images: StimulusImages::from_bytes(shape, pixels), names: stimulus_names, parameters })
}

fn read_array(path: &Path, target_shape: TargetShape) -> Result<StimulusImages> {
    let mut numpy_file = NumpyFile::open(path)?;
    let members = numpy_file.arrays();
    let image_array = match Vec::from_iter(
        members.iter().filter(|member| member.shape.len() > 2 || members.len() == 1),
    )[..]
    {
        [] => bail!("no array has the axes (image, row, column)"),
        [member] => ImageArray::new(member)?,
        [first, second, ..] => {
            bail!(
                "both `{}` and `{}` could be the stimulus array; save the intended array in a separate file",
                first.name,
                second.name
            )
        }
    };
    let (name, source_shape, shape) = (&image_array.name, image_array.shape, target_shape.shape);
    ensure!(
        (source_shape.width, source_shape.height) == (shape.width, shape.height)
            || !image_array.may_have_image_axis_last(),
        "{name} could have its images along its first axis or its last; save it as (image, row, column, channel)"
    );
    target_shape.check_size(&format!("each image of {name}"), source_shape.width, source_shape.height)?;
    check_stimulus_set_size(
        image_array.image_count,
        shape,
        if image_array.is_float() { size_of::<f32>() } else { 1 },
    )?;
    let target_shape = TargetShape { resize: target_shape.resize && source_shape != shape, ..target_shape };
    Ok(match image_array.read_pixels(&mut numpy_file)? {
        PixelValues::Bytes(bytes) => {
            let conform_image = |name: &str, image: &[u8]| {
                let rgb_image = RgbImage::from_fn(
                    source_shape.width as u32,
                    source_shape.height as u32,
                    create_rgb_accessor(image, source_shape),
                );
                Ok(target_shape.conform_image(name, rgb_image.into())?.into_rgb8().into_raw())
            };
            StimulusImages::from_bytes(shape, conform_images(&bytes, &image_array, shape, conform_image)?)
        }
        PixelValues::Floats(values, range) => {
            // The resampling filter clamps to [0, 1].
            let (gain, offset) = if target_shape.resize { (0.5, 0.5) } else { (1.0, 0.0) };
            let conform_image = |name: &str, image: &[f64]| {
                let image = Vec::from_iter(image.iter().map(|&value| range.normalize(value) * gain + offset));
                let rgb_image = Rgb32FImage::from_fn(
                    source_shape.width as u32,
                    source_shape.height as u32,
                    create_rgb_accessor(&image, source_shape),
                );
                let conformed_image = target_shape.conform_image(name, rgb_image.into())?.into_rgb32f();
                Ok(conformed_image.iter().map(|value| (value - offset) / gain).collect())
            };
            StimulusImages::from_floats(shape, &conform_images(&values, &image_array, shape, conform_image)?)
        }
    })
}

fn create_rgb_accessor<T: Copy>(image: &[T], shape: ImageShape) -> impl Fn(u32, u32) -> Rgb<T> {
    move |column, row| {
        let pixel_offset = (row as usize * shape.width + column as usize) * shape.channel_count;
        Rgb([0, 1, 2].map(|channel| image[pixel_offset + channel % shape.channel_count]))
    }
}

/// Converts every image in parallel. `conform_image` returns one image's RGB values at the size of `shape`.
fn conform_images<T: Sync, U: Copy + Default + Send>(
    values: &[T],
    image_array: &ImageArray,
    shape: ImageShape,
    conform_image: impl Fn(&str, &[T]) -> Result<Vec<U>> + Sync,
) -> Result<Vec<U>> {
    let mut conformed_pixels = vec![U::default(); image_array.image_count * shape.value_count()];
    let output_input_pairs = conformed_pixels
        .par_chunks_mut(shape.value_count())
        .zip(values.par_chunks(image_array.shape.value_count()));
    let first_error = output_input_pairs.enumerate().find_map_first(|(index, (output_pixels, image))| {
        let rgb_result = conform_image(&format!("image {index} of {}", image_array.name), image);
        rgb_result.map(|rgb_values| copy_channels(&rgb_values, shape, output_pixels)).err()
    });
    first_error.map_or(Ok(conformed_pixels), Err)
}
