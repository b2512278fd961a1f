//! The definition of every sweep file key: its name, type, range, field and description. A key's default
//! is the value of its field in the struct's `Default`.

use std::sync::LazyLock;

use serde_json::json;

use super::error::{ParseResult, ValueError};
use super::key_table::KeyTable;
use super::setting_values::{MAX_CHANNELS, MAX_FOLDS, MAX_IMAGES};
use super::value::{Entry, Value, ValueKind};
use super::value_type::{ValueType, build_union_schema};
use crate::settings::{
    AugmentSetting, Classification, Cluster, Data, Kubernetes, Model, Population, Resources, Saturation,
    Scope, Settings, Slurm, StimulusSet, Train, Variability,
};
use crate::{Augmentation, TaskKind};

const MAX_EPOCHS: u64 = 100_000;
const MAX_TRIALS: u64 = 1_000_000;
const MAX_CONDITIONS: usize = 100;
const MAX_MEASURED_EPOCHS: usize = 10_000;

/// All keys, except those of `[stimuli.NAME]` tables.
pub(super) static KEYS: LazyLock<KeyTable<Settings>> = LazyLock::new(define_root_keys);
/// The keys of a `[stimuli.NAME]` table that has a `source`.
pub(super) static IMAGE_SET_KEYS: LazyLock<KeyTable<StimulusSet>> = LazyLock::new(define_image_set_keys);
/// The keys of a `[stimuli.NAME]` table that has no `source`.
pub(super) static GRATING_KEYS: LazyLock<KeyTable<StimulusSet>> = LazyLock::new(define_grating_keys);
static AUGMENT_KEYS: LazyLock<KeyTable<AugmentSetting>> = LazyLock::new(define_augment_keys);

/// A section of the sweep file, which determines the keys that may be set.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Section {
    /// Everything outside `[grid]` and `[[variant]]`.
    Base,
    Grid,
    Variant,
}

impl Section {
    pub fn allows_key(self, name: &str) -> bool {
        match self {
            Self::Base => name != "folds",
            Self::Grid => name == "seed" || name.starts_with("model.") || name.starts_with("train."),
            Self::Variant => {
                ["name", "folds"].contains(&name)
                    || Self::Grid.allows_key(name)
                    || TaskKind::ANALYSES.iter().any(|kind| name.starts_with(kind.as_str()))
            }
        }
    }

    /// Returns the fix for a key that exists, but is not allowed in this section.
    pub fn describe_allowed_keys(self) -> &'static str {
        match self {
            Self::Base => "did you mean `data.folds`? Put it under [data]",
            Self::Grid => "[grid] takes `seed` and the keys of [model] and [train]",
            Self::Variant => {
                "a variant takes `seed`, `folds`, and the keys of [model], [train] and the analyses"
            }
        }
    }
}

#[rustfmt::skip]
fn define_root_keys() -> KeyTable<Settings> {
    KeyTable::<Settings>::new()
        .with_key("name", ValueType::name().into_optional(), |settings| &mut settings.name,
            "The name that commands and reports use. The default is the file's name.")
        .with_key("seed", ValueType::integer(0..=u64::MAX), |settings| &mut settings.seed,
            "The seed of initial weights, batch order, augmentation and masks.")
        .with_key("folds", ValueType::fold_list(), |settings| &mut settings.folds,
            "The only folds in which this variant is trained.")
        .with_table("data", define_data_keys(), |settings| &mut settings.data)
        .with_table("model", define_model_keys(), |settings| &mut settings.model)
        .with_table("train", define_train_keys(), |settings| &mut settings.train)
        .with_optional_table("variability", define_variability_keys(), |settings| &mut settings.variability)
        .with_optional_table("population", define_population_keys(), |settings| &mut settings.population)
        .with_optional_table("accuracy", define_classification_keys(1), |settings| &mut settings.accuracy)
        .with_optional_table("shuffle", define_classification_keys(2), |settings| &mut settings.shuffle)
        .with_optional_table("saturation", define_saturation_keys(), |settings| &mut settings.saturation)
        .with_table("cluster", define_cluster_keys(), |settings| &mut settings.cluster)
}

#[rustfmt::skip]
fn define_data_keys() -> KeyTable<Data> {
    KeyTable::<Data>::new()
        .with_key("seed", ValueType::integer(0..=u64::MAX), |data| &mut data.seed,
            "The seed of folds, subsets, and the selection of stimuli and neurons.")
        .with_key("source", ValueType::data_source(), |data| &mut data.source,
            "\"cifar10\", \"gratings\", \"sweep:ID\", or a path relative to this file.")
        .with_key("folds", ValueType::integer(1..=MAX_FOLDS), |data| &mut data.fold_count,
            "The number of cross-validation folds. 1 uses the data set's predefined train/test split.")
        .with_key("limit", ValueType::integer(2..=MAX_IMAGES).into_optional(), |data| &mut data.image_limit,
            "The image count of a class-balanced subset.")
}

