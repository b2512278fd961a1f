//! GEMM on AMX's eight tile registers of 16 x 16 words.
//!
//! With each value split in two, a product is high x high + remainder x high + high x remainder. Tiles 0 to 3
//! are the accumulators of four panels, 4 and 5 the left operand, and 6 and 7 the right.

use super::operand::{Lhs, Rhs};
use crate::simd::{ChannelBlock, LANES, flatten, flatten_mut, prefetch};

/// The AMX instructions that [`multiply_bf16`] uses.
pub trait TileRegisters {
    fn zero_tile<const TILE: usize>(&mut self);

    /// Rows are `stride` words apart.
    fn load_tile<const TILE: usize>(&mut self, words: &[f32], stride: usize);

    fn store_tile<const TILE: usize>(&mut self, words: &mut [f32], stride: usize);

    fn multiply_accumulate<const SUM: usize, const LHS: usize, const RHS: usize>(&mut self);
}

/// The bf16 implementation of [`super::GemmKernel::multiply`].
pub fn multiply_bf16(
    tiles: &mut impl TileRegisters,
    lhs: Lhs,
    rhs: Rhs,
    out: &mut [ChannelBlock],
    out_stride: usize,
) {
    // If the left operand's `row_stride` is 1, each 16 x 16 tile was transposed during packing.
    let (row_stride, tile_stride) = (lhs.row_stride.max(LANES), lhs.word_stride * LANES);
    let (tile_count, panel_count) = (rhs.word_count / (2 * LANES), rhs.panel_count);
    for row in (0..lhs.row_count).step_by(LANES) {
        tiles.zero_tile::<0>();
        tiles.zero_tile::<1>();
        tiles.zero_tile::<2>();
        tiles.zero_tile::<3>();
        for tile_index in 0..tile_count {
            let get_lhs_tile = |tile_index: usize| &lhs.words[row * row_stride + tile_index * tile_stride..];
            tiles.load_tile::<4>(get_lhs_tile(tile_index), row_stride);
            tiles.load_tile::<5>(get_lhs_tile(tile_count + tile_index), row_stride);
            let get_rhs_tiles = |panel: usize| {
                [tile_index, tile_count + tile_index]
                    .map(|tile_index| flatten(&rhs.data[panel * rhs.panel_stride + 1 + tile_index * LANES..]))
            };
            for panel in 0..panel_count {
                // Row groups prefetch the next matrix in round-robin order.
                for word in (row / LANES..2 * LANES).step_by(lhs.row_count.div_ceil(LANES)) {
                    prefetch(
                        &rhs.data[panel * rhs.panel_stride],
                        rhs.word_count + 2 + 2 * LANES * tile_index + word,
                    );
                }
                match panel {
                    0 => accumulate_panel::<0>(tiles, get_rhs_tiles(panel)),
                    1 => accumulate_panel::<1>(tiles, get_rhs_tiles(panel)),
                    2 => accumulate_panel::<2>(tiles, get_rhs_tiles(panel)),
                    _ => accumulate_panel::<3>(tiles, get_rhs_tiles(panel)),
                }
            }
        }
        for panel in 0..panel_count {
            let (out, stride) = (flatten_mut(&mut out[row * out_stride + panel..]), out_stride * LANES);
            match panel {
                0 => tiles.store_tile::<0>(out, stride),
                1 => tiles.store_tile::<1>(out, stride),
                2 => tiles.store_tile::<2>(out, stride),
                _ => tiles.store_tile::<3>(out, stride),
            }
        }
    }
}

#[inline(always)]
fn accumulate_panel<const SUM: usize>(tiles: &mut impl TileRegisters, [high, remainder]: [&[f32]; 2]) {
    tiles.load_tile::<6>(high, LANES);
    tiles.load_tile::<7>(remainder, LANES);
    tiles.multiply_accumulate::<SUM, 4, 6>();
    tiles.multiply_accumulate::<SUM, 5, 6>();
    tiles.multiply_accumulate::<SUM, 4, 7>();
}

#[cfg(target_arch = "x86_64")]
pub use x86::Amx;

#[cfg(target_arch = "x86_64")]
#[expect(unsafe_code)]
mod x86 {
    use std::arch::asm;
    use std::arch::x86_64::__cpuid_count;

