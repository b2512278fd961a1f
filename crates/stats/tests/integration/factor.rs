//! Factor fits and their sums over stimuli.

use mcctl_stats::Moments;
use mcctl_stats::factor::{
    FactorError, FitCounts, MIN_UNIQUENESS, ModeSummary, ModeSums, covariance_to_correlation,
    fit_factor_model,
};
use ndarray::{Array1, Array2, array, s};

use crate::rng::SplitMix64;

fn compute_max_error(left: &Array2<f64>, right: &Array2<f64>) -> f64 {
    (left - right).fold(0.0, |max_error, error| error.abs().max(max_error))
}

/// Generates responses with one mode of loading 1 on every neuron, plus independent noise of variance 1.
fn generate_single_mode_responses(seed: u64, trial_count: usize, neuron_count: usize) -> Array2<f32> {
    let mut rng = SplitMix64(seed);
    rng.sample_normal(trial_count, neuron_count) + rng.sample_normal(trial_count, 1)
}

fn fit_modes(responses: &Array2<f32>) -> ModeSums {
    let mut shuffled_responses = responses.clone();
    SplitMix64(9).shuffle_columns(shuffled_responses.view_mut());
    ModeSums::from_stimulus(
        &Moments::from_responses(responses.view()),
        &Moments::from_responses(shuffled_responses.view()),
    )
}

#[test]
fn synthetic_factors_are_recovered() {
    for (neuron_count, factor_count) in [(10, 1), (30, 3), (60, 8), (70, 11)] {
        let loadings = SplitMix64(1).sample_normal(neuron_count, factor_count).mapv(f64::from);
        let shared_covariance = loadings.dot(&loadings.t());
        let covariance = &shared_covariance + Array2::from_diag(&Array1::linspace(0.5, 3.0, neuron_count));
        let fitted_model =
            fit_factor_model(covariance_to_correlation(covariance.view()).view(), factor_count).unwrap();
        assert!(fitted_model.converged && !fitted_model.is_heywood_case);
        let rescaled_loadings = Array2::from_diag(&covariance.diag().sqrt()).dot(&fitted_model.loadings);
        assert!(compute_max_error(&rescaled_loadings.dot(&rescaled_loadings.t()), &shared_covariance) < 1e-3);
    }
}

#[test]
fn duplicate_neurons_are_reported_as_a_heywood_case() {
    for noise_scale in [0.01, 0.0] {
        let mut responses = generate_single_mode_responses(3, 500, 30);
        let duplicate = &responses.slice(s![.., ..1]) + SplitMix64(4).sample_normal(500, 1) * noise_scale;
        responses.slice_mut(s![.., 1..2]).assign(&duplicate);
        let fitted_model = fit_factor_model(
            covariance_to_correlation(Moments::from_responses(responses.view()).scatter.view()).view(),
            8,
        )
        .unwrap();
        assert!(fitted_model.converged && fitted_model.is_heywood_case);
        assert!(
            fitted_model.uniquenesses.iter().take(2).all(|uniqueness| uniqueness - MIN_UNIQUENESS < 1e-8)
        );
        assert_eq!(
            fit_modes(&responses).summarize().counts,
            FitCounts { fitted: 1, heywood_case_count: 1, ..Default::default() }
        );
    }
}

#[test]
fn invalid_correlation_matrices_are_rejected() {
    let invalid_matrices = [
        array![[1.0, f64::NAN], [f64::NAN, 1.0]],
        array![[2.0, 0.0], [0.0, 1.0]],
        array![[1.0, 0.5], [0.2, 1.0]],
        array![[1.0, 1.5], [1.5, 1.0]],
        array![[1.0, 0.0]],
    ];
    assert!(
        invalid_matrices
            .iter()
            .all(|matrix| fit_factor_model(matrix.view(), 0) == Err(FactorError::NotACorrelationMatrix))
    );
    assert_eq!(
        fit_factor_model(Array2::eye(3).view(), 3),
        Err(FactorError::TooManyFactors { factor_count: 3, neuron_count: 3 })
    );
    assert!(fit_factor_model(Array2::eye(0).view(), 0).is_err());
}

