//! The [`Accelerator`] for a CUDA GPU: a stream per operation, CUDA graphs, and the fused kernels.
#![expect(unsafe_code)]

use std::cell::RefCell;
use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::{LazyLock, Mutex, MutexGuard, OnceLock, PoisonError, RwLock, RwLockReadGuard};

use anyhow::{Context, Result, anyhow};
use cudarc::driver::result::{self as cuda, stream::StreamKind};
use cudarc::driver::sys::{self, CUcontext, CUctx_flags, CUstream};
use itertools::Itertools;
use mcctl_backend_api::GpuUsage;
use nvml_wrapper::Nvml;
use tch::{Kind, Tensor};

use super::driver::{GpuProperties, check_cuda, list_visible_gpus};
use super::interface::{Accelerator, DeviceInfo, GraphReplay, KernelLaunch};
use super::kernel_module::{HOPPER_COMPUTE_CAPABILITY, KernelModule};
use crate::torch_ffi::check_torch;

const MIN_BF16_CAPABILITY: (i32, i32) = (8, 0);

/// libtorch captures one graph at a time, and some CUDA calls on other threads invalidate a capture. A
/// capture therefore holds the write lock, and every other stream the read lock except while it synchronizes.
static CAPTURE_LOCK: RwLock<()> = RwLock::new(());

thread_local! {
    static CURRENT_STREAM: RefCell<Option<Stream>> = const { RefCell::new(None) };
    static CAPTURE_READ_GUARD: RefCell<Option<RwLockReadGuard<'static, ()>>> = const { RefCell::new(None) };
}

unsafe extern "C" {
    safe fn mcctl_initialize_cuda() -> *const c_char;
    safe fn mcctl_empty_cache() -> *const c_char;
    fn mcctl_set_stream(device: c_int, stream: CUstream) -> *const c_char;
    fn mcctl_begin_graph(graph: *mut *mut c_void, previous_graph: *const c_void) -> *const c_char;
    fn mcctl_end_graph(graph: *mut c_void) -> *const c_char;
    fn mcctl_replay_graph(graph: *mut c_void) -> *const c_char;
    fn mcctl_delete_graph(graph: *mut c_void) -> *const c_char;
}

/// An open GPU. Its CUDA context, streams and kernel module live until the process exits.
struct CudaGpu {
    properties: GpuProperties,
    context: CUcontext,
    uuid: String,
    free_bytes: u64,
    /// Indexed by priority: normal, then high. Streams are reused because libtorch caches memory per stream.
    idle_streams: Mutex<[Vec<Stream>; 2]>,
    module: OnceLock<Result<KernelModule, String>>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for CudaGpu {}
// SAFETY: the driver's handles may be used from several threads concurrently.
unsafe impl Sync for CudaGpu {}

struct Stream {
    handle: CUstream,
    /// The next capture reuses this graph's memory pool, because a driver allocation would stall all streams.
    previous_graph: Option<Graph>,
}

/// An owned, possibly null pointer to a `Graph` of `csrc/torch_ffi.cpp`.
struct Graph(*mut c_void);

/// A captured graph whose replays may still be running.
struct CapturedGraph(Option<Graph>);

/// Opens every supported GPU, or only the one at `gpu_index` modulo their count.
///
/// Fails with the last GPU's error if none can be opened.
pub fn open_gpus(gpu_index: Option<usize>) -> Result<Vec<Box<dyn Accelerator>>> {
    let (mut supported_gpus, mut errors): (Vec<_>, Vec<_>) = list_visible_gpus()?
        .into_iter()
        .map(|properties| properties.check_support().map(|()| properties))
        .partition_result();
    if let Some(gpu_index) = gpu_index.filter(|_| !supported_gpus.is_empty()) {
        supported_gpus = vec![supported_gpus.swap_remove(gpu_index % supported_gpus.len())];
    }
    let mut gpus: Vec<Box<dyn Accelerator>> = Vec::new();
    for properties in supported_gpus {
        let name = properties.name.clone();
        match CudaGpu::open(properties).with_context(|| format!("libtorch cannot use the {name}")) {
            Ok(gpu) => gpus.push(Box::new(gpu)),
            Err(error) => errors.push(error),
        }
    }
    if gpus.is_empty() {
        return Err(errors.pop().unwrap_or_else(|| anyhow!("the NVIDIA driver reports no GPU")));
    }
    errors.iter().for_each(|error| tracing::warn!("skipping a GPU: {error:#}"));
    Ok(gpus)
}

impl CudaGpu {
    fn open(properties: GpuProperties) -> Result<Self> {
        check_torch(mcctl_initialize_cuda())?;
        // SAFETY: the driver returned `device`. With blocking sync, a synchronizing thread sleeps instead of
        // spinning, which frees its core for statistics.
        let context = unsafe {
            check_cuda(
                sys::cuDevicePrimaryCtxSetFlags_v2(
                    properties.device,
                    CUctx_flags::CU_CTX_SCHED_BLOCKING_SYNC as u32,
                )
                .result(),
            )?;
            check_cuda(cuda::primary_ctx::retain(properties.device))?
        };
        let uuid_bytes = check_cuda(cuda::device::get_uuid(properties.device))?.bytes.map(|byte| byte as u8);
        let uuid = format!(
            "GPU-{}",
            [0..4, 4..6, 6..8, 8..10, 10..16]
                .map(|byte_range| hex::encode(&uuid_bytes[byte_range]))
                .join("-")
        );
        let (idle_streams, module) = Default::default();
        let (gpu, mut free_bytes) =
            (Self { properties, context, uuid, free_bytes: 0, idle_streams, module }, 0);
        gpu.run_on_stream(false, &mut || {
            Tensor::f_ones([1], (Kind::Float, gpu.get_device_info().device))?.f_double_value(&[0])?;
            free_bytes = check_cuda(cuda::mem_get_info())?.0;
            Ok(())
        })?;
        Ok(Self { free_bytes: free_bytes as u64, ..gpu })
    }

