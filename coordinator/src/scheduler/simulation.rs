//! Runs seeded fault schedules against the scheduler on a virtual clock, and checks its invariants after
//! every step. `MCCTL_SCHEDULES` sets the number of schedules.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use mcctl_proto::{PullRequest, TaskError, TaskState, wire};
use mcctl_spec::random::RngKey;
use mcctl_spec::{
    Checkpoint, DataSummary, Digest, Hardware, ImageShape, Plan, PlanInputs, State, Status, SweepFile, Task,
    TaskId, TaskIndex, TaskOutput, TaskPayload, TaskResult, WeightSource,
};
use mcctl_store::{CompletionState, ResultLookup, Submission};

use super::Scheduler;
use super::failures::MAX_TASK_ERRORS;
use super::leases::LEASE_TIMEOUT;
use super::task::{SchedulingState, Time};

/// Models with these values of `train.l2` diverge in epoch 2, or fail in epoch 2 on every host.
const DIVERGING_L2: f64 = 7.0;
const FAILING_L2: f64 = 9.0;
const FAULTY_HOST: &str = "faulty";

/// Builds the plan of `sweep_toml` for a minimal network with two folds.
pub fn create_test_plan(sweep_toml: &str) -> Arc<Plan> {
    let shape = ImageShape { height: 8, width: 8, channel_count: 1 };
    let class_names = vec!["a".into(), "b".into()];
    let data = DataSummary {
        source: "test".into(),
        digest: Digest::default(),
        shape,
        class_names,
        image_count: 60,
        test_image_count: 10,
    };
    let inputs = PlanInputs::new(data);
    let full_sweep_toml = format!("data.folds = 2\nmodel.channels = [[2, 2]]\n{sweep_toml}");
    SweepFile::parse(Path::new("test.toml"), &full_sweep_toml).unwrap().build_plan(&inputs).unwrap().into()
}

#[derive(Default)]
struct MockJournal {
    results: HashMap<TaskId, (Option<Digest>, TaskOutput)>,
    active_sweeps: Vec<(Submission, Arc<Plan>)>,
    ended_sweeps: BTreeMap<String, Status>,
}

impl ResultLookup for MockJournal {
    fn get_completion_state(
        &self,
        plan: &Plan,
        task_index: TaskIndex,
        parent: Option<Checkpoint>,
    ) -> CompletionState {
        let result = self.results.get(&plan.compute_task_id(task_index)).filter(|(result_parent, _)| {
            *result_parent == parent.map(|checkpoint| checkpoint.weights_digest)
        });
        result.map_or(CompletionState::Ready(parent), |&(_, output)| CompletionState::Done(output))
    }
}

struct MockWorker {
    info: wire::WorkerInfo,
    pool_id: Digest,
    sequence_number: u64,
    leased_tasks: BTreeMap<TaskId, (Task, TaskState)>,
    is_draining: bool,
    suspended_until: Time,
}

#[derive(Default)]
struct Simulation {
    scheduler: Scheduler,
    journal: MockJournal,
    mock_workers: Vec<MockWorker>,
    /// Results and pull requests that are still in transit.
    delayed_results: Vec<TaskResult>,
    delayed_pulls: Vec<PullRequest>,
    now: Time,
    last_id: u64,
}

impl Simulation {
    fn submit_sweep(&mut self, plan: &Arc<Plan>) -> String {
        self.last_id += 1;
        let sweep_id = self.last_id.to_string();
        let submission = Submission {
            id: sweep_id.clone(),
            name: sweep_id.clone(),
            plan_digest: Digest::default(),
            submitted_at: 0,
            reused_task_count: 0,
        };
        self.journal.active_sweeps.push((submission.clone(), plan.clone()));
        self.scheduler.add_sweep(submission, plan.clone(), &self.journal);
        sweep_id
    }

    fn end_sweep(&mut self, status: Status) {
        self.scheduler.remove_sweep(&status.id);
        self.journal.active_sweeps.retain(|(submission, _)| submission.id != status.id);
        self.journal.ended_sweeps.insert(status.id.clone(), status);
    }

    fn restart_coordinator(&mut self) {
        (self.scheduler, self.delayed_results, self.delayed_pulls) = Default::default();
        for (submission, plan) in &self.journal.active_sweeps {
            self.scheduler.add_sweep(submission.clone(), plan.clone(), &self.journal);
        }
    }

