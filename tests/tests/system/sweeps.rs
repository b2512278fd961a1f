//! Sweeps from file to tables, and the reuse of results between sweeps.

use mcctl_system_tests::{ALL_ANALYSES, TINY_SWEEP, TestContext};
use serde_json::json;

#[test]
fn default_init_sweep_exceeds_chance_accuracy_and_populates_every_table() {
    let context = TestContext::default();
    context.run_ok("init");
    context.run_sweep(&context.read_file("sweep.toml").replace("# kind =", "kind ="));
    let row_counts = ["variability", "accuracy", "shuffle", "saturation", "training"]
        .map(|name| context.read_table(name).len());
    assert_eq!(row_counts, [6 * 4 * 2 * 3, 6 * 4, 6, 2 * 4 * 2 * 2, 6 * 4]);
    for row in context.read_table("accuracy").iter().filter(|row| row["epoch"] == "4") {
        let [single_trial_accuracy, averaged_accuracy] =
            ["single_trial", "averaged"].map(|name| row[name].parse::<f64>().unwrap());
        assert!(single_trial_accuracy > 0.4 && averaged_accuracy > 0.4, "chance is 0.1: {row:?}");
    }
    let read_fano_factors = |dropout_rate: &str| {
        let rows =
            context.read_table("variability").into_iter().filter(|row| row["test_dropout"] == dropout_rate);
        rows.map(|row| row["fano"].parse::<f64>().unwrap()).collect::<Vec<_>>()
    };
    assert!(
        read_fano_factors("0.2")
            .iter()
            .zip(read_fano_factors("0.5"))
            .all(|(&low_dropout_fano, high_dropout_fano)| 0.0 < low_dropout_fano
                && low_dropout_fano < high_dropout_fano)
    );
    let summary = context.read_summary();
    assert_eq!((&summary["complete"], &summary["devices"][0]["backend"]), (&json!(true), &json!("native")));
    let gain = &summary["points"][1]["shuffle"][0]["gain"];
    assert_eq!(gain["differences"].as_array().unwrap().len(), 3);
    assert!(gain["t_test"]["degrees_of_freedom"] == 2 || gain["no_t_test_because"].is_string());
}

#[test]
fn tables_are_identical_for_one_and_two_workers() {
    let format_sweep = |worker_count| {
        format!(
            "{TINY_SWEEP}{ALL_ANALYSES}train.epochs = 2\ngrid.train.l2 = [0, 0.1]\ncluster.workers = {worker_count}"
        )
    };
    let (one_worker_context, two_worker_context) = (TestContext::default(), TestContext::default());
    assert_eq!(
        one_worker_context.run_sweep(&format_sweep(1)),
        two_worker_context.run_sweep(&format_sweep(2))
    );
    assert_eq!(two_worker_context.list_processes("mcctl-worker").len(), 2);
}

#[test]
fn libtorch_on_cpu_matches_native_backend() {
    let columns_by_backend = ["tch", "native"].map(|backend| {
        let context = TestContext::default();
        context.run_sweep(&format!(
            "{TINY_SWEEP}{ALL_ANALYSES}train.epochs = 2\ncluster.backend = '{backend}'\ncluster.precision = 'f32'"
        ));
        let device = &context.read_summary()["devices"][0];
        assert_eq!((&device["backend"], &device["precision"]), (&json!(backend), &json!("f32")));
        [("training", "loss"), ("variability", "fano")].map(|(table, column)| {
            Vec::from_iter(context.read_table(table).iter().map(|row| row[column].parse::<f64>().unwrap()))
        })
    });
    let [tch_values, native_values] = columns_by_backend.map(|columns| columns.concat());
    assert!(tch_values.len() == native_values.len() && tch_values.len() > 10);
    assert!(
        tch_values
            .iter()
            .zip(&native_values)
            .all(|(tch_value, native_value)| (tch_value / native_value - 1.0).abs() < 0.01),
        "{tch_values:?}\n{native_values:?}"
    );
}

#[test]
fn only_uncached_tasks_are_computed() {
    let context = TestContext::default();
    let count_computed_tasks = || context.run_ok("logs -n 1000").matches("computed in").count();
    let mut previous_count = 0;
    for (extra_toml, task_count, new_task_count) in [
        ("train.epochs = 2", 4, 4),
        ("train.epochs = 2\nname = 'again'", 4, 0),
        ("train.epochs = 3", 6, 2),
        ("train.epochs = 3\ngrid.train.l2 = [1e-3, 1e-4]", 12, 6),
        ("train.epochs = 3\naccuracy = { epochs = [0, 2, 3], images = 5 }", 12, 6),
        ("train.epochs = 3\ncluster.precision = 'f32'", 6, 6),
    ] {
        context.write_file("sweep.toml", format!("{TINY_SWEEP}{extra_toml}"));
        let plan = context.run_json("plan sweep.toml");
        assert_eq!(
            [&plan["tasks"], &plan["tasks_done"]],
            [task_count, task_count - new_task_count],
            "{extra_toml}"
        );
        context.run_ok("run sweep.toml --out report");
        assert_eq!(
            count_computed_tasks() - std::mem::replace(&mut previous_count, count_computed_tasks()),
            new_task_count,
            "{extra_toml}"
        );
    }
}

