//! Selects time bins by `--bins` or `--window`, and detects rasters that would be misread as neurons.

use std::ops::Range;

use anyhow::{Result, ensure};
use itertools::Itertools;
use ndarray::{Array2, ArrayView1};

use super::spikes::TIME_TOLERANCE;
use crate::options::{Flag, Options};

/// The rounding tolerance of bin times, as a fraction of the bin width.
const BIN_TOLERANCE: f64 = 0.01;
/// Fewer binary columns than this are treated as neurons.
const MIN_RASTER_BINS: usize = 60;
const MAX_RASTER_DENSITY: f64 = 0.25;
const MIN_RASTER_ROWS: usize = 100;
const MAX_ROW_RASTER_DENSITY: f64 = 0.05;
/// The maximum fraction of nonempty raster bins that contain more than one spike.
const MAX_MULTIPLE_SPIKE_FRACTION: f64 = 0.03;

/// Returns the range of bins to sum, and the flag that selected it. `times` are the bin starts or centers.
pub fn select_bins(
    bin_count: usize,
    times: Option<&[f64]>,
    options: &Options,
) -> Result<(Range<usize>, Flag)> {
    let (None, Some((start, end)), Some(times @ [first, second, ..])) = (options.bins, options.window, times)
    else {
        let (start, end) = options.bins.unwrap_or((0, bin_count));
        ensure!(
            start <= end && end <= bin_count,
            "--bins {start}:{end} is out of range for {bin_count} time bins; END must be at most \
             {bin_count}"
        );
        return Ok((start..end, Flag::Bins));
    };
    let (times, tolerance) = (&times[..bin_count.min(times.len())], (second - first) * BIN_TOLERANCE);
    let [start_bin, end_bin] =
        [start, end].map(|edge| times.partition_point(|&time| time < edge - tolerance));
    let bin_width = (times[times.len() - 1] - first) / (times.len() - 1) as f64;
    ensure!(
        times.is_sorted()
            && start_bin < end_bin
            && ((end_bin - start_bin) as f64 * bin_width - (end - start)).abs() <= tolerance,
        "--window {start}:{end} does not span an integer number of the {bin_count} time bins, which are at \
         {first}, {second} ... {}; change it, or select the bins by index with --bins",
        times[times.len() - 1]
    );
    Ok((start_bin..end_bin, Flag::Window))
}

/// Returns an error if `bin_values` end in NaN padding, since only the longest trials would have a sum.
pub fn check_no_nan_padding(bin_values: ArrayView1<f64>) -> Result<()> {
    let length = bin_values.iter().rposition(|value| !value.is_nan()).map_or(0, |last| last + 1);
    ensure!(
        length == 0 || length == bin_values.len(),
        "trials differ in length: one has {length} of the {} selected time bins, and then NaN; select bins \
         common to all trials with --bins START:END",
        bin_values.len()
    );
    Ok(())
}

/// Selects bins in a table with one row per bin.
/// Returns whether each of `times` is selected, the number of selected bins, and the flag that selected them.
pub fn select_rows(times: &[f64], options: &Options) -> Result<(Vec<bool>, usize, Flag)> {
    let bin_times = times.iter().copied().filter(|time| time.is_finite()).sorted_by(f64::total_cmp);
    let bin_times = bin_times.dedup_by(|a, b| b - a < TIME_TOLERANCE).collect_vec();
    let (range, flag) = select_bins(bin_times.len(), Some(&bin_times), options)?;
    let is_selected = |&time: &f64| {
        time.is_finite()
            && range.contains(&bin_times.partition_point(|&bin_time| bin_time < time - TIME_TOLERANCE))
    };
    Ok((times.iter().map(is_selected).collect(), range.len(), flag))
}

/// Returns whether `[trial, neuron]` matrices are long, sparse and nearly binary, like finely binned spike trains.
pub fn is_raster(matrices: &[Array2<f64>]) -> bool {
    let Some((row_count, column_count)) = matrices.first().map(Array2::dim) else { return false };
    // Many rows are normal for trials, so they require a lower density to be classified as bins.
    let max_density =
        match (column_count >= MIN_RASTER_BINS, matrices.len() > 1 && row_count >= MIN_RASTER_ROWS) {
            (true, _) => MAX_RASTER_DENSITY,
            (false, true) => MAX_ROW_RASTER_DENSITY,
            (false, false) => return false,
        };
    let iter_values = || matrices.iter().flatten().filter(|value| !value.is_nan());
    let count_values_above = |bound: f64| iter_values().filter(|&&value| value > bound).count() as f64;
    iter_values().all(|value| [0.0, 1.0, 2.0, 3.0].contains(value))
        && count_values_above(1.0) < MAX_MULTIPLE_SPIKE_FRACTION * count_values_above(0.0)
        && count_values_above(0.0) < max_density * iter_values().count() as f64
}
