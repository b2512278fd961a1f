//! Integration tests of the data set and stimulus readers, and their shared fixtures.
mod arrays;
mod frames;
mod gratings;
mod layouts;
mod stimuli;

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;

use image::{DynamicImage, Rgb, RgbImage};
use mcctl_data::{
    Dataset, Download, LabeledImages, StimulusImages, SubsetOptions, generate_grating_dataset, read_dataset,
    read_stimuli,
};
use mcctl_spec::ImageShape;
use sha2::{Digest, Sha256};
use tempfile::tempdir;

const SHAPE: ImageShape = ImageShape { height: 32, width: 32, channel_count: 3 };

/// Returns a red image with one green marker pixel at row 3, column 20.
fn create_marked_image() -> RgbImage {
    RgbImage::from_fn(32, 32, |x, y| if (y, x) == (3, 20) { Rgb([0, 255, 0]) } else { Rgb([255, 0, 0]) })
}

fn assert_marker_pixel(images: &LabeledImages) {
    let normalized = images.view().gather_normalized_images(&[images.image_count() - 1]);
    assert_eq!([0, 1, 2].map(|channel| normalized[[0, 3, 20, channel]]), [-1.0, 1.0, -1.0]);
    assert_eq!([0, 1, 2].map(|channel| normalized[[0, 20, 3, channel]]), [1.0, -1.0, -1.0]);
    assert_eq!(images.get_image(0), create_marked_image().as_raw());
}

fn save_image(root: &Path, name: &str, image: impl Into<DynamicImage>) {
    fs::create_dir_all(root.join(name).parent().unwrap()).unwrap();
    image.into().save(root.join(name)).unwrap();
}

fn write_class_directories(root: &Path) {
    for name in ["train/cat/1.png", "train/ant/1.PNG", "train/ant/2.png", "test/cat/1.png"] {
        save_image(root, name, create_marked_image());
    }
}

fn write_cifar_batches(root: &Path) {
    let directory = root.join("cifar-10-batches-bin");
    fs::create_dir_all(&directory).unwrap();
    let planes =
        (0..3).flat_map(|channel| Vec::from_iter(create_marked_image().pixels().map(|pixel| pixel[channel])));
    let record: Vec<u8> = [7].into_iter().chain(planes).collect();
    (1..=5).for_each(|batch| {
        fs::write(directory.join(format!("data_batch_{batch}.bin")), record.repeat(2)).unwrap()
    });
    fs::write(directory.join("test_batch.bin"), record).unwrap();
}

fn create_tar(directory: &Path) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    archive.append_dir_all(".", directory).unwrap();
    archive.into_inner().unwrap()
}

fn compress_gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn write_zip(path: &Path, entries: impl Iterator<Item = (String, Vec<u8>)>) {
    let mut archive = zip::ZipWriter::new(fs::File::create(path).unwrap());
    for (name, bytes) in entries {
        archive.start_file(name, Default::default()).unwrap();
        archive.write_all(&bytes).unwrap();
    }
    archive.finish().unwrap();
}

fn get_read_error(path: &Path) -> String {
    format!("{:#}", read_dataset(path, SubsetOptions::default()).unwrap_err())
}

#[test]
fn marker_pixel_position_is_preserved_in_every_dataset_format() {
    for write_dataset in [write_class_directories, write_cifar_batches] {
        let (directory, archive_directory) = (tempdir().unwrap(), tempdir().unwrap());
        write_dataset(directory.path());
        let expected = read_dataset(directory.path(), SubsetOptions::default()).unwrap();
        assert_marker_pixel(&expected.images);
        assert_eq!(expected.images.test_image_count, 1);
        assert_eq!(
            LabeledImages::decode(&expected.images.encode().unwrap().into()).unwrap(),
            expected.images
        );
        let tar = create_tar(directory.path());
        let xz = liblzma::encode_all(&tar[..], 1).unwrap();
        for (name, bytes) in [("a.tar.gz", compress_gzip(&tar)), ("a.tar.xz", xz), ("a.tar", tar)] {
            let path = archive_directory.path().join(name);
            fs::write(&path, &bytes).unwrap();
            assert_eq!(read_dataset(&path, SubsetOptions::default()).unwrap(), expected, "{name}");
            fs::write(&path, &bytes[..bytes.len() / 2 + 1]).unwrap();
            assert!(get_read_error(&path).contains("truncated"), "{name}: {}", get_read_error(&path));
        }
    }
}

