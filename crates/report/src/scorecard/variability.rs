//! The claims about accuracy, Fano factors, correlations and modes: Figures 2 to 4.

use itertools::Itertools;
use mcctl_stats::Bounds;

use super::claim::Unit::{Dimensionless, Percent, PercentagePoints};
use super::claim::{
    Claim, ClaimCheck, average_samples, create_check, create_claim, expect_negative, expect_positive,
};
use super::verdict::{PEAK_EPOCH_TOLERANCE_FACTOR, Prediction};
use crate::formatting::format_range;
use crate::groups::arrays::{FLUCTUATION_MEASURES, TUNING_MEASURES, TuningRelation};
use crate::groups::statistics::{
    FANO, NOISE_CORR, POSITIVE_COV, Statistic, TOP_MODE_SHARE, TOP_MODE_SHARE_COV, TOP_MODE_SHARE_NULL,
};
use crate::groups::{EpochSeries, LayerSummaries, ModelGroup, Sample};

const NOISE_PEAK_EPOCH: u32 = 15;
const SHARE_PEAK_EPOCH: u32 = 10;
/// The upper bound for a correlation that the paper calls "small". The paper specifies no threshold.
const MAX_SMALL_CORRELATION: f64 = 0.3;
/// The lower bound for the fraction of covariance that the paper calls "much". The paper specifies no threshold.
const MIN_EXPLAINED_COVARIANCE: f64 = 0.5;

/// Returns the claims of Figures 2 to 4, in scorecard order.
pub fn list_claims(group: &ModelGroup) -> Vec<Claim> {
    let (epoch_series, last_epoch) = (group.select_baseline::<LayerSummaries>(), group.last_epoch);
    let measure =
        format!("Test accuracy over {}, epoch {last_epoch}", group.describe_test_accuracy(last_epoch));
    let accuracy_check =
        create_check(measure, Prediction::Accuracy(0.8288), Percent, group.sample_test_accuracy(last_epoch));
    let claim_lists = [
        list_fano_claims(&epoch_series),
        list_noise_claims(&epoch_series),
        list_tuning_claims(&epoch_series),
        list_mode_claims(&epoch_series),
    ];
    [create_claim("text, S1", "Test accuracy", [accuracy_check])]
        .into_iter()
        .chain(claim_lists.into_iter().flatten())
        .collect()
}

fn list_fano_claims(epoch_series: &EpochSeries<LayerSummaries>) -> Vec<Claim> {
    let (group, last_epoch, trained_epochs) =
        (epoch_series.group, epoch_series.get_last_planned_epoch(), epoch_series.list_trained_epochs());
    let layer_epoch_label = format!("layer {}, epoch {last_epoch}", group.get_last_layer_number());
    let mean_variance_correlation = if has_final_measurement(epoch_series) {
        group.load_array_statistics().sample_mean_variance_correlation()
    } else {
        Sample::default()
    };
    let log_fano_by_depth = group
        .list_varying_layer_numbers()
        .into_iter()
        .map(|layer| (layer as f64, epoch_series.sample_layer(last_epoch, layer, FANO).map(f64::ln)));
    let log_fano_by_epoch =
        trained_epochs.iter().map(|&epoch| (epoch.into(), epoch_series.sample_mean_fano(epoch).map(f64::ln)));
    vec![
        create_claim(
            "2A",
            "Variance rises with the mean",
            [expect_positive(
                format!("r of log variance with log mean, {layer_epoch_label}"),
                Dimensionless,
                mean_variance_correlation,
            )],
        ),
        create_claim(
            "2A",
            "The last layer's Fano factor",
            [create_check(
                format!("Fano factor, {layer_epoch_label}"),
                Prediction::Value(0.68),
                Dimensionless,
                epoch_series.sample_last_layer(last_epoch, FANO),
            )],
        ),
        create_claim(
            "2B",
            "The Fano factor rises with depth",
            [expect_positive(
                format!("Slope of log Fano per layer, epoch {last_epoch}"),
                Dimensionless,
                Sample::fit_slope(log_fano_by_depth),
            )],
        ),
        create_claim(
            "2C",
            "The Fano factor falls with training",
            [expect_negative(
                format!(
                    "Slope of log Fano per epoch, all layers, {}",
                    format_range("epoch", &trained_epochs)
                ),
                Dimensionless,
                Sample::fit_slope(log_fano_by_epoch),
            )],
        ),
    ]
}

