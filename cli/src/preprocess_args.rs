//! The arguments that `analyze` and `compare` share.

use mcctl_analysis::{Detrend, PreprocessOptions};

#[derive(clap::Args)]
pub struct PreprocessArgs {
    /// The stimulus label of spontaneous activity; an array's stimuli are indexed from 0; NaN selects unlabeled trials
    #[arg(long = "blank", value_name = "LABEL", allow_hyphen_values = true)]
    blank_label: Option<String>,
    /// Exclude neurons whose mean count per trial is below COUNT
    #[arg(long, value_name = "COUNT")]
    min_rate: Option<f64>,
    /// Remove slow drift: a polynomial in time, for each neuron [default degree: one per 40 trials, from 1 to 10]
    #[arg(long, value_name = "DEGREE", require_equals = true)]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=i64::from(Detrend::MAX_DEGREE)))]
    detrend: Option<Option<u8>>,
    /// The seed of all random sampling
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
    #[command(flatten, next_help_heading = "Input file options")]
    read_options: mcctl_recordings::Options,
}

impl From<PreprocessArgs> for PreprocessOptions {
    fn from(args: PreprocessArgs) -> Self {
        Self {
            read_options: args.read_options,
            blank_label: args.blank_label,
            min_rate: args.min_rate,
            detrend: args.detrend.map(|degree| degree.map_or(Detrend::Auto, Detrend::Degree)),
        }
    }
}
