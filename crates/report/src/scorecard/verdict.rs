//! The decision rule that maps an estimate to a verdict.

use serde::{Serialize, Serializer};

use crate::groups::SampleSummary;

/// The relative tolerance of [`Prediction::Value`].
pub const VALUE_TOLERANCE: f64 = 0.25;
/// The absolute tolerance of [`Prediction::Accuracy`].
const ACCURACY_TOLERANCE: f64 = 0.03;
/// The multiplicative tolerance of [`Prediction::PeakEpoch`].
pub const PEAK_EPOCH_TOLERANCE_FACTOR: f64 = 2.0;

/// Whether the results support a claim or a check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Holds,
    DoesNotHold,
    Inconclusive,
    NotMeasured,
}

/// A verdict, and whether it is evidence about a single network only.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScopedVerdict {
    pub verdict: Verdict,
    pub is_one_network: bool,
}

/// The paper's prediction for a quantity: a direction (`Above`, `Below`, `NotZero`), or a value with a tolerance.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case", tag = "test", content = "value")]
pub enum Prediction {
    Above(f64),
    Below(f64),
    NotZero,
    Value(f64),
    Accuracy(f64),
    PeakEpoch(f64),
}

impl Verdict {
    /// Every verdict, in display order.
    pub const ALL: [Self; 4] = [Self::Holds, Self::DoesNotHold, Self::Inconclusive, Self::NotMeasured];

    /// Returns the serialized name.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Holds => "holds",
            Self::DoesNotHold => "does not hold",
            Self::Inconclusive => "inconclusive",
            Self::NotMeasured => "not measured",
        }
    }

    /// Returns the verdict of the conjunction of `verdicts`.
    fn combine(verdicts: &[Self]) -> Self {
        if verdicts.iter().all(|&verdict| verdict == Self::NotMeasured) {
            Self::NotMeasured
        } else if verdicts.contains(&Self::DoesNotHold) {
            Self::DoesNotHold
        } else if verdicts.iter().all(|&verdict| verdict == Self::Holds) {
            Self::Holds
        } else {
            Self::Inconclusive
        }
    }
}

impl Serialize for Verdict {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

impl ScopedVerdict {
    /// Returns the verdict of the conjunction of `checks`. `is_one_network` is set if any check has it set, unless a
    /// check fails across several networks, which refutes the claim regardless of the single-network checks.
    pub fn combine(check_verdicts: &[Self]) -> Self {
        let verdict = Verdict::combine(&Vec::from_iter(check_verdicts.iter().map(|check| check.verdict)));
        let is_refuted =
            check_verdicts.contains(&Self { verdict: Verdict::DoesNotHold, is_one_network: false });
        Self {
            verdict,
            is_one_network: !is_refuted && check_verdicts.iter().any(|check| check.is_one_network),
        }
    }
}

/// The scope is part of the string, so that a script that counts `holds` excludes single networks.
impl Serialize for ScopedVerdict {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let scope = if self.is_one_network { " (one network)" } else { "" };
        serializer.collect_str(&format_args!("{}{scope}", self.verdict.as_str()))
    }
}

impl Prediction {
    /// Returns the range of values that agree with the paper's, or `None` for a direction.
    pub fn get_tolerance_range(self) -> Option<[f64; 2]> {
        match self {
            Self::Above(_) | Self::Below(_) | Self::NotZero => None,
            Self::Value(value) => Some([value * (1.0 - VALUE_TOLERANCE), value * (1.0 + VALUE_TOLERANCE)]),
            Self::Accuracy(value) => Some([value - ACCURACY_TOLERANCE, value + ACCURACY_TOLERANCE]),
            Self::PeakEpoch(epoch) => {
                Some([epoch / PEAK_EPOCH_TOLERANCE_FACTOR, epoch * PEAK_EPOCH_TOLERANCE_FACTOR])
            }
        }
    }

