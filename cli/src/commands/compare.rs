//! The `compare` command.

use std::path::PathBuf;

use mcctl_analysis::{CompareOptions, StimulusOrder, compare_recording, load_recording};
use mcctl_client::Client;

use crate::error::Result;
use crate::output::{print_json, print_line, print_report_location};
use crate::preprocess_args::PreprocessArgs;
use crate::progress::create_sampling_handler;

/// Rank a sweep's layers, epochs and grid points by their similarity to a recording
#[derive(clap::Args)]
pub struct CompareArgs {
    /// A sweep id, or a name (selects the latest sweep with that name)
    #[arg(value_name = "SWEEP")]
    id_or_name: String,
    /// Spike counts, in any format that `analyze` reads
    #[arg(value_name = "FILE")]
    recording_path: PathBuf,
    /// The report's output directory
    #[arg(long = "out", value_name = "DIR", default_value = "comparison")]
    output_directory: PathBuf,
    /// Print summary.json instead of the text summary
    #[arg(long)]
    json: bool,
    /// Convert each layer's responses to Poisson spike counts, at the recording's mean count
    #[arg(long)]
    poisson: bool,
    /// Assume that the recording has the same stimuli as the sweep, in the same order
    #[arg(long)]
    same_stimuli: bool,
    /// With --same-stimuli, if the sweep's file names sort in two ways: the order of the recording's stimuli
    #[arg(long, value_name = "ORDER", requires = "same_stimuli")]
    stimulus_order: Option<StimulusOrderArg>,
    /// Select only a variant, or the grid points with KEY=VALUE
    #[arg(long = "model", value_name = "WHICH")]
    model_filters: Vec<String>,
    /// Select only these folds
    #[arg(long = "fold", value_name = "FOLDS", value_delimiter = ',')]
    folds: Vec<usize>,
    /// Select only these epochs
    #[arg(long = "epoch", value_name = "EPOCHS", value_delimiter = ',')]
    epochs: Vec<u32>,
    #[command(flatten)]
    preprocess: PreprocessArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum StimulusOrderArg {
    /// Numeric order of the file names: 1, 2, 10
    Numeric,
    /// Lexicographic order, as in stimuli.csv and `export --trials`: 1, 10, 2
    Stored,
}

impl CompareArgs {
    pub async fn run(self, client: &Client) -> Result<()> {
        let options = CompareOptions {
            model_filters: self.model_filters,
            folds: self.folds,
            epochs: self.epochs,
            has_poisson_noise: self.poisson,
            has_same_stimuli: self.same_stimuli,
            stimulus_order: self.stimulus_order.map(|order| match order {
                StimulusOrderArg::Numeric => StimulusOrder::Numeric,
                StimulusOrderArg::Stored => StimulusOrder::Stored,
            }),
            seed: self.preprocess.seed,
        };
        let sweep = client.open_intact_sweep(&self.id_or_name).await?;
        let recording = load_recording(&self.recording_path, &self.preprocess.into())?;
        let comparison = compare_recording(
            &sweep,
            &recording,
            &options,
            Some(&self.output_directory),
            create_sampling_handler(),
        )?;
        if self.json {
            print_json(&comparison.build_summary())?;
        } else {
            print_line(comparison.format_terminal_summary())?;
        }
        print_report_location(&self.output_directory);
        Ok(())
    }
}
