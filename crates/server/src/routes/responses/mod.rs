//! OpenAI's Responses API, without its storage.

mod request;

use engine::{ChatTemplate, Finish, Invalid, Output, Reasoning};
use serde_json::{Value, json};

use crate::blocks::{Block, Blocks, Change, Kind};
use crate::chat::{ChatRequest, respell};
use crate::context::RequestContext;
use crate::error::ApiError;
use crate::fields::Fields;
use crate::job::{Job, Protocol, Turn, Usage, typed_event};

pub struct Responses {
    /// The request's fields that a response repeats.
    repeated: Value,
    blocks: Blocks,
    tokens: Vec<u32>,
    events: usize,
}

pub fn read(context: &RequestContext, fields: &mut Fields) -> Result<Job<Responses>, Invalid> {
    let mut repeated = json!({
        "instructions": null, "max_output_tokens": null, "metadata": {}, "parallel_tool_calls": true, "reasoning": null,
        "temperature": null, "text": {"format": {"type": "text"}}, "tool_choice": "auto", "tools": [], "top_p": null,
    });
    for (key, value) in repeated.as_object_mut().into_iter().flatten() {
        fields
            .peek(key)
            .into_iter()
            .for_each(|given| value.clone_from(given));
    }
    request::translate(fields)?;
    let job = ChatRequest::read(context, fields).and_then(
        |ChatRequest {
             common,
             prompt,
             blocks,
             ..
         }| {
            Job::new(
                context,
                common,
                vec![prompt],
                Responses {
                    repeated,
                    blocks,
                    tokens: Vec::new(),
                    events: 0,
                },
            )
        },
    );
    job.map_err(|invalid| respell(invalid, request::SPELLINGS))
}

/// A block's one part, and the name that the events of its text have.
fn part(kind: &Kind, text: &str) -> (Option<Value>, &'static str) {
    match kind {
        Kind::Reasoning => (
            Some(json!({"type": "reasoning_text", "text": text})),
            "reasoning_text",
        ),
        Kind::Text => (
            Some(json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []})),
            "output_text",
        ),
        Kind::Call { .. } => (None, "function_call_arguments"),
    }
}

impl Responses {
    fn is_at_length(&self) -> bool {
        self.blocks.finish == Some(Finish::Length)
    }

    fn item_id(&self, turn: &Turn, index: usize) -> String {
        let prefix = match self.blocks.list[index].kind {
            Kind::Reasoning => "rs",
            Kind::Text => "msg",
            Kind::Call { .. } => "fc",
        };
        format!("{prefix}_{}_{index}", &turn.id[Self::ID_PREFIX.len()..])
    }

    fn item(&self, turn: &Turn, index: usize, is_done: bool) -> Value {
        let block @ Block { kind, text } = &self.blocks.list[index];
        let content = Vec::from_iter(part(kind, text).0.filter(|_| is_done));
        let mut item = match kind {
            Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
            Kind::Text => json!({"type": "message", "role": "assistant", "content": content}),
            Kind::Call { id, name, .. } => {
                json!({"type": "function_call", "call_id": id, "name": name, "arguments": if is_done { text.as_str() } else { "" }})
            }
        };
        item["id"] = self.item_id(turn, index).into();
        item["status"] = match is_done {
            false => "in_progress",
            true if block.is_cut_call() => "incomplete",
            true if self.is_at_length() && index + 1 == self.blocks.list.len() => "incomplete",
            true => "completed",
        }
        .into();
        item
    }

    /// Those up to the end of the tag that closes the reasoning.
    fn reasoning_tokens(&self, turn: &Turn) -> usize {
        let (Ok(tokenizer), Some(Kind::Reasoning)) = (
            turn.app.engine.tokenizer(""),
            self.blocks.list.first().map(|block| &block.kind),
        ) else {
            return 0;
        };
        let style = turn
            .app
            .engine
            .chat_template()
            .and_then(ChatTemplate::reasoning);
        let tag = style.unwrap_or(Reasoning::Think).tags()[1].as_bytes();
        let mut text = Vec::new();
        let closes = |&token: &u32| {
            let from = text.len().saturating_sub(tag.len());
            text.extend(tokenizer.bytes(token));
            text[from..].windows(tag.len()).any(|window| window == tag)
        };
        self.tokens
            .iter()
            .position(closes)
            .map_or(self.tokens.len(), |last| last + 1)
    }

