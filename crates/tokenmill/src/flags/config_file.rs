//! `--config`: flags in a YAML file. Since it may hold API keys, no error quotes its values.

use std::fmt;
use std::marker::PhantomData;

use clap::Command;
use serde::de::{DeserializeOwned, Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::{Map, Value};

use super::normalize::{find_argument, full_name};
use super::secrets::api_key;
use super::values::read_text;

const MAX_DEPTH: usize = 128;

/// The flags in a YAML file, each as one command-line argument.
pub fn read_config(command: &Command, path: &str) -> Result<Vec<String>, String> {
    let text = read_text(path)?;
    let file = ConfigFile {
        command,
        path,
        text,
    };
    file.check_syntax()?;
    let mut args = file.api_key_args()?;
    let entries = entries::<Value>(&file.text, &|key| !file.is_api_key(key))
        .map_err(|cause| file.type_error(cause))?;
    for (key, value) in Map::from_iter(entries) {
        args.extend(file.args_for(&key, value)?);
    }
    Ok(args)
}

struct ConfigFile<'a> {
    command: &'a Command,
    path: &'a str,
    text: String,
}

impl ConfigFile<'_> {
    fn malformed(&self, cause: impl fmt::Display) -> String {
        format!(
            "--config {} must be YAML that maps flags to values, such as `port: 8000` ({cause})",
            self.path
        )
    }

    /// The library's type errors quote the value, so only their position is shown.
    fn type_error(&self, cause: yaml_serde::Error) -> String {
        let Some(location) = cause.location() else {
            return self.malformed("its aliases repeat too much");
        };
        let line = location.line();
        let column = location.column();
        self.malformed(format!("see line {line} column {column}"))
    }

    fn check_syntax(&self) -> Result<(), String> {
        // The library has the same limit, but takes quadratic time to reach it.
        let mut depth = 0usize;
        for byte in self.text.bytes() {
            match byte {
                b'[' | b'{' => depth += 1,
                b']' | b'}' => depth = depth.saturating_sub(1),
                _ => {}
            }
            if depth > MAX_DEPTH {
                let cause = format!("it is nested past the limit of {MAX_DEPTH} levels");
                return Err(self.malformed(cause));
            }
        }
        // Syntax errors quote nothing, so they are safe to show.
        yaml_serde::from_str::<IgnoredAny>(&self.text).map_err(|cause| self.malformed(cause))?;
        Ok(())
    }

    fn flag_name(&self, key: &str) -> Result<String, String> {
        full_name(self.command, &key.trim_start_matches('-').replace('_', "-"))
    }

    fn is_api_key(&self, key: &str) -> bool {
        self.flag_name(key).is_ok_and(|name| name == "api-key")
    }

    /// API keys are read as strings, so that `0123` and `1e5` stay as they were typed.
    fn api_key_args(&self) -> Result<Vec<String>, String> {
        let path = self.path;
        let is_api_key = |key: &str| self.is_api_key(key);
        let lists = match entries::<String>(&self.text, &is_api_key) {
            Ok(scalars) => scalars
                .into_iter()
                .map(|(name, key)| (name, vec![key]))
                .collect(),
            Err(_) => entries::<Vec<String>>(&self.text, &is_api_key)
                .map_err(|cause| self.type_error(cause))?,
        };
        let mut args = Vec::new();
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
                args.push(format!("--api-key={key}"));
            }
        }
        Ok(args)
    }

    fn args_for(&self, key: &str, value: Value) -> Result<Vec<String>, String> {
        let name = self.flag_name(key)?;
        let Some(argument) = find_argument(self.command, &name).filter(|_| name != "config") else {
            // Without a space after its colon, a value is part of the key, and must not be shown.
            let shown = key
                .split_inclusive([':', '=', ' '])
                .next()
                .unwrap_or_default();
            let path = self.path;
            return Err(format!(
                "{path} sets {shown:?}, which is not a flag of this command"
            ));
        };
        let is_switch = !argument.get_action().takes_values()
            || argument
                .get_num_args()
                .is_some_and(|count| count.min_values() == 0);
        if is_switch && let Some(is_on) = yaml_bool(&value) {
            let name = if is_on { name } else { format!("no-{name}") };
            // A switch that has no negative flag is off by default.
            return Ok(match find_argument(self.command, &name) {
                Some(_) => vec![format!("--{name}")],
                None => Vec::new(),
            });
        }
        let to_arg = |value: Value| match value {
            Value::String(text) => format!("--{name}={text}"),
            other => format!("--{name}={other}"),
        };
        Ok(match value {
            Value::Null => Vec::new(),
            Value::Array(items) => items.into_iter().map(to_arg).collect(),
            value => vec![to_arg(value)],
        })
    }
}

/// vLLM reads YAML 1.1, which has more words for true and false.
fn yaml_bool(value: &Value) -> Option<bool> {
    let Value::String(text) = value else {
        return value.as_bool();
    };
    match text.to_lowercase().as_str() {
        "yes" | "on" | "true" => Some(true),
        "no" | "off" | "false" => Some(false),
        _ => None,
    }
}

/// The entries whose keys are wanted, with their values as `T`.
fn entries<T: DeserializeOwned>(
    text: &str,
    is_wanted: &dyn Fn(&str) -> bool,
) -> yaml_serde::Result<Vec<(String, T)>> {
    yaml_serde::Deserializer::from_str(text).deserialize_option(EntryVisitor {
        is_wanted,
        value: PhantomData,
    })
}

struct EntryVisitor<'a, T> {
    is_wanted: &'a dyn Fn(&str) -> bool,
    value: PhantomData<T>,
}

impl<'de, T: DeserializeOwned> Visitor<'de> for EntryVisitor<'_, T> {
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
