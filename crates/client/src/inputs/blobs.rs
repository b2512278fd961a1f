//! The encoded inputs of a sweep, buffered until it is submitted.

use std::collections::HashMap;

use bytes::Bytes;
use mcctl_spec::Digest;

/// A set of blobs, deduplicated by digest.
#[derive(Default)]
pub struct InputBlobs(HashMap<Digest, Bytes>);

impl InputBlobs {
    /// Adds a blob, and returns its digest.
    pub fn insert(&mut self, bytes: Vec<u8>) -> Digest {
        let digest = Digest::hash_bytes(&bytes);
        self.0.insert(digest, bytes.into());
        digest
    }

    pub fn into_values(self) -> impl Iterator<Item = Bytes> {
        self.0.into_values()
    }
}
