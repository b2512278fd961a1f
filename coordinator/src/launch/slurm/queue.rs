//! A cached view of this home's Slurm jobs. All pools share one `squeue` call per poll interval.
//!
//! Jobs are identified by name, so they are still found after a coordinator crash or a lost `sbatch`
//! response.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use itertools::Itertools;
use mcctl_store::{Store, write_atomically};
use tokio::sync::Mutex;

use super::commands::{parse_sbatch_output, run_command};
use super::script::BatchScript;
use crate::launch::launcher::{LaunchContext, SubmitError};
use crate::mode::Mode;

const DEFAULT_POLL_INTERVAL: Duration = Duration::from_secs(30);
/// Lists the remote clusters to which `sbatch` has submitted jobs.
const CLUSTERS_FILE: &str = "clusters";
const TERMINAL_STATES: [&str; 6] =
    ["COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL"];

/// One row of `squeue` output.
#[derive(Clone, Debug, PartialEq)]
pub struct SlurmJob {
    /// The job name without the home's prefix.
    pub name: String,
    /// `JOB`, or `JOB_INDEX` for an array element.
    pub id: String,
    pub state: String,
    pub node: String,
    pub reason: String,
    cluster: Option<String>,
}

/// Submits, lists and cancels this home's Slurm jobs.
pub struct SlurmQueue {
    store: Store,
    name_prefix: String,
    poll_interval: Duration,
    /// The job in which this coordinator runs. It is never listed or cancelled.
    current_job_id: Option<String>,
    cache: Mutex<QueueCache>,
}

struct QueueCache {
    /// An error means that the jobs' states are unknown, not that the jobs have ended.
    jobs: Result<Vec<SlurmJob>, String>,
    last_query_time: Option<Instant>,
    clusters: BTreeSet<String>,
}

impl SlurmQueue {
    /// Creates an empty cache. `MCCTL_SLURM_POLL` overrides the poll interval, in seconds.
    pub fn new(context: &LaunchContext) -> Self {
        let poll_seconds =
            std::env::var("MCCTL_SLURM_POLL").ok().and_then(|poll_seconds| poll_seconds.parse().ok());
        let clusters_file_contents =
            std::fs::read_to_string(context.store.get_scripts_directory().join(CLUSTERS_FILE))
                .unwrap_or_default();
        Self {
            store: context.store.clone(),
            name_prefix: format!("mcctl-{}-", context.ticket.compute_home_id()),
            poll_interval: poll_seconds
                .filter(|&poll_seconds| poll_seconds > 0)
                .map_or(DEFAULT_POLL_INTERVAL, Duration::from_secs),
            current_job_id: std::env::var("SLURM_JOB_ID").ok().filter(|_| context.mode == Mode::SlurmJob),
            cache: QueueCache {
                jobs: Ok(Vec::new()),
                last_query_time: None,
                clusters: clusters_file_contents.lines().map(String::from).collect(),
            }
            .into(),
        }
    }

    /// Returns the jobs whose names start with `name_prefix`, refreshing the cache if it is older than the
    /// poll interval.
    pub async fn list_jobs(&self, name_prefix: &str) -> Result<Vec<SlurmJob>> {
        let mut cache = self.cache.lock().await;
        if cache.last_query_time.is_none_or(|last_query_time| last_query_time.elapsed() >= self.poll_interval)
        {
            cache.jobs = self.query_jobs(&cache.clusters).await.map_err(|error| error.cause);
            cache.last_query_time = Some(Instant::now());
        }
        let jobs = cache.jobs.as_ref().map_err(|cause| anyhow!("{cause}"))?;
        Ok(jobs.iter().filter(|job| job.name.starts_with(name_prefix)).cloned().collect())
    }

