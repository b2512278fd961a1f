//! Executes one leased task: fetches its inputs, runs it, and resends its result until the lease is released.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::Bytes;
use mcctl_backend_api::Progress;
use mcctl_engine::{TaskInputs, TaskOutcome};
use mcctl_proto::{BlobError, Lease, TaskError, TaskState};
use mcctl_spec::{Analysis, Digest, Task, TaskId, TaskPayload, TaskResult, VERSION};
use moka::future::Cache;
use moka::policy::EvictionPolicy;
use tokio::sync::{Mutex, Semaphore, mpsc, watch};
use tokio::time::timeout;

use crate::connection::Connection;
use crate::publisher::Publisher;
use crate::runner::TaskRunner;

const MAX_CACHED_DATASETS: u64 = 2;
const MAX_CHECKPOINT_CACHE_BYTES: u64 = 128 << 20;
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// A result that is unconfirmed after this interval is resent, in case NATS lost it.
const RESEND_INTERVAL: Duration = Duration::from_secs(5);

/// The slots, caches and connection that a worker's tasks share.
pub struct TaskExecutor {
    runner: Arc<dyn TaskRunner>,
    slot_semaphore: Arc<Semaphore>,
    /// A GPU worker trains one model's decoders at a time, because they use all cores and gigabytes of memory.
    decoder_lock: Arc<Mutex<()>>,
    connection_receiver: watch::Receiver<Connection>,
    publisher: Publisher,
    dataset_cache: Cache<Digest, Bytes>,
    checkpoint_cache: Cache<Digest, Bytes>,
    event_sender: mpsc::UnboundedSender<TaskEvent>,
}

/// Reports that a task has finished or failed.
pub struct TaskEvent {
    pub task_id: TaskId,
    pub state: TaskState,
    pub elapsed: Duration,
}

impl TaskExecutor {
    /// Creates an executor that runs up to `slot_count` tasks at a time and reports to `event_sender`.
    pub fn new(
        runner: Arc<dyn TaskRunner>,
        slot_count: usize,
        connection_receiver: watch::Receiver<Connection>,
        event_sender: mpsc::UnboundedSender<TaskEvent>,
    ) -> Self {
        let create_cache_builder = || Cache::builder().eviction_policy(EvictionPolicy::lru());
        let weigh_checkpoint = |_: &Digest, blob: &Bytes| blob.len().try_into().unwrap_or(u32::MAX);
        let cache_bytes = runner.memory_budget().map_or(usize::MAX, |budget| budget.get_cache_bytes());
        // A data set larger than `cache_bytes` takes the full capacity, so no other is cached with it.
        let weigh_dataset = move |_: &Digest, blob: &Bytes| {
            if blob.len() > cache_bytes { MAX_CACHED_DATASETS as u32 } else { 1 }
        };
        Self {
            runner,
            slot_semaphore: Semaphore::new(slot_count).into(),
            decoder_lock: Arc::default(),
            publisher: Publisher::start(connection_receiver.clone()),
            connection_receiver,
            dataset_cache: create_cache_builder()
                .max_capacity(MAX_CACHED_DATASETS)
                .weigher(weigh_dataset)
                .build(),
            checkpoint_cache: create_cache_builder()
                .max_capacity(MAX_CHECKPOINT_CACHE_BYTES.min(cache_bytes as u64))
                .weigher(weigh_checkpoint)
                .build(),
            event_sender,
        }
    }

    /// Returns only if the task fails. After a success, resends the result until this future is aborted.
    pub async fn execute_lease(
        self: Arc<Self>,
        Lease { task, sweep_id, description }: Lease,
        progress: Arc<Progress>,
    ) {
        let (task_id, parent_weights) = (task.id, task.parent.map(|parent| parent.weights_digest));
        let (outcome, elapsed) = match self.compute_task(task, progress).await {
            Ok(timed_outcome) => timed_outcome,
            Err(error) => {
                tracing::error!(sweep = sweep_id, task = description, "failed: {}", error.cause);
                _ = self.event_sender.send(TaskEvent {
                    task_id,
                    state: TaskState::Failed(error),
                    elapsed: Duration::MAX,
                });
                return;
            }
        };
        tracing::info!(sweep = sweep_id, task = description, "computed in {:.2} s", elapsed.as_secs_f64());
        _ = self.event_sender.send(TaskEvent { task_id, state: TaskState::Finished, elapsed });
        let TaskOutcome { output, summary, blobs } = outcome;
        if let mcctl_spec::TaskOutput::Checkpoint(_) = output {
            for (digest, blob) in output.list_blob_digests().into_iter().zip(&blobs) {
                self.checkpoint_cache.insert(digest, blob.clone()).await;
            }
        }
        let (hardware, mcctl_version, duration_seconds) =
            (self.runner.get_hardware(), VERSION.into(), elapsed.as_secs_f64());
        let result = TaskResult {
            task_id,
            parent_weights_digest: parent_weights,
            output,
            summary,
            hardware,
            mcctl_version,
            duration_seconds,
        };
        let mut connection_receiver = self.connection_receiver.clone();
        loop {
            connection_receiver.mark_unchanged();
            let delivery_result = self.deliver_result(&result, &blobs).await;
            if let Err(error) = &delivery_result {
                tracing::warn!(
                    sweep = sweep_id,
                    task = description,
                    "cannot send the result; retrying: {error:#}"
                );
            }
            _ = timeout(
                if delivery_result.is_ok() { RESEND_INTERVAL } else { 2 * RETRY_INTERVAL },
                connection_receiver.changed(),
            )
            .await;
        }
    }

