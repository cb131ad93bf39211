//! The JSON object around a call's name and arguments, with its keys in any order.

use serde_json::Value;

use super::input::{Input, Progress, quoted};
use super::literal::{LiteralReader, Syntax};
use crate::format::Wrapper;
use crate::format::pattern::{Match, match_literal, match_run, match_space, matched};
use crate::schema_types::Subschema;

/// What is before the name is read again as it grows, so its size is bounded.
const MAX_HEAD_BYTES: usize = 32 << 10;
/// Keys that a call's object may have beside its name and arguments.
const OTHER_KEYS: [&str; 4] = ["id", "type", "tool_call_id", "index"];
/// What models call the arguments, whatever their format does.
const ARGUMENTS_KEYS: [&str; 3] = ["arguments", "parameters", "args"];

pub struct Head {
    pub name: String,
    pub len: usize,
    /// The arguments, unless they follow as an object.
    pub arguments: Option<String>,
}

/// Reads from the object's brace up to its arguments, or else to the end of its members.
///
/// Without a marker before it, the object may be an answer, so any other key ends the attempt.
pub fn match_head(text: &str, wrapper: &Wrapper, is_marked: bool) -> Match<Head> {
    if text.len() > MAX_HEAD_BYTES {
        let end = (0..=MAX_HEAD_BYTES).rfind(|&end| text.is_char_boundary(end));
        return match_head(&text[..end.unwrap_or(0)], wrapper, is_marked).settled(true);
    }
    let mut input = Input::new(text, false);
    matched!(take(&mut input, "{"));
    // Qwen2.5's first template showed its example with doubled braces.
    if is_marked && input.peek() == Some('{') {
        input.take(1);
    }
    let mut name = None;
    let mut arguments = None;
    // They are the arguments, if no key holds those.
    let mut unknown_members = Vec::new();
    loop {
        let key = matched!(take_key(&mut input));
        let is_name = key == wrapper.name_key || key == "name";
        let is_arguments = key == wrapper.arguments_key || ARGUMENTS_KEYS.contains(&key);
        let is_unknown = !is_name && !is_arguments && !OTHER_KEYS.contains(&key);
        if is_unknown && !is_marked {
            return Match::No;
        }
        if is_arguments
            && input.peek() == Some('{')
            && let Some(name) = name
        {
            return Match::Yes(Head {
                name,
                len: input.position,
                arguments: None,
            });
        }
        let value = matched!(take_value(&mut input));
        let text = serde_json::from_str::<String>(&value).ok();
        if is_name {
            name = text.filter(|name| !name.is_empty());
        } else if is_arguments {
            arguments = Some(text.unwrap_or(value));
        } else if is_unknown {
            unknown_members.push(format!("{}: {value}", quoted(key)));
        }
        let len = input.position;
        let has_more = match take(&mut input, ",") {
            Match::Partial => return Match::Partial,
            found => found == Match::Yes(()),
        };
        if has_more && (name.is_none() || arguments.is_none()) {
            continue;
        }
        let arguments = arguments.filter(|text| !["", "null"].contains(&text.trim()));
        let flattened = || format!("{{{}}}", unknown_members.join(", "));
        return name.map_or(Match::No, |name| {
            Match::Yes(Head {
                name,
                len,
                arguments: Some(arguments.unwrap_or_else(flattened)),
            })
        });
    }
}

/// The length of a member that follows the arguments, such as `, "id": "x"`.
pub fn match_further_member(text: &str) -> Match<usize> {
    let mut input = Input::new(text, false);
    matched!(take(&mut input, ","));
    matched!(take_key(&mut input));
    let value = take_value(&mut input);
    if input.position > MAX_HEAD_BYTES {
        return Match::No;
    }
    value.map(|_| input.position)
}

fn take_space(input: &mut Input) -> Match<()> {
    match_space(input.rest()).map(|len| input.position += len)
}

fn take(input: &mut Input, literal: &str) -> Match<()> {
    matched!(take_space(input));
    match_literal(input.rest(), literal).map(|len| input.position += len)
}

/// Takes `"key":` and the whitespace around it.
fn take_key<'a>(input: &mut Input<'a>) -> Match<&'a str> {
    matched!(take_space(input));
    let quote = if input.peek() == Some('\'') {
        "'"
    } else {
        "\""
    };
    matched!(take(input, quote));
    let len = matched!(match_run(input.rest(), |next| !quote.contains(next)));
    let key = input.take(len);
    matched!(take(input, quote));
    matched!(take(input, ":"));
    take_space(input).map(|()| key)
}

/// Takes one value, and gives it as JSON.
fn take_value(input: &mut Input) -> Match<String> {
    let rest = input.rest();
    if let Some(quote @ ('"' | '\'')) = input.peek() {
        return take_string(input, quote);
    }
    if !rest.starts_with(['{', '[']) {
        let belongs = |next: char| next.is_ascii_alphanumeric() || "+-.".contains(next);
        let len = matched!(match_run(rest, belongs));
        return Match::Yes(input.take(len).into());
    }
    let mut json = String::new();
    let schema = Subschema::new(&Value::Null);
    match LiteralReader::default().read(input, &schema, Syntax::default(), &mut json) {
        Progress::Done => Match::Yes(json),
        Progress::Pending => Match::Partial,
        Progress::Broken => Match::No,
    }
}

fn take_string(input: &mut Input, quote: char) -> Match<String> {
    let rest = input.rest();
    let mut is_escaped = false;
    for (index, next) in rest.char_indices().skip(1) {
        if next == quote && !is_escaped {
            input.take(index + 1);
            return Match::Yes(format!("\"{}\"", &rest[1..index]));
        }
        is_escaped = next == '\\' && !is_escaped;
    }
    input.take(rest.len());
    Match::Partial
}
