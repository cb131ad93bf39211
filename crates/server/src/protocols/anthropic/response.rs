//! The responses and stream events of the Messages API.

use axum::response::sse::Event;
use engine::{Finish, Output};
use serde::Serialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::errors::AnthropicError;
use crate::error::ApiError;
use crate::job::{JobState, ResponseWriter, TokenUsage};
use crate::response::blocks::{BlockEvent, BlockKind, ContentBlocks};
use crate::response::json::{to_json, typed_event};

/// Nothing is signed, but some clients send back only reasoning that came with a signature.
const SIGNATURE: &str = "";

#[derive(Serialize, ToSchema)]
pub struct AnthropicMessagesResponse<'a> {
    id: &'a str,
    r#type: &'static str,
    role: &'static str,
    model: &'a str,
    content: Vec<AnthropicOutputBlock<'a>>,
    #[serde(flatten)]
    stop: AnthropicStop<'a>,
    usage: AnthropicUsage,
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum AnthropicOutputBlock<'a> {
    Thinking {
        thinking: &'a str,
        signature: &'static str,
    },
    Text {
        text: &'a str,
    },
    ToolUse {
        id: &'a str,
        name: &'a str,
        input: Value,
    },
}

#[derive(Default, Serialize, ToSchema)]
struct AnthropicStop<'a> {
    stop_reason: Option<&'static str>,
    stop_sequence: Option<&'a str>,
}

#[derive(Serialize, ToSchema)]
struct AnthropicUsage {
    /// Without those that were read from the prefix cache.
    input_tokens: usize,
    output_tokens: usize,
    cache_creation_input_tokens: usize,
    cache_read_input_tokens: usize,
}

#[derive(Serialize)]
#[serde(untagged)]
enum AnthropicStreamEvent<'a> {
    MessageStart {
        message: AnthropicMessagesResponse<'a>,
    },
    ContentBlockStart {
        index: usize,
        content_block: AnthropicOutputBlock<'a>,
    },
    ContentBlockDelta {
        index: usize,
        delta: AnthropicDelta,
    },
    ContentBlockStop {
        index: usize,
    },
    MessageDelta {
        delta: AnthropicStop<'a>,
        usage: AnthropicUsage,
    },
    MessageStop {},
    Ping {},
    Error {
        error: AnthropicError<'a>,
    },
}

#[derive(Serialize)]
#[serde(tag = "type")]
enum AnthropicDelta {
    #[serde(rename = "thinking_delta")]
    Thinking { thinking: String },
    #[serde(rename = "signature_delta")]
    Signature { signature: &'static str },
    #[serde(rename = "text_delta")]
    Text { text: String },
    #[serde(rename = "input_json_delta")]
    InputJson { partial_json: String },
}

pub struct MessagesWriter {
    pub blocks: ContentBlocks,
}

impl<'a> AnthropicOutputBlock<'a> {
    fn new(kind: &'a BlockKind, text: &'a str) -> Self {
        match kind {
            BlockKind::Reasoning => Self::Thinking {
                thinking: text,
                signature: SIGNATURE,
            },
            BlockKind::Text => Self::Text { text },
            BlockKind::ToolCall { id, name, .. } => {
                let input = text.parse().unwrap_or(Value::Object(Map::new()));
                Self::ToolUse { id, name, input }
            }
        }
    }
}

impl From<TokenUsage> for AnthropicUsage {
    fn from(usage: TokenUsage) -> Self {
        Self {
            input_tokens: usage.prompt - usage.cached,
            output_tokens: usage.output,
            cache_creation_input_tokens: 0,
            cache_read_input_tokens: usage.cached,
        }
    }
}

impl From<AnthropicStreamEvent<'_>> for Event {
    fn from(event: AnthropicStreamEvent) -> Self {
        let name = match event {
            AnthropicStreamEvent::MessageStart { .. } => "message_start",
            AnthropicStreamEvent::ContentBlockStart { .. } => "content_block_start",
            AnthropicStreamEvent::ContentBlockDelta { .. } => "content_block_delta",
            AnthropicStreamEvent::ContentBlockStop { .. } => "content_block_stop",
            AnthropicStreamEvent::MessageDelta { .. } => "message_delta",
            AnthropicStreamEvent::MessageStop {} => "message_stop",
            AnthropicStreamEvent::Ping {} => "ping",
            AnthropicStreamEvent::Error { .. } => "error",
        };
        typed_event(name, event)
    }
}

