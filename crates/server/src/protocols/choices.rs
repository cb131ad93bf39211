//! What the responses of completions and chat completions share.

use axum::response::sse::Event;
use engine::{Finish, Output};
use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

use crate::error::ApiError;
use crate::job::{JobState, TokenUsage};
use crate::response::json::data_event;

#[derive(Serialize, ToSchema)]
pub struct ResponseHeader<'a> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: &'a str,
}

#[derive(Serialize, ToSchema)]
pub struct UsageInfo {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptTokenUsageInfo,
    completion_tokens_details: CompletionTokenUsageInfo,
}

#[derive(Serialize, ToSchema)]
struct PromptTokenUsageInfo {
    cached_tokens: usize,
}

#[derive(Serialize, ToSchema)]
struct CompletionTokenUsageInfo {
    reasoning_tokens: usize,
}

/// The fields that every choice with an output has.
#[derive(Serialize, ToSchema)]
pub struct ChoiceInfo<'a> {
    index: usize,
    pub finish_reason: Option<&'static str>,
    /// The request's own stop string or stop token that ended the sequence.
    stop_reason: Option<Value>,
    #[schema(value_type = Option<Vec<u32>>)]
    token_ids: Option<&'a [u32]>,
}

/// One chunk of a stream.
#[derive(Serialize)]
pub struct StreamResponse<'a, C> {
    #[serde(flatten)]
    pub header: ResponseHeader<'a>,
    pub choices: Vec<C>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<UsageInfo>,
}

impl<'a> ResponseHeader<'a> {
    pub fn new(state: &'a JobState, object: &'static str) -> Self {
        Self {
            id: &state.id,
            object,
            created: state.created,
            model: &state.model,
        }
    }
}

impl From<TokenUsage> for UsageInfo {
    fn from(usage: TokenUsage) -> Self {
        Self {
            prompt_tokens: usage.prompt,
            completion_tokens: usage.output,
            total_tokens: usage.prompt + usage.output,
            prompt_tokens_details: PromptTokenUsageInfo {
                cached_tokens: usage.cached,
            },
            completion_tokens_details: CompletionTokenUsageInfo {
                reasoning_tokens: usage.reasoning,
            },
        }
    }
}

impl<'a> ChoiceInfo<'a> {
    pub fn new(state: &JobState, output: &'a Output) -> Self {
        Self {
            index: output.index,
            finish_reason: output.finish.as_ref().map(Finish::reason),
            stop_reason: output.finish.as_ref().map(Finish::stop_reason),
            token_ids: state.options.return_token_ids.then_some(&output.tokens),
        }
    }
}

/// With `continuous_usage_stats`, the usage of one sequence after `num_output_tokens`.
pub fn continuous_usage(
    state: &JobState,
    output: &Output,
    num_output_tokens: usize,
) -> Option<UsageInfo> {
    let usage = TokenUsage {
        prompt: state.prompt(output).len(),
        output: num_output_tokens,
        reasoning: state.num_reasoning_tokens(output).min(num_output_tokens),
        cached: output.cached_tokens,
    };
    state.options.continuous_usage_stats.then(|| usage.into())
}

pub fn choice_event(
    state: &JobState,
    object: &'static str,
    output: &Output,
    choice: impl Serialize,
) -> Event {
    let num_output_tokens = state.num_output_tokens[output.index].unwrap_or(0);
    data_event(&StreamResponse {
        header: ResponseHeader::new(state, object),
        choices: vec![choice],
        usage: continuous_usage(state, output, num_output_tokens),
    })
}

pub fn final_events(state: &JobState, object: &'static str, error: Option<ApiError>) -> Vec<Event> {
    let mut events = Vec::new();
    if let Some(error) = error {
        events.push(data_event(&error.body()));
    } else if state.options.include_usage {
        events.push(data_event(&StreamResponse::<()> {
            header: ResponseHeader::new(state, object),
            choices: Vec::new(),
            usage: Some(state.usage().into()),
        }));
    }
    events.push(Event::default().data("[DONE]"));
    events
}
