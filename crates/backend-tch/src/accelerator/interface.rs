//! The [`Accelerator`] trait and the types in its signatures.

use std::ffi::c_void;

use anyhow::Result;
use mcctl_backend_api::GpuUsage;

/// Enqueues a captured graph's operations again, on the same tensors.
pub type GraphReplay<'a> = Box<dyn Fn() -> Result<()> + 'a>;

/// The GPU operations that tch's tensor API does not provide.
pub trait Accelerator: Send + Sync {
    /// Returns the device's name and capabilities.
    fn get_device_info(&self) -> DeviceInfo;

    /// Returns current memory use and utilization, or `None` if the driver does not report them.
    fn get_usage(&self) -> Option<GpuUsage>;

    /// Runs `operation` on a dedicated stream, and returns once that stream is idle. The methods below must
    /// be called from within `operation`.
    fn run_on_stream(&self, is_high_priority: bool, operation: &mut dyn FnMut() -> Result<()>) -> Result<()>;

    /// Blocks until the current stream is idle.
    fn synchronize(&self) -> Result<()>;

    /// Enqueues a kernel on the current stream.
    fn launch_kernel(&self, launch: KernelLaunch) -> Result<()>;

    /// Captures the operations that `step` enqueues as a graph, without executing them.
    fn capture_graph<'a>(&self, step: &'a dyn Fn() -> Result<()>) -> Result<GraphReplay<'a>>;

    /// Releases the device memory that libtorch's allocator has cached.
    fn release_cached_memory(&self) -> Result<()>;
}

/// The name and capabilities of a device.
#[derive(Clone)]
pub struct DeviceInfo {
    pub device: tch::Device,
    pub name: String,
    pub has_bf16: bool,
    /// Whether the device supports [`Kernel::Convolve`].
    pub has_fused_convolution: bool,
    /// Free device memory when the device was opened.
    pub free_bytes: u64,
}

/// A kernel in `csrc/`, where its name is in snake case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    GenerateMask,
    Epilogue,
    Convolve,
    Moments,
    NormCoefficients,
    GradientSums,
    NormGradients,
    NormBackward,
    Adam,
}

/// One kernel launch. Only the `kernels` module creates these, from tensors that it validates and keeps
/// alive.
pub struct KernelLaunch<'a> {
    pub(crate) kernel: Kernel,
    /// Points to the kernel's `#[repr(C)]` arguments struct.
    pub(crate) arguments: *const c_void,
    /// The number of work items (threads, channels or tiles) along the grid's x dimension.
    pub(crate) width: u32,
    pub(crate) row_count: usize,
    /// The grid's y dimension.
    pub(crate) row_stride: u32,
    pub(crate) lifetime: std::marker::PhantomData<&'a ()>,
}

impl KernelLaunch<'_> {
    /// Returns the kernel to launch.
    pub fn kernel(&self) -> Kernel {
        self.kernel
    }

    /// Returns the number of images or trials that the launch processes.
    pub fn row_count(&self) -> usize {
        self.row_count
    }
}
