//! Calibrated linear decoders for subsets of neurons, fitted to intact and to shuffled trials.

use std::collections::HashMap;

use mcctl_stats::saturation::DecoderResult;
use mcctl_stats::{AccuracyCounter, Estimate};
use ndarray::ArrayView2;
use rayon::prelude::*;

use crate::design_matrix::Standardizer;
use crate::error::{DecodingError, IsCancelledFn, Result, check_cancelled, check_label};
use crate::kernels::{PackedWeights, Panel, dispatch_simd, project_inputs};
use crate::platt::Sigmoid;
use crate::scores::{DecoderScores, ScalarMoments, Scores};
use crate::svm::{Svm, Trainer};
use crate::training_set::{EncodedImage, ShuffleFn, TrainingSet};

/// The index stride of the images held out for Platt scaling, within each class and starting at index 1.
const HELD_OUT_STRIDE: usize = 10;
/// The approximate number of calibration samples, taken from the first trials of each held-out image. A sigmoid has
/// only two parameters, so more are unnecessary.
const CALIBRATION_SAMPLE_COUNT: usize = 20_000;

/// Two decoders for each subset of neurons: one for intact trials and one for shuffled trials. Each is an [`Svm`] with
/// Platt scaling.
#[derive(Clone, Debug)]
pub struct Decoders {
    class_count: usize,
    standardizer: Standardizer,
    intact_decoders: Vec<Decoder>,
    shuffled_decoders: Vec<Decoder>,
}

impl Decoders {
    /// Fits a decoder to each list of neuron indices in `subsets`, shuffles `training_set` in place, and fits each
    /// again. It runs on the current rayon thread pool.
    ///
    /// A class with no training image is never predicted.
    pub fn fit(
        mut training_set: TrainingSet,
        class_count: usize,
        subsets: &[Vec<usize>],
        shuffle: ShuffleFn,
        is_cancelled: IsCancelledFn,
    ) -> Result<Self> {
        training_set.validate(class_count, subsets.iter().flatten())?;
        // Shuffling within an image changes no neuron's mean or variance, so both fits share the standardizer.
        let standardizer = Standardizer::fit(
            &split_held_out_images(&training_set).0,
            training_set.neuron_count,
            is_cancelled,
        )?;
        let intact_decoders = Decoder::fit_subsets(&training_set, subsets, &standardizer, is_cancelled)?;
        training_set.shuffle(shuffle, is_cancelled)?;
        let shuffled_decoders = Decoder::fit_subsets(&training_set, subsets, &standardizer, is_cancelled)?;
        Ok(Self { class_count, standardizer, intact_decoders, shuffled_decoders })
    }

    /// Scores one test image from its `[trial, neuron]` responses, on the calling thread.
    pub fn score_image(
        &self,
        intact_responses: ArrayView2<f32>,
        shuffled_responses: ArrayView2<f32>,
        label: usize,
    ) -> Result<Scores> {
        check_label(label, self.class_count)?;
        let expected_shape = (intact_responses.nrows(), self.standardizer.neuron_count());
        let (mut scores, mut outputs) = (Scores::default(), Panel::default());
        for (responses, decoders) in [
            (intact_responses.view(), &self.intact_decoders),
            (shuffled_responses.view(), &self.shuffled_decoders),
        ] {
            if responses.dim() != expected_shape {
                return Err(DecodingError::ShapeMismatch {
                    expected: expected_shape,
                    actual: responses.dim(),
                });
            }
            if !responses.fold(true, |is_finite, response| is_finite & response.is_finite()) {
                return Err(DecodingError::NotFinite);
            }
            let inputs = self.standardizer.transform(responses);
            for decoder in decoders {
                project_inputs(&decoder.weights, &inputs, &decoder.input_rows, &mut outputs);
                scores.decoder_scores.push(decoder.score_outputs(&mut outputs, responses.nrows(), label));
            }
        }
        Ok(scores)
    }

    /// Returns one result per subset for intact trials, followed by one per subset for shuffled trials.
    pub fn summarize(&self, scores: &Scores) -> Vec<DecoderResult> {
        let empty_scores = DecoderScores::default();
        let mut decoder_scores_iter = scores.decoder_scores.iter();
        let mut results = Vec::new();
        for (is_shuffled, decoders) in [(false, &self.intact_decoders), (true, &self.shuffled_decoders)] {
            for (index, decoder) in decoders.iter().enumerate() {
                let decoder_scores = decoder_scores_iter.next().unwrap_or(&empty_scores);
                let d_prime = Estimate::from_values(decoder_scores.iter_d_primes());
                results.push(DecoderResult {
                    neuron_count: decoder.input_rows.len() - 1,
                    subset_index: decoders[..index]
                        .iter()
                        .filter(|other| other.input_rows.len() == decoder.input_rows.len())
                        .count(),
                    shuffled: is_shuffled,
                    accuracy: decoder_scores.accuracy.compute_accuracy(),
                    d_prime: d_prime.map(|estimate| estimate.mean),
                    excluded_class_count: self
                        .class_count
                        .saturating_sub(d_prime.map_or(0, |estimate| estimate.n)),
                    converged: decoder.converged,
                });
            }
        }
        results
    }
}

