//! Cancels and retries sweeps, and shuts down the coordinator.

use std::time::{Duration, Instant};

use mcctl_spec::{Status, SweepFile};
use mcctl_store::Generation;

use crate::client::{Client, JournalWriter};
use crate::cluster_check::{KindRequirement, find_kind_requirement};
use crate::error::{Error, Result};

const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(60);
const SHUTDOWN_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The result of [`Client::shut_down_coordinator`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShutdownOutcome {
    NotRunning,
    Stopped,
}

impl Client {
    /// Cancels a sweep and keeps its results. A sweep that has already ended is unchanged.
    pub async fn cancel_sweep(&self, id_or_name: &str) -> Result<Status> {
        // Only a new coordinator can stop the workers and jobs of a crashed one. On a full disk none can start, and
        // the workers time out instead.
        let may_have_workers = self.has_unreleased_generation()?;
        let connection = match self.try_connect().await? {
            None if may_have_workers && self.store().probe_free_space().is_ok() => {
                self.connect_or_start().await.ok()
            }
            connection => connection,
        };
        match connection {
            Some(connection) => Ok(connection.cancel_sweep(&self.get_status(id_or_name).await?.id).await?),
            None => self.cancel_stored_sweep(id_or_name).await,
        }
    }

    /// Schedules the tasks of a failed, cancelled or damaged sweep that have no result.
    pub async fn retry_sweep(&self, id_or_name: &str) -> Result<Status> {
        let mut journal = self.read_journal().await?;
        journal.recover_sweeps()?;
        let submission = &self.find_sweep(&journal, id_or_name)?.submission;
        // An unpacked sweep has no `cluster.kind`, and was never validated by `prepare_sweep`. An unreadable plan is
        // not an error here: the coordinator recovers it or reports it.
        if let Ok(plan) = self.store().read_plan(submission.plan_digest)
            && let Ok(sweep_file) = SweepFile::parse(plan.name.as_ref(), &plan.source_text)
            && let Some(KindRequirement { reason, fix }) = find_kind_requirement(self, &sweep_file).await
        {
            return Err(Error::ClusterKindRequired { reason, fix });
        }
        self.retry_validated_sweep(&submission.id).await
    }

    /// Like [`Self::retry_sweep`], for a sweep that [`Self::prepare_sweep`] has validated on this machine.
    pub async fn retry_validated_sweep(&self, sweep_id: &str) -> Result<Status> {
        Ok(self.connect_same_version().await?.retry_sweep(sweep_id).await?)
    }

    /// Stops the coordinator, NATS and the workers. Unfinished sweeps resume when a coordinator next starts.
    pub async fn shut_down_coordinator(&self) -> Result<ShutdownOutcome> {
        // After a crash, a new coordinator is started in order to stop the remaining workers and jobs.
        if !self.has_unreleased_generation()? && !self.is_remote() {
            return Ok(ShutdownOutcome::NotRunning);
        }
        let connection = self.connect_or_start().await?;
        let generation = Generation::find_latest(self.store())?;
        connection.shutdown().await?;
        let start_time = Instant::now();
        while generation.as_ref().is_some_and(Generation::is_alive) {
            if start_time.elapsed() >= SHUTDOWN_TIMEOUT {
                return Err(Error::ShutdownTimeout { timeout_seconds: SHUTDOWN_TIMEOUT.as_secs() });
            }
            tokio::time::sleep(SHUTDOWN_POLL_INTERVAL).await;
        }
        Ok(ShutdownOutcome::Stopped)
    }

    /// Returns whether the latest coordinator is running or has crashed.
    fn has_unreleased_generation(&self) -> Result<bool> {
        Ok(Generation::find_latest(self.store())?.is_some_and(|generation| !generation.is_released()))
    }

    async fn cancel_stored_sweep(&self, id_or_name: &str) -> Result<Status> {
        let journal = self.read_journal().await?;
        let status = journal.get_status(self.find_sweep(&journal, id_or_name)?)?;
        if status.state.has_ended() {
            return Ok(status);
        }
        Ok(match self.open_journal_writer().await? {
            JournalWriter::Coordinator(connection) => connection.cancel_sweep(&status.id).await?,
            JournalWriter::Offline(mut writer) => writer.cancel_sweep(&status.id)?,
        })
    }
}
