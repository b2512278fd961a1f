//! Builds `sbatch` arguments and scripts. Options are passed as arguments, so no shell expands them and
//! `SBATCH_*` variables cannot override them. Only `cluster.slurm.setup` is interpreted by the shell.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result};
use itertools::Itertools;
use mcctl_spec::settings::{Cluster, Slurm};
use mcctl_store::Store;

use crate::mode::LOG_NAME;

/// An allocation name is this prefix followed by the Slurm job id.
pub const ALLOCATION_PREFIX: &str = "slurm-";
const MAX_WARNING_SECONDS: u64 = 600;
/// Slurm sends the time limit warning as SIGUSR1, which by default terminates a process. The worker handles
/// it only after `setup` and dynamic loading, which can be slow. An ignored signal stays ignored across
/// `exec`.
const IGNORE_WARNING_SIGNAL_COMMAND: &str = "trap '' USR1";

/// The arguments and script text of one `sbatch` call.
pub struct BatchScript {
    pub arguments: Vec<String>,
    pub text: String,
    /// The number of array elements, or `None` for a single job.
    pub array_size: Option<usize>,
}

impl BatchScript {
    /// Builds a job array of `worker_count` workers.
    pub fn for_workers(
        store: &Store,
        binary_path: &Path,
        cluster: &Cluster,
        sweep_id: &str,
        worker_count: usize,
        excluded_nodes: &BTreeSet<String>,
    ) -> Result<Self> {
        let Slurm { resources, time_limit_minutes, gpu_type, sbatch_options: options, .. } = &cluster.slurm;
        let mut arguments =
            build_common_arguments(&cluster.slurm, resources.cpu_count, resources.memory_mib, options);
        let type_prefix = gpu_type.as_ref().map(|gpu_type| format!("{gpu_type}:")).unwrap_or_default();
        let gres_option = (cluster.get_gpu_count() > 0 && !cluster.slurm.has_gpu_option())
            .then(|| format!("--gres=gpu:{type_prefix}{}", cluster.get_gpu_count()));
        let signal_option =
            format!("--signal=B:USR1@{}", (time_limit_minutes * 60 / 5).min(MAX_WARNING_SECONDS));
        arguments.splice(..0, gres_option.into_iter().chain([signal_option]));
        if !excluded_nodes.is_empty() {
            let user_excluded_nodes = options.iter().filter_map(|option| option.strip_prefix("--exclude="));
            arguments.push(format!(
                "--exclude={}",
                user_excluded_nodes.chain(excluded_nodes.iter().map(String::as_str)).format(",")
            ));
        }
        arguments.push(format!("--array=0-{}", worker_count - 1));
        arguments.extend(build_output_arguments(store, &format!("{ALLOCATION_PREFIX}%A_%a"))?);

        let (ticket_path, core_count) = (store.get_ticket_path(), resources.cpu_count.to_string());
        let command = shlex::try_join([
            path_to_str(binary_path)?,
            "serve",
            sweep_id,
            "--ticket",
            path_to_str(&ticket_path)?,
            "--cores",
            &core_count,
        ])?;
        let allocation_option =
            format!("--allocation \"{ALLOCATION_PREFIX}${{SLURM_ARRAY_JOB_ID}}_${{SLURM_ARRAY_TASK_ID}}\"");
        let body =
            format!("export OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1\nexec {command} {allocation_option}");
        let text = build_script_text(&[IGNORE_WARNING_SIGNAL_COMMAND], &cluster.slurm, &body);
        Ok(Self { arguments, text, array_size: Some(worker_count) })
    }

    /// Builds a coordinator job, which starts only after the previous one has ended.
    pub fn for_coordinator(store: &Store, binary_path: &Path, cluster: &Cluster) -> Result<Self> {
        let mut arguments =
            build_common_arguments(&cluster.slurm, 1, 1024, &cluster.slurm.coordinator_options);
        arguments.extend(["--dependency=singleton", "--no-requeue"].map(String::from));
        arguments.extend(build_output_arguments(store, LOG_NAME)?);
        let [quoted_home, quoted_binary_path] =
            [path_to_str(store.root())?, path_to_str(binary_path)?].map(shlex::try_quote);
        let body =
            format!("export MCCTL_HOME={}\nexec {} coordinator --job", quoted_home?, quoted_binary_path?);
        Ok(Self { arguments, text: build_script_text(&[], &cluster.slurm, &body), array_size: None })
    }

