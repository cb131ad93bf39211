//! Reads a call format from an example: one or two calls, each with two string arguments.
//!
//! What stands before both of two calls starts a call, and what stands after both ends one. The
//! rest belongs to the section or the separator. Two arguments are told apart in the same way.

use std::ops::Range;

use super::pattern::{Pattern, Piece, common_prefix_len, common_suffix_len, trim, trim_start};
use super::{Arguments, CallFormat, TaggedArguments};

/// Where one argument's key and value are.
struct Argument {
    key: usize,
    value: usize,
}

/// `turn_end` is what follows the content of a message without calls.
pub fn read(example: &[Piece], turn_end: &[Piece]) -> Option<CallFormat> {
    let turn_end = &turn_end[turn_end.len() - common_suffix_len(example, turn_end)..];
    let arguments = find_arguments(example)?;
    let (syntax, first) = read_arguments(example, arguments.get(..2)?)?;
    let second = match arguments.get(2..4) {
        Some(second) => Some(read_arguments(example, second)?.1),
        None => None,
    };
    let before = trim_start(&example[..first.start]);
    let last = second.as_ref().unwrap_or(&first);
    let after = &example[last.end..];
    let (after, turn_end) = after.split_at(after.len().saturating_sub(turn_end.len()));
    let mut format = CallFormat {
        section_start: Pattern::default(),
        call_start: before.into(),
        arguments: syntax,
        call_end: after.into(),
        separator: None,
        section_end: Pattern::default(),
        turn_end: turn_end.into(),
        follows_text: false,
    };
    if let Some(second) = second {
        let between = example.get(first.end..second.start)?;
        let call_start = trim_start(shared_start(before, between));
        let between = &between[..between.len() - call_start.len()];
        let (call_end, separator) = between.split_at(common_prefix_len(between, after));
        format.section_start = before[..before.len() - call_start.len()].into();
        format.call_start = call_start.into();
        format.call_end = call_end.into();
        format.separator = Some(separator.into());
        format.section_end = after[call_end.len()..].into();
    }
    Some(format)
}

fn find_arguments(example: &[Piece]) -> Option<Vec<Argument>> {
    let values = (0..example.len()).filter(|&index| example[index] == Piece::Value);
    let argument = |value| {
        let key = example[..value]
            .iter()
            .rposition(|piece| *piece == Piece::Key)?;
        Some(Argument { key, value })
    };
    values.map(argument).collect()
}

/// The syntax of one call's two arguments, and the pieces that they take.
fn read_arguments(example: &[Piece], pair: &[Argument]) -> Option<(Arguments, Range<usize>)> {
    let [first, second] = pair else {
        return None;
    };
    let is_quote = |piece: &Piece| piece.is("\"") || piece.is("'");
    let start = example[..first.key]
        .iter()
        .rposition(|piece| !piece.is_space() && !is_quote(piece))?;
    let (syntax, bracket) = match example[start].text() {
        Some("(") => (Arguments::Python, ")"),
        Some("{") => match trim(&example[first.key + 1..first.value]).last()? {
            quote if is_quote(quote) => (Arguments::Json, "}"),
            quote => (Arguments::Quoted(quote.text()?.into()), "}"),
        },
        _ => return read_tagged(example, first, second),
    };
    let len = example[second.value..]
        .iter()
        .position(|piece| piece.is(bracket))?;
    Some((syntax, start..second.value + len + 1))
}

fn read_tagged(
    example: &[Piece],
    first: &Argument,
    second: &Argument,
) -> Option<(Arguments, Range<usize>)> {
    let between = example.get(first.value + 1..second.key)?;
    let before_key = shared_start(&example[..first.key], between);
    let between = &between[..between.len() - before_key.len()];
    let after = &example[second.value + 1..];
    let (end, separator) = between.split_at(common_prefix_len(between, after));
    if trim(before_key).is_empty() || trim(end).is_empty() {
        return None;
    }
    let start = first.key - before_key.len();
    let string_start = Pattern::from(&example[start..first.value]);
    let tagged = TaggedArguments {
        other_start: string_start.clone(),
        string_start,
        end: end.into(),
        separator: separator.into(),
        has_cdata: false,
    };
    let range = start..second.value + 1 + end.len();
    Some((Arguments::Tagged(Box::new(tagged)), range))
}

/// What both end with, but for the end of an earlier tag, which may be alike too.
fn shared_start<'a>(one: &[Piece], other: &'a [Piece]) -> &'a [Piece] {
    let shared = &other[other.len() - common_suffix_len(one, other)..];
    let closing = shared.iter().take_while(|piece| piece.is(">"));
    &shared[closing.count()..]
}
