//! Sums an NWB time series, such as calcium signals or binned spikes, over each trial.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use hdf5_reader::group::Group;
use hdf5_reader::reference::read_object_references;
use itertools::Itertools;
use ndarray::{Array2, Axis, s};

use super::units::drop_noise_units;
use super::windows::check_equal_durations;
use crate::interpret::spikes::Window;
use crate::limits::check_dimensions;
use crate::names::{self, Role, infer_role};
use crate::options::{self, Flag, Options, Quantity};
use crate::readers::hdf5::attributes::Attributes;
use crate::readers::hdf5::dataset::{get_shape, read_numbers};
use crate::recording::{Recording, generate_index_names};

/// The timestamp tolerance in seconds. Timestamps are often rounded more coarsely than spike times.
const TIMESTAMP_TOLERANCE: f64 = 1e-6;

/// Returns whether `group` is a time series with one- or two-dimensional data.
pub fn is_series(group: &Group) -> bool {
    group.dataset("data").is_ok_and(|data| (1..=2).contains(&data.ndim()))
        && ["timestamps", "starting_time"].iter().any(|name| group.dataset(name).is_ok())
}

/// Returns whether `group` is a time series of neural responses, according to its type or name.
pub fn is_neural_series(group: &Group) -> bool {
    let name = group.name().to_lowercase();
    let has_response_name = match infer_role(&name) {
        None => ["spike", "deconvolved"].iter().any(|keyword| name.contains(keyword)) || name == "events",
        role => matches!(role, Some(Role::Count | Role::Response)),
    };
    match group.get_text("neurodata_type").as_deref() {
        _ if !is_series(group) => false,
        Some("RoiResponseSeries") => true,
        Some("TimeSeries") => has_response_name && group.dataset("data").is_ok_and(|data| data.ndim() == 2),
        _ => false,
    }
}

/// Returns the `[trial, neuron]` responses, and sets the neuron names of `recording`.
/// `groups` are searched for the series' ROI table.
pub fn read_responses(
    series: &Group,
    groups: &[(String, Group)],
    windows: &[Window],
    recording: &mut Recording,
    options: &Options,
) -> Result<Array2<f64>> {
    let data = series.dataset("data")?;
    let (row_count, column_count) =
        (get_shape(&data)[0], get_shape(&data).get(1).map_or(1, |&length| length));
    let mut samples = Array2::from_shape_vec((row_count, column_count), read_numbers(&data)?)?;
    let timestamps =
        series.dataset("timestamps").ok().map(|timestamps| read_numbers(&timestamps)).transpose()?;
    let rois = series.dataset("rois").ok();
    // Some writers store time as the second axis.
    let is_transposed = match (&options.axes[..], &timestamps, &rois) {
        ([options::Axis::Neuron, options::Axis::Time], ..) => true,
        (_, Some(timestamps), _) => timestamps.len() != row_count,
        (_, _, Some(rois)) => get_shape(rois) == [row_count] && row_count != column_count,
        _ => false,
    };
    if options.axes.iter().sorted().eq(&[options::Axis::Neuron, options::Axis::Time]) {
        recording.used_flags.push(Flag::Axes);
    }
    if is_transposed {
        samples = samples.reversed_axes();
    }
    let times = timestamps.map_or_else(|| compute_timestamps(series, samples.nrows()), Ok)?;
    ensure!(
        times.len() == samples.nrows() && times.is_sorted(),
        "the series' {} timestamps are not sorted, or do not match its {row_count} x {column_count} samples",
        times.len()
    );
    check_dimensions(1, windows.len(), samples.ncols())?;
    if let Ok(conversion_factors) = series.dataset("channel_conversion") {
        let (conversion_factors, offset) =
            (read_numbers(&conversion_factors)?, data.get_number("offset").unwrap_or(0.0));
        for (mut channel, factor) in samples.columns_mut().into_iter().zip(conversion_factors) {
            channel.mapv_inplace(|value| (value - offset) * factor + offset);
        }
    }

    let unit = data.get_text("unit").unwrap_or_default();
    let is_named_rate = names::is_rate(series.name()) && infer_role(&unit) != Some(Role::Count);
    let is_rate = options.is_quantity(Quantity::Rates, names::is_rate(&unit) || is_named_rate);
    let ranges = select_samples(&times, windows, recording)?;
    let is_per_trial = is_per_trial(&times, windows);
    let mut responses = Array2::from_elem((windows.len(), samples.ncols()), f64::NAN);
    for ((mut response, range), window) in responses.outer_iter_mut().zip(ranges).zip(windows) {
        let (Some(range), Some([start, end])) = (range, window) else { continue };
        let scale = if is_rate && !is_per_trial { (end - start) / range.len() as f64 } else { 1.0 };
        response.assign(&(samples.slice(s![range, ..]).sum_axis(Axis(0)) * scale));
    }
    if is_per_trial {
        // The file does not specify the window over which these values were measured.
        recording.is_rate = is_rate;
        recording.used_flags.retain(|flag| ![Flag::Window, Flag::Align].contains(flag));
    } else if is_rate {
        recording.notes.push("Rates in Hz were integrated over each trial, to compute counts.".to_owned());
    }
    recording.neuron_names = generate_index_names(samples.ncols());
    let is_noise = find_rejected_rois(series, groups)
        .filter(|is_rejected| !options.all_units && is_rejected.len() == samples.ncols());
    match is_noise {
        Some(is_noise) => Ok(responses.select(Axis(1), &drop_noise_units(&is_noise, recording)?)),
        None => Ok(responses),
    }
}

