//! The `man` command.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::CommandFactory;
use mcctl_spec::VERSION;
use mcctl_store::{OutputDirectory, OutputKind};
use serde_json::json;

use crate::error::{CommandError, Result};

const MAN_PAGES_OUTPUT: OutputKind = OutputKind {
    description: "the man pages",
    manifest_name: ".mcctl-man.json",
    list_unverified_files: list_generated_pages,
};
/// The start of every page that clap_mangen generates for mcctl.
const PREAMBLE: &str = ".ie \\n(.g .ds Aq \\(aq\n.el .ds Aq '\n.TH mcctl";

/// Write a man page for each command
#[derive(clap::Args)]
pub struct ManArgs {
    /// The output directory, such as ~/.local/share/man/man1
    #[arg(long = "out", value_name = "DIR")]
    output_directory: PathBuf,
}

impl ManArgs {
    pub fn run(self) -> Result<()> {
        self.write_pages()
            .with_context(|| format!("cannot write to {}", self.output_directory.display()))
            .map_err(CommandError::from_invalid_input)
    }

    fn write_pages(&self) -> anyhow::Result<()> {
        let temporary_directory = tempfile::tempdir()?;
        clap_mangen::generate_to(crate::Command::command(), temporary_directory.path())?;
        let mut output = OutputDirectory::open(&self.output_directory, MAN_PAGES_OUTPUT)?;
        for entry in fs::read_dir(temporary_directory.path())? {
            let entry = entry?;
            output.write(&entry.file_name().to_string_lossy(), &fs::read(entry.path())?)?;
        }
        output.commit(json!({ "mcctl": VERSION })).map(drop)
    }
}

/// Lists the pages in `directory` that were generated without a manifest.
fn list_generated_pages(directory: &Path) -> Vec<String> {
    let root_command = crate::Command::command();
    let page_names =
        root_command.get_subcommands().map(|subcommand| format!("mcctl-{}.1", subcommand.get_name()));
    let is_generated = |page_name: &String| {
        fs::read_to_string(directory.join(page_name)).is_ok_and(|text| text.starts_with(PREAMBLE))
    };
    page_names.chain(["mcctl.1".into()]).filter(is_generated).collect()
}
