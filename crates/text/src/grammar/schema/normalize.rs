//! Copies a schema with only the keywords that llguidance enforces, in one draft's spelling, and
//! with each target of a `$ref` under `$defs`.

use std::collections::HashMap;

use ops::{bail, error};
use percent_encoding::percent_decode_str;
use serde_json::{Map, Value, json};

use super::{bounds, child_pointer, items, keys, pattern};

/// llguidance takes these as they are.
const KEPT: [&str; 15] = [
    "const",
    "enum",
    "type",
    "required",
    "minProperties",
    "maxProperties",
    "minItems",
    "maxItems",
    "minLength",
    "maxLength",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
];
const REFUSED: [&str; 9] = [
    "contains",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "then",
    "else",
    "unevaluatedItems",
    "$dynamicRef",
    "$recursiveRef",
];
/// Those that llguidance knows. Any other is an annotation.
const FORMATS: [&str; 10] = [
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
];
/// `uniqueItems` is enforced by listing each subset of the items.
const MAX_UNIQUE_ITEMS: usize = 8;
/// How far a `$ref` is followed to find a list of values.
const MAX_HOPS: usize = 8;

/// Why a keyword cannot be enforced.
pub type Refusal = String;

pub struct Normalizer<'a> {
    root: &'a Value,
    is_lenient: bool,
    /// A format beside a pattern may contradict it.
    keeps_both: bool,
    /// Each reference so far, in the order of their names under `$defs`.
    references: Vec<&'a str>,
    indices: HashMap<&'a str, usize>,
}

pub fn normalize(root: &Value, is_lenient: bool, narrows: bool) -> ops::Result<Value> {
    let mut normalizer = Normalizer {
        root,
        is_lenient,
        keeps_both: narrows,
        references: Vec::new(),
        indices: HashMap::new(),
    };
    let mut schema = match normalizer.convert(root, "#")? {
        schema @ Value::Object(_) => schema,
        constant => json!({"allOf": [constant]}),
    };
    let mut definitions = Map::new();
    while let Some(&reference) = normalizer.references.get(definitions.len()) {
        let target = normalizer.resolve(reference).ok_or_else(|| {
            error!(
                "bad-grammar",
                "$ref {reference:.200?} is not within the schema"
            )
        })?;
        let definition = normalizer.convert(target, reference)?;
        definitions.insert(definitions.len().to_string(), definition);
    }
    schema["$defs"] = definitions.into();
    Ok(schema)
}

impl<'a> Normalizer<'a> {
    fn convert(&mut self, schema: &'a Value, path: &str) -> ops::Result<Value> {
        let Some(given) = schema.as_object() else {
            return Ok(schema.clone());
        };
        // zod's `never`, and the `undefined` of its optional values.
        if schema["not"] == json!({}) || schema["not"] == true {
            return Ok(false.into());
        }
        let mut out = json!({});
        self.convert_applicators(schema, path, &mut out)?;
        self.convert_children(schema, path, &mut out)?;
        for keyword in KEPT {
            if let Some(value) = given.get(keyword) {
                out[keyword] = value.clone();
            }
        }
        if let Some(target) = self.target_of(schema)
            && target["type"] == schema["type"]
            && let Some(out) = out.as_object_mut()
        {
            // llguidance refuses any keyword beside a recursive reference.
            out.shift_remove("type");
        }
        for (keyword, value) in given {
            let outcome = match keyword.as_str() {
                "pattern" => add_pattern(&mut out, value),
                "format" | "contentEncoding" => self.add_format(schema, value, &mut out),
                "patternProperties" => keys::translate_patterns(&mut out),
                "uniqueItems" if *value == true => self.list_subsets(schema, &mut out),
                "unevaluatedProperties" if *value != true => forbid_unevaluated(value, &mut out),
                "not" if *value != false => Err(String::new()),
                _ if REFUSED.contains(&keyword.as_str()) => Err(String::new()),
                _ => Ok(()),
            };
            self.check(outcome, keyword, path)?;
        }
        if let Some(names) = given.get("propertyNames") {
            self.check(keys::restrict(self, names, &mut out), "propertyNames", path)?;
        }
        if let Err((keyword, refusal)) = bounds::fit(&mut out) {
            self.check(Err(refusal), keyword, path)?;
        }
        Ok(out)
    }

