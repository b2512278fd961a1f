//! Tests that drive the coordinator's state with events, without the driver thread.

use std::path::Path;

use mcctl_proto::{PullRequest, wire};
use mcctl_spec::{Digest, State};
use mcctl_store::{Generation, Record, Store, Submission};
use tokio::sync::{mpsc, oneshot};

use super::Coordinator;
use crate::event::{ClientRequest, Event, FailureCondition, Reply, StopReason};
use crate::mode::Mode;
use crate::scheduler::create_test_plan;

fn open_coordinator(directory: &Path) -> Coordinator {
    let store = Store::open(directory).unwrap();
    store.create_directories().unwrap();
    let generation = Generation::claim(&store, None).unwrap().unwrap();
    Coordinator::open(&store, Mode::Resident, generation, mpsc::unbounded_channel().0).unwrap()
}

fn create_submission() -> Submission {
    Submission {
        id: "a".into(),
        name: "sweep".into(),
        plan_digest: Digest::default(),
        submitted_at: 0,
        reused_task_count: 0,
    }
}

/// Handles one event, runs one iteration, and returns the response.
fn send_request<T>(coordinator: &mut Coordinator, create_event: impl FnOnce(Reply<T>) -> Event) -> T {
    let (reply, mut response) = oneshot::channel();
    coordinator.handle_event(create_event(reply));
    coordinator.run_iteration().unwrap();
    response.try_recv().unwrap()
}

#[test]
fn sweep_with_missing_plan_reports_an_error_and_can_be_deleted() {
    let directory = tempfile::tempdir().unwrap();
    let mut coordinator = open_coordinator(directory.path());
    coordinator.commit_records(vec![Record::Submitted(create_submission())]).unwrap();
    assert!(coordinator.get_status("sweep").unwrap_err().to_string().contains("missing or corrupt"));
    assert!(coordinator.collect_garbage(&[], false).unwrap_err().to_string().contains("gc --forget a"));
    coordinator.collect_garbage(&["a".into()], false).unwrap();
    assert!(coordinator.journal_index.sweeps().is_empty());
}

#[test]
fn launch_failure_fails_a_sweep_only_if_its_condition_is_satisfied() {
    for (condition, has_worker, expected_state) in [
        (FailureCondition::NoWorkers, false, State::Failed),
        (FailureCondition::NoWorkers, true, State::Running),
        (FailureCondition::NoProductiveWorkers, true, State::Failed),
        (FailureCondition::Always, true, State::Failed),
    ] {
        let directory = tempfile::tempdir().unwrap();
        let mut coordinator = open_coordinator(directory.path());
        let plan = create_test_plan("train.epochs = 1");
        let pool_id = plan.cluster.compute_pool_id();
        // An ended sweep with a missing input has the state `damaged`. The inputs' contents are never read.
        for input_digest in plan.list_input_digests() {
            std::fs::write(coordinator.store.get_blob_path(input_digest), "placeholder").unwrap();
        }
        let plan_digest = coordinator.store.put_blob(&mcctl_spec::codec::encode(&*plan)).unwrap();
        let submission = Submission { plan_digest, ..create_submission() };
        coordinator.commit_records(vec![Record::Submitted(submission.clone())]).unwrap();
        coordinator.scheduler.add_sweep(submission, plan, &coordinator.journal_index);
        if has_worker {
            let request = Box::new(PullRequest {
                worker: wire::WorkerInfo::default(),
                pool_id,
                sequence_number: 1,
                free_slot_count: 1,
                leased_tasks: Vec::new(),
                is_draining: false,
            });
            assert_eq!(
                send_request(&mut coordinator, |reply| Event::Pull { request, reply }).leases.len(),
                1
            );
        }
        coordinator.handle_event(Event::LaunchFailed { pool_id, cause: "no such image".into(), condition });
        coordinator.run_iteration().unwrap();
        let status = send_request(&mut coordinator, |reply| {
            Event::Client(ClientRequest::GetStatus { id_or_name: "a".into(), reply })
        });
        assert_eq!(status.unwrap().state, expected_state, "{condition:?}, has_worker = {has_worker}");
    }
}

#[test]
fn first_stop_request_takes_effect_and_pauses_launches() {
    let directory = tempfile::tempdir().unwrap();
    let mut coordinator = open_coordinator(directory.path());
    let get_demand = |reply| Event::GetDemand { pool_id: Digest::default(), reply };
    assert!(!send_request(&mut coordinator, get_demand).is_paused);
    coordinator.handle_event(Event::StopRequested(StopReason::Handover));
    coordinator.handle_event(Event::StopRequested(StopReason::Shutdown));
    assert!(send_request(&mut coordinator, get_demand).is_paused);
    assert_eq!(coordinator.run_iteration().unwrap(), Some(StopReason::Handover));
}
