//! The parsed values of a sweep file. Defaults match the paper.

use std::path::PathBuf;

pub use mcctl_backend_api::{Device, Precision};
pub use mcctl_model::{Choice, NoiseKind};
use serde::Serialize;

use crate::TaskKind;
pub use crate::augmentation::AugmentSetting;
pub use crate::cluster::{Backend, Cluster, ClusterKind, Compute, Kubernetes, Resources, Slurm};

/// The prefix of a stored sweep's id or name in `data.source`.
pub(crate) const STORED_SWEEP_PREFIX: &str = "sweep:";

/// The settings of one grid point or variant. An analysis that is `None` is disabled.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    pub name: Option<String>,
    pub seed: u64,
    /// Restricts a variant's training and measurements to these folds.
    pub folds: Option<Vec<usize>>,
    pub data: Data,
    pub model: Model,
    pub train: Train,
    pub variability: Option<Variability>,
    pub population: Option<Population>,
    pub accuracy: Option<Accuracy>,
    pub shuffle: Option<Shuffle>,
    pub saturation: Option<Saturation>,
    pub cluster: Cluster,
}

/// The `[data]` table.
#[derive(Clone, Debug, PartialEq)]
pub struct Data {
    pub seed: u64,
    pub source: DataSource,
    pub fold_count: usize,
    /// The size of a class-balanced subset, or `None` for all images.
    pub image_limit: Option<usize>,
}

/// The value of `data.source`.
#[derive(Clone, Debug, PartialEq)]
pub enum DataSource {
    Cifar10,
    Gratings,
    /// The data set of a stored sweep, identified by its id or name.
    Sweep(String),
    Path(PathBuf),
}

/// The `[model]` table.
#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    /// The channel count of each layer, in groups. A max pool follows each group.
    pub channels: Vec<Vec<usize>>,
    pub dropout: Dropout,
    pub noise: NoiseKind,
    /// A safetensors file to import, which replaces training.
    pub weights_path: Option<PathBuf>,
}

/// The value of `model.dropout`.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Dropout {
    /// One rate, applied after every layer but the last.
    Uniform(f64),
    PerLayer(Vec<f64>),
}

/// The `[train]` table.
#[derive(Clone, Debug, PartialEq)]
pub struct Train {
    pub epoch_count: u32,
    pub batch_size: usize,
    pub learning_rate: f64,
    pub l2: f64,
    pub augment: AugmentSetting,
}

/// The epochs, folds and dropout rates of an analysis. `None` means the last epoch, every fold, and the
/// training rate, respectively.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scope {
    pub epochs: Option<Vec<u32>>,
    pub folds: Option<Vec<usize>>,
    pub test_dropout: Option<Vec<f64>>,
}

/// The `[variability]` table. Each combination of `contrast` and `input_noise` is one condition.
#[derive(Clone, Debug, PartialEq)]
pub struct Variability {
    pub scope: Scope,
    pub stimuli: StimulusSource,
    pub trial_count: usize,
    pub contrast: Vec<f64>,
    pub input_noise: Vec<f64>,
    pub input_noise_per_trial: bool,
}

/// The `[population]` table, which also accepts every key of `[variability]`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Population {
    pub variability: Variability,
    /// The stimulus parameter for Fisher information. `None` selects the first one that has steps.
    pub parameter: Option<String>,
}

/// The value of an analysis's `stimuli` key.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum StimulusSource {
    /// This number of randomly sampled test images.
    TestImages(usize),
    /// The name of a `[stimuli.NAME]` table, or otherwise a path.
    Named(String),
}

/// A `[stimuli.NAME]` table: images from `source_path`, or otherwise the Cartesian product of the grating parameters.
#[derive(Clone, Debug, PartialEq)]
pub struct StimulusSet {
    pub source_path: Option<PathBuf>,
    pub table_path: Option<PathBuf>,
    pub resize: bool,
    pub orientation: Vec<f64>,
    pub frequency: Vec<f64>,
    pub phase: Vec<f64>,
    pub contrast: Vec<f64>,
    /// Aperture diameters as fractions of the image width. Empty for full-field gratings.
    pub size: Vec<f64>,
}

