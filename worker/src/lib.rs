//! The worker: pulls tasks from the coordinator, runs them, and keeps each result until it is confirmed.

mod backends;
mod connection;
mod exec;
mod executor;
mod leases;
mod memory;
mod publisher;
mod runner;
pub mod torch_worker;
mod worker_group;

pub use backends::{GpuOptions, create_backends};
pub use connection::{Connection, Connector};
pub use leases::Worker;
pub use memory::{MemoryBudget, Reservation, get_execution_target};
pub use runner::{EngineRunner, TaskRunner};
pub use worker_group::run_workers;
