//! Matrix multiplication (GEMM), the only code that depends on the precision.
//!
//! Operands are packed into 32-bit words along the reduction axis, whose length is `depth`. A *panel* is 16
//! columns of a matrix.

#[cfg(any(target_arch = "x86_64", test, feature = "testing"))]
mod amx;
#[cfg(any(test, feature = "testing"))]
mod emulated_amx;
mod kernel;
mod microkernel;
mod operand;
mod pack;
mod packed;
mod selection;
mod self_check;
mod throughput;

pub use kernel::GemmKernel;
pub use operand::{Lhs, MAX_PANELS, Operand, PADDING_ROWS};
pub use packed::{PackedPanels, PackedRows};
pub use selection::{list_gemm_kernels, select_gemm_kernel};
