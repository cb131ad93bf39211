//! Which tokens a sequence may draw next: those of its grammar, once it has done its thinking.

use std::sync::Arc;
use std::task::Poll;

use ops::Result;

use crate::grammar::{Mask, Matcher};
use crate::{Advance, Grammar, Reasoning, Thinking, Tokenizer};

/// Each sequence starts from a clone of its request's guide.
#[derive(Clone)]
pub struct Guide {
    grammar: Option<Arc<Grammar>>,
    /// Made when the grammar gets the sequence's first token.
    matcher: Option<Arc<Matcher>>,
    phase: Phase,
    budget: usize,
    /// The end of the text so far.
    tail: Vec<u8>,
    /// Tokens that must come next, the last first.
    forced: Vec<u32>,
    mask: Mask,
    tokens: Arc<Tokens>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Undecided,
    Thinking,
    /// At the fixed tokens that begin an answer.
    Leading,
    Answering,
}

struct Tokens {
    vocabulary: usize,
    style: Reasoning,
    tags: [Vec<u32>; 2],
    lead: Vec<u32>,
    ends: Vec<u32>,
}

impl Guide {
    pub fn new(
        grammar: Option<Arc<Grammar>>,
        thinking: Option<Thinking>,
        (tokenizer, vocabulary, ends): (&Tokenizer, usize, &[u32]),
    ) -> Result<Self> {
        let style = thinking.map_or(Reasoning::Think, |thinking| thinking.style);
        let [open, close] = style.tags().map(|tag| tokenizer.encode_within(tag));
        // A grammar with calls has the lead within it.
        let needs_lead = grammar.as_ref().is_some_and(|grammar| !grammar.has_calls);
        let tags = [open?, close?];
        let lead = tokenizer.encode_within(if needs_lead { style.lead() } else { "" })?;
        let can_think = tags.iter().all(|tag| !tag.is_empty())
            && tags
                .iter()
                .flatten()
                .chain(&lead)
                .all(|&token| (token as usize) < vocabulary);
        // Harmony's answers begin as its reasoning does, so under a grammar it always reasons.
        let must_think = can_think && style == Reasoning::Harmony && grammar.is_some();
        let mut guide = Self {
            phase: match thinking.filter(|_| can_think) {
                None => Phase::Answering,
                Some(Thinking { is_open: true, .. }) => Phase::Thinking,
                Some(_) if must_think => Phase::Thinking,
                // The start of a longer tag may be meant as anything, and would let a model escape
                // its grammar.
                Some(_) if grammar.is_some() && tags[0].len() > 1 => Phase::Answering,
                Some(_) => Phase::Undecided,
            },
            budget: thinking
                .and_then(|thinking| thinking.budget)
                .unwrap_or(usize::MAX),
            tail: Vec::new(),
            forced: tags[0]
                .iter()
                .rev()
                .copied()
                .filter(|_| must_think)
                .collect(),
            mask: Vec::new(),
            tokens: Arc::new(Tokens {
                vocabulary,
                style,
                tags,
                lead,
                ends: ends.into(),
            }),
            grammar,
            matcher: None,
        };
        guide.update_mask();
        Ok(guide)
    }

    /// A bit for each token, or nothing where any will do.
    pub fn mask(&self) -> &[u32] {
        &self.mask
    }

    /// Takes the mask that an [`Advance`] brought.
    pub fn set_mask(&mut self, mask: Mask) {
        self.mask = mask;
        self.mask.resize(self.tokens.vocabulary.div_ceil(32), 0);
    }

    /// Takes a token that does not end the sequence. It never waits: where the grammar must work
    /// out what may follow, it returns `Pending`, and another thread calls `deliver` later.
    pub fn accept(
        &mut self,
        token: u32,
        bytes: &[u8],
        deliver: impl FnOnce(Advance) + Send + 'static,
    ) -> Poll<()> {
        let [open, close] = self.tokens.style.tags().map(str::as_bytes);
        let was_forced = self.forced.pop().is_some();
        if self.phase != Phase::Answering {
            self.tail.extend(bytes);
        }
        match (self.phase, &self.grammar) {
            (Phase::Thinking, _) if self.tail.windows(close.len()).any(|text| text == close) => {
                self.forced = self.tokens.lead.iter().rev().copied().collect();
                self.phase = if self.forced.is_empty() {
                    Phase::Answering
                } else {
                    Phase::Leading
                };
            }
            (Phase::Leading, _) if self.forced.is_empty() => self.phase = Phase::Answering,
            (Phase::Leading, _) => {}
            (Phase::Thinking, _) => {
                self.tail
                    .drain(..self.tail.len().saturating_sub(close.len()));
                self.budget = self.budget.saturating_sub(usize::from(!was_forced));
            }
            (Phase::Undecided, _) if self.tail.trim_ascii_start().starts_with(open) => {
                self.phase = Phase::Thinking
            }
            (Phase::Undecided, None) if open.starts_with(self.tail.trim_ascii_start()) => {}
            (_, None) => self.phase = Phase::Answering,
            (_, Some(grammar)) => {
                self.phase = Phase::Answering;
                self.matcher
                    .get_or_insert_with(|| Arc::new(grammar.matcher()))
                    .consume(token, Box::new(deliver));
                return Poll::Pending;
            }
        }
        self.update_mask();
        Poll::Ready(())
    }

    /// For as long as the grammar has had no token.
    fn update_mask(&mut self) {
        let Self {
            mask,
            tokens,
            forced,
            ..
        } = self;
        if self.phase == Phase::Answering {
            forced.clear();
        } else if self.phase == Phase::Thinking && self.budget == 0 && forced.is_empty() {
            forced.extend(tokens.tags[1].iter().rev());
        }
        let words = tokens.vocabulary.div_ceil(32);
        let flip = |mask: &mut Vec<u32>, token: u32, on: bool| {
            let word = &mut mask[token as usize / 32];
            *word = *word & !(1 << (token % 32)) | u32::from(on) << (token % 32);
        };
        mask.clear();
        match (forced.last(), &self.grammar, self.phase) {
            (Some(&token), ..) => {
                mask.resize(words, 0);
                flip(mask, token, true);
            }
            (None, None, _) => {}
            // It may not end before it has answered.
            (None, Some(_), Phase::Thinking) => {
                mask.resize(words, !0);
                tokens.ends.iter().for_each(|&end| flip(mask, end, false));
            }
            (None, Some(grammar), phase) => {
                mask.extend(&grammar.first_mask);
                mask.resize(words, 0);
                if phase == Phase::Undecided {
                    flip(mask, tokens.tags[0][0], true);
                }
            }
        }
    }
}
