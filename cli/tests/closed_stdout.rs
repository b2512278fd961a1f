//! Tests of the CLI's behavior when stdout is a closed pipe.

use std::process::Command;

#[test]
fn closed_stdout_does_not_change_the_exit_code() {
    let home = tempfile::tempdir().unwrap();
    std::fs::write(home.path().join("blobs"), "not a directory, so `doctor` fails").unwrap();
    for (subcommand, expected_exit_code) in [("schema", 0), ("doctor", 1)] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = Command::new(env!("CARGO_BIN_EXE_mcctl"));
        command.arg(subcommand).env("MCCTL_HOME", home.path()).env_remove("MCCTL_TICKET");
        let output = command.stdout(writer).output().unwrap();
        assert_eq!(output.status.code(), Some(expected_exit_code), "{subcommand}: {output:?}");
    }
}
