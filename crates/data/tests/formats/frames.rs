//! EXIF orientation, and files with more than one frame.

use std::fs;
use std::io::Cursor;

use image::codecs::gif::GifEncoder;
use image::codecs::png::PngEncoder;
use image::{ExtendedColorType, Frame, ImageEncoder, Rgba, RgbaImage};
use mcctl_data::{SubsetOptions, read_dataset, read_stimuli};
use mcctl_spec::ImageShape;
use tempfile::tempdir;
use tiff::encoder::TiffEncoder;
use tiff::encoder::colortype::Gray8;
use tiff::tags::Tag;

const SHAPE: ImageShape = ImageShape { height: 2, width: 3, channel_count: 1 };
const UPRIGHT_PIXELS: [u8; 6] = [1, 2, 3, 4, 5, 6];

/// Reads a file both as a data set image and as a stimulus, and asserts that the results are equal.
fn read_pixels(name: &str, bytes: &[u8]) -> Result<Vec<u8>, String> {
    let directory = tempdir().unwrap();
    for class in ["a", "b"] {
        fs::create_dir(directory.path().join(class)).unwrap();
        fs::write(directory.path().join(class).join(name), bytes).unwrap();
    }
    let dataset = read_dataset(directory.path(), SubsetOptions::default()).map(|dataset| dataset.images);
    let stimuli = read_stimuli(&directory.path().join("a"), None, false, SHAPE);
    assert_eq!(dataset.is_ok(), stimuli.is_ok(), "{name}: {dataset:?} {stimuli:?}");
    let images = dataset.map_err(|error| format!("{error:#}"))?;
    assert_eq!(
        (images.shape, Some(images.get_image(0))),
        (SHAPE, stimuli.unwrap().images.get_image_bytes(0))
    );
    Ok(images.get_image(1).to_vec())
}

/// Encodes one page for each `NewSubfileType` in `subfile_types`.
fn encode_tiff(subfile_types: &[u32], description: &str) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    let mut encoder = TiffEncoder::new(&mut bytes).unwrap();
    for &subfile_type in subfile_types {
        let mut page = encoder.new_image::<Gray8>(3, 2).unwrap();
        page.encoder().write_tag(Tag::NewSubfileType, subfile_type).unwrap();
        page.encoder().write_tag(Tag::ImageDescription, description).unwrap();
        page.write_data(&UPRIGHT_PIXELS).unwrap();
    }
    bytes.into_inner()
}

#[test]
fn every_exif_orientation_decodes_to_the_upright_image() {
    let stored_pixels = [
        UPRIGHT_PIXELS,
        [3, 2, 1, 6, 5, 4],
        [6, 5, 4, 3, 2, 1],
        [4, 5, 6, 1, 2, 3],
        [1, 4, 2, 5, 3, 6],
        [3, 6, 2, 5, 1, 4],
        [6, 3, 5, 2, 4, 1],
        [4, 1, 5, 2, 6, 3],
    ];
    for (orientation, pixels) in (1u8..).zip(stored_pixels) {
        let (width, height) = if orientation < 5 { (3, 2) } else { (2, 3) };
        let mut png = Vec::new();
        let mut encoder = PngEncoder::new(&mut png);
        let exif = [&b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0"[..], &[orientation], &[0; 7]].concat();
        encoder.set_exif_metadata(exif).unwrap();
        encoder.write_image(&pixels, width, height, ExtendedColorType::L8).unwrap();
        assert_eq!(read_pixels("x.png", &png).unwrap(), UPRIGHT_PIXELS, "{orientation}");

        let mut tiff = Cursor::new(Vec::new());
        let mut encoder = TiffEncoder::new(&mut tiff).unwrap();
        let mut page = encoder.new_image::<Gray8>(width, height).unwrap();
        page.encoder().write_tag(Tag::Orientation, u16::from(orientation)).unwrap();
        page.write_data(&pixels).unwrap();
        assert_eq!(read_pixels("x.tif", tiff.get_ref()).unwrap(), UPRIGHT_PIXELS, "{orientation}");
    }
}

#[test]
fn multi_frame_files_are_rejected_and_single_frames_are_read() {
    let encode_gif = |frame_count| {
        let image = RgbaImage::from_fn(3, 2, |x, y| {
            let value = UPRIGHT_PIXELS[(3 * y + x) as usize];
            Rgba([value, value, value, 255])
        });
        let mut bytes = Vec::new();
        GifEncoder::new(&mut bytes).encode_frames(vec![Frame::new(image); frame_count]).unwrap();
        bytes
    };
    let pgm = [&b"P5 3 2 255\n"[..], &UPRIGHT_PIXELS].concat();
    for (name, single_frame, multi_frame) in [
        ("x.tif", encode_tiff(&[0], "scan"), encode_tiff(&[0, 0, 0], "scan")),
        ("thumbnail.tiff", encode_tiff(&[0, 1], "scan"), encode_tiff(&[2, 1, 2], "scan")),
        (
            "imagej.tif",
            encode_tiff(&[0], "ImageJ=1.54\nimages=1\n"),
            encode_tiff(&[0], "ImageJ=1.54\nimages=9\n"),
        ),
        (
            "tifffile.tif",
            encode_tiff(&[0], r#"{"shape": [2, 3]}"#),
            encode_tiff(&[0], r#"{"truncated": true}"#),
        ),
        ("x.gif", encode_gif(1), encode_gif(2)),
        ("x.pgm", pgm.clone(), pgm.repeat(2)),
    ] {
        assert_eq!(read_pixels(name, &single_frame).unwrap(), UPRIGHT_PIXELS, "{name}");
        let error_message = read_pixels(name, &multi_frame).unwrap_err();
        assert!(error_message.contains(&format!("{name} is a stack")), "{error_message}");
    }
}
