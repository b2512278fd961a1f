//! Stimulus sets, noise kinds, `[population]` and user-supplied images, from sweep file to report.

use image::{GrayImage, Luma};
use mcctl_system_tests::{CsvRow, TINY_SWEEP, TestContext};

fn parse_number(row: &CsvRow, column: &str) -> f64 {
    row[column].parse().unwrap()
}

fn write_image(
    context: &TestContext,
    relative_path: &str,
    image_size: u32,
    get_pixel: impl Fn(u32, u32) -> u32,
) {
    context.write_file(relative_path, "");
    GrayImage::from_fn(image_size, image_size, |x, y| Luma([get_pixel(x, y) as u8]))
        .save(context.resolve_path(relative_path))
        .unwrap();
}

#[test]
fn population_statistics_match_analysis_of_exported_trials() {
    let context = TestContext::default();
    let analysis_toml = "{ stimuli = 'bars', trials = 120, folds = 0 }";
    context.run_sweep(&format!("{TINY_SWEEP}train.epochs = 1\nstimuli.bars.orientation = [0, 20, 40]\nvariability = {analysis_toml}\npopulation = {analysis_toml}"));
    let (population_row, variability_row) =
        (context.read_table("population").remove(1), context.read_table("variability").remove(1));
    context.run_ok("export sweep --trials --out exported");
    let analysis_summary = context.run_json("analyze exported/layer_3.npy --labels 0,20,40");
    for statistic_name in [
        "fano",
        "noise_corr",
        "signal_corr",
        "percent_shared_variance",
        "fisher_information",
        "signal_overlap",
    ] {
        let relative_error = parse_number(&population_row, statistic_name)
            / analysis_summary[statistic_name].as_f64().unwrap()
            - 1.0;
        assert!(relative_error.abs() < 0.02, "{statistic_name}: {relative_error}");
    }
    assert!(
        (parse_number(&population_row, "fano") / parse_number(&variability_row, "fano") - 1.0).abs() < 0.02
    );
    // Units of layer 2 that are three or more pixels apart have disjoint receptive fields, so their noise is
    // independent.
    let distance_rows = context.read_table("distance").into_iter().filter(|row| row["layer"] == "2");
    let correlations = Vec::from_iter(distance_rows.map(|row| parse_number(&row, "noise_corr").abs()));
    assert!(
        correlations.len() == 15
            && correlations[2..8].iter().all(|&correlation| correlation < correlations[0] / 2.0),
        "{correlations:?}"
    );
}

#[test]
fn tables_list_stimulus_parameters_and_each_noise_kind() {
    let context = TestContext::default();
    let stimulus_set_toml = "[stimuli.bars]\norientation = [0, 90]\ncontrast = [0, 1]";
    let grid_toml = "grid.'model.noise' = ['dropout', 'channel', 'gaussian']";
    context.run_sweep(&format!("{TINY_SWEEP}train.epochs = 1\n{grid_toml}\nvariability = {{ stimuli = 'bars', trials = 40, test_dropout = [0.5, 0.2] }}\n{stimulus_set_toml}"));
    let stimulus_rows = context.read_table("stimuli");
    let parameters = stimulus_rows
        .iter()
        .take(4)
        .map(|row| [parse_number(row, "orientation"), parse_number(row, "stimulus_contrast")]);
    assert_eq!(Vec::from_iter(parameters), [[0.0, 0.0], [0.0, 1.0], [90.0, 0.0], [90.0, 1.0]]);
    let get_fano = |noise_kind: &str| {
        parse_number(stimulus_rows.iter().find(|row| row["model.noise"] == noise_kind).unwrap(), "fano")
    };
    assert!(get_fano("dropout") != get_fano("channel") && get_fano("channel") != get_fano("gaussian"));
    // Noise kinds x folds x dropout rates x neurons in two layers x two values of each of two parameters.
    assert_eq!(context.read_table("tuning").len(), 3 * 2 * 2 * 32 * 4);
    assert_eq!(context.read_table("mean_matched").len(), 3 * 2 * 2 * 2);
    assert!(
        ["tuning", "along-model-noise"]
            .iter()
            .all(|name| context.resolve_path(&format!("report/figures/{name}.svg")).exists())
    );
}

