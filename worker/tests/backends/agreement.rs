//! Compares back ends with libtorch under the same masks, on networks too large for the scalar reference.

use mcctl_backend_api::{Backend, EpochInput, Progress, TrainingExample, TrainingState, TrialBatch};
use mcctl_data::LabeledImages;
use mcctl_model::Network;
use mcctl_spec::random::RngKey;
use mcctl_spec::settings::{self, NoiseKind, Precision};
use mcctl_spec::{Architecture, OptimizerConfig};

use crate::{
    TestBackend, build_architecture, create_test_backend, expand_noise_kinds, generate_weights,
    list_test_backends,
};

fn list_architectures() -> [Architecture; 3] {
    [
        build_architecture(
            [32, 32, 3],
            &[&[64, 64], &[128, 128], &[256, 256]],
            &[0.5, 0.5, 0.5, 0.5, 0.5, 0.0],
        ),
        build_architecture([28, 28, 1], &[&[48; 3], &[100; 2], &[100]], &[0.2; 6]),
        Architecture {
            class_count: 37,
            ..build_architecture([13, 21, 3], &[&[20], &[33, 7]], &[0.0, 0.9, 0.1])
        },
    ]
}

/// Returns each layer's center units and the logits, and each parameter's gradient.
fn compute_outputs(backend: &dyn Backend, network: &Network) -> (Vec<Vec<f32>>, Vec<Vec<f32>>) {
    let pixels =
        (0..5 * network.input.value_count()).map(|index| RngKey(2).random_u64(index as u64) as u8).collect();
    let images =
        LabeledImages { shape: network.input, pixels, labels: vec![0, 1, 2, 2, 0], test_image_count: 0 };
    let (weights, stimuli) = (generate_weights(network), images.view().gather_normalized_images(&[0]));
    let (sampler, trial_batch) = (
        backend.create_sampler(network, &weights).unwrap(),
        TrialBatch { images: stimuli.view(), noise_keys: &[RngKey(3)], trial_range: 0..4 },
    );
    let responses = sampler
        .sample_center_units(&trial_batch)
        .unwrap()
        .into_iter()
        .chain([sampler.sample_logits(&trial_batch).unwrap()]);

    let mut state = TrainingState::new(network, weights);
    let create_example = |image_index| TrainingExample {
        image_index,
        warp: [[-0.95, 0.2, 0.1], [0.2, 0.95, -0.15]],
        noise_key: RngKey(image_index as u64),
    };
    let optimizer = OptimizerConfig { batch_size: 5, learning_rate: 1e-3, l2: 0.0 };
    let epoch_input =
        EpochInput { images: images.view(), examples: (0..5).map(create_example).collect(), optimizer };
    backend.train_epoch(network, &mut state, &epoch_input, &Progress::default()).unwrap();
    let gradients = network
        .list_parameters()
        .into_iter()
        .filter_map(|parameter| state.first_moment.get(parameter.range.clone()));
    (responses.map(|array| array.into_iter().collect()).collect(), gradients.map(<[f32]>::to_vec).collect())
}

/// Returns the maximum over tensors of the error norm divided by the expected tensor's norm.
fn compute_max_relative_error(actual: &[Vec<f32>], expected: &[Vec<f32>]) -> f64 {
    let compute_relative_error = |(actual, expected): (&Vec<f32>, &Vec<f32>)| {
        let compute_squares = |(actual, &expected): (&f32, &f32)| {
            [actual - expected, expected].map(|value| f64::from(value).powi(2))
        };
        let [squared_error, squared_norm] = actual
            .iter()
            .zip(expected)
            .map(compute_squares)
            .fold([0.0; 2], |sums, squares| [sums[0] + squares[0], sums[1] + squares[1]]);
        (squared_error / squared_norm).sqrt().abs()
    };
    actual.iter().zip(expected).map(compute_relative_error).max_by(f64::total_cmp).unwrap()
}

