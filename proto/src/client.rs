//! The coordinator's gRPC client, used by the CLI and by workers.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures::{FutureExt, future, stream};
use mcctl_spec::settings::Cluster;
use mcctl_spec::{Digest, Status, codec};
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Certificate, Channel, ClientTlsConfig};
use tonic::{Code, Request};

use crate::encoding::{decode_digest, split_into_chunks};
use crate::pull::{PullRequest, PullResponse};
use crate::ticket::{SECRET_HEADER, SERVER_NAME, Ticket, format_authority};
use crate::wire::coordinator_client::CoordinatorClient;
use crate::wire::{self, BlobChunk, BlobId, Empty, SweepSelector};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// With a suspended or unreachable server, every call fails within twice this interval.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);

/// An authenticated TLS connection to the coordinator. Clones share the connection.
#[derive(Clone)]
pub struct Client {
    rpc_client: CoordinatorClient<InterceptedService<Channel, AuthInterceptor>>,
    /// The ticket's host that accepted the connection.
    pub host: String,
    /// The coordinator's mcctl version.
    pub version: String,
}

/// Why a blob could not be downloaded.
#[derive(Debug, thiserror::Error)]
pub enum BlobError {
    /// The blob is absent from the store, or its contents do not match its digest.
    #[error("the stored input {0:?} is missing or corrupt")]
    Missing(Digest),
    /// The RPC failed. A retry may succeed.
    #[error(transparent)]
    Rpc(#[from] tonic::Status),
}

#[derive(Clone)]
struct AuthInterceptor(AsciiMetadataValue);

impl Interceptor for AuthInterceptor {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, tonic::Status> {
        request.metadata_mut().insert(SECRET_HEADER, self.0.clone());
        Ok(request)
    }
}

impl Client {
    /// Connects to all of the ticket's hosts concurrently, and uses the first that responds.
    pub async fn connect(ticket: &Ticket) -> Result<Self> {
        ensure!(!ticket.hosts.is_empty(), "the ticket has an empty `hosts` list");
        let connection_attempts =
            future::select_ok(ticket.hosts.iter().map(|host| Self::connect_to_host(ticket, host).boxed()));
        let result =
            tokio::time::timeout(CONNECT_TIMEOUT, connection_attempts).await.map_err(Into::into).flatten();
        let describe_failure = || {
            format!(
                "cannot connect to the coordinator on port {} of {}",
                ticket.port,
                ticket.hosts.join(", ")
            )
        };
        Ok(result.with_context(describe_failure)?.0)
    }

    async fn connect_to_host(ticket: &Ticket, host: &str) -> Result<Self> {
        let tls_config = ClientTlsConfig::new()
            .ca_certificate(Certificate::from_pem(&ticket.certificate))
            .domain_name(SERVER_NAME);
        let endpoint = Channel::from_shared(format!("https://{}", format_authority(host, ticket.port)))?
            .tls_config(tls_config)?;
        let configured_endpoint = endpoint
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(KEEPALIVE_INTERVAL)
            .keep_alive_timeout(KEEPALIVE_INTERVAL);
        let mut secret: AsciiMetadataValue = ticket.secret.parse()?;
        secret.set_sensitive(true);
        let mut rpc_client = CoordinatorClient::with_interceptor(
            configured_endpoint.connect().await?,
            AuthInterceptor(secret),
        )
        .max_decoding_message_size(usize::MAX);
        let version = into_response(rpc_client.hello(Empty {}).await)?.version;
        Ok(Self { rpc_client, host: host.to_owned(), version })
    }

    /// Returns whether the coordinator has an intact copy of the blob.
    pub async fn verify_blob(&self, digest: Digest) -> Result<bool> {
        Ok(into_response(self.rpc_client.clone().has_blob(BlobId::from(digest)).await)?.exists)
    }

    /// Uploads a blob unless the coordinator already has it, and returns its digest.
    pub async fn put_blob(&self, bytes: Bytes) -> Result<Digest> {
        let digest = Digest::hash_bytes(&bytes);
        if !self.verify_blob(digest).await? {
            let chunks = stream::iter(split_into_chunks(bytes).map(|data| BlobChunk { data }));
            let stored_id = into_response(self.rpc_client.clone().put_blob(chunks).await)?;
            ensure!(decode_digest(&stored_id.digest)? == digest, "blob {digest} was corrupted during upload");
        }
        Ok(digest)
    }

    /// Downloads a blob and verifies it against `digest`.
    pub async fn get_blob(&self, digest: Digest) -> Result<Bytes, BlobError> {
        let mut chunks = match self.rpc_client.clone().get_blob(BlobId::from(digest)).await {
            Err(status) if status.code() == Code::NotFound => return Err(BlobError::Missing(digest)),
            result => result?.into_inner(),
        };
        let mut bytes = Vec::new();
        while let Some(chunk) = chunks.message().await? {
            bytes.extend_from_slice(&chunk.data);
        }
        bytes.shrink_to_fit();
        if Digest::hash_bytes(&bytes) == digest { Ok(bytes.into()) } else { Err(BlobError::Missing(digest)) }
    }

    /// Lists the files in the home's journal, log and blob directories.
    pub async fn list_files(&self) -> Result<Vec<wire::StoredFile>> {
        Ok(into_response(self.rpc_client.clone().list_files(Empty {}).await)?.files)
    }

