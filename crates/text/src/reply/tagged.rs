//! Turns arguments that each have their own tags into a JSON object, while they are generated.
//!
//! Values are not escaped, so a tag only ends one if what follows goes on with the call.

use super::input::{Input, Progress, push_escaped, quoted};
use super::literal;
use super::markers::match_any;
use crate::format::pattern::{
    Captures, Match, Pattern, Piece, match_literal, match_optional, match_pieces, match_space,
    matched, trim, trim_start,
};
use crate::format::{CallFormat, TaggedArguments};
use crate::schema_types::{Subschema, Types};

const CDATA_START: &str = "<![CDATA[";
const CDATA_END: &str = "]]>";
/// From this length on, a value can no longer turn out to be a constant.
const MIN_STREAMED_BYTES: usize = 8;
const MAX_DEPTH: usize = 64;

/// A format's tags, in the form that the reader needs.
pub struct Tags {
    arguments: TaggedArguments,
    /// What ends a call and its section. A model may leave out any part.
    closers: Pattern,
    /// The index in `closers` of the last tag.
    last_closer: Option<usize>,
    /// The start of another call up to its first tag, and then each later tag before its name.
    next_calls: Vec<Pattern>,
    /// Whether a value's end tag may be missing.
    allows_slips: bool,
}

#[derive(Clone, Default)]
pub struct TaggedReader {
    keys: Vec<String>,
    value: Option<OpenValue>,
}

#[derive(Clone)]
struct OpenValue {
    end_tag: String,
    types: Types,
    /// `None` once it is streamed as a string.
    held: Option<String>,
    /// Whether the format's whitespace came before it, and so should come after it.
    is_padded: bool,
}

/// What a closing tag must be followed by, to count as one.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Evidence {
    /// Anything, once the last of them is there.
    AllTags,
    /// The reply's end, or another call.
    NoText,
}

impl Tags {
    pub fn new(format: &CallFormat, arguments: &TaggedArguments, allows_slips: bool) -> Self {
        let closers = Pattern::join(&[&format.call_end, &format.section_end]);
        let call_start = trim_start(&format.call_start);
        let first_tag = call_start.iter().position(Piece::is_tag);
        let (first, rest) =
            call_start.split_at(first_tag.map_or(call_start.len(), |index| index + 1));
        let mut next_calls = vec![Pattern::from(first)];
        if allows_slips && !first.contains(&Piece::Name) {
            let fixed = rest.iter().take_while(|piece| !piece.is_placeholder());
            let tags = fixed.filter(|piece| piece.is_tag());
            next_calls.extend(tags.map(|tag| Pattern(vec![tag.clone()])));
        }
        Self {
            arguments: arguments.clone(),
            last_closer: closers.iter().rposition(Piece::is_tag),
            closers: Pattern::join(&[&closers, &format.turn_end]),
            next_calls,
            allows_slips,
        }
    }

    /// Whether the arguments, or the end of a call without any, start here.
    pub fn match_start(&self, text: &str, is_last: bool) -> Match<()> {
        let parameter = self.match_parameter(text).settled(is_last).map(drop);
        parameter.or_else(|| self.match_call_end(text, is_last, Evidence::AllTags))
    }

    /// Also gives the types that the parameter declares.
    fn match_parameter<'a>(&self, text: &'a str) -> Match<(Captures<'a>, Types)> {
        let TaggedArguments {
            string_start,
            other_start,
            ..
        } = &self.arguments;
        let space = matched!(match_space(text));
        let declaring = |start: &Pattern, types| {
            match_pieces(trim(start), &text[space..]).map(|captures| {
                let len = space + captures.len;
                (Captures { len, ..captures }, types)
            })
        };
        if string_start == other_start {
            return declaring(string_start, Types::ANY);
        }
        declaring(string_start, Types::STRING)
            .or_else(|| declaring(other_start, Types::ANY.without(Types::STRING)))
    }

    fn match_call_end(&self, mut text: &str, is_last: bool, evidence: Evidence) -> Match<()> {
        let mut next = 0;
        // Tags that a parameter has too do not show that the call is over.
        let mut has_closed = false;
        loop {
            if has_closed {
                let next_call = match match_space(text) {
                    Match::Yes(len) => {
                        match_any(&self.next_calls, &Input::new(&text[len..], false)).map(drop)
                    }
                    other => other.map(drop),
                };
                match next_call {
                    Match::Partial if is_last => return Match::Yes(()),
                    Match::No => {}
                    found => return found,
                }
            }
            let (index, len) = match match_optional(&self.closers[next..], text) {
                Match::Partial if is_last && has_closed => return Match::Yes(()),
                found => matched!(found),
            };
            let piece = &self.closers[next + index];
            has_closed |= piece.is_tag() && !self.arguments.string_start.contains(piece);
            if evidence == Evidence::AllTags && Some(next + index) == self.last_closer {
                return Match::Yes(());
            }
            next += index + 1;
            text = &text[len..];
        }
    }
}

