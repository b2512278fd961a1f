//! Tests the tables of a stored sweep that has every analysis.

use std::fs;
use std::path::{Path, PathBuf};

use mcctl_results::ColumnType::{Boolean, Float, Integer, Text};
use mcctl_results::{ResultsError, SweepResults, TableKind, build_table, build_tables};
use mcctl_store::{JournalIndex, Store};
use tempfile::{TempDir, tempdir};
use walkdir::WalkDir;

fn get_fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/stores/1-complete").join(name)
}

/// Loads the sweep `full` from a temporary copy of the fixture's store.
fn load_fixture() -> (TempDir, SweepResults) {
    let (source_directory, directory) = (get_fixture_path("home"), tempdir().unwrap());
    for entry in WalkDir::new(&source_directory)
        .into_iter()
        .map(Result::unwrap)
        .filter(|entry| entry.file_type().is_file())
    {
        let destination = directory.path().join(entry.path().strip_prefix(&source_directory).unwrap());
        fs::create_dir_all(destination.parent().unwrap()).unwrap();
        fs::copy(entry.path(), destination).unwrap();
    }
    let journal_index = JournalIndex::read(&Store::open(directory.path()).unwrap()).unwrap();
    let sweep = journal_index.find_sweep("full").unwrap();
    (directory, SweepResults::load(&journal_index, sweep).unwrap())
}

#[test]
fn csv_is_identical_to_the_stored_tables() {
    let (_directory, results) = load_fixture();
    for name in [
        "variability",
        "shuffle",
        "saturation",
        "training",
        "population",
        "information",
        "distance",
        "stimuli",
    ] {
        let csv_bytes = build_table(&results, name.parse().unwrap()).unwrap().to_csv().unwrap();
        let expected = fs::read_to_string(get_fixture_path(&format!("tables/{name}.csv"))).unwrap();
        assert_eq!(String::from_utf8(csv_bytes).unwrap(), expected, "{name}");
    }
}

#[test]
fn build_tables_equals_build_table_for_each_kind() {
    let (_directory, results) = load_fixture();
    let expected = TableKind::ALL.map(|kind| build_table(&results, kind).unwrap());
    assert_eq!(build_tables(&results).unwrap(), expected);
}

#[test]
fn grid_key_and_statistic_columns_are_typed() {
    let (_directory, results) = load_fixture();
    let table = build_table(&results, TableKind::Population).unwrap();
    assert!(table.row_count() > 0);
    for (name, expected) in
        [("model.noise", Text), ("layer", Integer), ("fano", Float), ("factors_converged", Boolean)]
    {
        assert_eq!(table.find_column(name).unwrap().get_type(), expected, "{name}");
    }
}

#[test]
fn unknown_table_name_lists_the_valid_names() {
    let error = "fano".parse::<TableKind>().unwrap_err();
    assert!(matches!(&error, ResultsError::UnknownTable { name, .. } if name == "fano"));
    assert!(error.to_string().contains("variability, accuracy"), "{error}");
}
