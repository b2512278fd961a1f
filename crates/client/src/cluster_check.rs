//! Validates a sweep file's `[cluster]` table before any task is submitted.

use std::time::Duration;

use mcctl_coordinator::DryRunResult;
use mcctl_proto::LibtorchStatus;
use mcctl_spec::SweepFile;
use mcctl_spec::settings::{Backend, Choice, ClusterKind, Compute, Device, Precision};
use tokio::process::Command;

use crate::client::Client;
use crate::error::Result;
use crate::worker_probe::{probe_hardware, probe_libtorch};

const PING_TIMEOUT: Duration = Duration::from_secs(5);

/// The reason why `cluster.kind` must be set explicitly, and how to set it.
pub struct KindRequirement {
    /// Completes the sentence "`cluster.kind` must be set".
    pub reason: &'static str,
    pub fix: &'static str,
}

/// Rejects a `[cluster]` table with which no worker could start.
pub async fn check_cluster(client: &Client, sweep_file: &SweepFile) -> Result<()> {
    let cluster = &sweep_file.settings().cluster;
    let reject_key = |key, problem: &str, fix: &str| Err(sweep_file.create_error(key, problem, fix).into());
    if cluster.kind == ClusterKind::Kubernetes
        && let Err(error) = mcctl_coordinator::preview_submission(client.store(), cluster)
    {
        return reject_key(
            "cluster.kind",
            &format!("{error:#}"),
            "use the field names and types of a pod's YAML",
        );
    }
    if let Some(KindRequirement { reason, fix }) = find_kind_requirement(client, sweep_file).await {
        return reject_key("cluster.kind", &format!("`cluster.kind` must be set {reason}"), fix);
    }
    if client.is_remote() {
        return Ok(());
    }
    let Compute { device, backend, precision } = cluster.compute;
    // The settings that only some machines or builds support.
    let hardware_requirements = [
        ("cluster.device", device == Device::Cuda),
        ("cluster.precision", matches!(precision, Precision::Bf16 | Precision::I16)),
        ("cluster.backend", backend == Backend::Tch),
    ];
    if let Some((key, _)) =
        hardware_requirements.into_iter().find(|&(_, is_required)| is_required && !cluster.is_remote())
        && let Err(error) = probe_hardware(cluster.compute).await
    {
        return reject_key(
            key,
            &error.to_string(),
            &format!("resolve this error, or set `{key}` to \"auto\" to use the available hardware"),
        );
    }
    if cluster.kind == ClusterKind::Slurm
        && cluster.get_gpu_count() > 0
        && let Ok(LibtorchStatus { is_built, unavailable_reason: Some(reason) }) = probe_libtorch().await
    {
        // Compute nodes may have libraries that the login node does not, so only a build without libtorch is an error.
        if !is_built {
            let problem = format!("each job would request a GPU, but {reason}");
            let fix = "build the worker with libtorch, or set `cluster.device` to \"cpu\"";
            return reject_key("cluster.kind", &problem, fix);
        }
        client.emit_warnings([format!(
            "jobs can use their GPUs only if they find torch, for example through `cluster.slurm.setup`. On this \
             machine, {reason}"
        )]);
    }
    match mcctl_coordinator::dry_run_submit(client.store(), cluster).await {
        DryRunResult::Accepted(_) => {}
        DryRunResult::Inconclusive(cause) => {
            client.emit_warnings([format!("{cause}; mcctl will continue to retry")])
        }
        DryRunResult::Rejected(cause) => {
            let fix = format!(
                "submit from a host that can connect to the cluster, or change [cluster.{}]; `mcctl plan` shows the \
                 request",
                cluster.kind.as_str()
            );
            return reject_key("cluster.kind", &cause, &fix);
        }
    }
    Ok(())
}

/// Returns `Some` if `sweep_file` omits `cluster.kind` and the default of local workers is unsuitable here.
pub async fn find_kind_requirement(client: &Client, sweep_file: &SweepFile) -> Option<KindRequirement> {
    if sweep_file.is_key_set("cluster.kind") {
        None
    } else if client.is_remote() {
        Some(KindRequirement {
            reason: "for a remote coordinator",
            fix: "set `cluster.kind` to \"kubernetes\"",
        })
    } else {
        is_slurm_reachable().await.then_some(KindRequirement {
            reason: "on this host: Slurm is reachable, so this may be a login node shared with other users",
            fix: "set `cluster.kind` to \"slurm\" or \"local\"",
        })
    }
}

/// Returns whether a Slurm controller responds. Always false inside a Slurm allocation.
pub async fn is_slurm_reachable() -> bool {
    if std::env::var_os("SLURM_JOB_ID").is_some() {
        return false;
    }
    let ping_future = Command::new("scontrol").arg("ping").kill_on_drop(true).output();
    let ping_result = tokio::time::timeout(PING_TIMEOUT, ping_future).await;
    matches!(ping_result, Ok(Ok(output)) if String::from_utf8_lossy(&output.stdout).contains("UP"))
}
