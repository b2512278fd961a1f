//! Interprets a long table, which has one row per response, spike or time bin.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use mcctl_formats::element::try_with_capacity;
use ndarray::Array2;

use super::absent_rows::AbsentRows;
use super::columns::TableColumns;
use super::roles::ColumnRoles;
use super::row_values::{ResponseColumns, RowKind, RowValues};
use crate::interpret::covariates;
use crate::interpret::trials::TrialMatrix;
use crate::labels::{Labels, format_quoted_list};
use crate::limits::check_dimensions;
use crate::names::{Role, infer_role, is_behavior};
use crate::options::Options;
use crate::recording::{Recording, generate_index_names};

/// A response matrix with more values than this that is under 1% filled indicates incorrect column roles.
const MAX_SPARSE_VALUE_COUNT: usize = 1 << 24;
/// With at least this many trials, spikes in only one trial's window indicate session-relative times.
const MIN_ALIGNED_TRIALS: usize = 5;

/// Reads `columns` as a long table.
pub fn read_recording(
    mut columns: TableColumns,
    mut roles: ColumnRoles,
    options: &Options,
) -> Result<Recording> {
    let response_columns = ResponseColumns::take_columns(&mut columns, &mut roles, options)?;
    let neuron_labels = Labels::join_columns(
        roles.neurons.iter().map(|&column| columns.read_verbatim_labels(column)).collect(),
    );
    let neuron_labels = neuron_labels
        .unwrap_or_else(|| Labels::constant(columns.row_count))
        .resolve_similar_labels(options)?;
    take_trial_id_columns(&mut columns, &mut roles, &neuron_labels);
    // A column that is constant for each neuron is a neuron attribute, not the stimulus.
    let mut unrecognized_columns = columns.list_unrecognized_columns();
    unrecognized_columns.retain(|&column| !neuron_labels.determines(&columns.read_verbatim_labels(column)));
    let stimulus_labels = columns.take_stimulus_labels(&roles.stimuli, &unrecognized_columns, options)?;
    let explicit_trial_labels = columns.read_joined_labels(&roles.trials)?;
    let mut covariates = columns.read_covariates();
    covariates.retain(|covariate| pools_responses(covariate, &neuron_labels, explicit_trial_labels.as_ref()));
    covariates::check_names(&covariates, &stimulus_labels)?;
    let trial_labels = explicit_trial_labels
        .map_or_else(|| number_trials_by_occurrence(&stimulus_labels, &neuron_labels), Ok)?;

    let get_trial_key = |row: usize| (stimulus_labels.codes[row], trial_labels.codes[row]);
    let trial_keys = (0..columns.row_count).map(get_trial_key).dedup().unique().sorted().collect_vec();
    let shape = (trial_keys.len(), neuron_labels.names.len());
    check_dimensions(stimulus_labels.names.len(), shape.0, shape.1)?;
    ensure!(
        shape.0 * shape.1 <= MAX_SPARSE_VALUE_COUNT.max(100 * columns.row_count),
        "{} rows cover under 1% of {} trials by {} neurons; check --trial-column and --neuron-column, and \
         split sessions with --by COLUMN",
        columns.row_count,
        shape.0,
        shape.1
    );
    let get_offset = |row: usize| {
        trial_keys.partition_point(|&trial_key| trial_key < get_trial_key(row)) * shape.1
            + neuron_labels.codes[row].unwrap_or(0) as usize
    };
    let offsets = (0..columns.row_count).map(get_offset).collect_vec();
    let mut has_row = vec![false; shape.0 * shape.1];
    let duplicate_rows =
        (0..columns.row_count).filter(|&row| std::mem::replace(&mut has_row[offsets[row]], true));
    let duplicate_row = duplicate_rows.filter(|&row| stimulus_labels.codes[row].is_some()).min();
    let RowValues { kind, values, omits_zeros } =
        response_columns.read_values(&mut columns, duplicate_row.is_some(), options)?;
    for (labels, role_name) in [(&neuron_labels, "neuron"), (&trial_labels, "trial")] {
        // A row with neither a neuron nor a time represents a trial with no spikes.
        let is_zero_spike_trial =
            |row: usize| kind == RowKind::Spike && role_name == "neuron" && values[row].is_none();
        if let Some(row) =
            (0..columns.row_count).find(|&row| labels.codes[row].is_none() && !is_zero_spike_trial(row))
        {
            let line = columns.table.get_line_number(row);
            bail!(
                "line {line} has no {role_name} in `{}`; add a value, or remove the row",
                labels.source_name
            );
        }
    }
    if let (RowKind::Response, Some(row)) = (kind, duplicate_row) {
        let first_row = offsets
            .iter()
            .position(|&offset| offset == offsets[row])
            .context("the first row of a duplicate response was not found")?;
        let [stimulus, trial, neuron] = [&stimulus_labels, &trial_labels, &neuron_labels]
            .map(|labels| labels.get_name(row).unwrap_or(""));
        let response_description = format!("stimulus {stimulus}, trial {trial}, neuron {neuron}");
        return Err(roles.build_duplicate_error(&columns, [first_row, row], &response_description));
    }
    if let Some(name) = neuron_labels.get_source_name() {
        columns.add_note(format!("The neuron column is `{name}`."));
    }
    columns.add_note(match trial_labels.get_source_name() {
        Some(name) => format!("The trial column is `{name}`."),
        None => "No column identifies the trial, so each neuron's rows are assumed to be in the same trial \
             order."
            .into(),
    });

    let row_times =
        columns.take_trial_times(Some(&trial_labels)).unwrap_or_else(|| vec![0.0; columns.row_count]);
    let mut responses = try_with_capacity(has_row.len())?;
    responses.extend(has_row.iter().map(|&has_row| if has_row { 0.0 } else { f64::NAN }));
    let (mut times, mut first_rows) = (vec![f64::INFINITY; shape.0], vec![0; shape.0]);
    for (row, &offset) in offsets.iter().enumerate().rev() {
        responses[offset] += values[row].unwrap_or(0.0);
        let trial = offset / shape.1;
        (times[trial], first_rows[trial]) = (times[trial].min(row_times[row]), row);
    }
    if kind == RowKind::Spike && shape.0 >= MIN_ALIGNED_TRIALS {
        ensure!(
            responses.chunks(shape.1).filter(|trial| trial.iter().any(|&count| count > 0.0)).count() > 1,
            "only one of {} trials has a spike in --window; if the times are not from each trial's start, \
             specify the column of start times with --align",
            shape.0
        );
    }
    if let RowKind::Bin { bin_count, has_zeros: true } = kind {
        let selected_bin_counts =
            offsets.iter().zip(&values).filter_map(|(offset, value)| value.map(|_| offset)).counts();
        let has_wrong_bin_count = |&row: &usize| {
            stimulus_labels.codes[row].is_some() && selected_bin_counts.get(&offsets[row]) != Some(&bin_count)
        };
        if let Some(row) = (0..columns.row_count).find(has_wrong_bin_count) {
            bail!(
                "the response on line {} does not have one row in each of the {bin_count} selected time \
                 bins; select bins common to all trials, or pass `--values spike-times` if each row is a \
                 spike",
                columns.table.get_line_number(row)
            );
        }
    }
    let is_per_trial = |covariate: &&Labels| {
        offsets
            .iter()
            .zip(&covariate.codes)
            .all(|(offset, code)| covariate.codes[first_rows[offset / shape.1]] == *code)
    };
    let mut trial_matrix = TrialMatrix {
        responses: Array2::from_shape_vec(shape, responses)?,
        stimuli: stimulus_labels.select_rows(&first_rows),
        times,
        row_order: (0..shape.0).collect(),
        covariates: covariates
            .iter()
            .filter(is_per_trial)
            .map(|labels| labels.select_rows(&first_rows))
            .collect(),
    };
    let mut recording = columns.into_recording(neuron_labels.names);
    let absent_rows = AbsentRows { has_row, omits_zeros, are_rows_spikes: kind == RowKind::Spike };
    absent_rows.fill_responses(
        &mut trial_matrix,
        &trial_labels.select_rows(&first_rows),
        &mut recording,
        options,
    )?;
    trial_matrix
        .into_recording(recording, options)
        .map(|recording| drop_behavior_variables(recording, options))
}