    fn lock_idle_streams(&self) -> MutexGuard<'_, [Vec<Stream>; 2]> {
        self.idle_streams.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Accelerator for CudaGpu {
    fn get_device_info(&self) -> DeviceInfo {
        let GpuProperties { ordinal, ref name, compute_capability, .. } = self.properties;
        let device = tch::Device::Cuda(ordinal as usize);
        DeviceInfo {
            device,
            name: name.clone(),
            has_bf16: compute_capability >= MIN_BF16_CAPABILITY,
            has_fused_convolution: compute_capability == HOPPER_COMPUTE_CAPABILITY,
            free_bytes: self.free_bytes,
        }
    }

    fn get_usage(&self) -> Option<GpuUsage> {
        static NVML: LazyLock<Option<Nvml>> = LazyLock::new(|| Nvml::init().ok());
        let gpu = NVML.as_ref()?.device_by_uuid(self.uuid.as_str()).ok()?;
        let (memory, utilization) = (gpu.memory_info().ok()?, gpu.utilization_rates().ok()?);
        Some(GpuUsage {
            total_bytes: memory.total,
            used_bytes: memory.used,
            utilization_percent: utilization.gpu,
        })
    }

    fn run_on_stream(&self, is_high_priority: bool, operation: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        let mut run_operation = || {
            // SAFETY: the primary context is retained and never released.
            check_cuda(unsafe { cuda::ctx::set_current(self.context) })?;
            let create_stream = || {
                let handle =
                    cuda::stream::create_with_priority(StreamKind::NonBlocking, -i32::from(is_high_priority));
                check_cuda(handle).map(|handle| Stream { handle, previous_graph: None })
            };
            let idle_stream = self.lock_idle_streams()[usize::from(is_high_priority)].pop();
            CURRENT_STREAM.set(Some(idle_stream.map_or_else(create_stream, Ok)?));
            // SAFETY: the stream belongs to this device, and is never destroyed.
            let result =
                check_torch(unsafe { mcctl_set_stream(self.properties.ordinal, get_current_stream()) })
                    .and_then(|()| operation());
            let sync_result = self.synchronize();
            self.lock_idle_streams()[usize::from(is_high_priority)].extend(CURRENT_STREAM.take());
            result.and(sync_result)
        };
        let _release_guard = CaptureLockReleaseGuard;
        CAPTURE_READ_GUARD.set(Some(CAPTURE_LOCK.read().unwrap_or_else(PoisonError::into_inner)));
        run_operation()
    }

    fn synchronize(&self) -> Result<()> {
        synchronize_stream()
    }

    fn launch_kernel(&self, launch: KernelLaunch) -> Result<()> {
        let load_module =
            || KernelModule::load(self.properties.compute_capability).map_err(|error| error.to_string());
        let module = self.module.get_or_init(load_module).as_ref();
        module
            .map_err(|error| anyhow!("cannot load the fused CUDA kernels: {error}"))?
            .launch(&launch, get_current_stream())
    }

    fn capture_graph<'a>(&self, step: &'a dyn Fn() -> Result<()>) -> Result<GraphReplay<'a>> {
        self.synchronize()?;
        let mut graph = Graph(null_mut());
        let mut previous_graph = CURRENT_STREAM
            .with_borrow_mut(|stream| stream.as_mut()?.previous_graph.take())
            .unwrap_or(Graph(null_mut()));
        run_with_exclusive_lock(|| {
            // SAFETY: the call writes one pointer, and `previous_graph` is null or owned by this thread.
            check_torch(unsafe { mcctl_begin_graph(&mut graph.0, previous_graph.0) })?;
            let step_result = step();
            // SAFETY: `mcctl_begin_graph` succeeded for `graph`.
            let end_result = check_torch(unsafe { mcctl_end_graph(graph.0) });
            // Deleting it under the lock that is already held avoids stalling all streams a second time.
            previous_graph.delete();
            step_result.and(end_result)
        })?;
        let captured_graph = CapturedGraph(Some(graph));
        Ok(Box::new(move || captured_graph.replay()))
    }

