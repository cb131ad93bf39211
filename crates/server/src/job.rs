//! Submits a processed request to the engine, and has its protocol write the response: in full, or
//! as server-sent events.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use budget::{Budget, CancelOnDrop};
use engine::{Finish, Output, Ticket};
use futures_util::{TryStreamExt, stream};
use text::{ReasoningCounter, Tokenizer};
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::{Instant, timeout_at};

use crate::app::{AppState, unix_time};
use crate::blocking::run_blocking;
use crate::error::{ApiError, Result};
use crate::footprint::{logprob_token_bytes, output_bytes};
use crate::request::sampling::OutputOptions;
use crate::request::submission::Submission;
use crate::response::json::{charged, json_response};
use crate::response::logprobs::LogprobFormatter;

/// Writing a response that takes more memory than this is slow enough to stall other streams.
const LARGE_RESPONSE_BYTES: usize = 256 << 10;
/// After this long, or after a shorter `--client-timeout`, a silent stream shows that it is alive.
const MAX_SILENCE: Duration = Duration::from_secs(15);

/// Turns the engine's outputs into one protocol's response.
pub trait ResponseWriter: Send + 'static {
    fn id_prefix(&self) -> &'static str;

    /// The JSON of a response that is not streamed. The outputs are in order.
    fn full_response(&mut self, state: &JobState, outputs: &[Output]) -> String;

    /// The events for one output. `is_first` says whether it is its sequence's first.
    fn stream_output(
        &mut self,
        _state: &JobState,
        _output: &Output,
        _is_first: bool,
    ) -> Vec<Event> {
        Vec::new()
    }

    /// The events that show a client that a silent stream is alive, as during a long prefill.
    fn stream_idle(&mut self, _state: &JobState) -> Vec<Event> {
        Vec::new()
    }

    /// The events after the last output, or after an error.
    fn stream_end(&mut self, _state: &JobState, _error: Option<ApiError>) -> Vec<Event> {
        Vec::new()
    }
}

/// What a request holds until it ends.
pub struct Admission {
    pub queue_slot: OwnedSemaphorePermit,
    /// Cancels the request's work if its client leaves.
    pub client: CancelOnDrop,
}

pub enum Job {
    /// The JSON of a response that did not need the model.
    Done(String),
    /// Likewise, in plain text.
    Text(String),
    Run(Box<Submission>, Box<dyn ResponseWriter>),
}

/// What a writer knows of the request that it answers.
pub struct JobState {
    pub app: Arc<AppState>,
    pub id: String,
    pub model: String,
    pub created: u64,
    pub options: OutputOptions,
    pub prompt_token_ids: Vec<Vec<u32>>,
    /// For each sequence. `None` before its first output.
    pub num_output_tokens: Vec<Option<usize>>,
    /// For each sequence, if the model may reason.
    reasoning_counters: Vec<ReasoningCounter>,
    /// For each prompt.
    num_cached_tokens: Vec<usize>,
    sequences_per_prompt: usize,
}

#[derive(Clone, Copy)]
pub struct TokenUsage {
    pub prompt: usize,
    pub output: usize,
    /// Among the output's.
    pub reasoning: usize,
    pub cached: usize,
}

struct RunningJob {
    state: JobState,
    writer: Box<dyn ResponseWriter>,
    num_unfinished: usize,
    outputs: UnboundedReceiver<Output>,
    /// Dropped with the connection, which aborts the sequences.
    _ticket: Ticket,
    _queue_slot: OwnedSemaphorePermit,
    client: CancelOnDrop,
}

struct EventStream {
    /// `None` once the last events have been written.
    job: Option<RunningJob>,
    pending: VecDeque<Event>,
    /// What the last output's events are charged, until the connection asks for more.
    charged_bytes: usize,
}

impl Job {
    pub fn run(submission: Submission, writer: impl ResponseWriter) -> Self {
        Self::Run(Box::new(submission), Box::new(writer))
    }

    /// `default_id` is used unless the body has a `request_id`.
    pub async fn respond(
        self,
        app: Arc<AppState>,
        admission: Admission,
        default_id: String,
    ) -> Result<Response> {
        let (submission, writer) = match self {
            Self::Done(json) => return Ok(json_response(json, admission.client.0.clone())),
            Self::Text(text) => return Ok(text.into_response()),
            Self::Run(submission, writer) => (*submission, writer),
        };
        let job = RunningJob::start(app, submission, writer, admission, default_id);
        if job.state.options.stream {
            Ok(job.into_stream_response())
        } else {
            job.into_full_response().await
        }
    }
}

