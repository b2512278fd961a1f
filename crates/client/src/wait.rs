//! Polls a sweep until it ends.

use std::time::{Duration, Instant};

use mcctl_proto::{Client as Connection, is_rejection};
use mcctl_spec::{State, Status};
use mcctl_store::Generation;

use crate::client::Client;
use crate::error::{Error, Result};

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(20);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(250);
const POLL_BACKOFF_FACTOR: f64 = 1.05;
const REMOTE_RECONNECT_TIMEOUT: Duration = Duration::from_secs(60);
const COORDINATOR_EXIT_TIMEOUT: Duration = Duration::from_secs(10);

impl Client {
    /// Polls the sweep of `status` until it ends, and returns its final status. Restarts a crashed coordinator.
    ///
    /// `on_status` receives every status, including the initial and the final one. Dropping the future does not
    /// cancel the sweep.
    pub async fn wait_for_sweep(
        &self,
        mut status: Status,
        mut on_status: impl FnMut(&Status),
    ) -> Result<Status> {
        let (mut poll_interval, mut cached_connection) = (MIN_POLL_INTERVAL, None);
        loop {
            on_status(&status);
            if status.state.has_ended() {
                return Ok(status);
            }
            tokio::time::sleep(poll_interval).await;
            poll_interval = MAX_POLL_INTERVAL.min(poll_interval.mul_f64(POLL_BACKOFF_FACTOR));
            let connection = self.reuse_or_reconnect(cached_connection.take(), &status.id).await?;
            match connection.get_status(&status.id).await {
                Ok(new_status) => (status, cached_connection) = (new_status, Some(connection)),
                Err(error) if is_rejection(&error) => return Err(error.into()),
                Err(_) => {}
            }
        }
    }

    /// Returns `cached_connection`, or else reconnects. Restarts the coordinator after a crash, but not after a
    /// requested shutdown.
    pub(crate) async fn reuse_or_reconnect(
        &self,
        cached_connection: Option<Connection>,
        sweep_id: &str,
    ) -> Result<Connection> {
        if let Some(connection) = cached_connection {
            return Ok(connection);
        }
        let start_time = Instant::now();
        loop {
            match self.try_connect().await {
                Ok(Some(connection)) => return Ok(connection),
                Err(error) if start_time.elapsed() > REMOTE_RECONNECT_TIMEOUT => return Err(error),
                // A coordinator that is still exiting has not yet recorded whether the shutdown was requested.
                Ok(None)
                    if !Generation::find_latest(self.store())?
                        .is_some_and(|generation| generation.is_alive())
                        || start_time.elapsed() > COORDINATOR_EXIT_TIMEOUT =>
                {
                    break;
                }
                _ => tokio::time::sleep(MAX_POLL_INTERVAL).await,
            }
        }
        if Generation::find_latest(self.store())?.is_some_and(|generation| generation.is_released()) {
            return Err(Error::CoordinatorShutDown { sweep_id: sweep_id.into() });
        }
        self.connect_or_start().await
    }
}

/// Returns [`Error::SweepUnfinished`] unless every task of the sweep finished.
pub fn check_finished(status: &Status) -> Result<()> {
    match status.state {
        State::Finished => Ok(()),
        _ => Err(Error::SweepUnfinished(Box::new(status.clone()))),
    }
}
