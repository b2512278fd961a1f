//! The libtorch back end, for CUDA GPUs and as a cross-check on the CPU.
//!
//! Feature maps are stored as `[image, row, column, channel]`, and passed to libtorch as permuted views,
//! which selects its channels-last kernels.
//!
//! The modules form layers, each of which imports only from earlier ones:
//!
//! 1. `torch_ffi`, `accelerator`, `fast_paths`, `testing`, `tensors`: bindings and devices
//! 2. `kernels`, `device_context`: kernel launches, and the scheduling of operations
//! 3. `masks`, `execution_plan`, `training_model`, `inference_model`: the network on a device
//! 4. `trainer`, `shuffler`, `sampler`: the operations of `mcctl-backend-api`
//! 5. `self_test`, `backend`

pub mod accelerator;
mod backend;
mod device_context;
mod execution_plan;
mod fast_paths;
mod inference_model;
mod kernels;
mod masks;
mod sampler;
mod self_test;
mod shuffler;
mod tensors;
#[cfg(feature = "testing")]
pub mod testing;
mod torch_ffi;
mod trainer;
mod training_model;

pub use backend::TchBackend;
pub use fast_paths::FastPath;
pub use self_test::ContextPoisoned;
