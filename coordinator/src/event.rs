//! The events that drive the coordinator's state. They are its only input.

use anyhow::Result;
use mcctl_proto::{PullRequest, PullResponse, wire};
use mcctl_spec::settings::Cluster;
use mcctl_spec::{Digest, Status, TaskResult};
use mcctl_store::{Garbage, JournalSummary};
use tokio::sync::oneshot;

use crate::scheduler::PoolDemand;

/// The channel on which the driver sends the response to an event.
pub type Reply<T> = oneshot::Sender<T>;

/// An input to the coordinator's state.
pub enum Event {
    /// A request from a CLI command or a joining worker. It resets the idle timer.
    Client(ClientRequest),
    /// A client is active, but needs no response. It resets the idle timer.
    ClientActivity,
    /// A worker's heartbeat. The response is deferred until there are updates or the long poll times out.
    Pull { request: Box<PullRequest>, reply: Reply<PullResponse> },
    /// Results have arrived over NATS, and are committed at the end of the iteration.
    ResultsReceived(Vec<TaskResult>),
    /// The NATS server is listening on this port, or is restarting if it is 0.
    NatsPortChanged(u16),
    /// A blob could not be written, with this error.
    StorageFailed(String),
    /// The coordinator should exit. Only the first request takes effect.
    StopRequested(StopReason),

    /// Requests a pool's runnable tasks and connected workers.
    GetDemand { pool_id: Digest, reply: Reply<PoolDemand> },
    /// Sets or clears the reason that `status` shows for a pool without workers.
    WaitReasonChanged { pool_id: Digest, reason: Option<String> },
    /// An allocation has exited. Its tasks' crash counts are incremented only if `crash_cause` is set.
    AllocationExited { allocation_name: String, crash_cause: Option<String> },
    /// A pool has reached a launch failure limit. Its sweeps fail with `cause` if `condition` is satisfied.
    LaunchFailed { pool_id: Digest, cause: String, condition: FailureCondition },
    /// Requests the `[cluster]` table of an active sweep that needs a coordinator job.
    FindCoordinatorJobCluster { reply: Reply<Option<Cluster>> },
    /// Whether the next coordinator's job is in Slurm's queue.
    SuccessorChanged { is_queued: bool },
}

/// A request that a gRPC handler forwards. `id_or_name` identifies a sweep.
pub enum ClientRequest {
    /// Confirms that the driver is running.
    Ping {
        reply: Reply<()>,
    },
    SubmitSweep {
        plan_digest: Digest,
        reply: Reply<Result<Status>>,
    },
    ImportArchive {
        manifest_digest: Digest,
        reply: Reply<Result<Status>>,
    },
    CancelSweep {
        id_or_name: String,
        reply: Reply<Result<Status>>,
    },
    RetrySweep {
        id_or_name: String,
        reply: Reply<Result<Status>>,
    },
    GetStatus {
        id_or_name: String,
        reply: Reply<Result<Status>>,
    },
    /// Responds with every sweep's status, and descriptions of the corruption that no sweep references.
    ListStatuses {
        reply: Reply<(Vec<Status>, Vec<String>)>,
    },
    ListWorkers {
        reply: Reply<Vec<wire::WorkerStatus>>,
    },
    GetCluster {
        id_or_name: String,
        reply: Reply<Result<Cluster>>,
    },
    FindPlan {
        id_or_name: String,
        reply: Reply<Result<Digest>>,
    },
    ListReusedBlobs {
        plan_digest: Digest,
        reply: Reply<Result<Vec<Digest>>>,
    },
    SummarizeJournal {
        reply: Reply<JournalSummary>,
    },
    ReloadJournal {
        reply: Reply<Result<()>>,
    },
    CollectGarbage {
        sweeps_to_delete: Vec<String>,
        dry_run: bool,
        reply: Reply<Result<Garbage>>,
    },
}

/// When a launch failure fails a pool's sweeps. The driver evaluates it, because a worker may have joined
/// since the launcher last requested the pool's demand.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FailureCondition {
    Always,
    /// No worker is connected.
    NoWorkers,
    /// No connected worker has completed a task.
    NoProductiveWorkers,
}

/// Why the coordinator exits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StopReason {
    /// There has been no sweep, worker or request for the idle timeout.
    Idle,
    /// Workers are stopped and their allocations are removed.
    Shutdown,
    /// Workers and their allocations keep running, for the next coordinator.
    Handover,
}

/// Returns the gRPC error for a request that arrives during or after the coordinator's exit.
pub fn create_stopping_error() -> tonic::Status {
    tonic::Status::unavailable("the coordinator is shutting down")
}
