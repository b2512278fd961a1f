//! The claims about shuffled trials: Figure 6, S12 and the shuffle test.

use mcctl_stats::ShuffleCounts;

use super::claim::Unit::{Dimensionless, PercentagePoints};
use super::claim::{Claim, ClaimCheck, average_samples, create_check, create_claim, expect_positive};
use super::verdict::Prediction;
use crate::formatting::{format_range, format_rounded};
use crate::groups::statistics::DECODER_METRICS;
use crate::groups::{DecoderResults, EpochSeries, ModelGroup, Sample};

/// Returns the claims about shuffled trials, in scorecard order.
pub fn list_claims(group: &ModelGroup) -> Vec<Claim> {
    let (decoder_series, shuffle_series) =
        (group.select_baseline::<DecoderResults>(), group.select_baseline::<ShuffleCounts>());
    let mut earlier_epochs = decoder_series.list_trained_epochs();
    earlier_epochs.pop();
    let epoch = shuffle_series.get_last_planned_epoch();
    let accuracy_gain = shuffle_series.sample_gain(epoch, |counts| counts.shuffled);
    let sampling_description = shuffle_series
        .planned_conditions
        .first()
        .map(|_| format!(" over {}", shuffle_series.describe_sampling()));
    let measure = format!("Shuffled minus intact{}, epoch {epoch}", sampling_description.unwrap_or_default());
    vec![
        create_claim(
            "6",
            "Shuffled decoders plateau higher",
            check_plateaus(&decoder_series, &[decoder_series.get_last_planned_epoch()]),
        ),
        create_claim(
            "S12",
            "Shuffled decoders plateau higher earlier in training too",
            check_plateaus(&decoder_series, &earlier_epochs),
        ),
        Claim {
            note: describe_t_test(&accuracy_gain),
            ..create_claim(
                "text",
                "Shuffling lifts single-trial accuracy",
                [expect_positive(&measure, PercentagePoints, accuracy_gain.clone())],
            )
        },
        create_claim(
            "text",
            "The size of that gain, from 85.88% to 88.38%",
            [create_check(measure, Prediction::Value(0.025), PercentagePoints, accuracy_gain)],
        ),
    ]
}

fn check_plateaus(epoch_series: &EpochSeries<DecoderResults>, epochs: &[u32]) -> Vec<ClaimCheck> {
    let Some(neuron_count) =
        epochs.first().and_then(|&epoch| epoch_series.list_population_sizes(epoch).pop())
    else {
        return Vec::new();
    };
    let checks = DECODER_METRICS.into_iter().zip([PercentagePoints, Dimensionless]).map(
        |(metric @ (name, ..), unit)| {
            let sample_metric =
                |epoch, is_shuffled| epoch_series.sample_metric(epoch, neuron_count, is_shuffled, metric);
            let measure = format!(
                "{name}, shuffled minus intact, {neuron_count} neurons, {}",
                format_range("epoch", epochs)
            );
            expect_positive(
                measure,
                unit,
                average_samples(epochs, |epoch| {
                    sample_metric(epoch, true).subtract(sample_metric(epoch, false))
                }),
            )
        },
    );
    checks.collect()
}

fn describe_t_test(accuracy_gain: &Sample) -> Option<String> {
    Some(match accuracy_gain.summarize()?.estimate.run_t_test() {
        Ok(t_test) => format!(
            "Paired t({}) = {}, p = {}; the paper reports p < 1e−8 over six folds.",
            t_test.degrees_of_freedom,
            format_rounded(t_test.t, 3),
            format_rounded(t_test.p, 2)
        ),
        Err(reason) => format!("No t-test: {reason}."),
    })
}
