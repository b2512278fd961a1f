//! Each estimator recovers known parameters from synthetic data, and detects no structure in independent noise.

use mcctl_random::RngKey;
use mcctl_stats::factor::Dimensionality;
use mcctl_stats::similarity::{Distance, SubsamplingPlan, sample_poisson_counts};
use mcctl_stats::{
    AnalysisOptions, DistanceRegression, Estimate, FisherInformation, Moments, PopulationStatistics,
    PopulationSums, ResponseKind, SubspaceOverlap, as_views, compute_mean_matched_fano, detrend,
};
use ndarray::{Array1, Array2, Axis, s};

fn sample_normal(key: RngKey, row_count: usize, column_count: usize) -> Array2<f64> {
    Array2::from_shape_fn((row_count, column_count), |(row, column)| key.fold_in(row).normal(column as u64))
}

/// Samples a factor model with unit private variance and `loadings[factor, neuron]`.
fn sample_factor_model(key: RngKey, trial_count: usize, loadings: &Array2<f64>) -> Array2<f64> {
    sample_normal(key.fold_in(0), trial_count, loadings.ncols())
        + sample_normal(key.fold_in(1), trial_count, loadings.nrows()).dot(loadings)
}

fn sample_poisson(key: RngKey, rates: Array2<f64>) -> Array2<f64> {
    let (mean, mut responses_by_stimulus) = (rates.mean().unwrap(), [rates.mapv(|rate| rate as f32)]);
    sample_poisson_counts(&mut responses_by_stimulus, mean, key);
    responses_by_stimulus[0].mapv(f64::from)
}

/// Samples independent Poisson counts, whose rates differ tenfold between neurons and depend on the stimulus.
fn sample_independent_counts(
    key: RngKey,
    [stimulus_count, trial_count, neuron_count]: [usize; 3],
) -> Vec<Array2<f64>> {
    let get_rate = |stimulus, neuron: usize| {
        (1 + neuron % 10) as f64 * (0.5 + RngKey(9).fold_in(stimulus).uniform(neuron as u64))
    };
    let generate_responses = |stimulus_index| {
        sample_poisson(
            key.fold_in(stimulus_index),
            Array2::from_shape_fn((trial_count, neuron_count), |(_, neuron)| {
                get_rate(stimulus_index, neuron)
            }),
        )
    };
    (0..stimulus_count).map(generate_responses).collect()
}

fn compute_statistics(responses_by_stimulus: &[Array2<f64>], key: RngKey) -> PopulationStatistics {
    let factor_neuron_indices = (0..responses_by_stimulus[0].ncols()).collect();
    let options = AnalysisOptions {
        layer: 0,
        factor_neuron_indices,
        steps: &[],
        response_kind: ResponseKind::Nonnegative,
        is_basic: false,
        key,
    };
    PopulationStatistics::compute(&as_views(responses_by_stimulus), None, &options).0
}

#[test]
fn dimensionality_recovers_the_factor_count_in_small_and_large_populations() {
    for (neuron_count, factor_count) in [(30, 1), (40, 4), (300, 3)] {
        let loadings = sample_normal(RngKey(1), factor_count, neuron_count) * 0.5;
        let generate_responses = |stimulus_index: usize| {
            sample_factor_model(RngKey(2).fold_in(stimulus_index), 300, &loadings)
                + 3.0 * stimulus_index as f64
        };
        let actual =
            Dimensionality::from_stimuli(&as_views(&Vec::from_iter((0..8).map(generate_responses)))).unwrap();
        let shared_variance = loadings.pow2().sum_axis(Axis(0));
        let expected_percent = 100.0 * (&shared_variance / (&shared_variance + 1.0)).mean().unwrap();
        assert_eq!(
            (actual.factor_count, actual.shared_dimensionality),
            (factor_count, factor_count),
            "{actual:?}"
        );
        assert!(
            (actual.percent_shared_variance - expected_percent).abs() < 1.5,
            "{expected_percent}: {actual:?}"
        );
        assert!(actual.converged && !actual.is_capped);
    }
}

