//! Calls whose arguments are not written as JSON. Each is turned into that once it is whole.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::{Map, Value};

use crate::{CallFormat, Tools};

const QUOTE: &str = "<|\"|>";

/// The name and the arguments, given all between the call's markers, or up to the reply's end if it
/// is not closed.
pub fn call(tools: &Tools, text: &str, is_closed: bool) -> Option<(String, String)> {
    // The reply may have been cut within a value that happens to end as a call does.
    let ends_within_value = match tools.format {
        CallFormat::Gemma => text.matches(QUOTE).count() % 2 == 1,
        _ => text.rfind("<parameter=") > text.rfind("</parameter>"),
    };
    if !is_closed && ends_within_value {
        return None;
    }
    let (name, arguments) = if tools.format == CallFormat::Gemma {
        gemma(text.trim())?
    } else {
        xml(tools, text.trim())?
    };
    (!name.is_empty()).then(|| (name.into(), Value::from(arguments).to_string()))
}

fn gemma(text: &str) -> Option<(&str, Map<String, Value>)> {
    static KEY: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"([{,]\s*)([^\s{}\[\],:][^{}\[\],:]*):").expect("the pattern is fixed")
    });
    let (name, arguments) = text
        .strip_prefix("call:")
        .and_then(|rest| Some(rest.split_at(rest.find('{')?)))?;
    let spell = |(index, piece): (usize, &str)| match index % 2 {
        0 => KEY
            .replace_all(piece, "$1\"$2\":")
            .replace(":None", ":null"),
        _ => Value::from(piece).to_string(),
    };
    let as_json = || {
        serde_json::from_str(
            &arguments
                .split(QUOTE)
                .enumerate()
                .map(spell)
                .collect::<String>(),
        )
    };
    Some((
        name.trim(),
        serde_json::from_str(arguments)
            .or_else(|_| as_json())
            .ok()?,
    ))
}

/// Values are bare, so only the tool's schema says which are strings.
fn xml<'a>(tools: &Tools, text: &'a str) -> Option<(&'a str, Map<String, Value>)> {
    let (name, rest) = text
        .strip_prefix("<function=")?
        .strip_suffix("</function>")?
        .split_once('>')?;
    let schema = tools
        .list
        .iter()
        .find(|tool| tool.name == name)
        .map_or(&Value::Null, |tool| &tool.parameters);
    let argument = |written: &str| {
        let (key, value) = written.split_once('>')?;
        let value = value
            .rsplit_once("</parameter>")
            .map_or(value, |(value, _)| value);
        let value = value.strip_prefix('\n').unwrap_or(value);
        let value = value.strip_suffix('\n').unwrap_or(value);
        let own = &schema["properties"][key];
        let kinds = own["anyOf"]
            .as_array()
            .into_iter()
            .flatten()
            .chain([own])
            .map(|option| option["type"].to_string());
        let kinds: String = kinds.collect();
        let parsed = match value.trim() {
            "None" | "null" if kinds.contains("\"null\"") => Some(Value::Null),
            _ if kinds.contains("string") => None,
            "True" => Some(true.into()),
            "False" => Some(false.into()),
            other => serde_json::from_str(other).ok(),
        };
        Some((key.into(), parsed.unwrap_or(value.into())))
    };
    Some((
        name,
        rest.split("<parameter=")
            .skip(1)
            .map(argument)
            .collect::<Option<_>>()?,
    ))
}
