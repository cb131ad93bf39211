//! Turns a bracketed value into JSON while it is generated: JSON, a Python literal or call, or
//! Gemma's objects. Valid JSON that fits its schema passes through as it was written.

use super::input::{Input, Progress, push_escaped, quoted};
use super::is_json;
use crate::format::pattern::{
    Match, is_word_character, match_literal, match_run, match_space, matched,
};
use crate::schema_types::{Subschema, Types};

const MAX_DEPTH: usize = 64;
const QUOTES: [&str; 4] = ["\"\"\"", "'''", "\"", "'"];

#[derive(Clone, Copy, Default)]
pub struct Syntax<'a> {
    /// A further quote, within which nothing is escaped.
    pub raw_quote: Option<&'a str>,
    /// Whether any string may lack quotes. Otherwise only a plain phrase may.
    pub has_bare_strings: bool,
    /// The tag after the arguments. It closes the brackets that the model has left open.
    pub end_tag: Option<&'a str>,
}

#[derive(Clone, Default)]
pub struct LiteralReader {
    frames: Vec<Frame>,
    state: State,
    /// A comma and the whitespace after it, which are dropped if a bracket follows.
    comma: String,
}

/// An open array or object.
#[derive(Clone)]
struct Frame {
    bracket: char,
    /// The latest key of an object. `None` in an array.
    key: Option<String>,
    index: usize,
}

#[derive(Clone, Default)]
enum State {
    #[default]
    Value,
    Key,
    Colon,
    Quoted(QuotedString),
    Bare {
        text: String,
        depth: usize,
    },
    AfterValue,
}

#[derive(Clone)]
struct QuotedString {
    quote: String,
    is_key: bool,
    /// The JSON so far of a string that cannot be streamed: a key, or a value of another type.
    held: Option<String>,
    /// Whether an odd number of unescaped quotes has been taken as text.
    is_within_quotes: bool,
    last: char,
}

struct Reading<'a, 'b> {
    reader: &'a mut LiteralReader,
    input: &'a mut Input<'b>,
    json: &'a mut String,
    schema: &'a Subschema<'a>,
    syntax: Syntax<'a>,
}

impl LiteralReader {
    /// Appends to `json` as much as is certain.
    pub fn read(
        &mut self,
        input: &mut Input,
        schema: &Subschema,
        syntax: Syntax,
        json: &mut String,
    ) -> Progress {
        let mut reading = Reading {
            reader: self,
            input,
            json,
            schema,
            syntax,
        };
        loop {
            if matches!(reading.reader.state, State::AfterValue) && reading.reader.frames.is_empty()
            {
                return Progress::Done;
            }
            match reading.step() {
                Match::Yes(()) => {}
                Match::Partial => return Progress::Pending,
                Match::No => return Progress::Broken,
            }
        }
    }
}

/// The JSON for a whole text, if that is one value.
pub fn parse(text: &str, schema: &Subschema) -> Option<String> {
    let text = text.trim();
    if let Some(json) = scalar(text) {
        return Some(json.into());
    }
    if !text.starts_with(['{', '[', '(', '"']) {
        return None;
    }
    let mut input = Input::new(text, true);
    let mut json = String::new();
    let progress = LiteralReader::default().read(&mut input, schema, Syntax::default(), &mut json);
    (progress == Progress::Done && input.rest().is_empty()).then_some(json)
}

/// The JSON for a number, or for a constant of JSON's or Python's.
fn scalar(text: &str) -> Option<&str> {
    match text {
        "true" | "True" | "TRUE" => Some("true"),
        "false" | "False" | "FALSE" => Some("false"),
        "null" | "None" => Some("null"),
        _ if text.starts_with(|first: char| first == '-' || first.is_ascii_digit()) => {
            is_json(text).then_some(text)
        }
        _ => None,
    }
}

