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
    /// Tokens that calls are written with, which must be shown even where they are special.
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
        match () {
            () if source.contains("[TOOL_CALLS]") => Some(if source.contains("[ARGS]") {
                Self::MistralNamed
            } else {
                Self::Mistral
            }),
            () if source.contains("<|channel|>") => Some(Self::Harmony),
            () if source.contains("<|tool_call>") => Some(Self::Gemma),
            () if source.contains("<parameter=") && source.contains("<tool_call>") => {
                Some(Self::QwenXml)
            }
            () if source.contains("<function=") || source.contains("<arg_key>") => None,
            () if source.contains("<tool_call>") => Some(Self::Hermes),
            () if source.contains("<|python_tag|>") || source.contains("ipython") => {
                Some(Self::Llama3)
            }
            () => None,
        }
    }

    pub(crate) fn closer(self) -> &'static str {
        if self == Self::Gemma {
            "<tool_call|>"
        } else {
            "</tool_call>"
        }
    }

    pub(crate) fn opener(self) -> &'static str {
        match self {
            Self::Hermes | Self::QwenXml => "<tool_call>",
            Self::Gemma => "<|tool_call>",
            Self::Harmony => "<|channel|>",
            Self::Llama3 => "<|python_tag|>",
            Self::Mistral | Self::MistralNamed => "[TOOL_CALLS]",
        }
    }
}

/// For a template that knows nothing of tools: writes them, earlier calls and their results into
/// the messages' text.
pub fn spell_out(messages: &[Value], tools: &[Value]) -> Vec<Value> {
    let text = |message: &Value| match &message["content"] {
        Value::Array(parts) => parts
            .iter()
            .filter_map(|part| part["text"].as_str())
            .collect::<Vec<_>>()
            .join("\n"),
        content => content.as_str().unwrap_or_default().into(),
    };
    let mut spelled = Vec::<Value>::new();
    let mut was_result = false;
    for message in messages {
        let is_result = message["role"] == "tool";
        if is_result {
            let result = format!("<tool_response>\n{}\n</tool_response>", text(message));
            match spelled
                .last_mut()
                .filter(|_| was_result)
                .map(|last| &mut last["content"])
            {
                Some(Value::String(earlier)) => earlier.extend(["\n", &result]),
                _ => spelled.push(json!({"role": "user", "content": result})),
            }
        } else if let Some(calls) = message["tool_calls"]
            .as_array()
            .filter(|calls| !calls.is_empty())
        {
            let call = |call: &Value| json!({"name": call["function"]["name"], "arguments": call["function"]["arguments"]});
            let calls: String = calls
                .iter()
                .map(|each| format!("\n<tool_call>\n{}\n</tool_call>", call(each)))
                .collect();
            spelled.push(
                json!({"role": message["role"], "content": (text(message) + &calls).trim_start()}),
            );
        } else {
            spelled.push(message.clone());
        }
        was_result = is_result;
    }
    // In the first user message, since many such templates refuse a system message.
    if let Some(first) = spelled
        .iter_mut()
        .find(|message| message["role"] == "user")
        .filter(|_| !tools.is_empty())
    {
        let list: String = tools
            .iter()
            .map(|tool| format!("{}\n", tool.get("function").unwrap_or(tool)))
            .collect();
        let offer = format!(
            "You can call these tools:\n{list}To call one, write <tool_call>{{\"name\": NAME, \
             \"arguments\": OBJECT}}</tool_call>.\n\n"
        );
        match &mut first["content"] {
            Value::Array(parts) => parts.insert(0, json!({"type": "text", "text": offer})),
            content => *content = (offer + content.as_str().unwrap_or_default()).into(),
        }
    }
    spelled
}
