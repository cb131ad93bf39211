//! The streaming reasoning parser and tool call parser. It splits a reply into reasoning, text and
//! tool calls by the model's formats, with the same result however the text is chunked.

mod call;
mod input;
mod literal;
mod markers;
mod tagged;
mod wrapper;

use std::sync::Arc;

pub(crate) use self::call::CallSyntax;
use self::call::{Call, Place};
use self::input::{Input, Progress};
use self::markers::{Found, Markers, ends_within, match_any};
use crate::format::pattern::{MAX_PIECE_BYTES, Match, Pattern, Piece, match_optional, match_space};
use crate::{ReplyFormat, Thinking, Tools};

/// What models add after a call by mistake.
const STRAY_PUNCTUATION: [char; 3] = ['}', ',', ';'];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReplyDelta {
    Reasoning(String),
    Text(String),
    /// The start of a call, with the tool's name.
    Call(String),
    /// More of the latest call's JSON.
    Arguments(String),
}

#[derive(Clone)]
pub struct ReplyParser {
    markers: Arc<Markers>,
    /// Whether a call is emitted as it is generated. Otherwise it must first prove to be whole.
    streams_calls: bool,
    state: State,
    /// The text that has not been read, after any that may have to be read again.
    buffer: String,
    position: usize,
    may_reason: bool,
    draft: Option<Draft>,
    /// Where in the buffer the last rejected draft ended. No other starts before that, or else
    /// a long run of calls would be read again from each of them.
    rejected_end: usize,
    num_calls: usize,
    /// Whether a call was begun and could not be read to its end.
    has_cut_call: bool,
    deltas: Vec<ReplyDelta>,
}

#[derive(Clone)]
enum State {
    Boundary(Boundary),
    /// The flag is whether whitespace is still being dropped, as it is after a tag.
    Reasoning(bool),
    Text(bool),
    Call(OpenCall),
}

/// Where no part of the reply is open: at its start, or after a closing tag or a call.
#[derive(Clone)]
struct Boundary {
    /// The closing text that may still come, and is dropped.
    trailer: Pattern,
    after: After,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum After {
    Prompt,
    /// A prompt that has opened the reasoning. A model may open it once more.
    OpenReasoning,
    Section,
    /// With the index of its format.
    Call(usize),
}

#[derive(Clone)]
struct OpenCall {
    call: Box<Call>,
    /// Where its text starts in the buffer.
    start: usize,
    is_streamed: bool,
}

/// Calls within reasoning. They count if the reply ends with them, or with the end tag after them.
/// If anything else follows, they are a part of the reasoning.
#[derive(Clone)]
struct Draft {
    start: usize,
    num_earlier_calls: usize,
    deltas: Vec<ReplyDelta>,
}

/// Whether a call's arguments are complete.
pub fn is_json(text: &str) -> bool {
    serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok()
}

/// The length without trailing whitespace. Only so much of that counts, since it is held back and
/// read again, and a model may write it without end.
fn len_before_space(text: &str) -> usize {
    let held = text
        .char_indices()
        .rev()
        .take_while(|&(offset, character)| {
            character.is_whitespace() && text.len() - offset <= MAX_PIECE_BYTES
        });
    held.last().map_or(text.len(), |(offset, _)| offset)
}

impl OpenCall {
    /// Takes the `len` bytes before a call's arguments.
    fn after(call: Box<Call>, start: usize, len: usize, input: &mut Input) -> State {
        input.take(len);
        State::Call(Self {
            call,
            start,
            is_streamed: false,
        })
    }
}

impl ReplyParser {
    /// `thinking` is `None` if the reply cannot have reasoning.
    pub fn new(
        format: Arc<ReplyFormat>,
        thinking: Option<&Thinking>,
        tools: Option<Tools>,
        streams_calls: bool,
    ) -> Self {
        // Some models end reasoning that they have not begun.
        let reasoning_end = format.reasoning.as_ref().map(|section| &section.ends[0]);
        let boundary = match thinking {
            Some(thinking) if thinking.is_open => Boundary {
                trailer: Pattern::default(),
                after: After::OpenReasoning,
            },
            _ => Boundary {
                trailer: reasoning_end
                    .filter(|end| end.len() == 1)
                    .cloned()
                    .unwrap_or_default(),
                after: After::Prompt,
            },
        };
        Self {
            markers: Arc::new(Markers::new(format, tools)),
            streams_calls,
            state: State::Boundary(boundary),
            buffer: String::new(),
            position: 0,
            may_reason: thinking.is_some(),
            draft: None,
            rejected_end: 0,
            num_calls: 0,
            has_cut_call: false,
            deltas: Vec::new(),
        }
    }

    pub fn has_cut_call(&self) -> bool {
        self.has_cut_call
    }

