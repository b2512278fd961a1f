//! Safe wrappers that launch the kernels of `csrc/` on tensors. Each `#[repr(C)]` arguments struct must match
//! the layout of the struct of the same name there.

mod adam;
mod convolve;
mod epilogue;
mod launcher;
mod norm;

pub use convolve::{ConvolutionInputs, is_tiling_efficient, pack_kernel};
pub use epilogue::{Epilogue, Mask};
pub use launcher::KernelLauncher;
pub use norm::FusedNorm;
