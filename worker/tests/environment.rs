//! Tests how the worker binary validates its environment variables.

use std::process::Command;

#[test]
fn invalid_simulated_gpu_count_is_an_error() {
    let (gpu_count_text, expected_message) = match cfg!(feature = "testing") {
        true => ("0", "MCCTL_SIMULATED_CARDS is \"0\"; expected an integer from 1 to 255"),
        false => ("1", "was built without the `testing` feature"),
    };
    let compute_json = serde_json::to_string(&mcctl_spec::settings::Compute::default()).unwrap();
    let mut worker_command = Command::new(env!("CARGO_BIN_EXE_mcctl-worker"));
    let output = worker_command
        .args(["probe", &compute_json])
        .env("MCCTL_SIMULATED_CARDS", gpu_count_text)
        .output()
        .unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{stderr}");
    assert!(stderr.contains(expected_message), "{stderr}");
}
