//! Multiplicative noise and its random number generation, which every back end reproduces bit for bit.
//!
//! Each kind multiplies a unit by a factor with a mean of 1 and, at rate p, a variance of p / (1 - p).
//! `pixel` is a row-major index into the full feature map, so a window has the same noise as the full map.

use std::f64::consts::SQRT_2;
use std::sync::LazyLock;

use mcctl_random::RngKey;

use crate::NoiseKind;

/// The noise that is applied to one block's output.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Noise {
    None,
    Dropout(Dropout),
    Gaussian(Gaussian),
}

/// Dropout of single units or of entire channels.
///
/// Each random 64-bit word supplies one bit of a 16-bit uniform sample for each of 64 channels of a
/// pixel. Combining the words bitwise keeps a unit exactly when its sample is below the keep rate, so
/// a lower dropout rate keeps a superset of the units that a higher one keeps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dropout {
    /// In units of 1/65,536. Never 0.
    keep_rate: u16,
    /// Whether all pixels share the mask of pixel 0.
    is_per_channel: bool,
}

/// Multiplies each unit by `1 + sigma * z`, where `z` is a quantized standard normal sample.
///
/// Each random 64-bit word supplies 16 bits for each of four channels of a pixel, least significant
/// first. The low 12 bits index a table of 4,096 equally likely levels, so sampling needs no arithmetic.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gaussian {
    sigma: f64,
}

/// The normal distribution's quantiles at `(level + 1/2) / LEVEL_COUNT`, scaled to a variance of 1.
static NORMAL_QUANTILES: LazyLock<Vec<f64>> = LazyLock::new(|| {
    // Bisection on `libm::erfc` is bit-identical on every platform.
    let compute_lower_quantile = |level: usize| {
        let probability = (level as f64 + 0.5) / Gaussian::LEVEL_COUNT as f64;
        let is_above_quantile = |z: f64| libm::erfc(-z / SQRT_2) / 2.0 > probability;
        (0..40)
            .map(|step| 2.0 / (1u64 << step) as f64)
            .fold(0.0, |z, step| if is_above_quantile(z - step) { z - step } else { z })
    };
    let lower_quantiles = Vec::from_iter((0..Gaussian::LEVEL_COUNT / 2).map(compute_lower_quantile));
    let standard_deviation =
        (lower_quantiles.iter().map(|z| z * z).sum::<f64>() / lower_quantiles.len() as f64).sqrt();
    lower_quantiles
        .iter()
        .copied()
        .chain(lower_quantiles.iter().rev().map(|z| -z))
        .map(|z| z / standard_deviation)
        .collect()
});

impl Noise {
    /// Rounds `rate` to a multiple of 1/65,536. Returns [`Noise::None`] if the result is 0.
    pub fn new(kind: NoiseKind, rate: f64) -> Self {
        let keep_rate = ((1.0 - rate) * 65_536.0).round().max(1.0) as u32;
        u16::try_from(keep_rate).map_or(Self::None, |keep_rate| match kind {
            NoiseKind::Dropout => Self::Dropout(Dropout { keep_rate, is_per_channel: false }),
            NoiseKind::Channel => Self::Dropout(Dropout { keep_rate, is_per_channel: true }),
            NoiseKind::Gaussian => {
                Self::Gaussian(Gaussian { sigma: (65_536.0 / f64::from(keep_rate) - 1.0).sqrt() })
            }
        })
    }

    /// Returns the deterministic part of the factor: `1 / keep_rate` for dropout, and otherwise 1.
    pub fn get_gain(self) -> f64 {
        match self {
            Self::None | Self::Gaussian(_) => 1.0,
            Self::Dropout(dropout) => 65_536.0 / f64::from(dropout.keep_rate),
        }
    }

    /// Returns the factor of one unit in a feature map with `channel_count` channels.
    pub fn compute_factor(self, key: RngKey, pixel: usize, channel: usize, channel_count: usize) -> f64 {
        match self {
            Self::None => 1.0,
            Self::Dropout(dropout) => {
                self.get_gain() * f64::from(dropout.is_kept(key, pixel, channel, channel_count))
            }
            Self::Gaussian(gaussian) => {
                let word = key.random_u64(Gaussian::compute_counter(
                    pixel,
                    channel / Gaussian::CHANNELS_PER_WORD,
                    channel_count,
                ));
                gaussian.compute_factor(Gaussian::extract_level(word, channel)).into()
            }
        }
    }
}