#[rustfmt::skip]
fn define_model_keys() -> KeyTable<Model> {
    KeyTable::<Model>::new()
        .with_key("channels", ValueType::layer_groups(), |model| &mut model.channels,
            "The channel count of each layer, in groups. A max pool follows each group.")
        .with_key("dropout", ValueType::dropout(), |model| &mut model.dropout,
            "The dropout rate after every layer but the last, or one rate per layer.")
        .with_key("noise", ValueType::choice(), |model| &mut model.noise,
            "The noise type.")
        .with_key("weights", ValueType::path().into_optional(), |model| &mut model.weights_path,
            "A safetensors file of weights to measure instead of training.")
}

#[rustfmt::skip]
fn define_train_keys() -> KeyTable<Train> {
    let mut augment_schema = build_union_schema(ValueType::boolean().schema, AUGMENT_KEYS.build_object_schema());
    augment_schema["description"] = json!(
        "true is the paper's augmentation, and the default for CIFAR-10 and the built-in gratings. Other data defaults to false."
    );
    KeyTable::<Train>::new()
        .with_key("epochs", ValueType::integer(0..=MAX_EPOCHS), |train| &mut train.epoch_count,
            "The number of passes over the training images.")
        .with_key("batch_size", ValueType::integer(1..=65_536), |train| &mut train.batch_size,
            "The number of images in each optimizer step.")
        .with_key("learning_rate", ValueType::number(1e-30..=1e30), |train| &mut train.learning_rate,
            "Adam's learning rate.")
        .with_key("l2", ValueType::number(0.0..=1e30), |train| &mut train.l2,
            "The coefficient of the kernels' sum of squares in the loss.")
        .with_merging_key("augment", augment_schema, set_augment, |train| train.augment.to_json())
        .with_table("augment", define_augment_keys(), |train| &mut train.augment)
}

#[rustfmt::skip]
fn define_augment_keys() -> KeyTable<AugmentSetting> {
    KeyTable::<AugmentSetting>::new()
        .with_key("flip", ValueType::boolean().into_optional(), |augment| &mut augment.flip,
            "Whether to mirror half of the training images left to right.")
        .with_key("rotation", ValueType::number(0.0..=180.0).into_optional(), |augment| &mut augment.rotation,
            "The maximum rotation, in degrees.")
        .with_key("shift", ValueType::number(0.0..=0.5).into_optional(), |augment| &mut augment.shift,
            "The maximum shift, as a fraction of the image's side length.")
}

#[rustfmt::skip]
fn define_scope_keys() -> KeyTable<Scope> {
    let epoch_list_type = ValueType::integer(0..=MAX_EPOCHS).into_list(MAX_MEASURED_EPOCHS);
    let rate_list_type = ValueType::rate().into_list(MAX_CONDITIONS);
    KeyTable::<Scope>::new()
        .with_key("epochs", epoch_list_type.into_optional(), |scope| &mut scope.epochs,
            "The epochs to measure, where 0 is before training. The default is the last.")
        .with_key("folds", ValueType::fold_list(), |scope| &mut scope.folds,
            "The folds to measure, counted from 0. The default is all.")
        .with_key("test_dropout", rate_list_type.into_optional(), |scope| &mut scope.test_dropout,
            "The dropout rates to measure at. The default is the training rate.")
}

#[rustfmt::skip]
fn define_variability_keys() -> KeyTable<Variability> {
    let create_level_list_type = || ValueType::number(0.0..=1000.0).into_list(MAX_CONDITIONS);
    KeyTable::<Variability>::new()
        .with_flattened_keys(define_scope_keys(), |analysis| &mut analysis.scope)
        .with_key("stimuli", ValueType::stimulus_source(), |analysis| &mut analysis.stimuli,
            "A number of test images, the name of a [stimuli.NAME] set, or a directory.")
        .with_key("trials", ValueType::integer(2..=MAX_TRIALS), |analysis| &mut analysis.trial_count,
            "The number of trials per stimulus.")
        .with_key("contrast", create_level_list_type(), |analysis| &mut analysis.contrast,
            "The factors that multiply the normalized image.")
        .with_key("input_noise", create_level_list_type(), |analysis| &mut analysis.input_noise,
            "The standard deviations of the noise that is added to the image.")
        .with_key("input_noise_per_trial", ValueType::boolean(), |analysis| &mut analysis.input_noise_per_trial,
            "Whether to sample input noise for each trial, rather than once per stimulus.")
}

