//! Corruption of the journal or a blob is reported, causes no further data loss, and can be repaired.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::ops::Range;
use std::path::Path;
use std::process::Command;

use mcctl_spec::random::RngKey;
use mcctl_spec::{Digest, TaskOutput, codec};
use mcctl_store::{JournalIndex, Record, Store};
use mcctl_system_tests::{TINY_SWEEP, TestContext, get_binary_path};
use serde_json::Value;

const FRAME_HEADER_BYTES: usize = 16;
const JOURNAL_PATH: &str = "home/journal/1";

fn format_sweep_toml() -> String {
    format!("{TINY_SWEEP}train.epochs = 3\nvariability = {{ epochs = [1, 3], stimuli = 2, trials = 20 }}\n")
}

/// Returns the context and the sweep's tables. The coordinator is left running.
fn run_small_sweep() -> (TestContext, BTreeMap<String, String>) {
    let context = TestContext::default();
    let tables = context.run_sweep(&format_sweep_toml());
    (context, tables)
}

fn list_journal_frames(context: &TestContext) -> Vec<(Range<usize>, Record)> {
    let (journal_bytes, mut start_offset, mut frames) =
        (fs::read(context.resolve_path(JOURNAL_PATH)).unwrap(), 0, Vec::new());
    while start_offset < journal_bytes.len() {
        let payload_length =
            u32::from_le_bytes(journal_bytes[start_offset + 4..start_offset + 8].try_into().unwrap())
                as usize;
        let end_offset = start_offset + FRAME_HEADER_BYTES + payload_length;
        frames.push((
            start_offset..end_offset,
            codec::decode(&journal_bytes[start_offset + FRAME_HEADER_BYTES..end_offset]).unwrap(),
        ));
        start_offset = end_offset;
    }
    frames
}

fn flip_bit(path: &Path, range: Range<usize>, key: RngKey) {
    let mut bytes = fs::read(path).unwrap();
    bytes[range.start + key.random_u64(0) as usize % range.len()] ^= 1 << (key.random_u64(1) % 8);
    fs::write(path, bytes).unwrap();
}

fn corrupt_record(context: &TestContext, is_target: impl Fn(&Record) -> bool) {
    let (range, _) = list_journal_frames(context).into_iter().find(|(_, record)| is_target(record)).unwrap();
    flip_bit(&context.resolve_path(JOURNAL_PATH), range, RngKey(1));
}

fn corrupt_blob(context: &TestContext, digest: Digest) {
    flip_bit(&context.resolve_path(&format!("home/blobs/{digest}")), 20..40, RngKey(2));
}

fn get_task_output(record: &Record) -> Option<TaskOutput> {
    let Record::Result(result) = record else { return None };
    Some(result.output)
}

fn is_checkpoint(record: &Record) -> bool {
    matches!(get_task_output(record), Some(TaskOutput::Checkpoint(_)))
}

fn is_measurement(record: &Record) -> bool {
    matches!(get_task_output(record), Some(TaskOutput::Measured { .. }))
}

/// Returns the digest of the array or weight blob of the last result that matches `is_target`.
fn find_last_blob_digest(context: &TestContext, is_target: fn(&Record) -> bool) -> Digest {
    let (_, record) =
        list_journal_frames(context).into_iter().rfind(|(_, record)| is_target(record)).unwrap();
    get_task_output(&record).unwrap().list_blob_digests()[0]
}

/// Returns the file names in the blob directory, including quarantined blobs without their suffix.
fn list_blob_names(context: &TestContext) -> BTreeSet<String> {
    let file_names =
        fs::read_dir(context.resolve_path("home/blobs")).unwrap().map(|entry| entry.unwrap().file_name());
    file_names.map(|name| name.to_str().unwrap().trim_end_matches(".damaged").to_owned()).collect()
}

/// Returns the detail of `doctor`'s results check if it fails. Runs `mcctl` from a directory with no worker,
/// because probing one is slow.
fn find_corruption(context: &TestContext) -> Option<String> {
    let directory = tempfile::tempdir_in(get_binary_path("mcctl").parent().unwrap()).unwrap();
    let isolated_binary = directory.path().join("mcctl");
    fs::hard_link(get_binary_path("mcctl"), &isolated_binary).unwrap();
    let output = Command::new(isolated_binary)
        .args(["doctor", "--json"])
        .env("MCCTL_HOME", context.resolve_path("home"))
        .output();
    let checks: Vec<Value> = serde_json::from_slice(&output.unwrap().stdout).unwrap();
    let results_check = checks.iter().find(|check| check["check"] == "results").unwrap();
    (results_check["state"] != "ok").then(|| results_check["detail"].to_string())
}