impl Dropout {
    /// The precision of the keep rate, and the number of counters that each mask word uses.
    pub const RATE_BIT_COUNT: u64 = 16;
    /// A mask word has one bit for each channel.
    pub const CHANNELS_PER_WORD: usize = 64;

    /// Yields the keep rate's bits from its lowest set bit upward, as `(bit_index, is_set)`. To build a
    /// mask, start from 0, then OR in the random word of each set bit and AND in that of each clear bit.
    pub fn iterate_rate_bits(self) -> impl Iterator<Item = (u64, bool)> {
        (u64::from(self.keep_rate.trailing_zeros())..Self::RATE_BIT_COUNT)
            .map(move |bit_index| (bit_index, self.keep_rate >> bit_index & 1 == 1))
    }

    /// Returns the counter of bit 0's random word for `pixel` and the 64-channel group at `group_index`.
    #[inline]
    pub fn compute_counter(self, pixel: usize, group_index: usize, channel_count: usize) -> u64 {
        let pixel = if self.is_per_channel { 0 } else { pixel };
        (pixel * channel_count.div_ceil(Self::CHANNELS_PER_WORD) + group_index) as u64 * Self::RATE_BIT_COUNT
    }

    /// Writes to `mask_words` the mask word for each of `counters`. A set bit keeps its unit.
    #[inline(always)]
    pub fn generate_mask(self, key: RngKey, counters: &[u64], mask_words: &mut [u64]) {
        mask_words.fill(0);
        for (bit_index, is_set) in self.iterate_rate_bits() {
            for (mask_word, counter) in mask_words.iter_mut().zip(counters) {
                let random_word = key.random_u64(counter + bit_index);
                *mask_word = if is_set { *mask_word | random_word } else { *mask_word & random_word };
            }
        }
    }

    fn is_kept(self, key: RngKey, pixel: usize, channel: usize, channel_count: usize) -> bool {
        let mut word = [0];
        self.generate_mask(
            key,
            &[self.compute_counter(pixel, channel / Self::CHANNELS_PER_WORD, channel_count)],
            &mut word,
        );
        word[0] >> (channel % Self::CHANNELS_PER_WORD) & 1 == 1
    }
}

impl Gaussian {
    /// The number of quantization levels, chosen so that their table fits in the L1 cache.
    pub const LEVEL_COUNT: usize = 4096;
    /// A random word has 16 bits for each channel.
    pub const CHANNELS_PER_WORD: usize = 4;

    /// Returns the counter of the random word for `pixel` and the four-channel group at `group_index`.
    #[inline(always)]
    pub fn compute_counter(pixel: usize, group_index: usize, channel_count: usize) -> u64 {
        (pixel * channel_count.div_ceil(Self::CHANNELS_PER_WORD) + group_index) as u64
    }

    /// Returns the level of `channel` from its group's random `word`.
    #[inline(always)]
    pub fn extract_level(word: u64, channel: usize) -> usize {
        (word >> (channel % Self::CHANNELS_PER_WORD * 16)) as usize % Self::LEVEL_COUNT
    }

    /// Returns the factor of each level.
    pub fn compute_factors(self) -> [f32; Self::LEVEL_COUNT] {
        std::array::from_fn(|level| self.compute_factor(level))
    }

    fn compute_factor(self, level: usize) -> f32 {
        (1.0 + self.sigma * NORMAL_QUANTILES[level]) as f32
    }
}

#[cfg(test)]
mod tests {
    use crate::Choice;

    use super::*;

    /// Returns the factors of 2,000 pixels with 100 channels each.
    fn sample_factors(kind: NoiseKind, rate: f64) -> Vec<f64> {
        let noise = Noise::new(kind, rate);
        (0..200_000).map(|unit| noise.compute_factor(RngKey(7), unit / 100, unit % 100, 100)).collect()
    }

