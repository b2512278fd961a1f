//! Renders sinusoidal grating stimuli in floating point.

use std::f64::consts::{PI, TAU};

use anyhow::{Result, bail, ensure};
use itertools::iproduct;
use mcctl_spec::ImageShape;
use rayon::prelude::*;

use super::images::StimulusImages;
use super::set::{StimulusSet, generate_index_names};
use crate::limits::check_stimulus_set_size;

/// The parameter values of a set of gratings. The center is the pixel at row `height / 2` and column
/// `width / 2`.
#[derive(Clone, Copy, Debug)]
pub struct GratingAxes<'a> {
    /// Degrees counterclockwise from vertical bars.
    pub orientation: &'a [f64],
    /// Cycles per image width.
    pub frequency: &'a [f64],
    /// The cosine phase at the center, in degrees.
    pub phase: &'a [f64],
    /// The amplitude, from 0 to 1.
    pub contrast: &'a [f64],
    /// The aperture diameter as a fraction of the image width. Empty for full-field gratings.
    pub size: &'a [f64],
}

/// Renders the Cartesian product of `axes`, with orientation varying slowest and size fastest.
pub fn render_gratings(axes: GratingAxes, shape: ImageShape) -> Result<StimulusSet> {
    let GratingAxes { orientation, frequency, phase, contrast, size } = axes;
    let nyquist_frequency = shape.width as f64 / 2.0;
    let frequency_hint =
        format!("0 to {nyquist_frequency} cycles, the Nyquist limit for a width of {} pixels", shape.width);
    let mut axis_ranges = vec![
        ("orientation", orientation, f64::MIN..=f64::MAX, "a finite angle in degrees"),
        ("frequency", frequency, 0.0..=nyquist_frequency, &frequency_hint),
        ("phase", phase, f64::MIN..=f64::MAX, "a finite angle in degrees"),
        ("contrast", contrast, 0.0..=1.0, "0 to 1"),
    ];
    if !size.is_empty() {
        axis_ranges.push((
            "size",
            size,
            0.0..=MAX_RELATIVE_APERTURE_DIAMETER,
            "a fraction of the image's width, from 0 to 4",
        ));
    }
    for (name, values, range, hint) in &axis_ranges {
        ensure!(!values.is_empty(), "`{name}` is empty; specify at least one value");
        if let Some(value) = values.iter().find(|value| !range.contains(value)) {
            bail!("`{name}` has {value}; expected {hint}");
        }
    }
    let stimulus_count = axis_ranges
        .iter()
        .fold(1usize, |stimulus_count, (_, values, ..)| stimulus_count.saturating_mul(values.len()));
    check_stimulus_set_size(stimulus_count, shape, size_of::<f32>())?;

    let size = if size.is_empty() { &[f64::INFINITY] } else { size };
    let parameter_tuples = iproduct!(orientation, frequency, phase, contrast, size);
    let grating_parameters =
        Vec::from_iter(parameter_tuples.map(|values| <[&f64; 5]>::from(values).map(|value| *value)));
    let mut pixel_values = vec![0.0; stimulus_count * shape.value_count()];
    let images = pixel_values.par_chunks_mut(shape.value_count());
    images.zip(&grating_parameters).for_each(|(image, &grating)| render_grating(grating, shape, image));
    let get_column = |axis: usize| grating_parameters.iter().map(|grating| grating[axis].into()).collect();
    Ok(StimulusSet {
        images: StimulusImages::from_floats(shape, &pixel_values),
        names: generate_index_names(stimulus_count),
        parameters: axis_ranges
            .iter()
            .enumerate()
            .map(|(axis, axis_range)| (axis_range.0.into(), get_column(axis)))
            .collect(),
    })
}

/// A larger aperture contains the whole image, so a larger `size` was probably specified in pixels by mistake.
const MAX_RELATIVE_APERTURE_DIAMETER: f64 = 4.0;

fn render_grating(
    [orientation, frequency, phase, contrast, size]: [f64; 5],
    shape: ImageShape,
    image: &mut [f32],
) {
    let (sin, cos) = libm::sincos((orientation % 360.0).to_radians());
    let (angular_frequency, phase) = (TAU * frequency / shape.width as f64, (phase % 360.0).to_radians());
    let radius = size * shape.width as f64 / 2.0;
    for (index, pixel) in image.chunks_mut(shape.channel_count).enumerate() {
        let x = (index % shape.width) as f64 - (shape.width / 2) as f64;
        let y = (shape.height / 2) as f64 - (index / shape.width) as f64;
        // The fraction of the pixel inside the aperture, bounded by the aperture's area.
        let coverage = (radius + 0.5 - libm::hypot(x, y)).clamp(0.0, 1.0).min(PI * radius * radius);
        pixel.fill((contrast * coverage * libm::cos(angular_frequency * (x * cos + y * sin) + phase)) as f32);
    }
}
