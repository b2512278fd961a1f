//! The options that control how a recording file is read.

use std::fmt::{self, Display, Formatter};
use std::path::PathBuf;

#[cfg(feature = "clap")]
use anyhow::{Context, Result, ensure};
#[cfg(feature = "clap")]
use clap::builder::BoolishValueParser;
use heck::ToKebabCase;
use mcctl_formats::table::normalize_name;

/// The meaning of an array axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
pub enum Axis {
    #[cfg_attr(feature = "clap", value(aliases = ["stimuli", "stim", "condition", "conditions"]))]
    Stimulus,
    #[cfg_attr(feature = "clap", value(aliases = ["trials", "repeat", "repeats", "sample", "samples"]))]
    Trial,
    #[cfg_attr(feature = "clap", value(aliases = ["neurons", "unit", "units", "cell", "cells"]))]
    Neuron,
    #[cfg_attr(feature = "clap", value(aliases = ["bin", "bins"]))]
    Time,
}

/// The quantity that a file's values measure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
pub enum Quantity {
    Counts,
    Rates,
    SpikeTimes,
}

/// The interpretation of a response for which the file records no spike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
pub enum EmptyResponse {
    Missing,
    Zero,
}

/// The policy for labels that differ only in letter case, Unicode compatibility form or a trailing period.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
pub enum SimilarLabels {
    Merge,
    Distinct,
}

