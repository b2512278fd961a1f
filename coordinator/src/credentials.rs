//! A home's TLS certificate and shared secret. They persist across coordinators, so tickets stay valid.

use std::io::ErrorKind;

use anyhow::{Context, Result};
use mcctl_proto::{SERVER_NAME, Ticket};
use mcctl_store::{Store, write_atomically};
use serde::{Deserialize, Serialize};

/// A self-signed PEM certificate, its PEM private key, and the hex-encoded shared secret.
#[derive(Clone, Serialize, Deserialize)]
pub struct Credentials {
    pub certificate: String,
    #[serde(rename = "key")]
    pub private_key: String,
    pub secret: String,
}

impl Credentials {
    /// Loads the stored credentials, or generates and stores new ones if the file is missing or malformed.
    pub fn load_or_create(store: &Store) -> Result<Self> {
        let path = store.get_credentials_path();
        // New credentials invalidate every ticket, so an I/O error must not cause them to be regenerated.
        let bytes = match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            result => result.with_context(|| format!("cannot read {}", path.display()))?,
        };
        if let Ok(credentials) = serde_json::from_slice(&bytes) {
            return Ok(credentials);
        }
        let identity = rcgen::generate_simple_self_signed([SERVER_NAME.to_owned()])?;
        let mut secret = [0; 32];
        getrandom::fill(&mut secret)?;
        let credentials = Self {
            certificate: identity.cert.pem(),
            private_key: identity.signing_key.serialize_pem(),
            secret: hex::encode(secret),
        };
        write_atomically(&path, &serde_json::to_vec(&credentials)?)
            .with_context(|| format!("cannot write {}", path.display()))?;
        Ok(credentials)
    }

    /// Returns a ticket for a coordinator that listens on `port` of `hosts`.
    pub fn create_ticket(&self, hosts: Vec<String>, port: u16) -> Ticket {
        Ticket { hosts, port, certificate: self.certificate.clone(), secret: self.secret.clone() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unreadable_credentials_are_not_replaced() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::open(directory.path()).unwrap();
        let load_secret = || Credentials::load_or_create(&store).map(|credentials| credentials.secret);
        assert_eq!(load_secret().unwrap(), load_secret().unwrap());
        // Reading a symlink loop fails even for root.
        std::fs::remove_file(store.get_credentials_path()).unwrap();
        std::os::unix::fs::symlink(store.get_credentials_path(), store.get_credentials_path()).unwrap();
        assert!(load_secret().unwrap_err().to_string().contains("cannot read"));
    }
}
