//! Grating stimuli.

use std::f32::consts::PI;

use mcctl_data::{GratingAxes, render_gratings};

use super::*;

const DEFAULT_AXES: GratingAxes =
    GratingAxes { orientation: &[0.0], frequency: &[4.0], phase: &[0.0], contrast: &[1.0], size: &[] };

/// Returns the first grating with shape `[row, column]`.
fn render_first_grating(axes: GratingAxes) -> ndarray::Array2<f32> {
    let normalized = render_gratings(axes, SHAPE).unwrap().images.gather_normalized(&[0]);
    assert!(normalized.rows().into_iter().all(|pixel| pixel[0] == pixel[1] && pixel[0] == pixel[2]));
    normalized.index_axis_move(ndarray::Axis(3), 0).index_axis_move(ndarray::Axis(0), 0)
}

#[test]
fn each_axis_has_its_documented_unit() {
    let assert_close =
        |actual: f32, expected: f32| assert!((actual - expected).abs() < 1e-6, "{actual} {expected}");
    let vertical_grating = render_first_grating(DEFAULT_AXES);
    [(0, 16, 1.0), (9, 18, 0.0), (31, 20, -1.0), (5, 24, 1.0)]
        .iter()
        .for_each(|&(y, x, expected)| assert_close(vertical_grating[[y, x]], expected));
    // After a counterclockwise rotation, the central bar lies on the main diagonal.
    let oblique_grating = render_first_grating(GratingAxes { orientation: &[45.0], ..DEFAULT_AXES });
    (0..32).for_each(|index| assert_close(oblique_grating[[index, index]], 1.0));
    assert!(oblique_grating[[13, 19]] < -0.9);
    let low_contrast_grating =
        render_first_grating(GratingAxes { phase: &[90.0], contrast: &[0.001], ..DEFAULT_AXES });
    [(16, 0.0), (14, 0.001), (18, -0.001)]
        .iter()
        .for_each(|&(x, expected)| assert_close(low_contrast_grating[[16, x]], expected));
    for size in [0.0, 0.01, 0.25, 0.77] {
        let aperture_mask =
            render_first_grating(GratingAxes { frequency: &[0.0], size: &[size], ..DEFAULT_AXES });
        let expected_area = PI * (16.0 * size as f32).powi(2);
        assert!(
            (aperture_mask.sum() - expected_area).abs() <= 0.01 * expected_area,
            "{} {expected_area}",
            aperture_mask.sum()
        );
        assert_eq!((aperture_mask[[12, 16]], aperture_mask[[0, 0]]), (aperture_mask[[16, 20]], 0.0));
    }
}

#[test]
fn stimulus_set_is_the_cartesian_product_of_the_axes() {
    let stimulus_set =
        render_gratings(GratingAxes { orientation: &[0.0, 90.0], size: &[0.5, 1.0], ..DEFAULT_AXES }, SHAPE)
            .unwrap();
    assert_eq!(stimulus_set.names, ["0", "1", "2", "3"]);
    assert_eq!(
        stimulus_set.parameters[0],
        ("orientation".into(), [0.0, 0.0, 90.0, 90.0].map(Into::into).to_vec())
    );
    assert_eq!(stimulus_set.parameters[4], ("size".into(), [0.5, 1.0, 0.5, 1.0].map(Into::into).to_vec()));
    let third_stimulus =
        render_gratings(GratingAxes { orientation: &[90.0], size: &[0.5], ..DEFAULT_AXES }, SHAPE).unwrap();
    let decoded_images = StimulusImages::decode(&stimulus_set.images.encode().unwrap().into()).unwrap();
    assert_eq!(
        (decoded_images.image_count(), decoded_images.shape(), decoded_images.get_image_bytes(0)),
        (4, SHAPE, None)
    );
    assert_eq!(decoded_images.gather_normalized(&[2]), third_stimulus.images.gather_normalized(&[0]));
    assert_eq!(render_gratings(DEFAULT_AXES, SHAPE).unwrap().parameters.len(), 4);
}

#[test]
fn invalid_grating_axes_are_rejected() {
    let oversized_axis_values = &[0.0; 2000];
    let cases = [
        (GratingAxes { frequency: &[16.5], ..DEFAULT_AXES }, "`frequency` has 16.5; expected 0 to 16 cycles"),
        (GratingAxes { contrast: &[50.0], ..DEFAULT_AXES }, "`contrast` has 50"),
        (GratingAxes { size: &[16.0], ..DEFAULT_AXES }, "`size` has 16"),
        (GratingAxes { phase: &[f64::NAN], ..DEFAULT_AXES }, "`phase` has NaN"),
        (GratingAxes { orientation: &[], ..DEFAULT_AXES }, "`orientation` is empty"),
        (
            GratingAxes { orientation: oversized_axis_values, phase: oversized_axis_values, ..DEFAULT_AXES },
            "4000000 stimuli exceed the limit",
        ),
    ];
    for (axes, expected_message) in cases {
        let error = render_gratings(axes, SHAPE).unwrap_err().to_string();
        assert!(error.contains(expected_message), "{error}");
    }
}