#[track_caller]
fn assert_home_is_intact(context: &TestContext, expected_tables: &BTreeMap<String, String>) {
    let status_output = context.run("status");
    assert!(
        ["damaged", "corrupt"].iter().all(|word| !format!("{status_output:?}").contains(word)),
        "{status_output:?}"
    );
    context.run_ok("gc");
    assert_eq!(find_corruption(context), None);
    for sweep in context.run_json("status").as_array().unwrap() {
        assert_eq!(context.wait_for_tables(sweep["id"].as_str().unwrap()), *expected_tables);
    }
}

#[test]
fn bit_flip_in_any_record_or_blob_produces_identical_tables_or_an_error() {
    let (context, expected_tables) = run_small_sweep();
    context.run_ok("shutdown");
    let blob_names = list_blob_names(&context);
    let paths = blob_names
        .iter()
        .map(|name| context.resolve_path(&format!("home/blobs/{name}")))
        .chain([context.resolve_path(JOURNAL_PATH)]);
    let original_files = BTreeMap::from_iter(paths.map(|path| (path.clone(), fs::read(path).unwrap())));
    let mut targets = Vec::from_iter(
        list_journal_frames(&context)
            .into_iter()
            .map(|(range, _)| (context.resolve_path(JOURNAL_PATH), range)),
    );
    let blob_files = original_files.iter().filter(|(path, _)| **path != context.resolve_path(JOURNAL_PATH));
    targets.extend(blob_files.map(|(path, bytes)| (path.clone(), 0..bytes.len())));
    assert_eq!(targets.len(), 12 + 12, "ten results between two records, and twelve blobs");

    let mut error_count = 0;
    for (index, (path, range)) in targets.into_iter().enumerate() {
        let target_description = format!("{range:?} of {}", path.display());
        flip_bit(&path, range, RngKey(14).fold_in(index));
        let report_output = context.run("report sweep --out report");
        assert!(
            report_output.exit_code == 0
                || report_output.exit_code == 1 && report_output.stderr.contains("corrupt"),
            "{target_description}: {report_output:?}"
        );
        assert!(context.read_tables() == expected_tables, "{target_description}");
        error_count += report_output.exit_code;
        assert!(
            find_corruption(&context).is_some_and(|detail| detail.contains("corrupt")),
            "{target_description}"
        );
        context.run("gc");
        assert_eq!(list_blob_names(&context), blob_names, "{target_description}");
        original_files.iter().for_each(|(path, bytes)| fs::write(path, bytes).unwrap());
    }
    assert_eq!(error_count, 10 + 1 + 2, "each result, the plan, and the last epoch's arrays");
}

#[test]
fn lost_result_is_reported_blocks_gc_and_is_recomputed() {
    type CorruptionInjector = fn(&TestContext);
    let cases: [(CorruptionInjector, &str, bool); 5] = [
        (|context| corrupt_record(context, is_measurement), "retry sweep", true),
        (|context| corrupt_record(context, is_checkpoint), "submit sweep.toml", true),
        (|context| corrupt_record(context, is_checkpoint), "retry sweep", false),
        (
            |context| corrupt_record(context, |record| matches!(record, Record::Submitted(_))),
            "retry sweep",
            false,
        ),
        (
            |context| {
                let array_blob = find_last_blob_digest(context, is_measurement);
                fs::remove_file(context.resolve_path(&format!("home/blobs/{array_blob}"))).unwrap();
            },
            "submit sweep.toml",
            false,
        ),
    ];
    for (corrupt_store, repair_command, keeps_coordinator) in cases {
        let (context, expected_tables) = run_small_sweep();
        let sweep_id = context.run_json("status sweep")["id"].clone();
        if !keeps_coordinator {
            context.run_ok("shutdown");
        }
        corrupt_store(&context);
        let (status, blob_names) = (context.run_json("status sweep"), list_blob_names(&context));
        assert_eq!((&status["id"], status["state"].as_str()), (&sweep_id, Some("damaged")));
        assert!(
            context.run_ok("status").contains("mcctl retry")
                && context.run_failing(1, "wait sweep").contains("damaged")
        );
        assert!(
            context.run_failing(1, "gc").contains("no file is removed")
                && list_blob_names(&context) == blob_names
        );
        context.run_ok(repair_command);
        context.run_ok("wait sweep");
        assert_home_is_intact(&context, &expected_tables);
    }
}

