//! The models that share one architecture and training configuration.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use itertools::Itertools;
use mcctl_results::{MeasurementCondition, ModelResults, SweepResults};
use mcctl_spec::{GridPoint, LayerInfo, OptimizerConfig, Plan, TrainingConfig, WeightSource};
use mcctl_stats::EpochSummary;
use serde_json::{Value, json};

use super::arrays::ArrayStatistics;
use super::sample::{Replicate, Sample};
use super::test_condition::{MinFoldSize, TestCondition};

/// The grid points that differ only in their seed or their measurements, and their models.
pub struct ModelGroup<'a> {
    pub results: &'a SweepResults,
    /// Indices into [`Plan::points`]. Never empty.
    pub point_indices: Vec<usize>,
    /// The configuration of the first seed and fold.
    pub training_config: &'a TrainingConfig,
    /// Every layer of the network, in execution order.
    pub layers: Vec<LayerInfo>,
    /// The number of planned training epochs.
    pub last_epoch: u32,
    /// Each replicate's results, with one entry per point that contains the replicate.
    pub models: BTreeMap<Replicate, Vec<&'a ModelResults>>,
    /// The measurements planned for any of the models, sorted by epoch.
    pub planned_conditions: Vec<MeasurementCondition>,
    min_fold_size: MinFoldSize,
    /// The cache of [`Self::load_array_statistics`].
    pub(super) array_statistics: OnceLock<ArrayStatistics>,
}

/// Returns the last planned epoch of any fold of the point.
pub fn find_last_epoch(plan: &Plan, point_index: usize) -> u32 {
    plan.points[point_index]
        .models
        .iter()
        .map(|model| plan.schedules[model.schedule_index].last_epoch())
        .max()
        .unwrap_or(0)
}

impl<'a> ModelGroup<'a> {
    /// Creates the group of the points in `point_indices`, which must not be empty.
    pub fn new(results: &'a SweepResults, point_indices: Vec<usize>) -> Self {
        let plan = &results.plan;
        let training_config = results.get_training_config(&results.get_point_models(point_indices[0])[0]);
        let get_schedule_index =
            |model: &ModelResults| plan.points[model.point_index].models[model.fold].schedule_index;
        let mut models = BTreeMap::<_, Vec<_>>::new();
        for model in point_indices.iter().flat_map(|&point_index| results.get_point_models(point_index)) {
            if !plan.schedules[get_schedule_index(model)].retained_epochs.is_empty() {
                models.entry((results.get_training_config(model).seed, model.fold)).or_default().push(model);
            }
        }
        let schedule_indices = models.values().flatten().map(|model| get_schedule_index(model)).unique();
        let planned_conditions = schedule_indices
            .flat_map(|index| &plan.schedules[index].measurements)
            .sorted()
            .dedup()
            .map(|&(epoch, index)| {
                MeasurementCondition::new(epoch, &plan.measurements[index], &training_config.architecture)
            })
            .collect();
        let last_epoch = find_last_epoch(plan, point_indices[0]);
        let splits = results
            .get_point_models(point_indices[0])
            .iter()
            .map(|model| &results.get_training_config(model).split);
        let min_fold_size = MinFoldSize {
            train_image_count: splits.clone().map(|split| split.train_image_count()).min().unwrap_or(0),
            test_image_count: splits.map(|split| split.test_range.len()).min().unwrap_or(0),
        };
        Self {
            results,
            point_indices,
            training_config,
            layers: training_config.architecture.list_layers(),
            last_epoch,
            models,
            planned_conditions,
            min_fold_size,
            array_statistics: OnceLock::new(),
        }
    }

    /// Restricts `groups` to the replicates that all of them have, if there are any, so that differences between
    /// their curves are not confounded with differences between folds.
    pub fn restrict_to_shared_replicates(groups: &[&Self]) -> Vec<Self> {
        let is_shared =
            |replicate: &Replicate| groups.iter().all(|group| group.models.contains_key(replicate));
        let restrict_group = |group: &&Self| {
            let mut restricted_group = Self::new(group.results, group.point_indices.clone());
            if restricted_group.models.keys().any(is_shared) {
                restricted_group.models.retain(|replicate, _| is_shared(replicate));
            }
            restricted_group
        };
        groups.iter().map(restrict_group).collect()
    }

