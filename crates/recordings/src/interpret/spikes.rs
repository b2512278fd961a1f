//! Detects spike times, and counts them in trial windows.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use mcctl_formats::element::try_with_capacity;
use ndarray::{Array2, ArrayView1, ArrayView2, Axis, s};

use super::zero_runs::is_improbable_run;
use crate::options::{EmptyResponse, Options};
use crate::recording::Recording;

/// The tolerance, in seconds, within which two times are equal.
pub const TIME_TOLERANCE: f64 = 1e-9;
/// The number of leading rows that the detection heuristics inspect.
const SAMPLE_ROW_COUNT: usize = 1000;
/// The minimum number of increases that indicates spike times. Fewer can occur by chance.
const MIN_INCREASE_COUNT: usize = 30;
/// An event list has a time column, and at most a neuron, a trial and a stimulus id.
const MAX_EVENT_COLUMNS: usize = 4;
/// The minimum length of a gap, in trials. A shorter run of zero-spike trials is treated as valid responses.
const MIN_GAP_TRIALS: usize = 3;
/// The maximum ratio between the time span of the spikes and that of the trials or the window.
const MAX_SPAN_RATIO: f64 = 100.0;
/// The suggested fix in errors about spike times that cannot be counted.
pub const SPIKE_COUNTING_HINT: &str = "to count spike times, save them in one .npz as `spike_times`, with \
    `neuron` for each spike and `trial_start` for each trial, and pass --window START:END (and \
    --clock-rate HZ for samples)";

/// A trial's start and end in seconds, or `None` if the trial is unusable.
pub type Window = Option<[f64; 2]>;

/// Returns whether `time` is in the half-open interval `[start, end)`.
pub fn is_in_window(time: f64, (start, end): (f64, f64)) -> bool {
    (start - TIME_TOLERANCE..end - TIME_TOLERANCE).contains(&time)
}

/// Returns `times` without trailing NaN or zero padding.
pub fn trim_padding(times: ArrayView1<f64>) -> ArrayView1<f64> {
    let length = times.iter().rposition(|time| !time.is_nan() && *time != 0.0).map_or(0, |last| last + 1);
    times.slice_move(s![..length])
}

/// Returns whether `rows` are strictly increasing and differ in length, like per-trial spike times.
pub fn are_spike_trains<'a>(rows: impl Iterator<Item = ArrayView1<'a, f64>> + Clone) -> bool {
    let trains = rows.take(SAMPLE_ROW_COUNT).map(trim_padding);
    trains.clone().all(|train| train.iter().tuple_windows().all(|(earlier, later)| earlier < later))
        && trains.clone().filter(|train| train.len() > 3).map(|train| train.len()).sum::<usize>()
            > MIN_INCREASE_COUNT
        && !trains.map(|train| train.len()).all_equal()
}

/// Finds a column of a `[trial, neuron]` matrix that almost never decreases, like times or indices.
/// Returns `None` if every column is linear.
pub fn find_increasing_column(matrix: ArrayView2<f64>) -> Option<usize> {
    let sample = matrix.slice_axis(Axis(0), (..matrix.nrows().min(SAMPLE_ROW_COUNT)).into());
    let list_differences =
        |column: usize| sample.column(column).into_iter().tuple_windows().map(|(a, b)| b - a).collect_vec();
    let is_increasing = |&column: &usize| {
        let differences = list_differences(column);
        let increase_count = differences.iter().filter(|&&difference| difference > 0.0).count();
        increase_count >= MIN_INCREASE_COUNT
            && 20 * differences.iter().filter(|&&difference| difference < 0.0).count() <= increase_count
    };
    let is_linear = |column| {
        list_differences(column).iter().tuple_windows().all(|(a, b)| (a - b).abs() <= 1e-6 * a.abs())
    };
    (0..sample.ncols()).find(is_increasing).filter(|_| !(0..sample.ncols()).all(is_linear))
}

/// Returns whether the rows of `matrix` are events: few columns, of which exactly one has fractional values.
pub fn is_event_list(matrix: ArrayView2<f64>) -> bool {
    let count_fractional_values =
        |column: ArrayView1<f64>| column.iter().filter(|value| value.fract().abs() > 0.0).count();
    (2..=MAX_EVENT_COLUMNS).contains(&matrix.ncols())
        && matrix
            .columns()
            .into_iter()
            .map(count_fractional_values)
            .filter(|&count| count > 0)
            .exactly_one()
            .is_ok_and(|count| count >= MIN_INCREASE_COUNT && 2 * count > matrix.nrows())
}

