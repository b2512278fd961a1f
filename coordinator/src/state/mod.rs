//! The driver thread's state: the scheduler, the journal and the clock.

mod events;
mod integrity;
mod maintenance;
mod sweeps;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use mcctl_proto::{PullRequest, PullResponse, TaskError, TaskState};
use mcctl_spec::settings::Cluster;
use mcctl_spec::{Digest, TaskOutput, TaskResult};
use mcctl_store::{Generation, JournalIndex, JournalWriter, Record, Store};
use tokio::sync::mpsc;

use crate::event::{Reply, StopReason};
use crate::mode::Mode;
use crate::retention::RetentionPolicy;
use crate::scheduler::{PoolDemand, Scheduler, Time};
use integrity::IntegrityScan;

/// How often timeouts are checked.
pub const TICK_INTERVAL: Duration = Duration::from_millis(100);
/// A pull with no updates gets an empty response after this long, which sets the workers' heartbeat rate.
const LONG_POLL_TIMEOUT: Duration = Duration::from_secs(1);
/// The coordinator exits after this long with no sweep, worker or request.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a shutdown waits for every worker to receive `should_shutdown`.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(3);
/// How often the coordinator updates its generation's heartbeat file.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);
/// How long a coordinator whose sweeps are all delegated to a Slurm job waits for another request before
/// exiting.
const HANDOVER_DELAY: Duration = Duration::from_secs(5);

/// The coordinator's state. It changes only through [`Self::handle_event`] and [`Self::run_iteration`].
pub struct Coordinator {
    scheduler: Scheduler,
    /// By pool: why it has no workers yet.
    wait_reasons: HashMap<Digest, String>,
    /// Why results cannot be committed, until a write succeeds again.
    storage_error: Option<String>,
    nats_port: u16,
    /// Whether the next coordinator's job is in Slurm's queue.
    has_successor: bool,
    mode: Mode,
    store: Store,
    generation: Generation,
    journal_index: JournalIndex,
    journal_writer: JournalWriter,
    retention_policy: RetentionPolicy,
    integrity_scan: IntegrityScan,
    /// Receives the `[cluster]` table of each sweep that is scheduled, so that its pool is launched.
    cluster_sender: mpsc::UnboundedSender<Cluster>,
    pending_results: Vec<TaskResult>,
    /// By worker id: the reply channel of its long poll, and the request's arrival time.
    pending_pulls: HashMap<String, (Reply<PullResponse>, Time)>,
    start_time: Instant,
    last_tick_time: Time,
    last_request_time: Time,
    last_active_time: Time,
    last_heartbeat_time: Time,
    stop_request: Option<(StopReason, Time)>,
}

impl Coordinator {
    /// Reads the journal and resumes every sweep that has not ended.
    pub fn open(
        store: &Store,
        mode: Mode,
        generation: Generation,
        cluster_sender: mpsc::UnboundedSender<Cluster>,
    ) -> Result<Self> {
        let mut coordinator = Self {
            scheduler: Scheduler::default(),
            wait_reasons: HashMap::new(),
            storage_error: None,
            nats_port: 0,
            has_successor: false,
            mode,
            store: store.clone(),
            journal_index: JournalIndex::read(store)?,
            journal_writer: JournalWriter::new(store, generation.clone()),
            generation,
            retention_policy: RetentionPolicy::default(),
            integrity_scan: IntegrityScan::default(),
            cluster_sender,
            pending_results: Vec::new(),
            pending_pulls: HashMap::new(),
            start_time: Instant::now(),
            last_active_time: Time::ZERO,
            last_heartbeat_time: Time::ZERO,
            stop_request: None,
            last_tick_time: Time::ZERO,
            last_request_time: Time::ZERO,
        };
        coordinator.restore_sweeps();
        Ok(coordinator)
    }

    /// Returns the `[cluster]` table of each active sweep.
    pub fn active_clusters(&self) -> impl Iterator<Item = &Cluster> {
        self.scheduler.active_sweeps().map(|(_, plan)| &plan.cluster)
    }

    fn now(&self) -> Time {
        self.start_time.elapsed()
    }

    /// Resets the idle and handover timers.
    fn record_activity(&mut self) {
        (self.last_request_time, self.last_active_time) = (self.now(), self.now());
    }

    /// No workers are launched while the coordinator is stopping or cannot commit their results.
    fn is_launch_paused(&self) -> bool {
        self.stop_request.is_some() || self.storage_error.is_some()
    }

    fn get_demand(&self, pool_id: Digest) -> PoolDemand {
        PoolDemand { is_paused: self.is_launch_paused(), ..self.scheduler.get_demand(pool_id) }
    }

    fn handle_pull(&mut self, request: PullRequest, reply: Reply<PullResponse>) {
        let (worker_id, now) = (request.worker.id.clone(), self.now());
        for (_, state) in &request.leased_tasks {
            if let TaskState::Failed(TaskError { missing_blob: Some(blob), .. }) = state {
                self.recover_missing_blob(*blob);
            }
        }
        if self.scheduler.handle_pull(request, now) {
            self.pending_pulls.insert(worker_id, (reply, now));
        }
    }

