//! Flattens the multi-row header that pandas writes after `unstack` or `pivot_table`:
//!
//! ```csv
//! ,,count,count
//! unit,,7,9
//! orientation,trial,,
//! ```

use anyhow::{Result, ensure};
use itertools::Itertools;
use mcctl_formats::table::Table;

use crate::names::{Role, infer_role, is_rate};

/// The maximum number of header levels after the first.
const MAX_EXTRA_LEVELS: usize = 4;
const UNSUPPORTED_HEADER_MESSAGE: &str = "the header has several rows, as pandas writes after `unstack`, \
    and they do not identify one column per neuron; save the table before `unstack`, with a row for each \
    response";

/// Merges a multi-row header whose columns are neurons into one row. Other tables are unchanged.
pub fn flatten_header(table: &mut Table) -> Result<()> {
    let read_row =
        |row| (0..table.column_count()).map(|column| table.get_cell(row, column).to_owned()).collect_vec();
    let lines = table
        .header
        .iter()
        .cloned()
        .chain((0..table.row_count()).map(read_row))
        .take(MAX_EXTRA_LEVELS + 3)
        .collect_vec();
    let Some(first_line) = lines.first().filter(|first_line| !first_line.is_empty()) else { return Ok(()) };
    let index_width = 1 + first_line.iter().skip(1).take_while(|name| name.is_empty()).count();
    let top_level = &first_line[index_width..];
    if top_level.is_empty()
        || table.header.is_some() && !first_line[0].is_empty() && top_level.iter().all_unique()
    {
        return Ok(());
    }
    let is_number = |cell: &String| cell.parse::<f64>().is_ok();
    let is_level = |line: &&Vec<String>| {
        line[1..index_width].iter().all(String::is_empty)
            && !is_number(&line[0])
            && !line[index_width..].iter().all(String::is_empty)
    };
    let levels = lines.iter().take_while(is_level).collect_vec();
    let Some(next_line) = lines.get(levels.len()).filter(|_| levels.len() > 1) else { return Ok(()) };
    // An unnamed index has no header row, and is recognized by its increasing values.
    let has_index_names = next_line[index_width..].iter().all(String::is_empty);
    let mut skipped_row_count = levels.len() - usize::from(table.header.is_some());
    let index_names = match has_index_names {
        true if table.header.is_some()
            || next_line[..index_width].iter().any(|name| infer_role(name).is_some()) =>
        {
            skipped_row_count += 1;
            next_line[..index_width].to_vec()
        }
        false if !top_level.iter().all_unique() && has_increasing_index(table, skipped_row_count) => {
            vec![String::new(); index_width]
        }
        _ => return Ok(()),
    };

    let is_neuron = |name: &String| matches!(infer_role(name), Some(Role::Neuron | Role::Channel));
    let splits_trials = |level: &&Vec<String>| {
        let (name, values) = (&level[0], &level[index_width..]);
        let has_response_names =
            values.iter().any(|value| matches!(infer_role(value), Some(Role::Count | Role::Response)));
        let is_trial_level = matches!(
            infer_role(name),
            Some(Role::Stimulus | Role::Trial | Role::Repeat | Role::Session | Role::Condition | Role::Start)
        );
        (has_response_names || is_trial_level) && !values.iter().all_equal()
    };
    let is_ambiguous =
        index_names.iter().any(is_neuron) || index_width > 1 && index_names.contains(&String::new());
    ensure!(!is_ambiguous && !levels.iter().any(splits_trials), UNSUPPORTED_HEADER_MESSAGE);
    // A constant level is omitted from the neuron names, unless it specifies the unit.
    let is_informative =
        |level: &&&Vec<String>| !level[index_width..].iter().all_equal() || is_rate(&level[index_width]);
    let named_levels = match levels.iter().filter(is_informative).collect_vec() {
        informative_levels if informative_levels.is_empty() => levels.last().into_iter().collect(),
        informative_levels => informative_levels,
    };
    let join_levels = |column: usize| {
        named_levels.iter().map(|level| &level[column]).filter(|name| !name.is_empty()).join("_")
    };
    table.header =
        Some(index_names.into_iter().chain((index_width..table.column_count()).map(join_levels)).collect());
    table.retain_rows(skipped_row_count..table.row_count());
    Ok(())
}

/// Returns whether the first column contains strictly increasing integers, starting at `first_row`.
fn has_increasing_index(table: &Table, first_row: usize) -> bool {
    let index_values: Option<Vec<u64>> =
        (first_row..table.row_count()).map(|row| table.get_cell(row, 0).parse().ok()).collect();
    index_values.is_some_and(|index_values| index_values.len() > 1 && index_values.is_sorted_by(|a, b| a < b))
}
