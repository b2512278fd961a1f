//! Tests of text tables with values other than counts by trial. In these tests, spaces separate rows.

use itertools::Itertools;
use mcctl_recordings::Reader;

use super::{format_labels, format_values, parse_csv, parse_options, write_temp_file};

/// Asserts that `table` fails with `error_fragment` by default, and yields `expected` with `flags`.
#[track_caller]
fn assert_requires_flags(table: &str, error_fragment: &str, flags: &str, expected: &str) {
    let message = parse_csv(table, "").unwrap_err();
    assert!(message.contains(error_fragment), "{message}");
    assert_values(table, flags, expected);
}

#[track_caller]
fn assert_values(table: &str, flags: &str, expected: &str) {
    assert_eq!(format_values(&parse_csv(table, flags).unwrap()).replace(".0", ""), expected);
}

#[test]
fn time_bins_are_summed_instead_of_read_as_neurons() {
    let raster_table = "stim,t_0ms,t_10ms,t_20ms a,1,0,1 a,0,1,1 b,1,1,1";
    assert_requires_flags(raster_table, "--bins 0:3", "--bins 0:3", "[[2], [2]] [[3]]");
    assert_values(raster_table, "--axes trial,time", "[[2], [2]] [[3]]");
    assert_values(raster_table, "--window 0.01:0.03", "[[1], [2]] [[2]]");
    assert_values(raster_table, "--axes trial,neuron", "[[1, 0, 1], [0, 1, 1]] [[1, 1, 1]]");
    let numeric_header_table = "-0.1,0,0.1,0.2,0.3,0.4,0.5,0.6,stim 9,1,2,0,0,0,0,9,a 9,3,4,0,0,0,0,9,a";
    assert!(parse_csv(numeric_header_table, "--header yes").unwrap_err().contains("--bins 0:8"));
    assert_values(numeric_header_table, "--window 0:0.2", "[[3], [7]]");
    let per_neuron_bin_table = "trial,unit,bin0,bin1,bin2 1,a,1,0,1 1,b,0,0,1 2,a,0,2,0 2,b,1,1,1";
    assert_requires_flags(per_neuron_bin_table, "--bins", "--bins 0:2", "[[1, 0], [2, 2]]");
    let long_table = "trial,unit,time,count 1,a,0,1 1,a,0.1,2 1,a,0.2,0 2,a,0,0 2,a,0.1,4 2,a,0.2,1";
    assert_requires_flags(long_table, "--window", "--window 0:0.2", "[[3], [4]]");
    assert_requires_flags(
        "trial,time,u1,u2 1,0,1,2 1,1,3,4 2,0,0,1 2,1,1,1",
        "--window",
        "--bins 0:2",
        "[[4, 6], [1, 2]]",
    );
    let ragged_table = "t0,t1,t2 1,0,1 1,1,";
    assert!(parse_csv(ragged_table, "--bins 0:3").unwrap_err().contains("differ in length"));
    assert_values(ragged_table, "--bins 0:2", "[[1], [2]]");
}

#[test]
fn spike_events_are_counted_in_a_window() {
    let event_table =
        "trial,unit,spike_time,amplitude 1,a,0.1,50 1,a,0.2,60 1,b,0.6,55 2,b,0,70 2,a,0.5,52 3,,,";
    assert_requires_flags(event_table, "--window", "--window 0:0.5", "[[2, 0], [0, 1], [0, 0]]");
    assert_requires_flags(
        "trial,time_ms 1,10 1,240 2,100 2,300",
        "--window",
        "--window 0:0.25",
        "[[2], [1]]",
    );
    let rows = (1..=6).map(|trial| format!("{trial},{trial}.2,{trial}")).join(" ");
    let absolute_time_table = format!("trial,spike_time,onset {rows}");
    assert!(parse_csv(&absolute_time_table, "--window 1:1.5").unwrap_err().contains("--align"));
    assert_values(&absolute_time_table, "--window 0:0.5 --align onset", "[[1], [1], [1], [1], [1], [1]]");
}

#[test]
fn rates_are_converted_to_counts_only_with_a_window() {
    for table in ["trial,unit,firing_rate 1,a,4 2,a,0", "u1(Hz) 4 0", "stim,u1 deg,spikes/s 0,4 0,0"] {
        assert!(parse_csv(table, "").unwrap().is_rate, "{table}");
        assert!(!parse_csv(table, "--window 0:0.25").unwrap().is_rate);
        assert_values(table, "--window 0:0.25", "[[1], [0]]");
    }
    assert!(!parse_csv("trial,unit,response 1,a,0.5 2,a,1.25", "").unwrap().is_rate);
}

