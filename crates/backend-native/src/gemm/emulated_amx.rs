//! A software implementation of the AMX instructions, which tests AMX's packing and loop order on any CPU.

use std::array;

use super::amx::{TileRegisters, multiply_bf16};
use super::operand::{Lhs, Rhs};
use crate::simd::{ChannelBlock, LANES};

/// Runs the AMX GEMM loop on emulated tile registers.
pub fn multiply_emulated(lhs: Lhs, rhs: Rhs, out: &mut [ChannelBlock], out_stride: usize) {
    multiply_bf16(&mut EmulatedTiles([[ChannelBlock::default(); LANES]; 8]), lhs, rhs, out, out_stride);
}

struct EmulatedTiles([[ChannelBlock; LANES]; 8]);

impl TileRegisters for EmulatedTiles {
    fn zero_tile<const TILE: usize>(&mut self) {
        self.0[TILE].fill(ChannelBlock::default());
    }

    fn load_tile<const TILE: usize>(&mut self, words: &[f32], stride: usize) {
        self.0[TILE] = array::from_fn(|row| ChannelBlock(array::from_fn(|word| words[row * stride + word])));
    }

    fn store_tile<const TILE: usize>(&mut self, words: &mut [f32], stride: usize) {
        for (row, tile_row) in self.0[TILE].iter().enumerate() {
            words[row * stride..][..LANES].copy_from_slice(&tile_row.0);
        }
    }

    /// Follows Intel's specification of `tdpbf16ps`.
    fn multiply_accumulate<const SUM: usize, const LHS: usize, const RHS: usize>(&mut self) {
        let unpack_pair = |word: f32| [word.to_bits() << 16, word.to_bits() >> 16 << 16].map(f32::from_bits);
        // Unpacking each row once lets the inner loop vectorize.
        let rhs = self.0[RHS].map(|row| [0, 1].map(|half| row.0.map(|word| unpack_pair(word)[half])));
        for row in 0..LANES {
            let mut sums = self.0[SUM][row].0;
            for (&word, [low, high]) in self.0[LHS][row].0.iter().zip(&rhs) {
                let lhs = unpack_pair(word);
                sums = array::from_fn(|lane| sums[lane] + (lhs[0] * low[lane] + lhs[1] * high[lane]));
            }
            self.0[SUM][row].0 = sums;
        }
    }
}
