//! Matches the stimuli of a recording with those of a sweep.

use std::collections::HashMap;
use std::path::Path;

use itertools::Itertools;
use mcctl_recordings::compare_labels;
use mcctl_spec::StimulusTable;
use serde_json::Value;

use super::options::{CompareOptions, StimulusOrder};
use crate::error::CompareError;
use crate::labels::is_same_label;
use crate::preprocess::PreprocessedRecording;

/// With fewer stimuli to sample from, a recording of one stimulus would be paired with the same image in every draw.
const MIN_STIMULUS_COUNT: usize = 12;
const MAX_LISTED_NAMES: usize = 4;

/// The stimuli of a sweep that are sampled for a comparison.
pub struct StimulusSelection {
    pub stimulus_indices: Vec<usize>,
    /// Whether these are the recording's stimuli, in the recording's order.
    pub matches_recording: bool,
}

/// Selects from `sweep_stimulus_count` stimuli, which `table` describes unless they are test images.
pub fn select_stimuli(
    table: Option<&StimulusTable>,
    sweep_stimulus_count: usize,
    recording: &PreprocessedRecording,
    options: &CompareOptions,
) -> Result<StimulusSelection, CompareError> {
    let recording_stimulus_count = recording.responses_by_stimulus.len();
    if let Some(indices) = table.and_then(|table| match_labels(table, recording)) {
        return Ok(StimulusSelection { stimulus_indices: indices, matches_recording: true });
    }
    if options.has_same_stimuli {
        if sweep_stimulus_count != recording_stimulus_count {
            return Err(CompareError::StimulusCountMismatch {
                sweep_stimulus_count,
                recording_stimulus_count,
            });
        }
        let indices = match table {
            Some(table) => pair_stimuli_in_order(table, recording, options.stimulus_order)?,
            None => (0..sweep_stimulus_count).collect(),
        };
        return Ok(StimulusSelection { stimulus_indices: indices, matches_recording: true });
    }
    let selected_count = sweep_stimulus_count.min(MIN_STIMULUS_COUNT.max(2 * recording_stimulus_count));
    // Test images are already shuffled. Other stimuli are selected with a uniform stride.
    let scale_index =
        |index: usize| if table.is_some() { index * sweep_stimulus_count / selected_count } else { index };
    Ok(StimulusSelection {
        stimulus_indices: (0..selected_count).map(scale_index).collect(),
        matches_recording: false,
    })
}

/// Pairs two sets of equal size. Files are stored in lexicographic order and labels are sorted numerically, so equal
/// indices need not be the same stimulus.
fn pair_stimuli_in_order(
    table: &StimulusTable,
    recording: &PreprocessedRecording,
    order: Option<StimulusOrder>,
) -> Result<Vec<usize>, CompareError> {
    let stored_order = (0..table.stimulus_names.len()).collect_vec();
    let stems = table
        .stimulus_names
        .iter()
        .map(|name| Path::new(name).with_extension("").display().to_string())
        .collect_vec();
    let numeric_order =
        (0..stems.len()).sorted_by(|&left, &right| compare_labels(&stems[left], &stems[right])).collect_vec();
    match order {
        Some(StimulusOrder::Numeric) => return Ok(numeric_order),
        Some(StimulusOrder::Stored) => return Ok(stored_order),
        None => {}
    }
    let labels = recording.label_name.as_ref().map(|_| &recording.labels[..]);
    let are_files = table.stimulus_names.iter().all(|name| is_file_name(name));
    if let Some(indices) = labels.filter(|_| are_files).and_then(|labels| match_by_numbers(labels, &stems)) {
        return Ok(indices);
    }
    if let Some((parameter, indices)) = labels.and_then(|labels| match_by_parameter(labels, table)) {
        if indices != stored_order && labels.is_some_and(are_consecutive_indices) {
            return Err(CompareError::AmbiguousLabels { parameter: parameter.into() });
        }
        return Ok(indices);
    }
    let Some(first_mismatch_index) = (0..stored_order.len()).find(|&index| numeric_order[index] != index)
    else {
        return Ok(stored_order);
    };
    let list_names = |order: &[usize]| {
        let indices = order[first_mismatch_index.saturating_sub(1)..].iter().take(MAX_LISTED_NAMES);
        indices.map(|&index| table.stimulus_names[index].clone()).collect()
    };
    Err(CompareError::AmbiguousOrder {
        numeric_names: list_names(&numeric_order),
        stored_names: list_names(&stored_order),
    })
}

