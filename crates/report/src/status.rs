//! Describes a sweep's state, incomplete models and duplicate images, for the page, the terminal and `summary.json`.

use itertools::Itertools;
use mcctl_results::{MissingResult, ModelResults, SweepResults};
use mcctl_spec::{Plan, Status};

use crate::formatting::format_count;

/// Returns the name of the final state, or `unfinished`.
pub fn get_state_name(status: &Status) -> &'static str {
    if status.state.has_ended() { status.state.as_str() } else { "unfinished" }
}

/// Returns one line per incomplete model, which names its first missing result.
pub fn describe_incomplete_models(SweepResults { plan, models, .. }: &SweepResults) -> Vec<String> {
    let describe_model = |model: &ModelResults| {
        let MissingResult { task_kind, epoch, diverged } = model.missing_results.first()?;
        let point_label = plan.describe_point(&plan.points[model.point_index]);
        let outcome = if *diverged { "diverged" } else { "is missing" };
        let line = format!("{point_label} fold {}: {task_kind} {outcome} at epoch {epoch}", model.fold);
        Some(line.trim_start().to_owned())
    };
    models.iter().filter_map(describe_model).collect()
}

/// Returns a sentence on the test images that are also training images, if there are any.
pub fn describe_duplicates(plan: &Plan) -> Option<String> {
    let counts_by_fold = &plan.duplicate_test_image_counts;
    let fold_description = if counts_by_fold.len() > 1 {
        format!(" (by fold: {})", counts_by_fold.iter().format(", "))
    } else {
        String::new()
    };
    let duplicate_count: usize = counts_by_fold.iter().sum();
    (duplicate_count > 0).then(|| {
        format!(
            "The data have {}{fold_description}, identical to a training image of the same fold.",
            format_count(duplicate_count, "duplicate test image")
        )
    })
}