/// Drops behavioral variables that pandas' `melt` put in the neuron column.
fn drop_behavior_variables(mut recording: Recording, options: &Options) -> Recording {
    let (behavior_indices, neuron_indices): (Vec<_>, Vec<_>) =
        (0..recording.neuron_names.len()).partition(|&index| is_behavior(&recording.neuron_names[index]));
    if options.values.is_none()
        && !behavior_indices.is_empty()
        && behavior_indices.len() < neuron_indices.len()
    {
        let behavior_names =
            format_quoted_list(behavior_indices.iter().map(|&index| &recording.neuron_names[index]));
        recording
            .notes
            .push(format!("Behavioral data was excluded: {behavior_names}. `--values counts` includes it."));
        recording.select_neurons(&neuron_indices);
    }
    recording
}

/// Assigns the stimulus-named columns that are unique per trial as trial ids, if another such column repeats.
fn take_trial_id_columns(columns: &mut TableColumns, roles: &mut ColumnRoles, neuron_labels: &Labels) {
    let stimulus_columns = columns.list_columns_with_role(Some(Role::Stimulus));
    if stimulus_columns.len() < 2 {
        return;
    }
    let labeled_columns =
        stimulus_columns.into_iter().map(|column| (column, columns.read_verbatim_labels(column)));
    let (id_columns, repeating_columns): (Vec<_>, Vec<_>) = labeled_columns
        .filter(|(_, labels)| labels.names.len() > 1)
        .partition(|(_, labels)| is_trial_id(labels, neuron_labels));
    for (column, _) in id_columns.into_iter().filter(|_| !repeating_columns.is_empty()) {
        columns.mark_assigned(column);
        if roles.trials.is_empty() {
            roles.trials.push(column);
        }
    }
}

