//! Interprets a wide table, which has one row per trial and one column per neuron, or the transpose.

use std::collections::HashSet;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use mcctl_formats::element::try_with_capacity;
use ndarray::Array2;

use super::columns::TableColumns;
use super::roles::ColumnRoles;
use crate::interpret::trials::TrialMatrix;
use crate::interpret::{covariates, spikes, time_bins};
use crate::labels::{self, Labels};
use crate::limits::{check_dimensions, check_value_count};
use crate::names::{self, Role};
use crate::options::{Axis, Flag, Options, is_none_keyword};
use crate::recording::{Recording, generate_index_names, generate_index_times};

/// Reads `columns` as a table with one row per trial.
pub fn read_recording(
    mut columns: TableColumns,
    roles: &ColumnRoles,
    options: &Options,
) -> Result<Recording> {
    let forced_columns = columns.take_named_columns(&options.keep_column, Flag::KeepColumn)?;
    let neuron_columns = take_response_columns(&mut columns, &forced_columns)?;
    check_dimensions(1, columns.row_count, neuron_columns.len())?;
    check_orientation(&columns, &neuron_columns, options)?;
    columns.add_note(match columns.table.header {
        Some(_) => {
            format!(
                "Each row is a trial, and these columns are neurons: {}.",
                columns.format_names(&neuron_columns)
            )
        }
        None => {
            "There is no header (see --header): each row is a trial, and each numeric column a neuron.".into()
        }
    });
    let neuron_names = match columns.table.header {
        Some(_) => neuron_columns.iter().map(|&column| columns.get_display_name(column)).collect(),
        None => generate_index_names(neuron_columns.len()),
    };
    if let Some(name) = neuron_names.iter().duplicates().next() {
        bail!(
            "two columns are named `{name}`; rename one, or pass `--axes neuron,trial` if columns are \
             trials; a header of several rows is read only with pandas' index"
        );
    }
    let mut responses = parse_matrix(&columns, &neuron_columns)?;
    check_neuron_columns(&columns, &neuron_columns, &forced_columns, &responses, options)?;
    columns.recording.is_rate = neuron_columns.iter().any(|&column| columns.is_rate(column, options));
    let stimulus_labels = match options.labels.is_empty() {
        true => {
            columns.take_stimulus_labels(&roles.stimuli, &columns.list_unrecognized_columns(), options)?
        }
        false => parse_specified_labels(&mut columns, responses.nrows(), options)?,
    };
    let covariates = columns.read_covariates();
    covariates::check_names(&covariates, &stimulus_labels)?;
    let trial_labels = columns.read_joined_labels(&roles.trials)?;
    let mut row_order = (0..columns.row_count).collect_vec();
    if let Some(trial_labels) = &trial_labels {
        columns.add_note(format!("The trial column is `{}`.", trial_labels.source_name));
        let get_trial_key = |row: usize| stimulus_labels.codes[row].zip(trial_labels.codes[row]);
        row_order.sort_by_key(|&row| get_trial_key(row));
        let is_same_trial =
            |&a: &usize, &b: &usize| get_trial_key(a).is_some() && get_trial_key(a) == get_trial_key(b);
        if let Some((&a, &b)) = row_order.iter().tuple_windows().find(|(a, b)| is_same_trial(a, b)) {
            let Some(time_column) = columns.find_time_column().filter(|_| options.has_time_range()) else {
                let [stimulus, trial] =
                    [&stimulus_labels, trial_labels].map(|labels| labels.get_name(a).unwrap_or(""));
                return Err(roles.build_duplicate_error(
                    &columns,
                    [a, b],
                    &format!("stimulus {stimulus}, trial {trial}"),
                ));
            };
            let labeled_rows =
                row_order.iter().copied().filter(|&row| get_trial_key(row).is_some()).collect_vec();
            row_order = sum_bins(
                &mut columns,
                time_column,
                labeled_rows.chunk_by(is_same_trial),
                &mut responses,
                options,
            )?;
        }
    }
    let times = columns
        .take_trial_times(trial_labels.as_ref())
        .unwrap_or_else(|| generate_index_times(columns.row_count));
    if options.axes == [Axis::Trial, Axis::Neuron] {
        columns.mark_flag_used(Flag::Axes);
    }
    TrialMatrix { responses, stimuli: stimulus_labels, times, row_order, covariates }
        .into_recording(columns.into_recording(neuron_names), options)
}

