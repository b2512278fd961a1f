//! Renders reports: figures, HTML pages, the scorecard and terminal summaries.
//!
//! [`write_report`] takes a sweep's results from `mcctl-results`. `groups` partitions them by network configuration for
//! `scorecard` and `figures`, `plot` renders the figures as SVG, and `page` embeds them in HTML. [`recordings`] and
//! [`comparison`] write the reports of `mcctl analyze` and `mcctl compare`.

pub mod comparison;
mod escape;
mod figures;
mod file;
mod folds;
mod formatting;
mod groups;
mod methods;
mod npz;
mod output_directory;
mod page;
mod plot;
pub mod recordings;
mod scorecard;
mod status;
mod summary;
mod sweep_report;
mod terminal;

pub use escape::{escape_controls, escape_controls_in_lines};
pub use formatting::{format_count, format_table};
pub use output_directory::check_output_directory;
pub use sweep_report::write_report;
pub use terminal::format_terminal_summary;