impl TaggedReader {
    /// Appends to `json` as much as is certain. It leaves the call's closing tags unread.
    pub fn read(
        &mut self,
        input: &mut Input,
        tags: &Tags,
        schema: &Subschema,
        json: &mut String,
    ) -> Progress {
        loop {
            let step = match self.value.take() {
                Some(value) => self.read_value(value, input, tags, schema, json),
                None => self.start_value(input, tags, schema, json),
            };
            match step {
                Match::Yes(()) => {}
                Match::Partial => return Progress::Pending,
                // A value only ends before another parameter or the call's end.
                Match::No => {
                    json.push_str(if self.keys.is_empty() { "{}" } else { "}" });
                    return Progress::Done;
                }
            }
        }
    }

    fn start_value(
        &mut self,
        input: &mut Input,
        tags: &Tags,
        schema: &Subschema,
        json: &mut String,
    ) -> Match<()> {
        let rest = input.rest();
        let (parameter, declared) = matched!(tags.match_parameter(rest).settled(input.is_last));
        let optional = |len: usize, text: &str| match match_literal(&rest[len..], text) {
            Match::No => Match::Yes(0),
            found => found,
        };
        let padding = matched!(optional(parameter.len, tags.arguments.padding().0));
        let mut len = parameter.len + padding;
        let mut end_tag = tags.arguments.end_tag(parameter.key);
        let mut types = schema.property(parameter.key).types();
        if tags.arguments.has_cdata && matched!(optional(len, CDATA_START)) > 0 {
            len += CDATA_START.len();
            end_tag.insert_str(0, CDATA_END);
        }
        // The schema has the last word, but a declared type settles what it leaves open.
        if declared == Types::STRING && types.allows(Types::STRING) {
            types = Types::STRING;
        } else if !declared.allows(Types::STRING) && types != Types::STRING {
            types = types.without(Types::STRING);
        }
        input.take(len);
        json.push(if self.keys.is_empty() { '{' } else { ',' });
        json.push_str(&quoted(parameter.key));
        json.push(':');
        self.keys.push(parameter.key.into());
        self.value = Some(OpenValue {
            end_tag,
            types,
            held: Some(String::new()),
            is_padded: padding > 0,
        });
        Match::Yes(())
    }

    fn read_value(
        &mut self,
        mut value: OpenValue,
        input: &mut Input,
        tags: &Tags,
        schema: &Subschema,
        json: &mut String,
    ) -> Match<()> {
        loop {
            match self.match_value_end(&value, input, tags, schema) {
                Match::Yes(len) => {
                    input.take(len);
                    break;
                }
                Match::No if input.peek().is_some() => value.push(input.take_character(), json),
                _ => {
                    self.value = Some(value);
                    return Match::Partial;
                }
            }
        }
        let key = self.keys.last().map_or("", String::as_str);
        match value.held {
            Some(text) => json.push_str(&typed(&text, value.types, &schema.property(key), tags)),
            None => json.push('"'),
        }
        Match::Yes(())
    }

