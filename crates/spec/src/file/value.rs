//! TOML values with their source spans, and conversions to primitive types.

use std::ops::{Range, RangeInclusive};

use itertools::Itertools;
use toml::Spanned;
use toml::de::DeValue;

use super::error::{ParseResult, ValueError};

/// A TOML value, and its byte range in the file.
#[derive(Clone, Debug)]
pub(super) struct Value {
    pub span: Range<usize>,
    pub kind: ValueKind,
}

/// The type and contents of a [`Value`].
#[derive(Clone, Debug)]
pub(super) enum ValueKind {
    Integer(i128),
    Float(f64),
    String(String),
    Boolean(bool),
    List(Vec<Value>),
    /// The entries in source order.
    Table(Vec<Entry>),
    /// A value that no key accepts, with its description for error messages.
    Unsupported(&'static str),
}

/// A key-value pair of a TOML table.
#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub key: String,
    pub key_span: Range<usize>,
    pub value: Value,
}

impl Value {
    pub fn new(value: Spanned<DeValue>) -> Self {
        let span = value.span();
        let kind = match value.into_inner() {
            DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
                .map_or(ValueKind::Unsupported("an integer of more than 128 bits"), ValueKind::Integer),
            DeValue::Float(number) => {
                number.as_str().parse().map_or(ValueKind::Unsupported("a malformed number"), ValueKind::Float)
            }
            DeValue::String(text) => ValueKind::String(text.into_owned()),
            DeValue::Boolean(value) => ValueKind::Boolean(value),
            DeValue::Datetime(_) => ValueKind::Unsupported("a date"),
            DeValue::Array(items) => ValueKind::List(items.into_iter().map(Self::new).collect()),
            DeValue::Table(table) => ValueKind::Table(
                table
                    .into_iter()
                    .map(|(key, value)| Entry {
                        key_span: key.span(),
                        key: key.into_inner().into_owned(),
                        value: Self::new(value),
                    })
                    .sorted_by_key(|entry| entry.key_span.start)
                    .collect(),
            ),
        };
        Self { span, kind }
    }

    /// Returns the error `cannot be VALUE`, to which the caller adds the key's name.
    pub fn create_error(&self, fix: impl Into<String>) -> ValueError {
        let value_description = match &self.kind {
            ValueKind::Integer(number) => number.to_string(),
            ValueKind::Float(number) => format!("{number:?}"),
            ValueKind::String(text) => format!("the string {:?}", text.chars().take(60).collect::<String>()),
            ValueKind::Boolean(value) => value.to_string(),
            ValueKind::List(items) if items.is_empty() => "an empty list".into(),
            ValueKind::List(_) => "a list".into(),
            ValueKind::Table(_) => "a table".into(),
            ValueKind::Unsupported(description) => (*description).into(),
        };
        ValueError::new(&self.span, format!("cannot be {value_description}"), fix)
    }

    /// Also accepts floats with integer values, such as `1e4` and `10.0`.
    pub fn parse_integer<T: TryFrom<i128>>(&self, range: RangeInclusive<u64>) -> ParseResult<T> {
        let number = match self.kind {
            ValueKind::Integer(number) => Some(number),
            ValueKind::Float(number) if number.fract() == 0.0 => Some(number as i128),
            _ => None,
        };
        let (min, max) = range.into_inner();
        let number = number.filter(|number| (i128::from(min)..=i128::from(max)).contains(number));
        number
            .and_then(|number| number.try_into().ok())
            .ok_or_else(|| self.create_error(format!("specify an integer from {min} to {max}")))
    }

    pub fn parse_number(&self, range: RangeInclusive<f64>) -> ParseResult<f64> {
        let number = match self.kind {
            ValueKind::Integer(number) => number as f64,
            ValueKind::Float(number) => number,
            _ => f64::NAN,
        };
        if !range.contains(&number) {
            return Err(self.create_error(format!(
                "specify a number from {:?} to {:?}",
                range.start(),
                range.end()
            )));
        }
        // Normalizes -0.0 to 0.0, since they would hash to different task ids.
        Ok(number + 0.0)
    }

    /// Accepts a nonblank string without control characters.
    pub fn parse_string(&self) -> ParseResult<String> {
        match &self.kind {
            ValueKind::String(text) if !text.trim().is_empty() && !text.contains(char::is_control) => {
                Ok(text.clone())
            }
            _ => Err(self.create_error("specify a single-line string in quotes")),
        }
    }

    /// Accepts 1 to `max_length` items. A single value is treated as a list of length 1.
    pub fn parse_list<T>(
        &self,
        max_length: usize,
        parse_item: impl Fn(&Self) -> ParseResult<T>,
    ) -> ParseResult<Vec<T>> {
        match &self.kind {
            ValueKind::List(items) if items.is_empty() => {
                Err(self.create_error("specify at least one value, or remove the key"))
            }
            ValueKind::List(items) if items.len() > max_length => Err(ValueError::new(
                &self.span,
                format!("has {} values", items.len()),
                format!("specify at most {max_length}"),
            )),
            ValueKind::List(items) => items.iter().map(parse_item).collect(),
            _ => Ok(vec![parse_item(self)?]),
        }
    }

    /// Returns the entries of a table. An error names `key`.
    pub fn parse_table(&self, key: &str) -> ParseResult<&[Entry]> {
        const SUGGESTED_FIX: &str = "specify a table: a [header] line, followed by its keys";
        match &self.kind {
            ValueKind::Table(entries) => Ok(entries),
            _ => Err(self.create_error(SUGGESTED_FIX).with_key(key)),
        }
    }
}
