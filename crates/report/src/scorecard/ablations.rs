//! The claims about ablations and modified inputs: Figures S2 to S6 and S13.

use itertools::Itertools;
use mcctl_stats::{Bounds, compute_correlation};

use super::claim::Unit::{Dimensionless, Percent};
use super::claim::{
    Claim, ClaimCheck, average_samples, create_check, create_claim, expect_negative, expect_positive,
};
use super::variability::check_last_layer_has_max_noise_correlation;
use super::verdict::Prediction;
use crate::formatting::{format_exact, format_range};
use crate::groups::statistics::{FANO, NOISE_CORR};
use crate::groups::{Ablations, EpochSeries, LayerSummaries, ModelGroup, Sample, SettingSelector};

/// Two networks in one test condition: the baseline, then the one with the changed setting.
type SeriesPair<'a> = [EpochSeries<'a, LayerSummaries>; 2];

/// Returns the claims about ablations and modified inputs, in scorecard order.
pub fn list_claims(reference: &ModelGroup, ablations: &Ablations) -> Vec<Claim> {
    let Ablations { by_dropout, by_l2, deeper_group: deeper, dropout_after_last, by_next_width } = ablations;
    let describe_l2 =
        |low: f64, high: f64| format!("L2 {} against {}", format_exact(high), format_exact(low));
    let norm_check = get_first_and_last(by_l2)
        .map(|(low, high)| check_weight_norms(&describe_l2(low.0, high.0), low.1, high.1));
    let l2_pair = find_pair_with_max_range(by_l2).map(|([low, high], pair)| (describe_l2(low, high), pair));
    let check_l2 = |create_check: fn(&str, &SeriesPair) -> ClaimCheck| {
        l2_pair.as_ref().map(|(comparison_label, pair)| create_check(comparison_label, pair))
    };
    let deeper = deeper.and_then(|deeper| reference.pair_series(deeper));
    let dropout_check =
        dropout_after_last.and_then(|modified_group| reference.pair_series(modified_group)).map(|pair| {
            check_noise_correlation_differs("With it minus without", reference.get_last_layer_number(), &pair)
        });
    let width_check =
        find_pair_with_max_range(by_next_width).map(|([min_channel_count, max_channel_count], pair)| {
            check_noise_correlation_differs(
                &format!("{max_channel_count} channels minus {min_channel_count}"),
                reference.get_last_layer_number(),
                &pair,
            )
        });
    let dropout_claim = create_claim(
        "S2",
        "Training dropout changes the Fano factor",
        check_training_dropout(reference, by_dropout),
    );
    let is_confounded = dropout_claim.checks.is_empty() && by_dropout.len() > 1;
    let confound_note = "These networks share no test condition. Measure them at one variability.test_dropout, with the \
        same stimuli and trials.";
    vec![
        Claim { note: is_confounded.then(|| confound_note.into()), ..dropout_claim },
        create_claim("S5", "More L2 shrinks the weights sooner", norm_check),
        create_claim("S3", "More L2 shrinks the Fano factor sooner", check_l2(check_fano)),
        create_claim(
            "S3",
            "Less L2 leaves the last layer more correlated",
            check_l2(check_final_noise_correlation),
        ),
        create_claim(
            "S4",
            "In a deeper network, the Fano factor rises less clearly with depth",
            deeper.as_ref().map(check_depth_correlation),
        ),
        create_claim(
            "S4",
            "In a deeper network, the last layer is still the most correlated",
            deeper.as_ref().map(|[_, deeper]| check_last_layer_has_max_noise_correlation(deeper)),
        ),
        create_claim(
            "S6",
            "The last layer's correlation depends on whether dropout follows it",
            dropout_check,
        ),
        create_claim("S6", "The last layer's correlation depends on the next layer's width", width_check),
        create_claim(
            "S13",
            "The Fano factor rises with input noise",
            check_input_effect(reference, "noise", |condition| Some(&mut condition.input_noise)),
        ),
        create_claim(
            "S13",
            "The Fano factor rises with contrast",
            check_input_effect(reference, "contrast", |condition| Some(&mut condition.contrast)),
        ),
    ]
}

fn get_first_and_last<T>(items: &[T]) -> Option<(&T, &T)> {
    match items {
        [first, .., last] => Some((first, last)),
        _ => None,
    }
}

/// Returns the first of the sorted `groups` that shares a test condition with a later group, and the last group that
/// shares one with it.
fn find_pair_with_max_range<'a, T: Copy>(
    groups: &[(T, &'a ModelGroup<'a>)],
) -> Option<([T; 2], SeriesPair<'a>)> {
    groups.iter().enumerate().find_map(|(index, &(low, first))| {
        let mut later_groups = groups[index + 1..].iter().rev();
        later_groups.find_map(|&(high, last)| Some(([low, high], first.pair_series(last)?)))
    })
}

