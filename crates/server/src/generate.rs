//! Runs a checked request and writes its reply, whole or as server-sent events, in any route's shape.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use engine::{Finish, Invalid, Output, Prompt, Request, Ticket};
use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::error::ApiError;
use crate::logprobs::Names;
use crate::params::{Common, Style};
use crate::{App, IMAGE_KIB, unix_time};

/// What differs between the routes that generate.
pub trait Shape: Send + 'static {
    const ID_PREFIX: &str;
    /// The `object` of a whole reply and of a chunk.
    const OBJECTS: [&str; 2];

    /// The choice for one output. Fields that belong beside the choices go into `envelope`.
    fn choice(&mut self, context: &Context, output: &Output, envelope: &mut Value) -> Value;

    /// A choice that is streamed before the first output's.
    fn opening(&self, _context: &Context, _envelope: &mut Value) -> Option<Value> {
        None
    }
}

/// What a shape knows about the output that it writes.
pub struct Context<'a> {
    pub style: Style,
    pub names: Names<'a>,
    pub prompt: &'a [u32],
    pub prompt_index: usize,
    pub is_first: bool,
}

pub struct Job<S> {
    common: Common,
    prompts: Vec<Vec<u32>>,
    requests: Vec<Request>,
    shape: S,
    image_room: Option<OwnedSemaphorePermit>,
}

struct Reply<S> {
    app: Arc<App>,
    shape: S,
    style: Style,
    envelope: Value,
    prompts: Vec<Vec<u32>>,
    /// For each choice: tokens so far, or none before its first output.
    generated: Vec<Option<usize>>,
    cached: Vec<usize>,
    unfinished: usize,
    outputs: UnboundedReceiver<Output>,
    /// Dropped with the connection, which aborts the requests.
    _ticket: Ticket,
    _image_room: Option<OwnedSemaphorePermit>,
}

impl<S: Shape> Job<S> {
    /// With images, this blocks until there is room for them.
    pub fn new(app: &App, common: Common, prompts: Vec<impl Into<Prompt>>, shape: S) -> Result<Self, Invalid> {
        let whole: Vec<Prompt> = prompts.into_iter().map(Into::into).collect();
        let prompts = whole.iter().map(|prompt| prompt.tokens().to_vec()).collect();
        let kib = whole.iter().map(Prompt::image_bytes).sum::<usize>().div_ceil(1024).min(IMAGE_KIB) as u32;
        let requests = app.engine.requests(whole, &common.params)?;
        let wait = || tokio::runtime::Handle::current().block_on(app.image_room.clone().acquire_many_owned(kib)).ok();
        Ok(Self { requests, common, prompts, shape, image_room: (kib > 0).then(wait).flatten() })
    }

    pub async fn run(self, app: Arc<App>) -> Result<Response, ApiError> {
        let Self { common: Common { style, request_id, .. }, prompts, requests, shape, image_room } = self;
        let id = format!("{}-{}", S::ID_PREFIX, request_id.unwrap_or_else(|| format!("{:032x}", fastrand::u128(..))));
        let (count, (sender, outputs)) = (requests.len(), unbounded_channel());
        if app.settings.log_requests {
            tracing::info!(
                "request {id:?}: {count} sequences, {} prompt tokens",
                prompts.iter().map(Vec::len).sum::<usize>()
            );
        }
        let object = S::OBJECTS[usize::from(style.stream)];
        let reply = Reply {
            envelope: json!({"id": id, "object": object, "created": unix_time(), "model": app.settings.names[0]}),
            generated: vec![None; count],
            cached: vec![0; prompts.len()],
            unfinished: count,
            _ticket: app.engine.submit(requests, move |output| drop(sender.send(output))),
            _image_room: image_room,
            app,
            shape,
            style,
            prompts,
            outputs,
        };
        if style.stream { Ok(reply.stream()) } else { reply.whole().await }
    }
}

fn usage(prompt: usize, completion: usize, cached: usize) -> Value {
    json!({
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    })
}

fn event(data: &Value) -> String {
    format!("data: {data}\n\n")
}

