//! A refreshable view of a running sweep, for dashboards.

use mcctl_proto::Client as Connection;
use mcctl_proto::wire::stored_file::Directory;
use mcctl_spec::{Digest, Model, Plan, Status};
use mcctl_store::JournalIndex;

use crate::client::Client;
use crate::error::Result;
use crate::model_progress::ModelProgress;
use crate::workers::{WorkerInfo, fetch_workers};

/// The state of one sweep as of the last call of [`Self::refresh`].
pub struct SweepWatcher<'a> {
    pub status: Status,
    pub plan: Plan,
    /// Empty until the first refresh.
    pub workers: Vec<WorkerInfo>,
    client: &'a Client,
    journal: JournalIndex,
    /// `None` before the first refresh, and after a failed request.
    connection: Option<Connection>,
}

impl Client {
    /// Creates a watcher for the sweep of `status`.
    pub async fn watch_sweep(&self, status: Status) -> Result<SweepWatcher<'_>> {
        let journal = self.read_journal().await?;
        let plan = self.store().read_plan(self.find_sweep(&journal, &status.id)?.submission.plan_digest)?;
        Ok(SweepWatcher { status, plan, workers: Vec::new(), client: self, journal, connection: None })
    }
}

impl SweepWatcher<'_> {
    /// Fetches the current status, workers and results. May be called again after an error.
    pub async fn refresh(&mut self) -> Result<()> {
        let connection = self.client.reuse_or_reconnect(self.connection.take(), &self.status.id).await?;
        (self.status, self.workers) =
            (connection.get_status(&self.status.id).await?, fetch_workers(&connection).await?);
        self.client
            .sync_mirror_with_connection(self.connection.insert(connection), Directory::Journal)
            .await?;
        let previous_digest = self.get_plan_digest();
        self.journal.refresh()?;
        if let Some(digest) = self.get_plan_digest().filter(|&digest| Some(digest) != previous_digest) {
            self.plan = self.client.store().read_plan(digest)?;
        }
        Ok(())
    }

    /// Returns the progress of `model`, which must be one of the models in [`Self::plan`].
    pub fn get_model_progress(&self, model: Model) -> ModelProgress<'_> {
        ModelProgress::new(&self.journal, &self.plan, model)
    }

    fn get_plan_digest(&self) -> Option<Digest> {
        self.journal.find_sweep(&self.status.id).map(|sweep| sweep.submission.plan_digest)
    }
}