/// Sums the selected time bins of each trial into its first row, and returns the indices of those rows.
/// `rows_by_trial` yields the row indices of each trial.
fn sum_bins<'a>(
    columns: &mut TableColumns,
    time_column: usize,
    rows_by_trial: impl Iterator<Item = &'a [usize]>,
    responses: &mut Array2<f64>,
    options: &Options,
) -> Result<Vec<usize>> {
    let (is_selected, bin_count, flag) =
        time_bins::select_rows(&columns.read_times_in_seconds(time_column, None)?, options)?;
    columns.mark_assigned(time_column);
    columns.mark_flag_used(flag);
    columns.add_note(format!("The rows of each trial are time bins, of which {bin_count} were summed."));
    let divisor = if columns.recording.is_rate { bin_count as f64 } else { 1.0 };
    let sum_trial = |rows: &[usize]| {
        let selected_rows = rows.iter().copied().filter(|&row| is_selected[row]).collect_vec();
        ensure!(
            selected_rows.len() == bin_count,
            "the trial on line {} has {} rows in the {bin_count} selected time bins; select bins that \
             every trial has, and measure `{}` from each trial's start",
            columns.table.get_line_number(rows[0]),
            selected_rows.len(),
            columns.get_display_name(time_column)
        );
        let sums = responses.select(ndarray::Axis(0), &selected_rows).sum_axis(ndarray::Axis(0));
        responses.row_mut(rows[0]).assign(&(sums / divisor));
        Ok(rows[0])
    };
    rows_by_trial.map(sum_trial).collect()
}

/// Reads `columns` as a table with one row per neuron and one column per trial.
pub fn read_transposed(mut columns: TableColumns, options: &Options) -> Result<Recording> {
    let name_column = columns.take_first_column(&[Role::Neuron, Role::Channel]);
    let name_column = name_column.or_else(|| {
        (columns.unassigned_columns.contains(&0) && columns.is_text(0)).then(|| columns.mark_assigned(0))
    });
    let neuron_names = match name_column {
        Some(column) => {
            (0..columns.row_count).map(|row| columns.table.get_cell(row, column).to_owned()).collect()
        }
        None => generate_index_names(columns.row_count),
    };
    if let Some(name) = neuron_names.iter().duplicates().next() {
        bail!("two rows are neuron `{name}`; with `--axes neuron,trial`, each neuron has one row");
    }
    let is_trial = |&column: &usize| {
        !matches!(columns.get_role(column), Some(Role::Other | Role::Session | Role::Block))
            && !columns.is_text(column)
    };
    let (trial_columns, remaining_columns): (Vec<usize>, _) =
        columns.unassigned_columns.iter().copied().partition(is_trial);
    columns.unassigned_columns = remaining_columns;
    check_dimensions(1, trial_columns.len(), columns.row_count)?;
    let header_labels =
        Labels::new("", trial_columns.iter().map(|&column| labels::parse_label(columns.get_name(column))));
    let (stimuli, label_description) = match (options.labels.is_empty(), header_labels.is_categorical()) {
        (true, true) => (
            header_labels.resolve_similar_labels(options)?.fill_missing_labels(options),
            "labeled by its header",
        ),
        (true, false) => (Labels::constant(trial_columns.len()), "all with one stimulus (see --labels)"),
        (false, _) => {
            (parse_specified_labels(&mut columns, trial_columns.len(), options)?, "labeled by --labels")
        }
    };
    columns.add_note(format!("Each row is a neuron, and each column a trial, {label_description}."));
    columns.mark_flag_used(Flag::Axes);
    columns.recording.is_rate = trial_columns.iter().all(|&column| columns.is_rate(column, options));
    let session_labels = columns
        .list_columns_with_role(Some(Role::Session))
        .into_iter()
        .map(|column| columns.read_verbatim_labels(column));
    covariates::check_names(&session_labels.collect_vec(), &Labels::constant(columns.row_count))?;
    let responses = parse_matrix(&columns, &trial_columns)?.reversed_axes();
    let (times, row_order) = (generate_index_times(trial_columns.len()), (0..trial_columns.len()).collect());
    TrialMatrix { responses, stimuli, times, row_order, covariates: Vec::new() }
        .into_recording(columns.into_recording(neuron_names), options)
}

