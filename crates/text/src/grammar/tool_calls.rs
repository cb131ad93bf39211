//! Lark rules for tool calls, in each model's own format.

use ops::Result;
use serde_json::Value;

use super::{JsonStyle, SpecialIds, literal};
use crate::{CallFormat, Tools};

const ANY_TEXT: &str = r"/(?s:.*)/";

/// A special token is referred to by id, since no text produces it.
fn marker(special_ids: &SpecialIds, name: &str) -> String {
    special_ids
        .get(name)
        .map_or_else(|| literal(name), |id| format!("<[{id}]>"))
}

/// Defines the rules `calls`, and `opened` for what follows a format's start marker.
pub fn rules(
    tools: &Tools,
    special_ids: &SpecialIds,
    json: &dyn Fn(&Value, &JsonStyle) -> Result<String>,
) -> Result<String> {
    let mut argument_rules = String::new();
    let mut alternatives = Vec::new();
    for (index, tool) in tools.list.iter().enumerate() {
        let arguments = format!("arguments_{index}");
        let style = JsonStyle {
            whitespace: Some(String::new()),
            is_lenient: !tool.is_strict,
        };
        argument_rules += &format!("{arguments}: {}\n", json(&tool.parameters, &style)?);
        alternatives.push(call_rule(tools.format, special_ids, &tool.name, &arguments));
    }
    Ok(format!(
        "calls: {}\nopened: {}\ncall: {}\n{argument_rules}",
        calls_rule(tools, special_ids),
        opened_rule(tools, special_ids),
        alternatives.join(" | ")
    ))
}

/// One tool's name and arguments. `arguments` is the name of their rule.
fn call_rule(format: CallFormat, special_ids: &SpecialIds, name: &str, arguments: &str) -> String {
    match format {
        CallFormat::MistralNamed => format!(
            "{} {} {arguments}",
            literal(name),
            marker(special_ids, "[ARGS]")
        ),
        CallFormat::Gemma => format!("{} {arguments}", literal(&format!("call:{name}"))),
        CallFormat::Harmony => {
            let header = literal(&format!("commentary to=functions.{name} "));
            let constrain = marker(special_ids, "<|constrain|>");
            let message = marker(special_ids, "<|message|>");
            format!(r#"{header} {constrain} "json" {message} {arguments}"#)
        }
        CallFormat::Hermes | CallFormat::Llama3 | CallFormat::Mistral | CallFormat::QwenXml => {
            let key = if format == CallFormat::Llama3 {
                "parameters"
            } else {
                "arguments"
            };
            let prefix = literal(&format!(r#"{{"name": {}, "{key}": "#, literal(name)));
            format!(r#"{prefix} {arguments} "}}""#)
        }
    }
}

/// Repeats `rule` any number of times, if parallel calls are allowed.
fn more_calls(tools: &Tools, rule: &str) -> String {
    if tools.parallel {
        format!("({rule})*")
    } else {
        String::new()
    }
}

fn opened_rule(tools: &Tools, special_ids: &SpecialIds) -> String {
    let end = marker(special_ids, tools.format.end_marker());
    match tools.format {
        CallFormat::Harmony | CallFormat::MistralNamed => "call".into(),
        CallFormat::Gemma => format!("call {end}"),
        CallFormat::Hermes | CallFormat::QwenXml => format!(r#""\n" call "\n" {end}"#),
        CallFormat::Llama3 => format!("call {}", more_calls(tools, r#""; " call"#)),
        CallFormat::Mistral => {
            format!(r#"" "? "[" call {} "]""#, more_calls(tools, r#"", " call"#))
        }
    }
}

fn calls_rule(tools: &Tools, special_ids: &SpecialIds) -> String {
    let one = format!(
        "{} opened",
        marker(special_ids, tools.format.start_marker())
    );
    match tools.format {
        CallFormat::Llama3 => "opened".into(),
        CallFormat::Harmony | CallFormat::Mistral => one,
        CallFormat::Gemma | CallFormat::MistralNamed => {
            format!("{one} {}", more_calls(tools, &one))
        }
        CallFormat::Hermes | CallFormat::QwenXml => {
            format!("{one} {}", more_calls(tools, &format!(r#""\n" {one}"#)))
        }
    }
}

/// What an answer without calls begins with.
pub fn answer_prefix(tools: &Tools, special_ids: &SpecialIds) -> String {
    if tools.format != CallFormat::Harmony {
        return String::new();
    }
    let channel = marker(special_ids, "<|channel|>");
    let message = marker(special_ids, "<|message|>");
    format!(r#"{channel} "final" {message}"#)
}

/// The start rule for `tool_choice: auto`: any text, in which a start marker must begin a valid
/// call.
pub fn auto_start_rule(tools: &Tools, special_ids: &SpecialIds) -> String {
    let start_marker = tools.format.start_marker();
    let lead_rule = match special_ids.get(start_marker) {
        Some(id) => format!("\nlead: {ANY_TEXT} <[{id}]>"),
        None => format!("\nlead[lazy]: /(?s:.*){}/", regex::escape(start_marker)),
    };
    match (tools.format, tools.parallel) {
        (CallFormat::Harmony, _) => format!(
            "start: calls | {} {ANY_TEXT}",
            answer_prefix(tools, special_ids)
        ),
        (CallFormat::Llama3, _) => {
            format!(r"start: calls | /\s*[^{{\s](?s:.*)/ | lead opened{lead_rule}")
        }
        (_, true) => format!("start: (lead opened)* {ANY_TEXT}{lead_rule}"),
        (_, false) => format!("start: lead opened | {ANY_TEXT}{lead_rule}"),
    }
}
