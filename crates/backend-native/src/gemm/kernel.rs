//! Dispatches a GEMM to the implementation for one precision and instruction set.

use std::fmt;

use mcctl_backend_api::Precision;
use mcctl_model::Choice;
use pulp::Arch;

#[cfg(target_arch = "x86_64")]
use super::amx;
#[cfg(any(test, feature = "testing"))]
use super::emulated_amx;
use super::microkernel;
use super::operand::{Lhs, Rhs, count_pairs};
use crate::simd::{ChannelBlock, LANES};

/// A GEMM implementation. A value exists only if this CPU supports its instructions.
#[derive(Clone, Copy, Debug)]
pub struct GemmKernel {
    pub(crate) arch: Arch,
    variant: KernelVariant,
}

#[derive(Clone, Copy, Debug)]
enum KernelVariant {
    F32,
    #[cfg(target_arch = "x86_64")]
    I16(microkernel::I16Kernel),
    #[cfg(target_arch = "x86_64")]
    Amx(amx::Amx),
    /// A software implementation of the AMX instructions, for tests.
    #[cfg(any(test, feature = "testing"))]
    EmulatedAmx,
}

impl GemmKernel {
    /// Returns the kernels that this CPU supports with instructions no wider than `arch`, fastest first.
    pub fn list_available_kernels(arch: Arch) -> Vec<Self> {
        let mut variants = vec![KernelVariant::F32];
        #[cfg(target_arch = "x86_64")]
        {
            if let Some(i16_kernel) = microkernel::I16Kernel::new(arch) {
                variants.insert(
                    usize::from(!i16_kernel.is_faster_than_f32(arch)),
                    KernelVariant::I16(i16_kernel),
                );
            }
            variants.splice(..0, amx::Amx::new(arch).map(KernelVariant::Amx));
        }
        variants.into_iter().map(|variant| Self { arch, variant }).collect()
    }

    /// Returns a kernel with AMX's packing and loop order whose tile registers are arrays in memory.
    #[cfg(any(test, feature = "testing"))]
    pub fn with_emulated_amx(arch: Arch) -> Self {
        Self { arch, variant: KernelVariant::EmulatedAmx }
    }

    /// Returns the numeric format of this kernel's operands.
    pub fn precision(self) -> Precision {
        match self.variant {
            KernelVariant::F32 => Precision::F32,
            #[cfg(target_arch = "x86_64")]
            KernelVariant::I16(_) => Precision::I16,
            #[cfg(target_arch = "x86_64")]
            KernelVariant::Amx(_) => Precision::Bf16,
            #[cfg(any(test, feature = "testing"))]
            KernelVariant::EmulatedAmx => Precision::Bf16,
        }
    }

    /// Returns whether this kernel uses hardware vector instructions.
    pub fn is_vectorized(self) -> bool {
        match self.variant {
            #[cfg(any(test, feature = "testing"))]
            KernelVariant::EmulatedAmx => false,
            _ => !matches!(self.arch, Arch::Scalar),
        }
    }

    /// Returns the `f32` kernel with the same instruction set.
    pub(crate) fn to_f32_kernel(self) -> Self {
        Self { variant: KernelVariant::F32, ..self }
    }

    /// Returns the number of packed words in a row of `depth` values.
    pub(super) fn count_words(self, depth: usize) -> usize {
        match self.precision() {
            Precision::I16 => count_pairs(depth),
            Precision::Bf16 => 2 * count_pairs(depth).next_multiple_of(LANES),
            _ => depth,
        }
    }

    /// Writes `out[row, panel]`, with rows `out_stride` channel blocks apart. AMX accesses rows in groups of
    /// 16, so `out` must have [`PADDING_ROWS`] extra rows.
    #[inline(always)]
    pub(crate) fn multiply(self, lhs: Lhs, rhs: Rhs, out: &mut [ChannelBlock], out_stride: usize) {
        match self.variant {
            KernelVariant::F32 => microkernel::multiply_f32(self.arch, lhs, rhs, out, out_stride),
            #[cfg(target_arch = "x86_64")]
            KernelVariant::I16(i16_kernel) => i16_kernel.multiply(lhs, rhs, out, out_stride),
            #[cfg(target_arch = "x86_64")]
            KernelVariant::Amx(amx) => amx.multiply(lhs, rhs, out, out_stride),
            #[cfg(any(test, feature = "testing"))]
            KernelVariant::EmulatedAmx => emulated_amx::multiply_emulated(lhs, rhs, out, out_stride),
        }
    }
}

impl fmt::Display for GemmKernel {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let instruction_set = match (self.variant, self.arch) {
            #[cfg(any(test, feature = "testing"))]
            (KernelVariant::EmulatedAmx, _) => "emulated AMX",
            #[cfg(target_arch = "x86_64")]
            (KernelVariant::Amx(_), _) => "AMX",
            #[cfg(target_arch = "x86_64")]
            (_, Arch::V4(_)) => "AVX-512",
            (_, Arch::Scalar) => "scalar instructions",
            _ if cfg!(target_arch = "x86_64") => "AVX2",
            _ => "NEON",
        };
        write!(formatter, "{} on {instruction_set}", self.precision().as_str())
    }
}
