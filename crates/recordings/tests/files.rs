//! Tests of every supported format, on fixtures that `tests/baseline/recording_files.py` generates.

mod declared;
mod tables;

use std::fs;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use clap::Parser;
use itertools::Itertools;
use mcctl_recordings::{MatArray, Options, Recording, check_mat_size, write_mat};
use ndarray::{Array3, arr1};

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    options: Options,
}

fn read_fixture(name: &str) -> Vec<u8> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/files").join(name);
    fs::read(&path).unwrap_or_else(|_| {
        let (compressed_bytes, mut bytes) = (fs::read(path.with_added_extension("gz")).unwrap(), Vec::new());
        flate2::read::GzDecoder::new(&compressed_bytes[..]).read_to_end(&mut bytes).unwrap();
        bytes
    })
}

fn write_temp_file(name: &str, bytes: &[u8]) -> (tempfile::TempDir, PathBuf) {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join(name);
    fs::write(&path, bytes).unwrap();
    (directory, path)
}

fn parse_options(flags: &str) -> Options {
    Flags::parse_from(["test"].into_iter().chain(flags.split_whitespace())).options
}

fn parse_bytes(name: &str, bytes: &[u8], flags: &str) -> Result<Recording, String> {
    let (_directory, path) = write_temp_file(name, bytes);
    mcctl_recordings::read_recording(&path, &parse_options(flags)).map_err(|error| format!("{error:#}"))
}

fn parse_fixture(name: &str, flags: &str) -> Result<Recording, String> {
    parse_bytes(name, &read_fixture(name), flags)
}

fn parse_csv(text: &str, flags: &str) -> Result<Recording, String> {
    parse_bytes("table.csv", text.replace(' ', "\n").as_bytes(), flags)
}

/// Returns the file name, flags, reference file name and expected labels of each case.
fn load_cases() -> Vec<[String; 4]> {
    let cases_tsv = String::from_utf8(read_fixture("cases.tsv")).unwrap();
    cases_tsv.lines().map(|line| line.split('\t').map(str::to_owned).collect_array().unwrap()).collect()
}

/// Formats the responses as text, so that NaN compares equal to NaN.
fn format_values(recording: &Recording) -> String {
    let format_trials = |stimulus: &mcctl_recordings::Stimulus| {
        assert_eq!(stimulus.responses.dim(), (stimulus.trial_times.len(), recording.neuron_names.len()));
        format!(
            "{:?}",
            stimulus.responses.as_slice().unwrap().chunks(recording.neuron_names.len()).collect_vec()
        )
    };
    recording.stimuli.iter().map(format_trials).join(" ")
}

fn format_labels(recording: &Recording) -> String {
    recording.stimuli.iter().map(|stimulus| &stimulus.label).join(",")
}

fn create_synthetic_counts() -> Array3<f64> {
    Array3::from_shape_fn((3, 5, 4), |(stimulus, trial, neuron)| {
        ((7 * stimulus + trial * trial + 3 * neuron * trial + neuron) % 11) as f64
    })
}

#[test]
fn reference_files_contain_the_synthetic_counts() {
    let reference = parse_fixture("clean.npy", "").unwrap();
    assert!(
        reference
            .stimuli
            .iter()
            .map(|stimulus| stimulus.responses.view())
            .eq(create_synthetic_counts().outer_iter())
    );
    let ragged_recording = parse_fixture("ragged.npy", "").unwrap();
    assert_eq!(
        ragged_recording.stimuli.iter().map(|stimulus| stimulus.trial_times.len()).collect_vec(),
        [5, 4, 3]
    );
    assert!(ragged_recording.stimuli[0].responses[[1, 2]].is_nan());
}

#[test]
fn every_format_matches_its_reference_file() {
    assert!(load_cases().len() > 70);
    let mismatches = load_cases().into_iter().filter_map(|[name, flags, reference_name, expected_labels]| {
        let actual = parse_fixture(&name, &flags)
            .map(|recording| (format_labels(&recording), format_values(&recording)));
        (actual != Ok((expected_labels, format_values(&parse_fixture(&reference_name, "").unwrap()))))
            .then(|| format!("{name} {flags}: {actual:?}"))
    });
    assert_eq!(mismatches.inspect(|line| println!("{line}")).count(), 0);
}

