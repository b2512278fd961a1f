//! Tests against a running Slurm cluster, as an unprivileged user. `make test-slurm` starts the cluster.
//!
//! The tests run concurrently on a loaded machine. None may depend on how quickly a process starts or on
//! observing a transient state before it ends: each such state persists until the test ends it.

use std::fs;
use std::time::{Duration, Instant};

use mcctl_system_tests::{TINY_SWEEP, TestContext, run_shell, send_signal, wait_until};
use rustix::process::Signal;

const SHORT_WORKLOAD: &str = "train.epochs = 3";
const LONG_WORKLOAD: &str =
    "train.epochs = 400\nvariability = { epochs = [0, 400], stimuli = 3, trials = 40 }";

/// The line that a worker logs when it starts to drain.
const SHUTDOWN_SIGNAL_MESSAGE: &str = "received a shutdown signal";
const THROTTLE_FILE: &str = "throttle";
/// While `THROTTLE_FILE` exists, suspends a worker for 1.5 s after each task that it logs. This bounds its
/// task rate on any machine, so a sweep exceeds a time limit. It never delays startup, and each cycle
/// completes a task. `tail` needs the log's canonical path, because it polls a symlink instead of using inotify.
const THROTTLE_SETUP: &str = r#"setup = '''
(trap '' TERM USR1; tail --lines=0 --follow --pid=$$ "$(realpath /dev/stderr)" | grep --line-buffered 'computed in' |
  while read -r _ && [ -e "$TEST_DIRECTORY/throttle" ] && kill -STOP $$; do sleep 1.5; kill -CONT $$; done) &
