//! The tools that a model may call, and their description for a template that has none.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::CallFormat;
use crate::messages::text_of;
use crate::reply::CallSyntax;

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
    /// Never empty. The first is the one that a grammar has the model write.
    formats: Arc<[CallFormat]>,
    pub parallel: bool,
    /// Whether a grammar holds the calls to their format and schemas.
    pub is_constrained: bool,
    /// What an answer without calls begins with.
    pub answer_prefix: String,
}

impl Tools {
    /// Without any format, Hermes' is used.
    pub fn new(list: Arc<[Tool]>, formats: Arc<[CallFormat]>) -> Self {
        Self {
            list,
            formats: if formats.is_empty() {
                [CallFormat::hermes()].into()
            } else {
                formats
            },
            parallel: true,
            is_constrained: false,
            answer_prefix: String::new(),
        }
    }

    pub fn format(&self) -> &CallFormat {
        &self.formats[0]
    }

    /// A text with every marker. The parser needs those even if special tokens are skipped.
    pub fn markers(&self) -> String {
        self.formats.iter().map(CallFormat::markers).collect()
    }

    pub(crate) fn find(&self, name: &str) -> Option<&Tool> {
        self.list.iter().find(|tool| tool.name == name)
    }

    /// The formats that the parser reads.
    pub(crate) fn syntaxes(&self) -> Vec<CallSyntax> {
        let count = if self.is_constrained { 1 } else { usize::MAX };
        let formats = self.formats.iter().take(count);
        formats
            .map(|format| CallSyntax::new(format, !self.is_constrained))
            .collect()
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
            let result = format!("<tool_response>\n{}\n</tool_response>", text_of(message));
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
    let mut text = text_of(message);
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
