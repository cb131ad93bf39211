use std::collections::HashMap;

use engine::{Finish, Invalid, Output};
use serde_json::{Value, json};

use crate::blocks::{Blocks, Change, Kind};
use crate::chat::{ChatRequest, respell};
use crate::choices::{Choices, Context, Shape};
use crate::context::RequestContext;
use crate::fields::Fields;
use crate::job::Job;
use crate::json::JsonObject;

pub struct ChatCompletion {
    echo: String,
    logprobs: bool,
    prompt_logprobs: Option<usize>,
    fresh: Blocks,
    /// Of the sequences that have begun and not ended.
    open: HashMap<usize, Blocks>,
}

pub fn read(
    context: &RequestContext,
    fields: &mut Fields,
) -> Result<Job<Choices<ChatCompletion>>, Invalid> {
    let limit = if fields.peek("max_completion_tokens").is_some() {
        "max_completion_tokens"
    } else {
        "max_tokens"
    };
    let ChatRequest {
        common,
        prompt,
        blocks: fresh,
        echo,
        ..
    } = ChatRequest::read(context, fields)?;
    let prompt_logprobs = context
        .engine
        .logprob_count("prompt_logprobs", common.params.prompt_logprobs)?;
    let shape = ChatCompletion {
        echo,
        logprobs: common.params.logprobs.is_some(),
        prompt_logprobs,
        fresh,
        open: HashMap::new(),
    };
    Job::new(context, common, vec![prompt], Choices(shape))
        .map_err(|invalid| respell(invalid, &[("prompt", "messages"), ("max_tokens", limit)]))
}

/// All that changed, as a message or as a delta.
fn message(blocks: &Blocks, changes: Vec<Change>, is_delta: bool) -> Value {
    let mut content = None::<String>;
    let mut reasoning = None::<String>;
    let mut calls = Vec::<(usize, Value, String)>::new();
    for change in changes {
        let (index, text, is_new) = match change {
            Change::Opened(index) => (index, String::new(), true),
            Change::Grew(index, text) => (index, text, false),
            Change::Closed(_) => continue,
        };
        match (&blocks.list[index].kind, calls.last_mut()) {
            (Kind::Text, _) => content.get_or_insert_default().push_str(&text),
            (Kind::Reasoning, _) => reasoning.get_or_insert_default().push_str(&text),
            (Kind::Call { id, name, number }, _) if is_new => {
                calls.push((
                    *number,
                    json!({"id": id, "type": "function", "function": {"name": name}}),
                    text,
                ));
            }
            (Kind::Call { .. }, Some((_, _, arguments))) => arguments.push_str(&text),
            (Kind::Call { number, .. }, None) => calls.push((*number, json!({}), text)),
        }
    }
    let calls = calls.into_iter().map(|(number, mut call, arguments)| {
        call["function"]["arguments"] = arguments.into();
        if is_delta {
            call["index"] = number.into();
        }
        call
    });
    let calls: Vec<Value> = calls.collect();
    let mut message = match is_delta {
        true if calls.is_empty() && reasoning.is_none() => {
            json!({"content": content.unwrap_or_default()})
        }
        true => content.map_or(json!({}), |content| json!({"content": content})),
        false => json!({"role": "assistant", "content": content, "refusal": null}),
    };
    if !is_delta || reasoning.is_some() {
        // vLLM has the first name now, and had the second.
        message["reasoning"] = json!(reasoning);
        message["reasoning_content"] = json!(reasoning);
    }
    if !is_delta || !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    message
}

impl Shape for ChatCompletion {
    const ID_PREFIX: &str = "chatcmpl-";
    const OBJECTS: [&str; 2] = ["chat.completion", "chat.completion.chunk"];

    fn opening(&self, context: &Context, envelope: &mut JsonObject) -> Option<JsonObject> {
        envelope.set(
            "prompt_token_ids",
            context.style.token_ids.then_some(context.prompt),
        );
        let mut choice = JsonObject::default();
        choice.set("delta", json!({"role": "assistant", "content": self.echo}));
        choice
            .set("logprobs", Value::Null)
            .set("finish_reason", Value::Null);
        Some(choice)
    }

    fn choice(
        &mut self,
        context: &Context,
        output: &Output,
        envelope: &mut JsonObject,
    ) -> JsonObject {
        let mut blocks = self
            .open
            .remove(&output.index)
            .unwrap_or_else(|| self.fresh.clone());
        let changes = blocks.push(output);
        let mut message = message(&blocks, changes, context.style.stream);
        let finish_reason = if blocks.awaits_results() {
            Some("tool_calls")
        } else {
            output.finish.as_ref().map(Finish::reason)
        };
        self.open
            .extend(output.finish.is_none().then_some((output.index, blocks)));
        if !context.style.stream && output.index == 0 {
            let ranked = self
                .prompt_logprobs
                .map(|count| context.names.ranked(&output.prompt_logprobs, count));
            envelope.set("prompt_logprobs", ranked);
            envelope.set(
                "prompt_token_ids",
                context.style.token_ids.then_some(context.prompt),
            );
        }
        if !context.style.stream && !self.echo.is_empty() {
            message["content"] = format!(
                "{}{}",
                self.echo,
                message["content"].as_str().unwrap_or_default()
            )
            .into();
        }
        let mut choice = JsonObject::default();
        choice.set(
            if context.style.stream {
                "delta"
            } else {
                "message"
            },
            message,
        );
        choice.set(
            "logprobs",
            self.logprobs
                .then(|| context.names.content(&output.logprobs)),
        );
        choice.set("finish_reason", finish_reason);
        choice
    }
}