'''"#;

fn format_slurm_sweep_toml(workload_toml: &str, worker_count: usize, slurm_toml: &str) -> String {
    let base_sweep_toml = TINY_SWEEP.replace("'local'", "'slurm'");
    format!(
        "{base_sweep_toml}{workload_toml}\ncluster.workers = {worker_count}\ncluster.device = 'cpu'\n\
         [cluster.slurm]\ncpus = 1\n{slurm_toml}"
    )
}

fn create_context() -> TestContext {
    configure_context(TestContext::default())
}

fn configure_context(context: TestContext) -> TestContext {
    assert!(!rustix::process::geteuid().is_root(), "these tests must not run as root; use `make test-slurm`");
    context.write_file(THROTTLE_FILE, "");
    let directory = context.resolve_path("").display().to_string();
    context.with_env("MCCTL_SLURM_POLL", 2).with_env("TEST_DIRECTORY", directory)
}

fn remove_throttle(context: &TestContext) {
    fs::remove_file(context.resolve_path(THROTTLE_FILE)).unwrap();
}

/// Returns the prefix of the names of the home's jobs.
fn read_job_prefix(context: &TestContext) -> String {
    format!("mcctl-{}-", context.read_ticket().compute_home_id())
}

/// Returns one row for each job in `states` whose name starts with `job_name_prefix`. `output_format` is in
/// `squeue`'s syntax.
fn query_jobs(job_name_prefix: &str, states: &str, output_format: &str) -> Vec<String> {
    let stdout =
        run_shell(&format!("squeue --noheader --array --states={states} --format='%j {output_format}'"));
    let rows = stdout.lines().filter(|line| line.starts_with(job_name_prefix));
    rows.map(|row| row.split_once(' ').unwrap().1.into()).collect()
}

fn list_job_ids(job_name_prefix: &str, states: &str) -> Vec<String> {
    query_jobs(job_name_prefix, states, "%i")
}

fn wait_for_job_termination(job_name_prefix: &str) {
    wait_until("every job to end", || {
        list_job_ids(job_name_prefix, "pending,running,completing").is_empty().then_some(())
    });
}

fn count_log_matches(context: &TestContext, pattern: &str) -> usize {
    context.run_ok("logs -n 100000").matches(pattern).count()
}

#[track_caller]
fn wait_for_log_matches(context: &TestContext, pattern: &str, min_count: usize) {
    wait_until(pattern, || (count_log_matches(context, pattern) >= min_count).then_some(()));
}

/// Waits until a worker has joined from each of `job_ids` at least `min_count` times.
#[track_caller]
fn wait_for_worker_joins(context: &TestContext, job_ids: &[String], min_count: usize) {
    for job_id in job_ids {
        wait_for_log_matches(context, &format!("worker joined worker=\"slurm-{job_id}\""), min_count);
    }
}

#[track_caller]
fn assert_tables_match_local_run(context: &TestContext, workload_toml: &str) {
    let actual = context.wait_for_tables("sweep");
    assert_eq!(actual, TestContext::default().run_sweep(&format!("{TINY_SWEEP}{workload_toml}")));
}

#[test]
fn sweep_survives_time_limit_preemption_scancel_and_coordinator_restart() {
    // Once two workers have received the time limit warning, new jobs get a one-hour limit, so that none
    // times out during the later steps.
    let sbatch_script = format!(
        r#"warning_count=$(cat "$TEST_DIRECTORY"/home/logs/slurm-*.log 2>/dev/null | grep -c '{SHUTDOWN_SIGNAL_MESSAGE}')
        ((warning_count < 2)) || set -- "${{@/#--time=1/--time=60}}"
        exec /usr/bin/sbatch "$@""#
    );
    let context = create_context().mock_binary("sbatch", &sbatch_script);
    context.submit_sweep(&format_slurm_sweep_toml(
        LONG_WORKLOAD,
        2,
        &format!("partition = 'low'\ntime = 1\n{THROTTLE_SETUP}"),
    ));
    let job_name_prefix = read_job_prefix(&context);
    wait_for_log_matches(&context, SHUTDOWN_SIGNAL_MESSAGE, 2);
    wait_for_log_matches(&context, "worker joined", 4);
    let job_ids = wait_until("two running jobs with a one-hour limit", || {
        let rows = query_jobs(&job_name_prefix, "running", "%i %l");
        let job_ids =
            Vec::from_iter(rows.iter().filter_map(|row| row.strip_suffix(" 1:00:00")).map(String::from));
        (job_ids.len() == 2).then_some(job_ids)
    });
    wait_for_worker_joins(&context, &job_ids, 1);
    context.wait_for_progress("sweep");

    let preempting_job_id = run_shell(
        "sbatch --parsable --partition=high --cpus-per-task=2 --output=/dev/null --wrap='sleep 999'",
    );
    context.wait_for_reason("sweep", "is pending");
    run_shell(&format!("scancel {preempting_job_id}"));
    // A requeued job keeps its id, and joins as a new worker.
    wait_for_worker_joins(&context, &job_ids, 2);
    context.wait_for_progress("sweep");

    run_shell(&format!("scancel --full --signal=KILL {}", job_ids.join(" ")));
    wait_until("the killed jobs to end", || {
        list_job_ids(&job_name_prefix, "running").iter().all(|job_id| !job_ids.contains(job_id)).then_some(())
    });
    context.wait_for_progress("sweep");

    send_signal(context.list_processes("mcctl")[0], Signal::KILL);
    context.wait_for_progress("sweep");
    assert!(
        list_job_ids(&job_name_prefix, "pending,running").len() <= 2,
        "the new coordinator must reuse the existing jobs"
    );
    remove_throttle(&context);
    assert_tables_match_local_run(&context, LONG_WORKLOAD);
    wait_for_job_termination(&job_name_prefix);
}

#[test]
fn coordinator_job_is_replaced_at_its_time_limit() {
    let context = create_context();
    let slurm_toml = format!("coordinator = true\ncoordinator_options = ['--time 1']\n{THROTTLE_SETUP}");
    context.submit_sweep(&format_slurm_sweep_toml(LONG_WORKLOAD, 2, &slurm_toml));
    let (job_name_prefix, login_node_pid) = (read_job_prefix(&context), context.list_processes("mcctl")[0]);
    // Simulate a user who has logged out: until the sweep finishes, use only `logs`, which starts no
    // coordinator.
    wait_for_log_matches(&context, "mode=SlurmJob", 2);
    assert!(!context.list_processes("mcctl").contains(&login_node_pid));
    remove_throttle(&context);
    wait_for_log_matches(&context, "INFO finished", 1);
    assert_eq!(count_log_matches(&context, "worker starting"), 2, "the workers must survive the handover");
    assert_tables_match_local_run(&context, LONG_WORKLOAD);
    wait_for_job_termination(&job_name_prefix);
}

#[test]
fn jobs_that_time_out_during_setup_fail_the_sweep() {
    // The time limit warning arrives during `setup`, and must not kill the job.
    let context = create_context();
    context.submit_sweep(&format_slurm_sweep_toml("grid.seed = [0, 1]", 3, "time = 1\nsetup = 'sleep 999'"));
    let job_name_prefix = read_job_prefix(&context);
    assert!(context.run_failing(1, "wait sweep").contains("raise `cluster.slurm.time`"));
    wait_for_job_termination(&job_name_prefix);
}

#[test]
fn slurm_calls_are_rate_limited_batched_and_never_use_sacct() {
    let mut context = create_context().with_env("MCCTL_SLURM_POLL", "");
    for command in ["sbatch", "squeue", "sacct", "scontrol"] {
        let script =
            format!(r#"echo {command} "$@" >>"$TEST_DIRECTORY/calls"; exec /usr/bin/{command} "$@""#);
        context = context.mock_binary(command, &script);
    }
    let start_time = Instant::now();
    context.submit_sweep(&format_slurm_sweep_toml("train.epochs = 30", 2, ""));
    wait_until("the sweep to finish", || {
        (context.run_json("status sweep")["state"] == "finished").then_some(())
    });
    let call_log = context.read_file("calls");
    let count_calls = |pattern| call_log.matches(pattern).count();
    assert!(count_calls("squeue") as u64 <= 1 + start_time.elapsed().as_secs() / 30, "{call_log}");
    assert_eq!(["--parsable", "sacct", "scontrol"].map(count_calls), [1, 0, 0], "{call_log}");
    assert!(call_log.contains("--array=0-1"));
}

#[test]
fn sbatch_or_squeue_timeout_causes_no_duplicate_submission() {
    let timeout_error_script = "echo 'error: Socket timed out on send/recv operation' >&2; exit 1";
    let sbatch_script = format!(
        r#"/usr/bin/sbatch "$@" >/dev/null
        [[ $* = *--test-only ]] || touch "$TEST_DIRECTORY"/{{outage,squeue-errors}}
        {timeout_error_script}"#
    );
    let squeue_script = format!(
        r#"[[ -e $TEST_DIRECTORY/outage ]] || exec /usr/bin/squeue "$@"
        echo >>"$TEST_DIRECTORY/squeue-errors"
        {timeout_error_script}"#
    );
    let context =
        create_context().mock_binary("sbatch", &sbatch_script).mock_binary("squeue", &squeue_script);
    context.submit_sweep(&format_slurm_sweep_toml(SHORT_WORKLOAD, 1, "options = '--hold'"));
    let job_name_prefix = read_job_prefix(&context);
    context.wait_for_reason("sweep", "timed out");
    wait_until("squeue to fail three times", || {
        (context.read_file("squeue-errors").lines().count() >= 3).then_some(())
    });
    fs::remove_file(context.resolve_path("outage")).unwrap();
    context.wait_for_reason("sweep", "JobHeldUser");
    let job_ids = list_job_ids(&job_name_prefix, "all");
    assert_eq!(job_ids.len(), 1);
    run_shell(&format!("scontrol release {}", job_ids[0]));
    assert_tables_match_local_run(&context, SHORT_WORKLOAD);
}

#[test]
fn cluster_name_from_sbatch_is_passed_to_squeue_and_scancel() {
    let sbatch_script = r#"echo 'Welcome; 3 days to maintenance'; echo "$(/usr/bin/sbatch "$@");remote""#;
    let mut context = create_context().mock_binary("sbatch", sbatch_script);
    for command in ["squeue", "scancel"] {
        // Strip `--clusters`, for which Slurm needs an accounting database.
        let script = format!(
            r#"echo {command} "$@" >>"$TEST_DIRECTORY/calls"
            for argument; do [[ $argument = --clusters=* ]] || arguments+=("$argument"); done
            exec /usr/bin/{command} "${{arguments[@]}}""#
        );
        context = context.mock_binary(command, &script);
    }
    context.submit_sweep(&format_slurm_sweep_toml(SHORT_WORKLOAD, 2, "options = '--hold'"));
    let job_name_prefix = read_job_prefix(&context);
    context.wait_for_reason("sweep", "JobHeldUser");
    send_signal(context.list_processes("mcctl")[0], Signal::KILL);
    context.wait_for_reason("sweep", "JobHeldUser");
    assert_eq!(list_job_ids(&job_name_prefix, "all").len(), 2);
    context.run_ok("cancel sweep");
    wait_for_job_termination(&job_name_prefix);
    let call_log = context.read_file("calls");
    for command in ["squeue", "scancel"] {
        assert!(
            call_log.lines().any(|call| call.starts_with(command) && call.contains("--clusters=remote")),
            "{call_log}"
        );
    }
}

#[test]
fn job_runs_the_planned_script_with_the_expected_environment_and_resources() {
    let context = create_context()
        .with_env("SLURM_JOB_ID", 999_999)
        .with_env("SLURM_CPU_BIND", "mask_cpu:0x1")
        .with_env("SBATCH_PARTITION", "nonexistent");
    let slurm_toml = "partition = 'main'\ngpus = 1\noptions = ['--comment \"a; $(touch x)\"']
        setup = ['env >\"$TEST_DIRECTORY/environment\"', 'export CUDA_VISIBLE_DEVICES=MIG-8d3c,GPU-1f']";
    let format_sweep =
        |workload_toml| format_slurm_sweep_toml(workload_toml, 1, slurm_toml).replace("'cpu'", "'auto'");
    context.write_file("sweep.toml", format_sweep(SHORT_WORKLOAD));
    let planned_script = context.run_json("plan sweep.toml")["launch"].as_str().unwrap().to_owned();
    assert_eq!(context.run_json("doctor sweep.toml")[5]["state"], "ok");
    // A long sweep in the same pool starts the job, and prevents its worker from exiting as idle during the
    // assertions.
    context.write_file("long.toml", format_sweep("name = 'long'\nseed = 1\ntrain.epochs = 100000"));
    let (sweep_id, job_name_prefix) = (context.run_ok("submit long.toml"), read_job_prefix(&context));
    context.run_ok("submit sweep.toml");
    context.wait_for_tables("sweep");

    let environment = context.read_file("environment");
    assert!(
        environment.contains("SLURM_CONF=")
            && environment.contains("CUDA_VISIBLE_DEVICES=")
            && !environment.contains("mask_cpu")
    );
    assert!(count_log_matches(&context, "slots=1 threads=1") > 0);
    assert_eq!(context.read_summary()["devices"][0]["device"], "cpu");
    assert_eq!(context.run_json("workers")[0]["host"], "shared");
    let job_id = &list_job_ids(&job_name_prefix, "running")[0];
    assert_eq!(run_shell(&format!("squeue --noheader --format=%k --jobs={job_id}")), "a; $(touch x)");
    let submitted_script = run_shell(&format!("scontrol write batch_script {job_id} -"));
    assert!(
        planned_script.replace("SWEEP_ID", sweep_id.trim()).contains(&submitted_script),
        "{planned_script}\n{submitted_script}"
    );
    assert!(!submitted_script.contains(&context.read_ticket().secret));
    context.run_ok("shutdown");
    wait_for_job_termination(&job_name_prefix);
}

#[test]
fn configuration_errors_are_reported_early_with_their_cause() {
    // After the first job fails, Slurm rejects two submissions that exclude its node, and the sweep fails.
    // `status` must show the cause before then, so the second of those submissions blocks until the test has
    // observed it.
    let sbatch_script = r#"
        if [[ $* = *--exclude=* ]] && ! mkdir "$TEST_DIRECTORY/rejected-once" 2>/dev/null; then
            until [[ -e $TEST_DIRECTORY/cause-seen || ! -e $TEST_DIRECTORY ]]; do sleep 0.1; done
        fi
        exec /usr/bin/sbatch "$@""#;
    let context = create_context().mock_binary("sbatch", sbatch_script);
    context.write_file("sweep.toml", "data.source = 'gratings'");
    assert!(context.run_failing(2, "submit sweep.toml").contains("may be a login node"));
    context.write_file("sweep.toml", format_slurm_sweep_toml(SHORT_WORKLOAD, 1, "partition = 'gpus'"));
    assert!(context.run_failing(2, "submit sweep.toml").contains("invalid partition"));
    context.submit_sweep(&format_slurm_sweep_toml(SHORT_WORKLOAD, 1, "setup = 'modul load cuda'"));
    context.wait_for_reason("sweep", "modul: command not found");
    context.write_file("cause-seen", "");
    let error_message = context.run_failing(1, "wait sweep");
    assert!(
        error_message.contains("workers failed to start")
            && error_message.contains("modul: command not found"),
        "{error_message}"
    );
}

#[test]
fn full_disk_pauses_the_sweep_without_failing_tasks() {
    let disk_directory = std::env::var("MCCTL_TEST_SMALL_DISK").unwrap();
    let (context, workload_toml) =
        (configure_context(TestContext::new_in(disk_directory.as_ref())), "train.epochs = 150");
    context.submit_sweep(&format_slurm_sweep_toml(workload_toml, 1, THROTTLE_SETUP));
    context.wait_for_tasks("sweep", 5);
    // Fill the disk repeatedly, because the coordinator removes an old checkpoint for each one that it
    // commits.
    wait_until("a storage error", || {
        run_shell(&format!("! cat /dev/zero >>{disk_directory}/filler"));
        context.run_json("status sweep")["waiting"].as_str()?.contains("No space left").then_some(())
    });
    // Longer than three failed attempts and their backoffs would take.
    std::thread::sleep(Duration::from_secs(10));
    let status = context.run_json("status sweep");
    assert_eq!((&status["state"], &status["tasks_failed"]), (&"running".into(), &0.into()));
    fs::remove_file(format!("{disk_directory}/filler")).unwrap();
    remove_throttle(&context);
    assert_tables_match_local_run(&context, workload_toml);
}
