//! The tables of `mcctl analyze`. The first column of each is the recording's name.

use mcctl_results::ColumnType::{Float, Integer, Text};
use mcctl_results::population::{self, DISTANCE_FIELDS, INFORMATION_FIELDS, STIMULUS_COLUMNS};
use mcctl_results::tuning::{self, Tuning};
use mcctl_results::{Field, Schema, Table, TableError, read_fields};
use mcctl_stats::{PopulationStatistics, compute_mean_matched_fano};
use serde_json::{Value, json};

use super::recording::AnalyzedRecording;

/// Builds the `variability`, `stimuli`, `tuning`, `information` and `distance` tables.
pub fn build_tables(recordings: &[AnalyzedRecording]) -> Result<Vec<Table>, TableError> {
    Ok(vec![
        build_variability_table(recordings)?,
        build_stimulus_table(recordings)?,
        build_tuning_table(recordings)?,
        build_curve_table(recordings, "information", INFORMATION_FIELDS, population::get_information_curve)?,
        build_curve_table(recordings, "distance", DISTANCE_FIELDS, population::get_distance_bins)?,
    ])
}

fn build_variability_table(recordings: &[AnalyzedRecording]) -> Result<Table, TableError> {
    let (matched_indices, moments_by_recording): (Vec<usize>, Vec<_>) = recordings
        .iter()
        .enumerate()
        .filter_map(|(index, recording)| Some((index, list_fano_moments(recording)?.concat())))
        .unzip();
    let matched_fano = compute_mean_matched_fano(&moments_by_recording);
    let schema = population::build_schema().with_columns([("fano_matched_across_recordings", Float)]);
    build_table(recordings, "variability", schema, |index, recording| {
        let position = matched_indices.binary_search(&index).ok().filter(|_| matched_indices.len() > 1);
        let mut row = population::read_cells(&recording.statistics);
        row.push(json!(position.and_then(|position| matched_fano[position].fano)));
        vec![row]
    })
}

fn build_stimulus_table(recordings: &[AnalyzedRecording]) -> Result<Table, TableError> {
    let schema = Schema::default()
        .with_columns([("stimulus", Text), ("trials", Integer)])
        .with_columns(STIMULUS_COLUMNS)
        .with_columns([("fano_matched", Float)]);
    build_table(recordings, "stimuli", schema, |_, recording| {
        let matched_fano = compute_mean_matched_fano(&list_fano_moments(recording).unwrap_or_default());
        let rows = recording.sums.population.trial_counts().iter().enumerate().map(|(index, trial_count)| {
            [json!(recording.stimulus_labels[index]), json!(trial_count)]
                .into_iter()
                .chain(population::read_stimulus_cells(&recording.statistics.basic, index))
                .chain([json!(matched_fano.get(index).and_then(|matched_fano| matched_fano.fano))])
                .collect()
        });
        rows.collect()
    })
}

fn build_tuning_table(recordings: &[AnalyzedRecording]) -> Result<Table, TableError> {
    let tunings =
        recordings.iter().flat_map(|recording| Tuning::from_parameters(&recording.stimulus_parameters));
    build_table(recordings, "tuning", tuning::build_schema(tunings, Text), |_, recording| {
        let get_neuron_label = |index: usize| json!(recording.neuron_names[index]);
        Tuning::from_parameters(&recording.stimulus_parameters)
            .flat_map(|tuning| tuning.list_rows(&recording.sums.population, get_neuron_label))
            .collect()
    })
}

/// Builds a table with one row for each point of each recording's `get_curve`.
fn build_curve_table<T>(
    recordings: &[AnalyzedRecording],
    name: &str,
    fields: &[Field<T>],
    get_curve: fn(&PopulationStatistics) -> &[T],
) -> Result<Table, TableError> {
    build_table(recordings, name, Schema::default().with_fields(fields), |_, recording| {
        get_curve(&recording.statistics).iter().map(|point| read_fields(fields, point).collect()).collect()
    })
}

/// `list_rows` maps a recording and its index to rows of `schema`, to which this prepends the `recording` column.
fn build_table(
    recordings: &[AnalyzedRecording],
    name: &str,
    schema: Schema,
    list_rows: impl Fn(usize, &AnalyzedRecording) -> Vec<Vec<Value>>,
) -> Result<Table, TableError> {
    let rows = recordings.iter().enumerate().flat_map(|(index, recording)| {
        list_rows(index, recording)
            .into_iter()
            .map(|cells| [json!(recording.name)].into_iter().chain(cells).collect())
    });
    Table::from_rows(name, &Schema::default().with_columns([("recording", Text)]).with_schema(schema), rows)
}

/// Returns the mean and variance of each neuron, by stimulus, or `None` if `recording` has no Fano factor.
fn list_fano_moments(recording: &AnalyzedRecording) -> Option<Vec<Vec<(f64, f64)>>> {
    recording
        .statistics
        .basic
        .population
        .fano
        .value
        .map(|_| recording.sums.population.list_debiased_moments())
}
