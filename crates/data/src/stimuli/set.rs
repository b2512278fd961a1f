//! A set of stimuli with their metadata.

use serde_json::Value;

use super::images::StimulusImages;

/// Stimulus images with their names and parameters.
#[derive(Clone, Debug, PartialEq)]
pub struct StimulusSet {
    pub images: StimulusImages,
    /// The file names, or the decimal indices if the stimuli are not from image files.
    pub names: Vec<String>,
    /// Named columns with one value per stimulus. A column is all numbers or all text, with `Null` for
    /// missing values.
    pub parameters: Vec<(String, Vec<Value>)>,
}

/// Returns the names of stimuli that have no file names: "0", "1" and so on.
pub fn generate_index_names(stimulus_count: usize) -> Vec<String> {
    (0..stimulus_count).map(|index| index.to_string()).collect()
}
