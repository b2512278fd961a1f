//! No command replaces or removes a file that it did not write.

use std::fs;
use std::path::Path;

use mcctl_system_tests::{TINY_SWEEP, TestContext};
use serde_json::Value;

const VARIABILITY_KEYS: &str = "train.epochs = 1\nvariability = { stimuli = 3, trials = 20 }\n";

/// Asserts exit code 2, an error message that contains `expected_message`, and no change in `directory`.
#[track_caller]
fn assert_command_rejected(context: &TestContext, command: &str, directory: &str, expected_message: &str) {
    let expected_tree = context.read_directory_tree(directory);
    let error_message = context.run_failing(2, command);
    assert!(error_message.contains(expected_message), "{command}: {error_message}");
    assert!(context.read_directory_tree(directory) == expected_tree, "{command} changed {directory}");
}

#[test]
fn edited_and_added_files_are_preserved_by_every_command_that_writes_a_directory() {
    let context = TestContext::default();
    context.run_sweep(&format!("{TINY_SWEEP}{VARIABILITY_KEYS}"));
    context.run_ok("export sweep --out trials --trials");
    for (command, edited_paths) in [
        ("report sweep", &["tables/variability.csv", "index.html", "summary.json"][..]),
        ("run sweep.toml", &["tables/training.csv"]),
        ("analyze trials/layer_3.npy --basic", &["index.html"]),
        ("compare sweep trials/layer_3.npy", &["index.html"]),
        ("export sweep --trials", &["layer_2.npy", "weights.safetensors", "model.json"]),
        ("export sweep --trials --format mat", &["trials.mat"]),
        ("man", &["mcctl-gc.1"]),
    ] {
        let command = format!("{command} --out out");
        context.run_ok(&command);
        context.write_file("out/tables/user.csv", "user data");
        for relative_path in edited_paths {
            let path = format!("out/{relative_path}");
            let original_bytes = fs::read(context.resolve_path(&path)).unwrap();
            context.write_file(&path, [&original_bytes[..], b"\n"].concat());
            assert_command_rejected(&context, &command, "out", relative_path);
            context.write_file(&path, original_bytes);
        }
        let edited_path = format!("out/{}", edited_paths[0]);
        context.write_file(&edited_path, "edited");
        fs::rename(context.resolve_path(&edited_path), context.resolve_path("out/kept")).unwrap();
        context.run_ok(&command);
        assert_eq!(
            [context.read_file("out/tables/user.csv"), context.read_file("out/kept")],
            ["user data", "edited"],
            "{command}"
        );
        assert!(context.resolve_path(&edited_path).exists(), "{command}");

        fs::remove_dir_all(context.resolve_path("out")).unwrap();
        context.write_file(&edited_path, "user data");
        assert_command_rejected(&context, &command, "out", "is not from");
        fs::remove_dir_all(context.resolve_path("out")).unwrap();
    }
}

#[test]
fn user_file_or_symlink_at_an_output_path_is_not_overwritten() {
    let context = TestContext::default();
    context.run_sweep(&format!("{TINY_SWEEP}{VARIABILITY_KEYS}"));
    context.write_file("out/stimuli.npy", "user data");
    context.run_ok("export sweep --out out");
    assert_command_rejected(&context, "export sweep --out out --trials", "out", "stimuli.npy");
    std::os::unix::fs::symlink("../symlink-target", context.resolve_path("out/weights.mat")).unwrap();
    assert_command_rejected(&context, "export sweep --out out --format mat", "out", "weights.mat");
    assert_command_rejected(&context, "pack sweep --out out/weights.mat", "out", "is not a pack");
    assert!(
        context.resolve_path("out/weights.mat").is_symlink()
            && !context.resolve_path("symlink-target").exists()
    );

    context.run_ok("pack sweep --out out/study.mcctl");
    let mut append_command = std::process::Command::new("tar");
    assert!(
        append_command
            .args(["-rf", "out/study.mcctl", "sweep.toml"])
            .current_dir(context.resolve_path(""))
            .status()
            .unwrap()
            .success()
    );
    assert_command_rejected(&context, "pack sweep --out out/study.mcctl", "out", "is not a pack");
}

#[test]
fn output_without_checksums_is_replaced_and_changed_files_are_backed_up() {
    let context = TestContext::default();
    context.run_sweep(&format!("{TINY_SWEEP}{VARIABILITY_KEYS}"));
    context.run_ok("export sweep --out exported --trials");
    for (command, directory, manifest_name, edited_path) in [
        ("report", "report", "summary.json", "tables/training.csv"),
        ("export", "exported", "model.json", "layer_2.npy"),
    ] {
        // The first release wrote no checksums.
        let manifest_path = format!("{directory}/{manifest_name}");
        let mut manifest_json: Value = serde_json::from_str(&context.read_file(&manifest_path)).unwrap();
        manifest_json.as_object_mut().unwrap().remove("checksums").unwrap();
        context.write_file(&manifest_path, manifest_json.to_string());
        context.write_file(&format!("{directory}/{edited_path}"), "edited");
        for _ in 0..2 {
            context.run_ok(&format!("{command} sweep --out {directory}"));
        }
        assert_eq!(
            context.read_directory_tree(&format!("{directory}/mcctl-backup-1"))[Path::new(edited_path)],
            b"edited"
        );
        assert!(!context.resolve_path(&format!("{directory}/mcctl-backup-2")).exists());
    }
    assert_eq!(
        context.read_directory_tree("report/mcctl-backup-1").len(),
        2,
        "identical files need no backup"
    );
    assert!(
        context.read_table("training").len() == 2 && !context.resolve_path("exported/layer_3.npy").exists()
    );
}