/// Each method reads a little, and gives `No` if the text is broken.
impl<'a> Reading<'a, '_> {
    fn step(&mut self) -> Match<()> {
        match &self.reader.state {
            State::Quoted(_) => return self.read_quoted(),
            State::Bare { .. } => return self.read_bare(),
            _ => {}
        }
        let space = self.input.take_whitespace();
        let space = space.chars().filter(|space| " \t\r\n".contains(*space));
        if self.reader.comma.is_empty() {
            self.json.extend(space);
        } else {
            self.reader.comma.extend(space);
        }
        let Some(next) = self.input.peek() else {
            return Match::Partial;
        };
        let frame = self.reader.frames.last();
        let closes = frame.is_some_and(|frame| frame.bracket == next);
        let is_array = frame.is_some_and(|frame| frame.key.is_none());
        match self.reader.state {
            State::Key | State::AfterValue if closes => self.close(),
            State::Value if closes && is_array => self.close(),
            State::Key => return self.start_key(),
            State::Colon if next == ':' || next == '=' => {
                self.input.take(1);
                self.json.push(':');
                self.reader.state = State::Value;
            }
            State::Value => return self.start_value(next),
            State::AfterValue => return self.continue_frame(next),
            _ => return Match::No,
        }
        Match::Yes(())
    }

    /// The schema of the value in the first `depth` frames.
    fn schema_at(&self, depth: usize) -> Subschema<'a> {
        let frames = self.reader.frames[..depth].iter();
        frames.fold(self.schema.clone(), |schema, frame| match &frame.key {
            Some(key) => schema.property(key),
            None => schema.item(frame.index),
        })
    }

    fn value_schema(&self) -> Subschema<'a> {
        self.schema_at(self.reader.frames.len())
    }

    fn write_comma(&mut self) {
        self.json.push_str(&std::mem::take(&mut self.reader.comma));
    }

    fn close(&mut self) {
        self.input.take(1);
        self.pop_frame();
    }

    fn pop_frame(&mut self) {
        let is_object = self
            .reader
            .frames
            .pop()
            .is_some_and(|frame| frame.key.is_some());
        self.json.push(if is_object { '}' } else { ']' });
        self.reader.comma.clear();
        self.reader.state = State::AfterValue;
    }

    /// After a value: a comma, a member whose comma is missing, or the tag that ends the call.
    fn continue_frame(&mut self, next: char) -> Match<()> {
        if next == ',' {
            self.input.take(1);
        } else {
            match self.match_end_tag(self.input.rest()) {
                Match::Yes(()) => {
                    self.pop_frame();
                    return Match::Yes(());
                }
                Match::Partial => return Match::Partial,
                Match::No => matched!(self.match_member(self.input.rest(), false)),
            }
        }
        self.reader.comma.push(',');
        self.reader.state = match self.reader.frames.last_mut() {
            Some(frame) if frame.key.is_none() => {
                frame.index += 1;
                State::Value
            }
            _ => State::Key,
        };
        Match::Yes(())
    }

    fn match_quote(&self, text: &str) -> Match<&'a str> {
        let quotes = self.syntax.raw_quote.into_iter().chain(QUOTES);
        quotes.fold(Match::No, |found, quote| {
            found.or_else(|| {
                let quote_match = match_literal(text, quote).settled(self.input.is_last);
                quote_match.map(|_| quote)
            })
        })
    }

    fn open_quote(&mut self, quote: &str, is_key: bool, is_held: bool) {
        self.input.take(quote.len());
        self.write_comma();
        if !is_held {
            self.json.push('"');
        }
        self.reader.state = State::Quoted(QuotedString {
            quote: quote.into(),
            is_key,
            held: is_held.then(String::new),
            is_within_quotes: false,
            last: ' ',
        });
    }

    fn start_key(&mut self) -> Match<()> {
        let rest = self.input.rest();
        match self.match_quote(rest) {
            Match::Yes(quote) => self.open_quote(quote, true, true),
            Match::Partial => return Match::Partial,
            Match::No => {
                let len = matched!(match_bare_key(rest));
                let key = self.input.take(len).trim_end();
                self.write_comma();
                self.finish_key(key.into(), &quoted(key));
            }
        }
        Match::Yes(())
    }

    fn finish_key(&mut self, key: String, json: &str) {
        self.json.push_str(json);
        if let Some(frame) = self.reader.frames.last_mut() {
            frame.key = Some(key);
        }
        self.reader.state = State::Colon;
    }

    fn start_value(&mut self, next: char) -> Match<()> {
        let types = self.value_schema().types();
        match self.match_quote(self.input.rest()) {
            Match::Yes(quote) => {
                self.open_quote(quote, false, !types.allows(Types::STRING));
                return Match::Yes(());
            }
            Match::Partial => return Match::Partial,
            Match::No => {}
        }
        let depth = self.reader.frames.len();
        let is_text = self.syntax.has_bare_strings && depth > 0 && types == Types::STRING;
        self.write_comma();
        let (bracket, is_object) = match next {
            '{' if !is_text => ('}', true),
            '[' if !is_text => (']', false),
            '(' if !is_text => (')', depth == 0 && self.syntax.has_bare_strings),
            _ => {
                self.reader.state = State::Bare {
                    text: String::new(),
                    depth: 0,
                };
                return Match::Yes(());
            }
        };
        if depth == MAX_DEPTH {
            return Match::No;
        }
        self.input.take(1);
        self.json.push(if is_object { '{' } else { '[' });
        self.reader.frames.push(Frame {
            bracket,
            key: is_object.then(String::new),
            index: 0,
        });
        self.reader.state = if is_object { State::Key } else { State::Value };
        Match::Yes(())
    }

    fn read_quoted(&mut self) -> Match<()> {
        let State::Quoted(mut string) = std::mem::take(&mut self.reader.state) else {
            return Match::No;
        };
        let mut json = String::new();
        let closed = self.read_until_quote(&mut string, &mut json);
        string.held.as_mut().unwrap_or(self.json).push_str(&json);
        if closed != Match::Yes(()) {
            self.reader.state = State::Quoted(string);
            return closed;
        }
        self.reader.state = State::AfterValue;
        let Some(held) = string.held else {
            self.json.push('"');
            return closed;
        };
        let json = format!("\"{held}\"");
        // Half a surrogate pair does not decode, and then the string is passed on as it is.
        let text: String = serde_json::from_str(&json).unwrap_or_default();
        if string.is_key {
            self.finish_key(text, &json);
        } else {
            let schema = self.value_schema();
            let fits = |json: &String| schema.types().allows(Types::of_json(json));
            let converted = parse(&text, &schema).filter(fits);
            self.json.push_str(&converted.unwrap_or(json));
        }
        closed
    }

    fn read_until_quote(&mut self, string: &mut QuotedString, json: &mut String) -> Match<()> {
        let is_raw = self.syntax.raw_quote == Some(&string.quote);
        while let Some(next) = self.input.peek() {
            let rest = self.input.rest();
            if next == '\\' && !is_raw {
                let len = matched!(read_escape(rest, json));
                self.input.take(len);
                continue;
            }
            match match_literal(rest, &string.quote) {
                Match::Partial => return Match::Partial,
                Match::No => {}
                Match::Yes(len) => match self.match_string_end(string, &rest[len..]) {
                    Match::No => {
                        let is_apostrophe = next == '\'' && string.last.is_alphabetic();
                        string.is_within_quotes ^= string.is_within_quotes || !is_apostrophe;
                    }
                    found => return found.map(|()| self.input.position += len),
                },
            }
            string.last = next;
            push_escaped(json, self.input.take_character());
        }
        Match::Partial
    }

    /// Whether a quote ends its string. Some models do not escape the quotes within one.
    fn match_string_end(&self, string: &QuotedString, after: &str) -> Match<()> {
        if string.is_key || string.quote.len() > 1 {
            return Match::Yes(());
        }
        if string.is_within_quotes {
            return Match::No;
        }
        self.match_value_end(after, true)
    }

    /// Whether what follows shows that a value has ended.
    fn match_value_end(&self, text: &str, may_lack_comma: bool) -> Match<()> {
        let Some(frame) = self.reader.frames.last() else {
            return match text {
                "" if self.input.is_last => Match::Yes(()),
                "" => Match::Partial,
                _ => Match::No,
            };
        };
        let text = match match_space(text) {
            Match::Yes(len) => &text[len..],
            Match::Partial => return Match::Partial,
            // So much whitespace is layout.
            Match::No => return Match::Yes(()),
        };
        if text.starts_with(frame.bracket) {
            return Match::Yes(());
        }
        let Some(after_comma) = text.strip_prefix(',') else {
            let member = || match may_lack_comma {
                true => self.match_member(text, false),
                false => Match::No,
            };
            return self.match_end_tag(text).or_else(member);
        };
        if frame.key.is_none() {
            return Match::Yes(());
        }
        match match_space(after_comma) {
            Match::Yes(len) if !after_comma[len..].starts_with(frame.bracket) => {
                self.match_member(&after_comma[len..], true)
            }
            Match::Partial => Match::Partial,
            _ => Match::Yes(()),
        }
    }

    fn match_end_tag(&self, text: &str) -> Match<()> {
        let tag = self.syntax.end_tag;
        tag.map_or(Match::No, |tag| match_literal(text, tag).map(drop))
    }

    /// Whether an object's next member starts here. Without a comma, its key must be declared.
    fn match_member(&self, text: &str, follows_comma: bool) -> Match<()> {
        if self
            .reader
            .frames
            .last()
            .is_none_or(|frame| frame.key.is_none())
        {
            return Match::No;
        }
        let quote = match self.match_quote(text) {
            Match::Yes(_) if follows_comma => return Match::Yes(()),
            Match::Yes(quote) => quote,
            Match::Partial => return Match::Partial,
            Match::No => "",
        };
        let text = &text[quote.len()..];
        let len = matched!(match_bare_key(text));
        let rest = &text[len..];
        let rest = &rest[matched!(match_literal(rest, quote))..];
        matched!(match_literal(rest, ":").or_else(|| match_literal(rest, "=")));
        let schema = self.schema_at(self.reader.frames.len() - 1);
        if follows_comma || schema.has_property(text[..len].trim_end()) {
            Match::Yes(())
        } else {
            Match::No
        }
    }

    /// Reads a number, a constant, or a string without quotes.
    fn read_bare(&mut self) -> Match<()> {
        let State::Bare {
            mut text,
            mut depth,
        } = std::mem::take(&mut self.reader.state)
        else {
            return Match::No;
        };
        let ended = loop {
            let Some(next) = self.input.peek() else {
                break Match::Partial;
            };
            if depth == 0 {
                let is_scalar = text.len() < 32 && scalar(&text).is_some();
                match self.match_value_end(self.input.rest(), is_scalar) {
                    Match::No => {}
                    found => break found,
                }
            }
            match next {
                '(' | '[' | '{' | ')' | ']' | '}' | '"' | '<' | '\n'
                    if !self.syntax.has_bare_strings =>
                {
                    return Match::No;
                }
                '(' | '[' | '{' => depth += 1,
                ')' | ']' | '}' => depth = depth.saturating_sub(1),
                _ => {}
            }
            text.push_str(self.input.take_character());
        };
        if ended != Match::Yes(()) {
            self.reader.state = State::Bare { text, depth };
            return ended;
        }
        let types = self.value_schema().types();
        let is_string = |json| {
            json != "null" && types.declares(Types::STRING) && !types.allows(Types::of_json(json))
        };
        match scalar(&text) {
            Some(json) if !is_string(json) => self.json.push_str(json),
            _ if types.declares(Types::STRING) && !text.is_empty() => {
                self.json.push_str(&quoted(&text))
            }
            _ if self.syntax.has_bare_strings => self.json.push_str(&quoted(&text)),
            _ => return Match::No,
        }
        self.reader.state = State::AfterValue;
        ended
    }
}

