//! The system test harness: runs the workspace binaries with an isolated home and working directory.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use mcctl_proto::Ticket;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

/// Much longer than any expected wait, so that only a hang exceeds it.
const WAIT_TIMEOUT: Duration = Duration::from_secs(300);

/// Sweep keys for a minimal network and dataset, with which a task takes tens of milliseconds.
pub const TINY_SWEEP: &str = "
data = { source = 'gratings', folds = 2, limit = 200 }
model.channels = [[4], [16], [16]]
cluster.kind = 'local'
";

/// Sweep keys that enable each analysis at a small size.
pub const ALL_ANALYSES: &str = "
variability = { epochs = [0, 2], test_dropout = [0.5, 0.2], stimuli = 4, trials = 60 }
accuracy = { images = 30, trials = 5 }
shuffle = { images = 20, trials = 10 }
saturation = { neurons = [4, 16], subsets = 2, train_images = 60, test_images = 30, trials = 5 }
";

/// A CSV row, by column name.
pub type CsvRow = BTreeMap<String, String>;

/// A temporary working directory with its own `MCCTL_HOME`. Dropping it stops the processes started from that
/// home.
pub struct TestContext {
    directory: TempDir,
    /// Environment variables for every command.
    environment: Vec<(String, String)>,
}

/// The result of an `mcctl` command. `exit_code` is -1 if it was killed by a signal.
#[derive(Debug)]
pub struct CommandOutput {
    pub exit_code: i32,
    pub stdout: String,
    pub stderr: String,
}

/// Returns the path of a workspace binary, which `make test` builds first.
pub fn get_binary_path(binary_name: &str) -> PathBuf {
    let test_binary = std::env::current_exe().unwrap();
    let path = test_binary.parent().and_then(Path::parent).unwrap().join(binary_name);
    assert!(path.exists(), "{} is missing; run `make test`", path.display());
    path
}

/// Calls `poll` until it returns a value. Panics with `description` after `WAIT_TIMEOUT`.
#[track_caller]
pub fn wait_until<T>(description: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let start_time = Instant::now();
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(
            start_time.elapsed() < WAIT_TIMEOUT,
            "timed out after {WAIT_TIMEOUT:?} waiting for {description}"
        );
        std::thread::sleep(Duration::from_millis(100));
    }
}

