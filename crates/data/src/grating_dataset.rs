//! The built-in data set: noisy sinusoidal gratings with CIFAR-10's image shape and class count.

use std::f64::consts::{FRAC_PI_2, TAU};

use mcctl_spec::random::{RngKey, RngPurpose};
use mcctl_spec::{Augmentation, ImageShape};
use rayon::prelude::*;

use crate::dataset::{Dataset, LabeledImages};

const IMAGE_SIZE: usize = 32;
const IMAGE_COUNT: usize = 6000;
const TEST_IMAGE_COUNT: usize = 1000;
/// Labels are invariant under augmentation: a flip or small rotation preserves orientation class and
/// frequency.
const ORIENTATIONS: [(&str, f64); 2] = [("vertical", 0.0), ("horizontal", FRAC_PI_2)];
/// In cycles per image width.
const FREQUENCIES: [f64; 5] = [1.5, 2.5, 4.0, 6.0, 9.0];
const CLASS_COUNT: usize = ORIENTATIONS.len() * FREQUENCIES.len();

/// Generates the built-in data set: 6,000 32x32 RGB images in 10 classes, the last 1,000 of them test images.
pub fn generate_grating_dataset() -> Dataset {
    let pixels: Vec<u8> = (0..IMAGE_COUNT).into_par_iter().flat_map_iter(render_image).collect();
    let class_names = ORIENTATIONS
        .iter()
        .flat_map(|(name, _)| FREQUENCIES.map(|cycles| format!("{name}, {cycles} cycles")));
    let images = LabeledImages {
        shape: ImageShape { height: IMAGE_SIZE, width: IMAGE_SIZE, channel_count: 3 },
        pixels: pixels.into(),
        labels: (0..IMAGE_COUNT).map(|index| (index % CLASS_COUNT) as u32).collect(),
        test_image_count: TEST_IMAGE_COUNT,
    };
    Dataset {
        images,
        class_names: class_names.collect(),
        notes: Vec::new(),
        augmentation: Augmentation::PAPER,
    }
}

fn render_image(index: usize) -> impl Iterator<Item = u8> {
    let key = RngKey::new(0, RngPurpose::Gratings).fold_in(index);
    let class = index % CLASS_COUNT;
    let (sin, cos) = libm::sincos(ORIENTATIONS[class / FREQUENCIES.len()].1 + 0.3 * key.uniform_signed(0));
    let angular_frequency =
        TAU * FREQUENCIES[class % FREQUENCIES.len()] * (1.0 + 0.1 * key.uniform_signed(1))
            / IMAGE_SIZE as f64;
    let contrasts = [3, 4, 5].map(|counter| 0.2 + 0.5 * key.uniform(counter));
    let (phase, noise_key) = (TAU * key.uniform(2), key.fold_in(0));
    (0..IMAGE_SIZE * IMAGE_SIZE).flat_map(move |pixel| {
        let sinusoid_value = libm::sin(
            angular_frequency * ((pixel % IMAGE_SIZE) as f64 * cos + (pixel / IMAGE_SIZE) as f64 * sin)
                + phase,
        );
        [0, 1, 2].map(|channel| {
            let value = contrasts[channel] * sinusoid_value
                + 0.3 * noise_key.uniform_signed((3 * pixel + channel) as u64);
            (127.5 * (1.0 + value)).round() as u8
        })
    })
}