fn list_noise_claims(epoch_series: &EpochSeries<LayerSummaries>) -> Vec<Claim> {
    let (group, last_epoch, trained_epochs) =
        (epoch_series.group, epoch_series.get_last_planned_epoch(), epoch_series.list_trained_epochs());
    let (early_layers, late_layers) = group.split_early_and_late_layers();
    let sample_noise_correlation = |epoch, layer| epoch_series.sample_layer(epoch, layer, NOISE_CORR);
    let sign_checks = group.list_varying_layer_numbers().into_iter().map(|layer| {
        expect_positive(
            format!("Layer {layer}, epoch {last_epoch}"),
            Dimensionless,
            sample_noise_correlation(last_epoch, layer),
        )
    });
    let max_correlation =
        Sample::compute_elementwise_max(epoch_series.sample_all_layers(last_epoch, NOISE_CORR));
    let magnitude_check = create_check(
        "The highest layer",
        Prediction::Below(MAX_SMALL_CORRELATION),
        Dimensionless,
        max_correlation,
    );
    let increase_checks = early_layers.iter().map(|&layer| {
        let slope = Sample::fit_slope(
            trained_epochs.iter().map(|&epoch| (epoch.into(), sample_noise_correlation(epoch, layer))),
        );
        expect_positive(
            format!("Slope per epoch, layer {layer}, {}", format_range("epoch", &trained_epochs)),
            Dimensionless,
            slope,
        )
    });
    // Use the paper's peak epoch: selection bias guarantees a decrease from the observed maximum of noisy values.
    let peak_epoch = trained_epochs.iter().copied().min_by_key(|epoch| epoch.abs_diff(NOISE_PEAK_EPOCH));
    let decrease_checks = peak_epoch
        .filter(|_| can_resolve_peak(epoch_series, NOISE_PEAK_EPOCH))
        .into_iter()
        .flat_map(|peak_epoch| {
            let change_description = format!("epoch {last_epoch} minus epoch {peak_epoch}");
            let accuracy_change =
                group.sample_test_accuracy(last_epoch).subtract(group.sample_test_accuracy(peak_epoch));
            let layer_checks = late_layers.iter().map(|&layer| {
                expect_negative(
                    format!("Layer {layer}, {change_description}"),
                    Dimensionless,
                    sample_noise_correlation(last_epoch, layer)
                        .subtract(sample_noise_correlation(peak_epoch, layer)),
                )
            });
            layer_checks
                .chain([expect_positive(
                    format!("Test accuracy, {change_description}"),
                    PercentagePoints,
                    accuracy_change,
                )])
                .collect_vec()
        });
    vec![
        create_claim(
            "3A",
            "Noise correlation is small and positive in every layer",
            sign_checks.chain([magnitude_check]),
        ),
        create_claim(
            "3A",
            "Noise correlation is largest in the last layer",
            [check_last_layer_has_max_noise_correlation(epoch_series)],
        ),
        create_claim("3B", "Noise correlation in early layers rises through training", increase_checks),
        create_claim(
            "3B",
            "Noise correlation in late layers peaks near epoch 15",
            late_layers
                .iter()
                .map(|&layer| check_peak_epoch(epoch_series, layer, NOISE_CORR, NOISE_PEAK_EPOCH)),
        ),
        create_claim(
            "3B, 3C",
            "Noise correlation in late layers then falls, as accuracy rises",
            decrease_checks,
        ),
    ]
}

