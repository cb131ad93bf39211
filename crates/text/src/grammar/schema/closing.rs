//! Makes `additionalProperties` default to false for an object that lists its properties, since a
//! model could otherwise add keys without end.

use serde_json::Value;

use super::{items, subschemas};

const COMPOSING_KEYWORDS: [&str; 4] = ["allOf", "anyOf", "oneOf", "$ref"];

/// `root` is normalized.
pub fn close_objects(root: &mut Value) {
    let all = subschemas(root);
    // An object that is combined with another must stay open to the other's properties. So must a
    // definition, if it may be one of those. What is left of `oneOf` must be judged as it is.
    let combining: Vec<_> = all
        .iter()
        .filter(|(_, schema)| combines_objects(schema))
        .collect();
    let shares_definitions = combining.iter().any(|(_, schema)| {
        let inner = subschemas(schema);
        inner
            .iter()
            .any(|(pointer, inner)| !pointer.starts_with("/$defs") && inner.get("$ref").is_some())
    });
    let is_combined = |pointer: &str| {
        shares_definitions && pointer.starts_with("/$defs/")
            || combining.iter().any(|(outer, _)| {
                let inner = pointer.strip_prefix(outer.as_str());
                inner.is_some_and(|inner| {
                    !inner.starts_with("/$defs/") && (inner.is_empty() || inner.starts_with('/'))
                })
            })
    };
    let closed: Vec<String> = all
        .iter()
        .filter(|(pointer, schema)| can_close(schema) && !is_combined(pointer))
        .map(|(pointer, _)| pointer.clone())
        .collect();
    for pointer in closed {
        if let Some(schema) = root.pointer_mut(&pointer) {
            schema["additionalProperties"] = false.into();
        }
    }
}

fn combines_objects(schema: &Value) -> bool {
    let may_list_keys = |schema: &Value| {
        let mut keywords = COMPOSING_KEYWORDS.iter().chain(&["properties", "required"]);
        keywords.any(|keyword| schema.get(keyword).is_some())
    };
    let is_composed = ["anyOf", "$ref"]
        .iter()
        .any(|keyword| schema.get(keyword).is_some());
    items(&schema["allOf"]).iter().any(may_list_keys)
        || schema.get("oneOf").is_some()
        || is_composed && schema.get("properties").is_some()
}

/// Whether it is open, but needs no key that it does not list.
pub fn can_close(schema: &Value) -> bool {
    let is_listed = |name: &Value| {
        name.as_str()
            .is_some_and(|name| schema["properties"].get(name).is_some())
    };
    let has = |keyword| schema.get(keyword).is_some();
    (has("properties") || has("patternProperties"))
        && !has("additionalProperties")
        && !has("minProperties")
        && items(&schema["required"]).iter().all(is_listed)
}
