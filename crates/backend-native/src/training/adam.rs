//! The L2 penalty and the Adam update, fused into one pass over the weights.

use mcctl_backend_api::{ADAM, OptimizerConfig, TrainingState};
use pulp::{Arch, Simd};
use rayon::prelude::*;

use crate::parameter_layout::ParameterLayout;
use crate::simd::{ChannelBlock, SimdExt, vectorized};

const CHANNEL_BLOCKS_PER_JOB: usize = 4096;
/// Gradients below this, and moments below its square, are flushed to 0; they are negligible relative to
/// Adam's epsilon. Otherwise a dead channel's weights decay to subnormal numbers, which are very slow.
const MIN_GRADIENT: f32 = 1e-15;

/// The optimizer state, in the layout of [`ParameterLayout`].
pub struct Adam {
    first_moment: Vec<ChannelBlock>,
    second_moment: Vec<ChannelBlock>,
    step_count: u64,
    config: OptimizerConfig,
}

#[derive(Clone, Copy)]
struct UpdateCoefficients {
    weight_decay: f32,
    step_size: f32,
    epsilon: f32,
}

impl Adam {
    /// Packs the moments of `state` into `layout`.
    pub fn new(layout: &ParameterLayout, state: &TrainingState, config: OptimizerConfig) -> Self {
        Self {
            first_moment: layout.pack_values(&state.first_moment),
            second_moment: layout.pack_values(&state.second_moment),
            step_count: state.step_count,
            config,
        }
    }

    /// Writes the moments and the step count to `state`.
    pub fn export_state(&self, layout: &ParameterLayout, state: &mut TrainingState) {
        layout.unpack_values(&self.first_moment, &mut state.first_moment);
        layout.unpack_values(&self.second_moment, &mut state.second_moment);
        state.step_count = self.step_count;
    }

    /// Updates `weights` and both moments from `gradient`.
    pub fn apply_step(
        &mut self,
        arch: Arch,
        layout: &ParameterLayout,
        gradient: &[ChannelBlock],
        weights: &mut [ChannelBlock],
    ) {
        self.step_count += 1;
        let (step_size, epsilon) = ADAM.apply_bias_correction(self.config.learning_rate, self.step_count);
        let parameter_groups = [
            (0..layout.filter_length, 2.0 * self.config.l2),
            (layout.filter_length..layout.trainable_length, 0.0),
        ];
        for (range, weight_decay) in parameter_groups {
            let coefficients = UpdateCoefficients {
                weight_decay: weight_decay as f32,
                step_size: step_size as f32,
                epsilon: epsilon as f32,
            };
            let [weights, first_moment, second_moment] =
                [&mut *weights, &mut self.first_moment, &mut self.second_moment]
                    .map(|values| values[range.clone()].par_chunks_mut(CHANNEL_BLOCKS_PER_JOB));
            (gradient[range].par_chunks(CHANNEL_BLOCKS_PER_JOB), weights, first_moment, second_moment)
                .into_par_iter()
                .for_each(|(gradient, weights, first_moment, second_moment)| {
                    vectorized!(arch, |simd| update_weights(
                        simd,
                        coefficients,
                        gradient,
                        [weights, first_moment, second_moment]
                    ))
                });
        }
    }
}

#[inline(always)]
fn update_weights<S: Simd>(
    simd: S,
    coefficients: UpdateCoefficients,
    gradient: &[ChannelBlock],
    [weights, first_moment, second_moment]: [&mut [ChannelBlock]; 3],
) {
    let moments = simd.view_mut(first_moment).iter_mut().zip(simd.view_mut(second_moment));
    for ((weight, &gradient), (first_moment, second_moment)) in
        simd.view_mut(weights).iter_mut().zip(simd.view(gradient)).zip(moments)
    {
        let gradient = gradient.add_scaled(coefficients.weight_decay, *weight);
        let gradient = gradient.zero_unless_above(gradient.abs(), MIN_GRADIENT);
        let mean = first_moment.add_scaled((1.0 - ADAM.beta1) as f32, gradient - *first_moment);
        let mean_square =
            second_moment.add_scaled((1.0 - ADAM.beta2) as f32, gradient * gradient - *second_moment);
        *first_moment = mean.zero_unless_above(mean.abs(), MIN_GRADIENT * MIN_GRADIENT);
        *second_moment = mean_square.zero_unless_above(mean_square, MIN_GRADIENT * MIN_GRADIENT);
        *weight = weight.add_scaled(
            -coefficients.step_size,
            *first_moment / (second_moment.sqrt() + simd.splat(coefficients.epsilon)),
        );
    }
}