impl<S: Shape> Reply<S> {
    async fn next(&mut self) -> Result<Output, ApiError> {
        let failed = |message| Err(ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, message));
        match self.outputs.recv().await {
            None => failed("the engine stopped; see the server's log"),
            Some(Output { finish: Some(Finish::NotFinite), .. }) => {
                failed("the model's logits are not numbers; `tokenmill check --deep` finds damaged weights")
            }
            Some(output) => {
                self.unfinished -= usize::from(output.finish.is_some());
                Ok(output)
            }
        }
    }

    /// Counts an output, and returns the choice that opens its stream, if any, with its envelope, and its own choice.
    fn write(&mut self, output: &Output, envelope: &mut Value) -> (Option<Value>, Value) {
        let (style, n) = (self.style, self.generated.len() / self.prompts.len());
        let (prompt_index, before) = (output.index / n, self.generated[output.index]);
        let generated = before.unwrap_or(0) + output.tokens.len();
        self.generated[output.index] = Some(generated);
        if output.index.is_multiple_of(n) {
            self.cached[prompt_index] = output.cached_tokens;
        }
        let names = Names { tokenizer: self.app.engine.tokenizer("").ok(), as_ids: style.tokens_as_ids };
        let context =
            Context { style, names, prompt: &self.prompts[prompt_index], prompt_index, is_first: before.is_none() };
        let with_usage = |envelope: &mut Value, generated| {
            if style.continuous_usage {
                envelope["usage"] = usage(context.prompt.len(), generated, output.cached_tokens);
            }
        };
        let opening = (style.stream && context.is_first).then(|| envelope.clone()).and_then(|mut chunk| {
            let mut choice = self.shape.opening(&context, &mut chunk)?;
            choice["index"] = output.index.into();
            chunk["choices"] = json!([choice]);
            with_usage(&mut chunk, 0);
            Some(chunk)
        });
        with_usage(envelope, generated);
        let mut choice = self.shape.choice(&context, output, envelope);
        choice["index"] = output.index.into();
        choice["finish_reason"] =
            json!(output.finish.as_ref().map(|finish| if *finish == Finish::Length { "length" } else { "stop" }));
        choice["stop_reason"] = match &output.finish {
            Some(Finish::StopToken(token)) => json!(token),
            Some(Finish::StopString(stop)) => json!(stop),
            _ => Value::Null,
        };
        choice["token_ids"] = json!(style.token_ids.then_some(&output.tokens));
        (opening, choice)
    }

    fn usage(&self) -> Value {
        usage(self.prompts.iter().map(Vec::len).sum(), self.generated.iter().flatten().sum(), self.cached.iter().sum())
    }

    async fn whole(mut self) -> Result<Response, ApiError> {
        let mut outputs = Vec::new();
        while self.unfinished > 0 {
            outputs.push(self.next().await?);
        }
        // Many logprobs take long enough to write that streams would notice.
        Ok(tokio::task::block_in_place(|| {
            outputs.sort_by_key(|output| output.index);
            // As text a choice takes a small part of the memory that it does as a value.
            let (mut envelope, mut body) = (self.envelope.take(), String::from("{\"choices\":["));
            for output in outputs {
                body.push_str(if output.index > 0 { "," } else { "" });
                body.push_str(&self.write(&output, &mut envelope).1.to_string());
            }
            envelope["usage"] = self.usage();
            ([(header::CONTENT_TYPE, "application/json")], body + "]," + &envelope.to_string()[1..]).into_response()
        }))
    }

    /// The events for the next output, and whether more will follow.
    async fn events(&mut self) -> (String, bool) {
        const DONE: &str = "data: [DONE]\n\n";
        let output = match self.next().await {
            Ok(output) => output,
            Err(error) => return (event(&error.body()) + DONE, false),
        };
        let mut chunk = self.envelope.clone();
        let (opening, choice) = self.write(&output, &mut chunk);
        chunk["choices"] = Value::Array(vec![choice]);
        let mut events = opening.as_ref().map(event).unwrap_or_default() + &event(&chunk);
        if self.unfinished == 0 {
            (self.envelope["usage"], self.envelope["choices"]) = (self.usage(), json!([]));
            events.extend(self.style.final_usage.then(|| event(&self.envelope)));
            events.push_str(DONE);
        }
        (events, self.unfinished > 0)
    }

    fn stream(self) -> Response {
        let events = futures_util::stream::unfold(Some(self), |reply| async {
            let mut reply = reply?;
            let (events, more) = reply.events().await;
            Some((Ok::<_, Infallible>(events), more.then_some(reply)))
        });
        let headers = [(header::CONTENT_TYPE, "text/event-stream; charset=utf-8"), (header::CACHE_CONTROL, "no-cache")];
        (headers, Body::from_stream(events)).into_response()
    }
}
