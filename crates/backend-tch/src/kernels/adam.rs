//! Launches the kernel that fuses L2 regularization and the Adam update.

use anyhow::Result;
use mcctl_backend_api::ADAM;
use tch::{Kind, Tensor};

use super::launcher::{KernelLauncher, LaunchExtent, Pointer};
use crate::accelerator::Kernel;

#[repr(C)]
struct AdamArguments {
    weights_and_moments: [Pointer; 3],
    gradient: Pointer,
    step_size_and_epsilon: Pointer,
    decayed_count: u32,
    decay: f32,
    moment_rates: [f32; 2],
}

impl KernelLauncher {
    /// Updates `weights_and_moments` in place. L2 regularization with coefficient `weight_decay` applies to
    /// the first `decayed_count` weights.
    pub fn apply_adam(
        self,
        weights_and_moments: [&Tensor; 3],
        gradient: &Tensor,
        step_size_and_epsilon: &Tensor,
        (decayed_count, weight_decay): (usize, f64),
    ) -> Result<()> {
        let value_count = gradient.numel();
        let [weights, first_moment, second_moment] =
            weights_and_moments.map(|tensor| self.get_pointer(tensor, Kind::Float, value_count));
        let arguments = AdamArguments {
            weights_and_moments: [weights?, first_moment?, second_moment?],
            gradient: self.get_pointer(gradient, Kind::Float, value_count)?,
            step_size_and_epsilon: self.get_pointer(step_size_and_epsilon, Kind::Float, 2)?,
            decayed_count: decayed_count.try_into()?,
            decay: weight_decay as f32,
            moment_rates: [ADAM.beta1, ADAM.beta2].map(|beta| (1.0 - beta) as f32),
        };
        self.launch_kernel(Kernel::Adam, &arguments, LaunchExtent::new(value_count, 1))
    }
}
