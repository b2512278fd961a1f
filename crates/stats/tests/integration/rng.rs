//! A seeded random number generator for synthetic responses.

use ndarray::{Array2, ArrayViewMut2};

/// The SplitMix64 generator, whose field is its state.
pub struct SplitMix64(pub u64);

impl SplitMix64 {
    /// Advances the state, and returns 64 random bits.
    pub fn next_u64(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    /// Returns a uniformly distributed index in `0..bound`.
    pub fn sample_index(&mut self, bound: usize) -> usize {
        ((u128::from(self.next_u64()) * bound as u128) >> 64) as usize
    }

    /// Returns approximately normal values: each is the sum of four uniform variates, scaled to variance 1.
    pub fn sample_normal(&mut self, row_count: usize, column_count: usize) -> Array2<f32> {
        Array2::from_shape_simple_fn((row_count, column_count), || {
            let bits = self.next_u64();
            let sum: u64 = [0, 16, 32, 48].iter().map(|shift| (bits >> shift) & 0xffff).sum();
            (sum as f32 / 65535.0 - 2.0) * 3f32.sqrt()
        })
    }

    /// Permutes each column independently.
    pub fn shuffle_columns(&mut self, mut responses: ArrayViewMut2<f32>) {
        for mut column in responses.columns_mut() {
            (1..column.len()).rev().for_each(|trial| column.swap(trial, self.sample_index(trial + 1)));
        }
    }
}
