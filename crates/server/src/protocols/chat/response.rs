//! The response to a chat completion, in full or streamed.

use std::collections::HashMap;

use axum::response::sse::Event;
use engine::Output;
use serde::Serialize;
use utoipa::ToSchema;

use crate::error::ApiError;
use crate::job::{JobState, ResponseWriter};
use crate::protocols::choices::{
    ChoiceInfo, ResponseHeader, StreamResponse, UsageInfo, choice_event, continuous_usage,
    final_events,
};
use crate::response::blocks::{BlockEvent, BlockKind, ContentBlocks};
use crate::response::json::{LazyList, data_event, to_json};
use crate::response::logprobs::{ChatCompletionLogProbs, PromptLogprobs};

const CHUNK_OBJECT: &str = "chat.completion.chunk";

#[derive(Serialize, ToSchema)]
pub struct ChatCompletionResponse<'a> {
    #[serde(flatten)]
    header: ResponseHeader<'a>,
    #[schema(value_type = Vec<ChatCompletionResponseChoice>)]
    choices: LazyList<'a, ChatCompletionResponseChoice<'a>>,
    #[schema(value_type = Option<Vec<Option<Object>>>)]
    prompt_logprobs: Option<PromptLogprobs<'a>>,
    #[schema(value_type = Option<Vec<u32>>)]
    prompt_token_ids: Option<&'a [u32]>,
    usage: UsageInfo,
}

#[derive(Serialize, ToSchema)]
struct ChatCompletionResponseChoice<'a> {
    message: ChatMessage,
    logprobs: Option<ChatCompletionLogProbs<'a>>,
    #[serde(flatten)]
    info: ChoiceInfo<'a>,
}

#[derive(Serialize, ToSchema)]
struct ChatMessage {
    role: &'static str,
    content: Option<String>,
    refusal: Option<String>,
    reasoning: Option<String>,
    /// vLLM's older name for `reasoning`.
    reasoning_content: Option<String>,
    /// Absent without calls, since an empty list is true in JavaScript.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<ToolCall>,
}

/// In a stream, only a call's first delta has its id, type and name.
#[derive(Default, Serialize, ToSchema)]
struct ToolCall {
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    r#type: Option<&'static str>,
    function: FunctionCall,
    /// Only in a stream.
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
}

#[derive(Default, Serialize, ToSchema)]
struct FunctionCall {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    arguments: String,
}

#[derive(Default, Serialize)]
struct DeltaMessage {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<ToolCall>,
}

#[derive(Serialize)]
struct ChatCompletionResponseStreamChoice<'a> {
    delta: DeltaMessage,
    logprobs: Option<ChatCompletionLogProbs<'a>>,
    #[serde(flatten)]
    info: ChoiceInfo<'a>,
}

/// The chunk before a sequence's first output, which gives the role.
#[derive(Serialize)]
struct RoleChunk<'a> {
    #[serde(flatten)]
    chunk: StreamResponse<'a, RoleChoice>,
    prompt_token_ids: Option<&'a [u32]>,
}

#[derive(Serialize)]
struct RoleChoice {
    index: usize,
    delta: DeltaMessage,
    logprobs: (),
    finish_reason: (),
}

pub struct ChatCompletionWriter {
    pub echo: String,
    pub has_logprobs: bool,
    pub prompt_logprobs: Option<usize>,
    pub initial_blocks: ContentBlocks,
    /// By index, the sequences that have begun and not ended.
    pub unfinished: HashMap<usize, ContentBlocks>,
}

impl DeltaMessage {
    fn new(blocks: &ContentBlocks, events: Vec<BlockEvent>, is_streamed: bool) -> Self {
        let mut delta = Self::default();
        for event in events {
            let (block_index, text, is_start) = match event {
                BlockEvent::Start(index) => (index, String::new(), true),
                BlockEvent::Delta(index, text) => (index, text, false),
                BlockEvent::Stop(_) => continue,
            };
            match &blocks.list[block_index].kind {
                BlockKind::Text => {
                    let content = delta.content.get_or_insert_default();
                    // The whitespace around a call is dropped, so two texts would run together.
                    let mut earlier = blocks.list[..block_index].iter().rev();
                    if is_start && earlier.any(|block| block.kind == BlockKind::Text) {
                        content.push('\n');
                    }
                    content.push_str(&text);
                }
                BlockKind::Reasoning => delta.reasoning.get_or_insert_default().push_str(&text),
                BlockKind::ToolCall { id, name, index } => {
                    let mut call = match delta.tool_calls.pop_if(|_| !is_start) {
                        Some(call) => call,
                        None if is_start => ToolCall::start(id, name),
                        None => ToolCall::default(),
                    };
                    call.index = is_streamed.then_some(*index);
                    call.function.arguments.push_str(&text);
                    delta.tool_calls.push(call);
                }
            }
        }
        delta.reasoning_content.clone_from(&delta.reasoning);
        delta
    }
}

