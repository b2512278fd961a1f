//! Preprocesses and analyzes recordings, and compares them with sweeps. This crate prints no output.
//!
//! ```no_run
//! use mcctl_analysis::{AnalyzeOptions, PreprocessOptions, analyze_recording, load_recording};
//!
//! # fn example() -> mcctl_analysis::Result<()> {
//! let preprocess_options = PreprocessOptions { min_rate: Some(0.5), ..Default::default() };
//! let recording = load_recording("counts.npy".as_ref(), &preprocess_options)?;
//! let analyzed = analyze_recording(recording, &AnalyzeOptions { is_basic: true, ..Default::default() })?;
//! # Ok(())
//! # }
//! ```

mod analyze;
mod compare;
mod error;
mod labels;
mod memory;
mod preprocess;

pub use analyze::{AnalyzeOptions, analyze_files, analyze_recording};
pub use compare::{CompareOptions, SamplingProgress, StimulusOrder, compare_recording};
pub use error::{CompareError, Error, MemoryShortage, RecordingError, Result};
pub use preprocess::{
    Detrend, PreprocessOptions, PreprocessedRecording, load_recording, preprocess_recording,
};
