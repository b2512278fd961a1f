//! The gRPC service. It transfers blobs and files itself, and forwards every other request to the driver.

use std::io::{self, SeekFrom, Write};
use std::path::{Path, PathBuf};

use bytes::BytesMut;
use futures::stream::{self, BoxStream};
use mcctl_proto::wire::stored_file::Directory;
use mcctl_proto::wire::{self, BlobChunk, BlobId, Empty, StoredFile, SweepSelector, SweepStatusList};
use mcctl_proto::{CHUNK_BYTES, PullRequest, SECRET_HEADER, decode_digest};
use mcctl_spec::{Digest, VERSION, codec};
use mcctl_store::{Garbage, Generation, JournalIndex, Store};
use tokio::io::{AsyncReadExt, AsyncSeekExt};

use tokio::task::block_in_place;
use tonic::{Request, Response, Status, Streaming};

use crate::driver::Driver;
use crate::event::{ClientRequest, Event, Reply, StopReason, create_stopping_error};

type ChunkStream = BoxStream<'static, Result<BlobChunk, Status>>;
type RpcResult<T> = Result<Response<T>, Status>;

/// The implementation of the `Coordinator` service in `mcctl.proto`.
#[derive(Clone)]
pub struct CoordinatorService {
    pub store: Store,
    pub driver: Driver,
    pub generation: Generation,
}

/// Returns an interceptor that rejects every request without `secret`.
pub fn create_auth_interceptor(
    secret: &str,
) -> impl FnMut(Request<()>) -> Result<Request<()>, Status> + Clone + use<> {
    // Compare BLAKE3 hashes, because their equality test is constant-time.
    let expected_hash = blake3::hash(secret.as_bytes());
    move |request| match request.metadata().get(SECRET_HEADER) {
        Some(actual_secret) if blake3::hash(actual_secret.as_bytes()) == expected_hash => Ok(request),
        _ => Err(Status::unauthenticated("the secret is missing or wrong")),
    }
}

impl CoordinatorService {
    /// Forwards a client's request to the driver, and waits for the response.
    async fn send_request<T>(
        &self,
        create_request: impl FnOnce(Reply<T>) -> ClientRequest,
    ) -> Result<T, Status> {
        self.driver.send_request(|reply| Event::Client(create_request(reply))).await
    }

    /// Like [`Self::send_request`], for a request that the driver may reject.
    async fn send_fallible_request<T>(
        &self,
        create_request: impl FnOnce(Reply<anyhow::Result<T>>) -> ClientRequest,
    ) -> Result<T, Status> {
        self.send_request(create_request).await?.map_err(encode_error)
    }

    /// Forwards a request whose response is one sweep's status.
    async fn send_sweep_request(
        &self,
        create_request: impl FnOnce(Reply<anyhow::Result<mcctl_spec::Status>>) -> ClientRequest,
    ) -> RpcResult<SweepStatusList> {
        Ok(encode_statuses(&[self.send_fallible_request(create_request).await?], Vec::new()))
    }

    /// Reads the journal from disk, and makes the driver reload it if records in its in-memory index are
    /// missing.
    async fn verify_journal(&self) -> Result<(), Status> {
        let expected_summary = self.send_request(|reply| ClientRequest::SummarizeJournal { reply }).await?;
        let has_lost_records = block_in_place(|| {
            JournalIndex::read(&self.store)
                .map(|actual_index| actual_index.has_lost_records_since(&expected_summary))
        });
        match has_lost_records.map_err(|error| Status::failed_precondition(format!("{error:#}")))? {
            true => self.send_fallible_request(|reply| ClientRequest::ReloadJournal { reply }).await,
            false => Ok(()),
        }
    }

    /// Verifies the results that a plan would reuse, so that corrupt ones are recomputed. The hashing runs
    /// outside the driver thread.
    async fn verify_reused_results(&self, plan_digest: Digest) -> Result<(), Status> {
        let blob_digests =
            self.send_fallible_request(|reply| ClientRequest::ListReusedBlobs { plan_digest, reply }).await?;
        for &blob_digest in &blob_digests {
            self.driver.send_event(Event::ClientActivity);
            block_in_place(|| self.store.is_blob_corrupt(blob_digest))?;
        }
        if blob_digests.is_empty() { Ok(()) } else { self.verify_journal().await }
    }

