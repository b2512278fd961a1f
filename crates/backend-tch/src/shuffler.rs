//! The shuffle test: computes logits from last-block units whose trials are permuted independently.

use anyhow::{Result, ensure};
use mcctl_backend_api::{ShuffledLogits, Shuffler, TrialBatch};
use ndarray::ArrayView2;
use tch::{Kind, Tensor};

use crate::inference_model::InferenceModel;
use crate::tensors::{ImmutableTensor, download_trials, slice_dimension, split_into_chunks, to_torch_shape};

/// The libtorch implementation of [`Shuffler`].
pub struct TchShuffler<'a> {
    model: &'a InferenceModel,
    /// `[trial, unit]`.
    permutations: ImmutableTensor,
    trial_count: usize,
}

impl<'a> TchShuffler<'a> {
    /// Uploads `permutations[trial, unit]` to the device of `model`.
    pub fn new(model: &'a InferenceModel, permutations: ArrayView2<i16>) -> Result<Self> {
        // `permutations` is unit-major in memory, and the device transposes it faster than the host.
        let unit_major_permutations = permutations.t();
        let unit_major_permutations = unit_major_permutations.as_standard_layout();
        let upload_permutations = || {
            Ok(model
                .context
                .upload_tensor(
                    unit_major_permutations.as_slice().unwrap_or_default(),
                    unit_major_permutations.shape(),
                )?
                .f_transpose(0, 1)?
                .f_contiguous()?)
        };
        Ok(Self {
            model,
            permutations: model.run_operation(&model.full_plan, upload_permutations)?.into(),
            trial_count: permutations.nrows(),
        })
    }

    /// Permutes each unit's trials in `unit_responses`, `[stimulus * trial, row, column, channel]`, and returns
    /// the logits in chunks. `compute_output` maps the permuted responses to the last block's output.
    fn compute_permuted_logits(
        &self,
        unit_responses: &Tensor,
        noise_keys: &Tensor,
        compute_output: impl Fn(Tensor) -> Result<Tensor>,
    ) -> Result<Vec<Tensor>> {
        let (row_count, height, width, channel_count) = unit_responses.size4()?;
        let (stimulus_count, unit_count) =
            (row_count as usize / self.trial_count, (height * width * channel_count) as usize);
        let unit_responses = unit_responses
            .f_view(to_torch_shape(&[stimulus_count, self.trial_count, unit_count]).as_slice())?;
        let chunk_size = self.model.get_chunk_size(&self.model.full_plan);
        let mut logits = Vec::new();
        for stimulus_range in split_into_chunks(stimulus_count, (chunk_size / self.trial_count).max(1)) {
            for trial_range in split_into_chunks(self.trial_count, chunk_size) {
                let permutations = slice_dimension(
                    &slice_dimension(&self.permutations, 0, trial_range.clone())?,
                    1,
                    0..unit_count,
                )?
                .f_to_kind(Kind::Int64)?;
                let permutations = permutations.f_expand(
                    to_torch_shape(&[stimulus_range.len(), trial_range.len(), unit_count]),
                    false,
                )?;
                let permuted_responses = slice_dimension(&unit_responses, 0, stimulus_range.clone())?
                    .f_gather(1, &permutations, false)?;
                let first_row = stimulus_range.start * self.trial_count + trial_range.start;
                let noise_keys = slice_dimension(
                    noise_keys,
                    1,
                    first_row..first_row + stimulus_range.len() * trial_range.len(),
                )?;
                logits.push(self.model.compute_head_logits(
                    compute_output(permuted_responses.f_view([-1, height, width, channel_count])?)?,
                    &noise_keys,
                )?);
            }
        }
        Ok(logits)
    }
}

impl Shuffler for TchShuffler<'_> {
    fn sample_logits(&self, trials: &TrialBatch) -> Result<ShuffledLogits> {
        ensure!(
            trials.trial_range.len() == self.trial_count,
            "the permutations are for {} trials, but the batch has {}",
            self.trial_count,
            trials.trial_range.len()
        );
        self.model.run_operation(&self.model.full_plan, || self.compute_all_logits(trials))
    }
}

impl TchShuffler<'_> {
    fn compute_all_logits(&self, trials: &TrialBatch) -> Result<ShuffledLogits> {
        let model = self.model;
        let [mut preactivations, mut outputs, mut noise_keys, mut intact_logits] = [const { Vec::new() }; 4];
        model.run_forward_passes(&model.full_plan, trials, |mut pass| {
            let output = model.take_last_output(&mut pass)?;
            intact_logits.push(model.compute_head_logits(output.shallow_clone(), &pass.noise_keys)?);
            preactivations.push(pass.last_preactivations);
            outputs.push(output);
            noise_keys.push(pass.noise_keys);
            Ok(())
        })?;
        let concatenate_chunks =
            |chunks: Vec<Tensor>, dimension| Tensor::f_cat(&chunks, dimension)?.f_contiguous();
        let noise_keys = concatenate_chunks(noise_keys, 1)?;
        // The ReLU is elementwise, so it commutes with the permutation.
        let shuffled_logits = self.compute_permuted_logits(
            &concatenate_chunks(preactivations, 0)?,
            &noise_keys,
            |feature_map| model.compute_last_output(&feature_map),
        )?;
        let shuffled_after_pool_logits =
            self.compute_permuted_logits(&concatenate_chunks(outputs, 0)?, &noise_keys, Ok)?;
        model.context.synchronize()?;
        let download_logits =
            |logits: &[Tensor]| download_trials(logits, trials.noise_keys.len(), self.trial_count);
        Ok(ShuffledLogits {
            intact: download_logits(&intact_logits)?,
            shuffled: download_logits(&shuffled_logits)?,
            shuffled_after_pool: download_logits(&shuffled_after_pool_logits)?,
        })
    }
}
