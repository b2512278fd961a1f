//! The `schema` command.

use crate::error::Result;
use crate::output::print_json;

/// Print the JSON schema of a sweep file, for an editor
#[derive(clap::Args)]
pub struct SchemaArgs {}

impl SchemaArgs {
    pub fn run(self) -> Result<()> {
        print_json(&mcctl_spec::build_schema())
    }
}
