//! Evaluates the paper's claims on the reference network.

mod ablations;
mod attention;
mod claim;
mod decoding;
mod variability;
mod verdict;

use itertools::Itertools;
use mcctl_results::ColumnType::{Float, Integer, Text};
use mcctl_results::{ColumnSpec, Schema, Table, TableError};
use serde::Serialize;
use serde_json::{Value, json};

use crate::formatting::{format_interval, format_rounded};
use crate::groups::{Ablations, GroupedResults, ModelGroup, ReplicateAxis, SampleSummary};
use claim::{Claim, ClaimCheck, Unit};
use verdict::{Prediction, ScopedVerdict, Verdict};

const CLAIM_COLUMNS: [ColumnSpec; 3] = [("figure", Text), ("claim", Text), ("verdict", Text)];
const CHECK_COLUMNS: [ColumnSpec; 11] = [
    ("measure", Text),
    ("test", Text),
    ("paper", Float),
    ("ours", Float),
    ("sd", Float),
    ("interval_low", Float),
    ("interval_high", Float),
    ("n", Integer),
    ("over", Text),
    ("check_verdict", Text),
    ("networks", Integer),
];

/// The verdict on each of the paper's claims. It is serialized into `summary.json`.
#[derive(Serialize)]
pub struct Scorecard {
    /// The label of the evaluated grid point.
    #[serde(rename = "point")]
    pub reference_label: String,
    /// How that point differs from the paper's network, data and sampling.
    #[serde(rename = "departures")]
    pub deviations: Vec<String>,
    pub claims: Vec<ScoredClaim>,
}

/// A claim with its verdict.
#[derive(Serialize)]
pub struct ScoredClaim {
    figure: &'static str,
    #[serde(rename = "claim")]
    statement: &'static str,
    verdict: ScopedVerdict,
    /// The claim's verdict is the conjunction of these checks' verdicts.
    checks: Vec<ScoredCheck>,
    note: Option<String>,
}

#[derive(Serialize)]
struct ScoredCheck {
    measure: String,
    #[serde(rename = "paper")]
    expected: Prediction,
    #[serde(rename = "ours")]
    observed: Option<f64>,
    sd: Option<f64>,
    /// The 95% confidence interval.
    interval: Option<[f64; 2]>,
    #[serde(rename = "n")]
    replicate_count: Option<usize>,
    #[serde(rename = "over")]
    replicate_axis: Option<ReplicateAxis>,
    #[serde(rename = "networks")]
    network_count: usize,
    verdict: ScopedVerdict,
    /// The expected value, observed value and interval, formatted for display.
    #[serde(rename = "text")]
    formatted_values: FormattedCheckValues,
}

#[derive(Serialize)]
struct FormattedCheckValues {
    #[serde(rename = "paper")]
    expected: String,
    #[serde(rename = "ours")]
    observed: String,
    interval: String,
}

/// The number of claims with each verdict.
#[derive(Serialize)]
pub struct VerdictCounts {
    /// Verdicts based on several networks, and the claims that are not measured.
    #[serde(rename = "general")]
    pub replicated: [(Verdict, usize); 4],
    /// Verdicts based on a single network. Empty if there are none.
    pub one_network: Vec<(Verdict, usize)>,
}

impl Scorecard {
    /// Evaluates every claim on the reference group of `grouped_results`.
    pub fn evaluate(grouped_results: &GroupedResults) -> Self {
        let group = grouped_results.get_reference();
        let claim_lists = [
            variability::list_claims(group),
            attention::list_claims(group),
            decoding::list_claims(group),
            ablations::list_claims(group, &Ablations::new(grouped_results)),
        ];
        Self {
            reference_label: group.format_label(),
            deviations: grouped_results.list_deviations(),
            claims: claim_lists.into_iter().flatten().map(|claim| ScoredClaim::new(claim, group)).collect(),
        }
    }

    /// Counts the claims by verdict, separately for those based on a single network.
    pub fn count_verdicts(&self) -> VerdictCounts {
        let count_claims = |verdict, is_one_network| {
            let expected = ScopedVerdict { verdict, is_one_network };
            (verdict, self.claims.iter().filter(|claim| claim.verdict == expected).count())
        };
        let measured_verdicts = Verdict::ALL.into_iter().filter(|&verdict| verdict != Verdict::NotMeasured);
        let has_one_network = self.claims.iter().any(|claim| claim.verdict.is_one_network);
        VerdictCounts {
            replicated: Verdict::ALL.map(|verdict| count_claims(verdict, false)),
            one_network: measured_verdicts
                .filter(|_| has_one_network)
                .map(|verdict| count_claims(verdict, true))
                .collect(),
        }
    }

