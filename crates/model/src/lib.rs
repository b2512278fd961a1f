//! The back-end-independent definition of the network: its architecture, layers, parameter layout and noise.

mod architecture;
mod choice;
mod layer;
mod network;
mod noise;
mod region;
mod shape;
pub mod weights;

pub use architecture::{Architecture, NoiseKind};
pub use choice::Choice;
pub use layer::LayerInfo;
pub use network::{Block, Head, NORM_EPSILON, NORM_MOMENTUM, Network, Parameter, TensorSource};
pub use noise::{Dropout, Gaussian, Noise};
pub use region::{LayerRegion, RegionPlan, Window};
pub use shape::ImageShape;