impl ToolCall {
    fn start(id: &str, name: &str) -> Self {
        Self {
            id: Some(id.into()),
            r#type: Some("function"),
            function: FunctionCall {
                name: Some(name.into()),
                arguments: String::new(),
            },
            index: None,
        }
    }
}

impl ChatCompletionWriter {
    /// All that an output adds to its sequence.
    fn parse<'a>(
        &mut self,
        state: &'a JobState,
        output: &'a Output,
    ) -> ChatCompletionResponseStreamChoice<'a> {
        let blocks = self.unfinished.remove(&output.index);
        let mut blocks = blocks.unwrap_or_else(|| self.initial_blocks.clone());
        let events = blocks.push(output);
        let delta = DeltaMessage::new(&blocks, events, state.options.stream);
        let mut info = ChoiceInfo::new(state, output);
        if blocks.stopped_for_tool_calls() {
            info.finish_reason = Some("tool_calls");
        }
        if output.finish.is_none() {
            self.unfinished.insert(output.index, blocks);
        }
        let logprobs = self
            .has_logprobs
            .then(|| state.logprob_formatter().chat(&output.logprobs));
        ChatCompletionResponseStreamChoice {
            delta,
            logprobs,
            info,
        }
    }

    fn full_choice<'a>(
        &mut self,
        state: &'a JobState,
        output: &'a Output,
    ) -> ChatCompletionResponseChoice<'a> {
        let ChatCompletionResponseStreamChoice {
            mut delta,
            logprobs,
            info,
        } = self.parse(state, output);
        if !self.echo.is_empty() {
            delta
                .content
                .get_or_insert_default()
                .insert_str(0, &self.echo);
        }
        let message = ChatMessage {
            role: "assistant",
            content: delta.content,
            refusal: None,
            reasoning: delta.reasoning,
            reasoning_content: delta.reasoning_content,
            tool_calls: delta.tool_calls,
        };
        ChatCompletionResponseChoice {
            message,
            logprobs,
            info,
        }
    }

    fn role_event(&self, state: &JobState, output: &Output) -> Event {
        let choice = RoleChoice {
            index: output.index,
            delta: DeltaMessage {
                role: Some("assistant"),
                content: Some(self.echo.clone()),
                ..DeltaMessage::default()
            },
            logprobs: (),
            finish_reason: (),
        };
        data_event(&RoleChunk {
            chunk: StreamResponse {
                header: ResponseHeader::new(state, CHUNK_OBJECT),
                choices: vec![choice],
                usage: continuous_usage(state, output, 0),
            },
            prompt_token_ids: state.options.return_token_ids.then(|| state.prompt(output)),
        })
    }
}

impl ResponseWriter for ChatCompletionWriter {
    fn id_prefix(&self) -> &'static str {
        "chatcmpl-"
    }

    fn full_response(&mut self, state: &JobState, outputs: &[Output]) -> String {
        let first = &outputs[0];
        let formatter = state.logprob_formatter();
        let prompt_logprobs = self
            .prompt_logprobs
            .map(|count| formatter.prompt(&first.prompt_logprobs, count));
        let choices = outputs.iter().map(|output| self.full_choice(state, output));
        to_json(&ChatCompletionResponse {
            header: ResponseHeader::new(state, "chat.completion"),
            choices: LazyList::new(choices),
            prompt_logprobs,
            prompt_token_ids: state.options.return_token_ids.then(|| state.prompt(first)),
            usage: state.usage().into(),
        })
    }

    fn stream_output(&mut self, state: &JobState, output: &Output, is_first: bool) -> Vec<Event> {
        let mut events = Vec::new();
        if is_first {
            events.push(self.role_event(state, output));
        }
        let mut choice = self.parse(state, output);
        if choice.delta.reasoning.is_none() && choice.delta.tool_calls.is_empty() {
            choice.delta.content.get_or_insert_default();
        }
        events.push(choice_event(state, CHUNK_OBJECT, output, choice));
        events
    }

    fn stream_end(&mut self, state: &JobState, error: Option<ApiError>) -> Vec<Event> {
        final_events(state, CHUNK_OBJECT, error)
    }
}
