//! The value types of `[cluster.slurm]` and `[cluster.kubernetes]`, which follow those systems' syntax.

use std::collections::BTreeMap;

use serde_json::{Map, Value as Json, json};

use super::error::ParseResult;
use super::value::{Value, ValueKind};
use super::value_type::{ValueType, build_string_schema, build_union_schema};

const MAX_LIST_LENGTH: usize = 1000;
const MAX_TIME_LIMIT_MINUTES: u64 = 365 * 24 * 60;
const MIN_MEMORY_MIB: f64 = 32.0;
const MAX_MEMORY_MIB: f64 = 1e9;

impl ValueType<u64> {
    /// A size with a unit, converted to MiB. Slurm's `G` and Kubernetes' `Gi` are equivalent.
    pub fn memory_mib() -> Self {
        let value_type = Self::new(build_string_schema(), |value| {
            let mib = value.parse_string().ok().and_then(|text| parse_memory_mib(&text));
            let mib =
                mib.filter(|mib| (MIN_MEMORY_MIB..MAX_MEMORY_MIB).contains(mib)).map(|mib| mib.ceil() as u64);
            mib.ok_or_else(|| value.create_error("specify a size with a unit, such as \"8G\" or \"1500M\""))
        });
        Self { to_json: |mib| json!(format!("{mib}M")), ..value_type }
    }

    /// A number of minutes, or a string in the syntax of `sbatch --time`.
    pub fn time_limit_minutes() -> Self {
        const SUGGESTED_FIX: &str =
            "specify \"HOURS:MINUTES:SECONDS\" or \"DAYS-HOURS\" in quotes, or a number of minutes";
        let integer_type = Self::integer(1..=MAX_TIME_LIMIT_MINUTES);
        Self::new(build_union_schema(integer_type.schema, build_string_schema()), move |value| {
            let minutes =
                (integer_type.parse)(value).ok().or_else(|| parse_slurm_minutes(&value.parse_string().ok()?));
            minutes
                .filter(|minutes| (1..=MAX_TIME_LIMIT_MINUTES).contains(minutes))
                .ok_or_else(|| value.create_error(SUGGESTED_FIX))
        })
    }
}

impl ValueType<Vec<String>> {
    /// Strings of shell commands, split into lines.
    pub fn shell_lines() -> Self {
        Self::from_string_splitter(|value| match &value.kind {
            ValueKind::String(text) if !text.contains('\0') => Ok(text.lines().map(str::to_owned).collect()),
            _ => Err(value.create_error("specify shell commands as strings, such as [\"module load cuda\"]")),
        })
    }

    /// Strings of options, split into arguments by shell quoting rules. No shell evaluates them.
    pub fn sbatch_options() -> Self {
        Self::from_string_splitter(|value| match shlex::split(&value.parse_string()?) {
            Some(arguments) if arguments.first().is_some_and(|argument| argument.starts_with('-')) => {
                Ok(arguments)
            }
            _ => {
                Err(value.create_error("specify options in sbatch's syntax, such as [\"--constraint=a100\"]"))
            }
        })
    }

    fn from_string_splitter(split_string: fn(&Value) -> ParseResult<Vec<String>>) -> Self {
        Self::new(build_string_schema(), split_string)
            .into_list_or_empty(MAX_LIST_LENGTH)
            .map(|string_lists| string_lists.concat())
    }
}

impl ValueType<Map<String, Json>> {
    /// An arbitrary table, converted to JSON.
    pub fn object() -> Self {
        Self::new(json!({ "type": "object" }), parse_object)
    }
}

impl ValueType<Vec<Map<String, Json>>> {
    /// A possibly empty list of arbitrary tables.
    pub fn object_list() -> Self {
        ValueType::object().into_list_or_empty(MAX_LIST_LENGTH)
    }
}

impl ValueType<BTreeMap<String, String>> {
    /// A table of Kubernetes labels, whose values are converted to strings.
    pub fn labels() -> Self {
        ValueType::object().map(|object| {
            let format_label = |value: Json| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            object.into_iter().map(|(key, value)| (key, format_label(value))).collect()
        })
    }
}

fn parse_memory_mib(text: &str) -> Option<f64> {
    let text = text.to_uppercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic)?);
    let unit = unit.trim().trim_end_matches('B').trim_end_matches('I');
    let exponent = ["M", "G", "T"].iter().position(|&prefix| prefix == unit)?;
    Some(number.trim().parse::<f64>().ok()? * 1024f64.powi(exponent as i32))
}

/// Rejects `MINUTES:SECONDS`, because a value such as "4:00" is easily mistaken for `HOURS:MINUTES`.
fn parse_slurm_minutes(text: &str) -> Option<u64> {
    let (days, time) = text.split_once('-').map_or((None, text), |(days, time)| (Some(days), time));
    let parse_field = |field: &str| field.trim().parse::<u32>().ok().map(u64::from);
    let fields = time.split(':').map(parse_field).collect::<Option<Vec<_>>>()?;
    let total_seconds = match (days, &fields[..]) {
        (None, [minutes]) => 60 * minutes,
        (_, [_, _, _]) | (Some(_), [_] | [_, _]) => {
            fields.iter().zip([3600, 60, 1]).map(|(field, unit_seconds)| field * unit_seconds).sum()
        }
        _ => return None,
    };
    Some(days.map_or(Some(0), parse_field)? * 24 * 60 + total_seconds.div_ceil(60))
}

fn parse_object(value: &Value) -> ParseResult<Map<String, Json>> {
    match &value.kind {
        ValueKind::Table(entries) => {
            entries.iter().map(|entry| Ok((entry.key.clone(), convert_to_json(&entry.value)?))).collect()
        }
        _ => Err(value.create_error("specify a table, such as { key = \"value\" }")),
    }
}

fn convert_to_json(value: &Value) -> ParseResult<Json> {
    Ok(match &value.kind {
        ValueKind::Integer(_) => json!(value.parse_integer::<i64>(0..=i64::MAX as u64)?),
        ValueKind::Float(number) => json!(number),
        ValueKind::String(text) => json!(text),
        ValueKind::Boolean(flag) => json!(flag),
        ValueKind::List(items) => items.iter().map(convert_to_json).collect::<ParseResult<_>>()?,
        ValueKind::Table(_) => parse_object(value)?.into(),
        ValueKind::Unsupported(_) => return Err(value.create_error("specify the value as a quoted string")),
    })
}
