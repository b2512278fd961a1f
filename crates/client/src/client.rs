//! The client's access to its store and coordinator. Each operation is implemented in its own module.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use itertools::Itertools;
use mcctl_proto::wire::stored_file::Directory;
use mcctl_proto::{Client as Connection, Ticket};
use mcctl_spec::VERSION;
use mcctl_store::{Generation, JournalIndex, OfflineWriter, Store, StoredSweep};

use crate::error::{Error, Result};
use crate::event::Event;
use crate::remote::RemoteHome;

const WRITER_TIMEOUT: Duration = Duration::from_secs(120);
const WRITER_POLL_INTERVAL: Duration = Duration::from_millis(100);
const MAX_SUGGESTED_SWEEPS: usize = 5;

/// Selects the store and coordinator of a [`Client`].
#[derive(Clone, Debug, Default)]
pub struct ClientOptions {
    /// Default: `$MCCTL_HOME`, or `mcctl` in the user's data directory.
    pub home_directory: Option<PathBuf>,
    /// The ticket of a remote coordinator. Default: `$MCCTL_TICKET`, or else the coordinator is local.
    pub ticket_path: Option<PathBuf>,
}

/// A handle to a home and its coordinator, which is started when an operation needs it.
pub struct Client {
    /// For a remote coordinator, the local mirror of its journal and logs.
    store: Store,
    remote: Option<Arc<RemoteHome>>,
    event_handler: Box<dyn Fn(Event) + Send + Sync>,
}

/// Write access to the journal.
pub(crate) enum JournalWriter {
    Coordinator(Connection),
    Offline(OfflineWriter),
}

impl Client {
    /// Opens the home without writing to it or connecting. Events are discarded until a handler is set.
    pub fn new(options: &ClientOptions) -> Result<Self> {
        let store = options.home_directory.as_deref().map_or_else(Store::open_default, Store::open);
        let store = store.map_err(Error::InvalidHome)?;
        let event_handler = Box::new(|_| {});
        let read_ticket_variable =
            || std::env::var_os("MCCTL_TICKET").filter(|path| !path.is_empty()).map(PathBuf::from);
        let Some(ticket_path) = options.ticket_path.clone().or_else(read_ticket_variable) else {
            return Ok(Self { store, remote: None, event_handler });
        };
        let ticket = Ticket::read(&ticket_path).map_err(|cause| Error::InvalidTicket { cause })?;
        let mirror_store = Store::open(&store.root().join("remote").join(ticket.compute_home_id()))
            .map_err(Error::InvalidHome)?;
        let remote = Arc::new(RemoteHome::new(ticket));
        Ok(Self {
            store: mirror_store.with_remote_blobs(remote.clone()),
            remote: Some(remote),
            event_handler,
        })
    }

    /// Sets the function that receives warnings and download progress.
    pub fn with_event_handler(self, handler: impl Fn(Event) + Send + Sync + 'static) -> Self {
        Self { event_handler: Box::new(handler), ..self }
    }

    /// The local store. For a remote coordinator, this is the mirror of its home.
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Returns whether the coordinator is the one named by a ticket.
    pub fn is_remote(&self) -> bool {
        self.remote.is_some()
    }

    pub(crate) fn emit_event(&self, event: Event) {
        (self.event_handler)(event);
    }

    pub(crate) fn emit_warnings(&self, messages: impl IntoIterator<Item = String>) {
        messages.into_iter().for_each(|message| self.emit_event(Event::Warning(message)));
    }

    /// Returns `None` if no local coordinator is running. An unreachable remote coordinator is an error.
    pub(crate) async fn try_connect(&self) -> Result<Option<Connection>> {
        match &self.remote {
            Some(remote) => remote.connect().await.map(Some),
            None => Ok(mcctl_coordinator::try_connect(&self.store).await),
        }
    }

