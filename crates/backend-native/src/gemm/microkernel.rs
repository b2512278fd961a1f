//! The register-blocked GEMM microkernel: one generic loop, with an inner product per instruction set.
#![expect(unsafe_code)]

use bytemuck::{Pod, Zeroable, cast};
use pulp::{Arch, Simd};

use super::operand::{Lhs, Rhs};
use crate::simd::{ChannelBlock, SimdExt, Vector, prefetch, vectorized};

trait InnerProduct<S: Simd>: Copy {
    /// The register type of operands and accumulators.
    type Register: Pod;
    /// Whether the accumulators are integers, which must be multiplied by the operands' scales.
    const IS_SCALED: bool;

    fn accumulate(self, sum: Self::Register, lhs: Self::Register, rhs: Self::Register) -> Self::Register;

    fn to_f32(self, sum: Self::Register) -> S::f32s;
}

#[derive(Clone, Copy)]
struct F32Product<S>(S);

impl<S: Simd> InnerProduct<S> for F32Product<S> {
    type Register = S::f32s;
    const IS_SCALED: bool = false;

    #[inline(always)]
    fn accumulate(self, sum: S::f32s, lhs: S::f32s, rhs: S::f32s) -> S::f32s {
        self.0.mul_add_e_f32s(lhs, rhs, sum)
    }

    #[inline(always)]
    fn to_f32(self, sum: S::f32s) -> S::f32s {
        sum
    }
}

/// The `f32` implementation of [`super::GemmKernel::multiply`].
pub fn multiply_f32(arch: Arch, lhs: Lhs, rhs: Rhs, out: &mut [ChannelBlock], out_stride: usize) {
    vectorized!(arch, |simd| multiply_matrices(simd, F32Product(simd), lhs, rhs, out, out_stride))
}

#[cfg(target_arch = "x86_64")]
pub use x86::I16Kernel;

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::asm;
    use std::arch::x86_64::{__m256i, __m512i};

    use pulp::x86::{V3, V4};
    use pulp::{Arch, cast, f32x8, f32x16};

    use super::{ChannelBlock, InnerProduct, Lhs, Rhs, multiply_matrices};
    use crate::simd::as_fn_once;

    /// Instructions that multiply pairs of `i16` and accumulate in `i32`.
    #[derive(Clone, Copy, Debug)]
    pub enum I16Kernel {
        Avx2(V3),
        Vnni(Vnni),
    }

    /// A token that proves that the CPU supports AVX-512 VNNI.
    #[derive(Clone, Copy, Debug)]
    pub struct Vnni(V4);

    impl I16Kernel {
        /// Returns `None` if `arch` does not include AVX2.
        pub fn new(arch: Arch) -> Option<Self> {
            match arch {
                Arch::V4(simd) if is_x86_feature_detected!("avx512vnni") => Some(Self::Vnni(Vnni(simd))),
                Arch::V4(simd) => Some(Self::Avx2(*simd)),
                Arch::V3(simd) => Some(Self::Avx2(simd)),
                _ => None,
            }
        }

        /// Returns whether this kernel is faster than the `f32` kernel for `arch`.
        pub fn is_faster_than_f32(self, arch: Arch) -> bool {
            !matches!((self, arch), (Self::Avx2(_), Arch::V4(_)))
        }

        /// The `i16` implementation of [`crate::GemmKernel::multiply`].
        pub fn multiply(self, lhs: Lhs, rhs: Rhs, out: &mut [ChannelBlock], out_stride: usize) {
            match self {
                Self::Avx2(simd) => simd.vectorize(as_fn_once(
                    #[inline(always)]
                    || multiply_matrices(simd, simd, lhs, rhs, out, out_stride),
                )),
                // SAFETY: a `Vnni` is constructed only after AVX-512 and VNNI have been detected.
                Self::Vnni(vnni) => unsafe { multiply_with_vnni(vnni, lhs, rhs, out, out_stride) },
            }
        }
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,avx512vnni,bmi1,bmi2,lzcnt")]
    fn multiply_with_vnni(vnni: Vnni, lhs: Lhs, rhs: Rhs, out: &mut [ChannelBlock], out_stride: usize) {
        multiply_matrices(vnni.0, vnni, lhs, rhs, out, out_stride);
    }

    /// Uses inline assembly because the compiler would split the instruction in two to reduce its latency.
    #[inline]
    #[target_feature(enable = "avx512f,avx512vnni")]
    fn accumulate_pairs(mut sum: __m512i, lhs: __m512i, rhs: __m512i) -> __m512i {
        // SAFETY: the instruction accesses only these registers, and the function enables its target feature.
        unsafe {
            asm!("vpdpwssd {}, {}, {}", inout(zmm_reg) sum, in(zmm_reg) lhs, in(zmm_reg) rhs,
                options(pure, nomem, nostack, preserves_flags));
        }
        sum
    }

    impl InnerProduct<V4> for Vnni {
        type Register = __m512i;
        const IS_SCALED: bool = true;

        #[inline(always)]
        fn accumulate(self, sum: __m512i, lhs: __m512i, rhs: __m512i) -> __m512i {
            // SAFETY: a `Vnni` is constructed only after AVX-512 and VNNI have been detected.
            unsafe { accumulate_pairs(sum, lhs, rhs) }
        }

        #[inline(always)]
        fn to_f32(self, sum: __m512i) -> f32x16 {
            cast(self.0.avx512f._mm512_cvtepi32_ps(sum))
        }
    }

    impl InnerProduct<V3> for V3 {
        type Register = __m256i;
        const IS_SCALED: bool = true;

        #[inline(always)]
        fn accumulate(self, sum: __m256i, lhs: __m256i, rhs: __m256i) -> __m256i {
            self.avx2._mm256_add_epi32(sum, self.avx2._mm256_madd_epi16(lhs, rhs))
        }

        #[inline(always)]
        fn to_f32(self, sum: __m256i) -> f32x8 {
            cast(self.avx._mm256_cvtepi32_ps(sum))
        }
    }
}

