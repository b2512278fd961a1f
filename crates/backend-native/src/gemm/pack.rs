//! Packs `f32` values into a GEMM kernel's operand format.
//!
//! In the 16-bit formats, a word pairs a value with the one 16 positions later, which needs no shuffle. A
//! final unpaired channel block pairs its own two halves.
//!
//! **i16.** Each row or column is scaled to a norm of 2^15, so no value overflows and, by the Cauchy-Schwarz
//! inequality, no dot product does. A typical value retains about 13 bits.
//!
//! **bf16.** 8 significant bits are too few for the Winograd transforms, so each value is split into a high
//! part and a remainder. A row stores all the high parts, then all the remainders.

use mcctl_backend_api::Precision;
use pulp::Simd;

use super::kernel::GemmKernel;
use super::operand::{Operand, count_pairs};
use super::packed::PackedRows;
use crate::simd::{
    ChannelBlock, LANES, SimdExt, Vector, count_channel_blocks, flatten, flatten_mut, transpose_tile,
    vectorized,
};

/// Slightly less than 2^15, to allow for rounding error in the norm.
const INTEGER_NORM: f32 = 32_760.0;
/// Greater than any sum of squares that underflow, so that a norm is never underestimated.
const MIN_SUM_OF_SQUARES: f32 = 1e-32;
/// Adding this to a value puts the nearest integer in the low mantissa bits.
const ROUNDING_BIAS: f32 = 1.5 * (1 << 23) as f32;
const HIGH_HALF_MASK: u32 = 0xFFFF_0000;
/// The number of channel blocks needed for one value per matrix in the largest batch.
const MAX_MATRIX_BLOCKS: usize = 3;
/// The number of matrices with interleaved accumulators, which hides the multiply-add latency.
const UNROLL_FACTOR: usize = 4;

impl GemmKernel {
    /// Packs one panel of each matrix from `values[row, matrix]`.
    pub(crate) fn pack_panel<const MATRIX_COUNT: usize>(
        self,
        values: &[[ChannelBlock; MATRIX_COUNT]],
        operand: Operand,
        out: &mut [ChannelBlock],
    ) {
        let matrix_stride = 1 + self.count_words(values.len());
        let groups = out[..MATRIX_COUNT * matrix_stride]
            .chunks_mut(UNROLL_FACTOR * matrix_stride)
            .zip((0..).step_by(UNROLL_FACTOR));
        vectorized!(self.arch, |simd| for (out, first_matrix) in groups {
            let packer = PanelPacker {
                values,
                first_matrix: first_matrix.min(MATRIX_COUNT - PanelPacker::<MATRIX_COUNT>::WIDTH),
                matrix_stride,
            };
            match self.precision() {
                Precision::I16 => packer.pack_i16(simd, out),
                Precision::Bf16 => packer.pack_bf16(simd, operand, out),
                _ => packer.pack_f32(out),
            }
        })
    }
}

impl<const MATRIX_COUNT: usize> PackedRows<MATRIX_COUNT> {
    /// Packs one row of each matrix from `values[channel block, matrix]`, whose last channel block must be
    /// zero.
    #[inline(always)]
    pub fn pack_row<S: Simd>(&mut self, simd: S, values: &[[ChannelBlock; MATRIX_COUNT]], row: usize) {
        let (row_stride, channel_block_count, precision) =
            (self.row_stride, count_channel_blocks(self.depth), self.gemm_kernel.precision());
        let (matrix_stride, out) = (self.row_capacity * row_stride, &mut self.data[row * row_stride..]);
        if precision == Precision::F32 {
            for (channel_block, values) in values[..channel_block_count].iter().enumerate() {
                for (matrix, value) in values.iter().enumerate() {
                    out[matrix * matrix_stride + channel_block] = *value;
                }
            }
            return;
        }
        let mut inverse_scales = [ChannelBlock::default(); MAX_MATRIX_BLOCKS];
        if precision == Precision::I16 {
            let mut scales = compute_sums_of_squares(simd, &values[..channel_block_count]);
            for (scale, inverse_scale) in
                simd.view_mut(&mut scales).iter_mut().zip(simd.view_mut(&mut inverse_scales))
            {
                (*scale, *inverse_scale) = compute_quantization_scales(*scale);
            }
            self.scales[row].copy_from_slice(&flatten(&scales)[..MATRIX_COUNT]);
        }
        for block_pair in 0..channel_block_count.div_ceil(2) {
            let pair_offset = if 2 * block_pair + 1 < channel_block_count {
                MATRIX_COUNT * LANES
            } else {
                count_pairs(self.depth) % LANES
            };
            let second = &flatten(values[2 * block_pair..].as_flattened())[pair_offset..]
                .as_chunks::<LANES>()
                .0[..MATRIX_COUNT];
            let (first, out) = (&values[2 * block_pair], &mut out[block_pair..]);
            for vector_index in 0..S::VECTORS_PER_BLOCK {
                if precision == Precision::I16 {
                    for matrix in 0..MATRIX_COUNT {
                        let (first, second) = (
                            simd.get(&first[matrix], vector_index),
                            simd.load_unaligned(&second[matrix], vector_index * S::F32_LANES),
                        );
                        *simd.get_mut(&mut out[matrix * matrix_stride], vector_index) =
                            quantize_pair(first, second, simd.splat(flatten(&inverse_scales)[matrix]));
                    }
                } else {
                    for matrix in 0..MATRIX_COUNT {
                        let (high, remainder) = split_bf16(
                            simd.get(&first[matrix], vector_index),
                            simd.load_unaligned(&second[matrix], vector_index * S::F32_LANES),
                        );
                        *simd.get_mut(&mut out[matrix * matrix_stride], vector_index) = high;
                        *simd.get_mut(&mut out[matrix * matrix_stride + row_stride / 2], vector_index) =
                            remainder;
                    }
                }
            }
        }
    }
}

