//! Formats the terminal summary of a sweep: means over folds, at the last epoch.

use itertools::Itertools;
use mcctl_results::fields::{
    ACCURACY_FIELDS, SATURATION_FIELDS, SHUFFLE_FIELDS, TEST_ACCURACY_FIELDS, VARIABILITY_FIELDS,
};
use mcctl_results::population::EXTENDED_FIELDS;
use mcctl_results::rows::{self, SAMPLE_SIZE_COLUMNS};
use mcctl_results::{ColumnSpec, Field, SweepResults};
use mcctl_stats::Estimate;
use serde_json::Value;

use crate::escape::escape_controls;
use crate::folds::{FoldGroup, group_last_epoch_rows};
use crate::formatting::format_table;
use crate::groups::GroupedResults;
use crate::scorecard::Scorecard;
use crate::status::{describe_duplicates, describe_incomplete_models};

const MAX_LISTED_POINTS: usize = 8;
const MAX_LISTED_INCOMPLETE_MODELS: usize = 10;
/// The terminal shows only this many leading fields, to fit its width.
const VARIABILITY_FIELD_COUNT: usize = 7;
const POPULATION_FIELD_COUNT: usize = 6;

/// Formats the main statistics of the first grid points, the verdict counts and any incomplete models.
pub fn format_terminal_summary(results: &SweepResults) -> String {
    let SweepResults { status, plan, .. } = results;
    let mut sections = vec![format!(
        "{} ({}): {} of {} tasks completed. Values are means over folds, ± their standard deviation.",
        escape_controls(&status.name),
        status.id,
        status.completed_task_count,
        status.task_count
    )];
    for (index, point) in plan.points.iter().enumerate().take(MAX_LISTED_POINTS) {
        sections.extend(
            Some(plan.describe_point(point))
                .filter(|name| !name.is_empty())
                .map(|name| format!("== {} ==", escape_controls(&name))),
        );
        let fold_models = results.get_point_models(index);
        sections.extend(format_estimates(
            &group_last_epoch_rows(fold_models, rows::list_variability_rows),
            &VARIABILITY_FIELDS[..VARIABILITY_FIELD_COUNT],
        ));
        let test_accuracy_groups =
            group_last_epoch_rows(fold_models, |model| rows::list_test_accuracy_rows(results, model));
        sections.extend(format_estimates_with_sizes(&test_accuracy_groups, TEST_ACCURACY_FIELDS));
        sections.extend(format_estimates_with_sizes(
            &group_last_epoch_rows(fold_models, rows::list_sampled_accuracy_rows),
            ACCURACY_FIELDS,
        ));
        sections.extend(format_estimates(
            &group_last_epoch_rows(fold_models, rows::list_extended_rows),
            &EXTENDED_FIELDS[..POPULATION_FIELD_COUNT],
        ));
        let shuffle_groups = group_last_epoch_rows(fold_models, rows::list_shuffle_rows);
        let gain_lines = shuffle_groups.iter().filter_map(|group| {
            let gain = group.compute_gain(|counts| counts.shuffled);
            let t_test_text = gain.t_test.map_or_else(str::to_owned, |t_test_text| {
                format!(
                    "paired t({}) = {:.2}, p = {:.2e}",
                    t_test_text.degrees_of_freedom, t_test_text.t, t_test_text.p
                )
            });
            Some(format!("\nshuffle gain: {:+.2} points ({t_test_text})", 100.0 * gain.estimate?.mean))
        });
        sections.extend(
            format_estimates_with_sizes(&shuffle_groups, SHUFFLE_FIELDS)
                .map(|table| table + &gain_lines.collect::<String>()),
        );
        let list_first_subset_rows = |model| {
            rows::list_saturation_rows(model).into_iter().filter(|row| row.value.subset_index == 0).collect()
        };
        sections.extend(format_estimates(
            &group_last_epoch_rows(fold_models, list_first_subset_rows),
            SATURATION_FIELDS,
        ));
    }
    if plan.points.len() > MAX_LISTED_POINTS {
        sections
            .push(format!("The tables contain {} more grid points.", plan.points.len() - MAX_LISTED_POINTS));
    }
    sections.extend(describe_duplicates(plan));
    sections.push(format_verdict_counts(results));
    sections.extend(format_incomplete_models(results));
    sections.join("\n\n")
}

