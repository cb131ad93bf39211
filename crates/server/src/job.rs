//! Runs a checked request, and has its protocol write the reply: whole, or as server-sent events.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request as HttpRequest;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use budget::{Budget, CancelOnDrop};
use engine::{Finish, Invalid, Output, Prompt, Request, Ticket};
use serde_json::Value;
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::access::RequestId;
use crate::app::{random_id, unix_time};
use crate::body::{self, Admitted, Check};
use crate::context::RequestContext;
use crate::error::ApiError;
use crate::footprint::{NUMBER_BYTES, logprob_token_bytes, output_bytes};
use crate::lanes::run_blocking;
use crate::params::{Common, Style};
use crate::pooling::PoolingRequest;
use crate::{App, json};

/// Outputs that are already waiting go out in one write, up to about this size.
const WRITE_BYTES: usize = 16 << 10;
/// A reply that takes more memory than this to write takes long enough that streams would notice.
const LONG_REPLY_BYTES: usize = 256 << 10;

pub trait Protocol: Send + 'static {
    const ID_PREFIX: &str;

    /// The JSON of a reply that is not streamed. The outputs are in order.
    fn whole(&mut self, turn: &Turn, outputs: Vec<Output>) -> String;

    /// The events for one output. `is_first` is of its own sequence. A protocol that never streams
    /// has none.
    fn events(&mut self, _turn: &Turn, _output: &Output, _is_first: bool) -> String {
        String::new()
    }

    /// The events after the last output, or after a failure.
    fn end(&mut self, _turn: &Turn, _failure: Option<ApiError>) -> String {
        String::new()
    }
}

pub struct Job<P> {
    common: Common,
    prompts: Vec<Vec<u32>>,
    requests: Vec<Request>,
    protocol: P,
}

/// What a protocol knows of the request that it answers.
pub struct Turn {
    pub app: Arc<App>,
    pub id: String,
    pub model: String,
    pub created: u64,
    pub style: Style,
    pub prompts: Vec<Vec<u32>>,
    /// For each sequence: tokens so far, or none before its first output.
    pub generated: Vec<Option<usize>>,
    cached: Vec<usize>,
}

/// Tokens, over all of a request's sequences.
pub struct Usage {
    pub prompt: usize,
    pub generated: usize,
    pub cached: usize,
}

struct Running<P> {
    turn: Turn,
    protocol: P,
    unfinished: usize,
    outputs: UnboundedReceiver<Output>,
    /// Dropped with the connection, which aborts the sequences.
    _ticket: Ticket,
    _place: OwnedSemaphorePermit,
    client: CancelOnDrop,
    /// What the last events are charged, until the connection asks for more.
    event_bytes: usize,
}

impl<P: Protocol> Job<P> {
    pub fn pooling(
        context: &RequestContext,
        request: PoolingRequest,
        protocol: P,
    ) -> Result<Self, Invalid> {
        let requests = request.requests(context)?;
        let prompts = request
            .passages
            .into_iter()
            .map(|passage| passage.tokens)
            .collect();
        Ok(Self {
            common: request.common,
            prompts,
            requests,
            protocol,
        })
    }

    pub fn new(
        context: &RequestContext,
        common: Common,
        prompts: Vec<impl Into<Prompt>>,
        protocol: P,
    ) -> Result<Self, Invalid> {
        let whole: Vec<Prompt> = prompts.into_iter().map(Into::into).collect();
        let prompts: Vec<_> = whole
            .iter()
            .map(|prompt| prompt.tokens().to_vec())
            .collect();
        let requests = context.engine.requests(whole, &common.params)?;
        let tokens: usize = prompts.iter().map(Vec::len).sum();
        let samples = requests.len() / prompts.len().max(1);
        let written = if common.style.token_ids {
            samples * NUMBER_BYTES
        } else {
            0
        };
        context.charge("prompt", tokens * (size_of::<u32>() + written))?;
        Ok(Self {
            common,
            prompts,
            requests,
            protocol,
        })
    }
}

/// The whole life of a request that runs the model.
pub async fn answer<P: Protocol>(
    app: Arc<App>,
    request: HttpRequest,
    check: Check<Job<P>>,
) -> Result<Response, ApiError> {
    let own_id = request
        .extensions()
        .get::<RequestId>()
        .map_or_else(random_id, |id| id.0.clone());
    let Admitted {
        checked,
        ignored,
        place,
        client,
    } = body::read(&app, request, check).await?;
    let Job {
        common:
            Common {
                style,
                request_id,
                params,
                ..
            },
        prompts,
        requests,
        protocol,
    } = checked;
    let id = format!("{}{}", P::ID_PREFIX, request_id.unwrap_or(own_id));
    let count = requests.len();
    let (sender, outputs) = unbounded_channel();
    if app.settings.log_requests {
        tracing::info!(
            "request {id:?}: {count} sequences, {} prompt tokens",
            prompts.iter().map(Vec::len).sum::<usize>()
        );
    }
    app.metrics
        .counts
        .samples
        .observe((count / prompts.len().max(1)) as f64);
    let ticket = app
        .engine
        .submit(requests, move |output| drop(sender.send(output)));
    let model = params.adapter.unwrap_or(app.settings.names[0].clone());
    let generated = vec![None; count];
    let cached = vec![0; prompts.len()];
    let turn = Turn {
        app,
        id,
        model,
        created: unix_time(),
        style,
        prompts,
        generated,
        cached,
    };
    let running = Running {
        turn,
        protocol,
        unfinished: count,
        outputs,
        _ticket: ticket,
        _place: place,
        client,
        event_bytes: 0,
    };
    Ok((
        ignored,
        if style.stream {
            running.stream()
        } else {
            running.whole().await?
        },
    )
        .into_response())
}

