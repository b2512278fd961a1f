//! Runs Slurm commands and parses their output.

use std::io::ErrorKind;
use std::process::Stdio;
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use super::script::BatchScript;
use crate::launch::launcher::SubmitError;

const COMMAND_TIMEOUT: Duration = Duration::from_secs(90);
/// Variables that locate the Slurm controller. The other `SLURM_*` variables describe the enclosing job, and
/// would alter the jobs submitted from it.
const PRESERVED_VARIABLES: [&str; 4] = ["SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT"];
const STRIPPED_PREFIXES: [&str; 7] =
    ["SLURM_", "SLURMD_", "SRUN_", "SQUEUE_", "SCANCEL_", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"];
/// Lowercase substrings of the Slurm errors that a retry cannot fix.
const PERMANENT_ERROR_PATTERNS: [&str; 6] = [
    "invalid",
    "unrecognized",
    "node configuration",
    "can not be satisfied",
    "permission denied",
    "unable to open file",
];

/// Runs `program` with `input` on stdin, and returns its trimmed stdout and stderr.
pub async fn run_command(
    program: &str,
    arguments: &[String],
    input: &str,
) -> Result<(String, String), SubmitError> {
    let mut command = Command::new(program);
    for name in std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
        if STRIPPED_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
            && !PRESERVED_VARIABLES.contains(&&*name)
        {
            command.env_remove(name);
        }
    }
    command
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true);
    let execution = async {
        let mut child = command.spawn()?;
        if let Some(mut stdin) = child.stdin.take() {
            // The program may reject its arguments and exit before reading stdin.
            _ = stdin.write_all(input.as_bytes()).await;
        }
        child.wait_with_output().await
    };
    let output = match tokio::time::timeout(COMMAND_TIMEOUT, execution).await {
        Ok(Ok(output)) => output,
        Ok(Err(error)) if error.kind() == ErrorKind::NotFound => {
            return Err(SubmitError::permanent(format!(
                "`{program}` is not on PATH; run mcctl on a login node"
            )));
        }
        Ok(Err(error)) => return Err(SubmitError::transient(format!("cannot run `{program}`: {error}"))),
        Err(_) => {
            return Err(SubmitError::transient(format!(
                "`{program}` timed out after {} s",
                COMMAND_TIMEOUT.as_secs()
            )));
        }
    };
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).trim().to_owned());
    if output.status.success() {
        return Ok((stdout, stderr));
    }
    let is_permanent = PERMANENT_ERROR_PATTERNS.iter().any(|pattern| stderr.to_lowercase().contains(pattern));
    Err(SubmitError { cause: format!("`{program}` failed: {stderr}"), is_permanent })
}

/// Validates `script` with `sbatch --test-only`, and returns Slurm's start time estimate.
pub async fn dry_run_script(script: &BatchScript) -> Result<String, SubmitError> {
    let (_, start_time_estimate) =
        run_command("sbatch", &[&script.arguments[..], &["--test-only".into()]].concat(), &script.text)
            .await?;
    Ok(start_time_estimate.trim_start_matches("sbatch: ").into())
}

/// Parses the job id and cluster from `ID`, `ID;CLUSTER` or `Submitted batch job ID`, skipping any banner
/// lines.
pub fn parse_sbatch_output(stdout: &str) -> Option<(u64, Option<String>)> {
    stdout.lines().rev().find_map(|line| {
        let line = line.trim().trim_start_matches("Submitted batch job ");
        let parts = line.split_once(';').or_else(|| line.split_once(" on cluster "));
        let (job_id, cluster) =
            parts.map_or((line, None), |(job_id, cluster)| (job_id, Some(cluster.to_owned())));
        Some((job_id.parse().ok()?, cluster))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_every_sbatch_output_format() {
        for (stdout, cluster) in [
            ("42", None),
            ("42;gpu", Some("gpu")),
            ("Submitted batch job 42", None),
            ("Submitted batch job 42 on cluster gpu", Some("gpu")),
            ("Welcome; you have used\n2027\n 17 hours\n42\nGoodbye", None),
        ] {
            assert_eq!(parse_sbatch_output(stdout), Some((42, cluster.map(String::from))), "{stdout}");
        }
        assert_eq!(parse_sbatch_output("Maintenance on 3 May"), None);
    }
}
