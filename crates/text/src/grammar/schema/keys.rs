//! Rewrites what a schema says of an object's keys into `properties` and `patternProperties`.

use regex::Regex;
use serde_json::{Map, Value, json};

use super::normalize::{Normalizer, Refusal};
use super::{items, pattern};

/// What `propertyNames` allows.
#[derive(Default)]
struct Names {
    listed: Option<Vec<String>>,
    /// A name matches them all.
    patterns: Vec<String>,
}

pub fn translate_patterns(out: &mut Value) -> Result<(), Refusal> {
    intersect_patterns(out, &[])
}

/// If one cannot be translated, none is left.
fn intersect_patterns(out: &mut Value, others: &[String]) -> Result<(), Refusal> {
    let Some(Value::Object(patterns)) = out.get_mut("patternProperties") else {
        return Ok(());
    };
    let translated = std::mem::take(patterns)
        .into_iter()
        .map(|(own, schema)| Ok((pattern::intersection(&[&[own], others].concat())?, schema)));
    *patterns = translated.collect::<Result<_, Refusal>>()?;
    Ok(())
}

/// Applies `propertyNames` to a schema whose other keywords are in place.
pub fn restrict(normalizer: &Normalizer, schema: &Value, out: &mut Value) -> Result<(), Refusal> {
    let Names {
        listed,
        mut patterns,
    } = Names::read(normalizer, schema)?;
    if listed.is_none() && patterns.is_empty() {
        return Ok(());
    }
    let has_patterns = out.get("patternProperties").is_some();
    if has_patterns && let Some(listed) = &listed {
        let escaped: Vec<_> = listed.iter().map(|name| regex::escape(name)).collect();
        patterns.push(format!("^(?:{})$", escaped.join("|")));
    }
    let pattern = pattern::intersection(&patterns)?;
    let regex =
        Regex::new(&llguidance::regex_to_lark(&pattern, "dw")).map_err(|_| "it is too complex")?;
    let is_allowed = |name: &String| {
        regex.is_match(name) && listed.as_ref().is_none_or(|listed| listed.contains(name))
    };

    let others = out
        .get("additionalProperties")
        .cloned()
        .unwrap_or(true.into());
    let mut properties = out["properties"]
        .as_object()
        .cloned()
        .unwrap_or_else(Map::new);
    if has_patterns {
        intersect_patterns(out, &patterns)?;
    } else if let Some(listed) = &listed {
        for name in listed {
            properties.entry(name).or_insert(others.clone());
        }
    } else {
        out["patternProperties"] = json!({pattern: others});
    }
    properties.retain(|name, _| is_allowed(name));
    out["properties"] = properties.into();
    out["additionalProperties"] = false.into();
    Ok(())
}

impl Names {
    fn read(normalizer: &Normalizer, schema: &Value) -> Result<Self, Refusal> {
        let mut names = Self::default();
        let values = if *schema == false {
            Some(Vec::new())
        } else {
            normalizer.listed_values(schema, 0)
        };
        let texts = |values: Vec<Value>| {
            values
                .iter()
                .filter_map(Value::as_str)
                .map(String::from)
                .collect()
        };
        names.listed = values.map(texts);
        let target = normalizer.target_of(schema);
        for part in [schema]
            .into_iter()
            .chain(target)
            .chain(items(&schema["allOf"]))
        {
            let is_outer = std::ptr::eq(part, schema);
            let is_unread = |keyword: &&str| match *keyword {
                "anyOf" => names.listed.is_none(),
                "allOf" => !is_outer,
                "$ref" => !is_outer || target.is_none(),
                "enum" | "const" => {
                    !is_outer && names.listed != normalizer.listed_values(part, 0).map(texts)
                }
                _ => true,
            };
            let keywords = [
                "anyOf", "oneOf", "allOf", "not", "if", "$ref", "enum", "const",
            ];
            let mut present = keywords
                .into_iter()
                .filter(|keyword| part.get(keyword).is_some());
            if let Some(keyword) = present.find(is_unread) {
                return Err(format!("it has {keyword}"));
            }
            names.add_patterns(part);
        }
        Ok(names)
    }

    fn add_patterns(&mut self, schema: &Value) {
        let own = schema["pattern"].as_str().map(String::from);
        self.patterns
            .extend(own.or_else(|| pattern::of_format(schema["format"].as_str()?)));
        let min = schema["minLength"].as_u64();
        let max = schema["maxLength"].as_u64();
        if min.or(max).is_some() {
            let max = max.map(|max| max.to_string()).unwrap_or_default();
            self.patterns
                .push(format!("^(?s:.{{{},{max}}})$", min.unwrap_or(0)));
        }
    }
}