    /// The outer error is from the stream, and the inner one from the store.
    async fn store_blob(&self, mut chunks: Streaming<BlobChunk>) -> Result<io::Result<Digest>, Status> {
        let mut writer = block_in_place(|| self.store.create_blob_writer());
        while let Some(chunk) = chunks.message().await? {
            self.driver.send_event(Event::ClientActivity);
            writer = writer
                .and_then(|mut writer| block_in_place(|| writer.write_all(&chunk.data)).map(|()| writer));
        }
        Ok(writer.and_then(|writer| block_in_place(|| writer.finish())))
    }
}

fn get_directory_path(store: &Store, directory: Directory) -> PathBuf {
    match directory {
        Directory::Journal => store.get_journal_directory(),
        Directory::Logs => store.get_logs_directory(),
        Directory::Blobs => store.get_blobs_directory(),
    }
}

/// Returns the path of `file` in `store`, or `None` if its name is not a single path component.
pub fn resolve_stored_path(store: &Store, file: &StoredFile) -> Option<PathBuf> {
    Path::new(&file.name)
        .file_name()
        .filter(|&name| *name == *file.name)
        .map(|name| get_directory_path(store, file.directory()).join(name))
}

/// Converts the result of a garbage collection to its wire form.
pub fn encode_gc_report(report: Garbage) -> wire::GcResponse {
    wire::GcResponse {
        file_count: report.file_count(),
        byte_count: report.byte_count(),
        corruption: report.corruption_messages,
    }
}

async fn stream_file(path: PathBuf, offset: u64) -> RpcResult<ChunkStream> {
    let mut file = tokio::fs::File::open(path).await?;
    file.seek(SeekFrom::Start(offset)).await?;
    let chunks = stream::try_unfold(file, |mut file| async move {
        let mut data = BytesMut::with_capacity(CHUNK_BYTES);
        Ok((file.read_buf(&mut data).await? > 0).then(|| (BlobChunk { data: data.freeze() }, file)))
    });
    Ok(Response::new(Box::pin(chunks)))
}

fn encode_statuses(statuses: &[mcctl_spec::Status], corruption: Vec<String>) -> Response<SweepStatusList> {
    let encoded_statuses = statuses.iter().map(|status| codec::encode(status).into()).collect();
    Response::new(SweepStatusList { encoded_statuses, corruption })
}

fn encode_error(error: anyhow::Error) -> Status {
    error.downcast().unwrap_or_else(|error| Status::failed_precondition(format!("{error:#}")))
}

#[tonic::async_trait]
impl wire::coordinator_server::Coordinator for CoordinatorService {
    type GetBlobStream = ChunkStream;
    type ReadFileStream = ChunkStream;

    async fn hello(&self, _: Request<Empty>) -> RpcResult<wire::HelloResponse> {
        // If the home was moved, this coordinator's path no longer refers to the caller's directory.
        if !self.generation.is_current() {
            self.driver.send_event(Event::StopRequested(StopReason::Handover));
            return Err(create_stopping_error());
        }
        // Every command starts with this call, and with many workers an iteration is slow, so avoid waiting
        // for one.
        if self.driver.is_healthy() {
            self.driver.send_event(Event::ClientActivity);
        } else {
            self.send_request(|reply| ClientRequest::Ping { reply }).await?;
        }
        Ok(Response::new(wire::HelloResponse { version: VERSION.into() }))
    }

    async fn has_blob(&self, request: Request<BlobId>) -> RpcResult<wire::HasBlobResponse> {
        let digest = decode_digest(&request.get_ref().digest)?;
        let exists = block_in_place(|| self.store.verify_blob(digest))?;
        Ok(Response::new(wire::HasBlobResponse { exists }))
    }

    async fn put_blob(&self, request: Request<Streaming<BlobChunk>>) -> RpcResult<BlobId> {
        match self.store_blob(request.into_inner()).await? {
            Ok(digest) => {
                self.send_request(|reply| ClientRequest::Ping { reply }).await?;
                Ok(Response::new(digest.into()))
            }
            Err(error) => {
                self.driver.send_event(Event::StorageFailed(error.to_string()));
                let home_directory = self.store.root().display();
                Err(Status::resource_exhausted(format!("cannot write a blob in {home_directory}: {error}")))
            }
        }
    }

    async fn get_blob(&self, request: Request<BlobId>) -> RpcResult<ChunkStream> {
        stream_file(self.store.get_blob_path(decode_digest(&request.get_ref().digest)?), 0).await
    }

