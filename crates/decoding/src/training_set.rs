//! Training trials, quantized to two bytes per response.

use half::f16;
use half::slice::HalfFloatSliceExt;
use ndarray::{Array2, ArrayView2, ArrayViewMut2, ShapeBuilder};
use rayon::prelude::*;

use crate::error::{DecodingError, IsCancelledFn, Result, check_cancelled, check_label};

/// Codes are read in SIMD vectors of this length, so each image ends with this many padding codes.
pub(crate) const CODES_PER_VECTOR: usize = 16;

/// Permutes each neuron's trials in `responses[trial, neuron]`, given the image's index in the [`TrainingSet`].
/// The view is column-major, and contains quantized codes rather than the original values.
pub type ShuffleFn<'a> = &'a (dyn Fn(usize, ArrayViewMut2<f32>) + Sync);

/// Labeled trials, stored as 16-bit floats.
///
/// Each neuron of each image is stored as the difference from its minimum response, scaled by a power of two that
/// fits its range. No value overflows or underflows, and the error is at most 2^-11 of that difference, or 2^-39 of
/// the range.
#[derive(Clone, Debug)]
pub struct TrainingSet {
    pub(crate) neuron_count: usize,
    trial_count: usize,
    pub(crate) images: Vec<EncodedImage>,
}

#[derive(Clone, Debug)]
pub(crate) struct EncodedImage {
    pub label: usize,
    pub trial_count: usize,
    /// `[neuron, trial]`, flattened.
    codes: Vec<f16>,
    pub scales: Vec<Quantization>,
}

/// The affine map `response = min + step * code`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Quantization {
    pub min: f32,
    /// The base-2 exponent of the step.
    step_exponent: i32,
}

impl TrainingSet {
    /// Creates an empty set for images with `trials_per_image` trials of `neuron_count` neurons.
    pub fn new(neuron_count: usize, trials_per_image: usize) -> Self {
        Self { neuron_count, trial_count: trials_per_image, images: Vec::new() }
    }

    /// Appends one image of class `label`, with all of its `responses[trial, neuron]`, which must be finite.
    pub fn push(&mut self, responses: ArrayView2<f32>, label: usize) -> Result<()> {
        let expected_shape = (self.trial_count, self.neuron_count);
        if responses.dim() != expected_shape {
            return Err(DecodingError::ShapeMismatch { expected: expected_shape, actual: responses.dim() });
        }
        if self.trial_count == 0 {
            return Err(DecodingError::NoTrials);
        }
        self.images.push(EncodedImage::encode(responses, label)?);
        Ok(())
    }

    /// Returns the number of images added so far.
    pub fn image_count(&self) -> usize {
        self.images.len()
    }

    pub(crate) fn validate<'a>(
        &self,
        class_count: usize,
        mut neuron_indices: impl Iterator<Item = &'a usize>,
    ) -> Result<()> {
        if self.images.is_empty() {
            return Err(DecodingError::NoTrials);
        }
        if let Some(&neuron) = neuron_indices.find(|&&neuron| neuron >= self.neuron_count) {
            return Err(DecodingError::NeuronOutOfRange { neuron, neuron_count: self.neuron_count });
        }
        self.images.iter().try_for_each(|image| check_label(image.label, class_count))
    }

    pub(crate) fn shuffle(&mut self, shuffle: ShuffleFn, is_cancelled: IsCancelledFn) -> Result<()> {
        let shape = (self.trial_count, self.neuron_count).f();
        self.images.par_iter_mut().enumerate().try_for_each_init(Vec::new, |buffer, (index, image)| {
            check_cancelled(is_cancelled)?;
            buffer.resize(image.codes.len(), 0.0);
            image.codes.convert_to_f32_slice(buffer);
            shuffle(
                index,
                ArrayViewMut2::from_shape(shape, buffer).expect("`buffer` length must match `shape`"),
            );
            image.codes.convert_from_f32_slice(buffer);
            Ok(())
        })
    }
}

