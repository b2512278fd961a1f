//! Builds the figures of a report.

mod ablations;
mod attention;
mod decoding;
mod extended;
mod figure;
mod figure_set;
mod modes;
mod pairs;
pub mod panels;
pub mod populations;
mod training;
mod trends;
pub mod tuning;
mod variability;

pub use figure::{Figure, Heading, build_figure_table};
pub use figure_set::{FigureSet, get_arrays_path};
