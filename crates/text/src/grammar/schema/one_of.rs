//! Turns `oneOf` into `anyOf` where nothing that is generated for one alternative can match
//! another. llguidance does so too, but follows no reference and needs a tag to be required.

use serde_json::{Value, json};

use super::closing::can_close;
use super::{items, subschemas};

/// Of references and nested unions, which may form a cycle.
const MAX_DEPTH: usize = 8;

/// A schema that is no reference and no union, with its JSON pointer.
type Leaf<'a> = (String, &'a Value);

/// What must change in a leaf, so that it excludes another.
#[derive(PartialEq)]
enum Edit {
    None,
    /// Libraries leave a tag out of `required` if it has a default.
    Require(String),
    Close,
    /// Without a type it would also give scalars, which match the others too.
    Object,
}

/// `root` is normalized.
pub fn resolve(root: &mut Value) {
    let mut unions = Vec::new();
    let mut edits = Vec::new();
    for (pointer, schema) in subschemas(root) {
        if schema.get("anyOf").is_none()
            && let Some(needed) = edits_for(root, &pointer, schema)
        {
            edits.extend(needed);
            unions.push(pointer);
        }
    }
    for (pointer, edit) in edits {
        let Some(leaf) = root.pointer_mut(&pointer) else {
            continue;
        };
        match edit {
            Edit::Require(key) => {
                let mut required = items(&leaf["required"]).to_vec();
                required.push(key.into());
                leaf["required"] = required.into();
            }
            Edit::Close => leaf["additionalProperties"] = false.into(),
            Edit::Object => leaf["type"] = "object".into(),
            Edit::None => {}
        }
    }
    // Inner ones first, since renaming an outer one moves them.
    for pointer in unions.iter().rev() {
        if let Some(Value::Object(union)) = root.pointer_mut(pointer)
            && let Some(alternatives) = union.shift_remove("oneOf")
        {
            union.shift_insert(0, "anyOf".into(), alternatives);
        }
    }
}

fn edits_for(root: &Value, pointer: &str, union: &Value) -> Option<Vec<(String, Edit)>> {
    let mut leaves = Vec::new();
    for index in 0..union["oneOf"].as_array()?.len() {
        let alternative = find_leaves(root, format!("{pointer}/oneOf/{index}"), 0)?;
        leaves.extend(alternative.into_iter().map(|leaf| (index, leaf)));
    }
    let mut edits = Vec::new();
    for (index, (pointer, leaf)) in &leaves {
        let mut own = Vec::new();
        for (_, (_, other)) in leaves.iter().filter(|(other, _)| other != index) {
            let edit = exclude(root, leaf, other, union)?;
            if !own.contains(&edit) {
                own.push(edit);
            }
        }
        // The union's own properties would be shut out.
        if own.contains(&Edit::Close) && union.get("properties").is_some() {
            return None;
        }
        edits.extend(own.into_iter().map(|edit| (pointer.clone(), edit)));
        if leaf.get("properties").is_some() && leaf.get("type").is_none() {
            edits.push((pointer.clone(), Edit::Object));
        }
    }
    Some(edits)
}

/// Whatever matches the schema at `pointer` matches one of these.
fn find_leaves(root: &Value, pointer: String, depth: usize) -> Option<Vec<Leaf<'_>>> {
    let schema = root.pointer(&pointer).filter(|_| depth < MAX_DEPTH)?;
    if let Some(reference) = schema["$ref"].as_str() {
        return find_leaves(root, reference[1..].into(), depth + 1);
    }
    let mut unions = ["anyOf", "oneOf"].into_iter();
    let Some(keyword) =
        unions.find(|keyword| schema.get(keyword).is_some() && schema.get("properties").is_none())
    else {
        return Some(vec![(pointer, schema)]);
    };
    let inner = |index| find_leaves(root, format!("{pointer}/{keyword}/{index}"), depth + 1);
    let leaves = (0..items(&schema[keyword]).len()).map(inner);
    Some(leaves.collect::<Option<Vec<_>>>()?.concat())
}

/// How to keep what is generated for `leaf` from matching `other`.
fn exclude(root: &Value, leaf: &Value, other: &Value, union: &Value) -> Option<Edit> {
    let generated = match leaf.get("properties") {
        Some(_) if leaf.get("type").is_none() => &json!({"type": "object"}),
        _ => leaf,
    };
    if are_disjoint(generated, other) {
        return Some(Edit::None);
    }
    if generated["type"] != "object" && union["type"] != "object" {
        return None;
    }
    let properties = leaf["properties"].as_object()?;
    let is_required = |key: &str| {
        items(&leaf["required"])
            .iter()
            .any(|required| required == key)
    };
    let is_tag = |key: &&String| match other["properties"].get(key) {
        Some(theirs) => are_disjoint(target(root, &properties[*key]), target(root, theirs)),
        None => {
            other["additionalProperties"] == false
                && other.get("patternProperties").is_none()
                && is_required(key)
        }
    };
    let mut tags = properties.keys().filter(is_tag);
    if tags.clone().any(|key| is_required(key)) {
        return Some(Edit::None);
    }
    if let Some(tag) = tags.next() {
        return Some(Edit::Require(tag.clone()));
    }
    let mut needed = items(&other["required"]).iter().filter_map(Value::as_str);
    let lacks_key =
        leaf.get("patternProperties").is_none() && needed.any(|key| !properties.contains_key(key));
    let is_closed = leaf["additionalProperties"] == false || can_close(leaf);
    (lacks_key && is_closed).then_some(Edit::Close)
}

fn target<'a>(root: &'a Value, schema: &'a Value) -> &'a Value {
    let pointer = schema["$ref"].as_str().map(|reference| &reference[1..]);
    pointer
        .and_then(|pointer| root.pointer(pointer))
        .unwrap_or(schema)
}

/// Judges only by types and by listed values.
fn are_disjoint(one: &Value, other: &Value) -> bool {
    if let (Some(ones), Some(others)) = (values(one), values(other)) {
        let are_equal = |a: &Value, b: &Value| a == b || a.is_number() && a.as_f64() == b.as_f64();
        return !ones.iter().any(|a| others.iter().any(|b| are_equal(a, b)));
    }
    types(one)
        .zip(types(other))
        .is_some_and(|(ones, others)| !ones.iter().any(|kind| others.contains(kind)))
}

fn values(schema: &Value) -> Option<&[Value]> {
    let constant = schema.get("const").map(std::slice::from_ref);
    constant.or(schema["enum"].as_array().map(Vec::as_slice))
}

/// An integer counts as a number.
fn types(schema: &Value) -> Option<Vec<&str>> {
    let name = |value: &Value| match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    };
    let declared = match &schema["type"] {
        Value::Null => return Some(values(schema)?.iter().map(name).collect()),
        Value::Array(names) => names,
        one => std::slice::from_ref(one),
    };
    let names = declared.iter().filter_map(Value::as_str);
    Some(
        names
            .map(|name| if name == "integer" { "number" } else { name })
            .collect(),
    )
}
