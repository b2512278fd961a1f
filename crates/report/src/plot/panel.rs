//! The data model of a chart: axes, series and points.

use itertools::Itertools;

use crate::escape::escape_controls;
use crate::groups::{ReplicateAxis, Sample, SampleSummary};

/// The maximum total length of the tick labels on a horizontal axis.
pub const MAX_AXIS_CHARACTERS: usize = 36;

/// One chart of a figure.
#[derive(Clone)]
pub struct Panel {
    pub title: String,
    pub x: Axis,
    pub y: Axis,
    pub series: Vec<Series>,
    /// The panel's text in the figure caption.
    pub caption: String,
}

/// An axis's label and scale.
#[derive(Clone)]
pub struct Axis {
    pub name: String,
    pub kind: AxisKind,
}

/// The method that determines an axis's range and ticks.
#[derive(Clone)]
pub enum AxisKind {
    Linear,
    /// Linear, and including 0.
    FromZero,
    /// Linear, with integer ticks.
    Count,
    /// Logarithmic if the values are positive and span orders of magnitude; otherwise linear.
    AutoLog,
    /// Labels at the positions 0, 1, 2 and so on.
    Categories(Vec<String>),
}

/// Points with one style. A series with an empty `name` has no legend entry.
#[derive(Clone)]
pub struct Series {
    pub name: String,
    pub mark: Mark,
    pub color: Color,
    pub points: Vec<Point>,
}

/// How a series is drawn.
#[derive(Clone, Copy, PartialEq)]
pub enum Mark {
    Line,
    Dashed,
    /// Markers without a connecting line.
    Markers,
    /// Many small points. Their values are exported in `arrays/`, not in `figures.csv`.
    Scatter,
    /// Unit squares. Their values are exported in `arrays/`, not in `figures.csv`.
    Heatmap,
    /// A histogram outline, defined by the center of each bin.
    Steps,
    /// A dotted line that is not data, and does not affect the axis ranges.
    ReferenceLine,
}

/// A color, resolved to RGB at rendering.
#[derive(Clone, Copy)]
pub enum Color {
    /// An index, and the number of colors in the set.
    Indexed(usize, usize),
    /// A level on a diverging color map from -1 to 1, where 0 is white.
    Diverging(f64),
    Gray,
}

/// A data point, with the uncertainty of `y`.
#[derive(Clone, Copy)]
pub struct Point {
    pub x: f64,
    pub y: f64,
    /// The sample of which `y` is the mean.
    pub summary: Option<SampleSummary>,
    /// The 95% confidence interval of a value without replicates.
    pub interval: Option<[f64; 2]>,
}

impl Panel {
    /// Creates a panel, omitting empty series.
    pub fn new(title: impl Into<String>, x: Axis, y: Axis, series: impl IntoIterator<Item = Series>) -> Self {
        let series = series.into_iter().filter(|series| !series.points.is_empty()).collect();
        Self { title: title.into(), x, y, series, caption: String::new() }
    }

    /// Sets the caption text.
    pub fn with_caption(self, caption: impl Into<String>) -> Self {
        Self { caption: caption.into(), ..self }
    }

    /// Escapes the control characters in all rendered text.
    pub fn escape_labels(mut self) -> Self {
        let mut labels = vec![&mut self.title];
        for Axis { name, kind } in [&mut self.x, &mut self.y] {
            labels.push(name);
            if let AxisKind::Categories(category_names) = kind {
                labels.extend(category_names);
            }
        }
        labels.extend(self.series.iter_mut().map(|series| &mut series.name));
        labels.into_iter().for_each(|label| *label = escape_controls(label));
        self
    }

    /// Iterates over the points of every series except reference lines.
    pub fn iter_data_points(&self) -> impl Iterator<Item = &Point> {
        self.series
            .iter()
            .filter(|series| series.mark != Mark::ReferenceLine)
            .flat_map(|series| &series.points)
    }
}

impl Axis {
    /// Creates an axis with the label `name`.
    pub fn new(name: impl Into<String>, kind: AxisKind) -> Self {
        Self { name: name.into(), kind }
    }
}