#[test]
fn reads_neuron_names_trial_times_and_positions() {
    let nwb_recording = parse_fixture("session.nwb", "").unwrap();
    assert_eq!(nwb_recording.neuron_names, ["7", "9", "10", "23"]);
    assert_eq!(nwb_recording.label_name.as_deref(), Some("orientation"));
    assert_eq!(nwb_recording.positions.unwrap(), [[0.0, 0.0], [16.0, 20.0], [0.0, 40.0], [16.0, 60.0]]);
    assert_eq!(nwb_recording.stimuli[1].trial_times[..2], [2.2, 5.5]);
    assert_eq!(parse_fixture("stored.npz", "").unwrap().neuron_names, nwb_recording.neuron_names);
    assert_eq!(parse_fixture("extras.csv", "").unwrap().stimuli[1].trial_times[..2], [1.5, 6.0]);
    assert_eq!(parse_fixture("wide.csv", "").unwrap().stimuli[1].trial_times[..2], [1.0, 4.0]);
    let shuffled_recording = parse_fixture("shuffled.csv", "").unwrap();
    assert_eq!(shuffled_recording.neuron_names, nwb_recording.neuron_names);
    assert!(shuffled_recording.notes.iter().any(|note| note.ends_with("missing, not zero: 1 of 48.")));

    let (_directory, path) =
        write_temp_file("positions.csv", b"Unit;X (um);Y (um)\n23;4;0,5\n10;3;0\n9;2;0\n7;1;0\n8;0;0\n");
    let position_options = Options { positions: Some(path), ..Options::default() };
    let read_with_positions = |name| {
        mcctl_recordings::read_recording(&write_temp_file(name, &read_fixture(name)).1, &position_options)
    };
    assert_eq!(
        read_with_positions("long.csv").unwrap().positions.unwrap(),
        [[1.0, 0.0], [2.0, 0.0], [3.0, 0.0], [4.0, 0.5]]
    );
    assert!(format!("{:#}", read_with_positions("clean.npy").unwrap_err()).contains("no row for neuron `0`"));
}

#[test]
fn labels_are_normalized_and_sorted() {
    assert_eq!(
        format_labels(&parse_csv("stim,n1 img10,1 45.0,1 img2,1 45,2 -5,1 None,1 ,1", "").unwrap()),
        "-5,45,None,img2,img10"
    );
    let table = "ori,contrast,n1 90,1,1 90,0.5,2 5,1,3 5,0.5,4 5,0.5,5";
    let joined_label_recording = parse_csv(table, "--stimulus-column ori,contrast").unwrap();
    assert_eq!(
        (format_labels(&joined_label_recording), joined_label_recording.label_name),
        ("5/0.5,5/1,90/0.5,90/1".into(), Some("ori/contrast".into()))
    );
    assert!(
        parse_csv(table, "")
            .unwrap_err()
            .contains("could be `ori`, `contrast`; select with --stimulus-column")
    );
    assert_eq!(
        format_values(&parse_csv(table, "--stimulus-column none").unwrap()),
        "[[1.0], [2.0], [3.0], [4.0], [5.0]]"
    );
}

#[test]
fn keep_unlabeled_option_retains_unlabeled_trials() {
    let read_with_unlabeled = |name, bytes: &[u8], flags| {
        let options = Options { keep_unlabeled: true, ..parse_options(flags) };
        let recording = mcctl_recordings::read_recording(&write_temp_file(name, bytes).1, &options);
        recording
            .map(|recording| (format_labels(&recording), format_values(&recording)))
            .map_err(|error| format!("{error:#}"))
    };
    let read_table =
        |text: &str, flags| read_with_unlabeled("table.csv", text.replace(' ', "\n").as_bytes(), flags);
    for (text, flags) in [
        ("ori,n1 ,2 45,1 NaN,3", ""),
        ("ori,trial,n1 ,2,3 45,1,1 NaN,1,2", ""),
        ("ori,trial,unit,count ,1,a,2 45,1,a,1 NA,2,a,3", ""),
        ("n1 2 1 3", "--labels nan,45,NaN"),
        ("unit,t1,t2,t3 a,2,1,3", "--axes neuron,trial --labels nan,45,NaN"),
    ] {
        assert_eq!(read_table(text, flags), Ok(("45,NaN".into(), "[[1.0]] [[2.0], [3.0]]".into())), "{text}");
    }
    let multi_column_result =
        read_table("ori,sf,tf,n1 ,,,1 45,2,4,2 ,,4,3 45,,4,4", "--stimulus-column ori,sf,tf");
    assert_eq!(multi_column_result.unwrap().0, "NaN/NaN/4,45/NaN/4,45/2/4,NaN");
    assert!(
        read_table("ori,trial,unit,count 0,1,a,1 ,1,a,2 ,1,a,3", "")
            .unwrap_err()
            .contains("both stimulus NaN")
    );
    for (name, reference_name) in [("blank.npz", "clean.npy"), ("blank.nwb", "ragged.npy")] {
        let expected = ("0,22.5,NaN".into(), format_values(&parse_fixture(reference_name, "").unwrap()));
        assert_eq!(read_with_unlabeled(name, &read_fixture(name), ""), Ok(expected));
        let default_recording = parse_fixture(name, "").unwrap();
        assert_eq!(format_labels(&default_recording), "0,22.5");
        assert!(
            default_recording
                .notes
                .iter()
                .any(|note| note.ends_with("5. `--blank NaN` makes them the blank."))
        );
    }
}

