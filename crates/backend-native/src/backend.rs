//! The [`Backend`] implementation.

use anyhow::Result;
use mcctl_backend_api::{Backend, EpochInput, Hardware, Progress, Sampler, TrainingState};
use mcctl_model::{Choice, Network};

use crate::gemm::GemmKernel;
use crate::sampling::NativeSampler;
use crate::training::TrainingThreadPool;

/// A [`Backend`] that runs on the CPU without libtorch.
pub struct NativeBackend {
    gemm_kernel: GemmKernel,
    cpu_name: String,
    training_pool: TrainingThreadPool,
}

impl NativeBackend {
    /// Concurrent training tasks share `thread_count` threads. Sampling uses the current rayon pool.
    pub fn new(gemm_kernel: GemmKernel, thread_count: usize) -> Self {
        Self {
            gemm_kernel,
            cpu_name: mcctl_backend_api::read_cpu_name(),
            training_pool: TrainingThreadPool::new(thread_count.max(1)),
        }
    }
}

impl Backend for NativeBackend {
    fn get_hardware(&self) -> Hardware {
        Hardware {
            device: "cpu".into(),
            model: self.cpu_name.clone(),
            backend: "native".into(),
            precision: self.gemm_kernel.precision().as_str().into(),
        }
    }

    fn train_epoch(
        &self,
        network: &Network,
        state: &mut TrainingState,
        epoch: &EpochInput,
        progress: &Progress,
    ) -> Result<f64> {
        self.training_pool.train_epoch(self.gemm_kernel, network, state, epoch, progress)
    }

    fn create_sampler(&self, network: &Network, weights: &[f32]) -> Result<Box<dyn Sampler>> {
        Ok(Box::new(NativeSampler::new(self.gemm_kernel, network, weights)?))
    }
}
