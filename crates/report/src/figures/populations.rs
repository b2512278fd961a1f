//! Panels that compare populations, which are recordings or network layers.

use itertools::Itertools;
use mcctl_stats::factor::{FACTOR_COUNT, ModeSummary, Spectrum};
use mcctl_stats::information::InformationAtSize;
use mcctl_stats::{Bounds, ExtendedStatistics, PopulationStatistics, SubspaceOverlap};

use super::figure::Heading;
use super::pairs::{compute_bin_means, plot_histogram};
use super::panels::{
    MAX_SCATTER_POINTS, build_identity_line, build_scatter, create_count_axis, create_linear_axis,
};
use crate::groups::arrays::{FLUCTUATION_MEASURES, LayerArrays, TUNING_MEASURES, list_defined_pairs};
use crate::plot::{Axis, AxisKind, Color, Mark, Panel, Series};

/// The half-width of a 95% interval in standard errors, for a jackknife over ten groups: t(0.975, 9).
const JACKKNIFE_T_CRITICAL: f64 = 2.262;

/// A population's statistics, with its legend name and color.
pub struct PlottedPopulation<'a> {
    pub name: String,
    pub color: Color,
    pub statistics: &'a PopulationStatistics,
}

/// A population with its per-neuron and per-pair arrays.
pub type PopulationWithArrays<'a> = (PlottedPopulation<'a>, &'a LayerArrays);

/// The heading of [`plot_dimensionality`].
pub const DIMENSIONALITY_HEADING: Heading =
    ("Dimensionality", "How many dimensions the noise shares", "3 active neurons and 20 trials");
/// The heading of [`plot_information`].
pub const INFORMATION_HEADING: Heading = (
    "Information",
    "Linear Fisher information",
    "stimuli that differ in a numeric parameter, with 10 trials each",
);
/// The heading of [`plot_geometry`].
pub const GEOMETRY_HEADING: Heading = (
    "Geometry",
    "The geometry of noise and signal",
    "several stimuli and 4 neurons, or the neurons' positions",
);

/// Plots one point per neuron and stimulus, for each population that has a Fano factor.
pub fn plot_variance_against_mean(populations: &[PopulationWithArrays]) -> Panel {
    let scatters = populations.iter().map(|(population, arrays)| {
        let has_fano = population.statistics.basic.population.fano.value.is_some();
        build_scatter(
            &population.name,
            population.color,
            if has_fano { arrays.sums.population.list_positive_moments().concat() } else { Vec::new() },
        )
    });
    let mut series = scatters.collect_vec();
    let first_scatter = series.iter().find(|scatter| !scatter.points.is_empty());
    series.extend(first_scatter.map(|scatter| build_identity_line("Fano factor 1", scatter)));
    let [x_axis, y_axis] = ["Mean", "Variance"].map(|name| Axis::new(name, AxisKind::AutoLog));
    Panel::new("Over trials", x_axis, y_axis, series).with_caption(format!(
        "A point is one neuron and one stimulus; up to {MAX_SCATTER_POINTS} of each population are plotted."
    ))
}

/// Plots the distribution of noise correlations, and their means by signal and by pooled correlation.
pub fn plot_correlations(populations: &[PopulationWithArrays]) -> Vec<Panel> {
    let noise_correlations = populations
        .iter()
        .map(|(population, arrays)| (population.name.clone(), population.color, &arrays.pairs.noise[..]));
    let is_sampled =
        populations.iter().any(|(_, arrays)| arrays.pairs.noise.len() < arrays.sums.population.count_pairs());
    let (title, description) = if is_sampled {
        ("Sampled pairs", "an evenly spaced sample of pairs")
    } else {
        ("Every pair", "every pair")
    };
    let histogram_panel = plot_histogram(title, noise_correlations.collect())
        .with_caption(format!("The noise correlation of {description}. The markers above mark the means."));
    let plot_against_tuning = |tuning_index: usize, name: &str, note: &str| {
        let series = populations.iter().map(|(population, arrays)| {
            let pairs = list_defined_pairs(arrays, TUNING_MEASURES[tuning_index], FLUCTUATION_MEASURES[0]);
            Series::from_points(&population.name, population.color, Mark::Line, compute_bin_means(&pairs))
        });
        Panel::new("By tuning", create_linear_axis(name), create_linear_axis("Noise correlation"), series)
            .with_caption(note)
    };
    vec![
        histogram_panel,
        plot_against_tuning(1, "Signal correlation", "Mean noise correlation in bins of signal correlation."),
        plot_against_tuning(
            0,
            "Pooled correlation",
            "Mean noise correlation in bins of pooled correlation, which includes the noise.",
        ),
    ]
}

