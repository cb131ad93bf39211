//! The streaming reasoning parser and tool call parser. They split a reply into reasoning, text and
//! tool calls, with the same result however the text is chunked.

mod call;
mod harmony;
mod non_json;

use self::call::PendingCall;
use self::harmony::HarmonyParser;
use crate::{CallFormat, Reasoning, Thinking, Tools};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReplyDelta {
    Reasoning(String),
    Text(String),
    /// The start of a call, with the tool's name.
    Call(String),
    /// More of the latest call's JSON.
    Arguments(String),
}

impl ReplyDelta {
    fn is_empty(&self) -> bool {
        let (Self::Reasoning(text) | Self::Text(text) | Self::Call(text) | Self::Arguments(text)) =
            self;
        text.is_empty()
    }
}

#[derive(Clone)]
pub struct ReplyParser {
    style: Reasoning,
    /// Replaces the state machine below for the Harmony format.
    harmony: Option<HarmonyParser>,
    tools: Option<Tools>,
    /// Whether a call is emitted as it is generated. Otherwise it must first prove to be valid
    /// JSON.
    streams_calls: bool,
    state: ParserState,
    buffer: String,
    /// Whether whitespace at the start of the buffer is dropped, as it is after a tag.
    strips_whitespace: bool,
    num_calls: usize,
    /// Whether the reply ended within a call, which was then emitted as text.
    has_cut_call: bool,
}

#[derive(Clone)]
enum ParserState {
    /// The reply may begin with the tag that starts reasoning.
    Start {
        is_reasoning: bool,
    },
    Reasoning,
    /// The start of the answer, where Llama 3 may write a call without a marker.
    Answer,
    Text,
    Call(PendingCall),
    Arguments {
        scanner: JsonScanner,
        /// Whether they are inside an object with the name.
        is_wrapped: bool,
    },
    /// The rest of the object around the arguments.
    WrapperEnd(JsonScanner),
    AfterCall,
}

/// Finds the end of a JSON object without reading any byte twice.
#[derive(Clone, Copy, Default)]
struct JsonScanner {
    position: usize,
    depth: usize,
    in_string: bool,
    escaped: bool,
    end: Option<usize>,
}

impl JsonScanner {
    fn find_end(&mut self, text: &str) -> Option<usize> {
        while let (None, Some(&byte)) = (self.end, text.as_bytes().get(self.position)) {
            self.position += 1;
            self.in_string ^= byte == b'"' && !self.escaped;
            self.escaped = self.in_string && byte == b'\\' && !self.escaped;
            match byte {
                b'{' if !self.in_string => self.depth += 1,
                b'}' if !self.in_string && self.depth <= 1 => self.end = Some(self.position),
                b'}' if !self.in_string => self.depth -= 1,
                _ => {}
            }
        }
        self.end
    }
}

/// Whether a call's arguments are complete.
pub fn is_json(text: &str) -> bool {
    serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok()
}

/// How many of a text's last bytes could be the start of a marker.
fn partial_marker_len(text: &str, marker: &str) -> usize {
    (1..marker.len())
        .rev()
        .find(|&len| text.ends_with(&marker[..len]))
        .unwrap_or(0)
}

impl ReplyParser {
    pub fn new(thinking: Option<Thinking>, tools: Option<Tools>, streams_calls: bool) -> Self {
        let state = thinking.map_or(ParserState::Answer, |thinking| ParserState::Start {
            is_reasoning: thinking.is_open,
        });
        let style = thinking.map_or(Reasoning::Think, |thinking| thinking.style);
        let is_harmony = style == Reasoning::Harmony
            || tools
                .as_ref()
                .is_some_and(|tools| tools.format == CallFormat::Harmony);
        let harmony = is_harmony.then(|| {
            HarmonyParser::new(style == Reasoning::Harmony, tools.is_some(), streams_calls)
        });
        Self {
            style,
            harmony,
            tools,
            streams_calls,
            state,
            buffer: String::new(),
            strips_whitespace: false,
            num_calls: 0,
            has_cut_call: false,
        }
    }

