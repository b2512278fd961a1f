//! The slack of each sample under each classifier, and the passes over the samples that update it.
//!
//! A classifier separates one class from the rest. A sample's slack is `1 - sign * score`. While that is positive, the
//! sample is active and has the loss `slack^2`. Each pass handles all classifiers, and sums in a fixed order.

use rayon::prelude::*;

use crate::design_matrix::DesignMatrix;
use crate::error::{IsCancelledFn, Result, check_cancelled};
use crate::kernels::{
    OutputRegion, PackedWeights, Panel, add_products, compute_hinge_sums, dispatch_simd, project_inputs,
    sum_by,
};

/// The number of samples decoded at a time. With 250 neurons, a batch fits in a core's cache.
const SAMPLES_PER_BATCH: usize = 400;
const BATCHES_PER_TASK: usize = 16;

pub(crate) struct Margins<'a> {
    pub batches: Vec<Batch<'a>>,
    pub feature_count: usize,
    /// The positive class of each classifier.
    classes: &'a [usize],
    is_cancelled: IsCancelledFn<'a>,
}

pub(crate) struct Batch<'a> {
    pub design_matrix: DesignMatrix<'a>,
    /// One per sample.
    pub squared_norms: Vec<f32>,
    /// `[classifier, sample]`.
    pub slack: Panel,
    /// The decrease in slack for a unit step along each classifier's search direction.
    slack_change: Panel,
}

/// One classifier's sums over its active samples.
#[derive(Clone, Debug)]
pub(crate) struct ActiveSums {
    pub sample_count: f64,
    /// The sum of `slack^2`.
    pub loss: f64,
    /// The sum of `sign * slack * x`, where x is a sample's feature vector.
    pub weighted_input_sum: Vec<f64>,
}

#[derive(Default)]
struct ScratchBuffers {
    inputs: Panel,
    outputs: Panel,
}

impl<'a> Margins<'a> {
    /// Computes the margins for one vector of `weights` per class, and each classifier's sums at those weights.
    pub fn from_weights(
        design_matrix: DesignMatrix<'a>,
        classes: &'a [usize],
        weights: &[&[f64]],
        is_cancelled: IsCancelledFn<'a>,
    ) -> Result<(Self, Vec<ActiveSums>)> {
        let create_batch = |images| Batch {
            design_matrix: DesignMatrix { images, ..design_matrix },
            squared_norms: Vec::new(),
            slack: Panel::default(),
            slack_change: Panel::default(),
        };
        let batches = design_matrix
            .images
            .chunks((SAMPLES_PER_BATCH / design_matrix.trial_count).max(1))
            .map(create_batch)
            .collect();
        let mut margins =
            Self { batches, feature_count: design_matrix.feature_count(), classes, is_cancelled };
        let (classifiers, weights): (Vec<usize>, _) =
            ((0..classes.len()).collect(), PackedWeights::from_vectors(weights));
        let sums = margins.sum_active_samples(&classifiers, 1.0, |batch, scratch| {
            batch.initialize_margins(classes.len(), &scratch.inputs);
            batch.set_directions(&classifiers, classes, &weights, scratch);
        })?;
        margins.apply_steps(&classifiers, &vec![1.0; classifiers.len()]);
        Ok((margins, sums))
    }

    /// Sets the search direction of each of `classifiers`, and returns its sums after a unit step. The line search
    /// usually accepts that step, so most iterations read the samples only once.
    pub fn set_directions(
        &mut self,
        classifiers: &[usize],
        directions: &[&[f64]],
    ) -> Result<Vec<ActiveSums>> {
        let (classes, directions) = (self.classes, PackedWeights::from_vectors(directions));
        self.sum_active_samples(classifiers, 1.0, |batch, scratch| {
            batch.set_directions(classifiers, classes, &directions, scratch)
        })
    }

    /// Returns the sums of `slack * slack_change` and of `slack_change^2` over the samples active after `step`.
    pub fn compute_line_search_sums(&self, classifier: usize, step: f64) -> [f64; 2] {
        self.batches.iter().fold([0.0; 2], |total, batch| {
            let sums = compute_hinge_sums(
                batch.slack.row(classifier),
                batch.slack_change.row(classifier),
                step as f32,
            );
            [total[0] + sums[0], total[1] + sums[1]]
        })
    }

    /// Updates the slack of each of `classifiers` for its step along its search direction.
    pub fn apply_steps(&mut self, classifiers: &[usize], steps: &[f64]) {
        self.batches.par_iter_mut().for_each(|batch| {
            classifiers
                .iter()
                .zip(steps)
                .for_each(|(&classifier, &step)| batch.apply_step(classifier, step as f32));
        });
    }

    /// Returns the sums of each of `classifiers` at its current weights.
    pub fn compute_active_sums(&mut self, classifiers: &[usize]) -> Result<Vec<ActiveSums>> {
        if classifiers.is_empty() {
            Ok(Vec::new())
        } else {
            self.sum_active_samples(classifiers, 0.0, |_, _| {})
        }
    }

