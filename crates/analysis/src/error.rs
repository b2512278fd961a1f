//! The error types of analyses and comparisons.

use itertools::Itertools;
use mcctl_spec::memory::format_insufficient_memory;
use mcctl_store::OutputConflict;

const MAX_LISTED_LABELS: usize = 30;
const MEMORY_ADVICE: &str = "run it with more memory, such as in a Slurm job with a larger --mem";

/// The result of an analysis or a comparison.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The failure of an analysis or a comparison. `Display` omits the causes, which `source` returns.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file cannot be read as a recording with the read options.
    #[error(transparent)]
    Read(anyhow::Error),
    #[error("cannot use {name}")]
    InvalidRecording { name: String, source: RecordingError },
    /// The statistics do not fit in memory. `suggested_flags`, if set, would reduce them to within the limit.
    #[error(
        "cannot analyze {name}: the analysis {shortage}; {MEMORY_ADVICE}{}",
        suggested_flags.iter().map(|flags| format!(", or pass {flags}")).join("")
    )]
    InsufficientMemory { name: String, shortage: MemoryShortage, suggested_flags: Option<String> },
    #[error(transparent)]
    Compare(#[from] CompareError),
    /// The report cannot be written to the output directory.
    #[error(transparent)]
    InvalidOutput(anyhow::Error),
    #[error(transparent)]
    Client(#[from] mcctl_client::Error),
    /// A failure of the report writer or the operating system.
    #[error(transparent)]
    Other(#[from] anyhow::Error),
}

/// A recording cannot be used with the requested options.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum RecordingError {
    #[error("some responses exceed {limit:e} in magnitude; use NaN for a missing value")]
    ResponseTooLarge { limit: f64 },
    #[error("--blank: no stimulus is labeled {label:?}; the labels are: {}", labels.iter().take(MAX_LISTED_LABELS).join(", "))]
    UnknownBlank { label: String, labels: Vec<String> },
    #[error("the blank {label:?} is the only stimulus; omit --blank")]
    OnlyBlank { label: String },
    #[error("--min-rate requires counts or rates, but some responses are negative")]
    NegativeResponses,
    #[error("--min-rate {min_rate} leaves no neuron: the highest mean count per trial is {max_rate:.3}")]
    NoNeuronAboveMinRate { min_rate: f64, max_rate: f64 },
    #[error("--detrend={degree} is out of range: expected 1 to {max_degree}")]
    InvalidDetrendDegree { degree: u8, max_degree: u8 },
    #[error(
        "--detrend on {trial_count} trials {shortage}; request more memory, or \
         reduce the degree, as in `--detrend=1`"
    )]
    InsufficientDetrendMemory { trial_count: usize, shortage: MemoryShortage },
    /// `notes` describes how the file was read.
    #[error(
        "no stimulus has more than one trial, so there is no trial-to-trial variability. {} Check --axes or \
         --stimulus-column",
        notes.join(" ")
    )]
    NoRepeatedTrials { notes: Vec<String> },
    #[error("--factor-neurons {neuron_count} is too small: expected at least {min_count}")]
    TooFewFactorNeurons { neuron_count: usize, min_count: usize },
    #[error("--step requires a positive step size from 1e-30 to 1e30, but is {step_size:?}")]
    InvalidStepSize { step_size: f64 },
    #[error(
        "--step requires consecutively numbered stimuli; otherwise label them with the parameter's values"
    )]
    StimuliNotConsecutive,
    #[error(
        "--parameter must name a numeric column of the stimulus labels, but is {parameter:?}; the columns are {}; see \
         --stimulus-column",
        columns.join(", ")
    )]
    UnknownParameter { parameter: String, columns: Vec<String> },
}

/// A recording cannot be compared with a sweep with the requested options.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum CompareError {
    #[error("--poisson requires spike counts, and {recording_name} has none")]
    NoSpikeCounts { recording_name: String },
    #[error("a comparison requires two neurons with nonzero variance, in {recording_name} and in each layer")]
    TooFewNeurons { recording_name: String },
    #[error(
        "nothing to compare: the sweep has no [variability] or [population] in the selected folds and epochs; omit \
         --fold and --epoch to select all"
    )]
    NoMeasurements,
    #[error("no network has been trained to a measured epoch yet, or all diverged; see `mcctl status`")]
    NoCheckpoints,
    #[error(
        "--same-stimuli: the sweep has {sweep_stimulus_count} stimuli, but the recording has \
         {recording_stimulus_count}"
    )]
    StimulusCountMismatch { sweep_stimulus_count: usize, recording_stimulus_count: usize },
    #[error(
        "--same-stimuli: the recording's labels could be the stimuli's indices, or their `{parameter}`; add \
         --stimulus-order stored for indices, or name the labels' column `{parameter}`"
    )]
    AmbiguousLabels { parameter: String },
    /// Each list has a few stimulus names, starting just before the two orders differ.
    #[error(
        "--same-stimuli: the sweep's stimuli sort in two ways, and the recording does not name them; add \
         --stimulus-order numeric if its order is {}, or --stimulus-order stored if it is {}, as in `export --trials`",
        numeric_names.join(", "),
        stored_names.join(", ")
    )]
    AmbiguousOrder { numeric_names: Vec<String>, stored_names: Vec<String> },
    #[error(
        "sampling every layer with the recording's trial count {0}; {MEMORY_ADVICE}, or use fewer trials"
    )]
    InsufficientMemory(MemoryShortage),
}

/// A memory requirement that exceeds the limit of this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", format_insufficient_memory(*required_bytes, *limit_bytes))]
pub struct MemoryShortage {
    pub required_bytes: usize,
    pub limit_bytes: usize,
}

impl Error {
    /// Returns whether the caller's input is the cause, as opposed to a failure while running valid input.
    pub fn is_invalid_input(&self) -> bool {
        match self {
            Self::Read(_)
            | Self::InvalidRecording { .. }
            | Self::InsufficientMemory { .. }
            | Self::Compare(_)
            | Self::InvalidOutput(_) => true,
            Self::Client(error) => error.is_invalid_input(),
            Self::Other(error) => error.is::<OutputConflict>(),
        }
    }
}
