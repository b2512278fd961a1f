//! Interprets files that contain only vectors: spike times, or the columns of a long table.

use std::collections::HashSet;

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use mcctl_formats::table::{Table, normalize_name};

use super::label_grid::LabelGrid;
use super::labeler::ArrayLabeler;
use super::source::{ArraySource, Value, Variable, VariableKind, format_variables, is_vector};
use crate::interpret::{spikes, tables};
use crate::labels::Labels;
use crate::limits::check_dimensions;
use crate::names::{self, Role, infer_role};
use crate::options::{Flag, Options, Quantity};
use crate::recording::{Recording, generate_index_names};

/// Finds the vector that has one entry per spike or response.
pub fn find_main_vector<'a>(variables: &'a [Variable], options: &Options) -> Option<&'a Variable> {
    let iter_vectors = || variables.iter().filter(|variable| variable.vector_length() > Some(1));
    let has_column = |main_vector: &Variable, roles: &[Role]| {
        iter_vectors().any(|vector| {
            vector.vector_length() == main_vector.vector_length()
                && infer_role(vector.base_name()).is_some_and(|role| roles.contains(&role))
        })
    };
    let is_long_table_column = |main_vector: &&Variable| {
        let is_response = matches!(infer_role(main_vector.base_name()), Some(Role::Count | Role::Response));
        let has_neurons =
            has_column(main_vector, &[Role::Neuron, Role::Channel]) || !options.neuron_column.is_empty();
        let is_time = names::is_time(main_vector.base_name())
            && !has_column(main_vector, &[Role::Count, Role::Response]);
        has_neurons && (is_response || is_time) || is_time && has_column(main_vector, &[Role::Trial])
    };
    let compare_lengths = |a: &&Variable, b: &&Variable| a.vector_length().cmp(&b.vector_length());
    let spike_time_vectors =
        iter_vectors().filter(|vector| options.values != Some(Quantity::Counts) && vector.is_spike_time());
    // A cell array with one spike train per unit, and a separate vector of trial onsets.
    let is_per_unit_spike_trains = |cells: &&Variable| {
        let has_other_length =
            |onset_variable: &Variable| onset_variable.vector_length() != Some(cells.shape.iter().product());
        cells.kind == VariableKind::Arrays
            && cells.is_spike_time()
            && is_vector(&cells.shape)
            && iter_vectors().any(|vector| is_onset(vector, options) && has_other_length(vector))
    };
    spike_time_vectors
        .max_by(compare_lengths)
        .or_else(|| variables.iter().find(is_per_unit_spike_trains))
        .or_else(|| iter_vectors().filter(is_long_table_column).max_by(compare_lengths))
}

