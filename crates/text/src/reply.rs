//! Splits a reply into reasoning, text and tool calls as it streams. How the text is cut does not change the result.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use crate::{CallFormat, THINK, Thinking, Tools};

const CALL_END: &str = "</tool_call>";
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
    tools: Option<Tools>,
    /// Whether a call is passed on as it is written. Otherwise it must first prove to be valid JSON.
    is_eager: bool,
    state: State,
    buffer: String,
    /// Whether space at the start of the buffer is dropped, as it is next to a tag.
    trims: bool,
    calls: usize,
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

impl ReplyParser {
    pub fn new(thinking: Option<Thinking>, tools: Option<Tools>, is_eager: bool) -> Self {
        let state = thinking.map_or(State::Answer, |thinking| State::Opening { is_thinking: thinking.is_open });
        Self { tools, is_eager, state, buffer: String::new(), trims: false, calls: 0 }
    }

    /// The calls that have been passed on.
    fn calls(&self) -> usize {
        if self.tools.as_ref().is_some_and(|tools| tools.parallel) { self.calls } else { self.calls.min(1) }
    }

    /// Returns what can be sent, which is all that is left if `is_last`.
    pub fn push(&mut self, text: &str, is_last: bool) -> Vec<Piece> {
        self.buffer.push_str(text);
        let mut pieces = Vec::new();
        while let Some(next) = self.advance(is_last, &mut pieces) {
            self.state = next;
        }
        pieces.retain(|(Piece::Reasoning(text) | Piece::Text(text) | Piece::Call(text) | Piece::Arguments(text))| {
            !text.is_empty()
        });
        pieces
    }

    fn take(&mut self, len: usize) -> String {
        self.buffer.drain(..len).collect()
    }

    fn take_space(&mut self) -> String {
        self.take(self.buffer.len() - self.buffer.trim_start().len())
    }