#[test]
fn independent_noise_has_zero_dimensionality_even_with_two_trials_per_stimulus() {
    for (seed, shape) in (0..).zip([[1, 500, 20], [10, 40, 50], [200, 2, 30], [4, 50, 300]]) {
        let actual =
            Dimensionality::from_stimuli(&as_views(&sample_independent_counts(RngKey(seed), shape))).unwrap();
        assert_eq!(
            (actual.factor_count, actual.shared_dimensionality, actual.percent_shared_variance),
            (0, 0, 0.0)
        );
    }
}

/// Returns the estimated and the true information for three stimuli 0.5 apart, with information-limiting noise of
/// variance `stimulus_noise_variance`.
fn estimate_information(
    seed: u64,
    trial_count: usize,
    neuron_count: usize,
    stimulus_noise_variance: f64,
) -> (FisherInformation, f64) {
    let slopes = sample_normal(RngKey(5), 1, neuron_count);
    let generate_responses = |stimulus_index: usize| {
        sample_factor_model(
            RngKey(seed).fold_in(stimulus_index),
            trial_count,
            &(&slopes * stimulus_noise_variance.sqrt()),
        ) + &slopes * (stimulus_index as f64 / 2.0)
    };
    let actual = FisherInformation::from_stimuli(
        &as_views(&[0, 1, 2].map(generate_responses)),
        &[(0, 1, 0.5), (1, 2, 0.5)],
        RngKey(seed),
    );
    (actual, 1.0 / (1.0 / slopes.pow2().sum() + stimulus_noise_variance))
}

#[test]
fn fisher_information_is_unbiased_and_its_standard_error_is_calibrated() {
    let (estimates, expected) = (
        Vec::from_iter((0..300).map(|seed| estimate_information(seed, 40, 30, 0.02).0)),
        estimate_information(0, 40, 30, 0.02).1,
    );
    let get_first_step = |information: &FisherInformation| information.steps[0].unwrap();
    let estimate =
        Estimate::from_values(estimates.iter().map(|information| get_first_step(information).value)).unwrap();
    assert!(
        (estimate.mean - expected).abs() < 3.0 * estimate.compute_standard_error().unwrap(),
        "{expected}: {estimate:?}"
    );
    let reported_error = Estimate::from_values(
        estimates.iter().map(|information| get_first_step(information).standard_error.unwrap()),
    )
    .unwrap()
    .mean;
    assert!((reported_error / estimate.sd.unwrap() - 1.0).abs() < 0.12, "{reported_error}: {estimate:?}");
    let is_defined =
        |neuron_count| estimate_information(0, 10, neuron_count, 0.0).0.full_population.is_some();
    assert_eq!([16, 17].map(is_defined), [true, false]);
}

#[test]
fn information_saturates_only_with_information_limiting_noise() {
    let iter_scalings = |stimulus_noise_variance| {
        (0..40)
            .map(move |seed| estimate_information(seed, 300, 64, stimulus_noise_variance).0.scaling.unwrap())
    };
    assert!(iter_scalings(0.0).filter(|scaling| scaling.compute_limit().is_some()).count() <= 2);
    assert!(iter_scalings(0.05).all(|scaling| scaling.compute_limit().is_some()));
    let contains_true_value = |[low, high]: [f64; 2]| (low..high).contains(&0.05);
    assert!(
        iter_scalings(0.05).filter(|scaling| contains_true_value(scaling.inverse_limit_interval)).count()
            >= 35
    );
    let (undersampled_information, _) = estimate_information(1, 100, 400, 0.05);
    let limit = undersampled_information.scaling.unwrap().compute_limit().unwrap();
    assert!(
        undersampled_information.full_population.is_none() && (limit / 20.0 - 1.0).abs() < 0.3,
        "{limit}"
    );
}

