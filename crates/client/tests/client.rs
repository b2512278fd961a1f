//! Tests of the client operations that need no coordinator or worker.

use std::fs;
use std::io::Write;
use std::path::Path;

use mcctl_client::{
    Client, ClientOptions, Error, LogOptions, SelectionError, ShutdownOutcome, find_matching_points,
    read_sweep_file,
};
use mcctl_spec::{SweepFile, TaskKind};
use tempfile::TempDir;

const SWEEP_TOML: &str = r#"
[data]
source = "gratings"
folds = 2
limit = 200
[model]
channels = [[4, 4]]
[train]
epochs = 3
[grid]
"train.l2" = [0.001, 0.01]
"#;

fn create_client() -> (TempDir, Client) {
    let directory = tempfile::tempdir().unwrap();
    let options = ClientOptions { home_directory: Some(directory.path().join("home")), ticket_path: None };
    (directory, Client::new(&options).unwrap())
}

fn parse_sweep(sweep_toml: &str) -> SweepFile {
    SweepFile::parse(Path::new("sweep.toml"), sweep_toml).unwrap()
}

#[tokio::test]
async fn estimate_counts_tasks_without_creating_the_home() {
    let (_directory, client) = create_client();
    let estimate = client.estimate_sweep(&parse_sweep(SWEEP_TOML)).await.unwrap();
    assert_eq!((estimate.task_count, estimate.completed_task_count), (2 * 2 * 3, 0));
    assert_eq!(estimate.peak_memory.task_kind, Some(TaskKind::Training));
    assert!(!client.store().root().exists());
}

#[tokio::test]
async fn model_filters_compare_numbers_by_value() {
    let (_directory, client) = create_client();
    let plan = client.estimate_sweep(&parse_sweep(SWEEP_TOML)).await.unwrap().plan;
    assert_eq!(find_matching_points(&plan, &[]), Ok(vec![0, 1]));
    assert_eq!(find_matching_points(&plan, &["train.l2=1e-2".into()]), Ok(vec![1]));
    let model_names = vec!["train.l2=0.001".into(), "train.l2=0.01".into()];
    assert_eq!(
        find_matching_points(&plan, &["train.l2=1".into()]),
        Err(SelectionError::NoModel { model_names })
    );
}

#[tokio::test]
async fn invalid_input_returns_typed_errors() {
    let (directory, client) = create_client();
    let missing_path = directory.path().join("missing.toml");
    let error = read_sweep_file(&missing_path).err().unwrap();
    assert!(
        error.is_invalid_input()
            && matches!(error, Error::SweepFileNotFound { path } if path == missing_path)
    );

    let error = client.get_status("absent").await.unwrap_err();
    assert!(error.is_invalid_input());
    assert!(matches!(error, Error::UnknownSweep { id_or_name, .. } if id_or_name == "absent"));

    let error = client.estimate_sweep(&parse_sweep("[data]\nsource = \"missing\"")).await.unwrap_err();
    assert!(matches!(error, Error::Config(config_error) if config_error.problem.contains("`data.source`")));
}

#[tokio::test]
async fn empty_home_has_no_sweeps_or_coordinator() {
    let (_directory, client) = create_client();
    assert!(client.list_statuses().await.unwrap().is_empty());
    assert!(client.get_coordinator_snapshot().await.unwrap().is_none());
    assert_eq!(client.shut_down_coordinator().await.unwrap(), ShutdownOutcome::NotRunning);
}

#[tokio::test]
async fn log_reader_merges_by_timestamp_and_returns_each_complete_line_once() {
    let (_directory, client) = create_client();
    client.store().create_directories().unwrap();
    let worker_log_path = client.store().get_log_path("worker");
    fs::write(client.store().get_log_path("coordinator"), "2030-01-01T00:00:02Z second\ndetail\n").unwrap();
    fs::write(&worker_log_path, "2030-01-01T00:00:01Z first\n2030-01-01T00:00:03Z thi").unwrap();
    let mut reader = client.open_logs(&LogOptions::default()).await.unwrap();
    let mut read_entry_texts =
        async || Vec::from_iter(reader.read_new_entries().await.unwrap().into_iter().map(|entry| entry.text));
    assert_eq!(
        read_entry_texts().await,
        ["2030-01-01T00:00:01Z first", "2030-01-01T00:00:02Z second\n  detail"]
    );
    fs::File::options().append(true).open(worker_log_path).unwrap().write_all(b"rd\n").unwrap();
    assert_eq!(read_entry_texts().await, ["2030-01-01T00:00:03Z third"]);
}
