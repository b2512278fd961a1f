//! Runs the factor analysis and the decoders for `tests/baseline/numerics.py`, and prints the results as JSON.
//!
//! An array file contains its shape as three little-endian `u64` values, followed by `f32` values in row-major order.

#[path = "../../stats/tests/integration/rng.rs"]
mod rng;

use std::error::Error;
use std::time::Instant;

use mcctl_decoding::{Decoders, Scores, Svm, TrainingSet};
use mcctl_stats::Moments;
use mcctl_stats::factor::{self, FACTOR_COUNT, ModeSums};
use ndarray::{Array2, Array3, ArrayView2, ArrayViewMut2, Axis};
use rayon::prelude::*;
use rng::SplitMix64;
use serde_json::{Value, json};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const USAGE: &str = "usage: numerics modes INTACT SHUFFLED | factor RESPONSES | svm RESPONSES LABELS \
                     | decoders TRAIN LABELS TEST LABELS PERMUTATIONS | paper-size";

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let command = arguments.next().ok_or(USAGE)?;
    let arrays = arguments.map(|path| read_array(&path)).collect::<Result<Vec<_>>>()?;
    let output = match (command.as_str(), &arrays[..]) {
        ("modes", [intact, shuffled]) => run_mode_analysis(intact, shuffled),
        ("factor", [responses]) => time_factor_fits(responses)?,
        ("svm", [responses, labels]) => run_svm(responses, labels)?,
        ("decoders", [train_responses, train_labels, test_responses, test_labels, permutations]) => {
            run_decoders(
                build_training_set(train_responses, train_labels)?,
                test_responses,
                test_labels,
                permutations.index_axis(Axis(0), 0),
            )?
        }
        ("paper-size", []) => run_paper_size_benchmark()?,
        _ => return Err(USAGE.into()),
    };
    println!("{output}");
    Ok(())
}

fn read_array(path: &str) -> Result<Array3<f32>> {
    let bytes = std::fs::read(path)?;
    let (header, values) = bytes
        .split_at_checked(24)
        .ok_or_else(|| format!("{path} is shorter than the 24-byte shape header"))?;
    let shape = [0, 1, 2].map(|axis| u64::from_le_bytes(header.as_chunks().0[axis]) as usize);
    Ok(Array3::from_shape_vec(
        shape,
        values.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect(),
    )?)
}

fn run_mode_analysis(intact: &Array3<f32>, shuffled: &Array3<f32>) -> Value {
    let mut mode_sums = ModeSums::new(intact.dim().2);
    for (intact, shuffled) in intact.outer_iter().zip(shuffled.outer_iter()) {
        mode_sums.merge(ModeSums::from_stimulus(
            &Moments::from_responses(intact),
            &Moments::from_responses(shuffled),
        ));
    }
    let summary = mode_sums.summarize();
    json!({
        "intact": [summary.spectrum.stimulus_share, summary.spectrum_cov.stimulus_share],
        "shuffled": [summary.null_spectrum.stimulus_share, summary.null_spectrum_cov.stimulus_share],
    })
}

fn time_factor_fits(responses: &Array3<f32>) -> Result<Value> {
    let measure_fit_duration = |trials| {
        let start_time = Instant::now();
        let model = factor::fit_factor_model(
            factor::covariance_to_correlation(Moments::from_responses(trials).scatter.view()).view(),
            FACTOR_COUNT,
        )?;
        Ok(json!({ "seconds": start_time.elapsed().as_secs_f64(), "log_likelihood": model.log_likelihood }))
    };
    responses.outer_iter().map(measure_fit_duration).collect()
}

fn build_training_set(responses: &Array3<f32>, labels: &Array3<f32>) -> Result<TrainingSet> {
    let mut training_set = TrainingSet::new(responses.dim().2, responses.dim().1);
    responses
        .outer_iter()
        .zip(labels)
        .try_for_each(|(image_responses, &label)| training_set.push(image_responses, label as usize))?;
    Ok(training_set)
}

fn count_classes(labels: &Array3<f32>) -> usize {
    labels.fold(0, |class_count, &label| class_count.max(label as usize + 1))
}

fn run_svm(responses: &Array3<f32>, labels: &Array3<f32>) -> Result<Value> {
    let (start_time, neurons) = (Instant::now(), Vec::from_iter(0..responses.dim().2));
    let svm = Svm::fit(&build_training_set(responses, labels)?, count_classes(labels), &neurons, &|| false)?;
    Ok(
        json!({ "seconds": start_time.elapsed().as_secs_f64(), "weights": svm.weights, "converged": svm.converged }),
    )
}

