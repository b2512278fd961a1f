//! The claims about reduced test dropout, the paper's model of attention: Figures 5 and S9 to S11.

use itertools::Itertools;
use mcctl_stats::AccuracyCounts;
use mcctl_stats::factor::FACTOR_COUNT;

use super::claim::Unit::{Dimensionless, Percent, PercentagePoints};
use super::claim::{
    Claim, ClaimCheck, average_samples, create_check, create_claim, expect_negative, expect_positive,
};
use super::verdict::{Prediction, VALUE_TOLERANCE};
use crate::formatting::format_range;
use crate::groups::statistics::{NOISE_CORR, NONZERO_ACTIVITY, Statistic, TOP_MODE_SHARE, read_eigenvalue};
use crate::groups::{EpochSeries, LayerSummaries, ModelGroup, Sample};

/// Earlier epochs are classified as early training.
const FIRST_LATE_EPOCH: u32 = 50;
const SPECTRA_EPOCHS: [u32; 3] = [20, 40, 100];

/// The same network at its baseline test dropout rate, and at a reduced one.
struct DropoutComparison<'a> {
    baseline: EpochSeries<'a, LayerSummaries>,
    reduced: EpochSeries<'a, LayerSummaries>,
}

/// Returns the claims about reduced test dropout, in scorecard order.
pub fn list_claims(group: &ModelGroup) -> Vec<Claim> {
    let comparison =
        group.pair_with_reduced_dropout().map(|[baseline, reduced]| DropoutComparison { baseline, reduced });
    let note = comparison.as_ref().map(|comparison| {
        format!(
            "Changes are from {} to {}.",
            comparison.baseline.condition.describe_dropout(),
            comparison.reduced.condition.describe_dropout()
        )
    });
    let create_comparison_claim =
        |figure, statement, create_checks: fn(&DropoutComparison) -> Vec<ClaimCheck>| {
            create_claim(figure, statement, comparison.iter().flat_map(create_checks))
        };
    vec![
        Claim {
            note,
            ..create_comparison_claim(
                "5A",
                "Less test dropout lowers the last layer's noise correlation before epoch 50",
                check_early_noise_correlation,
            )
        },
        create_comparison_claim(
            "5A",
            "Less test dropout does not lower it from epoch 50 on",
            check_late_noise_correlation,
        ),
        create_comparison_claim("5B", "Less test dropout lowers the top mode's share", check_top_mode_share),
        create_comparison_claim(
            "5C to 5E",
            "Less test dropout lowers mainly the first eigenvalue",
            check_eigenvalue_changes,
        ),
        create_comparison_claim("S9", "Less test dropout changes early layers less", check_early_layers),
        create_comparison_claim("S10", "Less test dropout lowers the Fano factor", check_fano),
        create_comparison_claim(
            "S10",
            "Less test dropout slightly raises non-zero activity",
            check_nonzero_activity,
        ),
        create_claim("S11", "Less test dropout raises accuracy early in training", check_accuracy(group)),
    ]
}

impl DropoutComparison<'_> {
    /// Returns the trained epochs that both series have, or the last planned epoch if there are none.
    fn list_epochs(&self) -> Vec<u32> {
        self.baseline
            .list_shared_epochs(&self.reduced)
            .into_iter()
            .pad_using(1, |_| self.baseline.get_last_planned_epoch())
            .collect()
    }

    /// Returns the epochs at which the last layer has a factor fit in both `baseline` and `reduced`.
    fn list_fitted_epochs(&self) -> Vec<u32> {
        let filter_fitted_epochs = |epochs, epoch_series: &EpochSeries<LayerSummaries>| {
            epoch_series.filter_defined_epochs(epochs, self.get_last_layer_number(), TOP_MODE_SHARE)
        };
        [&self.baseline, &self.reduced].into_iter().fold(self.list_epochs(), filter_fitted_epochs)
    }

    fn get_last_epoch(&self) -> u32 {
        self.list_epochs().pop().unwrap_or(0)
    }

    fn get_last_layer_number(&self) -> usize {
        self.baseline.group.get_last_layer_number()
    }

    fn sample_change(&self, epochs: &[u32], layer: usize, statistic: Statistic) -> Sample {
        let sample_epoch = |epoch_series: &EpochSeries<LayerSummaries>, epoch| {
            epoch_series.sample_layer(epoch, layer, statistic)
        };
        average_samples(epochs, |epoch| {
            sample_epoch(&self.reduced, epoch).subtract(sample_epoch(&self.baseline, epoch))
        })
    }

    fn split_early_and_late_epochs(&self) -> (Vec<u32>, Vec<u32>) {
        self.baseline
            .list_shared_epochs(&self.reduced)
            .into_iter()
            .partition(|&epoch| epoch < FIRST_LATE_EPOCH)
    }
}

fn check_early_noise_correlation(comparison: &DropoutComparison) -> Vec<ClaimCheck> {
    let (early_epochs, _) = comparison.split_early_and_late_epochs();
    let measure = format!(
        "Change in layer {}, {}",
        comparison.get_last_layer_number(),
        format_range("epoch", &early_epochs)
    );
    vec![expect_negative(
        measure,
        Dimensionless,
        comparison.sample_change(&early_epochs, comparison.get_last_layer_number(), NOISE_CORR),
    )]
}

