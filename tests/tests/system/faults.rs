//! Fault injection: after any crash or corruption, a sweep produces identical tables or reports the cause.

use std::collections::BTreeMap;
use std::fs;
use std::sync::LazyLock;

use mcctl_spec::random::RngKey;
use mcctl_system_tests::{TINY_SWEEP, TestContext, is_running, send_signal, wait_until};
use rustix::process::Signal;

/// Returns the TOML of a sweep that runs long enough to inject a fault before it finishes.
fn format_sweep_toml() -> String {
    format!(
        "{TINY_SWEEP}cluster.workers = 2\ntrain.epochs = 100\nvariability = {{ epochs = [0, 5, 100], stimuli = 3, trials = 40 }}"
    )
}

static EXPECTED_TABLES: LazyLock<BTreeMap<String, String>> =
    LazyLock::new(|| TestContext::default().run_sweep(&format_sweep_toml()));

fn start_sweep() -> TestContext {
    let context = TestContext::default();
    context.wait_for_tasks(&context.submit_sweep(&format_sweep_toml()), 20);
    context
}

#[test]
fn task_of_killed_worker_is_retried() {
    let context = start_sweep();
    context.kill_processes("mcctl-worker");
    assert_eq!(context.wait_for_tables("sweep"), *EXPECTED_TABLES);
}

#[test]
fn killed_nats_server_is_restarted() {
    let context = start_sweep();
    context.kill_processes("nats-server");
    assert_eq!(context.wait_for_tables("sweep"), *EXPECTED_TABLES);
}

#[test]
fn workers_reconnect_after_coordinator_restart() {
    let context = start_sweep();
    let worker_pids = context.list_processes("mcctl-worker");
    context.kill_processes("mcctl");
    assert_eq!(context.wait_for_tables("sweep"), *EXPECTED_TABLES);
    let connected_workers = context.run_json("workers");
    assert!(
        worker_pids.iter().all(|&pid| connected_workers
            .as_array()
            .unwrap()
            .iter()
            .any(|worker| worker["pid"] == pid)),
        "{connected_workers}"
    );
}

#[test]
fn lease_of_suspended_worker_expires_and_tables_are_identical() {
    let context = start_sweep();
    let suspended_pid = context.wait_for_busy_worker();
    send_signal(suspended_pid, Signal::STOP);
    wait_until("the suspended worker's lease to expire", || {
        context
            .run_json("workers")
            .as_array()?
            .iter()
            .all(|worker| worker["pid"] != suspended_pid)
            .then_some(())
    });
    send_signal(suspended_pid, Signal::CONT);
    assert_eq!(context.wait_for_tables("sweep"), *EXPECTED_TABLES);
}

#[test]
fn suspended_coordinator_is_replaced_and_exits_when_resumed() {
    let context = start_sweep();
    let suspended_pid = context.list_processes("mcctl")[0];
    send_signal(suspended_pid, Signal::STOP);
    context.wait_for_tasks("sweep", 1);
    send_signal(suspended_pid, Signal::CONT);
    wait_until("the replaced coordinator to exit", || (!is_running(suspended_pid)).then_some(()));
    assert_eq!(context.wait_for_tables("sweep"), *EXPECTED_TABLES);
}

#[test]
fn worker_drains_on_sigterm_and_sigusr1() {
    let context = start_sweep();
    for signal in [Signal::TERM, Signal::USR1] {
        let worker_pid = context.wait_for_busy_worker();
        send_signal(worker_pid, signal);
        wait_until("the worker to exit", || (!is_running(worker_pid)).then_some(()));
    }
    assert_eq!(context.wait_for_tables("sweep"), *EXPECTED_TABLES);
    let log = context.run_ok("logs -n 10000");
    assert_eq!(
        (log.matches("received a shutdown signal").count(), log.matches("computed in").count()),
        (2, 206),
        "each signal is logged, and no task is computed twice"
    );
}

#[test]
fn tables_are_identical_after_fifty_random_kills() {
    let long_sweep_toml = format_sweep_toml().replace("100", "400");
    let context = TestContext::default();
    let sweep_id = context.submit_sweep(&long_sweep_toml);
    for kill_index in 0..50 {
        let (key, status) = (RngKey(50).fold_in(kill_index), context.run_json(&format!("status {sweep_id}")));
        assert_eq!(status["state"], "running", "the sweep ended after {kill_index} kills");
        if key.random_u64(0) % 2 == 0 {
            context.wait_for_tasks(&sweep_id, status["tasks_done"].as_u64().unwrap() + 1);
        }
        let binary_name =
            ["mcctl", "mcctl-worker", "mcctl-worker", "nats-server"][key.random_u64(1) as usize % 4];
        send_signal(
            wait_until(binary_name, || {
                context.list_processes(binary_name).pop().or_else(|| context.run_json("status").as_u64())
            }),
            Signal::KILL,
        );
    }
    assert_eq!(context.wait_for_tables(&sweep_id), TestContext::default().run_sweep(&long_sweep_toml));
}

