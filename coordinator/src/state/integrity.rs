//! The cached result of scanning the store for corruption.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use mcctl_spec::Status;
use mcctl_store::{IntegrityChecker, JournalIndex};

use crate::scheduler::Time;

/// The result of a scan. It is cached because a scan's cost grows with the store, and `status` must stay
/// fast.
#[derive(Default)]
pub struct IntegrityScan {
    /// The status of each sweep with missing or corrupt results, by sweep id.
    pub corrupt_sweeps: HashMap<String, Status>,
    /// Descriptions of the corruption that no sweep references.
    pub store_corruption: Vec<String>,
    pub duration: Duration,
    pub end_time: Time,
}

impl IntegrityScan {
    /// Scans the store, starting at the coordinator's time `now`.
    pub fn run(journal_index: &JournalIndex, now: Time) -> Self {
        let start_time = Instant::now();
        let statuses = IntegrityChecker::with_listing(journal_index).list_damaged_sweeps();
        let corrupt_sweeps = statuses.into_iter().map(|status| (status.id.clone(), status)).collect();
        let store_corruption = journal_index.describe_corruption();
        let duration = start_time.elapsed();
        Self { corrupt_sweeps, store_corruption, duration, end_time: now + duration }
    }
}
