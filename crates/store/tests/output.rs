//! Tests that output directories are replaced atomically and preserve user files.

use std::fs;
use std::path::Path;

use mcctl_store::{OutputConflict, OutputDirectory, OutputKind};
use serde_json::json;
use tempfile::tempdir;

const TEST_OUTPUT_KIND: OutputKind = OutputKind {
    description: "a test",
    manifest_name: "manifest.json",
    list_unverified_files: |_| Vec::new(),
};

fn write_output(directory: &Path, relative_paths: &[&str], contents: &str) -> anyhow::Result<()> {
    let mut output = OutputDirectory::open(directory, TEST_OUTPUT_KIND)?;
    relative_paths.iter().try_for_each(|relative_path| output.write(relative_path, contents.as_bytes()))?;
    output.commit(json!({})).map(drop)
}

fn list_file_names(directory: &Path) -> Vec<String> {
    let file_names =
        fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut file_names = Vec::from_iter(file_names);
    file_names.sort();
    file_names
}

#[test]
fn concurrent_writers_produce_one_complete_output() {
    let parent = tempdir().unwrap();
    let directory = parent.path().join("new");
    std::thread::scope(|scope| {
        for contents in ["1", "2", "3", "4"] {
            let directory = &directory;
            scope.spawn(move || {
                OutputDirectory::open(directory, TEST_OUTPUT_KIND).unwrap().check_writable(&[]).unwrap();
                write_output(directory, &["a", "b"], contents).unwrap();
            });
        }
    });
    assert_eq!(list_file_names(&directory), ["a", "b", "manifest.json"]);
    assert_eq!(fs::read(directory.join("a")).unwrap(), fs::read(directory.join("b")).unwrap());
}

#[test]
fn a_failed_commit_is_rolled_back() {
    let directory = tempdir().unwrap();
    write_output(directory.path(), &["a", "stale"], "old").unwrap();
    // A rename between file systems fails, after `a` has been replaced.
    let other_volume = tempfile::tempdir_in("/dev/shm").unwrap();
    std::os::unix::fs::symlink(other_volume.path(), directory.path().join("linked")).unwrap();
    assert!(write_output(directory.path(), &["a", "linked/b"], "new").is_err());
    assert_eq!(list_file_names(directory.path()), ["a", "linked", "manifest.json", "stale"]);
    assert_eq!(fs::read(directory.path().join("a")).unwrap(), b"old");
}

#[test]
fn the_files_of_an_interrupted_commit_are_recognized() {
    let (directory, newer_directory) = (tempdir().unwrap(), tempdir().unwrap());
    let (path, staging_directory) = (directory.path(), directory.path().join(".mcctl-staging-killed"));
    write_output(path, &["a", "b"], "old").unwrap();
    write_output(newer_directory.path(), &["a", "b", "c"], "new").unwrap();
    for (manifest_directory, subdirectory) in [(path, "old"), (newer_directory.path(), "new")] {
        fs::create_dir_all(staging_directory.join(subdirectory)).unwrap();
        fs::rename(
            manifest_directory.join(TEST_OUTPUT_KIND.manifest_name),
            staging_directory.join(subdirectory).join(TEST_OUTPUT_KIND.manifest_name),
        )
        .unwrap();
    }
    ["a", "c"].iter().for_each(|name| fs::write(path.join(name), "new").unwrap());
    write_output(path, &["a"], "newest").unwrap();
    assert_eq!(list_file_names(path), ["a", "manifest.json"]);
}

#[test]
fn a_file_created_or_modified_before_the_commit_is_preserved() {
    for name in ["existing", "added"] {
        let directory = tempdir().unwrap();
        write_output(directory.path(), &["existing"], "old").unwrap();
        let mut output = OutputDirectory::open(directory.path(), TEST_OUTPUT_KIND).unwrap();
        output.write("added", b"new").unwrap();
        fs::write(directory.path().join(name), "user data").unwrap();
        assert!(output.commit(json!({})).unwrap_err().is::<OutputConflict>());
        assert_eq!(fs::read(directory.path().join(name)).unwrap(), b"user data");
    }
}
