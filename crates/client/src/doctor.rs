//! Diagnoses the installation, the store and the cluster.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use indicatif::DecimalBytes;
use itertools::Itertools;
use mcctl_coordinator::DryRunResult;
use mcctl_report::format_count;
use mcctl_spec::settings::{Cluster, ClusterKind, Compute, Device};
use mcctl_spec::{Digest, Status, VERSION};
use mcctl_store::{Generation, IntegrityChecker, Store};
use rayon::prelude::*;
use tokio::process::Command;

use crate::client::Client;
use crate::cluster_check::is_slurm_reachable;
use crate::worker_probe::probe_hardware;

const MIN_FREE_BYTES: u64 = 2_000_000_000;
/// The `statfs` types of tmpfs and ramfs.
const MEMORY_FILE_SYSTEM_TYPES: [i64; 2] = [0x0102_1994, 0x8584_58f6];

/// The result of one diagnostic check.
#[derive(Clone, Debug, PartialEq)]
pub struct CheckResult {
    /// The subject of the check, such as `coordinator` or `home`.
    pub name: &'static str,
    pub state: CheckState,
    /// The check's diagnostic message, including the fix for any problem.
    pub detail: String,
}

/// The severity of a [`CheckResult`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CheckState {
    Ok,
    Warning,
    Failed,
}

/// The state and detail of a check. An error becomes [`CheckState::Failed`].
type CheckOutcome = Result<(CheckState, String)>;

impl CheckState {
    /// The value of `state` in `mcctl doctor --json`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Warning => "warning",
            Self::Failed => "failed",
        }
    }
}

impl Client {
    /// Runs every diagnostic check, using the settings in `cluster` if there are any. Quarantines corrupt blobs.
    /// For a remote coordinator, only the connection and the journal are checked.
    pub async fn run_diagnostics(&self, cluster: Option<&Cluster>) -> Vec<CheckResult> {
        let mut outcomes =
            vec![("coordinator", check_coordinator(self).await), ("results", check_results(self).await)];
        if !self.is_remote() {
            outcomes.extend([
                ("home", check_home(self.store())),
                ("nats-server", check_nats().await),
                ("mcctl-worker", check_worker(cluster).await),
                ("logging out", check_logout_behavior(cluster)),
                ("cluster", check_launcher(self.store(), cluster).await),
            ]);
        }
        let build_result = |(name, outcome): (_, CheckOutcome)| {
            let (state, detail) = outcome.unwrap_or_else(|error| (CheckState::Failed, format!("{error:#}")));
            CheckResult { name, state, detail }
        };
        outcomes.into_iter().map(build_result).collect()
    }
}

async fn check_coordinator(client: &Client) -> CheckOutcome {
    let generation = Generation::find_latest(client.store())?.filter(Generation::is_alive);
    let owner = generation.and_then(|generation| generation.get_owner());
    Ok(match (client.try_connect().await?, owner) {
        (Some(connection), _) if connection.version == VERSION => {
            (CheckState::Ok, format!("responds on {}", connection.host))
        }
        (Some(connection), _) => (
            CheckState::Warning,
            format!("is version {}; run `mcctl shutdown` before you submit", connection.version),
        ),
        (None, Some(owner)) => bail!(
            "runs on {0} but is unreachable from this host; run mcctl on {0}, or set MCCTL_ADVERTISE",
            owner.host
        ),
        (None, None) => (CheckState::Ok, "is not running, and starts on demand".into()),
    })
}

/// Verifies the journal and, for a local store, every blob that a sweep references.
async fn check_results(client: &Client) -> CheckOutcome {
    let (store, mut journal) = (client.store(), client.read_journal().await?);
    journal.recover_sweeps()?;
    let digests: BTreeSet<_> = journal
        .sweeps()
        .iter()
        .filter(|_| !client.is_remote())
        .filter_map(|sweep| store.read_plan(sweep.submission.plan_digest).ok())
        .flat_map(|plan| journal.list_reachable_blobs(&plan))
        .collect();
    let describe_blob_error = |&digest: &Digest| {
        let path = store.get_blob_path(digest);
        match store.is_blob_corrupt(digest) {
            Ok(is_corrupt) => {
                is_corrupt.then(|| format!("{} is corrupt, and was quarantined", path.display()))
            }
            Err(error) => Some(format!("cannot read {}: {error}", path.display())),
        }
    };
    let mut error_messages: Vec<String> = digests.par_iter().filter_map(describe_blob_error).collect();
    let mut repair_messages = journal.describe_corruption();
    let damaged_sweeps = IntegrityChecker::with_listing(&journal).list_damaged_sweeps();
    repair_messages.extend(damaged_sweeps.iter().flat_map(Status::describe_data_loss));
    if repair_messages.is_empty() && !error_messages.is_empty() {
        repair_messages
            .push("no committed result is lost; training that depends on a corrupt blob restarts".into());
    }
    error_messages.extend(repair_messages);
    ensure!(error_messages.is_empty(), "{}", error_messages.join("\n"));
    let (sweep_count_text, blob_count_text) =
        (format_count(journal.sweeps().len(), "sweep"), format_count(digests.len(), "file"));
    Ok((CheckState::Ok, format!("are intact: {sweep_count_text}, {blob_count_text} verified")))
}

