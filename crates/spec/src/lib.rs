//! The definition of a sweep: the sweep file parser, the planner, and task ids.

mod augmentation;
mod cluster;
pub mod codec;
mod cost;
mod digest;
mod file;
pub mod memory;
mod plan;
mod plan_inputs;
mod planner;
pub mod settings;
mod status;
mod stimuli;
mod task;
mod task_kind;

pub use augmentation::Augmentation;
pub use cost::CostModel;
pub use digest::{Digest, TaskId};
pub use file::{ConfigError, ResolvedPoint, SweepFile, build_schema};
pub use mcctl_backend_api::{Hardware, OptimizerConfig};
pub use mcctl_model::{Architecture, ImageShape, LayerInfo};
pub use mcctl_random as random;
pub use plan::{DataSummary, GridPoint, Hashed, Model, Plan, Run, Schedule, TaskIndex, TaskOperation};
pub use plan_inputs::PlanInputs;
pub use status::{DIVERGED_MESSAGE, Failure, State, Status, Workload};
pub use stimuli::{StimulusStep, StimulusTable, find_parameter_steps};
pub use task::{
    Analysis, Checkpoint, Measurement, Split, Stimuli, StimulusConfig, Task, TaskOutput, TaskPayload,
    TaskResult, TrainingConfig, WeightSource,
};
pub use task_kind::TaskKind;

/// The version of mcctl.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
