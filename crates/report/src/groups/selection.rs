//! Selects the test conditions to compare, such that a comparison changes exactly one setting.

use std::cmp::Reverse;

use itertools::Itertools;

use super::epoch_series::{AnalysisOutput, EpochSeries, LayerSummaries};
use super::model_group::ModelGroup;
use super::test_condition::TestCondition;

/// The test dropout rate that the paper uses as a model of attention.
const REDUCED_DROPOUT_RATE: f64 = 0.2;

/// Selects one numeric setting of a [`TestCondition`].
pub type SettingSelector = fn(&mut TestCondition) -> Option<&mut f64>;

impl ModelGroup<'_> {
    /// Returns the planned conditions of analysis `T`, by increasing distance from the training rate on unmodified
    /// images. Ties are ordered by latest epoch, then by position in the sweep file.
    fn rank_conditions<T: AnalysisOutput>(&self) -> Vec<TestCondition> {
        let planned_conditions = self
            .planned_conditions
            .iter()
            .filter(|planned_condition| planned_condition.analysis.kind() == T::KIND);
        let mut conditions = Vec::new();
        for planned_condition in
            planned_conditions.sorted_by_key(|planned_condition| Reverse(planned_condition.epoch))
        {
            let condition = self.get_test_condition(planned_condition);
            if !conditions.contains(&condition) {
                conditions.push(condition);
            }
        }
        let training_rate = self.training_config.architecture.get_common_dropout_rate();
        let compute_distance = |condition: &TestCondition| {
            let rate_distance = condition
                .dropout_rate
                .zip(training_rate)
                .map_or(0.0, |(rate, training_rate)| (rate - training_rate).abs());
            let input_distance = (condition.contrast - 1.0).abs() + condition.input_noise;
            (
                condition.dropout_rate == Some(0.0),
                condition.dropout_rate != training_rate,
                rate_distance,
                input_distance,
            )
        };
        conditions.sort_by(|a, b| {
            compute_distance(a).partial_cmp(&compute_distance(b)).unwrap_or(std::cmp::Ordering::Equal)
        });
        conditions
    }

    /// Returns the series of analysis `T` whose condition is closest to the training rate on unmodified images.
    pub fn select_baseline<T: AnalysisOutput>(&self) -> EpochSeries<'_, T> {
        let nearest_condition = self.rank_conditions::<T>().first().copied();
        EpochSeries::new(
            self,
            nearest_condition.unwrap_or(TestCondition::from_dropout_rate(
                self.training_config.architecture.get_common_dropout_rate(),
            )),
        )
    }

    /// Returns the baseline series, and one that differs from it only by a lower, non-zero test dropout rate.
    pub fn pair_with_reduced_dropout<T: AnalysisOutput>(&self) -> Option<[EpochSeries<'_, T>; 2]> {
        let baseline_rate = self.select_baseline::<T>().condition.dropout_rate?;
        self.list_level_sets::<T>(|condition| condition.dropout_rate.as_mut()).into_iter().find_map(
            |levels| {
                let (mut baseline_levels, other_levels): (Vec<_>, Vec<_>) =
                    levels.into_iter().partition(|level| level.0 == baseline_rate);
                let lower_levels =
                    other_levels.into_iter().filter(|&(rate, _)| rate > 0.0 && rate < baseline_rate);
                let compute_distance = |rate: f64| (rate - REDUCED_DROPOUT_RATE).abs();
                Some([
                    baseline_levels.pop()?.1,
                    lower_levels.min_by(|a, b| compute_distance(a.0).total_cmp(&compute_distance(b.0)))?.1,
                ])
            },
        )
    }

    /// Returns the series that differ from the baseline only in the setting of `select_setting`, each with that
    /// setting's value, in ascending order.
    pub fn select_levels<T: AnalysisOutput>(
        &self,
        select_setting: SettingSelector,
    ) -> Vec<(f64, EpochSeries<'_, T>)> {
        self.list_level_sets(select_setting)
            .into_iter()
            .find_or_first(|levels| levels.len() > 1)
            .unwrap_or_default()
    }

    /// Returns one candidate result of [`Self::select_levels`] per distinct `Sampling`, starting with the baseline's.
    fn list_level_sets<T: AnalysisOutput>(
        &self,
        select_setting: SettingSelector,
    ) -> Vec<Vec<(f64, EpochSeries<'_, T>)>> {
        let conditions = self.rank_conditions::<T>();
        let mut samplings = Vec::new();
        for condition in &conditions {
            if !samplings.contains(&condition.sampling) {
                samplings.push(condition.sampling);
            }
        }
        let noisy_condition = conditions.iter().find(|condition| condition.input_noise > 0.0);
        let is_per_trial = noisy_condition.is_some_and(|condition| condition.input_noise_per_trial);
        let list_levels = |sampling| {
            let levels = conditions.iter().copied().filter_map(|mut condition| {
                let (level, mut expected_condition) =
                    (*select_setting(&mut condition)?, TestCondition { sampling, ..conditions[0] });
                *select_setting(&mut expected_condition)? = level;
                expected_condition.input_noise_per_trial =
                    is_per_trial && expected_condition.input_noise > 0.0;
                (condition == expected_condition).then(|| (level, EpochSeries::new(self, condition)))
            });
            levels.sorted_by(|a, b| a.0.total_cmp(&b.0)).collect()
        };
        samplings.into_iter().map(list_levels).collect()
    }

    /// Returns the series of each of `groups` in one test condition of `self`, or `None` for a group without it.
    ///
    /// The condition is the one that most groups have. Ties are broken by the latest shared epoch, then by the
    /// smallest distance from the baseline.
    pub fn match_series<'s>(
        &self,
        groups: &[&'s ModelGroup<'s>],
    ) -> Vec<Option<EpochSeries<'s, LayerSummaries>>> {
        let group_conditions =
            groups.iter().map(|group| group.rank_conditions::<LayerSummaries>()).collect_vec();
        let conditions = self
            .rank_conditions::<LayerSummaries>()
            .into_iter()
            .filter(|condition| condition.dropout_rate != Some(0.0));
        let candidate_matches = conditions.map(|condition| {
            let matched_series =
                groups.iter().zip(&group_conditions).map(|(&group, candidate_conditions)| {
                    let is_match = |candidate: &&TestCondition| {
                        self.is_equivalent_condition(condition, group, **candidate)
                    };
                    candidate_conditions
                        .iter()
                        .find(is_match)
                        .map(|&candidate| EpochSeries::new(group, candidate))
                });
            matched_series.collect_vec()
        });
        let best_match = candidate_matches.min_by_key(|matched_series| {
            let last_shared_epoch =
                matched_series.iter().flatten().map(EpochSeries::get_last_planned_epoch).min();
            Reverse((matched_series.iter().flatten().count(), last_shared_epoch))
        });
        best_match.unwrap_or_else(|| groups.iter().map(|_| None).collect())
    }

    /// Returns the series of `self` and `other` in one shared test condition, if there is any.
    pub fn pair_series<'s>(
        &'s self,
        other: &'s ModelGroup<'s>,
    ) -> Option<[EpochSeries<'s, LayerSummaries>; 2]> {
        let (first, second) = self.match_series(&[self, other]).into_iter().collect_tuple()?;
        Some([first?, second?])
    }

    /// Whether both networks have equal inputs, and an equal dropout rate before every layer that they share.
    fn is_equivalent_condition(
        &self,
        condition: TestCondition,
        other: &ModelGroup,
        other_condition: TestCondition,
    ) -> bool {
        let shared_site_range = ..self.count_layers().min(other.count_layers()) - 1;
        condition == TestCondition { dropout_rate: condition.dropout_rate, ..other_condition }
            && self.training_config.architecture.resolve_test_rates(condition.dropout_rate)[shared_site_range]
                == other.training_config.architecture.resolve_test_rates(other_condition.dropout_rate)
                    [shared_site_range]
    }
}
