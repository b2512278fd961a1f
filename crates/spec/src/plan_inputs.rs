//! The decoded inputs of a sweep file, and the resolution of settings against them.

use std::collections::HashMap;
use std::path::PathBuf;

use itertools::Itertools;

use crate::settings::{Dropout, Population, Settings, StimulusSource, Variability};
use crate::{
    Architecture, Augmentation, DataSummary, Digest, Stimuli, StimulusStep, StimulusTable,
    find_parameter_steps,
};

/// The metadata of the files that a sweep file references.
#[derive(Clone, Debug)]
pub struct PlanInputs {
    pub data: DataSummary,
    /// The blob digest of each `model.weights` path.
    pub weight_digests: HashMap<PathBuf, Digest>,
    /// One table for each stimulus set or path that the sweep file references.
    pub stimulus_tables: Vec<StimulusTable>,
    /// The default of `train.augment` for this data.
    pub augmentation: Augmentation,
}

impl PlanInputs {
    /// Creates inputs with the paper's augmentation, no imported weights and no stored stimuli.
    pub fn new(data: DataSummary) -> Self {
        Self {
            data,
            weight_digests: HashMap::new(),
            stimulus_tables: Vec::new(),
            augmentation: Augmentation::PAPER,
        }
    }

    pub(crate) fn find_stimulus_table(&self, config: &Variability) -> Option<&StimulusTable> {
        let StimulusSource::Named(name) = &config.stimuli else { return None };
        self.stimulus_tables.iter().find(|table| table.name == *name)
    }

    /// Resolves `config.stimuli`. A number of test images is capped at `test_image_count`.
    pub(crate) fn resolve_stimuli(&self, config: &Variability, test_image_count: usize) -> Stimuli {
        match (self.find_stimulus_table(config), &config.stimuli) {
            (Some(table), _) => {
                Stimuli::Stored { images_digest: table.images_digest, count: table.stimulus_names.len() }
            }
            (None, StimulusSource::TestImages(count)) => Stimuli::TestImages(test_image_count.min(*count)),
            (None, StimulusSource::Named(_)) => Stimuli::TestImages(0),
        }
    }

    pub(crate) fn find_stimulus_steps(&self, config: &Population) -> Option<Vec<StimulusStep>> {
        let is_requested = |name: &str| {
            config.parameter.as_ref().is_none_or(|requested| requested.eq_ignore_ascii_case(name))
        };
        Some(
            find_parameter_steps(&self.find_stimulus_table(&config.variability)?.parameters)
                .find(|(name, _)| is_requested(name))?
                .1,
        )
    }

    /// Returns one table for each distinct image blob, preferring a table with parameters.
    pub(crate) fn list_distinct_stimulus_tables(&self) -> Vec<StimulusTable> {
        let tables = self.stimulus_tables.iter().sorted_by_key(|table| table.parameters.is_empty());
        tables.unique_by(|table| table.images_digest).cloned().collect()
    }
}

impl Settings {
    /// Returns the architecture that `[model]` defines for `data`.
    pub fn build_architecture(&self, data: &DataSummary) -> Architecture {
        let dropout = match &self.model.dropout {
            Dropout::Uniform(rate) => [vec![*rate; self.model.layer_count() - 1], vec![0.0]].concat(),
            Dropout::PerLayer(rates) => rates.clone(),
        };
        Architecture {
            input: data.shape,
            class_count: data.class_names.len(),
            channels: self.model.channels.clone(),
            dropout,
            noise: self.model.noise,
        }
    }
}
