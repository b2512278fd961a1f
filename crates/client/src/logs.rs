//! Reads the logs of the coordinator and its workers, merged by timestamp.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use jiff::Timestamp;
use mcctl_proto::wire::stored_file::Directory;

use crate::client::Client;
use crate::error::{Error, Result};

/// The filters of [`Client::open_logs`].
#[derive(Clone, Debug, Default)]
pub struct LogOptions {
    /// The id or name of a sweep that entries must mention. Default: no filter.
    pub sweep_id_or_name: Option<String>,
    /// A worker's name, `coordinator` or `nats`. Default: every log except `nats`.
    pub log_name: Option<String>,
}

/// A timestamped log line, with any continuation lines.
#[derive(Clone, Debug, PartialEq)]
pub struct LogEntry {
    pub log_name: String,
    /// [`Timestamp::MAX`] for output that precedes every timestamp. It sorts last, because it usually explains why a
    /// process could not start.
    pub timestamp: Timestamp,
    pub text: String,
}

/// Reads log entries incrementally.
pub struct LogReader<'a> {
    client: &'a Client,
    sweep_id: Option<String>,
    log_name: Option<String>,
    /// The number of bytes already read from each log.
    read_offsets: HashMap<String, u64>,
    /// Whether the mirror of remote logs was synchronized after the last read.
    is_mirror_synced: bool,
}

impl Client {
    /// Opens a reader at the start of the logs.
    pub async fn open_logs(&self, options: &LogOptions) -> Result<LogReader<'_>> {
        let sweep_id = match &options.sweep_id_or_name {
            Some(id_or_name) => {
                Some(self.find_sweep(&self.read_journal().await?, id_or_name)?.submission.id.clone())
            }
            None => None,
        };
        self.sync_mirror(Directory::Logs).await?;
        if let Some(name) = &options.log_name
            && !self.store().list_log_names().is_ok_and(|log_names| log_names.contains(name))
        {
            return Err(Error::UnknownLog {
                name: name.clone(),
                directory: self.store().get_logs_directory(),
            });
        }
        let log_name = options.log_name.clone();
        Ok(LogReader {
            client: self,
            sweep_id,
            log_name,
            read_offsets: HashMap::new(),
            is_mirror_synced: true,
        })
    }
}

impl LogReader<'_> {
    /// Returns the entries that were appended since the previous call, in timestamp order.
    pub async fn read_new_entries(&mut self) -> Result<Vec<LogEntry>> {
        if !std::mem::take(&mut self.is_mirror_synced) {
            self.client.sync_mirror(Directory::Logs).await?;
        }
        let (store, mut entries) = (self.client.store(), Vec::new());
        for log_name in store.list_log_names()? {
            if self.log_name.as_ref().map_or(log_name != "nats", |requested_name| *requested_name == log_name)
            {
                let offset = self.read_offsets.entry(log_name.clone()).or_default();
                let log_text =
                    read_complete_lines(&store.get_log_path(&log_name), offset).unwrap_or_default();
                let mentions_sweep =
                    |entry: &LogEntry| self.sweep_id.as_ref().is_none_or(|id| entry.text.contains(id));
                entries.extend(parse_entries(&log_name, &log_text).into_iter().filter(mentions_sweep));
            }
        }
        entries.sort_by_key(|entry| entry.timestamp);
        Ok(entries)
    }
}

/// Reads the newline-terminated lines after `offset`, and advances it. Restarts from 0 if the file was rotated.
fn read_complete_lines(path: &Path, offset: &mut u64) -> io::Result<String> {
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    if file.metadata()?.len() < *offset {
        *offset = 0;
    }
    file.seek(SeekFrom::Start(*offset))?;
    file.read_to_end(&mut bytes)?;
    bytes.truncate(bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |index| index + 1));
    *offset += bytes.len() as u64;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Appends each line without a timestamp to the preceding entry.
fn parse_entries(log_name: &str, log_text: &str) -> Vec<LogEntry> {
    let mut entries: Vec<LogEntry> = Vec::new();
    for line in log_text.lines() {
        match (line.split(' ').next().and_then(|token| token.parse().ok()), entries.last_mut()) {
            (None, Some(entry)) => entry.text.extend(["\n  ", line]),
            (timestamp, _) => entries.push(LogEntry {
                log_name: log_name.into(),
                timestamp: timestamp.unwrap_or(Timestamp::MAX),
                text: line.into(),
            }),
        }
    }
    entries
}