    fn release_cached_memory(&self) -> Result<()> {
        let previous_graphs = Vec::from_iter(
            self.lock_idle_streams().iter_mut().flatten().map(|stream| stream.previous_graph.take()),
        );
        drop(previous_graphs);
        run_with_exclusive_lock(|| check_torch(mcctl_empty_cache()))
    }
}

impl CapturedGraph {
    fn replay(&self) -> Result<()> {
        // SAFETY: the capture is complete, and the replay closure borrows the step that owns its tensors.
        self.0.iter().try_for_each(|graph| check_torch(unsafe { mcctl_replay_graph(graph.0) }))
    }
}

impl Drop for CapturedGraph {
    fn drop(&mut self) {
        _ = synchronize_stream();
        drop(CURRENT_STREAM.with_borrow_mut(|stream| {
            std::mem::replace(&mut stream.as_mut()?.previous_graph, self.0.take())
        }));
    }
}

impl Graph {
    /// Must be called within [`run_with_exclusive_lock`].
    fn delete(&mut self) {
        // SAFETY: the pointer is null or owned by `self`, and no replay is running.
        unsafe { mcctl_delete_graph(std::mem::replace(&mut self.0, null_mut())) };
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if !self.0.is_null() {
            run_with_exclusive_lock(|| self.delete());
        }
    }
}

fn get_current_stream() -> CUstream {
    CURRENT_STREAM.with_borrow(|stream| stream.as_ref().map_or(null_mut(), |stream| stream.handle))
}

fn synchronize_stream() -> Result<()> {
    // SAFETY: streams are never destroyed.
    run_without_capture_lock(|| check_cuda(unsafe { cuda::stream::synchronize(get_current_stream()) }))
}

/// Releases this thread's read guard on [`CAPTURE_LOCK`] when dropped, also during a panic.
struct CaptureLockReleaseGuard;

impl Drop for CaptureLockReleaseGuard {
    fn drop(&mut self) {
        CAPTURE_READ_GUARD.take();
    }
}

/// Runs `operation` with this thread's read guard released, so that another thread can capture a graph.
fn run_without_capture_lock<T>(operation: impl FnOnce() -> T) -> T {
    let was_locked = CAPTURE_READ_GUARD.take().is_some();
    let result = operation();
    CAPTURE_READ_GUARD.set(was_locked.then(|| CAPTURE_LOCK.read().unwrap_or_else(PoisonError::into_inner)));
    result
}

/// Runs `operation` while no other thread enqueues GPU work.
fn run_with_exclusive_lock<T>(operation: impl FnOnce() -> T) -> T {
    run_without_capture_lock(|| {
        let _write_guard = CAPTURE_LOCK.write().unwrap_or_else(PoisonError::into_inner);
        operation()
    })
}
