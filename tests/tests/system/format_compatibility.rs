//! Homes and packs written by released versions. The fixtures are never regenerated: every later version must
//! open them.

use std::fs;
use std::path::Path;

use mcctl_store::{JournalIndex, Store};
use mcctl_system_tests::{CsvRow, TINY_SWEEP, TestContext};

fn load_fixture(fixture_name: &str) -> TestContext {
    let (context, fixture_directory) =
        (TestContext::default(), Path::new(env!("CARGO_MANIFEST_DIR")).join("stores").join(fixture_name));
    for file in walkdir::WalkDir::new(&fixture_directory)
        .into_iter()
        .map(Result::unwrap)
        .filter(|entry| entry.file_type().is_file())
    {
        context.write_file(
            file.path().strip_prefix(&fixture_directory).unwrap().to_str().unwrap(),
            fs::read(file.path()).unwrap(),
        );
    }
    context
}

/// Compares the report with each of the fixture's tables, on the fixture's columns.
fn assert_tables_match_fixture(context: &TestContext) {
    for entry in fs::read_dir(context.resolve_path("tables")).unwrap() {
        let path = entry.unwrap().path();
        let table_name = path.file_stem().unwrap().to_str().unwrap();
        let expected_rows = Vec::<CsvRow>::from_iter(
            csv::Reader::from_path(&path).unwrap().deserialize().map(Result::unwrap),
        );
        let actual_rows = context.read_table(table_name);
        assert!(!expected_rows.is_empty() && expected_rows.len() == actual_rows.len(), "{table_name}");
        for (expected_row, actual_row) in expected_rows.iter().zip(&actual_rows) {
            expected_row.iter().for_each(|(column, expected_value)| {
                assert_eq!(actual_row.get(column), Some(expected_value), "{table_name}: {column}")
            });
        }
    }
}

fn assert_tables_and_weights_load(context: &TestContext) {
    assert_eq!(context.run_json("report stored --out report")["complete"], true);
    assert_tables_match_fixture(context);
    context.run_ok("export stored --out out --trials");
    context.run_ok("retry stored");
    assert_eq!(context.run_json("status stored")["state"], "finished");
}

#[test]
fn format_1_home_loads_tables_and_weights() {
    assert_tables_and_weights_load(&load_fixture("1"));
}

#[test]
fn format_1_pack_loads_tables_and_weights_and_can_be_continued() {
    // The pack was created from this fixture's home.
    let context = load_fixture("1");
    fs::remove_dir_all(context.resolve_path("home")).unwrap();
    context.write_file("stored.mcctl", include_bytes!("../../stores/1.mcctl"));
    let status = context.run_json("unpack stored.mcctl --out next.toml");
    assert_tables_and_weights_load(&context);
    assert_eq!(context.run_json("plan next.toml")["tasks_done"], status["tasks"]);
}

#[test]
fn home_with_every_stored_type_loads_tables_and_preserves_task_ids() {
    let context = load_fixture("1-complete");
    context.run_ok("report full --out report");
    assert_tables_match_fixture(&context);
    let count_completed_tasks = |sweep_name: &str, augment_toml: &str| {
        let sweep_toml = context.read_file(&format!("inputs/{sweep_name}.toml")).replacen(
            "epochs = 2",
            &format!("{augment_toml}epochs = 2"),
            1,
        );
        context.write_file("inputs/again.toml", sweep_toml);
        context.run_json("plan inputs/again.toml")["tasks_done"].clone()
    };
    assert_eq!(count_completed_tasks("full", "augment = true, "), 29);
    assert_eq!(count_completed_tasks("retrained", "augment = true\ntrain."), 3);
    assert_eq!(count_completed_tasks("imported", ""), 1);
    // These networks were trained with the paper's augmentation, which is not the default for their dataset.
    assert_eq!(count_completed_tasks("full", ""), 0);
}

#[test]
fn pack_with_every_stored_type_loads_tables_and_preserves_augmentation() {
    let context = load_fixture("1-complete");
    fs::remove_dir_all(context.resolve_path("home")).unwrap();
    fs::remove_dir_all(context.resolve_path("inputs")).unwrap();
    assert_eq!(context.run_json("unpack full.mcctl --out next.toml")["state"], "failed");
    context.run_ok("report full --out report");
    assert_tables_match_fixture(&context);
    assert_eq!(context.run_json("plan next.toml")["tasks_done"], 29);
}

#[test]
fn every_command_rejects_newer_home_format_without_modifying_it() {
    let context = TestContext::default();
    context.write_file("home/format", "99\n");
    context.write_file("sweep.toml", TINY_SWEEP);
    let help_text = context.run_ok("--help");
    let command_lines = help_text.lines().skip_while(|&line| line != "Commands:").skip(1);
    let commands = Vec::from_iter(command_lines.map_while(|line| line.split_whitespace().next()));
    assert!(commands.contains(&"unpack"), "{help_text}");
    for command in commands {
        let arguments = match command {
            "init" | "completions" | "man" | "schema" | "analyze" | "help" => continue,
            "status" | "workers" | "logs" | "shutdown" | "gc" | "doctor" | "metrics" => "",
            "export" | "pack" => " sweep --out out",
            "compare" => " sweep sweep.toml --out out",
            _ => " sweep.toml",
        };
        assert!(context.run_failing(2, &format!("{command}{arguments}")).contains("format 99"), "{command}");
    }
    assert!(context.run_failing(1, "coordinator --resident").contains("upgrade mcctl"));
    assert_eq!(fs::read_dir(context.resolve_path("home")).unwrap().count(), 1);
}

#[test]
fn corrupt_plan_does_not_affect_other_sweeps() {
    let context = TestContext::default();
    let sweep_toml = format!("{TINY_SWEEP}cluster.workers = 0\n");
    let [corrupt_id, intact_id] =
        [1, 2].map(|seed| context.submit_sweep(&format!("{sweep_toml}seed = {seed}")));
    context.run_ok("shutdown");
    let store = Store::open(&context.resolve_path("home")).unwrap();
    let plan_digest =
        JournalIndex::read(&store).unwrap().find_sweep(&corrupt_id).unwrap().submission.plan_digest;
    fs::write(store.get_blob_path(plan_digest), "corrupt").unwrap();
    let statuses = context.run_json("status");
    assert_eq!((statuses.as_array().unwrap().len(), &statuses[0]["id"]), (1, &intact_id.into()));
    assert_eq!(statuses[0]["state"], "running");
    for command in ["report", "status"] {
        assert!(context.run_failing(1, &format!("{command} {corrupt_id}")).contains("submit it again"));
    }
    context.run_ok(&format!("gc --forget {corrupt_id}"));
    context.run_failing(2, &format!("status {corrupt_id}"));
}
