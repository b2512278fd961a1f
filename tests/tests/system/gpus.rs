//! GPU workers, tested with simulated GPUs and a mock CUDA driver.

use mcctl_system_tests::{ALL_ANALYSES, TINY_SWEEP, TestContext, wait_until};
use serde_json::json;

#[test]
fn each_gpu_has_a_worker_and_tables_are_independent_of_gpu_count() {
    let sweep_toml = format!("{TINY_SWEEP}{ALL_ANALYSES}train.epochs = 2\ngrid.seed = [0, 1, 2]\n");
    let [one_gpu_context, two_gpu_context] =
        [1, 2].map(|gpu_count| TestContext::default().with_env("MCCTL_SIMULATED_CARDS", gpu_count));
    assert_eq!(one_gpu_context.run_sweep(&sweep_toml), two_gpu_context.run_sweep(&sweep_toml));

    let workers = two_gpu_context.run_json("workers");
    assert_eq!([&workers[0]["pid"], &workers[0]["name"]], [&workers[1]["pid"], &workers[1]["name"]]);
    assert_ne!(workers[0]["model"], workers[1]["model"]);
    for worker in workers.as_array().unwrap() {
        assert!(worker["tasks_done"].as_u64() > Some(0), "{worker}");
        assert_eq!(worker["card"]["fast_paths"], json!(["masks", "epilogue", "norm", "adam", "graphs"]));
        assert_eq!(
            (&worker["card"]["pack"], &worker["card"]["memory_bytes"]),
            (&json!(4), &json!(4u64 << 30))
        );
    }
    assert!(two_gpu_context.run_ok("workers").contains("0 B of 4.00 GiB, 0% busy"));
    wait_until("the process to exit after its last worker", || {
        two_gpu_context.list_processes("mcctl-worker").is_empty().then_some(())
    });
}

#[test]
fn local_workers_use_one_gpu_each_and_fast_paths_can_be_disabled() {
    let context =
        TestContext::default().with_env("MCCTL_SIMULATED_CARDS", 3).with_env("MCCTL_PLAIN", "graphs, Masks");
    context.write_file("sweep.toml", format!("{TINY_SWEEP}train.epochs = 100000\ncluster.workers = 2"));
    context.run_ok("submit sweep.toml");
    let workers = wait_until("one task on each of two workers", || {
        let workers = context.run_json("workers").as_array()?.clone();
        (workers.len() == 2 && workers.iter().all(|worker| worker["tasks"].as_array().unwrap().len() == 1))
            .then_some(workers)
    });
    assert_eq!([&workers[0]["model"], &workers[1]["model"]], ["simulated GPU 0", "simulated GPU 1"]);
    assert_eq!(workers[0]["card"]["fast_paths"], json!(["epilogue", "norm", "adam"]));
}

#[test]
fn doctor_reports_unsupported_gpu_or_driver() {
    for (gpu_name, compute_capability_major, cuda_version, expected_message) in [
        ("Tesla V100", 7, 13000, "the Tesla V100 has compute capability 7.0, and torch 2.11 needs 7.5"),
        ("NVIDIA A100", 8, 12040, "the NVIDIA A100's driver is for CUDA 12.4, and torch 2.11 needs 13.0"),
    ] {
        let context = TestContext::default();
        let driver_source = format!(
            "int cuInit(unsigned flags) {{ return 0; }}
            int cuDeviceGetCount(int *count) {{ *count = 1; return 0; }}
            int cuDeviceGet(int *device, int ordinal) {{ *device = 0; return 0; }}
            int cuDriverGetVersion(int *version) {{ *version = {cuda_version}; return 0; }}
            int cuDeviceGetName(char *name, int length, int device) {{ __builtin_strcpy(name, \"{gpu_name}\"); return 0; }}
            int cuDeviceGetAttribute(int *value, int attribute, int device) {{ *value = attribute == 75 ? {compute_capability_major} : 0; return 0; }}"
        );
        context.write_file("driver/cuda.c", driver_source);
        let mut compiler_command = std::process::Command::new("cc");
        compiler_command
            .args(["-shared", "-fPIC", "cuda.c", "-o", "libcuda.so.1"])
            .current_dir(context.resolve_path("driver"));
        assert!(compiler_command.status().unwrap().success());
        std::os::unix::fs::symlink("libcuda.so.1", context.resolve_path("driver/libcuda.so")).unwrap();
        let library_path = context.resolve_path("driver").display().to_string();
        let context = context.with_env("LD_LIBRARY_PATH", library_path);
        let checks_json = context.run_ok("doctor --json");
        assert!(checks_json.contains(expected_message), "{checks_json}");
        context.write_file("sweep.toml", format!("{TINY_SWEEP}cluster.device = 'cuda'"));
        assert!(context.run_failing(2, "submit sweep.toml").contains(expected_message));
    }
}