#[test]
fn rerunning_a_sweep_repairs_undetected_corruption() {
    let (context, expected_tables) = run_small_sweep();
    let store = Store::open(&context.resolve_path("home")).unwrap();
    let plan_digest = JournalIndex::read(&store).unwrap().sweeps()[0].submission.plan_digest;
    let data_digest = store.read_plan(plan_digest).unwrap().data.digest;
    for blob_digest in [
        plan_digest,
        data_digest,
        find_last_blob_digest(&context, is_measurement),
        find_last_blob_digest(&context, is_checkpoint),
    ] {
        corrupt_blob(&context, blob_digest);
        assert_eq!(context.run_sweep(&format_sweep_toml()), expected_tables);
        assert_eq!(find_corruption(&context), None);
    }
    assert_home_is_intact(&context, &expected_tables);
}

#[test]
fn unpack_repairs_a_sweep_and_corrupt_sweep_overwrites_no_pack() {
    let (context, expected_tables) = run_small_sweep();
    context.run_ok("pack sweep --out study.mcctl");
    context.run_ok("shutdown");
    let pack_bytes = fs::read(context.resolve_path("study.mcctl")).unwrap();
    corrupt_blob(&context, find_last_blob_digest(&context, is_measurement));
    assert!(context.run_failing(1, "pack sweep --out study.mcctl").contains("corrupt"));
    assert_eq!(fs::read(context.resolve_path("study.mcctl")).unwrap(), pack_bytes);
    corrupt_record(&context, is_checkpoint);
    let export_outputs = [0, 1].map(|fold| context.run(&format!("export sweep --out out --fold {fold}")));
    assert!(
        export_outputs.iter().any(|output| output.exit_code == 1 && output.stderr.contains("corrupt")),
        "{export_outputs:?}"
    );
    corrupt_blob(
        &context,
        JournalIndex::read(&Store::open(&context.resolve_path("home")).unwrap()).unwrap().sweeps()[0]
            .submission
            .plan_digest,
    );
    context.run_ok("unpack study.mcctl");
    assert_home_is_intact(&context, &expected_tables);
}

#[test]
fn gc_in_corrupt_home_removes_only_files_of_deleted_sweeps() {
    let (context, _) = run_small_sweep();
    context.write_file(&format!("home/blobs/{}", Digest::hash_bytes(b"orphan")), "orphan");
    let blob_names = list_blob_names(&context);
    context.run_sweep(&format!("{TINY_SWEEP}name = 'other'\nseed = 1\ntrain.epochs = 1"));
    corrupt_record(&context, is_checkpoint);
    assert!(context.run_failing(1, "doctor").contains("some checks failed"));
    assert!(context.run("gc --forget other").stderr.contains("the home is corrupt"));
    assert_eq!((list_blob_names(&context), context.run("status other").exit_code), (blob_names, 2));
    context.run_ok("gc --forget sweep");
    assert!(list_blob_names(&context).is_empty());
    context.run_ok("doctor");
}

#[test]
fn sweep_is_recovered_from_its_plan_when_the_journal_is_missing() {
    let (context, expected_tables) = run_small_sweep();
    context.run_ok("shutdown");
    let blob_names = list_blob_names(&context);
    fs::remove_file(context.resolve_path(JOURNAL_PATH)).unwrap();
    assert_eq!(context.run_json("status sweep")["state"], "damaged");
    assert!(context.run_failing(1, "gc").contains("corrupt") && list_blob_names(&context) == blob_names);
    context.run_ok("retry sweep");
    context.run_ok("wait sweep");
    assert_home_is_intact(&context, &expected_tables);
}

#[test]
fn torn_final_write_is_not_corruption() {
    let (context, expected_tables) = run_small_sweep();
    // Only a crash can leave a torn write: a clean shutdown records the segment's length.
    context.kill_processes("mcctl");
    let journal_bytes = fs::read(context.resolve_path(JOURNAL_PATH)).unwrap();
    context.write_file(JOURNAL_PATH, &journal_bytes[..journal_bytes.len() - 5]);
    context.run_ok("wait sweep");
    assert_home_is_intact(&context, &expected_tables);
}

#[test]
fn segment_truncated_after_shutdown_is_corruption() {
    let (context, expected_tables) = run_small_sweep();
    context.run_ok("shutdown");
    let (blob_names, frames) = (list_blob_names(&context), list_journal_frames(&context));
    context.write_file(
        JOURNAL_PATH,
        &fs::read(context.resolve_path(JOURNAL_PATH)).unwrap()[..frames[4].0.end + 20],
    );
    assert!(find_corruption(&context).is_some_and(|detail| detail.contains("the journal is corrupt")));
    assert_eq!((context.run("gc").exit_code, list_blob_names(&context)), (1, blob_names));
    context.run_ok("retry sweep");
    context.wait_for_tables("sweep");
    assert_home_is_intact(&context, &expected_tables);
}
