//! Tests each back end's sampler and shuffler against the reference implementation.

use itertools::{Itertools, iproduct, izip};
use mcctl_backend_api::{Shuffler, TrialBatch, TrialPermutations};
use mcctl_model::Network;
use mcctl_spec::Architecture;
use mcctl_spec::random::RngKey;
use mcctl_spec::settings::NoiseKind;
use mcctl_stats::Moments;
use ndarray::{Array2, Array4, ArrayView1, Axis, s};

use crate::reference::{FeatureMap, ReferenceNetwork};
use crate::{TestBackend, build_architecture, expand_noise_kinds, generate_weights, list_test_backends};

const STIMULUS_KEYS: [RngKey; 2] = [RngKey(11), RngKey(12)];

fn list_architectures() -> Vec<Architecture> {
    let mut architectures = vec![
        build_architecture([32, 32, 3], &[&[4, 4], &[6, 6], &[8, 8]], &[0.5, 0.5, 0.5, 0.5, 0.5, 0.0]),
        build_architecture([32, 32, 3], &[&[2; 4], &[3; 4], &[4; 4]], &[0.2; 12]),
        build_architecture([28, 28, 1], &[&[3], &[5, 4], &[6]], &[0.3, 0.0, 0.7, 0.0]),
        build_architecture([7, 11, 3], &[&[70, 9], &[130]], &[0.2, 0.5, 0.4]),
        build_architecture([9, 4, 1], &[&[5, 5], &[5]], &[0.0, 0.0, 0.5]),
        build_architecture([8, 8, 3], &[&[4], &[4], &[4]], &[0.0, 0.1, 0.0]),
        build_architecture([2, 3, 1], &[&[3]], &[0.0]),
        // Channel counts that the fused convolution supports, on feature maps with partial tiles.
        build_architecture([7, 10, 1], &[&[32, 64], &[64, 128]], &[0.5, 0.2, 0.0, 0.5]),
    ];
    architectures.extend((0..12).map(|seed| {
        let draw_integer =
            |index: u64, max_value: u64| 1 + (RngKey(seed).random_u64(index) % max_value) as usize;
        let dropout_rates = [4, 5, 6].map(|index| [0.0, 0.2, 0.5, 0.9][draw_integer(index, 4) - 1]);
        build_architecture(
            [3 + draw_integer(7, 12), 3 + draw_integer(8, 12), draw_integer(9, 3)],
            &[&[draw_integer(1, 70), draw_integer(2, 40)], &[draw_integer(3, 70)]],
            &dropout_rates,
        )
    }));
    architectures
}

fn generate_images(network: &Network) -> Array4<f32> {
    let (shape, mut counter) = (network.input, 0..);
    Array4::from_shape_simple_fn((2, shape.height, shape.width, shape.channel_count), || {
        RngKey(5).uniform_signed(counter.next().unwrap()) as f32
    })
}

fn get_image(images: &Array4<f32>, stimulus_index: usize) -> FeatureMap {
    images.index_axis(Axis(0), stimulus_index).mapv(f64::from)
}

#[track_caller]
fn assert_close(
    actual: ArrayView1<f32>,
    expected: ArrayView1<f64>,
    TestBackend { name, tolerance, .. }: &TestBackend,
) {
    let scale = expected.fold(1.0, |max_value: f64, value| max_value.max(value.abs()));
    let is_close = actual
        .iter()
        .zip(expected)
        .all(|(&actual, expected)| (f64::from(actual) - expected).abs() <= tolerance * scale);
    assert!(is_close && actual.len() == expected.len(), "{name}:\n{actual}\n{expected}");
}

#[test]
fn center_units_center_rows_and_logits_match_the_reference_network() {
    let test_backends = list_test_backends();
    for architecture in list_architectures().into_iter().flat_map(expand_noise_kinds) {
        let network = Network::new(&architecture, None);
        let (weights, images) = (generate_weights(&network), generate_images(&network));
        let reference = ReferenceNetwork::new(&network, &weights);
        let trial_batch = TrialBatch { images: images.view(), noise_keys: &STIMULUS_KEYS, trial_range: 5..8 };
        let outputs_by_backend = Vec::from_iter(test_backends.iter().map(|test_backend| {
            let sampler = test_backend.backend.create_sampler(&network, &weights).unwrap();
            (
                sampler.sample_center_units(&trial_batch).unwrap(),
                sampler.sample_center_rows(&trial_batch).unwrap(),
                sampler.sample_logits(&trial_batch).unwrap(),
            )
        }));
        for (stimulus, trial) in iproduct!(0..2, 0..3) {
            let (noise_key, trial_slice) =
                (trial_batch.get_noise_key(stimulus, 5 + trial), s![stimulus, trial, ..]);
            let feature_maps = reference.run_trial(&get_image(&images, stimulus), noise_key);
            let last_index = feature_maps.len() - 1;
            let expected_logits = reference.compute_logits(
                &reference.compute_block_output(last_index, &feature_maps[last_index], None),
                noise_key,
            );
            for (test_backend, (center_units, center_rows, logits)) in
                test_backends.iter().zip(&outputs_by_backend)
            {
                assert_eq!([center_units.len(), center_rows.len()], [feature_maps.len(); 2]);
                for (center_units, center_rows, feature_map) in
                    izip!(center_units, center_rows, &feature_maps)
                {
                    let expected_center_row = feature_map.index_axis(Axis(0), feature_map.dim().0 / 2);
                    assert_close(
                        center_rows.slice(trial_slice),
                        expected_center_row.flatten().view(),
                        test_backend,
                    );
                    assert_close(
                        center_units.slice(trial_slice),
                        expected_center_row.row(feature_map.dim().1 / 2),
                        test_backend,
                    );
                }
                assert_close(logits.slice(trial_slice), expected_logits.view(), test_backend);
            }
        }
    }
}

