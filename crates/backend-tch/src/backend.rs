//! The libtorch implementation of [`Backend`].

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, bail};
use mcctl_backend_api::{
    Backend, Device, EpochInput, GpuState, Hardware, Precision, Progress, Sampler, TrainingState,
    read_cpu_name,
};
use mcctl_model::{Choice, Network};
use tch::Kind;

use crate::accelerator::{Accelerator, DeviceInfo, is_out_of_memory};
use crate::device_context::{DeviceContext, Gpu};
use crate::fast_paths::{FastPath, FastPathSet};
use crate::sampler::TchSampler;
use crate::self_test::run_self_tests;
use crate::trainer;

/// Trains and samples networks with libtorch, on the CPU or on one GPU.
pub struct TchBackend {
    context: DeviceContext,
    device_name: String,
    dataset_cache: trainer::DatasetCache,
    /// Set after a failed graph capture, which may leave libtorch unable to capture again.
    are_graphs_disabled: AtomicBool,
}

impl TchBackend {
    /// Creates a CPU back end, which uses no fast paths. [`Precision::Auto`] selects bf16 if the CPU supports
    /// it.
    pub fn new_cpu(precision: Precision) -> Result<Self> {
        #[cfg(target_arch = "x86_64")]
        let has_bf16 = is_x86_feature_detected!("avx512bf16");
        #[cfg(not(target_arch = "x86_64"))]
        let has_bf16 = false;
        Self::new(
            DeviceInfo {
                device: tch::Device::Cpu,
                name: read_cpu_name(),
                has_bf16,
                has_fused_convolution: false,
                free_bytes: 0,
            },
            precision,
            None,
        )
    }

    /// Creates a GPU back end with the `requested_fast_paths` that pass their self-tests. `accelerator` is
    /// leaked, so the GPU stays open until the process exits. Fails with [`crate::ContextPoisoned`] if a
    /// self-test leaves the CUDA context unusable.
    pub fn new_gpu(
        accelerator: Box<dyn Accelerator>,
        precision: Precision,
        requested_fast_paths: &[FastPath],
    ) -> Result<Self> {
        let device_info = accelerator.get_device_info();
        if precision == Precision::Bf16 && device_info.device.is_cuda() && !device_info.has_bf16 {
            tracing::warn!("the {} does not support bf16; using f32", device_info.name);
            return Self::new_gpu(accelerator, Precision::F32, requested_fast_paths);
        }
        let mut backend =
            Self::new(device_info, precision, Some(Box::leak(Box::new(Gpu::new(accelerator)))))?;
        backend.context.fast_paths = run_self_tests(backend.context, requested_fast_paths)?;
        Ok(backend)
    }

    fn get_context(&self) -> DeviceContext {
        let enabled_fast_paths = self.context.fast_paths;
        DeviceContext {
            fast_paths: if self.are_graphs_disabled.load(Relaxed) {
                enabled_fast_paths.without(FastPath::Graphs)
            } else {
                enabled_fast_paths
            },
            ..self.context
        }
    }

    fn new(
        DeviceInfo { device, name, has_bf16, .. }: DeviceInfo,
        precision: Precision,
        gpu: Option<&'static Gpu>,
    ) -> Result<Self> {
        let kind = match precision {
            Precision::I16 => {
                bail!("`cluster.precision` = \"i16\" is supported only by the native back end, on a CPU")
            }
            Precision::Bf16 => Kind::BFloat16,
            Precision::Auto if has_bf16 => Kind::BFloat16,
            Precision::Auto | Precision::F32 => Kind::Float,
        };
        Ok(Self {
            context: DeviceContext { device, kind, fast_paths: FastPathSet::default(), gpu },
            device_name: name,
            dataset_cache: Default::default(),
            are_graphs_disabled: AtomicBool::new(false),
        })
    }
}

impl Backend for TchBackend {
    fn get_hardware(&self) -> Hardware {
        Hardware {
            device: if self.context.device.is_cuda() { Device::Cuda } else { Device::Cpu }.as_str().into(),
            model: self.device_name.clone(),
            backend: "tch".into(),
            precision: if self.context.kind == Kind::Float { Precision::F32 } else { Precision::Bf16 }
                .as_str()
                .into(),
        }
    }

    fn get_gpu_state(&self) -> Option<GpuState> {
        let fast_paths = self.get_context().fast_paths.to_names();
        self.context.gpu.map(|gpu| GpuState {
            training_slot_count: gpu.get_training_slot_count(),
            usage: gpu.accelerator.get_usage(),
            fast_paths,
        })
    }

    fn train_epoch(
        &self,
        network: &Network,
        state: &mut TrainingState,
        epoch_input: &EpochInput,
        progress: &Progress,
    ) -> Result<f64> {
        let mut run_epoch = |context| {
            trainer::train_epoch(context, &self.dataset_cache, network, state, epoch_input, progress)
        };
        match run_epoch(self.get_context()) {
            // A graph replays the same kernels, so eager execution produces identical results.
            Err(error) if error.is::<trainer::GraphCaptureError>() && !is_out_of_memory(&error) => {
                FastPath::Graphs.log_fallback(&error);
                self.are_graphs_disabled.store(true, Relaxed);
                run_epoch(self.get_context())
            }
            result => result,
        }
    }

    fn create_sampler(&self, network: &Network, weights: &[f32]) -> Result<Box<dyn Sampler>> {
        Ok(Box::new(TchSampler::new(self.context, network, weights)?))
    }
}
