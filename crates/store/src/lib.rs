//! Persistent storage in the home directory: content-addressed blobs, an append-only journal, and
//! single-writer fencing. Also packs, and the output directories that commands write outside the home.

mod blobs;
mod error;
mod file_io;
mod frame;
mod gc;
mod generation;
mod index;
mod integrity;
mod journal;
mod journal_writer;
mod log_files;
mod lookup;
mod offline;
mod output;
mod pack;
mod record;
mod recovery;
mod reserve;
mod store;
mod torn_write;

pub use blobs::BlobWriter;
pub use error::{OutputConflict, is_storage_full};
pub use file_io::write_atomically;
pub use gc::Garbage;
pub use generation::{Generation, Owner};
pub use index::{JournalIndex, StoredSweep};
pub use integrity::IntegrityChecker;
pub use journal_writer::JournalWriter;
pub use lookup::{CompletionState, ResultLookup};
pub use offline::OfflineWriter;
pub use output::{OutputDirectory, OutputKind};
pub use pack::{BLOB_REMOVED_MESSAGE, PackManifest, PackReader, PackWriter};
pub use record::{CorruptRange, Record, Submission};
pub use recovery::JournalSummary;
pub use store::{RemoteBlobStore, Store};