#[test]
fn shuffling_permutes_trials_independently_per_unit() {
    let test_backends = list_test_backends();
    for architecture in list_architectures().into_iter().skip(2).flat_map(expand_noise_kinds) {
        let network = Network::new(&architecture, None);
        let (weights, images, last_index) =
            (generate_weights(&network), generate_images(&network), network.blocks.len() - 1);
        let reference = ReferenceNetwork::new(&network, &weights);
        let permutations =
            Array2::from_shape_fn((4, network.last_block().feature_map.value_count()), |(trial, unit)| {
                RngKey(unit as u64).permutation(4)[trial] as i16
            });
        let trial_batch = TrialBatch { images: images.view(), noise_keys: &STIMULUS_KEYS, trial_range: 0..4 };
        let logits_by_backend = Vec::from_iter(test_backends.iter().map(|test_backend| {
            let sampler = test_backend.backend.create_sampler(&network, &weights).unwrap();
            let actual =
                sampler.create_shuffler(permutations.view()).unwrap().sample_logits(&trial_batch).unwrap();
            [actual.intact, actual.shuffled, actual.shuffled_after_pool]
        }));
        let permute_trials = |feature_maps: &[FeatureMap], trial: usize| {
            let (_, width, channel_count) = feature_maps[0].dim();
            FeatureMap::from_shape_fn(feature_maps[0].dim(), |index| {
                feature_maps
                    [permutations[[trial, (index.0 * width + index.1) * channel_count + index.2]] as usize]
                    [index]
            })
        };
        for stimulus in 0..2 {
            let feature_maps = Vec::from_iter((0..4).map(|trial| {
                reference
                    .run_trial(&get_image(&images, stimulus), trial_batch.get_noise_key(stimulus, trial))
                    .remove(last_index)
            }));
            let outputs = Vec::from_iter(
                feature_maps
                    .iter()
                    .map(|feature_map| reference.compute_block_output(last_index, feature_map, None)),
            );
            for trial in 0..4 {
                let expected = [
                    outputs[trial].clone(),
                    reference.compute_block_output(last_index, &permute_trials(&feature_maps, trial), None),
                    permute_trials(&outputs, trial),
                ]
                .map(|output| reference.compute_logits(&output, trial_batch.get_noise_key(stimulus, trial)));
                for (test_backend, actual) in test_backends.iter().zip(&logits_by_backend) {
                    for (actual, expected) in actual.iter().zip(&expected) {
                        assert_close(actual.slice(s![stimulus, trial, ..]), expected.view(), test_backend);
                    }
                }
            }
        }
    }
}

#[test]
fn trial_results_are_independent_of_chunking() {
    let architectures =
        expand_noise_kinds(build_architecture([32, 32, 3], &[&[64, 2], &[3]], &[0.5, 0.5, 0.5]));
    for (architecture, test_backend) in iproduct!(architectures, &list_test_backends()) {
        let network = Network::new(&architecture, None);
        let (images, sampler) = (
            generate_images(&network),
            test_backend.backend.create_sampler(&network, &generate_weights(&network)).unwrap(),
        );
        assert!(sampler.get_batch_size() < 150, "the trials must span several passes");
        let all_trials =
            TrialBatch { images: images.view(), noise_keys: &STIMULUS_KEYS, trial_range: 0..150 };
        let last_trial = TrialBatch {
            images: images.slice(s![1.., .., .., ..]),
            noise_keys: &STIMULUS_KEYS[1..],
            trial_range: 149..150,
        };
        let expected = sampler.sample_logits(&last_trial).unwrap().slice(s![0, 0, ..]).mapv(f64::from);
        let identity_permutations =
            Array2::from_shape_fn((150, network.last_block().feature_map.value_count()), |(trial, _)| {
                trial as i16
            });
        let unshuffled_logits = sampler
            .create_shuffler(identity_permutations.view())
            .unwrap()
            .sample_logits(&all_trials)
            .unwrap();
        for logits in [
            sampler.sample_logits(&all_trials).unwrap(),
            unshuffled_logits.shuffled,
            unshuffled_logits.shuffled_after_pool,
        ] {
            assert_close(logits.slice(s![1, 149, ..]), expected.view(), test_backend);
        }
        for (actual, expected) in sampler
            .sample_center_rows(&all_trials)
            .unwrap()
            .iter()
            .zip(sampler.sample_center_rows(&last_trial).unwrap())
        {
            assert_close(
                actual.slice(s![1, 149, ..]),
                expected.flatten().mapv(f64::from).view(),
                test_backend,
            );
        }
    }
}

