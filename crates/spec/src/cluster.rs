//! The `[cluster]` table: launcher and compute settings. It is serialized into plans, so a new field needs a default.

use std::collections::BTreeMap;

use mcctl_backend_api::{Device, Precision};
use mcctl_model::choice;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Digest;

/// One worker for each of the paper's six folds.
const DEFAULT_WORKER_COUNT: usize = 6;

/// The `[cluster]` table. A worker runs tasks only for sweeps with an equal table.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cluster {
    pub kind: ClusterKind,
    /// The maximum number of processes, jobs or pods. With 0, only manually started workers run tasks.
    #[serde(rename = "workers")]
    pub worker_count: Option<usize>,
    pub compute: Compute,
    pub slurm: Slurm,
    pub kubernetes: Kubernetes,
}

/// The compute settings of `[cluster]`. They affect results, so they are hashed into task ids.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Compute {
    pub device: Device,
    pub backend: Backend,
    pub precision: Precision,
}

choice!(
    /// The launcher that starts workers: `cluster.kind`.
    ClusterKind: Local = "local", Slurm = "slurm", Kubernetes = "kubernetes"
);
choice!(
    /// The implementation that runs the network: `cluster.backend`.
    Backend: Auto = "auto", Tch = "tch", Native = "native"
);

impl Compute {
    /// Whether these settings allow a GPU. The native back end, and therefore i16, runs only on CPUs.
    pub fn may_use_gpu(self) -> bool {
        self.device != Device::Cpu && self.backend != Backend::Native && self.precision != Precision::I16
    }
}

/// The resource request of each worker.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Resources {
    /// `None` means 1, or 0 if the compute settings exclude GPUs.
    #[serde(rename = "gpus")]
    pub gpu_count: Option<usize>,
    #[serde(rename = "cpus")]
    pub cpu_count: usize,
    pub memory_mib: u64,
}

/// The `[cluster.slurm]` table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Slurm {
    pub resources: Resources,
    pub partition: Option<String>,
    pub account: Option<String>,
    pub qos: Option<String>,
    pub gpu_type: Option<String>,
    #[serde(rename = "minutes")]
    pub time_limit_minutes: u64,
    /// Shell commands that run before the worker starts.
    #[serde(rename = "setup")]
    pub setup_commands: Vec<String>,
    /// Additional `sbatch` arguments for worker jobs.
    #[serde(rename = "options")]
    pub sbatch_options: Vec<String>,
    /// Whether the coordinator also runs as a Slurm job.
    #[serde(rename = "coordinator")]
    pub run_coordinator_as_job: bool,
    /// Additional `sbatch` arguments for the coordinator's job.
    pub coordinator_options: Vec<String>,
}

/// The `[cluster.kubernetes]` table.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Kubernetes {
    pub resources: Resources,
    pub image: Option<String>,
    pub node_selector: BTreeMap<String, String>,
    pub tolerations: Vec<Map<String, Value>>,
    /// Additional fields of the pod spec.
    #[serde(rename = "pod")]
    pub pod_overrides: Map<String, Value>,
    /// Additional fields of the container spec.
    #[serde(rename = "container")]
    pub container_overrides: Map<String, Value>,
}

impl Cluster {
    /// Returns the id of the worker pool for this table.
    pub fn compute_pool_id(&self) -> Digest {
        Digest::hash_value(self)
    }

    /// Whether workers may run on hosts other than the coordinator's.
    pub fn is_remote(&self) -> bool {
        self.kind != ClusterKind::Local || self.worker_count == Some(0)
    }

    /// Whether the coordinator runs as a Slurm job.
    pub fn has_coordinator_job(&self) -> bool {
        self.kind == ClusterKind::Slurm && self.slurm.run_coordinator_as_job
    }

    /// Returns the resource request from the table that `kind` selects.
    pub fn get_resources(&self) -> &Resources {
        if self.kind == ClusterKind::Kubernetes { &self.kubernetes.resources } else { &self.slurm.resources }
    }

    /// Returns the number of GPUs that each job or pod requests.
    pub fn get_gpu_count(&self) -> usize {
        self.get_resources().gpu_count.unwrap_or(self.compute.may_use_gpu().into())
    }

    /// Returns the maximum number of Slurm jobs or Kubernetes pods, and the number of workers in each.
    pub fn get_capacity(&self) -> (usize, usize) {
        (self.worker_count.unwrap_or(DEFAULT_WORKER_COUNT), self.get_gpu_count().max(1))
    }
}

impl Slurm {
    /// Whether `sbatch_options` requests GPUs. The syntax is site-specific, so it overrides the generated request.
    pub fn has_gpu_option(&self) -> bool {
        self.sbatch_options.iter().any(|option| {
            ["--gres=gpu", "gpu:", "--gpus", "-G"].iter().any(|prefix| option.starts_with(prefix))
        })
    }
}

impl Default for Resources {
    fn default() -> Self {
        Self { gpu_count: None, cpu_count: 4, memory_mib: 8 << 10 }
    }
}

impl Default for Slurm {
    fn default() -> Self {
        Self {
            resources: Resources::default(),
            partition: None,
            account: None,
            qos: None,
            gpu_type: None,
            time_limit_minutes: 4 * 60,
            setup_commands: Vec::new(),
            sbatch_options: Vec::new(),
            run_coordinator_as_job: false,
            coordinator_options: Vec::new(),
        }
    }
}