#[test]
fn classes_are_sorted_and_non_image_files_are_ignored() {
    let directory = tempdir().unwrap();
    write_class_directories(directory.path());
    for ignored_file in ["train/cat/.DS_Store", "train/cat/._1.png", "train/Thumbs.db", "README.md"] {
        fs::write(directory.path().join(ignored_file), "ignored").unwrap();
    }
    let dataset = read_dataset(directory.path(), SubsetOptions::default()).unwrap();
    let subset = SubsetOptions { limit: Some(dataset.images.image_count() - 1), seed: 3 };
    assert_eq!(read_dataset(directory.path(), subset).unwrap(), dataset.clone().select_subset(subset));
    assert_eq!(
        (dataset.class_names, dataset.images.labels),
        (vec!["ant".into(), "cat".into()], vec![0, 0, 1, 1])
    );
}

#[test]
fn stimuli_are_independent_of_color_type_and_format() {
    let directory = tempdir().unwrap();
    let image = DynamicImage::from(create_marked_image());
    save_image(directory.path(), "a.png", image.to_rgba8());
    save_image(directory.path(), "b.png", image.to_rgb16());
    let encoded_images = read_stimuli(directory.path(), None, false, SHAPE).unwrap().images.encode().unwrap();
    assert_marker_pixel(&LabeledImages::decode(&encoded_images.into()).unwrap());

    let quadrant_image =
        RgbImage::from_fn(32, 32, |x, y| if y < 16 && x >= 16 { Rgb([0, 255, 0]) } else { Rgb([255, 0, 0]) });
    save_image(directory.path(), "c.jpg", quadrant_image);
    let normalized_jpeg_pixels =
        read_stimuli(directory.path(), None, false, SHAPE).unwrap().images.gather_normalized(&[2]);
    assert!(
        normalized_jpeg_pixels[[0, 3, 20, 1]] > 0.9
            && normalized_jpeg_pixels[[0, 3, 20, 0]] < -0.9
            && normalized_jpeg_pixels[[0, 20, 3, 0]] > 0.9
    );
}

#[test]
fn grayscale_files_decode_to_a_grayscale_dataset() {
    let directory = tempdir().unwrap();
    for name in ["train/a/1.png", "train/b/1.png", "train/b/2.bmp", "train/b/3.pgm"] {
        save_image(directory.path(), name, image::GrayImage::from_fn(5, 4, |x, _| [x as u8].into()));
    }
    let images = read_dataset(directory.path(), SubsetOptions::default()).unwrap().images;
    assert_eq!(images.shape, ImageShape { height: 4, width: 5, channel_count: 1 });
    assert_eq!(images.get_image(1)[..6], [0, 1, 2, 3, 4, 0]);
}

#[test]
fn errors_include_the_invalid_file_name() {
    type CorruptFn = fn(&Path);
    let cases: [(CorruptFn, &str); 7] = [
        (|root| save_image(root, "train/cat/big.png", RgbImage::new(33, 32)), "train/cat/big.png is 33x32"),
        (
            |root| save_image(root, "train/cat/clear.png", image::RgbaImage::new(32, 32)),
            "clear.png has transparent",
        ),
        (
            |root| fs::write(root.join("test/cat/scan.tif"), "II*\0").unwrap(),
            "scan.tif is not a valid PNG, JPEG",
        ),
        (|root| save_image(root, "test/Cat/1.png", create_marked_image()), "\"Cat\" is in test/"),
        (
            |root| save_image(root, "train/loose.png", create_marked_image()),
            "loose.png is not in a class directory",
        ),
        (|root| write_class_directories(&root.join("copy")), "two data sets"),
        (
            |root| {
                save_image(root, "train/cat/half.jpg", create_marked_image());
                let bytes = fs::read(root.join("train/cat/half.jpg")).unwrap();
                fs::write(root.join("train/cat/half.jpg"), &bytes[..bytes.len() - 20]).unwrap();
            },
            "half.jpg is truncated",
        ),
    ];
    for (corrupt_dataset, expected_message) in cases {
        let directory = tempdir().unwrap();
        write_class_directories(directory.path());
        corrupt_dataset(directory.path());
        assert!(
            get_read_error(directory.path()).contains(expected_message),
            "{}",
            get_read_error(directory.path())
        );
    }
    let directory = tempdir().unwrap();
    write_cifar_batches(directory.path());
    fs::remove_file(directory.path().join("cifar-10-batches-bin/data_batch_3.bin")).unwrap();
    assert!(get_read_error(directory.path()).contains("data_batch_3.bin is missing"));
}

