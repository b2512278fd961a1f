//! Tests the report and the memory usage of `mcctl analyze`.

use std::process::Command;

use mcctl_spec::random::RngKey;
use mcctl_system_tests::{TestContext, get_binary_path};
use serde_json::Value;

/// Returns a wide-format CSV table of independent counts from 0 to 9, with mean 4.5 and variance 8.25.
fn generate_counts_csv(seed: u64, labels: &[&str], trial_count: usize, neuron_count: usize) -> String {
    let mut csv_text = format!(
        "stimulus,trial{}\n",
        String::from_iter((0..neuron_count).map(|neuron| format!(",u{neuron}")))
    );
    for (stimulus, label) in labels.iter().enumerate() {
        for trial in 0..trial_count {
            let key = RngKey(seed).fold_in(stimulus).fold_in(trial);
            let counts =
                (0..neuron_count).map(|neuron| format!(",{}", (10.0 * key.uniform(neuron as u64)) as u8));
            csv_text += &format!("{label},{trial}{}\n", String::from_iter(counts));
        }
    }
    csv_text
}

/// Asserts that `terminal_output`, the page and every figure contain no control characters.
#[track_caller]
pub fn assert_no_control_characters(context: &TestContext, terminal_output: &str) {
    let figure_svgs = context
        .read_directory_tree("report/figures")
        .into_values()
        .map(|bytes| String::from_utf8(bytes).unwrap());
    for text in figure_svgs.chain([context.read_file("report/index.html"), terminal_output.into()]) {
        let is_control =
            |character: char| character.is_control() && character != '\n' || character == '\u{202e}';
        assert_eq!(text.chars().find(|&character| is_control(character)), None);
    }
}

#[test]
fn control_characters_are_escaped_in_output_and_preserved_in_json() {
    let (context, label) = (TestContext::default(), "\x1b[31mred\u{9b}\x07\u{202e}");
    context.write_file(
        "counts\x1b.csv",
        generate_counts_csv(0, &[label, "green", "blue"], 20, 3).replace("u0", "\x01u0"),
    );
    let [table_output, json_output] =
        ["--out report", "--json"].map(|flags| context.run_ok(&format!("analyze counts\x1b.csv {flags}")));
    let error_message = context.run_failing(2, "analyze counts\x1b.csv --parameter \x1b[2J");
    assert_no_control_characters(&context, &[table_output, json_output.clone(), error_message].concat());
    assert!(context.read_file("report/figures/tuning.svg").contains(r"#\u0001u0"));
    assert!(
        serde_json::from_str::<Value>(&json_output).unwrap()["labels"]
            .as_array()
            .unwrap()
            .contains(&label.into())
    );
}

#[test]
fn omitted_figure_states_its_requirement() {
    let context = TestContext::default();
    context.write_file("three.csv", generate_counts_csv(0, &["a", "b", "c"], 30, 8));
    context.run_ok("analyze three.csv --basic --out report");
    let page_html = context.read_file("report/index.html");
    assert_eq!(page_html.matches("It requires: a run without --basic").count(), 3);
    assert!(!page_html.contains("cross-validation") && !page_html.contains("bootstrap"));
    context.run_ok("analyze three.csv --out report");
    assert!(
        context.resolve_path("report/figures/dimensionality.svg").exists()
            && context.resolve_path("report/figures/geometry.svg").exists()
    );
    assert!(context.read_file("report/figures/correlations.svg").contains("Pooled correlation"));

    // With one stimulus, pooled correlation is the noise correlation itself.
    context.write_file("one.csv", generate_counts_csv(0, &["a"], 30, 8));
    context.run_ok("analyze one.csv --out report");
    assert!(!context.read_file("report/figures/correlations.svg").contains("Pooled correlation"));
}

#[test]
fn intervals_over_recordings_are_bounded_and_undefined_for_ties() {
    let context = TestContext::default();
    let create_csv = |sign: i32, gain: i32| {
        let rows =
            (0..10).map(|trial| format!("a,{trial},{},{}\n", gain * (1 + trial), gain * (10 + sign * trial)));
        format!("stimulus,trial,u0,u1\n{}", String::from_iter(rows))
    };
    context.write_file("positive.csv", create_csv(1, 1));
    context.write_file("negative.csv", create_csv(-1, 9));
    let summary = context.run_json("analyze positive.csv negative.csv");
    assert_eq!(
        [&summary["noise_corr_low"], &summary["noise_corr_high"], &summary["fano_low"]],
        [-1.0, 1.0, 0.0]
    );

    context.write_file("copy.csv", create_csv(1, 1));
    let summary = context.run_json("analyze positive.csv copy.csv");
    assert!(summary["fano"].is_f64() && summary["fano_low"].is_null() && summary["fano_high"].is_null());
}

#[test]
fn wide_and_long_recordings_finish_under_an_address_space_limit() {
    // Without blocked computation, each case requires over 1.3 GB.
    for (trial_count, neuron_count) in [(12, 4200), (130_000, 2)] {
        let context = TestContext::default();
        context.write_file("counts.csv", generate_counts_csv(0, &["a", "b"], trial_count, neuron_count));
        let mut command = Command::new("sh");
        command
            .args(["-c", r#"ulimit -v 1800000 && exec "$0" analyze counts.csv --json"#])
            .arg(get_binary_path("mcctl"));
        let output =
            command.current_dir(context.resolve_path("")).env("MALLOC_ARENA_MAX", "4").output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let summary: Value = serde_json::from_slice(&output.stdout).unwrap();
        let [fano_low, fano_high] =
            ["fano_low", "fano_high"].map(|field_name| summary[field_name].as_f64().unwrap());
        assert!(fano_low < 8.25 / 4.5 + 0.01 && 8.25 / 4.5 - 0.01 < fano_high, "{fano_low} {fano_high}");
        assert!(summary["noise_corr"].as_f64().unwrap().abs() < 0.01);
    }
}

#[test]
fn memory_limit_preserves_results_or_fails_with_suggested_flags() {
    let create_context = |memory_limit_mib: usize| {
        let context = TestContext::default().with_env("SLURM_MEM_PER_NODE", memory_limit_mib);
        context.write_file("counts.csv", generate_counts_csv(0, &["a", "b", "c"], 12, 1500));
        context
    };
    let expected = create_context(100_000).run_json("analyze counts.csv");
    assert_eq!(create_context(180).run_json("analyze counts.csv"), expected);

    let context = create_context(100);
    let error_message = context.run_failing(2, "analyze counts.csv --out report");
    assert!(
        error_message.contains("granted 100 MiB") && error_message.contains("or pass --basic"),
        "{error_message}"
    );
    assert!(!context.resolve_path("report").exists());
    assert_eq!(context.run_json("analyze counts.csv --basic")["noise_corr"], expected["noise_corr"]);
}

#[test]
fn detrending_over_memory_limit_fails_and_lower_degree_succeeds() {
    let context = TestContext::default().with_env("SLURM_MEM_PER_NODE", 200);
    context.write_file("counts.csv", generate_counts_csv(0, &["a", "b"], 50_000, 2));
    let error_message = context.run_failing(2, "analyze counts.csv --basic --detrend=50");
    assert!(
        error_message.contains("--detrend on 100000 trials requires 277 MiB")
            && error_message.contains("--detrend=1"),
        "{error_message}"
    );
    let fano = context.run_json("analyze counts.csv --basic --detrend=1")["fano"].as_f64().unwrap();
    assert!((fano - 8.25 / 4.5).abs() < 0.05, "{fano}");
}
