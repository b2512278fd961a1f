//! Stimuli from image files and arrays, and their parameter tables.

use image::ImageEncoder;
use mcctl_data::StimulusSet;
use serde_json::{Value, json};

use super::arrays::{create_marked_array, encode_npy};
use super::*;

const GRAYSCALE_SHAPE: ImageShape = ImageShape { channel_count: 1, ..SHAPE };

fn read_stimulus_set(
    source: &Path,
    table_csv: Option<&str>,
    resize: bool,
    shape: ImageShape,
) -> Result<StimulusSet, String> {
    let table_file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&table_file, table_csv.unwrap_or_default()).unwrap();
    read_stimuli(source, table_csv.map(|_| table_file.path()), resize, shape)
        .map_err(|error| format!("{error:#}"))
}

fn read_parameters(file_names: &[&str], table_csv: &str) -> Result<Value, String> {
    let directory = tempdir().unwrap();
    file_names.iter().for_each(|name| save_image(directory.path(), name, create_marked_image()));
    Ok(Value::from_iter(read_stimulus_set(directory.path(), Some(table_csv), false, SHAPE)?.parameters))
}

#[test]
fn directory_is_stored_as_unlabeled_images() {
    let directory = tempdir().unwrap();
    save_image(directory.path(), "b.png", create_marked_image());
    save_image(directory.path(), "a/z.png", RgbImage::new(32, 32));
    let pixels = [&[0; 3072], &create_marked_image().as_raw()[..]].concat().into();
    let expected_blob =
        LabeledImages { shape: SHAPE, pixels, labels: vec![0, 0], test_image_count: 0 }.encode().unwrap();
    for resize in [false, true] {
        let stimulus_set = read_stimulus_set(directory.path(), None, resize, SHAPE).unwrap();
        assert_eq!(stimulus_set.names, ["a/z.png", "b.png"]);
        assert_eq!(stimulus_set.images.encode().unwrap(), expected_blob);
    }
    assert_eq!(
        StimulusImages::decode(&expected_blob.into()).unwrap().get_image_bytes(1).unwrap(),
        create_marked_image().as_raw()
    );
    assert!(
        read_stimulus_set(directory.path(), None, false, GRAYSCALE_SHAPE)
            .unwrap_err()
            .contains("b.png is in color")
    );
}

/// Returns a blue image with a central red square whose top right quarter is green.
fn create_wide_image() -> RgbImage {
    RgbImage::from_fn(1280, 256, |x, y| match (x, y) {
        (640..768, ..128) => Rgb([0, 255, 0]),
        (512..768, _) => Rgb([255, 0, 0]),
        _ => Rgb([0, 0, 255]),
    })
}

#[test]
fn resizing_crops_filters_and_converts_to_grayscale() {
    let directory = tempdir().unwrap();
    save_image(directory.path(), "a.png", create_wide_image());
    save_image(
        directory.path(),
        "b.png",
        image::GrayImage::from_fn(128, 128, |x, _| [255 * (x % 2) as u8].into()),
    );
    let error = read_stimulus_set(directory.path(), None, false, SHAPE).unwrap_err();
    assert!(error.contains("a.png is 1280x256") && error.contains("`resize = true`"), "{error}");
    let normalized =
        read_stimulus_set(directory.path(), None, true, SHAPE).unwrap().images.gather_normalized(&[0, 1]);
    assert_eq!([0, 1, 2].map(|channel| normalized[[0, 3, 31, channel]]), [-1.0, 1.0, -1.0]);
    assert_eq!([0, 1, 2].map(|channel| normalized[[0, 3, 0, channel]]), [1.0, -1.0, -1.0]);
    assert!(normalized[[1, 16, 16, 0]].abs() < 0.01, "stripes above the Nyquist limit must average to gray");
    let grayscale_images = read_stimulus_set(directory.path(), None, true, GRAYSCALE_SHAPE).unwrap().images;
    assert_eq!([0, 31].map(|index| grayscale_images.get_image_bytes(0).unwrap()[index]), [54, 182]);
}

#[test]
fn exif_orientation_is_applied_with_and_without_resizing() {
    let mut jpeg = Vec::new();
    let mut encoder = image::codecs::jpeg::JpegEncoder::new(&mut jpeg);
    // Orientation 3 (rotated 180 degrees), then a thumbnail's end-of-image marker.
    encoder
        .set_exif_metadata(
            b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x03\0\0\0\0\0\0\0\xFF\xD9".to_vec(),
        )
        .unwrap();
    encoder.encode_image(&image::GrayImage::from_fn(32, 32, |_, y| [255 * u8::from(y < 16)].into())).unwrap();
    let directory = tempdir().unwrap();
    fs::write(directory.path().join("a.JPG"), &jpeg).unwrap();
    let read_top_left_pixel = |resize| {
        read_stimulus_set(directory.path(), None, resize, GRAYSCALE_SHAPE)
            .map(|stimulus_set| stimulus_set.images.gather_normalized(&[0])[[0, 0, 0, 0]])
    };
    assert!(read_top_left_pixel(false).unwrap() < -0.9 && read_top_left_pixel(true).unwrap() < -0.9);
    fs::write(directory.path().join("a.JPG"), &jpeg[..jpeg.len() - 9]).unwrap();
    assert!(read_top_left_pixel(true).unwrap_err().contains("a.JPG is truncated"));
}

