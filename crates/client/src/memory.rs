//! Compares the peak memory of a plan's tasks with the memory limit of its workers.

use indicatif::BinaryBytes;
use itertools::Itertools;
use mcctl_spec::memory::get_memory_limit_bytes;
use mcctl_spec::settings::{Backend, Choice, Cluster, ClusterKind, Device};
use mcctl_spec::{Plan, SweepFile, Task, TaskIndex, TaskKind, TaskOperation, WeightSource};
use mcctl_store::JournalIndex;
use mcctl_task_memory::{ExecutionTarget, TaskMemory};

use crate::client::Client;
use crate::error::Result;

/// The estimated peak memory of a worker that runs one task at a time.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PeakMemory {
    pub bytes: usize,
    /// The kind of the largest task. `None` if the plan has no task.
    pub task_kind: Option<TaskKind>,
    /// The lowest memory limit under which every task can run, with fewer threads.
    pub min_bytes: usize,
}

/// The resources of a sweep's workers, as derived from its `[cluster]` table.
struct WorkerResources {
    target: ExecutionTarget,
    core_count: usize,
    /// `None` if workers are started manually, or if their memory is set in free-form options.
    limit_bytes: Option<usize>,
}

pub(crate) fn estimate_peak_memory(plan: &Plan, is_coordinator_remote: bool) -> PeakMemory {
    let WorkerResources { target, core_count, limit_bytes } =
        WorkerResources::new(&plan.cluster, is_coordinator_remote);
    let budget_bytes = target.get_task_budget_bytes(limit_bytes.unwrap_or(usize::MAX));
    let mut peak_memory = PeakMemory::default();
    for (_, task) in list_distinct_tasks(plan, |_| true) {
        let task_memory = TaskMemory::new(&task, target);
        let required_bytes = target.get_required_worker_bytes(
            task_memory.get_peak_bytes(task_memory.select_limits(core_count, budget_bytes)),
        );
        if required_bytes > peak_memory.bytes {
            (peak_memory.bytes, peak_memory.task_kind) = (required_bytes, Some(task.kind()));
        }
        peak_memory.min_bytes = peak_memory.min_bytes.max(task_memory.get_min_worker_bytes());
    }
    peak_memory
}

/// Rejects a plan in which a pending task exceeds the workers' memory limit.
pub(crate) fn check_memory(client: &Client, sweep_file: &SweepFile, plan: &Plan) -> Result<()> {
    let WorkerResources { target, limit_bytes, .. } = WorkerResources::new(&plan.cluster, client.is_remote());
    let Some(limit_bytes) = limit_bytes else { return Ok(()) };
    let find_oversized_task = |plan: &Plan, is_pending: &dyn Fn(TaskIndex) -> bool| {
        list_distinct_tasks(plan, is_pending)
            .map(|(task_index, task)| (TaskMemory::new(&task, target).get_min_worker_bytes(), task_index))
            .filter(|&(bytes, _)| bytes > limit_bytes)
            .max_by_key(|&(bytes, _)| bytes)
    };
    if find_oversized_task(plan, &|_| true).is_none() {
        return Ok(());
    }
    // Completed tasks are exempt, so that a network trained on a larger machine can be measured on this one.
    let (journal, mut plan) = (JournalIndex::read(client.store())?, plan.clone());
    journal.choose_retrain_indices(&mut plan);
    let is_pending = |task_index| journal.get_output(plan.compute_task_id(task_index)).is_none();
    let Some((required_bytes, task_index)) = find_oversized_task(&plan, &is_pending) else { return Ok(()) };
    let task_kind = plan.get_task_kind(task_index);
    let (key, limit_fix) = match plan.cluster.kind {
        ClusterKind::Local => (task_kind.to_string(), "run with at least that much memory".into()),
        cluster_kind => {
            let key = format!("cluster.{}.memory", cluster_kind.as_str());
            let fix = format!("set `{key}` to \"{}M\" or more", required_bytes.div_ceil(1 << 20));
            (key, fix)
        }
    };
    let problem = format!(
        "{} needs {} of memory at its peak, but a worker is granted {}",
        plan.describe_task(task_index),
        BinaryBytes(required_bytes as u64),
        BinaryBytes(limit_bytes as u64)
    );
    let size_keys_text = match task_kind {
        TaskKind::Training => "`train.batch_size`, ",
        TaskKind::Population => "`population.trials`, `population.stimuli`, ",
        TaskKind::Saturation => "`saturation.trials`, `saturation.train_images`, ",
        TaskKind::Shuffle => "`shuffle.trials`, ",
        TaskKind::Variability | TaskKind::Accuracy => "",
    };
    let fix =
        format!("{limit_fix}; or reduce {size_keys_text}`model.channels`, `data.limit` or the image size");
    Err(sweep_file.create_error(&key, problem, fix).into())
}

