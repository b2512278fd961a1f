//! The options of a comparison.

/// Selects the candidates of a comparison. By default, every measured model, fold and epoch is ranked.
#[derive(Clone, Debug, Default)]
pub struct CompareOptions {
    /// A variant's name, or `KEY=VALUE` filters on grid axes. Empty selects all models.
    pub model_filters: Vec<String>,
    /// Empty selects all folds.
    pub folds: Vec<usize>,
    /// Empty selects all measured epochs.
    pub epochs: Vec<u32>,
    /// Converts each layer's responses to Poisson spike counts with the recording's mean count.
    pub has_poisson_noise: bool,
    /// Declares that the recording's stimuli are the sweep's, even though its labels do not match their names.
    pub has_same_stimuli: bool,
    /// With `has_same_stimuli`, the order of the recording's stimuli. Default: inferred, or an error if ambiguous.
    pub stimulus_order: Option<StimulusOrder>,
    /// The seed of all random sampling.
    pub seed: u64,
}

/// An order of a sweep's stimulus files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StimulusOrder {
    /// By the numbers in the file names: 1, 2, 10.
    Numeric,
    /// Lexicographic, as in `stimuli.csv`: 1, 10, 2.
    Stored,
}
