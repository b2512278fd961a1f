//! Partitions a sweep's grid points into model groups, and selects the reference group.

use std::collections::HashMap;

use mcctl_results::SweepResults;
use mcctl_spec::Digest;

use super::model_group::{self, ModelGroup};
use super::paper;

/// A sweep's results, with its grid points partitioned into [`ModelGroup`]s.
pub struct GroupedResults<'a> {
    pub results: &'a SweepResults,
    /// In the order of the sweep's points. Never empty.
    pub groups: Vec<ModelGroup<'a>>,
    /// The index in `groups` of the reference: the group on the grid whose settings are closest to the paper's.
    pub reference_index: usize,
}

impl<'a> GroupedResults<'a> {
    /// Groups the points that have equal architecture, weight source, augmentation and number of epochs.
    pub fn new(results: &'a SweepResults) -> Self {
        let (mut point_groups, mut group_indices) = (Vec::<Vec<usize>>::new(), HashMap::new());
        for point_index in 0..results.plan.points.len() {
            let config = results.get_training_config(&results.get_point_models(point_index)[0]);
            let key = (
                &config.architecture,
                config.weight_source,
                config.augmentation,
                model_group::find_last_epoch(&results.plan, point_index),
            );
            let group_index = *group_indices.entry(Digest::hash_value(&key)).or_insert(point_groups.len());
            point_groups.resize(point_groups.len().max(group_index + 1), Vec::new());
            point_groups[group_index].push(point_index);
        }
        let groups = Vec::from_iter(point_groups.into_iter().map(|points| ModelGroup::new(results, points)));
        let grid_groups =
            groups.iter().enumerate().filter(|(_, group)| group.get_first_point().variant_name.is_none());
        let sort_keys = grid_groups.map(|(index, group)| {
            (
                index,
                (paper::list_training_deviations(group).len(), group.has_diverged()),
                paper::compute_distance(group),
            )
        });
        let reference_index =
            sort_keys.min_by(|a, b| a.1.cmp(&b.1).then(a.2.total_cmp(&b.2))).map_or(0, |sort_key| sort_key.0);
        Self { results, groups, reference_index }
    }

    /// Returns the group that the scorecard evaluates.
    pub fn get_reference(&self) -> &ModelGroup<'a> {
        &self.groups[self.reference_index]
    }

    /// Returns one sentence for each setting in which the reference or its data differ from the paper's.
    pub fn list_deviations(&self) -> Vec<String> {
        let data_deviation = paper::describe_data_deviation(&self.results.plan.data);
        let (training_deviations, sampling_deviations) = (
            paper::list_training_deviations(self.get_reference()),
            paper::list_sampling_deviations(self.get_reference()),
        );
        data_deviation.into_iter().chain(training_deviations).chain(sampling_deviations).collect()
    }
}
