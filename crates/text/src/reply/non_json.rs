//! Tool calls whose arguments are not JSON. Each is converted to JSON once it is complete.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::{Map, Value};

use super::call::ParsedCall;
use crate::{CallFormat, Tools};

const GEMMA_QUOTE: &str = "<|\"|>";

/// `text` is what lies between the call's markers, or up to the reply's end if it is not closed.
pub fn parse(tools: &Tools, text: &str, is_closed: bool) -> Option<ParsedCall> {
    let is_gemma = tools.format == CallFormat::Gemma;
    // The reply may have been truncated within a value that happens to end as a call does.
    let ends_within_value = if is_gemma {
        text.matches(GEMMA_QUOTE).count() % 2 == 1
    } else {
        text.rfind("<parameter=") > text.rfind("</parameter>")
    };
    if !is_closed && ends_within_value {
        return None;
    }
    let call = if is_gemma {
        parse_gemma(text.trim())
    } else {
        parse_xml(tools, text.trim())
    };
    call.filter(|call| !call.name.is_empty())
}

fn parsed_call(name: &str, arguments: Map<String, Value>) -> ParsedCall {
    ParsedCall {
        name: name.into(),
        arguments: Value::from(arguments).to_string(),
    }
}

fn parse_gemma(text: &str) -> Option<ParsedCall> {
    let text = text.strip_prefix("call:")?;
    let (name, arguments) = text.split_at(text.find('{')?);
    // Under a grammar the arguments are already JSON.
    let arguments = serde_json::from_str(arguments)
        .or_else(|_| serde_json::from_str(&gemma_to_json(arguments)));
    Some(parsed_call(name.trim(), arguments.ok()?))
}

/// Quotes the keys, and escapes the strings.
fn gemma_to_json(arguments: &str) -> String {
    static KEY: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"([{,]\s*)([^\s{}\[\],:][^{}\[\],:]*):").expect("the pattern is fixed")
    });
    let mut json = String::new();
    for (index, part) in arguments.split(GEMMA_QUOTE).enumerate() {
        let is_string = index % 2 == 1;
        if is_string {
            json += &Value::from(part).to_string();
        } else {
            json += &KEY.replace_all(part, "$1\"$2\":").replace(":None", ":null");
        }
    }
    json
}

fn parse_xml(tools: &Tools, text: &str) -> Option<ParsedCall> {
    let (name, body) = text
        .strip_prefix("<function=")?
        .strip_suffix("</function>")?
        .split_once('>')?;
    let tool = tools.list.iter().find(|tool| tool.name == name);
    let schema = tool.map_or(&Value::Null, |tool| &tool.parameters);
    let mut arguments = Map::new();
    for parameter in body.split("<parameter=").skip(1) {
        let (key, value) = parameter.split_once('>')?;
        let value = value
            .rsplit_once("</parameter>")
            .map_or(value, |(value, _)| value);
        let value = value.strip_prefix('\n').unwrap_or(value);
        let value = value.strip_suffix('\n').unwrap_or(value);
        arguments.insert(key.into(), xml_value(value, &schema["properties"][key]));
    }
    Some(parsed_call(name, arguments))
}

/// Values are unquoted, so only the parameter's schema says whether one is a string.
fn xml_value(text: &str, schema: &Value) -> Value {
    let alternatives = schema["anyOf"]
        .as_array()
        .into_iter()
        .flatten()
        .chain([schema]);
    let types: String = alternatives
        .map(|schema| schema["type"].to_string())
        .collect();
    match text.trim() {
        "None" | "null" if types.contains("\"null\"") => Value::Null,
        _ if types.contains("string") => text.into(),
        "True" => true.into(),
        "False" => false.into(),
        trimmed => serde_json::from_str(trimmed).unwrap_or_else(|_| text.into()),
    }
}