/// Returns each matrix's sum of squares.
#[inline(always)]
fn compute_sums_of_squares<S: Simd, const MATRIX_COUNT: usize>(
    simd: S,
    values: &[[ChannelBlock; MATRIX_COUNT]],
) -> [ChannelBlock; MAX_MATRIX_BLOCKS] {
    let mut sums_of_squares = [ChannelBlock::default(); MAX_MATRIX_BLOCKS];
    for group_index in 0..MATRIX_COUNT.div_ceil(UNROLL_FACTOR) {
        let mut sums = [simd.splat(0.0); UNROLL_FACTOR];
        for channel_blocks in values {
            for (index, sum) in sums.iter_mut().enumerate() {
                for vector_index in 0..S::VECTORS_PER_BLOCK {
                    let value = simd.get(
                        &channel_blocks[(group_index * UNROLL_FACTOR + index).min(MATRIX_COUNT - 1)],
                        vector_index,
                    );
                    *sum = value.mul_add(value, *sum);
                }
            }
        }
        for (index, sum) in sums.iter().enumerate() {
            flatten_mut(&mut sums_of_squares)[group_index * UNROLL_FACTOR + index] = sum.sum();
        }
    }
    sums_of_squares
}

/// Packs one panel of up to [`UNROLL_FACTOR`] consecutive matrices.
struct PanelPacker<'a, const MATRIX_COUNT: usize> {
    values: &'a [[ChannelBlock; MATRIX_COUNT]],
    first_matrix: usize,
    /// The distance between packed matrices, in channel blocks.
    matrix_stride: usize,
}

