//! The wire protocol: the gRPC service, the NATS result stream, and the ticket that authenticates a client to
//! both.

mod client;
mod encoding;
mod installation;
pub mod nats;
mod pull;
mod ticket;
pub mod wire;

pub use client::{BlobError, Client, is_rejection};
pub use encoding::{CHUNK_BYTES, decode_digest, encode_digest};
pub use installation::{BUNDLE_DIRECTORY, LibtorchStatus, has_gpu_driver};
pub use pull::{Lease, PullRequest, PullResponse, TaskError, TaskState};
pub use ticket::{SECRET_HEADER, SERVER_NAME, Ticket};
