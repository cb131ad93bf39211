//! Checks a config against a table of known settings. An unknown setting is refused, since it may
//! change the outputs.

use ops::{Error, Result};
use serde_json::Value;

use crate::Config;

/// One row of a table. Lists of keys and of values are separated by whitespace.
pub enum Setting {
    /// Keys that may have any value: they are read elsewhere, or have no effect.
    Any(&'static str),
    /// Keys, and the values that they may have, in any case.
    OneOf(&'static str, &'static str),
    /// Keys that are known to change the answer, and what they do.
    Unsupported(&'static str, &'static str),
    /// Keys whose values are objects, and the table for those.
    Section(&'static str, &'static [Setting]),
    /// Keys that hold a section for each module or group of modules.
    Sections(&'static str, &'static [Setting]),
    /// The rows of another table.
    AllOf(&'static [Setting]),
}

/// Libraries write every option that they have, and leave those that are off as null, false or
/// empty.
pub fn is_set(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
        _ => true,
    }
}

/// Fails on the first setting that is on, and that `table` does not allow. The caller adds a code
/// and a fix.
pub fn check(config: &Config, table: &'static [Setting]) -> Result<()> {
    for (key, value) in config.entries().iter().filter(|(_, value)| is_set(value)) {
        match find(table, key) {
            Some(Setting::Any(_)) => {}
            Some(Setting::OneOf(_, allowed)) => {
                if !is_one_of(value, allowed) {
                    return Err(not_one_of(config, key, allowed));
                }
            }
            Some(Setting::Unsupported(_, effect)) => {
                return Err(
                    config.invalid(key, &format!("off: it {effect}, which is not supported"))
                );
            }
            Some(Setting::Section(_, inner)) => {
                check(&config.section(key)?.unwrap_or_default(), inner)?
            }
            Some(Setting::Sections(_, inner)) => {
                let sections = config.section(key)?.unwrap_or_default();
                // A list instead of an object only names modules.
                for (name, section) in sections.entries() {
                    if !section.is_array() {
                        check(&sections.section(name)?.unwrap_or_default(), inner)?;
                    }
                }
            }
            Some(Setting::AllOf(_)) | None => {
                return Err(config.invalid(
                    key,
                    "left out: this setting is not known, and may change the answers",
                ));
            }
        }
    }
    Ok(())
}

fn find(table: &'static [Setting], key: &str) -> Option<&'static Setting> {
    table.iter().find_map(|setting| match setting {
        Setting::AllOf(other) => find(other, key),
        Setting::Any(keys)
        | Setting::OneOf(keys, _)
        | Setting::Unsupported(keys, _)
        | Setting::Section(keys, _)
        | Setting::Sections(keys, _) => keys
            .split_whitespace()
            .any(|known| known == key)
            .then_some(setting),
    })
}

fn is_one_of(value: &Value, allowed: &str) -> bool {
    let text = match value {
        Value::Array(items) => return items.iter().all(|item| is_one_of(item, allowed)),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    allowed
        .split_whitespace()
        .any(|word| word.eq_ignore_ascii_case(&text))
}

fn not_one_of(config: &Config, key: &str, allowed: &str) -> Error {
    match allowed.split_whitespace().collect::<Vec<_>>().as_slice() {
        [only] => config.invalid(key, only),
        several => config.invalid(key, &format!("one of {}", several.join(", "))),
    }
}