impl EncodedImage {
    fn encode(responses: ArrayView2<f32>, label: usize) -> Result<Self> {
        let (trial_count, neuron_count) = responses.dim();
        let (mut min, mut max) = (responses.row(0).to_owned(), responses.row(0).to_owned());
        let mut is_finite = true;
        for trial_responses in responses.outer_iter() {
            min.zip_mut_with(&trial_responses, |min, &value| *min = if value < *min { value } else { *min });
            max.zip_mut_with(&trial_responses, |max, &value| *max = if value > *max { value } else { *max });
            is_finite &= trial_responses.fold(true, |is_finite, value| is_finite & value.is_finite());
        }
        if !is_finite {
            return Err(DecodingError::NotFinite);
        }
        let scales: Vec<Quantization> =
            min.iter().zip(max).map(|(&min, max)| Quantization::from_range(min, max)).collect();
        let mut codes = vec![f16::ZERO; neuron_count * trial_count + CODES_PER_VECTOR];
        let mut scaled_responses = ndarray::Array1::zeros(trial_count);
        for ((codes, column), scale) in
            codes.chunks_exact_mut(trial_count).zip(responses.columns()).zip(&scales)
        {
            let (min, inverse_step) = (f64::from(scale.min), scale.compute_step().recip());
            scaled_responses.zip_mut_with(&column, |scaled_response, &value| {
                *scaled_response = ((f64::from(value) - min) * inverse_step) as f32
            });
            codes.convert_from_f32_slice(scaled_responses.as_slice().unwrap_or_default());
        }
        Ok(Self { label, trial_count, codes, scales })
    }

    /// Returns the codes of `neuron`, followed by at least [`CODES_PER_VECTOR`] more.
    #[inline(always)]
    pub fn get_codes(&self, neuron: usize) -> &[f16] {
        &self.codes[neuron * self.trial_count..]
    }

    /// Returns a contiguous copy of the first `trial_count` trials, which must exist.
    pub fn truncate_trials(&self, trial_count: usize) -> Self {
        let mut codes = Vec::with_capacity(self.scales.len() * trial_count + CODES_PER_VECTOR);
        (0..self.scales.len())
            .for_each(|neuron| codes.extend_from_slice(&self.get_codes(neuron)[..trial_count]));
        codes.extend([f16::ZERO; CODES_PER_VECTOR]);
        Self { label: self.label, trial_count, codes, scales: self.scales.clone() }
    }

    /// Loads the codes of `neuron_indices` into the CPU cache. Reading them all in one loop overlaps the cache misses.
    pub fn prefetch_codes(&self, neuron_indices: &[usize]) {
        const CODES_PER_CACHE_LINE: usize = 32;
        let mut checksum = 0;
        for &neuron in neuron_indices {
            for code in self.get_codes(neuron)[..self.trial_count].iter().step_by(CODES_PER_CACHE_LINE) {
                checksum ^= code.to_bits();
            }
        }
        std::hint::black_box(checksum);
    }

    /// Decodes up to the first `trial_count` trials, as `[trial, neuron]`.
    pub fn decode_responses(&self, trial_count: usize) -> Array2<f32> {
        Array2::from_shape_fn(
            (trial_count.min(self.trial_count), self.scales.len()).f(),
            |(trial, neuron)| {
                let scale = self.scales[neuron];
                (f64::from(scale.min)
                    + scale.compute_step() * f64::from(code_to_f32(self.get_codes(neuron)[trial])))
                    as f32
            },
        )
    }
}

impl Quantization {
    /// Chooses the step so that the largest code is between 2^14 and 2^15.
    fn from_range(min: f32, max: f32) -> Self {
        let range = f64::from(max) - f64::from(min);
        Self {
            min,
            step_exponent: if range > 0.0 { (range.to_bits() >> 52) as i32 - 1023 - 14 } else { -200 },
        }
    }

    #[inline(always)]
    pub fn compute_step(self) -> f64 {
        f64::from_bits(((self.step_exponent + 1023) as u64) << 52)
    }
}

/// A vectorizable `f16::to_f32` for codes, which are finite and non-negative.
#[inline(always)]
pub(crate) fn code_to_f32(code: f16) -> f32 {
    const EXPONENT_REBIAS_FACTOR: f32 = (1u128 << 112) as f32;
    f32::from_bits(u32::from(code.to_bits() & 0x7fff) << 13) * EXPONENT_REBIAS_FACTOR
}

#[cfg(test)]
mod tests {
    use super::*;
    use ndarray::array;

    #[test]
    fn code_to_f32_matches_the_half_crate() {
        assert!((0..=f16::MAX.to_bits()).map(f16::from_bits).all(|code| code_to_f32(code) == code.to_f32()));
    }

    #[test]
    fn encoding_error_is_bounded_at_extreme_scales_and_offsets() {
        let responses = array![
            [0.0, 0.0, 1e6, 0.1, -3e38],
            [3.1e30, 1.7e-30, 1e6 + 0.25, 0.1, 3e38],
            [1.3e27, 2.9e-34, 1e6 + 0.75, 0.1, 1e38]
        ];
        let decoded_responses = EncodedImage::encode(responses.view(), 0).unwrap().decode_responses(3);
        for ((trial, neuron), &response) in responses.indexed_iter() {
            let offset_from_min = f64::from(response) - f64::from(responses[[0, neuron]]);
            assert!(
                f64::from(decoded_responses[[trial, neuron]] - response).abs() <= offset_from_min / 2048.0,
                "{decoded_responses}"
            );
        }
    }
}
