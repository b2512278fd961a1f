//! The Hessian of one classifier's objective, estimated from a subsample of its active samples.

use ndarray::{Array1, Array2, ShapeBuilder};
use ndarray_linalg::{CholeskyFactorized, FactorizeCInto, SolveC, UPLO};

use crate::blas;
use crate::error::{IsCancelledFn, Result, check_cancelled};
use crate::kernels::{OutputRegion, Panel, add_products, dispatch_simd, sum_by};
use crate::margins::{Batch, Margins};

const GATHER_BATCH_SIZE: usize = 288;
/// Relative damping of the diagonal. It exceeds the rounding error of `f32` sums, which matters for duplicate neurons.
const DAMPING: f64 = 1e-5;

pub(crate) struct SampledHessian {
    /// The Cholesky factor. `None` if the factorization failed, in which case there is no preconditioning.
    cholesky_factor: Option<CholeskyFactorized<ndarray::OwnedRepr<f64>>>,
    /// The number of active samples when the Hessian was computed.
    pub active_count: f64,
    /// Whether every active sample was used.
    pub is_exact: bool,
}

impl SampledHessian {
    /// Estimates `I + 2 * cost * sum(x x^T)` over the `active_count` active samples x, from about `sample_budget` of
    /// them.
    ///
    /// It uses systematic importance sampling, with probability proportional to the squared norm. A neuron that is
    /// active in a few trials out of millions has very large standardized values, which uniform sampling would miss.
    pub fn from_margins(
        margins: &Margins,
        classifier: usize,
        cost: f64,
        active_count: f64,
        sample_budget: f64,
        is_cancelled: IsCancelledFn,
    ) -> Result<Self> {
        let (feature_count, is_exact) = (margins.feature_count, active_count <= sample_budget);
        let mut outer_product_sums = vec![0.0; feature_count * feature_count];
        let mut gathered_samples = Panel::zeros(feature_count, GATHER_BATCH_SIZE);
        // The intercept feature makes every squared norm at least 1.
        let sampling_interval = if is_exact {
            1.0
        } else {
            (sum_active_squared_norms(margins, classifier) / sample_budget) as f32
        };
        for samples in select_samples(margins, classifier, sampling_interval).chunks(GATHER_BATCH_SIZE) {
            check_cancelled(is_cancelled)?;
            for (column, &(batch, sample)) in samples.iter().enumerate() {
                let weight = (sampling_interval / batch.squared_norms[sample]).max(1.0);
                batch.design_matrix.decode_sample(sample, weight.sqrt(), &mut gathered_samples, column);
            }
            (0..feature_count)
                .for_each(|feature| gathered_samples.row_mut(feature)[samples.len()..].fill(0.0));
            add_products(
                &gathered_samples,
                &gathered_samples,
                OutputRegion::Lower,
                feature_count,
                &mut outer_product_sums,
            );
        }

        let hessian = Array2::from_shape_fn((feature_count, feature_count).f(), |(i, j)| {
            let sum = 2.0 * cost * outer_product_sums[i.max(j) * feature_count + i.min(j)];
            if i == j { 1.0 + sum * (1.0 + DAMPING) } else { sum }
        });
        blas::disable_blas_threading();
        Ok(Self { cholesky_factor: hessian.factorizec_into(UPLO::Lower).ok(), active_count, is_exact })
    }

    /// Returns the inverse Hessian times `gradient`.
    pub fn solve(&self, gradient: &Array1<f64>) -> Array1<f64> {
        self.cholesky_factor
            .as_ref()
            .and_then(|factor| factor.solvec(gradient).ok())
            .unwrap_or_else(|| gradient.clone())
    }
}

/// Returns the sum of the squared norms of the active samples.
fn sum_active_squared_norms(margins: &Margins, classifier: usize) -> f64 {
    let mut weights = Vec::new();
    margins
        .batches
        .iter()
        .map(|batch| compute_sampling_weights(batch, classifier, f32::INFINITY, &mut weights))
        .sum()
}

/// Selects one active sample per `sampling_interval` of cumulative squared norm. A sample whose squared norm is at
/// least `sampling_interval` is always selected.
fn select_samples<'m, 'a>(
    margins: &'m Margins<'a>,
    classifier: usize,
    sampling_interval: f32,
) -> Vec<(&'m Batch<'a>, usize)> {
    const CHUNK_SIZE: usize = 16;
    let (mut selected_samples, mut weights, mut cumulative_weight) = (Vec::new(), Vec::new(), 0.0);
    for batch in &margins.batches {
        compute_sampling_weights(batch, classifier, sampling_interval, &mut weights);
        for (chunk_start, chunk) in (0..).step_by(CHUNK_SIZE).zip(weights.as_chunks::<CHUNK_SIZE>().0) {
            let cumulative_weight_after_chunk = cumulative_weight + ndarray::aview1(chunk).sum();
            if cumulative_weight_after_chunk < sampling_interval {
                cumulative_weight = cumulative_weight_after_chunk;
                continue;
            }
            for (sample, weight) in (chunk_start..).zip(chunk) {
                cumulative_weight += weight;
                if cumulative_weight >= sampling_interval && *weight > 0.0 {
                    cumulative_weight -= sampling_interval;
                    selected_samples.push((batch, sample));
                }
            }
        }
    }
    selected_samples
}

/// Sets each sample's weight to its squared norm capped at `max_weight`, or to 0 if it is inactive. Returns the sum.
fn compute_sampling_weights(
    batch: &Batch,
    classifier: usize,
    max_weight: f32,
    weights: &mut Vec<f32>,
) -> f64 {
    weights.resize(batch.squared_norms.len(), 0.0);
    dispatch_simd(
        #[inline(always)]
        || {
            for ((weight, &slack), &squared_norm) in
                weights.iter_mut().zip(batch.slack.row(classifier)).zip(&batch.squared_norms)
            {
                *weight = if slack > 0.0 { squared_norm.min(max_weight) } else { 0.0 };
            }
            sum_by(weights, |weight| weight)
        },
    )
}