/// The table of an analysis that classifies test images.
#[derive(Clone, Debug, PartialEq)]
pub struct Classification<const DEFAULT_TRIAL_COUNT: usize> {
    pub scope: Scope,
    pub image_count: usize,
    pub trial_count: usize,
}

/// The `[accuracy]` table.
pub type Accuracy = Classification<30>;
/// The `[shuffle]` table.
pub type Shuffle = Classification<1000>;

/// The `[saturation]` table.
#[derive(Clone, Debug, PartialEq)]
pub struct Saturation {
    pub scope: Scope,
    /// Population sizes. `None` means the paper's sizes, capped at the last layer's channel count.
    pub neuron_counts: Option<Vec<usize>>,
    pub subset_count: usize,
    pub train_image_count: usize,
    pub test_image_count: usize,
    pub trial_count: usize,
}

impl Settings {
    /// Returns the last epoch, which is 0 for imported weights.
    pub fn last_epoch(&self) -> u32 {
        if self.model.weights_path.is_some() { 0 } else { self.train.epoch_count }
    }

    /// Returns the enabled analyses that accept the keys of `[variability]`.
    pub fn list_variability_tables(&self) -> impl Iterator<Item = (TaskKind, &Variability)> {
        let population = self.population.iter().map(|config| (TaskKind::Population, &config.variability));
        self.variability.iter().map(|config| (TaskKind::Variability, config)).chain(population)
    }

    /// Returns the scope of each enabled analysis.
    pub fn list_scopes(&self) -> impl Iterator<Item = (TaskKind, &Scope)> {
        [
            self.variability.as_ref().map(|analysis| (TaskKind::Variability, &analysis.scope)),
            self.population.as_ref().map(|analysis| (TaskKind::Population, &analysis.variability.scope)),
            self.accuracy.as_ref().map(|analysis| (TaskKind::Accuracy, &analysis.scope)),
            self.shuffle.as_ref().map(|analysis| (TaskKind::Shuffle, &analysis.scope)),
            self.saturation.as_ref().map(|analysis| (TaskKind::Saturation, &analysis.scope)),
        ]
        .into_iter()
        .flatten()
    }
}

impl Model {
    /// Returns the number of layers in all groups.
    pub fn layer_count(&self) -> usize {
        self.channels.iter().map(Vec::len).sum()
    }

    /// Returns the channel count of the last layer.
    pub fn last_channel_count(&self) -> usize {
        self.channels.iter().flatten().last().copied().unwrap_or(0)
    }
}

impl Default for Data {
    fn default() -> Self {
        Self { seed: 0, source: DataSource::Cifar10, fold_count: 6, image_limit: None }
    }
}

impl Default for Model {
    fn default() -> Self {
        let channels = vec![vec![64, 64], vec![128, 128], vec![256, 256]];
        Self { channels, dropout: Dropout::Uniform(0.5), noise: NoiseKind::default(), weights_path: None }
    }
}

impl Default for Train {
    fn default() -> Self {
        Self {
            epoch_count: 100,
            batch_size: 32,
            learning_rate: 1e-4,
            l2: 1e-4,
            augment: AugmentSetting::default(),
        }
    }
}

impl Default for Variability {
    fn default() -> Self {
        Self {
            scope: Scope::default(),
            stimuli: StimulusSource::TestImages(100),
            trial_count: 1000,
            contrast: vec![1.0],
            input_noise: vec![0.0],
            input_noise_per_trial: false,
        }
    }
}

impl Default for StimulusSet {
    fn default() -> Self {
        Self {
            source_path: None,
            table_path: None,
            resize: false,
            orientation: (0..8).map(|step| 22.5 * f64::from(step)).collect(),
            frequency: vec![4.0],
            phase: vec![0.0],
            contrast: vec![1.0],
            size: Vec::new(),
        }
    }
}

impl<const DEFAULT_TRIAL_COUNT: usize> Default for Classification<DEFAULT_TRIAL_COUNT> {
    fn default() -> Self {
        Self { scope: Scope::default(), image_count: 10_000, trial_count: DEFAULT_TRIAL_COUNT }
    }
}

impl Default for Saturation {
    fn default() -> Self {
        let scope = Scope::default();
        Self {
            scope,
            neuron_counts: None,
            subset_count: 3,
            train_image_count: 10_000,
            test_image_count: 10_000,
            trial_count: 300,
        }
    }
}
