//! The interface that each kind of cluster implements. An allocation is one process, Slurm job or Kubernetes
//! Job, identified by a name that its workers report in every pull.

use std::collections::BTreeSet;
use std::fmt::Display;

use anyhow::Result;
use mcctl_proto::Ticket;
use mcctl_store::Store;

use crate::mode::Mode;

/// The running coordinator's configuration, which every launcher receives.
#[derive(Clone)]
pub struct LaunchContext {
    pub store: Store,
    pub mode: Mode,
    /// The number of this coordinator's generation.
    pub generation: u64,
    /// Whether the previous coordinator exited without stopping its workers.
    pub may_have_workers: bool,
    pub ticket: Ticket,
}

/// Submits, lists and removes the allocations of one pool.
pub trait Launcher: Send + 'static {
    /// Returns the maximum number of allocations, and the number of tasks that each is expected to run
    /// concurrently.
    fn get_capacity(&self) -> (usize, usize);

    /// Submits up to `allocation_count` allocations whose workers join `sweep_id`, and returns their names.
    fn submit_allocations(
        &mut self,
        allocation_count: usize,
        sweep_id: &str,
        excluded_nodes: &ExcludedNodes,
    ) -> impl Future<Output = Result<Vec<String>, SubmitError>> + Send;

    /// Returns the name and state of each allocation. It is polled frequently, so expensive queries must be
    /// cached. An error means that the states are unknown, not that the allocations have exited.
    fn get_allocation_states(
        &mut self,
    ) -> impl Future<Output = Result<Vec<(String, AllocationState)>>> + Send;

    /// Cancels or kills the allocations in `allocation_names`.
    fn remove_allocations(&mut self, allocation_names: &[String]) -> impl Future<Output = ()> + Send;
}

/// An allocation's state according to its cluster.
#[derive(Clone, Debug, PartialEq)]
pub enum AllocationState {
    /// Not started, for this reason.
    Pending(String),
    Running,
    Exited(ExitReason),
}

/// Why an allocation exited. Each message states the cause and, if there is one, the fix.
#[derive(Clone, Debug, PartialEq)]
pub enum ExitReason {
    /// Completed, cancelled, preempted or evicted.
    Normal,
    Killed(String),
    TimeLimit(String),
    OutOfMemory(String),
    /// The second field is the node name, if the failure may be specific to that node.
    Failed(String, Option<String>),
}

/// The nodes on which new allocations should not run.
#[derive(Default)]
pub struct ExcludedNodes {
    /// Tasks that failed on these nodes succeeded on others.
    pub quarantined: BTreeSet<String>,
    /// A worker failed to start on these nodes, though the node may not be the cause.
    pub suspected: Vec<String>,
}

/// Why a submission failed.
#[derive(Clone, Debug, PartialEq)]
pub struct SubmitError {
    pub cause: String,
    /// Whether a retry would fail too. An overloaded controller or an exhausted quota is transient.
    pub is_permanent: bool,
}

impl SubmitError {
    /// Creates an error that a retry cannot fix.
    pub fn permanent(cause: impl Display) -> Self {
        Self { cause: format!("{cause:#}"), is_permanent: true }
    }

    /// Creates an error that a retry may fix.
    pub fn transient(cause: impl Display) -> Self {
        Self { cause: format!("{cause:#}"), is_permanent: false }
    }
}
