//! Lark rules for tool calls, in each model's own format.

use ops::Result;
use serde_json::Value;

use super::{JsonStyle, SpecialIds, literal};
use crate::{CallFormat, Tool, Tools};

const ANY_TEXT: &str = r"/(?s:.*)/";

/// A special token is named by its id, since text cannot spell it.
fn marker(special_ids: &SpecialIds, name: &str) -> String {
    special_ids
        .get(name)
        .map_or_else(|| literal(name), |id| format!("<[{id}]>"))
}

/// Defines `calls`, and `opened`, which is what follows a format's opener.
pub fn rules(
    tools: &Tools,
    special_ids: &SpecialIds,
    json: &dyn Fn(&Value, &JsonStyle) -> Result<String>,
) -> Result<String> {
    let mut rules = String::new();
    let mut choices = Vec::new();
    for (
        index,
        Tool {
            name,
            parameters,
            is_strict,
        },
    ) in tools.list.iter().enumerate()
    {
        let key = if tools.format == CallFormat::Llama3 {
            "parameters"
        } else {
            "arguments"
        };
        choices.push(match tools.format {
            CallFormat::MistralNamed => {
                format!(
                    "{} {} arguments_{index}",
                    literal(name),
                    marker(special_ids, "[ARGS]")
                )
            }
            CallFormat::Gemma => format!("{} arguments_{index}", literal(&format!("call:{name}"))),
            CallFormat::Harmony => {
                let [constrain, message] =
                    ["<|constrain|>", "<|message|>"].map(|name| marker(special_ids, name));
                format!(
                    r#"{} {constrain} "json" {message} arguments_{index}"#,
                    literal(&format!("commentary to=functions.{name} "))
                )
            }
            _ => {
                format!(
                    "{} arguments_{index} \"}}\"",
                    literal(&format!("{{\"name\": {}, \"{key}\": ", literal(name)))
                )
            }
        });
        let style = JsonStyle {
            whitespace: Some(String::new()),
            is_lenient: !is_strict,
        };
        rules += &format!("arguments_{index}: {}\n", json(parameters, &style)?);
    }
    let opener = marker(special_ids, tools.format.opener());
    let more = |next: &str| {
        if tools.parallel {
            format!("({next})*")
        } else {
            String::new()
        }
    };
    let (opened, calls) = match tools.format {
        CallFormat::Harmony => ("call".into(), format!("{opener} opened")),
        CallFormat::Gemma => (
            format!("call {}", marker(special_ids, tools.format.closer())),
            format!("{opener} opened {}", more(&format!("{opener} opened"))),
        ),
        CallFormat::Hermes | CallFormat::QwenXml => (
            format!(r#""\n" call "\n" {}"#, marker(special_ids, "</tool_call>")),
            format!(
                "{opener} opened {}",
                more(&format!(r#""\n" {opener} opened"#))
            ),
        ),
        CallFormat::Llama3 => (format!("call {}", more(r#""; " call"#)), "opened".into()),
        CallFormat::Mistral => (
            format!(r#"" "? "[" call {} "]""#, more(r#"", " call"#)),
            format!("{opener} opened"),
        ),
        CallFormat::MistralNamed => (
            "call".into(),
            format!("{opener} opened {}", more(&format!("{opener} opened"))),
        ),
    };
    Ok(format!(
        "calls: {calls}\nopened: {opened}\ncall: {}\n{rules}",
        choices.join(" | ")
    ))
}

/// What an answer that is no call begins with.
pub fn answer_lead(tools: &Tools, special_ids: &SpecialIds) -> String {
    let [channel, message] = ["<|channel|>", "<|message|>"].map(|name| marker(special_ids, name));
    if tools.format == CallFormat::Harmony {
        format!(r#"{channel} "final" {message}"#)
    } else {
        String::new()
    }
}

/// A start rule for any text in which whatever opens a call goes on as a valid one.
pub fn among_text(tools: &Tools, special_ids: &SpecialIds) -> String {
    let opener = tools.format.opener();
    let call = match special_ids.get(opener) {
        Some(id) => format!("\nlead: {ANY_TEXT} <[{id}]>"),
        None => format!("\nlead[lazy]: /(?s:.*){}/", regex::escape(opener)),
    };
    match (tools.format, tools.parallel) {
        (CallFormat::Harmony, _) => format!(
            "start: calls | {} {ANY_TEXT}",
            answer_lead(tools, special_ids)
        ),
        (CallFormat::Llama3, _) => {
            format!(r"start: calls | /\s*[^{{\s](?s:.*)/ | lead opened{call}")
        }
        (_, true) => format!("start: (lead opened)* {ANY_TEXT}{call}"),
        (_, false) => format!("start: lead opened | {ANY_TEXT}{call}"),
    }
}