#[test]
fn subspaces_overlap_only_with_shared_loadings() {
    let [shared_loadings, unrelated_loadings] = [1, 2].map(|seed| sample_normal(RngKey(seed), 5, 60));
    let compute_overlaps = |get_noise_loadings: &dyn Fn(usize) -> Array2<f64>,
                            signal_loadings: &Array2<f64>| {
        let get_mean = |stimulus_index: usize| {
            sample_normal(RngKey(4).fold_in(stimulus_index), 1, 5).dot(signal_loadings)
        };
        let responses_by_stimulus = Vec::from_iter((0..20).map(|stimulus_index| {
            sample_factor_model(RngKey(3).fold_in(stimulus_index), 200, &get_noise_loadings(stimulus_index))
                + get_mean(stimulus_index)
        }));
        let extended = compute_statistics(&responses_by_stimulus, RngKey(0)).extended;
        [extended.noise_overlap, extended.signal_overlap].map(|overlap| overlap.unwrap().value)
    };
    let [noise_overlap, signal_overlap] = compute_overlaps(&|_| shared_loadings.clone(), &shared_loadings);
    assert!(noise_overlap > 0.95 && signal_overlap > 0.95, "{noise_overlap} {signal_overlap}");
    let [noise_overlap, signal_overlap] = compute_overlaps(&|_| shared_loadings.clone(), &unrelated_loadings);
    assert!(noise_overlap > 0.95 && signal_overlap < 0.15, "{noise_overlap} {signal_overlap}");
    let [noise_overlap, _] = compute_overlaps(
        &|stimulus_index| sample_normal(RngKey(6).fold_in(stimulus_index), 5, 60),
        &unrelated_loadings,
    );
    assert!((noise_overlap - 5.0 / 60.0).abs() < 0.01, "{noise_overlap}");

    let detect_overlaps = |seed: u64| {
        let responses_by_stimulus = sample_independent_counts(RngKey(seed), [12, 30, 40]);
        let (responses_by_stimulus, population) = (
            as_views(&responses_by_stimulus),
            PopulationSums::from_stimuli(&as_views(&responses_by_stimulus)),
        );
        let signal_overlap =
            SubspaceOverlap::compare_signal_and_noise(&responses_by_stimulus, &population, RngKey(seed));
        [SubspaceOverlap::compare_noise_subspaces(&responses_by_stimulus, RngKey(seed)), signal_overlap]
            .map(|overlap| overlap.map(|overlap| overlap.value > overlap.threshold).unwrap())
    };
    let false_positive_count = (0..60).flat_map(detect_overlaps).filter(|&is_detected| is_detected).count();
    assert!(false_positive_count <= 7, "{false_positive_count} of 120");
}

#[test]
fn distance_regression_detects_only_spatially_correlated_noise() {
    let positions = Vec::from_iter((0..20).map(|neuron| vec![f64::from(neuron), 0.0]));
    let fit_regression = |seed: u64, autocorrelation: f64| {
        let mut responses = sample_normal(RngKey(seed), 4000, 20);
        responses.accumulate_axis_inplace(Axis(1), |previous, next| {
            *next = autocorrelation * previous + (1.0 - autocorrelation * autocorrelation).sqrt() * *next
        });
        DistanceRegression::from_correlations(
            &Moments::from_responses(responses.view()).compute_correlations(),
            &positions,
            RngKey(seed),
        )
        .unwrap()
    };
    let correlated_regression = fit_regression(0, 0.6);
    assert!(
        correlated_regression
            .bins
            .iter()
            .all(|bin| (bin.correlation - 0.6f64.powf(bin.distance)).abs() < 0.04)
    );
    assert!(
        correlated_regression.bins.len() == 19
            && correlated_regression.slope < 0.0
            && correlated_regression.p == 0.005
    );
    assert!((0..40).filter(|&seed| fit_regression(seed, 0.0).p < 0.05).count() <= 4);
}

#[test]
fn mean_matching_removes_fano_differences_due_to_the_means() {
    let generate_moments = |seed: u64, gain: f64, variance_scale: f64| {
        let means = (0..2000).map(|index| gain * (RngKey(seed).normal(index) * 0.6).exp());
        let noise_factor = (0..).map(|index| (0.1 * RngKey(seed + 9).normal(index)).exp());
        Vec::from_iter(
            means
                .zip(noise_factor)
                .map(|(mean, noise_factor)| (mean, variance_scale * noise_factor * mean.powf(1.5))),
        )
    };
    for variance_scale in [1.0, 0.7] {
        let matched_fanos = compute_mean_matched_fano(&[
            generate_moments(1, 2.0, 1.0),
            generate_moments(2, 4.0, variance_scale),
        ]);
        let ratio = matched_fanos[1].fano.unwrap() / matched_fanos[0].fano.unwrap();
        assert!(
            (ratio / variance_scale).ln().abs() < matched_fanos[0].error_factor.unwrap().ln() * 2.0,
            "{matched_fanos:?}"
        );
    }
    assert_eq!(compute_mean_matched_fano(&[vec![(1.0, 1.0)], vec![(9.0, 1.0)]])[0].fano, None);
}