/// Plots the normalized eigenvalue spectra, on the correlation and the covariance scale.
pub fn plot_modes(populations: &[PopulationWithArrays]) -> Vec<Panel> {
    let plot_scale = |title: &str, get_spectra: fn(&ModeSummary) -> [&Spectrum; 2]| {
        let series = populations.iter().flat_map(|(population, _)| {
            let [intact_spectrum, null_spectrum] = get_spectra(&population.statistics.basic.modes);
            let eigenvalue_sum: f64 = intact_spectrum.mean.iter().sum();
            let compute_shares = |spectrum: &Spectrum| {
                pair_with_ranks(spectrum.mean.iter().map(|value| value / eigenvalue_sum))
            };
            [
                Series::from_points(
                    &population.name,
                    population.color,
                    Mark::Line,
                    compute_shares(intact_spectrum),
                ),
                Series::from_points("", population.color, Mark::Dashed, compute_shares(null_spectrum)),
            ]
        });
        Panel::new(title, create_count_axis("Mode"), Axis::new("Share of shared variance", AxisKind::FromZero), series).with_caption(format!(
            "The eigenvalues of {FACTOR_COUNT} factors fitted to each stimulus, over their sum. Dashed: those of shuffled \
             trials, over the same sum."
        ))
    };
    vec![
        plot_scale("Correlation scale", |modes| [&modes.spectrum, &modes.null_spectrum]),
        plot_scale("Covariance scale", |modes| [&modes.spectrum_cov, &modes.null_spectrum_cov]),
    ]
}

/// Plots held-out likelihood by factor count, and cumulative shared variance by mode.
pub fn plot_dimensionality(populations: &[PlottedPopulation]) -> Vec<Panel> {
    let held_out_series = build_population_series(populations, Mark::Line, |extended| {
        Some(
            extended
                .dimensionality
                .as_ref()?
                .held_out_scores
                .iter()
                .map(|&(factor_count, gain)| (factor_count as f64, gain, None))
                .collect(),
        )
    });
    let cumulative_share_series = build_population_series(populations, Mark::Line, |extended| {
        let spectrum = &extended.dimensionality.as_ref()?.spectrum;
        let cumulative_shares = (1..=spectrum.len())
            .map(|mode_count| spectrum[..mode_count].iter().sum::<f64>() / spectrum.iter().sum::<f64>());
        Some(
            pair_with_ranks(cumulative_shares)
                .into_iter()
                .map(|(mode_count, share)| (mode_count, share, None))
                .collect(),
        )
    });
    vec![
        Panel::new(
            "Cross-validation",
            create_count_axis("Factors"),
            create_linear_axis("Held-out log likelihood"),
            held_out_series,
        )
        .with_caption(
            "Log likelihood per held-out trial, relative to that of independent neurons. \
             Its maximum gives the number of factors.",
        ),
        Panel::new(
            "At the peak",
            create_count_axis("Modes"),
            Axis::new("Shared variance held", AxisKind::FromZero),
            cumulative_share_series,
        )
        .with_caption(
            "Cumulative fraction of shared variance. Shared dimensionality is the mode \
             count at which it reaches 0.95.",
        ),
    ]
}