/// Checks that the last layer's noise correlation exceeds that of every other layer.
pub fn check_last_layer_has_max_noise_correlation(epoch_series: &EpochSeries<LayerSummaries>) -> ClaimCheck {
    let (last_layer, epoch) =
        (epoch_series.group.get_last_layer_number(), epoch_series.get_last_planned_epoch());
    let measure = format!("Layer {last_layer} minus the highest other layer, epoch {epoch}");
    let mut layer_samples = epoch_series.sample_all_layers(epoch, NOISE_CORR);
    let last_sample = layer_samples.pop().unwrap_or_default();
    expect_positive(
        measure,
        Dimensionless,
        last_sample.subtract(Sample::compute_elementwise_max(layer_samples)),
    )
}

fn list_tuning_claims(epoch_series: &EpochSeries<LayerSummaries>) -> Vec<Claim> {
    let create_checks = |description: &str, sample_fluctuation: &dyn Fn(usize) -> Sample| {
        let fluctuation_measures =
            FLUCTUATION_MEASURES.iter().enumerate().filter(|_| has_final_measurement(epoch_series));
        let checks = fluctuation_measures.map(|(fluctuation_index, (name, _))| {
            let measure = format!(
                "Layer {}'s {name} correlation: {description}",
                epoch_series.group.get_last_layer_number()
            );
            expect_positive(measure, Dimensionless, sample_fluctuation(fluctuation_index))
        });
        checks.collect_vec()
    };
    let sample_relation = |tuning_index, fluctuation_index, read_value: fn(&TuningRelation) -> f64| {
        epoch_series.group.load_array_statistics().sample_relation(
            tuning_index,
            fluctuation_index,
            read_value,
        )
    };
    let check_correlation = |tuning_index: usize| {
        let measure = format!("r with {}, over pairs", TUNING_MEASURES[tuning_index].0);
        create_checks(&measure, &|fluctuation_index| {
            sample_relation(tuning_index, fluctuation_index, |relation| relation.correlation)
        })
    };
    let check_similar_pairs = |tuning_index| {
        create_checks("those pairs minus the rest", &|fluctuation_index| {
            let similar_pair_mean =
                sample_relation(tuning_index, fluctuation_index, |relation| relation.similar_mean);
            similar_pair_mean.subtract(sample_relation(tuning_index, fluctuation_index, |relation| {
                relation.dissimilar_mean
            }))
        })
    };
    let add_signal_note = |claim: Claim| Claim {
        note: Some(
            "Not the paper's measure: pooled correlation contains the noise, and this does not.".into(),
        ),
        ..claim
    };
    vec![
        create_claim(
            "3D, S7",
            "Noise and spontaneous correlation rise with pooled correlation",
            check_correlation(0),
        ),
        add_signal_note(create_claim(
            "3D, S7",
            "Noise and spontaneous correlation rise with signal correlation",
            check_correlation(1),
        )),
        create_claim(
            "3E, S7",
            "Pairs with pooled correlation above 0.4 have more of both",
            check_similar_pairs(0),
        ),
        add_signal_note(create_claim(
            "3E, S7",
            "Pairs with signal correlation above 0.4 have more of both",
            check_similar_pairs(1),
        )),
    ]
}