/// Reads the recordings whose spike times or responses are in `main_vector`.
pub fn read_recordings(
    source: &mut dyn ArraySource,
    variables: &[Variable],
    main_vector: &Variable,
    options: &Options,
) -> Result<Vec<Recording>> {
    let vectors = variables.iter().filter(|variable| variable.vector_length() > Some(1));
    let (columns, other_vectors): (Vec<_>, Vec<_>) =
        vectors.partition(|vector| vector.vector_length() == main_vector.vector_length());
    let trial_column = find_column(&columns, &options.trial_column, &[Role::Trial, Role::Repeat]);
    let has_spike_times = options.is_quantity(
        Quantity::SpikeTimes,
        main_vector.is_spike_time() || names::is_time(main_vector.base_name()),
    );
    if has_spike_times && trial_column.is_none() {
        return count_onset_aligned_spikes(source, main_vector, &columns, &other_vectors, options);
    }
    // For vectors, --labels specifies column names.
    let are_labels_columns = options.stimulus_column.is_empty() && !options.labels.is_empty();
    let options = &match are_labels_columns {
        true => Options { stimulus_column: options.labels.clone(), labels: Vec::new(), ..options.clone() },
        false => options.clone(),
    };
    let has_stimuli = columns.iter().any(|column| infer_role(column.base_name()) == Some(Role::Stimulus));
    let specified_names =
        [&options.stimulus_column[..], options.align.as_slice(), &options.parse_by_flag().0].concat();
    let is_per_trial = |vector: &&Variable| match infer_role(vector.base_name()) {
        _ if specified_names
            .iter()
            .any(|name| normalize_name(name) == normalize_name(vector.base_name())) =>
        {
            true
        }
        Some(Role::Stimulus) => !has_stimuli && !normalize_name(vector.base_name()).starts_with("pref"),
        role => matches!(role, Some(Role::Session | Role::Condition)),
    };
    let per_trial_vectors =
        other_vectors.into_iter().filter(is_per_trial).filter(|_| trial_column.is_some()).collect_vec();
    let all_columns = columns.iter().chain(&per_trial_vectors).collect_vec();
    let get_column_name = |column: &&&Variable| match column.name == main_vector.name
        && has_spike_times
        && !names::is_spike_time(main_vector.base_name())
    {
        true => format!("spike_{}", column.base_name()),
        false => column.base_name().to_owned(),
    };
    let mut table = Table::with_header(all_columns.iter().map(get_column_name).collect());
    let mut load_column = |vector: &&Variable| anyhow::Ok(source.load_variable(&vector.name)?.into_column());
    let (loaded_columns, per_trial_columns): (Vec<_>, Vec<_>) = (
        columns.iter().map(&mut load_column).try_collect()?,
        per_trial_vectors.iter().map(&mut load_column).try_collect()?,
    );
    let (trial_indices, first_trial_number) =
        match (trial_column, per_trial_columns.iter().map(|column| column.len()).all_equal_value()) {
            (Some(column), Ok(trial_count)) => index_trials(source, columns[column], trial_count)?,
            _ if per_trial_vectors.is_empty() => (Vec::new(), 0),
            _ => bail!(
                "{} differ in length; save only those with a value for each trial",
                format_variables(per_trial_vectors)
            ),
        };
    for row in 0..main_vector.vector_length().unwrap_or(0) {
        let row_cells = loaded_columns.iter().map(|column| column.get(row));
        let trial = trial_indices.get(row).copied().unwrap_or_default();
        table.push_row(row_cells.chain(per_trial_columns.iter().map(|column| column.get(trial))))?;
    }
    // A trial with labels but no spikes gets a row with no time.
    let trials_with_rows: HashSet<_> = trial_indices.iter().collect();
    for zero_spike_trial in (0..per_trial_columns.first().map_or(0, |column| column.len()))
        .filter(|trial| has_spike_times && !trials_with_rows.contains(trial))
    {
        let row_cells = (0..columns.len()).map(|column| {
            if Some(column) == trial_column {
                (zero_spike_trial + first_trial_number).to_string()
            } else {
                String::new()
            }
        });
        table.push_row(
            row_cells.chain(per_trial_columns.iter().map(|column| column.get(zero_spike_trial).to_string())),
        )?;
    }
    let units = all_columns.iter().map(|column| column.unit.clone()).collect_vec();
    let mut recordings = tables::read_table(&table, &units, options)?;
    for recording in &mut recordings {
        recording.used_flags.extend(are_labels_columns.then_some(Flag::Labels));
    }
    Ok(recordings)
}

/// Returns the index of the first of `specified_names`, or else of the first column with one of `roles`.
fn find_column(columns: &[&Variable], specified_names: &[String], roles: &[Role]) -> Option<usize> {
    match specified_names.first() {
        Some(name) => {
            columns.iter().position(|column| normalize_name(column.base_name()) == normalize_name(name))
        }
        None => roles.iter().find_map(|&expected_role| {
            columns.iter().position(|column| infer_role(column.base_name()) == Some(expected_role))
        }),
    }
}

/// Returns each row's index into per-trial vectors of length `trial_count`, and the first trial number (0 or 1).
fn index_trials(
    source: &mut dyn ArraySource,
    trial_vector: &Variable,
    trial_count: usize,
) -> Result<(Vec<usize>, usize)> {
    let trial_numbers = source.load_variable(&trial_vector.name)?.into_numbers()?;
    let starts_at_one = source.is_matlab() || trial_numbers.iter().contains(&(trial_count as f64));
    let first_trial_number = usize::from(starts_at_one && !trial_numbers.iter().contains(&0.0));
    let convert_to_index = |number: &f64| {
        let index = number - first_trial_number as f64;
        (index.fract() == 0.0 && (0.0..trial_count as f64).contains(&index))
            .then_some(index as usize)
            .with_context(|| {
                format!(
                    "`{}` contains {number}, which is not a valid index into the labels of {trial_count} \
                trials; save a label for each spike",
                    trial_vector.name
                )
            })
    };
    Ok((trial_numbers.iter().map(convert_to_index).try_collect()?, first_trial_number))
}

