//! Launches workers as local processes, Slurm jobs or Kubernetes Jobs.

mod autoscaler;
mod failure_tracker;
mod kubernetes;
mod launcher;
mod local;
mod slurm;

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Result;
use mcctl_proto::Ticket;
use mcctl_spec::Digest;
use mcctl_spec::settings::{Cluster, ClusterKind};
use mcctl_store::Store;
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::driver::Driver;
use autoscaler::Autoscaler;
pub use launcher::LaunchContext;
use launcher::SubmitError;

/// A cluster's response to a dry-run submission of a `[cluster]` table. Each variant contains a message for the
/// user.
#[derive(Clone, Debug, PartialEq)]
pub enum DryRunResult {
    /// The cluster would accept the submission.
    Accepted(String),
    /// The dry run failed with a transient error.
    Inconclusive(String),
    /// The submission is invalid, and a retry would fail too.
    Rejected(String),
}

/// Runs one autoscaler per pool. A pool is the set of sweeps with the same `[cluster]` table.
pub struct PoolManager {
    context: LaunchContext,
    driver: Driver,
    pool_ids: HashSet<Digest>,
    tasks: JoinSet<()>,
    shutdown_sender: watch::Sender<bool>,
    slurm_queue: Option<Arc<slurm::SlurmQueue>>,
}

impl PoolManager {
    /// Creates a manager with no pools, and publishes the ticket if `MCCTL_TICKET_SECRET` is set.
    pub fn new(context: LaunchContext, driver: &Driver) -> Self {
        tokio::spawn(kubernetes::publish_ticket_if_configured(context.ticket.clone()));
        Self {
            context,
            driver: driver.clone(),
            pool_ids: HashSet::new(),
            tasks: JoinSet::new(),
            shutdown_sender: watch::Sender::new(false),
            slurm_queue: None,
        }
    }

    /// Sets the ticket for the pools that are added later.
    pub fn set_ticket(&mut self, ticket: Ticket) {
        self.context.ticket = ticket;
    }

    /// Starts an autoscaler for the pool of `cluster`, unless it has one. It runs until the driver stops.
    pub fn add_pool(&mut self, cluster: Cluster) {
        let (context, pool_id, driver) =
            (self.context.clone(), cluster.compute_pool_id(), self.driver.clone());
        if !self.pool_ids.insert(pool_id) {
            return;
        }
        let autoscaler = Autoscaler::new(pool_id, driver.clone(), &context, self.shutdown_sender.subscribe());
        match cluster.kind {
            ClusterKind::Local => {
                _ = self.tasks.spawn(autoscaler.run(local::LocalLauncher::new(&context, &cluster)))
            }
            ClusterKind::Kubernetes => {
                _ = self.tasks.spawn(autoscaler.run(kubernetes::KubernetesLauncher::new(&context, cluster)))
            }
            ClusterKind::Slurm => {
                let queue = self.slurm_queue.get_or_insert_with(|| {
                    let queue = Arc::new(slurm::SlurmQueue::new(&context));
                    self.tasks.spawn(slurm::keep_successor_queued(context.clone(), queue.clone(), driver));
                    queue
                });
                if !context.mode.delegates_to_slurm_job(&cluster) {
                    self.tasks.spawn(autoscaler.run(slurm::SlurmLauncher::new(
                        &context,
                        cluster,
                        queue.clone(),
                    )));
                }
            }
        }
    }

    /// Removes every allocation. Call after the driver has stopped.
    pub async fn shutdown(self) {
        self.shutdown_sender.send_replace(true);
        self.tasks.join_all().await;
        if let Some(queue) = self.slurm_queue {
            queue.cancel_all_jobs().await;
        }
    }
}

/// Returns the `sbatch` scripts or the Job manifest that would be submitted for `cluster`, or `None` for
/// local workers.
pub fn preview_submission(store: &Store, cluster: &Cluster) -> Result<Option<String>> {
    Ok(match cluster.kind {
        ClusterKind::Local => None,
        ClusterKind::Slurm => Some(slurm::preview_submission(store, cluster)?),
        ClusterKind::Kubernetes => Some(kubernetes::preview_submission(cluster)?),
    })
}

/// Validates `cluster` with Slurm or Kubernetes, without starting any job.
pub async fn dry_run_submit(store: &Store, cluster: &Cluster) -> DryRunResult {
    let result = match cluster.kind {
        ClusterKind::Local => Ok("workers run on this machine".into()),
        ClusterKind::Slurm => slurm::dry_run_submit(store, cluster).await,
        ClusterKind::Kubernetes => kubernetes::dry_run_submit(cluster).await,
    };
    match result {
        Ok(message) => DryRunResult::Accepted(message),
        Err(SubmitError { cause, is_permanent: true }) => DryRunResult::Rejected(cause),
        Err(SubmitError { cause, .. }) => DryRunResult::Inconclusive(cause),
    }
}
