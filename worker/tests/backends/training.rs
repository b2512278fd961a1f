//! Tests each back end's training step against numerical gradients of the reference implementation.

use std::ops::Range;

use itertools::iproduct;
use mcctl_backend_api::{Backend, EpochInput, Progress, TrainingExample, TrainingState};
use mcctl_data::LabeledImages;
use mcctl_model::Network;
use mcctl_spec::random::RngKey;
use mcctl_spec::{Architecture, OptimizerConfig};
use ndarray::s;

use crate::reference::ReferenceNetwork;
use crate::{TestBackend, build_architecture, expand_noise_kinds, generate_weights, list_test_backends};

const OPTIMIZER_CONFIG: OptimizerConfig = OptimizerConfig { batch_size: 4, learning_rate: 1e-3, l2: 0.05 };
/// A horizontal flip, and a vertical shift of one pixel in six with border padding.
const WARP: [[f32; 3]; 2] = [[-1.0, 0.0, 0.0], [0.0, 1.0, 1.0 / 3.0]];

fn list_architectures() -> impl Iterator<Item = Architecture> + Clone {
    expand_noise_kinds(build_architecture([6, 6, 3], &[&[3, 4], &[5]], &[0.5, 0.2, 0.3]))
}

fn create_fixture(architecture: &Architecture) -> (Network, LabeledImages, TrainingState) {
    let network = Network::new(architecture, None);
    let pixels = (0..11 * 108).map(|index| RngKey(2).random_u64(index) as u8).collect();
    let images = LabeledImages {
        shape: network.input,
        pixels,
        labels: (0..11).map(|index| index % 3).collect(),
        test_image_count: 0,
    };
    let state = TrainingState::new(&network, generate_weights(&network));
    (network, images, state)
}

fn train_epoch(
    backend: &dyn Backend,
    network: &Network,
    images: &LabeledImages,
    state: &mut TrainingState,
    image_index_range: Range<usize>,
) -> f64 {
    let examples = image_index_range
        .map(|image_index| TrainingExample { image_index, warp: WARP, noise_key: RngKey(image_index as u64) })
        .collect();
    backend
        .train_epoch(
            network,
            state,
            &EpochInput { images: images.view(), examples, optimizer: OPTIMIZER_CONFIG },
            &Progress::default(),
        )
        .unwrap()
}

#[test]
fn training_step_matches_adam_on_the_numerical_gradient() {
    // Excludes libtorch's bf16 mode, where rounding changes too many ReLU signs and pooling argmaxes.
    iproduct!(
        list_test_backends().iter().filter(|test_backend| test_backend.tolerance < 0.01),
        list_architectures()
    )
    .for_each(check_training_step);
}

fn check_training_step(
    (TestBackend { name, backend, tolerance }, architecture): (&TestBackend, Architecture),
) {
    let (case_name, (network, images, initial_state)) =
        (format!("{name}, {:?}", architecture.noise), create_fixture(&architecture));
    let mut trained_state = initial_state.clone();
    let loss = train_epoch(&**backend, &network, &images, &mut trained_state, 0..4);

    let normalized_images = images.view().gather_normalized_images(&[0, 1, 2, 3]).mapv(f64::from);
    let warped_images =
        normalized_images.slice(s![.., .., ..;-1, ..]).select(ndarray::Axis(1), &[1, 2, 3, 4, 5, 5]);
    let batch = Vec::from_iter(warped_images.outer_iter().map(|image| image.to_owned()));
    let compute_perturbed_loss = |index: usize, perturbation: f64| {
        let mut reference = ReferenceNetwork::new(&network, &initial_state.weights);
        reference.weights[index] += perturbation;
        reference.compute_loss(&batch, &[0, 1, 2, 0], &[0, 1, 2, 3].map(RngKey))
    };
    let (expected_loss, statistics) = compute_perturbed_loss(0, 0.0);
    assert!(
        (loss - expected_loss).abs() < tolerance / 2.0,
        "{case_name}: loss {loss}, expected {expected_loss}"
    );
    for index in 0..network.trainable_value_count {
        let l2_gradient = if index < network.kernel_value_count {
            2.0 * OPTIMIZER_CONFIG.l2 * f64::from(initial_state.weights[index])
        } else {
            0.0
        };
        let expected_gradient =
            (compute_perturbed_loss(index, 1e-6).0 - compute_perturbed_loss(index, -1e-6).0) / 2e-6
                + l2_gradient;
        let actual_gradient = f64::from(trained_state.first_moment[index]) / 0.1;
        assert!(
            (actual_gradient - expected_gradient).abs() < *tolerance,
            "{case_name}, value {index}: {actual_gradient}, expected {expected_gradient}"
        );
        assert!(
            (f64::from(trained_state.second_moment[index]) / 0.001 - actual_gradient * actual_gradient).abs()
                < 1e-6
        );
        let weight_delta = f64::from(trained_state.weights[index] - initial_state.weights[index]);
        assert!(
            (weight_delta + 1e-3 * actual_gradient / (actual_gradient.abs() + 1e-7)).abs() < 1e-6,
            "value {index} changed by {weight_delta}"
        );
    }
    for (block, statistics) in network.blocks.iter().zip(statistics) {
        let sample_count = (4 * block.feature_map.height * block.feature_map.width) as f64;
        for (channel, (mean, variance)) in statistics.into_iter().enumerate() {
            for (running_statistic, batch_statistic) in [
                (&block.running_mean, mean),
                (&block.running_variance, variance * sample_count / (sample_count - 1.0)),
            ] {
                let [old_value, new_value] = [&initial_state, &trained_state]
                    .map(|state| f64::from(state.weights[running_statistic.range.start + channel]));
                assert!((new_value - (0.99 * old_value + 0.01 * batch_statistic)).abs() < tolerance / 20.0);
            }
        }
    }
}

#[test]
fn resumed_training_is_bit_identical_and_includes_the_partial_batch() {
    for (TestBackend { backend, .. }, architecture) in iproduct!(&list_test_backends(), list_architectures())
    {
        let (network, images, mut uninterrupted_state) = create_fixture(&architecture);
        let mut resumed_state = uninterrupted_state.clone();
        train_epoch(&**backend, &network, &images, &mut uninterrupted_state, 0..11);
        train_epoch(&**backend, &network, &images, &mut resumed_state, 0..4);
        train_epoch(&**backend, &network, &images, &mut resumed_state, 4..11);
        assert!(uninterrupted_state == resumed_state && uninterrupted_state.step_count == 3);
    }
}
