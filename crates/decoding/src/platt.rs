//! Platt scaling: a sigmoid that maps a classifier's score to the probability of its class.
//! The fit follows Lin, Lin and Weng (2007, Mach Learn 68:267).

const MAX_ITERATIONS: usize = 100;
/// The fit stops when a step would decrease the cross-entropy by less than this fraction.
const TOLERANCE: f64 = 1e-9;
const HESSIAN_RIDGE: f64 = 1e-12;
const MIN_STEP_SIZE: f64 = 1e-10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Sigmoid {
    slope: f32,
    offset: f32,
}

impl Sigmoid {
    /// Fits a sigmoid to `positive_scores` and `negative_scores`. Returns `None` if either is empty.
    pub fn fit(positive_scores: &[f32], negative_scores: &[f32]) -> Option<Self> {
        if positive_scores.is_empty() || negative_scores.is_empty() {
            return None;
        }
        let (positive_count, negative_count) = (positive_scores.len() as f64, negative_scores.len() as f64);
        // Platt's soft targets keep the slope finite when the scores are separable.
        let scores_with_targets = [
            (positive_scores, (positive_count + 1.0) / (positive_count + 2.0)),
            (negative_scores, 1.0 / (negative_count + 2.0)),
        ];
        let mut best_evaluation = LossEvaluation::from_parameters(
            [0.0, ((positive_count + 1.0) / (negative_count + 1.0)).ln()],
            scores_with_targets,
        );
        for _ in 0..MAX_ITERATIONS {
            let (direction, decrement) = best_evaluation.compute_newton_step();
            if decrement.is_nan() || decrement <= TOLERANCE * best_evaluation.loss {
                break;
            }
            let improved_evaluation = std::iter::successors(Some(1.0), |step| Some(step / 2.0))
                .take_while(|&step| step >= MIN_STEP_SIZE)
                .find_map(|step| {
                    let candidate = LossEvaluation::from_parameters(
                        [0, 1].map(|i| best_evaluation.parameters[i] + step * direction[i]),
                        scores_with_targets,
                    );
                    (candidate.loss < best_evaluation.loss - 1e-4 * step * decrement).then_some(candidate)
                });
            let Some(improved_evaluation) = improved_evaluation else { break };
            best_evaluation = improved_evaluation;
        }
        Some(Self {
            slope: best_evaluation.parameters[0] as f32,
            offset: best_evaluation.parameters[1] as f32,
        })
    }

    #[inline(always)]
    pub fn compute_probability(self, score: f32) -> f32 {
        1.0 / (1.0 + approximate_exp(-(self.slope * score + self.offset)))
    }
}

/// The cross-entropy and its derivatives at `parameters`, which are the slope and the offset.
struct LossEvaluation {
    parameters: [f64; 2],
    loss: f64,
    gradient: [f64; 2],
    /// The upper triangle, in row-major order.
    hessian: [f64; 3],
}

impl LossEvaluation {
    fn from_parameters(parameters: [f64; 2], scores_with_targets: [(&[f32], f64); 2]) -> Self {
        let (mut loss, mut gradient, mut hessian) = (0.0, [0.0; 2], [HESSIAN_RIDGE, 0.0, HESSIAN_RIDGE]);
        for (scores, target) in scores_with_targets {
            // Each factor is at most 2, so a product of 512 cannot overflow, and needs only one logarithm.
            for scores in scores.chunks(512) {
                let mut product = 1.0;
                for score in scores.iter().map(|&score| f64::from(score)) {
                    let logit = parameters[0] * score + parameters[1];
                    let odds = (-logit.abs()).exp();
                    let max_probability = 1.0 / (1.0 + odds);
                    let residual = if logit < 0.0 { 1.0 - max_probability } else { max_probability } - target;
                    let weight = odds * max_probability * max_probability;
                    product *= 1.0 + odds;
                    loss += logit.max(0.0) - target * logit;
                    gradient = [gradient[0] + residual * score, gradient[1] + residual];
                    hessian = [
                        hessian[0] + weight * score * score,
                        hessian[1] + weight * score,
                        hessian[2] + weight,
                    ];
                }
                loss += f64::ln(product);
            }
        }
        Self { parameters, loss, gradient, hessian }
    }

    /// Returns the Newton direction, and the rate at which the loss decreases along it.
    fn compute_newton_step(&self) -> ([f64; 2], f64) {
        let ([slope_gradient, offset_gradient], [slope_curvature, cross_curvature, offset_curvature]) =
            (self.gradient, self.hessian);
        let determinant = slope_curvature * offset_curvature - cross_curvature * cross_curvature;
        let direction = [
            cross_curvature * offset_gradient - offset_curvature * slope_gradient,
            cross_curvature * slope_gradient - slope_curvature * offset_gradient,
        ]
        .map(|entry| entry / determinant);
        (direction, -(slope_gradient * direction[0] + offset_gradient * direction[1]))
    }
}

/// A vectorizable `f32::exp` with a relative error below 1e-5. `x` is clamped to [-40, 40]. Scoring the paper's test
/// trials calls it a billion times.
#[inline(always)]
fn approximate_exp(x: f32) -> f32 {
    // Adding this rounds to the nearest integer, which is then in the low mantissa bits.
    const ROUNDING_BIAS: f32 = 1.5 * (1 << 23) as f32;
    let x = x.clamp(-40.0, 40.0);
    let rounded = x * std::f32::consts::LOG2_E + ROUNDING_BIAS;
    let remainder = x - (rounded - ROUNDING_BIAS) * std::f32::consts::LN_2;
    let series = [24.0, 6.0, 2.0, 1.0, 1.0]
        .iter()
        .fold(1.0 / 120.0, |sum, factorial| sum * remainder + 1.0 / factorial);
    series * f32::from_bits(rounded.to_bits().wrapping_add(127) << 23)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn approximate_exp_is_within_tolerance() {
        assert!(
            (-4000..=4000)
                .map(|i| i as f32 / 100.0)
                .all(|x| (approximate_exp(x) / x.exp() - 1.0).abs() < 1e-5)
        );
    }

    #[test]
    fn separable_scores_map_to_platts_soft_targets() {
        let sigmoid = Sigmoid::fit(&[2.0; 8], &[-1.0; 18]).unwrap();
        assert!(
            (sigmoid.compute_probability(2.0) - 0.9).abs() < 1e-4
                && (sigmoid.compute_probability(-1.0) - 0.05).abs() < 1e-4
        );
        assert_eq!(Sigmoid::fit(&[], &[1.0]), None);
    }

    #[test]
    fn equal_scores_map_to_the_class_prior() {
        let sigmoid = Sigmoid::fit(&[-0.8; 100], &[-0.8; 900]).unwrap();
        assert!((sigmoid.compute_probability(-0.8) - 0.1).abs() < 2e-3, "{sigmoid:?}");
    }
}