impl MessagesWriter {
    fn stop(&self) -> AnthropicStop<'_> {
        let mut stop = AnthropicStop::default();
        stop.stop_reason = match &self.blocks.finish {
            None => None,
            Some(Finish::Length) => Some("max_tokens"),
            Some(_) if self.blocks.stopped_for_tool_calls() => Some("tool_use"),
            Some(Finish::StopString(sequence)) => {
                stop.stop_sequence = Some(sequence);
                Some("stop_sequence")
            }
            // The protocol has no other way to say that a call is incomplete.
            Some(_) if self.blocks.has_incomplete_call() => Some("max_tokens"),
            Some(_) => Some("end_turn"),
        };
        stop
    }

    fn message<'a>(&'a self, state: &'a JobState) -> AnthropicMessagesResponse<'a> {
        let blocks = self.blocks.list.iter();
        AnthropicMessagesResponse {
            id: &state.id,
            r#type: "message",
            role: "assistant",
            model: &state.model,
            content: blocks
                .map(|block| AnthropicOutputBlock::new(&block.kind, &block.text))
                .collect(),
            stop: self.stop(),
            usage: state.usage().into(),
        }
    }

    fn block_event(&self, event: BlockEvent) -> AnthropicStreamEvent<'_> {
        match event {
            BlockEvent::Start(index) => {
                let content_block = AnthropicOutputBlock::new(&self.blocks.list[index].kind, "");
                AnthropicStreamEvent::ContentBlockStart {
                    index,
                    content_block,
                }
            }
            BlockEvent::Delta(index, text) => {
                let delta = match self.blocks.list[index].kind {
                    BlockKind::Reasoning => AnthropicDelta::Thinking { thinking: text },
                    BlockKind::Text => AnthropicDelta::Text { text },
                    BlockKind::ToolCall { .. } => AnthropicDelta::InputJson { partial_json: text },
                };
                AnthropicStreamEvent::ContentBlockDelta { index, delta }
            }
            BlockEvent::Stop(index) => AnthropicStreamEvent::ContentBlockStop { index },
        }
    }
}

impl ResponseWriter for MessagesWriter {
    fn id_prefix(&self) -> &'static str {
        "msg_"
    }

    fn full_response(&mut self, state: &JobState, outputs: &[Output]) -> String {
        for output in outputs {
            self.blocks.push(output);
        }
        to_json(&self.message(state))
    }

    fn stream_output(&mut self, state: &JobState, output: &Output, is_first: bool) -> Vec<Event> {
        let mut events = Vec::new();
        if is_first {
            let message = self.message(state);
            events.push(AnthropicStreamEvent::MessageStart { message }.into());
        }
        for event in self.blocks.push(output) {
            if let BlockEvent::Stop(index) = event
                && self.blocks.list[index].kind == BlockKind::Reasoning
            {
                let delta = AnthropicDelta::Signature {
                    signature: SIGNATURE,
                };
                events.push(AnthropicStreamEvent::ContentBlockDelta { index, delta }.into());
            }
            events.push(self.block_event(event).into());
        }
        events
    }

    fn stream_idle(&mut self, _state: &JobState) -> Vec<Event> {
        vec![AnthropicStreamEvent::Ping {}.into()]
    }

    fn stream_end(&mut self, state: &JobState, error: Option<ApiError>) -> Vec<Event> {
        if let Some(error) = &error {
            let error = error.into();
            return vec![AnthropicStreamEvent::Error { error }.into()];
        }
        let delta = AnthropicStreamEvent::MessageDelta {
            delta: self.stop(),
            usage: state.usage().into(),
        };
        vec![delta.into(), AnthropicStreamEvent::MessageStop {}.into()]
    }
}