    async fn compute_task(
        &self,
        task: Task,
        progress: Arc<Progress>,
    ) -> Result<(TaskOutcome, Duration), TaskError> {
        let to_task_error =
            |cause: String| TaskError { cause: truncate_error_message(&cause), missing_blob: None };
        // Acquired first, so that a task that waits for the decoder lock holds no memory reservation.
        let trains_decoders = match &task.payload {
            TaskPayload::Measure { measurement, .. } => {
                matches!(measurement.analysis, Analysis::Saturation { .. })
            }
            TaskPayload::Train => false,
        };
        let decoder_guard = match trains_decoders && self.runner.get_gpu_state().is_some() {
            true => Some(self.decoder_lock.clone().lock_owned().await),
            false => None,
        };
        // Reserved before the inputs are fetched, because the reservation includes them.
        let reservation = match self.runner.memory_budget() {
            Some(budget) => {
                Some(budget.reserve(&task).await.map_err(|error| to_task_error(error.to_string()))?)
            }
            None => None,
        };
        let inputs = self.fetch_inputs(&task).await?;
        let slot_permit = self
            .slot_semaphore
            .clone()
            .acquire_owned()
            .await
            .map_err(|error| to_task_error(error.to_string()))?;
        let runner = self.runner.clone();
        // Runs on a blocking thread, so that computation never delays heartbeats.
        let join_handle = tokio::task::spawn_blocking(move || {
            let (_guards, start_time) = ((decoder_guard, reservation, slot_permit), Instant::now());
            runner.run_task(&task, &inputs, &progress).map(|outcome| (outcome, start_time.elapsed()))
        });
        join_handle.await.map_err(Into::into).flatten().map_err(|error| to_task_error(format!("{error:#}")))
    }

    async fn fetch_inputs(&self, task: &Task) -> Result<TaskInputs, TaskError> {
        let mut inputs = TaskInputs::default();
        for digest in task.list_input_digests() {
            let cache = if digest == task.training_config.split.data_digest {
                &self.dataset_cache
            } else {
                &self.checkpoint_cache
            };
            let blob = cache.try_get_with(digest, self.download_blob(digest)).await;
            inputs.0.insert(digest, blob.map_err(Arc::unwrap_or_clone)?);
        }
        Ok(inputs)
    }

    async fn download_blob(&self, digest: Digest) -> Result<Bytes, TaskError> {
        let mut connection_receiver = self.connection_receiver.clone();
        loop {
            let client = connection_receiver.borrow_and_update().client.clone();
            match client.get_blob(digest).await {
                Ok(blob) => return Ok(blob),
                Err(BlobError::Rpc(status)) => {
                    tracing::warn!("cannot fetch the input blob {digest}; retrying: {}", status.message())
                }
                Err(error) => {
                    return Err(TaskError {
                        cause: format!("{error}; submit the sweep again"),
                        missing_blob: Some(digest),
                    });
                }
            }
            _ = timeout(RETRY_INTERVAL, connection_receiver.changed()).await;
        }
    }

    async fn deliver_result(&self, result: &TaskResult, blobs: &[Bytes]) -> Result<()> {
        let client = self.connection_receiver.borrow().client.clone();
        for blob in blobs {
            client.put_blob(blob.clone()).await?;
        }
        self.publisher.publish(result.clone()).await
    }
}

/// Truncates `cause` to the first 1,000 characters of its first line, which omits libtorch's C++ backtrace.
fn truncate_error_message(cause: &str) -> String {
    cause.lines().next().unwrap_or_default().chars().take(1000).collect()
}
