//! The device and numeric precision with which a task runs.

use mcctl_model::choice;
use serde::{Deserialize, Serialize};

choice!(
    /// The device type that runs tasks: `cluster.device`.
    Device: Auto = "auto", Cpu = "cpu", Cuda = "cuda"
);

choice!(
    /// The numeric format of the convolutions: `cluster.precision`.
    Precision: Auto = "auto", F32 = "f32", Bf16 = "bf16", I16 = "i16"
);

/// The device, back end and precision that produced a task's result.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Hardware {
    /// `cpu` or `cuda`.
    pub device: String,
    /// The CPU or GPU model name.
    pub model: String,
    /// The back end's name, as in the sweep key `cluster.backend`.
    pub backend: String,
    /// A [`Precision`] name other than `auto`.
    pub precision: String,
}

/// Returns the CPU model name from `/proc/cpuinfo`, or the architecture name if that is unavailable.
pub fn read_cpu_name() -> String {
    let cpu_info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let name = cpu_info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    name.map_or(std::env::consts::ARCH, |(_, name)| name.trim()).to_owned()
}
