//! Finds where the next part of a reply starts: reasoning, content or a tool call.

use std::sync::Arc;

use super::call::{Call, CallSyntax, Place};
use super::input::Input;
use crate::Tools;
use crate::format::pattern::{Match, Pattern, Piece, match_pieces, match_space, trim};
use crate::format::{ReplyFormat, Section};

/// What all sequences of a request share.
pub struct Markers {
    pub format: Arc<ReplyFormat>,
    pub tools: Option<Tools>,
    pub calls: Vec<CallSyntax>,
    /// Whether a byte can begin a call or end a section, from within text.
    is_first_byte: [bool; 256],
}

pub enum Found {
    /// With the length of all before its arguments.
    Call(Box<Call>, usize),
    /// The end of the current section, and all that may follow it.
    End(Pattern),
}

impl Markers {
    pub fn new(format: Arc<ReplyFormat>, tools: Option<Tools>) -> Self {
        let calls: Vec<CallSyntax> = tools.iter().flat_map(Tools::syntaxes).collect();
        let openers = calls.iter().flat_map(|syntax| &syntax.openers);
        let openers = openers.filter(|opener| opener.place == Place::Anywhere);
        let sections = format.reasoning.iter().chain(&format.content);
        let ends = sections.flat_map(|section| &section.ends);
        let first_texts = ends
            .filter_map(|end| end.first()?.text())
            .chain(openers.filter_map(|opener| opener.first_text()));
        let mut is_first_byte = [false; 256];
        for byte in first_texts.filter_map(|text| text.bytes().next()) {
            is_first_byte[usize::from(byte)] = true;
        }
        Self {
            format,
            tools,
            calls,
            is_first_byte,
        }
    }

    /// Matches a call that may start at one of these places.
    pub fn match_call(&self, input: &Input, places: &[Place]) -> Match<(Call, usize)> {
        let Some(tools) = &self.tools else {
            return Match::No;
        };
        for (index, syntax) in self.calls.iter().enumerate() {
            for opener in &syntax.openers {
                if !places.contains(&opener.place) {
                    continue;
                }
                match syntax
                    .match_call(index, opener, input, tools)
                    .settled(input.is_last)
                {
                    Match::No => {}
                    found => return found,
                }
            }
        }
        Match::No
    }

    /// Whether the reply ends here within the start of a call.
    pub fn ends_within_call(&self, input: &Input) -> bool {
        let Some(tools) = self.tools.as_ref().filter(|_| input.is_last) else {
            return false;
        };
        self.calls.iter().enumerate().any(|(index, syntax)| {
            let opener = &syntax.openers[0];
            opener.has_begun(input.rest())
                && matches!(
                    syntax.match_call(index, opener, input, tools),
                    Match::Partial
                )
        })
    }

    fn reasoning_ends(&self) -> &[Pattern] {
        let reasoning = self.format.reasoning.as_ref();
        reasoning.map_or(&[], |section| &section.ends)
    }

    /// Whether a text has the end of reasoning, and the start of a call after that.
    pub fn has_call_after_reasoning(&self, text: &str) -> bool {
        let end = self.reasoning_ends().first();
        let Some((_, text)) = end.and_then(|end| text.split_once(&end.to_string())) else {
            return false;
        };
        text.char_indices().any(|(start, _)| {
            let found = self.match_call(&Input::new(&text[start..], true), &[Place::Anywhere]);
            matches!(found, Match::Yes(_))
        })
    }

    /// Whether the rest of the reply so far is the end of reasoning, or the start of that.
    pub fn may_be_only_reasoning_end(&self, input: &Input) -> bool {
        match match_any(self.reasoning_ends(), input) {
            Match::Yes((_, len)) => match_space(&input.rest()[len..]) == Match::Partial,
            Match::Partial => true,
            Match::No => false,
        }
    }

    /// The first offset from `from` on at which a marker may start.
    pub fn next_candidate(&self, text: &str, from: usize) -> Option<usize> {
        let bytes = text.as_bytes();
        (from..bytes.len()).find(|&offset| self.is_first_byte[usize::from(bytes[offset])])
    }

    /// Matches what interrupts the text of a section, or plain text if there is none.
    pub fn match_within(
        &self,
        section: Option<&Section>,
        input: &Input,
        finds_calls: bool,
    ) -> Match<Found> {
        let places: &[Place] = if finds_calls { &[Place::Anywhere] } else { &[] };
        let end = || {
            let Some(section) = section else {
                return Match::No;
            };
            let end = match_any(&section.ends, input);
            end.map(|(end, _)| Found::End(Pattern::join(&[end, &section.trailer])))
        };
        end().or_else(|| {
            let call = self.match_call(input, places);
            call.map(|(call, len)| Found::Call(Box::new(call), len))
        })
    }
}

/// The first of the patterns that matches, and the length of its match.
pub fn match_any<'a>(patterns: &'a [Pattern], input: &Input) -> Match<(&'a Pattern, usize)> {
    patterns.iter().fold(Match::No, |found, pattern| {
        found.or_else(|| {
            let captures = match_pieces(trim(pattern), input.rest()).settled(input.is_last);
            captures.map(|captures| (pattern, captures.len))
        })
    })
}

/// Whether the reply ends within one of these headers, after its first tag.
pub fn ends_within(patterns: &[Pattern], input: &Input) -> bool {
    let text = input.rest();
    patterns.iter().map(|pattern| trim(pattern)).any(|pieces| {
        let tag = pieces.first().filter(|piece| piece.is_tag());
        input.is_last
            && tag
                .and_then(Piece::text)
                .is_some_and(|tag| text.starts_with(tag))
            && matches!(match_pieces(pieces, text), Match::Partial)
    })
}
