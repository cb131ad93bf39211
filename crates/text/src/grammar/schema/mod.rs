//! Turns a JSON schema into a Lark rule. It rewrites what llguidance lacks into what it has, and
//! refuses the rest by name. A rewrite may allow fewer values than the schema, but never more.

mod automaton;
mod bounds;
mod closing;
mod keys;
mod normalize;
mod one_of;
mod pattern;

use ops::{Result, bail};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// Allows indentation, but no endless whitespace.
const WHITESPACE: &str = r"\x20|\n[\x20\t]{0,24}";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JsonStyle {
    /// A regular expression for the space between tokens. An empty one leaves only a space after
    /// `,` and `:`.
    pub whitespace: Option<String>,
    /// Whether unsupported keywords are ignored instead of refused.
    pub is_lenient: bool,
}

/// The right side of a Lark rule. `closes_objects` also narrows the schema in ways that may leave
/// no value, after which the caller can try again without it.
pub fn rule(schema: &Value, style: &JsonStyle, closes_objects: bool) -> Result<String> {
    if !schema.is_object() && *schema != true {
        bail!("bad-grammar", "a schema must be a JSON object");
    }
    let mut schema = normalize::normalize(schema, style.is_lenient, closes_objects)?;
    one_of::resolve(&mut schema);
    if closes_objects {
        closing::close_objects(&mut schema);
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

/// A JSON pointer to each schema within a normalized one. A schema comes before those it holds.
fn subschemas(root: &Value) -> Vec<(String, &Value)> {
    let mut found = vec![(String::new(), root)];
    let mut next = 0;
    while let Some((pointer, schema)) = found.get(next).cloned() {
        for (keyword, value) in schema.as_object().into_iter().flatten() {
            let pointer = format!("{pointer}/{keyword}");
            match (keyword.as_str(), value) {
                ("properties" | "patternProperties" | "$defs", Value::Object(named)) => {
                    found.extend(
                        named
                            .iter()
                            .map(|(name, inner)| (child_pointer(&pointer, name), inner)),
                    );
                }
                ("allOf" | "anyOf" | "oneOf" | "prefixItems", Value::Array(listed)) => {
                    let listed = listed.iter().enumerate();
                    found
                        .extend(listed.map(|(index, inner)| (format!("{pointer}/{index}"), inner)));
                }
                ("items" | "additionalProperties", inner) => found.push((pointer, inner)),
                _ => {}
            }
        }
        next += 1;
    }
    found
}

fn child_pointer(pointer: &str, name: &str) -> String {
    format!("{pointer}/{}", name.replace('~', "~0").replace('/', "~1"))
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}
