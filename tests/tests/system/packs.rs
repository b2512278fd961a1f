//! `pack` and `unpack`, between two homes.

use std::fs;

use mcctl_system_tests::{TINY_SWEEP, TestContext};

const VARIABILITY_KEYS: &str =
    "train.epochs = 3\nvariability = { epochs = [1, 3], stimuli = 2, trials = 30 }\n";

fn transfer_pack(sender: &TestContext, sweep: &str, receiver: &TestContext) -> String {
    sender.run_ok(&format!("pack {sweep} --out study.mcctl"));
    receiver.write_file("study.mcctl", fs::read(sender.resolve_path("study.mcctl")).unwrap());
    receiver.run_ok("unpack study.mcctl --out next.toml").trim().into()
}

fn export_weights(context: &TestContext, selector: &str) -> Vec<u8> {
    context.run_ok(&format!("export {selector} --out out"));
    fs::read(context.resolve_path("out/weights.safetensors")).unwrap()
}

fn list_file_sizes(context: &TestContext, directory: &str) -> Vec<(String, u64)> {
    let files = walkdir::WalkDir::new(context.resolve_path(directory))
        .sort_by_file_name()
        .into_iter()
        .map(Result::unwrap);
    files.map(|file| (file.path().display().to_string(), file.metadata().unwrap().len())).collect()
}

fn write_images(context: &TestContext, directory: &str, image_count: u8, brightness: u8) {
    fs::create_dir_all(context.resolve_path(directory)).unwrap();
    for index in 0..image_count {
        let input_image =
            image::GrayImage::from_fn(8, 8, |x, y| [brightness + index + (5 * x + y) as u8].into());
        input_image.save(context.resolve_path(&format!("{directory}/{index}.png"))).unwrap();
    }
}

#[test]
fn unpacked_sweep_supports_report_export_and_continuation_without_inputs() {
    let (sender, receiver) = (TestContext::default(), TestContext::default());
    for (directory, brightness) in [("train/a", 0), ("train/b", 100), ("test/a", 20), ("test/b", 120)] {
        write_images(&sender, &format!("data/{directory}"), 10, brightness);
    }
    write_images(&sender, "stimuli", 3, 50);
    let sweep_toml = "
        data = { source = 'data', folds = 1, limit = 30 }
        model.channels = [[4], [8]]
        train.epochs = 2
        variability = { stimuli = 'stimuli', trials = 30 }
        cluster = { kind = 'local', workers = 1, precision = 'f32', slurm.setup = 'export TOKEN=hunter2' }
    ";
    sender.run_sweep(sweep_toml);
    sender.write_file("net.safetensors", export_weights(&sender, "sweep"));
    let sweep_toml = format!("{sweep_toml}[[variant]]\nname = 'imported'\nmodel.weights = 'net.safetensors'");
    let tables = sender.run_sweep(&sweep_toml);
    let sweep_id = transfer_pack(&sender, "sweep", &receiver);

    let pack_text =
        String::from_utf8_lossy(&fs::read(sender.resolve_path("study.mcctl")).unwrap()).into_owned();
    let ticket: serde_json::Value = serde_json::from_str(&sender.read_file("home/coordinator.json")).unwrap();
    assert!(!pack_text.contains("hunter2") && !pack_text.contains(ticket["secret"].as_str().unwrap()));
    assert_eq!(receiver.wait_for_tables(&sweep_id), tables);
    assert_eq!(export_weights(&receiver, "sweep"), export_weights(&sender, "sweep"));

    let expected_file_sizes =
        [list_file_sizes(&receiver, "home/journal"), list_file_sizes(&receiver, "home/blobs")];
    let edit_sweep =
        |sweep_toml: &str| format!("accuracy.trials = 3\n{}", sweep_toml.replace("epochs = 2", "epochs = 3"));
    receiver.write_file("next.toml", edit_sweep(&receiver.read_file("next.toml")));
    assert_eq!(transfer_pack(&sender, "sweep", &receiver), sweep_id);
    assert_eq!(transfer_pack(&sender, "sweep", &sender), sweep_id);
    assert_eq!(
        [list_file_sizes(&receiver, "home/journal"), list_file_sizes(&receiver, "home/blobs")],
        expected_file_sizes
    );
    assert!(
        !receiver.resolve_path("home/coordinator.json").exists(),
        "unpacking must not start a coordinator"
    );

    assert_eq!(receiver.run_json("gc")["files"], 0);
    assert_eq!(
        receiver.run_sweep(&receiver.read_file("next.toml")),
        sender.run_sweep(&edit_sweep(&sweep_toml))
    );
    assert_eq!(receiver.run_json("status sweep")["tasks_reused"], 3);
}

