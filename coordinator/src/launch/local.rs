//! Launches workers as child processes on the coordinator's machine.

use std::collections::BTreeMap;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};

use anyhow::{Context, Result};
use mcctl_spec::settings::Cluster;
use rustix::process::Signal;
use tokio::process::{Child, Command};

use super::launcher::{AllocationState, ExcludedNodes, ExitReason, LaunchContext, Launcher, SubmitError};
use crate::binaries::find_worker_binary;

/// A network trains within one process, which can use up to this many cores at the default batch size.
const CORES_PER_WORKER: usize = 32;

/// Runs each worker as a child process.
pub struct LocalLauncher {
    context: LaunchContext,
    name_prefix: String,
    max_workers: usize,
    cores_per_worker: usize,
    /// Whether a worker may also sample on the idle cores of other workers.
    may_oversubscribe: bool,
    /// Whether each process is assigned one GPU. Otherwise a single process uses all of them.
    assigns_one_gpu: bool,
    spawn_count: usize,
    /// By allocation name: the process and its GPU index.
    children: BTreeMap<String, (Child, usize)>,
}

impl LocalLauncher {
    /// Creates a launcher that divides this machine's cores between the workers of `cluster`.
    pub fn new(context: &LaunchContext, cluster: &Cluster) -> Self {
        let core_count = std::thread::available_parallelism().map_or(1, usize::from);
        // Not every Slurm cluster binds a job to its allocated CPUs.
        let allocated_core_count =
            std::env::var("SLURM_CPUS_ON_NODE").ok().and_then(|cpu_count| cpu_count.parse().ok());
        let core_count = allocated_core_count.unwrap_or(core_count).clamp(1, core_count);
        let has_gpu = cluster.compute.may_use_gpu() && mcctl_proto::has_gpu_driver();
        let max_workers =
            cluster.worker_count.unwrap_or(if has_gpu { 1 } else { core_count.div_ceil(CORES_PER_WORKER) });
        Self {
            context: context.clone(),
            name_prefix: format!(
                "local-{}-{}",
                context.generation,
                &cluster.compute_pool_id().to_short_hex()[..4]
            ),
            // More processes than cores would only add context switches and copies of the dataset.
            max_workers: max_workers.min(core_count.max(2)),
            cores_per_worker: core_count.div_ceil(max_workers.max(1)),
            may_oversubscribe: allocated_core_count.is_none(),
            assigns_one_gpu: cluster.worker_count.is_some(),
            spawn_count: 0,
            children: BTreeMap::new(),
        }
    }

    fn spawn_worker(&mut self, sweep_id: &str) -> Result<String> {
        self.spawn_count += 1;
        let allocation_name = format!("{}-{}", self.name_prefix, self.spawn_count);
        let log_file = self.context.store.open_log(&allocation_name)?;
        let mut command = Command::new(find_worker_binary()?);
        command.args(["serve", sweep_id, "--ticket"]).arg(self.context.store.get_ticket_path());
        command.args(["--allocation", &allocation_name, "--cores", &self.cores_per_worker.to_string()]);
        command.args(["--local-workers", &self.max_workers.to_string()]);
        command.args(self.may_oversubscribe.then_some("--borrow-cores"));
        let gpu_index = (0..)
            .find(|&gpu_index| self.children.values().all(|&(_, assigned_index)| assigned_index != gpu_index))
            .unwrap_or(0);
        command.args(self.assigns_one_gpu.then(|| format!("--card={gpu_index}")));
        command
            .env("OPENBLAS_NUM_THREADS", "1")
            .stdin(Stdio::null())
            .stdout(log_file.try_clone()?)
            .stderr(log_file);
        self.children.insert(
            allocation_name.clone(),
            (command.spawn().context("cannot run mcctl-worker")?, gpu_index),
        );
        Ok(allocation_name)
    }

    fn get_exit_reason(&self, allocation_name: &str, exit_status: ExitStatus) -> ExitReason {
        match exit_status.signal().and_then(Signal::from_named_raw) {
            _ if exit_status.success() => ExitReason::Normal,
            Some(Signal::KILL) => {
                ExitReason::Killed("the worker was killed by SIGKILL, possibly by the OOM killer".into())
            }
            Some(Signal::TERM | Signal::USR1) => ExitReason::Normal,
            _ => ExitReason::Failed(
                format!(
                    "the worker exited with {exit_status}:\n{}",
                    self.context.store.read_log_tail(allocation_name)
                ),
                None,
            ),
        }
    }
}

impl Launcher for LocalLauncher {
    fn get_capacity(&self) -> (usize, usize) {
        (self.max_workers, 1)
    }

    async fn submit_allocations(
        &mut self,
        allocation_count: usize,
        sweep_id: &str,
        _: &ExcludedNodes,
    ) -> Result<Vec<String>, SubmitError> {
        (0..allocation_count)
            .map(|_| self.spawn_worker(sweep_id))
            .collect::<Result<_>>()
            .map_err(SubmitError::permanent)
    }

    async fn get_allocation_states(&mut self) -> Result<Vec<(String, AllocationState)>> {
        let exit_statuses = Vec::from_iter(
            self.children
                .iter_mut()
                .map(|(name, (child, _))| (name.clone(), child.try_wait().ok().flatten())),
        );
        let mut states = Vec::new();
        for (allocation_name, exit_status) in exit_statuses {
            if exit_status.is_some() {
                self.children.remove(&allocation_name);
            }
            let state = exit_status.map_or(AllocationState::Running, |exit_status| {
                AllocationState::Exited(self.get_exit_reason(&allocation_name, exit_status))
            });
            states.push((allocation_name, state));
        }
        Ok(states)
    }

    async fn remove_allocations(&mut self, allocation_names: &[String]) {
        for (mut child, _) in
            allocation_names.iter().filter_map(|allocation_name| self.children.remove(allocation_name))
        {
            _ = child.kill().await;
        }
    }
}