    fn check(&self, outcome: Result<(), Refusal>, keyword: &str, path: &str) -> ops::Result<()> {
        if let Err(refusal) = outcome
            && !self.is_lenient
        {
            let colon = if refusal.is_empty() { "" } else { ": " };
            bail!(
                "bad-grammar",
                "{keyword} at {path:.200} cannot be enforced{colon}{refusal}; remove it, and check it in the client"
            );
        }
        Ok(())
    }

    fn convert_applicators(
        &mut self,
        schema: &'a Value,
        path: &str,
        out: &mut Value,
    ) -> ops::Result<()> {
        for keyword in ["allOf", "anyOf", "oneOf"] {
            match schema.get(keyword) {
                // Older drafts ignore whatever is beside a reference, so libraries wrap it.
                Some(Value::Array(all))
                    if keyword == "allOf"
                        && is_lone_reference(all)
                        && schema.get("$ref").is_none() =>
                {
                    self.convert_reference(&all[0]["$ref"], out);
                }
                Some(list) => {
                    out[keyword] = self.convert_list(list, &child_pointer(path, keyword))?
                }
                None => {}
            }
        }
        if let Some(reference) = schema.get("$ref") {
            self.convert_reference(reference, out);
        }
        Ok(())
    }

    fn convert_reference(&mut self, reference: &'a Value, out: &mut Value) {
        let Some(reference) = reference.as_str() else {
            return out["$ref"] = reference.clone();
        };
        let index = self.indices.entry(reference).or_insert_with(|| {
            self.references.push(reference);
            self.references.len() - 1
        });
        out["$ref"] = format!("#/$defs/{index}").into();
    }

    fn convert_children(
        &mut self,
        schema: &'a Value,
        path: &str,
        out: &mut Value,
    ) -> ops::Result<()> {
        // Before draft 2020-12, a tuple's items were a list in `items`.
        let (tuple, rest) = if schema["items"].is_array() {
            ("items", "additionalItems")
        } else {
            ("prefixItems", "items")
        };
        if let Some(list) = schema.get(tuple) {
            out["prefixItems"] = self.convert_list(list, &child_pointer(path, tuple))?;
        }
        for (keyword, given) in [
            ("items", rest),
            ("additionalProperties", "additionalProperties"),
        ] {
            if let Some(inner) = schema.get(given) {
                out[keyword] = self.convert(inner, &child_pointer(path, given))?;
            }
        }
        for keyword in ["properties", "patternProperties"] {
            match schema.get(keyword) {
                Some(Value::Object(named)) => {
                    let path = child_pointer(path, keyword);
                    out[keyword] = json!({});
                    for (name, inner) in named {
                        out[keyword][name] = self.convert(inner, &child_pointer(&path, name))?;
                    }
                }
                Some(_) => bail!("bad-grammar", "{keyword} at {path:.200} must be an object"),
                None => {}
            }
        }
        Ok(())
    }

    fn convert_list(&mut self, list: &'a Value, path: &str) -> ops::Result<Value> {
        let Some(list) = list.as_array() else {
            bail!("bad-grammar", "{path:.200} must be an array");
        };
        let convert = |(index, inner)| self.convert(inner, &format!("{path}/{index}"));
        list.iter().enumerate().map(convert).collect()
    }

    fn resolve(&self, reference: &str) -> Option<&'a Value> {
        let (id, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        let resource = match id {
            "" => self.root,
            id => find(self.root, &|schema| {
                let own = schema["$id"].as_str().or(schema["id"].as_str());
                own.is_some_and(|own| own == id || own.ends_with(&format!("/{id}")))
            })?,
        };
        let fragment = percent_decode_str(fragment).decode_utf8().ok()?;
        let is_anchor =
            |schema: &Value| schema["$anchor"] == *fragment || schema["$id"] == reference;
        resource
            .pointer(&fragment)
            .or_else(|| find(resource, &is_anchor))
    }

