//! Monte Carlo sampling of a network with fixed weights.

mod output;
mod pass;
mod sampler;
mod shuffler;

use anyhow::Result;
use mcctl_backend_api::memory::get_native_batch_size;
use mcctl_backend_api::{Sampler, Shuffler, TrialBatch, TrialPermutations};
use mcctl_model::{Block, RegionPlan};
use ndarray::{Array3, ArrayView2};

use output::concatenate_by_stimulus;
use pass::{PassRunner, PassTarget};
pub use sampler::NativeSampler;

impl Sampler for NativeSampler {
    fn get_batch_size(&self) -> usize {
        get_native_batch_size(&self.network)
    }

    fn sample_center_units(&self, trials: &TrialBatch) -> Result<Vec<Array3<f32>>> {
        self.record_activations(RegionPlan::from_center_receptive_field(&self.network), trials)
    }

    fn sample_center_rows(&self, trials: &TrialBatch) -> Result<Vec<Array3<f32>>> {
        self.record_activations(RegionPlan::from_center_row_receptive_field(&self.network), trials)
    }

    fn sample_logits(&self, trials: &TrialBatch) -> Result<Array3<f32>> {
        let pass_logits =
            PassRunner::new(self, PassTarget::PooledOutput, RegionPlan::full(&self.network), trials)
                .run_passes(|pass| self.compute_logits(&pass));
        concatenate_by_stimulus(pass_logits.iter().map(Vec::as_slice), self.network.class_count, trials)
    }

    fn create_shuffler(&self, permutations: ArrayView2<i16>) -> Result<Box<dyn Shuffler + '_>> {
        Ok(Box::new(shuffler::NativeShuffler::new(self, permutations)))
    }

    fn create_banded_shuffler(
        &self,
        permutations: TrialPermutations,
        band_height: usize,
    ) -> Result<Box<dyn Shuffler + '_>> {
        Ok(Box::new(shuffler::NativeShuffler::with_bands(self, permutations, band_height)))
    }
}

impl NativeSampler {
    fn record_activations(&self, plan: RegionPlan, trials: &TrialBatch) -> Result<Vec<Array3<f32>>> {
        let pass_responses = PassRunner::new(self, PassTarget::RecordedResponses, plan, trials)
            .run_passes(|pass| pass.recorded_responses);
        let concatenate_layer = |(block_index, block): (usize, &Block)| {
            concatenate_by_stimulus(
                pass_responses.iter().map(|recorded_responses| &recorded_responses[block_index][..]),
                block.feature_map.channel_count,
                trials,
            )
        };
        self.network.blocks.iter().enumerate().map(concatenate_layer).collect()
    }
}
