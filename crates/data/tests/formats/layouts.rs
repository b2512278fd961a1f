//! Class directory layouts, and IDX files.

use super::*;

fn read_dataset_with_layout(image_paths: &[&str]) -> Result<Dataset, String> {
    let directory = tempdir().unwrap();
    image_paths
        .iter()
        .for_each(|name| save_image(directory.path(), &format!("{name}.png"), create_marked_image()));
    read_dataset(directory.path(), SubsetOptions::default()).map_err(|error| format!("{error:#}"))
}

#[test]
fn splits_are_distinguished_from_classes() {
    let cases: [(&[&str], &str, &[u32], usize); 11] = [
        (&["b/1", "a/1", "a/deep/2"], "a b", &[0, 0, 1], 0),
        (&["pets/all/a/1", "pets/all/b/1"], "a b", &[0, 1], 0),
        (&["car/1", "train/1", "test_tube/1"], "car test_tube train", &[0, 1, 2], 0),
        (&["valid/1", "invalid/1"], "invalid valid", &[0, 1], 0),
        (&["Training/a/1", "Training/b/1", "Testing/a/1"], "a b", &[0, 1, 0], 1),
        (&["Training/car/1", "Training/train/1", "Test/train/1"], "car train", &[0, 1, 1], 1),
        (&["my_training_data/train_set/a/1", "my_training_data/train_set/b/1"], "a b", &[0, 1], 0),
        (&["train/a/1", "train/b/1", "val/a/1"], "a b", &[0, 1, 0], 1),
        (&["train/a/1", "train/b/1", "Validation/a/1", "test/b/1"], "a b", &[0, 1, 0, 1], 1),
        (
            &["seg_train/seg_train/a/1", "seg_train/seg_train/b/1", "seg_test/seg_test/a/1"],
            "a b",
            &[0, 1, 0],
            1,
        ),
        (&["test/a/1", "test/b/1"], "a b", &[0, 1], 0),
    ];
    for (image_paths, expected_classes, expected_labels, expected_test_image_count) in cases {
        let Dataset { images, class_names: actual_classes, .. } =
            read_dataset_with_layout(image_paths).unwrap();
        assert_eq!(
            (&actual_classes.join(" ")[..], &images.labels[..], images.test_image_count),
            (expected_classes, expected_labels, expected_test_image_count)
        );
    }
}

#[test]
fn ambiguous_layouts_are_rejected() {
    let cases: [(&[&str], &str); 9] = [
        (&["1", "2"], "no images in class directories"),
        (&["a/1", "a/2"], "only one class"),
        (&["train/1", "test/1"], "test/ is named like a split"),
        (&["a/1", "b/1", "val/1"], "val/ is named like a split"),
        (&["fit/a/1", "fit/b/1", "held/a/1", "held/b/1"], "fit/ and held/ could be splits or classes"),
        (&["a/train/1", "a/test/1", "b/train/1", "b/test/1"], "a/ and b/ could be splits or classes"),
        (&["train/a/1", "train/b/1", "extra/a/1"], "extra/ contains class directories"),
        (
            &["train/a/1", "train/b/1", "train_masks/a/1"],
            "train/ and train_masks/ are names for the same split",
        ),
        (&["train/a/1", "train/b/1", "val/c/1"], "\"c\" is in val/"),
    ];
    for (image_paths, expected_message) in cases {
        let error = read_dataset_with_layout(image_paths).unwrap_err();
        assert!(error.contains(expected_message), "{error}");
    }
}

#[test]
fn merged_splits_and_skipped_files_are_reported() {
    let notes =
        read_dataset_with_layout(&["train/a/1", "train/b/1", "val/a/1", "test/a/1", "docs/plot", "preview"])
            .unwrap()
            .notes;
    let skipped_note = "Skipped docs/plot.png and 1 more: not in a class directory";
    assert_eq!(notes, ["The images of val/ are merged into train/", skipped_note]);
}

