//! Packs: single-file archives of a sweep, for transfer to another store.
//!
//! A pack is a tar archive. Its first entry contains the format version. Every other entry is named by its
//! hash: blobs, batches of results, and finally the manifest, which lists them all.

mod format;
mod import;
mod read;
mod write;

pub use format::PackManifest;
pub use import::BLOB_REMOVED_MESSAGE;
pub use read::PackReader;
pub use write::PackWriter;
