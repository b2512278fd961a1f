//! Data sets in `.npz` files.

use ndarray::{Array, Array4, ArrayD, Axis, Dimension, arr1, arr2};

use super::*;

/// Encodes a `.npy` file with `dtype`, such as `<f4`. The suffix `F` selects Fortran order.
pub fn encode_npy(dtype: &str, array: &Array<f64, impl Dimension>) -> Vec<u8> {
    let (descr, is_fortran) = (dtype.trim_end_matches('F'), dtype.ends_with('F'));
    let shape_text: String = array.shape().iter().map(|length| format!("{length},")).collect();
    let fortran_order_literal = if is_fortran { "True" } else { "False" };
    let header = format!(
        "{{'descr': '{descr}', 'fortran_order': {fortran_order_literal}, 'shape': ({shape_text}), }}\n"
    );
    let encode_value = |&value: &f64| match descr {
        "|u1" | "|b1" => vec![value as u8],
        ">i2" => (value as i16).to_be_bytes().to_vec(),
        "<f4" => (value as f32).to_le_bytes().to_vec(),
        "<U1" => (value as u32).to_le_bytes().to_vec(),
        ">f8" => value.to_be_bytes().to_vec(),
        _ => panic!("{descr}"),
    };
    let value_bytes =
        Vec::from_iter(if is_fortran { array.t() } else { array.view() }.iter().flat_map(encode_value));
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), &value_bytes].concat()
}

/// Returns `image_count` copies of the marked image, with values from 0 to 1.
pub fn create_marked_array(image_count: usize) -> Array4<f64> {
    let image = create_marked_image();
    Array4::from_shape_fn((image_count, 32, 32, 3), |(_, y, x, c)| {
        f64::from(image[(x as u32, y as u32)][c]) / 255.0
    })
}

fn read_arrays(arrays: &[(&str, &[u8])]) -> Result<Dataset, String> {
    let directory = tempdir().unwrap();
    let path = directory.path().join("data.NPZ");
    write_zip(&path, arrays.iter().map(|(name, bytes)| (format!("{name}.npy"), bytes.to_vec())));
    read_dataset(&path, SubsetOptions::default()).map_err(|error| format!("{error:#}"))
}

fn encode_two_labels() -> Vec<u8> {
    encode_npy("|u1", &arr1(&[0.0, 1.0]))
}

#[test]
fn marker_pixel_position_is_preserved_for_every_dtype_and_axis_order() {
    let integer_cases = [("|u1", 0.0, 255.0), ("|u1F", 0.0, 255.0), (">i2", 0.0, 255.0), ("|b1", 0.0, 1.0)];
    let float_cases = [("<f4", 0.0, 1.0), (">f8F", -1.0, 1.0), ("<f4", 0.0, 255.0)];
    for (dtype, black, white) in integer_cases.into_iter().chain(float_cases) {
        for axis_order in [[0, 1, 2, 3], [0, 3, 1, 2]] {
            let images = (create_marked_array(2) * (white - black) + black).permuted_axes(axis_order);
            assert_marker_pixel(
                &read_arrays(&[("images", &encode_npy(dtype, &images)), ("labels", &encode_two_labels())])
                    .unwrap()
                    .images,
            );
        }
    }
}

#[test]
fn all_8_bit_levels_round_trip_through_floats() {
    let levels = Array::from_shape_fn((2, 8, 16), |(image, y, x)| (128 * image + 16 * y + x) as f64);
    for (float_images, range_text) in
        [(&levels / 255.0, "0 to 1"), (&levels / 127.5 - 1.0, "-1 to 1"), (levels, "0 to 255")]
    {
        let dataset =
            read_arrays(&[("x", &encode_npy("<f4", &float_images)), ("y", &encode_two_labels())]).unwrap();
        assert_eq!(dataset.images.shape, ImageShape { height: 8, width: 16, channel_count: 1 });
        assert_eq!(dataset.images.pixels, Vec::from_iter(0..=255));
        assert!(dataset.notes[0].contains(&format!("as {range_text},")));
    }
}