    fn sum_active_samples(
        &mut self,
        classifiers: &[usize],
        step: f32,
        prepare_batch: impl Fn(&mut Batch, &mut ScratchBuffers) + Sync,
    ) -> Result<Vec<ActiveSums>> {
        let Self { feature_count, classes, is_cancelled, .. } = *self;
        let sum_batches = |scratch: &mut ScratchBuffers, batches: &mut [Batch]| {
            check_cancelled(is_cancelled)?;
            let (mut counts_and_losses, mut input_sums) =
                (vec![[0.0; 2]; classifiers.len()], vec![0.0; classifiers.len() * feature_count]);
            for batch in batches {
                batch.design_matrix.decode(&mut scratch.inputs);
                prepare_batch(batch, scratch);
                scratch.outputs.reshape(classifiers.len(), batch.design_matrix.padded_width());
                for (k, &classifier) in classifiers.iter().enumerate() {
                    let [sample_count, loss] = batch.write_signed_slack(
                        classifier,
                        classes[classifier],
                        step,
                        scratch.outputs.row_mut(k),
                    );
                    counts_and_losses[k] =
                        [counts_and_losses[k][0] + sample_count, counts_and_losses[k][1] + loss];
                }
                add_products(
                    &scratch.outputs,
                    &scratch.inputs,
                    OutputRegion::All,
                    feature_count,
                    &mut input_sums,
                );
            }
            Ok((counts_and_losses, input_sums))
        };
        let partial_sums =
            self.batches.par_chunks_mut(BATCHES_PER_TASK).map_init(ScratchBuffers::default, sum_batches);
        let mut sums =
            vec![
                ActiveSums { sample_count: 0.0, loss: 0.0, weighted_input_sum: vec![0.0; feature_count] };
                classifiers.len()
            ];
        for (counts_and_losses, input_sums) in partial_sums.collect::<Result<Vec<_>>>()? {
            for ((sums, [sample_count, loss]), weighted_input_sum) in
                sums.iter_mut().zip(counts_and_losses).zip(input_sums.chunks(feature_count))
            {
                sums.sample_count += sample_count;
                sums.loss += loss;
                sums.weighted_input_sum
                    .iter_mut()
                    .zip(weighted_input_sum)
                    .for_each(|(sum, term)| *sum += term);
            }
        }
        Ok(sums)
    }
}

impl Batch<'_> {
    /// Sets the margins for zero weights. Padding has zero slack and zero norm, so it is never active.
    fn initialize_margins(&mut self, classifier_count: usize, inputs: &Panel) {
        let sample_count = self.design_matrix.sample_count();
        self.slack = Panel::zeros(classifier_count, self.design_matrix.padded_width());
        self.slack_change = self.slack.clone();
        (0..classifier_count).for_each(|classifier| self.slack.row_mut(classifier)[..sample_count].fill(1.0));
        self.squared_norms = vec![0.0; inputs.row(0).len()];
        dispatch_simd(
            #[inline(always)]
            || {
                for feature in 0..self.design_matrix.feature_count() {
                    self.squared_norms
                        .iter_mut()
                        .zip(inputs.row(feature))
                        .for_each(|(sum, input)| *sum += input * input);
                }
            },
        );
    }

    fn set_directions(
        &mut self,
        classifiers: &[usize],
        classes: &[usize],
        directions: &PackedWeights,
        scratch: &mut ScratchBuffers,
    ) {
        let feature_indices: Vec<usize> = (0..self.design_matrix.feature_count()).collect();
        project_inputs(directions, &scratch.inputs, &feature_indices, &mut scratch.outputs);
        for (k, &classifier) in classifiers.iter().enumerate() {
            let slack_change = self.slack_change.row_mut(classifier);
            slack_change
                .iter_mut()
                .zip(scratch.outputs.row(k))
                .for_each(|(slack_change, score)| *slack_change = -score);
            negate_class_samples(&self.design_matrix, classes[classifier], slack_change);
        }
    }

    fn apply_step(&mut self, classifier: usize, step: f32) {
        let slack = self.slack.row_mut(classifier);
        slack
            .iter_mut()
            .zip(self.slack_change.row(classifier))
            .for_each(|(slack, slack_change)| *slack -= step * slack_change);
    }

    /// Writes `sign * slack` to `signed_slack` for the samples that are active after `step`, and 0 for the others.
    /// Returns the active sample count and the loss.
    fn write_signed_slack(
        &self,
        classifier: usize,
        class: usize,
        step: f32,
        signed_slack: &mut [f32],
    ) -> [f64; 2] {
        let sums = dispatch_simd(
            #[inline(always)]
            || {
                let slack_and_change_pairs =
                    self.slack.row(classifier).iter().zip(self.slack_change.row(classifier));
                for (signed_slack, (slack, slack_change)) in
                    signed_slack.iter_mut().zip(slack_and_change_pairs)
                {
                    *signed_slack = (step * slack_change - slack).min(0.0);
                }
                [
                    sum_by(signed_slack, |value| if value < 0.0 { 1.0 } else { 0.0 }),
                    sum_by(signed_slack, |value| value * value),
                ]
            },
        );
        negate_class_samples(&self.design_matrix, class, signed_slack);
        sums
    }
}

fn negate_class_samples(design_matrix: &DesignMatrix, class: usize, values: &mut [f32]) {
    for (image, image_values) in design_matrix.images.iter().zip(values.chunks_mut(design_matrix.trial_count))
    {
        if image.label == class {
            image_values.iter_mut().for_each(|value| *value = -*value);
        }
    }
}
