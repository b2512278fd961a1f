//! Means with confidence intervals and t-tests, least-squares lines, and quantiles.

use serde::Serialize;
use statrs::distribution::{ContinuousCDF, StudentsT};
use statrs::function::gamma::digamma;
use statrs::statistics::{Data, OrderStatistics};

use crate::bounds::Bounds;

/// A standard error below this fraction of the mean is treated as zero, because equal values can differ by rounding.
pub(crate) const TIE_TOLERANCE: f64 = 1e-12;

/// The sample mean and standard deviation of independent replicates, such as folds or seeds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Estimate {
    /// The number of replicates.
    pub n: usize,
    pub mean: f64,
    /// The sample standard deviation; `None` with one replicate.
    pub sd: Option<f64>,
}

/// A two-sided Student's t-test of a mean against zero. On differences, it is the paired test.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct TTest {
    pub t: f64,
    pub degrees_of_freedom: usize,
    pub p: f64,
}

impl Estimate {
    /// Summarizes `values`, ignoring NaN. `None` if no value remains.
    pub fn from_values(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let values: Vec<f64> = values.into_iter().filter(|value| !value.is_nan()).collect();
        let (n, first_value) = (values.len(), *values.first()?);
        let mean = first_value + values.iter().map(|value| value - first_value).sum::<f64>() / n as f64;
        let sum_of_squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
        Some(Self { n, mean, sd: (n > 1).then(|| (sum_of_squares / (n - 1) as f64).sqrt()) })
    }

    /// Returns `sd / sqrt(n)`, or `None` with one replicate.
    pub fn compute_standard_error(&self) -> Option<f64> {
        Some(self.sd? / (self.n as f64).sqrt())
    }

    /// Returns whether there are at least two replicates and all are equal up to rounding.
    pub fn is_tied(&self) -> bool {
        self.compute_standard_error()
            .is_some_and(|standard_error| standard_error <= TIE_TOLERANCE * self.mean.abs())
    }

    /// Returns Student's 95% confidence interval of the mean, truncated to `bounds`. `None` for one replicate, and for
    /// tied replicates, whose interval would have zero width.
    pub fn compute_interval(&self, bounds: Bounds) -> Option<[f64; 2]> {
        let margin = self.compute_standard_error()? * self.create_t_distribution()?.inverse_cdf(0.975);
        (!self.is_tied()).then(|| bounds.truncate([self.mean - margin, self.mean + margin], self.mean))
    }

    /// Tests the mean against zero. The error explains why the test is undefined.
    pub fn run_t_test(&self) -> Result<TTest, &'static str> {
        let (standard_error, distribution) = self
            .compute_standard_error()
            .zip(self.create_t_distribution())
            .ok_or("a t-test needs at least two folds")?;
        if self.is_tied() {
            return Err("the difference is the same in every fold, so t is undefined");
        }
        let t = self.mean / standard_error;
        Ok(TTest { t, degrees_of_freedom: self.n - 1, p: 2.0 * distribution.sf(t.abs()) })
    }

    fn create_t_distribution(&self) -> Option<StudentsT> {
        StudentsT::new(0.0, 1.0, self.n as f64 - 1.0).ok()
    }
}

/// Returns Pearson's r of `(x, y)` points; NaN if x or y is constant.
pub fn compute_correlation(points: impl Iterator<Item = (f64, f64)>) -> f64 {
    let (_, [xx, xy, yy]) = compute_scatter(points);
    xy / (xx * yy).sqrt()
}

/// Returns the intercept and slope of the least-squares line through `(x, y)` points; NaN if x is constant.
pub fn fit_line(points: impl Iterator<Item = (f64, f64)>) -> (f64, f64) {
    let ([x, y], [xx, xy, _]) = compute_scatter(points);
    (y - x * xy / xx, xy / xx)
}

/// Returns the means `[x, y]`, and the centered sums of products `[xx, xy, yy]`.
fn compute_scatter(points: impl Iterator<Item = (f64, f64)>) -> ([f64; 2], [f64; 3]) {
    let mut points = points.peekable();
    // Shifting by the first point avoids cancellation when the data have a large offset.
    let (x0, y0) = points.peek().copied().unwrap_or_default();
    let [n, x, y, xx, xy, yy] = points.map(|(x, y)| (x - x0, y - y0)).fold([0.0; 6], |sums, (x, y)| {
        let terms = [1.0, x, y, x * x, x * y, y * y];
        std::array::from_fn(|index| sums[index] + terms[index])
    });
    ([x0 + x / n, y0 + y / n], [xx - x * x / n, xy - x * y / n, yy - y * y / n])
}

/// Returns E[ln(s^2 / sigma^2)] for a Gaussian sample of size `trial_count`. It approximates the Poisson case too.
pub(crate) fn compute_log_variance_bias(trial_count: f64) -> f64 {
    let gamma_shape = (trial_count - 1.0) / 2.0;
    digamma(gamma_shape) - gamma_shape.ln()
}

/// Returns the approximately median-unbiased quantile (R's `type = 8`) at `probability`. `None` if `values` is empty.
pub fn compute_quantile(values: Vec<f64>, probability: f64) -> Option<f64> {
    Some(Data::new(values).quantile(probability)).filter(|value| !value.is_nan())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn t_test_matches_the_published_result_for_students_sleep_data() {
        let paired_differences = [1.2, 2.4, 1.3, 1.3, 0.0, 1.0, 1.8, 0.8, 4.6, 1.4];
        let estimate = Estimate::from_values(paired_differences).unwrap();
        let test = estimate.run_t_test().unwrap();
        assert!((test.t - 4.0621).abs() < 1e-4 && (test.p - 0.002833).abs() < 1e-6, "{test:?}");
        let [low, high] = estimate.compute_interval(Bounds::UNBOUNDED).unwrap();
        assert!((low - 0.7001142).abs() < 1e-6 && (high - 2.4598858).abs() < 1e-6);
    }

    #[test]
    fn degenerate_replicates_return_an_error() {
        assert!(Estimate::from_values([0.1]).unwrap().run_t_test().unwrap_err().contains("two folds"));
        assert!(
            Estimate::from_values([0.0; 6]).unwrap().run_t_test().unwrap_err().contains("same in every fold")
        );
        assert!(Estimate::from_values([0.3 - 0.2, 0.2 - 0.1]).unwrap().run_t_test().is_err());
        assert_eq!(
            Estimate::from_values([0.3 - 0.2, 0.2 - 0.1]).unwrap().compute_interval(Bounds::UNBOUNDED),
            None
        );
        assert_eq!(Estimate::from_values([f64::NAN]), None);
    }
}
