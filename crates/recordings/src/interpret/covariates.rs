//! Rejects recordings that would pool trials across sessions or experimental conditions.

use anyhow::{Result, bail};
use itertools::Itertools;
use mcctl_formats::table::normalize_name;
use ndarray::Array1;

use crate::labels::{Labels, format_quoted_list};
use crate::names::{Role, infer_role, may_be_stimulus, may_identify_recording};
use crate::options::Options;
use crate::recording::Stimulus;

/// The minimum number of standard deviations by which the mean F statistic must exceed its null value.
const MIN_Z_SCORE: f64 = 5.0;
/// Neurons are correlated, so they count as at most this many independent tests.
const MAX_INDEPENDENT_NEURONS: usize = 4;
/// The minimum fraction of variance, above chance, that a covariate must explain to be rejected.
const MIN_VARIANCE_FRACTION: f64 = 0.02;
/// An unrecognized numeric column with more levels than this is continuous, unless its values occur in blocks.
const MAX_NUMERIC_LEVELS: usize = 4;
/// The minimum number of nonzero trials of a stimulus for the F distribution to apply.
const MIN_ACTIVE_TRIALS: usize = 6;
const MIN_RESIDUAL_DEGREES_OF_FREEDOM: usize = 20;

/// Returns whether a column `name` can distinguish sessions or conditions.
pub fn is_covariate(name: &str) -> bool {
    let role = infer_role(name);
    may_be_stimulus(role)
        || matches!(role, Some(Role::Session | Role::Block | Role::Stimulus))
        || may_identify_recording(name)
}

/// Returns whether `name` starts with `cond`. That column is the default stimulus, so it is a covariate only if
/// a flag selects another column.
fn is_named_condition(name: &str) -> bool {
    normalize_name(name).starts_with("cond")
}

/// Returns an error if a covariate is named as a session or a condition, and is not constant.
pub fn check_names(covariates: &[Labels], stimulus_labels: &Labels) -> Result<()> {
    for covariate in covariates.iter().filter(|labels| 2 * labels.names.len() <= labels.codes.len()) {
        let (name, level_list_text) = (&covariate.source_name, format_quoted_list(&covariate.names));
        match infer_role(name) {
            _ if stimulus_labels.source_name.split('/').contains(name.as_str()) => {}
            Some(Role::Session) if covariate.names.len() > 1 => bail!(
                "`{name}` separates sessions ({level_list_text}), and pooling them inflates variance and \
                 correlations; pass `--by {name}` for one recording each, or `--ignore-column {name}` if \
                 they are the same neurons"
            ),
            Some(Role::Condition) if !stimulus_labels.determines(covariate) => {
                bail!(format_pooling_error(covariate))
            }
            _ => {}
        }
    }
    Ok(())
}

/// Returns an error if the responses to a stimulus depend on a categorical covariate, regardless of its name.
/// `rows_by_stimulus` lists, for each stimulus, the rows of `covariates` that are its trials.
pub fn check_effects(
    covariates: &[Labels],
    stimuli: &[Stimulus],
    rows_by_stimulus: &[Vec<usize>],
    options: &Options,
) -> Result<()> {
    let is_stimulus_specified = !options.stimulus_column.is_empty() || !options.labels.is_empty();
    let list_runs = |covariate: &Labels, rows: &[usize]| {
        rows.iter().map(|&row| covariate.codes[row]).dedup().collect_vec()
    };
    let is_nested = |covariate: &Labels| {
        rows_by_stimulus.iter().flat_map(|rows| list_runs(covariate, rows).into_iter().unique()).all_unique()
    };
    let is_blocked = |covariate: &Labels| {
        rows_by_stimulus.iter().all(|rows| list_runs(covariate, rows).iter().all_unique())
    };
    let is_categorical = |covariate: &&Labels| match infer_role(&covariate.source_name) {
        _ if !covariate.is_categorical() => false,
        _ if is_named_condition(&covariate.source_name) => stimuli.len() > 1,
        Some(Role::Block | Role::Other) => true,
        // The user selected a coarser stimulus than this column, such as a category instead of an image.
        _ if is_stimulus_specified && is_nested(covariate) => false,
        Some(Role::Stimulus) => true,
        _ if covariate.names.iter().any(|name| name.parse::<f64>().is_err()) => true,
        Some(_) => false,
        None => covariate.names.len() <= MAX_NUMERIC_LEVELS || is_blocked(covariate),
    };
    match covariates
        .iter()
        .filter(is_categorical)
        .find(|covariate| has_effect(covariate, stimuli, rows_by_stimulus))
    {
        Some(covariate) if infer_role(&covariate.source_name) == Some(Role::Stimulus) => bail!(
            "{}, or specify it as a second stimulus column (the responses differ among its levels)",
            format_pooling_error(covariate)
        ),
        Some(covariate) => {
            bail!("{} (the responses differ among its levels)", format_pooling_error(covariate))
        }
        None => Ok(()),
    }
}

