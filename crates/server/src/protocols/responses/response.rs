//! The responses and stream events of the Responses API.

use axum::response::sse::Event;
use engine::{Finish, Output};
use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

use crate::error::ApiError;
use crate::job::{JobState, ResponseWriter};
use crate::request::body::JsonObject;
use crate::response::blocks::{BlockEvent, BlockKind, ContentBlocks};
use crate::response::json::{to_json, typed_event};

const ID_PREFIX: &str = "resp_";

/// A list that the API requires, and that is always empty here.
#[derive(Clone, Copy, Default, Serialize, ToSchema)]
#[schema(value_type = Vec<Value>)]
struct EmptyList([(); 0]);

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
enum ResponseStatus {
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
struct ResponseOutputItem<'a> {
    #[serde(flatten)]
    body: ResponseItemBody<'a>,
    id: String,
    status: ResponseStatus,
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ResponseItemBody<'a> {
    Reasoning {
        summary: EmptyList,
        content: Vec<ResponseContentPart<'a>>,
    },
    Message {
        role: &'static str,
        content: Vec<ResponseContentPart<'a>>,
    },
    FunctionCall {
        call_id: &'a str,
        name: &'a str,
        arguments: &'a str,
    },
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ResponseContentPart<'a> {
    ReasoningText {
        text: &'a str,
    },
    OutputText {
        text: &'a str,
        annotations: EmptyList,
        logprobs: EmptyList,
    },
}

/// An event's fields, apart from its type and its sequence number.
#[derive(Serialize)]
#[serde(untagged)]
enum EventData<'a> {
    Response {
        response: Box<ResponsesResponse<'a>>,
    },
    Item {
        output_index: usize,
        item: ResponseOutputItem<'a>,
    },
    WithinItem {
        item_id: String,
        output_index: usize,
        #[serde(flatten)]
        content: ItemContent<'a>,
        #[serde(skip_serializing_if = "Option::is_none")]
        content_index: Option<usize>,
        #[serde(skip_serializing_if = "Option::is_none")]
        logprobs: Option<EmptyList>,
    },
}

#[derive(Serialize)]
#[serde(untagged)]
enum ItemContent<'a> {
    Part { part: ResponseContentPart<'a> },
    Delta { delta: String },
    Text { text: &'a str },
    Arguments { arguments: &'a str, name: &'a str },
}

#[derive(Serialize)]
struct ResponsesStreamEvent<'a> {
    #[serde(flatten)]
    data: EventData<'a>,
    sequence_number: usize,
}

/// Numbers a stream's events.
#[derive(Default)]
struct EventSequence {
    next_number: usize,
}

pub struct ResponsesWriter {
    output: ResponseOutput,
    sequence: EventSequence,
}

/// What the model has generated so far.
struct ResponseOutput {
    params: EchoedParams,
    blocks: ContentBlocks,
}

impl<'a> ResponseContentPart<'a> {
    /// A function call has no parts.
    fn new(kind: &BlockKind, text: &'a str) -> Option<Self> {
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

impl EventSequence {
    fn event(&mut self, name: &str, data: EventData) -> Event {
        let sequence_number = self.next_number;
        self.next_number += 1;
        typed_event(
            name,
            ResponsesStreamEvent {
                data,
                sequence_number,
            },
        )
    }
}

impl ResponseOutput {
    fn push(&mut self, output: &Output) -> Vec<BlockEvent> {
        self.blocks.push(output)
    }

    fn reached_max_tokens(&self) -> bool {
        self.blocks.finish == Some(Finish::Length)
    }

    fn final_status(&self) -> ResponseStatus {
        if self.reached_max_tokens() || self.blocks.has_incomplete_call() {
            ResponseStatus::Incomplete
        } else {
            ResponseStatus::Completed
        }
    }

    fn item_id(&self, state: &JobState, index: usize) -> String {
        let prefix = match self.blocks.list[index].kind {
            BlockKind::Reasoning => "rs",
            BlockKind::Text => "msg",
            BlockKind::ToolCall { .. } => "fc",
        };
        format!("{prefix}_{}_{index}", &state.id[ID_PREFIX.len()..])
    }

    /// Until it is done, an item has no content.
    fn item(&self, state: &JobState, index: usize, is_done: bool) -> ResponseOutputItem<'_> {
        let block = &self.blocks.list[index];
        let part = ResponseContentPart::new(&block.kind, &block.text);
        let content = Vec::from_iter(part.filter(|_| is_done));
        let body = match &block.kind {
            BlockKind::Reasoning => ResponseItemBody::Reasoning {
                summary: EmptyList::default(),
                content,
            },
            BlockKind::Text => ResponseItemBody::Message {
                role: "assistant",
                content,
            },
            BlockKind::ToolCall { id, name, .. } => ResponseItemBody::FunctionCall {
                call_id: id,
                name,
                arguments: if is_done { &block.text } else { "" },
            },
        };
        let is_last = index + 1 == self.blocks.list.len();
        let status = if !is_done {
            ResponseStatus::InProgress
        } else if block.is_incomplete_call() || (is_last && self.reached_max_tokens()) {
            ResponseStatus::Incomplete
        } else {
            ResponseStatus::Completed
        };
        let id = self.item_id(state, index);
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

    fn response<'a>(
        &'a self,
        state: &'a JobState,
        status: ResponseStatus,
    ) -> ResponsesResponse<'a> {
        let is_truncated = status == ResponseStatus::Incomplete && self.reached_max_tokens();
        let indices = 0..self.blocks.list.len();
        ResponsesResponse {
            id: &state.id,
            object: "response",
            created_at: state.created,
            model: &state.model,
            status,
            error: None,
            incomplete_details: is_truncated.then_some(IncompleteDetails {
                reason: "max_output_tokens",
            }),
            output: indices.map(|index| self.item(state, index, true)).collect(),
            store: false,
            usage: (status != ResponseStatus::InProgress).then(|| self.usage(state)),
            params: &self.params,
        }
    }