impl WorkerResources {
    fn new(cluster: &Cluster, is_coordinator_remote: bool) -> Self {
        let (compute, resources) = (cluster.compute, cluster.get_resources());
        let is_local = cluster.kind == ClusterKind::Local;
        let is_host_unknown = cluster.worker_count == Some(0) || is_local && is_coordinator_remote;
        let has_gpu = match cluster.kind {
            ClusterKind::Local => compute.device == Device::Cuda || mcctl_proto::has_gpu_driver(),
            _ => cluster.get_gpu_count() > 0 || cluster.slurm.has_gpu_option(),
        };
        let target = match compute.backend {
            _ if has_gpu && compute.may_use_gpu() => ExecutionTarget::Gpu,
            Backend::Tch => ExecutionTarget::TorchCpu,
            _ => ExecutionTarget::Native,
        };
        let has_memory_option = match cluster.kind {
            ClusterKind::Local => false,
            ClusterKind::Slurm => {
                cluster.slurm.sbatch_options.iter().any(|option| option.starts_with("--mem"))
            }
            ClusterKind::Kubernetes => cluster
                .kubernetes
                .container_overrides
                .get("resources")
                .is_some_and(|resources| resources.pointer("/limits/memory").is_some()),
        };
        let (core_count, limit_bytes) = match is_local {
            true => (std::thread::available_parallelism().map_or(1, usize::from), get_memory_limit_bytes()),
            false => (resources.cpu_count, (resources.memory_mib as usize) << 20),
        };
        Self {
            target,
            core_count,
            limit_bytes: (!is_host_unknown && !has_memory_option).then_some(limit_bytes),
        }
    }
}

/// Returns one task of each memory size among those that satisfy `is_pending`. Only the last epoch of each run and
/// the first shard of each measurement are considered.
fn list_distinct_tasks(
    plan: &Plan,
    is_pending: impl Fn(TaskIndex) -> bool,
) -> impl Iterator<Item = (TaskIndex, Task)> {
    let list_run_tasks = |run_index: usize| {
        let schedule = plan.get_schedule(run_index);
        let training_task =
            (schedule.last_epoch() > 0).then(|| TaskIndex::train(run_index, schedule.last_epoch()));
        let measurement_tasks =
            schedule.measurements.iter().map(move |&(epoch, measurement_index)| TaskIndex {
                run_index,
                epoch,
                operation: TaskOperation::Measure { measurement_index, shard_index: 0 },
            });
        training_task.into_iter().chain(measurement_tasks)
    };
    let get_size_key = |task_index: &TaskIndex| {
        let training_config = &plan.runs[task_index.run_index].training_config;
        let batch_size = match training_config.weight_source {
            WeightSource::Trained(optimizer) if task_index.operation == TaskOperation::Train => {
                optimizer.batch_size
            }
            _ => 0,
        };
        let first_noisy_layer_index =
            training_config.architecture.dropout.iter().position(|&rate| rate > 0.0);
        (&training_config.architecture.channels, first_noisy_layer_index, batch_size, task_index.operation)
    };
    let task_indices =
        (0..plan.runs.len()).flat_map(list_run_tasks).filter(move |&task_index| is_pending(task_index));
    task_indices.unique_by(get_size_key).map(|task_index| (task_index, plan.build_task(task_index, None)))
}
