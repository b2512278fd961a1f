//! Text log files: one for the coordinator, one for NATS, and one for each worker.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use crate::Store;
use crate::file_io::ignore_not_found;

// Home directories often have quotas on both file count and size.
const MAX_WORKER_LOGS: usize = 200;
const MAX_LOG_BYTES: u64 = 16 << 20;
const WORKER_LOG_PREFIXES: [&str; 2] = ["local-", "slurm-"];
const TAIL_BYTES: u64 = 2000;
const TAIL_LINE_COUNT: usize = 8;

impl Store {
    /// Returns the path of the log `log_name`.
    pub fn get_log_path(&self, log_name: &str) -> PathBuf {
        self.get_logs_directory().join(format!("{log_name}.log"))
    }

    /// Opens a log for appending, after rotating it if it is too large and removing the oldest worker logs.
    pub fn open_log(&self, log_name: &str) -> io::Result<File> {
        let path = self.get_log_path(log_name);
        if fs::metadata(&path).is_ok_and(|metadata| metadata.len() > MAX_LOG_BYTES) {
            fs::rename(&path, self.get_log_path(&format!("{log_name}-earlier")))?;
        }
        let is_worker_log =
            |log_name: &&String| WORKER_LOG_PREFIXES.iter().any(|prefix| log_name.starts_with(prefix));
        for expired_name in self.list_log_names()?.iter().filter(is_worker_log).rev().skip(MAX_WORKER_LOGS) {
            ignore_not_found(fs::remove_file(self.get_log_path(expired_name)))?;
        }
        OpenOptions::new().append(true).create(true).mode(0o600).open(path)
    }

    /// Returns the names of all logs, sorted by modification time, oldest first.
    pub fn list_log_names(&self) -> io::Result<Vec<String>> {
        let entries =
            ignore_not_found(fs::read_dir(self.get_logs_directory()))?.into_iter().flatten().flatten();
        let mut logs = Vec::from_iter(entries.filter_map(|entry| {
            Some((
                entry.metadata().ok()?.modified().ok()?,
                entry.file_name().to_str()?.strip_suffix(".log")?.to_owned(),
            ))
        }));
        logs.sort();
        Ok(logs.into_iter().map(|(_, log_name)| log_name).collect())
    }

    /// Returns up to `TAIL_LINE_COUNT` final lines of a log for error messages, or an empty string if it is unreadable.
    pub fn read_log_tail(&self, log_name: &str) -> String {
        let mut bytes = Vec::new();
        _ = File::open(self.get_log_path(log_name)).and_then(|mut file| {
            file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(TAIL_BYTES)))?;
            file.read_to_end(&mut bytes)
        });
        let tail_text = String::from_utf8_lossy(&bytes);
        let lines = Vec::from_iter(tail_text.lines());
        lines[lines.len().saturating_sub(TAIL_LINE_COUNT)..].join("\n")
    }
}
