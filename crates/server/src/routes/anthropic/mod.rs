//! Anthropic's Messages API.

mod request;

use axum::body::Body;
use axum::extract::Request;
use axum::http::header::CONTENT_LENGTH;
use axum::middleware::Next;
use axum::response::Response;
use engine::{Finish, Invalid, Output};
use serde_json::{Value, json};

use crate::blocks::{Block, Blocks, Change, Kind};
use crate::chat::{ChatRequest, respell};
use crate::context::RequestContext;
use crate::error::ApiError;
use crate::fields::Fields;
use crate::job::{Job, Protocol, Turn, Usage, typed_event};
use crate::messages::Conversation;

pub struct Messages(Blocks);

pub fn read(context: &RequestContext, fields: &mut Fields) -> Result<Job<Messages>, Invalid> {
    let max_tokens = fields.require::<i64>("max_tokens")?;
    request::translate(fields)?;
    fields.set("max_tokens", max_tokens);
    let job = ChatRequest::read(context, fields).and_then(
        |ChatRequest {
             mut common,
             prompt,
             blocks,
             ..
         }| {
            // The field is required, so clients send a ceiling that suits much larger models.
            if max_tokens > 0 {
                (common.params.max_tokens, common.params.default_max_tokens) =
                    (None, Some(max_tokens as usize));
            }
            Job::new(context, common, vec![prompt], Messages(blocks))
        },
    );
    job.map_err(|invalid| respell(invalid, request::SPELLINGS))
}

pub fn count_tokens(context: &RequestContext, fields: &mut Fields) -> Result<String, Invalid> {
    request::translate(fields)?;
    Ok(json!({"input_tokens": Conversation::tokens(context, fields)?.len()}).to_string())
}

fn error_body(error: &ApiError) -> Value {
    let kind = match error.status.as_u16() {
        401 => "authentication_error",
        404 => "not_found_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        503 => "overloaded_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    json!({"type": "error", "error": {"type": kind, "message": error.message}})
}

/// Gives the errors of these routes Anthropic's shape, wherever they arose.
pub async fn reshape_errors(request: Request, next: Next) -> Response {
    let is_ours = request.uri().path().starts_with("/v1/messages");
    let mut response = next.run(request).await;
    if let Some(body) = response
        .extensions()
        .get()
        .filter(|_| is_ours)
        .map(error_body)
    {
        response.headers_mut().remove(CONTENT_LENGTH);
        *response.body_mut() = Body::from(body.to_string());
    }
    response
}

fn block(kind: &Kind, text: &str) -> Value {
    match kind {
        Kind::Reasoning => json!({"type": "thinking", "thinking": text, "signature": ""}),
        Kind::Text => json!({"type": "text", "text": text}),
        Kind::Call { id, name, .. } => {
            json!({"type": "tool_use", "id": id, "name": name, "input": text.parse().unwrap_or(json!({}))})
        }
    }
}

/// Tokens from the cache do not count as input here.
fn usage(
    Usage {
        prompt,
        generated,
        cached,
    }: Usage,
) -> Value {
    json!({"input_tokens": prompt - cached, "output_tokens": generated, "cache_creation_input_tokens": 0, "cache_read_input_tokens": cached})
}

impl Messages {
    fn stop(&self) -> (Option<&str>, Option<&str>) {
        match &self.0.finish {
            None => (None, None),
            Some(Finish::Length) => (Some("max_tokens"), None),
            Some(_) if self.0.awaits_results() => (Some("tool_use"), None),
            Some(Finish::StopString(stop)) => (Some("stop_sequence"), Some(stop)),
            // The protocol has no other way to say that a call is not whole.
            Some(_) if self.0.has_cut_call() => (Some("max_tokens"), None),
            Some(_) => (Some("end_turn"), None),
        }
    }

    fn message(&self, turn: &Turn) -> Value {
        let content = self
            .0
            .list
            .iter()
            .map(|Block { kind, text }| block(kind, text));
        let (reason, sequence) = self.stop();
        json!({
            "id": turn.id,
            "type": "message",
            "role": "assistant",
            "model": turn.model,
            "content": content.collect::<Value>(),
            "stop_reason": reason,
            "stop_sequence": sequence,
            "usage": usage(turn.usage()),
        })
    }
}

impl Protocol for Messages {
    const ID_PREFIX: &str = "msg_";

    fn whole(&mut self, turn: &Turn, outputs: Vec<Output>) -> String {
        outputs.iter().for_each(|output| drop(self.0.push(output)));
        self.message(turn).to_string()
    }

    fn events(&mut self, turn: &Turn, output: &Output, is_first: bool) -> String {
        let start =
            is_first.then(|| json!({"type": "message_start", "message": self.message(turn)}));
        let changes = self.0.push(output).into_iter().map(|change| match change {
            Change::Opened(index) => json!({"type": "content_block_start", "index": index, "content_block": block(&self.0.list[index].kind, "")}),
            Change::Grew(index, text) => {
                let delta = match self.0.list[index].kind {
                    Kind::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
                    Kind::Text => json!({"type": "text_delta", "text": text}),
                    Kind::Call { .. } => json!({"type": "input_json_delta", "partial_json": text}),
                };
                json!({"type": "content_block_delta", "index": index, "delta": delta})
            }
            Change::Closed(index) => json!({"type": "content_block_stop", "index": index}),
        });
        start
            .into_iter()
            .chain(changes)
            .map(|data| typed_event(&data))
            .collect()
    }

    fn end(&mut self, turn: &Turn, failure: Option<ApiError>) -> String {
        if let Some(error) = failure {
            return typed_event(&error_body(&error));
        }
        let (reason, sequence) = self.stop();
        let delta = json!({"type": "message_delta", "delta": {"stop_reason": reason, "stop_sequence": sequence}, "usage": usage(turn.usage())});
        typed_event(&delta) + &typed_event(&json!({"type": "message_stop"}))
    }
}