fn match_bare_key(text: &str) -> Match<usize> {
    let belongs = |next| is_word_character(next) || "-.$@/ ".contains(next);
    match match_run(text, belongs) {
        Match::Yes(0) => Match::No,
        found => found,
    }
}

/// Writes the escape at the start of `text` as JSON's, and gives its length. A backslash that
/// escapes nothing is text.
fn read_escape(text: &str, json: &mut String) -> Match<usize> {
    let Some(kind) = text[1..].chars().next() else {
        return Match::Partial;
    };
    let num_digits = match kind {
        '"' | '\\' | '/' | 'b' | 'f' | 'n' | 'r' | 't' => {
            json.push_str(&text[..2]);
            return Match::Yes(2);
        }
        '\'' => {
            json.push('\'');
            return Match::Yes(2);
        }
        'u' => 4,
        'x' => 2,
        _ => 0,
    };
    if num_digits > 0 {
        let digits = text[2..].bytes().take(num_digits);
        let len = 2 + digits.take_while(u8::is_ascii_hexdigit).count();
        if len == 2 + num_digits {
            json.push_str(&format!("\\u{:0>4}", &text[2..len]));
            return Match::Yes(len);
        }
        if len == text.len() {
            return Match::Partial;
        }
    }
    json.push_str("\\\\");
    Match::Yes(1)
}
