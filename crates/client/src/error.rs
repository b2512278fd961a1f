//! The error types of client operations.

use std::io;
use std::path::PathBuf;

use itertools::Itertools;
use mcctl_results::ResultsError;
use mcctl_spec::{ConfigError, State, Status, VERSION};
use mcctl_store::OutputConflict;
use serde_json::Value;

const MAX_LISTED_CHOICES: usize = 30;

/// The result of a client operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The failure of a client operation. `Display` omits the causes; [`Error::format_chain`] includes them.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The home directory cannot be opened as a store.
    #[error(transparent)]
    InvalidHome(anyhow::Error),
    #[error("{cause:#}; set MCCTL_TICKET to a ticket file, or unset it")]
    InvalidTicket { cause: anyhow::Error },
    #[error("cannot read {}: no such file; `mcctl init` creates one", path.display())]
    SweepFileNotFound { path: PathBuf },
    #[error("cannot read {}: the file is not UTF-8 text; save it as UTF-8", path.display())]
    SweepFileNotUtf8 { path: PathBuf },
    #[error("cannot read {}", path.display())]
    SweepFileUnreadable { path: PathBuf, source: io::Error },
    /// A key of the sweep file, or an input that it names, is invalid.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// No worker script or manifest can be built from the `[cluster]` table.
    #[error(transparent)]
    InvalidCluster(anyhow::Error),
    /// A stored sweep cannot be retried here with the default `cluster.kind`.
    #[error(
        "`cluster.kind` must be set {reason}\n  fix: in the sweep file, {fix}, and submit that file; stored \
         results are reused"
    )]
    ClusterKindRequired { reason: &'static str, fix: &'static str },
    #[error(
        "{cause:#}\n  fix: retry, or download {file_name} on another machine and set `data.source` to its path"
    )]
    Download { file_name: String, cause: anyhow::Error },
    #[error("no sweep in {} has the id or name {id_or_name:?}; {}", home.display(), format_recent_names(recent_names))]
    UnknownSweep { home: PathBuf, id_or_name: String, recent_names: Vec<String> },
    #[error("log {name:?} not found in {}", directory.display())]
    UnknownLog { name: String, directory: PathBuf },
    #[error(transparent)]
    Selection(#[from] SelectionError),
    #[error("this model diverged in epoch {epoch}")]
    ModelDiverged { epoch: u32 },
    #[error("this model has not been trained past epoch {trained_epoch}")]
    ModelNotTrained { trained_epoch: u32 },
    #[error("{} is missing or corrupt; submit the sweep again", path.display())]
    MissingBlob { path: PathBuf },
    #[error(transparent)]
    Results(#[from] ResultsError),
    /// A sweep ended in a state other than [`State::Finished`].
    #[error("{}", describe_unfinished_sweep(.0))]
    SweepUnfinished(Box<Status>),
    #[error(
        "the running coordinator is version {coordinator_version}, but this client is version {VERSION}; run \
         `mcctl shutdown` first, which preserves all results"
    )]
    VersionMismatch { coordinator_version: String },
    #[error("MCCTL_TICKET is set; is the port still forwarded?")]
    RemoteUnreachable { source: anyhow::Error },
    #[error("a coordinator is running, but did not respond within {timeout_seconds} s; see `mcctl doctor`")]
    CoordinatorUnresponsive { timeout_seconds: u64 },
    #[error("the coordinator was shut down; `mcctl wait {sweep_id}` resumes the sweep")]
    CoordinatorShutDown { sweep_id: String },
    #[error("the coordinator did not stop within {timeout_seconds} s; see `mcctl logs`")]
    ShutdownTimeout { timeout_seconds: u64 },
    #[error("cannot write to {}", home.display())]
    StoreWrite { home: PathBuf, source: anyhow::Error },
    /// An output path cannot be written, or an array exceeds the size limit of the output format.
    #[error(transparent)]
    InvalidOutput(anyhow::Error),
    #[error("{} exists and is not a pack; specify another file", path.display())]
    OutputNotPack { path: PathBuf },
    #[error("cannot unpack {}", path.display())]
    InvalidPack { path: PathBuf, source: anyhow::Error },
    #[error("cannot export the trials to {}", output_directory.display())]
    TrialExport { output_directory: PathBuf, source: Box<Error> },
    /// A failure of the store, the coordinator, a worker process or the operating system.
    #[error(transparent)]
    Other(#[from] anyhow::Error),
}

