//! Reads Neurodata Without Borders (NWB) files: a trial table, with either units or a time series.

mod series;
mod table;
mod units;
mod windows;

use anyhow::{Result, bail, ensure};
use hdf5_reader::Hdf5File;
use hdf5_reader::group::Group;
use itertools::Itertools;
use mcctl_formats::table::normalize_name;

use self::table::DynamicTable;
use self::windows::{check_equal_durations, compute_windows};
use super::decode::get_base_name;
use crate::interpret::covariates;
use crate::interpret::trials::TrialMatrix;
use crate::labels::{self, Labels, format_quoted_list};
use crate::names::{Role, infer_role, may_be_stimulus};
use crate::options::{Axis, Flag, Options, is_by_or_ignored_column, is_none_keyword};
use crate::recording::Recording;

/// The maximum group depth that is searched for responses.
const MAX_GROUP_DEPTH: usize = 5;

/// Reads the recordings in `file`. Returns `None` if the options select a dataset to read as a plain array.
pub fn read_recordings(file: &Hdf5File, options: &Options) -> Result<Option<Vec<Recording>>> {
    let mut groups = Vec::new();
    for path in ["units", "processing", "acquisition", "analysis"] {
        file.group(path).map_or(Ok(()), |group| collect_groups(group, path.to_owned(), 0, &mut groups))?;
    }
    // Labels that are not columns of the trial table apply to the rows of a plain array.
    let is_column = |name: &String| {
        open_trial_table(file, options).is_ok_and(|trial_table| trial_table.has_column(get_base_name(name)))
    };
    if !options.variable.is_empty()
        && !is_none_keyword(&options.labels)
        && !options.labels.iter().all(is_column)
    {
        return Ok(None);
    }
    let Some((path, group)) = select_response_group(&groups, options)? else { return Ok(None) };
    let trial_table = open_trial_table(file, options)?;
    let mut recording = Recording {
        notes: vec![format!("The responses are from `{path}`.")],
        used_flags: vec![Flag::Variable, Flag::Intervals, Flag::Align, Flag::Window, Flag::AllUnits],
        ..Recording::default()
    };
    let windows = compute_windows(file, &trial_table, options, &mut recording.notes)?;
    let responses = match is_units_table(group) {
        true => {
            check_equal_durations(&windows)?;
            units::read_responses(file, &DynamicTable::open(file, path)?, &windows, &mut recording, options)?
        }
        false => series::read_responses(group, &groups, &windows, &mut recording, options)?,
    };

    let mut load_named_columns = |names: &[String], flag: Flag| {
        recording.used_flags.push(flag);
        // --labels may specify a column by its full path.
        let columns = names.iter().map(|name| trial_table.read_labels(get_base_name(name)));
        anyhow::Ok(Labels::join_columns(columns.try_collect()?))
    };
    let group_labels = load_named_columns(&options.parse_by_flag().0, Flag::By)?;
    load_named_columns(&options.ignore_column, Flag::IgnoreColumn)?;
    let mut unassigned_columns = trial_table.list_columns()?;
    unassigned_columns.retain(|name| !is_by_or_ignored_column(name, options));
    let load_unassigned_columns = |predicate: fn(&str) -> bool| -> Result<Vec<Labels>> {
        unassigned_columns
            .iter()
            .filter(|name| predicate(name))
            .map(|name| trial_table.read_labels(name))
            .collect()
    };
    let stimulus_labels = match (&options.stimulus_column[..], &options.labels[..]) {
        ([], []) => {
            let stimulus_candidates =
                load_unassigned_columns(|name| infer_role(name) == Some(Role::Stimulus))?;
            labels::select_stimulus_labels(
                stimulus_candidates,
                &load_unassigned_columns(|name| may_be_stimulus(infer_role(name)))?,
                "--stimulus-column",
                options,
            )?
        }
        ([], names) => load_named_columns(if is_none_keyword(names) { &[] } else { names }, Flag::Labels)?,
        (names, _) => {
            load_named_columns(if is_none_keyword(names) { &[] } else { names }, Flag::StimulusColumn)?
        }
    };
    recording.notes.push(labels::format_stimulus_column_note(stimulus_labels.as_ref()));
    let stimulus_labels = stimulus_labels.unwrap_or_else(|| Labels::constant(trial_table.row_count));
    let start_times = trial_table.read_numbers("start_time")?;
    let valid_trials = (0..trial_table.row_count)
        .filter(|&trial| windows[trial].is_some() && start_times[trial].is_finite());
    let trial_matrix = TrialMatrix {
        responses,
        stimuli: stimulus_labels.resolve_similar_labels(options)?.fill_missing_labels(options),
        row_order: valid_trials.sorted_by(|&a, &b| start_times[a].total_cmp(&start_times[b])).collect(),
        times: start_times,
        covariates: load_unassigned_columns(covariates::is_covariate)?,
    };
    trial_matrix.split_into_groups(recording, group_labels, options).map(Some)
}

