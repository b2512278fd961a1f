//! Figures S1 and S5: the accuracy, loss and weight norms that training records after each epoch.

use mcctl_spec::LayerInfo;
use mcctl_stats::{AccuracyCounter, AccuracyCounts, Bounds};

use super::ablations::list_groups_by_l2;
use super::panels::{
    PRIMARY_COLOR, SECONDARY_COLOR, build_colored_series, build_epoch_curve, create_count_axis,
    create_linear_axis,
};
use crate::groups::{Ablations, ModelGroup};
use crate::plot::{Color, Mark, Panel};

fn list_epochs(group: &ModelGroup) -> Vec<u32> {
    (1..=group.last_epoch).collect()
}

/// Figure S1: test accuracy and training loss by epoch.
pub fn plot_learning_curves(group: &ModelGroup) -> Vec<Panel> {
    let epoch_series = group.select_baseline::<AccuracyCounts>();
    let build_sampled_curve = |name: &str, get_counter: fn(&AccuracyCounts) -> AccuracyCounter| {
        let sample_accuracy = |epoch| {
            epoch_series
                .sample_epoch(epoch, |counts| get_counter(counts).compute_accuracy())
                .with_bounds(Bounds::FRACTION)
        };
        build_epoch_curve(name, SECONDARY_COLOR, epoch_series.list_epochs(), sample_accuracy)
    };
    let accuracy_curves = [
        build_epoch_curve("test accuracy", PRIMARY_COLOR, list_epochs(group), |epoch| {
            group.sample_test_accuracy(epoch)
        }),
        build_sampled_curve("sample, single trial", |counts| counts.single_trial),
        build_sampled_curve("sample, averaged", |counts| counts.averaged).with_mark(Mark::Dashed),
    ];
    let sample_note = epoch_series.planned_conditions.first().map(|_| {
        format!(
            " The sample is {}, at {}: single trials, and the softmax averaged over trials.",
            epoch_series.describe_sampling(),
            epoch_series.condition.describe_dropout()
        )
    });
    let loss_curve = build_epoch_curve("", PRIMARY_COLOR, list_epochs(group), |epoch| {
        group.sample_training_metric(epoch, |summary| Some(summary.loss))
    });
    vec![
        Panel::new(
            "Test images",
            create_count_axis("Epoch"),
            create_linear_axis("Accuracy"),
            accuracy_curves,
        )
        .with_caption(format!(
            "Test accuracy is over one trial of every test image, with dropout on.{}",
            sample_note.unwrap_or_default()
        )),
        Panel::new(
            "Training images",
            create_count_axis("Epoch"),
            create_linear_axis("Cross-entropy"),
            [loss_curve],
        )
        .with_caption("The mean training loss, without the L2 term."),
    ]
}

/// Figure S5: kernel norms by epoch, for each layer and each L2 coefficient.
pub fn plot_weight_norms(reference: &ModelGroup, ablations: &Ablations) -> Vec<Panel> {
    let build_layer_curve = |layer: &LayerInfo, color| {
        build_epoch_curve(format!("L{}", layer.number), color, list_epochs(reference), |epoch| {
            reference.sample_training_metric(epoch, |summary| {
                summary.weight_norms.get(layer.block_index()).copied()
            })
        })
    };
    let (varying_layers, deterministic_layers): (Vec<_>, Vec<_>) =
        reference.layers.iter().partition(|layer| layer.can_vary);
    let layer_curves = deterministic_layers
        .into_iter()
        .map(|layer| build_layer_curve(layer, Color::Gray).with_mark(Mark::Dashed))
        .chain(build_colored_series(varying_layers, build_layer_curve));
    let l2_curves = build_colored_series(list_groups_by_l2(ablations), |(name, group), color| {
        build_epoch_curve(name, color, list_epochs(&group), |epoch| group.sample_weight_norm(epoch))
    });
    vec![
        Panel::new("By layer", create_count_axis("Epoch"), create_linear_axis("Kernel norm"), layer_curves)
            .with_caption("The Euclidean norm of each layer's kernel."),
        Panel::new(
            "By L2 coefficient",
            create_count_axis("Epoch"),
            create_linear_axis("Norm of all kernels"),
            l2_curves,
        )
        .with_caption(
            "The combined norm of all kernels, in networks that differ only in the L2 coefficient, λ.",
        ),
    ]
}