/// Neuron i is a sum of terms t_ik, one for each independent factor k, so the covariance is
/// p / (1 - p) * sum_k t_ik t_jk. With channel dropout, a term is the sum over the channel's nine taps.
#[test]
fn second_layer_covariance_matches_the_closed_form() {
    const TRIAL_COUNT: usize = 40_000;
    // libtorch's bf16 mode rounds the activations, which loses too much precision with this bias.
    let test_backends =
        Vec::from_iter(list_test_backends().into_iter().filter(|test_backend| test_backend.tolerance < 0.01));
    let architectures =
        [0.5, 0.2].map(|dropout_rate| build_architecture([6, 6, 3], &[&[8, 5]], &[dropout_rate, 0.0]));
    for (architecture, test_backend) in
        iproduct!(architectures.into_iter().flat_map(expand_noise_kinds), &test_backends)
    {
        let (network, dropout_rate, noise) =
            (Network::new(&architecture, None), architecture.dropout[0], architecture.noise);
        let (mut weights, images, second_block) =
            (generate_weights(&network), generate_images(&network), &network.blocks[1]);
        // Large enough that the ReLU never clips.
        weights[second_block.bias.range.clone()].fill(50.0);
        let reference = ReferenceNetwork::new(&network, &weights);
        let input = reference.compute_block_output(
            0,
            &reference.compute_activations(0, &get_image(&images, 0)),
            None,
        );
        let patch = Vec::from_iter(input.slice(s![2..5, 2..5, ..]).permuted_axes([2, 0, 1]).iter().copied());
        let taps_per_factor = if noise == NoiseKind::Channel { 9 } else { 1 };
        let terms = Array2::from_shape_fn((5, 72 / taps_per_factor), |(i, k)| {
            let compute_term =
                |tap: usize| reference.weights[second_block.kernel.range.start + 72 * i + tap] * patch[tap];
            (k * taps_per_factor..(k + 1) * taps_per_factor).map(compute_term).sum::<f64>()
        });
        let expected = terms.dot(&terms.t()) * dropout_rate / (1.0 - dropout_rate);

        let trial_batch = TrialBatch {
            images: images.slice(s![..1, .., .., ..]),
            noise_keys: &STIMULUS_KEYS[..1],
            trial_range: 0..TRIAL_COUNT,
        };
        let center_units = test_backend
            .backend
            .create_sampler(&network, &weights)
            .unwrap()
            .sample_center_units(&trial_batch)
            .unwrap();
        let actual = Moments::from_responses(center_units[1].index_axis(Axis(0), 0)).scatter
            / (TRIAL_COUNT - 1) as f64;
        for ((i, j), actual) in actual.indexed_iter() {
            let standard_error = ((expected[[i, i]] * expected[[j, j]] + expected[[i, j]].powi(2))
                / TRIAL_COUNT as f64)
                .sqrt();
            assert!(
                (actual - expected[[i, j]]).abs() < 4.0 * standard_error,
                "{noise:?} at {dropout_rate}, neurons {i} and {j}: covariance {actual}, expected {}",
                expected[[i, j]]
            );
        }
    }
}

#[test]
fn trials_are_bit_identical_at_dropout_rate_zero() {
    let network = Network::new(&list_architectures()[0], Some(0.0));
    assert!(
        expand_noise_kinds(list_architectures().remove(0))
            .all(|architecture| Network::new(&architecture, Some(0.0)) == network)
    );
    for test_backend in list_test_backends() {
        let (images, sampler) = (
            generate_images(&network),
            test_backend.backend.create_sampler(&network, &generate_weights(&network)).unwrap(),
        );
        for layer_responses in sampler
            .sample_center_units(&TrialBatch {
                images: images.view(),
                noise_keys: &STIMULUS_KEYS,
                trial_range: 0..1500,
            })
            .unwrap()
        {
            assert!(layer_responses.outer_iter().all(|stimulus_responses| {
                Moments::from_responses(stimulus_responses).compute_variance().sum() == 0.0
            }));
        }
    }
}

