//! The `init` command.

use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::anyhow;

use crate::error::{CommandError, Result};
use crate::output::{print_note, write_new_file};

/// Write a commented sweep file
#[derive(clap::Args)]
pub struct InitArgs {
    /// The file to create
    #[arg(value_name = "FILE", default_value = "sweep.toml")]
    output_path: PathBuf,
    #[arg(long, value_name = "NAME", default_value = "demo")]
    preset: Preset,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Preset {
    /// Every key, on built-in gratings: runs in under a minute
    Demo,
    /// A reduced version of the study on CIFAR-10: runs in minutes on a laptop
    Quick,
    /// The paper's main figures, over six folds
    Paper,
    /// The paper's supplement, which reuses the results of `paper`
    Supplement,
}

impl InitArgs {
    pub fn run(self) -> Result<()> {
        let sweep_toml = match self.preset {
            Preset::Demo => include_str!("../../presets/demo.toml"),
            Preset::Quick => include_str!("../../presets/quick.toml"),
            Preset::Paper => include_str!("../../presets/paper.toml"),
            Preset::Supplement => include_str!("../../presets/supplement.toml"),
        };
        let displayed_path = self.output_path.display();
        write_new_file(&self.output_path, sweep_toml).map_err(|error| {
            CommandError::from_invalid_input(match error.kind() {
                ErrorKind::AlreadyExists => {
                    anyhow!("{displayed_path} exists already; remove it, or specify another path")
                }
                _ => anyhow!("cannot write {displayed_path}: {error}"),
            })
        })?;
        print_note(format!("Wrote {displayed_path}. Next: mcctl run {displayed_path} --out report"));
        Ok(())
    }
}
