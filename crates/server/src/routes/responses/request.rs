//! Rewrites a request for a response as a chat request.

use engine::Invalid;
use serde_json::{Map, Value, json};

use crate::fields::{Fields, shown};

pub const SPELLINGS: &[(&str, &str)] = &[
    ("].function", "]"),
    ("prompt", "input"),
    ("messages", "input"),
    ("max_tokens", "max_output_tokens"),
    ("response_format", "text.format"),
    ("response_format.json_schema.schema", "text.format.schema"),
];

pub fn translate(fields: &mut Fields) -> Result<(), Invalid> {
    let stateless = "nothing is stored, so send the whole conversation as input";
    for key in ["previous_response_id", "conversation", "prompt"] {
        fields.refuse(key, &[], stateless)?;
    }
    fields.refuse(
        "background",
        &[json!(false)],
        "wait for the reply, or stream it",
    )?;
    fields.refuse("n", &[json!(1)], "send several requests")?;
    fields.refuse("top_logprobs", &[json!(0)], "use chat completions")?;
    for key in ["logprobs", "prompt_logprobs", "echo", "messages"] {
        fields.refuse(key, &[], "use chat completions")?;
    }
    fields.refuse("truncation", &[json!("disabled")], "shorten the input")?;
    fields.get::<Map<String, Value>>("metadata")?;
    if fields.or("store", false)? {
        fields.report("store".into());
    }
    fields.rename("max_output_tokens", "max_tokens");
    let mut messages = Vec::from_iter(
        fields
            .get::<String>("instructions")?
            .map(|text| json!({"role": "system", "content": text})),
    );
    match fields.peek("input") {
        Some(Value::Array(_)) => fields
            .objects("input")?
            .into_iter()
            .try_for_each(|item| add_item(&mut messages, item))?,
        _ => messages.push(json!({"role": "user", "content": fields.require::<String>("input")?})),
    }
    fields.set("messages", messages);

    let tools: Vec<Value> = fields
        .objects("tools")?
        .into_iter()
        .map(tool)
        .collect::<Result<_, _>>()?;
    fields.set("tools", tools);
    if let Some(name) = fields
        .peek("tool_choice")
        .filter(|choice| choice["type"] == "function")
        .map(|choice| choice["name"].clone())
    {
        fields.set(
            "tool_choice",
            json!({"type": "function", "function": {"name": name}}),
        );
    }
    let mut text = fields.object("text")?;
    let mut reasoning = fields.object("reasoning")?;
    if let Some(mut format) = text.get::<Map<String, Value>>("format")? {
        let kind = format.shift_remove("type").unwrap_or_default();
        fields.set(
            "response_format",
            if kind == "json_schema" {
                json!({"type": kind, "json_schema": format})
            } else {
                json!({"type": kind})
            },
        );
    }
    fields.set("reasoning_effort", reasoning.get::<String>("effort")?);
    [text, reasoning]
        .into_iter()
        .for_each(|nested| fields.absorb(nested));
    Ok(())
}

fn tool(mut tool: Fields) -> Result<Value, Invalid> {
    tool.refuse("type", &[json!("function")], "only functions can be tools")?;
    Ok(json!({"type": "function", "function": tool.into_rest()}))
}

/// Reasoning, text and calls that follow each other make one message of the assistant's.
fn add_item(messages: &mut Vec<Value>, mut item: Fields) -> Result<(), Invalid> {
    let kind = item.or("type", String::from("message"))?;
    let mut join = |key: &str, value: Value| {
        let has_room = |last: &Value| {
            last["role"] == "assistant"
                && (key == "tool_calls" || last.get("content").is_none() && last.get(key).is_none())
        };
        let mut message = messages
            .pop_if(|last| has_room(last))
            .unwrap_or(json!({"role": "assistant"}));
        match (&mut message[key], value) {
            (Value::Array(calls), Value::Array(more)) => calls.extend(more),
            (slot, value) => *slot = value,
        }
        messages.push(message);
    };
    match kind.as_str() {
        "message" => match (item.require::<String>("role")?, item.take("content")) {
            (role, Some(content)) if role == "assistant" => join("content", content),
            (role, content) => messages.push(json!({"role": role, "content": content})),
        },
        "reasoning" => {
            let parts = item.objects(if item.peek("content").is_some() {
                "content"
            } else {
                "summary"
            })?;
            join(
                "reasoning",
                parts
                    .into_iter()
                    .map(|mut part| part.require("text"))
                    .collect::<Result<Vec<String>, _>>()?
                    .join("\n")
                    .into(),
            );
        }
        "function_call" => {
            let function = json!({"name": item.require::<String>("name")?, "arguments": item.require::<String>("arguments")?});
            join(
                "tool_calls",
                json!([{"id": item.require::<String>("call_id")?, "type": "function", "function": function}]),
            );
        }
        "function_call_output" => {
            messages.push(json!({"role": "tool", "tool_call_id": item.require::<String>("call_id")?, "content": item.take("output")}));
        }
        _ => {
            return Err(Invalid::value(
                &item.name("type"),
                "message, reasoning, function_call or function_call_output",
                shown(&kind.into()),
            ));
        }
    }
    Ok(())
}
