//! Validated forms of the `Pull` RPC's messages, and their conversions to and from the wire types.

use mcctl_spec::{Digest, Task, TaskId, VERSION, codec};
use tonic::Status;

use crate::encoding::{decode_digest, encode_digest};
use crate::wire::{self, leased_task};

/// A worker's heartbeat and request for tasks.
#[derive(Clone, Debug, PartialEq)]
pub struct PullRequest {
    pub worker: wire::WorkerInfo,
    /// The hash of the `[cluster]` table that the worker serves.
    pub pool_id: Digest,
    /// Increases with each request, from 1. The coordinator ignores a request older than the latest.
    pub sequence_number: u64,
    /// The number of additional tasks that the worker accepts.
    pub free_slot_count: usize,
    /// Every task that is leased to the worker. A lease that is not listed is requeued.
    pub leased_tasks: Vec<(TaskId, TaskState)>,
    /// Whether the worker has received a stop signal and accepts no new tasks.
    pub is_draining: bool,
}

/// The state of a leased task, as reported by its worker.
#[derive(Clone, Debug, PartialEq)]
pub enum TaskState {
    /// Waiting for a slot or running, with its progress from 0 to 1.
    Running(f64),
    /// The worker retains and resends the result until the task is released.
    Finished,
    /// The attempt returned an error.
    Failed(TaskError),
}

/// The error from one attempt at a task.
#[derive(Clone, Debug, PartialEq)]
pub struct TaskError {
    pub cause: String,
    /// An input blob that was missing or corrupt, if that was the cause.
    pub missing_blob: Option<Digest>,
}

/// The coordinator's response to a [`PullRequest`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PullResponse {
    /// Newly leased tasks.
    pub leases: Vec<Lease>,
    /// Tasks for the worker to drop: their results are committed, or their leases are revoked.
    pub released_task_ids: Vec<TaskId>,
    /// The NATS port on the coordinator's host, or 0 while NATS is starting.
    pub nats_port: u16,
    /// Whether the worker must exit.
    pub should_shutdown: bool,
}

/// A task assigned to a worker. `sweep_id` and `description` are only for logs.
#[derive(Clone, Debug, PartialEq)]
pub struct Lease {
    pub task: Task,
    pub sweep_id: String,
    pub description: String,
}

impl PullResponse {
    /// Returns whether the response requires any action from the worker.
    pub fn has_updates(&self) -> bool {
        self.should_shutdown || !self.leases.is_empty() || !self.released_task_ids.is_empty()
    }
}

impl From<PullRequest> for wire::PullRequest {
    fn from(request: PullRequest) -> Self {
        let leased_tasks = request.leased_tasks.into_iter().map(|(task_id, state)| {
            let state = match state {
                TaskState::Running(progress) => leased_task::State::Progress(progress),
                TaskState::Finished => leased_task::State::Finished(wire::Empty {}),
                TaskState::Failed(TaskError { cause, missing_blob }) => {
                    leased_task::State::Failed(wire::TaskError {
                        cause,
                        missing_blob: missing_blob.map(encode_digest),
                    })
                }
            };
            wire::LeasedTask { task_id: encode_digest(task_id), state: Some(state) }
        });
        Self {
            worker: Some(request.worker),
            version: VERSION.into(),
            pool: encode_digest(request.pool_id),
            sequence: request.sequence_number,
            free_slots: request.free_slot_count as u32,
            leased_tasks: leased_tasks.collect(),
            is_draining: request.is_draining,
        }
    }
}

impl TryFrom<wire::PullRequest> for PullRequest {
    type Error = Status;

    fn try_from(request: wire::PullRequest) -> Result<Self, Status> {
        if request.version != VERSION {
            let worker_version = request.version;
            return Err(Status::failed_precondition(format!(
                "worker version {worker_version} does not match coordinator version {VERSION}; install the same version for both"
            )));
        }
        let leased_tasks = request.leased_tasks.into_iter().map(|task| {
            let state =
                match task.state.ok_or_else(|| Status::invalid_argument("`LeasedTask.state` is missing"))? {
                    leased_task::State::Progress(progress) if (0.0..=1.0).contains(&progress) => {
                        TaskState::Running(progress)
                    }
                    leased_task::State::Progress(progress) => {
                        return Err(Status::invalid_argument(format!(
                            "`LeasedTask.progress` must be from 0 to 1, got {progress}"
                        )));
                    }
                    leased_task::State::Finished(_) => TaskState::Finished,
                    leased_task::State::Failed(wire::TaskError { cause, missing_blob }) => {
                        TaskState::Failed(TaskError {
                            cause,
                            missing_blob: missing_blob.as_deref().map(decode_digest).transpose()?,
                        })
                    }
                };
            Ok((decode_digest(&task.task_id)?, state))
        });
        Ok(Self {
            worker: request
                .worker
                .ok_or_else(|| Status::invalid_argument("`PullRequest.worker` is missing"))?,
            pool_id: decode_digest(&request.pool)?,
            sequence_number: request.sequence,
            free_slot_count: request.free_slots as usize,
            leased_tasks: leased_tasks.collect::<Result<_, _>>()?,
            is_draining: request.is_draining,
        })
    }
}

impl From<PullResponse> for wire::PullResponse {
    fn from(response: PullResponse) -> Self {
        let encode_lease = |Lease { task, sweep_id, description }| wire::Lease {
            encoded_task: codec::encode(&task).into(),
            sweep_id,
            description,
        };
        Self {
            leases: response.leases.into_iter().map(encode_lease).collect(),
            released_tasks: response.released_task_ids.into_iter().map(encode_digest).collect(),
            nats_port: response.nats_port.into(),
            should_shutdown: response.should_shutdown,
        }
    }
}

impl TryFrom<wire::PullResponse> for PullResponse {
    type Error = Status;

    fn try_from(response: wire::PullResponse) -> Result<Self, Status> {
        let decode_lease =
            |wire::Lease { encoded_task, sweep_id, description }| match codec::decode(&encoded_task) {
                Ok(task) => Ok(Lease { task, sweep_id, description }),
                Err(error) => {
                    Err(Status::failed_precondition(format!("cannot decode a leased task: {error}")))
                }
            };
        Ok(Self {
            leases: response.leases.into_iter().map(decode_lease).collect::<Result<_, _>>()?,
            released_task_ids: response
                .released_tasks
                .iter()
                .map(|task_id| decode_digest(task_id))
                .collect::<Result<_, _>>()?,
            nats_port: response.nats_port.try_into().map_err(|_| {
                Status::invalid_argument(format!("`nats_port` {} is not a valid port", response.nats_port))
            })?,
            should_shutdown: response.should_shutdown,
        })
    }
}
