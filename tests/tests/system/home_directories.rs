//! Homes that are copied, moved, on a full disk, or shared with the user's files.

use std::fs;
use std::process::Command;

use mcctl_system_tests::{TINY_SWEEP, TestContext, get_binary_path};

const SWEEP_WITHOUT_WORKERS: &str = "name = 'long'\nseed = 1\ntrain.epochs = 1\ncluster.workers = 0";

fn read_home_id(context: &TestContext) -> String {
    context.read_ticket().compute_home_id()
}

#[test]
fn commands_on_copied_home_affect_only_the_copy() {
    check_copied_home(|_| {});
}

#[test]
fn copied_home_is_detected_when_owner_file_has_no_directory() {
    check_copied_home(|owner| _ = owner.as_object_mut().unwrap().remove("directory").unwrap());
}

fn check_copied_home(edit_owner: fn(&mut serde_json::Value)) {
    let (original_context, copy_context) = (TestContext::default(), TestContext::default());
    let tables = original_context.run_sweep(&format!("{TINY_SWEEP}train.epochs = 1"));
    original_context.submit_sweep(&format!("{TINY_SWEEP}{SWEEP_WITHOUT_WORKERS}"));
    original_context.wait_for_reason("long", "start workers manually");
    let mut owner = serde_json::from_str(&original_context.read_file("home/generations/1/owner")).unwrap();
    edit_owner(&mut owner);
    original_context.write_file("home/generations/1/owner", owner.to_string());
    let (blobs, coordinator_pids) =
        (original_context.read_directory_tree("home/blobs"), original_context.list_processes("mcctl"));
    assert!(
        Command::new("cp")
            .arg("-a")
            .args([original_context.resolve_path("home"), copy_context.resolve_path("home")])
            .status()
            .unwrap()
            .success()
    );

    copy_context.run_ok("shutdown");
    assert_eq!(copy_context.run_json("status long")["state"], "running");
    assert_ne!(read_home_id(&copy_context), read_home_id(&original_context), "jobs are found by this id");
    for command in ["cancel long", "gc --forget long --forget sweep", "shutdown"] {
        copy_context.run_ok(command);
    }
    assert!(
        copy_context.read_directory_tree("home/blobs").is_empty()
            && original_context.read_directory_tree("home/blobs") == blobs
    );
    assert_eq!(
        (original_context.list_processes("mcctl"), original_context.wait_for_tables("sweep")),
        (coordinator_pids, tables)
    );

    let symlink_context = TestContext::default();
    std::os::unix::fs::symlink(original_context.resolve_path("home"), symlink_context.resolve_path("home"))
        .unwrap();
    assert_eq!(symlink_context.run_json("status long")["state"], "running");
    assert!(
        !original_context.resolve_path("home/generations/2").exists(),
        "a symlink to a home must not be treated as a copy"
    );
}

#[test]
fn moved_home_and_copy_at_its_old_path_are_independent() {
    let (old_path_context, new_path_context) = (TestContext::default(), TestContext::default());
    let tables = old_path_context.run_sweep(&format!("{TINY_SWEEP}train.epochs = 1"));
    let home_id = read_home_id(&old_path_context);
    fs::rename(old_path_context.resolve_path("home"), new_path_context.resolve_path("home")).unwrap();
    assert!(
        Command::new("cp")
            .arg("-a")
            .args([new_path_context.resolve_path("home"), old_path_context.resolve_path("home")])
            .status()
            .unwrap()
            .success()
    );
    new_path_context.run_ok("gc --forget sweep");
    assert!(new_path_context.read_directory_tree("home/blobs").is_empty());
    assert_eq!(old_path_context.wait_for_tables("sweep"), tables);
    assert_eq!(new_path_context.run_sweep(&format!("{TINY_SWEEP}train.epochs = 1")), tables);
    assert_eq!(read_home_id(&new_path_context), home_id, "a moved home keeps its credentials");
}