/// Plots linear Fisher information against population size.
pub fn plot_information(populations: &[PlottedPopulation]) -> Vec<Panel> {
    let curves = build_population_series(populations, Mark::Line, |extended| {
        let curve = extended.information.as_ref()?.curve.iter();
        let create_point = |estimate: &InformationAtSize| {
            let interval = [-1.0, 1.0]
                .map(|sign| estimate.value + sign * JACKKNIFE_T_CRITICAL * estimate.standard_error);
            (
                estimate.neuron_count,
                estimate.value,
                Some(Bounds::NON_NEGATIVE.truncate(interval, estimate.value)),
            )
        };
        Some(curve.map(create_point).collect())
    });
    let independent_series = build_population_series(populations, Mark::ReferenceLine, |extended| {
        let curve = &extended.information.as_ref()?.curve;
        let (first_estimate, last_estimate) = (curve.first()?, curve.last()?);
        // End the line at the curve's last value, so that it stays within the axis range.
        let end_neuron_count =
            last_estimate.neuron_count.min(last_estimate.value / first_estimate.value).max(1.0);
        Some(vec![
            (1.0, first_estimate.value, None),
            (end_neuron_count, end_neuron_count * first_estimate.value, None),
        ])
    });
    let series = curves.into_iter().chain(independent_series.into_iter().map(clear_name));
    vec![Panel::new("Growing populations", create_count_axis("Neurons"), create_linear_axis("Fisher information"), series).with_caption(
        "Bias-corrected information about the parameter, per squared parameter unit, averaged over adjacent stimuli. \
         Dotted: the scaling for independent neurons.",
    )]
}

/// Plots the principal angles between subspaces, and noise correlation against distance.
pub fn plot_geometry(populations: &[PlottedPopulation]) -> Vec<Panel> {
    let plot_angles = |title: &str, get_overlap: fn(&ExtendedStatistics) -> Option<&SubspaceOverlap>| {
        let build_angle_series = |mark, get_angles: fn(&SubspaceOverlap) -> &[f64]| {
            build_population_series(populations, mark, |extended| {
                Some(
                    pair_with_ranks(get_angles(get_overlap(extended)?).iter().copied())
                        .iter()
                        .map(|point| (point.0, point.1, None))
                        .collect(),
                )
            })
        };
        let chance_series =
            build_angle_series(Mark::Dashed, |overlap| &overlap.null_angles).into_iter().map(clear_name);
        let series =
            build_angle_series(Mark::Line, |overlap| &overlap.angles).into_iter().chain(chance_series);
        Panel::new(
            title,
            create_count_axis("Principal angle"),
            Axis::new("Degrees", AxisKind::FromZero),
            series,
        )
    };
    let distance_series = build_population_series(populations, Mark::Line, |extended| {
        Some(
            extended
                .distance_regression
                .as_ref()?
                .bins
                .iter()
                .map(|bin| (bin.distance, bin.correlation, None))
                .collect(),
        )
    });
    vec![
        plot_angles("Between stimuli", |extended| extended.noise_overlap.as_ref())
            .with_caption("Principal angles between the noise subspaces of two stimuli. Dashed: random subspaces."),
        plot_angles("Signal and noise", |extended| extended.signal_overlap.as_ref())
            .with_caption("Principal angles between the pooled noise subspace and the signal subspace."),
        Panel::new("By distance", create_linear_axis("Distance"), create_linear_axis("Noise correlation"), distance_series.into_iter().chain([Series::create_zero_line()]))
            .with_caption("Noise correlation against distance: in a network, between units along the center row of one feature map, in pixels of that map."),
    ]
}

type IntervalPoints = Vec<(f64, f64, Option<[f64; 2]>)>;

fn build_population_series(
    populations: &[PlottedPopulation],
    mark: Mark,
    list_points: impl Fn(&ExtendedStatistics) -> Option<IntervalPoints>,
) -> Vec<Series> {
    let build_series = |population: &PlottedPopulation| {
        Some(
            Series::from_intervals(
                &population.name,
                population.color,
                list_points(&population.statistics.extended)?,
            )
            .with_mark(mark),
        )
    };
    populations.iter().filter_map(build_series).collect()
}

fn clear_name(series: Series) -> Series {
    Series { name: String::new(), ..series }
}

/// Pairs `values` with the x coordinates 1, 2, 3 and so on.
fn pair_with_ranks(values: impl Iterator<Item = f64>) -> Vec<(f64, f64)> {
    (1..).map(f64::from).zip(values).collect()
}
