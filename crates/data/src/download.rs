//! Downloads a file into a cache directory and verifies its checksum.
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};
use ureq::tls::{RootCerts, TlsConfig};

/// A downloadable file with its expected size and checksum.
#[derive(Clone, Copy, Debug)]
pub struct Download<'a> {
    pub url: &'a str,
    pub file_name: &'a str,
    pub size_bytes: u64,
    /// In lowercase hexadecimal.
    pub sha256: &'a str,
}

impl Download<'_> {
    /// Returns the file's path in `cache_directory` if a copy with the expected checksum exists.
    pub fn find_cached_file(&self, cache_directory: &Path) -> Option<PathBuf> {
        let path = cache_directory.join(self.file_name);
        let checksum = copy_and_hash(File::open(&path).ok()?, io::sink(), |_| ()).ok()?;
        (checksum == self.sha256).then_some(path)
    }

    /// Downloads the file into `cache_directory`, calling `report_progress` with the cumulative byte count.
    /// The file is atomically renamed to its final path after its checksum has been verified.
    pub fn fetch_file(&self, cache_directory: &Path, report_progress: impl FnMut(u64)) -> Result<PathBuf> {
        fs::create_dir_all(cache_directory)?;
        let mut temporary_file = tempfile::NamedTempFile::new_in(cache_directory)?;
        let download_and_hash = || -> Result<String> {
            let config = ureq::Agent::config_builder()
                .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
                .timeout_connect(Some(Duration::from_secs(30)))
                .timeout_recv_response(Some(Duration::from_secs(60)))
                .timeout_recv_body(Some(Duration::from_secs(3 * 3600)));
            let body = config.build().new_agent().get(self.url).call()?.into_body().into_reader();
            Ok(copy_and_hash(body.take(self.size_bytes + 1), &mut temporary_file, report_progress)?)
        };
        let checksum = download_and_hash().with_context(|| format!("cannot download {}", self.url))?;
        ensure!(
            checksum == self.sha256,
            "{} has the SHA-256 checksum {checksum}, expected {}",
            self.url,
            self.sha256
        );
        let path = cache_directory.join(self.file_name);
        temporary_file.persist(&path)?;
        Ok(path)
    }
}

fn copy_and_hash(
    mut reader: impl Read,
    mut writer: impl Write,
    mut report_progress: impl FnMut(u64),
) -> io::Result<String> {
    let (mut hasher, mut buffer, mut total_bytes) = (Sha256::new(), vec![0; 1 << 16], 0);
    loop {
        let byte_count = reader.read(&mut buffer)?;
        if byte_count == 0 {
            return Ok(hex::encode(hasher.finalize()));
        }
        hasher.update(&buffer[..byte_count]);
        writer.write_all(&buffer[..byte_count])?;
        total_bytes += byte_count as u64;
        report_progress(total_bytes);
    }
}