#[rustfmt::skip]
fn define_population_keys() -> KeyTable<Population> {
    KeyTable::<Population>::new()
        .with_flattened_keys(define_variability_keys(), |analysis| &mut analysis.variability)
        .with_key("parameter", ValueType::string().into_optional(), |analysis| &mut analysis.parameter,
            "The stimulus parameter for which Fisher information is computed.")
}

#[rustfmt::skip]
fn define_classification_keys<const DEFAULT_TRIAL_COUNT: usize>(
    min_trial_count: u64,
) -> KeyTable<Classification<DEFAULT_TRIAL_COUNT>> {
    KeyTable::<Classification<DEFAULT_TRIAL_COUNT>>::new()
        .with_flattened_keys(define_scope_keys(), |analysis| &mut analysis.scope)
        .with_key("images", ValueType::integer(1..=MAX_IMAGES), |analysis| &mut analysis.image_count,
            "The number of test images.")
        .with_key("trials", ValueType::integer(min_trial_count..=MAX_TRIALS), |analysis| &mut analysis.trial_count,
            "The number of trials per image.")
}

#[rustfmt::skip]
fn define_saturation_keys() -> KeyTable<Saturation> {
    let population_size_list_type = ValueType::integer(1..=MAX_CHANNELS).into_list(MAX_CONDITIONS);
    KeyTable::<Saturation>::new()
        .with_flattened_keys(define_scope_keys(), |analysis| &mut analysis.scope)
        .with_key("neurons", population_size_list_type.into_optional(), |analysis| &mut analysis.neuron_counts,
            "The population sizes, at most the last layer's channel count.")
        .with_key("subsets", ValueType::integer(1..=100), |analysis| &mut analysis.subset_count,
            "The number of random populations of each size.")
        .with_key("train_images", ValueType::integer(2..=MAX_IMAGES), |analysis| &mut analysis.train_image_count,
            "The number of images on which the decoders are fitted.")
        .with_key("test_images", ValueType::integer(1..=MAX_IMAGES), |analysis| &mut analysis.test_image_count,
            "The number of test images.")
        .with_key("trials", ValueType::integer(2..=10_000), |analysis| &mut analysis.trial_count,
            "The number of trials per image.")
}

#[rustfmt::skip]
fn define_cluster_keys() -> KeyTable<Cluster> {
    KeyTable::<Cluster>::new()
        .with_key("kind", ValueType::choice(), |cluster| &mut cluster.kind,
            "The launcher that starts workers.")
        .with_key("workers", ValueType::integer(0..=10_000).into_optional(), |cluster| &mut cluster.worker_count,
            "The maximum number of processes, jobs or pods. With 0, workers must be started manually.")
        .with_key("device", ValueType::choice(), |cluster| &mut cluster.compute.device,
            "The compute device. \"cuda\" is an error without a usable GPU.")
        .with_key("backend", ValueType::choice(), |cluster| &mut cluster.compute.backend,
            "The back end: \"native\" runs on CPUs, and \"tch\" uses libtorch.")
        .with_key("precision", ValueType::choice(), |cluster| &mut cluster.compute.precision,
            "The numeric precision. \"auto\" selects the fastest.")
        .with_table("slurm", define_slurm_keys(), |cluster| &mut cluster.slurm)
        .with_table("kubernetes", define_kubernetes_keys(), |cluster| &mut cluster.kubernetes)
}

#[rustfmt::skip]
fn define_resource_keys() -> KeyTable<Resources> {
    let gpu_count_type = ValueType::integer(0..=1)
        .with_suggested_fix("specify 0 or 1: a worker uses one GPU, so increase `cluster.workers` instead");
    KeyTable::<Resources>::new()
        .with_key("gpus", gpu_count_type.into_optional(), |resources| &mut resources.gpu_count,
            "The number of GPUs for each worker.")
        .with_key("cpus", ValueType::integer(1..=1024), |resources| &mut resources.cpu_count,
            "The number of CPU cores for each worker.")
        .with_key("memory", ValueType::memory_mib(), |resources| &mut resources.memory_mib,
            "The memory for each worker, such as \"8G\".")
}

