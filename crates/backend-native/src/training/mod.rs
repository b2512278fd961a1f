//! One training epoch. Batch sums are accumulated per image and reduced in order, so results are
//! bit-identical for any thread count.

mod adam;
mod augment;
mod backward;
mod forward;
mod head;
mod model;

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use mcctl_backend_api::{EpochInput, Progress, TrainingExample, TrainingState};
use mcctl_model::Network;
use rayon::ThreadPoolBuilder;

use crate::gemm::GemmKernel;
use crate::parameter_layout::ParameterLayout;
use adam::Adam;
use model::Model;

/// Divides a worker's cores among its concurrent training tasks. Each task has dedicated threads, which
/// preserves cache locality and prevents another task's long job from blocking a step.
pub struct TrainingThreadPool {
    core_count: usize,
    active_training_count: AtomicUsize,
}

impl TrainingThreadPool {
    /// Creates a pool whose training tasks share `core_count` cores.
    pub fn new(core_count: usize) -> Self {
        Self { core_count, active_training_count: AtomicUsize::new(0) }
    }

    /// Implements [`mcctl_backend_api::Backend::train_epoch`]. The task's thread pool is resized between
    /// steps when other tasks start or finish.
    pub fn train_epoch(
        &self,
        gemm_kernel: GemmKernel,
        network: &Network,
        state: &mut TrainingState,
        epoch_input: &EpochInput,
        progress: &Progress,
    ) -> Result<f64> {
        let layout = ParameterLayout::new(network)?;
        let batch_size = epoch_input.optimizer.batch_size.min(epoch_input.examples.len()).max(1);
        let mut model = Model::new(gemm_kernel, network, &layout, &state.weights, batch_size);
        let mut adam = Adam::new(&layout, state, epoch_input.optimizer);
        let mut loss_sum = 0.0;
        let mut batches = epoch_input.examples.chunks(batch_size).peekable();
        let mut run_steps = || {
            let get_thread_count = || self.core_count.div_ceil(self.active_training_count.load(Relaxed));
            while batches.peek().is_some() {
                let thread_count = get_thread_count();
                model.thread_count = thread_count;
                ThreadPoolBuilder::new().num_threads(thread_count).build()?.install(|| {
                    while let Some(batch) = batches.next_if(|_| get_thread_count() == thread_count) {
                        loss_sum += model.compute_gradient(epoch_input, batch);
                        adam.apply_step(gemm_kernel.arch, &layout, &model.gradient, &mut model.weights);
                        progress.advance(batch.len())?;
                    }
                    anyhow::Ok(())
                })?;
            }
            anyhow::Ok(())
        };
        self.active_training_count.fetch_add(1, Relaxed);
        let result = run_steps();
        self.active_training_count.fetch_sub(1, Relaxed);
        result?;
        layout.unpack_values(&model.weights, &mut state.weights);
        adam.export_state(&layout, state);
        Ok(loss_sum / epoch_input.examples.len() as f64)
    }
}

impl Model<'_> {
    /// Sets the gradient of the batch's mean cross-entropy and returns the summed loss.
    fn compute_gradient(&mut self, epoch_input: &EpochInput, batch: &[TrainingExample]) -> f64 {
        self.image_count = batch.len();
        augment::augment_batch(epoch_input.images, batch, &mut self.outputs[0].maps);
        let noise_keys = Vec::from_iter(batch.iter().map(|example| example.noise_key));
        (0..self.network.blocks.len()).for_each(|block_index| self.forward_block(block_index, &noise_keys));
        let labels = Vec::from_iter(
            batch.iter().map(|example| epoch_input.images.labels[example.image_index] as usize),
        );
        let (loss_sum, mut gradient) = self.forward_backward_head(&labels);
        for block_index in (0..self.network.blocks.len()).rev() {
            let Some(previous_gradient) = self.backward_block(block_index, &gradient) else { break };
            gradient = previous_gradient;
        }
        loss_sum
    }
}
