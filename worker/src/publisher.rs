//! Publishes results over NATS, batching those that are ready at the same time into one message.

use anyhow::{Result, ensure};
use async_nats::jetstream;
use mcctl_proto::nats;
use mcctl_spec::TaskResult;
use tokio::sync::{mpsc, oneshot, watch};

use crate::connection::Connection;

const MAX_RESULTS_PER_MESSAGE: usize = 256;

/// A handle to the background task that publishes results.
#[derive(Clone)]
pub struct Publisher(mpsc::UnboundedSender<(TaskResult, oneshot::Sender<()>)>);

impl Publisher {
    /// Spawns the background task, which runs until every handle is dropped.
    pub fn start(connection_receiver: watch::Receiver<Connection>) -> Self {
        let (sender, mut receiver) = mpsc::unbounded_channel::<(TaskResult, oneshot::Sender<()>)>();
        tokio::spawn(async move {
            let (mut batch, mut nats_connection) = (Vec::new(), None);
            while receiver.recv_many(&mut batch, MAX_RESULTS_PER_MESSAGE).await > 0 {
                let (results, ack_senders): (Vec<_>, Vec<_>) = batch.drain(..).unzip();
                let connection = connection_receiver.borrow().clone();
                match publish_batch(&connection, nats_connection.take(), &results).await {
                    Ok(open_connection) => {
                        nats_connection = Some(open_connection);
                        ack_senders.into_iter().for_each(|ack_sender| _ = ack_sender.send(()));
                    }
                    Err(error) => tracing::debug!("cannot publish results: {error:#}"),
                }
            }
        });
        Self(sender)
    }

    /// Returns when NATS has acknowledged `result`. The coordinator may not have journaled it yet.
    pub async fn publish(&self, result: TaskResult) -> Result<()> {
        let (ack_sender, ack_receiver) = oneshot::channel();
        _ = self.0.send((result, ack_sender));
        ack_receiver.await.map_err(|_| anyhow::anyhow!("NATS did not acknowledge the result"))
    }
}

/// A JetStream context, and the port that it is connected to.
type NatsConnection = (u16, jetstream::Context);

async fn publish_batch(
    connection: &Connection,
    nats_connection: Option<NatsConnection>,
    results: &[TaskResult],
) -> Result<NatsConnection> {
    ensure!(connection.nats_port != 0, "the coordinator has not reported the NATS port yet");
    let jetstream_context = match nats_connection {
        Some((port, jetstream_context)) if port == connection.nats_port => jetstream_context,
        _ => nats::connect(&connection.ticket, &connection.client.host, connection.nats_port).await?,
    };
    nats::publish_results(&jetstream_context, &Vec::from_iter(results)).await?;
    Ok((connection.nats_port, jetstream_context))
}
