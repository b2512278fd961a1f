//! Startup self-tests, which run a small workload with and without each fast path and compare the outputs.

use anyhow::{Result, ensure};
use bytes::Bytes;
use itertools::Itertools;
use mcctl_backend_api::{
    EpochInput, ImagesView, OptimizerConfig, Progress, Sampler, TrainingExample, TrainingState, TrialBatch,
};
use mcctl_model::{Architecture, Choice, ImageShape, Network, NoiseKind, Window};
use mcctl_random::RngKey;
use tch::Kind;

use crate::device_context::DeviceContext;
use crate::fast_paths::{FastPath, FastPathSet};
use crate::masks::{MaskGenerator, upload_block_keys};
use crate::sampler::TchSampler;
use crate::tensors::download_tensor;
use crate::trainer::{self, DatasetCache};

const EXAMPLE_COUNT: usize = 26;
const INPUT_SHAPE: ImageShape = ImageShape { height: 13, width: 10, channel_count: 3 };

/// A fast path's self-test left the CUDA context unusable. Only a process restart recovers from this.
#[derive(Debug, thiserror::Error)]
#[error("the fast path `{}` left the CUDA context unusable", .0.as_str())]
pub struct ContextPoisoned(pub FastPath);

struct SelfTestOutput {
    values: Vec<f32>,
    /// The maximum error norm, relative to the norm of `values`.
    tolerance: f32,
}

struct Fixture {
    context: DeviceContext,
    network: Network,
    weights: Vec<f32>,
    pixels: Bytes,
    labels: Vec<u32>,
}

/// Returns the `requested_fast_paths` whose self-test matches the unfused output within tolerance.
/// Each is tested with the previously accepted ones enabled.
pub fn run_self_tests(mut context: DeviceContext, requested_fast_paths: &[FastPath]) -> Result<FastPathSet> {
    for &fast_path in requested_fast_paths {
        if !is_fast_path_supported(context, fast_path) {
            continue;
        }
        let expected = match compute_outputs(context, fast_path) {
            Ok(expected) => expected,
            Err(error) if context.check_health().is_err() => {
                return Err(error.context("libtorch cannot use the GPU"));
            }
            Err(error) => {
                fast_path.log_fallback(&error);
                continue;
            }
        };
        let candidate_context = DeviceContext { fast_paths: context.fast_paths.with(fast_path), ..context };
        match compute_outputs(candidate_context, fast_path)
            .and_then(|actual| compare_outputs(&actual, &expected))
        {
            Ok(tolerance_fraction) => {
                tracing::debug!(
                    "the fast path `{}` passed its self-test, with an error of {tolerance_fraction:.2} times the tolerance",
                    fast_path.as_str()
                );
                context = candidate_context;
            }
            Err(error) => {
                fast_path.log_fallback(&error);
                compute_outputs(context, fast_path).map_err(|_| ContextPoisoned(fast_path))?;
            }
        }
    }
    Ok(context.fast_paths)
}

fn is_fast_path_supported(context: DeviceContext, fast_path: FastPath) -> bool {
    let has_fused_convolution = context
        .get_accelerator(FastPath::Epilogue)
        .is_some_and(|accelerator| accelerator.get_device_info().has_fused_convolution);
    fast_path != FastPath::Convolution || has_fused_convolution && context.kind == Kind::BFloat16
}

/// Fails if any output exceeds its tolerance. Otherwise returns the largest ratio of error to tolerance.
fn compare_outputs(actual: &[SelfTestOutput], expected: &[SelfTestOutput]) -> Result<f32> {
    actual.iter().zip(expected).try_fold(
        0.0,
        |max_fraction: f32, (actual, SelfTestOutput { values, tolerance })| {
            let squared_error = actual.values.iter().zip(values).map(|(actual, expected)| (actual - expected).powi(2)).sum::<f32>();
            let relative_error =
                (squared_error / values.iter().map(|value| value * value).sum::<f32>()).sqrt();
            ensure!(relative_error <= *tolerance, "the self-test output differs from the unfused output by {relative_error:.1e} (tolerance {tolerance:.1e})");
            Ok(max_fraction.max(relative_error / tolerance))
        },
    )
}

/// Runs the workloads that exercise `fast_path`, under each kind of noise that affects it.
fn compute_outputs(context: DeviceContext, fast_path: FastPath) -> Result<Vec<SelfTestOutput>> {
    let noise_kinds =
        if fast_path == FastPath::Adam { &NoiseKind::VARIANTS[..1] } else { NoiseKind::VARIANTS };
    // In bf16, rounding can flip a ReLU or a pooling argmax, which changes its gradient completely. Small
    // errors in training kernels are therefore detectable only in f32.
    let f32_context = DeviceContext { kind: Kind::Float, ..context };
    let run_with_noise = |noise| {
        let create_fixture = |context| Fixture::new(context, fast_path, noise);
        match fast_path {
            FastPath::Masks => create_fixture(context).run_mask_generation(),
            FastPath::Epilogue | FastPath::Convolution => create_fixture(context).run_sampling(),
            FastPath::Norm => [f32_context, context]
                .map(|context| create_fixture(context).run_training_step())
                .into_iter()
                .flatten_ok()
                .collect(),
            FastPath::Adam => create_fixture(f32_context).run_training_epoch(),
            FastPath::Graphs => create_fixture(context).run_training_epoch(),
        }
    };
    noise_kinds.iter().map(|&(_, noise)| run_with_noise(noise)).flatten_ok().collect()
}