#[test]
fn skips_unit_and_footer_rows() {
    let recording = parse_csv("ori,n1,n2 deg,Hz,Hz 0,1,2 blank,3,4 0,5,6 Total,9,12 Checked,,", "").unwrap();
    assert_eq!(format_values(&recording), "[[1.0, 2.0], [5.0, 6.0]] [[3.0, 4.0]]");
    assert_eq!(recording.notes.iter().filter(|note| note.contains("is not a trial")).count(), 3);
    assert_eq!(parse_csv("101,105,230 1,2,0", "--header yes").unwrap().neuron_names, ["101", "105", "230"]);
    let nested_label_recording =
        parse_csv("category,image,n1 a,x,1 a,x,1 a,y,1 a,y,1 b,z,1 b,z,1", "").unwrap();
    assert_eq!(format_labels(&nested_label_recording), "x,y,z");
}

#[test]
fn error_messages_contain_the_cause() {
    let sparse_rows = (0..5000).map(|row| format!("{row},{row},1")).join(" ");
    let oversized_neuron_rows = (0..10_001).map(|neuron| format!("1,{neuron},1")).join(" ");
    for (result, expected_message) in [
        (parse_fixture("terabyte.npy", ""), "declares 10000 x 100000 x 1000 values"),
        (parse_fixture("terabyte.h5", ""), "exceed the limit of 2^31"),
        (parse_fixture("terabyte.mat", ""), "exceed the limit of 2^31"),
        (parse_fixture("pickled.npy", ""), "pickled"),
        (parse_fixture("complex.npy", ""), "complex"),
        (parse_fixture("infinite.npy", ""), "is infinite"),
        (parse_fixture("areas.npz", ""), "`v1 (3 x 5 x 3)`, `v2 (3 x 5 x 1)`; choose with --variable"),
        (parse_fixture("bins.npy", ""), "name each axis"),
        (parse_fixture("clean.npy", "--axes trial,neuron"), "3 x 5 x 4, but --axes names 2"),
        (parse_fixture("clean.npy", "--labels a,b"), "lists 2 labels for 3 stimuli"),
        (parse_fixture("session.nwb", "--intervals sweeps"), "`flashes`, `trials` with --intervals"),
        (parse_fixture("session.nwb", "--align go"), "no column `go`"),
        (parse_csv("trial,unit,count 1,a,3 2,a,1 1,a,4", ""), "lines 2 and 4 are both"),
        (parse_csv("trial,n1,n2 1,1,3 1,2,1", ""), "lines 2 and 3 are both"),
        (parse_csv("ori,n1 0,1 0,2 45deg,1 45,1", ""), "line 4, column `ori`: `45deg` is not a number"),
        (parse_csv(",trial1,trial2 a,1,2 b,2,1", ""), "pass `--axes neuron,trial`"),
        (parse_csv("101,105,230 1,2,0 3,1,1", ""), "`--header yes` or `--header no`"),
        (parse_csv(",,count,count ori,,0,45 unit,trial,, 7,1,3,2 7,2,1,1", ""), "before `unstack`"),
        (parse_csv(",count,count,rate,rate unit,7,9,7,9 trial,,,, 1,3,2,6,4", ""), "before `unstack`"),
        (parse_csv("unit,count a,3 a,1 b,4", ""), "cannot be paired"),
        (parse_csv("n1,n2 1,3 2,#DIV/0! 1,1", ""), "line 3, column `n2`: `#DIV/0!` is not a number"),
        (parse_csv("kind,n1,n2 1,1,3 1,2,1 2,1,1 2,0,0", ""), "could be `kind`"),
        (parse_csv(&format!("trial,unit,count {sparse_rows}"), ""), "under 1%"),
        (parse_csv(&format!("trial,unit,count {oversized_neuron_rows}"), ""), "limit of 10000"),
    ] {
        let message = result.unwrap_err();
        assert!(message.contains(expected_message), "{message}");
    }
}

