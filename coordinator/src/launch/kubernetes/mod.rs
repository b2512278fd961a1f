//! Launches workers as single-pod Kubernetes Jobs in the coordinator's namespace.

mod manifest;
mod status;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, PostParams};
use kube::{Api, Client, ResourceExt};
use mcctl_proto::Ticket;
use mcctl_spec::settings::Cluster;

use super::launcher::{AllocationState, ExcludedNodes, LaunchContext, Launcher, SubmitError};
use manifest::{JobIdentifiers, POOL_LABEL};

const POLL_INTERVAL: Duration = Duration::from_secs(3);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// The environment variable with the name of an existing Secret, so that the coordinator needs no `create` permission.
const SECRET_NAME_VARIABLE: &str = "MCCTL_TICKET_SECRET";

/// Runs each worker as a Kubernetes Job.
pub struct KubernetesLauncher {
    cluster: Cluster,
    ticket: Ticket,
    /// The label value on the pool's Jobs, by which a restarted coordinator also selects them.
    pool_label: String,
    /// Set once the ticket has been written to its Secret.
    client: Option<Client>,
    cached_states: Result<Vec<(String, AllocationState)>, String>,
    last_query_time: Option<Instant>,
}

impl KubernetesLauncher {
    /// Creates a launcher for the pool of `cluster`. It connects to Kubernetes on first use.
    pub fn new(context: &LaunchContext, cluster: Cluster) -> Self {
        let pool_label = format!(
            "{}-{}",
            context.ticket.compute_home_id(),
            &cluster.compute_pool_id().to_short_hex()[..6]
        );
        Self {
            cluster,
            ticket: context.ticket.clone(),
            pool_label,
            client: None,
            cached_states: Ok(Vec::new()),
            last_query_time: None,
        }
    }

    async fn get_client(&mut self) -> Result<Client> {
        let client = match self.client.take() {
            Some(client) => client,
            None => publish_ticket(&self.ticket).await?,
        };
        Ok(self.client.insert(client).clone())
    }

    /// Lists the pool's Jobs with their states, and deletes those that have exited.
    async fn query_job_states(&mut self) -> Result<Vec<(String, AllocationState)>> {
        let (client, list_params) = (
            self.get_client().await?,
            ListParams::default().labels(&format!("{POOL_LABEL}={}", self.pool_label)),
        );
        let (job_api, pod_api) =
            (Api::<Job>::default_namespaced(client.clone()), Api::<Pod>::default_namespaced(client));
        let (listed_jobs, pods) =
            (job_api.list(&list_params).await?.items, pod_api.list(&list_params).await?.items);
        let mut states = Vec::new();
        for job in listed_jobs.iter().filter(|job| job.metadata.deletion_timestamp.is_none()) {
            let state = status::get_job_state(job, &pods, &self.cluster);
            if matches!(state, AllocationState::Exited(_)) {
                job_api.delete_opt(&job.name_any(), &DeleteParams::background()).await?;
            }
            states.push((job.name_any(), state));
        }
        Ok(states)
    }

    async fn submit_job(
        &mut self,
        sweep_id: &str,
        excluded_nodes: &ExcludedNodes,
    ) -> Result<String, SubmitError> {
        let job_name =
            format!("mcctl-{}-{:08x}", self.pool_label, getrandom::u32().map_err(SubmitError::transient)?);
        let identifiers = JobIdentifiers {
            job_name: &job_name,
            pool_label: &self.pool_label,
            secret_name: &get_secret_name(&self.ticket),
            sweep_id,
        };
        let manifest = manifest::build_job(&self.cluster, &identifiers, excluded_nodes)
            .map_err(SubmitError::permanent)?;
        create_job(self.get_client().await.map_err(SubmitError::transient)?, &manifest, false).await?;
        tracing::info!(job_name, "created a Job");
        Ok(job_name)
    }
}

impl Launcher for KubernetesLauncher {
    fn get_capacity(&self) -> (usize, usize) {
        self.cluster.get_capacity()
    }

    async fn submit_allocations(
        &mut self,
        allocation_count: usize,
        sweep_id: &str,
        excluded_nodes: &ExcludedNodes,
    ) -> Result<Vec<String>, SubmitError> {
        let mut job_names = Vec::new();
        for _ in 0..allocation_count {
            // After an error the Job may still exist, so invalidate the cache to block submissions until the
            // next query.
            let job_name = self
                .submit_job(sweep_id, excluded_nodes)
                .await
                .inspect_err(|error| self.cached_states = Err(error.cause.clone()))?;
            self.cached_states.iter_mut().for_each(|cached_states| {
                cached_states.push((
                    job_name.clone(),
                    AllocationState::Pending(format!("Job {job_name} was just created")),
                ))
            });
            job_names.push(job_name);
        }
        Ok(job_names)
    }