#[test]
fn marker_pixel_position_is_preserved_in_every_image_format() {
    for extension in ["png", "BMP", "tif", "TIFF", "gif", "webp", "ppm"] {
        let directory = tempdir().unwrap();
        let image_paths = ["a", "b"].map(|class| format!("{class}/1.{extension}"));
        image_paths.iter().for_each(|name| save_image(directory.path(), name, create_marked_image()));
        let dataset = read_dataset(directory.path(), SubsetOptions::default()).unwrap();
        assert_marker_pixel(&dataset.images);

        let bytes = fs::read(directory.path().join(&image_paths[0])).unwrap();
        let entries =
            image_paths.iter().map(|name| (format!("pets\\{}", name.replace('/', "\\")), bytes.clone()));
        let ignored_files =
            ["__MACOSX/pets/a/1.png", "pets/a/._1.png", "pets/a/desktop.ini", "pets/a/folder.ico"];
        let zip_path = directory.path().join("pets.ZIP");
        write_zip(&zip_path, entries.chain(ignored_files.map(|name| (name.into(), vec![0]))));
        assert_eq!(read_dataset(&zip_path, SubsetOptions::default()).unwrap(), dataset);

        fs::write(directory.path().join(&image_paths[1]), &bytes[..bytes.len() / 2]).unwrap();
        assert!(
            get_read_error(directory.path()).contains(&format!("{} is not a valid", image_paths[1])),
            "{extension}"
        );
    }
}

fn encode_idx(shape: &[u32], values: &[u8]) -> Vec<u8> {
    let shape_bytes = shape.iter().flat_map(|length| length.to_be_bytes());
    [0, 0, 8, shape.len() as u8].into_iter().chain(shape_bytes).chain(values.iter().copied()).collect()
}

fn create_idx_files() -> [(&'static str, Vec<u8>); 4] {
    [
        ("train-images-idx3-ubyte", encode_idx(&[2, 2, 3], &Vec::from_iter(0..12))),
        ("train-labels-idx1-ubyte", encode_idx(&[2], &[10, 2])),
        ("t10k-images-idx3-ubyte", encode_idx(&[1, 2, 3], &[0, 0, 255, 0, 0, 0])),
        ("t10k-labels-idx1-ubyte", encode_idx(&[1], &[10])),
    ]
}

#[test]
fn idx_naming_and_compression_variants_decode_to_equal_datasets() {
    let cases: [&[(&str, &str)]; 3] = [&[("-idx", ".gz")], &[(".idx", "")], &[("-idx", ""), ("-idx", ".gz")]];
    for variants in cases {
        let directory = tempdir().unwrap();
        save_image(directory.path(), "doc/img/sprite.png", create_marked_image());
        fs::create_dir(directory.path().join("raw")).unwrap();
        for (name, bytes) in create_idx_files() {
            for (separator, suffix) in variants {
                let path = directory.path().join(format!("raw/{}{suffix}", name.replace("-idx", separator)));
                fs::write(path, if suffix.is_empty() { bytes.clone() } else { compress_gzip(&bytes) })
                    .unwrap();
            }
        }
        let Dataset { images, class_names, .. } =
            read_dataset(directory.path(), SubsetOptions::default()).unwrap();
        assert_eq!(images.shape, ImageShape { height: 2, width: 3, channel_count: 1 });
        assert_eq!(images.view().gather_normalized_images(&[2])[[0, 0, 2, 0]], 1.0);
        assert_eq!(images.get_image(1), [6, 7, 8, 9, 10, 11]);
        assert_eq!(
            (class_names.join(" "), images.labels, images.test_image_count),
            ("2 10".into(), vec![1, 0, 1], 1)
        );
    }
}

#[test]
fn errors_include_the_invalid_idx_file_name() {
    let images_file_name = "train-images-idx3-ubyte";
    let cases = [
        (
            images_file_name,
            compress_gzip(&encode_idx(&[1 << 20, 1024, 1024], &[0])),
            "the limit for a data set is 4 GiB",
        ),
        (images_file_name, encode_idx(&[u32::MAX; 3], &[0]), "the limit for a data set is 4 GiB"),
        (images_file_name, encode_idx(&[2, 2, 3], &[0; 11]), "idx3-ubyte: the file is corrupt or truncated"),
        (
            images_file_name,
            encode_idx(&[3, 2, 3], &[0; 18]),
            "has 3 images, but train-labels-idx1-ubyte has 2",
        ),
        (images_file_name, encode_idx(&[2, 3, 2], &[0; 12]), "are 2x3 gray, but the test images are 3x2"),
        (images_file_name, b"<html>Not found</html>".to_vec(), "not an IDX file"),
        ("train-images.idx3-ubyte", encode_idx(&[2, 2, 3], &[0; 12]), "which differ"),
    ];
    for (name, bytes, expected_message) in cases {
        let directory = tempdir().unwrap();
        create_idx_files()
            .iter()
            .for_each(|(name, bytes)| fs::write(directory.path().join(name), bytes).unwrap());
        fs::write(directory.path().join(name), bytes).unwrap();
        assert!(
            get_read_error(directory.path()).contains(expected_message),
            "{}",
            get_read_error(directory.path())
        );
        assert!(get_read_error(&directory.path().join(name)).contains("specify their directory"));
    }
}
