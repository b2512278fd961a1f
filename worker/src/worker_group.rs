//! Runs the workers of one process: one per GPU of its allocation.

use std::cell::Cell;
use std::time::Duration;

use anyhow::Result;
use futures::FutureExt;
use futures::future::try_join_all;

use crate::connection::Connection;
use crate::leases::Worker;

const REJOIN_POLL_INTERVAL: Duration = Duration::from_millis(500);

/// Runs `workers` until the coordinator has shut all of them down. The allocation is held while any worker
/// is busy, so workers that were shut down rejoin during that time.
pub async fn run_workers(
    workers: &[Worker],
    connection: Connection,
    drain_signal: impl Future<Output = ()>,
) -> Result<()> {
    let (drain_signal, active_worker_count) = (drain_signal.shared(), Cell::new(workers.len()));
    let run_worker = async |worker: &Worker| {
        loop {
            worker.serve(connection.clone(), drain_signal.clone()).await?;
            active_worker_count.set(active_worker_count.get() - 1);
            let mut has_slept = false;
            while !(has_slept
                && active_worker_count.get() > 0
                && workers.iter().any(|sibling| sibling.runner.is_busy()))
            {
                if active_worker_count.get() == 0 || drain_signal.peek().is_some() {
                    return anyhow::Ok(());
                }
                tokio::time::sleep(REJOIN_POLL_INTERVAL).await;
                has_slept = true;
            }
            active_worker_count.set(active_worker_count.get() + 1);
        }
    };
    try_join_all(workers.iter().map(run_worker)).await.map(drop)
}