impl JobState {
    pub fn tokenizer(&self) -> Option<&Tokenizer> {
        self.app.engine.tokenizer("").ok()
    }

    pub fn logprob_formatter(&self) -> LogprobFormatter<'_> {
        LogprobFormatter {
            tokenizer: self.tokenizer(),
            return_tokens_as_token_ids: self.options.return_tokens_as_token_ids,
        }
    }

    pub fn prompt_index(&self, output: &Output) -> usize {
        output.index / self.sequences_per_prompt
    }

    pub fn prompt(&self, output: &Output) -> &[u32] {
        &self.prompt_token_ids[self.prompt_index(output)]
    }

    /// Over all of the request's sequences.
    pub fn usage(&self) -> TokenUsage {
        TokenUsage {
            prompt: self.prompt_token_ids.iter().map(Vec::len).sum(),
            output: self.num_output_tokens.iter().flatten().sum(),
            reasoning: self
                .reasoning_counters
                .iter()
                .map(ReasoningCounter::count)
                .sum(),
            cached: self.num_cached_tokens.iter().sum(),
        }
    }

    /// Of the output's sequence, so far.
    pub fn num_reasoning_tokens(&self, output: &Output) -> usize {
        let counter = self.reasoning_counters.get(output.index);
        counter.map_or(0, ReasoningCounter::count)
    }

    fn count(&mut self, output: &Output) {
        *self.num_output_tokens[output.index].get_or_insert(0) += output.tokens.len();
        if let Some(counter) = self.reasoning_counters.get_mut(output.index)
            && let Ok(tokenizer) = self.app.engine.tokenizer("")
        {
            let tokens = output.tokens.iter().map(|&token| tokenizer.bytes(token));
            counter.push(tokens, output.finish.is_some());
        }
        if output.index.is_multiple_of(self.sequences_per_prompt) {
            let prompt_index = self.prompt_index(output);
            self.num_cached_tokens[prompt_index] = output.cached_tokens;
        }
    }
}

fn over_budget(error: ops::Error, budget: &Budget) -> ApiError {
    let message = format!("the reply cannot be written: {error}");
    ApiError::new(StatusCode::BAD_REQUEST, message).with_shortage(budget)
}

fn check_finish(finish: &Finish, budget: &Budget) -> Result<()> {
    let status = match finish {
        Finish::GrammarFailed(_) | Finish::OverBudget(_) => StatusCode::BAD_REQUEST,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    };
    finish
        .check()
        .map_err(|error| ApiError::new(status, error.message).with_shortage(budget))
}

impl RunningJob {
    fn start(
        app: Arc<AppState>,
        submission: Submission,
        writer: Box<dyn ResponseWriter>,
        admission: Admission,
        default_id: String,
    ) -> Self {
        let num_sequences = submission.requests.len();
        let num_prompt_tokens = submission.num_prompt_tokens();
        let sequences_per_prompt = submission.sequences_per_prompt();
        let id = format!(
            "{}{}",
            writer.id_prefix(),
            submission.request_id.unwrap_or(default_id)
        );
        if app.settings.log_requests {
            tracing::info!(
                "request {id:?}: {num_sequences} sequences, {num_prompt_tokens} prompt tokens"
            );
        }
        app.metrics
            .requests
            .params_n
            .observe(sequences_per_prompt as f64);
        let (sender, outputs) = unbounded_channel();
        let ticket = app
            .engine
            .submit(submission.requests, move |output| drop(sender.send(output)));
        let state = JobState {
            id,
            model: submission
                .lora_name
                .unwrap_or_else(|| app.served_model_name().into()),
            created: unix_time(),
            options: submission.output_options,
            num_output_tokens: vec![None; num_sequences],
            reasoning_counters: submission
                .reasoning_counter
                .map_or_else(Vec::new, |counter| vec![counter; num_sequences]),
            num_cached_tokens: vec![0; submission.prompt_token_ids.len()],
            prompt_token_ids: submission.prompt_token_ids,
            sequences_per_prompt,
            app,
        };
        Self {
            state,
            writer,
            num_unfinished: num_sequences,
            outputs,
            _ticket: ticket,
            _queue_slot: admission.queue_slot,
            client: admission.client,
        }
    }

