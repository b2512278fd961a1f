//! `analyze` and `compare`.

use mcctl_spec::random::RngKey;
use mcctl_system_tests::{TINY_SWEEP, TestContext};
use serde_json::{Value, json};

const NEURON_COUNT: usize = 14;

/// Returns a wide-format CSV. Each trial has a noise term shared by all neurons, and neuron 0 responds only
/// once.
fn generate_recording_csv(labels: &[&str], trial_count: usize, drift: f64) -> String {
    let neuron_names = Vec::from_iter((0..NEURON_COUNT).map(|neuron| format!("unit{neuron}")));
    let mut lines = vec![format!("orientation,{}", neuron_names.join(","))];
    for (row_index, stimulus) in (0..labels.len()).cycle().take(trial_count * labels.len()).enumerate() {
        let key = RngKey(1).fold_in(row_index);
        let generate_count = |neuron: usize| match neuron {
            0 => f64::from(row_index == 0),
            _ => {
                20.0 + (neuron * stimulus % 5) as f64
                    + key.normal(99)
                    + 2.0 * key.normal(neuron as u64)
                    + drift * row_index as f64
            }
        };
        let counts = Vec::from_iter((0..NEURON_COUNT).map(|neuron| generate_count(neuron).to_string()));
        lines.push(format!("{},{}", labels[stimulus], counts.join(",")));
    }
    lines.join("\n")
}

fn interval_contains(summary: &Value, statistic_name: &str, expected: f64) -> bool {
    let [low, high] =
        ["low", "high"].map(|bound| summary[format!("{statistic_name}_{bound}")].as_f64().unwrap());
    (low..high).contains(&expected)
}

#[test]
fn analyze_identical_ramps_writes_no_home_or_report() {
    let context = TestContext::default();
    context.write_file("ramps.csv", "x,y\n1,1\n2,2\n3,3\n");
    let summary = context.run_json("analyze ramps.csv");
    assert_eq!(
        [&summary["fano"], &summary["signal_corr"], &summary["top_mode_share"]],
        [&json!(0.5), &Value::Null, &Value::Null]
    );
    assert!((summary["noise_corr"].as_f64().unwrap() - 1.0).abs() < 1e-12);
    assert_eq!(std::fs::read_dir(context.resolve_path("")).unwrap().count(), 1);
}

#[test]
fn flags_exclude_blank_trials_silent_neurons_and_drift() {
    let context = TestContext::default();
    context.write_file("stationary.csv", generate_recording_csv(&["0", "45", "90", "grey"], 150, 0.0));
    context.write_file("drifting.csv", generate_recording_csv(&["0", "45", "90", "grey"], 150, 0.02));
    let stationary_summary =
        context.run_json("analyze stationary.csv --blank GREY --min-rate 1 --out report");
    assert_eq!(
        [&stationary_summary["stimuli"], &stationary_summary["neurons"], &stationary_summary["factors"]],
        [3, NEURON_COUNT - 1, 1]
    );
    assert!(
        interval_contains(&stationary_summary, "noise_corr", 0.2)
            && interval_contains(&stationary_summary, "spontaneous_corr", 0.2),
        "{stationary_summary:#}"
    );
    assert!(
        stationary_summary["fisher_information"].as_f64().unwrap() > 0.0
            && stationary_summary["fano_matched"].is_number()
    );
    assert_eq!(context.read_table("tuning").len(), 3 * (NEURON_COUNT - 1));
    assert_eq!(
        context.read_table("variability")[0]["noise_corr"],
        stationary_summary["noise_corr"].to_string()
    );
    assert!(
        ["modes", "information", "geometry", "tuning"]
            .iter()
            .all(|name| context.resolve_path(&format!("report/figures/{name}.svg")).exists())
    );

    let flags = "--blank grey --min-rate 1";
    assert!(context.run_json(&format!("analyze drifting.csv {flags}"))["noise_corr"].as_f64().unwrap() > 0.6);
    assert!(interval_contains(
        &context.run_json(&format!("analyze drifting.csv {flags} --detrend")),
        "noise_corr",
        0.2
    ));
    let combined_summary =
        context.run_json(&format!("analyze stationary.csv drifting.csv {flags} --out report"));
    assert_eq!(combined_summary["recordings"][0]["noise_corr"], stationary_summary["noise_corr"]);
    assert!(
        combined_summary["noise_corr"].as_f64() > stationary_summary["noise_corr"].as_f64()
            && context.read_table("variability").len() == 2
    );
    context.write_file("unlabelled.csv", context.read_file("stationary.csv").replace("grey", ""));
    assert_eq!(
        context.run_json("analyze unlabelled.csv --blank nan --min-rate 1")["spontaneous_corr"],
        stationary_summary["spontaneous_corr"]
    );
    let one_thread_context = TestContext::default().with_env("RAYON_NUM_THREADS", 1);
    one_thread_context.write_file("stationary.csv", context.read_file("stationary.csv"));
    assert_eq!(
        one_thread_context.run_json(&format!("analyze stationary.csv {flags}"))["information"],
        stationary_summary["information"]
    );
}

