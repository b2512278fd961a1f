//! Regression of noise correlation on the distance between two neurons, r = intercept + slope * distance, with a
//! Mantel test of the slope (Mantel 1967, Cancer Res 27:209).

use itertools::Itertools;
use mcctl_random::RngKey;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::inference::fit_line;
use crate::pairs::iter_pairs;
use crate::population::{CorrelationKind, PopulationSums};

/// With at most this many distinct distances, as on a grid, each distance gets its own bin.
const MAX_DISTINCT_DISTANCES: usize = 32;
const BIN_COUNT: usize = 10;
const PERMUTATION_COUNT: usize = 199;

/// The dependence of noise correlation on Euclidean distance.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DistanceRegression {
    /// Binned means in ascending order of distance: one bin per distinct distance if there are at most 32, and
    /// otherwise 10 bins of equal size.
    pub bins: Vec<DistanceBin>,
    /// The slope of the least-squares line through all pairs, per unit of distance.
    pub slope: f64,
    /// The p-value of a two-sided Mantel test, which permutes neurons because pairs are not independent. Its minimum
    /// is 0.005.
    pub p: f64,
}

/// The mean distance and mean correlation of a group of pairs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct DistanceBin {
    pub distance: f64,
    pub correlation: f64,
    #[serde(rename = "pairs")]
    pub pair_count: usize,
}

impl DistanceRegression {
    /// Fits the noise correlations of `population`. `positions` is `[neuron][axis]`, and `key` seeds the permutations.
    pub fn from_population(population: &PopulationSums, positions: &[Vec<f64>], key: RngKey) -> Option<Self> {
        Self::from_correlations(&population.sample_correlations(CorrelationKind::Noise, 1), positions, key)
    }

    /// Fits `correlations`, which lists the pairs `i < j` in row-major order. `positions` is `[neuron][axis]`. `None`
    /// if there are fewer than two distinct distances.
    pub fn from_correlations(correlations: &[f64], positions: &[Vec<f64>], key: RngKey) -> Option<Self> {
        let iter_points = |permutation: Vec<usize>| {
            iter_pairs(positions.len()).zip(correlations).filter_map(move |((i, j), &r)| {
                let coordinates = positions[permutation[i]].iter().zip(&positions[permutation[j]]);
                let distance = coordinates.map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt();
                (r.is_finite() && distance.is_finite()).then_some((distance, r))
            })
        };
        let mut sorted_points = Vec::with_capacity(correlations.len());
        sorted_points.extend(iter_points((0..positions.len()).collect()));
        sorted_points.sort_by(|a, b| a.0.total_cmp(&b.0));
        let slope = Some(fit_line(sorted_points.iter().copied()).1).filter(|slope| slope.is_finite())?;
        let is_as_extreme = |&permutation_index: &usize| {
            fit_line(iter_points(key.fold_in(permutation_index).permutation(positions.len()))).1.abs()
                >= slope.abs() * (1.0 - 1e-9)
        };
        let extreme_count = (0..PERMUTATION_COUNT).into_par_iter().filter(is_as_extreme).count();
        let mut groups = sorted_points.chunk_by(|a, b| a.0 == b.0).collect_vec();
        if groups.len() > MAX_DISTINCT_DISTANCES {
            groups = sorted_points.chunks(sorted_points.len().div_ceil(BIN_COUNT)).collect();
        }
        let create_bin = |group: &[(f64, f64)]| {
            let compute_mean = |get_coordinate: fn(&(f64, f64)) -> f64| {
                group.iter().map(get_coordinate).sum::<f64>() / group.len() as f64
            };
            DistanceBin {
                distance: compute_mean(|point| point.0),
                correlation: compute_mean(|point| point.1),
                pair_count: group.len(),
            }
        };
        let p = (extreme_count + 1) as f64 / (PERMUTATION_COUNT + 1) as f64;
        Some(Self { bins: groups.into_iter().map(create_bin).collect(), slope, p })
    }
}
