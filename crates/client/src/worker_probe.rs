//! Queries the local `mcctl-worker` binary for its hardware and libtorch support.

use anyhow::{Result, anyhow, ensure};
use mcctl_proto::LibtorchStatus;
use mcctl_spec::Hardware;
use mcctl_spec::settings::Compute;
use serde::de::DeserializeOwned;
use tokio::process::Command;

/// Returns the hardware that a worker with the `compute` settings would use on this machine.
pub async fn probe_hardware(compute: Compute) -> Result<Hardware> {
    query_worker(&["probe", &serde_json::to_string(&compute)?]).await
}

/// Returns whether the worker was built with libtorch, and whether it can load it.
pub async fn probe_libtorch() -> Result<LibtorchStatus> {
    query_worker(&["libtorch"]).await
}

async fn query_worker<T: DeserializeOwned>(arguments: &[&str]) -> Result<T> {
    let mut command = Command::new(mcctl_coordinator::find_worker_binary()?);
    let output = command.args(arguments).env("MCCTL_LOG", "off").output().await;
    let output = output.map_err(|error| anyhow!("cannot run mcctl-worker: {error}"))?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr).trim().trim_start_matches("error: ")
    );
    Ok(serde_json::from_slice(&output.stdout)?)
}