    /// Takes the text before a marker, or as much as cannot be the space before one or its start. Says whether it is there.
    fn take_until(&mut self, marker: &str, is_last: bool) -> (String, bool) {
        let found = self.buffer.find(marker);
        let begun = (1..marker.len()).rev().find(|&len| self.buffer.ends_with(&marker[..len])).unwrap_or(0);
        let len = self.buffer[..found.unwrap_or(self.buffer.len() - begun)].trim_end().len();
        (self.take(if is_last && found.is_none() { self.buffer.len() } else { len }), found.is_some())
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
        let (format, start) = (self.tools.as_ref().map(|tools| tools.format), self.buffer.trim_start());
        let could_be = |marker: &str| !is_last && start.len() < marker.len() && marker.starts_with(start);
        match self.state.clone() {
            State::Opening { .. } if could_be(THINK[0]) => None,
            State::Opening { is_thinking } if !start.starts_with(THINK[0]) => {
                self.trims = is_thinking;
                Some(if is_thinking { State::Reasoning } else { State::Answer })
            }
            State::Opening { .. } => Some(self.pass(THINK[0], State::Reasoning)),
            State::Reasoning => {
                let (text, is_over) = self.take_until(THINK[1], is_last);
                pieces.push(Piece::Reasoning(text));
                is_over.then(|| self.pass(THINK[1], State::Answer))
            }
            State::Answer if format != Some(CallFormat::Llama3) => Some(State::Text),
            State::Answer if could_be("{") => None,
            State::Answer if start.starts_with('{') => {
                Some(State::Call { lead: self.take_space(), scan: Scan::default() })
            }
            State::Answer => Some(State::Text),
            State::Text => {
                let Some(opener) = format.map(CallFormat::opener) else {
                    pieces.push(Piece::Text(self.take(self.buffer.len())));
                    return None;
                };
                let (text, is_call) = self.take_until(opener, is_last);
                pieces.push(Piece::Text(text));
                is_call
                    .then(|| State::Call { lead: self.take_space() + &self.take(opener.len()), scan: Scan::default() })
            }
            State::Call { lead, scan } => self.call(lead, scan, is_last, pieces),
            State::Arguments { mut scan, is_wrapped } => {
                let end = scan.end_in(&self.buffer);
                let arguments = Piece::Arguments(self.take(scan.at));
                self.push_call(arguments, pieces);
                self.state = State::Arguments { scan: Scan { at: 0, ..scan }, is_wrapped };
                end.map(|_| {
                    if is_wrapped { State::Unwrapping(Scan { depth: 1, ..Scan::default() }) } else { State::AfterCall }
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
            State::AfterCall if could_be(CALL_END) || start.is_empty() => None,
            State::AfterCall => match [CALL_END, ",", ";", "]"].into_iter().find(|mark| start.starts_with(mark)) {
                Some(mark) => Some(self.pass(mark, State::AfterCall)),
                None if start.starts_with('{') && format != Some(CallFormat::Hermes) => {
                    Some(State::Call { lead: self.take_space(), scan: Scan::default() })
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

    fn call(&mut self, mut lead: String, mut scan: Scan, is_last: bool, pieces: &mut Vec<Piece>) -> Option<State> {
        let tools = self.tools.as_ref()?;
        let (is_mistral, is_marked) =
            (matches!(tools.format, CallFormat::Mistral | CallFormat::MistralNamed), !lead.trim().is_empty());
        if scan.at == 0 {
            let rest =
                self.buffer.trim_start_matches(|letter: char| letter.is_whitespace() || is_mistral && letter == '[');
            lead.extend(self.buffer.drain(..self.buffer.len() - rest.len()));
        }
        let is_wrapped = self.buffer.starts_with('{');
        let brace = self.buffer.find('{').filter(|&brace| is_wrapped || is_mistral && brace < MOST_HEAD_BYTES);
        let end = scan.end_in(&self.buffer).filter(|_| brace.is_some());
        let whole =
            brace.zip(end).and_then(|(brace, end)| serde_json::from_str::<Value>(self.buffer.get(brace..end)?).ok());
        // With no marker, JSON is a call only if it names a tool.
        let is_known = |name: &str| is_marked || is_mistral || tools.list.iter().any(|tool| tool.name == name);
        let head =
            HEADS[usize::from(!is_wrapped)].captures(&self.buffer).filter(|head| brace.is_some() && is_known(&head[1]));
        if let Some(head) = head.filter(|_| self.is_eager || whole.is_some()) {
            let (name, len) = (head[1].to_owned(), head[0].len() - 1);
            self.take(len);
            self.push_call(Piece::Call(name), pieces);
            return Some(State::Arguments { scan: Scan::default(), is_wrapped });
        }
        let named = whole.as_ref().filter(|_| is_wrapped).and_then(|whole| {
            let arguments = match whole.get("arguments").or(whole.get("parameters")) {
                None | Some(Value::Null) => "{}".into(),
                Some(Value::String(text)) => {
                    serde_json::from_str::<Value>(text).ok().filter(Value::is_object)?.to_string()
                }
                Some(arguments) => Some(arguments).filter(|arguments| arguments.is_object())?.to_string(),
            };
            Some((
                whole["name"].as_str().filter(|name| !name.is_empty() && is_known(name))?.to_owned(),
                arguments,
                end?,
            ))
        });
        if let Some((name, arguments, end)) = named {
            self.take(end);
            self.push_call(Piece::Call(name), pieces);
            self.push_call(Piece::Arguments(arguments), pieces);
            return Some(State::AfterCall);
        }
        let may_begin = brace.is_some() || self.buffer.is_empty() || is_mistral && self.buffer.len() < MOST_HEAD_BYTES;
        if end.is_none() && may_begin && !is_last {
            self.state = State::Call { lead, scan };
            return None;
        }
        pieces.push(Piece::Text(lead));
        Some(State::Text)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::Tool;

    const FORMATS: [CallFormat; 3] = [CallFormat::Hermes, CallFormat::Llama3, CallFormat::Mistral];

    /// Reasoning is shown in `«»`, and each call as `⟨name⟩arguments`.
    fn parsed(format: CallFormat, text: &str, size: usize, is_eager: bool) -> String {
        let list = vec![Tool { name: "f".into(), parameters: Value::Null, is_strict: false }];
        let (thinking, tools) = (Thinking { is_open: false, budget: None }, Tools { list, format, parallel: true });
        let (mut parser, letters) =
            (ReplyParser::new(Some(thinking), Some(tools), is_eager), Vec::from_iter(text.chars()));
        let mut pieces: Vec<Piece> =
            letters.chunks(size).flat_map(|chunk| parser.push(&String::from_iter(chunk), false)).collect();
        pieces.extend(parser.push("", true));
        let shown = pieces.into_iter().map(|piece| match piece {
            Piece::Reasoning(text) => format!("«{text}»"),
            Piece::Call(name) => format!("⟨{name}⟩"),
            Piece::Text(text) | Piece::Arguments(text) => text,
        });
        shown.collect::<String>().replace("»«", "")
    }

    #[test]
    fn each_format_gives_its_calls_however_it_is_cut() {
        let [hermes, llama, mistral] = FORMATS;
        let cases = [
            (
                hermes,
                "<think>\nhm <b> \n</think>\n\nOK é\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": \"}</tool_call>\\\"\"}}\n</tool_call>\n",
                "«hm <b>»OK é⟨f⟩{\"a\": \"}</tool_call>\\\"\"}",
            ),
            (
                hermes,
                r#"<tool_call>{"arguments": {"a": 1}, "name": "g"}</tool_call> <tool_call>{"name": "f"}</tool_call> Done"#,
                r#"⟨g⟩{"a":1}⟨f⟩{}Done"#,
            ),
            (hermes, " a <tool_call> is <think> <tool_", " a <tool_call> is <think> <tool_"),
            (
                llama,
                r#"{"name": "f", "parameters": {"a": [{}]}}; {"name": "f", "parameters": {}}"#,
                r#"⟨f⟩{"a": [{}]}⟨f⟩{}"#,
            ),
            (llama, r#"<|python_tag|>{"type": "function", "name": "g", "parameters": "{\"a\": 1}"}"#, r#"⟨g⟩{"a":1}"#),
            (llama, r#" {"name": "Ann", "parameters": {}} "#, r#" {"name": "Ann", "parameters": {}} "#),
            (
                mistral,
                r#"[TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "}"}, {"name": "g", "arguments": {"a": 1}}]"#,
                r#"⟨f⟩{}⟨g⟩{"a": 1}"#,
            ),
            (mistral, r#"So[TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS]g{}"#, r#"So⟨f⟩{"a": 1}⟨g⟩{}"#),
        ];
        for (format, text, expected) in cases {
            for (size, is_eager) in [(1, true), (3, true), (1000, true), (1, false), (1000, false)] {
                assert_eq!(parsed(format, text, size, is_eager), expected, "{size} {is_eager}");
            }
        }
    }

    #[test]
    fn a_broken_call_stays_text_unless_it_has_been_streamed() {
        let text = r#"<tool_call>{"name": "f", "arguments": {"a": "#;
        assert_eq!(parsed(CallFormat::Hermes, text, 1000, false), text);
        assert_eq!(parsed(CallFormat::Hermes, text, 1, true), r#"⟨f⟩{"a": "#);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 4000, ..Default::default() })]

        #[test]
        fn no_cut_changes_the_result(
            parts in prop::collection::vec(prop::sample::select(vec![
                "<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "{", "}", "{}", "[", "]",
                ",", " ", "\n", "é", "f", "\"", "\\", "<", r#"{"name": "f", "arguments": "#, r#"{"name": "f"}"#,
            ]), 0..14),
            format in 0..3usize, size in 1..5usize, is_eager: bool,
        ) {
            let text = parts.concat();
            prop_assert_eq!(parsed(FORMATS[format], &text, size, is_eager), parsed(FORMATS[format], &text, 1000, is_eager));
        }
    }
}
