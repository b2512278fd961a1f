//! The measurements of one analysis of one model group in one test condition, by epoch.

use std::marker::PhantomData;

use itertools::Itertools;
use mcctl_results::{MeasuredValue, MeasurementCondition, ModelResults};
use mcctl_spec::TaskKind;
use mcctl_stats::saturation::DecoderResult;
use mcctl_stats::{
    AccuracyCounter, AccuracyCounts, Bounds, Estimate, LayerSummary, PopulationStatistics, ShuffleCounts,
};

use super::model_group::ModelGroup;
use super::sample::{Observation, Replicate, Sample};
use super::statistics::{DecoderMetric, FANO, GAIN_BOUNDS, Statistic, compute_shuffle_gain};
use super::test_condition::{Sampling, TestCondition};
use crate::formatting::format_count;

/// The output of `[variability]`.
pub type LayerSummaries = Vec<LayerSummary>;
/// The output of `[population]`.
pub type LayerPopulations = Vec<PopulationStatistics>;
/// The output of `[saturation]`.
pub type DecoderResults = Vec<DecoderResult>;

/// The result type of an analysis.
pub trait AnalysisOutput: Sized + 'static {
    const KIND: TaskKind;

    /// Returns `model`'s measurements of this analysis.
    fn get_measurements(model: &ModelResults) -> &[MeasuredValue<Self>];
}

macro_rules! impl_analysis_output {
    ($($kind:ident => $analysis:ident: $output:ty),+) => {
        $(impl AnalysisOutput for $output {
            const KIND: TaskKind = TaskKind::$kind;

            fn get_measurements(model: &ModelResults) -> &[MeasuredValue<Self>] {
                &model.$analysis
            }
        })+
    };
}

impl_analysis_output!(
    Variability => variability: LayerSummaries,
    Population => population: LayerPopulations,
    Accuracy => accuracy: AccuracyCounts,
    Shuffle => shuffle: ShuffleCounts,
    Saturation => saturation: DecoderResults
);

/// The measurements of analysis `T` for one group and test condition.
pub struct EpochSeries<'a, T> {
    pub group: &'a ModelGroup<'a>,
    pub condition: TestCondition,
    /// One per epoch, in ascending order, including epochs that are not measured yet.
    pub planned_conditions: Vec<&'a MeasurementCondition>,
    output_type: PhantomData<T>,
}

impl<'a, T: AnalysisOutput> EpochSeries<'a, T> {
    /// Selects the planned measurements of `group` that have `condition`.
    pub fn new(group: &'a ModelGroup<'a>, condition: TestCondition) -> Self {
        let planned_conditions = group.planned_conditions.iter().filter(|planned_condition| {
            planned_condition.analysis.kind() == T::KIND
                && group.get_test_condition(planned_condition) == condition
        });
        let planned_conditions = planned_conditions.dedup_by(|a, b| a.epoch == b.epoch).collect();
        Self { group, condition, planned_conditions, output_type: PhantomData }
    }

    /// Returns the planned epochs, in ascending order.
    pub fn list_epochs(&self) -> Vec<u32> {
        self.planned_conditions.iter().map(|condition| condition.epoch).collect()
    }

    /// Returns the planned epochs except 0, at which batch norm has no running statistics.
    pub fn list_trained_epochs(&self) -> Vec<u32> {
        self.list_epochs().into_iter().filter(|&epoch| epoch > 0).collect()
    }

    /// Returns the epochs after 0 that are planned in both `self` and `other`.
    pub fn list_shared_epochs(&self, other: &Self) -> Vec<u32> {
        let other_epochs = other.list_epochs();
        self.list_trained_epochs()
            .into_iter()
            .filter(|epoch| other_epochs.binary_search(epoch).is_ok())
            .collect()
    }

    /// Returns the last planned epoch, which the scorecard evaluates, even if it is not measured yet.
    pub fn get_last_planned_epoch(&self) -> u32 {
        self.planned_conditions.last().map_or(self.group.last_epoch, |condition| condition.epoch)
    }

    /// Returns a phrase such as `5 trials of each of 100 test images`. Valid only for analyses of test images.
    pub fn describe_sampling(&self) -> String {
        let Sampling { image_count, trial_count, .. } = self.condition.sampling;
        format!(
            "{} of each of {}",
            format_count(trial_count, "trial"),
            format_count(image_count, "test image")
        )
    }

    /// Returns the epochs that at least one replicate has measured.
    pub fn list_measured_epochs(&self) -> Vec<u32> {
        self.list_epochs()
            .into_iter()
            .filter(|&epoch| self.iter_measurements(epoch).next().is_some())
            .collect()
    }

    /// Returns the last epoch with a measurement, or else the last planned epoch.
    pub fn find_last_measured_epoch(&self) -> u32 {
        self.list_measured_epochs().pop().unwrap_or(self.get_last_planned_epoch())
    }