/// Returns `--window` for the `times` of the variable `name`, which are in seconds from each trial's start.
/// Returns an error if the flag is absent, or excludes nearly all of `times`.
pub fn require_window(
    name: &str,
    times: impl Iterator<Item = f64> + Clone,
    options: &Options,
) -> Result<(f64, f64)> {
    let times = times.filter(|time| time.is_finite());
    let Some((first_time, last_time)) = times.clone().minmax().into_option() else {
        bail!("`{name}` contains no spike times")
    };
    let Some((start, end)) = options.window else {
        bail!(
            "`{name}` contains spike times, from {first_time:.3} to {last_time:.3}; count them with \
             --window START:END, in seconds from each trial's start"
        )
    };
    let in_window_count = times.clone().filter(|&time| is_in_window(time, (start, end))).count();
    let span_ratio = (last_time.max(0.0) - first_time.min(0.0)) / (end - start);
    ensure!(
        in_window_count > 0
            && span_ratio > 1.0 / MAX_SPAN_RATIO
            && (span_ratio < MAX_SPAN_RATIO || 10 * in_window_count > times.count()),
        "--window {start}:{end} does not match spike times that range from {first_time} to {last_time} s; \
         if they are not in seconds pass --clock-rate HZ (1000 for ms), and if they are not from each \
         trial's start pass --align COLUMN"
    );
    Ok((start, end))
}

/// Counts each unit's spikes in each window, as `[trial, unit]`. Times are from the start of the session.
/// `is_observed(unit, window)` is false where a response is missing.
pub fn count_spikes(
    trains: &mut [Vec<f64>],
    windows: &[Window],
    is_observed: impl Fn(usize, [f64; 2]) -> bool,
    recording: &mut Recording,
    options: &Options,
) -> Result<Array2<f64>> {
    let mut counts = try_with_capacity(windows.len() * trains.len())?;
    for (unit, train) in trains.iter_mut().enumerate() {
        // NaN is padding.
        train.retain(|time| time.is_finite());
        train.iter_mut().for_each(|time| *time /= options.clock_rate.unwrap_or(1.0));
        train.sort_unstable_by(f64::total_cmp);
        let count_spikes_before = |time: f64| train.partition_point(|&spike| spike < time - TIME_TOLERANCE);
        counts.extend(windows.iter().map(|window| match *window {
            Some([start, end]) if is_observed(unit, [start, end]) => {
                (count_spikes_before(end) - count_spikes_before(start)) as f64
            }
            _ => f64::NAN,
        }));
    }
    let mut counts = Array2::from_shape_vec((trains.len(), windows.len()), counts)?.reversed_axes();
    check_clocks_match(trains, windows, &counts, options)?;
    if options.zero_trials != Some(EmptyResponse::Zero) {
        mask_unrecorded_trials(trains, windows, &mut counts, recording, options)?;
    }
    recording.is_spike_count = true;
    Ok(counts)
}

/// Returns the first and last spike time in `trains`, each of which must be sorted.
fn get_time_span(trains: &[Vec<f64>]) -> Option<(f64, f64)> {
    trains.iter().flat_map(|train| [train.first(), train.last()]).flatten().copied().minmax().into_option()
}

/// Returns an error if the spike times and the trial windows appear to use different clocks.
fn check_clocks_match(
    trains: &[Vec<f64>],
    windows: &[Window],
    counts: &Array2<f64>,
    options: &Options,
) -> Result<()> {
    let Some((first_time, last_time)) = get_time_span(trains) else { bail!("the units have no spikes") };
    let Some((start, end)) = windows.iter().flatten().flatten().copied().minmax().into_option() else {
        bail!("no trial has a valid start and end time")
    };
    let are_times_integers = trains.iter().flatten().all(|time| time.fract() == 0.0);
    let max_span_ratio = if are_times_integers { 2.0 } else { MAX_SPAN_RATIO };
    let exceeds_trial_span = options.clock_rate.is_none()
        && last_time > max_span_ratio * end
        && last_time - first_time > max_span_ratio * (end - start);
    let has_spikes = counts.iter().any(|&count| count > 0.0);
    ensure!(
        has_spikes && !exceeds_trial_span,
        "{}spike times range from {first_time} to {last_time}, and the trials from {start} to {end} s. \
         Both must be in seconds on the same clock; if the spike times are samples pass --clock-rate HZ (1000 \
         for ms)",
        if has_spikes { "" } else { "no spike is in any trial: " }
    );
    Ok(())
}