    fn within_item<'a>(
        &self,
        state: &JobState,
        index: usize,
        content: ItemContent<'a>,
    ) -> EventData<'a> {
        let kind = &self.blocks.list[index].kind;
        let is_call = matches!(kind, BlockKind::ToolCall { .. });
        let has_logprobs = *kind == BlockKind::Text && !matches!(content, ItemContent::Part { .. });
        EventData::WithinItem {
            item_id: self.item_id(state, index),
            output_index: index,
            content,
            content_index: (!is_call).then_some(0),
            logprobs: has_logprobs.then(EmptyList::default),
        }
    }

    /// The names and data of the events for one change to a block.
    fn block_events(
        &self,
        state: &JobState,
        event: BlockEvent,
    ) -> Vec<(&'static str, EventData<'_>)> {
        let (BlockEvent::Start(index) | BlockEvent::Delta(index, _) | BlockEvent::Stop(index)) =
            event;
        let block = &self.blocks.list[index];
        let within_item = |content| self.within_item(state, index, content);
        let item = |is_done| EventData::Item {
            output_index: index,
            item: self.item(state, index, is_done),
        };
        let mut events = Vec::new();
        match event {
            BlockEvent::Start(_) => {
                events.push(("response.output_item.added", item(false)));
                if let Some(part) = ResponseContentPart::new(&block.kind, "") {
                    events.push((
                        "response.content_part.added",
                        within_item(ItemContent::Part { part }),
                    ));
                }
            }
            BlockEvent::Delta(_, delta) => {
                let name = match block.kind {
                    BlockKind::Reasoning => "response.reasoning_text.delta",
                    BlockKind::Text => "response.output_text.delta",
                    BlockKind::ToolCall { .. } => "response.function_call_arguments.delta",
                };
                events.push((name, within_item(ItemContent::Delta { delta })));
            }
            BlockEvent::Stop(_) => {
                let text = block.text.as_str();
                let (name, content) = match &block.kind {
                    BlockKind::Reasoning => {
                        ("response.reasoning_text.done", ItemContent::Text { text })
                    }
                    BlockKind::Text => ("response.output_text.done", ItemContent::Text { text }),
                    BlockKind::ToolCall { name, .. } => (
                        "response.function_call_arguments.done",
                        ItemContent::Arguments {
                            arguments: text,
                            name,
                        },
                    ),
                };
                // Clients run a call as soon as its arguments are done.
                if !block.is_incomplete_call() {
                    events.push((name, within_item(content)));
                }
                if let Some(part) = ResponseContentPart::new(&block.kind, text) {
                    events.push((
                        "response.content_part.done",
                        within_item(ItemContent::Part { part }),
                    ));
                }
                events.push(("response.output_item.done", item(true)));
            }
        }
        events
    }
}

impl ResponsesWriter {
    pub fn new(params: EchoedParams, blocks: ContentBlocks) -> Self {
        Self {
            output: ResponseOutput { params, blocks },
            sequence: EventSequence::default(),
        }
    }
}

impl ResponseWriter for ResponsesWriter {
    fn id_prefix(&self) -> &'static str {
        ID_PREFIX
    }

    fn full_response(&mut self, state: &JobState, outputs: &[Output]) -> String {
        for output in outputs {
            self.output.push(output);
        }
        to_json(&self.output.response(state, self.output.final_status()))
    }

    fn stream_output(&mut self, state: &JobState, output: &Output, is_first: bool) -> Vec<Event> {
        let mut events = Vec::new();
        if is_first {
            for name in ["response.created", "response.in_progress"] {
                let response = self
                    .output
                    .response(state, ResponseStatus::InProgress)
                    .into();
                events.push(self.sequence.event(name, EventData::Response { response }));
            }
        }
        for block_event in self.output.push(output) {
            for (name, data) in self.output.block_events(state, block_event) {
                events.push(self.sequence.event(name, data));
            }
        }
        events
    }

    fn stream_end(&mut self, state: &JobState, error: Option<ApiError>) -> Vec<Event> {
        let (name, status) = match self.output.final_status() {
            _ if error.is_some() => ("response.failed", ResponseStatus::Failed),
            status @ ResponseStatus::Incomplete => ("response.incomplete", status),
            status => ("response.completed", status),
        };
        let mut response = Box::new(self.output.response(state, status));
        response.error = error.map(|error| ResponseError {
            code: "server_error",
            message: error.message,
        });
        vec![self.sequence.event(name, EventData::Response { response })]
    }
}
