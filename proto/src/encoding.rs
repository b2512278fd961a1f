//! Converts digests and byte buffers to and from their wire forms.

use bytes::Bytes;
use mcctl_spec::Digest;

use crate::wire;

/// The maximum payload of one message. gRPC limits messages to 4 MiB, and NATS to 1 MiB.
pub const CHUNK_BYTES: usize = 512 << 10;

/// Converts a `bytes` field to a digest. Fails with `InvalidArgument` unless it has 32 bytes.
pub fn decode_digest(bytes: &[u8]) -> Result<Digest, tonic::Status> {
    bytes.try_into().map(Digest).map_err(|_| {
        tonic::Status::invalid_argument(format!("invalid digest: expected 32 bytes, got {}", bytes.len()))
    })
}

/// Converts a digest to a `bytes` field.
pub fn encode_digest(digest: Digest) -> Bytes {
    Bytes::copy_from_slice(&digest.0)
}

impl From<Digest> for wire::BlobId {
    fn from(digest: Digest) -> Self {
        Self { digest: encode_digest(digest) }
    }
}

/// Splits `bytes` into chunks of at most `CHUNK_BYTES`, without copying.
pub fn split_into_chunks(bytes: Bytes) -> impl ExactSizeIterator<Item = Bytes> {
    (0..bytes.len())
        .step_by(CHUNK_BYTES)
        .map(move |start| bytes.slice(start..bytes.len().min(start + CHUNK_BYTES)))
}
