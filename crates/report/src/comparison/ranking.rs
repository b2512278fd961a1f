//! The ranking of a sweep's layers by their distance from a recording, and its descriptions.

use std::collections::HashMap;

use itertools::Itertools;
use mcctl_spec::{Plan, StimulusConfig};
use mcctl_stats::similarity::{Distance, FEATURES, FeatureVector};
use mcctl_stats::{LayerSums, PopulationStatistics};

use crate::formatting::{format_exact, format_list};
use crate::groups::compute_mean;

/// The column names of a test condition's settings.
pub const CONDITION_COLUMNS: [&str; 3] = ["test_dropout", "contrast", "input_noise"];

/// A sweep's layers, ranked by their distance from one recording.
pub struct Comparison<'a> {
    pub plan: &'a Plan,
    /// The path of the recording file, as specified on the command line.
    pub recording_path: String,
    /// Messages that describe how the recording was read, and how its sampling was matched with the model's.
    pub notes: Vec<String>,
    /// The number of neurons in each sample.
    pub neuron_count: usize,
    /// The number of stimuli in each sample.
    pub stimulus_count: usize,
    /// Whether the model was presented with the recording's stimuli.
    pub has_same_stimuli: bool,
    /// Whether the model's activations were converted to Poisson counts.
    pub has_poisson_noise: bool,
    /// The indices in [`FEATURES`] of the features that the distance includes.
    pub feature_indices: Vec<usize>,
    /// The recording's features in each sample.
    pub recording_samples: Vec<FeatureVector>,
    /// By ascending distance, followed by the candidates without one.
    pub ranking: Vec<Candidate>,
    /// The statistics of the first sample of the recording (`None`), then of some candidates (by index in `ranking`).
    pub plotted_samples: Vec<(Option<usize>, PopulationStatistics, LayerSums)>,
}

/// One layer of one network, at one epoch and in one condition.
pub struct Candidate {
    /// An index into [`Plan::points`].
    pub point_index: usize,
    pub fold: usize,
    pub epoch: u32,
    /// The layer number.
    pub layer: usize,
    /// `None` for training rates that differ between layers.
    pub test_dropout: Option<f64>,
    pub stimulus_config: StimulusConfig,
    /// The name of the analysis whose stimuli were presented.
    pub analysis_name: &'static str,
    /// The layer's features in each sample.
    pub feature_samples: Vec<FeatureVector>,
    /// `None` if the layer's variability is too low to compute a distance.
    pub distance: Option<Distance>,
}

