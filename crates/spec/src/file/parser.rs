//! Parses the text of a sweep file into a [`SweepFile`].

use std::collections::HashSet;
use std::path::Path;

use itertools::Itertools;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::error::{ConfigError, ParseResult, ValueError};
use super::keys::{GRATING_KEYS, IMAGE_SET_KEYS, KEYS, Section};
use super::suggestion::suggest_key;
use super::sweep_file::{Assignment, NamedStimulusSet, SweepFile};
use super::value::{Entry, Value, ValueKind};
use crate::settings::{Settings, StimulusSet};

const MAX_MODELS: u128 = 100_000;

impl SweepFile {
    /// Parses and validates `source_text`. `path` is used for messages, the default name and relative paths.
    pub fn parse(path: &Path, source_text: &str) -> Result<Self, ConfigError> {
        let mut file = Self { path: path.to_owned(), source_text: source_text.to_owned(), ..Self::default() };
        file.parse_document(source_text).map_err(|error| error.into_config_error(path, source_text))?;
        file.validate_cluster()?;
        file.resolve_points().try_for_each(|point| point.validate())?;
        Ok(file)
    }

    fn parse_document(&mut self, source_text: &str) -> ParseResult<()> {
        let root =
            DeTable::parse(source_text).map_err(|error| ValueError {
                span: error.span(),
                problem: format!("this is not valid TOML: {}", error.message().trim()),
                suggested_fix:
                    "use straight quotes for strings, format numbers as 0.5 or 1e-4, and set each key once"
                        .into(),
            })?;
        let root = Value::new(Spanned::new(root.span(), DeValue::Table(root.into_inner())));
        for entry in root.parse_table("")? {
            match entry.key.as_str() {
                "grid" => self.parse_grid(&entry.value)?,
                "variant" => self.parse_variants(&entry.value)?,
                "stimuli" => {
                    let tables = entry.value.parse_table("stimuli")?;
                    self.stimulus_sets = tables.iter().map(parse_stimulus_set).try_collect()?;
                }
                _ => self.base_assignments.extend(flatten_table(
                    "",
                    std::slice::from_ref(entry),
                    Section::Base,
                )?),
            }
        }
        self.settings = build_settings(&self.base_assignments)?;
        self.validate_model_count()
    }

    fn parse_grid(&mut self, grid: &Value) -> ParseResult<()> {
        for Assignment { key, value } in flatten_table("", grid.parse_table("grid")?, Section::Grid)? {
            let name = key.name.as_str();
            if self.axis_names().contains(&name) {
                let problem = format!("`{name}` is in [grid] twice");
                return Err(ValueError::new(&value.span, problem, "remove the duplicate"));
            }
            let items = match value.kind {
                ValueKind::List(items) if !items.is_empty() => items,
                _ => {
                    let fix = "specify a list of at least one value, or remove the axis";
                    return Err(value.create_error(fix).with_key(name));
                }
            };
            let (mut axis_assignments, mut distinct_values) = (Vec::new(), HashSet::new());
            for value in items {
                let mut settings = Settings::default();
                key.set_value(&mut settings, &value).map_err(|error| error.with_key(name))?;
                if distinct_values.insert(key.get_value(&mut settings).to_string()) {
                    axis_assignments.push(Assignment { key, value });
                }
            }
            self.grid_axes.push(axis_assignments);
        }
        Ok(())
    }

    fn parse_variants(&mut self, variants: &Value) -> ParseResult<()> {
        let ValueKind::List(tables) = &variants.kind else {
            let fix = "start each variant with [[variant]], in double brackets";
            return Err(variants.create_error(fix).with_key("variant"));
        };
        let mut variant_names = HashSet::new();
        for table in tables {
            let assignments = flatten_table("", table.parse_table("variant")?, Section::Variant)?;
            let Some(name) = build_settings(&assignments)?.name else {
                let fix = "set `name` to a unique string, such as \"wide\"";
                return Err(ValueError::new(&table.span, "this variant has no `name`", fix));
            };
            if !variant_names.insert(name.clone()) {
                let problem = format!("two variants have the `name` {name:?}");
                return Err(ValueError::new(&table.span, problem, "rename one of the variants"));
            }
            self.variants.push((name, assignments));
        }
        Ok(())
    }

