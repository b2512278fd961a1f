//! Creates the back end that `[cluster]` specifies, or for `auto` the fastest available one.

#[cfg_attr(not(feature = "tch"), path = "no_libtorch.rs")]
mod libtorch;

use std::env;
use std::num::NonZero;

use anyhow::{Context, Result, ensure};
use mcctl_backend_api::Backend;
use mcctl_backend_native::{NativeBackend, select_gemm_kernel};
use mcctl_spec::settings::{self, Compute, Device, Precision};

const SIMULATED_GPUS_VARIABLE: &str = "MCCTL_SIMULATED_CARDS";

/// Selects and configures the GPUs of a worker process.
#[derive(Clone, Copy)]
pub struct GpuOptions {
    /// The index of the only GPU to use, modulo the GPU count. `None` uses all visible GPUs.
    pub gpu_index: Option<usize>,
    /// Whether to self-test and enable the fast paths. Disable this when only probing the hardware.
    pub use_fast_paths: bool,
}

/// Returns one back end per GPU, or else one CPU back end that trains on `thread_count` threads.
pub fn create_backends(
    compute: Compute,
    thread_count: usize,
    gpu_options: GpuOptions,
) -> Result<Vec<Box<dyn Backend>>> {
    let simulated_gpu_count = read_simulated_gpu_count()?;
    if compute.may_use_gpu() {
        match libtorch::find_gpus(gpu_options.gpu_index, simulated_gpu_count) {
            Ok(gpus) => {
                return libtorch::create_gpu_backends(gpus, compute.precision, gpu_options.use_fast_paths);
            }
            Err(error) if compute.device == Device::Auto => tracing::info!("using the CPU: {error:#}"),
            Err(error) => return Err(error).context("`cluster.device` is \"cuda\", but no GPU can be used"),
        }
    }
    create_cpu_backend(compute, thread_count).map(|backend| vec![backend])
}

/// Returns the value of `MCCTL_SIMULATED_CARDS`. Fails if it is set in a build without the `testing` feature.
fn read_simulated_gpu_count() -> Result<Option<usize>> {
    let Some(value) = env::var_os(SIMULATED_GPUS_VARIABLE).filter(|value| !value.is_empty()) else {
        return Ok(None);
    };
    ensure!(
        cfg!(feature = "testing"),
        "{SIMULATED_GPUS_VARIABLE} is set, but this mcctl-worker was built without the `testing` feature; \
         unset the variable, or build with `--features tch,testing`"
    );
    let gpu_count: NonZero<u8> = value.to_string_lossy().parse().with_context(|| {
        format!("{SIMULATED_GPUS_VARIABLE} is {value:?}; expected an integer from 1 to 255")
    })?;
    Ok(Some(gpu_count.get().into()))
}

fn create_cpu_backend(
    Compute { backend, precision, .. }: Compute,
    thread_count: usize,
) -> Result<Box<dyn Backend>> {
    if backend == settings::Backend::Tch {
        return libtorch::create_cpu_backend(precision);
    }
    match select_gemm_kernel(precision) {
        Ok(gemm_kernel) => Ok(Box::new(NativeBackend::new(gemm_kernel, thread_count))),
        Err(error) if backend == settings::Backend::Auto && precision == Precision::Bf16 => {
            tracing::warn!("falling back to libtorch, which is several times slower: {error}");
            libtorch::create_cpu_backend(precision).map_err(|_| error)
        }
        Err(error) => Err(error),
    }
}