/// Returns whether no label occurs twice for the same neuron.
fn is_trial_id(labels: &Labels, neuron_labels: &Labels) -> bool {
    labels.codes.iter().zip(&neuron_labels.codes).all_unique()
}

/// Returns whether ignoring `covariate` could pool a neuron's responses, or pair responses across sessions.
fn pools_responses(covariate: &Labels, neuron_labels: &Labels, trial_labels: Option<&Labels>) -> bool {
    match neuron_labels.determines(covariate) {
        true => {
            infer_role(&covariate.source_name) == Some(Role::Session)
                && !trial_labels.is_some_and(|trials| trials.determines(covariate))
        }
        false => !is_trial_id(covariate, neuron_labels),
    }
}

/// Numbers the rows of each stimulus and neuron in file order. All neurons must have equal row counts.
fn number_trials_by_occurrence(stimulus_labels: &Labels, neuron_labels: &Labels) -> Result<Labels> {
    let mut occurrence_counts: HashMap<_, u32> = HashMap::new();
    let allocate_code = |pair| {
        let count = occurrence_counts.entry(pair).or_default();
        *count += 1;
        Some(*count - 1)
    };
    let codes = stimulus_labels.codes.iter().zip(&neuron_labels.codes).map(allocate_code).collect();
    ensure!(
        occurrence_counts
            .iter()
            .map(|((stimulus, _), count)| (stimulus, count))
            .unique()
            .map(|pair| pair.0)
            .all_unique(),
        "neurons have unequal numbers of rows, so their trials cannot be paired; specify a column with \
         --trial-column"
    );
    let names = generate_index_names(occurrence_counts.into_values().max().unwrap_or(0) as usize);
    Ok(Labels { source_name: String::new(), names, codes })
}
