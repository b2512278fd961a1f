//! Presents stimuli to a network and records the layers that vary between trials.

use std::ops::Range;

use anyhow::Result;
use mcctl_backend_api::{Sampler, TrialBatch};
use mcctl_data::StimulusImages;
use mcctl_model::LayerInfo;
use mcctl_spec::random::{RngKey, RngPurpose};
use mcctl_spec::{CostModel, Stimuli, StimulusConfig};
use mcctl_stats::factor::{MAX_FACTOR_NEURONS, MIN_FACTOR_NEURONS};
use mcctl_task_memory::batching::BatchPlan;
use ndarray::{Array3, Array4, ArrayViewMut3, Axis};

use crate::context::{InputBatch, TaskContext, ensure_finite};

/// The stimulus index of the blank image, which selects its noise key.
pub const BLANK_INDEX: usize = usize::MAX;

const _: () = assert!(CostModel::MIN_FACTOR_FIT_NEURONS == MIN_FACTOR_NEURONS);

/// Selects the sampler method, and so the units that are recorded in each block.
pub type UnitSelector = fn(&dyn Sampler, &TrialBatch) -> Result<Vec<Array3<f32>>>;

/// Records one center unit per channel.
pub const CENTER_UNIT_SELECTOR: UnitSelector =
    |sampler, trial_batch| sampler.sample_center_units(trial_batch);

/// One stimulus condition of an analysis, with its sampler.
pub struct Condition<'a> {
    pub context: &'a TaskContext<'a>,
    pub trial_count: usize,
    /// Indices into `images`.
    pub stimulus_indices: Vec<usize>,
    /// In the order of per-layer results.
    pub layers: Vec<RecordedLayer>,
    /// Whether this is the measurement's first shard, which also samples the blank.
    is_first_shard: bool,
    sampler: Box<dyn Sampler>,
    images: StimulusImages,
    stimulus_config: StimulusConfig,
}

/// A recorded layer and its neuron sample.
pub struct RecordedLayer {
    pub info: LayerInfo,
    /// The neurons used for factor analysis.
    pub factor_neuron_indices: Vec<usize>,
}

impl<'a> Condition<'a> {
    /// Loads the stimuli in `shard`, creates the sampler, and selects the factor analysis neurons.
    pub fn new(
        context: &'a TaskContext,
        stimulus_config: StimulusConfig,
        test_dropout: Option<f64>,
        shard: Range<usize>,
    ) -> Result<Self> {
        let is_first_shard = shard.start == 0;
        let (images, stimulus_indices) = match stimulus_config.stimuli {
            Stimuli::TestImages(_) => {
                (context.images.clone().into(), context.fold.test_indices[shard].to_vec())
            }
            Stimuli::Stored { images_digest, .. } => {
                (StimulusImages::decode(context.inputs.get_blob(images_digest)?)?, shard.collect())
            }
        };
        let sampler = context.create_sampler(test_dropout)?;
        let sample_neurons = |info: LayerInfo| {
            let key = context.derive_data_key(RngPurpose::Neurons).fold_in(info.block_index());
            RecordedLayer {
                factor_neuron_indices: key.sorted_sample(info.neuron_count(), MAX_FACTOR_NEURONS),
                info,
            }
        };
        Ok(Self {
            context,
            trial_count: stimulus_config.trial_count,
            stimulus_indices,
            layers: context.network.list_recorded_layers().into_iter().map(sample_neurons).collect(),
            is_first_shard,
            sampler,
            images,
            stimulus_config,
        })
    }

    /// Sets the progress total and returns the stimulus indices, followed by [`BLANK_INDEX`] in the first
    /// shard.
    pub fn start_progress(&self) -> Vec<usize> {
        let stimulus_indices = Vec::from_iter(
            self.stimulus_indices.iter().copied().chain(self.is_first_shard.then_some(BLANK_INDEX)),
        );
        self.context.progress.set_total_count(stimulus_indices.len() * self.trial_count);
        stimulus_indices
    }

    /// Returns how this condition's stimuli are grouped into sampler calls.
    pub fn get_batch_plan(&self) -> BatchPlan {
        BatchPlan::new(&*self.sampler, self.trial_count)
    }

