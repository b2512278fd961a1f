//! The dashboard, metrics, `logs --follow`, `gc` and `doctor`.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Command, Stdio};

use mcctl_spec::Digest;
use mcctl_system_tests::{TINY_SWEEP, TestContext, get_binary_path, wait_until};

const LONG_RUNNING_KEYS: &str = "train.epochs = 100000\ngrid.train.l2 = [0.25, 0.5]\nvariability = { epochs = 1, stimuli = 2, trials = 30 }";

#[test]
fn the_dashboard_shows_folds_curves_statistics_and_workers() {
    let context = TestContext::default();
    context.wait_for_tasks(&context.submit_sweep(&format!("{TINY_SWEEP}{LONG_RUNNING_KEYS}")), 20);
    let mut terminal_command = Command::new("script");
    terminal_command
        .args([
            "--quiet",
            "--flush",
            "--return",
            "--command",
            "stty rows 40 cols 140; \"$MCCTL\" status --watch",
        ])
        .arg(context.resolve_path("screen"));
    terminal_command
        .env("MCCTL", get_binary_path("mcctl"))
        .env("MCCTL_HOME", context.resolve_path("home"))
        .env("SHELL", "/bin/sh");
    let mut terminal_process = terminal_command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    for expected_text in ["train.l2=0.5", "/100000", "Training", "noise_corr", "local-1-", "tasks/min"] {
        wait_until(expected_text, || {
            String::from_utf8_lossy(&std::fs::read(context.resolve_path("screen")).ok()?)
                .contains(expected_text)
                .then_some(())
        });
    }
    terminal_process.stdin.as_mut().unwrap().write_all(b"jq").unwrap();
    wait_until("the dashboard to exit", || terminal_process.try_wait().unwrap());
    assert!(terminal_process.wait().unwrap().success());
    assert_eq!(context.run_json("status sweep")["state"], "running");
}

#[test]
fn metrics_are_served_and_logs_are_followed() {
    let context = TestContext::default();
    assert!(context.run_ok("metrics").contains("\nmcctl_up 0\n"));
    let mut logs_process =
        context.create_command("mcctl").args(["logs", "--follow"]).stdout(Stdio::piped()).spawn().unwrap();
    let sweep_id = context.submit_sweep(&format!("{TINY_SWEEP}{LONG_RUNNING_KEYS}"));
    assert!(
        BufReader::new(logs_process.stdout.take().unwrap())
            .lines()
            .any(|line| line.unwrap().contains("epoch 2 training"))
    );
    assert!(logs_process.wait().unwrap().success(), "`logs --follow` must exit when its stdout is closed");

    let mut server_process = context
        .create_command("mcctl")
        .args(["metrics", "--listen", "127.0.0.1:0"])
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let startup_line = BufReader::new(server_process.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    let (mut connection, mut response) =
        (std::net::TcpStream::connect(startup_line.split('/').nth(2).unwrap()).unwrap(), String::new());
    connection.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    connection.read_to_string(&mut response).unwrap();
    server_process.kill().and_then(|()| server_process.wait()).unwrap();
    assert!(
        response.contains("\nmcctl_up 1\n")
            && response.contains(&format!("mcctl_tasks{{sweep=\"{sweep_id}\"}} 400004\n")),
        "{response}"
    );
}

#[test]
fn gc_removes_only_unreachable_blobs() {
    let (context, analysis_toml) =
        (TestContext::default(), "variability = { epochs = [1, 2], stimuli = 2, trials = 30 }");
    let expected_tables =
        context.run_sweep(&format!("{TINY_SWEEP}name = 'kept'\ntrain.epochs = 2\n{analysis_toml}"));
    context.run_sweep(&format!("{TINY_SWEEP}name = 'dropped'\ntrain.epochs = 2\ngrid.seed = [0, 1]"));
    context.write_file(&format!("home/blobs/{}", Digest::hash_bytes(b"orphan")), "orphan");
    let count_blobs = || std::fs::read_dir(context.resolve_path("home/blobs")).unwrap().count();
    let initial_blob_count = count_blobs();
    assert_eq!(context.run_json("gc --dry-run")["bytes"], "orphan".len());
    assert_eq!(
        (&context.run_json("gc --forget dropped --dry-run")["files"], count_blobs()),
        (&(1 + 1 + 2 * 2).into(), initial_blob_count)
    );
    context.run_ok("gc --forget dropped");
    assert_eq!((count_blobs(), context.run("status dropped").exit_code), (initial_blob_count - 6, 2));
    assert_eq!(context.wait_for_tables("kept"), expected_tables);

    let sweep_id = context.submit_sweep(&format!("{TINY_SWEEP}train.epochs = 40\n{analysis_toml}"));
    assert_eq!(context.run_json("status sweep")["tasks_reused"], 8);
    assert!(context.run_failing(1, &format!("gc --forget {sweep_id}")).contains("cancel it first"));
    wait_until("the sweep to finish", || {
        (context.run_json("gc").is_object() && context.run_json("status sweep")["state"] == "finished")
            .then_some(())
    });
    assert!(!context.run_ok("logs -n 1000").contains("retraining its network"));
}

#[test]
fn doctor_reports_cause_and_fix() {
    let context =
        TestContext::default().with_env("CUDA_VISIBLE_DEVICES", "").with_env("PATH", "/nonexistent");
    assert!(context.run_json("doctor").as_array().unwrap().iter().all(|check| check["state"] != "failed"));
    for (cluster_toml, expected_message) in [
        ("kind = 'slurm'", "`sbatch` is not on PATH; run mcctl on a login node"),
        ("device = 'cuda'", "NVIDIA driver"),
    ] {
        context.write_file("sweep.toml", format!("[cluster]\n{cluster_toml}"));
        let output = context.run("doctor sweep.toml");
        assert!(output.exit_code == 1 && output.stdout.contains(expected_message), "{output:?}");
    }
}