/// Returns, for each statistic, the percentage of `run_count` simulations whose interval contains the true value.
fn measure_coverage<const N: usize>(
    run_count: u64,
    compute_intervals: impl Fn(RngKey) -> [(Option<[f64; 2]>, f64); N],
) -> [f64; N] {
    (0..run_count).map(|seed| compute_intervals(RngKey(seed).fold_in(7))).fold(
        [0.0; N],
        |mut sums, intervals| {
            for (sum, (interval, expected)) in sums.iter_mut().zip(intervals) {
                *sum += 100.0 * f64::from((interval.unwrap()[0]..=interval.unwrap()[1]).contains(&expected))
                    / run_count as f64;
            }
            sums
        },
    )
}

#[test]
fn bootstrap_intervals_have_nominal_coverage() {
    for (stimulus_count, trial_count, missing_fraction) in [(1, 100, 0.0), (20, 20, 0.0), (12, 60, 0.1)] {
        // A shared Poisson count of mean 1 and a private one of mean 4: Fano factor 1, and r = 0.2.
        let [fano_coverage, noise_coverage] = measure_coverage(300, |key| {
            let generate_responses = |stimulus_index: usize| {
                let sample_counts = |stream, neuron_count, rate| {
                    sample_poisson(
                        key.fold_in(stimulus_index).fold_in(stream),
                        Array2::from_elem((trial_count, neuron_count), rate),
                    )
                };
                let mut counts = sample_counts(0, 10, 4.0) + sample_counts(1, 1, 1.0);
                (0..)
                    .zip(&mut counts)
                    .filter(|(index, _)| key.fold_in(stimulus_index).uniform(*index) < missing_fraction)
                    .for_each(|entry| *entry.1 = f64::NAN);
                counts
            };
            let intervals =
                compute_statistics(&Vec::from_iter((0..stimulus_count).map(generate_responses)), key)
                    .extended
                    .intervals;
            [(intervals.fano, 1.0), (intervals.noise_corr, 0.2)]
        });
        println!("{stimulus_count} x {trial_count}: {fano_coverage:.1} {noise_coverage:.1}");
        assert!(
            [fano_coverage, noise_coverage].iter().all(|coverage| (92.0..=99.0).contains(coverage)),
            "{stimulus_count} x {trial_count}: {fano_coverage} {noise_coverage}"
        );
    }
    let [signal_coverage] = measure_coverage(300, |key| {
        let means = sample_factor_model(key, 40, &Array2::ones((1, 10)));
        let responses_by_stimulus =
            Vec::from_iter(means.rows().into_iter().map(|mean| mean.insert_axis(Axis(0)).to_owned()));
        [(compute_statistics(&responses_by_stimulus, key).extended.intervals.signal_corr, 0.5)]
    });
    println!("signal {signal_coverage:.1}");
    assert!((92.0..=99.0).contains(&signal_coverage), "{signal_coverage}");
}

#[test]
fn top_mode_share_interval_contains_the_true_value() {
    let loadings = sample_normal(RngKey(1), 8, 24)
        * Array1::from_iter((0..8).map(|factor| if factor == 0 { 1.5 } else { 0.6 })).insert_axis(Axis(1));
    let eigenvalues = mcctl_algebra::compute_eigenpairs(loadings.dot(&loadings.t()).view()).unwrap().0;
    let [coverage] = measure_coverage(40, |key| {
        let intervals =
            compute_statistics(&[sample_factor_model(key, 600, &loadings)], key).extended.intervals;
        [(intervals.top_mode_share_cov, eigenvalues[0] / eigenvalues.sum())]
    });
    println!("share {coverage:.1}");
    assert!(coverage >= 87.5, "{coverage}");
}