#[test]
fn native_matches_libtorch_f32_more_closely_than_libtorch_bf16() {
    let test_backends = list_test_backends();
    for architecture in list_architectures().into_iter().flat_map(expand_noise_kinds) {
        let network = Network::new(&architecture, None);
        let [torch_f32_outputs, torch_bf16_outputs] = [Precision::F32, Precision::Bf16].map(|precision| {
            compute_outputs(&*create_test_backend(settings::Backend::Tch, precision, 1), &network)
        });
        let torch_bf16_errors = [
            compute_max_relative_error(&torch_bf16_outputs.0, &torch_f32_outputs.0),
            compute_max_relative_error(&torch_bf16_outputs.1, &torch_f32_outputs.1),
        ];
        for TestBackend { name, backend, tolerance } in
            test_backends.iter().filter(|test_backend| test_backend.name.starts_with("native"))
        {
            let case_name = format!("{name}, {:?}", architecture.noise);
            let actual = compute_outputs(&**backend, &network);
            let relative_errors = [
                compute_max_relative_error(&actual.0, &torch_f32_outputs.0),
                compute_max_relative_error(&actual.1, &torch_f32_outputs.1),
            ];
            println!("{case_name}: {relative_errors:?}, libtorch bf16: {torch_bf16_errors:?}");
            // Rounding changes a fraction of ReLU signs and pooling argmaxes that is approximately equal to the
            // forward error, and each change invalidates that unit's gradient.
            assert!(relative_errors[0] < *tolerance, "{case_name}: {relative_errors:?}");
            // At 16 bits, this bound depends on individual pooling windows, and so on the masks. Other kinds
            // of noise share their code across GEMM kernels, so at 16 bits they are checked only by the next
            // assertion.
            if architecture.noise == NoiseKind::Dropout || backend.get_hardware().precision == "f32" {
                assert!(relative_errors[1] < 3.0 * tolerance.sqrt(), "{case_name}: {relative_errors:?}");
            }
            assert!(
                relative_errors[0] < torch_bf16_errors[0] / 2.0 && relative_errors[1] < torch_bf16_errors[1],
                "{case_name}: {relative_errors:?}, {torch_bf16_errors:?}"
            );
        }
    }
}

#[test]
fn fused_kernel_rounding_error_is_comparable_to_libtorch() {
    let [fused_f32_backend, fused_bf16_backend] =
        [Precision::F32, Precision::Bf16].map(crate::simulated_gpu::create_fused_backend);
    let mut gradient_error_sums = [0.0; 2];
    for architecture in list_architectures().into_iter().flat_map(expand_noise_kinds) {
        let network = Network::new(&architecture, None);
        let [torch_f32_outputs, torch_bf16_outputs] = [Precision::F32, Precision::Bf16].map(|precision| {
            compute_outputs(&*create_test_backend(settings::Backend::Tch, precision, 1), &network)
        });
        let compute_errors = |actual: (Vec<_>, Vec<_>)| {
            [
                compute_max_relative_error(&actual.0, &torch_f32_outputs.0),
                compute_max_relative_error(&actual.1, &torch_f32_outputs.1),
            ]
        };
        let [unfused_errors, f32_errors, bf16_errors] = [
            torch_bf16_outputs,
            compute_outputs(&fused_f32_backend, &network),
            compute_outputs(&fused_bf16_backend, &network),
        ]
        .map(compute_errors);
        println!(
            "{:?}: {f32_errors:?} in f32, {bf16_errors:?} in bf16, unfused: {unfused_errors:?}",
            architecture.noise
        );
        assert!(f32_errors[0] < 2e-5 && f32_errors[1] < 3.0 * 2e-5f64.sqrt(), "{f32_errors:?}");
        assert!(bf16_errors[0] < 1.5 * unfused_errors[0], "{bf16_errors:?}, unfused: {unfused_errors:?}");
        gradient_error_sums =
            [gradient_error_sums[0] + bf16_errors[1], gradient_error_sums[1] + unfused_errors[1]];
    }
    // Summed over networks, because one network's gradient error depends on individual pooling windows.
    assert!(gradient_error_sums[0] < 1.2 * gradient_error_sums[1], "{gradient_error_sums:?}");
}
