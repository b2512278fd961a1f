//! Populations of over 1,024 neurons are computed in blocks. Their results must equal those from dense matrices.

use itertools::Itertools;
use mcctl_algebra::{compute_eigenpairs, compute_gram, scale_symmetrically};
use mcctl_random::RngKey;
use mcctl_stats::factor::ModeSums;
use mcctl_stats::{
    AnalysisOptions, Moments, PopulationStatistics, PopulationSums, ResponseKind, SubspaceOverlap, as_views,
    select_columns,
};
use ndarray::{Array2, Axis, s};

const NEURON_COUNT: usize = 1100;

/// Generates three stimuli with one shared noise factor, whose loadings are aligned with the signal.
fn generate_responses_by_stimulus(trial_count: usize) -> Vec<Array2<f64>> {
    let generate_responses = |stimulus: usize| {
        Array2::from_shape_fn((trial_count + stimulus, NEURON_COUNT), |(trial, neuron)| {
            let key = RngKey(1).fold_in(stimulus).fold_in(trial);
            let shared_component = RngKey(2).normal(neuron as u64) * (key.normal(0) + stimulus as f64);
            10.0 + shared_component
                + RngKey(3).fold_in(stimulus).normal(neuron as u64)
                + key.normal(1 + neuron as u64)
        })
    };
    (0..3).map(generate_responses).collect()
}

fn create_options() -> AnalysisOptions<'static> {
    let factor_neuron_indices = (0..NEURON_COUNT).collect();
    AnalysisOptions {
        layer: 0,
        factor_neuron_indices,
        steps: &[],
        response_kind: ResponseKind::Nonnegative,
        is_basic: true,
        key: RngKey(0),
    }
}

#[track_caller]
fn assert_close<'a>(actual: impl IntoIterator<Item = &'a f64>, expected: impl IntoIterator<Item = &'a f64>) {
    for (actual, expected) in actual.into_iter().zip_eq(expected) {
        assert!(
            (actual - expected).abs() < 1e-10 || actual.is_nan() && expected.is_nan(),
            "{actual} != {expected}"
        );
    }
}

#[test]
fn blocked_correlations_match_the_dense_reference() {
    for has_missing_values in [false, true] {
        let mut responses_by_stimulus = generate_responses_by_stimulus(8);
        responses_by_stimulus[0].column_mut(70).fill(0.1);
        if has_missing_values {
            responses_by_stimulus[1].slice_mut(s![..7, 1050]).fill(f64::NAN);
            responses_by_stimulus[2].slice_mut(s![2, ..;3]).fill(f64::NAN);
        }
        let (statistics, mut sums) = PopulationStatistics::compute(
            &as_views(&responses_by_stimulus),
            Some(responses_by_stimulus[2].view()),
            &create_options(),
        );
        let moments =
            responses_by_stimulus.iter().map(|trials| Moments::from_responses(trials.view())).collect_vec();
        let stimulus_correlations = moments.iter().map(Moments::compute_correlations).collect_vec();
        let average_defined_values = |values: &mut dyn Iterator<Item = f64>| {
            let defined_values = values.filter(|r| !r.is_nan()).collect_vec();
            defined_values.iter().sum::<f64>() / defined_values.len() as f64
        };
        let expected_noise = (0..stimulus_correlations[0].len())
            .map(|pair| {
                average_defined_values(
                    &mut stimulus_correlations.iter().map(|correlations| correlations[pair]),
                )
            })
            .collect_vec();
        let concatenated_responses =
            ndarray::concatenate(Axis(0), &as_views(&responses_by_stimulus)).unwrap();

        let pair_correlations = sums.population.compute_pair_correlations();
        assert_close(&pair_correlations.noise, &expected_noise);
        assert_close(&pair_correlations.spontaneous, &stimulus_correlations[2]);
        assert_close(
            &pair_correlations.pooled,
            &Moments::from_responses(concatenated_responses.view()).compute_correlations(),
        );
        assert_close(
            &pair_correlations.signal,
            &Moments::from_responses(sums.population.to_mean_matrix().view()).compute_correlations(),
        );
        assert_close(sums.population.to_variance_matrix().row(1), &moments[1].compute_variance());
        let summary = &statistics.basic.population;
        assert_close(&summary.noise_corr.value, &[average_defined_values(&mut expected_noise.into_iter())]);
        assert_close(
            &summary.stimulus_noise_corr,
            &stimulus_correlations
                .iter()
                .map(|correlations| average_defined_values(&mut correlations.iter().copied()))
                .collect_vec(),
        );

        let sample_count = sums.population.sample_pair_correlations(1000).noise.len();
        assert!((990..1020).contains(&sample_count), "{sample_count}");
        sums.discard_pair_sums();
        assert_eq!(sums.summarize().population.fano, summary.fano);
        assert_eq!(sums.summarize().population.noise_corr.value, None);
    }
}