#[test]
fn resumed_training_matches_uninterrupted_training() {
    let format_sweep = |epoch_count| {
        format!("{TINY_SWEEP}train.epochs = {epoch_count}\nvariability = {{ stimuli = 3, trials = 30 }}")
    };
    let resumed_context = TestContext::default();
    resumed_context.run_sweep(&format_sweep(1));
    resumed_context.run_ok("shutdown");
    assert_eq!(
        resumed_context.run_sweep(&format_sweep(3)),
        TestContext::default().run_sweep(&format_sweep(3))
    );
}

#[test]
fn measuring_a_pruned_epoch_retrains_and_preserves_earlier_results() {
    let context = TestContext::default();
    let first_tables = context.run_sweep(&format!("{TINY_SWEEP}name = 'first'\ntrain.epochs = 3"));
    let count_blobs = || std::fs::read_dir(context.resolve_path("home/blobs")).unwrap().count();
    assert_eq!(
        count_blobs(),
        1 + 1 + 2 * 2,
        "the data, the plan, and each fold's last weights and optimizer"
    );
    let second_tables =
        context.run_sweep(&format!("{TINY_SWEEP}train.epochs = 3\naccuracy = {{ epochs = 1, images = 5 }}"));
    assert_eq!(second_tables["training.csv"], first_tables["training.csv"]);
    assert_eq!(context.wait_for_tables("first"), first_tables);
}

#[test]
fn shards_of_one_measurement_merge() {
    let context = TestContext::default();
    let base_sweep_toml = TINY_SWEEP
        .replace("[[4], [16], [16]]", "[[1], [1], [2], [2], [3]]")
        .replace("folds = 2", "folds = 1");
    context.run_sweep(&format!(
        "{base_sweep_toml}train.epochs = 0\nvariability = {{ stimuli = 3, trials = 50001 }}"
    ));
    assert_eq!(context.read_summary()["tasks"], 3);
    let last_row = context.read_table("variability").pop().unwrap();
    let stimulus_neuron_pair_count: usize =
        ["cells", "cells_left_out"].iter().map(|name| last_row[*name].parse::<usize>().unwrap()).sum();
    assert_eq!((stimulus_neuron_pair_count, &last_row["fits_skipped"][..]), (9, "3"));
}

#[test]
fn dropout_zero_and_one_fold_produce_empty_fields_and_reasons() {
    let context = TestContext::default();
    let analyses_toml = ALL_ANALYSES.replace("[0.5, 0.2]", "0");
    context.run_sweep(&format!(
        "{}{analyses_toml}train.epochs = 2\nmodel.dropout = 0",
        TINY_SWEEP.replace("folds = 2", "folds = 1")
    ));
    for row in context.read_table("variability") {
        assert!(
            ["fano", "cv2", "noise_corr", "spontaneous_corr", "top_mode_share"]
                .iter()
                .all(|name| row[*name].is_empty()),
            "{row:?}"
        );
        assert!(row["cells"] == "0" && !row["signal_corr"].is_empty());
    }
    let shuffle_row = &context.read_table("shuffle")[0];
    assert_eq!(shuffle_row["intact"], shuffle_row["shuffled"]);
    assert!(
        context.read_summary()["points"][0]["shuffle"][0]["gain"]["no_t_test_because"]
            .as_str()
            .unwrap()
            .contains("two folds")
    );
}

#[test]
fn diverged_grid_point_fails_the_run_and_other_points_finish() {
    let context = TestContext::default();
    context.write_file(
        "sweep.toml",
        format!("{TINY_SWEEP}train.epochs = 2\ngrid.train.learning_rate = [1e30, 1e-3]\naccuracy.images = 5"),
    );
    let stderr = context.run_failing(1, "run sweep.toml --out report");
    assert!(stderr.contains("fold 1 epoch 1 training: the network diverged"), "{stderr}");
    assert!(context.read_table("training").iter().map(|row| &row["train.learning_rate"]).eq(["0.001"; 4]));
    let incomplete_models = context.read_summary()["missing"].clone();
    assert_eq!(
        (incomplete_models.as_array().unwrap().len(), &incomplete_models[0]["lacks"][0]["diverged"]),
        (2, &json!(true))
    );
    assert_eq!(
        context.run_ok("logs").matches("computed in").count(),
        2 + 6,
        "a diverged task must not be retried"
    );
}

#[test]
fn variant_runs_only_in_its_configured_folds() {
    let context = TestContext::default();
    context.run_sweep(&format!(
        "{TINY_SWEEP}train.epochs = 1\n[[variant]]\nname = '=wide'\nfolds = 1\nmodel.channels = [[4], [8]]"
    ));
    let rows = Vec::from_iter(
        context.read_table("training").iter().map(|row| format!("{} {}", row["variant"], row["fold"])),
    );
    assert_eq!(rows, [" 0", " 1", "'=wide 1"]);
    assert_eq!(
        (&context.run_json("status sweep")["models"], &context.read_summary()["complete"]),
        (&json!(3), &json!(true))
    );
}