/// The operands and the current output position. `column` and `out_stride` are in vectors.
struct GemmCursor<'a, S: Simd> {
    lhs: Lhs<'a>,
    rhs: Rhs<'a>,
    out: &'a mut [Vector<S>],
    out_stride: usize,
    row: usize,
    column: usize,
}

#[inline(always)]
fn multiply_matrices<S: Simd>(
    simd: S,
    inner_product: impl InnerProduct<S>,
    lhs: Lhs,
    rhs: Rhs,
    out: &mut [ChannelBlock],
    out_stride: usize,
) {
    // The accumulators and both operands must fit in the vector registers.
    let max_width = if S::REGISTER_COUNT >= 32 { 4 } else { 2 };
    let mut cursor = GemmCursor {
        lhs,
        rhs,
        out: simd.view_mut(out),
        out_stride: out_stride * S::VECTORS_PER_BLOCK,
        row: 0,
        column: 0,
    };
    let column_count = rhs.panel_count * S::VECTORS_PER_BLOCK;
    while cursor.column < column_count {
        let width = (column_count - cursor.column).min(max_width);
        match width {
            4 => multiply_columns::<S, 4>(simd, inner_product, &mut cursor),
            3 if S::VECTORS_PER_BLOCK == 1 => multiply_columns::<S, 3>(simd, inner_product, &mut cursor),
            2 => multiply_columns::<S, 2>(simd, inner_product, &mut cursor),
            _ => multiply_columns::<S, 1>(simd, inner_product, &mut cursor),
        }
        cursor.column += width;
    }
}

