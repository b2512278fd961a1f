//! The columns of population statistics, which recordings and network layers have in common.

use mcctl_stats::factor::Dimensionality;
use mcctl_stats::information::{InformationAtSize, InformationScaling};
use mcctl_stats::{
    Bounds, ConfidenceIntervals, DistanceBin, ExtendedStatistics, LayerSummary, PopulationStatistics,
};
use serde_json::{Value, json};

use crate::column::ColumnType::{Boolean, Float, Integer};
use crate::fields::{VARIABILITY_DIAGNOSTIC_FIELDS, VARIABILITY_FIELDS};
use crate::schema::{ColumnSpec, Field, Schema, read_fields};

/// The statistics that `[population]` and `analyze` add to [`VARIABILITY_FIELDS`].
#[rustfmt::skip]
pub const EXTENDED_FIELDS: &[Field<ExtendedStatistics>] = &[
    Field::new("factors", Integer, |stats| json!(get_dimensionality(stats).map(|fit| fit.factor_count))),
    Field::new("shared_dimensionality", Integer, |stats| json!(get_dimensionality(stats).map(|fit| fit.shared_dimensionality))),
    Field::new("percent_shared_variance", Float, |stats| json!(get_dimensionality(stats).map(|fit| fit.percent_shared_variance))),
    Field::new("noise_overlap", Float, |stats| json!(stats.noise_overlap.as_ref().map(|overlap| overlap.value))),
    Field::new("signal_overlap", Float, |stats| json!(stats.signal_overlap.as_ref().map(|overlap| overlap.value))),
    Field::new("fisher_information", Float, |stats| json!(stats.information.as_ref().and_then(|fisher| fisher.full_population))),
    Field::new("fisher_limit", Float, |stats| json!(get_information_scaling(stats).and_then(|fit| fit.compute_limit()))),
    Field::new("fisher_per_neuron", Float, |stats| json!(get_information_scaling(stats).map(|fit| fit.per_neuron))),
    Field::new("distance_slope", Float, |stats| json!(stats.distance_regression.as_ref().map(|fit| fit.slope))),
    Field::new("fano_blank", Float, |stats| json!(stats.blank_fano)),
    Field::new("fano_matched", Float, |stats| json!(stats.mean_matched[0].fano)),
    Field::new("fano_blank_matched", Float, |stats| json!(stats.mean_matched[1].fano)),
];

#[rustfmt::skip]
const EXTENDED_DIAGNOSTIC_FIELDS: &[Field<ExtendedStatistics>] = &[
    Field::new("factors_capped", Boolean, |stats| json!(get_dimensionality(stats).map(|fit| fit.is_capped))),
    Field::new("factors_converged", Boolean, |stats| json!(get_dimensionality(stats).map(|fit| fit.converged))),
    Field::new("factors_neurons", Integer, |stats| json!(get_dimensionality(stats).map(|fit| fit.neuron_count))),
    Field::new("noise_overlap_chance", Float, |stats| json!(stats.noise_overlap.as_ref().map(|overlap| overlap.expected_null_overlap))),
    Field::new("noise_overlap_threshold", Float, |stats| json!(stats.noise_overlap.as_ref().map(|overlap| overlap.threshold))),
    Field::new("signal_overlap_chance", Float, |stats| json!(stats.signal_overlap.as_ref().map(|overlap| overlap.expected_null_overlap))),
    Field::new("signal_overlap_threshold", Float, |stats| json!(stats.signal_overlap.as_ref().map(|overlap| overlap.threshold))),
    Field::new("fisher_saturates", Boolean, |stats| json!(get_information_scaling(stats).map(|fit| fit.compute_limit().is_some()))),
    Field::new("fisher_limit_low", Float, |stats| json!(get_information_scaling(stats).and_then(|fit| fit.compute_limit_interval()[0]))),
    Field::new("fisher_limit_high", Float, |stats| json!(get_information_scaling(stats).and_then(|fit| fit.compute_limit_interval()[1]))),
    Field::new("distance_p", Float, |stats| json!(stats.distance_regression.as_ref().map(|fit| fit.p))),
    Field::new("fano_matched_error_factor", Float, |stats| json!(stats.mean_matched[0].error_factor)),
    Field::new("fano_blank_matched_error_factor", Float, |stats| json!(stats.mean_matched[1].error_factor)),
    Field::new("cells_matched", Integer, |stats| json!(stats.blank_fano.map(|_| stats.mean_matched[0].neuron_stimulus_count))),
    Field::new("complete_neurons", Integer, |stats| json!(stats.complete_case_counts.map(|counts| counts[0]))),
    Field::new("complete_trials", Integer, |stats| json!(stats.complete_case_counts.map(|counts| counts[1]))),
];

