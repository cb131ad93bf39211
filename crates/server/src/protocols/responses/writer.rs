//! Writes a response of the Responses API, whole or as events, and stores it.

use axum::response::sse::Event;
use engine::Output;
use serde::Serialize;

use super::calls::ResponseToolCall;
use super::history::Recorder;
use super::response::{
    EmptyList, ID_PREFIX, ResponseContentPart, ResponseItemBody, ResponseOutput,
    ResponseOutputItem, ResponseStatus, ResponsesResponse,
};
use super::store::StoredItem;
use super::tools::ToolKind;
use crate::error::ApiError;
use crate::job::{JobState, ResponseWriter};
use crate::response::blocks::{BlockEvent, BlockKind};
use crate::response::json::{to_json, typed_event};

pub struct ResponsesWriter {
    output: ResponseOutput,
    sequence: EventSequence,
    /// `None` if the response is not to be stored, and once it is.
    recorder: Option<Recorder>,
}

/// An event's fields, apart from its type and its sequence number.
#[derive(Serialize)]
#[serde(untagged)]
enum EventData<'a> {
    Response {
        response: &'a ResponsesResponse<'a>,
    },
    Item {
        output_index: usize,
        item: &'a ResponseOutputItem<'a>,
    },
    WithinItem {
        item_id: &'a str,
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
    Delta { delta: &'a str },
    Text { text: &'a str },
    Arguments { arguments: &'a str, name: &'a str },
    Input { input: &'a str },
}

#[derive(Serialize)]
struct ResponsesStreamEvent<'a> {
    #[serde(flatten)]
    data: EventData<'a>,
    sequence_number: usize,
}

/// Numbers a stream's events, and holds them until they are sent.
#[derive(Default)]
struct EventSequence {
    next_number: usize,
    pending: Vec<Event>,
}

/// Writes the events of one output item.
struct ItemEvents<'a> {
    sequence: &'a mut EventSequence,
    output: &'a ResponseOutput,
    index: usize,
}

impl EventSequence {
    fn push(&mut self, name: &str, data: EventData) {
        let event = ResponsesStreamEvent {
            data,
            sequence_number: self.next_number,
        };
        self.next_number += 1;
        self.pending.push(typed_event(name, event));
    }

    fn take(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.pending)
    }
}

impl ItemEvents<'_> {
    fn push_item(&mut self, name: &str, item: &ResponseOutputItem) {
        let output_index = self.index;
        self.sequence
            .push(name, EventData::Item { output_index, item });
    }

    fn push_content(&mut self, name: &str, content: ItemContent) {
        let kind = &self.output.blocks.list[self.index].kind;
        let is_call = matches!(kind, BlockKind::ToolCall { .. });
        let has_logprobs = *kind == BlockKind::Text && !matches!(content, ItemContent::Part { .. });
        let data = EventData::WithinItem {
            item_id: &self.output.item_ids[self.index],
            output_index: self.index,
            content,
            content_index: (!is_call).then_some(0),
            logprobs: has_logprobs.then(EmptyList::default),
        };
        self.sequence.push(name, data);
    }

    fn push_part(&mut self, name: &str, text: &str) {
        let kind = &self.output.blocks.list[self.index].kind;
        if let Some(part) = ResponseContentPart::new(kind, text) {
            self.push_content(name, ItemContent::Part { part });
        }
    }

    /// Whether the item is announced only once it is complete.
    fn is_held_back(&self) -> bool {
        let kind = self.output.tool_kind(self.index);
        kind.is_some_and(ToolKind::needs_arguments)
    }

    fn announce(&mut self) {
        let item = self.output.item(self.index, false);
        self.push_item("response.output_item.added", &item);
        self.push_part("response.content_part.added", "");
    }

    fn start(&mut self) {
        if !self.is_held_back() {
            self.announce();
        }
    }

    fn delta(&mut self, delta: &str) {
        let is_reasoning = self.output.blocks.list[self.index].kind == BlockKind::Reasoning;
        let name = match self.output.tool_kind(self.index) {
            None if is_reasoning => "response.reasoning_text.delta",
            None => "response.output_text.delta",
            Some(ToolKind::Function) => "response.function_call_arguments.delta",
            // Other tools' items are made from the whole arguments.
            Some(_) => return,
        };
        self.push_content(name, ItemContent::Delta { delta });
    }

    fn stop(&mut self) {
        if self.is_held_back() {
            self.announce();
        }
        let block = &self.output.blocks.list[self.index];
        let item = self.output.item(self.index, true);
        let text = block.text.as_str();
        match &item.body {
            ResponseItemBody::Text(_) => {
                let name = match block.kind {
                    BlockKind::Reasoning => "response.reasoning_text.done",
                    _ => "response.output_text.done",
                };
                self.push_content(name, ItemContent::Text { text });
                self.push_part("response.content_part.done", text);
            }
            // Clients run a call as soon as its arguments are done.
            ResponseItemBody::Call { .. } if block.is_incomplete_call() => {}
            ResponseItemBody::Call { call, .. } => self.finish_call(call),
        }
        self.push_item("response.output_item.done", &item);
    }

    fn finish_call(&mut self, call: &ResponseToolCall) {
        match call {
            ResponseToolCall::Function {
                name, arguments, ..
            } => {
                let content = ItemContent::Arguments { arguments, name };
                self.push_content("response.function_call_arguments.done", content);
            }
            ResponseToolCall::Custom { input, .. } => {
                let delta = ItemContent::Delta { delta: input };
                self.push_content("response.custom_tool_call_input.delta", delta);
                let whole = ItemContent::Input { input };
                self.push_content("response.custom_tool_call_input.done", whole);
            }
            _ => {}
        }
    }
}

