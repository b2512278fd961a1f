//! Scales the workers of one pool to match its runnable tasks.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use mcctl_spec::Digest;
use tokio::sync::watch;

use super::failure_tracker::LaunchFailureTracker;
use super::launcher::{AllocationState, ExcludedNodes, ExitReason, LaunchContext, Launcher, SubmitError};
use crate::driver::Driver;
use crate::event::{Event, FailureCondition};
use crate::scheduler::PoolDemand;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Time for the previous coordinator's workers to reconnect before new ones are launched.
const RECONNECT_DELAY: Duration = Duration::from_secs(2);
/// An allocation is removed when its worker has been disconnected, or it has been pending but unneeded, this
/// long.
const GRACE_PERIOD: Duration = Duration::from_secs(60);

/// Submits and removes the allocations of one pool.
pub struct Autoscaler {
    pool_id: Digest,
    driver: Driver,
    expects_inherited_workers: bool,
    shutdown_receiver: watch::Receiver<bool>,
    allocations: BTreeMap<String, Allocation>,
    failure_tracker: LaunchFailureTracker,
    demand_met_since: Option<Instant>,
}

/// The tracked state of one process, Slurm job or Kubernetes Job.
#[derive(Default)]
struct Allocation {
    /// Why it has not started, while it is pending.
    pending_reason: Option<String>,
    /// When the scheduler last listed its worker.
    last_seen_time: Option<Instant>,
    /// Whether its worker has completed a task.
    is_productive: bool,
    /// The number of suspected nodes excluded at submission. `None` if a previous coordinator submitted it.
    excluded_suspect_count: Option<usize>,
}

impl Autoscaler {
    /// Creates an autoscaler for `pool_id`, with no allocations.
    pub fn new(
        pool_id: Digest,
        driver: Driver,
        context: &LaunchContext,
        shutdown_receiver: watch::Receiver<bool>,
    ) -> Self {
        let failure_tracker = LaunchFailureTracker::new(
            context.store.get_scripts_directory().join(format!("{}.unproductive", pool_id.to_short_hex())),
        );
        let (allocations, demand_met_since) = Default::default();
        Self {
            pool_id,
            driver,
            expects_inherited_workers: context.may_have_workers,
            shutdown_receiver,
            allocations,
            failure_tracker,
            demand_met_since,
        }
    }

