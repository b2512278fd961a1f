//! The pull loop, which is also the heartbeat.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use futures::FutureExt;
use mcctl_backend_api::Progress;
use mcctl_proto::{PullRequest, PullResponse, TaskState, wire};
use mcctl_spec::{Digest, TaskId};
use tokio::sync::{mpsc, watch};
use tokio::task::AbortHandle;
use tokio::time::timeout;
use tonic::Code;

use crate::connection::{Connection, Connector};
use crate::executor::{TaskEvent, TaskExecutor};
use crate::runner::TaskRunner;

const PULL_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_PULL_DELAY: Duration = Duration::from_secs(2);
/// Short tasks are prefetched, up to approximately this total duration per slot.
const PREFETCH_DURATION: Duration = Duration::from_millis(50);
const MAX_PREFETCH_COUNT: usize = 64;
/// At this many unconfirmed results per slot, the worker stops requesting tasks (backpressure).
const MAX_UNCONFIRMED_PER_SLOT: usize = 4;

/// A client of the coordinator that runs tasks on one device.
pub struct Worker {
    pub connector: Connector,
    /// The id of the pool whose tasks this worker runs.
    pub pool_id: Digest,
    /// The name of the job, pod or process that this worker belongs to, as `mcctl workers` shows it.
    pub allocation_name: String,
    pub host: String,
    /// The maximum number of tasks that run concurrently.
    pub slot_count: usize,
    pub runner: Arc<dyn TaskRunner>,
}

/// A leased task. Dropping it cancels the task.
struct LeasedTask {
    progress: Arc<Progress>,
    /// `None` while the task is queued or running.
    final_state: Option<TaskState>,
    abort_handle: AbortHandle,
}

struct LeaseTable {
    tasks: HashMap<TaskId, LeasedTask>,
    slot_count: usize,
    /// The number of tasks to lease in addition to `slot_count`.
    prefetch_count: usize,
    is_draining: bool,
}

impl Worker {
    /// Pulls and runs tasks until the coordinator shuts this worker down. After `drain_signal` resolves, no
    /// new tasks are requested.
    pub async fn serve(&self, connection: Connection, drain_signal: impl Future<Output = ()>) -> Result<()> {
        let worker_info = self.build_worker_info()?;
        let (connection_sender, connection_receiver) = watch::channel(connection);
        let (event_sender, mut event_receiver) = mpsc::unbounded_channel();
        let executor = Arc::new(TaskExecutor::new(
            self.runner.clone(),
            self.slot_count,
            connection_receiver,
            event_sender,
        ));
        let mut lease_table = LeaseTable {
            tasks: HashMap::new(),
            slot_count: self.slot_count,
            prefetch_count: 0,
            is_draining: false,
        };
        let mut drain_signal = pin!(drain_signal);

        for sequence_number in 1.. {
            lease_table.process_events(&mut event_receiver).await;
            lease_table.is_draining = lease_table.is_draining || (&mut drain_signal).now_or_never().is_some();
            let (free_slot_count, leased_tasks, is_draining) =
                (lease_table.count_free_slots(), lease_table.list_task_states(), lease_table.is_draining);
            let client = connection_sender.borrow().client.clone();
            let current_worker_info =
                wire::WorkerInfo { gpu: self.runner.get_gpu_state(), ..worker_info.clone() };
            let pull_future = client.pull(PullRequest {
                worker: current_worker_info,
                pool_id: self.pool_id,
                sequence_number,
                free_slot_count,
                leased_tasks,
                is_draining,
            });
            // A task that finishes during the long poll needs no new pull: committing its result ends the
            // poll.
            let pull_result = timeout(PULL_TIMEOUT, pull_future)
                .await
                .unwrap_or_else(|_| Err(tonic::Status::deadline_exceeded("the pull RPC timed out")));
            match pull_result {
                Ok(response) if response.should_shutdown => break,
                Ok(response) => {
                    connection_sender.send_if_modified(|connection| {
                        std::mem::replace(&mut connection.nats_port, response.nats_port) != response.nats_port
                    });
                    lease_table.apply_response(response, &executor);
                }
                Err(status) if status.code() == Code::FailedPrecondition => {
                    bail!("{}", status.message())
                }
                Err(status) => {
                    tracing::warn!(
                        "lost the connection to the coordinator; reconnecting: {}",
                        status.message()
                    );
                    tokio::select! {
                        reconnect_result = self.connector.connect() => drop(connection_sender.send_replace(reconnect_result?)),
                        () = &mut drain_signal, if !lease_table.is_draining => break,
                    }
                }
            }
        }
        Ok(())
    }

