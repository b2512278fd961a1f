//! The range of values that a statistic can take.

/// A closed interval. An infinite endpoint means that side is unbounded.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bounds {
    pub min: f64,
    pub max: f64,
}

impl Bounds {
    /// Any real number.
    pub const UNBOUNDED: Self = Self::new(f64::NEG_INFINITY, f64::INFINITY);
    /// Zero or more.
    pub const NON_NEGATIVE: Self = Self::new(0.0, f64::INFINITY);
    /// From 0 to 1.
    pub const FRACTION: Self = Self::new(0.0, 1.0);
    /// From -1 to 1.
    pub const CORRELATION: Self = Self::new(-1.0, 1.0);

    /// Creates the interval `[min, max]`.
    pub const fn new(min: f64, max: f64) -> Self {
        Self { min, max }
    }

    /// Returns the bounds of `a - b`, for `a` in `self` and `b` in `other`.
    pub fn subtract(self, other: Self) -> Self {
        Self::new(self.min - other.max, self.max - other.min)
    }

    /// Truncates a confidence interval to the bounds. Coverage is unchanged, because the true value is within them.
    /// The result always contains `estimate`, which can be out of bounds if it is bias-corrected.
    pub fn truncate(self, [low, high]: [f64; 2], estimate: f64) -> [f64; 2] {
        [low.max(self.min.min(estimate)), high.min(self.max.max(estimate))]
    }
}

impl Default for Bounds {
    fn default() -> Self {
        Self::UNBOUNDED
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn truncation_keeps_the_estimate_inside_the_interval() {
        assert_eq!(Bounds::FRACTION.truncate([-0.2, 1.4], 0.6), [0.0, 1.0]);
        assert_eq!(Bounds::FRACTION.subtract(Bounds::FRACTION).truncate([-1.2, 0.4], -0.4), [-1.0, 0.4]);
        assert_eq!(Bounds::NON_NEGATIVE.truncate([-3.0, 1.0], -1.0), [-1.0, 1.0]);
    }
}
