//! Fits a conversation to a chat template: vLLM's preprocessing, and then whatever else the
//! template needs in order to render all of it.

mod content_format;
mod instructions;
mod probe;
#[cfg(test)]
mod tests;
mod turns;

pub use content_format::ContentFormat;
pub use probe::MessageSupport;
use probe::Outcome;
use serde_json::{Map, Value, json};

use crate::{CallFormat, Chat};

/// Between the texts of messages that are joined.
const SEPARATOR: &str = "\n\n";

impl MessageSupport {
    /// `call_format` is the one that the model writes, if it is known.
    pub fn adapt(
        &self,
        messages: Vec<Value>,
        chat: &Chat,
        call_format: Option<&CallFormat>,
    ) -> Vec<Value> {
        let given_format = chat.content_format.or(self.given_format);
        let messages = instructions::place(messages, self, chat.is_agent);
        let messages = turns::alternate(messages, self);
        let mut messages = turns::split_calls(messages, self, chat.is_agent);
        if let Some(format) = call_format.filter(|_| chat.is_agent) {
            turns::write_dropped_calls(&mut messages, self, format);
        }
        for message in &mut messages {
            let format = given_format.unwrap_or_else(|| self.format_of(message, chat.is_agent));
            self.adapt_fields(message, chat.is_agent);
            if self.reads_one_part(message["role"].as_str().unwrap_or_default()) {
                convert_content(message, ContentFormat::String);
            }
            // vLLM gives a tool's result as a string in either format.
            let is_result = given_format.is_some() && message["role"] == "tool";
            convert_content(
                message,
                if is_result {
                    ContentFormat::String
                } else {
                    format
                },
            );
        }
        messages
    }

    /// The format that vLLM would give this message, unless only the other one is rendered.
    fn format_of(&self, message: &Value, is_agent: bool) -> ContentFormat {
        let role = message["role"].as_str().unwrap_or_default();
        let is_merged = message.get(instructions::MERGED).is_some();
        let usual = match role {
            "system" | "developer" | "user" | "assistant" if !is_merged => self.detected_format,
            _ => ContentFormat::String,
        };
        let outcome = self.outcome(role, usual);
        let keeps_vllm_prompt = !is_agent && is_merged;
        let stays = outcome == Outcome::Shown
            || outcome == Outcome::Dropped && keeps_vllm_prompt
            || self.outcome(role, usual.other()) != Outcome::Shown;
        if stays { usual } else { usual.other() }
    }

    fn adapt_fields(&self, message: &mut Value, is_agent: bool) {
        let has_text = !text_of(message).is_empty();
        let Some(fields) = message.as_object_mut() else {
            return;
        };
        fields.shift_remove(instructions::MERGED);
        // Templates assume that there is a call if the key is present.
        fields.retain(|key, calls| {
            key != "tool_calls" || calls.as_array().is_some_and(|calls| !calls.is_empty())
        });
        let keys = ["reasoning", "reasoning_content", "thinking"];
        let reasoning = keys.iter().find_map(|key| fields.get(*key)).cloned();
        let Some(reasoning) = reasoning.filter(Value::is_string) else {
            return;
        };
        let has_calls_and_text = has_text && fields.contains_key("tool_calls");
        // vLLM sets only the other two keys, but has a renderer of its own for harmony.
        let takes_thinking = self.reads_thinking
            && (is_agent || self.is_harmony)
            && !(has_calls_and_text && self.refuses_thinking_with_text);
        for key in keys {
            if key != "thinking" || takes_thinking {
                fields.entry(key).or_insert(reasoning.clone());
            }
        }
    }
}

fn convert_content(message: &mut Value, format: ContentFormat) {
    let Some(content) = message.get_mut("content") else {
        return;
    };
    let is_text = |part: &Value| part["type"] == "text";
    *content = match (content.take(), format) {
        // No string can hold an image.
        (Value::Array(parts), ContentFormat::String) if parts.iter().all(is_text) => {
            join_text_parts(&parts).into()
        }
        (Value::String(text), ContentFormat::OpenAi) => json!([text_part(&text)]),
        (Value::Null, ContentFormat::String) => "".into(),
        (Value::Null, ContentFormat::OpenAi) => json!([]),
        (content, _) => content,
    };
}

/// Gives a value to what a request may leave out, for a template that fails without one. Returns
/// whether anything was missing.
pub fn fill_gaps(context: &mut Map<String, Value>) -> bool {
    let mut has_gaps = false;
    let mut fill = |object: &mut Value, key: &str, gap: Value, filler: Value| {
        if object.is_object() && object[key] == gap {
            object[key] = filler;
            has_gaps = true;
        }
    };
    for message in items(context, "messages") {
        fill(message, "content", json!([]), json!([text_part("")]));
        if message["role"] == "assistant" {
            fill(message, "reasoning_content", Value::Null, "".into());
        }
    }
    for function in items(context, "tools").filter_map(|tool| tool.get_mut("function")) {
        fill(function, "description", Value::Null, "".into());
        fill(
            function,
            "parameters",
            Value::Null,
            json!({"type": "object"}),
        );
        if let Some(parameters) = function.get_mut("parameters") {
            fill(parameters, "properties", Value::Null, json!({}));
            let properties = parameters
                .get_mut("properties")
                .and_then(Value::as_object_mut);
            for property in properties
                .into_iter()
                .flat_map(|properties| properties.values_mut())
            {
                fill(property, "description", Value::Null, "".into());
            }
        }
    }
    if let Some(tools @ Value::Null) = context.get_mut("tools") {
        *tools = json!([]);
        has_gaps = true;
    }
    has_gaps
}

fn items<'a>(
    context: &'a mut Map<String, Value>,
    key: &str,
) -> impl Iterator<Item = &'a mut Value> {
    context
        .get_mut(key)
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
}

fn text_part(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

pub fn text_of(message: &Value) -> String {
    match &message["content"] {
        Value::Array(parts) => join_text_parts(parts),
        content => content.as_str().unwrap_or_default().into(),
    }
}

fn join_text_parts(parts: &[Value]) -> String {
    let texts = parts.iter().filter_map(|part| part["text"].as_str());
    texts
        .filter(|text| !text.is_empty())
        .collect::<Vec<_>>()
        .join("\n")
}

fn append(message: &mut Value, content: Value) {
    let added = json!({"content": content});
    let has_image = has_image(&added);
    if !has_image && text_of(&added).is_empty() {
        return;
    }
    let is_empty =
        parts(message).next().is_none() && message["content"].as_str().is_none_or(str::is_empty);
    match &mut message["content"] {
        own if is_empty => *own = added["content"].clone(),
        Value::String(text) if !has_image => text.extend([SEPARATOR, &text_of(&added)]),
        Value::Array(own) if !has_image => {
            let text = format!("{SEPARATOR}{}", text_of(&added));
            // Some templates read only one text part.
            match own.last_mut().and_then(|part| part.get_mut("text")) {
                Some(Value::String(last)) => last.push_str(&text),
                _ => own.push(text_part(&text)),
            }
        }
        Value::Array(own) => own.extend(parts(&added).cloned()),
        own => {
            let text = text_part(own.as_str().unwrap_or_default());
            *own = [text].into_iter().chain(parts(&added).cloned()).collect();
        }
    }
}

fn parts(message: &Value) -> impl Iterator<Item = &Value> {
    message["content"].as_array().into_iter().flatten()
}

fn has_image(message: &Value) -> bool {
    parts(message).any(|part| part["type"] != "text")
}
