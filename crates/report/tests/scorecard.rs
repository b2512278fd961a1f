//! Tests reports of synthetic results, for the built-in presets and for custom grids.

mod synthetic;

use std::fs;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use mcctl_results::SweepResults;
use mcctl_store::{JournalIndex, Store};
use serde_json::Value;
use synthetic::Scenario;
use tempfile::{TempDir, tempdir};

const PAPER_PRESET_TOML: &str = include_str!("../../../cli/presets/paper.toml");
const SUPPLEMENT_PRESET_TOML: &str = include_str!("../../../cli/presets/supplement.toml");
const SMALL_SWEEP_TOML: &str = "model.channels = [[16, 16], [16, 16]]\nvariability.stimuli = 5\n";

struct TestReport {
    directory: TempDir,
    store: Store,
    summary: Value,
}

impl TestReport {
    fn generate(sweep_toml: &str, scenario: Scenario) -> Self {
        let directory = tempdir().unwrap();
        let store = synthetic::populate_store(
            &directory.path().join("home"),
            &synthetic::create_plan(sweep_toml),
            scenario,
        );
        let summary = write_report(&store, &directory.path().join("report"));
        Self { directory, store, summary }
    }

    fn get_output_path(&self, name: &str) -> PathBuf {
        self.directory.path().join("report").join(name)
    }

    fn read_page(&self) -> String {
        fs::read_to_string(self.get_output_path("index.html")).unwrap()
    }

    fn get_claims(&self) -> &[Value] {
        self.summary["scorecard"]["claims"].as_array().unwrap()
    }

    fn find_claim(&self, prefix: &str) -> &Value {
        self.get_claims().iter().find(|claim| claim["claim"].as_str().unwrap().starts_with(prefix)).unwrap()
    }

    /// Joins the figure numbers of the claims with `verdict`, in one network or in several.
    fn join_figures_with_verdict(&self, verdict: &str) -> String {
        self.get_claims()
            .iter()
            .filter(|claim| has_verdict(claim, verdict))
            .map(|claim| claim["figure"].as_str().unwrap())
            .join("; ")
    }
}

fn has_verdict(claim: &Value, verdict: &str) -> bool {
    claim["verdict"].as_str().unwrap().starts_with(verdict)
}

fn write_report(store: &Store, output_directory: &Path) -> Value {
    let journal_index = JournalIndex::read(store).unwrap();
    mcctl_report::write_report(
        &SweepResults::load(&journal_index, &journal_index.sweeps()[0]).unwrap(),
        output_directory,
    )
    .unwrap();
    serde_json::from_slice(&fs::read(output_directory.join("summary.json")).unwrap()).unwrap()
}

fn reduce_stimulus_count(preset: &str) -> String {
    preset.replace("stimuli = 100", "stimuli = 8")
}

#[test]
fn supplement_preset_evaluates_every_claim_and_renders_every_figure() {
    let report = TestReport::generate(&reduce_stimulus_count(SUPPLEMENT_PRESET_TOML), Scenario::PAPER);
    let failing_claims =
        report.get_claims().iter().filter(|claim| !has_verdict(claim, "holds")).collect_vec();
    assert!(failing_claims.is_empty(), "{failing_claims:#?}");
    assert_eq!(
        report.summary["scorecard"]["departures"],
        serde_json::json!(["The number of stimuli is 8, not 100."])
    );
    for figure in (2..=6).map(|number| number.to_string()).chain((1..=13).map(|number| format!("s{number}")))
    {
        assert!(report.get_output_path(&format!("figures/figure-{figure}.svg")).exists(), "{figure}");
    }
    assert_eq!(report.find_claim("More L2 shrinks the weights")["checks"][0]["over"], "folds");
}

#[test]
fn single_network_verdicts_are_labeled_and_counted_separately() {
    let report = TestReport::generate(&format!("data.folds = 1\n{SMALL_SWEEP_TOML}"), Scenario::PAPER);
    for claim in report.get_claims() {
        let verdict = claim["verdict"].as_str().unwrap();
        assert!(verdict == "not measured" || verdict.ends_with(" (one network)"), "{claim}");
    }
    let depth_claim = report.find_claim("The Fano factor rises with depth");
    assert_eq!(depth_claim["verdict"], "holds (one network)");
    assert_eq!(
        (&depth_claim["checks"][0]["over"], &depth_claim["checks"][0]["networks"]),
        (&"stimuli".into(), &1.into())
    );
    // 82% is inside the tolerance range, but has no interval.
    assert_eq!(report.find_claim("Test accuracy")["verdict"], "inconclusive (one network)");
    let page = report.read_page();
    assert!(page.contains(">holds</span>&nbsp;0,") && page.contains("Counted separately"));
}