    pub fn has_cut_call(&self) -> bool {
        self.has_cut_call
            || self
                .harmony
                .as_ref()
                .is_some_and(|harmony| harmony.has_cut_call)
    }

    /// Returns the pieces that are ready, or all that remain if `is_last`.
    pub fn push(&mut self, text: &str, is_last: bool) -> Vec<ReplyDelta> {
        let mut pieces = Vec::new();
        match &mut self.harmony {
            Some(harmony) => harmony.push(text, is_last, &mut pieces),
            None => self.buffer.push_str(text),
        }
        while let Some(next) = self.advance(is_last, &mut pieces) {
            self.state = next;
        }
        pieces.retain(|piece| !piece.is_empty());
        pieces
    }

    fn take(&mut self, len: usize) -> String {
        self.buffer.drain(..len).collect()
    }

    fn take_whitespace(&mut self) -> String {
        self.take(self.buffer.len() - self.buffer.trim_start().len())
    }

    /// Takes the text before a marker, and says whether the marker is there. Whitespace and a
    /// partial marker at the end are held back.
    fn take_until(&mut self, marker: &str, is_last: bool) -> (String, bool) {
        let found = self.buffer.find(marker);
        if is_last && found.is_none() {
            return (self.take(self.buffer.len()), false);
        }
        let end = found.unwrap_or(self.buffer.len() - partial_marker_len(&self.buffer, marker));
        let len = self.buffer[..end].trim_end().len();
        (self.take(len), found.is_some())
    }

    /// Drops a marker, and the whitespace around it.
    fn skip_marker(&mut self, marker: &str) {
        self.take_whitespace();
        self.take(marker.len());
        self.strips_whitespace = true;
    }

    /// Whether more text could make the buffer begin with this marker.
    fn may_become(&self, marker: &str, is_last: bool) -> bool {
        let start = self.buffer.trim_start();
        !is_last && start.len() < marker.len() && marker.starts_with(start)
    }

    fn call_format(&self) -> Option<CallFormat> {
        self.tools.as_ref().map(|tools| tools.format)
    }

    /// Drops all calls after the first, unless parallel calls are allowed.
    fn emit_call_piece(&mut self, piece: ReplyDelta, pieces: &mut Vec<ReplyDelta>) {
        if matches!(piece, ReplyDelta::Call(_)) {
            self.num_calls += 1;
        }
        if self.num_calls <= 1 || self.tools.as_ref().is_some_and(|tools| tools.parallel) {
            pieces.push(piece);
        }
    }

    /// Returns the next state, or `None` while more text is needed. So do the methods for each
    /// state.
    fn advance(&mut self, is_last: bool, pieces: &mut Vec<ReplyDelta>) -> Option<ParserState> {
        if self.strips_whitespace {
            self.take_whitespace();
            self.strips_whitespace = self.buffer.is_empty();
        }
        match self.state.clone() {
            ParserState::Start { is_reasoning } => self.parse_start(is_reasoning, is_last),
            ParserState::Reasoning => self.parse_reasoning(is_last, pieces),
            ParserState::Answer => self.parse_answer(is_last),
            ParserState::Text => self.parse_text(is_last, pieces),
            ParserState::Call(call) => self.parse_call(call, is_last, pieces),
            ParserState::Arguments {
                scanner,
                is_wrapped,
            } => self.parse_arguments(scanner, is_wrapped, pieces),
            ParserState::WrapperEnd(scanner) => self.parse_wrapper_end(scanner),
            ParserState::AfterCall => self.parse_after_call(is_last),
        }
    }

