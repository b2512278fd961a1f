//! `compare --same-stimuli`, when the sweep and the recording order their stimuli differently.

use mcctl_system_tests::{TINY_SWEEP, TestContext};
use ndarray::{Array3, Axis};
use npyz::WriterBuilder;

use super::write_noise_image;

/// Returns the responses of layer 3 as `[stimulus, trial, neuron]`, in the sweep's order.
fn export_responses(context: &TestContext, stimuli_toml: &str) -> Array3<f32> {
    context.run_sweep(&format!(
        "{TINY_SWEEP}train.epochs = 0\nvariability = {{ stimuli = 'set', trials = 30, folds = 0 }}\n{stimuli_toml}"
    ));
    context.run_ok("export sweep --trials --out exported");
    let file = npyz::NpyFile::new(std::fs::File::open(context.resolve_path("exported/layer_3.npy")).unwrap())
        .unwrap();
    Array3::from_shape_vec((file.shape()[0] as usize, 30, 16), file.into_vec().unwrap()).unwrap()
}

fn write_recording_csv(context: &TestContext, responses: &Array3<f32>, labels: [&str; 4]) {
    let header = Vec::from_iter((0..16).map(|neuron| format!("unit{neuron}"))).join(",");
    let mut lines = vec![format!("stimulus,{header}")];
    for (label, stimulus_responses) in labels.iter().zip(responses.outer_iter()) {
        for trial_responses in stimulus_responses.outer_iter() {
            let fields =
                Vec::from_iter(trial_responses.iter().map(|&response| f64::from(response).to_string()));
            lines.push(format!("{label},{}", fields.join(",")));
        }
    }
    context.write_file("table.csv", lines.join("\n"));
}

/// The recording contains a layer's exported trials, so the distance is 0 only if the stimuli are paired
/// correctly.
fn get_distance(context: &TestContext, arguments: &str) -> f64 {
    context.run_json(&format!("compare sweep {arguments} --same-stimuli"))["ranking"][0]["distance"]
        .as_f64()
        .unwrap()
}

#[test]
fn numbered_files_are_paired_by_number() {
    let context = TestContext::default();
    [1, 2, 3, 10]
        .into_iter()
        .for_each(|number| write_noise_image(&context, &format!("set2/img{number}.pgm"), 32, number));
    let responses = export_responses(&context, "stimuli.set.source = 'set2'");
    for labels in [["1", "10", "2", "3"], ["v1_s01", "v1_s10", "v1_s02", "v1_s03"]] {
        write_recording_csv(&context, &responses, labels);
        assert_eq!(get_distance(&context, "table.csv"), 0.0, "{labels:?}");
    }

    let sorted_responses = responses.select(Axis(0), &[0, 2, 3, 1]);
    let file = std::fs::File::create(context.resolve_path("numeric.npy")).unwrap();
    let mut writer =
        npyz::WriteOptions::new().default_dtype().shape(&[4, 30, 16]).writer(file).begin_nd().unwrap();
    writer.extend(sorted_responses.iter().copied()).and_then(|()| writer.finish()).unwrap();
    let error_message = context.run_failing(2, "compare sweep numeric.npy --same-stimuli");
    assert!(
        error_message.contains("--stimulus-order numeric if its order is img1.pgm, img2.pgm"),
        "{error_message}"
    );
    assert_eq!(get_distance(&context, "numeric.npy --stimulus-order numeric"), 0.0);
    assert_eq!(get_distance(&context, "exported/layer_3.npy --stimulus-order stored"), 0.0);
    assert!(get_distance(&context, "numeric.npy --stimulus-order stored") > 0.0);
}

#[test]
fn parameter_value_labels_are_paired_by_value() {
    let context = TestContext::default();
    let responses =
        export_responses(&context, "stimuli.set.frequency = [10, 1, 2, 4]\nstimuli.set.orientation = 0");
    write_recording_csv(&context, &responses, ["10", "1", "2", "4"]);
    assert_eq!(get_distance(&context, "table.csv"), 0.0);
}
