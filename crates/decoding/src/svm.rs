//! One-versus-rest linear support vector machines.

use std::collections::BTreeSet;

use rayon::prelude::*;

use crate::design_matrix::{DesignMatrix, Standardizer};
use crate::error::{IsCancelledFn, Result};
use crate::newton::Objective;
use crate::training_set::{CODES_PER_VECTOR, EncodedImage, TrainingSet};

/// scikit-learn's `C`.
const HINGE_LOSS_WEIGHT: f64 = 1.0;
const CONVERGENCE_TOLERANCE: f64 = 5e-6;
/// A fit is warm-started from a coarse fit to `1 / WARM_START_TRIAL_RATIO` of the trials of each image.
const WARM_START_TRIAL_RATIO: usize = 20;
const WARM_START_TOLERANCE: f64 = 3e-4;
/// With fewer samples per feature, the coarse fit would overfit.
const MIN_WARM_START_SAMPLES_PER_FEATURE: usize = 25;
/// Bounds memory usage, because each classifier being optimized allocates eight bytes per sample.
const CLASSIFIERS_PER_BATCH: usize = 10;

/// A one-versus-rest linear SVM: for each class, the `w` that minimizes `|w|^2 / 2 + sum(max(0, 1 - sign * w . x)^2)`.
///
/// A sample x is one trial's standardized responses followed by a 1, so the intercept is regularized too. This is the
/// objective of scikit-learn's `LinearSVC` with default parameters.
#[derive(Clone, Debug, PartialEq)]
pub struct Svm {
    /// The classes that have training images, in ascending order.
    pub classes: Vec<usize>,
    /// For each of `classes`: one weight per neuron, followed by the intercept.
    pub weights: Vec<Vec<f64>>,
    /// Whether the fit converged for every class.
    pub converged: bool,
}

impl Svm {
    /// Fits an SVM to every trial of `training_set`, restricted to the neurons in `neuron_indices`.
    pub fn fit(
        training_set: &TrainingSet,
        class_count: usize,
        neuron_indices: &[usize],
        is_cancelled: IsCancelledFn,
    ) -> Result<Self> {
        training_set.validate(class_count, neuron_indices.iter())?;
        let images: Vec<&EncodedImage> = training_set.images.iter().collect();
        let standardizer = Standardizer::fit(&images, training_set.neuron_count, is_cancelled)?;
        Trainer::new(&images, &standardizer).fit(neuron_indices, is_cancelled)
    }
}

/// The state shared by fits of different neuron subsets to the same images.
pub(crate) struct Trainer<'a> {
    images: &'a [&'a EncodedImage],
    /// Empty if the images have too few trials for a warm start to save time.
    warm_start_images: Vec<EncodedImage>,
    standardizer: &'a Standardizer,
}

impl<'a> Trainer<'a> {
    /// `images` must not be empty.
    pub fn new(images: &'a [&'a EncodedImage], standardizer: &'a Standardizer) -> Self {
        let warm_start_trial_count =
            (images[0].trial_count / WARM_START_TRIAL_RATIO).max(1).next_multiple_of(CODES_PER_VECTOR);
        let warm_start_images = if 4 * warm_start_trial_count <= images[0].trial_count {
            images.par_iter().map(|image| image.truncate_trials(warm_start_trial_count)).collect()
        } else {
            Vec::new()
        };
        Self { images, warm_start_images, standardizer }
    }

    pub fn fit(&self, neuron_indices: &[usize], is_cancelled: IsCancelledFn) -> Result<Svm> {
        let Self { images, standardizer, .. } = *self;
        let design_matrix = DesignMatrix {
            images,
            trial_count: images[0].trial_count,
            neurons: neuron_indices,
            standardizer,
        };
        let full_objective =
            Objective { design_matrix, cost: HINGE_LOSS_WEIGHT, tolerance: CONVERGENCE_TOLERANCE };
        let warm_start_images = Vec::from_iter(&self.warm_start_images);
        let warm_start_objective =
            warm_start_images.first().map(|&&EncodedImage { trial_count, .. }| Objective {
                design_matrix: DesignMatrix { images: &warm_start_images, trial_count, ..design_matrix },
                cost: HINGE_LOSS_WEIGHT * design_matrix.trial_count as f64 / trial_count as f64,
                tolerance: WARM_START_TOLERANCE,
            });
        let warm_start_objective = warm_start_objective.filter(|warm_start_objective| {
            warm_start_objective.design_matrix.sample_count()
                >= MIN_WARM_START_SAMPLES_PER_FEATURE * design_matrix.feature_count()
        });

        let classes = Vec::from_iter(images.iter().map(|image| image.label).collect::<BTreeSet<_>>());
        let mut weights = vec![vec![0.0; design_matrix.feature_count()]; classes.len()];
        let mut converged = true;
        for (classes, weights) in
            classes.chunks(CLASSIFIERS_PER_BATCH).zip(weights.chunks_mut(CLASSIFIERS_PER_BATCH))
        {
            if let Some(warm_start_objective) = warm_start_objective {
                warm_start_objective.minimize(classes, weights, is_cancelled)?;
            }
            converged &= full_objective.minimize(classes, weights, is_cancelled)?;
        }
        Ok(Svm { classes, weights, converged })
    }
}
