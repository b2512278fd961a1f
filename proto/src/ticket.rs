//! The ticket: the address and credentials with which a client connects to a coordinator.

use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

/// The subject name in the coordinator's certificate, independent of its address.
pub const SERVER_NAME: &str = "mcctl";
/// The gRPC metadata key whose value is the shared secret.
pub const SECRET_HEADER: &str = "authorization";

/// A coordinator's address and credentials. It does not implement `Debug`, so that the secret cannot be
/// logged.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Ticket {
    /// Host names or IP addresses of the coordinator's machine. A client uses the first that responds.
    pub hosts: Vec<String>,
    /// The gRPC port.
    pub port: u16,
    /// The coordinator's PEM certificate, which is the only one that a client trusts.
    pub certificate: String,
    /// The shared secret for both gRPC and NATS.
    pub secret: String,
}

impl Ticket {
    /// Returns 8 hex digits that identify the home. They are derived from the certificate, so they are not
    /// secret.
    pub fn compute_home_id(&self) -> String {
        mcctl_spec::Digest::hash_bytes(self.certificate.as_bytes()).to_short_hex()[..8].into()
    }

    /// Reads a ticket from the JSON file at `path`.
    pub fn read(path: &Path) -> Result<Self> {
        let parse_file = || anyhow::Ok(serde_json::from_slice(&std::fs::read(path)?)?);
        parse_file().with_context(|| format!("cannot read the coordinator's ticket {}", path.display()))
    }
}

/// Formats `host` and `port` as a URL authority, with brackets around an IPv6 address.
pub(crate) fn format_authority(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}