fn output_items(output: &ResponseOutput) -> Vec<(String, StoredItem)> {
    let items = (0..output.item_ids.len()).map(|index| output.item(index, true));
    items
        .map(|item| (item.id.into(), to_json(&item).into()))
        .collect()
}

impl ResponsesWriter {
    pub fn new(output: ResponseOutput, recorder: Option<Recorder>) -> Self {
        Self {
            output,
            sequence: EventSequence::default(),
            recorder,
        }
    }

    fn push_progress(&mut self, state: &JobState) {
        let response = &self
            .output
            .response(state, ResponseStatus::InProgress, None);
        if self.sequence.next_number == 0 {
            self.sequence
                .push("response.created", EventData::Response { response });
        }
        self.sequence
            .push("response.in_progress", EventData::Response { response });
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
        let status = self.output.final_status();
        let json = to_json(&self.output.response(state, status, None));
        if let Some(recorder) = self.recorder.take() {
            recorder.save(&self.output.id, &json, output_items(&self.output));
        }
        json
    }

    fn stream_output(&mut self, state: &JobState, output: &Output, is_first: bool) -> Vec<Event> {
        if is_first {
            self.push_progress(state);
        }
        for event in self.output.push(output) {
            let (BlockEvent::Start(index) | BlockEvent::Delta(index, _) | BlockEvent::Stop(index)) =
                event;
            let mut item = ItemEvents {
                sequence: &mut self.sequence,
                output: &self.output,
                index,
            };
            match event {
                BlockEvent::Start(_) => item.start(),
                BlockEvent::Delta(_, delta) => item.delta(&delta),
                BlockEvent::Stop(_) => item.stop(),
            }
        }
        self.sequence.take()
    }

    fn stream_idle(&mut self, state: &JobState) -> Vec<Event> {
        self.push_progress(state);
        self.sequence.take()
    }

    fn stream_end(&mut self, state: &JobState, error: Option<ApiError>) -> Vec<Event> {
        let (name, status) = match self.output.final_status() {
            _ if error.is_some() => ("response.failed", ResponseStatus::Failed),
            status @ ResponseStatus::Incomplete => ("response.incomplete", status),
            status => ("response.completed", status),
        };
        let response = &self.output.response(state, status, error);
        if let Some(recorder) = self.recorder.take() {
            let items = output_items(&self.output);
            recorder.save(&self.output.id, &to_json(response), items);
        }
        self.sequence.push(name, EventData::Response { response });
        self.sequence.take()
    }
}

/// A client that stops a stream has seen its items' ids, and refers to them in its next request.
impl Drop for ResponsesWriter {
    fn drop(&mut self) {
        if let Some(recorder) = &self.recorder {
            recorder.save_items(&output_items(&self.output));
        }
    }
}
