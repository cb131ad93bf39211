//! Writes fixed text as Lark. A special token is referred to by id, since no text
//! produces it.

use super::{SpecialIds, literal};
use crate::format::pattern::{Pattern, Piece};

pub const ANY_TEXT: &str = r"/(?s:.*)/";

pub struct Markup<'a> {
    /// The special tokens that the text may have.
    specials: Vec<(&'a str, u32)>,
    eos_token_ids: &'a [u32],
}

/// Text that is cut at its first special token.
struct Split<'a> {
    before: &'a str,
    id: u32,
    after: &'a str,
}

impl<'a> Markup<'a> {
    /// For any text. A stop token is written like any other.
    pub fn new(special_ids: &'a SpecialIds) -> Self {
        let specials = special_ids.iter().map(|(text, &id)| (text.as_str(), id));
        Self {
            specials: specials.filter(|(text, _)| !text.is_empty()).collect(),
            eos_token_ids: &[],
        }
    }

    /// For the text of a format with these markers, which ends at a stop token.
    pub fn for_format(mut self, markers: &str, eos_token_ids: &'a [u32]) -> Self {
        self.specials.retain(|(text, _)| markers.contains(text));
        Self {
            eos_token_ids,
            ..self
        }
    }

    fn split<'t>(&self, text: &'t str) -> Option<Split<'t>> {
        let splits = self.specials.iter().filter_map(|&(special, id)| {
            let (before, after) = text.split_once(special)?;
            Some(Split { before, id, after })
        });
        splits.min_by_key(|split| (split.before.len(), split.after.len()))
    }

    /// Cuts a text before its first special token.
    pub fn split_plain<'t>(&self, text: &'t str) -> (&'t str, &'t str) {
        text.split_at(
            self.split(text)
                .map_or(text.len(), |split| split.before.len()),
        )
    }

    /// A rule's body for exactly this text.
    pub fn fixed(&self, text: &str) -> String {
        let mut items = vec![literal("")];
        self.push_text(text, &mut items);
        items.join(" ")
    }

    /// The first count of pieces, from `len` on, that does not end within a special token.
    pub fn whole_tokens_len(&self, pieces: &[Piece], len: usize) -> usize {
        let text = Pattern::from(pieces).to_string();
        let cuts_token = |len: &usize| {
            let offset = Pattern::from(&pieces[..*len]).to_string().len();
            self.specials.iter().any(|(special, _)| {
                let mut starts = text.match_indices(special).map(|(start, _)| start);
                starts.any(|start| start < offset && offset < start + special.len())
            })
        };
        (len..pieces.len())
            .find(|len| !cuts_token(len))
            .unwrap_or(pieces.len())
    }

    /// The pieces up to any stop token, with `name` for the tool's or the parameter's name.
    pub fn lark(&self, pieces: &[Piece], name: &str) -> String {
        let mut items = Vec::new();
        for run in pieces.chunk_by(|one, next| !one.is_placeholder() && !next.is_placeholder()) {
            match run {
                [Piece::Name | Piece::Key] => items.push(literal(name)),
                [Piece::Index] => items.push("/[0-9]{1,3}/".into()),
                [Piece::Id | Piece::Any] => items.push("/[0-9A-Za-z_]{1,24}/".into()),
                _ if self.push_text(&Pattern::from(run).to_string(), &mut items) => {}
                _ => break,
            }
        }
        items.join(" ")
    }

    /// Returns false if it has come to a stop token.
    fn push_text(&self, mut text: &str, items: &mut Vec<String>) -> bool {
        loop {
            let split = self.split(text);
            let plain = split.as_ref().map_or(text, |split| split.before);
            // The lexer is greedy and never goes back, so a longer literal could hide another.
            items.extend(
                plain
                    .chars()
                    .map(|character| literal(&character.to_string())),
            );
            let Some(split) = split else {
                return true;
            };
            if self.eos_token_ids.contains(&split.id) {
                return false;
            }
            items.push(format!("<[{}]>", split.id));
            text = split.after;
        }
    }

    /// Defines `rule` as any text up to and with the first `marker`.
    pub fn text_through(&self, rule: &str, marker: &str) -> String {
        let Some(split) = self.split(marker) else {
            return format!("{rule}[lazy]: {ANY_TEXT} {}", literal(marker));
        };
        let mut items = vec![format!("{rule}: {ANY_TEXT} <[{}]>", split.id)];
        self.push_text(split.after, &mut items);
        items.join(" ")
    }

    /// Defines `rule` as text that matches `body` and lacks `end`, then `padding` and `end`.
    pub fn closed_text(&self, rule: &str, body: &str, padding: &str, end: &str) -> String {
        let terminal = rule.to_uppercase();
        // One lexeme takes the text and the plain start of its end, which it could otherwise eat.
        let (plain, rest) = self.split_plain(end);
        let mut items = vec![terminal.clone()];
        self.push_text(rest, &mut items);
        let closing = literal_or_nothing(&format!("{padding}{plain}"));
        format!(
            "{rule}: {}\n{terminal}: (({body}) & {}) {closing}\n",
            items.join(" "),
            lacking(end),
        )
    }
}

/// A terminal's body for any text that does not contain `excluded`.
pub fn lacking(excluded: &str) -> String {
    format!("~({ANY_TEXT} {} {ANY_TEXT})", literal(excluded))
}

/// For the end of a terminal.
pub fn literal_or_nothing(text: &str) -> String {
    if text.is_empty() {
        String::new()
    } else {
        literal(text)
    }
}
