//! Tests the reports of small end-to-end sweeps: in a browser, with markup in names, and with few measurements.

#[path = "../browser/mod.rs"]
mod browser;
#[path = "report/recordings.rs"]
mod recordings;

use browser::Page;
use mcctl_system_tests::{ALL_ANALYSES, TestContext};
use serde_json::{Value, json};

const INJECTION_STRING: &str = r#"</script><b>&"=1+1"#;
const LAST_EPOCH_ANALYSES_TOML: &str =
    "variability = { stimuli = 4, trials = 60 }\nshuffle = { images = 10, trials = 10 }";

/// Returns the TOML of a minimal sweep, followed by `extra_lines`.
fn format_sweep_toml(fold_count: usize, extra_lines: &[&str]) -> String {
    let data_setting = format!("data = {{ source = 'gratings', limit = 120, folds = {fold_count} }}");
    let base_lines =
        [&data_setting, "model.channels = [[4], [24]]", "train.epochs = 2", "cluster.kind = 'local'"];
    [&base_lines, extra_lines].concat().join("\n")
}

fn run_sweep_with_report(sweep_toml: &str) -> TestContext {
    let context = TestContext::default();
    context.run_sweep(sweep_toml);
    context
}

fn find_claim(context: &TestContext, prefix: &str) -> Value {
    let claims = context.read_summary()["scorecard"]["claims"].take();
    claims
        .as_array()
        .unwrap()
        .iter()
        .find(|claim| claim["claim"].as_str().unwrap().starts_with(prefix))
        .unwrap()
        .clone()
}

fn read_column(context: &TestContext, table_name: &str, column_name: &str) -> Vec<String> {
    context.read_table(table_name).iter().map(|row| row[column_name].clone()).collect()
}

/// Asserts that the page contains `expected_phrases`, and no non-finite number.
#[track_caller]
fn assert_page_contains(context: &TestContext, expected_phrases: &[&str]) {
    let page_html = context.read_file("report/index.html");
    expected_phrases
        .iter()
        .for_each(|phrase| assert!(page_html.contains(phrase), "the page does not contain {phrase:?}"));
    assert!(
        !page_html
            .split(|character: char| !character.is_alphabetic())
            .any(|word| ["NaN", "inf"].contains(&word))
    );
}

#[test]
fn selector_works_offline_and_names_are_escaped() {
    let name_setting = format!("name = '{INJECTION_STRING}'");
    let model_settings = format!(
        "[grid]\n'train.l2' = [1e-2, 1e-4]\n\
         [[variant]]\n{name_setting}\ntrain.batch_size = 20\n[[variant]]\nname = '=1+1'\nmodel.dropout = 0.2"
    );
    let context =
        run_sweep_with_report(&format_sweep_toml(2, &[&name_setting, ALL_ANALYSES, &model_settings]));
    let mut page = Page::open(&context.resolve_path("report/index.html"));
    assert_eq!(page.evaluate("document.querySelector('h1').textContent"), INJECTION_STRING);
    assert_eq!(
        page.evaluate("[document.scripts.length, document.querySelector('section').id]"),
        json!([1, "scorecard"])
    );

    let labels = ["train.l2=0.0001", "train.l2=0.01", INJECTION_STRING, "=1+1"];
    page.evaluate("document.querySelector('select').focus()");
    for label in labels {
        assert_eq!(page.evaluate("document.querySelector('select').selectedOptions[0].text"), label);
        let visible_titles_expression = "[...document.querySelectorAll('svg')].filter(svg => svg.checkVisibility())\
            .map(svg => svg.querySelector('title').textContent).filter(title => title.startsWith('Figure 2.'))";
        let title = format!("Figure 2. Variability of single neurons ({INJECTION_STRING}, {label})");
        assert_eq!(page.evaluate(visible_titles_expression), json!([title]));
        page.press_key("ArrowDown", 40);
    }

    let links = page.evaluate(
        "[...document.links].map(link => link.getAttribute('href')).filter(href => href[0] != '#')",
    );
    let links = Vec::from_iter(links.as_array().unwrap().iter().map(|link| link.as_str().unwrap()));
    assert!(
        links.contains(&"figures/figure-6.svg")
            && links.iter().all(|link| context.resolve_path("report").join(link).exists())
    );
    for link in links.iter().filter(|link| link.ends_with(".svg")) {
        let parse_expression = format!(
            "new DOMParser().parseFromString({}, 'image/svg+xml')",
            json!(context.read_file(&format!("report/{link}")))
        );
        let expression = format!(
            "[...{parse_expression}.querySelectorAll('parsererror, script, b, title')].map(element => element.textContent)"
        );
        let element_texts = page.evaluate(&expression);
        assert!(
            matches!(&element_texts.as_array().unwrap()[..], [title] if title.as_str().unwrap().contains(INJECTION_STRING)),
            "{element_texts}"
        );
    }
    assert_eq!(page.list_console_events(), Vec::<&Value>::new());
    let request_urls = page.list_request_urls();
    assert!(
        matches!(request_urls[..], [url] if url.starts_with("file://") && url.ends_with("/index.html")),
        "{request_urls:?}"
    );

    for table_name in ["variability", "figures"] {
        let mut variant_names = read_column(&context, table_name, "variant");
        variant_names.sort();
        variant_names.dedup();
        assert_eq!(variant_names, ["", "'=1+1", INJECTION_STRING]);
    }
}

