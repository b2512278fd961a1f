//! Computes what each row of a long table contributes to a response: a value, a time bin or one spike.

use anyhow::{Result, bail, ensure};
use itertools::Itertools;

use super::absent_rows;
use super::columns::TableColumns;
use super::roles::ColumnRoles;
use crate::interpret::{spikes, time_bins};
use crate::names::{self, Role};
use crate::options::{Flag, Options, Quantity};

/// What one row of a long table represents.
#[derive(Clone, Copy, PartialEq)]
pub enum RowKind {
    Response,
    /// One of `bin_count` selected time bins. Unless `has_zeros`, empty bins may have no row.
    Bin {
        bin_count: usize,
        has_zeros: bool,
    },
    Spike,
}

/// The contribution of every row to its response.
pub struct RowValues {
    pub kind: RowKind,
    /// One value per row. `None` for an unselected bin, or a row with no spike time.
    pub values: Vec<Option<f64>>,
    /// Whether responses of zero appear to have no row.
    pub omits_zeros: bool,
}

/// The columns that the responses are computed from.
pub enum ResponseColumns {
    Column(usize),
    Bins(Vec<usize>),
    Spikes { time_column: usize, align_column: Option<usize> },
}

impl ResponseColumns {
    /// Selects the response columns, and marks them as assigned.
    pub fn take_columns(
        columns: &mut TableColumns,
        roles: &mut ColumnRoles,
        options: &Options,
    ) -> Result<Self> {
        if !roles.bins.is_empty() {
            return Ok(Self::Bins(std::mem::take(&mut roles.bins)));
        }
        if let Some(column) = roles.response {
            return Ok(Self::Column(column));
        }
        let time_column = columns.find_time_column();
        let list_numeric_columns = |role| {
            let role_columns = columns.list_columns_with_role(role).into_iter();
            role_columns
                .filter(|&column| Some(column) != time_column && !columns.is_text(column))
                .collect_vec()
        };
        let candidates_by_role = [Some(Role::Count), Some(Role::Response), None].map(list_numeric_columns);
        let implies_spike_times =
            |time_column: usize| match names::is_spike_time(columns.get_name(time_column)) {
                true => candidates_by_role[0].is_empty(),
                false => candidates_by_role.iter().all(Vec::is_empty),
            };
        if let Some(time_column) = time_column.filter(|&time_column| {
            options.is_quantity(Quantity::SpikeTimes, implies_spike_times(time_column))
        }) {
            columns.mark_assigned(time_column);
            let align_column = columns.take_named_columns(options.align.as_slice(), Flag::Align)?.pop();
            if roles.trials.is_empty() {
                roles.trials.extend(align_column);
            }
            ensure!(
                !roles.trials.is_empty(),
                "`{}` contains spike times, and no column identifies the trial; pass --trial-column and \
                 --window START:END, or, {}",
                columns.get_display_name(time_column),
                spikes::SPIKE_COUNTING_HINT
            );
            return Ok(Self::Spikes { time_column, align_column });
        }
        match candidates_by_role
            .iter()
            .find(|candidate_columns| !candidate_columns.is_empty())
            .map(Vec::as_slice)
        {
            Some(&[column]) => Ok(Self::Column(columns.mark_assigned(column))),
            Some(ambiguous_columns) => bail!(
                "the response could be {}; select with --count-column, or pass `--axes neuron,trial` if \
                 each row is a neuron and each column a trial, or `--axes trial,time` if the columns are \
                 time bins",
                columns.format_names(ambiguous_columns)
            ),
            None => bail!(
                "no column contains responses; specify one of {} with --count-column",
                columns.format_all_names()
            ),
        }
    }

    /// Computes the row values. `has_duplicates` is whether any trial has several rows for one neuron.
    pub fn read_values(
        self,
        columns: &mut TableColumns,
        has_duplicates: bool,
        options: &Options,
    ) -> Result<RowValues> {
        match self {
            Self::Column(column) => read_column(columns, column, has_duplicates, options),
            Self::Bins(bin_columns) => sum_columns(columns, &bin_columns, options),
            Self::Spikes { time_column, align_column } => {
                ensure!(
                    has_duplicates
                        || options.values.is_some()
                        || names::is_spike_time(columns.get_name(time_column)),
                    "no column contains responses; specify one of {} with --count-column, or pass \
                     `--values spike-times` if each row is a spike",
                    columns.format_all_names()
                );
                read_spikes(columns, time_column, align_column, options)
            }
        }
    }
}