#[test]
fn a_sparse_population_is_fitted_on_its_active_neurons() {
    let mut responses = generate_responses_by_stimulus(60).swap_remove(0);
    // All but every 40th neuron respond in one trial only.
    responses
        .indexed_iter_mut()
        .for_each(|((trial, neuron), value)| *value *= f64::from(neuron % 40 == 0 || trial == neuron % 60));
    let (statistics, sums) = PopulationStatistics::compute(&[responses.view()], None, &create_options());
    let moments = Moments::from_responses(responses.view());
    let expected = ModeSums::from_stimulus(&moments, &moments);
    assert_eq!(statistics.basic.modes.counts.fitted, 1);
    assert!(
        (statistics.basic.modes.top_mode_share.unwrap() - expected.summarize().top_mode_share.unwrap()).abs()
            < 1e-5
    );
    assert_close(
        &sums.modes.compute_measured_covariance().unwrap(),
        &expected.compute_measured_covariance().unwrap(),
    );
    let difference =
        sums.modes.compute_top_mode_covariance().unwrap() - expected.compute_top_mode_covariance().unwrap();
    assert!(difference.iter().all(|value| value.abs() < 1e-4));
}

#[test]
fn signal_overlap_matches_the_dense_reference() {
    // With few trials the noise covariance is implicit. With many it is dense, and only the signal is implicit.
    for trial_count in [20, 200] {
        let responses_by_stimulus = generate_responses_by_stimulus(trial_count);
        let population = PopulationSums::from_stimuli(&as_views(&responses_by_stimulus));
        let actual = SubspaceOverlap::compare_signal_and_noise(
            &as_views(&responses_by_stimulus),
            &population,
            RngKey(0),
        )
        .unwrap()
        .value;

        let scatters =
            responses_by_stimulus.iter().map(|trials| Moments::from_responses(trials.view()).scatter);
        let noise_covariance = scatters.reduce(|sum, next| sum + next).unwrap() / (3 * trial_count) as f64;
        let noise_weight =
            responses_by_stimulus.iter().map(|trials| 1.0 / trials.nrows() as f64).sum::<f64>() / 3.0;
        let signal_covariance = Moments::from_responses(population.to_mean_matrix().view()).scatter / 2.0
            - noise_weight * &noise_covariance;
        let scale = noise_covariance.diag().powf(-0.5);
        let [noise_basis, signal_basis] = [noise_covariance, signal_covariance].map(|matrix| {
            let (_, vectors) = compute_eigenpairs(scale_symmetrically(matrix, scale.view()).view()).unwrap();
            select_columns(vectors.t(), &[0, 1])
        });
        let expected = compute_gram(noise_basis.t().dot(&signal_basis).view()).diag().sum() / 2.0;
        assert!(expected > 0.1 && (actual - expected).abs() < 1e-4, "{actual} != {expected}");
    }
}

#[test]
fn results_do_not_depend_on_the_number_of_threads() {
    let (responses_by_stimulus, options) =
        (generate_responses_by_stimulus(12), AnalysisOptions { is_basic: false, ..create_options() });
    let [single_threaded_json, multi_threaded_json] = [1, 3].map(|thread_count| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(thread_count).build().unwrap();
        let (statistics, _) =
            pool.install(|| PopulationStatistics::compute(&as_views(&responses_by_stimulus), None, &options));
        assert_eq!(statistics.extended.dimensionality.as_ref().unwrap().factor_count, 1);
        serde_json::to_string(&statistics).unwrap()
    });
    assert_eq!(single_threaded_json, multi_threaded_json);
}
