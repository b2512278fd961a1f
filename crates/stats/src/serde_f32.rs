//! A `#[serde(with)]` adapter that stores a `Vec<f64>` as little-endian `f32` bytes. The rounding error is far below
//! any sampling error.

use serde::{Deserialize, Deserializer, Serializer};
use serde_bytes::ByteBuf;

/// Rounds `values` to `f32`, and writes them as one byte string.
pub fn serialize<S: Serializer>(values: &[f64], serializer: S) -> Result<S::Ok, S::Error> {
    let bytes: Vec<u8> = values.iter().flat_map(|&value| (value as f32).to_le_bytes()).collect();
    serializer.serialize_bytes(&bytes)
}

/// Reads the byte string that [`serialize`] writes.
pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<f64>, D::Error> {
    let bytes = ByteBuf::deserialize(deserializer)?;
    Ok(bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value).into()).collect())
}