fn read_column(
    columns: &mut TableColumns,
    column: usize,
    has_duplicates: bool,
    options: &Options,
) -> Result<RowValues> {
    let mut values: Vec<_> =
        (0..columns.row_count).map(|row| columns.table.parse_number(row, column).map(Some)).try_collect()?;
    columns.recording.is_rate = columns.is_rate(column, options);
    let (name, omits_zeros) =
        (columns.get_display_name(column), absent_rows::omits_zeros(&values, columns.recording.is_rate));
    let Some(time_column) = columns.find_time_column().filter(|_| has_duplicates && options.has_time_range())
    else {
        columns.add_note(format!("Each row is one response, `{name}`."));
        return Ok(RowValues { kind: RowKind::Response, values, omits_zeros });
    };
    let times = columns.read_times_in_seconds(time_column, None)?;
    let (is_selected, bin_count, flag) = time_bins::select_rows(&times, options)
        .map_err(|error| anyhow::anyhow!("{error}; if each row is a spike, pass `--values spike-times`"))?;
    // Only a table of counts may omit its zero bins.
    let has_zeros = values.contains(&Some(0.0)) || columns.get_role(column) != Some(Role::Count);
    let divisor = if columns.recording.is_rate { bin_count as f64 } else { 1.0 };
    for (value, is_selected) in values.iter_mut().zip(is_selected) {
        *value = value.filter(|_| is_selected).map(|value| value / divisor);
    }
    columns.mark_assigned(time_column);
    columns.mark_flag_used(flag);
    columns.add_note(format!("Each row is a time bin of `{name}`, and {bin_count} bins were summed."));
    Ok(RowValues { kind: RowKind::Bin { bin_count, has_zeros }, values, omits_zeros })
}

fn sum_columns(columns: &mut TableColumns, bin_columns: &[usize], options: &Options) -> Result<RowValues> {
    let times: Option<Vec<f64>> =
        bin_columns.iter().map(|&column| parse_bin_time(columns.get_name(column))).collect();
    let (range, flag) = time_bins::select_bins(bin_columns.len(), times.as_deref(), options)?;
    let selected_columns = &bin_columns[range];
    columns.recording.is_rate = columns.is_rate(selected_columns[0], options);
    let divisor = if columns.recording.is_rate { selected_columns.len() as f64 } else { 1.0 };
    let sum_row = |row: usize| {
        let values: Vec<f64> =
            selected_columns.iter().map(|&column| columns.table.parse_number(row, column)).try_collect()?;
        time_bins::check_no_nan_padding(ndarray::aview1(&values))?;
        anyhow::Ok(Some(values.iter().sum::<f64>() / divisor))
    };
    let values = (0..columns.row_count).map(sum_row).try_collect()?;
    columns.mark_flag_used(flag);
    columns.add_note(format!(
        "Each row is one response: the sum of time bins {}.",
        columns.format_names(selected_columns)
    ));
    Ok(RowValues { kind: RowKind::Response, values, omits_zeros: false })
}

/// Parses the first number in a column name, converted to seconds if it has a unit: -0.05 for `t_-50ms`.
fn parse_bin_time(name: &str) -> Option<f64> {
    let (prefix, suffix) = name.split_at(name.find(|c: char| c.is_ascii_digit())?);
    let number: f64 = suffix.split(|c: char| !c.is_ascii_digit() && c != '.').next()?.parse().ok()?;
    Some(if prefix.ends_with('-') { -number } else { number } / names::get_clock_rate(name))
}

fn read_spikes(
    columns: &mut TableColumns,
    time_column: usize,
    align_column: Option<usize>,
    options: &Options,
) -> Result<RowValues> {
    let mut times = columns.read_times_in_seconds(time_column, options.clock_rate)?;
    if let Some(align_column) = align_column {
        let alignment_times = columns.read_times_in_seconds(align_column, options.clock_rate)?;
        times.iter_mut().zip(alignment_times).for_each(|(time, alignment_time)| *time -= alignment_time);
    }
    let name = columns.get_display_name(time_column);
    let window = spikes::require_window(&name, times.iter().copied(), options)?;
    columns
        .add_note(format!("Each row is a spike at `{name}`, counted from {} to {} s.", window.0, window.1));
    columns.recording.used_flags.extend([Flag::Window, Flag::ClockRate]);
    columns.recording.is_spike_count = true;
    let count_spike = |time: f64| (!time.is_nan()).then(|| f64::from(spikes::is_in_window(time, window)));
    Ok(RowValues {
        kind: RowKind::Spike,
        values: times.into_iter().map(count_spike).collect(),
        omits_zeros: true,
    })
}