#[test]
fn unpacking_a_running_sweep_starts_no_process() {
    let sender = TestContext::default();
    let receiver = TestContext::default().mock_binary("scontrol", "echo UP");
    let sweep_id = sender.submit_sweep(&format!("{TINY_SWEEP}train.epochs = 100000"));
    receiver.submit_sweep(&format!("{TINY_SWEEP}name = 'paused'\nseed = 1\ncluster.workers = 0"));
    receiver.run_ok("shutdown");
    sender.wait_for_tasks(&sweep_id, 6);
    assert_eq!(transfer_pack(&sender, &sweep_id, &receiver), sweep_id);
    assert!(!receiver.resolve_path("home/coordinator.json").exists());
    let first_status = receiver.run_json(&format!("status {sweep_id}"));
    assert_eq!(first_status["state"], "cancelled");
    assert!(receiver.run_failing(2, &format!("retry {sweep_id}")).contains("login node"));

    sender.wait_for_progress(&sweep_id);
    assert_eq!(transfer_pack(&sender, &sweep_id, &receiver), sweep_id);
    let completed_task_count =
        receiver.run_json(&format!("status {sweep_id}"))["tasks_done"].as_u64().unwrap();
    assert!(completed_task_count > first_status["tasks_done"].as_u64().unwrap());
    sender.run_ok("shutdown");
    let next_sweep_id =
        receiver.submit_sweep(&format!("cluster.kind = 'local'\n{}", receiver.read_file("next.toml")));
    assert_eq!(
        receiver.wait_for_tasks(&next_sweep_id, completed_task_count + 4)["tasks_reused"],
        completed_task_count
    );
}

#[test]
fn unpacking_into_the_source_home_does_not_affect_a_running_sweep() {
    let context = TestContext::default();
    let sweep_id = context.submit_sweep(&format!("{TINY_SWEEP}train.epochs = 100000"));
    context.wait_for_tasks(&sweep_id, 4);
    for _ in 0..10 {
        assert_eq!(transfer_pack(&context, &sweep_id, &context), sweep_id);
    }
    context.wait_for_progress(&sweep_id);
    assert!(!context.run_ok("logs -n 10000").contains("retraining its network"));
}

#[test]
fn imported_and_local_networks_with_equal_config_stay_separate() {
    // A different backend produces different weights for the same task ids.
    let (sender, receiver) =
        (TestContext::default().with_env("MCCTL_SIMULATED_CARDS", 1), TestContext::default());
    let sweep_toml = format!("{TINY_SWEEP}{VARIABILITY_KEYS}");
    let (imported_tables, local_sweep_id) =
        (sender.run_sweep(&sweep_toml), receiver.submit_sweep(&sweep_toml));
    let local_tables = receiver.wait_for_tables(&local_sweep_id);
    assert_ne!(export_weights(&sender, "sweep"), export_weights(&receiver, "sweep"));
    let sweep_id = transfer_pack(&sender, "sweep", &receiver);
    assert_eq!(transfer_pack(&sender, "sweep", &receiver), sweep_id);
    receiver.run_ok("gc");
    assert_eq!(
        (receiver.wait_for_tables(&sweep_id), &receiver.wait_for_tables(&local_sweep_id)),
        (imported_tables, &local_tables)
    );

    receiver.run_sweep(&receiver.read_file("next.toml").replace("epochs = 3", "epochs = 4"));
    assert_eq!(receiver.run_json("status sweep")["tasks_reused"], 10);
    assert_eq!(export_weights(&receiver, "sweep --epoch 3"), export_weights(&sender, "sweep"));
    assert_eq!(receiver.run_sweep(&sweep_toml), local_tables);
}

#[test]
fn imported_results_complete_a_pending_sweep() {
    let (sender, receiver) = (TestContext::default(), TestContext::default());
    let tables = sender.run_sweep(&format!("{TINY_SWEEP}{VARIABILITY_KEYS}"));
    let local_sweep_id = receiver.submit_sweep(&format!("{TINY_SWEEP}{VARIABILITY_KEYS}cluster.workers = 0"));
    let remote_context = TestContext::default()
        .with_env("MCCTL_TICKET", receiver.resolve_path("home/coordinator.json").display());
    let sweep_id = transfer_pack(&sender, "sweep", &remote_context);
    assert_eq!(receiver.wait_for_tables(&local_sweep_id), tables);
    assert_eq!(remote_context.run_json("plan next.toml")["tasks_done"], 10);
    remote_context.run_ok(&format!("pack {sweep_id} --out again.mcctl"));
    assert_eq!(
        fs::read(remote_context.resolve_path("again.mcctl")).unwrap(),
        fs::read(sender.resolve_path("study.mcctl")).unwrap()
    );
}

