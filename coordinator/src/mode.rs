//! How a coordinator process was started.

use mcctl_spec::settings::Cluster;

/// The name of the coordinator's log in the home's log directory.
pub const LOG_NAME: &str = "coordinator";

/// What started a coordinator. This determines which generation it succeeds and when it exits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    /// Started by a CLI command that found no running coordinator. Exits when idle.
    OnDemand {
        /// The latest generation that the command read, or `None` if the home had none.
        previous_generation: Option<u64>,
    },
    /// Started as a Slurm job. Replaces any running coordinator.
    SlurmJob,
    /// Started by a service manager such as Kubernetes. Does not exit when idle.
    Resident,
}

impl Mode {
    /// Returns whether this coordinator only submits a coordinator job for `cluster`, instead of launching
    /// workers.
    pub(crate) fn delegates_to_slurm_job(self, cluster: &Cluster) -> bool {
        matches!(self, Self::OnDemand { .. }) && cluster.has_coordinator_job()
    }
}
