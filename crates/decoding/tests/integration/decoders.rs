//! The SVM solver and the decoders, on synthetic responses.

use std::sync::atomic::{AtomicUsize, Ordering};

use mcctl_decoding::{Decoders, DecodingError, Scores, Svm, TrainingSet};
use mcctl_stats::saturation::DecoderResult;
use ndarray::{Array1, Array2, ArrayViewMut2, Axis, aview1, concatenate};
use ndarray_linalg::Solve;

use crate::rng::SplitMix64;

type LabeledResponses = (Array2<f32>, usize);

/// Generates images whose labels cycle through the classes. Class means have the standard deviation `class_mean_std`.
fn generate_images(
    image_count: usize,
    trial_count: usize,
    neuron_count: usize,
    class_count: usize,
    class_mean_std: f32,
) -> Vec<LabeledResponses> {
    let mut rng = SplitMix64(1);
    let class_means = rng.sample_normal(class_count, neuron_count) * class_mean_std;
    (0..image_count)
        .map(|index| {
            (
                rng.sample_normal(trial_count, neuron_count) + class_means.row(index % class_count),
                index % class_count,
            )
        })
        .collect()
}

fn build_training_set(images: &[LabeledResponses]) -> TrainingSet {
    let mut training_set = TrainingSet::new(images[0].0.ncols(), images[0].0.nrows());
    images.iter().for_each(|(responses, label)| training_set.push(responses.view(), *label).unwrap());
    training_set
}

fn shuffle_image_trials(index: usize, responses: ArrayViewMut2<f32>) {
    SplitMix64(SplitMix64(index as u64).next_u64()).shuffle_columns(responses);
}

/// Fits and scores a decoder on the first `size` neurons, for each size in `population_sizes`.
fn fit_and_score_decoders(
    training_images: &[LabeledResponses],
    test_images: &[LabeledResponses],
    class_count: usize,
    population_sizes: &[usize],
) -> Vec<DecoderResult> {
    let subsets: Vec<Vec<usize>> = population_sizes.iter().map(|&size| (0..size).rev().collect()).collect();
    let decoders = Decoders::fit(
        build_training_set(training_images),
        class_count,
        &subsets,
        &shuffle_image_trials,
        &|| false,
    )
    .unwrap();
    let mut scores = Scores::default();
    for (index, (intact, label)) in test_images.iter().enumerate() {
        let mut shuffled = intact.clone();
        shuffle_image_trials(training_images.len() + index, shuffled.view_mut());
        scores.merge(decoders.score_image(intact.view(), shuffled.view(), *label).unwrap());
    }
    decoders.summarize(&scores)
}

/// Fits all neurons, and checks in `f64` that an exact Newton step would decrease the objective only negligibly.
fn assert_fit_is_optimal(images: &[LabeledResponses], class_count: usize) {
    let (trial_count, neuron_count) = images[0].0.dim();
    let svm = Svm::fit(&build_training_set(images), class_count, &Vec::from_iter(0..neuron_count), &|| false)
        .unwrap();
    assert!(svm.converged && svm.classes.len() == class_count);
    let views: Vec<_> = images.iter().map(|(responses, _)| responses.view()).collect();
    let responses = concatenate(Axis(0), &views).unwrap().mapv(f64::from);
    let standardized =
        (&responses - responses.mean_axis(Axis(0)).unwrap()) / responses.std_axis(Axis(0), 0.0);
    let inputs = concatenate![Axis(1), standardized, Array2::ones((responses.nrows(), 1))];
    for (class, weights) in svm.weights.iter().map(|weights| aview1(weights)).enumerate() {
        let signs = Array1::from_shape_fn(inputs.nrows(), |sample| {
            if images[sample / trial_count].1 == class { 1.0 } else { -1.0 }
        });
        let slack = (1.0 - inputs.dot(&weights) * &signs).mapv(|slack: f64| slack.max(0.0));
        let objective = weights.dot(&weights) / 2.0 + slack.dot(&slack);
        let gradient = &weights - 2.0 * (&slack * signs).dot(&inputs);
        let active_inputs =
            inputs.select(Axis(0), &Vec::from_iter((0..slack.len()).filter(|&sample| slack[sample] > 0.0)));
        let hessian = Array2::eye(neuron_count + 1) + 2.0 * active_inputs.t().dot(&active_inputs);
        let decrement = hessian.solve(&gradient).unwrap().dot(&gradient) / 2.0;
        assert!(
            decrement < 3e-5 * objective,
            "class {class}: a Newton step decreases the objective {objective} by {decrement}"
        );
    }
}

