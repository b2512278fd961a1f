//! Generates the methods paragraph from the plan and the stored results.

use itertools::Itertools;
use mcctl_spec::settings::NoiseKind;
use mcctl_spec::{Analysis, Augmentation, Hardware, Stimuli, StimulusConfig, VERSION, WeightSource};
use mcctl_stats::factor::{FACTOR_COUNT, MAX_FACTOR_NEURONS};
use mcctl_stats::{AccuracyCounts, ShuffleCounts};

use crate::formatting::{format_count, format_exact, format_labeled_list, format_list};
use crate::groups::{AnalysisOutput, DecoderResults, LayerPopulations, LayerSummaries, ModelGroup};
use crate::status::describe_duplicates;

/// A longer list of epochs is abbreviated to its length and range.
const MAX_LISTED_EPOCHS: usize = 25;

/// Describes `group`'s network, data, training, analyses and provenance.
pub fn build_methods_paragraph(group: &ModelGroup) -> String {
    let analysis_descriptions = [
        describe_analysis::<LayerSummaries>(group),
        describe_analysis::<LayerPopulations>(group),
        describe_analysis::<AccuracyCounts>(group),
        describe_analysis::<ShuffleCounts>(group),
        describe_analysis::<DecoderResults>(group),
    ];
    let sentences = [describe_network(group), describe_data(group)]
        .into_iter()
        .chain(describe_duplicates(&group.results.plan))
        .chain([describe_training(group)]);
    sentences.chain(analysis_descriptions.into_iter().flatten()).chain([describe_provenance(group)]).join(" ")
}

fn describe_network(group: &ModelGroup) -> String {
    let architecture = &group.training_config.architecture;
    let pooled_layer_numbers = architecture.channels.iter().scan(0, |layer_count, block| {
        *layer_count += block.len();
        Some(*layer_count)
    });
    let dropout_description =
        match architecture.get_common_dropout_rate().filter(|_| group.has_default_dropout_sites()) {
            Some(0.0) => "The network had no dropout in training".into(),
            Some(rate) => {
                format!("Dropout at a rate of {} followed every layer but the last", format_exact(rate))
            }
            None => format!(
                "The dropout rates after the layers were {}",
                format_list(architecture.dropout.iter().map(|&rate| format_exact(rate)))
            ),
        };
    let noise_description = match architecture.noise {
        NoiseKind::Dropout => "",
        NoiseKind::Channel => ", and dropped entire feature maps",
        NoiseKind::Gaussian => ", as multiplicative Gaussian noise of variance rate / (1 − rate)",
    };
    format!(
        "Following Pan, Coen-Cagli and Schwartz (2021, doi:10.1101/2021.08.19.457035), we used a network of {} \
         (3 × 3; {} channels), each followed by a ReLU and batch normalization, with 2 × 2 max pooling after {}, \
         and one dense output layer. {dropout_description}{noise_description}. Dropout remained enabled at test time, with batch normalization's statistics \
         fixed, so that each pass of an image was one trial.",
        format_count(group.count_layers(), "convolution"),
        format_list(architecture.channels.concat()),
        format_labeled_list("layer", &pooled_layer_numbers.collect_vec()),
    )
}

fn describe_data(group: &ModelGroup) -> String {
    let (plan, split) = (&group.results.plan, &group.training_config.split);
    let (data, fold_count) = (&plan.data, plan.fold_count);
    let split_description = if fold_count == 1 {
        "in their original split".into()
    } else {
        format!("split into {fold_count} folds, each")
    };
    format!(
        "The data were {} images ({}, {} classes) from {}, {split_description} with {} for training and {} for testing (data seed {}; \
         BLAKE3 hash of the decoded data {}).",
        data.image_count,
        data.shape,
        data.class_names.len(),
        if data.is_cifar10() { "CIFAR-10" } else { &data.source },
        split.train_image_count(),
        split.test_range.len(),
        split.seed,
        data.digest
    )
}

fn describe_training(group: &ModelGroup) -> String {
    let seeds = group.models.keys().map(|replicate| replicate.0).dedup().collect_vec();
    let seeds_text = format_labeled_list("seed", &seeds);
    let augmentation_description = match group.training_config.augmentation {
        Augmentation::NONE => "without augmentation".into(),
        augmentation => format!("with random augmentation ({augmentation})"),
    };
    match group.training_config.weight_source {
        WeightSource::Imported(weights_digest) => {
            format!("The weights were imported (hash {weights_digest}), and masks sampled from {seeds_text}.")
        }
        WeightSource::Trained(optimizer) => format!(
            "From Xavier-uniform weights ({seeds_text}), we trained for {} with Adam (learning rate {}, batches of {}, \
             L2 coefficient {} on the convolution kernels), {augmentation_description}.",
            format_count(group.last_epoch as usize, "epoch"),
            format_exact(optimizer.learning_rate),
            optimizer.batch_size,
            format_exact(optimizer.l2)
        ),
    }
}

