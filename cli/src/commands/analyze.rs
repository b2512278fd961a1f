//! The `analyze` command.

use std::path::PathBuf;

use mcctl_analysis::{AnalyzeOptions, analyze_files};
use mcctl_report::recordings::{build_summary, format_terminal_summary};
use mcctl_stats::factor::MIN_FACTOR_NEURONS;

use crate::error::Result;
use crate::output::{print_json, print_line, print_report_location};
use crate::preprocess_args::PreprocessArgs;

/// Compute the same statistics for recorded neurons
#[derive(clap::Args)]
pub struct AnalyzeArgs {
    /// Spike counts, as .npy, .npz, .mat, .h5, .nc, .csv, .tsv, .parquet or .nwb. Each file is a separate recording
    #[arg(required = true, value_name = "FILE")]
    recording_paths: Vec<PathBuf>,
    /// Write a report to this directory
    #[arg(long = "out", value_name = "DIR")]
    output_directory: Option<PathBuf>,
    /// Print summary.json instead of the text summary
    #[arg(long)]
    json: bool,
    /// Compute only Fano factors, correlations and the top mode: no intervals, dimensionality, information or geometry
    #[arg(long)]
    basic: bool,
    /// Sample this many neurons for the top mode's factor fits [default: all]
    #[arg(long = "factor-neurons", value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(MIN_FACTOR_NEURONS as i64..))]
    factor_neuron_count: Option<u32>,
    /// The stimulus column for Fisher information [default: the first numeric column that is not an id]
    #[arg(long, value_name = "COLUMN", conflicts_with_all = ["basic", "step_size"])]
    parameter: Option<String>,
    /// For Fisher information with stimuli labeled only by index: the step size between consecutive stimuli
    #[arg(long = "step", value_name = "SIZE", conflicts_with = "basic")]
    step_size: Option<f64>,
    #[command(flatten)]
    preprocess: PreprocessArgs,
}

impl AnalyzeArgs {
    pub fn run(self) -> Result<()> {
        let options = AnalyzeOptions {
            is_basic: self.basic,
            factor_neuron_count: self.factor_neuron_count.map(|count| count as usize),
            parameter: self.parameter,
            step_size: self.step_size,
            seed: self.preprocess.seed,
        };
        let output_directory = self.output_directory.as_deref();
        let recordings =
            analyze_files(&self.recording_paths, &self.preprocess.into(), &options, output_directory)?;
        if self.json {
            print_json(&build_summary(&recordings))?;
        } else {
            print_line(format_terminal_summary(&recordings))?;
        }
        output_directory.into_iter().for_each(print_report_location);
        Ok(())
    }
}