/// The options select a model, fold, epoch or condition that the sweep does not have.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum SelectionError {
    #[error("--model matches none of the sweep's models:{}", format_choices(model_names))]
    NoModel { model_names: Vec<String> },
    #[error(
        "select exactly one model with --model, once for each part of its name:{}",
        format_choices(model_names)
    )]
    ModelNotUnique { model_names: Vec<String> },
    #[error("--fold {fold} is out of range: expected 0 to {}", fold_count - 1)]
    FoldOutOfRange { fold: usize, fold_count: usize },
    #[error("this variant skips fold {fold}")]
    FoldSkipped { fold: usize },
    #[error(
        "no weights for epoch {epoch}: weights are kept only at the measured epochs and the last: {retained_epochs:?}"
    )]
    EpochNotRetained { epoch: u32, retained_epochs: Vec<u32> },
    #[error("this model has no [variability] in fold {fold}, so there are no trials to export")]
    NoTrials { fold: usize },
    #[error(
        "the sweep did not measure that condition; the measured conditions are:{}",
        format_choices(conditions)
    )]
    ConditionNotMeasured { conditions: Vec<Value> },
}

impl Error {
    /// Returns whether the caller's input is the cause, as opposed to a failure while running valid input.
    pub fn is_invalid_input(&self) -> bool {
        match self {
            Self::InvalidHome(_)
            | Self::InvalidTicket { .. }
            | Self::SweepFileNotFound { .. }
            | Self::SweepFileNotUtf8 { .. }
            | Self::SweepFileUnreadable { .. }
            | Self::Config(_)
            | Self::InvalidCluster(_)
            | Self::ClusterKindRequired { .. }
            | Self::UnknownSweep { .. }
            | Self::UnknownLog { .. }
            | Self::Selection(_)
            | Self::InvalidOutput(_)
            | Self::OutputNotPack { .. }
            | Self::InvalidPack { .. } => true,
            Self::Download { .. }
            | Self::ModelDiverged { .. }
            | Self::ModelNotTrained { .. }
            | Self::MissingBlob { .. }
            | Self::Results(_)
            | Self::SweepUnfinished(_)
            | Self::VersionMismatch { .. }
            | Self::RemoteUnreachable { .. }
            | Self::CoordinatorUnresponsive { .. }
            | Self::CoordinatorShutDown { .. }
            | Self::ShutdownTimeout { .. } => false,
            Self::TrialExport { source, .. } => source.is_invalid_input(),
            Self::StoreWrite { source, .. } | Self::Other(source) => source.is::<OutputConflict>(),
        }
    }

    /// Formats the error followed by each of its causes.
    pub fn format_chain(&self) -> String {
        anyhow::Chain::new(self).join(": ")
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Other(error.into())
    }
}

fn format_recent_names(sweep_names: &[String]) -> String {
    match sweep_names {
        [] => "the home has no sweeps".into(),
        _ => format!("the most recent are {:?}", sweep_names.iter().format(", ")),
    }
}

fn format_choices(choices: &[impl std::fmt::Display]) -> String {
    choices.iter().take(MAX_LISTED_CHOICES).map(|choice| format!("\n  {choice}")).join("")
}

fn describe_unfinished_sweep(status: &Status) -> String {
    let Status { id, name, task_count, completed_task_count: completed_count, .. } = status;
    let progress_text = format!("{completed_count} of {task_count} tasks completed");
    match status.state {
        State::Damaged => {
            format!("{name} is damaged; `mcctl status {id}` lists the lost data and how to repair it")
        }
        State::Cancelled => {
            format!("{name} was cancelled with {progress_text}; `mcctl retry {id}` resumes it")
        }
        _ => format!("{name} failed with {progress_text}; see `mcctl logs {id}`, then `mcctl retry {id}`"),
    }
}
