//! An analyzed recording, with its notes and its JSON representation.

use itertools::Itertools;
use mcctl_results::population;
use mcctl_stats::factor::MIN_FACTOR_NEURONS;
use mcctl_stats::{LayerSums, PopulationStatistics};
use serde_json::{Map, Value, json};

use crate::formatting::format_count;

/// One recording and its statistics.
pub struct AnalyzedRecording {
    /// The file's path, followed by ` [column=value]` if `--by` split it.
    pub name: String,
    /// Notes on how the recording was read and preprocessed, and on missing inputs that a statistic requires.
    pub notes: Vec<String>,
    pub neuron_names: Vec<String>,
    /// One label per stimulus.
    pub stimulus_labels: Vec<String>,
    /// Each stimulus parameter's name, and its value for each stimulus.
    pub stimulus_parameters: Vec<(String, Vec<Value>)>,
    pub statistics: PopulationStatistics,
    /// The per-neuron and per-pair sums from which `statistics` was computed.
    pub sums: LayerSums,
}

impl AnalyzedRecording {
    /// Whether `--basic` skipped the extended statistics.
    pub(super) fn is_basic(&self) -> bool {
        self.statistics.extended.complete_case_counts.is_none()
    }

    /// Returns the name, followed by the numbers of stimuli, trials and neurons.
    pub(super) fn format_title(&self) -> String {
        let (min_trial_count, max_trial_count) =
            self.sums.population.trial_counts().iter().minmax().into_option().unwrap_or((&0, &0));
        let trial_description = if min_trial_count == max_trial_count {
            format_count(*max_trial_count, "trial")
        } else {
            format!("{min_trial_count} to {max_trial_count} trials")
        };
        let stimulus_description = if self.stimulus_labels.len() == 1 {
            "1 stimulus".into()
        } else {
            format!("{} stimuli", self.stimulus_labels.len())
        };
        format!(
            "{}: {stimulus_description}, {trial_description}, {}",
            self.name,
            format_count(self.neuron_names.len(), "neuron")
        )
    }

    /// Returns `notes`, followed by the reasons why statistics are missing or use only part of the data.
    pub(super) fn list_notes(&self) -> Vec<String> {
        let PopulationStatistics { basic, extended } = &self.statistics;
        let (fit_counts, total_trial_count) =
            (basic.modes.counts, self.sums.population.trial_counts().iter().sum::<usize>());
        let mut notes = self.notes.clone();
        if self.stimulus_labels.len() == 1 {
            notes.push(
                "Signal correlation, the overlaps and information require more than one stimulus.".into(),
            );
        } else if self.stimulus_labels.len() == 2 {
            notes.push("Signal correlation requires three stimuli.".into());
        }
        if basic.population.fano.value.is_some() && basic.population.fano.excluded_count > 0 {
            notes.push(format!(
                "{} had zero variance, and therefore no Fano factor.",
                format_count(basic.population.fano.excluded_count, "cell")
            ));
        }
        if basic.population.noise_corr.excluded_count > 0 {
            notes.push(format!(
                "{} had no stimulus for which both variances were non-zero, and therefore no noise correlation.",
                format_count(basic.population.noise_corr.excluded_count, "pair")
            ));
        }
        if fit_counts.skipped + fit_counts.unconverged > 0 {
            let hint_text = if self.sums.factor_neuron_indices.len() > MIN_FACTOR_NEURONS {
                "; --factor-neurons N samples fewer neurons"
            } else {
                ""
            };
            notes.push(format!(
                "Factor fits for the top mode: {} converged, {} unconverged, {} skipped. A fit requires {MIN_FACTOR_NEURONS} active neurons, and more \
                 trials than neurons{hint_text}.",
                fit_counts.fitted, fit_counts.unconverged, fit_counts.skipped
            ));
        }
        if let Some([neuron_count, trial_count]) = extended
            .complete_case_counts
            .filter(|&counts| counts != [self.neuron_names.len(), total_trial_count])
        {
            notes.push(format!(
                "Dimensionality, information and noise_overlap require trials without missing values, so they use {} of {}.",
                format_count(trial_count, "trial"),
                format_count(neuron_count, "neuron")
            ));
        }
        if extended.dimensionality.as_ref().is_some_and(|dimensionality| dimensionality.is_capped) {
            notes.push(
                "The number of factors is the maximum that was evaluated, so it is a lower bound.".into(),
            );
        }
        if extended.information.as_ref().is_some_and(|information| information.full_population.is_none()) {
            notes.push("The Fisher information of the full population requires fewer than 2T - 3 neurons, for T trials; the information curve does not.".into());
        }
        notes
    }

    /// Returns the recording's entry in `summary.json`.
    pub(super) fn to_json(&self) -> Map<String, Value> {
        let extended_statistics = &self.statistics.extended;
        let mut entry = Map::from_iter([("file".into(), json!(self.name))]);
        entry.extend(
            population::build_schema()
                .iter_column_names()
                .map(String::from)
                .zip(population::read_cells(&self.statistics)),
        );
        let nested_entries = [
            ("stimuli", json!(self.stimulus_labels.len())),
            ("labels", json!(self.stimulus_labels)),
            ("trials", json!(self.sums.population.trial_counts())),
            ("notes", json!(self.list_notes())),
            ("dimensionality", json!(extended_statistics.dimensionality)),
            ("information", json!(extended_statistics.information)),
            (
                "geometry",
                json!({ "noise": extended_statistics.noise_overlap, "signal": extended_statistics.signal_overlap }),
            ),
            ("distance", json!(extended_statistics.distance_regression)),
        ];
        entry.extend(nested_entries.map(|(name, value)| (name.to_owned(), value)));
        entry
    }
}