#[test]
fn long_table_without_zeros_requires_absent_rows_flag() {
    let table = "trial,unit,count 1,a,1 1,b,9 2,b,8";
    assert_requires_flags(table, "--absent-rows zero", "--absent-rows zero", "[[1, 9], [0, 8]]");
    assert_values(table, "--absent-rows missing", "[[1, 9], [NaN, 8]]");
    assert_values("trial,unit,count 1,a,0 1,b,9 2,b,8", "", "[[0, 9], [NaN, 8]]");
    let zero_spike_table = "stim,trial,unit,count x,1,a,1 x,3,a,2 y,1,a,1 y,2,a,1";
    assert_requires_flags(
        zero_spike_table,
        "--zero-trials zero",
        "--zero-trials zero",
        "[[1], [0], [2]] [[1], [1], [0]]",
    );
}

#[test]
fn trailing_zeros_are_rejected_only_if_improbable() {
    assert_requires_flags(
        "n1,n2 9,7 8,9 7,6 0,0 0,0",
        "--zero-trials missing",
        "--zero-trials missing",
        "[[9, 7], [8, 9], [7, 6]]",
    );
    assert_values("n1,n2 9,7 8,9 0,0", "--zero-trials zero", "[[9, 7], [8, 9], [0, 0]]");
    assert_requires_flags(
        "n1,n2 9,7 8,9 -1,-1",
        "write NaN",
        "--values counts",
        "[[9, 7], [8, 9], [-1, -1]]",
    );
    assert_eq!(parse_csv(&format!("n1 2{}", " 0".repeat(30)), "").unwrap().stimuli[0].trial_times.len(), 31);
    assert_values("n1 1 0 2 0 0", "", "[[1], [0], [2], [0], [0]]");
}

#[test]
fn behavior_columns_are_excluded_from_neurons() {
    assert_values("a,b,licks_1,pupil2,wheel_speed 1,2,3,0.5,7 2,1,4,0.7,9", "", "[[1, 2], [2, 1]]");
    let melted_table = "trial,unit,value 1,a,1 1,b,0 1,pupil,0.4 2,a,2 2,b,3 2,pupil,0.9";
    assert_values(melted_table, "", "[[1, 0], [2, 3]]");
    let table = "u1,u2,pc1 1,2,0.5 2,1,-0.7";
    assert_requires_flags(table, "--ignore-column pc1", "--ignore-column pc1", "[[1, 2], [2, 1]]");
    assert_values(table, "--keep-column pc1", "[[1, 2, 0.5], [2, 1, -0.7]]");
    assert_values("u1,u2,u3 1,2,0.5 2,1,1", "", "[[1, 2, 0.5], [2, 1, 1]]");
}

#[test]
fn sessions_and_conditions_are_not_pooled_by_default() {
    let session_table = "session,trial,unit,count x,1,a,1 x,2,a,0 y,1,a,5 y,2,a,7 y,1,b,2 y,2,b,3";
    assert_requires_flags(session_table, "--by session", "--by session=y", "[[5, 2], [7, 3]]");
    assert!(parse_csv(session_table, "--by session").unwrap_err().contains("`session=x`, `session=y`"));
    let (_directory, path) = write_temp_file("table.csv", session_table.replace(' ', "\n").as_bytes());
    let group_recordings = Reader::new(parse_options("--by session"), 1).read(&path).unwrap();
    assert_eq!(
        group_recordings.iter().map(format_values).collect_vec(),
        ["[[1.0], [0.0]]", "[[5.0, 2.0], [7.0, 3.0]]"]
    );
    let condition_table = "ori,laser,u1 0,0,1 0,1,5 0,0,2 0,1,6 9,0,3 9,1,4";
    assert_requires_flags(condition_table, "--by laser", "--by laser=1", "[[5], [6]] [[4]]");
    assert_values(condition_table, "--ignore-column laser", "[[1], [5], [2], [6]] [[3], [4]]");
    // A column with an unrecognized name is rejected only if the responses depend on it.
    let format_table = |effect_size: usize| {
        let rows = (0..40).map(|row| {
            format!("{},{},{}", row % 2, ["x", "y"][row / 20], 3 + row % 5 + effect_size * (row / 20))
        });
        format!("ori,rig,u1 {}", rows.format(" "))
    };
    assert!(parse_csv(&format_table(6), "").unwrap_err().contains("--by rig"));
    let condition_table = format_table(6).replace("rig", "condition");
    assert!(parse_csv(&condition_table, "--stimulus-column ori").unwrap_err().contains("--by condition"));
    assert_eq!(format_labels(&parse_csv(&format_table(0), "").unwrap()), "0,1");
}

#[test]
fn similar_labels_are_not_merged_by_default() {
    let table = "stim,n1 dog,1 dog,2 DOG,3 dog.,4 cat,5";
    assert_requires_flags(table, "letter case", "--similar-labels merge", "[[5]] [[1], [2], [3], [4]]");
    assert_eq!(format_labels(&parse_csv(table, "--similar-labels distinct").unwrap()), "DOG,cat,dog,dog.");
    assert_eq!(format_labels(&parse_csv("stim,n1 A,5 a,6 A,7 a,8", "").unwrap()), "A,a");
    assert_eq!(
        format_labels(&parse_csv("stim,n1 caf\u{e9},1 caf\u{e9},2 cafe\u{301},3", "").unwrap()),
        "caf\u{e9}"
    );
}

