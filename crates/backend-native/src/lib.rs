//! The CPU back end: Winograd convolutions, fused with the operations before and after them.

mod backend;
mod buffer;
mod feature_maps;
mod gemm;
mod map_layout;
mod noise;
mod parameter_layout;
mod sampling;
mod simd;
#[cfg(test)]
mod tests;
mod training;
mod winograd;

pub use backend::NativeBackend;
pub use buffer::limit_scratch_bytes;
pub use gemm::{GemmKernel, list_gemm_kernels, select_gemm_kernel};
