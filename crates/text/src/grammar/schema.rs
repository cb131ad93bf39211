//! JSON schemas, narrowed so that a model cannot ramble within them.

use ops::{Result, bail};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// Enough to indent, and too little to get lost in.
const WHITESPACE: &str = r"\x20|\n[\x20\t]{0,24}";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JsonStyle {
    /// A regular expression for the space between tokens. An empty one leaves only a space after
    /// `,` and `:`.
    pub whitespace: Option<String>,
    /// Whether keywords that cannot be enforced are passed over, and not refused.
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
        drop_unknown_patterns(&mut schema);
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

/// An object that lists its properties, and says nothing of others, gets no others. What comes out
/// is still valid.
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
        if [
            "anyOf",
            "oneOf",
            "$ref",
            "patternProperties",
            "minProperties",
        ]
        .iter()
        .any(|key| schema.contains_key(*key))
        {
            return;
        }
        if is_complete {
            schema.entry("additionalProperties").or_insert(false.into());
        }
    }
    for (key, value) in schema {
        match (key.as_str(), value) {
            ("properties" | "$defs" | "definitions", Value::Object(inner)) => {
                inner.values_mut().for_each(close_objects)
            }
            ("anyOf" | "prefixItems", Value::Array(inner)) => {
                inner.iter_mut().for_each(close_objects)
            }
            ("items" | "additionalProperties", inner) => close_objects(inner),
            _ => {}
        }
    }
}

/// Such as those that look ahead.
fn drop_unknown_patterns(schema: &mut Value) {
    match schema {
        Value::Array(inner) => inner.iter_mut().for_each(drop_unknown_patterns),
        Value::Object(inner) => {
            inner.retain(|key, value| {
                key != "pattern"
                    || value
                        .as_str()
                        .is_none_or(|pattern| regex::Regex::new(pattern).is_ok())
            });
            inner.values_mut().for_each(drop_unknown_patterns);
        }
        _ => {}
    }
}
