//! The device that tensors are allocated on, and the scheduling of operations on it.

use anyhow::{Context, Result};
use mcctl_backend_api::memory::{GPU_CHUNK_VALUE_COUNT, TORCH_CPU_CHUNK_VALUE_COUNT};
use tch::kind::Element;
use tch::{Device, Kind, Tensor};

use crate::accelerator::{Accelerator, ConcurrencyLimiter};
use crate::fast_paths::{FastPath, FastPathSet};
use crate::kernels::KernelLauncher;
use crate::tensors::{disable_intraop_threads, to_torch_shape};

/// Free GPU memory per value of a chunk: a pass allocates several feature maps, and passes run concurrently.
const BYTES_PER_CHUNK_VALUE: u64 = 1 << 10;
/// GPU memory per concurrently training network. The paper's network uses about a third of it.
const BYTES_PER_TRAINING_SLOT: u64 = 1 << 30;
/// The driver's default number of hardware queues.
const MAX_TRAINING_SLOTS: u64 = 8;
const MAX_SAMPLING_STREAMS: usize = 8;

/// The device, precision and enabled fast paths with which an operation runs.
#[derive(Clone, Copy)]
pub struct DeviceContext {
    pub device: Device,
    /// The element type of the feature maps.
    pub kind: Kind,
    pub fast_paths: FastPathSet,
    /// `None` for the CPU.
    pub gpu: Option<&'static Gpu>,
}

/// A physical or simulated GPU, with its concurrency limiter.
pub struct Gpu {
    pub accelerator: Box<dyn Accelerator>,
    free_bytes: u64,
    limiter: ConcurrencyLimiter,
}

impl Gpu {
    /// Wraps `accelerator` with a limiter at the maximum concurrency.
    pub fn new(accelerator: Box<dyn Accelerator>) -> Self {
        let free_bytes = accelerator.get_device_info().free_bytes;
        Self {
            accelerator,
            free_bytes,
            limiter: ConcurrencyLimiter::new(MAX_TRAINING_SLOTS as usize + MAX_SAMPLING_STREAMS),
        }
    }

    /// Returns the number of networks that should train concurrently on this GPU.
    pub fn get_training_slot_count(&self) -> usize {
        self.limiter
            .limit()
            .min((self.free_bytes / BYTES_PER_TRAINING_SLOT).clamp(1, MAX_TRAINING_SLOTS) as usize)
    }
}

impl DeviceContext {
    /// Copies `values` to the device, as a tensor of `shape`.
    pub fn upload_tensor<T: Element>(self, values: &[T], shape: &[usize]) -> Result<Tensor> {
        #[expect(unsafe_code)]
        // SAFETY: the view has the slice's length, and is only read, by a copy that completes in this call.
        let view = unsafe {
            Tensor::f_from_blob(values.as_ptr().cast(), &[values.len() as i64], &[1], T::KIND, Device::Cpu)?
        };
        Ok(view.f_view(to_torch_shape(shape).as_slice())?.f_to_device_(self.device, T::KIND, false, true)?)
    }

    /// Returns the maximum size, in values, of the largest feature map of one forward pass.
    pub fn get_chunk_value_count(self) -> usize {
        let get_gpu_value_count = |gpu: &Gpu| {
            1 << (gpu.free_bytes / BYTES_PER_CHUNK_VALUE).clamp(1, GPU_CHUNK_VALUE_COUNT as u64).ilog2()
        };
        self.gpu.map_or(TORCH_CPU_CHUNK_VALUE_COUNT, get_gpu_value_count)
    }

    /// Returns `None` if `fast_path` is disabled.
    pub fn get_accelerator(self, fast_path: FastPath) -> Option<&'static dyn Accelerator> {
        self.gpu.filter(|_| self.fast_paths.contains(fast_path)).map(|gpu| &*gpu.accelerator)
    }

    /// Returns `None` if `fast_path` is disabled.
    pub fn get_launcher(self, fast_path: FastPath) -> Option<KernelLauncher> {
        self.get_accelerator(fast_path).map(|accelerator| KernelLauncher {
            device: self.device,
            kind: self.kind,
            accelerator,
        })
    }

    /// Fails if the device cannot run a trivial operation.
    pub fn check_health(self) -> Result<()> {
        self.run_operation(false, || false, || Ok(Tensor::f_ones([1], (Kind::Float, self.device)).map(drop)?))
    }

    /// Blocks until the current stream is idle.
    pub fn synchronize(self) -> Result<()> {
        self.gpu.map_or(Ok(()), |gpu| gpu.accelerator.synchronize())
    }

    /// Runs `operation`, on a GPU in its own stream. All tensor operations must run inside this method.
    ///
    /// `operation` is retried after GPU out-of-memory errors. If it fails at concurrency 1, `reduce_memory`
    /// is called, and returns whether it was able to reduce the operation's memory use.
    pub fn run_operation<T>(
        self,
        is_high_priority: bool,
        reduce_memory: impl Fn() -> bool,
        mut operation: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        disable_intraop_threads();
        let Some(Gpu { accelerator, limiter, .. }) = self.gpu else { return operation() };
        let run_attempt = || {
            let mut result = None;
            accelerator
                .run_on_stream(is_high_priority, &mut || operation().map(|value| result = Some(value)))?;
            result.context("the accelerator did not run the operation")
        };
        limiter.run_with_retries(is_high_priority, run_attempt, |was_exclusive| {
            accelerator.release_cached_memory().map(|()| !was_exclusive || reduce_memory())
        })
    }
}