#[test]
fn missing_values_use_pairwise_deletion() {
    let mut responses_by_stimulus = sample_independent_counts(RngKey(1), [3, 12, 3]);
    responses_by_stimulus[0].slice_mut(s![..4, 0]).fill(f64::NAN);
    responses_by_stimulus[1].column_mut(2).fill(f64::NAN);
    let compute_first_correlation =
        |responses: ndarray::ArrayView2<f64>| Moments::from_responses(responses).compute_correlations()[0];
    let population = PopulationSums::from_stimuli(&as_views(&responses_by_stimulus));
    let expected_first_pair = (compute_first_correlation(responses_by_stimulus[0].slice(s![4.., ..2]))
        + compute_first_correlation(responses_by_stimulus[1].slice(s![.., ..2]))
        + compute_first_correlation(responses_by_stimulus[2].view()))
        / 3.0;
    let expected_last_pair = (compute_first_correlation(responses_by_stimulus[0].slice(s![.., 1..]))
        + compute_first_correlation(responses_by_stimulus[2].slice(s![.., 1..])))
        / 2.0;
    let concatenated_responses = ndarray::concatenate(Axis(0), &as_views(&responses_by_stimulus)).unwrap();
    let correlations = population.compute_pair_correlations();
    let errors = [
        correlations.noise[0] - expected_first_pair,
        correlations.noise[2] - expected_last_pair,
        correlations.pooled[0] - compute_first_correlation(concatenated_responses.slice(s![4.., ..2])),
    ];
    assert!(errors.iter().all(|error| error.abs() < 1e-12), "{errors:?}");
    assert!(
        (population.to_variance_matrix()[[0, 0]] - responses_by_stimulus[0].slice(s![4.., 0]).var(1.0)).abs()
            < 1e-12
    );
    assert_eq!(population.summarize().fano.excluded_count, 1);
}

#[test]
fn detrending_removes_gain_drift_and_preserves_means_and_variances() {
    for (stimulus_count, trial_count) in [(1, 400), (40, 15)] {
        let times = Vec::from_iter((0..stimulus_count).map(|stimulus_index| {
            Vec::from_iter((0..trial_count).map(|trial| (trial * stimulus_count + stimulus_index) as f64))
        }));
        let generate_responses = |stimulus_index: usize| {
            let get_gain = |trial: usize| 1.0 + 0.1 * (times[stimulus_index][trial] / 80.0).sin();
            let get_mean = |(trial, neuron)| {
                get_gain(trial) * (5.0 + 20.0 * RngKey(2).fold_in(stimulus_index).uniform(neuron as u64))
            };
            sample_normal(RngKey(1).fold_in(stimulus_index), trial_count, 50)
                + Array2::from_shape_fn((trial_count, 50), get_mean)
        };
        let mut responses_by_stimulus = Vec::from_iter((0..stimulus_count).map(generate_responses));
        responses_by_stimulus[0][[7, 3]] = f64::NAN;
        let sums_before = PopulationSums::from_stimuli(&as_views(&responses_by_stimulus));
        assert_eq!(detrend(&mut responses_by_stimulus, &times, None), 10);
        let sums_after = PopulationSums::from_stimuli(&as_views(&responses_by_stimulus));
        let [drifting_correlation, detrended_correlation] =
            [&sums_before, &sums_after].map(|population| population.summarize().noise_corr.value.unwrap());
        assert!(
            drifting_correlation > 0.25 && detrended_correlation.abs() < 0.005,
            "{drifting_correlation} {detrended_correlation}"
        );
        assert!((sums_after.to_variance_matrix().mean().unwrap() - 1.0).abs() < 0.025);
        assert!(
            (sums_before.to_mean_matrix() - sums_after.to_mean_matrix())
                .iter()
                .all(|error| error.abs() < 1e-9)
                && responses_by_stimulus[0][[7, 3]].is_nan()
        );
    }
}

#[test]
fn detrending_adds_no_information_and_skips_sparse_responses() {
    let estimate_null_information = |seed: u64| {
        let mut responses_by_stimulus = Vec::from_iter((0..8).map(|stimulus_index| {
            sample_poisson(RngKey(seed).fold_in(stimulus_index), Array2::from_elem((20, 30), 5.0))
        }));
        let sparse_responses = Array1::from_iter((0..20).map(|trial| f64::from(trial == 4)));
        responses_by_stimulus[0].column_mut(0).assign(&sparse_responses);
        detrend(&mut responses_by_stimulus, &vec![Vec::from_iter((0..20).map(f64::from)); 8], None);
        assert_eq!(responses_by_stimulus[0].column(0), sparse_responses);
        FisherInformation::from_stimuli(
            &as_views(&responses_by_stimulus),
            &[(1, 2, 1.0), (3, 4, 1.0), (5, 6, 1.0)],
            RngKey(0),
        )
        .full_population
        .unwrap()
    };
    let estimate = Estimate::from_values((0..100).map(estimate_null_information)).unwrap();
    assert!(estimate.mean.abs() < 3.0 * estimate.compute_standard_error().unwrap(), "{estimate:?}");
}