    fn start_worker(&mut self, plan: &Plan, host: &str, slot_count: u32) -> usize {
        self.last_id += 1;
        let worker_id = self.last_id.to_string();
        // Workers with three or more slots simulate a GPU.
        let gpu = (slot_count >= 3).then(|| wire::GpuInfo {
            training_slots: slot_count - 1,
            measurement_slots: 1,
            ..Default::default()
        });
        let info = wire::WorkerInfo {
            allocation: worker_id.clone(),
            id: worker_id,
            host: host.into(),
            slot_count,
            gpu,
            ..Default::default()
        };
        let (pool_id, leased_tasks) = (plan.cluster.compute_pool_id(), BTreeMap::new());
        self.mock_workers.push(MockWorker {
            info,
            pool_id,
            sequence_number: 0,
            leased_tasks,
            is_draining: false,
            suspended_until: Time::ZERO,
        });
        self.mock_workers.len() - 1
    }

    fn create_pull_request(&mut self, worker_index: usize) -> PullRequest {
        let mock_worker = &mut self.mock_workers[worker_index];
        mock_worker.sequence_number += 1;
        let running_count = mock_worker
            .leased_tasks
            .values()
            .filter(|(_, state)| matches!(state, TaskState::Running(_)))
            .count();
        PullRequest {
            worker: mock_worker.info.clone(),
            pool_id: mock_worker.pool_id,
            sequence_number: mock_worker.sequence_number,
            free_slot_count: (mock_worker.info.slot_count as usize).saturating_sub(running_count),
            leased_tasks: mock_worker
                .leased_tasks
                .iter()
                .map(|(&task_id, (_, state))| (task_id, state.clone()))
                .collect(),
            is_draining: mock_worker.is_draining,
        }
    }

    fn send_pull(&mut self, worker_index: usize, is_response_lost: bool) {
        let request = self.create_pull_request(worker_index);
        assert!(self.scheduler.handle_pull(request.clone(), self.now));
        let response = self.scheduler.build_pull_response(&request.worker.id, false, self.now);
        assert!(
            response.leases.len() <= request.free_slot_count
                && (response.leases.is_empty() || !request.is_draining)
        );
        for lease in &response.leases {
            let (_, plan) = self
                .journal
                .active_sweeps
                .iter()
                .find(|(submission, _)| submission.id == lease.sweep_id)
                .expect("the leased task's sweep must be active");
            assert_eq!(
                plan.cluster.compute_pool_id(),
                request.pool_id,
                "a task was leased to a worker in another pool"
            );
            assert!(!self.journal.results.contains_key(&lease.task.id), "a completed task was leased");
        }
        if is_response_lost {
            return;
        }
        let leased_tasks = &mut self.mock_workers[worker_index].leased_tasks;
        leased_tasks.retain(|task_id, _| !response.released_task_ids.contains(task_id));
        leased_tasks.extend(
            response.leases.into_iter().map(|lease| (lease.task.id, (lease.task, TaskState::Running(0.5)))),
        );
        if response.should_shutdown {
            self.mock_workers.swap_remove(worker_index);
        }
    }

    /// Completes every task of a worker, and sends or resends all its results.
    fn run_tasks(&mut self, worker_index: usize) {
        let MockWorker { info, leased_tasks, .. } = &mut self.mock_workers[worker_index];
        for (task, state) in leased_tasks.values_mut() {
            let WeightSource::Trained(optimizer) = task.training_config.weight_source else { unreachable!() };
            let is_fatal = |l2| task.payload == TaskPayload::Train && task.epoch == 2 && optimizer.l2 == l2;
            if info.host == FAULTY_HOST || is_fatal(FAILING_L2) {
                *state = TaskState::Failed(TaskError {
                    cause: format!("task failed on {}", info.host),
                    missing_blob: None,
                });
                continue;
            }
            *state = TaskState::Finished;
            // Weights depend on the worker, as they do on different hardware.
            let weights = Digest::hash_value(&(task.id, &info.id));
            let output = match task.payload {
                _ if is_fatal(DIVERGING_L2) => TaskOutput::Diverged,
                TaskPayload::Train => {
                    TaskOutput::Checkpoint(Checkpoint { weights_digest: weights, optimizer_digest: weights })
                }
                TaskPayload::Measure { .. } => TaskOutput::Measured { array_blob: None },
            };
            let (summary, hardware, mcctl_version) = (Vec::new(), Hardware::default(), String::new());
            self.delayed_results.push(TaskResult {
                task_id: task.id,
                parent_weights_digest: task.get_input_weights_digest(),
                output,
                summary,
                hardware,
                mcctl_version,
                duration_seconds: 0.0,
            });
        }
    }