#[test]
fn presentation_id_column_identifies_the_trial() {
    for name in ["stimulus_presentation_id", "stim_id"] {
        let table = format!("{name},ori,unit,count 1,0,a,1 1,0,b,0 2,9,a,3 2,9,b,4 3,0,b,6 3,0,a,5");
        assert_values(&table, "", "[[1, 0], [5, 6]] [[3, 4]]");
    }
}

#[test]
fn multi_level_header_provides_neuron_names() {
    let recording = parse_csv("area,1,1,2 node,1,2,1 0,5,6,7 1,8,9,4", "").unwrap();
    assert_eq!(recording.neuron_names, ["1_1", "1_2", "2_1"]);
    assert_eq!(format_values(&recording), "[[5.0, 6.0, 7.0], [8.0, 9.0, 4.0]]");
    assert_values(",count,count unit,7,9 0,3,2 1,1,1", "", "[[3, 2], [1, 1]]");
}

#[test]
fn inapplicable_flag_is_an_error() {
    for flags in [
        "--window 0:1",
        "--bins 0:1",
        "--align go",
        "--variable x",
        "--axes stimulus,trial,neuron",
        "--all-units",
    ] {
        let message = parse_csv("stim,u1,u2 a,1,2 a,3,4", flags).unwrap_err();
        assert!(
            message.contains(&format!("{} does not apply", flags.split(' ').next().unwrap())),
            "{message}"
        );
    }
}

#[test]
fn stimulus_column_flag_does_not_pool_a_significant_covariate() {
    let get_count = |row: usize| row % 3 + 20 * (row / 40);
    for (column, levels) in [("light", ["1", "2"]), ("contrast", ["10", "90"]), ("area", ["V1", "V4"])] {
        let rows = (0..80)
            .map(|row| format!("{},{},{},{}", row % 2, levels[row / 40], get_count(row), get_count(row)));
        let table = format!("ori,{column},u1,u2 {}", rows.format(" "));
        let message = parse_csv(&table, "--stimulus-column ori").unwrap_err();
        assert!(message.contains(&format!("--by {column}")), "{message}");
        let second_group =
            parse_csv(&table, &format!("--stimulus-column ori --by {column}={}", levels[1])).unwrap();
        assert!(
            second_group.stimuli[0]
                .responses
                .column(0)
                .iter()
                .eq(&(40..80).step_by(2).map(|row| get_count(row) as f64).collect_vec())
        );
        let pooled_recording =
            parse_csv(&table, &format!("--stimulus-column ori --ignore-column {column}")).unwrap();
        assert_eq!(pooled_recording.stimuli[0].responses.dim(), (40, 2));
    }
}

#[test]
fn detects_zero_padding_of_a_single_neuron() {
    let rows =
        (0..40).map(|row| format!("{},{},{}", row % 2, 7 + row % 3, if row < 24 { 8 + row % 5 } else { 0 }));
    let table = format!("stim,u1,u2 {}", rows.format(" "));
    assert!(parse_csv(&table, "").unwrap_err().contains("neuron u2 is zero in the last 8 trials"));
    for stimulus in parse_csv(&table, "--zero-trials missing").unwrap().stimuli {
        let nan_indices =
            stimulus.responses.indexed_iter().filter(|(_, value)| value.is_nan()).map(|(index, _)| index);
        assert!(nan_indices.eq((12..20).map(|trial| (trial, 1))));
    }
    assert_eq!(parse_csv(&table, "--zero-trials zero").unwrap().stimuli[0].responses[[19, 1]], 0.0);
}

#[test]
fn numbered_neurons_are_not_classified_as_behavior_or_time() {
    assert_values("face_patch_1,face_patch_2,IT_1 1,2,3 4,5,0", "", "[[1, 2, 3], [4, 5, 0]]");
    assert_values("s0,s1,s2 1,2,3 4,5,0", "", "[[1, 2, 3], [4, 5, 0]]");
    assert_requires_flags(
        "motion_1,u1 1,2 4,0",
        "--keep-column motion_1",
        "--keep-column motion_1",
        "[[1, 2], [4, 0]]",
    );
    assert_requires_flags(
        "spikes_0_25ms,spikes_25_50ms,spikes_50_75ms 1,2,3 4,5,0",
        "--bins",
        "--bins 0:3",
        "[[6], [9]]",
    );
}

#[test]
fn detects_rates_in_title_and_scaled_counts_without_zeros() {
    assert!(parse_csv("#spikes/s u1,u2 4,8 0,4", "").unwrap().is_rate);
    let table = "trial,unit,response 1,a,3.33 1,b,6.67 2,a,3.33";
    assert_requires_flags(table, "--absent-rows zero", "--absent-rows zero", "[[3.33, 6.67], [3.33, 0]]");
}