    async fn list_files(&self, _: Request<Empty>) -> RpcResult<wire::FileList> {
        let mut files = Vec::new();
        for directory in [Directory::Journal, Directory::Logs, Directory::Blobs] {
            let convert_entry = |entry: std::fs::DirEntry| {
                let byte_count = if directory == Directory::Blobs { 0 } else { entry.metadata().ok()?.len() };
                Some(StoredFile {
                    directory: directory.into(),
                    name: entry.file_name().into_string().ok()?,
                    byte_count,
                })
            };
            block_in_place(|| {
                std::fs::read_dir(get_directory_path(&self.store, directory))
                    .map(|entries| files.extend(entries.flatten().filter_map(convert_entry)))
            })?;
        }
        Ok(Response::new(wire::FileList { files }))
    }

    async fn read_file(&self, request: Request<StoredFile>) -> RpcResult<ChunkStream> {
        let file = request.get_ref();
        let path = resolve_stored_path(&self.store, file).ok_or_else(|| {
            Status::invalid_argument(format!(
                "invalid file name {:?}: expected a single path component",
                file.name
            ))
        })?;
        stream_file(path, file.byte_count).await
    }

    async fn collect(&self, request: Request<wire::GcRequest>) -> RpcResult<wire::GcResponse> {
        let wire::GcRequest { sweeps_to_delete, dry_run } = request.into_inner();
        self.verify_journal().await?;
        let report = self
            .send_fallible_request(|reply| ClientRequest::CollectGarbage { sweeps_to_delete, dry_run, reply })
            .await?;
        Ok(Response::new(encode_gc_report(report)))
    }

    async fn submit(&self, request: Request<BlobId>) -> RpcResult<SweepStatusList> {
        let plan_digest = decode_digest(&request.get_ref().digest)?;
        self.verify_reused_results(plan_digest).await?;
        self.send_sweep_request(|reply| ClientRequest::SubmitSweep { plan_digest, reply }).await
    }

    async fn adopt(&self, request: Request<BlobId>) -> RpcResult<SweepStatusList> {
        let manifest_digest = decode_digest(&request.get_ref().digest)?;
        self.verify_journal().await?;
        self.send_sweep_request(|reply| ClientRequest::ImportArchive { manifest_digest, reply }).await
    }

    async fn status(&self, request: Request<SweepSelector>) -> RpcResult<SweepStatusList> {
        match request.into_inner().id {
            Some(id_or_name) => {
                self.send_sweep_request(|reply| ClientRequest::GetStatus { id_or_name, reply }).await
            }
            None => {
                let (statuses, corruption) =
                    self.send_request(|reply| ClientRequest::ListStatuses { reply }).await?;
                Ok(encode_statuses(&statuses, corruption))
            }
        }
    }

    async fn cancel(&self, request: Request<SweepSelector>) -> RpcResult<SweepStatusList> {
        let id_or_name = request.into_inner().id.unwrap_or_default();
        self.send_sweep_request(|reply| ClientRequest::CancelSweep { id_or_name, reply }).await
    }

    async fn retry(&self, request: Request<SweepSelector>) -> RpcResult<SweepStatusList> {
        let id_or_name = request.into_inner().id.unwrap_or_default();
        let plan_digest = self
            .send_fallible_request(|reply| ClientRequest::FindPlan { id_or_name: id_or_name.clone(), reply })
            .await?;
        self.verify_reused_results(plan_digest).await?;
        self.send_sweep_request(|reply| ClientRequest::RetrySweep { id_or_name, reply }).await
    }

    async fn workers(&self, _: Request<Empty>) -> RpcResult<wire::WorkerList> {
        let workers = self.send_request(|reply| ClientRequest::ListWorkers { reply }).await?;
        Ok(Response::new(wire::WorkerList { workers }))
    }

    async fn shutdown(&self, _: Request<Empty>) -> RpcResult<Empty> {
        self.driver.send_event(Event::StopRequested(StopReason::Shutdown));
        Ok(Response::new(Empty {}))
    }

    async fn join(&self, request: Request<SweepSelector>) -> RpcResult<wire::JoinResponse> {
        let id_or_name = request.into_inner().id.unwrap_or_default();
        let cluster =
            self.send_fallible_request(|reply| ClientRequest::GetCluster { id_or_name, reply }).await?;
        Ok(Response::new(wire::JoinResponse { encoded_cluster: codec::encode(&cluster).into() }))
    }

    async fn pull(&self, request: Request<wire::PullRequest>) -> RpcResult<wire::PullResponse> {
        let request = Box::new(PullRequest::try_from(request.into_inner())?);
        let response = self.driver.send_request(|reply| Event::Pull { request, reply }).await?;
        Ok(Response::new(response.into()))
    }
}
