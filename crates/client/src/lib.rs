//! The library behind mcctl's front ends: plans, submits and monitors sweeps, and reads their results.
//!
//! This crate prints no output. Operations return values or an [`Error`], and report warnings and download progress as
//! [`Event`]s. Async methods need a multi-threaded tokio runtime.
//!
//! ```no_run
//! use mcctl_client::{Client, ClientOptions, read_sweep_file};
//!
//! # async fn example() -> mcctl_client::Result<()> {
//! let client = Client::new(&ClientOptions::default())?;
//! let file = read_sweep_file("sweep.toml".as_ref())?;
//! let status = client.submit_sweep(client.prepare_sweep(&file).await?).await?;
//! let status = client.wait_for_sweep(status, |_| {}).await?;
//! let results = client.open_sweep(&status.id).await?.load_results()?;
//! # Ok(())
//! # }
//! ```

mod client;
mod cluster_check;
mod control;
mod doctor;
mod error;
mod estimate;
mod event;
mod export;
mod gc;
mod grid_points;
mod inputs;
mod logs;
mod memory;
mod model_progress;
mod pack;
mod remote;
mod report;
mod status;
mod submit;
mod sweep;
mod trials;
mod unpack;
mod wait;
mod watcher;
mod worker_probe;
mod workers;

pub use client::{Client, ClientOptions};
pub use control::ShutdownOutcome;
pub use doctor::{CheckResult, CheckState};
pub use error::{Error, Result, SelectionError};
pub use estimate::SweepEstimate;
pub use event::Event;
pub use export::{ArrayFormat, ExportOptions, TrialCondition};
pub use gc::{GcOptions, GcSummary};
pub use grid_points::find_matching_points;
pub use inputs::{PreparedSweep, read_sweep_file};
pub use logs::{LogEntry, LogOptions, LogReader};
pub use memory::PeakMemory;
pub use model_progress::ModelProgress;
pub use pack::PackSummary;
pub use report::ReportOutcome;
pub use status::CoordinatorSnapshot;
pub use sweep::Sweep;
pub use trials::TrialSampler;
pub use unpack::UnpackedSweep;
pub use wait::check_finished;
pub use watcher::SweepWatcher;
pub use workers::{GpuInfo, WorkerInfo};