/// Biases and shifts are zero, as at initialization. The stimulus is blank only in the center receptive
/// field.
#[test]
fn response_is_zero_if_the_receptive_field_is_blank() {
    expand_noise_kinds(build_architecture([32, 32, 3], &[&[20, 20], &[20, 20]], &[0.5; 4]))
        .for_each(check_blank_response);
}

fn check_blank_response(architecture: Architecture) {
    let network = Network::new(&architecture, None);
    let (mut weights, mut images) = (generate_weights(&network), generate_images(&network));
    for block in &network.blocks {
        [&block.bias, &block.shift, &block.running_mean]
            .iter()
            .for_each(|vector| weights[vector.range.clone()].fill(0.0));
    }
    images.slice_mut(s![0, 10..24, 10..24, ..]).fill(0.0);
    for TestBackend { name, backend, .. } in list_test_backends() {
        let trial_batch =
            TrialBatch { images: images.view(), noise_keys: &STIMULUS_KEYS, trial_range: 0..50 };
        for layer_responses in
            backend.create_sampler(&network, &weights).unwrap().sample_center_units(&trial_batch).unwrap()
        {
            let [blank_response, stimulus_response] =
                [0, 1].map(|stimulus| layer_responses.index_axis(Axis(0), stimulus).sum());
            assert!(
                blank_response == 0.0 && stimulus_response > 0.0,
                "{name}: {blank_response} and {stimulus_response}"
            );
        }
    }
}

/// Imported weights may combine large activations with small weights in the next layer.
#[test]
fn channels_of_very_different_magnitudes_lose_no_precision() {
    let network = Network::new(&build_architecture([8, 8, 3], &[&[6, 6, 6]], &[0.5, 0.5, 0.0]), None);
    let (mut weights, images) = (generate_weights(&network), generate_images(&network));
    let (first_block, second_block) = (&network.blocks[0], &network.blocks[1]);
    [&first_block.scale, &first_block.shift].iter().for_each(|vector| weights[vector.range.start] *= 1e4);
    for kernel in weights[second_block.kernel.range.clone()].chunks_mut(6 * 9) {
        kernel[..9].iter_mut().for_each(|weight| *weight /= 1e4);
    }
    let trial_batch = TrialBatch { images: images.view(), noise_keys: &STIMULUS_KEYS, trial_range: 0..1 };
    let feature_maps = ReferenceNetwork::new(&network, &weights)
        .run_trial(&get_image(&images, 0), trial_batch.get_noise_key(0, 0));
    for test_backend in &list_test_backends() {
        let center_units = test_backend
            .backend
            .create_sampler(&network, &weights)
            .unwrap()
            .sample_center_units(&trial_batch)
            .unwrap();
        assert_close(center_units[2].slice(s![0, 0, ..]), feature_maps[2].slice(s![4, 4, ..]), test_backend);
    }
}

#[test]
fn banded_shuffling_is_bit_identical_to_full_shuffling() {
    // Heights that produce each size of partial tile, at each pooling level.
    let partial_tile_architectures = [21, 22, 27, 38]
        .map(|height| build_architecture([height, 5, 1], &[&[3, 17], &[4, 18]], &[0.0, 0.5, 0.2, 0.3]));
    let architectures = list_architectures()
        .into_iter()
        .take(8)
        .chain(partial_tile_architectures.into_iter().flat_map(expand_noise_kinds))
        .collect_vec();
    let permutations = TrialPermutations { key: RngKey(4), trial_count: 5 };
    for TestBackend { name, backend, .. } in
        list_test_backends().into_iter().filter(|test_backend| test_backend.name.starts_with("native"))
    {
        for architecture in &architectures {
            let network = Network::new(architecture, None);
            let (images, sampler) = (
                generate_images(&network),
                backend.create_sampler(&network, &generate_weights(&network)).unwrap(),
            );
            let sample_logits = |shuffler: Box<dyn Shuffler + '_>| {
                let logits = shuffler
                    .sample_logits(&TrialBatch {
                        images: images.view(),
                        noise_keys: &STIMULUS_KEYS,
                        trial_range: 3..8,
                    })
                    .unwrap();
                [logits.intact, logits.shuffled, logits.shuffled_after_pool]
            };
            let permutation_table =
                permutations.generate_table(network.last_block().feature_map.value_count());
            let expected = sample_logits(sampler.create_shuffler(permutation_table.t()).unwrap());
            for band_height in [4, 8] {
                let actual =
                    sample_logits(sampler.create_banded_shuffler(permutations, band_height).unwrap());
                assert_eq!(actual, expected, "{name}, {band_height} rows of {architecture:?}");
            }
        }
    }
}
