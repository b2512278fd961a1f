//! Estimates the time, memory and disk space that a sweep needs.

use itertools::Itertools;
use mcctl_model::{LayerInfo, Network};
use mcctl_spec::{Augmentation, Plan, SweepFile, TaskKind};

use crate::client::Client;
use crate::error::{Error, Result};
use crate::inputs::{DownloadPolicy, PreparedSweep, load_inputs};
use crate::memory::{PeakMemory, estimate_peak_memory};

/// In the units of the cost model; between the throughputs of one core with AVX2 and with AVX-512.
const MULTIPLY_ADDS_PER_CORE_SECOND: f64 = 3.5e11;

/// The plan of a sweep file and the resources that it needs.
#[derive(Debug)]
pub struct SweepEstimate {
    pub plan: Plan,
    /// Whether CIFAR-10 has not been downloaded yet. If so, `plan` has the correct size but placeholder task ids.
    pub needs_download: bool,
    pub task_count: u64,
    /// The number of tasks whose results are already stored.
    pub completed_task_count: u64,
    /// The time that the remaining tasks take on one CPU core.
    pub core_seconds: f64,
    pub disk_bytes: usize,
    pub peak_memory: PeakMemory,
    /// The distinct augmentation settings of the networks that are trained.
    pub augmentations: Vec<Augmentation>,
    /// The Slurm script or Kubernetes manifest that launches workers. `None` for local workers.
    pub launch_preview: Option<String>,
}

impl Client {
    /// Validates and plans `sweep_file` without downloading data or starting any task.
    pub async fn estimate_sweep(&self, sweep_file: &SweepFile) -> Result<SweepEstimate> {
        let journal = self.read_journal().await?;
        let PreparedSweep { mut plan, needs_download, .. } =
            load_inputs(self, sweep_file, DownloadPolicy::Skip)?;
        journal.choose_retrain_indices(&mut plan);
        let (total_workload, completed_workload) = journal.compute_workloads(&plan);
        // A missing binary is reported on submission.
        let binary_bytes = mcctl_coordinator::count_unstaged_bytes(self.store()).unwrap_or(0) as usize;
        let launch_preview = mcctl_coordinator::preview_submission(self.store(), &plan.cluster)
            .map_err(Error::InvalidCluster)?;
        let training_configs = plan
            .runs
            .iter()
            .map(|run| &run.training_config)
            .filter(|config| config.get_imported_weights_digest().is_none());
        Ok(SweepEstimate {
            needs_download,
            task_count: total_workload.task_count,
            completed_task_count: completed_workload.task_count,
            core_seconds: (total_workload.multiply_adds - completed_workload.multiply_adds).max(0.0)
                / MULTIPLY_ADDS_PER_CORE_SECOND,
            disk_bytes: estimate_disk_bytes(&plan) + binary_bytes,
            peak_memory: estimate_peak_memory(&plan, self.is_remote()),
            augmentations: training_configs
                .map(|config| config.augmentation)
                .unique_by(ToString::to_string)
                .collect(),
            launch_preview,
            plan,
        })
    }
}

fn estimate_disk_bytes(plan: &Plan) -> usize {
    let run_bytes: usize = (0..plan.runs.len()).map(|run_index| estimate_run_bytes(plan, run_index)).sum();
    plan.data.image_count * plan.data.shape.value_count() + run_bytes
}

/// Counts the retained weights, the last optimizer state, and the arrays of each variability measurement.
fn estimate_run_bytes(plan: &Plan, run_index: usize) -> usize {
    let network = Network::new(&plan.runs[run_index].training_config.architecture, None);
    let schedule = plan.get_schedule(run_index);
    let checkpoint_count = schedule.retained_epochs.iter().filter(|&&epoch| epoch > 0).count();
    let layers = network.list_recorded_layers();
    let neuron_count: usize = layers.iter().map(LayerInfo::neuron_count).sum();
    let pair_count: usize = layers.iter().map(|layer| layer.neuron_count().pow(2) / 2).sum();
    let array_value_count: usize = schedule
        .measurements
        .iter()
        .map(|&(_, measurement_index)| &plan.measurements[measurement_index])
        .filter(|measurement| measurement.analysis.kind() == TaskKind::Variability)
        .map(|measurement| {
            4 * pair_count * measurement.shard_count()
                + 3 * neuron_count * measurement.analysis.stimulus_count()
        })
        .sum();
    size_of::<f32>()
        * (array_value_count + network.value_count * (checkpoint_count + 2 * checkpoint_count.min(1)))
}
