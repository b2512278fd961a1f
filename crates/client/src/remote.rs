//! Access to a coordinator on another machine, through a local mirror of its journal and logs.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::sync::{Mutex, PoisonError};

use anyhow::Context;
use mcctl_proto::wire::StoredFile;
use mcctl_proto::wire::stored_file::Directory;
use mcctl_proto::{BlobError, Client as Connection, Ticket};
use mcctl_spec::Digest;
use mcctl_store::{RemoteBlobStore, Store};
use tokio::runtime::Handle;
use tokio::task::block_in_place;

use crate::error::{Error, Result};

/// The home of a remote coordinator. Its blobs are fetched on demand and are not mirrored.
pub struct RemoteHome {
    ticket: Ticket,
    /// `None` until the journal is first synchronized.
    blob_listing: Mutex<Option<BlobListing>>,
}

struct BlobListing {
    connection: Connection,
    /// The runtime of `connection`. Blobs are also read from threads outside it.
    runtime: Handle,
    digests: HashSet<Digest>,
}

impl RemoteHome {
    pub fn new(ticket: Ticket) -> Self {
        Self { ticket, blob_listing: Mutex::default() }
    }

    pub async fn connect(&self) -> Result<Connection> {
        Connection::connect(&self.ticket).await.map_err(|source| Error::RemoteUnreachable { source })
    }

    /// Copies the appended bytes of each file in `directory` to `mirror_store`.
    pub async fn sync_directory(
        &self,
        connection: &Connection,
        mirror_store: &Store,
        directory: Directory,
    ) -> Result<()> {
        mirror_store.create_directories()?;
        for file in connection.list_files().await?.into_iter().filter(|file| file.directory() == directory) {
            let path = mcctl_coordinator::resolve_stored_path(mirror_store, &file).with_context(|| {
                format!("the coordinator listed a file outside its home directory: {:?}", file.name)
            })?;
            let local_length = fs::metadata(&path).map_or(0, |metadata| metadata.len());
            if local_length != file.byte_count {
                // A log whose size decreased was rotated. Writing at an offset lets two processes sync concurrently.
                let is_rotated = local_length > file.byte_count && directory == Directory::Logs;
                let mut local_file =
                    File::options().write(true).create(true).truncate(is_rotated).open(path)?;
                let offset = local_file.seek(SeekFrom::Start(if is_rotated { 0 } else { local_length }))?;
                connection.read_file(StoredFile { byte_count: offset, ..file }, local_file).await?;
            }
        }
        if directory == Directory::Journal {
            // Listed after the journal is copied, so that the listing includes the blobs of every copied record.
            let files = connection.list_files().await?;
            let digests = files.iter().filter_map(|file| Digest::from_hex(&file.name)).collect();
            let listing = BlobListing { connection: connection.clone(), runtime: Handle::current(), digests };
            *self.blob_listing.lock().unwrap_or_else(PoisonError::into_inner) = Some(listing);
        }
        Ok(())
    }

    fn read_blob_listing<T>(&self, read: impl FnOnce(&BlobListing) -> T) -> Option<T> {
        self.blob_listing.lock().ok()?.as_ref().map(read)
    }
}

impl RemoteBlobStore for RemoteHome {
    fn has_blob(&self, digest: Digest) -> bool {
        self.read_blob_listing(|listing| listing.digests.contains(&digest)).unwrap_or(false)
    }

    fn read_blob(&self, digest: Digest) -> io::Result<Option<Vec<u8>>> {
        let (connection, runtime) = self
            .read_blob_listing(|listing| (listing.connection.clone(), listing.runtime.clone()))
            .ok_or(io::ErrorKind::NotConnected)?;
        match block_in_place(|| runtime.block_on(connection.get_blob(digest))) {
            Ok(blob) => Ok(Some(blob.into())),
            Err(BlobError::Missing(_)) => {
                // Makes the coordinator detect the corruption too, so that its status reports it.
                _ = block_in_place(|| runtime.block_on(connection.verify_blob(digest)));
                Ok(None)
            }
            Err(error) => Err(io::Error::other(error)),
        }
    }
}