    /// Compares the 95% interval with the prediction. An estimate without an interval is inconclusive.
    pub fn evaluate(self, summary: Option<SampleSummary>) -> Verdict {
        let Some(summary) = summary else { return Verdict::NotMeasured };
        let Some([low, high]) = summary.compute_interval() else { return Verdict::Inconclusive };
        let (is_supported, is_refuted) = match (self, self.get_tolerance_range()) {
            (_, Some([min, max])) => (min <= low && high <= max, high < min || max < low),
            (Self::Above(bound), _) => (low > bound, high < bound),
            (Self::Below(bound), _) => (high < bound, low > bound),
            _ => (low > 0.0 || high < 0.0, false),
        };
        match (is_supported, is_refuted) {
            (true, _) => Verdict::Holds,
            (_, true) => Verdict::DoesNotHold,
            _ => Verdict::Inconclusive,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Verdict::*;
    use super::*;
    use crate::groups::Sample;

    fn evaluate_folds(expected: Prediction, fold_values: &[f64]) -> Verdict {
        let observations = fold_values.iter().enumerate().map(|(fold, &value)| ((0, fold), value.into()));
        expected.evaluate(Sample::from_iter(observations).summarize())
    }

    #[test]
    fn direction_requires_interval_that_excludes_bound() {
        // With three folds, the interval's half-width is 2.484 standard deviations.
        let (significant_values, insignificant_values) = ([1.5, 2.5, 3.5], [1.45, 2.45, 3.45]);
        for (expected, verdict) in [
            (Prediction::Above(0.0), Holds),
            (Prediction::Below(0.0), DoesNotHold),
            (Prediction::NotZero, Holds),
        ] {
            assert_eq!(evaluate_folds(expected, &significant_values), verdict);
            assert_eq!(evaluate_folds(expected, &insignificant_values), Inconclusive);
            assert_eq!(evaluate_folds(expected, &[100.0]), Inconclusive);
            assert_eq!(evaluate_folds(expected, &[7.0, 7.0, 7.0]), Inconclusive);
            assert_eq!(evaluate_folds(expected, &[]), NotMeasured);
        }
        assert_eq!(evaluate_folds(Prediction::Below(5.0), &significant_values), Holds);
        assert_eq!(evaluate_folds(Prediction::Above(5.0), &significant_values), DoesNotHold);
    }

    #[test]
    fn value_requires_interval_inside_or_outside_tolerance_range() {
        // Three folds whose interval is `center` ± `margin`.
        let evaluate_interval = |expected, center: f64, margin: f64| {
            evaluate_folds(expected, &[-1.0, 0.0, 1.0].map(|step| center + step * margin / 2.4841))
        };
        for (expected, [min, max]) in [
            (Prediction::Value(0.68), [0.51, 0.85]),
            (Prediction::Accuracy(0.8288), [0.7988, 0.8588]),
            (Prediction::PeakEpoch(10.0), [5.0, 20.0]),
        ] {
            let step = (max - min) / 100.0;
            for (boundary, inward_step) in [(min, step), (max, -step)] {
                assert_eq!(evaluate_interval(expected, boundary + inward_step, 0.9 * step), Holds);
                assert_eq!(evaluate_interval(expected, boundary + inward_step, 1.1 * step), Inconclusive);
                assert_eq!(evaluate_interval(expected, boundary - inward_step, 1.1 * step), Inconclusive);
                assert_eq!(evaluate_interval(expected, boundary - inward_step, 0.9 * step), DoesNotHold);
                assert_eq!(evaluate_folds(expected, &[boundary + inward_step]), Inconclusive);
                assert_eq!(evaluate_folds(expected, &[boundary - inward_step; 3]), Inconclusive);
            }
            assert_eq!(evaluate_folds(expected, &[f64::NAN]), NotMeasured);
        }
    }

    #[test]
    fn claim_is_replicated_only_if_decisive_checks_span_several_networks() {
        let [create_replicated_verdict, create_one_network_verdict] =
            [false, true].map(|is_one_network| move |verdict| ScopedVerdict { verdict, is_one_network });
        assert_eq!(
            ScopedVerdict::combine(&[create_replicated_verdict(Holds), create_one_network_verdict(Holds)]),
            create_one_network_verdict(Holds)
        );
        assert_eq!(
            ScopedVerdict::combine(&[
                create_replicated_verdict(Holds),
                create_one_network_verdict(DoesNotHold)
            ]),
            create_one_network_verdict(DoesNotHold)
        );
        assert_eq!(
            ScopedVerdict::combine(&[
                create_replicated_verdict(DoesNotHold),
                create_one_network_verdict(Holds)
            ]),
            create_replicated_verdict(DoesNotHold)
        );
    }

    #[test]
    fn claim_holds_only_if_all_checks_hold() {
        assert_eq!(Verdict::combine(&[Holds, Holds]), Holds);
        assert_eq!(Verdict::combine(&[Holds, NotMeasured]), Inconclusive);
        assert_eq!(Verdict::combine(&[Holds, Inconclusive, DoesNotHold]), DoesNotHold);
        assert_eq!(Verdict::combine(&[]), NotMeasured);
    }
}