/// Runs a bash script, asserts that it succeeds, and returns its trimmed stdout.
#[track_caller]
pub fn run_shell(script: &str) -> String {
    let output = Command::new("bash").args(["-c", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}

/// Sends `signal` to `pid`, ignoring a process that has already exited.
pub fn send_signal(pid: u64, signal: Signal) {
    _ = kill_process(Pid::from_raw(pid as i32).unwrap(), signal);
}

/// Returns whether `pid` exists and is not a zombie.
pub fn is_running(pid: u64) -> bool {
    fs::read_link(format!("/proc/{pid}/exe")).is_ok()
}

impl Default for TestContext {
    fn default() -> Self {
        Self::new_in(&std::env::temp_dir())
    }
}

impl TestContext {
    /// Creates a context in a new subdirectory of `parent_directory`.
    pub fn new_in(parent_directory: &Path) -> Self {
        // The space and quotes detect any path that is passed unescaped to a shell or configuration file.
        let directory = TempDir::with_prefix_in("mcctl's \"test\" ", parent_directory).unwrap();
        // For a user who cannot read the library directory that the worker was linked against.
        let library_path = std::env::var("MCCTL_TEST_LIBRARIES").map(|path| ("LD_LIBRARY_PATH".into(), path));
        Self { directory, environment: library_path.into_iter().collect() }
    }

    /// Sets an environment variable for every command.
    pub fn with_env(mut self, variable: &str, value: impl ToString) -> Self {
        self.environment.push((variable.into(), value.to_string()));
        self
    }

    /// Installs the bash `script` as `binary_name` in a directory that is prepended to `PATH`.
    pub fn mock_binary(self, binary_name: &str, script: &str) -> Self {
        self.write_file(&format!("bin/{binary_name}.txt"), format!("#!/bin/bash\n{script}\n"));
        // Copy in a subprocess: a concurrently forked child that inherited a writable descriptor would cause
        // ETXTBSY.
        let [source_path, binary_path] =
            [".txt", ""].map(|extension| self.resolve_path(&format!("bin/{binary_name}{extension}")));
        assert!(Command::new("install").args([source_path, binary_path]).status().unwrap().success());
        let search_path =
            format!("{}:{}", self.resolve_path("bin").display(), std::env::var("PATH").unwrap());
        self.with_env("PATH", search_path)
    }

    /// Waits until the sweep's wait reason in `status` contains `expected_reason`.
    #[track_caller]
    pub fn wait_for_reason(&self, sweep: &str, expected_reason: &str) {
        wait_until(expected_reason, || {
            self.run_json(&format!("status {sweep}"))["waiting"]
                .as_str()?
                .contains(expected_reason)
                .then_some(())
        });
    }

    /// Asserts that the sweep is running, and waits until five more tasks have completed.
    #[track_caller]
    pub fn wait_for_progress(&self, sweep: &str) {
        let status = self.run_json(&format!("status {sweep}"));
        assert_eq!(status["state"], "running", "{status}");
        self.wait_for_tasks(sweep, status["tasks_done"].as_u64().unwrap() + 5);
    }

    /// Resolves `relative_path` against the working directory.
    pub fn resolve_path(&self, relative_path: &str) -> PathBuf {
        self.directory.path().join(relative_path)
    }

    /// Writes a file, creating its parent directories.
    pub fn write_file(&self, relative_path: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.resolve_path(relative_path).parent().unwrap()).unwrap();
        fs::write(self.resolve_path(relative_path), contents).unwrap();
    }

    /// Reads a UTF-8 file.
    pub fn read_file(&self, relative_path: &str) -> String {
        fs::read_to_string(self.resolve_path(relative_path)).unwrap()
    }

    /// Reads the ticket that the coordinator has written to the home.
    pub fn read_ticket(&self) -> Ticket {
        Ticket::read(&self.resolve_path("home/coordinator.json")).unwrap()
    }

    /// Returns the contents of every file under `directory`, by relative path.
    pub fn read_directory_tree(&self, directory: &str) -> BTreeMap<PathBuf, Vec<u8>> {
        let root = self.resolve_path(directory);
        let entries = walkdir::WalkDir::new(&root).into_iter().map(Result::unwrap);
        let files = entries.filter(|entry| entry.file_type().is_file());
        files
            .map(|file| (file.path().strip_prefix(&root).unwrap().into(), fs::read(file.path()).unwrap()))
            .collect()
    }

    /// Creates a command for the workspace binary `binary_name`, with this context's directory, home and
    /// environment.
    pub fn create_command(&self, binary_name: &str) -> Command {
        let mut command = Command::new(get_binary_path(binary_name));
        command.current_dir(self.directory.path()).env("MCCTL_HOME", self.resolve_path("home"));
        // The binaries must find their libraries without the search path that cargo sets.
        command.env_remove("LD_LIBRARY_PATH").envs(self.environment.iter().cloned());
        command
    }

    /// Runs `mcctl` with `arguments`, which are split at whitespace.
    pub fn run(&self, arguments: &str) -> CommandOutput {
        let output = self.create_command("mcctl").args(arguments.split_whitespace()).output().unwrap();
        let decode_utf8 = |bytes| String::from_utf8(bytes).unwrap();
        CommandOutput {
            exit_code: output.status.code().unwrap_or(-1),
            stdout: decode_utf8(output.stdout),
            stderr: decode_utf8(output.stderr),
        }
    }

    /// Runs `mcctl`, asserts that it succeeds, and returns its stdout.
    #[track_caller]
    pub fn run_ok(&self, arguments: &str) -> String {
        let output = self.run(arguments);
        assert_eq!(
            output.exit_code,
            0,
            "mcctl {arguments}: {}\n{}",
            output.stderr,
            self.run("logs -n 40").stdout
        );
        output.stdout
    }

    /// Runs `mcctl`, asserts that it exits with `expected_exit_code`, and returns its stderr.
    #[track_caller]
    pub fn run_failing(&self, expected_exit_code: i32, arguments: &str) -> String {
        let output = self.run(arguments);
        assert_eq!(output.exit_code, expected_exit_code, "mcctl {arguments}: {output:?}");
        output.stderr
    }

    /// Runs `mcctl` with `--json`, asserts that it succeeds, and parses its stdout.
    #[track_caller]
    pub fn run_json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.run_ok(&format!("{arguments} --json"))).unwrap()
    }

    /// Runs the sweep defined by `sweep_toml` to completion, and returns the report's tables.
    #[track_caller]
    pub fn run_sweep(&self, sweep_toml: &str) -> BTreeMap<String, String> {
        self.write_file("sweep.toml", sweep_toml);
        self.run_ok("run sweep.toml --out report");
        self.read_tables()
    }

    /// Submits the sweep defined by `sweep_toml`, and returns its id.
    #[track_caller]
    pub fn submit_sweep(&self, sweep_toml: &str) -> String {
        self.write_file("sweep.toml", sweep_toml);
        self.run_ok("submit sweep.toml").trim().to_owned()
    }

    /// Waits for a sweep to finish, writes its report, and returns the report's tables.
    #[track_caller]
    pub fn wait_for_tables(&self, sweep: &str) -> BTreeMap<String, String> {
        self.run_ok(&format!("wait {sweep}"));
        self.run_ok(&format!("report {sweep} --out report"));
        self.read_tables()
    }

    /// Returns the text of each table in the report, by file name.
    pub fn read_tables(&self) -> BTreeMap<String, String> {
        let file_names = fs::read_dir(self.resolve_path("report/tables"))
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap());
        file_names
            .map(|file_name| (file_name.clone(), self.read_file(&format!("report/tables/{file_name}"))))
            .collect()
    }

    /// Parses the report's table `{table_name}.csv`.
    pub fn read_table(&self, table_name: &str) -> Vec<CsvRow> {
        let mut reader =
            csv::Reader::from_path(self.resolve_path(&format!("report/tables/{table_name}.csv"))).unwrap();
        reader.deserialize().map(Result::unwrap).collect()
    }

    /// Parses the report's `summary.json`.
    pub fn read_summary(&self) -> Value {
        serde_json::from_str(&self.read_file("report/summary.json")).unwrap()
    }

    /// Waits until at least `min_task_count` tasks have completed, and returns the sweep's status.
    #[track_caller]
    pub fn wait_for_tasks(&self, sweep: &str, min_task_count: u64) -> Value {
        let has_min_task_count = |status: &Value| {
            assert_ne!(status["state"], "failed", "{status}");
            status["tasks_done"].as_u64() >= Some(min_task_count)
        };
        wait_until("tasks to finish", || {
            Some(self.run_json(&format!("status {sweep}"))).filter(has_min_task_count)
        })
    }

    /// Waits until a worker has a task, and returns its process id.
    pub fn wait_for_busy_worker(&self) -> u64 {
        let is_busy = |worker: &&Value| worker["tasks"].as_array().is_some_and(|tasks| !tasks.is_empty());
        wait_until("a busy worker", || {
            self.run_json("workers").as_array()?.iter().find(is_busy)?["pid"].as_u64()
        })
    }

    /// Returns the ids of this home's running processes named `binary_name`: `mcctl`, `mcctl-worker` or
    /// `nats-server`.
    pub fn list_processes(&self, binary_name: &str) -> Vec<u64> {
        let binary_directory = self.resolve_path("home/programs");
        let is_staged_binary = |pid: &u64| {
            let arguments = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
            let binary_path = Path::new(arguments.split('\0').next().unwrap_or_default());
            binary_path.starts_with(&binary_directory) && binary_path.ends_with(binary_name)
        };
        fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
            .filter(is_staged_binary)
            .collect()
    }

    /// Kills this home's processes named `binary_name`, of which there must be at least one, and waits until they
    /// have exited.
    #[track_caller]
    pub fn kill_processes(&self, binary_name: &str) {
        let pids = self.list_processes(binary_name);
        assert!(!pids.is_empty(), "no {binary_name} process is running");
        pids.iter().for_each(|&pid| send_signal(pid, Signal::KILL));
        wait_until("the killed processes to exit", || (!pids.iter().copied().any(is_running)).then_some(()));
    }
}

impl Drop for TestContext {
    fn drop(&mut self) {
        _ = self.create_command("mcctl").arg("shutdown").env_remove("MCCTL_TICKET").output();
        for binary_name in ["mcctl", "mcctl-worker", "nats-server"] {
            self.list_processes(binary_name).into_iter().for_each(|pid| send_signal(pid, Signal::KILL));
        }
    }
}