    fn compute_mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
        let count = values.len() as f64;
        values.sum::<f64>() / count
    }

    #[test]
    fn masks_match_their_rate_and_are_nested() {
        let sample_mask = |rate| {
            Vec::from_iter(sample_factors(NoiseKind::Dropout, rate).into_iter().map(|factor| factor > 0.0))
        };
        let masks = [0.01, 0.2, 0.5, 0.9].map(|rate| (rate, sample_mask(rate)));
        for (rate, mask) in &masks {
            let dropped_fraction = mask.iter().filter(|&&is_kept| !is_kept).count() as f64 / 2e5;
            assert!(
                (dropped_fraction - rate).abs() < 4.0 * (rate * (1.0 - rate) / 2e5).sqrt(),
                "{rate}: {dropped_fraction}"
            );
            assert!(
                (1.0 / Noise::new(NoiseKind::Dropout, *rate).get_gain() - (1.0 - rate)).abs()
                    <= 0.5 / 65_536.0
            );
        }
        assert!(masks.windows(2).all(|pair| {
            pair[0].1.iter().zip(&pair[1].1).all(|(is_kept_at_lower_rate, is_kept_at_higher_rate)| {
                is_kept_at_lower_rate >= is_kept_at_higher_rate
            })
        }));
        assert!(NoiseKind::VARIANTS.iter().all(|&(_, kind)| Noise::new(kind, 0.0) == Noise::None));
    }

    #[test]
    fn channel_dropout_uses_one_mask_for_all_pixels() {
        assert_eq!(
            sample_factors(NoiseKind::Channel, 0.3),
            sample_factors(NoiseKind::Dropout, 0.3)[..100].repeat(2000)
        );
    }

    #[test]
    fn gaussian_levels_have_the_mean_and_variance_of_dropout_and_normal_tails() {
        for rate in [1.0 / 64.0, 0.25, 0.5, 0.875] {
            let Noise::Gaussian(gaussian) = Noise::new(NoiseKind::Gaussian, rate) else {
                panic!("expected Gaussian noise at rate {rate}")
            };
            let samples = gaussian
                .compute_factors()
                .map(|factor| (f64::from(factor) - 1.0) / (rate / (1.0 - rate)).sqrt());
            let compute_moment = |power| compute_mean(samples.iter().map(|z| z.powi(power)));
            assert!(
                compute_moment(1).abs() < 1e-7
                    && (compute_moment(2) - 1.0).abs() < 1e-7
                    && (compute_moment(4) - 3.0).abs() < 0.02
            );
            // The normal distribution's upper tail probabilities are 15.87%, 2.28% and 0.135%, of 4,096 levels.
            assert_eq!(
                [1.0, 2.0, 3.0].map(|threshold| samples.iter().filter(|&&z| z > threshold).count()),
                [650, 93, 6]
            );
        }
    }

    #[test]
    fn gaussian_samples_are_independent_and_match_reference_values() {
        let factors = sample_factors(NoiseKind::Gaussian, 0.5);
        let (samples, tolerance) =
            (Vec::from_iter(factors.iter().map(|factor| factor - 1.0)), 4.0 / 2e5f64.sqrt());
        assert!(compute_mean(samples.iter().copied()).abs() < tolerance);
        // The lags pair units within a word, in adjacent words, and in adjacent pixels.
        for lag in [1, 2, 3, 4, 100] {
            let iterate_pairs = || samples.iter().zip(&samples[lag..]);
            assert!(compute_mean(iterate_pairs().map(|(a, b)| a * b)).abs() < tolerance, "{lag}");
            assert!(
                compute_mean(iterate_pairs().map(|(a, b)| (a * a - 1.0) * (b * b - 1.0) / 2.0)).abs()
                    < tolerance,
                "{lag}"
            );
        }
        // From SciPy's `norm.ppf`, and SplitMix64 in Python.
        assert_eq!(
            [0, 1, 7, 199_999].map(|unit| factors[unit] as f32),
            [2.576_407, 1.505_128_6, 0.284_490_67, 0.714_942_1]
        );
    }
}
