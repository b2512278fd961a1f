//! Content hashes.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::codec;

/// A BLAKE3 hash, which identifies a blob or a serialized value. `Display` formats it as 64 hex digits.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Digest(#[serde(with = "serde_bytes")] pub [u8; 32]);

/// The hash of all inputs that determine a task's result.
pub type TaskId = Digest;

impl Digest {
    /// Returns the hash of `bytes`.
    pub fn hash_bytes(bytes: &[u8]) -> Self {
        Self(blake3::hash(bytes).into())
    }

    /// Returns the hash of `value` as [`codec::encode`] serializes it.
    pub fn hash_value(value: &impl Serialize) -> Self {
        Self::hash_bytes(&codec::encode(value))
    }

    /// Parses 64 hex digits.
    pub fn from_hex(hex_text: &str) -> Option<Self> {
        hex::FromHex::from_hex(hex_text).ok().map(Self)
    }

    /// Returns the first 12 hex digits, for logs and tables.
    pub fn to_short_hex(&self) -> String {
        hex::encode(&self.0[..6])
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&hex::encode(self.0))
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.to_short_hex())
    }
}
