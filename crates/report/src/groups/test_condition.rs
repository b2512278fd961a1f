//! A measurement's condition without its epoch, in a form that compares equal across folds.

use mcctl_results::MeasurementCondition;
use mcctl_spec::{Analysis, Digest};

use crate::formatting::format_exact;

/// The dropout rate and inputs with which a network is measured.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TestCondition {
    /// `None` for training rates that differ between layers.
    pub dropout_rate: Option<f64>,
    pub contrast: f64,
    pub input_noise: f64,
    /// False if `input_noise` is 0.
    pub input_noise_per_trial: bool,
    pub sampling: Sampling,
}

/// The images and trials of a measurement. Most statistics depend on both, so a comparison requires equal values.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sampling {
    stored_stimuli_digest: Option<Digest>,
    pub image_count: usize,
    train_image_count: usize,
    pub trial_count: usize,
}

/// The minimum image counts over a group's folds.
#[derive(Clone, Copy)]
pub struct MinFoldSize {
    pub train_image_count: usize,
    pub test_image_count: usize,
}

impl Sampling {
    /// The planner caps an image count at each fold's size. Capping it at `fold_size` makes it equal in all folds.
    fn new(analysis: &Analysis, fold_size: MinFoldSize) -> Self {
        let train_image_count = match analysis {
            Analysis::Saturation { train_image_count, .. } => {
                fold_size.train_image_count.min(*train_image_count)
            }
            _ => 0,
        };
        Self {
            stored_stimuli_digest: analysis.get_stored_stimuli_digest(),
            image_count: analysis.stimulus_count().min(fold_size.test_image_count),
            train_image_count,
            trial_count: analysis.trial_count(),
        }
    }
}

impl TestCondition {
    /// Creates a condition with unmodified images.
    pub fn from_dropout_rate(dropout_rate: Option<f64>) -> Self {
        Self {
            dropout_rate,
            contrast: 1.0,
            input_noise: 0.0,
            input_noise_per_trial: false,
            sampling: Sampling::default(),
        }
    }

    /// Drops `condition`'s epoch, and caps its image counts at `fold_size`.
    pub fn from_condition(condition: &MeasurementCondition, fold_size: MinFoldSize) -> Self {
        let sampling = Sampling::new(&condition.analysis, fold_size);
        let unmodified_condition = Self { sampling, ..Self::from_dropout_rate(condition.test_dropout) };
        condition.analysis.stimulus_config().map_or(unmodified_condition, |stimulus_config| Self {
            contrast: stimulus_config.contrast,
            input_noise: stimulus_config.input_noise,
            input_noise_per_trial: stimulus_config.input_noise_per_trial,
            ..unmodified_condition
        })
    }

    /// Returns a label such as `test dropout 0.2`.
    pub fn describe_dropout(&self) -> String {
        self.dropout_rate
            .map_or("training dropout".into(), |rate| format!("test dropout {}", format_exact(rate)))
    }
}
