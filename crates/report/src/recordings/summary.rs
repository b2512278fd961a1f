//! Summarizes recordings as JSON and as a display table.

use itertools::Itertools;
use mcctl_results::fields::VARIABILITY_FIELDS;
use mcctl_results::population;
use mcctl_spec::VERSION;
use mcctl_stats::Estimate;
use serde_json::{Map, Value, json};

use super::recording::AnalyzedRecording;
use crate::escape::escape_controls;
use crate::formatting::{format_count, format_interval, format_rounded, format_table};

/// Builds the object that `analyze --json` prints. With several `recordings`, its statistics are means over them.
pub fn build_summary(recordings: &[AnalyzedRecording]) -> Value {
    let entries = recordings.iter().map(AnalyzedRecording::to_json).collect_vec();
    let mut summary = Map::from_iter([("mcctl".into(), json!(VERSION))]);
    match &entries[..] {
        [entry] => summary.extend(entry.clone()),
        _ => {
            for name in list_statistic_names() {
                let estimate = estimate_over_recordings(&entries, name);
                let interval = estimate
                    .and_then(|estimate| estimate.compute_interval(population::get_statistic_bounds(name)));
                let endpoints = [0, 1].map(|endpoint| json!(interval.map(|interval| interval[endpoint])));
                summary.insert(name.into(), json!(estimate.map(|estimate| estimate.mean)));
                summary.extend(
                    ["low", "high"].map(|endpoint| format!("{name}_{endpoint}")).into_iter().zip(endpoints),
                );
            }
            summary.insert("recordings".into(), json!(entries));
        }
    }
    summary.into()
}

/// Formats each recording's title and notes, followed by a table of statistics.
pub fn format_terminal_summary(recordings: &[AnalyzedRecording]) -> String {
    let (header, rows) = format_statistics(recordings);
    let recording_descriptions = recordings.iter().map(|recording| {
        [recording.format_title()]
            .iter()
            .chain(&recording.list_notes())
            .map(|line| escape_controls(line))
            .join("\n  ")
    });
    format!("{}\n\n{}", recording_descriptions.format("\n"), format_table(header, rows))
}

/// Returns the only recording's name, or else the number of recordings.
pub fn format_report_name(recordings: &[AnalyzedRecording]) -> String {
    match recordings {
        [recording] => recording.name.clone(),
        _ => format_count(recordings.len(), "recording"),
    }
}

fn list_statistic_names() -> impl Iterator<Item = &'static str> {
    VARIABILITY_FIELDS
        .iter()
        .map(|field| field.name)
        .chain(population::EXTENDED_FIELDS.iter().map(|field| field.name))
}

fn estimate_over_recordings(entries: &[Map<String, Value>], name: &str) -> Option<Estimate> {
    Estimate::from_values(entries.iter().filter_map(|entry| entry[name].as_f64()))
}

/// Returns the header and rows of a display table of the statistics that at least one recording has.
pub fn format_statistics(recordings: &[AnalyzedRecording]) -> (Vec<String>, Vec<Vec<String>>) {
    let entries = recordings.iter().map(AnalyzedRecording::to_json).collect_vec();
    let format_value = |value: Option<f64>, endpoints: [Option<f64>; 2]| match (value, endpoints) {
        (None, _) => "-".into(),
        (Some(value), [Some(low), Some(high)]) => {
            format!("{} [{}]", format_rounded(value, 4), format_interval([low, high]).join(", "))
        }
        (Some(value), _) => format_rounded(value, 4),
    };
    let format_row = |name: &str| {
        let estimate = estimate_over_recordings(&entries, name)?;
        let cells = entries.iter().map(|entry| {
            let get_related_value = |suffix: &str| entry.get(&format!("{name}_{suffix}"))?.as_f64();
            let chance_annotation = get_related_value("threshold")
                .map(|threshold| format!(" (chance: up to {})", format_rounded(threshold, 3)));
            let p_value =
                entry.get("distance_p").and_then(Value::as_f64).filter(|_| name == "distance_slope");
            let annotation = chance_annotation.or(p_value.map(|p| format!(" (p = {p})"))).unwrap_or_default();
            format_value(entry[name].as_f64(), ["low", "high"].map(get_related_value)) + &annotation
        });
        let endpoints = [0, 1].map(|endpoint| {
            estimate
                .compute_interval(population::get_statistic_bounds(name))
                .map(|interval| interval[endpoint])
        });
        let mean_cell = (entries.len() > 1).then(|| format_value(Some(estimate.mean), endpoints));
        Some([name.to_owned()].into_iter().chain(cells).chain(mean_cell).collect())
    };
    let value_column_names = match recordings {
        [_] => vec!["value [95% interval]".into()],
        _ => recordings
            .iter()
            .map(|recording| recording.name.clone())
            .chain(["mean [95% interval]".into()])
            .collect(),
    };
    (
        [vec!["statistic".into()], value_column_names].concat(),
        list_statistic_names().filter_map(format_row).collect(),
    )
}