    /// Returns the pieces that are ready, or all that remain if `is_last`.
    pub fn push(&mut self, text: &str, is_last: bool) -> Vec<ReplyDelta> {
        let mut buffer = std::mem::take(&mut self.buffer);
        buffer.push_str(text);
        let mut input = Input {
            text: &buffer,
            position: self.position,
            is_last,
        };
        while self.advance(&mut input) {}
        self.position = input.position;
        if is_last && let Some(draft) = self.draft.take() {
            self.deltas.extend(draft.deltas);
        }
        if self.draft.is_none() && !matches!(self.state, State::Call(_)) {
            self.rejected_end = self.rejected_end.saturating_sub(self.position);
            buffer.drain(..std::mem::take(&mut self.position));
        }
        self.buffer = buffer;
        std::mem::take(&mut self.deltas)
    }

    fn emit(&mut self, delta: fn(String) -> ReplyDelta, text: &str) {
        if !text.is_empty() {
            let deltas = self.draft.as_mut().map(|draft| &mut draft.deltas);
            deltas.unwrap_or(&mut self.deltas).push(delta(text.into()));
        }
    }

    /// Returns whether it can go on without more text. So do the methods for each state.
    fn advance(&mut self, input: &mut Input) -> bool {
        match std::mem::replace(&mut self.state, State::Text(false)) {
            State::Boundary(boundary) => match self.leave_boundary(&boundary, input) {
                Some(state) => {
                    self.state = state;
                    true
                }
                None => {
                    self.state = State::Boundary(boundary);
                    false
                }
            },
            State::Reasoning(strips) => self.read_section(true, strips, input),
            State::Text(strips) => self.read_section(false, strips, input),
            State::Call(call) => self.read_call(call, input),
        }
    }

    /// Reads one marker, and returns the state after it. `None` if more text is needed.
    fn leave_boundary(&mut self, boundary: &Boundary, input: &mut Input) -> Option<State> {
        let is_first = matches!(boundary.after, After::Prompt);
        if !is_first {
            input.take_whitespace();
        }
        let space = match match_space(input.rest()) {
            Match::Yes(len) => len,
            Match::Partial if !(input.is_last && is_first) => return None,
            _ => return Some(State::Text(false)),
        };
        let start = input.position;
        let mut marker = Input {
            position: start + space,
            ..*input
        };
        let found = self
            .match_start(boundary.after, start, &mut marker)
            .or_else(|| self.match_trailer(boundary, &mut marker));
        match found {
            Match::Yes(state) => {
                input.position = marker.position;
                Some(state)
            }
            Match::Partial => None,
            Match::No if boundary.after == After::OpenReasoning => Some(State::Reasoning(true)),
            Match::No if self.draft.is_some() => {
                let may_count = self.markers.may_be_only_reasoning_end(&marker);
                (!may_count).then(|| self.reject_draft(input))
            }
            Match::No => {
                self.may_reason &= self.markers.format.content.is_some();
                Some(State::Text(false))
            }
        }
    }

    /// Takes the start of a call, of reasoning or of content.
    fn match_start(&self, after: After, start: usize, input: &mut Input) -> Match<State> {
        let markers = &self.markers;
        let format = &markers.format;
        let places: &[Place] = match after {
            After::OpenReasoning => &[],
            After::Prompt | After::Section => &[Place::Anywhere, Place::Boundary],
            After::Call(_) => &[Place::Anywhere, Place::Boundary, Place::AfterCall],
        };
        match markers.match_call(input, places) {
            Match::No => {}
            found => {
                return found.map(|(call, len)| OpenCall::after(Box::new(call), start, len, input));
            }
        }
        let reasoning = format.reasoning.as_ref().filter(|_| self.may_reason);
        let content = format
            .content
            .as_ref()
            .filter(|_| after != After::OpenReasoning);
        for (section, is_reasoning) in [(reasoning, true), (content, false)] {
            let Some(section) = section.filter(|_| self.draft.is_none()) else {
                continue;
            };
            let (pattern, len) = match match_any(&section.starts, input) {
                Match::Yes(found) => found,
                Match::Partial => return Match::Partial,
                Match::No if ends_within(&section.starts, input) => {
                    (&section.starts[0], input.rest().len())
                }
                Match::No => continue,
            };
            input.take(len);
            return Match::Yes(match is_reasoning {
                true => State::Reasoning(true),
                false => State::Text(pattern.last().is_some_and(Piece::is_space)),
            });
        }
        Match::No
    }

    /// Takes one piece of the text that closes the last part.
    fn match_trailer(&self, boundary: &Boundary, input: &mut Input) -> Match<State> {
        let rest = input.rest();
        let follows_call = matches!(boundary.after, After::Call(_));
        let member = match boundary.after {
            After::Call(index) if self.markers.calls[index].is_wrapped() => {
                wrapper::match_further_member(rest).map(|len| (0, len))
            }
            _ => Match::No,
        };
        let found = member
            .or_else(|| {
                match_optional(&boundary.trailer, rest).map(|(index, len)| (index + 1, len))
            })
            .or_else(
                || match follows_call && rest.starts_with(STRAY_PUNCTUATION) {
                    true => Match::Yes((0, 1)),
                    false => Match::No,
                },
            );
        let (num_pieces, len) = match found {
            Match::Yes(found) => found,
            Match::Partial if !input.is_last => return Match::Partial,
            Match::Partial if boundary.after != After::Prompt => (0, rest.len()),
            _ => return Match::No,
        };
        input.take(len);
        Match::Yes(State::Boundary(Boundary {
            trailer: boundary.trailer[num_pieces..].into(),
            after: match boundary.after {
                After::Prompt => After::Section,
                after => after,
            },
        }))
    }

