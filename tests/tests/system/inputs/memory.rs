//! Tasks under a memory limit.

use std::process::Command;

use mcctl_system_tests::{TestContext, get_binary_path};

use super::write_noise_image;

/// Over 250 trials, the last feature map requires 512 MiB and its permutations another 512 MiB.
const SHUFFLE_SWEEP: &str = "
data = { source = 'data', folds = 2 }
model.channels = [[4], [32]]
train = { epochs = 1, batch_size = 2 }
shuffle = { folds = 0, images = 2, trials = 250 }
";

fn create_context(cluster_toml: &str) -> TestContext {
    let context = TestContext::default();
    (0..8).for_each(|index| {
        write_noise_image(&context, &format!("data/{}/{index}.pgm", index % 2), 256, index)
    });
    context.write_file("sweep.toml", format!("{SHUFFLE_SWEEP}{cluster_toml}"));
    context
}

#[test]
fn shuffle_test_larger_than_memory_limit_runs_within_the_limit() {
    let context = create_context("cluster = { kind = 'local', device = 'cpu', workers = 0 }");
    let plan = context.run_json("plan sweep.toml");
    let [peak_bytes, min_bytes] =
        ["estimated", "minimum"].map(|key| plan[format!("{key}_memory_bytes")].as_u64().unwrap());
    assert!(peak_bytes > 1 << 30 && min_bytes < 300 << 20, "{plan}");
    context.run_ok("submit sweep.toml");
    // Loading libtorch uses over half of this limit.
    let worker_output = Command::new("prlimit")
        .arg(format!("--data={}", 1 << 30))
        .arg(get_binary_path("mcctl-worker"))
        .args(["serve", "sweep", "--cores", "2", "--ticket"])
        .arg(context.resolve_path("home/coordinator.json"))
        .env("OPENBLAS_NUM_THREADS", "1")
        .output()
        .unwrap();
    assert!(worker_output.status.success(), "{}", String::from_utf8_lossy(&worker_output.stderr));
    assert_eq!(context.run_json("status sweep")["state"], "finished");
}

#[test]
fn task_exceeding_memory_limit_is_rejected_with_required_size() {
    let format_slurm_keys = |memory_limit: &str| {
        format!("cluster = {{ kind = 'slurm', device = 'cpu', slurm.memory = '{memory_limit}' }}")
    };
    let context = create_context(&format_slurm_keys("128M"));
    let error_message = context.run_failing(2, "plan sweep.toml");
    assert!(
        error_message.contains("shuffle needs") && error_message.contains("is granted 128.00 MiB"),
        "{error_message}"
    );
    let suggested_memory =
        error_message.split("set `cluster.slurm.memory` to \"").nth(1).unwrap().split('"').next().unwrap();
    context.write_file("sweep.toml", format!("{SHUFFLE_SWEEP}{}", format_slurm_keys(suggested_memory)));
    assert!(context.run_ok("plan sweep.toml").contains("at the peak of the largest task (shuffle)"));

    // A local worker inherits the memory limit of the Slurm job that submits the sweep.
    let context =
        create_context("cluster = { kind = 'local', device = 'cpu' }").with_env("SLURM_MEM_PER_NODE", 128);
    assert!(context.run_failing(2, "submit sweep.toml").contains("is granted 128.00 MiB"));
    assert!(!context.resolve_path("home").exists());
}

#[test]
fn trained_network_needs_no_training_memory() {
    let context = create_context("");
    let sweep_toml = "data = { source = 'data', folds = 2 }\nmodel.channels = [[4], [4]]\ntrain.epochs = 1\n\
                cluster = { kind = 'local', device = 'cpu' }";
    context.run_sweep(sweep_toml);
    let min_bytes = context.run_json("plan sweep.toml")["minimum_memory_bytes"].as_u64().unwrap();
    let context = context.with_env("SLURM_MEM_PER_NODE", (min_bytes >> 20) - 1);
    context.write_file("sweep.toml", format!("{sweep_toml}\nvariability = {{ stimuli = 2, trials = 5 }}"));
    assert_eq!(context.run_json("plan sweep.toml")["tasks_done"], 2);
    context.write_file("sweep.toml", format!("{sweep_toml}\nseed = 1"));
    assert!(context.run_failing(2, "plan sweep.toml").contains("training needs"));
}
