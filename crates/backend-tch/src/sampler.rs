//! The libtorch implementation of [`Sampler`].

use anyhow::Result;
use mcctl_backend_api::memory::TORCH_CHUNKS_PER_CALL;
use mcctl_backend_api::{Sampler, Shuffler, TrialBatch};
use mcctl_model::Network;
use ndarray::{Array3, ArrayView2};

use crate::device_context::DeviceContext;
use crate::inference_model::InferenceModel;
use crate::shuffler::TchShuffler;
use crate::tensors::download_trials;

/// Samples trials of one network with fixed weights, and copies the results to the host.
pub struct TchSampler {
    model: InferenceModel,
}

impl TchSampler {
    /// Uploads `weights` to the device of `context`.
    pub fn new(context: DeviceContext, network: &Network, weights: &[f32]) -> Result<Self> {
        Ok(Self { model: InferenceModel::new(context, network, weights)? })
    }
}

impl Sampler for TchSampler {
    fn get_batch_size(&self) -> usize {
        TORCH_CHUNKS_PER_CALL * self.model.full_plan.chunk_size
    }

    fn sample_center_units(&self, trials: &TrialBatch) -> Result<Vec<Array3<f32>>> {
        self.model.record_activations(&self.model.center_plan, trials)
    }

    fn sample_center_rows(&self, trials: &TrialBatch) -> Result<Vec<Array3<f32>>> {
        self.model.record_activations(&self.model.center_row_plan, trials)
    }

    fn sample_logits(&self, trials: &TrialBatch) -> Result<Array3<f32>> {
        self.model.run_operation(&self.model.full_plan, || {
            let mut logits = Vec::new();
            self.model.run_forward_passes(&self.model.full_plan, trials, |mut pass| {
                logits.push(
                    self.model
                        .compute_head_logits(self.model.take_last_output(&mut pass)?, &pass.noise_keys)?,
                );
                Ok(())
            })?;
            download_trials(&logits, trials.noise_keys.len(), trials.trial_range.len())
        })
    }

    fn create_shuffler(&self, permutations: ArrayView2<i16>) -> Result<Box<dyn Shuffler + '_>> {
        Ok(Box::new(TchShuffler::new(&self.model, permutations)?))
    }
}
