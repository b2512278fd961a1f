//! Counts the spikes of each unit of an NWB units table in each trial.

use std::ops::Range;

use anyhow::{Result, ensure};
use hdf5_reader::Hdf5File;
use itertools::Itertools;
use mcctl_formats::table::normalize_name;
use ndarray::Array2;

use super::table::DynamicTable;
use crate::interpret::spikes::{self, TIME_TOLERANCE, Window};
use crate::labels::format_quoted_list;
use crate::limits::check_dimensions;
use crate::options::{Flag, Options};
use crate::recording::{Recording, generate_index_names};

/// Substrings that identify a column of unit quality labels.
const QUALITY_KEYWORDS: [&str; 7] = ["quality", "label", "group", "type", "class", "curation", "categor"];

/// Returns the `[trial, unit]` spike counts, and sets the neuron names and positions of `recording`.
pub fn read_responses(
    file: &Hdf5File,
    units_table: &DynamicTable,
    windows: &[Window],
    recording: &mut Recording,
    options: &Options,
) -> Result<Array2<f64>> {
    let unit_ids = units_table.read_labels("id")?;
    recording.neuron_names = match unit_ids.names.len() == units_table.row_count {
        true => {
            (0..units_table.row_count).filter_map(|unit| unit_ids.get_name(unit)).map(str::to_owned).collect()
        }
        false => generate_index_names(units_table.row_count),
    };
    let is_noise =
        if options.all_units { vec![false; units_table.row_count] } else { find_noise_units(units_table)? };
    let retained_units = drop_noise_units(&is_noise, recording)?;
    check_dimensions(1, windows.len(), retained_units.len())?;
    recording.used_flags.push(Flag::ClockRate);
    recording.positions = compute_positions(file, units_table, &retained_units).map(|(positions, axes)| {
        recording.notes.push(format!("Positions are the electrodes' {}.", format_quoted_list(axes)));
        positions
    });
    let (spike_times, ranges) = units_table.read_ragged_column("spike_times", 1)?;
    let mut trains =
        retained_units.iter().map(|&unit| spike_times[ranges[unit].clone()].to_vec()).collect_vec();
    drop(spike_times);
    let mut observed_intervals = vec![vec![[f64::MIN, f64::MAX]]; retained_units.len()];
    if units_table.has_column("obs_intervals") {
        let (bounds, ranges) = units_table.read_ragged_column("obs_intervals", 2)?;
        observed_intervals =
            retained_units.iter().map(|&unit| merge_intervals(&bounds[ranges[unit].clone()])).collect();
        recording.notes.push("A trial outside a unit's `obs_intervals` is missing for that unit.".to_owned());
    }
    let is_observed = |unit: usize, [start, end]: [f64; 2]| {
        let started_count = observed_intervals[unit]
            .partition_point(|[interval_start, _]| *interval_start <= start + TIME_TOLERANCE);
        observed_intervals[unit][..started_count]
            .last()
            .is_some_and(|[_, interval_end]| end <= interval_end + TIME_TOLERANCE)
    };
    spikes::count_spikes(&mut trains, windows, is_observed, recording, options)
}

/// Removes the units marked in `is_noise` from `recording`, and returns the indices of the others.
pub fn drop_noise_units(is_noise: &[bool], recording: &mut Recording) -> Result<Vec<usize>> {
    let retained_units = is_noise.iter().positions(|is_noise| !is_noise).collect_vec();
    let noise_count = is_noise.len() - retained_units.len();
    if noise_count > 0 {
        ensure!(!retained_units.is_empty(), "every unit is marked as noise; pass --all-units to read them");
        recording
            .notes
            .push(format!("Units marked as noise were excluded: {noise_count}. --all-units includes them."));
        recording.select_neurons(&retained_units);
    }
    Ok(retained_units)
}

