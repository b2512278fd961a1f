//! Tests of files with metadata, or with values other than counts by trial.
//! `tests/baseline/declared_files.py` generates the fixtures.

use itertools::Itertools;
use mcctl_recordings::{Reader, Recording};

use super::{format_labels, format_values, parse_bytes, parse_options, read_fixture, write_temp_file};

fn parse_declared_fixture(name: &str, flags: &str) -> Result<Recording, String> {
    parse_bytes(name, &read_fixture(&format!("declared/{name}")), flags)
}

#[test]
fn each_case_returns_the_expected_values_or_error() {
    let cases_tsv = String::from_utf8(read_fixture("declared/cases.tsv")).unwrap();
    assert!(cases_tsv.lines().count() > 80);
    let is_failing_case = |line: &&str| {
        let [name, flags, outcome, expected] = line.split('\t').collect_array().unwrap();
        let actual = parse_declared_fixture(name, flags);
        let is_expected = match (&actual, outcome, expected.split_once(' ')) {
            (Err(message), "!", _) => message.contains(expected),
            (Ok(recording), "=", Some((reference_name, expected_labels))) => {
                let reference = parse_declared_fixture(reference_name, "--zero-trials zero").unwrap();
                let is_close = |(a, b): (&f64, &f64)| (a - b).abs() < 1e-9 || a.is_nan() && b.is_nan();
                let is_equal = recording.stimuli.iter().zip(&reference.stimuli).all(|(actual, expected)| {
                    let (actual, expected) = (&actual.responses, &expected.responses);
                    actual.dim() == expected.dim() && actual.iter().zip(expected).all(is_close)
                });
                is_equal && format_labels(recording) == expected_labels && !recording.is_rate
            }
            _ => false,
        };
        if !is_expected {
            println!(
                "{line}: {:?}",
                actual.map(|recording| (format_labels(&recording), format_values(&recording)))
            );
        }
        !is_expected
    };
    assert_eq!(cases_tsv.lines().filter(is_failing_case).count(), 0);
}

#[test]
fn detects_rates_by_name_or_unit_only() {
    for (name, flags, is_rate) in [
        ("declared/rates.npz", "", true),
        ("declared/hertz.nc", "", true),
        ("declared/rates.npz", "--values counts", false),
        ("rates.npy", "", false),
        ("rates.npy", "--values rates", true),
    ] {
        assert_eq!(
            parse_bytes("file", &read_fixture(name), flags).unwrap().is_rate,
            is_rate,
            "{name} {flags}"
        );
    }
}

#[test]
fn a_flag_must_apply_to_one_of_several_files() {
    let files = ["clean.npy", "unequal.nwb"]
        .map(|name| write_temp_file(name, &read_fixture(&format!("declared/{name}"))));
    let mut reader = Reader::new(parse_options("--window 0:0.5"), 2);
    let [array_recording, nwb_recording] =
        [0, 1].map(|index| reader.read(&files[index].1).unwrap().remove(0));
    assert_eq!(format_values(&array_recording), format_values(&nwb_recording));
    let mut reader = Reader::new(parse_options("--window 0:0.5"), 2);
    assert!(reader.read(&files[0].1).is_ok());
    assert!(format!("{:#}", reader.read(&files[0].1).unwrap_err()).contains("--window does not apply"));
}

#[test]
fn corrupt_files_do_not_panic() {
    for name in ["snappy.parquet", "table.h5", "series.h5", "assembly.nc", "series.nwb", "events.npz"] {
        let original_bytes = read_fixture(&format!("declared/{name}"));
        assert!(parse_bytes(name, &original_bytes[..original_bytes.len() - 9], "").is_err(), "{name}");
        for iteration in 0..40 {
            let mut bytes = original_bytes.clone();
            bytes[iteration * 7919 % original_bytes.len()] ^= 1 << (iteration % 8);
            if let Ok(recording) = parse_bytes(name, &bytes, "") {
                assert!(!format_values(&recording).contains("inf"), "{name}, iteration {iteration}");
            }
        }
    }
}
