//! `--config`: flags in a YAML file. Since it may hold keys, no error quotes its values.

use std::fmt;
use std::marker::PhantomData;

use clap::Command;
use serde::de::{DeserializeOwned, Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::{Map, Value};

use super::secrets::api_key;
use super::spelling::{find, full_name};
use super::values::read_text;

const MAX_LEVELS: usize = 128;

/// The flags in a YAML file, each as one word.
pub fn read_config(command: &Command, path: &str) -> Result<Vec<String>, String> {
    let malformed = |cause: &dyn fmt::Display| {
        format!(
            "--config {path} must be YAML that maps flags to values, such as `port: 8000` \
             ({cause})"
        )
    };
    let text = read_text(path)?;
    // The library has the same limit, but takes quadratic time to reach it.
    let mut depth = 0usize;
    for byte in text.bytes() {
        depth = (depth + usize::from(b"[{".contains(&byte)))
            .saturating_sub(usize::from(b"]}".contains(&byte)));
        if depth > MAX_LEVELS {
            return Err(malformed(&format_args!(
                "it is nested past the limit of {MAX_LEVELS} levels"
            )));
        }
    }
    // Errors of syntax quote nothing. Those of type do, so only their place is shown.
    yaml_serde::from_str::<IgnoredAny>(&text).map_err(|cause| malformed(&cause))?;
    let misshapen = |cause: yaml_serde::Error| match cause.location() {
        Some(place) => malformed(&format_args!(
            "see line {} column {}",
            place.line(),
            place.column()
        )),
        None => malformed(&"its aliases repeat too much"),
    };
    let flag_of = |key: &str| full_name(command, &key.trim_start_matches('-').replace('_', "-"));
    let is_api_key = |key: &str| flag_of(key).is_ok_and(|name| name == "api-key");
    let mut words = Vec::new();

    // Read as text, 0123 and 1e5 stay as they were typed.
    let lists = match entries::<String>(&text, &is_api_key) {
        Ok(single) => single
            .into_iter()
            .map(|(name, key)| (name, vec![key]))
            .collect(),
        Err(_) => entries::<Vec<String>>(&text, &is_api_key).map_err(misshapen)?,
    };
    for (_, keys) in lists {
        if keys.is_empty() {
            return Err(format!(
                "api-key in {path} is an empty list; give a key, or leave it out"
            ));
        }
        for key in keys {
            let key = api_key(&key).map_err(|cause| {
                format!("api-key in {path} {cause}. A key that begins with # needs quotes")
            })?;
            words.push(format!("--api-key={key}"));
        }
    }

    let others = entries::<Value>(&text, &|key| !is_api_key(key)).map_err(misshapen)?;
    for (key, value) in Map::from_iter(others) {
        let name = flag_of(&key)?;
        let Some(argument) = find(command, &name).filter(|_| name != "config") else {
            // Without a space after its colon, a value is a part of the key.
            let shown = key
                .split_inclusive([':', '=', ' '])
                .next()
                .unwrap_or_default();
            return Err(format!(
                "{path} sets {shown:?}, which is not a flag of this command"
            ));
        };
        let is_switch = !argument.get_action().takes_values()
            || argument
                .get_num_args()
                .is_some_and(|count| count.min_values() == 0);
        let word = |value: &Value| {
            format!(
                "--{name}={}",
                value.as_str().map_or(value.to_string(), String::from)
            )
        };
        // vLLM reads YAML 1.1, which has more words for true and false.
        let value = match value.as_str().map(str::to_lowercase).as_deref() {
            Some("yes" | "on" | "true") if is_switch => true.into(),
            Some("no" | "off" | "false") if is_switch => false.into(),
            _ => value,
        };
        match value {
            Value::Null => {}
            Value::Bool(true) if is_switch => words.push(format!("--{name}")),
            Value::Bool(false) if is_switch => {
                words.extend(find(command, &format!("no-{name}")).map(|_| format!("--no-{name}")))
            }
            Value::Array(items) => words.extend(items.iter().map(word)),
            value => words.push(word(&value)),
        }
    }
    Ok(words)
}

/// The entries whose keys are wanted, with their values as `T`.
fn entries<T: DeserializeOwned>(
    text: &str,
    is_wanted: &dyn Fn(&str) -> bool,
) -> yaml_serde::Result<Vec<(String, T)>> {
    yaml_serde::Deserializer::from_str(text).deserialize_option(Entries {
        is_wanted,
        value: PhantomData,
    })
}

struct Entries<'a, T> {
    is_wanted: &'a dyn Fn(&str) -> bool,
    value: PhantomData<T>,
}

impl<'de, T: DeserializeOwned> Visitor<'de> for Entries<'_, T> {
    type Value = Vec<(String, T)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map")
    }

    fn visit_none<E>(self) -> Result<Self::Value, E> {
        Ok(Vec::new())
    }

    fn visit_some<D: Deserializer<'de>>(self, document: D) -> Result<Self::Value, D::Error> {
        document.deserialize_map(self)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut entries = Vec::new();
        while let Some(key) = map.next_key::<String>()? {
            if (self.is_wanted)(&key) {
                entries.push((key, map.next_value()?));
            } else {
                map.next_value::<IgnoredAny>()?;
            }
        }
        Ok(entries)
    }
}
