//! Tests every back end and GEMM kernel against a reference implementation, and the engine that uses them.

#[cfg(feature = "tch")]
mod agreement;
mod reference;
mod sampling;
#[cfg(feature = "tch")]
mod simulated_gpu;
mod tasks;
mod training;

use mcctl_backend_api::Backend;
use mcctl_backend_native::{NativeBackend, list_gemm_kernels};
use mcctl_model::Network;
use mcctl_spec::random::RngKey;
use mcctl_spec::settings::{self, Choice, Compute, Device, NoiseKind, Precision};
use mcctl_spec::{Architecture, ImageShape};
use mcctl_worker::{GpuOptions, create_backends};

struct TestBackend {
    name: String,
    backend: Box<dyn Backend>,
    /// The maximum rounding error in a small network, relative to the largest value.
    tolerance: f64,
}

fn create_test_backend(
    backend_kind: settings::Backend,
    precision: Precision,
    thread_count: usize,
) -> Box<dyn Backend> {
    let compute = Compute { device: Device::Cpu, backend: backend_kind, precision };
    create_backends(compute, thread_count, GpuOptions { gpu_index: None, use_fast_paths: false })
        .unwrap()
        .remove(0)
}

fn list_test_backends() -> Vec<TestBackend> {
    let test_backends = list_gemm_kernels().into_iter().map(|gemm_kernel| TestBackend {
        name: format!("native {gemm_kernel}"),
        backend: Box::new(NativeBackend::new(gemm_kernel, 2)),
        tolerance: match gemm_kernel.precision() {
            Precision::I16 => 3e-3,
            Precision::Bf16 => 3e-4,
            _ => 2e-5,
        },
    });
    #[cfg(feature = "tch")]
    let test_backends = test_backends.chain(
        [(Precision::F32, 2e-5), (Precision::Bf16, 0.08)].into_iter().flat_map(|(precision, tolerance)| {
            let backends = [
                ("tch", create_test_backend(settings::Backend::Tch, precision, 1)),
                ("fused tch", Box::new(simulated_gpu::create_fused_backend(precision))),
            ];
            backends.map(|(name, backend)| TestBackend {
                name: format!("{name} {precision:?}"),
                backend,
                tolerance,
            })
        }),
    );
    test_backends.collect()
}

fn build_architecture(
    [height, width, channel_count]: [usize; 3],
    channel_groups: &[&[usize]],
    dropout_rates: &[f64],
) -> Architecture {
    Architecture {
        input: ImageShape { height, width, channel_count },
        class_count: 3,
        channels: channel_groups.iter().map(|group| group.to_vec()).collect(),
        dropout: dropout_rates.to_vec(),
        noise: NoiseKind::Dropout,
    }
}

/// Returns a copy of `architecture` for each kind of noise.
fn expand_noise_kinds(architecture: Architecture) -> impl Iterator<Item = Architecture> + Clone {
    NoiseKind::VARIANTS.iter().map(move |&(_, noise)| Architecture { noise, ..architecture.clone() })
}

/// Returns random weights, none of them 0 or 1. Odd-numbered blocks have some negative batch norm scales.
fn generate_weights(network: &Network) -> Vec<f32> {
    let mut weights = Vec::from_iter(
        (0..network.value_count).map(|index| 0.3 * RngKey(1).uniform_signed(index as u64) as f32),
    );
    for (block_index, block) in network.blocks.iter().enumerate() {
        let fan_in = (block.kernel.range.len() / block.feature_map.channel_count) as f32;
        weights[block.kernel.range.clone()].iter_mut().for_each(|weight| *weight *= 6.0 / fan_in.sqrt());
        weights[block.running_variance.range.clone()].iter_mut().for_each(|variance| *variance += 0.8);
        let scale_offset = if block_index % 2 == 0 { 1.0 } else { 0.15 };
        weights[block.scale.range.clone()].iter_mut().for_each(|scale| *scale += scale_offset);
    }
    weights
}