/// Pairs each label with the only file whose name has the same numbers: `10` and `stim10` with `img_010.png`.
fn match_by_numbers(labels: &[String], stems: &[String]) -> Option<Vec<usize>> {
    let index_by_numbers: HashMap<_, _> = list_varying_numbers(stems).into_iter().zip(0..).collect();
    let indices: Vec<usize> = list_varying_numbers(labels)
        .iter()
        .map(|numbers| index_by_numbers.get(numbers).copied())
        .collect::<Option<_>>()?;
    (index_by_numbers.len() == stems.len() && indices.iter().all_unique()).then_some(indices)
}

/// Returns the numbers in each name, except those that all names have at the same position.
fn list_varying_numbers(names: &[String]) -> Vec<Vec<&str>> {
    let numbers_by_name = names.iter().map(|name| extract_numbers(name)).collect_vec();
    let max_length = numbers_by_name.iter().map(Vec::len).max().unwrap_or(0);
    let varying_indices = (0..max_length)
        .filter(|&index| !numbers_by_name.iter().map(|numbers| numbers.get(index)).all_equal())
        .collect_vec();
    numbers_by_name
        .iter()
        .map(|numbers| varying_indices.iter().filter_map(|&index| numbers.get(index).copied()).collect())
        .collect()
}

/// Returns each sequence of digits in `name`, without leading zeros.
fn extract_numbers(name: &str) -> Vec<&str> {
    let sequences =
        name.split(|character: char| !character.is_ascii_digit()).filter(|digits| !digits.is_empty());
    sequences.map(|digits| digits.trim_start_matches('0')).collect()
}

/// Finds a parameter whose values are the labels. Returns its name, and the stimulus index of each label.
fn match_by_parameter<'a>(labels: &[String], table: &'a StimulusTable) -> Option<(&'a str, Vec<usize>)> {
    table.parameters.iter().find_map(|(name, values)| {
        let values = values.iter().map(format_value).collect_vec();
        let find_stimulus = |label: &String| values.iter().position(|value| is_same_label(label, value));
        let indices: Vec<usize> = labels.iter().map(find_stimulus).collect::<Option<_>>()?;
        indices.iter().all_unique().then_some((name.as_str(), indices))
    })
}

/// Returns the index of the only stimulus that each label identifies: by parameter values if `table` has every label
/// column, and otherwise by file name.
fn match_labels(table: &StimulusTable, recording: &PreprocessedRecording) -> Option<Vec<usize>> {
    recording.label_name.as_ref()?;
    let label_columns = recording.parse_parameters();
    let table_columns: Option<Vec<_>> = label_columns
        .iter()
        .map(|(label_name, _)| {
            table.parameters.iter().find(|(name, _)| name.eq_ignore_ascii_case(label_name))
        })
        .collect();
    let is_match = |label_index: usize, stimulus_index: usize| match &table_columns {
        Some(table_columns) => {
            label_columns.iter().zip(table_columns).all(|((_, label_values), (_, table_values))| {
                is_same_label(
                    &format_value(&label_values[label_index]),
                    &format_value(&table_values[stimulus_index]),
                )
            })
        }
        None => {
            let name = &table.stimulus_names[stimulus_index];
            let (label_path, path) = (Path::new(&recording.labels[label_index]), Path::new(name));
            is_file_name(name) && [path.file_name(), path.file_stem()].contains(&label_path.file_name())
        }
    };
    let find_stimulus = |label_index| {
        (0..table.stimulus_names.len())
            .filter(|&stimulus_index| is_match(label_index, stimulus_index))
            .exactly_one()
            .ok()
    };
    (0..recording.labels.len()).map(find_stimulus).collect()
}

/// Stimuli that are not files, such as gratings or the images of an array, are named by index.
fn is_file_name(stimulus_name: &str) -> bool {
    stimulus_name.parse::<usize>().is_err()
}

/// Returns whether the labels are consecutive integers from 0 or from 1.
fn are_consecutive_indices(labels: &[String]) -> bool {
    [0, 1].iter().any(|&start| {
        labels.iter().zip(start..).all(|(label, index)| is_same_label(label, &index.to_string()))
    })
}

fn format_value(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}
