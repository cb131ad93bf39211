//! A response of the Responses API, and its output items.

use engine::{Finish, Output};
use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::calls::ResponseToolCall;
use super::tools::{ToolIdentities, ToolKind};
use crate::app::random_id;
use crate::error::ApiError;
use crate::job::JobState;
use crate::request::body::JsonObject;
use crate::response::blocks::{BlockEvent, BlockKind, ContentBlocks};

pub const ID_PREFIX: &str = "resp_";

/// A list that the API requires, and that is always empty here.
#[derive(Clone, Copy, Default, Serialize, ToSchema)]
#[schema(value_type = Vec<Value>)]
pub struct EmptyList([(); 0]);

#[derive(Serialize, ToSchema)]
pub struct ResponsesResponse<'a> {
    id: &'a str,
    object: &'static str,
    created_at: u64,
    model: &'a str,
    status: ResponseStatus,
    error: Option<ResponseError>,
    incomplete_details: Option<IncompleteDetails>,
    output: Vec<ResponseOutputItem<'a>>,
    store: bool,
    usage: Option<ResponseUsage>,
    #[serde(flatten)]
    params: &'a EchoedParams,
}

/// The request's fields that a response repeats.
#[derive(Serialize, ToSchema)]
pub struct EchoedParams {
    pub instructions: Option<String>,
    pub max_output_tokens: Option<i64>,
    #[schema(value_type = Object)]
    pub metadata: JsonObject,
    pub parallel_tool_calls: bool,
    pub previous_response_id: Option<String>,
    pub reasoning: Option<Value>,
    pub temperature: Option<f64>,
    pub text: Value,
    pub tool_choice: Value,
    #[schema(value_type = Vec<Object>)]
    pub tools: Vec<JsonObject>,
    pub top_p: Option<f64>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ResponseStatus {
    InProgress,
    Completed,
    Incomplete,
    Failed,
}

#[derive(Serialize, ToSchema)]
struct ResponseError {
    code: &'static str,
    message: String,
}

#[derive(Serialize, ToSchema)]
struct IncompleteDetails {
    reason: &'static str,
}

#[derive(Serialize, ToSchema)]
struct ResponseUsage {
    input_tokens: usize,
    input_tokens_details: InputTokensDetails,
    output_tokens: usize,
    output_tokens_details: OutputTokensDetails,
    total_tokens: usize,
}

#[derive(Serialize, ToSchema)]
struct InputTokensDetails {
    cached_tokens: usize,
    cache_write_tokens: usize,
}

#[derive(Serialize, ToSchema)]
struct OutputTokensDetails {
    reasoning_tokens: usize,
}

#[derive(Serialize, ToSchema)]
pub struct ResponseOutputItem<'a> {
    #[serde(flatten)]
    pub body: ResponseItemBody<'a>,
    pub id: &'a str,
    pub status: ResponseStatus,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
pub enum ResponseItemBody<'a> {
    Text(ResponseText<'a>),
    Call {
        #[serde(flatten)]
        call: ResponseToolCall<'a>,
        call_id: &'a str,
    },
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ResponseText<'a> {
    Reasoning {
        summary: EmptyList,
        content: Vec<ResponseContentPart<'a>>,
    },
    Message {
        role: &'static str,
        content: Vec<ResponseContentPart<'a>>,
    },
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ResponseContentPart<'a> {
    ReasoningText {
        text: &'a str,
    },
    OutputText {
        text: &'a str,
        annotations: EmptyList,
        logprobs: EmptyList,
    },
}

/// What the model has generated so far.
pub struct ResponseOutput {
    pub id: String,
    pub blocks: ContentBlocks,
    /// One for each block.
    pub item_ids: Vec<String>,
    params: EchoedParams,
    tools: ToolIdentities,
    is_stored: bool,
}

impl<'a> ResponseContentPart<'a> {
    /// A function call has no parts.
    pub fn new(kind: &BlockKind, text: &'a str) -> Option<Self> {
        match kind {
            BlockKind::Reasoning => Some(Self::ReasoningText { text }),
            BlockKind::Text => Some(Self::OutputText {
                text,
                annotations: EmptyList::default(),
                logprobs: EmptyList::default(),
            }),
            BlockKind::ToolCall { .. } => None,
        }
    }
}

impl ResponseOutput {
    pub fn new(
        params: EchoedParams,
        tools: ToolIdentities,
        blocks: ContentBlocks,
        is_stored: bool,
    ) -> Self {
        Self {
            id: format!("{ID_PREFIX}{}", random_id()),
            blocks,
            item_ids: Vec::new(),
            params,
            tools,
            is_stored,
        }
    }

