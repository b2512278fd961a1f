//! The `export` command.

use std::path::PathBuf;

use mcctl_client::{ArrayFormat, Client, ExportOptions, TrialCondition};

use crate::error::Result;
use crate::output::print_line;

/// Write one model's weights for PyTorch, and optionally its raw trials
#[derive(clap::Args)]
pub struct ExportArgs {
    /// A sweep id, or a name (selects the latest sweep with that name)
    #[arg(value_name = "SWEEP")]
    id_or_name: String,
    /// The output directory
    #[arg(long = "out", value_name = "DIR")]
    output_directory: PathBuf,
    /// A variant's name, or KEY=VALUE once for each grid axis
    #[arg(long = "model", value_name = "WHICH")]
    model_filters: Vec<String>,
    /// The fold index, from 0
    #[arg(long, default_value_t = 0)]
    fold: usize,
    /// A measured epoch [default: the last, or with --trials the last epoch with measured trials]
    #[arg(long)]
    epoch: Option<u32>,
    /// `mat` adds weights.mat, and writes the trials to trials.mat
    #[arg(long, value_enum, default_value_t = FormatArg::Npy)]
    format: FormatArg,
    /// Resample the trials of [variability] on this machine, into layer_N.npy
    #[arg(long = "trials")]
    include_trials: bool,
    /// The dropout rate of the trials [default: the training rate, or else the first in the sweep file]
    #[arg(long, requires = "include_trials")]
    test_dropout: Option<f64>,
    /// The contrast of the trials [default: the first in the sweep file]
    #[arg(long, requires = "include_trials")]
    contrast: Option<f64>,
    /// The input noise of the trials [default: the first in the sweep file]
    #[arg(long, requires = "include_trials")]
    input_noise: Option<f64>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum FormatArg {
    Npy,
    Mat,
}

impl ExportArgs {
    pub async fn run(self, client: &Client) -> Result<()> {
        let Self { model_filters, fold, epoch, test_dropout, contrast, input_noise, .. } = self;
        let format = match self.format {
            FormatArg::Npy => ArrayFormat::Npy,
            FormatArg::Mat => ArrayFormat::Mat,
        };
        let trial_condition =
            self.include_trials.then_some(TrialCondition { test_dropout, contrast, input_noise });
        let options = ExportOptions { model_filters, fold, epoch, format, trial_condition };
        let exported_paths =
            client.open_sweep(&self.id_or_name).await?.export_model(&options, &self.output_directory)?;
        exported_paths.iter().try_for_each(|path| print_line(path.display()))
    }
}