#[test]
fn user_files_in_home_are_never_removed() {
    let context = TestContext::default();
    context.write_file("sweep.toml", format!("{TINY_SWEEP}train.epochs = 0"));
    context.write_file("home/programs/analysis/main.py", "user data");
    assert!(context.run_failing(2, "submit sweep.toml").contains("programs was not created by mcctl"));
    fs::rename(context.resolve_path("home/programs"), context.resolve_path("home/user-scripts")).unwrap();
    context.run_ok("gc");
    context.write_file("home/blobs/notes.txt", "user data");
    fs::File::open(context.resolve_path("home/blobs/notes.txt"))
        .unwrap()
        .set_modified(std::time::UNIX_EPOCH)
        .unwrap();
    assert_eq!(context.run_json("gc")["files"], 0);
}

/// Runs `script` in a new mount namespace, in which `disk` is a tmpfs that contains the home.
/// `fill_disk` consumes every free block, and `expect_state SWEEP STATE` asserts a sweep's state.
fn run_on_small_disk(context: &TestContext, script: &str) {
    let prelude = r#"
        set -eux
        mkdir disk
        mount -t tmpfs -o size=2g tmpfs disk
        export MCCTL_HOME=$PWD/disk/home
        mcctl() { "$MCCTL" "$@"; }
        trap 'rm -f disk/fill; mcctl shutdown' EXIT
        fill_disk() {
            mount -o "remount,size=$(($(df --output=used disk | tail -1) + 256))k" disk
            cat /dev/zero >>disk/fill || true
        }
        expect_state() { mcctl status "$1" --json | grep "\"state\": \"$2\""; }
    "#;
    let mut shell_command = Command::new("unshare");
    shell_command.args(["--map-root-user", "--mount", "bash", "-c", &format!("{prelude}{script}")]);
    let output = shell_command
        .current_dir(context.resolve_path(""))
        .env("MCCTL", get_binary_path("mcctl"))
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn cancel_and_gc_succeed_on_a_full_disk_with_the_coordinator_running_or_stopped() {
    // A running coordinator appends to its journal segment, so the new records must exceed the last block's
    // free space.
    let cases = [(":", 12), ("mcctl shutdown", 2), ("mcctl shutdown; rm -r disk/home/reserve", 2)];
    for (setup_script, sweep_count) in cases {
        let context = TestContext::default();
        context.write_file("sweep.toml", format!("{TINY_SWEEP}train.epochs = 1"));
        let sweep_name = "n".repeat(200);
        context.write_file(
            "long.toml",
            format!("{TINY_SWEEP}{}", SWEEP_WITHOUT_WORKERS.replace("long", &sweep_name)),
        );
        let script = format!(
            "mcctl run sweep.toml --out report
            ids=$(for _ in $(seq {sweep_count}); do mcctl submit long.toml; done)
            {setup_script}
            for id in $ids; do fill_disk; mcctl cancel $id; done
            fill_disk
            mcctl gc --forget sweep $(printf -- '--forget %s ' $ids)
            test -z \"$(ls disk/home/blobs)\"
            test \"$(mcctl status --json)\" = []"
        );
        run_on_small_disk(&context, &script);
    }
}

#[test]
fn full_disk_leaves_report_intact_and_defers_replanning() {
    let context = TestContext::default();
    context.write_file(
        "sweep.toml",
        format!("{TINY_SWEEP}train.epochs = 1\nvariability = {{ stimuli = 2, trials = 20 }}"),
    );
    context.write_file("long.toml", format!("{TINY_SWEEP}train.epochs = 100000\nname = 'long'"));
    run_on_small_disk(
        &context,
        "mcctl run sweep.toml --out disk/report
        cp -r disk/report expected
        mcctl submit long.toml
        until mcctl logs long | grep -q 'epoch 5 training'; do sleep 0.1; done
        fill_disk
        for out in disk/report disk/new; do if mcctl report sweep --out $out; then exit 1; fi; done
        diff -r disk/report expected
        test ! -e disk/new

        mcctl shutdown
        rm $(grep -l first_moment disk/home/blobs/*)
        mount -o remount,size=2g disk
        mount -t tmpfs -o size=16m tmpfs expected
        cp disk/home/blobs/* expected
        mount --move expected disk/home/blobs
        cat /dev/zero >disk/home/blobs/fill || true
        expect_state long paused
        rm disk/home/blobs/fill
        timeout 100 bash -c 'until \"$MCCTL\" status long | grep -q \" running .*%\"; do sleep 0.1; done'",
    );
}