/// Options for reading a recording file. The default infers everything from the file.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "clap", derive(clap::Args))]
#[cfg_attr(feature = "clap", group(id = "reading"))]
pub struct Options {
    /// An array's axes in order, such as neuron,stimulus,trial; a time axis is summed [default: the
    /// file's dimension names, or stimulus,trial,neuron, or trial,neuron]
    #[cfg_attr(feature = "clap", arg(long, value_delimiter = ',', ignore_case = true))]
    pub axes: Vec<Axis>,
    /// The .npz member, MATLAB variable or struct field, HDF5 dataset, or NWB series or units table;
    /// several are concatenated along the neuron axis
    #[cfg_attr(feature = "clap", arg(long, value_name = "NAME", value_delimiter = ','))]
    pub variable: Vec<String>,
    /// An array's stimulus labels, as a variable's name or a list: one for each stimulus, or for each trial
    /// of a matrix; `none` for no labels
    #[cfg_attr(
        feature = "clap",
        arg(long, value_name = "NAME|A,B,..", value_delimiter = ',', allow_hyphen_values = true)
    )]
    pub labels: Vec<String>,
    /// The bins of a time axis to sum, starting at 0 and excluding END [default: all]
    #[cfg_attr(feature = "clap", arg(long, value_name = "START:END", value_parser = parse_range::<usize>))]
    pub bins: Option<(usize, usize)>,
    /// The columns that together identify the stimulus; `none` for one stimulus
    #[cfg_attr(feature = "clap", arg(long, value_name = "COLUMN", value_delimiter = ','))]
    pub stimulus_column: Vec<String>,
    /// A table's columns that together identify the trial
    #[cfg_attr(feature = "clap", arg(long, value_name = "COLUMN", value_delimiter = ','))]
    pub trial_column: Vec<String>,
    /// The columns of a long table that together identify the neuron
    #[cfg_attr(feature = "clap", arg(long, value_name = "COLUMN", value_delimiter = ','))]
    pub neuron_column: Vec<String>,
    /// The column of a long table that contains the response
    #[cfg_attr(feature = "clap", arg(long, value_name = "COLUMN"))]
    pub count_column: Option<String>,
    /// Columns of a wide table to read as neurons, regardless of their names and values
    #[cfg_attr(feature = "clap", arg(long, value_name = "COLUMN", value_delimiter = ','))]
    pub keep_column: Vec<String>,
    /// Split into one recording per value of this column, or select only VALUE
    #[cfg_attr(feature = "clap", arg(long, value_name = "COLUMN[=VALUE]"))]
    pub by: Option<String>,
    /// Columns to ignore; trials that differ only in them are pooled
    #[cfg_attr(feature = "clap", arg(long, value_name = "COLUMN", value_delimiter = ','))]
    pub ignore_column: Vec<String>,
    /// Whether a CSV's first row names the columns [default: inferred from the cells]
    #[cfg_attr(feature = "clap", arg(long, value_name = "yes|no", value_parser = BoolishValueParser::new(), hide_possible_values = true))]
    pub header: Option<bool>,
    /// The spike count window, in seconds from trial start; rates are multiplied by its duration [default
    /// for NWB: start_time to stop_time]
    #[cfg_attr(feature = "clap", arg(long, value_name = "START:END", value_parser = parse_range::<f64>, allow_hyphen_values = true))]
    pub window: Option<(f64, f64)>,
    /// The column of times that the window is measured from [default: start_time]
    #[cfg_attr(feature = "clap", arg(long, value_name = "COLUMN"))]
    pub align: Option<String>,
    /// NWB: the table of intervals that contains the trials [default: trials]
    #[cfg_attr(feature = "clap", arg(long, value_name = "TABLE"))]
    pub intervals: Option<String>,
    /// NWB: also read the units that are marked as noise
    #[cfg_attr(feature = "clap", arg(long))]
    pub all_units: bool,
    /// Spike times are ticks of this clock: 30000 for samples at 30 kHz, 1000 for milliseconds [default: seconds]
    #[cfg_attr(feature = "clap", arg(long, value_name = "HZ", value_parser = parse_clock_rate))]
    pub clock_rate: Option<f64>,
    /// The quantity that the values measure; rates are in Hz [default: from their name or unit, else counts]
    #[cfg_attr(feature = "clap", arg(long, value_name = "QUANTITY"))]
    pub values: Option<Quantity>,
    /// The meaning of a response with no row in a long table [default: missing, unless the table omits its zeros]
    #[cfg_attr(feature = "clap", arg(long, value_name = "MEANING"))]
    pub absent_rows: Option<EmptyResponse>,
    /// The meaning of trailing all-zero trials, and of trials outside the span of a unit's spikes
    /// [default: zero, unless that is improbable]
    #[cfg_attr(feature = "clap", arg(long, value_name = "MEANING"))]
    pub zero_trials: Option<EmptyResponse>,
    /// How to treat labels that differ only in letter case or a final period
    #[cfg_attr(feature = "clap", arg(long, value_name = "ACTION"))]
    pub similar_labels: Option<SimilarLabels>,
    /// A CSV of the neurons' positions: neuron, x, y and optionally z
    #[cfg_attr(feature = "clap", arg(long, value_name = "FILE"))]
    pub positions: Option<PathBuf>,
    /// Assign trials without a stimulus label to the stimulus `NaN` instead of dropping them
    #[cfg_attr(feature = "clap", arg(skip))]
    pub keep_unlabeled: bool,
}

#[cfg(feature = "clap")]
fn parse_range<T: std::str::FromStr + PartialOrd>(text: &str) -> Result<(T, T)> {
    let bounds =
        text.split_once(':').and_then(|(start, end)| start.trim().parse().ok().zip(end.trim().parse().ok()));
    let (start, end) = bounds.context("expected START:END, two numbers separated by a colon")?;
    ensure!(start < end, "START must be less than END");
    Ok((start, end))
}

#[cfg(feature = "clap")]
fn parse_clock_rate(text: &str) -> Result<f64> {
    text.parse()
        .ok()
        .filter(|rate: &f64| rate.is_normal() && *rate > 0.0)
        .context("expected a positive clock rate in Hz")
}

/// Returns whether a flag's only value is `none`.
pub(crate) fn is_none_keyword(values: &[String]) -> bool {
    matches!(values, [value] if value.eq_ignore_ascii_case("none"))
}

/// The flags that apply only to some files. A reader records each flag that it uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flag {
    Axes,
    Variable,
    Labels,
    Bins,
    StimulusColumn,
    TrialColumn,
    NeuronColumn,
    CountColumn,
    KeepColumn,
    IgnoreColumn,
    By,
    Header,
    Window,
    Align,
    Intervals,
    AllUnits,
    ClockRate,
    AbsentRows,
}

