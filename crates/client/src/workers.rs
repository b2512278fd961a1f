//! The status of connected workers, converted from the wire format.

use mcctl_proto::{Client as Connection, wire};
use serde::Serialize;

use crate::error::Result;

/// A connected worker. Serializes as an element of `mcctl workers --json`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct WorkerInfo {
    /// The launcher's name for the worker's process, job or pod.
    pub name: String,
    pub host: String,
    pub pid: u32,
    /// The device type, such as `cpu`.
    pub device: String,
    /// The model name of the CPU or GPU.
    #[serde(rename = "model")]
    pub device_model: String,
    pub precision: String,
    /// The maximum number of concurrent tasks.
    #[serde(rename = "slots")]
    pub slot_count: u32,
    #[serde(rename = "card")]
    pub gpu: Option<GpuInfo>,
    /// A description of each running task.
    #[serde(rename = "tasks")]
    pub running_tasks: Vec<String>,
    #[serde(rename = "tasks_done")]
    pub completed_task_count: u64,
    pub seconds_since_heartbeat: f64,
}

/// A worker's GPU as of its last heartbeat. The usage fields are `None` if the driver does not report them.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct GpuInfo {
    /// The maximum number of networks that train concurrently.
    #[serde(rename = "pack")]
    pub training_slot_count: u32,
    /// The names of the enabled fast paths.
    pub fast_paths: Vec<String>,
    pub memory_bytes: Option<u64>,
    pub used_bytes: Option<u64>,
    #[serde(rename = "busy_percent")]
    pub utilization_percent: Option<u32>,
}

impl From<wire::WorkerStatus> for WorkerInfo {
    fn from(status: wire::WorkerStatus) -> Self {
        let worker = status.worker.unwrap_or_default();
        Self {
            name: worker.allocation,
            host: worker.host,
            pid: worker.pid,
            device: worker.device,
            device_model: worker.model,
            precision: worker.precision,
            slot_count: worker.slot_count,
            gpu: worker.gpu.map(|gpu| GpuInfo {
                training_slot_count: gpu.training_slots,
                fast_paths: gpu.fast_paths,
                memory_bytes: gpu.usage.map(|usage| usage.total_bytes),
                used_bytes: gpu.usage.map(|usage| usage.used_bytes),
                utilization_percent: gpu.usage.map(|usage| usage.utilization_percent),
            }),
            running_tasks: status.task_descriptions,
            completed_task_count: status.completed_task_count,
            seconds_since_heartbeat: status.seconds_since_heartbeat,
        }
    }
}

pub(crate) async fn fetch_workers(connection: &Connection) -> Result<Vec<WorkerInfo>> {
    Ok(connection.list_workers().await?.into_iter().map(WorkerInfo::from).collect())
}