/// Finds improbable runs of zero-spike trials: before the first spike or after the last, for all units and then for
/// each unit, and in gaps common to all units.
/// `--zero-trials missing` sets them to NaN; without it they are an error.
fn mask_unrecorded_trials(
    trains: &[Vec<f64>],
    windows: &[Window],
    counts: &mut Array2<f64>,
    recording: &mut Recording,
    options: &Options,
) -> Result<()> {
    let (unit_count, mut masked_count) = (trains.len(), 0);
    for unit_range in std::iter::once(0..unit_count).chain((0..unit_count).map(|unit| unit..unit + 1)) {
        let Some((first_time, last_time)) = get_time_span(&trains[unit_range.clone()]) else { continue };
        let mut responses = counts.slice_mut(s![.., unit_range.clone()]);
        let (mut trial_spike_counts, mut trials_before, mut trials_after) =
            (Vec::new(), Vec::new(), Vec::new());
        // Keyed by the number of preceding spikes, which is equal for all trials in one gap.
        let mut gaps = BTreeMap::<usize, Vec<(usize, f64)>>::new();
        for (trial, row) in
            responses.outer_iter().enumerate().filter(|(_, row)| !row.iter().all(|count| count.is_nan()))
        {
            match windows[trial] {
                Some([_, end]) if end <= first_time => trials_before.push(trial),
                Some([start, _]) if start > last_time => trials_after.push(trial),
                Some([start, _])
                    if unit_range.len() == unit_count && !row.iter().any(|&count| count > 0.0) =>
                {
                    let spike_count =
                        trains.iter().map(|train| train.partition_point(|&time| time < start)).sum();
                    gaps.entry(spike_count).or_default().push((trial, start));
                }
                _ => trial_spike_counts.push(row.fold(0.0, |sum, count| sum + count.max(0.0))),
            }
        }
        let mut gaps = gaps.into_values().sorted_by_key(|gap| Reverse(gap.len())).collect_vec();
        // Short gaps are valid zeros, so they contribute to the estimated probability of a zero.
        let short_gaps = gaps.split_off(gaps.partition_point(|gap| gap.len() >= MIN_GAP_TRIALS));
        trial_spike_counts.extend(short_gaps.iter().flatten().map(|_| 0.0));
        // A tuned unit may have no spikes for a few trials, so a single unit uses a lower significance level.
        let test_count = if unit_range.len() == unit_count { 2 } else { 1000 * unit_count };
        let edge_runs = [
            (trials_before, "before the first spike", first_time, test_count),
            (trials_after, "after the last spike", last_time, test_count),
        ];
        let gaps = gaps.iter().map(|gap| {
            (
                gap.iter().map(|&(trial, _)| trial).collect(),
                "in a gap in the spikes",
                gap[0].1,
                1000 * windows.len(),
            )
        });
        for (trials, location, time, test_count) in edge_runs.into_iter().chain(gaps) {
            if !is_improbable_run(trials.len(), &trial_spike_counts, test_count) {
                continue;
            }
            ensure!(
                options.zero_trials.is_some(),
                "{} of {} trials are {location} of {}, at {time:.3} s; pass `--zero-trials missing` if \
                 that interval was not recorded, or `--zero-trials zero` to count them (or --clock-rate, if the \
                 spike times are not in seconds)",
                trials.len(),
                windows.len(),
                if unit_range.len() == 1 {
                    format!("unit {}", recording.neuron_names[unit_range.start])
                } else {
                    "any unit".into()
                }
            );
            trials.iter().for_each(|&trial| responses.row_mut(trial).fill(f64::NAN));
            masked_count += trials.len() * unit_range.len();
        }
    }
    if masked_count > 0 {
        recording.notes.push(format!(
            "Responses outside the time range of a unit's spikes are missing: {masked_count}."
        ));
    }
    Ok(())
}