#[inline(always)]
fn multiply_columns<S: Simd, const WIDTH: usize>(
    simd: S,
    inner_product: impl InnerProduct<S>,
    cursor: &mut GemmCursor<S>,
) {
    cursor.row = 0;
    while cursor.row < cursor.lhs.row_count {
        cursor.row += match cursor.lhs.row_count - cursor.row {
            1 => multiply_block::<S, _, 1, WIDTH>(simd, inner_product, cursor),
            2 => multiply_block::<S, _, 2, WIDTH>(simd, inner_product, cursor),
            3 => multiply_block::<S, _, 3, WIDTH>(simd, inner_product, cursor),
            4 | 7 | 8 | 16 => multiply_block::<S, _, 4, WIDTH>(simd, inner_product, cursor),
            12 if WIDTH == 4 => multiply_block::<S, _, 4, WIDTH>(simd, inner_product, cursor),
            row_count if row_count == 5 || WIDTH == 4 => {
                multiply_block::<S, _, 5, WIDTH>(simd, inner_product, cursor)
            }
            _ => multiply_block::<S, _, 6, WIDTH>(simd, inner_product, cursor),
        };
    }
}

/// Computes one `HEIGHT` x `WIDTH` register block at the cursor and returns `HEIGHT`.
#[inline(always)]
fn multiply_block<S: Simd, I: InnerProduct<S>, const HEIGHT: usize, const WIDTH: usize>(
    simd: S,
    inner_product: I,
    cursor: &mut GemmCursor<S>,
) -> usize {
    let GemmCursor { lhs, rhs, out_stride, row, column, .. } = *cursor;
    let Lhs { row_stride, word_stride, .. } = lhs;
    // A register block spans either several panels or part of one.
    let column_stride = if S::VECTORS_PER_BLOCK == 1 { rhs.panel_stride } else { 1 };
    let offset = column / S::VECTORS_PER_BLOCK * rhs.panel_stride * S::VECTORS_PER_BLOCK
        + column % S::VECTORS_PER_BLOCK;
    let rows =
        &lhs.words[row * row_stride..][..(HEIGHT - 1) * row_stride + (rhs.word_count - 1) * word_stride + 1];
    let columns = &simd.view(rhs.data)[offset..]
        [..(WIDTH - 1) * column_stride + rhs.word_count * S::VECTORS_PER_BLOCK + 1];

    let out = &mut cursor.out[row * out_stride + column..][..(HEIGHT - 1) * out_stride + WIDTH];
    let mut scales = [0.0; HEIGHT];
    if I::IS_SCALED {
        (row..).zip(&mut scales).for_each(|(row, scale)| *scale = lhs.scales[row * lhs.scale_stride]);
    }

    let mut sums = [[I::Register::zeroed(); WIDTH]; HEIGHT];
    // Row blocks prefetch the next matrix's panels in round-robin order.
    let panel = (column + row / HEIGHT % WIDTH) / S::VECTORS_PER_BLOCK;
    let prefetch_base = &rhs.data[panel * rhs.panel_stride];
    for word in 0..rhs.word_count {
        prefetch(prefetch_base, rhs.word_count + 2 + word);
        let mut rhs_registers = [I::Register::zeroed(); WIDTH];
        for (column, value) in rhs_registers.iter_mut().enumerate() {
            // SAFETY: `columns` was sliced above to include the maximum of these indices.
            *value = cast(
                unsafe { columns.get_unchecked(column * column_stride + (1 + word) * S::VECTORS_PER_BLOCK) }
                    .0,
            );
        }
        for (row, sums) in sums.iter_mut().enumerate() {
            // SAFETY: `rows` was sliced above to include the maximum of these indices.
            let lhs_register =
                cast(simd.splat_f32s(unsafe { *rows.get_unchecked(row * row_stride + word * word_stride) }));
            for column in 0..WIDTH {
                sums[column] = inner_product.accumulate(sums[column], lhs_register, rhs_registers[column]);
            }
        }
    }
    for row in 0..HEIGHT {
        for column in 0..WIDTH {
            let sum = Vector(inner_product.to_f32(sums[row][column]), simd);
            let sum = if I::IS_SCALED { sum * scales[row] * columns[column * column_stride] } else { sum };
            // SAFETY: `out` was sliced above to include the maximum of these indices.
            unsafe { *out.get_unchecked_mut(row * out_stride + column) = sum };
        }
    }
    HEIGHT
}