    /// Handles timeouts, commits results and responds to pulls. Call after each batch of events.
    /// Returns a reason if the process should exit.
    pub fn run_iteration(&mut self) -> Result<Option<StopReason>> {
        // Read the clock before committing, so that a slow fsync cannot expire leases.
        let now = self.now();
        if now >= self.last_tick_time + TICK_INTERVAL {
            self.last_tick_time = now;
            self.scheduler.handle_timeouts(now);
        }
        self.commit_pending_results();
        self.finalize_ended_sweeps();
        self.respond_to_pulls(now);
        if now >= self.last_heartbeat_time + HEARTBEAT_INTERVAL {
            self.last_heartbeat_time = now;
            ensure!(
                self.generation.is_current(),
                "another coordinator has replaced this one, or the home directory was removed"
            );
            _ = self.generation.write_heartbeat();
            // Without workers there are no commits, so probe whether the store is writable again.
            if self.storage_error.is_some() && self.store.probe_free_space().is_ok() {
                self.storage_error = None;
                self.store.fill_reserve();
            }
            if self.stop_request.is_none() && self.resume_paused_sweeps() {
                self.last_active_time = now;
            }
            self.scan_integrity_if_due(now);
        }
        if !self.scheduler.is_idle() {
            self.last_active_time = now;
        }
        Ok(self.check_stop_condition(now))
    }

    /// Returns whether no idle exit or handover is imminent.
    pub fn expects_to_keep_running(&self) -> bool {
        self.stop_request.is_none() && self.scheduler.has_workers() && !self.has_successor
    }

    fn check_stop_condition(&self, now: Time) -> Option<StopReason> {
        let idle_duration = now.saturating_sub(self.last_active_time);
        match self.stop_request {
            Some((StopReason::Shutdown, request_time)) => {
                let can_exit = now >= request_time + SHUTDOWN_TIMEOUT || !self.scheduler.has_workers();
                can_exit.then_some(StopReason::Shutdown)
            }
            Some((stop_reason, _)) => Some(stop_reason),
            None if self.scheduler.is_idle() => {
                (self.mode != Mode::Resident && idle_duration >= IDLE_TIMEOUT).then_some(StopReason::Idle)
            }
            None if self.has_successor
                && self.active_clusters().next().is_some()
                && self.active_clusters().all(|cluster| self.mode.delegates_to_slurm_job(cluster)) =>
            {
                (now >= self.last_request_time + HANDOVER_DELAY).then_some(StopReason::Handover)
            }
            None => None,
        }
    }

    /// Workers resend uncommitted results, so a failed commit loses nothing and does not count as a task
    /// error.
    fn commit_pending_results(&mut self) {
        let (mut pending_results, mut accepted_task_ids) =
            (std::mem::take(&mut self.pending_results), HashSet::new());
        pending_results.retain(|result| {
            let has_blobs =
                || result.output.list_blob_digests().into_iter().all(|blob| self.store.has_blob(blob));
            self.scheduler.accept_result(result) && has_blobs() && accepted_task_ids.insert(result.task_id)
        });
        let outputs = Vec::from_iter(pending_results.iter().map(|result| (result.task_id, result.output)));
        if outputs.is_empty()
            || self.commit_records(pending_results.into_iter().map(Record::Result).collect()).is_err()
        {
            return;
        }
        for (task_id, output) in outputs {
            if let (TaskOutput::Checkpoint(_), Some((_, plan, task_index, Some(parent)))) =
                (output, self.scheduler.find_task(task_id))
            {
                self.retention_policy.prune_parent_checkpoint(&self.journal_index, plan, task_index, parent);
            }
            self.scheduler.complete_task(task_id, output, &self.journal_index);
        }
    }

    fn commit_records(&mut self, records: Vec<Record>) -> Result<()> {
        let result = self.journal_writer.commit(records, &mut self.journal_index);
        self.set_storage_error(result.as_ref().err().map(|error| format!("{error:#}")));
        result
    }

    /// Records the error from the last write, or `None` if it succeeded.
    fn set_storage_error(&mut self, error: Option<String>) {
        let storage_error = error.map(|error| {
            format!("results cannot be committed until {} is writable: {error}", self.store.root().display())
        });
        if let Some(storage_error) = storage_error.as_ref().filter(|_| storage_error != self.storage_error) {
            tracing::error!("{storage_error}");
        }
        self.storage_error = storage_error;
    }

    fn respond_to_pulls(&mut self, now: Time) {
        let should_shutdown = matches!(self.stop_request, Some((StopReason::Shutdown, _)));
        let is_due = |worker_id: &String, start_time: Time| {
            should_shutdown
                || now >= start_time + LONG_POLL_TIMEOUT
                || self.scheduler.may_have_updates(worker_id)
        };
        let mut due_pulls =
            Vec::from_iter(self.pending_pulls.extract_if(|worker_id, (reply, start_time)| {
                reply.is_closed() || is_due(worker_id, *start_time)
            }));
        due_pulls.sort_by_key(|(_, (_, start_time))| *start_time);
        for (worker_id, (reply, start_time)) in
            due_pulls.into_iter().filter(|(_, (reply, _))| !reply.is_closed())
        {
            let response = self.scheduler.build_pull_response(&worker_id, should_shutdown, now);
            if response.has_updates() || now >= start_time + LONG_POLL_TIMEOUT {
                _ = reply.send(PullResponse { nats_port: self.nats_port, ..response });
            } else {
                self.pending_pulls.insert(worker_id, (reply, start_time));
            }
        }
    }
}