fn collect_groups(group: Group, path: String, depth: usize, groups: &mut Vec<(String, Group)>) -> Result<()> {
    if depth == MAX_GROUP_DEPTH
        || groups.iter().any(|(_, visited_group)| visited_group.address() == group.address())
    {
        return Ok(());
    }
    groups.push((path.clone(), group.clone()));
    let (subgroup_names, _) = group.member_names()?;
    subgroup_names
        .iter()
        .try_for_each(|name| collect_groups(group.group(name)?, format!("{path}/{name}"), depth + 1, groups))
}

fn is_units_table(group: &Group) -> bool {
    ["id", "spike_times"].iter().all(|name| group.dataset(name).is_ok())
}

/// Returns the units table or time series that `--variable` names, or else the only one.
fn select_response_group<'a>(
    groups: &'a [(String, Group)],
    options: &Options,
) -> Result<Option<&'a (String, Group)>> {
    let list_groups =
        |predicate: fn(&Group) -> bool| groups.iter().filter(|(_, group)| predicate(group)).collect_vec();
    let candidates = match &options.variable[..] {
        [] => match (list_groups(is_units_table), list_groups(series::is_neural_series)) {
            (units, series) if units.is_empty() => series,
            (units, _) if units[0].0 == "units" => vec![units[0]],
            (units, _) => units,
        },
        // A `trial` axis declares that each sample is a trial.
        _ if options.axes.contains(&Axis::Trial) => return Ok(None),
        names => {
            let matches_path = |path: &str, name: &String| {
                let suffix = format!("/{}", name.trim_matches('/').to_lowercase());
                ["", "/data", "/spike_times"]
                    .iter()
                    .any(|child_path| format!("/{}{child_path}", path.to_lowercase()).ends_with(&suffix))
            };
            let mut matching_groups = list_groups(|group| is_units_table(group) || series::is_series(group));
            matching_groups.retain(|(path, _)| names.iter().any(|name| matches_path(path, name)));
            if matching_groups.is_empty() {
                return Ok(None);
            }
            ensure!(names.len() == 1, "--variable accepts one NWB time series or table of units");
            matching_groups
        }
    };
    match candidates[..] {
        [candidate] => Ok(Some(candidate)),
        [] => bail!(
            "the file has no units with spike times; specify a dataset or time series of responses with \
             --variable (available series: {})",
            format_quoted_list(list_groups(series::is_series).iter().map(|(path, _)| path))
        ),
        _ => bail!(
            "the responses could be {}; choose with --variable",
            format_quoted_list(candidates.iter().map(|(path, _)| path))
        ),
    }
}

/// Opens the table that `--intervals` names, by default `trials`.
fn open_trial_table(file: &Hdf5File, options: &Options) -> Result<DynamicTable> {
    let (mut table_names, _) =
        file.group("intervals").and_then(|group| group.member_names()).unwrap_or_default();
    table_names.retain(|name| name != "invalid_times");
    ensure!(
        !table_names.is_empty(),
        "the file has no trial table and no other table of intervals; if the rows of a dataset are trials, \
         pass --variable PATH with `--axes trial,neuron`"
    );
    let requested_table_name = options
        .intervals
        .as_deref()
        .unwrap_or("trials")
        .trim_start_matches('/')
        .trim_start_matches("intervals/");
    let name = match (
        table_names.iter().find(|name| normalize_name(name) == normalize_name(requested_table_name)),
        &table_names[..],
    ) {
        (Some(name), _) => name,
        (None, [candidate]) if options.intervals.is_none() && candidate != "epochs" => candidate,
        _ => bail!(
            "the file has no table `{requested_table_name}`; select one of {} with --intervals",
            format_quoted_list(&table_names)
        ),
    };
    DynamicTable::open(file, &format!("intervals/{name}"))
}
