//! Converts decoded arrays, tables and spike times into responses by stimulus, trial and neuron.
//! Nothing here depends on the file format.

pub mod arrays;
pub mod covariates;
pub mod finalize;
pub mod spikes;
pub mod tables;
mod time_bins;
pub mod trials;
mod zero_runs;
