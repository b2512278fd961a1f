//! Launches workers as Slurm job arrays, and the coordinator as a Slurm job.

mod commands;
mod queue;
mod script;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use mcctl_spec::settings::Cluster;
use mcctl_store::Store;

use super::launcher::{AllocationState, ExcludedNodes, ExitReason, LaunchContext, Launcher, SubmitError};
use crate::binaries;
use crate::driver::Driver;
use crate::event::{Event, FailureCondition};
use queue::SlurmJob;
pub use queue::SlurmQueue;
use script::{ALLOCATION_PREFIX, BatchScript};

const COORDINATOR_JOB_NAME: &str = "coordinator";
const SUCCESSOR_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// Below the smallest `MaxArraySize` in common use.
const MAX_ARRAY_SIZE: usize = 100;

/// Runs each worker as one element of a job array.
pub struct SlurmLauncher {
    store: Store,
    cluster: Cluster,
    queue: Arc<SlurmQueue>,
    /// The prefix of the pool's job names, by which a restarted coordinator also selects the jobs.
    job_name_prefix: String,
}

impl SlurmLauncher {
    /// Creates a launcher that submits the workers of `cluster` through `queue`.
    pub fn new(context: &LaunchContext, cluster: Cluster, queue: Arc<SlurmQueue>) -> Self {
        Self {
            store: context.store.clone(),
            job_name_prefix: cluster.compute_pool_id().to_short_hex()[..6].into(),
            cluster,
            queue,
        }
    }

    fn get_job_state(&self, SlurmJob { id, state, node, reason, .. }: &SlurmJob) -> AllocationState {
        let Cluster { slurm, .. } = &self.cluster;
        let exit_reason = match state.as_str() {
            "PENDING" | "REQUEUED" | "REQUEUE_HOLD" | "REQUEUE_FED" | "RESV_DEL_HOLD" | "SUSPENDED" => {
                return AllocationState::Pending(format!(
                    "Slurm job {id} is {} ({reason})",
                    state.to_lowercase()
                ));
            }
            "COMPLETED" | "CANCELLED" | "PREEMPTED" | "REVOKED" | "DEADLINE" | "NODE_FAIL" | "BOOT_FAIL" => {
                ExitReason::Normal
            }
            "TIMEOUT" => ExitReason::TimeLimit(format!(
                "Slurm job {id} reached its time limit of {} min; raise `cluster.slurm.time` above the \
                 duration of one epoch or analysis",
                slurm.time_limit_minutes
            )),
            "OUT_OF_MEMORY" => ExitReason::OutOfMemory(format!(
                "Slurm job {id} exceeded its memory limit of {} MiB; raise `cluster.slurm.memory`",
                slurm.resources.memory_mib
            )),
            "FAILED" => ExitReason::Failed(
                format!(
                    "Slurm job {id} failed:\n{}",
                    self.store.read_log_tail(&format!("{ALLOCATION_PREFIX}{id}"))
                ),
                Some(node.clone()).filter(|node| !node.is_empty()),
            ),
            _ => return AllocationState::Running,
        };
        AllocationState::Exited(exit_reason)
    }
}

impl Launcher for SlurmLauncher {
    fn get_capacity(&self) -> (usize, usize) {
        self.cluster.get_capacity()
    }

    async fn submit_allocations(
        &mut self,
        allocation_count: usize,
        sweep_id: &str,
        excluded_nodes: &ExcludedNodes,
    ) -> Result<Vec<String>, SubmitError> {
        let binary_path = binaries::find_worker_binary().map_err(SubmitError::permanent)?;
        let allocation_count = allocation_count.min(MAX_ARRAY_SIZE);
        let script = BatchScript::for_workers(
            &self.store,
            &binary_path,
            &self.cluster,
            sweep_id,
            allocation_count,
            &excluded_nodes.quarantined.iter().chain(&excluded_nodes.suspected).cloned().collect(),
        );
        let job_name =
            format!("{}-{:08x}", self.job_name_prefix, getrandom::u32().map_err(SubmitError::transient)?);
        let job_ids = self
            .queue
            .submit_script(&job_name, &self.job_name_prefix, &script.map_err(SubmitError::permanent)?)
            .await?;
        Ok(job_ids.iter().map(|id| format!("{ALLOCATION_PREFIX}{id}")).collect())
    }

    async fn get_allocation_states(&mut self) -> Result<Vec<(String, AllocationState)>> {
        let jobs = self.queue.list_jobs(&self.job_name_prefix).await?;
        Ok(jobs
            .iter()
            .map(|job| (format!("{ALLOCATION_PREFIX}{}", job.id), self.get_job_state(job)))
            .collect())
    }

