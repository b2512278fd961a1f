//! Binds key names and value types to the fields of a settings struct.

use serde_json::{Value as Json, json};

use super::error::ParseResult;
use super::value::{Value, ValueKind};
use super::value_type::ValueType;

type Setter<S> = Box<dyn Fn(&mut S, &Value) -> ParseResult<()> + Send + Sync>;
type Getter<S> = Box<dyn Fn(&mut S) -> Json + Send + Sync>;

/// The definition of one key, whose value is stored in the settings struct `S`.
pub(super) struct KeyDefinition<S> {
    /// The dotted path, such as `train.l2`.
    pub name: String,
    /// Includes the description. `None` for the name of an optional table, which has no value of its own.
    schema: Option<Json>,
    setter: Setter<S>,
    getter: Getter<S>,
}

/// The keys of a table and of its nested tables, in the order in which messages list them.
pub(super) struct KeyTable<S>(Vec<KeyDefinition<S>>);

impl<S: Default> KeyDefinition<S> {
    /// Parses `value` and stores it in `settings`. An error does not include the key's name.
    pub fn set_value(&self, settings: &mut S, value: &Value) -> ParseResult<()> {
        (self.setter)(settings, value)
    }

    /// Returns the value in `settings`, or null if it is unset. Reading a key of an optional table
    /// creates that table.
    pub fn get_value(&self, settings: &mut S) -> Json {
        (self.getter)(settings)
    }

    /// Whether the key names a table that `false` disables.
    pub fn is_optional_table(&self) -> bool {
        self.schema.is_none()
    }

    /// Whether a list can be a valid value.
    pub fn accepts_list(&self) -> bool {
        self.schema.iter().any(|schema| {
            let alternatives = schema["anyOf"].as_array().into_iter().flatten();
            alternatives.chain([schema]).any(|alternative| alternative["type"] == "array")
        })
    }

    /// Returns the value's JSON schema, with its description and the default from `S::default()`.
    pub fn build_schema(&self) -> Option<Json> {
        let mut schema = self.schema.clone()?;
        let default = self.get_value(&mut S::default());
        if ![Json::Null, json!([]), json!({})].contains(&default) {
            schema["default"] = default;
        }
        Some(schema)
    }
}

impl<S: Default + 'static> KeyTable<S> {
    pub fn new() -> Self {
        Self(Vec::new())
    }

    /// Adds the key `name`, whose value is stored in the field that `get_field` returns.
    pub fn with_key<T: 'static>(
        self,
        name: &str,
        value_type: ValueType<T>,
        get_field: fn(&mut S) -> &mut T,
        description: &str,
    ) -> Self {
        let ValueType { mut schema, parse, to_json } = value_type;
        schema["description"] = json!(description);
        self.with_definition(KeyDefinition {
            name: name.into(),
            schema: Some(schema),
            setter: Box::new(move |settings, value| parse(value).map(|parsed| *get_field(settings) = parsed)),
            getter: Box::new(move |settings| to_json(get_field(settings))),
        })
    }

    /// Adds a key whose `set_value` can merge into the existing settings, rather than replace a field.
    pub fn with_merging_key(
        self,
        name: &str,
        schema: Json,
        set_value: fn(&mut S, &Value) -> ParseResult<()>,
        get_value: fn(&mut S) -> Json,
    ) -> Self {
        let (setter, getter) = (Box::new(set_value), Box::new(get_value));
        self.with_definition(KeyDefinition { name: name.into(), schema: Some(schema), setter, getter })
    }

    /// Adds `keys` without a prefix, for a struct that several tables share.
    pub fn with_flattened_keys<T: 'static>(self, keys: KeyTable<T>, get_field: fn(&mut S) -> &mut T) -> Self {
        self.with_prefixed_keys("", keys, get_field)
    }

    /// Adds `keys` as the nested table `name`.
    pub fn with_table<T: 'static>(
        self,
        name: &str,
        keys: KeyTable<T>,
        get_field: fn(&mut S) -> &mut T,
    ) -> Self {
        self.with_prefixed_keys(&format!("{name}."), keys, get_field)
    }

    /// Adds a nested table that its presence or `name = true` enables, and `name = false` disables.
    pub fn with_optional_table<T: Default + 'static>(
        self,
        name: &str,
        keys: KeyTable<T>,
        get_field: fn(&mut S) -> &mut Option<T>,
    ) -> Self {
        let setter: Setter<S> = Box::new(move |settings, value| {
            match value.kind {
                ValueKind::Table(_) | ValueKind::Boolean(true) => {
                    _ = get_field(settings).get_or_insert_default()
                }
                ValueKind::Boolean(false) => *get_field(settings) = None,
                _ => {
                    return Err(
                        value.create_error("specify a table with a [header], or set the key to false")
                    );
                }
            }
            Ok(())
        });
        let getter: Getter<S> = Box::new(move |settings| get_field(settings).is_some().into());
        self.with_definition(KeyDefinition { name: name.into(), schema: None, setter, getter })
            .with_prefixed_keys(&format!("{name}."), keys, move |settings| {
                get_field(settings).get_or_insert_default()
            })
    }

    pub fn iter(&self) -> impl Iterator<Item = &KeyDefinition<S>> {
        self.0.iter()
    }

    pub fn find_key(&self, name: &str) -> Option<&KeyDefinition<S>> {
        self.iter().find(|key| key.name == name)
    }

    /// Whether `name` is the parent of some key.
    pub fn has_table(&self, name: &str) -> bool {
        self.iter().any(|key| key.name.rsplit_once('.').is_some_and(|(table, _)| table == name))
    }

    /// Returns the schema of an object with exactly these keys, none of which may be nested.
    pub fn build_object_schema(&self) -> Json {
        let properties = Json::from_iter(self.iter().map(|key| (key.name.as_str(), key.build_schema())));
        json!({ "type": "object", "properties": properties, "additionalProperties": false })
    }

    fn with_definition(mut self, key: KeyDefinition<S>) -> Self {
        self.0.push(key);
        self
    }

    fn with_prefixed_keys<T: 'static>(
        self,
        prefix: &str,
        keys: KeyTable<T>,
        get_field: impl Fn(&mut S) -> &mut T + Copy + Send + Sync + 'static,
    ) -> Self {
        keys.0.into_iter().fold(self, |table, KeyDefinition { name, schema, setter, getter }| {
            table.with_definition(KeyDefinition {
                name: format!("{prefix}{name}"),
                schema,
                setter: Box::new(move |settings, value| setter(get_field(settings), value)),
                getter: Box::new(move |settings| getter(get_field(settings))),
            })
        })
    }
}