    fn response(&self, turn: &Turn, status: &str) -> Value {
        let Usage {
            prompt,
            generated,
            cached,
        } = turn.usage();
        let is_over = status != "in_progress";
        let usage = || {
            json!({
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
                "output_tokens": generated,
                "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens(turn)},
                "total_tokens": prompt + generated,
            })
        };
        let mut response = json!({
            "id": turn.id,
            "object": "response",
            "created_at": turn.created,
            "model": turn.model,
            "status": status,
            "error": null,
            "incomplete_details": (status == "incomplete" && self.is_at_length()).then(|| json!({"reason": "max_output_tokens"})),
            "output": (0..self.blocks.list.len()).map(|index| self.item(turn, index, true)).collect::<Value>(),
            "store": false,
            "usage": is_over.then(usage),
        });
        self.repeated
            .as_object()
            .into_iter()
            .flatten()
            .for_each(|(key, value)| response[key] = value.clone());
        response
    }

    fn status(&self) -> &'static str {
        if self.is_at_length() || self.blocks.has_cut_call() {
            "incomplete"
        } else {
            "completed"
        }
    }

    fn event(&mut self, kind: &str, mut data: Value) -> String {
        data["type"] = format!("response.{kind}").into();
        data["sequence_number"] = self.events.into();
        self.events += 1;
        typed_event(&data)
    }

    fn change(&mut self, turn: &Turn, change: Change) -> String {
        let (Change::Opened(index) | Change::Grew(index, _) | Change::Closed(index)) = change;
        let Block { kind, text } = &self.blocks.list[index];
        let (part, name) = part(
            kind,
            if matches!(change, Change::Closed(_)) {
                text
            } else {
                ""
            },
        );
        let within = |key: &str, value: Value| {
            let mut data =
                json!({"item_id": self.item_id(turn, index), "output_index": index, key: value});
            match kind {
                Kind::Call { name, .. } if key == "arguments" => {
                    data["name"] = name.as_str().into()
                }
                Kind::Call { .. } => {}
                Kind::Text if key != "part" => {
                    (data["content_index"], data["logprobs"]) = (0.into(), json!([]))
                }
                _ => data["content_index"] = 0.into(),
            }
            data
        };
        let item =
            |is_done| json!({"output_index": index, "item": self.item(turn, index, is_done)});
        let mut events = Vec::new();
        match change {
            Change::Opened(_) => {
                events.push(("output_item.added".into(), item(false)));
                events.extend(part.map(|part| ("content_part.added".into(), within("part", part))));
            }
            Change::Grew(_, more) => {
                events.push((format!("{name}.delta"), within("delta", more.into())))
            }
            // Clients run a call when its arguments are done.
            Change::Closed(_) if self.blocks.list[index].is_cut_call() => {
                events.push(("output_item.done".into(), item(true)))
            }
            Change::Closed(_) => {
                events.push((
                    format!("{name}.done"),
                    within(
                        if part.is_some() { "text" } else { "arguments" },
                        text.as_str().into(),
                    ),
                ));
                events.extend(part.map(|part| ("content_part.done".into(), within("part", part))));
                events.push(("output_item.done".into(), item(true)));
            }
        }
        events
            .into_iter()
            .map(|(kind, data)| self.event(&kind, data))
            .collect()
    }
}

impl Protocol for Responses {
    const ID_PREFIX: &str = "resp_";

    fn whole(&mut self, turn: &Turn, outputs: Vec<Output>) -> String {
        for output in outputs {
            self.blocks.push(&output);
            self.tokens.extend(output.tokens);
        }
        self.response(turn, self.status()).to_string()
    }

    fn events(&mut self, turn: &Turn, output: &Output, is_first: bool) -> String {
        let mut events = String::new();
        for kind in ["created", "in_progress"].into_iter().filter(|_| is_first) {
            events += &self.event(
                kind,
                json!({"response": self.response(turn, "in_progress")}),
            );
        }
        self.tokens.extend(&output.tokens);
        self.blocks
            .push(output)
            .into_iter()
            .fold(events, |events, change| events + &self.change(turn, change))
    }

    fn end(&mut self, turn: &Turn, failure: Option<ApiError>) -> String {
        let status = if failure.is_some() {
            "failed"
        } else {
            self.status()
        };
        let mut response = self.response(turn, status);
        response["error"] =
            json!(failure.map(|error| json!({"code": "server_error", "message": error.message})));
        self.event(status, json!({"response": response}))
    }
}
