//! Tests of preprocessing and analysis through the library API.

use mcctl_analysis::{
    AnalyzeOptions, Detrend, Error, PreprocessOptions, PreprocessedRecording, RecordingError, Result,
    analyze_recording, load_recording,
};
use mcctl_report::recordings::build_summary;

/// For the stimuli `left` and `right`, neurons `n1` and `n2` have a Fano factor of 1 and `n3` never fires.
const SPIKE_COUNTS_CSV: &str = "stimulus,n1,n2,n3
left,2,6,0
left,4,2,0
left,6,4,0
right,6,12,0
right,9,6,0
right,12,9,0
gray,1,0,5
gray,0,1,7
";

fn load_spike_counts(options: PreprocessOptions) -> Result<PreprocessedRecording> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("counts.csv");
    std::fs::write(&path, SPIKE_COUNTS_CSV).unwrap();
    load_recording(&path, &options)
}

fn unwrap_recording_error<T>(result: Result<T>) -> RecordingError {
    let error = result.err().expect("expected an error");
    assert!(error.is_invalid_input());
    let Error::InvalidRecording { source, .. } = error else { panic!("unexpected error: {error}") };
    source
}

#[test]
fn min_rate_ignores_the_blank_and_analysis_returns_the_fano_factor() {
    let options =
        PreprocessOptions { blank_label: Some("GRAY".into()), min_rate: Some(1.0), ..Default::default() };
    let recording = load_spike_counts(options).unwrap();
    assert_eq!(recording.labels, ["left", "right"]);
    assert_eq!(recording.neuron_names, ["n1", "n2"]);
    let analyzed_recording =
        analyze_recording(recording, &AnalyzeOptions { is_basic: true, ..Default::default() }).unwrap();
    let fano_factor = build_summary(&[analyzed_recording])["fano"].as_f64().unwrap();
    assert!((fano_factor - 1.0).abs() < 1e-6, "{fano_factor}");
}

#[test]
fn invalid_preprocess_options_return_their_values() {
    let get_error = |options| unwrap_recording_error(load_spike_counts(options));
    assert_eq!(
        get_error(PreprocessOptions { blank_label: Some("up".into()), ..Default::default() }),
        RecordingError::UnknownBlank {
            label: "up".into(),
            labels: ["gray", "left", "right"].map(String::from).into()
        }
    );
    assert_eq!(
        get_error(PreprocessOptions { min_rate: Some(6.0), ..Default::default() }),
        RecordingError::NoNeuronAboveMinRate { min_rate: 6.0, max_rate: 5.0 }
    );
    assert_eq!(
        get_error(PreprocessOptions { detrend: Some(Detrend::Degree(0)), ..Default::default() }),
        RecordingError::InvalidDetrendDegree { degree: 0, max_degree: 50 }
    );
}

#[test]
fn invalid_analyze_options_return_their_values() {
    let recording = load_spike_counts(PreprocessOptions::default()).unwrap();
    let get_error = |options| unwrap_recording_error(analyze_recording(recording.clone(), &options));
    assert!(matches!(
        get_error(AnalyzeOptions { factor_neuron_count: Some(0), ..Default::default() }),
        RecordingError::TooFewFactorNeurons { neuron_count: 0, .. }
    ));
    assert_eq!(
        get_error(AnalyzeOptions { step_size: Some(-1.0), ..Default::default() }),
        RecordingError::InvalidStepSize { step_size: -1.0 }
    );
    assert_eq!(
        get_error(AnalyzeOptions { parameter: Some("angle".into()), ..Default::default() }),
        RecordingError::UnknownParameter { parameter: "angle".into(), columns: vec!["stimulus".into()] }
    );
}