#[rustfmt::skip]
fn define_slurm_keys() -> KeyTable<Slurm> {
    KeyTable::<Slurm>::new()
        .with_key("partition", ValueType::string().into_optional(), |slurm| &mut slurm.partition,
            "The value of sbatch's --partition.")
        .with_key("account", ValueType::string().into_optional(), |slurm| &mut slurm.account,
            "The value of sbatch's --account.")
        .with_key("qos", ValueType::string().into_optional(), |slurm| &mut slurm.qos,
            "The value of sbatch's --qos.")
        .with_key("gpu_type", ValueType::string().into_optional(), |slurm| &mut slurm.gpu_type,
            "The GPU type to request from Slurm.")
        .with_flattened_keys(define_resource_keys(), |slurm| &mut slurm.resources)
        .with_key("time", ValueType::time_limit_minutes(), |slurm| &mut slurm.time_limit_minutes,
            "The time limit of each job: minutes, \"H:MM:SS\" or \"DAYS-HOURS\".")
        .with_key("setup", ValueType::shell_lines(), |slurm| &mut slurm.setup_commands,
            "Shell commands that run before the worker starts.")
        .with_key("options", ValueType::sbatch_options(), |slurm| &mut slurm.sbatch_options,
            "Additional sbatch options for worker jobs.")
        .with_key("coordinator", ValueType::boolean(), |slurm| &mut slurm.run_coordinator_as_job,
            "Whether the coordinator also runs as a job.")
        .with_key("coordinator_options", ValueType::sbatch_options(), |slurm| &mut slurm.coordinator_options,
            "Additional sbatch options for the coordinator's job.")
}

#[rustfmt::skip]
fn define_kubernetes_keys() -> KeyTable<Kubernetes> {
    KeyTable::<Kubernetes>::new()
        .with_key("image", ValueType::string().into_optional(), |kubernetes| &mut kubernetes.image,
            "The worker's container image.")
        .with_flattened_keys(define_resource_keys(), |kubernetes| &mut kubernetes.resources)
        .with_key("node_selector", ValueType::labels(), |kubernetes| &mut kubernetes.node_selector,
            "The pod spec's nodeSelector.")
        .with_key("tolerations", ValueType::object_list(), |kubernetes| &mut kubernetes.tolerations,
            "The pod spec's tolerations.")
        .with_key("pod", ValueType::object(), |kubernetes| &mut kubernetes.pod_overrides,
            "Additional fields of the pod spec.")
        .with_key("container", ValueType::object(), |kubernetes| &mut kubernetes.container_overrides,
            "Additional fields of the container spec.")
}

#[rustfmt::skip]
fn define_image_set_keys() -> KeyTable<StimulusSet> {
    KeyTable::<StimulusSet>::new()
        .with_key("source", ValueType::path().into_optional(), |set| &mut set.source_path,
            "A directory, archive or array of images. Without it, the set consists of gratings.")
        .with_key("table", ValueType::path().into_optional(), |set| &mut set.table_path,
            "A CSV file of the images' parameters.")
        .with_key("resize", ValueType::boolean(), |set| &mut set.resize,
            "Whether to crop and scale the images to the network's input size.")
}

#[rustfmt::skip]
fn define_grating_keys() -> KeyTable<StimulusSet> {
    KeyTable::<StimulusSet>::new()
        .with_key("orientation", ValueType::grating_levels(-360.0..=360.0), |set| &mut set.orientation,
            "The orientations, in degrees.")
        .with_key("frequency", ValueType::grating_levels(0.0..=512.0), |set| &mut set.frequency,
            "The spatial frequencies, in cycles per image width.")
        .with_key("phase", ValueType::grating_levels(-360.0..=360.0), |set| &mut set.phase,
            "The phases, in degrees.")
        .with_key("contrast", ValueType::grating_levels(0.0..=1.0), |set| &mut set.contrast,
            "The amplitudes.")
        .with_key("size", ValueType::grating_levels(0.001..=4.0), |set| &mut set.size,
            "The aperture diameters, as fractions of the image width.")
}

/// Sets `train.augment`. A table occurs only in a grid axis, since the parser flattens all others to dotted keys.
fn set_augment(train: &mut Train, value: &Value) -> ParseResult<()> {
    const SUGGESTED_FIX: &str =
        "specify true, false, or a table such as { flip = false, rotation = 15, shift = 0.1 }";
    match &value.kind {
        ValueKind::Boolean(true) => train.augment = Augmentation::PAPER.into(),
        ValueKind::Boolean(false) => train.augment = Augmentation::NONE.into(),
        ValueKind::Table(entries) => {
            for Entry { key: name, key_span, value } in entries {
                let Some(key) = AUGMENT_KEYS.find_key(name) else {
                    return Err(ValueError::new(
                        key_span,
                        format!("has the unknown key `{name}`"),
                        SUGGESTED_FIX,
                    ));
                };
                key.set_value(&mut train.augment, value).map_err(|error| ValueError {
                    problem: format!("key `{name}` {}", error.problem),
                    ..error
                })?;
            }
        }
        _ => return Err(value.create_error(SUGGESTED_FIX)),
    }
    Ok(())
}
