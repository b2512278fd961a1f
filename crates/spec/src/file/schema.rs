//! Generates the sweep file's JSON schema from the key definitions.

use serde_json::{Map, Value as Json, json};

use super::keys::{GRATING_KEYS, IMAGE_SET_KEYS, KEYS, Section};
use super::value_type::{build_array_schema, build_union_schema};

/// Returns the JSON schema (draft 7) of a sweep file, for completion and validation in editors.
pub fn build_schema() -> Json {
    let mut schema = build_table_schema("", Section::Base);
    schema["properties"]["grid"] = build_table_schema("", Section::Grid);
    let mut variant_schema = build_table_schema("", Section::Variant);
    variant_schema["required"] = json!(["name"]);
    schema["properties"]["variant"] = json!({ "type": "array", "items": variant_schema });
    let stimulus_set_schema =
        build_union_schema(IMAGE_SET_KEYS.build_object_schema(), GRATING_KEYS.build_object_schema());
    schema["properties"]["stimuli"] =
        json!({ "type": "object", "additionalProperties": stimulus_set_schema });
    schema["definitions"] =
        KEYS.iter().filter_map(|key| Some((key.name.as_str(), key.build_schema()?))).collect();
    schema["$schema"] = json!("http://json-schema.org/draft-07/schema#");
    schema["title"] = json!("An mcctl sweep file");
    schema
}

/// Returns the schema of the table whose keys start with `prefix`. Nested keys are also listed as dotted
/// properties, because any part of a path may be quoted, as in `"train.l2"`.
fn build_table_schema(prefix: &str, section: Section) -> Json {
    let mut properties = Map::new();
    for key in KEYS.iter().map(|key| key.name.as_str()).filter(|key| section.allows_key(key)) {
        let key_paths = key.match_indices('.').map(|(offset, _)| &key[..offset]).chain([key]);
        for (name, property) in key_paths.filter_map(|name| Some((name, name.strip_prefix(prefix)?))) {
            properties.entry(property).or_insert_with(|| build_property_schema(name, section));
        }
    }
    let key = prefix.strip_suffix('.').and_then(|name| KEYS.find_key(name));
    let is_optional = key.is_some_and(|key| key.is_optional_table());
    let json_type = if is_optional { json!(["object", "boolean"]) } else { json!("object") };
    json!({ "type": json_type, "properties": properties, "additionalProperties": false })
}

/// Returns the schema of `name`, which is a key, a table, or both.
fn build_property_schema(name: &str, section: Section) -> Json {
    let reference = json!({ "$ref": format!("#/definitions/{name}") });
    let value_schema = if section == Section::Grid { build_array_schema(reference) } else { reference };
    if !KEYS.has_table(name) {
        return value_schema;
    }
    let table_schema = build_table_schema(&format!("{name}."), section);
    match KEYS.find_key(name) {
        Some(key) if !key.is_optional_table() => build_union_schema(value_schema, table_schema),
        _ => table_schema,
    }
}

#[cfg(test)]
mod tests {
    use super::super::key_table::KeyTable;
    use super::super::value::{Value, ValueKind};
    use super::*;

    #[test]
    fn parser_agrees_with_schema_bounds_variants_and_defaults() {
        assert_parser_matches_schema(&KEYS);
        assert_parser_matches_schema(&IMAGE_SET_KEYS);
        assert_parser_matches_schema(&GRATING_KEYS);
        assert_eq!(build_schema()["definitions"]["shuffle.trials"]["default"], 1000);
    }

    fn assert_parser_matches_schema<S: Default + 'static>(keys: &KeyTable<S>) {
        for key in keys.iter().filter(|key| !key.is_optional_table()) {
            let (name, schema) = (&key.name, key.build_schema().unwrap());
            let parse_value = |json: &Json| {
                let mut settings = S::default();
                key.set_value(&mut settings, &convert_to_value(json))
                    .ok()
                    .map(|()| key.get_value(&mut settings))
            };
            if let Some(default) = schema.get("default") {
                assert_eq!(parse_value(default).as_ref(), Some(default), "{name}");
            }
            let schema = schema.pointer("/anyOf/0").unwrap_or(&schema);
            for (keyword, sign) in [("minimum", -1.0), ("maximum", 1.0)] {
                let Some(bound) = schema[keyword].as_f64() else { continue };
                let step = if schema["type"] == "integer" { 1.0 } else { 1e-9 * bound.abs().max(1e-30) };
                assert!(parse_value(&json!(bound)).is_some(), "{name}");
                assert!(parse_value(&json!(bound + sign * step)).is_none(), "{name}");
            }
            for variant in schema["enum"].as_array().into_iter().flatten() {
                assert_eq!(parse_value(variant).as_ref(), Some(variant), "{name}");
            }
        }
    }

    fn convert_to_value(json: &Json) -> Value {
        let kind = match json {
            Json::Bool(flag) => ValueKind::Boolean(*flag),
            Json::Number(number) => ValueKind::Float(number.as_f64().unwrap()),
            Json::String(text) => ValueKind::String(text.clone()),
            Json::Array(items) => ValueKind::List(items.iter().map(convert_to_value).collect()),
            _ => panic!("unsupported JSON value {json}"),
        };
        Value { span: 0..0, kind }
    }
}