    /// Copies `file` to `writer`, starting at the offset `file.byte_count`.
    pub async fn read_file(&self, file: wire::StoredFile, mut writer: impl std::io::Write) -> Result<()> {
        let mut chunks = into_response(self.rpc_client.clone().read_file(file).await)?;
        while let Some(chunk) = chunks.message().await? {
            writer.write_all(&chunk.data)?;
        }
        Ok(())
    }

    /// Deletes the ended sweeps in `sweeps_to_delete`, then removes unreachable blobs. With `dry_run`, only
    /// counts them.
    pub async fn collect_garbage(
        &self,
        sweeps_to_delete: Vec<String>,
        dry_run: bool,
    ) -> Result<wire::GcResponse> {
        into_response(self.rpc_client.clone().collect(wire::GcRequest { sweeps_to_delete, dry_run }).await)
    }

    /// Starts a sweep from the uploaded plan `plan_digest`, whose inputs must also have been uploaded.
    pub async fn submit_sweep(&self, plan_digest: Digest) -> Result<Status> {
        decode_single_status(into_response(self.rpc_client.clone().submit(BlobId::from(plan_digest)).await)?)
    }

    /// Imports a pack from its uploaded manifest, `manifest_digest`, and its blobs. Starts no task.
    pub async fn import_archive(&self, manifest_digest: Digest) -> Result<Status> {
        decode_single_status(into_response(
            self.rpc_client.clone().adopt(BlobId::from(manifest_digest)).await,
        )?)
    }

    /// Returns the status of the sweep `sweep_id_or_name`.
    pub async fn get_status(&self, sweep_id_or_name: &str) -> Result<Status> {
        decode_single_status(into_response(
            self.rpc_client.clone().status(SweepSelector { id: Some(sweep_id_or_name.into()) }).await,
        )?)
    }

    /// Returns every sweep's status, oldest first, and descriptions of the corruption that belongs to no
    /// sweep.
    pub async fn list_statuses(&self) -> Result<(Vec<Status>, Vec<String>)> {
        let response = into_response(self.rpc_client.clone().status(SweepSelector { id: None }).await)?;
        Ok((decode_statuses(&response)?, response.corruption))
    }

    /// Cancels a sweep, and returns its new status.
    pub async fn cancel_sweep(&self, sweep_id_or_name: &str) -> Result<Status> {
        decode_single_status(into_response(
            self.rpc_client.clone().cancel(SweepSelector { id: Some(sweep_id_or_name.into()) }).await,
        )?)
    }

    /// Restarts a sweep's tasks that have no result, and returns its new status.
    pub async fn retry_sweep(&self, sweep_id_or_name: &str) -> Result<Status> {
        decode_single_status(into_response(
            self.rpc_client.clone().retry(SweepSelector { id: Some(sweep_id_or_name.into()) }).await,
        )?)
    }

    /// Lists the connected workers, sorted by allocation name.
    pub async fn list_workers(&self) -> Result<Vec<wire::WorkerStatus>> {
        Ok(into_response(self.rpc_client.clone().workers(Empty {}).await)?.workers)
    }

    /// Requests that the coordinator and its workers exit. Returns without waiting for them.
    pub async fn shutdown(&self) -> Result<()> {
        into_response(self.rpc_client.clone().shutdown(Empty {}).await).map(drop)
    }

    /// Returns the `[cluster]` table of `sweep_id_or_name`, which identifies the pool that a worker serves.
    pub async fn join_pool(&self, sweep_id_or_name: &str) -> Result<Cluster> {
        let response = into_response(
            self.rpc_client.clone().join(SweepSelector { id: Some(sweep_id_or_name.into()) }).await,
        )?;
        Ok(codec::decode(&response.encoded_cluster)?)
    }

    /// Sends a worker's heartbeat and requests tasks. The coordinator responds when it has updates, or after
    /// one second.
    pub async fn pull(&self, request: PullRequest) -> Result<PullResponse, tonic::Status> {
        self.rpc_client.clone().pull(wire::PullRequest::from(request)).await?.into_inner().try_into()
    }
}

fn decode_statuses(response: &wire::SweepStatusList) -> Result<Vec<Status>> {
    Ok(response
        .encoded_statuses
        .iter()
        .map(|encoded_status| codec::decode(encoded_status))
        .collect::<Result<_, _>>()?)
}

fn decode_single_status(response: wire::SweepStatusList) -> Result<Status> {
    decode_statuses(&response)?.pop().context("the coordinator's response contains no sweep status")
}

/// Returns whether the coordinator received the request and rejected it. Any other error may be transient.
pub fn is_rejection(error: &anyhow::Error) -> bool {
    error.is::<RejectionError>()
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct RejectionError(String);

fn into_response<T>(response: Result<tonic::Response<T>, tonic::Status>) -> Result<T> {
    match response {
        Ok(response) => Ok(response.into_inner()),
        Err(status)
            if matches!(
                status.code(),
                Code::FailedPrecondition | Code::ResourceExhausted | Code::Unauthenticated
            ) =>
        {
            Err(RejectionError(status.message().into()).into())
        }
        Err(status) => Err(anyhow::anyhow!("the request to the coordinator failed: {}", status.message())),
    }
}
