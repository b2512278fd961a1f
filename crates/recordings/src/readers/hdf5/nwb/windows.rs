//! Computes the counting window of each trial of an NWB file.

use anyhow::{Result, bail, ensure};
use hdf5_reader::Hdf5File;
use itertools::Itertools;

use super::table::DynamicTable;
use crate::interpret::spikes::Window;
use crate::options::Options;

/// The maximum ratio of the longest to the shortest trial duration, which allows for display jitter.
const MAX_DURATION_RATIO: f64 = 1.05;

/// A window that spans more trials than this was probably specified in milliseconds.
const MAX_TRIALS_PER_WINDOW: f64 = 40.0;

/// Returns each trial's counting window, and appends a description to `notes`.
pub fn compute_windows(
    file: &Hdf5File,
    trial_table: &DynamicTable,
    options: &Options,
    notes: &mut Vec<String>,
) -> Result<Vec<Window>> {
    let align_column = options.align.as_deref().unwrap_or("start_time");
    let (start_times, stop_times) =
        (trial_table.read_numbers(align_column)?, trial_table.read_numbers("stop_time")?);
    let compute_window = |(start, stop): (f64, f64)| {
        let window = options
            .window
            .map_or([start, stop], |(start_offset, end_offset)| [start + start_offset, start + end_offset]);
        (window[0] < window[1] && (window[1] - window[0]).is_finite()).then_some(window)
    };
    if let Some((start_offset, end_offset)) = options.window {
        let onsets =
            start_times.iter().filter(|start| start.is_finite()).sorted_by(|a, b| a.total_cmp(b)).dedup();
        let intervals = onsets.tuple_windows().map(|(a, b)| b - a).sorted_by(f64::total_cmp).collect_vec();
        let median_interval =
            intervals.get(intervals.len() / 2).map_or(f64::INFINITY, |&median_interval| median_interval);
        ensure!(
            end_offset - start_offset <= MAX_TRIALS_PER_WINDOW * median_interval,
            "--window {start_offset}:{end_offset} spans over {MAX_TRIALS_PER_WINDOW} trials, which start \
             {median_interval:.3} s apart; specify it in seconds"
        );
    }
    let mut windows = start_times.into_iter().zip(stop_times).map(compute_window).collect_vec();
    let table_name = trial_table.group.name();
    notes.push(match options.window {
        Some((start_offset, end_offset)) => {
            format!(
                "Counted from {start_offset} to {end_offset} s after `{align_column}`, in each row of \
                `{table_name}`."
            )
        }
        None => format!("Counted from `{align_column}` to `stop_time`, in each row of `{table_name}`."),
    });
    let missing_window_count = windows.iter().filter(|window| window.is_none()).count();
    if missing_window_count > 0 {
        notes.push(format!("Trials with no time or no duration were excluded: {missing_window_count}."));
    }
    if let Ok(invalid_table) = DynamicTable::open(file, "intervals/invalid_times") {
        let invalid_intervals = invalid_table
            .read_numbers("start_time")?
            .into_iter()
            .zip(invalid_table.read_numbers("stop_time")?)
            .collect_vec();
        let overlaps_invalid_interval = |window: &mut [f64; 2]| {
            invalid_intervals
                .iter()
                .any(|&(invalid_start, invalid_end)| invalid_start < window[1] && window[0] < invalid_end)
        };
        let invalid_count =
            windows.iter_mut().filter_map(|window| window.take_if(overlaps_invalid_interval)).count();
        notes.push(format!("Trials that overlap `invalid_times` were excluded: {invalid_count}."));
    }
    Ok(windows)
}

/// Returns an error if trial durations are unequal, since that alone would add variance to the counts.
pub fn check_equal_durations(windows: &[Window]) -> Result<()> {
    let durations = windows.iter().flatten().map(|[start, end]| end - start);
    let Some((min_duration, max_duration)) = durations.minmax().into_option() else {
        bail!("no trial has a valid start time and stop time")
    };
    ensure!(
        max_duration <= MAX_DURATION_RATIO * min_duration,
        "trial durations range from {min_duration:.3} to {max_duration:.3} s, which would inflate variance and \
         correlations; use a fixed duration, as in `--window 0:{}`",
        (min_duration * 1e3 + 1e-6).floor() / 1e3
    );
    Ok(())
}