fn check_home(store: &Store) -> CheckOutcome {
    store.create_directories()?;
    let root = store.root().display();
    store
        .probe_free_space()
        .with_context(|| format!("cannot write to {root}; free disk space, or set MCCTL_HOME"))?;
    let file_system_stats = rustix::fs::statfs(store.root())?;
    let free_bytes = file_system_stats.f_bavail * file_system_stats.f_bsize as u64;
    let free_size_text = DecimalBytes(free_bytes);
    Ok(if MEMORY_FILE_SYSTEM_TYPES.contains(&file_system_stats.f_type) {
        (
            CheckState::Warning,
            format!("{root} is in volatile memory, lost on reboot; set MCCTL_HOME to a directory on disk"),
        )
    } else if free_bytes < MIN_FREE_BYTES {
        (
            CheckState::Warning,
            format!(
                "{root} has only {free_size_text} free; run `mcctl gc`, or set MCCTL_HOME to a larger disk"
            ),
        )
    } else {
        (CheckState::Ok, format!("{root} has {free_size_text} free, ignoring any quota"))
    })
}

async fn query_version(binary_path: &Path) -> Result<String> {
    let output = Command::new(binary_path)
        .arg("--version")
        .output()
        .await
        .with_context(|| format!("cannot run {}", binary_path.display()))?;
    ensure!(
        output.status.success(),
        "{}; run `make build` on this host, or add the missing library's directory to LD_LIBRARY_PATH",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    let stdout = String::from_utf8_lossy(&output.stdout);
    Ok(stdout.split_whitespace().last().unwrap_or_default().trim_start_matches('v').into())
}

async fn check_nats() -> CheckOutcome {
    let version = query_version(&mcctl_coordinator::find_nats_binary()?).await?;
    let version_components =
        version.split('.').map_while(|component| component.parse::<u32>().ok()).collect_vec();
    ensure!(
        version_components >= vec![2, 9],
        "is version {version}; install nats-server 2.9 or later on PATH"
    );
    Ok((CheckState::Ok, format!("is version {version}")))
}

async fn check_worker(cluster: Option<&Cluster>) -> CheckOutcome {
    let version = query_version(&mcctl_coordinator::find_worker_binary()?).await?;
    ensure!(
        version == VERSION,
        "is version {version}, but mcctl is {VERSION}; install the same version of both"
    );
    let compute =
        cluster.filter(|cluster| !cluster.is_remote()).map_or(Compute::default(), |cluster| cluster.compute);
    let hardware = probe_hardware(compute).await?;
    let mut detail = format!("would use {} in {} on this host", hardware.model, hardware.precision);
    if compute.device == Device::Auto
        && hardware.device == "cpu"
        && compute.may_use_gpu()
        && let Err(error) = probe_hardware(Compute { device: Device::Cuda, ..compute }).await
    {
        detail += "; no GPU is used because";
        detail += error.to_string().split_once(':').map_or("", |(_, cause)| cause);
    }
    Ok((CheckState::Ok, detail))
}

fn check_logout_behavior(cluster: Option<&Cluster>) -> CheckOutcome {
    let logind_config = std::fs::read_to_string("/etc/systemd/logind.conf").unwrap_or_default();
    let kills_user_processes =
        logind_config.lines().any(|line| line.replace(' ', "").eq_ignore_ascii_case("KillUserProcesses=yes"));
    let (state, detail) = if cluster.is_some_and(Cluster::has_coordinator_job) {
        (CheckState::Ok, "is safe: the coordinator runs as a job")
    } else if kills_user_processes {
        (CheckState::Warning, "kills your processes on this host; set `cluster.slurm.coordinator` to true")
    } else {
        (CheckState::Ok, "leaves the coordinator running, unless the cluster kills processes by other means")
    };
    Ok((state, detail.into()))
}

async fn check_launcher(store: &Store, cluster: Option<&Cluster>) -> CheckOutcome {
    let Some(cluster) = cluster else {
        let reachability = if is_slurm_reachable().await { "reachable" } else { "not reachable" };
        return Ok((
            CheckState::Ok,
            format!("Slurm is {reachability}; pass a sweep file to check its [cluster] table"),
        ));
    };
    if cluster.kind == ClusterKind::Local && is_slurm_reachable().await {
        let detail = "this may be a login node shared with other users; set `cluster.kind` to \"slurm\"";
        return Ok((CheckState::Warning, detail.into()));
    }
    match mcctl_coordinator::dry_run_submit(store, cluster).await {
        DryRunResult::Accepted(response) => Ok((CheckState::Ok, response)),
        DryRunResult::Inconclusive(cause) => Ok((CheckState::Warning, cause)),
        DryRunResult::Rejected(cause) => bail!("{cause}; change the [cluster] table"),
    }
}