    /// Iterates over the replicates that have a measurement at `epoch`.
    pub fn iter_measurements(&self, epoch: u32) -> impl Iterator<Item = (Replicate, &'a MeasuredValue<T>)> {
        self.group.models.iter().filter_map(move |(&replicate, models)| {
            let mut measurements = models.iter().flat_map(|model| T::get_measurements(model));
            Some((
                replicate,
                measurements.find(|measurement| {
                    measurement.condition.epoch == epoch
                        && self.group.get_test_condition(&measurement.condition) == self.condition
                })?,
            ))
        })
    }

    /// Applies `get_value` to each replicate's measurement at `epoch`.
    pub fn sample_epoch<R: Into<Observation>>(
        &self,
        epoch: u32,
        get_value: impl Fn(&T) -> Option<R>,
    ) -> Sample {
        self.iter_measurements(epoch)
            .filter_map(|(replicate, measurement)| Some((replicate, get_value(&measurement.value)?.into())))
            .collect()
    }
}

impl EpochSeries<'_, LayerSummaries> {
    /// Applies `get_value` to each replicate's summary of `layer` at `epoch`.
    pub fn sample_layer_with(
        &self,
        epoch: u32,
        layer: usize,
        get_value: impl Fn(&LayerSummary) -> Option<Observation>,
    ) -> Sample {
        self.sample_epoch(epoch, |layers| get_value(layers.iter().find(|summary| summary.layer == layer)?))
    }

    /// Returns `statistic` of `layer` at `epoch`.
    pub fn sample_layer(&self, epoch: u32, layer: usize, statistic: Statistic) -> Sample {
        self.sample_layer_with(epoch, layer, statistic.read_observation).with_bounds(statistic.bounds)
    }

    /// Returns `statistic` of the last layer at `epoch`.
    pub fn sample_last_layer(&self, epoch: u32, statistic: Statistic) -> Sample {
        self.sample_layer(epoch, self.group.get_last_layer_number(), statistic)
    }

    /// Returns `statistic` of each varying layer at `epoch`, in layer order.
    pub fn sample_all_layers(&self, epoch: u32, statistic: Statistic) -> Vec<Sample> {
        self.group
            .list_varying_layer_numbers()
            .into_iter()
            .map(|layer| self.sample_layer(epoch, layer, statistic))
            .collect()
    }

    /// Removes the epochs at which `statistic` was measured but is undefined, as when every factor fit was skipped.
    pub fn filter_defined_epochs(
        &self,
        mut epochs: Vec<u32>,
        layer: usize,
        statistic: Statistic,
    ) -> Vec<u32> {
        epochs.retain(|&epoch| {
            self.sample_layer(epoch, layer, statistic).iter_values().count()
                == self.iter_measurements(epoch).count()
        });
        epochs
    }

    /// Returns the geometric mean of the Fano factor over layers.
    pub fn sample_mean_fano(&self, epoch: u32) -> Sample {
        let log_fano_samples = self.sample_all_layers(epoch, FANO).into_iter().map(|fano| fano.map(f64::ln));
        Sample::compute_elementwise_mean(log_fano_samples).map(f64::exp).with_bounds(FANO.bounds)
    }

    /// Sums `get_count` over replicates and layers.
    pub fn sum_counts(&self, epoch: u32, get_count: fn(&LayerSummary) -> usize) -> usize {
        self.iter_measurements(epoch).flat_map(|(_, measurement)| &measurement.value).map(get_count).sum()
    }
}

impl EpochSeries<'_, AccuracyCounts> {
    /// Returns the fraction of single trials that are classified correctly at `epoch`.
    pub fn sample_single_trial_accuracy(&self, epoch: u32) -> Sample {
        self.sample_epoch(epoch, |counts| counts.single_trial.compute_accuracy())
            .with_bounds(Bounds::FRACTION)
    }
}

impl EpochSeries<'_, ShuffleCounts> {
    /// Returns shuffled accuracy minus intact accuracy.
    pub fn sample_gain(
        &self,
        epoch: u32,
        get_shuffled_counter: fn(&ShuffleCounts) -> AccuracyCounter,
    ) -> Sample {
        self.sample_epoch(epoch, |counts| compute_shuffle_gain(counts, get_shuffled_counter))
            .with_bounds(GAIN_BOUNDS)
    }
}

impl EpochSeries<'_, DecoderResults> {
    /// Returns the neuron counts decoded at `epoch`, in ascending order.
    pub fn list_population_sizes(&self, epoch: u32) -> Vec<usize> {
        self.iter_measurements(epoch)
            .flat_map(|(_, measurement)| &measurement.value)
            .map(|decoder| decoder.neuron_count)
            .sorted()
            .dedup()
            .collect()
    }

    /// Returns the metric's mean over the subsets of `neuron_count` neurons.
    pub fn sample_metric(
        &self,
        epoch: u32,
        neuron_count: usize,
        is_shuffled: bool,
        (_, bounds, get_value): DecoderMetric,
    ) -> Sample {
        self.sample_epoch(epoch, |decoder_results| {
            let subset_results = decoder_results
                .iter()
                .filter(|decoder| (decoder.neuron_count, decoder.shuffled) == (neuron_count, is_shuffled));
            Some(Estimate::from_values(subset_results.filter_map(get_value))?.mean)
        })
        .with_bounds(bounds)
    }
}
