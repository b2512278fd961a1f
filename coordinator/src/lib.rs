//! Schedules tasks, launches workers and commits results.
//!
//! `scheduler` is a state machine with no I/O, and `state` connects it to the journal. `driver` runs both on
//! one thread. The gRPC service (`rpc`), the NATS consumer (`collector`) and the launchers (`launch`)
//! communicate with that thread only by sending it an `event::Event`.

mod binaries;
mod collector;
mod credentials;
mod driver;
mod event;
mod launch;
mod listener;
mod mode;
mod retention;
mod rpc;
mod scheduler;
mod serve;
mod startup;
mod state;

pub use binaries::{count_unstaged_bytes, find_nats_binary, find_worker_binary};
pub use launch::{DryRunResult, dry_run_submit, preview_submission};
pub use mode::{LOG_NAME, Mode};
pub use rpc::{encode_gc_report, resolve_stored_path};
pub use serve::run_coordinator;
pub use startup::{connect_or_start, try_connect};