/// Splits the images into training images, which include the first image of each class, and calibration images.
fn split_held_out_images(training_set: &TrainingSet) -> (Vec<&EncodedImage>, Vec<&EncodedImage>) {
    let mut class_counts = HashMap::new();
    training_set.images.iter().partition(|image| {
        let index_in_class = *class_counts.entry(image.label).and_modify(|count| *count += 1).or_insert(0);
        index_in_class % HELD_OUT_STRIDE != 1
    })
}

#[derive(Clone, Debug)]
struct Decoder {
    /// The subset's row indices in a panel of all neurons, followed by the index of the intercept row.
    input_rows: Vec<usize>,
    weights: PackedWeights,
    /// The positive class of each classifier. `sigmoids` has the same order.
    classes: Vec<usize>,
    sigmoids: Vec<Option<Sigmoid>>,
    converged: bool,
}

struct HeldOutImage {
    inputs: Panel,
    trial_count: usize,
    label: usize,
}

impl Decoder {
    fn fit_subsets(
        training_set: &TrainingSet,
        subsets: &[Vec<usize>],
        standardizer: &Standardizer,
        is_cancelled: IsCancelledFn,
    ) -> Result<Vec<Self>> {
        let (training_images, held_out_images) = split_held_out_images(training_set);
        let trainer = Trainer::new(&training_images, standardizer);
        let trial_count = CALIBRATION_SAMPLE_COUNT.div_ceil(held_out_images.len().max(1));
        let held_out_images: Vec<HeldOutImage> = (held_out_images.par_iter())
            .map(|image| HeldOutImage {
                inputs: standardizer.transform(image.decode_responses(trial_count).view()),
                trial_count: trial_count.min(image.trial_count),
                label: image.label,
            })
            .collect();
        let fit_subset = |subset: &Vec<usize>| {
            // Sorting the indices makes memory access sequential.
            let mut input_rows = subset.clone();
            input_rows.sort_unstable();
            let Svm { classes, weights, converged } = trainer.fit(&input_rows, is_cancelled)?;
            input_rows.push(training_set.neuron_count);
            let weights = PackedWeights::from_vectors(&weights.iter().map(Vec::as_slice).collect::<Vec<_>>());
            Self { input_rows, weights, classes, sigmoids: Vec::new(), converged }
                .calibrate_sigmoids(&held_out_images, is_cancelled)
        };
        subsets.iter().map(fit_subset).collect()
    }

    fn calibrate_sigmoids(
        self,
        held_out_images: &[HeldOutImage],
        is_cancelled: IsCancelledFn,
    ) -> Result<Self> {
        let outputs: Vec<Panel> = (held_out_images.par_iter())
            .map(|image| {
                let mut outputs = Panel::default();
                project_inputs(&self.weights, &image.inputs, &self.input_rows, &mut outputs);
                outputs
            })
            .collect();
        let fit_sigmoid = |(classifier, &class): (usize, &usize)| {
            check_cancelled(is_cancelled)?;
            let (mut positive_scores, mut negative_scores) = (Vec::new(), Vec::new());
            for (image, outputs) in held_out_images.iter().zip(&outputs) {
                let class_scores =
                    if image.label == class { &mut positive_scores } else { &mut negative_scores };
                class_scores.extend_from_slice(&outputs.row(classifier)[..image.trial_count]);
            }
            Ok(Sigmoid::fit(&positive_scores, &negative_scores))
        };
        Ok(Self {
            sigmoids: self.classes.par_iter().enumerate().map(fit_sigmoid).collect::<Result<_>>()?,
            ..self
        })
    }

    /// Scores one image from its classifiers' `outputs`, which are overwritten with probabilities.
    fn score_outputs(&self, outputs: &mut Panel, trial_count: usize, label: usize) -> DecoderScores {
        dispatch_simd(
            #[inline(always)]
            || {
                let accuracy = AccuracyCounter {
                    correct_count: self.count_correct_trials(outputs, trial_count, label),
                    total_count: trial_count as u64,
                };
                let mut probability_moments = Vec::with_capacity(self.classes.len());
                for (classifier, sigmoid) in self.sigmoids.iter().enumerate() {
                    let Some(sigmoid) = *sigmoid else { continue };
                    let row = outputs.row_mut(classifier);
                    for output in row.iter_mut() {
                        *output = sigmoid.compute_probability(*output);
                    }
                    let mut moments = [ScalarMoments::default(); 2];
                    moments[usize::from(self.classes[classifier] != label)] =
                        ScalarMoments::from_values(&row[..trial_count]);
                    probability_moments.push(moments);
                }
                DecoderScores { accuracy, probability_moments }
            },
        )
    }

    /// Counts the trials in which the classifier of `label` has the highest score. Ties resolve to the lowest class.
    #[inline(always)]
    fn count_correct_trials(&self, outputs: &Panel, trial_count: usize, label: usize) -> u64 {
        let Ok(label_classifier) = self.classes.binary_search(&label) else { return 0 };
        let mut is_correct = vec![1u32; outputs.row(label_classifier).len()];
        for classifier in 0..self.classes.len() {
            for ((is_correct, label_score), score) in
                is_correct.iter_mut().zip(outputs.row(label_classifier)).zip(outputs.row(classifier))
            {
                *is_correct &= u32::from(if classifier < label_classifier {
                    label_score > score
                } else {
                    label_score >= score
                });
            }
        }
        is_correct[..trial_count].iter().map(|&flag| u64::from(flag)).sum()
    }
}