#[test]
fn confounded_claims_are_not_measured() {
    let create_report = |base_toml: &str, second_setting: &str| {
        let variant_settings = [
            "model.dropout = 0.2",
            "train.l2 = 1e-3",
            "model.channels = [[16, 16, 16], [16, 16, 16]]",
            "model.dropout = [0.5, 0.5, 0.5, 0.5]",
            "variability.contrast = [0.5]",
        ];
        let variant_sections = (0..).zip(variant_settings).map(|(index, setting): (u32, _)| {
            format!("[[variant]]\nname = 'v{index}'\n{setting}\n{second_setting}\n")
        });
        TestReport::generate(
            &format!("data.folds = 3\n{SMALL_SWEEP_TOML}{base_toml}\n{}", variant_sections.format("")),
            Scenario::PAPER,
        )
    };
    let claim_prefixes = [
        "Training dropout changes",
        "More L2 shrinks the Fano",
        "Less L2 leaves",
        "In a deeper network, the Fano",
        "In a deeper network, the last",
        "The last layer's correlation depends on whether",
        "The Fano factor rises with contrast",
    ];
    let count_measured_claims = |report: &TestReport| {
        claim_prefixes.iter().filter(|claim| report.find_claim(claim)["verdict"] != "not measured").count()
    };
    for second_setting in [
        "variability.test_dropout = [0.3]",
        "variability.test_dropout = [0.5]\nvariability.trials = 50",
        "variability.test_dropout = [0.5]\nvariability.stimuli = 6",
        "variability.test_dropout = [0.5]\nvariability.input_noise = [0.1]",
    ] {
        let report = create_report("", second_setting);
        assert_eq!(count_measured_claims(&report), 0, "{second_setting}");
        assert!(
            report.find_claim(claim_prefixes[0])["note"]
                .as_str()
                .unwrap()
                .contains("variability.test_dropout")
        );
        assert_eq!(report.find_claim("More L2 shrinks the weights")["verdict"], "holds");
    }
    let matched_report = create_report("", "variability.test_dropout = [0.5]");
    assert_eq!(count_measured_claims(&matched_report), claim_prefixes.len());
    // At any shared test rate, training at 0.2 multiplies the synthetic Fano factor by exp(-0.3).
    for report in [
        matched_report,
        create_report("variability.test_dropout = [0.5, 0.3]", "variability.test_dropout = [0.3]"),
    ] {
        let change = report.find_claim(claim_prefixes[0])["checks"][0]["ours"].as_f64().unwrap();
        assert!((change - (-0.3f64).exp_m1()).abs() < 0.005, "{change}");
    }
}

#[test]
fn single_stimulus_omits_tuning_claims_and_figures() {
    let report =
        TestReport::generate("model.channels = [[16, 16]]\nvariability.stimuli = 1", Scenario::PAPER);
    assert_eq!(
        report.find_claim("Noise and spontaneous correlation rise with pooled")["verdict"],
        "not measured"
    );
    assert!(!fs::read_to_string(report.get_output_path("figures/figure-3.svg")).unwrap().contains("Pooled"));
    assert!(!report.get_output_path("figures/figure-s7.svg").exists());
}

