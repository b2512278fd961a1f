//! Lets a worker built without libtorch exec `mcctl-worker-tch` when it needs libtorch. The release archive
//! ships that binary, which loads the locally installed torch wheel.

use std::convert::Infallible;
use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use mcctl_proto::{BUNDLE_DIRECTORY, LibtorchStatus};

use crate::exec::exec_with_current_arguments;

const TORCH_WORKER_FILE_NAME: &str = "mcctl-worker-tch";
const FIND_TORCH_SCRIPT: &str = "find-torch";
const LIBRARY_PATH_VARIABLE: &str = "LD_LIBRARY_PATH";
const NO_LIBTORCH_MESSAGE: &str =
    "this mcctl-worker was built without libtorch; `make build` builds one with it";

/// Returns whether this installation has a worker with libtorch, and the reason if it cannot run.
pub fn get_libtorch_status() -> LibtorchStatus {
    if cfg!(feature = "tch") {
        return LibtorchStatus { is_built: true, unavailable_reason: None };
    }
    LibtorchStatus {
        is_built: find_torch_worker().is_ok(),
        unavailable_reason: build_torch_worker_command().err().map(|error| format!("{error:#}")),
    }
}

/// Returns the path of `mcctl-worker-tch`, or an error if this installation has none.
pub fn find_torch_worker() -> Result<PathBuf> {
    Some(env::current_exe()?.with_file_name(BUNDLE_DIRECTORY).join(TORCH_WORKER_FILE_NAME))
        .filter(|path| path.exists())
        .context(NO_LIBTORCH_MESSAGE)
}

/// Replaces this process with `mcctl-worker-tch`, with the same arguments. Returns only on failure.
pub fn exec_torch_worker() -> Result<Infallible> {
    Err(exec_with_current_arguments(build_torch_worker_command()?).into())
}

fn build_torch_worker_command() -> Result<Command> {
    let torch_worker_path = find_torch_worker()?;
    let wheel_directory =
        capture_stdout(&mut Command::new(torch_worker_path.with_file_name(FIND_TORCH_SCRIPT)))?;
    let inherited_path = env::var_os(LIBRARY_PATH_VARIABLE).unwrap_or_default();
    let inherited_directories =
        env::split_paths(&inherited_path).filter(|directory| *directory != Path::new(""));
    let library_path =
        env::join_paths([Path::new(&wheel_directory).join("lib")].into_iter().chain(inherited_directories))?;
    let create_command = || {
        let mut command = Command::new(&torch_worker_path);
        command.env(LIBRARY_PATH_VARIABLE, &library_path);
        command
    };
    // After exec, a dynamic loader error could not be reported or recovered from, so test loading first.
    capture_stdout(create_command().arg("--version")).with_context(|| {
        format!("cannot load libtorch from {wheel_directory}; install the torch wheel from PyPI, which is built for CUDA 13")
    })?;
    Ok(create_command())
}

fn capture_stdout(command: &mut Command) -> Result<String> {
    let output =
        command.output().with_context(|| format!("cannot run {}", command.get_program().display()))?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8(output.stdout)?.trim_end_matches('\n').into())
}