/// A server-sent event that is named after its `type`.
pub fn typed_event(data: &Value) -> String {
    format!(
        "event: {}\ndata: {data}\n\n",
        data["type"].as_str().unwrap_or_default()
    )
}

impl Turn {
    pub fn prompt_index(&self, output: &Output) -> usize {
        output.index / (self.generated.len() / self.prompts.len())
    }

    pub fn usage(&self) -> Usage {
        let prompt = self.prompts.iter().map(Vec::len).sum();
        let generated = self.generated.iter().flatten().sum();
        Usage {
            prompt,
            generated,
            cached: self.cached.iter().sum(),
        }
    }
}

fn over_budget(error: engine::Error, budget: &Budget) -> ApiError {
    ApiError::new(
        StatusCode::BAD_REQUEST,
        format!("the reply cannot be written: {error}"),
    )
    .given(budget)
}

impl<P: Protocol> Running<P> {
    /// Counts the next output, and says whether it is its sequence's first.
    async fn next(&mut self) -> Result<(Output, bool), ApiError> {
        let stopped = || {
            ApiError::new(
                StatusCode::INTERNAL_SERVER_ERROR,
                "the engine stopped; see the server's log",
            )
        };
        let output = self.outputs.recv().await.ok_or_else(stopped)?;
        output
            .finish
            .iter()
            .try_for_each(Finish::check)
            .map_err(|error| {
                let is_the_requests = matches!(
                    output.finish,
                    Some(Finish::GrammarFailed(_) | Finish::OverBudget(_))
                );
                ApiError::new(
                    if is_the_requests {
                        StatusCode::BAD_REQUEST
                    } else {
                        StatusCode::INTERNAL_SERVER_ERROR
                    },
                    error.message,
                )
                .given(&self.client.0)
            })?;
        let before = self.turn.generated[output.index];
        let turn = &mut self.turn;
        turn.generated[output.index] = Some(before.unwrap_or(0) + output.tokens.len());
        if output
            .index
            .is_multiple_of(turn.generated.len() / turn.prompts.len())
        {
            let prompt = turn.prompt_index(&output);
            turn.cached[prompt] = output.cached_tokens;
        }
        self.unfinished -= usize::from(output.finish.is_some());
        Ok((output, before.is_none()))
    }

    async fn whole(mut self) -> Result<Response, ApiError> {
        let mut outputs = Vec::new();
        while self.unfinished > 0 {
            outputs.push(self.next().await?.0);
        }
        outputs.sort_by_key(|output| output.index);
        let bytes: usize = outputs.iter().map(output_bytes).sum();
        let budget = self.client.0.clone();
        if bytes <= LONG_REPLY_BYTES {
            budget
                .charge(bytes)
                .map_err(|error| over_budget(error, &budget))?;
            return Ok(json::response(
                self.protocol.whole(&self.turn, outputs),
                budget,
            ));
        }
        let Self {
            turn,
            mut protocol,
            _place,
            client: _client,
            ..
        } = self;
        let write = move || {
            let tokenizer = turn.app.engine.tokenizer("").ok();
            let token_bytes: usize = outputs
                .iter()
                .map(|output| logprob_token_bytes(output, tokenizer))
                .sum();
            let output_bytes = outputs.iter().map(Output::memory_bytes).sum();
            let mut memory = budget
                .lease(bytes + token_bytes)
                .map_err(|error| over_budget(error, &budget))?;
            let text = protocol.whole(&turn, outputs);
            budget.refund(output_bytes);
            memory
                .resize(text.len().min(memory.bytes()))
                .map_err(|error| over_budget(error, &budget))?;
            memory.keep();
            Ok(json::response(text, budget))
        };
        run_blocking(true, write).await
    }

    async fn next_events(&mut self) -> Result<String, ApiError> {
        let (output, is_first) = self.next().await?;
        let budget = &self.client.0;
        let bytes = output_bytes(&output);
        let mut write = || {
            let bytes =
                bytes + logprob_token_bytes(&output, self.turn.app.engine.tokenizer("").ok());
            budget
                .charge(bytes)
                .map_err(|error| over_budget(error, budget))?;
            self.event_bytes += bytes;
            Ok(self.protocol.events(&self.turn, &output, is_first))
        };
        let events = if bytes > LONG_REPLY_BYTES {
            tokio::task::block_in_place(write)
        } else {
            write()
        };
        budget.refund(output.memory_bytes());
        events
    }

    /// The events for the next outputs, and whether more will follow.
    async fn events(&mut self) -> (String, bool) {
        self.client.0.refund(std::mem::take(&mut self.event_bytes));
        let mut events = String::new();
        while events.is_empty() || !self.outputs.is_empty() && events.len() < WRITE_BYTES {
            match self.next_events().await {
                Ok(more) => events += &more,
                Err(error) => return (events + &self.protocol.end(&self.turn, Some(error)), false),
            }
            if self.unfinished == 0 {
                return (events + &self.protocol.end(&self.turn, None), false);
            }
        }
        (events, true)
    }

    fn stream(self) -> Response {
        let events = futures_util::stream::unfold(Some(self), |running| async {
            let mut running = running?;
            let (events, more) = running.events().await;
            let events = json::charged(events, running.client.0.clone());
            Some((Ok::<_, Infallible>(events), more.then_some(running)))
        });
        let headers = [
            (header::CONTENT_TYPE, "text/event-stream; charset=utf-8"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        (headers, Body::from_stream(events)).into_response()
    }
}
