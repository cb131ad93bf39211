//! Turns a JSON schema into a Lark rule. It limits whitespace and extra properties, which a model
//! could otherwise generate without end.

use ops::{Result, bail};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// Allows indentation, but no endless whitespace.
const WHITESPACE: &str = r"\x20|\n[\x20\t]{0,24}";

/// An object with one of these may need properties that it does not list.
const COMPOSING_KEYWORDS: [&str; 5] = [
    "anyOf",
    "oneOf",
    "$ref",
    "patternProperties",
    "minProperties",
];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JsonStyle {
    /// A regular expression for the space between tokens. An empty one leaves only a space after
    /// `,` and `:`.
    pub whitespace: Option<String>,
    /// Whether unsupported keywords are ignored instead of refused.
    pub is_lenient: bool,
}

/// The right side of a Lark rule.
pub fn rule(schema: &Value, style: &JsonStyle, closes_objects: bool) -> Result<String> {
    let mut schema = match schema {
        Value::Object(_) => schema.clone(),
        Value::Bool(true) => json!({}),
        _ => bail!("bad-grammar", "a schema must be a JSON object"),
    };
    if closes_objects && !schema.to_string().contains("\"allOf\"") {
        close_objects(&mut schema);
    }
    if style.is_lenient {
        drop_unsupported_patterns(&mut schema);
    }
    let mut options = match style.whitespace.as_deref().unwrap_or(WHITESPACE) {
        "" => json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "}),
        pattern => json!({"whitespace_pattern": pattern}),
    };
    options["lenient"] = style.is_lenient.into();
    options["coerce_one_of"] = style.is_lenient.into();
    schema["x-guidance"] = options;
    Ok(format!("%json {schema}"))
}

/// Makes `additionalProperties` default to false for an object that lists its properties. The
/// output still matches the original schema.
fn close_objects(schema: &mut Value) {
    let Some(schema) = schema.as_object_mut() else {
        return;
    };
    if let Some(properties) = schema.get("properties").and_then(Value::as_object) {
        let mut required = schema
            .get("required")
            .and_then(Value::as_array)
            .into_iter()
            .flatten();
        let is_complete = required.all(|name| {
            name.as_str()
                .is_some_and(|name| properties.contains_key(name))
        });
        let is_composed = COMPOSING_KEYWORDS
            .iter()
            .any(|key| schema.contains_key(*key));
        if is_composed {
            return;
        }
        if is_complete {
            schema.entry("additionalProperties").or_insert(false.into());
        }
    }
    for (key, value) in schema {
        match (key.as_str(), value) {
            ("properties" | "$defs" | "definitions", Value::Object(inner)) => {
                for schema in inner.values_mut() {
                    close_objects(schema);
                }
            }
            ("anyOf" | "prefixItems", Value::Array(inner)) => {
                for schema in inner {
                    close_objects(schema);
                }
            }
            ("items" | "additionalProperties", inner) => close_objects(inner),
            _ => {}
        }
    }
}

/// Drops the patterns that cannot be compiled, such as those with a lookahead.
fn drop_unsupported_patterns(schema: &mut Value) {
    match schema {
        Value::Array(inner) => {
            for item in inner {
                drop_unsupported_patterns(item);
            }
        }
        Value::Object(inner) => {
            inner.retain(|key, value| {
                key != "pattern"
                    || value
                        .as_str()
                        .is_none_or(|pattern| regex::Regex::new(pattern).is_ok())
            });
            for value in inner.values_mut() {
                drop_unsupported_patterns(value);
            }
        }
        _ => {}
    }
}
