//! End-to-end sampling and training on irregular shapes, for valgrind and for NaN-initialized scratch
//! buffers. The worker's tests compare the same operations with a reference implementation.

use mcctl_backend_api::{
    Backend, EpochInput, ImagesView, OptimizerConfig, Precision, Progress, TrainingExample, TrainingState,
    TrialBatch,
};
use mcctl_model::{Architecture, Choice, ImageShape, Network, NoiseKind};
use mcctl_random::RngKey;
use ndarray::Array2;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rayon::ThreadPoolBuilder;

use crate::backend::NativeBackend;
use crate::gemm::{GemmKernel, list_gemm_kernels};

/// Returns a configuration that runs `case_count` cases with a fixed seed.
pub fn create_proptest_config(case_count: u32) -> ProptestConfig {
    ProptestConfig {
        cases: case_count,
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

/// A network with random weights and three random images.
struct Fixture {
    network: Network,
    weights: Vec<f32>,
    pixels: bytes::Bytes,
    batch_size: usize,
}

impl Fixture {
    fn new(network: Network, batch_size: usize) -> Self {
        let pixels = (0..3 * network.input.value_count())
            .map(|index| RngKey(2).random_u64(index as u64) as u8)
            .collect();
        let mut weights = Vec::from_iter(
            (0..network.value_count).map(|index| 0.2 * RngKey(1).uniform_signed(index as u64) as f32),
        );
        network.blocks.iter().for_each(|block| weights[block.running_variance.range.clone()].fill(0.05));
        Self { network, weights, pixels, batch_size }
    }

    fn view_images(&self) -> ImagesView<'_> {
        ImagesView { shape: self.network.input, pixels: &self.pixels, labels: &[0, 1, 1] }
    }

    /// Returns the concatenated results of every sampler method.
    fn sample_responses(&self, gemm_kernel: GemmKernel, thread_count: usize) -> Vec<f32> {
        let Self { network, weights, batch_size, .. } = self;
        let input_batch = self.view_images().gather_normalized_images(&[0, 1]);
        let trials = TrialBatch {
            images: input_batch.view(),
            noise_keys: &[RngKey(3), RngKey(4)],
            trial_range: 0..*batch_size,
        };
        let unit_count = network.last_block().feature_map.value_count();
        let permutations = Array2::from_shape_fn((*batch_size, unit_count), |(trial, unit)| {
            ((trial + unit) % batch_size) as i16
        });
        ThreadPoolBuilder::new().num_threads(thread_count).build().unwrap().install(|| {
            let sampler = NativeBackend::new(gemm_kernel, 1).create_sampler(network, weights).unwrap();
            let shuffled_logits =
                sampler.create_shuffler(permutations.view()).unwrap().sample_logits(&trials).unwrap();
            let logits = [
                sampler.sample_logits(&trials).unwrap(),
                shuffled_logits.intact,
                shuffled_logits.shuffled,
                shuffled_logits.shuffled_after_pool,
            ];
            let recorded_responses =
                [sampler.sample_center_units(&trials).unwrap(), sampler.sample_center_rows(&trials).unwrap()]
                    .concat();
            recorded_responses.into_iter().chain(logits).flatten().collect()
        })
    }

    /// Returns the loss of one epoch and the state after it.
    fn train_epoch(&self, gemm_kernel: GemmKernel, thread_count: usize) -> (f64, TrainingState) {
        let mut state = TrainingState::new(&self.network, self.weights.clone());
        let create_example = |image_index| TrainingExample {
            image_index,
            warp: [[-0.9, 0.2, 0.3], [0.2, 0.9, -0.3]],
            noise_key: RngKey(image_index as u64),
        };
        let optimizer = OptimizerConfig { batch_size: self.batch_size, learning_rate: 1e-5, l2: 1e-4 };
        let epoch_input = EpochInput {
            images: self.view_images(),
            examples: (0..3).map(create_example).collect(),
            optimizer,
        };
        let backend = NativeBackend::new(gemm_kernel, thread_count);
        (backend.train_epoch(&self.network, &mut state, &epoch_input, &Progress::default()).unwrap(), state)
    }
}

fn assert_kernels_agree(fixture: &Fixture) {
    let gemm_kernels = list_gemm_kernels();
    // Each case repeats the sampling with one kernel, which keeps the test fast under valgrind.
    let repeated_kernel_index = fixture.network.class_count % gemm_kernels.len();
    let outputs_by_kernel = Vec::from_iter(gemm_kernels.iter().enumerate().map(|(index, &gemm_kernel)| {
        let mut values = fixture.sample_responses(gemm_kernel, 1);
        if index == repeated_kernel_index {
            assert!(fixture.sample_responses(gemm_kernel, 3) == values, "{gemm_kernel}");
        }
        let (loss, state) = fixture.train_epoch(gemm_kernel, 1);
        assert!(state.weights.iter().all(|weight| weight.is_finite()), "{gemm_kernel}");
        assert!(fixture.train_epoch(gemm_kernel, 3) == (loss, state), "{gemm_kernel}");
        values.push(loss as f32);
        (gemm_kernel, values)
    }));
    let (_, expected) =
        outputs_by_kernel.iter().find(|(gemm_kernel, _)| gemm_kernel.precision() == Precision::F32).unwrap();
    let tolerance = 3e-3 * expected.iter().fold(0.0, |max, value| value.abs().max(max));
    for (gemm_kernel, actual) in &outputs_by_kernel {
        assert!(
            actual.iter().zip(expected).all(|(actual, expected)| (actual - expected).abs() < tolerance),
            "{gemm_kernel}"
        );
    }
}

proptest! {
    #![proptest_config(create_proptest_config(24))]

    #[test]
    fn gemm_kernels_agree_and_results_are_independent_of_thread_count(
        [height, width] in [4..14usize, 4..14usize],
        (input_channel_count, class_count, batch_size) in (1..4usize, 2..20usize, 1..4usize),
        channels in prop::collection::vec(prop::collection::vec(1..70usize, 1..3), 1..3),
        rates in prop::collection::vec(prop::sample::select(&[0.0, 0.2, 0.5]), 4),
        (_, noise) in prop::sample::select(NoiseKind::VARIANTS),
    ) {
        let input = ImageShape { height, width, channel_count: input_channel_count };
        let dropout = rates[..channels.iter().flatten().count()].to_vec();
        let network = Network::new(&Architecture { input, class_count, channels, dropout, noise }, None);
        assert_kernels_agree(&Fixture::new(network, batch_size));
    }
}