fn format_pooling_error(covariate: &Labels) -> String {
    let (name, level_list_text) = (&covariate.source_name, format_quoted_list(&covariate.names));
    format!(
        "`{name}` separates conditions ({level_list_text}), and pooling them inflates variance and correlations; \
         pass `--by {name}` for one recording each, or `--ignore-column {name}` to pool them"
    )
}

/// Runs a nested ANOVA per neuron, with the levels of `covariate` within stimuli, and tests the mean effect.
fn has_effect(covariate: &Labels, stimuli: &[Stimulus], rows_by_stimulus: &[Vec<usize>]) -> bool {
    let zeros = Array1::<f64>::zeros(stimuli.first().map_or(0, |stimulus| stimulus.responses.ncols()));
    let (mut between_sum_of_squares, mut total_sum_of_squares) = (zeros.clone(), zeros.clone());
    let (mut effect_dof, mut total_dof) = (0, 0);
    for (stimulus, rows) in stimuli.iter().zip(rows_by_stimulus) {
        let iter_trials = || stimulus.responses.outer_iter();
        if iter_trials().filter(|trial| trial.iter().any(|value| value.abs() > 0.0)).count()
            < MIN_ACTIVE_TRIALS
        {
            continue;
        }
        let (mut means, mut sample_counts) = (zeros.clone(), zeros.clone());
        for trial in iter_trials() {
            means.zip_mut_with(&trial, |sum, &value| *sum += if value.is_nan() { 0.0 } else { value });
            sample_counts.zip_mut_with(&trial, |count, value| *count += f64::from(!value.is_nan()));
        }
        means /= &sample_counts;
        let trials_by_level = rows
            .iter()
            .map(|&row| covariate.codes[row])
            .zip(iter_trials())
            .sorted_by_key(|coded_trial| coded_trial.0);
        let trials_by_level = trials_by_level.collect_vec();
        for level_trials in trials_by_level.chunk_by(|a, b| a.0 == b.0) {
            let mut residual_sums = zeros.clone();
            for (_, trial) in level_trials {
                // Missing values are imputed with the mean.
                let residuals = (trial - &means).mapv_into(|value| if value.is_nan() { 0.0 } else { value });
                total_sum_of_squares += &residuals.pow2();
                residual_sums += &residuals;
            }
            between_sum_of_squares += &(residual_sums.pow2() / level_trials.len() as f64);
            effect_dof += 1;
        }
        effect_dof -= 1;
        total_dof += rows.len() - 1;
    }
    let residual_dof = total_dof - effect_dof;
    let variance_fractions = (between_sum_of_squares / total_sum_of_squares)
        .into_iter()
        .filter(|fraction| fraction.is_finite())
        .collect_vec();
    if effect_dof == 0 || residual_dof < MIN_RESIDUAL_DEGREES_OF_FREEDOM || variance_fractions.is_empty() {
        return false;
    }
    let mean_variance_fraction = variance_fractions.iter().sum::<f64>() / variance_fractions.len() as f64;
    let [numerator_dof, denominator_dof] = [effect_dof, residual_dof].map(|degrees| degrees as f64);
    let f_statistic = (mean_variance_fraction / numerator_dof)
        / ((1.0 - mean_variance_fraction).max(0.0) / denominator_dof);
    let null_variance = 2.0 * (1.0 / numerator_dof + 1.0 / denominator_dof)
        / variance_fractions.len().min(MAX_INDEPENDENT_NEURONS) as f64;
    f_statistic > 1.0 + MIN_Z_SCORE * null_variance.sqrt()
        && mean_variance_fraction - numerator_dof / (numerator_dof + denominator_dof) > MIN_VARIANCE_FRACTION
}