/// Assigns and returns the response columns, which always include `forced_columns`.
pub fn take_response_columns(columns: &mut TableColumns, forced_columns: &[usize]) -> Result<Vec<usize>> {
    let is_blank = |column: usize| {
        columns.get_name(column).is_empty()
            && (0..columns.row_count).all(|row| columns.table.get_cell(row, column).is_empty())
    };
    let mut unrecognized_columns = columns.list_columns_with_role(None);
    unrecognized_columns.retain(|&column| !is_blank(column));
    let mut neuron_columns =
        unrecognized_columns.iter().copied().filter(|&column| !columns.is_text(column)).collect_vec();
    // If most names are numbered, as in `unit_1` and `unit_2`, an unnumbered column is not a neuron.
    let has_number = |column: &usize| columns.get_name(*column).contains(|c: char| c.is_ascii_digit());
    if neuron_columns.iter().filter(|column| has_number(column)).count() * 2 > neuron_columns.len() {
        neuron_columns.retain(has_number);
    }
    let response_columns = [Role::Count, Role::Response]
        .iter()
        .flat_map(|&role| columns.list_columns_with_role(Some(role)))
        .collect_vec();
    if let (Some(&response_column), false) =
        (response_columns.first(), neuron_columns.iter().any(has_number) || !forced_columns.is_empty())
    {
        ensure!(
            unrecognized_columns.is_empty(),
            "`{}` contains responses, but no column has a neuron id header; select one of {} with \
             --neuron-column",
            columns.get_display_name(response_column),
            columns.format_names(&unrecognized_columns)
        );
        neuron_columns.push(response_column);
    }
    let neuron_columns = neuron_columns.iter().chain(forced_columns).copied().sorted().dedup().collect_vec();
    ensure!(
        !neuron_columns.is_empty(),
        "no column contains a neuron's responses; specify some of {} with --keep-column",
        columns.format_all_names()
    );
    columns.unassigned_columns.retain(|column| neuron_columns.binary_search(column).is_err());
    Ok(neuron_columns)
}

/// Returns an error if a column's values show that it is not a neuron, unless it is in `forced_columns`.
fn check_neuron_columns(
    columns: &TableColumns,
    neuron_columns: &[usize],
    forced_columns: &[usize],
    responses: &Array2<f64>,
    options: &Options,
) -> Result<()> {
    ensure!(
        !options.axes.is_empty() || !time_bins::is_raster(std::slice::from_ref(responses)),
        "nearly all values in the {} columns are 0 or 1, as in a raster's time bins; pass `--axes \
         trial,time` to sum them (--bins selects a range), or `--axes trial,neuron` if they are neurons",
        neuron_columns.len()
    );
    let is_numbered_count = |column: &usize| {
        let is_count = |row| {
            columns.table.parse_number(row, *column).is_ok_and(|value| value >= 0.0 && value.fract() == 0.0)
        };
        names::may_name_tuned_neuron(columns.get_name(*column)) && (0..columns.row_count).all(is_count)
    };
    let behavior_columns =
        columns.list_columns_with_role(Some(Role::Behavior)).into_iter().filter(is_numbered_count);
    let column_names = behavior_columns.map(|column| columns.get_display_name(column)).join(",");
    ensure!(
        column_names.is_empty(),
        "`{column_names}` has a behavioral variable's name, but is numbered and contains counts; pass `--ignore-column \
         {column_names}`, or `--keep-column {column_names}` for neurons"
    );
    if options.values.is_some() {
        return Ok(());
    }
    ensure!(
        !spikes::are_spike_trains(responses.outer_iter()),
        "the values in each row increase, like a trial's spike times; save a row for each spike, with the \
         columns `trial`, `neuron` and `spike_time`, and pass --window START:END, or pass `--values \
         counts` if they are responses"
    );
    let get_stem = |column: usize| columns.get_name(column).replace(|c: char| !c.is_alphabetic(), "");
    let is_count = |index: &usize| {
        !columns.is_rate(neuron_columns[*index], options)
            && responses
                .column(*index)
                .iter()
                .all(|value| value.is_nan() || *value >= 0.0 && value.fract() == 0.0)
    };
    let (count_indices, noncount_indices): (Vec<usize>, Vec<usize>) =
        (0..neuron_columns.len()).partition(is_count);
    let count_stems: HashSet<_> =
        count_indices.iter().map(|&index| get_stem(neuron_columns[index])).collect();
    let is_mismatched = |&index: &usize| {
        (count_indices.len() > noncount_indices.len()
            || !count_indices.is_empty() && columns.is_rate(neuron_columns[index], options))
            && !count_stems.contains(&get_stem(neuron_columns[index]))
    };
    let mismatched_indices = noncount_indices.iter().copied().filter(is_mismatched).collect_vec();
    let event_hint = "; if each row is a spike, name the columns `trial`, `neuron` and `spike_time`, and \
        pass --window START:END. Otherwise,";
    let increasing_indices = Vec::from_iter(spikes::find_increasing_column(responses.view()));
    let separator = if increasing_indices.is_empty() && !spikes::is_event_list(responses.view()) {
        ";"
    } else {
        event_hint
    };
    for (indices, reason) in [
        (increasing_indices, "is almost monotonically nondecreasing, like spike times or an index"),
        (mismatched_indices, "does not contain counts, unlike the other neurons"),
    ] {
        let flagged_columns = indices
            .iter()
            .map(|&index| neuron_columns[index])
            .filter(|column| !forced_columns.contains(column));
        let column_names = flagged_columns.map(|column| columns.get_display_name(column)).join(",");
        ensure!(
            column_names.is_empty(),
            "column `{column_names}` {reason}{separator} pass `--ignore-column {column_names}`, or \
             `--keep-column {column_names}` if it is a neuron"
        );
    }
    Ok(())
}

