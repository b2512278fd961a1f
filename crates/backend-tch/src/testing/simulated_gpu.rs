//! An [`Accelerator`] that runs the GPU kernels on the CPU, for tests and benchmarks.
#![expect(unsafe_code)]

use std::ffi::c_void;

use anyhow::Result;
use mcctl_backend_api::GpuUsage;

use super::op_counts::record_kernel_launch;
use crate::accelerator::{Accelerator, DeviceInfo, GraphReplay, Kernel, KernelLaunch};

const DEFAULT_MEMORY_BYTES: u64 = 4 << 30;

unsafe extern "C" {
    fn mcctl_generate_mask(arguments: *const c_void, width: u32, row_stride: u32);
    fn mcctl_epilogue(arguments: *const c_void, width: u32, row_stride: u32);
    fn mcctl_convolve(arguments: *const c_void, width: u32, row_stride: u32);
    fn mcctl_moments(arguments: *const c_void, width: u32, row_stride: u32);
    fn mcctl_norm_coefficients(arguments: *const c_void, width: u32, row_stride: u32);
    fn mcctl_gradient_sums(arguments: *const c_void, width: u32, row_stride: u32);
    fn mcctl_norm_gradients(arguments: *const c_void, width: u32, row_stride: u32);
    fn mcctl_norm_backward(arguments: *const c_void, width: u32, row_stride: u32);
    fn mcctl_adam(arguments: *const c_void, width: u32, row_stride: u32);
}

/// A simulated GPU. Kernels run synchronously on the calling thread.
pub struct SimulatedGpu {
    /// Appears in the device name.
    pub index: usize,
    /// The device memory that it reports. Allocations are not limited to it.
    pub memory_bytes: u64,
}

/// Returns `gpu_count` simulated GPUs of 4 GiB each, or only the one at `gpu_index` modulo that count.
pub fn create_simulated_gpus(gpu_count: usize, gpu_index: Option<usize>) -> Vec<Box<dyn Accelerator>> {
    (0..gpu_count)
        .filter(|&index| gpu_index.is_none_or(|gpu_index| gpu_index % gpu_count == index))
        .map(|index| Box::new(SimulatedGpu { index, memory_bytes: DEFAULT_MEMORY_BYTES }) as _)
        .collect()
}

impl Accelerator for SimulatedGpu {
    fn get_device_info(&self) -> DeviceInfo {
        let name = format!("simulated GPU {}", self.index);
        DeviceInfo {
            device: tch::Device::Cpu,
            name,
            has_bf16: false,
            has_fused_convolution: true,
            free_bytes: self.memory_bytes,
        }
    }

    fn get_usage(&self) -> Option<GpuUsage> {
        Some(GpuUsage { total_bytes: self.memory_bytes, used_bytes: 0, utilization_percent: 0 })
    }

    fn run_on_stream(&self, _: bool, operation: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        operation()
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn launch_kernel(&self, launch: KernelLaunch) -> Result<()> {
        record_kernel_launch();
        let kernel = match launch.kernel {
            Kernel::GenerateMask => mcctl_generate_mask,
            Kernel::Epilogue => mcctl_epilogue,
            Kernel::Convolve => mcctl_convolve,
            Kernel::Moments => mcctl_moments,
            Kernel::NormCoefficients => mcctl_norm_coefficients,
            Kernel::GradientSums => mcctl_gradient_sums,
            Kernel::NormGradients => mcctl_norm_gradients,
            Kernel::NormBackward => mcctl_norm_backward,
            Kernel::Adam => mcctl_adam,
        };
        // SAFETY: a `KernelLaunch` points to valid arguments for its kernel, on this device.
        unsafe { kernel(launch.arguments, launch.width, launch.row_stride) };
        Ok(())
    }

    fn capture_graph<'a>(&self, step: &'a dyn Fn() -> Result<()>) -> Result<GraphReplay<'a>> {
        Ok(Box::new(step))
    }

    fn release_cached_memory(&self) -> Result<()> {
        Ok(())
    }
}
