//! Appends records to the journal.

use std::fs::{File, OpenOptions};
use std::io::{Seek, SeekFrom, Write};
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, Result};

use crate::file_io::sync_parent_directory;
use crate::frame::append_frame;
use crate::journal::{JournalPosition, JournalVisitor};
use crate::{Generation, JournalIndex, Record, Store};

/// Appends to the journal segment of one generation. Commits fail once that generation is superseded.
pub struct JournalWriter {
    store: Store,
    pub(crate) generation: Generation,
    /// Opened by the first commit, so that an idle coordinator creates no segment.
    file: Option<File>,
}

impl JournalWriter {
    /// Creates a writer for `generation`, which this process must have claimed.
    pub fn new(store: &Store, generation: Generation) -> Self {
        Self { store: store.clone(), generation, file: None }
    }

    /// Writes `records` durably with one sync, and only then applies them to `journal_index`.
    pub fn commit(&mut self, records: Vec<Record>, journal_index: &mut JournalIndex) -> Result<()> {
        if records.is_empty() {
            return Ok(());
        }
        let segment_number = self.generation.number;
        self.generation.ensure_current()?;
        let file = match &mut self.file {
            Some(file) => file,
            unopened_file => {
                let path = self.store.get_segment_path(segment_number);
                let file = OpenOptions::new().append(true).create(true).mode(0o600).open(&path)?;
                sync_parent_directory(&path)?;
                unopened_file.insert(file)
            }
        };
        let start_offset = file.seek(SeekFrom::End(0))?;
        let (mut frames, mut positions) = (Vec::new(), Vec::new());
        for record in &records {
            positions.push(JournalPosition { segment_number, offset: start_offset + frames.len() as u64 });
            append_frame(record, &mut frames)?;
        }
        file.write_all(&frames).and_then(|()| file.sync_data()).context("cannot write the journal")?;
        self.generation.ensure_current()?;
        for (record, position) in records.into_iter().zip(positions) {
            journal_index.apply_record(record, position);
        }
        Ok(())
    }

    /// Like [`Self::commit`], but frees reserved space if the disk is full.
    pub fn commit_with_reserve(
        &mut self,
        records: Vec<Record>,
        journal_index: &mut JournalIndex,
    ) -> Result<()> {
        self.store.clone().write_with_reserve(|| self.commit(records.clone(), journal_index))
    }

    /// Closes the segment so that the next commit reopens it, in case the file was replaced.
    pub(crate) fn close_segment(&mut self) {
        self.file = None;
    }
}
