//! Patterns: the fixed text that a model writes around reasoning, content and tool calls.

use std::fmt;
use std::sync::LazyLock;

use regex::Regex;
use serde::{Deserialize, Serialize};

/// The most bytes that one placeholder or one run of whitespace matches. This bounds how far the
/// parser looks ahead.
pub const MAX_PIECE_BYTES: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Piece {
    /// A tag such as `<tool_call>` or `[ARGS]`, a word, or one other character.
    Text(String),
    /// The whitespace that the template writes. Any other matches too, and so does none.
    Space(String),
    /// `$name`: a tool's name.
    Name,
    /// `$key`: a parameter's name.
    Key,
    /// `$value`: a parameter's value, or all of a call's arguments. It only marks a place.
    Value,
    /// `$id`: a word that is not read, such as a call's id.
    Id,
    /// A call's number.
    Index,
    /// `$any`: whatever comes before the next text.
    Any,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pattern(pub Vec<Piece>);

/// Whether a text that is still growing starts with something.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Match<T> {
    Yes(T),
    No,
    /// More text will tell.
    Partial,
}

/// The value of a `Match::Yes`. Any other match is returned.
macro_rules! matched {
    ($match:expr) => {
        match $match {
            Match::Yes(value) => value,
            Match::No => return Match::No,
            Match::Partial => return Match::Partial,
        }
    };
}
pub(crate) use matched;

#[derive(Clone, Copy, Default)]
pub struct Captures<'a> {
    pub len: usize,
    pub name: &'a str,
    pub key: &'a str,
}

impl<T> Match<T> {
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Match<U> {
        Match::Yes(convert(matched!(self)))
    }

    /// Tries the other only once this has failed, so that more text cannot change which one wins.
    pub fn or_else(self, other: impl FnOnce() -> Self) -> Self {
        match self {
            Self::No => other(),
            _ => self,
        }
    }

    /// At the end of a reply, no more text will come.
    pub fn settled(self, is_last: bool) -> Self {
        match self {
            Self::Partial if is_last => Self::No,
            _ => self,
        }
    }
}

impl Piece {
    pub fn text(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            _ => None,
        }
    }

    pub fn is(&self, text: &str) -> bool {
        self.text() == Some(text)
    }

    pub fn is_space(&self) -> bool {
        matches!(self, Self::Space(_))
    }

    pub fn is_tag(&self) -> bool {
        self.text()
            .is_some_and(|text| text.len() > 1 && text.starts_with(['<', '[']))
    }

    pub fn is_word(&self) -> bool {
        self.text()
            .is_some_and(|text| text.starts_with(is_word_character))
    }

    pub fn is_placeholder(&self) -> bool {
        !matches!(self, Self::Text(_) | Self::Space(_))
    }

    /// `following` are the pieces after this one.
    fn match_len(&self, text: &str, following: &[Piece]) -> Match<usize> {
        let len = match self {
            Self::Text(literal) => return match_literal(text, literal),
            Self::Space(_) => return match_space(text),
            Self::Any => return match_until(text, following),
            Self::Value => return Match::No,
            Self::Key if text.starts_with('/') => return Match::No,
            Self::Key => match_until(text, following),
            Self::Name => match_run(text, |next| is_word_character(next) || ".-".contains(next)),
            Self::Id => match_run(text, |next| is_word_character(next) || next == '-'),
            Self::Index => match_run(text, |next| next.is_ascii_digit()),
        };
        match len {
            Match::Yes(0) => Match::No,
            len => len,
        }
    }
}

pub fn is_word_character(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

pub fn match_literal(text: &str, literal: &str) -> Match<usize> {
    if text.starts_with(literal) {
        Match::Yes(literal.len())
    } else if literal.starts_with(text) {
        Match::Partial
    } else {
        Match::No
    }
}

/// Matches once something follows the whitespace, of which there may be none.
pub fn match_space(text: &str) -> Match<usize> {
    match_run(text, char::is_whitespace)
}

pub fn match_run(text: &str, belongs: impl Fn(char) -> bool) -> Match<usize> {
    for (len, character) in text.char_indices() {
        if len > MAX_PIECE_BYTES {
            return Match::No;
        }
        if !belongs(character) {
            return Match::Yes(len);
        }
    }
    Match::Partial
}

/// Matches within one line, up to the first text of `following`.
fn match_until(text: &str, following: &[Piece]) -> Match<usize> {
    let Some(end) = following.iter().find_map(Piece::text) else {
        return Match::No;
    };
    for (len, character) in text.char_indices() {
        if len > MAX_PIECE_BYTES {
            return Match::No;
        }
        match match_literal(&text[len..], end) {
            Match::No if character == '\n' => return Match::No,
            Match::No => {}
            found => return found.map(|_| len),
        }
    }
    Match::Partial
}

/// Whether `text` starts with all of the pieces.
pub fn match_pieces<'a>(pieces: &[Piece], text: &'a str) -> Match<Captures<'a>> {
    let mut captures = Captures::default();
    for (index, piece) in pieces.iter().enumerate() {
        // Versions of a format differ in the whitespace after their tags.
        if index > 0 && pieces[index - 1].is_tag() && !piece.is_space() {
            captures.len += matched!(match_space(&text[captures.len..]));
        }
        let rest = &text[captures.len..];
        let len = matched!(piece.match_len(rest, &pieces[index + 1..]));
        match piece {
            Piece::Name => captures.name = &rest[..len],
            Piece::Key => captures.key = rest[..len].trim(),
            _ => {}
        }
        captures.len += len;
    }
    Match::Yes(captures)
}