    /// Returns the shell-quoted `sbatch` command line.
    pub fn format_command_line(&self) -> Result<String> {
        Ok(shlex::try_join(["sbatch"].into_iter().chain(self.arguments.iter().map(String::as_str)))?)
    }
}

fn build_common_arguments(
    slurm: &Slurm,
    cpu_count: usize,
    memory_mib: u64,
    options: &[String],
) -> Vec<String> {
    let account_options = [("partition", &slurm.partition), ("account", &slurm.account), ("qos", &slurm.qos)];
    let account_options = account_options
        .into_iter()
        .filter_map(|(option, value)| Some(format!("--{option}={}", value.as_ref()?)));
    let resource_options = [
        "--nodes=1".into(),
        "--ntasks=1".into(),
        format!("--cpus-per-task={cpu_count}"),
        format!("--time={}", slurm.time_limit_minutes),
    ];
    // Slurm rejects `--mem` together with `--mem-per-cpu` or `--mem-per-gpu`.
    let has_memory_option = options.iter().any(|option| option.starts_with("--mem-per-"));
    account_options
        .chain(resource_options)
        .chain((!has_memory_option).then(|| format!("--mem={memory_mib}M")))
        .chain(options.iter().cloned())
        .collect()
}

fn build_output_arguments(store: &Store, log_name: &str) -> Result<[String; 3]> {
    let log_directory = path_to_str(&store.get_logs_directory())?.replace('%', "%%");
    Ok(["--chdir=/".into(), "--open-mode=append".into(), format!("--output={log_directory}/{log_name}.log")])
}

/// Joins `prologue`, `cluster.slurm.setup` and `body`. Uses a login shell, so that `module` is defined.
fn build_script_text(prologue: &[&str], slurm: &Slurm, body: &str) -> String {
    ["#!/bin/bash -l", "set -e"]
        .into_iter()
        .chain(prologue.iter().copied())
        .chain(slurm.setup_commands.iter().map(String::as_str))
        .chain([body, ""])
        .join("\n")
}

fn path_to_str(path: &Path) -> Result<&str> {
    path.to_str()
        .with_context(|| format!("{} is not valid UTF-8, which a Slurm script requires", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn user_input_is_quoted_and_excluded_nodes_are_merged() {
        let mut cluster = Cluster::default();
        cluster.slurm.account = Some("a b; $(touch x)".into());
        cluster.slurm.sbatch_options = vec!["--exclude=n1".into()];
        cluster.slurm.coordinator_options = vec!["--mem-per-cpu=1G".into()];
        let store = Store::open(Path::new("/no/50% 'of' $HOME")).unwrap();
        let script = BatchScript::for_workers(
            &store,
            Path::new("/no/`w`"),
            &cluster,
            "id",
            3,
            &["n2".to_owned()].into(),
        )
        .unwrap();
        assert_eq!(shlex::split(&script.format_command_line().unwrap()).unwrap()[1..], script.arguments);
        for expected_argument in [
            "--account=a b; $(touch x)",
            "--exclude=n1,n2",
            "--gres=gpu:1",
            "--mem=8192M",
            "--output=/no/50%% 'of' $HOME/logs/slurm-%A_%a.log",
        ] {
            assert!(script.arguments.contains(&expected_argument.to_owned()), "{expected_argument}");
        }
        let echo_script = script.text.replace("exec ", "printf '%s\\n' ");
        let stdout = std::process::Command::new("bash").args(["-c", &echo_script]).output().unwrap().stdout;
        assert!(
            String::from_utf8(stdout)
                .unwrap()
                .starts_with("/no/`w`\nserve\nid\n--ticket\n/no/50% 'of' $HOME/coordinator.json\n")
        );
    }

    #[test]
    fn time_limit_warning_does_not_kill_a_job_that_is_starting() {
        let mut cluster = Cluster::default();
        // Signal the script during `setup`, and then a process that it has executed and that installs no
        // handler.
        cluster.slurm.setup_commands =
            vec!["kill -USR1 $$".into(), "exec bash -c 'kill -USR1 $$; echo survived'".into()];
        let store = Store::open(Path::new("/no/home")).unwrap();
        let script =
            BatchScript::for_workers(&store, Path::new("/no/worker"), &cluster, "id", 1, &BTreeSet::new())
                .unwrap();
        let output = std::process::Command::new("bash").args(["-c", &script.text]).output().unwrap();
        assert_eq!(output.stdout, b"survived\n", "{output:?}");
    }
}