/// A statistic's column name, and the getter of its bootstrap interval.
type IntervalField = (&'static str, fn(&ConfidenceIntervals) -> Option<[f64; 2]>);

const INTERVAL_FIELDS: [IntervalField; 6] = [
    ("fano", |intervals| intervals.fano),
    ("noise_corr", |intervals| intervals.noise_corr),
    ("signal_corr", |intervals| intervals.signal_corr),
    ("spontaneous_corr", |intervals| intervals.spontaneous_corr),
    ("top_mode_share", |intervals| intervals.top_mode_share),
    ("top_mode_share_cov", |intervals| intervals.top_mode_share_cov),
];

/// One point of [`get_information_curve`]. `neurons` is a mean over subsets, so it can be fractional.
pub const INFORMATION_FIELDS: &[Field<InformationAtSize>] = &[
    Field::new("neurons", Float, |point| json!(point.neuron_count)),
    Field::new("fisher_information", Float, |point| json!(point.value)),
    Field::new("standard_error", Float, |point| json!(point.standard_error)),
];

/// One bin of [`get_distance_bins`].
pub const DISTANCE_FIELDS: &[Field<DistanceBin>] = &[
    Field::new("distance", Float, |bin| json!(bin.distance)),
    Field::new("noise_corr", Float, |bin| json!(bin.correlation)),
    Field::new("pairs", Integer, |bin| json!(bin.pair_count)),
];

/// The columns of [`read_stimulus_cells`].
pub const STIMULUS_COLUMNS: [ColumnSpec; 4] =
    [("fano", Float), ("noise_corr", Float), ("top_mode_share", Float), ("top_mode_share_cov", Float)];

/// Returns the range of the statistic in the column `name`.
pub fn get_statistic_bounds(name: &str) -> Bounds {
    match name {
        "noise_corr" | "signal_corr" | "pooled_corr" | "spontaneous_corr" => Bounds::CORRELATION,
        "noise_overlap" | "signal_overlap" => Bounds::FRACTION,
        "percent_shared_variance" => Bounds::new(0.0, 100.0),
        "top_mode_positive_cov" | "distance_slope" => Bounds::UNBOUNDED,
        _ if name.starts_with("top_mode_share") => Bounds::TOP_MODE_SHARE,
        _ => Bounds::NON_NEGATIVE,
    }
}

/// Returns the columns of [`read_cells`]: the statistics, then their intervals, then their diagnostics.
pub fn build_schema() -> Schema {
    let interval_columns = INTERVAL_FIELDS
        .iter()
        .flat_map(|(name, _)| ["low", "high"].map(|suffix| (format!("{name}_{suffix}"), Float)));
    Schema::default()
        .with_fields(VARIABILITY_FIELDS)
        .with_fields(EXTENDED_FIELDS)
        .with_columns(interval_columns)
        .with_fields(VARIABILITY_DIAGNOSTIC_FIELDS)
        .with_fields(EXTENDED_DIAGNOSTIC_FIELDS)
}

/// Returns one cell for each column of [`build_schema`].
pub fn read_cells(PopulationStatistics { basic, extended }: &PopulationStatistics) -> Vec<Value> {
    let interval_cells = INTERVAL_FIELDS.iter().flat_map(|(name, get_interval)| {
        // A stored interval can be wider than its statistic's range.
        let (Bounds { min, max }, interval) = (get_statistic_bounds(name), get_interval(&extended.intervals));
        [0, 1].map(|index| json!(interval.map(|interval| interval[index].clamp(min, max))))
    });
    read_fields(VARIABILITY_FIELDS, basic)
        .chain(read_fields(EXTENDED_FIELDS, extended))
        .chain(interval_cells)
        .chain(read_fields(VARIABILITY_DIAGNOSTIC_FIELDS, basic))
        .chain(read_fields(EXTENDED_DIAGNOSTIC_FIELDS, extended))
        .collect()
}

/// Returns Fisher information by population size. Empty if it was not computed.
pub fn get_information_curve(statistics: &PopulationStatistics) -> &[InformationAtSize] {
    statistics.extended.information.as_ref().map_or(&[], |information| &information.curve)
}

/// Returns noise correlation by distance. Empty if the neurons have no positions.
pub fn get_distance_bins(statistics: &PopulationStatistics) -> &[DistanceBin] {
    statistics.extended.distance_regression.as_ref().map_or(&[], |regression| &regression.bins)
}

/// Returns one stimulus's cells of [`STIMULUS_COLUMNS`].
pub fn read_stimulus_cells(
    LayerSummary { population, modes, .. }: &LayerSummary,
    stimulus_index: usize,
) -> [Value; 4] {
    let top_mode_shares = [&modes.spectrum, &modes.spectrum_cov].map(|spectrum| &spectrum.stimulus_share);
    [&population.stimulus_fano, &population.stimulus_noise_corr, top_mode_shares[0], top_mode_shares[1]]
        .map(|values| json!(values.get(stimulus_index)))
}

fn get_dimensionality(statistics: &ExtendedStatistics) -> Option<&Dimensionality> {
    statistics.dimensionality.as_ref()
}

fn get_information_scaling(statistics: &ExtendedStatistics) -> Option<InformationScaling> {
    statistics.information.as_ref()?.scaling
}