#[test]
fn single_fold_and_its_exported_weights_are_scored_over_stimuli() {
    let context = run_sweep_with_report(&format_sweep_toml(1, &[LAST_EPOCH_ANALYSES_TOML]));
    let fano_check = find_claim(&context, "The last layer's Fano")["checks"][0].take();
    assert_eq!(fano_check["over"], "stimuli");
    assert_eq!(find_claim(&context, "Shuffling lifts")["verdict"], "inconclusive (one network)");
    assert_page_contains(
        &context,
        &["a t-test needs at least two folds", "over 4 stimuli", "This is not the paper"],
    );
    let stdout = context.run_ok("report sweep");
    assert!(stdout.contains("claims: holds 0, does not hold 0, inconclusive 0,"), "{stdout}");
    assert!(stdout.contains("; in one network only: holds "), "{stdout}");

    context.run_ok("export sweep --out exported");
    context.run_sweep(&format_sweep_toml(
        1,
        &[LAST_EPOCH_ANALYSES_TOML, "model.weights = 'exported/weights.safetensors'"],
    ));
    assert_page_contains(&context, &["weights were imported"]);
    assert!(!context.read_file("report/index.html").contains("we trained"));
    assert_eq!(find_claim(&context, "The Fano factor falls with training")["verdict"], "not measured");
    assert_eq!(find_claim(&context, "The last layer's Fano")["checks"][0]["ours"], fano_check["ours"]);
}

#[test]
fn imported_weights_count_as_one_network_across_seeds() {
    let context = run_sweep_with_report(&format_sweep_toml(1, &[]));
    context.run_ok("export sweep --out exported");
    context.run_sweep(&format_sweep_toml(
        1,
        &[LAST_EPOCH_ANALYSES_TOML, "model.weights = 'exported/weights.safetensors'", "grid.seed = [0, 1]"],
    ));
    let fano_claim = find_claim(&context, "The last layer's Fano");
    assert_eq!(
        (&fano_claim["checks"][0]["over"], &fano_claim["checks"][0]["networks"]),
        (&json!("seeds"), &json!(1))
    );
    assert!(fano_claim["verdict"].as_str().unwrap().ends_with("(one network)"));
}

#[test]
fn accuracies_over_different_images_have_different_names() {
    let context = run_sweep_with_report(&format_sweep_toml(2, &["accuracy = { images = 7, trials = 3 }"]));
    let stdout = context.run_ok("report sweep");
    let get_image_and_trial_counts = |metric_name: &str| {
        let mut lines = stdout.lines().skip_while(|line| !line.contains(metric_name));
        Vec::from_iter(lines.nth(1).unwrap().split_whitespace().skip(3).take(2))
    };
    assert_eq!(
        [get_image_and_trial_counts("test_accuracy"), get_image_and_trial_counts("single_trial")],
        [["60", "1"], ["7", "3"]]
    );
    assert_page_contains(
        &context,
        &["Test accuracy over 1 trial of every test image", "3 trials of each of 7 test images"],
    );
}

#[test]
fn control_characters_in_variant_names_are_escaped() {
    let name_setting = r#"name = "a\u202eb\uffff""#;
    let context = TestContext::default();
    context.write_file(
        "sweep.toml",
        format_sweep_toml(2, &[&format!("[[variant]]\n{name_setting}\ntrain.l2 = 1e-3")]),
    );
    let output = context.run("run sweep.toml --out report");
    assert!(output.stdout.contains(r"a\u202eb\uffff"), "{}{}", output.stdout, output.stderr);
    recordings::assert_no_control_characters(&context, &(output.stdout + &output.stderr));
}

#[test]
fn without_dropout_variability_is_undefined_not_zero() {
    let context =
        run_sweep_with_report(&format_sweep_toml(2, &[LAST_EPOCH_ANALYSES_TOML, "model.dropout = 0"]));
    assert_page_contains(&context, &["Without dropout every trial is the same"]);
    assert_eq!(read_column(&context, "variability", "fano"), ["", ""]);
    assert_eq!(find_claim(&context, "The last layer's Fano")["verdict"], "not measured");
    assert_eq!(find_claim(&context, "Shuffling lifts")["verdict"], "inconclusive");
    assert!(!context.resolve_path("report/figures/figure-2.svg").exists());
}

#[test]
fn diverged_point_is_listed_and_other_points_are_scored() {
    let context = TestContext::default();
    context.write_file(
        "sweep.toml",
        format_sweep_toml(2, &[LAST_EPOCH_ANALYSES_TOML, "[grid]\n'train.learning_rate' = [1e30, 1e-3]"]),
    );
    context.run_failing(1, "run sweep.toml --out report");
    assert_page_contains(
        &context,
        &["This report is partial", "for 2 of 4 models", "training diverged at epoch"],
    );
    assert_eq!(find_claim(&context, "Test accuracy")["checks"][0]["n"], 2);
}

#[test]
fn with_no_analyses_only_accuracy_is_scored() {
    let context = run_sweep_with_report(&format_sweep_toml(2, &[]));
    let verdicts = read_column(&context, "scorecard", "verdict");
    assert!(verdicts[0] != "not measured" && verdicts[1..].iter().all(|verdict| verdict == "not measured"));
    assert_page_contains(&context, &["Not measured. It requires: [saturation]", "Every task has its result"]);
    assert!(context.resolve_path("report/figures/figure-s1.svg").exists());
}