/// Shuffles every image with the same `permutations[trial, neuron]`, so that the reference implementation can
/// reproduce the shuffle.
fn run_decoders(
    training_set: TrainingSet,
    test_responses: &Array3<f32>,
    test_labels: &Array3<f32>,
    permutations: ArrayView2<f32>,
) -> Result<Value> {
    let permute_trials = |responses: ArrayView2<f32>| {
        Array2::from_shape_fn(responses.dim(), |index| responses[[permutations[index] as usize, index.1]])
    };
    let shuffle_trials =
        |_, mut responses: ArrayViewMut2<f32>| permute_trials(responses.view()).assign_to(&mut responses);
    let decoders = Decoders::fit(
        training_set,
        count_classes(test_labels),
        &[Vec::from_iter(0..test_responses.dim().2)],
        &shuffle_trials,
        &|| false,
    )?;
    let mut scores = Scores::default();
    for (image_responses, &label) in test_responses.outer_iter().zip(test_labels) {
        scores.merge(decoders.score_image(
            image_responses,
            permute_trials(image_responses).view(),
            label as usize,
        )?);
    }
    Ok(json!(decoders.summarize(&scores)))
}

/// Benchmarks decoding with the paper's image, trial and neuron counts, on lazily generated, rectified responses.
fn run_paper_size_benchmark() -> Result<Value> {
    const IMAGE_COUNT: usize = 10_000;
    const TRIAL_COUNT: usize = 300;
    const NEURON_COUNT: usize = 256;
    const CLASS_COUNT: usize = 10;
    const LATENT_COUNT: usize = 24;
    let mut rng = SplitMix64(0);
    let (tuning_weights, class_means) = (
        rng.sample_normal(LATENT_COUNT, NEURON_COUNT) * 0.2,
        rng.sample_normal(CLASS_COUNT, LATENT_COUNT) * 0.6,
    );
    let generate_image_responses = |index: usize| {
        let mut rng = SplitMix64(SplitMix64(index as u64).next_u64());
        let latents = rng.sample_normal(TRIAL_COUNT, LATENT_COUNT) * 0.5
            + rng.sample_normal(1, LATENT_COUNT)
            + class_means.row(index % CLASS_COUNT);
        (latents.dot(&tuning_weights)
            + rng.sample_normal(TRIAL_COUNT, NEURON_COUNT)
            + rng.sample_normal(1, NEURON_COUNT) * 0.3)
            .mapv_into(|activation| (activation - 0.5).max(0.0))
    };
    let sample_subset = |subset_size| {
        let mut neurons = Vec::from_iter(0..NEURON_COUNT);
        (0..subset_size)
            .for_each(|index| neurons.swap(index, index + rng.sample_index(NEURON_COUNT - index)));
        neurons[..subset_size].to_vec()
    };
    let subsets: Vec<_> = [10, 50, 100, 150, 200, 250]
        .into_iter()
        .flat_map(|subset_size| [subset_size; 3])
        .map(sample_subset)
        .collect();
    let shuffle_trials =
        |index: usize, responses: ArrayViewMut2<f32>| SplitMix64(!(index as u64)).shuffle_columns(responses);

    let (mut training_set, mut storing_seconds) = (TrainingSet::new(NEURON_COUNT, TRIAL_COUNT), 0.0);
    for index in 0..IMAGE_COUNT {
        let (responses, start_time) = (generate_image_responses(index), Instant::now());
        training_set.push(responses.view(), index % CLASS_COUNT)?;
        storing_seconds += start_time.elapsed().as_secs_f64();
    }
    let start_time = Instant::now();
    let decoders = Decoders::fit(training_set, CLASS_COUNT, &subsets, &shuffle_trials, &|| false)?;
    let fitting_seconds = start_time.elapsed().as_secs_f64();

    let (mut scores, mut scoring_seconds) = (Scores::default(), 0.0);
    for batch_start in (IMAGE_COUNT..2 * IMAGE_COUNT).step_by(100) {
        let generate_test_responses = |index| {
            let intact = generate_image_responses(index);
            let mut shuffled = intact.clone();
            shuffle_trials(index, shuffled.view_mut());
            (intact, shuffled, index % CLASS_COUNT)
        };
        let (batch_responses, start_time) = (
            Vec::from_par_iter((batch_start..batch_start + 100).into_par_iter().map(generate_test_responses)),
            Instant::now(),
        );
        let batch_scores = batch_responses
            .par_iter()
            .map(|(intact, shuffled, label)| decoders.score_image(intact.view(), shuffled.view(), *label));
        for image_scores in Vec::from_par_iter(batch_scores) {
            scores.merge(image_scores?);
        }
        scoring_seconds += start_time.elapsed().as_secs_f64();
    }
    Ok(
        json!({ "storing": storing_seconds, "fitting": fitting_seconds, "scoring": scoring_seconds, "results": decoders.summarize(&scores) }),
    )
}
