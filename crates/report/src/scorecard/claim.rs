//! Unevaluated claims: what the paper states, and the samples that test it.

use super::verdict::Prediction;
use crate::groups::Sample;

/// A statement of the paper, which is supported if all of its `checks` pass.
pub struct Claim {
    /// The paper's figure number, or `text`.
    pub figure_label: &'static str,
    pub statement: &'static str,
    pub checks: Vec<ClaimCheck>,
    pub note: Option<String>,
}

/// One sample, and what the paper predicts for it.
pub struct ClaimCheck {
    /// A description of the sampled quantity.
    pub measure: String,
    pub expected: Prediction,
    pub unit: Unit,
    pub sample: Sample,
}

/// How a check's values are displayed.
#[derive(Clone, Copy)]
pub enum Unit {
    Dimensionless,
    Percent,
    /// A difference between percentages.
    PercentagePoints,
}

/// Creates a claim without a note.
pub fn create_claim(
    figure_label: &'static str,
    statement: &'static str,
    checks: impl IntoIterator<Item = ClaimCheck>,
) -> Claim {
    Claim { figure_label, statement, checks: checks.into_iter().collect(), note: None }
}

/// Creates a check of `sample` against `expected`.
pub fn create_check(
    measure: impl Into<String>,
    expected: Prediction,
    unit: Unit,
    sample: Sample,
) -> ClaimCheck {
    ClaimCheck { measure: measure.into(), expected, unit, sample }
}

/// Creates a check that the mean of `sample` is above 0.
pub fn expect_positive(measure: impl Into<String>, unit: Unit, sample: Sample) -> ClaimCheck {
    create_check(measure, Prediction::Above(0.0), unit, sample)
}

/// Creates a check that the mean of `sample` is below 0.
pub fn expect_negative(measure: impl Into<String>, unit: Unit, sample: Sample) -> ClaimCheck {
    create_check(measure, Prediction::Below(0.0), unit, sample)
}

/// Returns the mean of `sample_item` over `items`, in each replicate.
pub fn average_samples<T: Copy>(items: &[T], sample_item: impl Fn(T) -> Sample) -> Sample {
    Sample::compute_elementwise_mean(items.iter().map(|&item| sample_item(item)))
}
