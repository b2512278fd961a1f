//! The design matrix of a decoder: standardized responses, followed by a constant 1 for the intercept.

use ndarray::ArrayView2;
use rayon::prelude::*;

use crate::error::{IsCancelledFn, Result, check_cancelled};
use crate::kernels::{Panel, dispatch_simd};
use crate::scores::ScalarMoments;
use crate::training_set::{CODES_PER_VECTOR, EncodedImage, code_to_f32};

/// Standardized test responses are clamped to this magnitude, so that scores stay finite.
const MAX_Z_SCORE: f64 = 1e15;

/// Each neuron's mean and standard deviation over the training trials, as scikit-learn's `StandardScaler`.
#[derive(Clone, Debug)]
pub(crate) struct Standardizer {
    mean: Vec<f64>,
    /// 0 for a constant neuron, whose weight is therefore 0.
    inverse_std: Vec<f64>,
}

impl Standardizer {
    /// Computes the moments of each neuron over every trial of `images`.
    pub fn fit(images: &[&EncodedImage], neuron_count: usize, is_cancelled: IsCancelledFn) -> Result<Self> {
        let merge_moments = |neuron_moments: &mut Vec<ScalarMoments>, other_moments: Vec<ScalarMoments>| {
            neuron_moments
                .iter_mut()
                .zip(other_moments)
                .for_each(|(moments, other_moments)| moments.merge(other_moments));
        };
        let mut neuron_moments = vec![ScalarMoments::default(); neuron_count];
        let partial_moments = images.par_chunks(64).map(|images| {
            check_cancelled(is_cancelled)?;
            let mut chunk_moments = neuron_moments.clone();
            images.iter().for_each(|image| merge_moments(&mut chunk_moments, compute_image_moments(image)));
            Ok(chunk_moments)
        });
        partial_moments
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .for_each(|chunk_moments| merge_moments(&mut neuron_moments, chunk_moments));
        let compute_inverse_std = |moments: &ScalarMoments| {
            if moments.scatter > 0.0 { (moments.count / moments.scatter).sqrt() } else { 0.0 }
        };
        Ok(Self {
            mean: neuron_moments.iter().map(|moments| moments.mean).collect(),
            inverse_std: neuron_moments.iter().map(compute_inverse_std).collect(),
        })
    }

    pub fn neuron_count(&self) -> usize {
        self.mean.len()
    }

    /// Standardizes `responses[trial, neuron]` into a panel with one row per neuron, followed by the intercept row.
    pub fn transform(&self, responses: ArrayView2<f32>) -> Panel {
        let mut panel = Panel::zeros(self.neuron_count() + 1, responses.nrows());
        for (neuron, responses) in responses.columns().into_iter().enumerate() {
            let (mean, inverse_std) = (self.mean[neuron], self.inverse_std[neuron]);
            ndarray::aview_mut1(&mut panel.row_mut(neuron)[..responses.len()]).zip_mut_with(
                &responses,
                |input, &response| {
                    *input =
                        ((f64::from(response) - mean) * inverse_std).clamp(-MAX_Z_SCORE, MAX_Z_SCORE) as f32
                },
            );
        }
        panel.row_mut(self.neuron_count()).fill(1.0);
        panel
    }

    /// Returns the slope and offset that map the codes of `neuron` in `image` to standardized responses.
    #[inline(always)]
    fn compute_code_transform(&self, image: &EncodedImage, neuron: usize) -> (f32, f32) {
        let (scale, inverse_std) = (image.scales[neuron], self.inverse_std[neuron]);
        (
            (scale.compute_step() * inverse_std) as f32,
            ((f64::from(scale.min) - self.mean[neuron]) * inverse_std) as f32,
        )
    }
}

fn compute_image_moments(image: &EncodedImage) -> Vec<ScalarMoments> {
    let (mut codes, mut moments) = (vec![0.0; image.trial_count], Vec::with_capacity(image.scales.len()));
    dispatch_simd(
        #[inline(always)]
        || {
            for (neuron, scale) in image.scales.iter().enumerate() {
                codes
                    .iter_mut()
                    .zip(image.get_codes(neuron))
                    .for_each(|(value, &code)| *value = code_to_f32(code));
                let ScalarMoments { count, mean, scatter } = ScalarMoments::from_values(&codes);
                let (min, step) = (f64::from(scale.min), scale.compute_step());
                moments.push(ScalarMoments {
                    count,
                    mean: min + step * mean,
                    scatter: step * step * scatter,
                });
            }
        },
    );
    moments
}

/// The samples of one fit: every trial of `images`, restricted to `neurons`. They are decoded on demand.
#[derive(Clone, Copy)]
pub(crate) struct DesignMatrix<'a> {
    pub images: &'a [&'a EncodedImage],
    pub trial_count: usize,
    pub neurons: &'a [usize],
    pub standardizer: &'a Standardizer,
}

impl DesignMatrix<'_> {
    pub fn sample_count(&self) -> usize {
        self.images.len() * self.trial_count
    }

    pub fn feature_count(&self) -> usize {
        self.neurons.len() + 1
    }

    /// Returns the panel width that [`Self::decode`] writes.
    pub fn padded_width(&self) -> usize {
        self.sample_count() - self.trial_count + self.trial_count.next_multiple_of(CODES_PER_VECTOR)
    }

    /// Fills `panel[feature, sample]`, with zero padding after the last sample.
    pub fn decode(&self, panel: &mut Panel) {
        panel.reshape(self.feature_count(), self.padded_width());
        dispatch_simd(
            #[inline(always)]
            || {
                let padded_trial_count = self.trial_count.next_multiple_of(CODES_PER_VECTOR);
                // Full SIMD vectors are written past an image's last trial, and the next image overwrites the excess.
                for (index, image) in self.images.iter().enumerate() {
                    image.prefetch_codes(self.neurons);
                    for (feature, &neuron) in self.neurons.iter().enumerate() {
                        let (slope, offset) = self.standardizer.compute_code_transform(image, neuron);
                        let inputs =
                            &mut panel.row_mut(feature)[index * self.trial_count..][..padded_trial_count];
                        for (input, &code) in
                            inputs.iter_mut().zip(&image.get_codes(neuron)[..padded_trial_count])
                        {
                            *input = code_to_f32(code) * slope + offset;
                        }
                    }
                }
            },
        );
        panel.row_mut(self.neurons.len()).fill(1.0);
        (0..self.feature_count()).for_each(|feature| panel.row_mut(feature)[self.sample_count()..].fill(0.0));
    }

    /// Writes the features of `sample`, multiplied by `weight`, into `column` of `panel`.
    pub fn decode_sample(&self, sample: usize, weight: f32, panel: &mut Panel, column: usize) {
        let (image, trial) = (self.images[sample / self.trial_count], sample % self.trial_count);
        // Each code is in a different cache line, so a separate gather loop overlaps the cache misses.
        let codes: Vec<_> = self.neurons.iter().map(|&neuron| image.get_codes(neuron)[trial]).collect();
        for (feature, (&neuron, code)) in self.neurons.iter().zip(codes).enumerate() {
            let (slope, offset) = self.standardizer.compute_code_transform(image, neuron);
            panel.row_mut(feature)[column] = (code_to_f32(code) * slope + offset) * weight;
        }
        panel.row_mut(self.neurons.len())[column] = weight;
    }
}
