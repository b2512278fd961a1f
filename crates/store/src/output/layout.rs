//! The names of the files and directories that mcctl manages in an output directory.

use std::path::Path;

pub(super) const STAGING_PREFIX: &str = ".mcctl-staging-";
/// The subdirectories of a staging directory.
pub(super) const NEW_FILES_DIRECTORY: &str = "new";
pub(super) const OLD_FILES_DIRECTORY: &str = "old";

/// The properties of one command's output directory.
#[derive(Clone, Copy)]
pub struct OutputKind {
    /// A noun phrase for messages, such as `a report`.
    pub description: &'static str,
    /// The name of the JSON file that contains the checksums.
    pub manifest_name: &'static str,
    /// Lists the files of a previous output that has no checksums. Any that differ from the new files
    /// are moved to a backup directory, because the user may have edited them.
    pub list_unverified_files: fn(&Path) -> Vec<String>,
}