/// Compares the lowest and highest training rates with the reference's. Both groups of a check have the same test
/// rate, because the test rate affects the Fano factor independently of the training rate.
fn check_training_dropout<'a>(
    reference: &'a ModelGroup<'a>,
    by_dropout: &[(f64, &'a ModelGroup<'a>)],
) -> Vec<ClaimCheck> {
    let epoch = reference.select_baseline::<LayerSummaries>().get_last_planned_epoch();
    let Some(reference_index) =
        by_dropout.iter().position(|(_, group)| group.point_indices == reference.point_indices)
    else {
        return Vec::new();
    };
    let compare_with_reference = |&(rate, group): &(f64, &'a ModelGroup<'a>)| {
        let [baseline_series, modified_series] = reference.pair_series(group)?;
        let measure = format!(
            "Relative change when trained at {}, both at {}, epoch {epoch}",
            format_exact(rate),
            modified_series.condition.describe_dropout()
        );
        let change = modified_series
            .sample_mean_fano(epoch)
            .compute_relative_change(baseline_series.sample_mean_fano(epoch));
        Some(create_check(measure, Prediction::NotZero, Percent, change))
    };
    let lowest_rate_check = by_dropout[..reference_index].iter().find_map(compare_with_reference);
    let highest_rate_check = by_dropout[reference_index + 1..].iter().rev().find_map(compare_with_reference);
    lowest_rate_check.into_iter().chain(highest_rate_check).collect()
}

fn check_weight_norms(
    comparison_label: &str,
    low_l2_group: &ModelGroup,
    high_l2_group: &ModelGroup,
) -> ClaimCheck {
    let epochs = (1..=low_l2_group.last_epoch).collect_vec();
    let change = average_samples(&epochs, |epoch| {
        high_l2_group
            .sample_weight_norm(epoch)
            .compute_relative_change(low_l2_group.sample_weight_norm(epoch))
    });
    expect_negative(
        format!("Kernel norm, {comparison_label}, {}", format_range("epoch", &epochs)),
        Percent,
        change,
    )
}

fn check_fano(comparison_label: &str, [low_l2_series, high_l2_series]: &SeriesPair) -> ClaimCheck {
    let epochs = low_l2_series.list_shared_epochs(high_l2_series);
    let change = average_samples(&epochs, |epoch| {
        high_l2_series.sample_mean_fano(epoch).compute_relative_change(low_l2_series.sample_mean_fano(epoch))
    });
    let measure = format!(
        "All layers, {comparison_label}, {}, {}",
        low_l2_series.condition.describe_dropout(),
        format_range("epoch", &epochs)
    );
    expect_negative(measure, Percent, change)
}

fn check_final_noise_correlation(comparison_label: &str, pair: &SeriesPair) -> ClaimCheck {
    let (measure, change) =
        sample_noise_correlation_change(comparison_label, pair[0].group.get_last_layer_number(), pair);
    expect_negative(measure, Dimensionless, change)
}

fn check_noise_correlation_differs(comparison_label: &str, layer: usize, pair: &SeriesPair) -> ClaimCheck {
    let (measure, change) = sample_noise_correlation_change(comparison_label, layer, pair);
    create_check(measure, Prediction::NotZero, Dimensionless, change)
}

fn sample_noise_correlation_change(
    comparison_label: &str,
    layer: usize,
    [reference, modified_series]: &SeriesPair,
) -> (String, Sample) {
    let epoch = reference.group.select_baseline::<LayerSummaries>().get_last_planned_epoch();
    let change = modified_series
        .sample_layer(epoch, layer, NOISE_CORR)
        .subtract(reference.sample_layer(epoch, layer, NOISE_CORR));
    (
        format!(
            "{comparison_label}, layer {layer}, {}, epoch {epoch}",
            reference.condition.describe_dropout()
        ),
        change,
    )
}

fn check_depth_correlation([reference, deeper_series]: &SeriesPair) -> ClaimCheck {
    let epoch = reference.group.select_baseline::<LayerSummaries>().get_last_planned_epoch();
    let sample_correlation = |epoch_series: &EpochSeries<LayerSummaries>| {
        let depths = epoch_series
            .group
            .list_varying_layer_numbers()
            .into_iter()
            .map(|layer| layer as f64)
            .collect_vec();
        let log_fanos = epoch_series.sample_all_layers(epoch, FANO).into_iter().map(|fano| fano.map(f64::ln));
        let correlations = Sample::combine(&log_fanos.collect_vec(), |log_fanos| {
            compute_correlation(depths.iter().copied().zip(log_fanos.iter().copied()))
        });
        correlations.with_bounds(Bounds::CORRELATION)
    };
    let measure = format!(
        "r of log Fano with depth, {} layers minus {}, {}, epoch {epoch}",
        deeper_series.group.count_layers(),
        reference.group.count_layers(),
        reference.condition.describe_dropout()
    );
    expect_negative(
        measure,
        Dimensionless,
        sample_correlation(deeper_series).subtract(sample_correlation(reference)),
    )
}

fn check_input_effect(
    reference: &ModelGroup,
    setting_name: &str,
    select_setting: SettingSelector,
) -> [ClaimCheck; 1] {
    let epoch = reference.select_baseline::<LayerSummaries>().get_last_planned_epoch();
    let levels = reference
        .select_levels::<LayerSummaries>(select_setting)
        .into_iter()
        .filter(|(_, epoch_series)| epoch_series.list_epochs().contains(&epoch));
    let slope = Sample::fit_slope(
        levels.map(|(level, epoch_series)| (level, epoch_series.sample_mean_fano(epoch).map(f64::ln))),
    );
    [expect_positive(
        format!("Slope of log Fano per unit of {setting_name}, all layers, epoch {epoch}"),
        Dimensionless,
        slope,
    )]
}