    async fn get_allocation_states(&mut self) -> Result<Vec<(String, AllocationState)>> {
        if self.last_query_time.is_none_or(|last_query_time| last_query_time.elapsed() >= POLL_INTERVAL) {
            self.cached_states = await_with_timeout(self.query_job_states())
                .await
                .map_err(|error| format!("cannot list Kubernetes Jobs: {error:#}"));
            self.last_query_time = Some(Instant::now());
        }
        self.cached_states.clone().map_err(|cause| anyhow!(cause))
    }

    async fn remove_allocations(&mut self, allocation_names: &[String]) {
        let Some(job_api) = self.client.clone().map(Api::<Job>::default_namespaced) else { return };
        self.cached_states.iter_mut().for_each(|cached_states| {
            cached_states.retain(|(job_name, _)| !allocation_names.contains(job_name))
        });
        for job in allocation_names {
            if let Err(error) = await_with_timeout(job_api.delete_opt(job, &DeleteParams::background())).await
            {
                tracing::warn!(job, "cannot delete a Job: {error:#}");
            }
        }
    }
}

async fn await_with_timeout<T>(
    request: impl Future<Output = Result<T, impl Into<anyhow::Error>>>,
) -> Result<T> {
    tokio::time::timeout(REQUEST_TIMEOUT, request).await?.map_err(Into::into)
}

async fn create_job(client: Client, job: &Job, dry_run: bool) -> Result<(), SubmitError> {
    let (job_api, options) =
        (Api::default_namespaced(client), PostParams { dry_run, ..PostParams::default() });
    await_with_timeout(job_api.create(&options, job)).await.map(drop).map_err(|error| {
        match error.downcast_ref() {
            Some(kube::Error::Api(status)) => SubmitError {
                cause: format!("Kubernetes rejected the Job: {}", status.message),
                is_permanent: [400, 403, 404, 422].contains(&status.code)
                    && !status.message.contains("quota"),
            },
            _ => SubmitError::transient(format!("cannot connect to Kubernetes: {error:#}")),
        }
    })
}

fn get_secret_name(ticket: &Ticket) -> String {
    std::env::var(SECRET_NAME_VARIABLE)
        .unwrap_or_else(|_| format!("mcctl-ticket-{}", ticket.compute_home_id()))
}

async fn publish_ticket(ticket: &Ticket) -> Result<Client> {
    let (client, secret_name) = (Client::try_default().await?, get_secret_name(ticket));
    let (secret, options) =
        (Patch::Apply(manifest::build_secret(&secret_name, ticket)?), PatchParams::apply("mcctl").force());
    let secret_api = Api::<Secret>::default_namespaced(client.clone());
    await_with_timeout(secret_api.patch(&secret_name, &options, &secret))
        .await
        .with_context(|| format!("cannot write the Secret {secret_name}"))?;
    Ok(client)
}

/// If `MCCTL_TICKET_SECRET` is set, writes the ticket to that Secret, retrying until it succeeds. Clients of
/// a coordinator in a pod have no other source for the ticket.
pub async fn publish_ticket_if_configured(ticket: Ticket) {
    while std::env::var_os(SECRET_NAME_VARIABLE).is_some()
        && let Err(error) = publish_ticket(&ticket).await
    {
        tracing::error!("{error:#}");
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

fn build_example_job(cluster: &Cluster) -> Result<Job> {
    let identifiers = JobIdentifiers {
        job_name: "mcctl-worker",
        pool_label: "example",
        secret_name: "mcctl-ticket",
        sweep_id: "SWEEP_ID",
    };
    manifest::build_job(cluster, &identifiers, &Default::default())
}

/// Returns a worker's Job manifest as JSON.
pub fn preview_submission(cluster: &Cluster) -> Result<String> {
    Ok(serde_json::to_string_pretty(&build_example_job(cluster)?)?)
}

/// Validates a worker's Job with a server-side dry run.
pub async fn dry_run_submit(cluster: &Cluster) -> Result<String, SubmitError> {
    let job = build_example_job(cluster).map_err(SubmitError::permanent)?;
    let hint = "set KUBECONFIG, or set MCCTL_TICKET to use a coordinator that runs in the cluster";
    let client =
        Client::try_default().await.map_err(|error| SubmitError::permanent(format!("{error}; {hint}")))?;
    let namespace = client.default_namespace().to_owned();
    create_job(client, &job, true)
        .await
        .map(|()| format!("Kubernetes would accept the Job in namespace {namespace}"))
}