    /// Returns one array of shape `[stimulus, trial, unit]` per recorded layer.
    pub fn sample_layer_responses(
        &self,
        stimulus_indices: &[usize],
        trial_range: Range<usize>,
        select_units: UnitSelector,
    ) -> Result<Vec<Array3<f32>>> {
        let mut block_responses = match self.stimulus_config.input_noise_per_trial {
            true => self.sample_noisy_trials(stimulus_indices, trial_range.clone(), select_units)?,
            false => {
                let input_batch = self.build_input_batch(
                    stimulus_indices.iter().map(|&stimulus_index| (stimulus_index, None)).collect(),
                );
                select_units(&*self.sampler, &input_batch.view_trials(trial_range.clone()))?
            }
        };
        self.context.progress.advance(stimulus_indices.len() * trial_range.len())?;
        let take_responses =
            |layer: &RecordedLayer| std::mem::take(&mut block_responses[layer.info.block_index()]);
        Ok(self.layers.iter().map(take_responses).map(ensure_finite).collect::<Result<_, _>>()?)
    }

    /// With per-trial input noise every trial has a different image, so each is sampled as a one-trial
    /// stimulus.
    fn sample_noisy_trials(
        &self,
        stimulus_indices: &[usize],
        trial_range: Range<usize>,
        select_units: UnitSelector,
    ) -> Result<Vec<Array3<f32>>> {
        let presentations = Vec::from_iter(itertools::iproduct!(
            stimulus_indices.iter().copied(),
            trial_range.clone().map(Some)
        ));
        let sample_chunk = |chunk: &[_]| {
            select_units(&*self.sampler, &self.build_input_batch(chunk.to_vec()).view_trials(0..1))
        };
        let chunks = presentations
            .chunks(self.sampler.get_batch_size())
            .map(sample_chunk)
            .collect::<Result<Vec<_>>>()?;
        let reshape_layer = |layer_responses: Array3<f32>| {
            let shape = (stimulus_indices.len(), trial_range.len(), layer_responses.len_of(Axis(2)));
            Ok(layer_responses.into_shape_clone(shape)?)
        };
        concatenate_layers(&chunks, Axis(0))?.into_iter().map(reshape_layer).collect()
    }

    /// Each element of `presentations` is a stimulus index and, with per-trial input noise, a trial index.
    fn build_input_batch(&self, presentations: Vec<(usize, Option<usize>)>) -> InputBatch {
        let derive_key = |key: RngKey, (stimulus_index, trial): (usize, Option<usize>)| {
            trial.map_or(key.fold_in(stimulus_index), |trial| key.fold_in(stimulus_index).fold_in(trial))
        };
        let shape = self.images.shape();
        let mut images = Array4::zeros((presentations.len(), shape.height, shape.width, shape.channel_count));
        for (image, &presentation) in images
            .outer_iter_mut()
            .zip(&presentations)
            .filter(|(_, presentation)| presentation.0 != BLANK_INDEX)
        {
            self.render_stimulus(
                image,
                presentation.0,
                derive_key(self.context.derive_data_key(RngPurpose::InputNoise), presentation),
            );
        }
        let noise_key = self.context.derive_model_key(RngPurpose::VariabilityMasks);
        InputBatch {
            images,
            noise_keys: presentations
                .into_iter()
                .map(|presentation| derive_key(noise_key, presentation))
                .collect(),
        }
    }

    fn render_stimulus(&self, mut image: ArrayViewMut3<f32>, stimulus_index: usize, noise_key: RngKey) {
        let StimulusConfig { contrast, input_noise, .. } = self.stimulus_config;
        for (index, (value, pixel)) in
            (0..).zip(image.iter_mut().zip(self.images.gather_normalized(&[stimulus_index])))
        {
            let noise = if input_noise > 0.0 { input_noise * noise_key.normal(index) } else { 0.0 };
            *value = contrast as f32 * pixel + noise as f32;
        }
    }
}

/// Concatenates each layer's arrays from `chunks` along `axis`.
pub fn concatenate_layers(chunks: &[Vec<Array3<f32>>], axis: Axis) -> Result<Vec<Array3<f32>>> {
    let concatenate_layer = |layer_index: usize| {
        ndarray::concatenate(axis, &Vec::from_iter(chunks.iter().map(|chunk| chunk[layer_index].view())))
    };
    Ok((0..chunks.first().map_or(0, Vec::len)).map(concatenate_layer).collect::<Result<_, _>>()?)
}
