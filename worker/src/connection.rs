//! Connects to the coordinator, retrying with exponential backoff.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mcctl_proto::{Client, Ticket};

const INITIAL_BACKOFF: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(1);

/// Opens connections to the coordinator whose address is in a ticket file.
#[derive(Clone)]
pub struct Connector {
    /// Reread on every attempt, because a restarted coordinator listens on a new port.
    pub ticket_path: PathBuf,
    /// The total timeout for all attempts. The worker retains its allocation during this time.
    pub timeout: Duration,
}

/// An open connection to the coordinator.
#[derive(Clone)]
pub struct Connection {
    pub ticket: Ticket,
    pub client: Client,
    /// 0 until a pull response has reported the port.
    pub nats_port: u16,
}

impl Connector {
    /// Retries until the connection succeeds, the timeout expires, the coordinator rejects the secret, or the
    /// ticket's directory is deleted.
    pub async fn connect(&self) -> Result<Connection> {
        let (start_time, mut backoff) = (Instant::now(), INITIAL_BACKOFF);
        loop {
            let error = match self.try_connect().await {
                Ok(connection) => return Ok(connection),
                Err(error) => error,
            };
            ensure!(
                !mcctl_proto::is_rejection(&error),
                "the coordinator rejects the secret in {}",
                self.ticket_path.display()
            );
            let ticket_directory =
                self.ticket_path.parent().filter(|ticket_directory| !ticket_directory.as_os_str().is_empty());
            if start_time.elapsed() >= self.timeout
                || ticket_directory
                    .is_some_and(|directory| directory.try_exists().is_ok_and(|exists| !exists))
            {
                return Err(error).with_context(|| {
                    format!(
                        "cannot connect to the coordinator in {}: stopped retrying after {} s",
                        self.ticket_path.display(),
                        start_time.elapsed().as_secs()
                    )
                });
            }
            tokio::time::sleep(backoff).await;
            backoff = MAX_BACKOFF.min(2 * backoff);
        }
    }

    async fn try_connect(&self) -> Result<Connection> {
        let ticket = Ticket::read(&self.ticket_path)?;
        Ok(Connection { client: Client::connect(&ticket).await?, ticket, nats_port: 0 })
    }
}