    fn parse_start(&mut self, is_reasoning: bool, is_last: bool) -> Option<ParserState> {
        let prefix = self.style.reasoning_prefix();
        if self.may_become(prefix, is_last) {
            return None;
        }
        if self.buffer.trim_start().starts_with(prefix) {
            self.skip_marker(prefix);
            return Some(ParserState::Reasoning);
        }
        self.strips_whitespace = is_reasoning;
        Some(if is_reasoning {
            ParserState::Reasoning
        } else {
            ParserState::Answer
        })
    }

    fn parse_reasoning(
        &mut self,
        is_last: bool,
        pieces: &mut Vec<ReplyDelta>,
    ) -> Option<ParserState> {
        let end_tag = self.style.end_tag();
        let (text, has_ended) = self.take_until(end_tag, is_last);
        pieces.push(ReplyDelta::Reasoning(text));
        if !has_ended {
            return None;
        }
        self.skip_marker(end_tag);
        Some(ParserState::Answer)
    }

    fn parse_answer(&mut self, is_last: bool) -> Option<ParserState> {
        if self.call_format() == Some(CallFormat::Llama3) {
            if self.may_become("{", is_last) {
                return None;
            }
            if self.buffer.trim_start().starts_with('{') {
                return Some(ParserState::Call(PendingCall::after(
                    self.take_whitespace(),
                )));
            }
        }
        Some(ParserState::Text)
    }

    fn parse_text(&mut self, is_last: bool, pieces: &mut Vec<ReplyDelta>) -> Option<ParserState> {
        let Some(marker) = self.call_format().map(CallFormat::start_marker) else {
            pieces.push(ReplyDelta::Text(self.take(self.buffer.len())));
            return None;
        };
        let (text, has_marker) = self.take_until(marker, is_last);
        pieces.push(ReplyDelta::Text(text));
        if !has_marker {
            return None;
        }
        let prefix = self.take_whitespace() + &self.take(marker.len());
        Some(ParserState::Call(PendingCall::after(prefix)))
    }

    fn parse_arguments(
        &mut self,
        mut scanner: JsonScanner,
        is_wrapped: bool,
        pieces: &mut Vec<ReplyDelta>,
    ) -> Option<ParserState> {
        let end = scanner.find_end(&self.buffer);
        let arguments = self.take(scanner.position);
        self.emit_call_piece(ReplyDelta::Arguments(arguments), pieces);
        if end.is_none() {
            scanner.position = 0;
            self.state = ParserState::Arguments {
                scanner,
                is_wrapped,
            };
            None
        } else if is_wrapped {
            Some(ParserState::WrapperEnd(JsonScanner {
                depth: 1,
                ..JsonScanner::default()
            }))
        } else {
            Some(ParserState::AfterCall)
        }
    }

    fn parse_wrapper_end(&mut self, mut scanner: JsonScanner) -> Option<ParserState> {
        let next = self.buffer.trim_start().chars().next()?;
        // Models sometimes forget the last brace.
        if !matches!(next, '}' | ',') {
            return Some(ParserState::AfterCall);
        }
        let Some(end) = scanner.find_end(&self.buffer) else {
            self.state = ParserState::WrapperEnd(scanner);
            return None;
        };
        self.take(end);
        Some(ParserState::AfterCall)
    }

    fn parse_after_call(&mut self, is_last: bool) -> Option<ParserState> {
        let format = self.call_format()?;
        let start = self.buffer.trim_start();
        if start.is_empty() || self.may_become(format.end_marker(), is_last) {
            return None;
        }
        let separators = [format.end_marker(), ",", ";", "]"];
        if let Some(separator) = separators.into_iter().find(|text| start.starts_with(text)) {
            self.skip_marker(separator);
            return Some(ParserState::AfterCall);
        }
        if start.starts_with('{') && (format == CallFormat::Llama3 || format.is_mistral()) {
            return Some(ParserState::Call(PendingCall::after(
                self.take_whitespace(),
            )));
        }
        self.skip_marker("");
        Some(ParserState::Text)
    }
}

#[cfg(test)]
mod tests;