/// Returns, for each unit, whether it is labeled `noise` or `artifact`, or has a flag such as `is_noise` set.
fn find_noise_units(units_table: &DynamicTable) -> Result<Vec<bool>> {
    let mut is_noise = vec![false; units_table.row_count];
    for name in units_table.list_columns()? {
        let noise_labels: &[&str] = match normalize_name(&name).as_str() {
            "noise" | "isnoise" | "isartifact" => &["1", "true"],
            name if QUALITY_KEYWORDS.iter().any(|keyword| name.contains(keyword)) => {
                &["noise", "artifact", "artefact"]
            }
            _ => continue,
        };
        let labels = units_table.read_labels(&name)?;
        for (unit, is_noise) in is_noise.iter_mut().enumerate() {
            *is_noise |= labels
                .get_name(unit)
                .is_some_and(|label| noise_labels.contains(&label.to_lowercase().as_str()));
        }
    }
    Ok(is_noise)
}

/// Sorts the `[start, end]` pairs in `bounds`, and merges those that overlap or are adjacent.
fn merge_intervals(bounds: &[f64]) -> Vec<[f64; 2]> {
    let sorted_intervals =
        bounds.as_chunks().0.iter().copied().sorted_by(|a: &[f64; 2], b| a[0].total_cmp(&b[0]));
    sorted_intervals
        .coalesce(|a, b| if b[0] <= a[1] + TIME_TOLERANCE { Ok([a[0], a[1].max(b[1])]) } else { Err((a, b)) })
        .collect()
}

/// Returns the centroid of each retained unit's electrodes and the coordinate column names, if all units have one.
fn compute_positions(
    file: &Hdf5File,
    units_table: &DynamicTable,
    retained_units: &[usize],
) -> Option<(Vec<Vec<f64>>, Vec<&'static str>)> {
    let electrodes = DynamicTable::open(file, "general/extracellular_ephys/electrodes").ok()?;
    let (electrode_rows, unit_ranges) =
        units_table.read_ragged_column("electrodes", 1).ok().or_else(|| {
            // Allen Institute files reference one electrode per unit, by id.
            let electrode_ids = electrodes.read_numbers("id").ok()?;
            let find_row =
                |id| electrode_ids.iter().position(|&candidate| candidate == id).map(|row| row as f64);
            let find_peak_rows = || {
                units_table
                    .read_numbers("peak_channel_id")
                    .ok()?
                    .into_iter()
                    .map(find_row)
                    .collect::<Option<Vec<_>>>()
            };
            Some((find_peak_rows()?, (0..units_table.row_count).map(|unit| unit..unit + 1).collect()))
        })?;
    let compute_centroids = |axis: &'static str| {
        let column = electrodes.read_numbers(axis).ok()?;
        let compute_centroid = |range: &Range<usize>| {
            let sum: f64 = electrode_rows[range.clone()]
                .iter()
                .map(|&row| column.get(row as usize))
                .sum::<Option<f64>>()?;
            Some(sum / range.len() as f64).filter(|centroid| centroid.is_finite())
        };
        Some((
            axis,
            retained_units
                .iter()
                .map(|&unit| compute_centroid(&unit_ranges[unit]))
                .collect::<Option<Vec<f64>>>()?,
        ))
    };
    // `rel_x` is relative to a probe, so it is comparable only within one.
    let probe_labels = electrodes.read_labels("group_name").ok();
    let is_single_probe = probe_labels.is_none_or(|probe_labels| {
        electrode_rows.iter().map(|&row| probe_labels.codes.get(row as usize)).all_equal()
    });
    [["x", "y", "z"], ["rel_x", "rel_y", "rel_z"]]
        .into_iter()
        .take(1 + usize::from(is_single_probe))
        .find_map(|axes| {
            let (axes, columns): (Vec<_>, Vec<_>) = axes.into_iter().filter_map(compute_centroids).unzip();
            let positions = (0..retained_units.len())
                .map(|unit| columns.iter().map(|column| column[unit]).collect_vec())
                .collect_vec();
            (!positions.iter().all_equal()).then_some((positions, axes))
        })
}