    async fn remove_allocations(&mut self, allocation_names: &[String]) {
        self.queue
            .cancel_jobs(|job| {
                allocation_names
                    .iter()
                    .any(|allocation| allocation.strip_prefix(ALLOCATION_PREFIX) == Some(&job.id))
            })
            .await;
    }
}

/// Keeps one coordinator job pending while any sweep has `cluster.slurm.coordinator` set. Slurm starts it
/// when the previous one ends, whether from its time limit or a node failure.
pub async fn keep_successor_queued(context: LaunchContext, queue: Arc<SlurmQueue>, driver: Driver) {
    while let Ok(cluster) = driver.send_request(|reply| Event::FindCoordinatorJobCluster { reply }).await {
        if let Some(cluster) = cluster {
            let job_state_description = ensure_successor_job(&context, &queue, &cluster).await;
            driver.send_event(Event::SuccessorChanged { is_queued: job_state_description.is_ok() });
            // A delegated pool has no autoscaler, so report the coordinator job's state as the pool's.
            if context.mode.delegates_to_slurm_job(&cluster) {
                let pool_id = cluster.compute_pool_id();
                driver.send_event(match job_state_description {
                    Err(SubmitError { cause, is_permanent: true }) => Event::LaunchFailed {
                        pool_id,
                        cause: format!("the coordinator's job cannot start: {cause}"),
                        condition: FailureCondition::Always,
                    },
                    Ok(reason) | Err(SubmitError { cause: reason, .. }) => {
                        Event::WaitReasonChanged { pool_id, reason: Some(reason) }
                    }
                });
            }
        }
        tokio::time::sleep(SUCCESSOR_POLL_INTERVAL).await;
    }
}

/// Submits the next coordinator job unless one is queued, and returns a description of its state.
async fn ensure_successor_job(
    context: &LaunchContext,
    queue: &SlurmQueue,
    cluster: &Cluster,
) -> Result<String, SubmitError> {
    let jobs = queue.list_jobs(COORDINATOR_JOB_NAME).await.map_err(SubmitError::transient)?;
    if let Some(SlurmJob { id, state, reason, .. }) =
        jobs.iter().find(|job| ["PENDING", "RUNNING", "CONFIGURING"].contains(&&*job.state))
    {
        return Ok(format!("the coordinator's Slurm job {id} is {} ({reason})", state.to_lowercase()));
    }
    let binary_path = std::env::current_exe().map_err(SubmitError::permanent)?;
    queue
        .submit_script(
            COORDINATOR_JOB_NAME,
            COORDINATOR_JOB_NAME,
            &BatchScript::for_coordinator(&context.store, &binary_path, cluster)
                .map_err(SubmitError::permanent)?,
        )
        .await?;
    Ok("the coordinator's Slurm job has been submitted".into())
}

fn build_example_scripts(store: &Store, cluster: &Cluster) -> Result<Vec<BatchScript>> {
    let staging_directory = binaries::get_staging_directory(store)?;
    let allocation_count = cluster.get_capacity().0.clamp(1, MAX_ARRAY_SIZE);
    let worker_script = BatchScript::for_workers(
        store,
        &staging_directory.join(binaries::WORKER_BINARY),
        cluster,
        "SWEEP_ID",
        allocation_count,
        &Default::default(),
    );
    let coordinator_script = cluster
        .has_coordinator_job()
        .then(|| BatchScript::for_coordinator(store, &staging_directory.join(binaries::CLI_BINARY), cluster));
    [worker_script].into_iter().chain(coordinator_script).collect()
}

/// Returns the `sbatch` command lines and scripts that would be submitted.
pub fn preview_submission(store: &Store, cluster: &Cluster) -> Result<String> {
    let format_script = |script: &BatchScript| {
        Ok(format!("{} <<'SCRIPT'\n{}SCRIPT", script.format_command_line()?, script.text))
    };
    Ok(build_example_scripts(store, cluster)?
        .iter()
        .map(format_script)
        .collect::<Result<Vec<_>>>()?
        .join("\n\n"))
}

/// Validates each script with `sbatch --test-only`.
pub async fn dry_run_submit(store: &Store, cluster: &Cluster) -> Result<String, SubmitError> {
    let mut messages = Vec::new();
    for script in build_example_scripts(store, cluster).map_err(SubmitError::permanent)? {
        messages.push(commands::dry_run_script(&script).await?);
    }
    Ok(messages.join("; "))
}