    fn build_worker_info(&self) -> Result<wire::WorkerInfo> {
        let hardware = self.runner.get_hardware();
        Ok(wire::WorkerInfo {
            id: format!("{:016x}", getrandom::u64()?),
            host: self.host.clone(),
            allocation: self.allocation_name.clone(),
            device: hardware.device,
            model: hardware.model,
            precision: hardware.precision,
            slot_count: self.slot_count as u32,
            pid: std::process::id(),
            gpu: None,
        })
    }
}

impl LeaseTable {
    fn record_event(&mut self, TaskEvent { task_id, state, elapsed }: TaskEvent) {
        self.prefetch_count = (self.slot_count
            * (PREFETCH_DURATION.div_duration_f64(elapsed) as usize).min(MAX_PREFETCH_COUNT))
        .min(MAX_PREFETCH_COUNT);
        self.tasks.entry(task_id).and_modify(|leased_task| leased_task.final_state = Some(state));
    }

    /// Records pending task events. If tasks are prefetched, first waits for half of them to finish, because
    /// one pull per task would cost more than the tasks themselves.
    async fn process_events(&mut self, event_receiver: &mut mpsc::UnboundedReceiver<TaskEvent>) {
        let unfinished_count = self.count_unfinished_tasks();
        let wait_for_half_of_tasks = async {
            for _ in 0..if unfinished_count > self.slot_count { unfinished_count / 2 } else { 0 } {
                event_receiver.recv().await.into_iter().for_each(|event| self.record_event(event));
            }
        };
        _ = timeout(MAX_PULL_DELAY, wait_for_half_of_tasks).await;
        while let Ok(event) = event_receiver.try_recv() {
            self.record_event(event);
        }
    }

    fn count_unfinished_tasks(&self) -> usize {
        self.tasks.values().filter(|leased_task| leased_task.final_state.is_none()).count()
    }

    fn count_free_slots(&self) -> usize {
        let (unfinished_count, capacity) =
            (self.count_unfinished_tasks(), self.slot_count + self.prefetch_count);
        if self.tasks.len() - unfinished_count >= MAX_UNCONFIRMED_PER_SLOT * capacity {
            0
        } else {
            capacity.saturating_sub(unfinished_count)
        }
    }

    fn list_task_states(&self) -> Vec<(TaskId, TaskState)> {
        let get_state = |leased_task: &LeasedTask| {
            leased_task
                .final_state
                .clone()
                .unwrap_or_else(|| TaskState::Running(leased_task.progress.get_completed_fraction()))
        };
        self.tasks.iter().map(|(&task_id, leased_task)| (task_id, get_state(leased_task))).collect()
    }

    fn apply_response(&mut self, response: PullResponse, executor: &Arc<TaskExecutor>) {
        response.released_task_ids.iter().for_each(|task_id| _ = self.tasks.remove(task_id));
        for lease in response.leases {
            let (task_id, progress) = (lease.task.id, Arc::<Progress>::default());
            let abort_handle =
                tokio::spawn(executor.clone().execute_lease(lease, progress.clone())).abort_handle();
            self.tasks.insert(task_id, LeasedTask { progress, final_state: None, abort_handle });
        }
    }
}

impl Drop for LeasedTask {
    fn drop(&mut self) {
        self.abort_handle.abort();
        self.progress.cancel();
    }
}
