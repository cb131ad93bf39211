//! The start of a tool call: finds its name, or decides that it is only text.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use super::{JsonScanner, ParserState, ReplyDelta, ReplyParser, non_json};
use crate::{CallFormat, Tools};

/// The most bytes between a Mistral call's start marker and its arguments.
const MAX_HEAD_BYTES: usize = 256;

/// `{"name": "f", "arguments": {`
static OBJECT_HEAD: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"\A\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{"#)
        .expect("the pattern is fixed")
});

/// `f[ARGS]{`
static BARE_HEAD: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\A([\w.-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*\{").expect("the pattern is fixed")
});

pub struct ParsedCall {
    pub name: String,
    /// A JSON object.
    pub arguments: String,
}

/// What may be a call, but whose name is not known yet.
#[derive(Clone)]
pub struct PendingCall {
    /// The start marker and the whitespace around it. They become text if no call follows.
    prefix: String,
    scanner: JsonScanner,
}

impl PendingCall {
    pub fn after(prefix: String) -> Self {
        Self {
            prefix,
            scanner: JsonScanner::default(),
        }
    }
}

impl ReplyParser {
    pub(super) fn parse_call(
        &mut self,
        mut call: PendingCall,
        is_last: bool,
        pieces: &mut Vec<ReplyDelta>,
    ) -> Option<ParserState> {
        let tools = self.tools.clone()?;
        let is_mistral = tools.format.is_mistral();
        if call.scanner.position == 0 {
            let rest = self
                .buffer
                .trim_start_matches(|next: char| next.is_whitespace() || is_mistral && next == '[');
            call.prefix += &self.take(self.buffer.len() - rest.len());
        }
        let is_non_json = matches!(tools.format, CallFormat::QwenXml | CallFormat::Gemma)
            && !self.buffer.is_empty()
            && !self.buffer.starts_with('{');
        if is_non_json {
            self.parse_non_json_call(&tools, call, is_last, pieces)
        } else {
            self.parse_json_call(&tools, call, is_last, pieces)
        }
    }

    /// Waits for the end marker, and then converts the whole call.
    fn parse_non_json_call(
        &mut self,
        tools: &Tools,
        mut call: PendingCall,
        is_last: bool,
        pieces: &mut Vec<ReplyDelta>,
    ) -> Option<ParserState> {
        let end_marker = tools.format.end_marker();
        // Search only the new text, and the old text's end, where the marker may have begun.
        let from = (0..=call.scanner.position.saturating_sub(end_marker.len()))
            .rfind(|&index| self.buffer.is_char_boundary(index))
            .unwrap_or(0);
        let end = match self.buffer[from..].find(end_marker) {
            Some(offset) => from + offset,
            None if is_last => self.buffer.len(),
            None => {
                call.scanner.position = self.buffer.len();
                self.state = ParserState::Call(call);
                return None;
            }
        };
        let is_closed = end < self.buffer.len();
        let Some(parsed) = non_json::parse(tools, &self.buffer[..end], is_closed) else {
            self.has_cut_call |= !is_closed;
            pieces.push(ReplyDelta::Text(call.prefix));
            return Some(ParserState::Text);
        };
        Some(self.emit_whole_call(parsed, end, pieces))
    }

    fn parse_json_call(
        &mut self,
        tools: &Tools,
        mut call: PendingCall,
        is_last: bool,
        pieces: &mut Vec<ReplyDelta>,
    ) -> Option<ParserState> {
        let is_mistral = tools.format.is_mistral();
        let is_wrapped = self.buffer.starts_with('{');
        let start = self
            .buffer
            .find('{')
            .filter(|&start| is_wrapped || is_mistral && start < MAX_HEAD_BYTES);
        let end = call
            .scanner
            .find_end(&self.buffer)
            .filter(|_| start.is_some());
        let object = start.zip(end).and_then(|(start, end)| {
            serde_json::from_str::<Value>(self.buffer.get(start..end)?).ok()
        });
        // Without a start marker, JSON is a call only if it names a tool.
        let has_marker = !call.prefix.trim().is_empty();
        let is_tool = |name: &str| {
            has_marker || is_mistral || tools.list.iter().any(|tool| tool.name == name)
        };

        // If the name comes first, the arguments are passed on as the model wrote them.
        let head_pattern = if is_wrapped { &OBJECT_HEAD } else { &BARE_HEAD };
        if start.is_some()
            && (self.streams_calls || object.is_some())
            && let Some(head) = head_pattern.captures(&self.buffer)
            && is_tool(&head[1])
        {
            let name = head[1].to_owned();
            let len_before_brace = head[0].len() - 1;
            self.take(len_before_brace);
            self.emit_call_piece(ReplyDelta::Call(name), pieces);
            return Some(ParserState::Arguments {
                scanner: JsonScanner::default(),
                is_wrapped,
            });
        }
        if is_wrapped
            && let Some(end) = end
            && let Some(parsed) = object.as_ref().and_then(call_from_object)
            && is_tool(&parsed.name)
        {
            return Some(self.emit_whole_call(parsed, end, pieces));
        }
        let may_be_call = start.is_some()
            || self.buffer.is_empty()
            || is_mistral && self.buffer.len() < MAX_HEAD_BYTES;
        let is_incomplete = may_be_call && end.is_none();
        if is_incomplete && !is_last {
            self.state = ParserState::Call(call);
            return None;
        }
        self.has_cut_call |= is_incomplete;
        pieces.push(ReplyDelta::Text(call.prefix));
        Some(ParserState::Text)
    }

    /// Emits a call that takes `len` bytes of the buffer.
    fn emit_whole_call(
        &mut self,
        call: ParsedCall,
        len: usize,
        pieces: &mut Vec<ReplyDelta>,
    ) -> ParserState {
        self.take(len);
        self.emit_call_piece(ReplyDelta::Call(call.name), pieces);
        self.emit_call_piece(ReplyDelta::Arguments(call.arguments), pieces);
        ParserState::AfterCall
    }
}

/// For an object whose keys are in another order, or whose arguments are absent or in a string.
fn call_from_object(object: &Value) -> Option<ParsedCall> {
    let name = object["name"].as_str().filter(|name| !name.is_empty())?;
    let arguments = match object.get("arguments").or(object.get("parameters")) {
        None | Some(Value::Null) => "{}".into(),
        Some(arguments @ Value::Object(_)) => arguments.to_string(),
        Some(Value::String(text)) => serde_json::from_str::<Value>(text)
            .ok()
            .filter(Value::is_object)?
            .to_string(),
        Some(_) => return None,
    };
    Some(ParsedCall {
        name: name.into(),
        arguments,
    })
}