    /// Also says whether the output is its sequence's first.
    async fn next_output(&mut self) -> Result<(Output, bool)> {
        let Some(output) = self.outputs.recv().await else {
            let message = "the engine stopped; see the server's log";
            return Err(ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, message));
        };
        if let Some(finish) = &output.finish {
            check_finish(finish, &self.client.0)?;
            self.num_unfinished -= 1;
        }
        let is_first = self.state.num_output_tokens[output.index].is_none();
        self.state.count(&output);
        Ok((output, is_first))
    }

    async fn into_full_response(mut self) -> Result<Response> {
        let mut outputs = Vec::new();
        while self.num_unfinished > 0 {
            let (output, _) = self.next_output().await?;
            outputs.push(output);
        }
        outputs.sort_by_key(|output| output.index);
        let bytes: usize = outputs.iter().map(output_bytes).sum();
        let budget = self.client.0.clone();
        if bytes <= LARGE_RESPONSE_BYTES {
            budget
                .charge(bytes)
                .map_err(|error| over_budget(error, &budget))?;
            let json = self.writer.full_response(&self.state, &outputs);
            return Ok(json_response(json, budget));
        }
        // The rest of the job stays here, so that a client that leaves cancels the budget.
        let state = self.state;
        let mut writer = self.writer;
        let write = move || {
            let json = write_large_response(&mut *writer, &state, outputs, bytes, &budget);
            let json = json.map_err(|error| over_budget(error, &budget))?;
            Ok(json_response(json, budget))
        };
        run_blocking(true, write).await
    }

    fn into_stream_response(self) -> Response {
        let budget = self.client.0.clone();
        let events = EventStream {
            job: Some(self),
            pending: VecDeque::new(),
            charged_bytes: 0,
        };
        let events = stream::unfold(events, |mut events| async {
            let event = events.next().await?;
            Some((Ok::<_, Infallible>(event), events))
        });
        let response = Sse::new(events).into_response().map(|body| {
            let frames = body.into_data_stream();
            Body::from_stream(frames.map_ok(move |frame| charged(frame, budget.clone())))
        });
        (
            [(CONTENT_TYPE, "text/event-stream; charset=utf-8")],
            response,
        )
            .into_response()
    }

    /// The next output's events, and the bytes that they are charged.
    async fn next_events(&mut self) -> Result<(Vec<Event>, usize)> {
        let (output, is_first) = self.next_output().await?;
        let budget = &self.client.0;
        let bytes = output_bytes(&output);
        let mut write = || {
            let bytes = bytes + logprob_token_bytes(&output, self.state.tokenizer());
            budget
                .charge(bytes)
                .map_err(|error| over_budget(error, budget))?;
            Ok((
                self.writer.stream_output(&self.state, &output, is_first),
                bytes,
            ))
        };
        let events = if bytes > LARGE_RESPONSE_BYTES {
            tokio::task::block_in_place(write)
        } else {
            write()
        };
        budget.refund(output.memory_bytes());
        events
    }
}

/// Leases `bytes` and more while it writes, and then keeps only what the JSON takes.
fn write_large_response(
    writer: &mut dyn ResponseWriter,
    state: &JobState,
    outputs: Vec<Output>,
    bytes: usize,
    budget: &Budget,
) -> ops::Result<String> {
    let token_bytes = |output| logprob_token_bytes(output, state.tokenizer());
    let mut memory = budget.lease(bytes + outputs.iter().map(token_bytes).sum::<usize>())?;
    let json = writer.full_response(state, &outputs);
    budget.refund(
        outputs
            .into_iter()
            .map(|output| output.memory_bytes())
            .sum(),
    );
    memory.resize(json.len().min(memory.bytes()))?;
    memory.keep();
    Ok(json)
}

impl EventStream {
    async fn next(&mut self) -> Option<Event> {
        let mut silent_since = Instant::now();
        while self.pending.is_empty() {
            let job = self.job.as_mut()?;
            job.client.0.refund(std::mem::take(&mut self.charged_bytes));
            let deadline = silent_since + MAX_SILENCE.min(job.state.app.settings.client_timeout);
            let Ok(events) = timeout_at(deadline, job.next_events()).await else {
                self.pending.extend(job.writer.stream_idle(&job.state));
                silent_since = Instant::now();
                continue;
            };
            let error = match events {
                Ok((events, bytes)) => {
                    self.pending.extend(events);
                    self.charged_bytes = bytes;
                    None
                }
                Err(error) => Some(error),
            };
            if error.is_some() || job.num_unfinished == 0 {
                self.pending
                    .extend(job.writer.stream_end(&job.state, error));
                self.job = None;
            }
        }
        self.pending.pop_front()
    }
}