fn format_verdict_counts(results: &SweepResults) -> String {
    let scorecard = Scorecard::evaluate(&GroupedResults::new(results));
    let verdict_counts = scorecard.count_verdicts();
    let [replicated_counts_text, one_network_counts_text] =
        [&verdict_counts.replicated[..], &verdict_counts.one_network].map(|counts| {
            counts
                .iter()
                .map(|(verdict, claim_count)| format!("{} {claim_count}", verdict.as_str()))
                .join(", ")
        });
    let separator = if one_network_counts_text.is_empty() { "" } else { "; in one network only: " };
    let deviation_note =
        if scorecard.deviations.is_empty() { "" } else { " (the configuration is not the paper's)" };
    format!(
        "The paper's {} claims: {replicated_counts_text}{separator}{one_network_counts_text}{deviation_note}.",
        scorecard.claims.len()
    )
}

fn format_estimates<T: Clone>(groups: &[FoldGroup<T>], fields: &[Field<T>]) -> Option<String> {
    format_groups(groups, fields, &[])
}

/// Adds the image and trial counts, because accuracies over different images are not comparable.
fn format_estimates_with_sizes<T: Clone>(groups: &[FoldGroup<T>], fields: &[Field<T>]) -> Option<String> {
    format_groups(groups, fields, &SAMPLE_SIZE_COLUMNS)
}

fn format_groups<T: Clone>(
    groups: &[FoldGroup<T>],
    fields: &[Field<T>],
    size_columns: &[ColumnSpec],
) -> Option<String> {
    let first_row = &groups.first()?.rows[0];
    let is_displayed = |key_index: usize| {
        ["layer", "neurons"].contains(&first_row.keys[key_index].0)
            || groups.iter().any(|group| group.rows[0].keys[key_index] != first_row.keys[key_index])
    };
    let key_indices = (0..first_row.keys.len()).filter(|&key_index| is_displayed(key_index)).collect_vec();
    let column_names = key_indices
        .iter()
        .map(|&key_index| first_row.keys[key_index].0)
        .chain(size_columns.iter().map(|(name, _)| *name))
        .chain(fields.iter().map(|field| field.name));
    let rows = groups.iter().map(|group| {
        let row = &group.rows[0];
        let condition_cells = [row.epoch.into(), row.test_dropout.into(), group.folds.len().into()];
        let labels = condition_cells
            .iter()
            .chain(key_indices.iter().map(|&key_index| &row.keys[key_index].1))
            .chain(&row.sample_sizes[..size_columns.len()])
            .map(format_label)
            .collect_vec();
        labels
            .into_iter()
            .chain(fields.iter().map(|field| format_estimate(group.estimate_field(field))))
            .collect()
    });
    Some(format_table(["epoch", "dropout", "folds"].into_iter().chain(column_names), rows))
}

fn format_label(value: &Value) -> String {
    if value.is_null() { "-".into() } else { value.to_string() }
}

fn format_estimate(estimate: Option<Estimate>) -> String {
    let Some(Estimate { mean, sd, .. }) = estimate else { return "-".into() };
    let precision = if mean.abs() < 0.1 { 4 } else { 3 };
    sd.map_or(format!("{mean:.precision$}"), |sd| format!("{mean:.precision$}±{sd:.precision$}"))
}

fn format_incomplete_models(results: &SweepResults) -> Option<String> {
    let model_descriptions = describe_incomplete_models(results);
    let lines = model_descriptions
        .iter()
        .take(MAX_LISTED_INCOMPLETE_MODELS)
        .map(|line| format!("\n  {}", escape_controls(line)));
    let heading = format!(
        "{} of {} models are incomplete (summary.json lists all):",
        model_descriptions.len(),
        results.plan.count_models()
    );
    (!model_descriptions.is_empty()).then(|| heading + &lines.collect::<String>())
}
