//! Interprets a table: assigns roles to its columns, and dispatches to the long or the wide layout.

mod absent_rows;
mod columns;
mod long;
mod roles;
mod row_values;
mod wide;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use mcctl_formats::table::Table;

use self::columns::TableColumns;
use self::roles::ColumnRoles;
use super::trials;
use crate::names::{self, Role};
use crate::options::{Axis, Flag, Options, Quantity, is_none_keyword};
use crate::recording::Recording;

/// The minimum number of columns named as time bins for a table to be a raster.
const MIN_BIN_COLUMNS: usize = 3;
const MIN_NUMBERED_BIN_COLUMNS: usize = 8;

/// Reads the recordings in `table`: one, or one per `--by` group. `units` has one unit per column, or is empty.
pub fn read_table(table: &Table, units: &[String], options: &Options) -> Result<Vec<Recording>> {
    ensure!(table.row_count() > 0, "the table has a header, but no rows");
    let mut columns = TableColumns::new(table, units);
    let by_columns = columns.take_named_columns(&options.parse_by_flag().0, Flag::By)?;
    let Some(group_labels) = columns.read_joined_labels(&by_columns)? else {
        return Ok(vec![read_group(columns, options)?]);
    };
    trials::map_groups(group_labels, options, |rows| {
        let group_table = table.select_rows(rows)?;
        let mut group_columns = TableColumns::new(&group_table, units);
        group_columns.unassigned_columns.clone_from(&columns.unassigned_columns);
        read_group(group_columns, options)
    })
}

fn read_group(mut columns: TableColumns, options: &Options) -> Result<Recording> {
    columns.take_named_columns(&options.ignore_column, Flag::IgnoreColumn)?;
    if options.axes == [Axis::Neuron, Axis::Trial] {
        return wide::read_transposed(columns, options);
    }
    // Assign the columns that flags specify first, so that inference cannot assign them another role.
    let stimulus_names =
        if is_none_keyword(&options.stimulus_column) { &[] } else { &options.stimulus_column[..] };
    let mut roles = ColumnRoles {
        stimuli: columns.take_named_columns(stimulus_names, Flag::StimulusColumn)?,
        trials: columns.take_named_columns(&options.trial_column, Flag::TrialColumn)?,
        neurons: columns.take_named_columns(&options.neuron_column, Flag::NeuronColumn)?,
        response: columns.take_named_columns(options.count_column.as_slice(), Flag::CountColumn)?.pop(),
        bins: Vec::new(),
    };
    if !options.labels.is_empty() {
        columns.recording.used_flags.retain(|&flag| flag != Flag::StimulusColumn);
    }
    if roles.trials.is_empty() {
        roles.trials.extend(columns.take_first_column(&[Role::Trial, Role::Repeat]));
    }
    if roles.neurons.is_empty() && options.keep_column.is_empty() {
        roles.neurons.extend(columns.take_first_column(&[Role::Neuron, Role::Channel]));
    }
    if roles.response.is_none() {
        roles.bins = take_time_bins(&mut columns, &roles, options)?;
    }
    // A spike table of a single neuron needs no neuron column.
    let has_spikes = columns.find_time_column().is_some_and(|column| {
        let is_response = |&candidate: &usize| {
            candidate != column
                && matches!(columns.get_role(candidate), None | Some(Role::Count | Role::Response))
                && !columns.is_text(candidate)
        };
        options.is_quantity(Quantity::SpikeTimes, !columns.unassigned_columns.iter().any(is_response))
            && options.keep_column.is_empty()
    });
    match (roles.neurons.is_empty() && roles.bins.is_empty() && !has_spikes, roles.response) {
        (true, None) => wide::read_recording(columns, &roles, options),
        (true, Some(_)) => {
            bail!(
                "no column identifies the neuron; specify one of {} with --neuron-column",
                columns.format_all_names()
            )
        }
        (false, _) => long::read_recording(columns, roles, options),
    }
}

/// Assigns and returns the columns that are time bins according to `--axes` or their names.
fn take_time_bins(columns: &mut TableColumns, roles: &ColumnRoles, options: &Options) -> Result<Vec<usize>> {
    let unrecognized_columns = columns.list_columns_with_role(None);
    let mut bin_columns = unrecognized_columns
        .iter()
        .copied()
        .filter(|&column| names::is_time_bin(columns.get_name(column)))
        .collect_vec();
    let (numeric_columns, header_numbers): (Vec<_>, Vec<f64>) = unrecognized_columns
        .iter()
        .filter_map(|&column| Some((column, columns.get_name(column).parse::<f64>().ok()?)))
        .unzip();
    if are_bin_times(&header_numbers) {
        bin_columns = numeric_columns;
    }
    let are_named_as_bins =
        bin_columns.len() >= MIN_BIN_COLUMNS && 2 * bin_columns.len() > unrecognized_columns.len();
    let has_time_axis = match options.axes[..] {
        [] if are_named_as_bins => false,
        [Axis::Trial, Axis::Time] => true,
        [Axis::Trial, Axis::Neuron, Axis::Time] | [Axis::Neuron, Axis::Trial, Axis::Time]
            if !roles.neurons.is_empty() =>
        {
            true
        }
        _ => return Ok(Vec::new()),
    };
    ensure!(
        has_time_axis || options.has_time_range(),
        "columns `{}` to `{}` have time bin names; sum them with `--bins 0:{}` or part of that range, \
         or pass `--axes trial,neuron` if they are neurons",
        columns.get_name(bin_columns[0]),
        columns.get_name(bin_columns[bin_columns.len() - 1]),
        bin_columns.len()
    );
    columns.mark_flag_used(Flag::Axes);
    if !are_named_as_bins {
        return wide::take_response_columns(columns, &[]);
    }
    columns.unassigned_columns.retain(|column| bin_columns.binary_search(column).is_err());
    Ok(bin_columns)
}

/// Returns whether numeric column names are evenly spaced from zero or below, and are not indices 0, 1, 2, ...
fn are_bin_times(header_numbers: &[f64]) -> bool {
    let [first, second, ..] = header_numbers[..] else { return false };
    let step = second - first;
    header_numbers.len() >= MIN_NUMBERED_BIN_COLUMNS
        && first < step
        && (step != 1.0 || first < 0.0)
        && header_numbers.iter().tuple_windows().all(|(a, b)| (b - a - step).abs() < 1e-3 * step)
}