    /// Writes `script` to `{file_stem}.sh`, submits it, and returns the ids of the new jobs.
    pub async fn submit_script(
        &self,
        name: &str,
        file_stem: &str,
        script: &BatchScript,
    ) -> Result<Vec<String>, SubmitError> {
        let mut cache = self.cache.lock().await;
        let script_path = self.store.get_scripts_directory().join(format!("{file_stem}.sh"));
        write_atomically(&script_path, script.text.as_bytes()).map_err(|error| {
            SubmitError::transient(format!("cannot write {}: {error}", script_path.display()))
        })?;
        let submit_arguments = [
            "--parsable".into(),
            format!("--job-name={}{name}", self.name_prefix),
            script_path.display().to_string(),
        ];
        let arguments = [&script.arguments[..], &submit_arguments].concat();
        tracing::info!(?arguments, "sbatch");
        let result = run_command("sbatch", &arguments, "").await.and_then(|(stdout, _)| {
            parse_sbatch_output(&stdout)
                .ok_or_else(|| SubmitError::transient(format!("`sbatch` printed no job id: {stdout}")))
        });
        // After an error the job may still be queued, so invalidate the cache to block submissions until the
        // next query.
        let (job_id, cluster) = result.inspect_err(|error| cache.jobs = Err(error.cause.clone()))?;
        if cluster.as_ref().is_some_and(|cluster| cache.clusters.insert(cluster.clone())) {
            _ = write_atomically(
                &self.store.get_scripts_directory().join(CLUSTERS_FILE),
                cache.clusters.iter().join("\n").as_bytes(),
            );
        }
        let job_ids = script.array_size.map_or(vec![job_id.to_string()], |size| {
            (0..size).map(|index| format!("{job_id}_{index}")).collect()
        });
        let create_pending_job = |id: &String| SlurmJob {
            name: name.into(),
            id: id.clone(),
            state: "PENDING".into(),
            node: String::new(),
            reason: "just submitted".into(),
            cluster: cluster.clone(),
        };
        cache.jobs.iter_mut().for_each(|jobs| jobs.extend(job_ids.iter().map(create_pending_job)));
        Ok(job_ids)
    }

    /// Cancels the cached jobs that match `should_cancel`. If `scancel` fails, the next query lists them
    /// again.
    pub async fn cancel_jobs(&self, should_cancel: impl Fn(&SlurmJob) -> bool) {
        let mut cache = self.cache.lock().await;
        let removed_jobs =
            cache.jobs.iter_mut().flat_map(|jobs| jobs.extract_if(.., |job| should_cancel(job)));
        let job_ids_by_cluster = removed_jobs
            .filter(|job| !TERMINAL_STATES.contains(&&*job.state))
            .map(|job| (job.cluster, job.id))
            .into_group_map();
        for (cluster, ids) in job_ids_by_cluster {
            tracing::info!(?ids, "scancel");
            if let Err(error) =
                run_command("scancel", &[format_cluster_option(cluster.as_ref()), ids].concat(), "").await
            {
                tracing::warn!("{}", error.cause);
            }
        }
    }

    /// Refreshes the cache and cancels every job of this home.
    pub async fn cancel_all_jobs(&self) {
        self.cache.lock().await.last_query_time = None;
        match self.list_jobs("").await {
            Ok(_) => self.cancel_jobs(|_| true).await,
            Err(error) => {
                tracing::warn!(
                    "jobs named {}* may remain, and will exit when their connection times out: {error}",
                    self.name_prefix
                )
            }
        }
    }

    async fn query_jobs(&self, clusters: &BTreeSet<String>) -> Result<Vec<SlurmJob>, SubmitError> {
        let user_option = format!("--user={}", rustix::process::getuid().as_raw());
        let query_arguments =
            ["--noheader", "--array", "--all", "--states=all", "--format=%j|%i|%T|%N|%r", &user_option]
                .map(String::from);
        let mut jobs = Vec::new();
        for cluster in Vec::from_iter(clusters.iter().map(Some).chain([None])) {
            let (stdout, _) =
                run_command("squeue", &[&query_arguments[..], &format_cluster_option(cluster)].concat(), "")
                    .await?;
            jobs.extend(stdout.lines().filter_map(|line| {
                let (name, id, state, node, reason) = line
                    .trim()
                    .strip_prefix(&self.name_prefix)?
                    .splitn(5, '|')
                    .map(String::from)
                    .collect_tuple()?;
                (Some(&id) != self.current_job_id.as_ref()).then(|| SlurmJob {
                    name,
                    id,
                    state,
                    node,
                    reason,
                    cluster: cluster.cloned(),
                })
            }));
        }
        // A named cluster may be the local one, which lists its jobs twice.
        Ok(jobs.into_iter().unique_by(|job| (job.name.clone(), job.id.clone())).collect())
    }
}

fn format_cluster_option(cluster: Option<&String>) -> Vec<String> {
    cluster.map(|cluster| format!("--clusters={cluster}")).into_iter().collect()
}