impl Series {
    /// Creates a line through the means of the non-empty `samples`, with error bars.
    pub fn from_samples(
        name: impl Into<String>,
        color: Color,
        samples: impl IntoIterator<Item = (f64, Sample)>,
    ) -> Self {
        let create_point = |(x, sample): (f64, Sample)| {
            sample.summarize().map(|summary| Point {
                x,
                y: summary.estimate.mean,
                summary: Some(summary),
                interval: None,
            })
        };
        Self {
            name: name.into(),
            mark: Mark::Line,
            color,
            points: samples.into_iter().filter_map(create_point).collect(),
        }
    }

    /// Creates a series of the finite `(x, y)` points, without error bars.
    pub fn from_points(
        name: impl Into<String>,
        color: Color,
        mark: Mark,
        points: impl IntoIterator<Item = (f64, f64)>,
    ) -> Self {
        Self::from_intervals(name, color, points.into_iter().map(|(x, y)| (x, y, None))).with_mark(mark)
    }

    /// Creates a line through the finite `(x, y, interval)` points.
    pub fn from_intervals(
        name: impl Into<String>,
        color: Color,
        points: impl IntoIterator<Item = (f64, f64, Option<[f64; 2]>)>,
    ) -> Self {
        let finite_points = points.into_iter().filter(|(x, y, _)| x.is_finite() && y.is_finite());
        let points = finite_points.map(|(x, y, interval)| Point { x, y, summary: None, interval }).collect();
        Self { name: name.into(), mark: Mark::Line, color, points }
    }

    /// Creates a reference line at y = 0.
    pub fn create_zero_line() -> Self {
        Self::from_points("", Color::Gray, Mark::ReferenceLine, [(-1e9, 0.0), (1e9, 0.0)])
    }

    /// Sets how the series is drawn.
    pub fn with_mark(self, mark: Mark) -> Self {
        Self { mark, ..self }
    }
}

impl Point {
    /// Returns the standard error of the mean, or `None` without replicates.
    pub fn compute_standard_error(&self) -> Option<f64> {
        self.summary?.estimate.compute_standard_error()
    }

    /// Returns the endpoints of the error bar: the interval if there is one, else ±1 standard error.
    pub fn compute_error_bar(&self) -> [f64; 2] {
        let standard_error = self.compute_standard_error().unwrap_or(0.0);
        let bounds = self.summary.map(|summary| summary.bounds).unwrap_or_default();
        self.interval.unwrap_or(bounds.truncate([self.y - standard_error, self.y + standard_error], self.y))
    }
}

/// Returns `A` for panel 0, `B` for panel 1, and so on.
pub fn get_panel_letter(panel_index: usize) -> char {
    ('A'..='Z').nth(panel_index).unwrap_or('?')
}

/// Returns the caption sentence that defines the error bars of `panels`.
pub fn describe_error_bars<'a>(panels: impl Iterator<Item = &'a Panel> + Clone) -> String {
    let has_intervals =
        panels.clone().flat_map(Panel::iter_data_points).any(|point| point.interval.is_some());
    let has_samples = panels.clone().flat_map(Panel::iter_data_points).any(|point| point.summary.is_some());
    let summaries = panels.flat_map(Panel::iter_data_points).filter_map(|point| point.summary);
    let sample_sizes: Vec<(ReplicateAxis, usize)> = summaries
        .filter_map(|summary| Some((summary.replicate_axis?, summary.estimate.n)))
        .sorted()
        .dedup()
        .collect();
    let size_descriptions = sample_sizes.chunk_by(|a, b| a.0 == b.0).map(|axis_sample_sizes| {
        let size_range = [axis_sample_sizes[0].1, axis_sample_sizes[axis_sample_sizes.len() - 1].1];
        format!("{} {}", size_range.iter().dedup().format(" to "), axis_sample_sizes[0].0.as_str())
    });
    let description = format!("±1 s.e.m. over {}", size_descriptions.format(" or "));
    match (sample_sizes.is_empty(), has_intervals) {
        (true, false) if has_samples => "No error bars: one network.".into(),
        (true, false) => String::new(),
        (true, true) => "Error bars and bands: 95% intervals.".into(),
        (false, false) => format!("Error bars and bands: {description}."),
        (false, true) => format!("Error bars: 95% intervals in one network; else {description}."),
    }
}
