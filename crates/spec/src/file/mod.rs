//! Parses and validates sweep files.
//!
//! Every key is defined in `keys`, from which the parser, its errors and the JSON schema are derived.

mod cluster_values;
mod error;
mod key_table;
mod keys;
mod parser;
mod portable;
mod schema;
mod setting_values;
mod suggestion;
mod sweep_file;
mod validation;
mod value;
mod value_type;

pub use error::ConfigError;
pub use schema::build_schema;
pub use sweep_file::{ResolvedPoint, SweepFile};