impl Fixture {
    /// Creates a network with the channel counts, windows and dropout rates for which `fast_path` is
    /// specialized.
    fn new(context: DeviceContext, fast_path: FastPath, noise: NoiseKind) -> Self {
        let channels = match fast_path {
            FastPath::Convolution => vec![vec![32, 64], vec![128, 64]],
            _ => vec![vec![72, 16], vec![5, 8]],
        };
        let dropout = vec![0.2, 0.5, 0.5, 0.3];
        let network = Network::new(
            &Architecture { input: INPUT_SHAPE, class_count: 3, channels, dropout, noise },
            None,
        );
        let mut weights = Vec::from_iter(
            (0..network.value_count).map(|index| 0.3 * RngKey(1).uniform_signed(index as u64) as f32),
        );
        network.blocks.iter().for_each(|block| weights[block.running_variance.range.clone()].fill(0.5));
        let pixels = (0..EXAMPLE_COUNT * INPUT_SHAPE.value_count())
            .map(|index| RngKey(2).random_u64(index as u64) as u8)
            .collect();
        let labels = (0..EXAMPLE_COUNT as u32).map(|image| image % 3).collect();
        Self { context, network, weights, pixels, labels }
    }

    fn get_images(&self) -> ImagesView<'_> {
        ImagesView { shape: INPUT_SHAPE, pixels: &self.pixels, labels: &self.labels }
    }

    fn run_mask_generation(&self) -> Result<Vec<SelfTestOutput>> {
        let generate_masks = || {
            let keys = upload_block_keys(self.context, 1, &Vec::from_iter((0..11).map(RngKey)))?;
            let blocks = self.network.blocks.iter();
            let generators = blocks.map(|block| {
                MaskGenerator::new(self.context, block.noise, block.output, &Window::full(block.output))
            });
            let download_mask = |generator: Result<MaskGenerator>| {
                download_tensor(&generator?.generate_dense_mask(&keys.f_get(0)?)?.f_contiguous()?)
            };
            generators
                .filter_map(Result::transpose)
                .map(|generator| Ok(SelfTestOutput { values: download_mask(generator)?, tolerance: 0.0 }))
                .collect()
        };
        self.context.run_operation(false, || false, generate_masks)
    }

    fn run_sampling(&self) -> Result<Vec<SelfTestOutput>> {
        let (sampler, images) = (
            TchSampler::new(self.context, &self.network, &self.weights)?,
            self.get_images().gather_normalized_images(&[0, 1]),
        );
        // On a GPU, enough trials to occupy all multiprocessors, which exposes data races.
        let trial_range = 0..if self.context.device.is_cuda() { 511 } else { 11 };
        let trials = TrialBatch { images: images.view(), noise_keys: &[RngKey(3), RngKey(4)], trial_range };
        let sampled_responses =
            sampler.sample_center_units(&trials)?.into_iter().chain([sampler.sample_logits(&trials)?]);
        Ok(sampled_responses
            .map(|responses| self.attach_tolerance(responses.into_iter().collect(), [1e-3, 0.03]))
            .collect())
    }

    fn run_training_step(&self) -> Result<Vec<SelfTestOutput>> {
        let (TrainingState { first_moment, .. }, mut weight_deltas, loss) =
            self.train_epoch(EXAMPLE_COUNT)?;
        let (kernel_gradients, vector_gradients) = first_moment.split_at(self.network.kernel_value_count);
        let gradients = [kernel_gradients, vector_gradients]
            .map(|values| self.attach_tolerance(values.to_vec(), [0.01, 0.6]));
        let forward_outputs = [weight_deltas.split_off(self.network.trainable_value_count), vec![loss]];
        Ok(gradients
            .into_iter()
            .chain(forward_outputs.map(|values| self.attach_tolerance(values, [1e-3, 0.03])))
            .collect())
    }

    fn run_training_epoch(&self) -> Result<Vec<SelfTestOutput>> {
        let (TrainingState { first_moment, second_moment, .. }, mut weight_deltas, loss) =
            self.train_epoch(4)?;
        weight_deltas.truncate(self.network.kernel_value_count);
        Ok([weight_deltas, first_moment, second_moment, vec![loss]]
            .map(|values| SelfTestOutput { values, tolerance: 1e-3 })
            .into())
    }

    /// Trains for one epoch. Returns the final state, the change in each weight, and the loss.
    fn train_epoch(&self, batch_size: usize) -> Result<(TrainingState, Vec<f32>, f32)> {
        let Self { context, network, weights, .. } = self;
        let mut state = TrainingState::new(network, weights.clone());
        let create_example = |image_index| TrainingExample {
            image_index,
            warp: [[-0.9, 0.1, 0.1], [0.1, 0.9, 0.0]],
            noise_key: RngKey(image_index as u64),
        };
        // In a single step, the L2 term would dominate the gradient of the loss.
        let optimizer = OptimizerConfig {
            batch_size,
            learning_rate: 1e-3,
            l2: if batch_size < EXAMPLE_COUNT { 0.05 } else { 0.0 },
        };
        let epoch_input = EpochInput {
            images: self.get_images(),
            examples: (0..EXAMPLE_COUNT).map(create_example).collect(),
            optimizer,
        };
        let loss = trainer::train_epoch(
            *context,
            &DatasetCache::default(),
            network,
            &mut state,
            &epoch_input,
            &Progress::default(),
        )?;
        let weight_deltas = state
            .weights
            .iter()
            .zip(weights)
            .map(|(trained_weight, initial_weight)| trained_weight - initial_weight)
            .collect();
        Ok((state, weight_deltas, loss as f32))
    }

    fn attach_tolerance(
        &self,
        values: Vec<f32>,
        [f32_tolerance, bf16_tolerance]: [f32; 2],
    ) -> SelfTestOutput {
        SelfTestOutput {
            values,
            tolerance: if self.context.kind == Kind::BFloat16 { bf16_tolerance } else { f32_tolerance },
        }
    }
}