/// Returns the first case of each binary file. Text tables remain valid when truncated between rows.
fn load_binary_cases() -> impl Iterator<Item = [String; 4]> {
    let is_text = |name: &str| [".csv", ".tsv", ".txt"].iter().any(|extension| name.ends_with(extension));
    load_cases().into_iter().unique_by(|case| case[0].clone()).filter(move |case| !is_text(&case[0]))
}

#[test]
fn rejects_every_truncation() {
    for [name, flags, ..] in load_binary_cases() {
        let (bytes, options) = (read_fixture(&name), parse_options(&flags));
        let (_directory, path) = write_temp_file(&name, &bytes);
        let file = fs::OpenOptions::new().write(true).open(&path).unwrap();
        // A version 5 MAT-file has no index, so it remains valid when truncated between variables.
        let mut variable_boundaries = vec![128];
        while name.contains("_v5") || name.contains("_v7.") {
            let Some(size_bytes) = bytes.get(variable_boundaries[0] + 4..variable_boundaries[0] + 8) else {
                break;
            };
            variable_boundaries.insert(
                0,
                variable_boundaries[0] + 8 + u32::from_le_bytes(size_bytes.try_into().unwrap()) as usize,
            );
        }
        for length in
            (0..bytes.len()).rev().filter(|length| *length == 128 || !variable_boundaries.contains(length))
        {
            file.set_len(length as u64).unwrap();
            assert!(
                mcctl_recordings::read_recording(&path, &options).is_err(),
                "{name} truncated to {length} bytes"
            );
        }
    }
}

#[test]
fn corruption_returns_an_error_or_a_valid_recording() {
    for [name, flags, ..] in load_cases().into_iter().unique_by(|case| case[0].clone()) {
        let (original_bytes, options) = (read_fixture(&name), parse_options(&flags));
        let (_directory, path) = write_temp_file(&name, &original_bytes);
        for iteration in 0..100 {
            let mut bytes = original_bytes.clone();
            bytes[iteration * 7919 % original_bytes.len()] = [0, 1, 0x22, 0x7f, 0xff][iteration % 5];
            fs::OpenOptions::new().write(true).open(&path).unwrap().write_all(&bytes).unwrap();
            if let Ok(recording) = mcctl_recordings::read_recording(&path, &options) {
                assert!(!format_values(&recording).contains("inf"), "{name}, iteration {iteration}");
            }
        }
    }
}

#[test]
fn mat_output_matches_scipy() {
    let counts = create_synthetic_counts().into_dyn();
    let mut ragged_counts = Array3::from_shape_fn((3, 5, 4), |(stimulus, trial, neuron)| {
        if trial < 5 - stimulus { counts[[stimulus, trial, neuron]] } else { f64::NAN }
    });
    ragged_counts[[0, 1, 2]] = f64::NAN;
    let (f32_values, u8_values) = (counts.mapv(|value| value as f32 / 8.0), counts.mapv(|value| value as u8));
    let i64_values = arr1(&[-1, 1 << 40]);
    let arrays = [
        ("single", MatArray::F32(f32_values.view())),
        ("double", MatArray::F64(ragged_counts.view().into_dyn())),
        ("bytes", MatArray::U8(u8_values.view())),
        ("whole", MatArray::I64(i64_values.view().into_dyn())),
    ];
    let (_directory, path) = write_temp_file("out.mat", b"");
    write_mat(&path, &arrays).unwrap();
    assert_eq!(fs::read(&path).unwrap()[116..], read_fixture("written.mat")[116..]);
    assert!(check_mat_size("layer_2", &[1000, 1000, 600], 4).unwrap_err().to_string().contains("2 GB"));
}
