//! Stimulus sets: read from files, or rendered from parameters.

mod gratings;
mod images;
mod parameters;
mod reader;
mod set;

pub use gratings::{GratingAxes, render_gratings};
pub use images::StimulusImages;
pub use reader::read_stimuli;
pub use set::StimulusSet;