#[test]
fn unsupported_image_formats_are_rejected_not_skipped() {
    let directory = tempdir().unwrap();
    write_class_directories(directory.path());
    fs::write(directory.path().join("cover.heic"), "").unwrap();
    let notes = read_dataset(directory.path(), SubsetOptions::default()).unwrap().notes;
    assert_eq!(notes, ["Skipped cover.heic: not in a class directory"]);

    let class_directory = directory.path().join("train/cat");
    fs::write(class_directory.join("2.HEIC"), "").unwrap();
    // `3.dng` contains PNG data, so it would decode successfully, as the thumbnail in a camera raw file does.
    fs::copy(class_directory.join("1.png"), class_directory.join("3.dng")).unwrap();
    let expected_message =
        "2.HEIC is a HEIC image, which is not supported; replace it and 1 more with PNG or JPEG";
    assert!(
        get_read_error(directory.path()).ends_with(expected_message),
        "{}",
        get_read_error(directory.path())
    );
    fs::remove_file(class_directory.join("2.HEIC")).unwrap();
    let error = format!("{:#}", read_stimuli(&class_directory, None, false, SHAPE).unwrap_err());
    assert!(
        error.contains("3.dng is a camera raw image, which is not supported; replace it with"),
        "{error}"
    );
}

#[test]
fn download_is_verified_and_cached() {
    let (directory, cache_directory) = (tempdir().unwrap(), tempdir().unwrap());
    write_cifar_batches(directory.path());
    let archive = compress_gzip(&create_tar(directory.path()));
    let (archive_size, sha256) = (archive.len(), hex::encode(Sha256::digest(&archive)));
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/a.tar.gz", listener.local_addr().unwrap());
    let responses = [
        ("404 Not Found", vec![]),
        ("200 OK", archive[..9].to_vec()),
        ("200 OK", vec![0; archive_size]),
        ("200 OK", archive),
    ];
    let server_thread = std::thread::spawn(move || {
        for (status, body) in responses {
            let (mut socket, _) = listener.accept().unwrap();
            BufReader::new(&socket).lines().find(|line| line.as_ref().unwrap().is_empty());
            write!(socket, "HTTP/1.1 {status}\r\nContent-Length: {archive_size}\r\n\r\n").unwrap();
            socket.write_all(&body).unwrap();
        }
    });
    let download =
        Download { url: &url, file_name: "a.tar.gz", size_bytes: archive_size as u64, sha256: &sha256 };
    for expected_message in ["404", "cannot download", "SHA-256"] {
        let error = format!("{:#}", download.fetch_file(cache_directory.path(), |_| ()).unwrap_err());
        assert!(error.contains(expected_message), "{error}");
        assert_eq!(
            fs::read_dir(cache_directory.path()).unwrap().count(),
            0,
            "a failed download must leave no file in the cache"
        );
    }
    let mut reported_byte_count = 0;
    let path =
        download.fetch_file(cache_directory.path(), |byte_count| reported_byte_count = byte_count).unwrap();
    server_thread.join().unwrap();
    assert_eq!(reported_byte_count, archive_size as u64);
    assert_marker_pixel(
        &read_dataset(&download.find_cached_file(cache_directory.path()).unwrap(), SubsetOptions::default())
            .unwrap()
            .images,
    );
    fs::write(path, "corrupt").unwrap();
    assert_eq!(download.find_cached_file(cache_directory.path()), None);
}

#[test]
fn grating_dataset_hash_is_stable() {
    assert_eq!(
        mcctl_spec::Digest::hash_bytes(&generate_grating_dataset().images.encode().unwrap()).to_short_hex(),
        "90dac33fd602"
    );
}
