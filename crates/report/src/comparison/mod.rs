//! The report of `mcctl compare`.

mod figures;
mod ranking;
mod report;

pub use ranking::{Candidate, Comparison};
