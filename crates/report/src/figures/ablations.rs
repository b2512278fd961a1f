//! Figures S2 to S4 and S6: the reference against networks that differ from it in one setting.

use super::panels::{
    build_colored_series, create_linear_axis, create_statistic_axis, plot_layers_by_epoch,
    plot_series_by_epoch, plot_series_by_layer,
};
use crate::formatting::{format_exact, subsample_evenly};
use crate::groups::statistics::{FANO, NOISE_CORR};
use crate::groups::{Ablations, EpochSeries, LayerSummaries, ModelGroup};
use crate::plot::{Panel, Series};

/// More curves would be indistinguishable.
const MAX_CURVE_COUNT: usize = 7;

type NamedGroup<'a> = (String, ModelGroup<'a>);

fn restrict_named_groups_to_shared_replicates<'a>(
    groups: impl IntoIterator<Item = (String, &'a ModelGroup<'a>)>,
) -> Vec<NamedGroup<'a>> {
    let (names, groups): (Vec<_>, Vec<_>) =
        subsample_evenly(groups.into_iter().collect(), MAX_CURVE_COUNT).into_iter().unzip();
    // A comparison requires at least two groups.
    names
        .into_iter()
        .zip(ModelGroup::restrict_to_shared_replicates(&groups))
        .filter(|_| groups.len() > 1)
        .collect()
}

fn label_groups_by_level<'a>(name: &str, groups: &[(f64, &'a ModelGroup<'a>)]) -> Vec<NamedGroup<'a>> {
    restrict_named_groups_to_shared_replicates(
        groups.iter().map(|&(level, group)| (format!("{name} {}", format_exact(level)), group)),
    )
}

/// Returns the groups that differ only in `train.l2`, labeled with its value.
pub fn list_groups_by_l2<'a>(ablations: &Ablations<'a>) -> Vec<NamedGroup<'a>> {
    label_groups_by_level("λ =", &ablations.by_l2)
}

/// Returns the series of the `groups` that share one test condition with `reference`. Empty if fewer than two match.
fn match_named_series<'a>(
    reference: &ModelGroup,
    groups: &'a [NamedGroup],
) -> Vec<(String, EpochSeries<'a, LayerSummaries>)> {
    let matched_series = reference.match_series(&Vec::from_iter(groups.iter().map(|(_, group)| group)));
    let matched_named_series = groups
        .iter()
        .zip(matched_series)
        .filter_map(|((name, _), epoch_series)| Some((name.clone(), epoch_series?)));
    Some(Vec::from_iter(matched_named_series))
        .filter(|matched_named_series| matched_named_series.len() > 1)
        .unwrap_or_default()
}

/// Figure S2: the Fano factor by training dropout rate.
pub fn plot_training_dropout(reference: &ModelGroup, ablations: &Ablations) -> Vec<Panel> {
    let (groups, epoch) = (
        label_groups_by_level("trained at", &ablations.by_dropout),
        reference.select_baseline::<LayerSummaries>().find_last_measured_epoch(),
    );
    let rate_curves = build_colored_series(&groups, |(name, group), color| {
        let series_by_rate =
            group.select_levels::<LayerSummaries>(|condition| condition.dropout_rate.as_mut());
        Series::from_samples(
            name,
            color,
            series_by_rate
                .iter()
                .map(|(rate, epoch_series)| (*rate, epoch_series.sample_last_layer(epoch, FANO))),
        )
    });
    let named_series = match_named_series(reference, &groups);
    let rate_description = named_series
        .first()
        .map(|(_, epoch_series)| epoch_series.condition.describe_dropout())
        .unwrap_or_default();
    vec![
        plot_series_by_layer(&named_series, FANO)
            .with_caption(format!("Each layer's Fano factor, with every network at {rate_description}.")),
        Panel::new(
            format!("Layer {}, epoch {epoch}", reference.get_last_layer_number()),
            create_linear_axis("Test dropout"),
            create_statistic_axis(FANO),
            rate_curves,
        )
        .with_caption("The last layer's Fano factor, for each combination of training and test rate."),
    ]
}

/// Figure S3: the Fano factor and noise correlation by L2 coefficient.
pub fn plot_l2_ablation(reference: &ModelGroup, ablations: &Ablations) -> Vec<Panel> {
    let groups = list_groups_by_l2(ablations);
    let named_series = match_named_series(reference, &groups);
    vec![
        plot_series_by_layer(&named_series, FANO)
            .with_caption("Each layer's Fano factor, in networks that differ only in the L2 coefficient, λ."),
        plot_series_by_epoch(&named_series, reference.get_last_layer_number(), FANO)
            .with_caption("The last layer's Fano factor, by epoch."),
        plot_series_by_epoch(&named_series, reference.get_last_layer_number(), NOISE_CORR)
            .with_caption("The last layer's noise correlation, by epoch."),
    ]
}

/// Figure S4: the reference against a deeper network.
pub fn plot_deeper_network(reference: &ModelGroup, ablations: &Ablations) -> Vec<Panel> {
    let Some(deeper_group) = ablations.deeper_group else { return Vec::new() };
    let groups = restrict_named_groups_to_shared_replicates(
        [reference, deeper_group].map(|group| (format!("{} layers", group.count_layers()), group)),
    );
    let named_series = match_named_series(reference, &groups);
    vec![
        plot_series_by_layer(&named_series, FANO).with_caption("Each layer's Fano factor in both networks."),
        plot_series_by_layer(&named_series, NOISE_CORR)
            .with_caption("Each layer's noise correlation in both networks."),
        plot_layers_by_epoch(&deeper_group.select_baseline(), NOISE_CORR)
            .with_caption("The deeper network's noise correlation, by epoch."),
    ]
}

/// Figure S6: noise correlation with dropout, or another layer, after the reference's last layer.
pub fn plot_output_ablations(reference: &ModelGroup, ablations: &Ablations) -> Vec<Panel> {
    let layer = reference.get_last_layer_number();
    let dropout_group = ablations.dropout_after_last.map(|group| (format!("dropout after L{layer}"), group));
    let width_groups = ablations
        .by_next_width
        .iter()
        .map(|&(width, group)| (format!("L{}: {width} channels", layer + 1), group));
    let groups = restrict_named_groups_to_shared_replicates(
        [("reference".to_owned(), reference)].into_iter().chain(dropout_group).chain(width_groups),
    );
    let named_series = match_named_series(reference, &groups);
    vec![
        plot_series_by_epoch(&named_series, layer, NOISE_CORR).with_caption(format!(
            "Noise correlation in layer {layer} when dropout follows it, or one more layer does."
        )),
        plot_series_by_layer(&named_series, NOISE_CORR).with_caption("Every layer of those networks."),
    ]
}
