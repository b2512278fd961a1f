//! Minimizes `|w|^2 / 2 + cost * sum(max(0, 1 - sign * w . x)^2)` over the samples x, for several classifiers at once.
//!
//! Gradients and line searches use every sample. With few active samples the Hessian does too, which is Keerthi and
//! DeCoste's (2005) finite Newton method. With many, a sampled Hessian preconditions nonlinear conjugate gradients.

use ndarray::{Array1, aview1};
use rayon::prelude::*;

use crate::design_matrix::DesignMatrix;
use crate::error::{IsCancelledFn, Result};
use crate::hessian::SampledHessian;
use crate::margins::{ActiveSums, Margins};

const MAX_ITERATIONS: usize = 500;
const MAX_LINE_SEARCH_ITERATIONS: usize = 40;
/// A line search stops once the slope has decreased to this fraction of its initial magnitude.
const LINE_SEARCH_TOLERANCE: f64 = 0.1;
/// The Hessian is resampled when the active sample count has changed by more than this fraction.
const MAX_ACTIVE_COUNT_CHANGE: f64 = 0.2;
/// The Hessian is resampled with twice the budget when the Newton decrement exceeds this fraction of the previous one.
const MAX_DECREMENT_RATIO: f64 = 0.4;
/// Tightens the tolerance for an exact Hessian. With few active samples, a sample that is about to become inactive can
/// make the achievable decrease far larger than predicted.
const EXACT_HESSIAN_TOLERANCE_FACTOR: f64 = 0.01;

#[derive(Clone, Copy)]
pub(crate) struct Objective<'a> {
    pub design_matrix: DesignMatrix<'a>,
    pub cost: f64,
    /// Optimization stops when a Newton step would decrease the objective by less than this fraction.
    pub tolerance: f64,
}

impl Objective<'_> {
    /// Optimizes each class's `weights` in place. Returns whether all of them converged.
    pub fn minimize(
        &self,
        classes: &[usize],
        weights: &mut [Vec<f64>],
        is_cancelled: IsCancelledFn,
    ) -> Result<bool> {
        let initial_weights: Vec<&[f64]> = weights.iter().map(Vec::as_slice).collect();
        let (mut margins, mut active_sums) =
            Margins::from_weights(self.design_matrix, classes, &initial_weights, is_cancelled)?;
        let feature_count = self.design_matrix.feature_count() as f64;
        // A Hessian from this many samples costs a fraction of one pass over the data.
        let sample_budget = (self.design_matrix.sample_count() as f64 / 128.0)
            .clamp(8.0 * feature_count, 48.0 * feature_count)
            .max(1024.0);
        let mut optimizers: Vec<Optimizer> = (weights.iter_mut().enumerate())
            .map(|(classifier, weights)| Optimizer {
                classifier,
                weights,
                sample_budget,
                direction: Vec::new(),
                previous_iterate: None,
            })
            .collect();
        for _ in 0..MAX_ITERATIONS {
            let updated_optimizers =
                optimizers.into_par_iter().zip(active_sums).map(|(mut optimizer, active_sums)| {
                    Ok(optimizer
                        .update_direction(self, &margins, &active_sums, is_cancelled)?
                        .then_some(optimizer))
                });
            optimizers = updated_optimizers.filter_map(Result::transpose).collect::<Result<_>>()?;
            if optimizers.is_empty() {
                return Ok(true);
            }
            let classifiers: Vec<usize> = optimizers.iter().map(|optimizer| optimizer.classifier).collect();
            active_sums = margins.set_directions(
                &classifiers,
                &optimizers.iter().map(|optimizer| &optimizer.direction[..]).collect::<Vec<_>>(),
            )?;
            let steps: Vec<f64> = optimizers
                .par_iter_mut()
                .map(|optimizer| optimizer.run_line_search(self.cost, &margins))
                .collect();
            margins.apply_steps(&classifiers, &steps);
            let (stale_indices, stale_classifiers): (Vec<usize>, Vec<usize>) =
                classifiers.into_iter().enumerate().filter(|&(index, _)| steps[index] != 1.0).unzip();
            stale_indices
                .into_iter()
                .zip(margins.compute_active_sums(&stale_classifiers)?)
                .for_each(|(index, recomputed_sums)| active_sums[index] = recomputed_sums);
        }
        Ok(false)
    }
}

