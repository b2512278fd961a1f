//! Installation paths and GPU driver detection, shared by the CLI and the worker.

use std::path::Path;

use serde::{Deserialize, Serialize};

/// The directory, next to the release archive's binaries, that contains the worker's other files.
pub const BUNDLE_DIRECTORY: &str = "mcctl-bundle";

/// The JSON output of `mcctl-worker libtorch`.
#[derive(Serialize, Deserialize)]
pub struct LibtorchStatus {
    /// Whether this installation includes a worker built with libtorch.
    pub is_built: bool,
    /// Why libtorch cannot be loaded on this machine, or `None` if it can.
    #[serde(rename = "lack")]
    pub unavailable_reason: Option<String>,
}

/// Returns whether an NVIDIA driver's device file exists. `/dev/dxg` is the one on WSL.
pub fn has_gpu_driver() -> bool {
    ["/dev/nvidiactl", "/dev/dxg"].iter().any(|device_path| Path::new(device_path).exists())
}