    /// Builds the `scorecard` table, with one row per check, or one row for a claim without checks.
    pub fn build_table(&self, grouped_results: &GroupedResults) -> Result<Table, TableError> {
        let list_check_cells = |check: &ScoredCheck| {
            let (expected, [low, high]) = (
                json!(check.expected),
                [0, 1].map(|endpoint| check.interval.map(|interval| interval[endpoint])),
            );
            let ScoredCheck {
                measure,
                observed,
                sd,
                replicate_count,
                replicate_axis,
                verdict,
                network_count,
                ..
            } = check;
            json!([
                measure,
                expected["test"],
                expected["value"],
                observed,
                sd,
                low,
                high,
                replicate_count,
                replicate_axis,
                verdict,
                network_count
            ])
        };
        let rows = self.claims.iter().flat_map(|claim| {
            let check_rows = claim.checks.iter().map(list_check_cells).pad_using(1, |_| Value::Null);
            check_rows.map(|check_row| {
                let check_cells =
                    (0..CHECK_COLUMNS.len()).map(|column_index| check_row[column_index].clone());
                let claim_cells = [json!(claim.figure), json!(claim.statement), json!(claim.verdict)];
                grouped_results
                    .get_reference()
                    .list_key_cells()
                    .into_iter()
                    .chain(claim_cells)
                    .chain(check_cells)
                    .collect()
            })
        });
        let schema = Schema::default()
            .with_grid_point(&grouped_results.results.plan)
            .with_columns(CLAIM_COLUMNS)
            .with_columns(CHECK_COLUMNS);
        Table::from_rows("scorecard", &schema, rows)
    }
}

impl ScoredClaim {
    fn new(Claim { figure_label: figure, statement: text, checks, note }: Claim, group: &ModelGroup) -> Self {
        let mut checks = checks.into_iter().map(|check| ScoredCheck::new(check, group)).collect_vec();
        let verdict = ScopedVerdict::combine(&checks.iter().map(|check| check.verdict).collect_vec());
        if verdict.verdict == Verdict::NotMeasured {
            // Keep only the checks for which the paper reports a value.
            checks.retain(|check| check.expected.get_tolerance_range().is_some());
        }
        Self { figure, statement: text, verdict, checks, note }
    }
}

impl ScoredCheck {
    fn new(ClaimCheck { measure, expected, unit, sample }: ClaimCheck, group: &ModelGroup) -> Self {
        let (summary, network_count) = (sample.summarize(), group.count_networks(&sample));
        Self {
            measure,
            expected,
            observed: summary.map(|summary| summary.estimate.mean),
            sd: summary.and_then(|summary| summary.estimate.sd),
            interval: summary.and_then(|summary| summary.compute_interval()),
            replicate_count: summary.map(|summary| summary.estimate.n),
            replicate_axis: summary.and_then(|summary| summary.replicate_axis),
            network_count,
            verdict: ScopedVerdict {
                verdict: expected.evaluate(summary),
                is_one_network: network_count == 1,
            },
            formatted_values: FormattedCheckValues::new(expected, summary, unit),
        }
    }
}

impl FormattedCheckValues {
    fn new(expected: Prediction, summary: Option<SampleSummary>, unit: Unit) -> Self {
        let (scale, suffix) = match unit {
            Unit::Dimensionless => (1.0, ""),
            Unit::Percent => (100.0, "%"),
            Unit::PercentagePoints => (100.0, " points"),
        };
        let format_number = |value: f64, digit_count| format_rounded(scale * value, digit_count);
        let tolerance_text = expected
            .get_tolerance_range()
            .map(|[low, high]| format!(" ({} to {})", format_number(low, 4), format_number(high, 4)));
        let expected_text = match expected {
            Prediction::Above(0.0) => "> 0".into(),
            Prediction::Below(0.0) => "< 0".into(),
            Prediction::Above(bound) => format!("> {}{suffix}", format_number(bound, 4)),
            Prediction::Below(bound) => format!("< {}{suffix}", format_number(bound, 4)),
            Prediction::NotZero => "≠ 0".into(),
            Prediction::Value(value) | Prediction::Accuracy(value) | Prediction::PeakEpoch(value) => {
                format!("{}{suffix}{}", format_number(value, 4), tolerance_text.unwrap_or_default())
            }
        };
        let Some(summary @ SampleSummary { estimate, replicate_axis, .. }) = summary else {
            return Self { expected: expected_text, observed: "–".into(), interval: "–".into() };
        };
        let sd_text = estimate
            .sd
            .filter(|_| !estimate.is_tied())
            .map(|sd_text| format!(" ± {}", format_number(sd_text, 2)));
        let interval = match (
            replicate_axis.map(|replicate_axis| format!("{} {}", estimate.n, replicate_axis.as_str())),
            summary.compute_interval(),
        ) {
            (Some(replicate_count_text), Some(interval)) => {
                format!(
                    "{} ({replicate_count_text})",
                    format_interval(interval.map(|endpoint| scale * endpoint)).join(" to ")
                )
            }
            (Some(replicate_count_text), None) => format!("none: {replicate_count_text} tied"),
            (None, _) => "none: one network".into(),
        };
        Self {
            expected: expected_text,
            observed: format!("{}{}{suffix}", format_number(estimate.mean, 3), sd_text.unwrap_or_default()),
            interval,
        }
    }
}