    fn validate_model_count(&self) -> ParseResult<()> {
        let point_count =
            self.grid_axes.iter().fold(1u128, |count, axis| count.saturating_mul(axis.len() as u128));
        let fold_count = self.settings.data.fold_count;
        let model_count =
            point_count.saturating_add(self.variants.len() as u128).saturating_mul(fold_count as u128);
        if model_count <= MAX_MODELS {
            return Ok(());
        }
        let longest_axis = self.grid_axes.iter().max_by_key(|axis| axis.len()).map(|axis| &axis[0]);
        let axis_name = longest_axis.map_or("seed", |assignment| &assignment.key.name);
        Err(ValueError {
            span: longest_axis.map(|assignment| assignment.value.span.clone()),
            problem: format!(
                "the `grid` defines {model_count} models over {fold_count} folds, and the limit is 100,000"
            ),
            suggested_fix: format!("shorten an axis such as `{axis_name}`, or split the sweep"),
        })
    }
}

/// Flattens nested tables into assignments to dotted keys, independent of the TOML syntax used.
fn flatten_table(prefix: &str, entries: &[Entry], section: Section) -> ParseResult<Vec<Assignment>> {
    let mut assignments = Vec::new();
    for Entry { key, key_span, value } in entries {
        let name = format!("{prefix}{key}");
        let nested_entries = match &value.kind {
            ValueKind::Table(entries) if KEYS.has_table(&name) => Some(entries),
            _ => None,
        };
        match KEYS.find_key(&name) {
            // A table such as `train.augment` assigns only its nested keys.
            Some(key) if nested_entries.is_some() && !key.is_optional_table() => {}
            Some(key) if section.allows_key(&name) => {
                assignments.push(Assignment { key, value: value.clone() })
            }
            Some(_) => {
                let problem = format!("`{name}` cannot be set here");
                return Err(ValueError::new(key_span, problem, section.describe_allowed_keys()));
            }
            None if KEYS.has_table(&name) => _ = value.parse_table(&name)?,
            None => {
                return Err(ValueError::new(
                    key_span,
                    format!("unknown key `{name}`"),
                    suggest_key(&name, section),
                ));
            }
        }
        if let Some(entries) = nested_entries {
            assignments.extend(flatten_table(&format!("{name}."), entries, section)?);
        }
    }
    Ok(assignments)
}

/// Applies assignments from outside `[grid]` to the default settings.
fn build_settings(assignments: &[Assignment]) -> ParseResult<Settings> {
    let mut settings = Settings::default();
    for assignment @ Assignment { key, value } in assignments {
        key.set_value(&mut settings, value)
            .map_err(|error| add_grid_hint(error, assignment).with_key(&key.name))?;
    }
    Ok(settings)
}

/// Mentions `[grid]` if a single-valued key is assigned a list, which is probably meant as an axis.
fn add_grid_hint(error: ValueError, Assignment { key, value }: &Assignment) -> ValueError {
    let is_nonempty_list = matches!(&value.kind, ValueKind::List(items) if !items.is_empty());
    if !is_nonempty_list || key.accepts_list() || key.is_optional_table() {
        return error;
    }
    let hint = match Section::Grid.allows_key(&key.name) {
        true => format!("to compare several values, list them in [grid], as \"{}\" = [...]", key.name),
        false => format!("this key cannot be an axis: {}", Section::Grid.describe_allowed_keys()),
    };
    ValueError { suggested_fix: format!("{}; {hint}", error.suggested_fix), ..error }
}

fn parse_stimulus_set(table: &Entry) -> ParseResult<NamedStimulusSet> {
    let table_name = format!("stimuli.{}", table.key);
    let entries = table.value.parse_table(&table_name).map_err(|error| ValueError {
        suggested_fix: "declare a set with a header such as [stimuli.tuning], followed by its keys".into(),
        ..error
    })?;
    let (keys, fix_prefix) = match entries.iter().any(|entry| entry.key == "source") {
        true => (&*IMAGE_SET_KEYS, "a set with a `source` takes"),
        false => (
            &*GRATING_KEYS,
            "set `source` to use image files; without it, the set consists of gratings, and takes",
        ),
    };
    let mut settings = StimulusSet::default();
    for entry in entries {
        let name = format!("{table_name}.{}", entry.key);
        let Some(key) = keys.find_key(&entry.key) else {
            let fix = format!("{fix_prefix} {}", keys.iter().map(|key| &key.name).format(", "));
            return Err(ValueError::new(&entry.key_span, format!("unknown key `{name}`"), fix));
        };
        key.set_value(&mut settings, &entry.value).map_err(|error| error.with_key(&name))?;
    }
    Ok(NamedStimulusSet { name: table.key.clone(), name_span: table.key_span.clone(), settings })
}