/// Rectifies the responses, and rounds them to values that `f16` represents exactly.
fn rectify_responses(mut images: Vec<LabeledResponses>) -> Vec<LabeledResponses> {
    for (responses, _) in &mut images {
        responses.mapv_inplace(|activation| (activation.max(0.0) * 64.0).round() / 64.0);
    }
    images
}

#[test]
fn fits_converge_to_the_objective_minimum() {
    assert_fit_is_optimal(&rectify_responses(generate_images(120, 70, 6, 3, 0.5)), 3);
    assert_fit_is_optimal(&rectify_responses(generate_images(12, 9, 20, 4, 2.0)), 4);
    assert_fit_is_optimal(&rectify_responses(generate_images(26, 1, 30, 13, 0.5)), 13);
    assert_fit_is_optimal(&rectify_responses(generate_images(2, 1100, 3, 2, 0.3)), 2);
}

#[test]
fn fits_converge_with_duplicate_and_sparse_neurons() {
    let mut images = rectify_responses(generate_images(150, 70, 12, 3, 0.4));
    for (index, (responses, _)) in images.iter_mut().enumerate() {
        for (trial, mut trial_responses) in responses.outer_iter_mut().enumerate() {
            trial_responses[1] = trial_responses[0];
            (4..12)
                .for_each(|neuron| trial_responses[neuron] = f32::from(index % 50 == neuron && trial == 60));
        }
    }
    assert_fit_is_optimal(&images, 3);
}

#[test]
fn information_limiting_correlations_saturate_accuracy_unless_shuffled() {
    // The signal and a shared noise lie along the same direction, which caps accuracy at Phi(1) = 0.841.
    let mut rng = SplitMix64(2);
    let mut generate_image = |index: usize| {
        let stimulus = rng.sample_normal(100, 1) + if index.is_multiple_of(2) { -1.0 } else { 1.0 };
        (rng.sample_normal(100, 64) + stimulus * 0.5, index % 2)
    };
    let images: Vec<LabeledResponses> = (0..160).map(&mut generate_image).collect();
    let results = fit_and_score_decoders(&images[..80], &images[80..], 2, &[4, 32, 64]);
    let [intact_small, intact_medium, intact_full, _, shuffled_medium, shuffled_full] = &results[..] else {
        panic!("{results:?}")
    };
    let get_accuracy = |result: &DecoderResult| result.accuracy.unwrap();
    assert!(get_accuracy(intact_small) < 0.78 && get_accuracy(intact_medium) > 0.81, "{results:?}");
    assert!(
        get_accuracy(intact_full) < 0.85 && get_accuracy(intact_full) - get_accuracy(intact_medium) < 0.015,
        "{results:?}"
    );
    assert!(get_accuracy(shuffled_full) > 0.998, "{results:?}");
    assert!(intact_full.d_prime.unwrap() < 1.1 * intact_medium.d_prime.unwrap(), "{results:?}");
    assert!(shuffled_full.d_prime.unwrap() > 2.0 * shuffled_medium.d_prime.unwrap(), "{results:?}");
    assert!(results.iter().all(|result| result.converged && result.excluded_class_count == 0));
}

#[test]
fn results_do_not_depend_on_the_number_of_threads() {
    let images = generate_images(330, 64, 5, 3, 0.5);
    let [single_threaded, multi_threaded] = [1, 5].map(|thread_count| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(thread_count).build().unwrap();
        pool.install(|| fit_and_score_decoders(&images[..300], &images[300..], 3, &[2, 5, 2]))
    });
    assert_eq!(single_threaded, multi_threaded);
    let decoder_keys: Vec<_> = single_threaded
        .iter()
        .map(|result| (result.neuron_count, result.subset_index, result.shuffled))
        .collect();
    assert_eq!(
        decoder_keys,
        [(2, 0, false), (5, 0, false), (2, 1, false), (2, 0, true), (5, 0, true), (2, 1, true)]
    );
}

#[test]
fn results_are_invariant_to_neuron_scale() {
    let unscaled_images = generate_images(40, 20, 3, 2, 0.7);
    let gains = [2f32.powi(-100), 1.0, 2f32.powi(100)];
    let scaled_images: Vec<LabeledResponses> =
        unscaled_images.iter().map(|(responses, label)| (responses * &aview1(&gains), *label)).collect();
    assert_eq!(
        fit_and_score_decoders(&unscaled_images[..20], &unscaled_images[20..], 2, &[3]),
        fit_and_score_decoders(&scaled_images[..20], &scaled_images[20..], 2, &[3])
    );
}

