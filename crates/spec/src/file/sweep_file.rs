//! A parsed sweep file, and the expansion of its grid and variants.

use std::fmt::Display;
use std::ops::Range;
use std::path::{Path, PathBuf};

use itertools::Itertools;

use super::error::{ConfigError, ValueError};
use super::key_table::KeyDefinition;
use super::value::Value;
use crate::settings::{Settings, StimulusSet};

/// A sweep file that has passed all validation that does not depend on its data.
#[derive(Default)]
pub struct SweepFile {
    pub(super) path: PathBuf,
    pub(super) source_text: String,
    pub(super) settings: Settings,
    /// The assignments outside `[grid]` and `[[variant]]`.
    pub(super) base_assignments: Vec<Assignment>,
    /// The distinct values of each axis. No axis is empty.
    pub(super) grid_axes: Vec<Vec<Assignment>>,
    pub(super) variants: Vec<(String, Vec<Assignment>)>,
    pub(super) stimulus_sets: Vec<NamedStimulusSet>,
}

/// The settings of one grid point or variant.
pub struct ResolvedPoint<'a> {
    pub settings: Settings,
    /// The variant's name, or `None` for a grid point.
    pub variant_name: Option<&'a str>,
    file: &'a SweepFile,
    overrides: Vec<&'a Assignment>,
}

/// One `key = value` pair in the file.
pub(super) struct Assignment {
    pub key: &'static KeyDefinition<Settings>,
    pub value: Value,
}

/// A `[stimuli.NAME]` table.
pub(super) struct NamedStimulusSet {
    pub name: String,
    pub name_span: Range<usize>,
    pub settings: StimulusSet,
}

impl SweepFile {
    /// Returns the settings outside `[grid]` and `[[variant]]`.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Returns the file's source text.
    pub fn source_text(&self) -> &str {
        &self.source_text
    }

    /// Returns the value of `name`, which defaults to the file stem.
    pub fn name(&self) -> String {
        let get_stem = || self.path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        self.settings.name.clone().unwrap_or_else(get_stem)
    }

    /// Returns the keys of `[grid]`, in source order.
    pub fn axis_names(&self) -> impl Iterator<Item = &'static str> {
        self.grid_axes.iter().map(|axis| axis[0].key.name.as_str())
    }

    /// Whether the file sets the dotted `key` outside `[grid]` and `[[variant]]`.
    pub fn is_key_set(&self, key: &str) -> bool {
        self.base_assignments.iter().any(|assignment| assignment.key.name == key)
    }

    /// Resolves `path` relative to the file's directory, and expands a leading `~`.
    pub fn resolve_path(&self, path: &Path) -> PathBuf {
        match (path.strip_prefix("~"), std::env::home_dir()) {
            (Ok(relative_path), Some(home_directory)) => home_directory.join(relative_path),
            _ => self.path.parent().unwrap_or(Path::new("")).join(path),
        }
    }

    /// Returns the grid points, with the last axis varying fastest, followed by the variants.
    pub fn resolve_points(&self) -> impl Iterator<Item = ResolvedPoint<'_>> {
        let points = self.grid_axes.iter().multi_cartesian_product().map(|overrides| (None, overrides));
        let variants =
            self.variants.iter().map(|(name, overrides)| (Some(name.as_str()), overrides.iter().collect()));
        points.chain(variants).map(|(variant, overrides)| self.resolve_point(variant, overrides))
    }

    /// Returns the `[stimuli.NAME]` table whose name is `name`.
    pub fn find_stimulus_set(&self, name: &str) -> Option<&StimulusSet> {
        self.find_named_stimulus_set(name).map(|set| &set.settings)
    }

    /// Creates an error at the line that sets `key`, or without a line if the file does not set it.
    pub fn create_error(&self, key: &str, problem: impl Into<String>, fix: impl Into<String>) -> ConfigError {
        self.resolve_point(None, Vec::new()).create_error(&[key], problem, fix)
    }

    /// Creates an error at the header of the `[stimuli.NAME]` table called `name`.
    pub fn create_stimulus_set_error(
        &self,
        name: &str,
        problem: impl Display,
        fix: impl Into<String>,
    ) -> ConfigError {
        let span = self.find_named_stimulus_set(name).map(|set| set.name_span.clone());
        ValueError { span, problem: format!("`stimuli.{name}`: {problem}"), suggested_fix: fix.into() }
            .into_config_error(&self.path, &self.source_text)
    }

    fn find_named_stimulus_set(&self, name: &str) -> Option<&NamedStimulusSet> {
        self.stimulus_sets.iter().find(|set| set.name == name)
    }

    fn resolve_point<'a>(
        &'a self,
        variant_name: Option<&'a str>,
        overrides: Vec<&'a Assignment>,
    ) -> ResolvedPoint<'a> {
        let mut settings = self.settings.clone();
        for Assignment { key, value } in &overrides {
            // The parser has already validated every assignment.
            _ = key.set_value(&mut settings, value);
        }
        ResolvedPoint { settings, variant_name, file: self, overrides }
    }
}

impl ResolvedPoint<'_> {
    /// Returns this point's value on each axis of the grid.
    pub(crate) fn into_axis_values(mut self) -> Vec<serde_json::Value> {
        self.file.grid_axes.iter().map(|axis| axis[0].key.get_value(&mut self.settings)).collect()
    }

    /// Creates an error at the line of the first of `keys` that is set for this point.
    pub fn create_error(
        &self,
        keys: &[&str],
        problem: impl Into<String>,
        fix: impl Into<String>,
    ) -> ConfigError {
        let find_assignment = |key: &&str| {
            self.overrides
                .iter()
                .copied()
                .chain(&self.file.base_assignments)
                .find(|assignment| assignment.key.name == *key)
        };
        let variant_suffix =
            self.variant_name.map(|name| format!(" (in the variant {name:?})")).unwrap_or_default();
        let span = keys.iter().find_map(find_assignment).map(|assignment| assignment.value.span.clone());
        ValueError { span, problem: problem.into() + &variant_suffix, suggested_fix: fix.into() }
            .into_config_error(&self.file.path, &self.file.source_text)
    }
}
