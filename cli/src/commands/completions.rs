//! The `completions` command.

use clap_complete::Shell;

use crate::error::Result;
use crate::output::print_line;

/// Print a shell's completion script
#[derive(clap::Args)]
pub struct CompletionsArgs {
    shell: Shell,
}

impl CompletionsArgs {
    pub fn run(self, mut root_command: clap::Command) -> Result<()> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut root_command, "mcctl", &mut script);
        print_line(String::from_utf8_lossy(&script))
    }
}