    fn commit_result(&mut self, result: TaskResult) {
        if self.scheduler.accept_result(&result) {
            assert!(
                self.journal
                    .results
                    .insert(result.task_id, (result.parent_weights_digest, result.output))
                    .is_none(),
                "committed twice"
            );
            self.scheduler.complete_task(result.task_id, result.output, &self.journal);
        }
    }

    fn advance_time(&mut self, duration: Duration) {
        self.now += duration;
        self.scheduler.handle_timeouts(self.now);
        self.scheduler.list_ended_sweeps(self.now).into_iter().for_each(|status| self.end_sweep(status));
        self.check_invariants();
    }

    /// Simulates one second without faults.
    fn run_fault_free_round(&mut self) {
        for worker_index in (0..self.mock_workers.len()).rev() {
            self.run_tasks(worker_index);
            std::mem::take(&mut self.delayed_results)
                .into_iter()
                .for_each(|result| self.commit_result(result));
            self.send_pull(worker_index, false);
        }
        self.advance_time(Duration::from_secs(1));
    }

    fn check_invariants(&self) {
        let Scheduler { sweeps, tasks, workers, backoff_queue, .. } = &self.scheduler;
        let mut expected_task_ids = BTreeSet::new();
        for (&sweep_key, sweep) in sweeps {
            let (mut ready_tasks, mut completed_count) = (BTreeMap::new(), 0);
            for run_index in 0..sweep.plan.runs.len() {
                self.journal.visit_tasks(&sweep.plan, run_index, (0, None), |task_index, completion| {
                    match completion {
                        CompletionState::Done(output) => {
                            completed_count += u64::from(output != TaskOutput::Diverged)
                        }
                        CompletionState::Ready(parent) => {
                            let task_id = sweep.plan.compute_task_id(task_index);
                            assert!(
                                tasks[&task_id].parent_checkpoint == parent
                                    && tasks[&task_id].dependents.contains(&(sweep_key, task_index))
                            );
                            ready_tasks.insert(task_id, &tasks[&task_id].state);
                        }
                    }
                });
            }
            let filter_tasks = |predicate: fn(&SchedulingState) -> bool| {
                BTreeSet::from_iter(
                    ready_tasks.iter().filter(|(_, state)| predicate(state)).map(|(&task_id, _)| task_id),
                )
            };
            assert_eq!(BTreeSet::from_iter(sweep.task_ids()), filter_tasks(|_| true));
            assert_eq!(
                BTreeSet::from_iter(sweep.queued_tasks([true; 2]).map(|(_, task_id)| task_id)),
                filter_tasks(|state| *state == SchedulingState::Queued)
            );
            assert_eq!(
                sweep.running_task_count(),
                filter_tasks(|state| matches!(state, SchedulingState::Leased(_))).len()
            );
            assert_eq!(
                sweep.open_task_count(),
                filter_tasks(|state| !matches!(state, SchedulingState::Failed(_))).len()
            );
            assert_eq!(sweep.compute_status(self.now, |_| 0.0).completed_task_count, completed_count);
            expected_task_ids.extend(ready_tasks.into_keys());
        }
        assert_eq!(BTreeSet::from_iter(tasks.keys().copied()), expected_task_ids);
        for (entry_task_id, entry) in tasks {
            let lease_holder_ids = Vec::from_iter(
                workers
                    .iter()
                    .filter(|(_, worker)| worker.leased_tasks.contains_key(entry_task_id))
                    .map(|(worker_id, _)| worker_id),
            );
            match &entry.state {
                SchedulingState::Leased(worker_id) => assert_eq!(lease_holder_ids, [worker_id]),
                state => assert!(
                    lease_holder_ids.is_empty()
                        && (*state != SchedulingState::Backoff
                            || backoff_queue.iter().any(|(_, task_id)| task_id == entry_task_id))
                ),
            }
            assert!(entry.failed_hosts.len() <= MAX_TASK_ERRORS);
        }
        assert!(
            workers
                .values()
                .flat_map(|worker| worker.leased_tasks.keys())
                .all(|task_id| tasks.contains_key(task_id))
        );
    }

    fn run_to_completion(&mut self, plans: &[Arc<Plan>]) {
        for _ in 0..500 {
            for plan in plans {
                if !self.mock_workers.iter().any(|mock_worker| {
                    mock_worker.pool_id == plan.cluster.compute_pool_id()
                        && mock_worker.info.host != FAULTY_HOST
                        && !mock_worker.is_draining
                }) {
                    self.start_worker(plan, "healthy", 2);
                }
            }
            self.run_fault_free_round();
            if self.journal.active_sweeps.is_empty() {
                return;
            }
        }
        panic!("the sweeps did not terminate within 500 iterations");
    }
}