fn list_mode_claims(epoch_series: &EpochSeries<LayerSummaries>) -> Vec<Claim> {
    let (last_layer, last_epoch, trained_epochs) = (
        epoch_series.group.get_last_layer_number(),
        epoch_series.get_last_planned_epoch(),
        epoch_series.list_trained_epochs(),
    );
    let check_peak_value = |statistic: Statistic, expected: f64| {
        let epochs = epoch_series.filter_defined_epochs(trained_epochs.clone(), last_layer, statistic);
        let epochs = epochs.iter().filter(|_| last_epoch >= SHARE_PEAK_EPOCH);
        let share_samples = epochs.map(|&epoch| epoch_series.sample_last_layer(epoch, statistic));
        let measure = format!("{}, layer {last_layer}, at its highest", statistic.name);
        create_check(
            measure,
            Prediction::Value(expected),
            Percent,
            Sample::compute_elementwise_max(share_samples),
        )
    };
    let epochs = if trained_epochs.is_empty() { vec![last_epoch] } else { trained_epochs.clone() };
    let other_layer_checks = epoch_series.group.list_intermediate_layer_numbers().into_iter().map(|layer| {
        let epochs = epoch_series.filter_defined_epochs(epochs.clone(), layer, TOP_MODE_SHARE);
        let share = average_samples(&epochs, |epoch| epoch_series.sample_layer(epoch, layer, TOP_MODE_SHARE));
        create_check(
            format!("Layer {layer}, {}", format_range("epoch", &epochs)),
            Prediction::Value(0.2),
            Percent,
            share,
        )
    });
    let share_above_null = epoch_series
        .sample_last_layer(last_epoch, TOP_MODE_SHARE)
        .subtract(epoch_series.sample_last_layer(last_epoch, TOP_MODE_SHARE_NULL));
    vec![
        create_claim(
            "4",
            "One mode dominates shared variability",
            [expect_positive(
                format!("Top mode's share minus its shuffled null, layer {last_layer}, epoch {last_epoch}"),
                PercentagePoints,
                share_above_null,
            )],
        ),
        create_claim(
            "4",
            "The top mode's share in the last layer, at its peak",
            [check_peak_value(TOP_MODE_SHARE, 0.65)],
        ),
        create_claim(
            "4",
            "The top mode's share peaks near epoch 10",
            [check_peak_epoch(epoch_series, last_layer, TOP_MODE_SHARE, SHARE_PEAK_EPOCH)],
        ),
        create_claim("4", "The top mode's share in the other layers", other_layer_checks),
        create_claim(
            "4",
            "The peak share is near that of cortex",
            [check_peak_value(TOP_MODE_SHARE_COV, 0.7)],
        ),
        create_claim(
            "S8",
            "The top mode accounts for much of the positive covariance",
            [create_check(
                format!("Rebuilt over measured covariance, layer {last_layer}, epoch {last_epoch}"),
                Prediction::Above(MIN_EXPLAINED_COVARIANCE),
                Percent,
                epoch_series.sample_last_layer(last_epoch, POSITIVE_COV),
            )],
        ),
    ]
}

fn check_peak_epoch(
    epoch_series: &EpochSeries<LayerSummaries>,
    layer: usize,
    statistic: Statistic,
    expected_epoch: u32,
) -> ClaimCheck {
    let epochs = if can_resolve_peak(epoch_series, expected_epoch) {
        epoch_series.list_trained_epochs()
    } else {
        Vec::new()
    };
    let epochs = epoch_series.filter_defined_epochs(epochs, layer, statistic);
    let samples_by_epoch =
        epochs.iter().map(|&epoch| epoch_series.sample_layer(epoch, layer, statistic)).collect_vec();
    let find_peak_epoch = |values: &[f64]| {
        values.iter().position_max_by(|a, b| a.total_cmp(b)).map_or(f64::NAN, |index| epochs[index].into())
    };
    let epoch_bounds =
        epochs.first().zip(epochs.last()).map(|(&first, &last)| Bounds::new(first.into(), last.into()));
    let peak_epochs =
        Sample::combine(&samples_by_epoch, find_peak_epoch).with_bounds(epoch_bounds.unwrap_or_default());
    create_check(
        format!("Epoch of the peak, layer {layer}"),
        Prediction::PeakEpoch(expected_epoch.into()),
        Dimensionless,
        peak_epochs,
    )
}

/// Whether the epochs suffice to distinguish a peak near `peak_epoch` from a monotonic curve.
fn can_resolve_peak(epoch_series: &EpochSeries<LayerSummaries>, peak_epoch: u32) -> bool {
    let tolerance_range = f64::from(peak_epoch) / PEAK_EPOCH_TOLERANCE_FACTOR
        ..=f64::from(peak_epoch) * PEAK_EPOCH_TOLERANCE_FACTOR;
    let epochs = epoch_series.list_trained_epochs().into_iter().map(f64::from).collect_vec();
    epochs.first().is_some_and(|first| first < tolerance_range.start())
        && epochs.iter().any(|epoch| tolerance_range.contains(epoch))
        && epochs.last().is_some_and(|last| last > tolerance_range.end())
}

fn has_final_measurement(epoch_series: &EpochSeries<LayerSummaries>) -> bool {
    epoch_series.find_last_measured_epoch() == epoch_series.get_last_planned_epoch()
}
