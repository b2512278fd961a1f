//! Counter-based random number generation: a value depends only on its key and counter, never on
//! the values generated before it.

/// SplitMix64's increment.
pub const GAMMA: u64 = 0x9E37_79B9_7F4A_7C15;
/// The `(shift, multiplier)` of each round of SplitMix64's finalizer: `z = (z ^ z >> shift) * multiplier`.
pub const MIX_ROUNDS: [(u32, u64); 2] = [(30, 0xBF58_476D_1CE4_E5B9), (27, 0x94D0_49BB_1331_11EB)];
/// The shift of the finalizer's last step: `z ^ z >> LAST_SHIFT`.
pub const LAST_SHIFT: u32 = 31;

/// Separates the random streams derived from one seed. Every stored result depends on the
/// discriminants, so they must never change.
#[derive(Clone, Copy, Debug)]
pub enum RngPurpose {
    Gratings = 1,
    Subset = 2,
    Folds = 3,
    Neurons = 4,
    InitialWeights = 5,
    BatchOrder = 6,
    Augmentation = 7,
    TrainingMasks = 8,
    TestMasks = 9,
    VariabilityMasks = 10,
    AccuracyMasks = 11,
    ShuffleMasks = 12,
    SaturationMasks = 13,
    InputNoise = 14,
    TrialOrder = 15,
    DecoderNeurons = 16,
    Resampling = 17,
    Comparison = 18,
}

/// Identifies a stream of random values, which is indexed by a counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RngKey(pub u64);

impl RngKey {
    /// Derives the root key of `purpose` from a user's `seed`.
    pub fn new(seed: u64, purpose: RngPurpose) -> Self {
        Self(mix_bits(seed.wrapping_add(GAMMA))).fold_in(purpose as usize)
    }

    /// Derives an independent stream for the fold, epoch, stimulus, trial or layer `index`.
    pub fn fold_in(self, index: usize) -> Self {
        // Mixed twice, so that a derived key differs from the parent stream's outputs.
        Self(mix_bits(!self.random_u64(index as u64)))
    }

    /// Returns the SplitMix64 output at position `counter`.
    #[inline(always)]
    pub fn random_u64(self, counter: u64) -> u64 {
        mix_bits(self.0.wrapping_add(GAMMA.wrapping_mul(counter)))
    }

    /// Returns a uniform sample in [0, 1).
    pub fn uniform(self, counter: u64) -> f64 {
        (self.random_u64(counter) >> 11) as f64 / (1u64 << 53) as f64
    }

    /// Returns a uniform sample in [-1, 1).
    pub fn uniform_signed(self, counter: u64) -> f64 {
        2.0 * self.uniform(counter) - 1.0
    }

    /// Returns a standard normal sample (Box-Muller transform), bit-identical on every platform.
    pub fn normal(self, counter: u64) -> f64 {
        let radius = (-2.0 * libm::log(1.0 - self.uniform(2 * counter))).sqrt();
        radius * libm::cos(std::f64::consts::TAU * self.uniform(2 * counter + 1))
    }

    /// Shuffles `items` in place (Fisher-Yates).
    pub fn shuffle<T>(self, items: &mut [T]) {
        for index in 1..items.len() {
            let swap_index = (u128::from(self.random_u64(index as u64)) * (index as u128 + 1)) >> 64;
            items.swap(index, swap_index as usize);
        }
    }

    /// Returns a uniformly random permutation of `0..length`.
    pub fn permutation(self, length: usize) -> Vec<usize> {
        let mut indices: Vec<usize> = (0..length).collect();
        self.shuffle(&mut indices);
        indices
    }

    /// Samples up to `max_count` indices from `0..length` without replacement, in random order. A
    /// smaller sample is a prefix of a larger one.
    pub fn sample(self, length: usize, max_count: usize) -> Vec<usize> {
        let mut sampled_indices = self.permutation(length);
        sampled_indices.truncate(max_count);
        sampled_indices
    }

    /// Returns the indices of [`Self::sample`] in ascending order.
    pub fn sorted_sample(self, length: usize, max_count: usize) -> Vec<usize> {
        let mut sampled_indices = self.sample(length, max_count);
        sampled_indices.sort_unstable();
        sampled_indices
    }
}

#[inline(always)]
fn mix_bits(state: u64) -> u64 {
    let z =
        MIX_ROUNDS.iter().fold(state, |z, &(shift, multiplier)| (z ^ (z >> shift)).wrapping_mul(multiplier));
    z ^ (z >> LAST_SHIFT)
}

#[cfg(test)]
mod tests {
    use super::*;
    use itertools::Itertools;

    #[test]
    fn random_u64_matches_splitmix64() {
        assert_eq!(
            [1, 2].map(|counter| RngKey(1234567).random_u64(counter)),
            [6457827717110365317, 3203168211198807973]
        );
    }

    #[test]
    fn permutations_are_uniformly_distributed() {
        let key = RngKey::new(0, RngPurpose::TrialOrder);
        let permutation_counts = (0..6000).map(|index| key.fold_in(index).permutation(3)).counts();
        assert_eq!(permutation_counts.len(), 6);
        assert!(
            permutation_counts.values().all(|count| (880..1120).contains(count)),
            "{permutation_counts:?}"
        );
    }

    #[test]
    fn samples_are_nested_and_capped_at_the_length() {
        let key = RngKey::new(0, RngPurpose::Neurons);
        assert!(key.sample(50, 20).starts_with(&key.sample(50, 5)));
        assert_eq!(key.sorted_sample(4, 100), [0, 1, 2, 3]);
    }

    #[test]
    fn normal_samples_have_unit_variance() {
        let key = RngKey::new(0, RngPurpose::InputNoise);
        let compute_moment =
            |power| (0..40_000).map(|counter| key.normal(counter).powi(power)).sum::<f64>() / 40_000.0;
        assert!(
            compute_moment(1).abs() < 0.02
                && (compute_moment(2) - 1.0).abs() < 0.03
                && (compute_moment(4) - 3.0).abs() < 0.2
        );
    }
}