#[test]
fn negative_responses_have_correlations_but_no_fano_factor() {
    let context = TestContext::default();
    context.write_file("scores.csv", generate_recording_csv(&["a"], 60, -1.0));
    let summary = context.run_json("analyze scores.csv --out report");
    assert!(summary["fano"].is_null() && summary["cv2"].is_null() && summary["fano_low"].is_null());
    assert!(summary["noise_corr"].is_number() && summary["top_mode_share"].is_number());
    assert!(context.read_file("report/index.html").contains("there is no Fano factor"));
}

#[test]
fn rates_have_a_fano_factor_only_with_a_window() {
    let context = TestContext::default();
    context.write_file("rates.csv", "a (Hz),b (Hz)\n4,4\n8,8\n12,12\n");
    let summary = context.run_json("analyze rates.csv");
    assert!(summary["fano"].is_null() && summary["noise_corr"].is_number(), "{summary:#}");
    assert_eq!(context.run_json("analyze rates.csv --window 0:0.25")["fano"], 0.5);
}

#[test]
fn by_flag_creates_one_recording_per_session() {
    let context = TestContext::default();
    context.write_file("days.csv", "session,u1\nmon,1\nmon,2\nmon,3\ntue,2\ntue,4\ntue,6\n");
    assert!(context.run_failing(2, "analyze days.csv").contains("--by session"));
    let summary = context.run_json("analyze days.csv --by session --out report");
    assert_eq!([0, 1].map(|index| summary["recordings"][index]["fano"].clone()), [0.5, 1.0]);
    assert_eq!(summary["fano"], 0.75);
    assert!(context.read_file("report/tables/variability.csv").contains("days.csv [session=tue]"));
}

#[test]
fn invalid_analysis_input_exits_2_with_the_cause() {
    let context = TestContext::default();
    context.write_file("good.csv", generate_recording_csv(&["left", "right"], 10, 0.0));
    context.write_file("once.csv", generate_recording_csv(&["left", "right"], 1, 0.0));
    for (arguments, expected_message) in [
        ("good.csv --blank grey", "the labels are: left, right"),
        ("good.csv --min-rate 99", "leaves no neuron"),
        ("good.csv --parameter orientation", "must name a numeric column"),
        ("good.csv --step 1", "consecutively numbered"),
        ("good.csv absent.npy", "absent.npy"),
        ("once.csv", "no stimulus has more than one trial"),
    ] {
        let error_message = context.run_failing(2, &format!("analyze {arguments}"));
        assert!(error_message.contains(expected_message), "{error_message}");
    }
}

#[test]
fn labels_are_escaped_in_html_and_csv() {
    let context = TestContext::default();
    context.write_file("<b>.csv", generate_recording_csv(&["=1+1", "<script>x</script>"], 10, 0.0));
    context.run_ok("analyze <b>.csv --out report");
    let file_contents =
        ["index.html", "figures/tuning.svg"].map(|name| context.read_file(&format!("report/{name}")));
    assert!(file_contents.iter().all(|text| !text.contains("<script") && !text.contains("<b>.csv")));
    assert!(context.read_table("stimuli").iter().any(|row| row["stimulus"] == "'=1+1"));
}

