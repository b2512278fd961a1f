//! Validates and submits sweeps.

use mcctl_proto::wire::stored_file::Directory;
use mcctl_spec::settings::DataSource;
use mcctl_spec::{Status, SweepFile, codec};

use crate::client::Client;
use crate::cluster_check::check_cluster;
use crate::error::Result;
use crate::inputs::{DownloadPolicy, PreparedSweep, load_inputs};

impl Client {
    /// Validates `sweep_file` against the cluster, loads its inputs and plans its tasks. Downloads CIFAR-10 if
    /// the file needs it. No task is started.
    pub async fn prepare_sweep(&self, sweep_file: &SweepFile) -> Result<PreparedSweep> {
        check_cluster(self, sweep_file).await?;
        if matches!(sweep_file.settings().data.source, DataSource::Sweep(_)) {
            self.sync_mirror(Directory::Journal).await?;
        }
        load_inputs(self, sweep_file, DownloadPolicy::Allow)
    }

    /// Starts a sweep. Returns once its inputs and plan are durable.
    pub async fn submit_sweep(&self, sweep: PreparedSweep) -> Result<Status> {
        let connection = self.connect_same_version().await?;
        for blob in sweep.blobs.into_values() {
            connection.put_blob(blob).await?;
        }
        let plan_digest = connection.put_blob(codec::encode(&sweep.plan).into()).await?;
        Ok(connection.submit_sweep(plan_digest).await?)
    }
}
