//! One module per command.

pub mod analyze;
pub mod cancel;
pub mod compare;
pub mod completions;
pub mod coordinator;
pub mod doctor;
pub mod export;
pub mod gc;
pub mod init;
pub mod logs;
pub mod man;
pub mod metrics;
pub mod pack;
pub mod plan;
pub mod report;
pub mod retry;
pub mod run;
pub mod schema;
pub mod shutdown;
pub mod status;
pub mod submit;
pub mod unpack;
pub mod wait;
pub mod workers;