#[test]
fn float_arrays_are_not_quantized() {
    let directory = tempdir().unwrap();
    let path = directory.path().join("a.npy");
    let low_contrast_images = create_marked_array(2) * 0.002 - 0.001;
    fs::write(&path, encode_npy(">f8", &low_contrast_images.clone().permuted_axes([0, 3, 1, 2]))).unwrap();
    let stimulus_set = read_stimulus_set(&path, Some(",angle\n0,30\n1,\n"), false, SHAPE).unwrap();
    assert_eq!(
        stimulus_set.images.gather_normalized(&[0, 1]),
        low_contrast_images.mapv(|value| value as f32)
    );
    assert_eq!(Value::from_iter(stimulus_set.parameters), json!({"angle": [30.0, null]}));
    let downscaled_images =
        read_stimulus_set(&path, None, true, ImageShape { height: 8, width: 8, channel_count: 1 })
            .unwrap()
            .images;
    assert!(
        (downscaled_images.gather_normalized(&[1])[[0, 7, 0, 0]] - 0.001 * (2.0 * 0.2126 - 1.0)).abs() < 1e-6
    );
    assert!(read_stimulus_set(&path, Some("angle\n30\n"), false, SHAPE).unwrap_err().contains("1 data rows"));
    assert!(
        read_stimulus_set(&path, None, false, GRAYSCALE_SHAPE)
            .unwrap_err()
            .contains("image 0 of the array is in color")
    );

    fs::write(&path, encode_npy("|u1", &(create_marked_array(1) * 255.0))).unwrap();
    assert_eq!(
        read_stimulus_set(&path, None, false, SHAPE).unwrap().images.get_image_bytes(0).unwrap(),
        create_marked_image().as_raw()
    );
    fs::write(&path, encode_npy("|u1", &ndarray::Array3::zeros((32, 32, 5)))).unwrap();
    assert!(read_stimulus_set(&path, None, true, SHAPE).unwrap_err().contains("first axis or its last"));
}

#[test]
fn table_rows_are_matched_to_files() {
    let cases: [([&str; 2], &str); 8] = [
        (["e\u{301}.png", "f.png"], "file,angle\nf,2\n\u{e9},1.5\n"),
        (["a.png", "b.png"], "file,angle\nb.png,2\na.png,1.5\n"),
        (["a.PNG", "b.png"], "angle;Picture shown\n2;B\n1,5;a.png\n"),
        (["set/a.png", "set/b.png"], ",path,angle\n0,C:\\lab\\b.png,2\n1,./set/a,1.5\n"),
        (["x/1.png", "y/1.png"], "file,angle\ny/1,2\n/lab/x/1.png,1.5\n"),
        (["x/1.png", "y/2.png"], "angle,image\n2,2\n1.5,1\n"),
        (["A.png", "a.png"], "file,angle\na,2\nA,1.5\n"),
        (["a.1.png", "a.2.png"], "file,angle\na.2,2\na.1,1.5\n"),
    ];
    for (file_names, table_csv) in cases {
        assert_eq!(read_parameters(&file_names, table_csv), Ok(json!({"angle": [1.5, 2.0]})), "{table_csv}");
    }
    let error = read_parameters(&["a.png", "b.png", "c.png"], "file,angle\na,0\nb,4S\nc,90\n").unwrap_err();
    assert!(error.contains("line 3, column `angle`: `4S` is not a number"), "{error}");
    let actual =
        read_parameters(&["a.png", "b.png", "c.png"], "file,mask,size\na,none,NA\nb,7,1\nc,noise,\n");
    assert_eq!(actual, Ok(json!({"mask": ["none", "7", "noise"], "size": [null, 1.0, null]})));
}

#[test]
fn every_table_mismatch_is_reported() {
    let cases = [
        (
            "file,angle\nz/1.png,0\n1,0\nx/1,0\nx/1.png,0\n",
            "line 2 names `z/1.png`, which matches no file; line 3 names `1`, which could be x/1.png \
             or y/1.png; lines 4 and 5 both name x/1.png; y/1.png has no row",
        ),
        ("size,angle\n1,0\n1,0\n", "no column contains image file names"),
        ("file,a,a\nx/1,0,0\ny/1,0,0\n", "two columns are named `a`"),
        ("file,,a\nx/1,0,0\ny/1,0,0\n", "the column has no name"),
        ("file,a\nx/1,0\ny/1,inf\n", "line 3, column `a`: `inf` is infinite"),
    ];
    for (table_csv, expected_message) in cases {
        let error = read_parameters(&["x/1.png", "y/1.png"], table_csv).unwrap_err();
        assert!(error.contains(expected_message), "{error}");
    }
}
