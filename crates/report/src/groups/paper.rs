//! Describes how a sweep deviates from the paper, whose settings are the sweep file's defaults.

use mcctl_spec::settings::{Choice, Settings, StimulusSource, Train, Variability};
use mcctl_spec::{Architecture, Augmentation, DataSummary};

use super::epoch_series::LayerSummaries;
use super::model_group::ModelGroup;
use super::sample::compute_mean;
use crate::formatting::{format_count, format_exact, format_list};

const CIFAR10_IMAGE_COUNT: usize = 60_000;

/// A setting's name, its actual value, and its value in the paper.
type SettingComparison = (&'static str, f64, f64);

/// Returns `None` if `data` is all of CIFAR-10.
pub fn describe_data_deviation(data: &DataSummary) -> Option<String> {
    let DataSummary { source, image_count, .. } = data;
    match (data.is_cifar10(), *image_count) {
        (true, CIFAR10_IMAGE_COUNT) => None,
        (true, _) => {
            Some(format!("The sweep uses {image_count} of CIFAR-10's {CIFAR10_IMAGE_COUNT} images."))
        }
        _ => Some(format!(
            "The data are {image_count} images from {source}, not the published CIFAR-10 archive."
        )),
    }
}

/// Returns one sentence for each architecture or training setting of `group` that differs from the paper's.
pub fn list_training_deviations(group: &ModelGroup) -> Vec<String> {
    let paper_settings = Settings::default();
    let (actual, expected) =
        (&group.training_config.architecture, paper_settings.build_architecture(&group.results.plan.data));
    let mut deviations = Vec::new();
    if actual.channels != expected.channels {
        deviations.push(format!("The channels are {:?}, not {:?}.", actual.channels, expected.channels));
    }
    if actual.get_common_dropout_rate() != expected.get_common_dropout_rate()
        || !group.has_default_dropout_sites()
    {
        let rates_text = format_list(actual.dropout.iter().map(|&rate| format_exact(rate)));
        let paper_rate_text = format_exact(expected.dropout[0]);
        deviations.push(format!(
            "The dropout rates are {rates_text}, not {paper_rate_text} after every layer but the last."
        ));
    }
    if actual.noise != expected.noise {
        deviations.push(format!("The noise is {:?}, not per-unit dropout.", actual.noise.as_str()));
    }
    if group.get_optimizer().is_none() {
        deviations
            .push("The weights were imported, so their training is unknown; they count as epoch 0.".into());
    }
    if group.training_config.augmentation != Augmentation::PAPER {
        deviations.push(format!(
            "The augmentation is {}; the paper's is {}.",
            group.training_config.augmentation,
            Augmentation::PAPER
        ));
    }
    deviations.extend(describe_differences(list_training_settings(group)));
    deviations
}

/// Sums the absolute log ratios of `group`'s size, dropout rate and training settings to the paper's.
pub fn compute_distance(group: &ModelGroup) -> f64 {
    let (actual, expected) = (
        &group.training_config.architecture,
        Settings::default().build_architecture(&group.results.plan.data),
    );
    let compute_size_and_rate = |architecture: &Architecture| {
        [architecture.channels.iter().flatten().sum::<usize>() as f64, compute_mean(&architecture.dropout)]
    };
    let network_settings = compute_size_and_rate(actual).into_iter().zip(compute_size_and_rate(&expected));
    let setting_pairs = network_settings
        .chain(list_training_settings(group).into_iter().map(|(_, actual, expected)| (actual, expected)));
    setting_pairs.map(|(actual, expected)| (actual / expected).max(f64::MIN_POSITIVE).ln().abs()).sum()
}

fn list_training_settings(group: &ModelGroup) -> Vec<SettingComparison> {
    let (Some(optimizer), paper_settings) = (group.get_optimizer(), Train::default()) else {
        return Vec::new();
    };
    vec![
        ("number of epochs", group.last_epoch.into(), paper_settings.epoch_count.into()),
        ("learning rate", optimizer.learning_rate, paper_settings.learning_rate),
        ("L2 coefficient", optimizer.l2, paper_settings.l2),
        ("batch size", optimizer.batch_size as f64, paper_settings.batch_size as f64),
    ]
}

/// Returns one sentence for each setting of `group`'s baseline variability measurement that differs from the paper's.
pub fn list_sampling_deviations(group: &ModelGroup) -> Vec<String> {
    let epoch_series = group.select_baseline::<LayerSummaries>();
    let Some(condition) = epoch_series.planned_conditions.last() else { return Vec::new() };
    let (paper_settings, test_condition) = (Variability::default(), epoch_series.condition);
    let mut deviations = Vec::from_iter(describe_differences([
        ("contrast", test_condition.contrast, paper_settings.contrast[0]),
        ("input noise", test_condition.input_noise, paper_settings.input_noise[0]),
        ("number of trials", condition.analysis.trial_count() as f64, paper_settings.trial_count as f64),
    ]));
    if condition.analysis.get_stored_stimuli_digest().is_some() {
        deviations.push("The stimuli are a supplied set, not test images.".into());
    } else if let StimulusSource::TestImages(stimulus_count) = paper_settings.stimuli {
        deviations.extend(describe_differences([(
            "number of stimuli",
            condition.analysis.stimulus_count() as f64,
            stimulus_count as f64,
        )]));
    }
    if !condition.is_training_rate {
        deviations.push(format!(
            "The network is measured at {}, not at its training rate.",
            test_condition.describe_dropout()
        ));
    }
    if condition.epoch != group.last_epoch {
        let epoch_count_text = format_count(group.last_epoch as usize, "epoch");
        deviations.push(format!(
            "The network trains for {epoch_count_text}, but is last measured at epoch {}.",
            condition.epoch
        ));
    }
    if test_condition.dropout_rate == Some(0.0) {
        deviations.push(
            "Without dropout every trial is the same, so statistics of variability are undefined.".into(),
        );
    }
    deviations
}

fn describe_differences(
    settings: impl IntoIterator<Item = SettingComparison>,
) -> impl Iterator<Item = String> {
    let differing_settings = settings.into_iter().filter(|(_, actual, expected)| actual != expected);
    differing_settings.map(|(name, actual, expected)| {
        format!("The {name} is {}, not {}.", format_exact(actual), format_exact(expected))
    })
}