    pub fn target_of(&self, schema: &Value) -> Option<&'a Value> {
        self.resolve(schema["$ref"].as_str()?)
    }

    /// A list that has every value of a schema, if it gives one. Its other keywords may rule some
    /// of them out.
    pub fn listed_values(&self, schema: &Value, hops: usize) -> Option<Vec<Value>> {
        if hops > MAX_HOPS {
            return None;
        }
        if let Some(value) = schema.get("const") {
            return Some(vec![value.clone()]);
        }
        if let Some(values) = schema["enum"].as_array() {
            return Some(values.clone());
        }
        if let Some(options) = schema["anyOf"].as_array() {
            let lists = options
                .iter()
                .map(|option| self.listed_values(option, hops + 1));
            return Some(lists.collect::<Option<Vec<_>>>()?.concat());
        }
        if schema["type"] == "boolean" {
            return Some(vec![false.into(), true.into()]);
        }
        self.listed_values(self.target_of(schema)?, hops + 1)
    }

    fn add_format(&self, schema: &Value, format: &Value, out: &mut Value) -> Result<(), Refusal> {
        let format = format.as_str().unwrap_or_default();
        if schema.get("pattern").is_some() && !self.keeps_both {
            return Ok(());
        }
        if FORMATS.contains(&format) {
            out["format"] = format.into();
        } else if let Some(pattern) = pattern::of_format(format) {
            add_pattern(out, &pattern.into())?;
        }
        Ok(())
    }

    fn list_subsets(&self, schema: &Value, out: &mut Value) -> Result<(), Refusal> {
        if schema["maxItems"].as_u64().is_some_and(|max| max <= 1) {
            return Ok(());
        }
        let values = self
            .listed_values(&schema["items"], 0)
            .filter(|values| values.len() <= MAX_UNIQUE_ITEMS && out.get("prefixItems").is_none());
        let values = values.ok_or_else(|| {
            format!("its items are not an enum of at most {MAX_UNIQUE_ITEMS} values")
        })?;
        let mut subsets = vec![Vec::new()];
        for (index, value) in values.iter().enumerate() {
            if !values[..index].contains(value) {
                let with_value = subsets
                    .iter()
                    .map(|subset| [subset, std::slice::from_ref(value)].concat());
                subsets.extend(with_value.collect::<Vec<_>>());
            }
        }
        let mut listed = json!({"enum": subsets});
        if schema["type"] != "array" {
            listed = json!({"anyOf": [listed, {"type": ["null", "boolean", "number", "string", "object"]}]});
        }
        add_conjunct(out, listed);
        Ok(())
    }
}

fn is_lone_reference(all: &[Value]) -> bool {
    matches!(all, [Value::Object(only)] if only.len() == 1 && only.contains_key("$ref"))
}

fn find<'a>(value: &'a Value, is_wanted: &dyn Fn(&Value) -> bool) -> Option<&'a Value> {
    if is_wanted(value) {
        return Some(value);
    }
    let named = value.as_object().into_iter().flat_map(Map::values);
    named
        .chain(items(value))
        .find_map(|inner| find(inner, is_wanted))
}

fn add_pattern(out: &mut Value, pattern: &Value) -> Result<(), Refusal> {
    for plain in pattern::conjuncts(pattern.as_str().ok_or("it is not a string")?)? {
        match out.get("pattern") {
            None => out["pattern"] = plain.into(),
            Some(_) => add_conjunct(out, json!({"pattern": plain})),
        }
    }
    Ok(())
}

fn add_conjunct(out: &mut Value, conjunct: Value) {
    match &mut out["allOf"] {
        Value::Array(all) => all.push(conjunct),
        none => *none = json!([conjunct]),
    }
}

/// Without a composing keyword beside it, it means `additionalProperties`.
fn forbid_unevaluated(value: &Value, out: &mut Value) -> Result<(), Refusal> {
    let is_composed = ["allOf", "anyOf", "oneOf", "$ref"]
        .iter()
        .any(|keyword| out.get(keyword).is_some());
    if is_composed || *value != false {
        return Err(String::new());
    }
    if out.get("additionalProperties").is_none() {
        out["additionalProperties"] = false.into();
    }
    Ok(())
}