#[test]
fn top_mode_reconstructs_the_covariance_unless_trials_are_shuffled() {
    let mut responses = generate_single_mode_responses(5, 1000, 40) * 3.0;
    responses.column_mut(7).fill(0.1);
    let sums = fit_modes(&responses);
    let summary = sums.summarize();
    assert!(summary.top_mode_share.unwrap() > 0.85 && summary.top_mode_share_cov.unwrap() > 0.85);
    assert!(summary.null_share.unwrap() < 0.3 && summary.null_share_cov.unwrap() < 0.3);
    assert!((summary.spectrum.mean[0] / (39.0 * 0.5) - 1.0).abs() < 0.1);
    assert!((summary.spectrum_cov.mean[0] / (39.0 * 9.0) - 1.0).abs() < 0.1);
    assert!((summary.positive_covariance_fraction.unwrap() - 1.0).abs() < 0.02);

    let expected = Array2::from_shape_fn((40, 40), |(i, j)| if i == 7 || j == 7 { 0.0 } else { 9.0 });
    assert!(compute_max_error(&sums.compute_top_mode_covariance().unwrap(), &expected) < 2.5);
    let expected_covariance = Moments::from_responses(responses.view()).scatter / 999.0;
    assert!(compute_max_error(&sums.compute_measured_covariance().unwrap(), &expected_covariance) < 1e-12);
}

#[test]
fn too_few_active_neurons_or_trials_are_skipped_and_counted() {
    let generate_sparse_responses = |trial_count: usize| {
        let mut responses = generate_single_mode_responses(6, 300, 13);
        responses.slice_mut(s![trial_count.., 0]).fill(0.0);
        responses
    };
    assert_eq!(fit_modes(&generate_sparse_responses(30)).summarize().counts.fitted, 1);
    assert_eq!(fit_modes(&generate_single_mode_responses(6, 21, 20)).summarize().counts.fitted, 1);
    let degenerate_responses = [Array2::ones((100, 20)), Array2::zeros((0, 20)), Array2::zeros((5, 0))];
    for responses in [generate_sparse_responses(29), generate_single_mode_responses(6, 20, 20)]
        .into_iter()
        .chain(degenerate_responses)
    {
        let sums = fit_modes(&responses);
        let summary = sums.summarize();
        assert_eq!(
            [summary.counts, summary.null_counts],
            [FitCounts { skipped: 1, ..Default::default() }; 2]
        );
        assert_eq!(
            (summary.top_mode_share, summary.null_share, sums.compute_top_mode_covariance()),
            (None, None, None)
        );
        assert!(summary.spectrum.mean.is_empty() && summary.spectrum.stimulus_share[0].is_nan());
    }
}

#[test]
fn serialized_sums_merge_in_stimulus_order() {
    let stimulus_sums = [
        generate_single_mode_responses(7, 100, 15),
        Array2::zeros((100, 15)),
        SplitMix64(8).sample_normal(100, 15),
    ]
    .map(|responses| fit_modes(&responses));
    let mut merged_sums = ModeSums::new(15);
    for sums in &stimulus_sums {
        merged_sums.merge(rmp_serde::from_slice(&rmp_serde::to_vec_named(sums).unwrap()).unwrap());
    }
    let summary: ModeSummary =
        rmp_serde::from_slice(&rmp_serde::to_vec_named(&merged_sums.summarize()).unwrap()).unwrap();
    let [first_share, last_share] =
        [0, 2].map(|stimulus| stimulus_sums[stimulus].summarize().top_mode_share.unwrap());
    let shares = &summary.spectrum.stimulus_share;
    assert!(
        (shares[0] - first_share).abs() < 1e-6 && shares[1].is_nan() && (shares[2] - last_share).abs() < 1e-6
    );
    assert!((summary.top_mode_share.unwrap() - (first_share + last_share) / 2.0).abs() < 1e-6);
    assert_eq!((summary.counts.fitted, summary.counts.skipped), (2, 1));
    assert_eq!(summary.spectrum.estimate_eigenvalue(0).unwrap().n, 2);
    let expected_covariance = (stimulus_sums[0].compute_measured_covariance().unwrap()
        + stimulus_sums[2].compute_measured_covariance().unwrap())
        / 2.0;
    assert!(
        compute_max_error(&merged_sums.compute_measured_covariance().unwrap(), &expected_covariance) < 1e-6
    );
}
