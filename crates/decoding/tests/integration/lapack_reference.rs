//! Checks `mcctl-algebra` and `mcctl-stats` against LAPACK, which those crates must not link.

use mcctl_algebra::{Eigenpairs, compute_top_eigenpairs_with_arch};
use mcctl_stats::Moments;
use mcctl_stats::factor::{covariance_to_correlation, fit_factor_model};
use ndarray::{Array2, aview1};
use ndarray_linalg::{Determinant, EigValsh, Inverse, UPLO};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use pulp::Arch;

use crate::rng::SplitMix64;

/// Checks the widest instruction set of this CPU, and the scalar fallback.
fn assert_matches_lapack(matrix: &Array2<f64>, eigenpair_count: usize) {
    let expected_eigenvalues = matrix.eigvalsh(UPLO::Lower).unwrap();
    let scale = vec![1.0; matrix.nrows()];
    for arch in [Arch::new(), Arch::Scalar] {
        let Eigenpairs { values, vectors } =
            compute_top_eigenpairs_with_arch(arch, matrix.view(), &scale, eigenpair_count);
        assert!(
            values
                .iter()
                .zip(expected_eigenvalues.iter().rev())
                .all(|(value, expected_value)| (value - expected_value).abs() < 1e-11)
        );
        let residual = matrix.dot(&vectors.t()) - &vectors.t() * &aview1(&values);
        assert!(residual.iter().all(|error| error.abs() < 1e-10), "{residual}");
        assert!(
            (vectors.dot(&vectors.t()) - Array2::<f64>::eye(eigenpair_count))
                .iter()
                .all(|error| error.abs() < 1e-10)
        );
    }
}

#[test]
fn repeated_eigenvalues_have_orthogonal_eigenvectors() {
    assert_matches_lapack(&Array2::eye(20), 8);
    let get_block_entry = |(i, j)| if i == j { 1.0 } else { 0.5 * f64::from(i / 4 == j / 4) };
    assert_matches_lapack(&Array2::from_shape_fn((24, 24), get_block_entry), 11);
    assert_matches_lapack(&Array2::ones((17, 17)), 8);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn any_symmetric_matrix_matches_lapack(
        values in prop::collection::vec(-1.0..1.0f64, 900),
        dimension in 1..=30usize,
        count in 0..=12usize,
    ) {
        let matrix = Array2::from_shape_fn((dimension, dimension), |(i, j)| values[30 * i.max(j) + i.min(j)]);
        assert_matches_lapack(&matrix, count.min(dimension));
    }
}

#[test]
fn log_likelihood_matches_lapack_and_increases_with_each_factor() {
    let mut rng = SplitMix64(2);
    let responses = rng.sample_normal(200, 20) + rng.sample_normal(200, 1);
    let sample_correlation =
        covariance_to_correlation(Moments::from_responses(responses.view()).scatter.view());
    let mut previous_log_likelihood = f64::NEG_INFINITY;
    for factor_count in 0..4 {
        let fitted_model = fit_factor_model(sample_correlation.view(), factor_count).unwrap();
        let model_correlation = fitted_model.loadings.dot(&fitted_model.loadings.t())
            + Array2::from_diag(&fitted_model.uniquenesses);
        let discrepancy = model_correlation.det().unwrap().ln()
            + model_correlation.inv().unwrap().dot(&sample_correlation).diag().sum();
        assert!(
            (fitted_model.log_likelihood + (discrepancy + 20.0 * std::f64::consts::TAU.ln()) / 2.0).abs()
                < 1e-9
        );
        assert!(fitted_model.converged && fitted_model.log_likelihood > previous_log_likelihood);
        previous_log_likelihood = fitted_model.log_likelihood;
    }
}