/// The optimization state of one classifier.
struct Optimizer<'a> {
    classifier: usize,
    weights: &'a mut [f64],
    /// The number of samples in a sampled Hessian.
    sample_budget: f64,
    direction: Vec<f64>,
    previous_iterate: Option<Iterate>,
}

struct Iterate {
    hessian: SampledHessian,
    gradient: Array1<f64>,
    /// The squared Newton decrement `g^T H^-1 g`, which is twice the predicted decrease of the objective.
    decrement: f64,
}

impl Optimizer<'_> {
    /// Computes the next search direction. Returns false if the classifier has converged.
    fn update_direction(
        &mut self,
        objective: &Objective,
        margins: &Margins,
        active_sums: &ActiveSums,
        is_cancelled: IsCancelledFn,
    ) -> Result<bool> {
        let weights = aview1(self.weights);
        let gradient = &weights - &aview1(&active_sums.weighted_input_sum) * (2.0 * objective.cost);
        let objective_value = weights.dot(&weights) / 2.0 + objective.cost * active_sums.loss;
        let min_decrement = 2.0 * objective.tolerance * objective_value;

        let is_reusable = |previous_iterate: &Iterate| {
            active_sums.sample_count > self.sample_budget
                && (active_sums.sample_count - previous_iterate.hessian.active_count).abs()
                    <= MAX_ACTIVE_COUNT_CHANGE * active_sums.sample_count
        };
        if let Some(previous_iterate) = self.previous_iterate.take().filter(is_reusable) {
            let newton_step = previous_iterate.hessian.solve(&gradient);
            let decrement = newton_step.dot(&gradient);
            if decrement <= min_decrement {
                return Ok(false);
            }
            if decrement <= MAX_DECREMENT_RATIO * previous_iterate.decrement {
                // The Polak-Ribière update.
                let beta = ((decrement - newton_step.dot(&previous_iterate.gradient))
                    / previous_iterate.decrement)
                    .max(0.0);
                self.direction = (&aview1(&self.direction) * beta - newton_step).to_vec();
                self.previous_iterate = Some(Iterate { gradient, decrement, ..previous_iterate });
                return Ok(true);
            }
            self.sample_budget *= 2.0;
        }
        let hessian = SampledHessian::from_margins(
            margins,
            self.classifier,
            objective.cost,
            active_sums.sample_count,
            self.sample_budget,
            is_cancelled,
        )?;
        let newton_step = hessian.solve(&gradient);
        let decrement = newton_step.dot(&gradient);
        let min_decrement =
            if hessian.is_exact { min_decrement * EXACT_HESSIAN_TOLERANCE_FACTOR } else { min_decrement };
        self.direction = (-newton_step).to_vec();
        self.previous_iterate = Some(Iterate { hessian, gradient, decrement });
        Ok(decrement > min_decrement)
    }

    /// Updates `weights` to the minimum along `direction`, by a bracketed Newton method. Returns the step size.
    fn run_line_search(&mut self, cost: f64, margins: &Margins) -> f64 {
        let direction = aview1(&self.direction);
        let (weight_projection, squared_norm) =
            (direction.dot(&aview1(self.weights)), direction.dot(&direction));
        let slope_tolerance = self.previous_iterate.as_ref().map_or(0.0, |previous_iterate| {
            LINE_SEARCH_TOLERANCE * direction.dot(&previous_iterate.gradient).abs()
        });
        let (mut step, mut lower_bound, mut upper_bound) = (1.0, 0.0, f64::INFINITY);
        for _ in 0..MAX_LINE_SEARCH_ITERATIONS {
            let [product_sum, square_sum] = margins.compute_line_search_sums(self.classifier, step);
            let slope = weight_projection + step * squared_norm - 2.0 * cost * product_sum;
            if slope.abs() <= slope_tolerance {
                break;
            }
            *(if slope < 0.0 { &mut lower_bound } else { &mut upper_bound }) = step;
            let next_step = step - slope / (squared_norm + 2.0 * cost * square_sum);
            step = if lower_bound <= next_step && next_step < upper_bound {
                next_step
            } else {
                (lower_bound + upper_bound) / 2.0
            };
        }
        self.weights.iter_mut().zip(direction).for_each(|(weight, change)| *weight += step * change);
        step
    }
}
