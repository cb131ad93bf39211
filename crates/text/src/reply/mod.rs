//! Splits a reply into reasoning, text and tool calls as it streams. How the text is cut does not
//! change the result.

mod harmony;
mod spelled;

use std::sync::LazyLock;

use harmony::Harmony;
use regex::Regex;
use serde_json::Value;

use crate::{CallFormat, Reasoning, Thinking, Tools};

/// The most bytes between a Mistral call's opener and its arguments.
const MOST_HEAD_BYTES: usize = 256;

/// A call as far as the brace that opens its arguments, in an object and after a bare name.
static HEADS: LazyLock<[Regex; 2]> = LazyLock::new(|| {
    [
        r#"\A\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{"#,
        r"\A([\w.-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*\{",
    ]
    .map(|pattern| Regex::new(pattern).expect("the patterns are fixed"))
});

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece {
    Reasoning(String),
    Text(String),
    /// The start of a call, with the tool's name.
    Call(String),
    /// More of the latest call's JSON.
    Arguments(String),
}

#[derive(Clone)]
pub struct ReplyParser {
    style: Reasoning,
    /// It does all the work, where the format is its own.
    harmony: Option<Harmony>,
    tools: Option<Tools>,
    /// Whether a call is passed on as it is written. Otherwise it must first prove to be valid
    /// JSON.
    is_eager: bool,
    state: State,
    buffer: String,
    /// Whether space at the start of the buffer is dropped, as it is next to a tag.
    trims: bool,
    calls: usize,
    /// Whether the reply ended within a call, which has therefore become text.
    has_cut_call: bool,
}

#[derive(Clone)]
enum State {
    Opening {
        is_thinking: bool,
    },
    Reasoning,
    /// Where Llama 3 may write a call with nothing to mark it.
    Answer,
    Text,
    /// `lead` is what opened it, which is text if no call follows.
    Call {
        lead: String,
        scan: Scan,
    },
    Arguments {
        scan: Scan,
        is_wrapped: bool,
    },
    /// The rest of the object around the arguments.
    Unwrapping(Scan),
    AfterCall,
}

/// Finds the end of a JSON object without reading any byte twice.
#[derive(Clone, Copy, Default)]
struct Scan {
    at: usize,
    depth: usize,
    in_string: bool,
    escaped: bool,
    end: Option<usize>,
}

impl Scan {
    fn end_in(&mut self, text: &str) -> Option<usize> {
        while let (None, Some(&byte)) = (self.end, text.as_bytes().get(self.at)) {
            self.at += 1;
            self.in_string ^= byte == b'"' && !self.escaped;
            self.escaped = self.in_string && byte == b'\\' && !self.escaped;
            match byte {
                b'{' if !self.in_string => self.depth += 1,
                b'}' if !self.in_string && self.depth <= 1 => self.end = Some(self.at),
                b'}' if !self.in_string => self.depth -= 1,
                _ => {}
            }
        }
        self.end
    }
}

/// Whether a call's arguments are whole.
pub fn is_json(text: &str) -> bool {
    serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok()
}

/// How many of a text's last bytes could be the start of a marker.
fn begun_marker(text: &str, marker: &str) -> usize {
    (1..marker.len())
        .rev()
        .find(|&len| text.ends_with(&marker[..len]))
        .unwrap_or(0)
}