#[test]
fn constant_neurons_have_zero_weight_and_chance_accuracy() {
    let mut images = generate_images(40, 10, 3, 2, 3.0);
    images.iter_mut().for_each(|(responses, _)| responses.column_mut(0).fill(0.1));
    let svm = Svm::fit(&build_training_set(&images), 2, &[0, 1, 2], &|| false).unwrap();
    assert!(svm.weights.iter().all(|weights| weights[0] == 0.0 && weights[1] != 0.0));
    for result in fit_and_score_decoders(&images[..20], &images[20..], 2, &[0, 1]) {
        assert_eq!((result.accuracy, result.d_prime, result.converged), (Some(0.5), None, true));
    }
}

#[test]
fn classes_with_too_few_images_are_excluded_and_counted() {
    let images = generate_images(9, 12, 12, 3, 4.0);
    let evaluate_split = |training_indices: &[usize], test_images: &[LabeledResponses]| {
        let training_images: Vec<LabeledResponses> =
            training_indices.iter().map(|&index| images[index].clone()).collect();
        let result = fit_and_score_decoders(&training_images, test_images, 3, &[12]).remove(0);
        assert!(result.converged && result.d_prime.is_some() == (result.excluded_class_count < 3));
        (result.accuracy, result.excluded_class_count)
    };
    assert_eq!(evaluate_split(&[0, 1, 2, 3, 4, 5], &images[6..]), (Some(1.0), 0));
    assert_eq!(evaluate_split(&[0, 2, 3, 5], &images[6..]), (Some(2.0 / 3.0), 1));
    assert_eq!(evaluate_split(&[0, 1, 2], &images[6..]), (Some(1.0), 3));
    assert_eq!(evaluate_split(&[1], &images[6..]), (Some(1.0 / 3.0), 3));
    assert_eq!(evaluate_split(&[0, 1, 2, 3, 4, 5], &[]), (None, 3));
}

#[test]
fn invalid_input_returns_an_error() {
    let fit_decoders = |training_set, class_count, neuron| {
        Decoders::fit(training_set, class_count, &[vec![neuron]], &shuffle_image_trials, &|| false)
    };
    let mut training_set = build_training_set(&generate_images(4, 3, 2, 2, 1.0));
    let (misshaped_responses, infinite_responses) =
        (Array2::zeros((3, 5)), Array2::from_elem((3, 2), f32::INFINITY));
    let shape_error = DecodingError::ShapeMismatch { expected: (3, 2), actual: (3, 5) };
    assert_eq!(training_set.push(misshaped_responses.view(), 0), Err(shape_error));
    assert_eq!(training_set.push(infinite_responses.view(), 0), Err(DecodingError::NotFinite));
    assert_eq!(TrainingSet::new(2, 0).push(Array2::zeros((0, 2)).view(), 0), Err(DecodingError::NoTrials));
    assert_eq!(fit_decoders(TrainingSet::new(2, 3), 2, 0).unwrap_err(), DecodingError::NoTrials);
    assert_eq!(
        fit_decoders(training_set.clone(), 1, 0).unwrap_err(),
        DecodingError::LabelOutOfRange { label: 1, class_count: 1 }
    );
    assert_eq!(
        fit_decoders(training_set.clone(), 2, 2).unwrap_err(),
        DecodingError::NeuronOutOfRange { neuron: 2, neuron_count: 2 }
    );

    let (decoders, valid_responses) = (fit_decoders(training_set, 2, 0).unwrap(), Array2::zeros((3, 2)));
    assert_eq!(decoders.score_image(valid_responses.view(), misshaped_responses.view(), 0), Err(shape_error));
    assert_eq!(
        decoders.score_image(infinite_responses.view(), valid_responses.view(), 0),
        Err(DecodingError::NotFinite)
    );
    assert_eq!(
        decoders.score_image(valid_responses.view(), valid_responses.view(), 2),
        Err(DecodingError::LabelOutOfRange { label: 2, class_count: 2 })
    );
}

#[test]
fn a_fit_can_be_cancelled_at_any_point() {
    let training_set = build_training_set(&generate_images(6, 5, 3, 2, 1.0));
    let fit_decoders = |max_check_count: usize| {
        let check_count = AtomicUsize::new(0);
        let is_cancelled = || check_count.fetch_add(1, Ordering::Relaxed) >= max_check_count;
        (
            Decoders::fit(training_set.clone(), 2, &[vec![0, 2]], &shuffle_image_trials, &is_cancelled).err(),
            check_count.into_inner(),
        )
    };
    let (error, check_count) = fit_decoders(usize::MAX);
    assert!(error.is_none() && check_count > 10);
    assert!(
        (0..check_count)
            .all(|max_check_count| fit_decoders(max_check_count).0 == Some(DecodingError::Cancelled))
    );
}