#[test]
fn compare_ranks_the_source_of_exported_trials_first() {
    let context = TestContext::default();
    let grid_toml = "train = { epochs = 2, learning_rate = 1e-2 }\ngrid.'model.dropout' = [0.2, 0.5]";
    context.run_sweep(&format!(
        "{TINY_SWEEP}{grid_toml}\nvariability = {{ epochs = [0, 2], stimuli = 6, trials = 80 }}"
    ));
    for (dropout_rate, fold, epoch, layer, format) in [(0.2, 1, 2, 2, "npy"), (0.5, 0, 0, 3, "mat")] {
        let selector = format!("--model model.dropout={dropout_rate} --fold {fold} --epoch {epoch}");
        context.run_ok(&format!("export sweep {selector} --trials --format {format} --out exported"));
        let file_arguments = if format == "npy" {
            format!("layer_{layer}.npy")
        } else {
            format!("trials.mat --variable layer_{layer}")
        };
        for flag in ["", "--same-stimuli"] {
            let summary =
                context.run_json(&format!("compare sweep exported/{file_arguments} --out report {flag}"));
            let [first_ranked_row, second_ranked_row] = [0, 1].map(|rank| &summary["ranking"][rank]);
            let actual = ["model.dropout", "fold", "epoch", "layer", "distance"]
                .map(|key| first_ranked_row[key].clone());
            assert_eq!(json!(actual), json!([dropout_rate, fold, epoch, layer, 0.0]), "{summary:#}");
            assert!(
                second_ranked_row["distance_high"].as_f64() > second_ranked_row["distance"].as_f64()
                    && second_ranked_row["distance_low"].as_f64() > Some(0.0)
            );
            assert_eq!(
                [summary["same_stimuli"] == true, summary["units"]["signal_corr"].is_number()],
                [!flag.is_empty(); 2]
            );
        }
    }
    assert!(
        !context.resolve_path("exported/layer_2.npy").exists() && context.read_table("ranking").len() == 16
    );
}

#[test]
fn stimuli_are_matched_by_label_and_poisson_noise_reduces_correlations() {
    let context = TestContext::default();
    context.run_sweep(&format!("{TINY_SWEEP}train.epochs = 1\nstimuli.bars.orientation = [0, 30, 45, 90]\nvariability = {{ stimuli = 'bars', trials = 9 }}"));
    context.write_file("same.csv", generate_recording_csv(&["90", "0", "45.0"], 200, 0.0));
    context.write_file("other.csv", generate_recording_csv(&["90", "0", "10"], 200, 0.0));
    let [baseline_summary, poisson_summary] = ["", "--poisson"]
        .map(|flag| context.run_json(&format!("compare sweep same.csv --min-rate 1 {flag}")));
    assert!(
        baseline_summary["same_stimuli"] == true
            && baseline_summary["neurons"] == NEURON_COUNT - 1
            && baseline_summary["stimuli"] == 3
    );
    let sum_correlation_sd = |summary: &Value| {
        summary["ranking"]
            .as_array()
            .unwrap()
            .iter()
            .map(|row| row["noise_corr_sd"].as_f64().unwrap())
            .sum::<f64>()
    };
    assert!(
        sum_correlation_sd(&poisson_summary) < sum_correlation_sd(&baseline_summary),
        "{baseline_summary:#} {poisson_summary:#}"
    );
    assert!(context.run_ok("compare sweep other.csv").contains("The stimuli differ"));
    assert!(
        context
            .run_failing(2, "compare sweep other.csv --same-stimuli")
            .contains("has 4 stimuli, but the recording has 3")
    );
    assert!(context.run_failing(2, "compare sweep other.csv --epoch 7").contains("nothing to compare"));
}

#[test]
fn analyses_with_different_stimuli_are_ranked_separately() {
    let context = TestContext::default();
    context.write_file("recording.csv", generate_recording_csv(&["90", "0", "45"], 60, 0.0));
    for (stimuli, expected_analyses) in
        [("4", json!(["variability"])), ("'bars'", json!(["population", "variability"]))]
    {
        context.run_sweep(&format!(
            "{TINY_SWEEP}train.epochs = 1\nstimuli.bars.orientation = [0, 30, 60]\n\
             variability = {{ stimuli = 4, trials = 9 }}\npopulation = {{ stimuli = {stimuli}, trials = 9 }}"
        ));
        context.run_ok("compare sweep recording.csv --min-rate 1 --fold 0 --out report");
        let rows = context.read_table("ranking");
        assert!(
            rows.iter()
                .all(|row| row["distance_over_folds"] == row["distance"] && !row["distance"].is_empty())
        );
        assert_eq!(
            json!(std::collections::BTreeSet::from_iter(rows.iter().map(|row| &row["analysis"]))),
            expected_analyses
        );
    }
}
