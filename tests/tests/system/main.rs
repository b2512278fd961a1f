//! System tests that run the workspace binaries end to end, over gRPC and NATS connections.

mod commands;
mod corruption;
mod documentation;
mod experiments;
mod faults;
mod format_compatibility;
mod gpus;
mod home_directories;
mod inputs;
mod maintenance;
mod networking;
mod outputs;
mod packs;
mod recordings;
mod security;
mod sweeps;
