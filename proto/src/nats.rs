//! Transports task results from workers to the coordinator over NATS. Delivery is not durable: a worker
//! resends each result until the coordinator releases its task.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use async_nats::jetstream;
use bytes::Bytes;
use mcctl_spec::{Digest, TaskResult, codec};
use prost::Message;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::encoding::{decode_digest, encode_digest, split_into_chunks};
use crate::ticket::{SERVER_NAME, Ticket, format_authority};
use crate::wire::ResultChunk;

/// The JetStream stream that buffers results.
pub const STREAM_NAME: &str = "results";
/// The subject on which results are published.
pub const RESULTS_SUBJECT: &str = "mcctl.results";
/// A batch that is still missing a chunk after this timeout is discarded. Its worker resends it.
const REASSEMBLY_TIMEOUT: Duration = Duration::from_secs(120);

/// Connects to the NATS server at `host` and `port`, using the ticket's certificate and secret.
pub async fn connect(ticket: &Ticket, host: &str, port: u16) -> Result<jetstream::Context> {
    // The client accepts a certificate only as a path, and a worker may have no writable file system.
    let mut certificate_file = File::from(memfd_create("certificate", MemfdFlags::CLOEXEC)?);
    certificate_file.write_all(ticket.certificate.as_bytes())?;
    let options = async_nats::ConnectOptions::with_token(ticket.secret.clone())
        .require_tls(true)
        .tls_server_name(SERVER_NAME)
        .add_root_certificates(format!("/proc/self/fd/{}", certificate_file.as_raw_fd()).into())
        .event_callback(move |_| {
            let _keep_certificate_open = &certificate_file;
            async {}
        })
        .ignore_discovered_servers()
        .max_reconnects(1);
    let client = options
        .connect(format!("tls://{}", format_authority(host, port)))
        .await
        .context("cannot connect to NATS")?;
    Ok(jetstream::new(client))
}

/// Publishes `results` as one batch, and waits for the server to acknowledge each chunk.
pub async fn publish_results(context: &jetstream::Context, results: &[&TaskResult]) -> Result<()> {
    for chunk in encode_chunks(results) {
        context.publish(RESULTS_SUBJECT, chunk).await?.await?;
    }
    Ok(())
}

fn encode_chunks(results: &[&TaskResult]) -> impl Iterator<Item = Bytes> + use<> {
    let encoded_results = codec::encode(&results);
    let digest = encode_digest(Digest::hash_bytes(&encoded_results));
    let chunks = split_into_chunks(encoded_results.into());
    let chunk_count = chunks.len() as u32;
    chunks.zip(0..).map(move |(data, index)| {
        ResultChunk { digest: digest.clone(), index, chunk_count, data }.encode_to_vec().into()
    })
}

/// Reassembles batches of results from chunks that may arrive reordered or duplicated.
#[derive(Default)]
pub struct ResultAssembler {
    incomplete_batches: HashMap<Digest, (Instant, BTreeMap<u32, Bytes>)>,
}

impl ResultAssembler {
    /// Adds an encoded `ResultChunk`. Returns its batch's results if the batch is now complete, and none
    /// otherwise.
    pub fn add_chunk(&mut self, message: Bytes) -> Result<Vec<TaskResult>> {
        self.incomplete_batches.retain(|_, (start_time, _)| start_time.elapsed() < REASSEMBLY_TIMEOUT);
        let chunk = ResultChunk::decode(message)?;
        let digest = decode_digest(&chunk.digest)?;
        let (start_time, mut chunks) =
            self.incomplete_batches.remove(&digest).unwrap_or_else(|| (Instant::now(), BTreeMap::new()));
        chunks.insert(chunk.index, chunk.data);
        if chunks.len() < chunk.chunk_count as usize {
            self.incomplete_batches.insert(digest, (start_time, chunks));
            return Ok(Vec::new());
        }
        let encoded_results = Vec::from_iter(chunks.into_values()).concat();
        ensure!(Digest::hash_bytes(&encoded_results) == digest, "checksum mismatch in result batch {digest}");
        Ok(codec::decode(&encoded_results)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use mcctl_spec::{Hardware, TaskOutput};

    fn create_task_result(summary_bytes: usize) -> TaskResult {
        TaskResult {
            task_id: Digest::hash_bytes(b"task"),
            parent_weights_digest: None,
            output: TaskOutput::Measured { array_blob: None },
            summary: (0..summary_bytes).map(|index| index as u8).collect(),
            hardware: Hardware::default(),
            mcctl_version: String::new(),
            duration_seconds: 1.0,
        }
    }

    #[test]
    fn reassembles_reordered_and_duplicated_chunks() {
        let (expected, mut assembler) = (create_task_result(1_200_000), ResultAssembler::default());
        let chunks = Vec::from_iter(encode_chunks(&[&expected]));
        assert!(chunks.len() == 3 && chunks.iter().all(|chunk| chunk.len() < 1 << 20));
        let actual = [2, 0, 2, 1].map(|index| assembler.add_chunk(chunks[index].clone()).unwrap());
        assert_eq!(actual, [vec![], vec![], vec![], vec![expected]]);
    }

    #[test]
    fn rejects_corrupted_or_truncated_chunk() {
        let chunk = encode_chunks(&[&create_task_result(100)]).next().unwrap();
        let mut corrupt_chunk = chunk.to_vec();
        corrupt_chunk[150] ^= 1;
        assert!(
            ResultAssembler::default()
                .add_chunk(corrupt_chunk.into())
                .unwrap_err()
                .to_string()
                .contains("checksum")
        );
        assert!(ResultAssembler::default().add_chunk(chunk.slice(..120)).is_err());
    }
}
