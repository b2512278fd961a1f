//! Dispatches each event to the method that handles it.

use mcctl_spec::Digest;
use mcctl_spec::settings::Cluster;

use super::Coordinator;
use crate::event::{ClientRequest, Event, FailureCondition};

impl Coordinator {
    /// Applies `event`. Commits and responses to pulls are deferred to [`Self::run_iteration`].
    pub fn handle_event(&mut self, event: Event) {
        match event {
            Event::Client(request) => {
                self.record_activity();
                self.handle_client_request(request);
            }
            Event::ClientActivity => self.record_activity(),
            Event::Pull { request, reply } => self.handle_pull(*request, reply),
            Event::ResultsReceived(results) => self.pending_results.extend(results),
            Event::NatsPortChanged(port) => self.nats_port = port,
            Event::StorageFailed(error) => self.set_storage_error(Some(error)),
            Event::StopRequested(reason) => {
                _ = self.stop_request.get_or_insert((reason, self.start_time.elapsed()))
            }
            Event::GetDemand { pool_id, reply } => _ = reply.send(self.get_demand(pool_id)),
            Event::WaitReasonChanged { pool_id, reason: Some(reason) } => {
                _ = self.wait_reasons.insert(pool_id, reason)
            }
            Event::WaitReasonChanged { pool_id, reason: None } => _ = self.wait_reasons.remove(&pool_id),
            Event::AllocationExited { allocation_name, crash_cause } => {
                self.scheduler.handle_allocation_exit(&allocation_name, crash_cause.as_deref());
            }
            Event::LaunchFailed { pool_id, cause, condition } => {
                self.handle_launch_failure(pool_id, &cause, condition)
            }
            Event::FindCoordinatorJobCluster { reply } => _ = reply.send(self.find_coordinator_job_cluster()),
            Event::SuccessorChanged { is_queued } => self.has_successor = is_queued,
        }
    }

    /// Send errors are ignored: they only mean that the client has disconnected.
    fn handle_client_request(&mut self, request: ClientRequest) {
        match request {
            ClientRequest::Ping { reply } => _ = reply.send(()),
            ClientRequest::SubmitSweep { plan_digest, reply } => {
                _ = reply.send(self.submit_sweep(plan_digest))
            }
            ClientRequest::ImportArchive { manifest_digest, reply } => {
                _ = reply.send(self.import_archive(manifest_digest))
            }
            ClientRequest::CancelSweep { id_or_name, reply } => {
                _ = reply.send(self.cancel_sweep(&id_or_name))
            }
            ClientRequest::RetrySweep { id_or_name, reply } => _ = reply.send(self.retry_sweep(&id_or_name)),
            ClientRequest::GetStatus { id_or_name, reply } => _ = reply.send(self.get_status(&id_or_name)),
            ClientRequest::ListStatuses { reply } => _ = reply.send(self.list_statuses()),
            ClientRequest::ListWorkers { reply } => _ = reply.send(self.scheduler.list_workers(self.now())),
            ClientRequest::GetCluster { id_or_name, reply } => _ = reply.send(self.get_cluster(&id_or_name)),
            ClientRequest::FindPlan { id_or_name, reply } => _ = reply.send(self.find_plan(&id_or_name)),
            ClientRequest::ListReusedBlobs { plan_digest, reply } => {
                _ = reply.send(self.list_reused_blobs(plan_digest))
            }
            ClientRequest::SummarizeJournal { reply } => _ = reply.send(self.journal_index.summarize()),
            ClientRequest::ReloadJournal { reply } => _ = reply.send(self.reload_journal()),
            ClientRequest::CollectGarbage { sweeps_to_delete, dry_run, reply } => {
                _ = reply.send(self.collect_garbage(&sweeps_to_delete, dry_run));
            }
        }
    }

    fn handle_launch_failure(&mut self, pool_id: Digest, cause: &str, condition: FailureCondition) {
        let demand = self.scheduler.get_demand(pool_id);
        let should_fail = match condition {
            FailureCondition::Always => true,
            FailureCondition::NoWorkers => demand.worker_counts.is_empty(),
            FailureCondition::NoProductiveWorkers => demand.productive_allocations.is_empty(),
        };
        if should_fail {
            self.scheduler.fail_pool(pool_id, cause);
        }
    }

    fn find_coordinator_job_cluster(&self) -> Option<Cluster> {
        self.active_clusters()
            .find(|cluster| cluster.has_coordinator_job() && !self.is_launch_paused())
            .cloned()
    }
}