    /// Emits reasoning or text up to the next marker. Whitespace before a marker is dropped.
    fn read_section(&mut self, is_reasoning: bool, strips: bool, input: &mut Input) -> bool {
        let state = if is_reasoning {
            State::Reasoning
        } else {
            State::Text
        };
        let delta = if is_reasoning {
            ReplyDelta::Reasoning
        } else {
            ReplyDelta::Text
        };
        if strips {
            input.take_whitespace();
        }
        self.state = state(strips && input.rest().is_empty());

        let (end, found) = self.find_marker(is_reasoning, input);
        let text = &input.text[input.position..end];
        let is_final = input.is_last && found.is_none();
        let text = input.take(if is_final {
            text.len()
        } else {
            len_before_space(text)
        });
        self.emit(delta, text);
        let start = input.position;
        match found {
            None => return false,
            Some(Found::End(trailer)) => {
                input.position = end;
                self.may_reason &= self.markers.format.content.is_some();
                self.state = State::Boundary(Boundary {
                    trailer,
                    after: After::Section,
                });
            }
            Some(Found::Call(call, len)) => {
                if is_reasoning {
                    self.draft = Some(Draft {
                        start,
                        num_earlier_calls: self.num_calls,
                        deltas: Vec::new(),
                    });
                }
                input.position = end;
                self.state = OpenCall::after(call, start, len, input);
            }
        }
        true
    }

    /// The next marker and where it is, or else up to where there is none.
    fn find_marker(&mut self, is_reasoning: bool, input: &Input) -> (usize, Option<Found>) {
        let markers = &self.markers;
        let section = match is_reasoning {
            true => markers.format.reasoning.as_ref(),
            false => markers.format.content.as_ref(),
        };
        // A grammar does not reach into reasoning.
        let is_constrained = markers
            .tools
            .as_ref()
            .is_some_and(|tools| tools.is_constrained);
        let mut from = input.position;
        while let Some(position) = markers.next_candidate(input.text, from) {
            let candidate = Input { position, ..*input };
            let finds_calls = !(is_reasoning && (is_constrained || position < self.rejected_end));
            match markers.match_within(section, &candidate, finds_calls) {
                Match::Yes(found) => return (position, Some(found)),
                Match::Partial => return (position, None),
                Match::No => from = position + 1,
            }
            self.has_cut_call |= !is_reasoning && markers.ends_within_call(&candidate);
        }
        (input.text.len(), None)
    }

    fn read_call(&mut self, mut open: OpenCall, input: &mut Input) -> bool {
        let markers = self.markers.clone();
        let Some(tools) = &markers.tools else {
            return false;
        };
        let index = open.call.syntax;
        let syntax = &markers.calls[index];
        let progress = match syntax.read(&mut open.call, input, tools) {
            Progress::Pending if input.is_last => {
                input.position = input.text.len();
                Progress::Broken
            }
            // A draft that was left open would swallow the call after the reasoning.
            Progress::Done
                if self.draft.is_some()
                    && markers
                        .has_call_after_reasoning(&input.text[open.start..input.position]) =>
            {
                Progress::Broken
            }
            progress => progress,
        };
        let is_wanted = tools.parallel || self.num_calls == 0;
        let streams = self.streams_calls
            && self.draft.is_none()
            && syntax.streams(input.position - open.start);
        if is_wanted && (streams || progress == Progress::Done) {
            if !open.is_streamed {
                self.emit(ReplyDelta::Call, &open.call.name);
            }
            self.emit(ReplyDelta::Arguments, &open.call.arguments);
            open.call.arguments.clear();
            open.is_streamed = true;
        }
        self.state = match progress {
            Progress::Pending => State::Call(open),
            Progress::Done => {
                self.num_calls += 1;
                self.may_reason &= markers.format.content.is_some();
                State::Boundary(Boundary {
                    trailer: syntax.trailer.clone(),
                    after: After::Call(index),
                })
            }
            Progress::Broken if self.draft.is_some() => self.reject_draft(input),
            Progress::Broken => {
                self.has_cut_call = true;
                if !open.is_streamed {
                    self.emit(ReplyDelta::Text, &input.text[open.start..input.position]);
                }
                State::Text(false)
            }
        };
        progress != Progress::Pending
    }

    /// Goes back to read the draft as reasoning, from just after the start of its first marker.
    fn reject_draft(&mut self, input: &mut Input) -> State {
        if let Some(draft) = self.draft.take() {
            self.num_calls = draft.num_earlier_calls;
            self.rejected_end = std::mem::replace(&mut input.position, draft.start);
            input.take_whitespace();
            input.take_character();
            self.emit(
                ReplyDelta::Reasoning,
                &input.text[draft.start..input.position],
            );
        }
        State::Reasoning(false)
    }
}

#[cfg(test)]
mod tests;