    /// Gives the length of the end tag, with its padding.
    fn match_value_end(
        &self,
        value: &OpenValue,
        input: &Input,
        tags: &Tags,
        schema: &Subschema,
    ) -> Match<usize> {
        let rest = input.rest();
        let is_last = input.is_last;
        let goes_on = |text: &str, needs_declared_key: bool, evidence| {
            let parameter = match tags.match_parameter(text).settled(is_last) {
                Match::Yes((Captures { key, .. }, _)) => {
                    let is_new = !self.keys.iter().any(|known| known == key);
                    let fits = is_new && (!needs_declared_key || schema.has_property(key));
                    if fits { Match::Yes(()) } else { Match::No }
                }
                other => other.map(drop),
            };
            parameter.or_else(|| tags.match_call_end(text, is_last, evidence))
        };
        let end_tag = |padding: &str, evidence| {
            let mut len = matched!(match_literal(rest, padding));
            len += matched!(match_literal(&rest[len..], &value.end_tag));
            goes_on(&rest[len..], false, evidence).map(|()| len)
        };
        let padding = tags.arguments.padding().1;
        let unpadded_evidence = if value.is_padded {
            Evidence::NoText
        } else {
            Evidence::AllTags
        };
        let found = end_tag(padding, Evidence::AllTags)
            .or_else(|| end_tag("", unpadded_evidence))
            // Without its end tag, a value ends only at a line that leaves no doubt.
            .or_else(|| match rest.strip_prefix('\n') {
                Some(line) if tags.allows_slips && !line.starts_with(char::is_whitespace) => {
                    goes_on(line, true, Evidence::NoText).map(|()| 0)
                }
                _ => Match::No,
            });
        found.settled(is_last)
    }
}

impl OpenValue {
    fn push(&mut self, text: &str, json: &mut String) {
        let Some(held) = &mut self.held else {
            return push_escaped(json, text);
        };
        let was_short = held.len() < MIN_STREAMED_BYTES;
        held.push_str(text);
        if was_short && held.len() >= MIN_STREAMED_BYTES && is_string(held, self.types) {
            json.push('"');
            push_escaped(json, held);
            self.held = None;
        }
    }
}

/// Whether a value that starts with this text is a string. Where the schema allows several types,
/// text is taken as a string, unless it is null or starts as an allowed array or object does.
fn is_string(text: &str, types: Types) -> bool {
    let other = match text.trim() {
        "null" | "None" => Types::NULL,
        text if text.starts_with('[') => Types::ARRAY,
        text if text.starts_with('{') => Types::OBJECT,
        _ => return types.declares(Types::STRING),
    };
    types.declares(Types::STRING) && !types.allows(other)
}

/// The JSON for a whole value.
fn typed(text: &str, types: Types, schema: &Subschema, tags: &Tags) -> String {
    if is_string(text, types) {
        return quoted(text);
    }
    let mut input = Input::new(text, true);
    let nested = read_nested(&mut input, types, schema, tags, 0);
    let nested = nested.filter(|_| input.rest().trim().is_empty());
    let parsed = nested.or_else(|| literal::parse(text, schema));
    parsed.unwrap_or_else(|| quoted(text))
}

/// Reads an array or object that is written as parameters within a parameter, as MiniMax-M3 does.
fn read_nested(
    input: &mut Input,
    types: Types,
    schema: &Subschema,
    tags: &Tags,
    depth: usize,
) -> Option<String> {
    let mut is_array = types.declares(Types::ARRAY);
    let mut members = Vec::new();
    while let Match::Yes((parameter, _)) = tags.match_parameter(input.rest())
        && depth < MAX_DEPTH
    {
        input.take(parameter.len);
        is_array |= members.is_empty() && parameter.key == "item" && !types.declares(Types::OBJECT);
        let child = match is_array {
            true => schema.item(members.len()),
            false => schema.property(parameter.key),
        };
        let end_tag = tags.arguments.end_tag(parameter.key);
        let value = match tags.match_parameter(input.rest()) {
            Match::Yes(_) => read_nested(input, child.types(), &child, tags, depth + 1)?,
            _ => {
                let text = input.take(input.rest().find(&end_tag)?);
                typed(text, child.types(), &child, tags)
            }
        };
        input.take_whitespace();
        if !input.rest().starts_with(&end_tag) {
            return None;
        }
        input.take(end_tag.len());
        members.push(match is_array {
            true => value,
            false => format!("{}:{value}", quoted(parameter.key)),
        });
    }
    if is_array {
        Some(format!("[{}]", members.join(",")))
    } else if !members.is_empty() || types.declares(Types::OBJECT) {
        Some(format!("{{{}}}", members.join(",")))
    } else {
        None
    }
}
