//! Tests whether a run of zeros is consistent with the other responses, or is probably padding.

/// The significance level for all runs in a file combined (Bonferroni correction).
const SIGNIFICANCE_LEVEL: f64 = 1e-3;
const PRIOR_GAIN_VARIANCE: f64 = 0.5;
/// The weight of the prior, in trials.
const PRIOR_WEIGHT: f64 = 2.0;

/// Estimates the probability of a zero in `counts`: the maximum of the observed fraction and that of a negative
/// binomial (or Poisson) distribution with their mean and variance.
pub fn estimate_zero_probability(counts: &[f64]) -> f64 {
    let sample_count = counts.len() as f64;
    let mean = counts.iter().sum::<f64>() / sample_count;
    if mean.is_nan() || mean <= 0.0 {
        return 1.0;
    }
    let sum_of_squares = counts.iter().map(|count| (count - mean).powi(2)).sum::<f64>();
    // The Fano factor of a small sample is noisy, so shrink it toward that of a highly variable neuron.
    let prior_fano_factor = 1.0 + PRIOR_GAIN_VARIANCE * mean;
    let fano_factor =
        (sum_of_squares / mean + PRIOR_WEIGHT * prior_fano_factor) / (sample_count - 1.0 + PRIOR_WEIGHT);
    let exponent =
        if fano_factor > 1.0 + 1e-6 { mean * fano_factor.ln() / (fano_factor - 1.0) } else { mean };
    let observed_fraction = counts.iter().filter(|&&count| count == 0.0).count() as f64 / sample_count;
    (-exponent).exp().max(observed_fraction)
}

/// Returns whether `zero_count` consecutive zeros are improbable given `counts`, corrected for `test_count` tests.
pub fn is_improbable_run(zero_count: usize, counts: &[f64], test_count: usize) -> bool {
    // Given the number of independent events in `counts`, this is the probability that none occurs in the run.
    let event_count = -estimate_zero_probability(counts).ln() * counts.len() as f64;
    let nonzero_fraction = counts.len() as f64 / (counts.len() + zero_count) as f64;
    zero_count > 0 && nonzero_fraction.powf(event_count) < SIGNIFICANCE_LEVEL / test_count as f64
}
