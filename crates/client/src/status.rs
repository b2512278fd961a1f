//! Queries the status of sweeps and workers.

use mcctl_proto::{Client as Connection, is_rejection};
use mcctl_spec::Status;
use mcctl_store::{IntegrityChecker, JournalIndex};

use crate::client::Client;
use crate::error::Result;
use crate::workers::{WorkerInfo, fetch_workers};

/// The sweeps and workers that a running coordinator reports.
#[derive(Clone, Debug, Default)]
pub struct CoordinatorSnapshot {
    /// In order of submission.
    pub statuses: Vec<Status>,
    pub workers: Vec<WorkerInfo>,
}

enum StatusSource {
    Coordinator(Connection),
    Journal(JournalIndex),
}

impl Client {
    /// Returns the status of a sweep, by id or name. Resumes any paused sweep.
    pub async fn get_status(&self, id_or_name: &str) -> Result<Status> {
        let journal = match self.open_status_source().await? {
            StatusSource::Coordinator(connection) => match connection.get_status(id_or_name).await {
                Ok(status) if status.state.has_ended() && !self.is_remote() => self.read_journal().await?,
                // The sweep is damaged or unknown. If it is unknown, the lookup's error lists the existing names.
                Err(error) if is_rejection(&error) => {
                    return self.find_sweep(&self.read_journal().await?, id_or_name).and(Err(error.into()));
                }
                response => return Ok(response?),
            },
            StatusSource::Journal(journal) => journal,
        };
        let status = journal.get_status(self.find_sweep(&journal, id_or_name)?)?;
        self.emit_warnings(journal.describe_corruption());
        Ok(status)
    }

    /// Returns the status of every sweep, in order of submission. Resumes any paused sweep, and warns of
    /// corruption that no status includes.
    pub async fn list_statuses(&self) -> Result<Vec<Status>> {
        let journal = match self.open_status_source().await? {
            StatusSource::Coordinator(connection) => {
                let (statuses, corruption_messages) = connection.list_statuses().await?;
                if self.is_remote() || statuses.iter().any(|status| !status.state.has_ended()) {
                    self.emit_warnings(corruption_messages);
                    return Ok(statuses);
                }
                // The coordinator responds from memory, which does not reflect later corruption of the journal.
                self.read_journal().await?
            }
            StatusSource::Journal(journal) => journal,
        };
        self.emit_warnings(journal.describe_corruption());
        let integrity_checker = IntegrityChecker::with_listing(&journal);
        Ok(journal.sweeps().iter().flat_map(|sweep| integrity_checker.get_status(sweep)).collect())
    }

    /// Returns the connected workers. Resumes any paused sweep.
    pub async fn list_workers(&self) -> Result<Vec<WorkerInfo>> {
        match self.open_status_source().await? {
            StatusSource::Coordinator(connection) => fetch_workers(&connection).await,
            StatusSource::Journal(_) => Ok(Vec::new()),
        }
    }

    /// Queries the coordinator without starting one. Returns `None` if none is running.
    pub async fn get_coordinator_snapshot(&self) -> Result<Option<CoordinatorSnapshot>> {
        let Some(connection) = self.try_connect().await? else { return Ok(None) };
        let (statuses, _) = connection.list_statuses().await?;
        Ok(Some(CoordinatorSnapshot { statuses, workers: fetch_workers(&connection).await? }))
    }

    /// Connects to the coordinator, and starts one if a sweep is unfinished. Falls back to the journal.
    async fn open_status_source(&self) -> Result<StatusSource> {
        if let Some(connection) = self.try_connect().await? {
            return Ok(StatusSource::Coordinator(connection));
        }
        let journal = self.read_journal().await?;
        if journal.sweeps().iter().all(|sweep| sweep.final_status.is_some()) {
            return Ok(StatusSource::Journal(journal));
        }
        match self.connect_or_start().await {
            Ok(connection) => Ok(StatusSource::Coordinator(connection)),
            Err(error) => {
                self.emit_warnings([format!("showing the stored status: {}", error.format_chain())]);
                Ok(StatusSource::Journal(journal))
            }
        }
    }
}