/// A grid point, an analysis and its condition.
pub type ModelKey = (usize, &'static str, [Option<u64>; 3]);
/// A [`ModelKey`], an epoch and a layer.
pub type CandidateKey = (ModelKey, u32, usize);

impl Candidate {
    /// Returns the bit patterns of the values of [`CONDITION_COLUMNS`], which are hashable.
    fn get_condition_bits(&self) -> [Option<u64>; 3] {
        [self.test_dropout, Some(self.stimulus_config.contrast), Some(self.stimulus_config.input_noise)]
            .map(|value| value.map(f64::to_bits))
    }

    pub(super) fn get_model_key(&self) -> ModelKey {
        (self.point_index, self.analysis_name, self.get_condition_bits())
    }

    pub(super) fn get_key_without_fold(&self) -> CandidateKey {
        (self.get_model_key(), self.epoch, self.layer)
    }
}

impl Comparison<'_> {
    pub(super) fn format_title(&self) -> String {
        format!("{} beside {}", self.plan.name, self.recording_path)
    }

    /// Returns a sentence that defines the distance by its features and their units.
    pub(super) fn describe_distance(&self) -> String {
        let feature_unit_labels = self
            .feature_indices
            .iter()
            .map(|&index| format!("{} / {}", FEATURES[index].name, format_exact(FEATURES[index].unit)));
        format!(
            "The distance is the root mean square of the differences in {}.",
            format_list(feature_unit_labels)
        )
    }

    /// Describes the nearest candidate, and the number of candidates whose intervals overlap its interval.
    pub(super) fn describe_nearest_candidate(&self) -> String {
        let Some((nearest_candidate, nearest_distance)) =
            self.ranking.first().and_then(|candidate| Some((candidate, candidate.distance?)))
        else {
            return "No layer has sufficient variance to compute a distance.".into();
        };
        let overlap_count = nearest_distance.interval.map(|[_, high]| {
            let distances = self.ranking[1..].iter().filter_map(|candidate| candidate.distance);
            distances
                .filter(|distance| distance.interval.map_or(distance.value, |[low, _]| low) <= high)
                .count()
        });
        let overlap_description = match overlap_count {
            None => "Its resampled distances are tied, so it has no interval".into(),
            Some(0) => "No other candidate's interval overlaps its interval".into(),
            Some(count) => format!("The intervals of {count} other candidates overlap its interval"),
        };
        let describe_candidate = |candidate: &Candidate, model_description: String| {
            format!("layer {} at epoch {} ({model_description})", candidate.layer, candidate.epoch)
                .replace(" ()", "")
        };
        // The minimum over many networks is subject to selection bias, so also report the mean over folds.
        let mean_distances = self.average_distances_over_folds();
        let candidate_mean_distances = self.ranking.iter().filter_map(|candidate| {
            Some((candidate, mean_distances.get(&candidate.get_key_without_fold())?))
        });
        let nearest_on_average =
            candidate_mean_distances.min_by(|a, b| a.1.total_cmp(b.1)).filter(|_| self.has_multiple_folds());
        let mean_nearest_description = nearest_on_average.map(|(candidate, mean)| {
            format!(
                " On average over folds: {}, at {mean:.2}.",
                describe_candidate(candidate, self.describe_model(candidate))
            )
        });
        format!(
            "Nearest: {}. {overlap_description}.{}",
            describe_candidate(nearest_candidate, self.describe_network(nearest_candidate)),
            mean_nearest_description.unwrap_or_default()
        )
    }

    /// Returns each candidate's mean distance over the folds in which it is defined.
    pub(super) fn average_distances_over_folds(&self) -> HashMap<CandidateKey, f64> {
        let distances = self
            .ranking
            .iter()
            .filter_map(|candidate| Some((candidate.get_key_without_fold(), candidate.distance?.value)));
        distances
            .into_group_map()
            .into_iter()
            .map(|(key, distances)| (key, compute_mean(&distances)))
            .collect()
    }

    fn has_multiple_folds(&self) -> bool {
        !self.ranking.iter().map(|candidate| candidate.fold).all_equal()
    }

    /// Like [`Self::describe_model`], with the fold if there are several.
    pub(super) fn describe_network(&self, candidate: &Candidate) -> String {
        let fold_suffix =
            if self.has_multiple_folds() { format!(" fold {}", candidate.fold) } else { String::new() };
        (self.describe_model(candidate) + &fold_suffix).trim_start().to_owned()
    }

    /// Describes the settings that distinguish `candidate`, other than its fold, layer and epoch.
    fn describe_model(&self, candidate: &Candidate) -> String {
        let iter_point_candidates =
            || self.ranking.iter().filter(|other| other.point_index == candidate.point_index);
        let is_varying = |&(index, _): &(usize, _)| {
            !iter_point_candidates().map(|other| other.get_condition_bits()[index]).all_equal()
        };
        let settings =
            CONDITION_COLUMNS.iter().zip(candidate.get_condition_bits()).enumerate().filter(is_varying);
        let settings =
            settings.filter_map(|(_, (name, value))| Some(format!("{name}={}", f64::from_bits(value?))));
        let point_description = self.plan.describe_point(&self.plan.points[candidate.point_index]);
        let is_one_analysis = iter_point_candidates().map(|other| other.analysis_name).all_equal();
        let analysis_label = (!is_one_analysis).then(|| format!("[{}]", candidate.analysis_name));
        [point_description]
            .into_iter()
            .chain(analysis_label)
            .chain(settings)
            .filter(|part| !part.is_empty())
            .join(" ")
    }
}