    use pulp::Arch;

    use super::{ChannelBlock, LANES, Lhs, Rhs, TileRegisters, multiply_bf16};

    /// The tile configuration: palette 1, with eight tiles of 16 rows by 64 bytes.
    static TILE_CONFIG: [u8; 64] = {
        let (mut config, mut tile) = ([0; 64], 0);
        config[0] = 1;
        while tile < 8 {
            (config[16 + 2 * tile], config[48 + tile]) = (64, 16);
            tile += 1;
        }
        config
    };

    /// A token that proves that the CPU supports AMX-BF16 and that Linux permits this process to use it.
    #[derive(Clone, Copy, Debug)]
    pub struct Amx(());

    /// A token that also proves that this thread has loaded [`TILE_CONFIG`].
    struct ConfiguredTiles(());

    impl Amx {
        /// Requests permission to use AMX. Returns `None` if it is unsupported or denied.
        pub fn new(arch: Arch) -> Option<Self> {
            const BF16_AND_TILE_MASK: u32 = 1 << 22 | 1 << 24;
            const REQUEST_PERMISSION: libc::c_long = 0x1023;
            const TILE_DATA: libc::c_long = 18;
            let is_granted = matches!(arch, Arch::V4(_))
                && __cpuid_count(7, 0).edx & BF16_AND_TILE_MASK == BF16_AND_TILE_MASK
                // SAFETY: this request takes no pointer and only enlarges the XSAVE state.
                && unsafe { libc::syscall(libc::SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) } == 0;
            is_granted.then_some(Self(()))
        }

        /// Runs the bf16 GEMM on the hardware tile registers.
        pub fn multiply(self, lhs: Lhs, rhs: Rhs, out: &mut [ChannelBlock], out_stride: usize) {
            let mut config = [0u8; 64];
            // SAFETY: `self` proves AMX support. Each instruction accesses only the 64 bytes passed to it,
            // and the compiler does not allocate tile registers.
            unsafe {
                // Loading the configuration is slow, but another library may have changed it.
                asm!("sttilecfg [{}]", in(reg) config.as_mut_ptr(), options(nostack, preserves_flags));
                if config != TILE_CONFIG {
                    asm!("ldtilecfg [{}]", in(reg) TILE_CONFIG.as_ptr(), options(readonly, nostack, preserves_flags));
                }
            }
            multiply_bf16(&mut ConfiguredTiles(()), lhs, rhs, out, out_stride);
        }
    }

    impl TileRegisters for ConfiguredTiles {
        #[inline(always)]
        fn zero_tile<const TILE: usize>(&mut self) {
            // SAFETY: `self` proves AMX support, and the instruction accesses only a tile register.
            unsafe { asm!("tilezero tmm{}", const TILE, options(nomem, nostack, preserves_flags)) }
        }

        #[inline(always)]
        fn load_tile<const TILE: usize>(&mut self, words: &[f32], stride: usize) {
            let words = &words[..(LANES - 1) * stride + LANES];
            // SAFETY: `self` proves AMX support, and `words` includes the end of the last row.
            unsafe {
                asm!("tileloadd tmm{}, [{} + {} * 4]", const TILE, in(reg) words.as_ptr(), in(reg) stride,
                    options(readonly, nostack, preserves_flags));
            }
        }

        #[inline(always)]
        fn store_tile<const TILE: usize>(&mut self, words: &mut [f32], stride: usize) {
            let words = &mut words[..(LANES - 1) * stride + LANES];
            // SAFETY: `self` proves AMX support, and `words` includes the end of the last row.
            unsafe {
                asm!("tilestored [{} + {} * 4], tmm{}", in(reg) words.as_mut_ptr(), in(reg) stride, const TILE,
                    options(nostack, preserves_flags));
            }
        }

        #[inline(always)]
        fn multiply_accumulate<const SUM: usize, const LHS: usize, const RHS: usize>(&mut self) {
            // SAFETY: `self` proves AMX support, and the instruction accesses only equally shaped tile
            // registers.
            unsafe {
                asm!("tdpbf16ps tmm{}, tmm{}, tmm{}", const SUM, const LHS, const RHS,
                    options(nomem, nostack, preserves_flags));
            }
        }
    }
}