impl ReplyParser {
    pub fn new(thinking: Option<Thinking>, tools: Option<Tools>, is_eager: bool) -> Self {
        let state = thinking.map_or(State::Answer, |thinking| State::Opening {
            is_thinking: thinking.is_open,
        });
        let style = thinking.map_or(Reasoning::Think, |thinking| thinking.style);
        let is_harmony = style == Reasoning::Harmony
            || tools
                .as_ref()
                .is_some_and(|tools| tools.format == CallFormat::Harmony);
        let harmony = is_harmony
            .then(|| Harmony::new(style == Reasoning::Harmony, tools.is_some(), is_eager));
        Self {
            style,
            harmony,
            tools,
            is_eager,
            state,
            buffer: String::new(),
            trims: false,
            calls: 0,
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

    /// The calls that have been passed on.
    fn calls(&self) -> usize {
        if self.tools.as_ref().is_some_and(|tools| tools.parallel) {
            self.calls
        } else {
            self.calls.min(1)
        }
    }

    /// Returns what can be sent, which is all that is left if `is_last`.
    pub fn push(&mut self, text: &str, is_last: bool) -> Vec<Piece> {
        let mut pieces = Vec::new();
        match &mut self.harmony {
            Some(harmony) => harmony.push(text, is_last, &mut pieces),
            None => self.buffer.push_str(text),
        }
        while let Some(next) = self.advance(is_last, &mut pieces) {
            self.state = next;
        }
        pieces.retain(
            |(Piece::Reasoning(text)
             | Piece::Text(text)
             | Piece::Call(text)
             | Piece::Arguments(text))| { !text.is_empty() },
        );
        pieces
    }

    fn take(&mut self, len: usize) -> String {
        self.buffer.drain(..len).collect()
    }

    fn take_space(&mut self) -> String {
        self.take(self.buffer.len() - self.buffer.trim_start().len())
    }

    /// Takes the text before a marker, or as much as cannot be the space before one or its start.
    /// Says whether it is there.
    fn take_until(&mut self, marker: &str, is_last: bool) -> (String, bool) {
        let found = self.buffer.find(marker);
        let begun = begun_marker(&self.buffer, marker);
        let len = self.buffer[..found.unwrap_or(self.buffer.len() - begun)]
            .trim_end()
            .len();
        (
            self.take(if is_last && found.is_none() {
                self.buffer.len()
            } else {
                len
            }),
            found.is_some(),
        )
    }

    fn push_call(&mut self, piece: Piece, pieces: &mut Vec<Piece>) {
        self.calls += usize::from(matches!(piece, Piece::Call(_)));
        pieces.extend((self.calls == self.calls()).then_some(piece));
    }

    /// The next state, or nothing while more text is needed.
    fn advance(&mut self, is_last: bool, pieces: &mut Vec<Piece>) -> Option<State> {
        if self.trims {
            self.take_space();
            self.trims = self.buffer.is_empty();
        }
        let format = self.tools.as_ref().map(|tools| tools.format);
        let start = self.buffer.trim_start();
        let [open, close] = [self.style.opening(), self.style.tags()[1]];
        let call_end = format.map_or("", CallFormat::closer);
        let could_be =
            |marker: &str| !is_last && start.len() < marker.len() && marker.starts_with(start);
        match self.state.clone() {
            State::Opening { .. } if could_be(open) => None,
            State::Opening { is_thinking } if !start.starts_with(open) => {
                self.trims = is_thinking;
                Some(if is_thinking {
                    State::Reasoning
                } else {
                    State::Answer
                })
            }
            State::Opening { .. } => Some(self.pass(open, State::Reasoning)),
            State::Reasoning => {
                let (text, is_over) = self.take_until(close, is_last);
                pieces.push(Piece::Reasoning(text));
                is_over.then(|| self.pass(close, State::Answer))
            }
            State::Answer if format != Some(CallFormat::Llama3) => Some(State::Text),
            State::Answer if could_be("{") => None,
            State::Answer if start.starts_with('{') => Some(State::Call {
                lead: self.take_space(),
                scan: Scan::default(),
            }),
            State::Answer => Some(State::Text),
            State::Text => {
                let Some(opener) = format.map(CallFormat::opener) else {
                    pieces.push(Piece::Text(self.take(self.buffer.len())));
                    return None;
                };
                let (text, is_call) = self.take_until(opener, is_last);
                pieces.push(Piece::Text(text));
                is_call.then(|| State::Call {
                    lead: self.take_space() + &self.take(opener.len()),
                    scan: Scan::default(),
                })
            }
            State::Call { lead, scan } => self.call(lead, scan, is_last, pieces),
            State::Arguments {
                mut scan,
                is_wrapped,
            } => {
                let end = scan.end_in(&self.buffer);
                let arguments = Piece::Arguments(self.take(scan.at));
                self.push_call(arguments, pieces);
                self.state = State::Arguments {
                    scan: Scan { at: 0, ..scan },
                    is_wrapped,
                };
                end.map(|_| {
                    if is_wrapped {
                        State::Unwrapping(Scan {
                            depth: 1,
                            ..Scan::default()
                        })
                    } else {
                        State::AfterCall
                    }
                })
            }
            State::Unwrapping(_) if start.is_empty() => None,
            // Models sometimes forget the last brace.
            State::Unwrapping(_) if !start.starts_with(['}', ',']) => Some(State::AfterCall),
            State::Unwrapping(mut scan) => {
                let end = scan.end_in(&self.buffer);
                self.state = State::Unwrapping(scan);
                end.map(|end| (self.take(end), State::AfterCall).1)
            }
            State::AfterCall if could_be(call_end) || start.is_empty() => None,
            State::AfterCall => match [call_end, ",", ";", "]"]
                .into_iter()
                .find(|mark| start.starts_with(mark))
            {
                Some(mark) => Some(self.pass(mark, State::AfterCall)),
                None if start.starts_with('{')
                    && matches!(
                        format,
                        Some(CallFormat::Llama3 | CallFormat::Mistral | CallFormat::MistralNamed)
                    ) =>
                {
                    Some(State::Call {
                        lead: self.take_space(),
                        scan: Scan::default(),
                    })
                }
                None => Some(self.pass("", State::Text)),
            },
        }
    }

    /// Drops a marker, and the space around it.
    fn pass(&mut self, marker: &str, next: State) -> State {
        self.take_space();
        self.take(marker.len());
        self.trims = true;
        next
    }

    /// Passes on a call that took `len` bytes.
    fn whole_call(
        &mut self,
        name: String,
        arguments: String,
        len: usize,
        pieces: &mut Vec<Piece>,
    ) -> State {
        self.take(len);
        self.push_call(Piece::Call(name), pieces);
        self.push_call(Piece::Arguments(arguments), pieces);
        State::AfterCall
    }

    fn call(
        &mut self,
        mut lead: String,
        mut scan: Scan,
        is_last: bool,
        pieces: &mut Vec<Piece>,
    ) -> Option<State> {
        let tools = self.tools.as_ref()?;
        let is_mistral = matches!(tools.format, CallFormat::Mistral | CallFormat::MistralNamed);
        let is_marked = !lead.trim().is_empty();
        if scan.at == 0 {
            let rest = self.buffer.trim_start_matches(|letter: char| {
                letter.is_whitespace() || is_mistral && letter == '['
            });
            lead.extend(self.buffer.drain(..self.buffer.len() - rest.len()));
        }
        let is_wrapped = self.buffer.starts_with('{');
        if matches!(tools.format, CallFormat::QwenXml | CallFormat::Gemma)
            && !is_wrapped
            && !self.buffer.is_empty()
        {
            let closer = tools.format.closer();
            let from = (0..=scan.at.saturating_sub(closer.len()))
                .rfind(|&at| self.buffer.is_char_boundary(at))
                .unwrap_or(0);
            let Some(end) = self.buffer[from..]
                .find(closer)
                .map(|at| from + at)
                .or(is_last.then_some(self.buffer.len()))
            else {
                self.state = State::Call {
                    lead,
                    scan: Scan {
                        at: self.buffer.len(),
                        ..scan
                    },
                };
                return None;
            };
            let is_closed = end < self.buffer.len();
            let Some((name, arguments)) = spelled::call(tools, &self.buffer[..end], is_closed)
            else {
                self.has_cut_call |= !is_closed;
                pieces.push(Piece::Text(lead));
                return Some(State::Text);
            };
            return Some(self.whole_call(name, arguments, end, pieces));
        }
        let brace = self
            .buffer
            .find('{')
            .filter(|&brace| is_wrapped || is_mistral && brace < MOST_HEAD_BYTES);
        let end = scan.end_in(&self.buffer).filter(|_| brace.is_some());
        let whole = brace.zip(end).and_then(|(brace, end)| {
            serde_json::from_str::<Value>(self.buffer.get(brace..end)?).ok()
        });
        // With no marker, JSON is a call only if it names a tool.
        let is_known =
            |name: &str| is_marked || is_mistral || tools.list.iter().any(|tool| tool.name == name);
        let head = HEADS[usize::from(!is_wrapped)]
            .captures(&self.buffer)
            .filter(|head| brace.is_some() && is_known(&head[1]));
        if let Some(head) = head.filter(|_| self.is_eager || whole.is_some()) {
            let name = head[1].to_owned();
            let len = head[0].len() - 1;
            self.take(len);
            self.push_call(Piece::Call(name), pieces);
            return Some(State::Arguments {
                scan: Scan::default(),
                is_wrapped,
            });
        }
        let named = whole.as_ref().filter(|_| is_wrapped).and_then(|whole| {
            let arguments = match whole.get("arguments").or(whole.get("parameters")) {
                None | Some(Value::Null) => "{}".into(),
                Some(Value::String(text)) => serde_json::from_str::<Value>(text)
                    .ok()
                    .filter(Value::is_object)?
                    .to_string(),
                Some(arguments) => Some(arguments)
                    .filter(|arguments| arguments.is_object())?
                    .to_string(),
            };
            Some((
                whole["name"]
                    .as_str()
                    .filter(|name| !name.is_empty() && is_known(name))?
                    .to_owned(),
                arguments,
                end?,
            ))
        });
        if let Some((name, arguments, end)) = named {
            return Some(self.whole_call(name, arguments, end, pieces));
        }
        let may_begin = brace.is_some()
            || self.buffer.is_empty()
            || is_mistral && self.buffer.len() < MOST_HEAD_BYTES;
        if end.is_none() && may_begin && !is_last {
            self.state = State::Call { lead, scan };
            return None;
        }
        self.has_cut_call |= end.is_none() && may_begin;
        pieces.push(Piece::Text(lead));
        Some(State::Text)
    }
}

#[cfg(test)]
mod tests;