/// No interval can show that an effect is zero, so this checks that the late decrease is less than [`VALUE_TOLERANCE`]
/// times the magnitude of the early change.
fn check_late_noise_correlation(comparison: &DropoutComparison) -> Vec<ClaimCheck> {
    let (early_epochs, late_epochs) = comparison.split_early_and_late_epochs();
    let [early_change, late_change] = [&early_epochs, &late_epochs]
        .map(|epochs| comparison.sample_change(epochs, comparison.get_last_layer_number(), NOISE_CORR));
    let measure = format!(
        "Change in {}, plus a quarter of the earlier change's size",
        format_range("epoch", &late_epochs)
    );
    vec![expect_positive(
        measure,
        Dimensionless,
        late_change.subtract(early_change.map(|change| -VALUE_TOLERANCE * change.abs())),
    )]
}

fn check_top_mode_share(comparison: &DropoutComparison) -> Vec<ClaimCheck> {
    let epochs = comparison.list_fitted_epochs();
    let measure =
        format!("Change in layer {}, {}", comparison.get_last_layer_number(), format_range("epoch", &epochs));
    vec![expect_negative(
        measure,
        PercentagePoints,
        comparison.sample_change(&epochs, comparison.get_last_layer_number(), TOP_MODE_SHARE),
    )]
}

fn check_eigenvalue_changes(comparison: &DropoutComparison) -> Vec<ClaimCheck> {
    let compute_first_eigenvalue_excess_decrease =
        |changes: &[f64]| -changes[0] - changes[1..].iter().sum::<f64>().abs();
    let check_epoch = |epoch: u32| {
        let sample_mode = |epoch_series: &EpochSeries<LayerSummaries>, mode_index| {
            epoch_series.sample_layer_with(epoch, comparison.get_last_layer_number(), |layer| {
                read_eigenvalue(&layer.modes.spectrum, mode_index)
            })
        };
        let eigenvalue_changes = (0..FACTOR_COUNT)
            .map(|mode_index| {
                sample_mode(&comparison.reduced, mode_index)
                    .subtract(sample_mode(&comparison.baseline, mode_index))
            })
            .collect_vec();
        let measure = format!("Its fall, minus the size of the others' summed change, epoch {epoch}");
        expect_positive(
            measure,
            Dimensionless,
            Sample::combine(&eigenvalue_changes, compute_first_eigenvalue_excess_decrease),
        )
    };
    SPECTRA_EPOCHS.map(check_epoch).into()
}

fn check_early_layers(comparison: &DropoutComparison) -> Vec<ClaimCheck> {
    let (early_layers, _) = comparison.baseline.group.split_early_and_late_layers();
    let epochs = comparison.list_fitted_epochs();
    let sample_layer_change = |layer| comparison.sample_change(&epochs, layer, TOP_MODE_SHARE);
    let measure = format!(
        "Change in the share: layer {} minus {}",
        comparison.get_last_layer_number(),
        format_range("layer", &early_layers)
    );
    vec![expect_negative(
        measure,
        PercentagePoints,
        sample_layer_change(comparison.get_last_layer_number())
            .subtract(average_samples(&early_layers, sample_layer_change)),
    )]
}

fn check_fano(comparison: &DropoutComparison) -> Vec<ClaimCheck> {
    let epoch = comparison.get_last_epoch();
    let change = comparison
        .reduced
        .sample_mean_fano(epoch)
        .compute_relative_change(comparison.baseline.sample_mean_fano(epoch));
    vec![expect_negative(format!("Relative change, all layers, epoch {epoch}"), Percent, change)]
}

fn check_nonzero_activity(comparison: &DropoutComparison) -> Vec<ClaimCheck> {
    let epoch = comparison.get_last_epoch();
    let sample_activity = |epoch_series: &EpochSeries<LayerSummaries>, layer| {
        epoch_series.sample_layer(epoch, layer, NONZERO_ACTIVITY)
    };
    let change = average_samples(&comparison.baseline.group.list_varying_layer_numbers(), |layer| {
        sample_activity(&comparison.reduced, layer)
            .compute_relative_change(sample_activity(&comparison.baseline, layer))
    });
    vec![
        expect_positive(format!("Relative change, all layers, epoch {epoch}"), Percent, change.clone()),
        create_check("The same, to be slight", Prediction::Below(VALUE_TOLERANCE), Percent, change),
    ]
}

fn check_accuracy(group: &ModelGroup) -> Option<ClaimCheck> {
    let [baseline, reduced] = group.pair_with_reduced_dropout::<AccuracyCounts>()?;
    let early_epochs = baseline
        .list_shared_epochs(&reduced)
        .into_iter()
        .filter(|&epoch| epoch < FIRST_LATE_EPOCH)
        .collect_vec();
    let change = average_samples(&early_epochs, |epoch| {
        reduced.sample_single_trial_accuracy(epoch).subtract(baseline.sample_single_trial_accuracy(epoch))
    });
    let measure = format!(
        "Change in accuracy over {}, {}",
        baseline.describe_sampling(),
        format_range("epoch", &early_epochs)
    );
    Some(expect_positive(measure, PercentagePoints, change))
}