    /// Connects to the coordinator, and starts a local one if none is running.
    pub(crate) async fn connect_or_start(&self) -> Result<Connection> {
        match &self.remote {
            Some(remote) => remote.connect().await,
            None => Ok(mcctl_coordinator::connect_or_start(&self.store).await?),
        }
    }

    /// Like [`Self::connect_or_start`], but fails unless the coordinator has this client's version.
    pub(crate) async fn connect_same_version(&self) -> Result<Connection> {
        check_version(self.connect_or_start().await?)
    }

    pub(crate) async fn read_journal(&self) -> Result<JournalIndex> {
        self.sync_mirror(Directory::Journal).await?;
        let journal = JournalIndex::read(&self.store)?;
        if !(self.is_remote() && journal.is_journal_corrupt()) {
            return Ok(journal);
        }
        // The corruption may be in the mirror only.
        fs::remove_dir_all(self.store.get_journal_directory())?;
        self.sync_mirror(Directory::Journal).await?;
        Ok(JournalIndex::read(&self.store)?)
    }

    /// Finds a sweep by id, or the latest one with that name. If there is none, warns of any journal corruption.
    pub(crate) fn find_sweep<'a>(
        &self,
        journal: &'a JournalIndex,
        id_or_name: &str,
    ) -> Result<&'a StoredSweep> {
        journal.find_sweep(id_or_name).ok_or_else(|| {
            self.emit_warnings(journal.describe_corruption());
            let sweep_names = journal.sweeps().iter().rev().map(|sweep| &sweep.submission.name);
            Error::UnknownSweep {
                home: self.store.root().to_owned(),
                id_or_name: id_or_name.into(),
                recent_names: sweep_names.unique().take(MAX_SUGGESTED_SWEEPS).cloned().collect(),
            }
        })
    }

    /// Connects to the running coordinator, or else acquires the journal's write lock without starting one.
    pub(crate) async fn open_journal_writer(&self) -> Result<JournalWriter> {
        let start_time = Instant::now();
        loop {
            if let Some(connection) = self.try_connect().await? {
                return Ok(JournalWriter::Coordinator(connection));
            }
            match Generation::find_latest(&self.store)? {
                Some(generation) if generation.is_alive() => {
                    if generation.get_owner().is_some_and(|owner| !owner.is_on_local_host()) {
                        return self.connect_or_start().await.map(JournalWriter::Coordinator);
                    }
                }
                previous_generation => {
                    let writer = OfflineWriter::claim(&self.store, previous_generation)
                        .map_err(|source| Error::StoreWrite { home: self.store.root().to_owned(), source })?;
                    if let Some(writer) = writer {
                        return Ok(JournalWriter::Offline(writer));
                    }
                }
            }
            if start_time.elapsed() >= WRITER_TIMEOUT {
                return Err(Error::CoordinatorUnresponsive { timeout_seconds: WRITER_TIMEOUT.as_secs() });
            }
            tokio::time::sleep(WRITER_POLL_INTERVAL).await;
        }
    }

    /// Updates the mirror of a remote `directory`. Does nothing for a local coordinator.
    pub(crate) async fn sync_mirror(&self, directory: Directory) -> Result<()> {
        let Some(remote) = &self.remote else { return Ok(()) };
        self.sync_mirror_with_connection(&remote.connect().await?, directory).await
    }

    /// Like [`Self::sync_mirror`], but uses the existing `connection`.
    pub(crate) async fn sync_mirror_with_connection(
        &self,
        connection: &Connection,
        directory: Directory,
    ) -> Result<()> {
        let Some(remote) = &self.remote else { return Ok(()) };
        remote.sync_directory(connection, &self.store, directory).await
    }
}

/// Fails unless the coordinator has this client's version.
pub(crate) fn check_version(connection: Connection) -> Result<Connection> {
    match connection.version == VERSION {
        true => Ok(connection),
        false => Err(Error::VersionMismatch { coordinator_version: connection.version }),
    }
}