fn describe_analysis<T: AnalysisOutput>(group: &ModelGroup) -> Option<String> {
    let epoch_series = group.select_baseline::<T>();
    let epochs = epoch_series.list_measured_epochs();
    let last_epoch = *epochs.last()?;
    let procedure_description = match &epoch_series.iter_measurements(last_epoch).next()?.1.condition.analysis
    {
        Analysis::Variability(stimulus_config) => format!(
            "we recorded the center unit of each feature map after the ReLU, for {}. Fano \
             factors are geometric means over neurons and stimuli; noise correlations are Pearson correlations over \
             trials, averaged over stimuli and then pairs. For each stimulus we fitted {FACTOR_COUNT} factors by maximum \
             likelihood to the correlations of up to {MAX_FACTOR_NEURONS} neurons, excluding those active in under 10% \
             of trials",
            describe_stimuli(stimulus_config)
        ),
        Analysis::Population { stimulus_config, .. } => format!(
            "we used {} for cross-validated factor analysis of the residuals (Williamson et al. 2016), principal angles \
             between noise and signal subspaces, and, where the stimuli have a parameter, bias-corrected linear Fisher \
             information (Kanitscheider et al. 2015)",
            describe_stimuli(stimulus_config)
        ),
        Analysis::Accuracy { image_count, trial_count } => {
            format!(
                "we measured accuracy on {} of each of {image_count} test images",
                format_count(*trial_count, "trial")
            )
        }
        Analysis::Shuffle { image_count, trial_count } => format!(
            "we compared single-trial accuracy on {trial_count} trials of each of {image_count} test images, with and without \
             permuting the trials of every unit in the last layer"
        ),
        Analysis::Saturation {
            neuron_counts,
            subset_count,
            train_image_count,
            test_image_count,
            trial_count,
        } => format!(
            "we fitted one-versus-rest linear SVMs (squared hinge, C = 1) to {} of the last layer's neurons ({} of each \
             size), on {trial_count} trials of each of {train_image_count} training images, and tested them on {test_image_count} \
             test images, with trials intact or shuffled",
            format_list(neuron_counts),
            format_count(*subset_count, "subset")
        ),
    };
    let epoch_description = match epochs.len() {
        ..=MAX_LISTED_EPOCHS => format_labeled_list("epoch", &epochs),
        epoch_count => format!("{epoch_count} epochs from {} to {last_epoch}", epochs[0]),
    };
    let mut rate_levels = group.select_levels::<T>(|condition| condition.dropout_rate.as_mut());
    rate_levels.retain(|(_, level_series)| {
        level_series.condition.sampling == epoch_series.condition.sampling
            && level_series.list_measured_epochs() == epochs
    });
    let rates_text = match &rate_levels[..] {
        [] => epoch_series.condition.dropout_rate.map_or("as in training".into(), format_exact),
        _ => format_list(rate_levels.iter().map(|level| format_exact(level.0))),
    };
    Some(format!(
        "At {epoch_description} ({}; test dropout {rates_text}), {procedure_description}.",
        format_count(epoch_series.iter_measurements(last_epoch).count(), "network")
    ))
}

fn describe_stimuli(StimulusConfig { stimuli, trial_count, .. }: &StimulusConfig) -> String {
    match stimuli {
        Stimuli::TestImages(image_count) => {
            format!("{trial_count} trials of each of {image_count} test images")
        }
        Stimuli::Stored { images_digest, count } => {
            format!("{trial_count} trials of each of {count} supplied images (hash {images_digest})")
        }
    }
}

fn describe_provenance(group: &ModelGroup) -> String {
    let iter_models = || group.models.values().flatten();
    let hardware = iter_models().flat_map(|model| model.hardware_usage.keys()).sorted().dedup();
    let devices_text = format_list(hardware.map(|Hardware { device, model, backend, precision }| {
        format!("{model} ({device}, {backend} back end, {precision})")
    }));
    let versions_text = format_list(iter_models().flat_map(|model| &model.mcctl_versions).sorted().dedup());
    let attribution = match devices_text.as_str() {
        "" => "Nothing has been computed yet; this report is from".into(),
        _ => format!("Results were computed by mcctl {versions_text} on {devices_text}, and aggregated by"),
    };
    format!(
        "Intervals are Student's 95% intervals over seeds where there are several, else over folds, truncated to the \
         statistic's range; those of a single network are over stimuli, and describe only that network. \
         {attribution} mcctl {VERSION}."
    )
}
