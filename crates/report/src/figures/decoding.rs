//! Figures 6 and S12, and the shuffle test: decoding from intact and shuffled trials.

use itertools::Itertools;
use mcctl_stats::{AccuracyCounter, ShuffleCounts};

use super::panels::{
    PRIMARY_COLOR, SECONDARY_COLOR, create_category_axis, create_count_axis, create_linear_axis,
};
use crate::formatting::subsample_evenly;
use crate::groups::statistics::{DECODER_METRICS, DecoderMetric};
use crate::groups::{DecoderResults, EpochSeries, ModelGroup, Sample};
use crate::plot::{Axis, AxisKind, Color, Mark, Panel, Series};

const MAX_PLOTTED_EPOCHS: usize = 3;

type ShuffleCondition = (&'static str, fn(&ShuffleCounts) -> AccuracyCounter);
const SHUFFLE_CONDITIONS: [ShuffleCondition; 3] = [
    ("intact", |counts| counts.intact),
    ("shuffled", |counts| counts.shuffled),
    ("after pool", |counts| counts.shuffled_after_pool),
];

/// Figure 6: decoder accuracy and d′ against population size, at the last measured epoch.
pub fn plot_saturation(group: &ModelGroup) -> Vec<Panel> {
    let epoch_series = group.select_baseline::<DecoderResults>();
    let epoch = epoch_series.find_last_measured_epoch();
    let decoder_results =
        epoch_series.iter_measurements(epoch).flat_map(|(_, measurement)| &measurement.value).collect_vec();
    let [accuracy_panel, d_prime_panel] =
        DECODER_METRICS.map(|metric| plot_against_population_size(&epoch_series, epoch, metric));
    vec![
        accuracy_panel.with_caption(format!(
            "Accuracy of linear SVMs on the last layer's center neurons, fitted and tested on intact trials or on \
             shuffled ones, and averaged over subsets of neurons. {} of {} fits converged. Variation between images \
             is unaffected by shuffling, so a plateau alone does not show information-limiting correlations.",
            decoder_results.iter().filter(|fit| fit.converged).count(),
            decoder_results.len()
        )),
        d_prime_panel.with_caption("The decoders' d′, averaged over classes."),
    ]
}

/// Figure S12: Figure 6 at several epochs.
pub fn plot_saturation_by_epoch(group: &ModelGroup) -> Vec<Panel> {
    let epoch_series = group.select_baseline::<DecoderResults>();
    let epochs = subsample_evenly(epoch_series.list_measured_epochs(), MAX_PLOTTED_EPOCHS);
    let metric_epoch_pairs =
        DECODER_METRICS.into_iter().cartesian_product(&epochs).filter(|_| epochs.len() > 1);
    metric_epoch_pairs
        .map(|(metric, &epoch)| {
            plot_against_population_size(&epoch_series, epoch, metric)
                .with_caption(format!("{}, as in Figure 6.", metric.0))
        })
        .collect()
}

fn plot_against_population_size(
    epoch_series: &EpochSeries<DecoderResults>,
    epoch: u32,
    metric: DecoderMetric,
) -> Panel {
    let build_series = |name, color, is_shuffled| {
        let population_sizes = epoch_series.list_population_sizes(epoch).into_iter();
        Series::from_samples(
            name,
            color,
            population_sizes
                .map(|size| (size as f64, epoch_series.sample_metric(epoch, size, is_shuffled, metric))),
        )
    };
    let series = [
        build_series("intact", PRIMARY_COLOR, false),
        build_series("shuffled", SECONDARY_COLOR, true).with_mark(Mark::Dashed),
    ];
    Panel::new(format!("Epoch {epoch}"), create_count_axis("Neurons"), create_linear_axis(metric.0), series)
}

/// Plots the network's accuracy on intact and shuffled trials, and the paired differences.
pub fn plot_shuffle_test(group: &ModelGroup) -> Vec<Panel> {
    let epoch_series = group.select_baseline::<ShuffleCounts>();
    let epoch = epoch_series.find_last_measured_epoch();
    let accuracies = SHUFFLE_CONDITIONS.map(|(_, get_counter)| {
        epoch_series.sample_epoch(epoch, |counts| get_counter(counts).compute_accuracy())
    });
    let gains = SHUFFLE_CONDITIONS[1..]
        .iter()
        .map(|(_, get_counter)| epoch_series.sample_gain(epoch, *get_counter))
        .collect_vec();
    let plot_conditions = |y_axis: Axis, conditions: &[ShuffleCondition], samples: Vec<Sample>| {
        let iter_positioned_samples =
            || samples.iter().enumerate().map(|(index, sample)| (index as f64, sample));
        let network_points = iter_positioned_samples()
            .flat_map(|(x, sample)| sample.iter_values().map(move |(_, value)| (x, value)));
        let series = [
            Series::from_points("each network", Color::Gray, Mark::Markers, network_points),
            Series::from_samples(
                "mean",
                PRIMARY_COLOR,
                iter_positioned_samples().map(|(x, sample)| (x, sample.clone())),
            )
            .with_mark(Mark::Markers),
            Series::create_zero_line(),
        ];
        Panel::new(
            format!("Epoch {epoch}"),
            create_category_axis("Trials", conditions.iter().map(|condition| condition.0)),
            y_axis,
            series,
        )
    };
    vec![
        plot_conditions(create_linear_axis("Accuracy in the shuffle test"), &SHUFFLE_CONDITIONS, accuracies.into()).with_caption(format!(
            "Single-trial accuracy over {}, with the trials of every unit in the last layer's feature map intact, or permuted \
             independently. That also raises the mean of the max pool; permuting after the pool removes only the \
             correlations.",
            epoch_series.describe_sampling()
        )),
        plot_conditions(Axis::new("Gain over intact", AxisKind::FromZero), &SHUFFLE_CONDITIONS[1..], gains).with_caption("The paired differences."),
    ]
}