#[test]
fn accuracies_over_different_images_are_reported_separately() {
    let report = TestReport::generate(
        &format!("{SMALL_SWEEP_TOML}accuracy = {{ images = 50, folds = [0, 1] }}"),
        Scenario::PAPER,
    );
    let point = &report.summary["points"][0];
    let describe_entry =
        |entry: &Value| format!("{} {} {}", entry["source"], entry["images"], entry["folds"]);
    let list_entries = |name: &str| point[name].as_array().unwrap().iter().map(describe_entry).collect_vec();
    assert_eq!(list_entries("accuracy"), [r#""accuracy" 50 [0,1]"#, r#""training" 10000 [2,3,4,5]"#]);
    assert_eq!(list_entries("test_accuracy"), [r#""training" 10000 [0,1,2,3,4,5]"#]);
    assert_eq!(
        report.find_claim("Test accuracy")["checks"][0]["ours"],
        point["test_accuracy"][0]["test_accuracy"]["mean"]
    );
    let accuracy_csv = fs::read_to_string(report.get_output_path("tables/accuracy.csv")).unwrap();
    assert!(accuracy_csv.starts_with(
        "variant,fold,epoch,test_dropout,deterministic,single_trial,averaged,images,trials,source\n"
    ));
    assert!(accuracy_csv.contains(",50,30,accuracy\n") && accuracy_csv.contains(",10000,1,training\n"));
}

#[test]
fn reversed_trends_do_not_hold() {
    let report = TestReport::generate(
        &reduce_stimulus_count(SUPPLEMENT_PRESET_TOML),
        Scenario { trend_sign: -1.0, ..Scenario::PAPER },
    );
    // Claims about values, signs, two-sided differences and pairwise relations do not depend on `trend_sign`.
    let expected_figures = "text, S1; 2A; 2A; 3A; 3D, S7; 3D, S7; 3E, S7; 3E, S7; 4; 5A; S2; S6; S6";
    assert_eq!(report.join_figures_with_verdict("holds"), expected_figures);
    // Every fold peaks at the last epoch, and tied replicates have no confidence interval.
    assert_eq!(report.join_figures_with_verdict("inconclusive"), "3B");
    assert_eq!(report.join_figures_with_verdict("not measured"), "");
}

#[test]
fn supplement_preset_reuses_all_paper_tasks() {
    let [paper_plan, mut supplement_plan] = [PAPER_PRESET_TOML, SUPPLEMENT_PRESET_TOML]
        .map(|preset| synthetic::create_plan(&reduce_stimulus_count(preset)));
    let directory = tempdir().unwrap();
    let journal_index =
        JournalIndex::read(&synthetic::populate_store(directory.path(), &paper_plan, Scenario::PAPER))
            .unwrap();
    assert_eq!(
        journal_index.compute_workloads(&supplement_plan).1.task_count,
        journal_index.compute_workloads(&paper_plan).0.task_count
    );
    assert_eq!(supplement_plan.get_schedule(0).retained_epochs, paper_plan.get_schedule(0).retained_epochs);
    assert!(!journal_index.choose_retrain_indices(&mut supplement_plan));
    assert_eq!(synthetic::create_plan(include_str!("../../../cli/presets/quick.toml")).count_models(), 3);
}

#[test]
fn partial_sweep_is_plotted_and_scored_only_on_completed_epochs() {
    let report = TestReport::generate(
        &reduce_stimulus_count(PAPER_PRESET_TOML),
        Scenario { last_completed_epoch: 47, ..Scenario::PAPER },
    );
    // Only these two claims depend solely on the epochs before 50.
    assert_eq!(report.join_figures_with_verdict("holds"), "5A; S11");
    assert_eq!(report.join_figures_with_verdict("does not hold"), "");
    assert_eq!(report.summary["complete"], false);
    let page = report.read_page();
    assert!(
        page.contains("This report is partial") && page.contains("fold 5: training is missing at epoch 48")
    );
    assert!(fs::read_to_string(report.get_output_path("figures/figure-2.svg")).unwrap().contains("Epoch 45"));
}

#[test]
fn grid_is_scored_at_paper_settings_over_seeds() {
    let grid_toml = "[grid]\nseed = [0, 1, 2]\n'train.l2' = [1e-3, 1e-4]\n'model.dropout' = [0.2, 0.5]";
    let report = TestReport::generate(
        &format!("data.folds = 2\nvariability.test_dropout = [0.5]\n{SMALL_SWEEP_TOML}{grid_toml}"),
        Scenario::PAPER,
    );
    assert_eq!(report.summary["scorecard"]["point"], "train.l2=0.0001 model.dropout=0.5");
    for claim in
        ["Training dropout changes", "More L2 shrinks the weights"].map(|prefix| report.find_claim(prefix))
    {
        assert_eq!(claim["verdict"], "holds");
        assert_eq!((&claim["checks"][0]["over"], &claim["checks"][0]["n"]), (&"seeds".into(), &3.into()));
    }
    assert_eq!(report.find_claim("Noise correlation in late layers peaks")["verdict"], "not measured");
    assert_eq!(report.read_page().matches("<option").count(), 4);
    assert!(
        report.get_output_path("figures/along-seed.svg").exists()
            && report.get_output_path("figures/along-train-l2.svg").exists()
    );
}

#[test]
fn grid_without_paper_settings_is_scored_at_nearest_point() {
    let grid_toml = "[grid]\n'model.dropout' = [0, 0.1, 0.4]\n'train.learning_rate' = [1e-2, 3e-4]";
    let report =
        TestReport::generate(&format!("data.folds = 1\n{SMALL_SWEEP_TOML}{grid_toml}"), Scenario::PAPER);
    assert_eq!(report.summary["scorecard"]["point"], "model.dropout=0.4 train.learning_rate=0.0003");
}

#[test]
fn large_grid_page_is_truncated_with_a_notice() {
    let l2_values_text = (1..=2000).map(|level| format!("{level}e-6")).join(", ");
    let sweep_toml = format!(
        "data.folds = 1\ntrain.epochs = 1\n{SMALL_SWEEP_TOML}[grid]\n'train.l2' = [{l2_values_text}]"
    );
    let page = TestReport::generate(&sweep_toml, Scenario::PAPER).read_page();
    assert!(page.contains("The other 1976 are in the tables") && page.contains("40 of the 2000 values"));
    assert!(page.len() < 8 << 20, "{}", page.len());
}

#[test]
fn report_output_is_deterministic() {
    let report = TestReport::generate(
        &format!("{SMALL_SWEEP_TOML}[grid]\n'train.l2' = [1e-3, 1e-4]"),
        Scenario::PAPER,
    );
    let second_directory = report.directory.path().join("again");
    assert_eq!(write_report(&report.store, &second_directory), report.summary);
    for name in report.summary["files"].as_array().unwrap().iter().map(|name| name.as_str().unwrap()) {
        assert!(
            fs::read(second_directory.join(name)).unwrap() == fs::read(report.get_output_path(name)).unwrap(),
            "{name}"
        );
    }
}

#[test]
fn corrupt_arrays_fail_and_preserve_the_previous_report() {
    let report = TestReport::generate(SMALL_SWEEP_TOML, Scenario::PAPER);
    let mut blob_paths = vec![report.store.get_blobs_directory()];
    while let Some(index) = blob_paths.iter().position(|path| path.is_dir()) {
        let entries = fs::read_dir(blob_paths.swap_remove(index)).unwrap();
        blob_paths.extend(entries.map(|entry| entry.unwrap().path()));
    }
    for blob_path in blob_paths.iter().k_largest_by_key(2, |path| path.metadata().unwrap().len()) {
        fs::write(blob_path, "corrupt").unwrap();
    }
    let (page, journal_index) = (report.read_page(), JournalIndex::read(&report.store).unwrap());
    let result = SweepResults::load(&journal_index, &journal_index.sweeps()[0])
        .map_err(anyhow::Error::from)
        .and_then(|results| mcctl_report::write_report(&results, &report.get_output_path("")));
    let error_message = format!("{:#}", result.unwrap_err());
    assert!(error_message.contains("corrupt") && error_message.contains("mcctl retry"), "{error_message}");
    assert_eq!(report.read_page(), page);
}

#[test]
fn augmentation_distinguishes_model_groups() {
    let variant_toml = "[[variant]]\nname = 'plain'\ntrain.augment = false\ntrain.l2 = 1e-3";
    let report = TestReport::generate(&format!("{SMALL_SWEEP_TOML}{variant_toml}"), Scenario::PAPER);
    assert_eq!(report.find_claim("More L2 shrinks the weights")["verdict"], "not measured");
    assert!(report.read_page().contains("horizontal flips"));

    let report = TestReport::generate(
        &format!("{SMALL_SWEEP_TOML}[grid]\n'train.augment' = [false, true]"),
        Scenario::PAPER,
    );
    assert_eq!(report.summary["scorecard"]["point"], "train.augment=true");

    let report = TestReport::generate(&format!("{SMALL_SWEEP_TOML}train.augment = false"), Scenario::PAPER);
    assert!(report.read_page().contains("without augmentation"));
    assert!(report.summary["scorecard"]["departures"].to_string().contains("The augmentation is none"));
}

#[test]
fn duplicate_test_images_are_counted() {
    let (directory, mut plan) =
        (tempdir().unwrap(), synthetic::create_plan("data.folds = 2\ntrain.epochs = 1"));
    plan.duplicate_test_image_counts = vec![3, 4];
    let store = synthetic::populate_store(&directory.path().join("home"), &plan, Scenario::PAPER);
    let summary = write_report(&store, &directory.path().join("report"));
    assert_eq!(summary["data"]["duplicate_test_images"], serde_json::json!([3, 4]));
    let page = fs::read_to_string(directory.path().join("report/index.html")).unwrap();
    assert!(page.contains("7 duplicate test images (by fold: 3, 4)"));
}
