//! One sequence's output as content blocks of reasoning, text and tool calls. Every chat protocol
//! is written from these.

use std::sync::Arc;

use engine::{Finish, Output};
use text::{ReplyDelta, ReplyParser, Tools, is_json};

#[derive(Clone)]
pub struct ContentBlocks {
    parser: ReplyParser,
    call_ids: Option<CallIds>,
    include_reasoning: bool,
    pub list: Vec<ContentBlock>,
    pub finish: Option<Finish>,
}

/// Makes ids in the form that the model expects to see again.
#[derive(Clone)]
pub struct CallIds {
    pub tools: Tools,
    /// In the conversation before this reply.
    pub num_earlier_calls: usize,
}

#[derive(Clone)]
pub struct ContentBlock {
    pub kind: BlockKind,
    /// For a tool call, its arguments.
    pub text: String,
}

#[derive(Clone, PartialEq, Eq)]
pub enum BlockKind {
    Reasoning,
    Text,
    ToolCall {
        id: String,
        name: String,
        /// Among the sequence's tool calls.
        index: usize,
    },
}

/// Each has the index of its block.
pub enum BlockEvent {
    Start(usize),
    Delta(usize, String),
    Stop(usize),
}

impl ContentBlock {
    fn is_tool_call(&self) -> bool {
        matches!(self.kind, BlockKind::ToolCall { .. })
    }

    pub fn is_incomplete_call(&self) -> bool {
        self.is_tool_call() && !is_json(&self.text)
    }
}

impl Default for ContentBlocks {
    /// For output that is only text.
    fn default() -> Self {
        Self::new(
            ReplyParser::new(Arc::default(), None, None, false),
            None,
            true,
        )
    }
}

impl ContentBlocks {
    pub fn new(parser: ReplyParser, call_ids: Option<CallIds>, include_reasoning: bool) -> Self {
        Self {
            parser,
            call_ids,
            include_reasoning,
            list: Vec::new(),
            finish: None,
        }
    }

    pub fn push(&mut self, output: &Output) -> Vec<BlockEvent> {
        let mut events = Vec::new();
        for piece in self.parser.push(&output.text, output.finish.is_some()) {
            match piece {
                ReplyDelta::Reasoning(_) if !self.include_reasoning => {}
                ReplyDelta::Reasoning(text) => {
                    self.enter(BlockKind::Reasoning, &mut events);
                    self.append(text, &mut events);
                }
                ReplyDelta::Text(text) => {
                    self.enter(BlockKind::Text, &mut events);
                    self.append(text, &mut events);
                }
                ReplyDelta::Call(name) => {
                    let index = self.num_tool_calls();
                    let id = self.call_ids.as_ref().map(|ids| ids.generate(&name, index));
                    let id = id.unwrap_or_default();
                    self.enter(BlockKind::ToolCall { id, name, index }, &mut events);
                }
                ReplyDelta::Arguments(text) => self.append(text, &mut events),
            }
        }
        self.finish.clone_from(&output.finish);
        if self.finish.is_some() {
            // An empty output still has a text block.
            if self.list.is_empty() {
                self.enter(BlockKind::Text, &mut events);
            }
            events.push(BlockEvent::Stop(self.list.len() - 1));
        }
        events
    }

    /// Starts a block, unless the last one is of this kind.
    fn enter(&mut self, kind: BlockKind, events: &mut Vec<BlockEvent>) {
        match self.list.last() {
            Some(last) if last.kind == kind => return,
            Some(_) => events.push(BlockEvent::Stop(self.list.len() - 1)),
            None => {}
        }
        events.push(BlockEvent::Start(self.list.len()));
        self.list.push(ContentBlock {
            kind,
            text: String::new(),
        });
    }

    fn append(&mut self, text: String, events: &mut Vec<BlockEvent>) {
        if let Some(last) = self.list.last_mut()
            && !text.is_empty()
        {
            last.text += &text;
            events.push(BlockEvent::Delta(self.list.len() - 1, text));
        }
    }

    fn num_tool_calls(&self) -> usize {
        self.list
            .iter()
            .filter(|block| block.is_tool_call())
            .count()
    }

    /// Whether the finished output ends within a tool call.
    pub fn has_incomplete_call(&self) -> bool {
        self.parser.has_cut_call() || self.list.iter().any(ContentBlock::is_incomplete_call)
    }

    /// Whether the model stopped in order to have its tool calls answered.
    pub fn stopped_for_tool_calls(&self) -> bool {
        let has_stopped = self
            .finish
            .as_ref()
            .is_some_and(|finish| *finish != Finish::Length);
        has_stopped && self.num_tool_calls() > 0 && !self.has_incomplete_call()
    }
}

impl CallIds {
    fn generate(&self, name: &str, index: usize) -> String {
        let random = |len| (0..len).map(|_| fastrand::alphanumeric()).collect();
        let index = self.num_earlier_calls + index;
        self.tools.format().call_id(name, index, random)
    }
}