fn compute_timestamps(series: &Group, sample_count: usize) -> Result<Vec<f64>> {
    let starting_time = series.dataset("starting_time")?;
    let sampling_rate = starting_time.get_number("rate").filter(|&sampling_rate| sampling_rate > 0.0);
    let (sampling_rate, start) = sampling_rate
        .zip(read_numbers(&starting_time)?.pop())
        .context("the series has no timestamps and no rate")?;
    Ok((0..sample_count).map(|sample| start + sample as f64 / sampling_rate).collect())
}

/// Returns whether the series has one sample per trial, in the same order.
fn is_per_trial(times: &[f64], windows: &[Window]) -> bool {
    times.len() == windows.len() && windows.iter().flatten().is_sorted_by(|a, b| a[0] <= b[0])
}

/// Returns the range of samples to sum in each trial. All ranges have equal length, to avoid adding variance.
fn select_samples(
    times: &[f64],
    windows: &[Window],
    recording: &mut Recording,
) -> Result<Vec<Option<Range<usize>>>> {
    let count_samples_before =
        |time: f64| times.partition_point(|&timestamp| timestamp < time - TIMESTAMP_TOLERANCE);
    if is_per_trial(times, windows) {
        recording.notes.push("The series has one sample for each trial.".to_owned());
        return Ok((0..times.len()).map(|trial| Some(trial..trial + 1)).collect());
    }
    check_equal_durations(windows)?;
    let ranges = windows
        .iter()
        .map(|window| window.map(|[start, end]| count_samples_before(start)..count_samples_before(end)))
        .collect_vec();
    let lengths = ranges.iter().flatten().map(Range::len).filter(|&length| length > 0).sorted().collect_vec();
    let median_length = *lengths.get(lengths.len() / 2).with_context(|| {
        let [first, last] = [times.first(), times.last()].map(|time| time.map_or(f64::NAN, |&time| time));
        format!(
            "no sample is in any trial: the series ranges from {first} to {last} s; both must be in \
            seconds on the same clock"
        )
    })?;
    // Trials may differ by one sample plus 5% jitter. A shorter trial has a gap in the series.
    let sample_count =
        lengths[lengths.partition_point(|&length| length + 1 + median_length / 20 < median_length)];
    let truncate_range = |range: &Option<Range<usize>>| {
        range
            .clone()
            .filter(|range| range.len() >= sample_count)
            .map(|range| range.start..range.start + sample_count)
    };
    let truncated_ranges = ranges.iter().map(truncate_range).collect_vec();
    let incomplete_trial_count = ranges.iter().flatten().count() - truncated_ranges.iter().flatten().count();
    recording.notes.push(format!("Summed the first {sample_count} samples of each trial."));
    if incomplete_trial_count > 0 {
        recording.notes.push(format!("Trials that the series does not cover: {incomplete_trial_count}."));
    }
    Ok(truncated_ranges)
}

/// Returns, for each ROI of `series`, whether Suite2p's `iscell` column rejects it.
fn find_rejected_rois(series: &Group, groups: &[(String, Group)]) -> Option<Vec<bool>> {
    let rois = series.dataset("rois").ok()?;
    let address =
        read_object_references(&rois.get_attribute("table")?.raw_data, series.offset_size()).ok()?.pop()?;
    let (_, table) = groups.iter().find(|(_, group)| group.address() == address)?;
    let column = table.dataset("iscell").ok()?;
    // The second column of `iscell` is a probability.
    let (iscell_values, width) =
        (read_numbers(&column).ok()?, get_shape(&column).get(1).map_or(1, |&width| width));
    read_numbers(&rois)
        .ok()?
        .iter()
        .map(|&row| Some(*iscell_values.get((row as usize).checked_mul(width)?)? == 0.0))
        .collect()
}
