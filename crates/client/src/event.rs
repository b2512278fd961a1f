//! Notifications that a client emits while an operation runs.

use std::path::PathBuf;

/// A notification passed to the handler of [`crate::Client::with_event_handler`].
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// A problem that does not stop the operation.
    Warning(String),
    /// A note on how the data set at `path` was read.
    DatasetNote { path: PathBuf, message: String },
    /// The download of the data set `name` has started.
    DownloadStarted { name: &'static str, url: String, total_bytes: u64 },
    /// The number of bytes downloaded so far.
    DownloadProgress { downloaded_bytes: u64 },
    /// The download has ended, successfully or not.
    DownloadEnded,
}