    /// Reconciles the pool until the driver stops. Then removes the remaining allocations, unless this is a
    /// handover.
    pub async fn run(mut self, mut launcher: impl Launcher) {
        let pool_id = self.pool_id;
        if self.expects_inherited_workers {
            tokio::time::sleep(RECONNECT_DELAY).await;
        }
        while let Ok(demand) = self.driver.send_request(|reply| Event::GetDemand { pool_id, reply }).await {
            if demand.sweep_id.is_none() {
                self.failure_tracker.reset();
            }
            if demand.sweep_id.is_some() || !self.allocations.is_empty() {
                let wait_reason = self.reconcile_allocations(&mut launcher, demand).await;
                self.driver.send_event(Event::WaitReasonChanged { pool_id, reason: wait_reason });
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        if self.shutdown_receiver.wait_for(|&should_shutdown| should_shutdown).await.is_ok() {
            launcher.remove_allocations(&Vec::from_iter(self.allocations.into_keys())).await;
        }
    }

    /// Submits or removes allocations to match `demand`. Returns why the pool has no workers, if that is
    /// known.
    async fn reconcile_allocations(
        &mut self,
        launcher: &mut impl Launcher,
        mut demand: PoolDemand,
    ) -> Option<String> {
        let states = match launcher.get_allocation_states().await {
            Ok(states) => states,
            Err(error) => {
                return Some(self.failure_tracker.last_error.clone().unwrap_or_else(|| format!("{error:#}")));
            }
        };
        self.update_allocations_from_workers(&demand);
        self.update_allocations_from_states(states, &mut demand);

        // Scale up to one worker per `tasks_per_worker` unassigned tasks, and at most `max_workers`.
        let (max_workers, tasks_per_worker) = launcher.get_capacity();
        let unassigned_task_count =
            demand.open_task_count.saturating_sub(demand.worker_counts.values().sum());
        self.demand_met_since =
            (unassigned_task_count == 0).then(|| self.demand_met_since.unwrap_or_else(Instant::now));
        let is_surplus = demand.sweep_id.is_none()
            || self.demand_met_since.is_some_and(|since| since.elapsed() > GRACE_PERIOD);
        let should_remove = |_: &String, allocation: &mut Allocation| {
            allocation.pending_reason.is_some() && is_surplus
                || allocation
                    .last_seen_time
                    .is_some_and(|last_seen_time| last_seen_time.elapsed() > GRACE_PERIOD)
        };
        let removable_names =
            Vec::from_iter(self.allocations.extract_if(.., should_remove).map(|(name, _)| name));
        if !removable_names.is_empty() {
            launcher.remove_allocations(&removable_names).await;
        }

        let list_allocations_without_worker =
            || self.allocations.iter().filter(|(name, _)| !demand.worker_counts.contains_key(*name));
        let starting_count = list_allocations_without_worker()
            .filter(|(_, allocation)| allocation.last_seen_time.is_none())
            .count();
        let free_slot_count = max_workers
            .saturating_sub(demand.worker_counts.len() + list_allocations_without_worker().count());
        let submit_count = unassigned_task_count
            .div_ceil(tasks_per_worker)
            .saturating_sub(starting_count)
            .min(free_slot_count);
        if let Some(sweep_id) = demand.sweep_id.as_ref().filter(|_| submit_count > 0 && !demand.is_paused) {
            let excluded_nodes = ExcludedNodes {
                quarantined: demand.quarantined_hosts.clone(),
                suspected: self.failure_tracker.suspected_nodes.clone(),
            };
            let create_allocation = || Allocation {
                excluded_suspect_count: Some(excluded_nodes.suspected.len()),
                ..Allocation::default()
            };
            match launcher.submit_allocations(submit_count, sweep_id, &excluded_nodes).await {
                Ok(submitted_names) => self
                    .allocations
                    .extend(submitted_names.into_iter().map(|name| (name, create_allocation()))),
                Err(SubmitError { cause, is_permanent: true }) => self.handle_launch_failure(cause, None, 0),
                Err(SubmitError { cause, .. }) => self.failure_tracker.record_error(cause),
            }
        }
        let pending_reason =
            self.allocations.values().find_map(|allocation| allocation.pending_reason.clone());
        let manual_start_hint = (max_workers == 0)
            .then(|| "`cluster.workers` is 0, so start workers manually with `mcctl-worker serve`".into());
        pending_reason
            .or(self.failure_tracker.last_error.clone())
            .or(manual_start_hint)
            .filter(|_| demand.worker_counts.is_empty())
    }

    fn update_allocations_from_workers(&mut self, demand: &PoolDemand) {
        for (name, allocation) in
            self.allocations.iter_mut().filter(|(name, _)| demand.worker_counts.contains_key(*name))
        {
            if allocation.last_seen_time.replace(Instant::now()).is_none() {
                self.failure_tracker.record_worker_join();
            }
            if demand.productive_allocations.contains(name)
                && !std::mem::replace(&mut allocation.is_productive, true)
            {
                self.failure_tracker.record_task_completion();
            }
        }
    }

    fn update_allocations_from_states(
        &mut self,
        states: Vec<(String, AllocationState)>,
        demand: &mut PoolDemand,
    ) {
        let (mut previous_allocations, is_first_poll) =
            (std::mem::take(&mut self.allocations), std::mem::take(&mut self.expects_inherited_workers));
        for (name, state) in states {
            let (previous_allocation, has_worker) =
                (previous_allocations.remove(&name), demand.worker_counts.contains_key(&name));
            match state {
                // The launcher's cached state may predate the worker's connection.
                AllocationState::Pending(reason) if !has_worker => {
                    let excluded_suspect_count = previous_allocation
                        .and_then(|previous_allocation| previous_allocation.excluded_suspect_count);
                    self.allocations.insert(
                        name,
                        Allocation {
                            pending_reason: Some(reason),
                            excluded_suspect_count,
                            ..Allocation::default()
                        },
                    );
                }
                AllocationState::Pending(_) | AllocationState::Running => {
                    self.allocations.insert(
                        name,
                        Allocation { pending_reason: None, ..previous_allocation.unwrap_or_default() },
                    );
                }
                AllocationState::Exited(exit_reason) => {
                    let is_inherited_timeout =
                        is_first_poll && matches!(exit_reason, ExitReason::TimeLimit(_));
                    if previous_allocation.is_some() || is_inherited_timeout {
                        self.handle_allocation_exit(
                            name,
                            previous_allocation.unwrap_or_default(),
                            exit_reason,
                            demand,
                        );
                    }
                }
            }
        }
        previous_allocations.into_iter().for_each(|(name, allocation)| {
            self.handle_allocation_exit(name, allocation, ExitReason::Normal, demand)
        });
    }

    fn handle_allocation_exit(
        &mut self,
        allocation_name: String,
        allocation: Allocation,
        exit_reason: ExitReason,
        demand: &mut PoolDemand,
    ) {
        demand.worker_counts.remove(&allocation_name);
        match exit_reason.clone() {
            ExitReason::Failed(cause, node) if allocation.last_seen_time.is_none() && !demand.is_paused => {
                self.handle_launch_failure(cause, node, allocation.excluded_suspect_count.unwrap_or(0));
            }
            ExitReason::TimeLimit(cause) | ExitReason::OutOfMemory(cause)
                if !allocation.is_productive && !demand.is_paused =>
            {
                let fatal_cause = self
                    .failure_tracker
                    .record_unproductive_exit(cause, allocation.excluded_suspect_count.is_none());
                self.fail_pool(fatal_cause, FailureCondition::NoProductiveWorkers);
            }
            ExitReason::Killed(cause) | ExitReason::OutOfMemory(cause) | ExitReason::Failed(cause, _) => {
                self.failure_tracker.record_error(cause)
            }
            ExitReason::Normal | ExitReason::TimeLimit(_) => {}
        }
        let crash_cause = match exit_reason {
            ExitReason::Normal | ExitReason::TimeLimit(_) => None,
            ExitReason::Killed(cause) | ExitReason::OutOfMemory(cause) | ExitReason::Failed(cause, _) => {
                Some(cause)
            }
        };
        self.driver.send_event(Event::AllocationExited { allocation_name, crash_cause });
    }

    fn handle_launch_failure(&mut self, cause: String, node: Option<String>, excluded_suspect_count: usize) {
        let fatal_cause = self.failure_tracker.record_launch_failure(cause, node, excluded_suspect_count);
        self.fail_pool(fatal_cause, FailureCondition::NoWorkers);
    }

    /// If `fatal_cause` is set, fails the pool's sweeps, provided that `condition` is satisfied.
    fn fail_pool(&self, fatal_cause: Option<String>, condition: FailureCondition) {
        if let Some(cause) = fatal_cause {
            self.driver.send_event(Event::LaunchFailed { pool_id: self.pool_id, cause, condition });
        }
    }
}