/// Returns whether `vector` contains the trial onsets, according to `--align` or else its name.
fn is_onset(vector: &Variable, options: &Options) -> bool {
    let base_name = normalize_name(vector.base_name());
    match &options.align {
        Some(name) => normalize_name(name) == base_name || *name == vector.name,
        None => ["start", "onset", "stimtime", "stimontime", "trialtime"]
            .iter()
            .any(|keyword| base_name.contains(keyword)),
    }
}

/// Loads each neuron's name and spike times, in the file's clock ticks.
fn load_spike_trains(
    source: &mut dyn ArraySource,
    spike_time_variable: &Variable,
    columns: &[&Variable],
    options: &Options,
) -> Result<(Vec<String>, Vec<Vec<f64>>)> {
    let flatten_value = |value: Value| anyhow::Ok(value.into_numbers()?.into_iter().collect_vec());
    let spike_times = match source.load_variable(&spike_time_variable.name)? {
        Value::Cells(cells) if spike_time_variable.kind == VariableKind::Arrays => {
            return Ok((
                generate_index_names(cells.len()),
                cells.into_iter().map(flatten_value).try_collect()?,
            ));
        }
        value => flatten_value(value)?,
    };
    let neuron_labels = match find_column(columns, &options.neuron_column, &[Role::Neuron, Role::Channel]) {
        Some(index) => source.load_variable(&columns[index].name)?.into_labels(""),
        None if columns.len() == 1 => Labels::constant(spike_times.len()),
        None => bail!(
            "no vector identifies each spike's neuron; specify one of {} with --neuron-column",
            format_variables(columns.iter().copied())
        ),
    };
    let trains = neuron_labels
        .group_rows()
        .iter()
        .map(|rows| rows.iter().map(|&row| spike_times[row]).collect())
        .collect();
    Ok((neuron_labels.names, trains))
}

/// Counts session-relative spike times in `--window`, relative to each trial's onset.
fn count_onset_aligned_spikes(
    source: &mut dyn ArraySource,
    spike_time_variable: &Variable,
    columns: &[&Variable],
    other_vectors: &[&Variable],
    options: &Options,
) -> Result<Vec<Recording>> {
    let onset_variable = match other_vectors.iter().filter(|vector| is_onset(vector, options)).collect_vec()[..]
    {
        [vector] => vector,
        _ if other_vectors.is_empty() => bail!(
            "`{}` contains spike times, but the file has no trials; {}",
            spike_time_variable.name,
            spikes::SPIKE_COUNTING_HINT
        ),
        _ => bail!(
            "`{}` contains spike times; pass --window START:END, and specify the trial onsets with \
             --align: one of {}",
            spike_time_variable.name,
            format_variables(other_vectors.iter().copied())
        ),
    };
    let Some((window_start, window_end)) = options.window else {
        bail!(
            "`{}` contains spike times; count them with --window START:END, in seconds from `{}`",
            spike_time_variable.name,
            onset_variable.name
        )
    };
    let onset_clock_rate = onset_variable.get_clock_rate();
    let onset_times = source
        .load_variable(&onset_variable.name)?
        .into_numbers()?
        .iter()
        .map(|time| time / onset_clock_rate)
        .collect_vec();
    let (neuron_names, mut trains) = load_spike_trains(source, spike_time_variable, columns, options)?;
    check_dimensions(1, onset_times.len(), neuron_names.len())?;
    let declared_clock_rate = Some(spike_time_variable.get_clock_rate()).filter(|&rate| rate != 1.0);
    let options = &Options { clock_rate: options.clock_rate.or(declared_clock_rate), ..options.clone() };
    let windows = onset_times
        .iter()
        .map(|start| start.is_finite().then_some([start + window_start, start + window_end]))
        .collect_vec();
    let mut recording = Recording {
        neuron_names,
        notes: vec![format!(
            "Counted `{}` from {window_start} to {window_end} s after each of `{}`.",
            spike_time_variable.name, onset_variable.name
        )],
        used_flags: vec![Flag::Window, Flag::Align, Flag::ClockRate, Flag::NeuronColumn],
        ..Recording::default()
    };
    let responses = spikes::count_spikes(&mut trains, &windows, |_, _| true, &mut recording, options)?;
    let per_trial_vectors = other_vectors
        .iter()
        .copied()
        .filter(|vector| vector.vector_length() == onset_variable.vector_length())
        .collect();
    let labeler = ArrayLabeler { source, siblings: other_vectors, per_trial_vectors, options, recording };
    labeler.label_trials(responses, &LabelGrid::from_length(onset_times.len()), Some(onset_times))
}
