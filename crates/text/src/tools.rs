//! Tools that a model may call, and the formats in which models write their calls.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CallFormat {
    /// `<tool_call>{"name": …, "arguments": …}</tool_call>`, as Qwen writes too.
    Hermes,
    /// `{"name": …, "parameters": …}` as the whole reply.
    Llama3,
    /// `[TOOL_CALLS][{"name": …, "arguments": …}]`.
    Mistral,
    /// `[TOOL_CALLS]name[ARGS]{…}`.
    MistralNamed,
    /// `<tool_call><function=name><parameter=key>…`, as Qwen3.5 and Qwen3-Coder write. A grammar
    /// has them write as Hermes does.
    QwenXml,
    /// `<|tool_call>call:name{key:<|"|>…<|"|>}<tool_call|>`. A grammar has it write the arguments
    /// as JSON.
    Gemma,
    /// A message `to=functions.name`, which ends the reply.
    Harmony,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tool {
    pub name: String,
    /// A JSON schema.
    pub parameters: Value,
    pub is_strict: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tools {
    pub list: Arc<[Tool]>,
    pub format: CallFormat,
    pub parallel: bool,
}

impl CallFormat {
    /// Tool call markers, which the parser needs even if special tokens are skipped.
    pub const MARKERS: [&str; 9] = [
        "<tool_call>",
        "</tool_call>",
        "<|python_tag|>",
        "[TOOL_CALLS]",
        "[ARGS]",
        "[CALL_ID]",
        "<|tool_call>",
        "<tool_call|>",
        "<|\"|>",
    ];

    /// The format that a chat template writes calls in.
    pub(crate) fn of_template(source: &str) -> Option<Self> {
        let has = |marker: &str| source.contains(marker);
        if has("[TOOL_CALLS]") && has("[ARGS]") {
            Some(Self::MistralNamed)
        } else if has("[TOOL_CALLS]") {
            Some(Self::Mistral)
        } else if has("<|channel|>") {
            Some(Self::Harmony)
        } else if has("<|tool_call>") {
            Some(Self::Gemma)
        } else if has("<parameter=") && has("<tool_call>") {
            Some(Self::QwenXml)
        } else if has("<function=") || has("<arg_key>") || has("<invoke name=") {
            // Other XML formats, which must not be taken for Hermes.
            None
        } else if has("<tool_call>") {
            Some(Self::Hermes)
        } else if has("<|python_tag|>") || has("ipython") && has("\"parameters\"") {
            // Pythonic templates have Llama's `ipython` role too, but not its JSON.
            Some(Self::Llama3)
        } else {
            None
        }
    }

    pub(crate) fn is_mistral(self) -> bool {
        matches!(self, Self::Mistral | Self::MistralNamed)
    }

    pub(crate) fn end_marker(self) -> &'static str {
        if self == Self::Gemma {
            "<tool_call|>"
        } else {
            "</tool_call>"
        }
    }

    pub(crate) fn start_marker(self) -> &'static str {
        match self {
            Self::Hermes | Self::QwenXml => "<tool_call>",
            Self::Gemma => "<|tool_call>",
            Self::Harmony => "<|channel|>",
            Self::Llama3 => "<|python_tag|>",
            Self::Mistral | Self::MistralNamed => "[TOOL_CALLS]",
        }
    }
}

/// For a template without tool support: writes the tools, earlier calls and their results into the
/// messages' text, in the Hermes format.
pub fn inline_tools(messages: &[Value], tools: &[Value]) -> Vec<Value> {
    let mut inlined = Vec::<Value>::new();
    let mut follows_result = false;
    for message in messages {
        let is_result = message["role"] == "tool";
        if is_result {
            let result = format!(
                "<tool_response>\n{}\n</tool_response>",
                message_text(message)
            );
            if follows_result
                && let Some(previous) = inlined.last_mut()
                && let Value::String(results) = &mut previous["content"]
            {
                results.extend(["\n", &result]);
            } else {
                inlined.push(json!({"role": "user", "content": result}));
            }
        } else {
            inlined.push(inline_calls(message));
        }
        follows_result = is_result;
    }
    // Many such templates refuse a system message, so the first user message lists the tools.
    if !tools.is_empty()
        && let Some(first) = inlined.iter_mut().find(|message| message["role"] == "user")
    {
        let prompt = tool_prompt(tools);
        match &mut first["content"] {
            Value::Array(parts) => parts.insert(0, json!({"type": "text", "text": prompt})),
            content => *content = (prompt + content.as_str().unwrap_or_default()).into(),
        }
    }
    inlined
}

fn inline_calls(message: &Value) -> Value {
    let calls = match &message["tool_calls"] {
        Value::Array(calls) if !calls.is_empty() => calls,
        _ => return message.clone(),
    };
    let mut text = message_text(message);
    for call in calls {
        let function = &call["function"];
        let call = json!({"name": function["name"], "arguments": function["arguments"]});
        text += &format!("\n<tool_call>\n{call}\n</tool_call>");
    }
    json!({"role": message["role"], "content": text.trim_start()})
}

fn tool_prompt(tools: &[Value]) -> String {
    let list: String = tools
        .iter()
        .map(|tool| format!("{}\n", tool.get("function").unwrap_or(tool)))
        .collect();
    format!(
        "You can call these tools:\n{list}To call one, write <tool_call>{{\"name\": NAME, \
         \"arguments\": OBJECT}}</tool_call>.\n\n"
    )
}

fn message_text(message: &Value) -> String {
    match &message["content"] {
        Value::Array(parts) => join_text_parts(parts),
        content => content.as_str().unwrap_or_default().into(),
    }
}

pub fn join_text_parts(parts: &[Value]) -> String {
    let texts: Vec<&str> = parts
        .iter()
        .filter_map(|part| part["text"].as_str())
        .collect();
    texts.join("\n")
}

#[cfg(test)]
mod tests {
    use super::CallFormat;

    #[test]
    fn a_template_is_not_taken_for_another_format_that_shares_a_marker() {
        let cases = [
            (
                r#"<tool_call>{"name": "{{ name }}"}"#,
                Some(CallFormat::Hermes),
            ),
            (r#"<tool_call><invoke name="{{ name }}">"#, None),
            (
                r#"ipython {"name": "{{ name }}", "parameters": {}}"#,
                Some(CallFormat::Llama3),
            ),
            ("ipython [{{ name }}({{ key }}={{ value }})]", None),
        ];
        for (source, format) in cases {
            assert_eq!(CallFormat::of_template(source), format, "{source}");
        }
    }
}