impl<const MATRIX_COUNT: usize> PanelPacker<'_, MATRIX_COUNT> {
    const WIDTH: usize = if MATRIX_COUNT.is_multiple_of(UNROLL_FACTOR) {
        UNROLL_FACTOR
    } else {
        assert!(MATRIX_COUNT < UNROLL_FACTOR);
        MATRIX_COUNT
    };

    #[inline(always)]
    fn pack_f32(&self, out: &mut [ChannelBlock]) {
        for (word, row) in self.values.iter().enumerate() {
            for (matrix, value) in row[self.first_matrix..][..Self::WIDTH].iter().enumerate() {
                out[matrix * self.matrix_stride + 1 + word] = *value;
            }
        }
    }

    #[inline(always)]
    fn pack_i16<S: Simd>(&self, simd: S, out: &mut [ChannelBlock]) {
        for vector_index in 0..S::VECTORS_PER_BLOCK {
            let mut inverse_scales = [simd.splat(0.0); UNROLL_FACTOR];
            for row in self.values {
                for (sum_of_squares, value) in
                    inverse_scales.iter_mut().zip(&row[self.first_matrix..][..Self::WIDTH])
                {
                    *sum_of_squares =
                        simd.get(value, vector_index).mul_add(simd.get(value, vector_index), *sum_of_squares);
                }
            }
            for (matrix, inverse_scale) in inverse_scales[..Self::WIDTH].iter_mut().enumerate() {
                (*simd.get_mut(&mut out[matrix * self.matrix_stride], vector_index), *inverse_scale) =
                    compute_quantization_scales(*inverse_scale);
            }
            self.for_each_pair(
                simd,
                vector_index,
                #[inline(always)]
                |matrix, offset, first, second| {
                    *simd.get_mut(&mut out[offset], vector_index) =
                        quantize_pair(first, second, inverse_scales[matrix]);
                },
            );
        }
    }

    #[inline(always)]
    fn pack_bf16<S: Simd>(&self, simd: S, operand: Operand, out: &mut [ChannelBlock]) {
        let half_stride = self.matrix_stride / 2;
        for vector_index in 0..S::VECTORS_PER_BLOCK {
            self.for_each_pair(
                simd,
                vector_index,
                #[inline(always)]
                |_, offset, first, second| {
                    (
                        *simd.get_mut(&mut out[offset], vector_index),
                        *simd.get_mut(&mut out[offset + half_stride], vector_index),
                    ) = split_bf16(first, second);
                },
            );
        }
        for matrix in out.chunks_mut(self.matrix_stride) {
            for words in matrix[1..].chunks_mut(half_stride) {
                words[count_pairs(self.values.len())..].fill(ChannelBlock::default());
                if operand == Operand::Lhs {
                    for tile in words.as_chunks_mut().0 {
                        transpose_tile(tile);
                    }
                }
            }
        }
    }

    /// Calls `visit(matrix, offset, first, second)` for each output word.
    #[inline(always)]
    fn for_each_pair<S: Simd>(
        &self,
        simd: S,
        vector_index: usize,
        mut visit: impl FnMut(usize, usize, Vector<S>, Vector<S>),
    ) {
        for (group_index, rows) in self.values.chunks(2 * LANES).enumerate() {
            let (first, second) = rows.split_at(count_pairs(rows.len()));
            for (word, first) in first.iter().enumerate() {
                let second =
                    second.get(word).map_or(&[ChannelBlock([0.0; LANES]); UNROLL_FACTOR][..], |row| {
                        &row[self.first_matrix..]
                    });
                let (first, second) = (&first[self.first_matrix..][..Self::WIDTH], &second[..Self::WIDTH]);
                for matrix in 0..Self::WIDTH {
                    let offset = matrix * self.matrix_stride + 1 + group_index * LANES + word;
                    visit(
                        matrix,
                        offset,
                        simd.get(&first[matrix], vector_index),
                        simd.get(&second[matrix], vector_index),
                    );
                }
            }
        }
    }
}

/// Returns the quantization scale and its inverse.
#[inline(always)]
fn compute_quantization_scales<S: Simd>(sum_of_squares: Vector<S>) -> (Vector<S>, Vector<S>) {
    let simd = sum_of_squares.1;
    let scale = (sum_of_squares + simd.splat(MIN_SUM_OF_SQUARES)).sqrt() * INTEGER_NORM.recip();
    // A scale of 0 for an all-zero row prevents subnormal products of scales, which are slow.
    (scale.zero_unless_above(sum_of_squares, 0.0), simd.splat(1.0) / scale)
}

#[inline(always)]
fn quantize_pair<S: Simd>(first: Vector<S>, second: Vector<S>, inverse_scale: Vector<S>) -> Vector<S> {
    let simd = inverse_scale.1;
    let (first, second) = (
        first.mul_add(inverse_scale, simd.splat(ROUNDING_BIAS)),
        second.mul_add(inverse_scale, simd.splat(ROUNDING_BIAS)),
    );
    let second = Vector::from_bits(simd, simd.wrapping_dyn_shl_u32s(second.to_bits(), simd.splat_u32s(16)));
    first & simd.splat_bits(!HIGH_HALF_MASK) | second
}

/// Returns the packed high parts and the packed remainders.
#[inline(always)]
fn split_bf16<S: Simd>(first: Vector<S>, second: Vector<S>) -> (Vector<S>, Vector<S>) {
    let (first_high, second_high) = (round_to_bf16(first), round_to_bf16(second));
    (pack_bf16_pair(first_high, second_high), pack_bf16_pair(first - first_high, second - second_high))
}

#[inline(always)]
fn round_to_bf16<S: Simd>(value: Vector<S>) -> Vector<S> {
    let simd = value.1;
    Vector::from_bits(simd, simd.add_u32s(value.to_bits(), simd.splat_u32s(0x8000)))
        & simd.splat_bits(HIGH_HALF_MASK)
}

#[inline(always)]
fn pack_bf16_pair<S: Simd>(first: Vector<S>, second: Vector<S>) -> Vector<S> {
    let simd = first.1;
    Vector::from_bits(simd, simd.wrapping_dyn_shr_u32s(first.to_bits(), simd.splat_u32s(16)))
        | second & simd.splat_bits(HIGH_HALF_MASK)
}