    pub fn push(&mut self, output: &Output) -> Vec<BlockEvent> {
        let events = self.blocks.push(output);
        for index in self.item_ids.len()..self.blocks.list.len() {
            let prefix = match self.tool_kind(index) {
                Some(kind) => kind.item_id_prefix(),
                None if self.blocks.list[index].kind == BlockKind::Reasoning => "rs",
                None => "msg",
            };
            self.item_ids.push(format!("{prefix}_{}", random_id()));
        }
        events
    }

    /// Gives `None` for a block that is no call.
    pub fn tool_kind(&self, index: usize) -> Option<ToolKind> {
        let BlockKind::ToolCall { name, .. } = &self.blocks.list[index].kind else {
            return None;
        };
        let tool = self.tools.get(name);
        Some(tool.map_or(ToolKind::Function, |tool| tool.kind))
    }

    fn reached_max_tokens(&self) -> bool {
        self.blocks.finish == Some(Finish::Length)
    }

    pub fn final_status(&self) -> ResponseStatus {
        if self.reached_max_tokens() || self.blocks.has_incomplete_call() {
            ResponseStatus::Incomplete
        } else {
            ResponseStatus::Completed
        }
    }

    /// Until it is done, an item has no content, unless it cannot be written without.
    pub fn item(&self, index: usize, is_done: bool) -> ResponseOutputItem<'_> {
        let block = &self.blocks.list[index];
        let part = ResponseContentPart::new(&block.kind, &block.text);
        let content = Vec::from_iter(part.filter(|_| is_done));
        let body = match &block.kind {
            BlockKind::Reasoning => ResponseItemBody::Text(ResponseText::Reasoning {
                summary: EmptyList::default(),
                content,
            }),
            BlockKind::Text => ResponseItemBody::Text(ResponseText::Message {
                role: "assistant",
                content,
            }),
            BlockKind::ToolCall { id, name, .. } => {
                let tool = self.tools.get(name);
                let is_whole = is_done || tool.is_some_and(|tool| tool.kind.needs_arguments());
                let arguments = if is_whole { &block.text } else { "" };
                ResponseItemBody::Call {
                    call: ResponseToolCall::new(name, tool, arguments),
                    call_id: id,
                }
            }
        };
        let is_last = index + 1 == self.blocks.list.len();
        let status = if !is_done {
            ResponseStatus::InProgress
        } else if block.is_incomplete_call() || (is_last && self.reached_max_tokens()) {
            ResponseStatus::Incomplete
        } else {
            ResponseStatus::Completed
        };
        let id = &self.item_ids[index];
        ResponseOutputItem { body, id, status }
    }

    fn usage(&self, state: &JobState) -> ResponseUsage {
        let usage = state.usage();
        ResponseUsage {
            input_tokens: usage.prompt,
            input_tokens_details: InputTokensDetails {
                cached_tokens: usage.cached,
                cache_write_tokens: 0,
            },
            output_tokens: usage.output,
            output_tokens_details: OutputTokensDetails {
                reasoning_tokens: usage.reasoning,
            },
            total_tokens: usage.prompt + usage.output,
        }
    }

    pub fn response<'a>(
        &'a self,
        state: &'a JobState,
        status: ResponseStatus,
        error: Option<ApiError>,
    ) -> ResponsesResponse<'a> {
        let is_truncated = status == ResponseStatus::Incomplete && self.reached_max_tokens();
        let has_ended = status != ResponseStatus::InProgress;
        let indices = (0..self.blocks.list.len()).filter(|_| has_ended);
        ResponsesResponse {
            id: &self.id,
            object: "response",
            created_at: state.created,
            model: &state.model,
            status,
            error: error.map(|error| ResponseError {
                code: "server_error",
                message: error.message,
            }),
            incomplete_details: is_truncated.then_some(IncompleteDetails {
                reason: "max_output_tokens",
            }),
            output: indices.map(|index| self.item(index, true)).collect(),
            store: self.is_stored,
            usage: has_ended.then(|| self.usage(state)),
            params: &self.params,
        }
    }
}
