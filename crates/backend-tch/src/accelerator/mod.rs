//! GPU operations outside tch's tensor API: streams, graphs and kernel launches. The simulated GPU of the
//! `testing` feature implements them on the CPU, so that tests execute all code except `cuda_gpu.rs`,
//! `kernel_module.rs` and the CUDA calls of `csrc/torch_ffi.cpp`.

mod cuda_gpu;
mod driver;
mod interface;
mod kernel_module;
mod limiter;

pub use cuda_gpu::open_gpus;
pub use interface::{Accelerator, DeviceInfo, GraphReplay, Kernel, KernelLaunch};
pub(crate) use limiter::{ConcurrencyLimiter, is_out_of_memory};