/// Returns an error if the columns appear to be trials, or the first row appears to be neuron ids.
fn check_orientation(columns: &TableColumns, neuron_columns: &[usize], options: &Options) -> Result<()> {
    let is_trial = |&column: &usize| {
        ["trial", "rep"].iter().any(|prefix| columns.get_name(column).to_lowercase().starts_with(prefix))
    };
    ensure!(
        !options.axes.is_empty() || !neuron_columns.iter().all(is_trial),
        "the columns have trial names; if each row is a neuron, pass `--axes neuron,trial`"
    );
    let first_row = neuron_columns
        .iter()
        .map(|&column| columns.table.get_cell(0, column).parse::<u32>().ok())
        .collect::<Option<Vec<_>>>();
    let (None, None, Some(first_row @ [min_id, _, _, ..])) =
        (&columns.table.header, options.header, first_row.as_deref())
    else {
        return Ok(());
    };
    let mut remaining_values = (1..columns.row_count)
        .cartesian_product(neuron_columns)
        .filter_map(|(row, &column)| columns.table.parse_number(row, column).ok());
    let is_sequential = first_row.iter().zip(1..).all(|(&id, number)| id == number);
    ensure!(
        !(first_row.is_sorted_by(|a, b| a < b)
            && (is_sequential
                || first_row.len() > 7
                || remaining_values.all(|value| value < f64::from(*min_id)))),
        "line {} could be the neurons' ids or a trial; specify which with `--header yes` or `--header no`",
        columns.table.get_line_number(0)
    );
    Ok(())
}

fn parse_specified_labels(
    columns: &mut TableColumns,
    trial_count: usize,
    options: &Options,
) -> Result<Labels> {
    columns.mark_flag_used(Flag::Labels);
    if is_none_keyword(&options.labels) {
        return Ok(Labels::constant(trial_count));
    }
    let label_count = options.labels.len();
    ensure!(
        label_count == trial_count,
        "--labels lists {label_count} labels for {trial_count} trials; specify a column with \
         --stimulus-column"
    );
    Ok(Labels::new("", options.labels.iter().map(|label| labels::parse_label(label)))
        .fill_missing_labels(options))
}

fn parse_matrix(columns: &TableColumns, column_indices: &[usize]) -> Result<Array2<f64>> {
    check_value_count(&[columns.row_count, column_indices.len()])?;
    let mut values = try_with_capacity(columns.row_count * column_indices.len())?;
    for (row, &column) in (0..columns.row_count).cartesian_product(column_indices) {
        values.push(columns.table.parse_number(row, column)?);
    }
    Ok(Array2::from_shape_vec((columns.row_count, column_indices.len()), values)?)
}