#[test]
fn poisson_fano_factor_is_unbiased_with_sparse_counts_or_few_trials() {
    let sample_counts = |key, trial_count, rate: f64| {
        sample_poisson(
            key,
            Array2::from_shape_fn((trial_count, 40), |(_, neuron)| rate * (0.5 + neuron as f64 / 40.0)),
        )
    };
    let generate_responses_by_stimulus = |key: RngKey, trial_count, rate| {
        Vec::from_iter(
            (0..8).map(|stimulus_index| sample_counts(key.fold_in(stimulus_index), trial_count, rate)),
        )
    };
    let options = AnalysisOptions {
        layer: 0,
        factor_neuron_indices: Vec::new(),
        steps: &[],
        response_kind: ResponseKind::Nonnegative,
        is_basic: false,
        key: RngKey(0),
    };
    let compute_extended_statistics = |responses_by_stimulus: &[Array2<f64>], blank_responses| {
        PopulationStatistics::compute(&as_views(responses_by_stimulus), blank_responses, &options).0.extended
    };
    let [sparse_coverage] = measure_coverage(60, |key| {
        [(
            compute_extended_statistics(&generate_responses_by_stimulus(key, 20, 0.3), None).intervals.fano,
            1.0,
        )]
    });
    assert!(sparse_coverage >= 90.0, "{sparse_coverage}");
    let compute_fano_ratio = |seed: u64| {
        let blank_responses = sample_counts(RngKey(seed).fold_in(99), 200, 6.0);
        let matched_fanos = PopulationStatistics::compute(
            &as_views(&generate_responses_by_stimulus(RngKey(seed), 10, 6.0)),
            Some(blank_responses.view()),
            &options,
        )
        .0
        .extended
        .mean_matched;
        matched_fanos[0].fano.unwrap() / matched_fanos[1].fano.unwrap()
    };
    assert!((Estimate::from_values((0..20).map(compute_fano_ratio)).unwrap().mean - 1.0).abs() < 0.025);
    assert_eq!(
        compute_extended_statistics(
            &[sample_counts(RngKey(1), 100, 5.0), sample_counts(RngKey(2), 2, 5.0)],
            None
        )
        .intervals
        .fano,
        None
    );
}

#[test]
fn matching_layer_has_the_smallest_distance_at_any_scale_and_size() {
    let generate_population_responses =
        |seed: u64, loading: f64, [stimulus_count, neuron_count]: [usize; 2]| {
            let loadings = Array2::from_elem((1, neuron_count), loading);
            Vec::from_iter((0..stimulus_count).map(|stimulus_index| {
                sample_factor_model(RngKey(seed).fold_in(stimulus_index), 80, &loadings) + 9.0
            }))
        };
    let recording = generate_population_responses(1, 0.5, [6, 15]);
    let recording_views = as_views(&recording);
    let plan = SubsamplingPlan::new(&recording_views, 15, 6, RngKey(0));
    let sample_features = |source: &[Array2<f64>]| plan.sample_features(&as_views(source));
    let compute_distance = |layer: &[Array2<f64>]| {
        Distance::from_samples(&sample_features(layer), &sample_features(&recording), &[0, 1, 3]).unwrap()
    };
    let [weak_distance, matching_distance, strong_distance] =
        [0.2, 0.5, 0.9].map(|loading| compute_distance(&generate_population_responses(2, loading, [20, 40])));
    let [weak_low, matching_high, strong_low] =
        [(weak_distance, 0), (matching_distance, 1), (strong_distance, 0)]
            .map(|(distance, end)| distance.interval.unwrap()[end]);
    assert!(
        matching_high < weak_low.min(strong_low),
        "{weak_distance:?} {matching_distance:?} {strong_distance:?}"
    );
    assert!(compute_distance(&Vec::from_iter(recording.iter().map(|trials| trials * 4.0))).value < 1e-9);
}