fn run_fault_schedule(plans: &[Arc<Plan>], rng_key: RngKey) {
    let (mut simulation, mut random_values, mut submitted_sweeps) =
        (Simulation::default(), (0..).map(|counter| rng_key.random_u64(counter) as usize), Vec::new());
    let mut sample_below = |bound: usize| random_values.next().unwrap() % bound.max(1);
    for _ in 0..250 {
        let (plan_index, worker_index) =
            (sample_below(plans.len()), sample_below(simulation.mock_workers.len()));
        let is_running = simulation
            .mock_workers
            .get(worker_index)
            .is_some_and(|mock_worker| mock_worker.suspended_until <= simulation.now);
        match sample_below(100) {
            0..3 => submitted_sweeps.push((simulation.submit_sweep(&plans[plan_index]), plan_index)),
            3..11 => {
                _ = simulation.start_worker(
                    &plans[plan_index],
                    ["a", "b"][sample_below(2)],
                    1 + sample_below(3) as u32,
                )
            }
            11..41 if is_running => simulation.send_pull(worker_index, sample_below(5) == 0),
            41..61 if is_running => simulation.run_tasks(worker_index),
            61..83 if !simulation.delayed_results.is_empty() => {
                let result =
                    simulation.delayed_results.swap_remove(sample_below(simulation.delayed_results.len()));
                (sample_below(5) > 0).then(|| simulation.commit_result(result));
            }
            83..86 if is_running => {
                let killed_worker = simulation.mock_workers.swap_remove(worker_index);
                (sample_below(2) == 0).then(|| {
                    simulation
                        .scheduler
                        .handle_allocation_exit(&killed_worker.info.allocation, Some("killed"))
                });
            }
            86..88 if is_running => {
                simulation.mock_workers[worker_index].suspended_until = simulation.now + 2 * LEASE_TIMEOUT
            }
            88..90 if is_running => simulation.mock_workers[worker_index].is_draining = true,
            90..92 if is_running => {
                let delayed_request = simulation.create_pull_request(worker_index);
                simulation.delayed_pulls.push(delayed_request);
            }
            92..94 => {
                _ = simulation
                    .delayed_pulls
                    .pop()
                    .map(|request| simulation.scheduler.handle_pull(request, simulation.now))
            }
            94..96 => simulation.restart_coordinator(),
            96 => {
                let status = simulation.journal.active_sweeps.first().and_then(|(submission, _)| {
                    simulation.scheduler.get_sweep_status(&submission.id, simulation.now)
                });
                status
                    .into_iter()
                    .for_each(|(status, _)| simulation.end_sweep(status.with_final_state(State::Cancelled)));
            }
            97 => simulation.advance_time(LEASE_TIMEOUT),
            _ => {}
        }
        simulation.advance_time(Duration::from_millis(sample_below(400) as u64));
    }
    simulation.run_to_completion(plans);
    for (status, plan_index) in submitted_sweeps
        .iter()
        .map(|(sweep_id, plan_index)| (&simulation.journal.ended_sweeps[sweep_id], plan_index))
    {
        // In each fold of the last plan, the two failing grid points complete one epoch and the third
        // completes three.
        let expected_outcome = if *plan_index == plans.len() - 1 {
            (State::Failed, 10)
        } else {
            (State::Finished, status.task_count)
        };
        assert!(
            status.state == State::Cancelled
                || (status.state, status.completed_task_count) == expected_outcome,
            "{rng_key:?}: {status:?}"
        );
    }
}

#[test]
fn every_fault_schedule_completes_each_task_once() {
    let plans = [
        create_test_plan("train.epochs = 2\n[accuracy]\nepochs = [0, 2]\ntrials = 1000"),
        create_test_plan("train.epochs = 4\n[variability]\nepochs = [1, 4]"),
        create_test_plan("train.epochs = 3\ngrid.seed = [0, 1]\ncluster.workers = 9"),
        create_test_plan(&format!("train.epochs = 3\ngrid.train.l2 = [1e-4, {DIVERGING_L2}, {FAILING_L2}]")),
    ];
    let schedule_count = std::env::var("MCCTL_SCHEDULES").map_or(300, |count| count.parse().unwrap());
    (0..schedule_count).for_each(|seed| run_fault_schedule(&plans, RngKey(0).fold_in(seed)));
}