    /// Returns the point whose grid values and variant name identify the group.
    pub fn get_first_point(&self) -> &'a GridPoint {
        &self.results.plan.points[self.point_indices[0]]
    }

    /// Returns the value on each grid axis, or null where the group's points differ (as in their seed).
    pub fn list_grid_values(&self) -> Vec<Value> {
        let get_axis_value = |axis_index: usize| {
            let mut values = self
                .point_indices
                .iter()
                .map(|&index| &self.results.plan.points[index].axis_values[axis_index]);
            values.all_equal_value().map_or(Value::Null, Value::clone)
        };
        (0..self.results.plan.axis_names.len()).map(get_axis_value).collect()
    }

    /// Returns the leading cells of the group's table rows: its grid values and variant name.
    pub fn list_key_cells(&self) -> Vec<Value> {
        [self.list_grid_values(), vec![json!(self.get_first_point().variant_name)]].concat()
    }

    /// Returns the variant name, or else the grid values as `key=value` pairs.
    pub fn format_label(&self) -> String {
        let axis_values = self
            .results
            .plan
            .axis_names
            .iter()
            .zip(self.list_grid_values())
            .filter(|(_, value)| !value.is_null());
        let grid_label = axis_values.map(|(axis, value)| format!("{axis}={value}")).join(" ");
        let grid_label = if grid_label.is_empty() { "base network".into() } else { grid_label };
        self.get_first_point().variant_name.clone().unwrap_or(grid_label)
    }

    /// Whether training diverged in every model.
    pub fn has_diverged(&self) -> bool {
        self.models
            .values()
            .flatten()
            .all(|model| model.missing_results.iter().any(|missing| missing.diverged))
    }

    /// Returns `None` for imported weights.
    pub fn get_optimizer(&self) -> Option<OptimizerConfig> {
        match self.training_config.weight_source {
            WeightSource::Trained(optimizer) => Some(optimizer),
            WeightSource::Imported(_) => None,
        }
    }

    /// Returns the depth of the network.
    pub fn count_layers(&self) -> usize {
        self.layers.len()
    }

    /// Returns the number of the last layer.
    pub fn get_last_layer_number(&self) -> usize {
        self.layers.last().map_or(0, |layer| layer.number)
    }

    /// Returns the numbers of the layers that vary between trials, in execution order.
    pub fn list_varying_layer_numbers(&self) -> Vec<usize> {
        self.layers.iter().filter(|layer| layer.can_vary).map(|layer| layer.number).collect()
    }

    /// Returns [`Self::list_varying_layer_numbers`] without the last layer.
    pub fn list_intermediate_layer_numbers(&self) -> Vec<usize> {
        self.list_varying_layer_numbers()
            .into_iter()
            .filter(|&layer| layer != self.get_last_layer_number())
            .collect()
    }

    /// Splits the varying layers at half the depth: into 2 and 3, and 4 to 6, in the paper's network.
    pub fn split_early_and_late_layers(&self) -> (Vec<usize>, Vec<usize>) {
        self.list_varying_layer_numbers().into_iter().partition(|&layer| layer <= self.count_layers() / 2)
    }

    /// Whether every layer except the last has the same dropout rate, and the last has none.
    pub fn has_default_dropout_sites(&self) -> bool {
        matches!(&self.training_config.architecture.dropout[..], [rates @ .., 0.0] if rates.iter().all_equal())
    }

    /// Normalizes `condition` so that it compares equal across the group's folds and epochs.
    pub fn get_test_condition(&self, condition: &MeasurementCondition) -> TestCondition {
        TestCondition::from_condition(condition, self.min_fold_size)
    }

    /// Counts the distinct networks in `sample`. Replicates share imported weights, and folds share the initial
    /// weights of an untrained network.
    pub fn count_networks(&self, sample: &Sample) -> usize {
        let is_imported = self.get_optimizer().is_none();
        let get_network_key = |((seed, fold), _): (Replicate, f64)| {
            (!is_imported).then_some((seed, (self.last_epoch > 0).then_some(fold)))
        };
        sample.iter_values().map(get_network_key).dedup().count()
    }

    /// Applies `get_value` to each replicate's training summary of `epoch`, which is 1-based.
    pub fn sample_training_metric(
        &self,
        epoch: u32,
        get_value: impl Fn(&EpochSummary) -> Option<f64>,
    ) -> Sample {
        let read_value = |models: &[&ModelResults]| {
            get_value(
                models
                    .iter()
                    .find_map(|model| model.epoch_summaries.get((epoch as usize).checked_sub(1)?))?,
            )
        };
        self.models
            .iter()
            .filter_map(|(&replicate, models)| Some((replicate, read_value(models)?.into())))
            .collect()
    }

    /// Returns the Euclidean norm of all kernels concatenated.
    pub fn sample_weight_norm(&self, epoch: u32) -> Sample {
        self.sample_training_metric(epoch, |summary| {
            Some(summary.weight_norms.iter().map(|norm| norm * norm).sum::<f64>().sqrt())
        })
    }
}
