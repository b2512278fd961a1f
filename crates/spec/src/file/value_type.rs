//! The types of sweep file values. Each type derives its parser and its JSON schema from the same bounds.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use itertools::Itertools;
use mcctl_model::Choice;
use serde::Serialize;
use serde_json::{Value as Json, json};

use super::error::ParseResult;
use super::value::{Value, ValueKind};

type Parser<T> = Box<dyn Fn(&Value) -> ParseResult<T> + Send + Sync>;

/// The accepted syntax of a value, and its conversion to and from `T`.
pub(super) struct ValueType<T> {
    pub schema: Json,
    pub parse: Parser<T>,
    /// The inverse of `parse`. It returns null for an unset value.
    pub to_json: fn(&T) -> Json,
}

impl<T: Serialize + 'static> ValueType<T> {
    /// Creates a type whose serde representation matches its sweep file syntax.
    pub fn new(schema: Json, parse: impl Fn(&Value) -> ParseResult<T> + Send + Sync + 'static) -> Self {
        Self { schema, parse: Box::new(parse), to_json: |value| json!(value) }
    }

    /// Applies `transform` to each parsed value.
    pub fn map<U: Serialize + 'static>(self, transform: fn(T) -> U) -> ValueType<U> {
        ValueType::new(self.schema, move |value| (self.parse)(value).map(transform))
    }

    /// Adapts the type to a field that is `None` unless its key is set.
    pub fn into_optional(self) -> ValueType<Option<T>> {
        self.map(Some)
    }

    /// Accepts a single value, or a list of 1 to `max_length` values.
    pub fn into_list(self, max_length: usize) -> ValueType<Vec<T>> {
        let schema = build_union_schema(self.schema.clone(), build_array_schema(self.schema));
        ValueType::new(schema, move |value| value.parse_list(max_length, &self.parse))
    }

    /// Like [`Self::into_list`], but also accepts an empty list.
    pub fn into_list_or_empty(self, max_length: usize) -> ValueType<Vec<T>> {
        let schema =
            build_union_schema(self.schema.clone(), json!({ "type": "array", "items": self.schema }));
        ValueType::new(schema, move |value| match &value.kind {
            ValueKind::List(items) if items.is_empty() => Ok(Vec::new()),
            _ => value.parse_list(max_length, &self.parse),
        })
    }

    /// Replaces the fix that errors suggest.
    pub fn with_suggested_fix(self, fix: &'static str) -> Self {
        Self::new(self.schema, move |value| (self.parse)(value).map_err(|_| value.create_error(fix)))
    }
}

impl<T: TryFrom<i128> + Serialize + 'static> ValueType<T> {
    pub fn integer(range: RangeInclusive<u64>) -> Self {
        let mut schema = json!({ "type": "integer", "minimum": range.start() });
        // Editors read JSON numbers as `f64`, which cannot represent `u64::MAX`.
        if *range.end() < u64::MAX {
            schema["maximum"] = json!(range.end());
        }
        Self::new(schema, move |value| value.parse_integer(range.clone()))
    }
}

impl<T: Choice + Serialize> ValueType<T> {
    pub fn choice() -> Self {
        let list_names = || T::VARIANTS.iter().map(|&(name, _)| name);
        Self::new(json!({ "enum": list_names().collect_vec() }), move |value| {
            let variant = value.parse_string().ok().and_then(|name| T::from_name(&name));
            variant.ok_or_else(|| value.create_error(format!("use one of {:?}", list_names().format(", "))))
        })
    }
}

impl ValueType<f64> {
    pub fn number(range: RangeInclusive<f64>) -> Self {
        let schema = json!({ "type": "number", "minimum": range.start(), "maximum": range.end() });
        Self::new(schema, move |value| value.parse_number(range.clone()))
    }
}

impl ValueType<bool> {
    pub fn boolean() -> Self {
        Self::new(json!({ "type": "boolean" }), |value| match value.kind {
            ValueKind::Boolean(flag) => Ok(flag),
            _ => Err(value.create_error("specify true or false")),
        })
    }
}

impl ValueType<String> {
    pub fn string() -> Self {
        Self::new(build_string_schema(), Value::parse_string)
    }
}

impl ValueType<PathBuf> {
    pub fn path() -> Self {
        ValueType::string().map(PathBuf::from)
    }
}

pub(super) fn build_string_schema() -> Json {
    json!({ "type": "string" })
}

pub(super) fn build_union_schema(first: Json, second: Json) -> Json {
    json!({ "anyOf": [first, second] })
}

/// Returns the schema of a nonempty array.
pub(super) fn build_array_schema(item_schema: Json) -> Json {
    json!({ "type": "array", "minItems": 1, "items": item_schema })
}