#[test]
fn faulty_host_is_quarantined_without_failing_tasks() {
    let (mut simulation, plan) =
        (Simulation::default(), create_test_plan("train.epochs = 3\ngrid.seed = [0, 1, 2, 3, 4]"));
    let sweep_id = simulation.submit_sweep(&plan);
    simulation.start_worker(&plan, FAULTY_HOST, 8);
    simulation.run_to_completion(std::slice::from_ref(&plan));
    assert_eq!(simulation.journal.ended_sweeps[&sweep_id].state, State::Finished);
    assert_eq!(
        simulation.scheduler.get_demand(plan.cluster.compute_pool_id()).quarantined_hosts,
        [FAULTY_HOST.to_owned()].into()
    );
    assert!(simulation.mock_workers.iter().all(|mock_worker| mock_worker.info.host != FAULTY_HOST));
}

#[test]
fn sweep_aborts_when_all_tasks_fail_with_the_same_error() {
    let (mut simulation, plan) =
        (Simulation::default(), create_test_plan(&format!("grid.seed = {:?}", Vec::from_iter(0..200))));
    let sweep_id = simulation.submit_sweep(&plan);
    simulation.start_worker(&plan, FAULTY_HOST, 10);
    (0..40).for_each(|_| simulation.run_fault_free_round());
    let status = &simulation.journal.ended_sweeps[&sweep_id];
    assert!(
        status.failures[0].cause.contains("failed with the same error")
            && status.failures[1].cause == "task failed on faulty"
    );
    assert!(status.failed_task_count < 100);
}

#[test]
fn crashes_increment_the_task_crash_count_and_preemptions_do_not() {
    for (is_draining, expected_state) in [(true, None), (false, Some(State::Failed))] {
        let (mut simulation, plan) = (Simulation::default(), create_test_plan("train.epochs = 1"));
        let sweep_id = simulation.submit_sweep(&plan);
        for _ in 0..100 {
            let worker_index = simulation.start_worker(&plan, "a", 2);
            simulation.send_pull(worker_index, false);
            simulation.mock_workers[worker_index].is_draining = is_draining;
            simulation.send_pull(worker_index, true);
            simulation.mock_workers.clear();
            simulation.advance_time(LEASE_TIMEOUT);
        }
        assert_eq!(simulation.journal.ended_sweeps.get(&sweep_id).map(|status| status.state), expected_state);
    }
}

#[test]
fn sweeps_share_workers_evenly() {
    let plans =
        [create_test_plan("grid.seed = [0, 1, 2, 3, 4, 5, 6, 7]"), create_test_plan("grid.seed = [8, 9]")];
    let mut simulation = Simulation::default();
    let sweep_ids = plans.each_ref().map(|plan| simulation.submit_sweep(plan));
    let worker_index = simulation.start_worker(&plans[0], "a", 7);
    simulation.send_pull(worker_index, false);
    assert_eq!(
        sweep_ids.map(|sweep_id| simulation
            .scheduler
            .get_sweep_status(&sweep_id, simulation.now)
            .unwrap()
            .0
            .running_task_count),
        [3, 3]
    );
}

#[test]
fn tasks_are_balanced_across_workers_up_to_their_training_slots() {
    for (seed_count, expected_lease_count) in [(3, 2), (20, 8)] {
        let (mut simulation, plan) = (
            Simulation::default(),
            create_test_plan(&format!("grid.seed = {:?}", Vec::from_iter(0..seed_count))),
        );
        for _ in 0..3 {
            let worker_index = simulation.start_worker(&plan, "a", 9);
            simulation.send_pull(worker_index, false);
        }
        simulation.submit_sweep(&plan);
        (0..9).for_each(|round| simulation.send_pull(round % 3, false));
        assert_eq!(
            Vec::from_iter(simulation.mock_workers.iter().map(|mock_worker| mock_worker.leased_tasks.len())),
            [expected_lease_count; 3]
        );
    }
}

#[test]
fn queued_measurements_do_not_block_gpu_training_slots() {
    let plan = create_test_plan("train.epochs = 3\n[accuracy]\nepochs = [0]\ntrials = 20000");
    let mut simulation = Simulation::default();
    simulation.submit_sweep(&plan);
    let worker_index = simulation.start_worker(&plan, "a", 5);
    for epoch in 1..=3 {
        simulation.send_pull(worker_index, false);
        let tasks = Vec::from_iter(
            simulation.mock_workers[worker_index]
                .leased_tasks
                .values()
                .map(|(task, _)| (task.payload == TaskPayload::Train, task.epoch)),
        );
        assert_eq!((tasks.len(), tasks.iter().filter(|&&task| task == (true, epoch)).count()), (3, 2));
        simulation.run_tasks(worker_index);
        std::mem::take(&mut simulation.delayed_results)
            .into_iter()
            .for_each(|result| simulation.commit_result(result));
    }
}