impl Display for Flag {
    fn fmt(&self, formatter: &mut Formatter) -> fmt::Result {
        write!(formatter, "--{}", format!("{self:?}").to_kebab_case())
    }
}

impl Flag {
    /// Describes the input that the flag requires, for the error about an inapplicable flag.
    pub(crate) fn describe_requirement(self) -> &'static str {
        match self {
            Self::Axes => "an array, or a table that is `trial,neuron`, `neuron,trial` or `trial,time`",
            Self::Variable => "a file of named arrays",
            Self::Labels => "an array or a wide table",
            Self::Bins => "time bins; specify an array's `time` axis with --axes",
            Self::StimulusColumn => "a column of labels, and no --labels",
            Self::TrialColumn => "a table with trials in its rows",
            Self::NeuronColumn | Self::CountColumn | Self::AbsentRows => "a long table",
            Self::KeepColumn => "a wide table",
            Self::IgnoreColumn | Self::By => "a column with a value for each trial",
            Self::Header => "a text table",
            Self::Window => "spike times, rates, or time bins with times in the file (otherwise use --bins)",
            Self::Align => "spike times or an NWB time series",
            Self::ClockRate => "spike times",
            Self::Intervals | Self::AllUnits => "NWB units or an NWB time series",
        }
    }
}

impl Options {
    /// Returns the flags that the user specified.
    pub(crate) fn list_specified_flags(&self) -> Vec<Flag> {
        let flags = [
            (Flag::Axes, !self.axes.is_empty()),
            (Flag::Variable, !self.variable.is_empty()),
            (Flag::Labels, !self.labels.is_empty()),
            (Flag::Bins, self.bins.is_some()),
            (Flag::StimulusColumn, !self.stimulus_column.is_empty()),
            (Flag::TrialColumn, !self.trial_column.is_empty()),
            (Flag::NeuronColumn, !self.neuron_column.is_empty()),
            (Flag::CountColumn, self.count_column.is_some()),
            (Flag::KeepColumn, !self.keep_column.is_empty()),
            (Flag::IgnoreColumn, !self.ignore_column.is_empty()),
            (Flag::By, self.by.is_some()),
            (Flag::Header, self.header.is_some()),
            (Flag::Window, self.window.is_some()),
            (Flag::Align, self.align.is_some()),
            (Flag::Intervals, self.intervals.is_some()),
            (Flag::AllUnits, self.all_units),
            (Flag::ClockRate, self.clock_rate.is_some()),
            (Flag::AbsentRows, self.absent_rows.is_some()),
        ];
        flags.into_iter().filter_map(|(flag, is_specified)| is_specified.then_some(flag)).collect()
    }

    /// Returns the columns of `--by`, and the value to select if one is specified.
    pub(crate) fn parse_by_flag(&self) -> (Vec<String>, Option<&str>) {
        let mut parts = self.by.iter().flat_map(|by| by.splitn(2, '='));
        let columns = parts.next().into_iter().flat_map(|columns| columns.split(','));
        (columns.map(str::to_owned).collect(), parts.next())
    }

    /// Returns whether the values are `quantity` according to `--values`, or `is_declared` without that flag.
    pub(crate) fn is_quantity(&self, quantity: Quantity, is_declared: bool) -> bool {
        self.values.map_or(is_declared, |specified_quantity| specified_quantity == quantity)
    }

    /// Returns whether `--window` or `--bins` is specified.
    pub(crate) fn has_time_range(&self) -> bool {
        self.window.is_some() || self.bins.is_some()
    }
}

/// Returns whether `--by` or `--ignore-column` contains the dimension or variable `name`.
pub(crate) fn is_by_or_ignored_column(name: &str, options: &Options) -> bool {
    options
        .parse_by_flag()
        .0
        .iter()
        .chain(&options.ignore_column)
        .any(|specified_name| normalize_name(specified_name) == normalize_name(name))
}
