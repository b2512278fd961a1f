//! Replaces `libtorch.rs` in builds without the `tch` feature. Each function execs the worker that has
//! libtorch, and returns only on failure.

use std::convert::Infallible;

use anyhow::{Result, ensure};
use mcctl_backend_api::{Backend, Precision};

use crate::torch_worker::{exec_torch_worker, find_torch_worker};

/// Execs `mcctl-worker-tch`.
pub fn create_cpu_backend(_: Precision) -> Result<Box<dyn Backend>> {
    match exec_torch_worker()? {}
}

/// Execs `mcctl-worker-tch` if this machine has an NVIDIA driver or `simulated_gpu_count` is set.
pub fn find_gpus(_: Option<usize>, simulated_gpu_count: Option<usize>) -> Result<Infallible> {
    find_torch_worker()?;
    ensure!(
        mcctl_proto::has_gpu_driver() || simulated_gpu_count.is_some(),
        "this machine has no NVIDIA driver (/dev/nvidiactl); use a GPU node, \
         or set `cluster.device` to \"cpu\""
    );
    exec_torch_worker()
}

/// Unreachable, because [`find_gpus`] never returns `Ok`.
pub fn create_gpu_backends(gpus: Infallible, _: Precision, _: bool) -> Result<Vec<Box<dyn Backend>>> {
    match gpus {}
}
