//! Creates libtorch back ends, in builds with the `tch` feature.

use std::env;
use std::process::Command;

use anyhow::{Context, Result};
use mcctl_backend_api::{Backend, Precision};
use mcctl_backend_tch::accelerator::{Accelerator, open_gpus};
use mcctl_backend_tch::{ContextPoisoned, FastPath, TchBackend};

use crate::exec::exec_with_current_arguments;

const DISABLED_FAST_PATHS_VARIABLE: &str = "MCCTL_PLAIN";

/// Returns a libtorch back end on the CPU.
pub fn create_cpu_backend(precision: Precision) -> Result<Box<dyn Backend>> {
    Ok(Box::new(TchBackend::new_cpu(precision)?))
}

/// Opens the real GPUs, or else `simulated_gpu_count` simulated ones. `gpu_index` selects one of them.
pub fn find_gpus(
    gpu_index: Option<usize>,
    simulated_gpu_count: Option<usize>,
) -> Result<Vec<Box<dyn Accelerator>>> {
    match simulated_gpu_count {
        #[cfg(feature = "testing")]
        Some(gpu_count) => Ok(mcctl_backend_tch::testing::create_simulated_gpus(gpu_count, gpu_index)),
        _ => open_gpus(gpu_index),
    }
}

/// Returns one back end per GPU. If a self-test poisons a CUDA context, which only a new process can replace,
/// restarts this process with that fast path disabled.
pub fn create_gpu_backends(
    gpus: Vec<Box<dyn Accelerator>>,
    precision: Precision,
    use_fast_paths: bool,
) -> Result<Vec<Box<dyn Backend>>> {
    let disabled_names = env::var(DISABLED_FAST_PATHS_VARIABLE).unwrap_or_default();
    let disabled_fast_paths = parse_fast_paths(&disabled_names)?;
    let mut requested_fast_paths = FastPath::ALL.to_vec();
    requested_fast_paths.retain(|fast_path| use_fast_paths && !disabled_fast_paths.contains(fast_path));
    let create_backend = |gpu| match TchBackend::new_gpu(gpu, precision, &requested_fast_paths) {
        Ok(backend) => Ok(Box::new(backend) as _),
        Err(error) => Err(match error.downcast_ref() {
            Some(ContextPoisoned(fast_path)) => {
                tracing::warn!("restarting, because {error}");
                let mut command = Command::new(env::current_exe()?);
                command.env(DISABLED_FAST_PATHS_VARIABLE, format!("{disabled_names},{}", fast_path.as_str()));
                exec_with_current_arguments(command).into()
            }
            None => error,
        }),
    };
    gpus.into_iter().map(create_backend).collect()
}

/// Parses case-insensitive `names`, separated by commas or spaces.
fn parse_fast_paths(names: &str) -> Result<Vec<FastPath>> {
    let parse_name = |name: &str| {
        FastPath::ALL.into_iter().find(|fast_path| fast_path.as_str().eq_ignore_ascii_case(name)).with_context(|| {
            let valid_names = FastPath::ALL.map(FastPath::as_str).join(", ");
            format!("unknown fast path {name:?} in {DISABLED_FAST_PATHS_VARIABLE}; expected one of {valid_names}")
        })
    };
    names.split([',', ' ']).filter(|name| !name.is_empty()).map(parse_name).collect()
}