/// Matches one of the pieces, of which a model may leave any out. Gives its index, and its length
/// with the whitespace before it.
///
/// A word or a placeholder could also be content, so it only matches if none is left out before it.
pub fn match_optional(pieces: &[Piece], text: &str) -> Match<(usize, usize)> {
    let candidates = pieces.iter().enumerate();
    let candidates = candidates.filter(|(_, piece)| !piece.is_space());
    for (num_left_out, (index, piece)) in candidates.enumerate() {
        if num_left_out > 0 && (piece.is_word() || piece.is_placeholder()) {
            continue;
        }
        let space = matched!(match_space(text));
        match piece.match_len(&text[space..], &pieces[index + 1..]) {
            Match::No => {}
            found => return found.map(|len| (index, space + len)),
        }
    }
    Match::No
}

pub fn trim(pieces: &[Piece]) -> &[Piece] {
    trim_end(trim_start(pieces))
}

pub fn trim_start(pieces: &[Piece]) -> &[Piece] {
    let len = pieces.iter().take_while(|piece| piece.is_space()).count();
    &pieces[len..]
}

pub fn trim_end(pieces: &[Piece]) -> &[Piece] {
    let spaces = pieces.iter().rev().take_while(|piece| piece.is_space());
    &pieces[..pieces.len() - spaces.count()]
}

pub fn common_prefix_len(one: &[Piece], other: &[Piece]) -> usize {
    one.iter().zip(other).take_while(|(a, b)| a == b).count()
}

pub fn common_suffix_len(one: &[Piece], other: &[Piece]) -> usize {
    let pairs = one.iter().rev().zip(other.iter().rev());
    pairs.take_while(|(a, b)| a == b).count()
}

impl Pattern {
    /// Cuts a text into pieces. `$name`, `$key`, `$value`, `$id` and `$any` are placeholders.
    pub fn new(text: &str) -> Self {
        static PIECE: LazyLock<Regex> = LazyLock::new(|| {
            let placeholder = r"\$(?:name|key|value|id|any)";
            let tag = r"<[^<>\s$]*>?|\[/?[A-Z][A-Z_ ]*\]";
            Regex::new(&format!(r"{placeholder}|{tag}|\s+|\w+|.")).expect("the pattern is fixed")
        });
        let piece = |found: regex::Match| match found.as_str() {
            "$name" => Piece::Name,
            "$key" => Piece::Key,
            "$value" => Piece::Value,
            "$id" => Piece::Id,
            "$any" => Piece::Any,
            text if text.trim().is_empty() => Piece::Space(text.into()),
            text if text.bytes().all(|byte| byte.is_ascii_digit()) => Piece::Index,
            text => Piece::Text(text.into()),
        };
        Self(PIECE.find_iter(text).map(piece).collect())
    }

    pub fn join(parts: &[&[Piece]]) -> Self {
        Self(parts.concat())
    }

    pub fn tags(&self) -> impl DoubleEndedIterator<Item = &str> {
        self.iter()
            .filter(|piece| piece.is_tag())
            .filter_map(Piece::text)
    }
}

impl From<&[Piece]> for Pattern {
    fn from(pieces: &[Piece]) -> Self {
        Self(pieces.into())
    }
}

impl std::ops::Deref for Pattern {
    type Target = [Piece];

    fn deref(&self) -> &[Piece] {
        &self.0
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.iter().try_for_each(|piece| {
            formatter.write_str(match piece {
                Piece::Text(text) | Piece::Space(text) => text,
                Piece::Name => "$name",
                Piece::Key => "$key",
                Piece::Value => "$value",
                Piece::Id => "$id",
                Piece::Index => "0",
                Piece::Any => "$any",
            })
        })
    }
}
