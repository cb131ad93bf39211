//! Rewrites a request for a message as a chat request.

use engine::Invalid;
use serde_json::{Map, Value, json};

use crate::fields::{Fields, shown};

pub const SPELLINGS: &[(&str, &str)] = &[
    ("].function", "]"),
    ("prompt", "messages"),
    ("stop", "stop_sequences"),
    ("response_format", "output_config.format"),
    (
        "response_format.json_schema.schema",
        "output_config.format.schema",
    ),
    ("thinking_token_budget", "thinking.budget_tokens"),
];

pub fn translate(fields: &mut Fields) -> Result<(), Invalid> {
    fields.refuse("n", &[json!(1)], "send several requests")?;
    for key in ["logprobs", "top_logprobs", "prompt_logprobs", "echo"] {
        fields.refuse(key, &[], "use chat completions")?;
    }
    fields.rename("stop_sequences", "stop");
    let mut messages = Vec::new();
    if fields.peek("system").is_some() {
        add_message(&mut messages, "system", blocks(fields, "system")?)?;
    }
    for mut message in fields.objects("messages")? {
        add_message(
            &mut messages,
            &message.require::<String>("role")?,
            blocks(&mut message, "content")?,
        )?;
    }
    // A last message of the assistant's is the start of the reply.
    fields.set(
        "continue_final_message",
        messages
            .last()
            .is_some_and(|last| last["role"] == "assistant"),
    );
    fields.set("messages", messages);

    let tools: Vec<Value> = fields
        .objects("tools")?
        .into_iter()
        .map(tool)
        .collect::<Result<_, _>>()?;
    let mut choice = fields.object("tool_choice")?;
    let chosen = match choice.or("type", String::from("auto"))?.as_str() {
        "any" => json!("required"),
        "tool" => {
            json!({"type": "function", "function": {"name": choice.require::<String>("name")?}})
        }
        kind @ ("auto" | "none") => json!(kind),
        other => {
            return Err(Invalid::value(
                "tool_choice.type",
                "auto, any, tool or none",
                shown(&other.into()),
            ));
        }
    };
    fields.set("tools", tools);
    fields.set("tool_choice", chosen);
    fields.set(
        "parallel_tool_calls",
        !choice.or("disable_parallel_tool_use", false)?,
    );

    let mut thinking = fields.object("thinking")?;
    let mut output = fields.object("output_config")?;
    if let Some(kind) = thinking.get::<String>("type")? {
        if !["enabled", "adaptive", "disabled"].contains(&&*kind) {
            return Err(Invalid::value(
                "thinking.type",
                "enabled, adaptive or disabled",
                shown(&kind.into()),
            ));
        }
        let mut variables = fields.or("chat_template_kwargs", Map::new())?;
        variables
            .entry("enable_thinking")
            .or_insert((kind != "disabled").into());
        fields.set("chat_template_kwargs", variables);
        fields.set(
            "thinking_token_budget",
            thinking.get::<i64>("budget_tokens")?,
        );
    }
    if let Some(mut format) = output
        .get::<Map<String, Value>>("format")?
        .or(fields.get("output_format")?)
    {
        fields.set(
            "response_format",
            json!({"type": "json_schema", "json_schema": {"schema": format.shift_remove("schema")}}),
        );
    }
    fields.set("reasoning_effort", output.get::<String>("effort")?);
    [choice, thinking, output]
        .into_iter()
        .for_each(|nested| fields.absorb(nested));
    Ok(())
}

fn tool(mut tool: Fields) -> Result<Value, Invalid> {
    tool.refuse(
        "type",
        &[json!("custom")],
        "only tools with an input_schema can be used",
    )?;
    let mut function = Fields::new(String::new(), Map::new());
    function.set("name", tool.require::<String>("name")?);
    function.set("description", tool.get::<String>("description")?);
    function.set(
        "parameters",
        tool.require::<Map<String, Value>>("input_schema")?,
    );
    function.set("strict", tool.get::<bool>("strict")?);
    Ok(json!({"type": "function", "function": function.into_rest()}))
}

/// Content is a list of blocks, or the text of one.
fn blocks(holder: &mut Fields, key: &str) -> Result<Vec<Fields>, Invalid> {
    if let Some(text) = holder
        .peek(key)
        .filter(|content| content.is_string())
        .cloned()
    {
        holder.set(key, json!([{"type": "text", "text": text}]));
    }
    holder.objects(key)
}

/// Each tool's result is a message of its own, before the rest.
fn add_message(messages: &mut Vec<Value>, role: &str, content: Vec<Fields>) -> Result<(), Invalid> {
    let mut message = json!({"role": role});
    let mut parts = Vec::new();
    let mut calls = Vec::new();
    let before = messages.len();
    for mut block in content {
        match block.require::<String>("type")?.as_str() {
            "thinking" => message["reasoning"] = block.require::<String>("thinking")?.into(),
            "redacted_thinking" => {}
            "tool_use" => {
                let function = json!({"name": block.require::<String>("name")?, "arguments": block.require::<Map<String, Value>>("input")?});
                calls.push(json!({"id": block.require::<String>("id")?, "type": "function", "function": function}));
            }
            "tool_result" => {
                let inner = blocks(&mut block, "content")?
                    .into_iter()
                    .map(|mut inner| part(&inner.require::<String>("type")?, inner));
                let mut result: Vec<Value> = inner.collect::<Result<_, _>>()?;
                if block.or("is_error", false)? {
                    result.insert(0, json!({"type": "text", "text": "Error:"}));
                }
                messages.push(
                    json!({"role": "tool", "tool_call_id": block.require::<String>("tool_use_id")?, "content": result}),
                );
            }
            kind => parts.push(part(kind, block)?),
        }
    }
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    let is_only_results = parts.is_empty() && messages.len() > before;
    message["content"] = parts.into();
    messages.extend((!is_only_results).then_some(message));
    Ok(())
}

fn part(kind: &str, mut block: Fields) -> Result<Value, Invalid> {
    match kind {
        "text" => Ok(json!({"type": "text", "text": block.require::<String>("text")?})),
        "image" => {
            let mut source = block.object("source")?;
            let url = match source.get::<String>("url")? {
                Some(url) => url,
                None => format!(
                    "data:{};base64,{}",
                    source.require::<String>("media_type")?,
                    source.require::<String>("data")?
                ),
            };
            Ok(json!({"type": "image_url", "image_url": url}))
        }
        _ => Err(Invalid::value(
            &block.name("type"),
            "text, image, thinking, tool_use or tool_result",
            shown(&kind.into()),
        )),
    }
}