#[test]
fn input_noise_varies_between_trials_only_on_request() {
    let context = TestContext::default();
    let variant_toml = "[[variant]]\nname = 'per_trial'\nvariability.input_noise_per_trial = true";
    context.run_sweep(&format!("{TINY_SWEEP}train.epochs = 0\nmodel.dropout = 0\nvariability = {{ stimuli = 3, trials = 30, input_noise = [0, 0.3] }}\n{variant_toml}"));
    let rows = context.read_table("variability");
    assert_eq!(rows.len(), 16);
    for row in rows {
        let is_noisy = row["variant"] == "per_trial" && parse_number(&row, "input_noise") > 0.0;
        assert_eq!((!row["fano"].is_empty(), row["input_noise_per_trial"] == "true"), (is_noisy, is_noisy));
    }
}

#[test]
fn class_directories_and_resized_stimuli_round_trip_through_a_pack() {
    let context = TestContext::default();
    for index in 0..12 {
        write_image(
            &context,
            &format!("shapes/{}/{index}.PNG", ["up", "across"][index as usize % 2]),
            12,
            |x, y| 20 * [x, y][index as usize % 2] + index,
        );
    }
    (1..=3).for_each(|level| {
        write_image(&context, &format!("photos/{level}.png"), 30 + level, |x, _| 2 * level * x)
    });
    context.write_file("shapes/up/Thumbs.db", "not an image");
    context.write_file("photos.csv", "File;Morph\n3.png;0,9\n1.png;0,1\n2.png;0,5\n");
    let sweep_toml = "data = { source = 'shapes', folds = 2 }\nmodel.channels = [[4], [8]]\ntrain.epochs = 1\ncluster.kind = 'local'\n\
                variability = { stimuli = 'custom', trials = 20 }\n[stimuli.custom]\nsource = 'photos'\ntable = 'photos.csv'\n";
    context.write_file("sweep.toml", sweep_toml);
    let error_message = context.run_failing(2, "plan sweep.toml");
    assert!(error_message.contains("line 6") && error_message.contains("resize = true"), "{error_message}");
    let tables = context.run_sweep(&format!("{sweep_toml}resize = true"));
    assert_eq!(
        Vec::from_iter(context.read_table("stimuli").iter().take(3).map(|row| parse_number(row, "Morph"))),
        [0.1, 0.5, 0.9]
    );

    let receiver_context = TestContext::default();
    context.run_ok("pack sweep --out sweep.mcctl");
    receiver_context.write_file("sweep.mcctl", std::fs::read(context.resolve_path("sweep.mcctl")).unwrap());
    receiver_context.run_ok("unpack sweep.mcctl --out continuation.toml");
    let continuation_toml = receiver_context
        .read_file("continuation.toml")
        .replace("[stimuli.custom]", "cluster.kind = 'local'\n[stimuli.custom]");
    assert_eq!(receiver_context.run_sweep(&continuation_toml), tables);
}

#[test]
fn invalid_stimulus_set_reports_line_and_fix() {
    let context = TestContext::default();
    for (extra_toml, expected_message) in [
        ("[stimuli.bars]\norientations = 0", "takes orientation, frequency"),
        ("[stimuli]\norientation = 0", "such as [stimuli.tuning]"),
        ("variability.stimuli = 'bars'\n[stimuli.bars]\nfrequency = 99", "`stimuli.bars`"),
        ("population = { stimuli = 'bars', parameter = 'phase' }\n[stimuli.bars]", "to \"orientation\""),
    ] {
        context.write_file("sweep.toml", format!("{TINY_SWEEP}{extra_toml}"));
        let error_message = context.run_failing(2, "plan sweep.toml");
        assert!(
            error_message.contains(expected_message) && error_message.contains(", line "),
            "{error_message}"
        );
    }
}