#[test]
fn sweep_with_other_epochs_retrains_and_preserves_imported_weights() {
    let (sender, receiver) = (TestContext::default(), TestContext::default());
    sender.run_sweep(&format!("{TINY_SWEEP}{VARIABILITY_KEYS}"));
    receiver.run_sweep(&format!("{TINY_SWEEP}train.epochs = 1"));
    let longer_sweep_toml =
        format!("{TINY_SWEEP}train.epochs = 5\naccuracy = {{ epochs = 2, images = 10, trials = 2 }}\n");
    receiver.submit_sweep(&format!("{longer_sweep_toml}cluster.workers = 0"));
    let sweep_id = transfer_pack(&sender, "sweep", &receiver);
    receiver.run_sweep(&longer_sweep_toml);
    assert_eq!(receiver.run_json("status sweep")["tasks_reused"], 2);
    assert_eq!(export_weights(&receiver, &sweep_id), export_weights(&sender, "sweep"));
    receiver.write_file("next.toml", receiver.read_file("next.toml").replace("epochs = 3", "epochs = 4"));
    assert_eq!(receiver.run_json("plan next.toml")["tasks_done"], 10);
}

#[test]
fn pack_without_optimizer_state_warns_and_does_not_block_local_training() {
    let (sender, receiver) = (TestContext::default(), TestContext::default());
    let tables = sender.run_sweep(&format!("{TINY_SWEEP}{VARIABILITY_KEYS}name = 'short'"));
    sender.run_sweep(&format!("{TINY_SWEEP}train.epochs = 4"));
    assert!(
        sender.run("pack short --out study.mcctl").stderr.contains("2 networks cannot be trained further")
    );
    receiver.run_sweep(&format!("{TINY_SWEEP}train.epochs = 1"));
    assert_eq!(receiver.wait_for_tables(&transfer_pack(&sender, "short", &receiver)), tables);
    receiver.run_sweep(&format!("{TINY_SWEEP}train.epochs = 4"));
    assert_eq!(receiver.run_json("status sweep")["tasks_reused"], 2);
}

#[test]
fn newer_truncated_or_corrupt_pack_is_rejected_without_side_effects() {
    let (context, pack_bytes) = (TestContext::default(), include_bytes!("../../stores/1.mcctl"));
    let get_unpack_error = |bytes: &[u8]| {
        context.write_file("study.mcctl", bytes);
        context.run_failing(2, "unpack study.mcctl")
    };
    let replace_byte =
        |offset: usize, byte: u8| [&pack_bytes[..offset], &[byte], &pack_bytes[offset + 1..]].concat();
    assert!(
        get_unpack_error(&replace_byte(512, b'2'))
            .contains("pack format 2, and this version reads format 1; upgrade")
    );
    for invalid_bytes in [&b""[..], b"name = 'a'", &[0; 2048]] {
        assert!(get_unpack_error(invalid_bytes).contains("not a file that `mcctl pack` wrote"));
    }
    // Tar pads its entries and terminates the archive with zero bytes.
    let end_offset = pack_bytes.iter().rposition(|&byte| byte != 0).unwrap();
    for offset in (1024..end_offset).step_by(4999).chain([end_offset]) {
        assert!(get_unpack_error(&pack_bytes[..offset]).contains("corrupt or truncated"), "{offset}");
        assert!(
            pack_bytes[offset] == 0
                || get_unpack_error(&replace_byte(offset, !pack_bytes[offset])).contains("corrupt"),
            "{offset}"
        );
    }
    assert!(context.run_failing(2, "unpack .").contains("a directory"));
    assert_eq!(fs::read_dir(context.resolve_path("")).unwrap().count(), 1);

    context.write_file("study.mcctl", pack_bytes);
    let sweep_id = context.run_ok("unpack study.mcctl");
    let file_name = format!("sweep-{}.toml", sweep_id.trim());
    assert!(context.run_failing(2, &format!("pack stored --out {file_name}")).contains("is not a pack"));
    context.write_file("other.toml", "data.source = 'sweep:stored'");
    for (file_name, expects_warning) in [(&*file_name, false), ("other.toml", true)] {
        let output = context.run(&format!("plan {file_name}"));
        assert_eq!(output.stderr.contains("none of its networks"), expects_warning, "{}", output.stderr);
    }
    context.run_ok("gc --forget stored");
    assert!(context.run_failing(2, &format!("plan {file_name}")).contains("unpack that sweep first"));
}