#[test]
fn corrupt_checkpoints_and_records_are_recomputed() {
    let context = start_sweep();
    context.run_ok("shutdown");
    let corrupt_file = |path: std::path::PathBuf| {
        let mut bytes = fs::read(&path).unwrap();
        let middle_offset = bytes.len() / 2;
        bytes[middle_offset] ^= 1;
        fs::write(path, &bytes[..bytes.len() - 3]).unwrap();
    };
    let blob_paths =
        fs::read_dir(context.resolve_path("home/blobs")).unwrap().map(|entry| entry.unwrap().path());
    let checkpoint_paths = Vec::from_iter(
        blob_paths.filter(|path| String::from_utf8_lossy(&fs::read(path).unwrap()).contains("first_moment")),
    );
    checkpoint_paths.into_iter().for_each(corrupt_file);
    let completed_task_count = context.run_json("status sweep")["tasks_done"].as_u64().unwrap();
    wait_until("the corruption to be detected", || {
        context.run_ok("logs -n 10000").contains("retraining its network").then_some(())
    });
    context.wait_for_tasks("sweep", completed_task_count + 20);
    context.run_ok("shutdown");
    corrupt_file(context.resolve_path("home/journal/2"));
    assert_eq!(context.wait_for_tables("sweep"), *EXPECTED_TABLES);
}

#[test]
fn corrupt_dataset_fails_the_sweep_and_resubmitting_repairs_it() {
    let context = start_sweep();
    context.run_ok("shutdown");
    let blob_entries = fs::read_dir(context.resolve_path("home/blobs")).unwrap().map(Result::unwrap);
    fs::write(blob_entries.max_by_key(|blob| blob.metadata().unwrap().len()).unwrap().path(), "corrupt")
        .unwrap();
    assert!(context.run_failing(1, "wait sweep").contains("missing or corrupt; submit the sweep again"));
    assert_eq!(context.run_sweep(&format_sweep_toml()), *EXPECTED_TABLES);
}

#[test]
fn concurrent_commands_start_one_coordinator() {
    let context = TestContext::default();
    context.write_file("sweep.toml", format!("{TINY_SWEEP}train.epochs = 1"));
    let sweep_ids = std::thread::scope(|scope| {
        [(); 6]
            .map(|()| scope.spawn(|| context.run_ok("submit sweep.toml")))
            .map(|handle| handle.join().unwrap())
    });
    sweep_ids.iter().for_each(|sweep_id| _ = context.run_ok(&format!("wait {}", sweep_id.trim())));
    assert_eq!(context.run_ok("logs").matches("coordinator starting").count(), 1);
    assert_eq!(context.run_ok("logs").matches("computed in").count(), 2);
}

#[test]
fn sweep_resumes_without_workers_when_the_store_is_writable_again() {
    let context = start_sweep();
    fs::rename(context.resolve_path("home/blobs"), context.resolve_path("moved-blobs")).unwrap();
    context.wait_for_reason("sweep", "results cannot be committed");
    context.kill_processes("mcctl-worker");
    fs::rename(context.resolve_path("moved-blobs"), context.resolve_path("home/blobs")).unwrap();
    assert_eq!(context.wait_for_tables("sweep"), *EXPECTED_TABLES);
}

#[test]
fn corrupt_weights_detected_by_export_are_retrained() {
    let (context, sweep_toml) = (
        TestContext::default(),
        format!("{TINY_SWEEP}train.epochs = 2\nvariability = {{ epochs = 1, stimuli = 1, trials = 5 }}"),
    );
    context.run_sweep(&sweep_toml);
    context.run_ok("export sweep --out out --trials");
    assert!(
        context.read_file("out/model.json").contains("\"epoch\": 1"),
        "trials must be exported from a measured epoch"
    );
    let digest =
        mcctl_spec::Digest::hash_bytes(&fs::read(context.resolve_path("out/weights.safetensors")).unwrap());
    context.write_file(&format!("home/blobs/{digest}"), "corrupt");
    assert!(context.run_failing(1, "export sweep --out out --epoch 1").contains("submit the sweep again"));
    context.run_sweep(&sweep_toml);
    context.run_ok("export sweep --out out --epoch 1");
}