#[test]
fn conventional_array_names_are_recognized() {
    let (images, labels) = (encode_npy("<f4", &create_marked_array(2)), encode_two_labels());
    let cases = [
        ("x_test y_test x_train y_train", 4, 2),
        ("train_images train_labels val_images val_labels test_images test_labels", 6, 2),
        ("X_Train Y_Train X_valid Y_valid", 4, 2),
        ("trainX trainY testX testY", 4, 2),
        ("train_set_x train_set_y test_data test_targets", 4, 2),
        ("faces target", 2, 0),
        ("arr_0 arr_1", 2, 0),
    ];
    for (array_names, image_count, test_image_count) in cases {
        let arrays = Vec::from_iter(array_names.split(' ').zip([&images[..], &labels].into_iter().cycle()));
        let actual = read_arrays(&arrays).unwrap().images;
        assert_eq!(
            (actual.image_count(), actual.test_image_count),
            (image_count, test_image_count),
            "{array_names}"
        );
    }
}

#[test]
fn integer_text_and_one_hot_labels_are_parsed() {
    let cases = [
        (encode_npy(">i2", &arr1(&[10.0, -1.0, 9.0])), "-1 9 10"),
        (encode_npy("<f4", &arr2(&[[3.0], [1.0], [2.0]])), "1 2 3"),
        (encode_npy("<U1", &arr1(&[99.0, 97.0, 98.0])), "a b c"),
        (encode_npy("<f4F", &arr2(&[[0.0, 0.0, 1.0], [1.0, 0.0, 0.0], [0.0, 1.0, 0.0]])), "0 1 2"),
    ];
    for (labels, expected_classes) in cases {
        let dataset =
            read_arrays(&[("x", &encode_npy("<f4", &create_marked_array(3))), ("y", &labels)]).unwrap();
        assert_eq!(
            (&dataset.class_names.join(" ")[..], dataset.images.labels),
            (expected_classes, vec![2, 0, 1])
        );
    }
}

#[test]
fn ambiguous_arrays_are_rejected() {
    let unit_range_array = create_marked_array(2);
    let cases = [
        (encode_npy("<f4", &(&unit_range_array * 4.0 - 2.0)), "floats from -2 to 2"),
        (encode_npy("<f4", &(&unit_range_array * 1.5)), "floats from 0 to 1.5"),
        (encode_npy("<f4", &(&unit_range_array - 0.03125)), "floats from -0.03125"),
        (encode_npy("<f4", &(&unit_range_array * f64::NAN)), "NaN"),
        (encode_npy(">i2", &(&unit_range_array * 4095.0)), "integers from 0 to 4095"),
        (encode_npy("|u1", &unit_range_array), "only the integers 0 and 1"),
        (encode_npy("|u1", &ArrayD::zeros(&[2, 784][..])), "has the shape [2, 784]"),
        (encode_npy("|u1", &ArrayD::zeros(&[2, 3, 8, 3][..])), "ambiguous"),
        (encode_npy("|u1", &ArrayD::zeros(&[0, 8, 8][..])), "is empty"),
        (
            encode_npy("<f4", &create_marked_array(3).index_axis_move(Axis(3), 0)),
            "has 3 images along its first axis",
        ),
    ];
    let image_cases = cases.map(|(images, expected_message)| (images, encode_two_labels(), expected_message));
    let invalid_labels =
        [encode_npy("<f4", &arr1(&[0.0, 0.5])), encode_npy("|u1", &arr2(&[[0.0, 1.0], [1.0, 1.0]]))];
    let label_cases = invalid_labels
        .map(|labels| (encode_npy("<f4", &unit_range_array), labels, "row 1 of `y` is not a valid label"));
    for (images, labels, expected_message) in image_cases.into_iter().chain(label_cases) {
        let error = read_arrays(&[("x", &images), ("y", &labels)]).unwrap_err();
        assert!(error.contains(expected_message), "{error}");
    }
    let (unit_range_images, byte_range_images, two_labels) = (
        encode_npy("<f4", &unit_range_array),
        encode_npy("<f4", &(unit_range_array * 255.0)),
        encode_two_labels(),
    );
    let error = read_arrays(&[
        ("x", &unit_range_images),
        ("y", &two_labels),
        ("x_test", &byte_range_images),
        ("y_test", &two_labels),
    ])
    .unwrap_err();
    assert!(error.contains("convert both to the same range"), "{error}");
    assert!(
        read_arrays(&[("x", &unit_range_images), ("y", &two_labels), ("x_test", &unit_range_images)])
            .unwrap_err()
            .contains("`x_test` has no labels")
    );
}
