//! The serialization format of stored and transmitted values: MessagePack with field names, so that a
//! later version can add a field and still decode existing data.

use serde::Serialize;
use serde::de::DeserializeOwned;

/// Serializes `value`. Task ids hash these bytes.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    rmp_serde::to_vec_named(value).expect("serialization to memory cannot fail")
}

/// Deserializes the output of [`encode`].
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, rmp_serde::decode::Error> {
    rmp_serde::from_slice(bytes)
}
