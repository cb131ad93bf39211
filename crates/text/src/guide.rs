//! A sequence's token bitmask: the grammar applies once reasoning has ended, and a reasoning budget
//! forces that end.

use std::sync::{Arc, mpsc};
use std::task::Poll;
use std::time::Duration;

use ops::Result;

use crate::grammar::{Mask, Matcher};
use crate::{Grammar, MaskUpdate, Thinking, Tokenizer};

/// Each sequence starts from a clone of its request's guide.
#[derive(Clone)]
pub struct Guide {
    grammar: Option<Arc<Grammar>>,
    /// Created when the grammar gets the sequence's first token.
    matcher: Option<Arc<Matcher>>,
    phase: GuidePhase,
    /// The reasoning tokens that are left.
    reasoning_budget: usize,
    /// The end of the text so far, in which to find a tag.
    tail: Vec<u8>,
    /// A stack of the tokens that must come next.
    forced: Vec<u32>,
    mask: Mask,
    tokens: Arc<ControlTokens>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum GuidePhase {
    /// The model may begin either its reasoning or its answer.
    Undecided,
    Reasoning,
    /// Forcing the fixed tokens that begin an answer.
    AnswerPrefix,
    Answer,
}

/// Why a guide cannot follow a draft token.
#[derive(Debug, PartialEq, Eq)]
pub enum NoBranch {
    /// The token is not allowed, or ends the grammar.
    Stopped,
    TimedOut,
}

struct ControlTokens {
    vocab_size: usize,
    start_tag: String,
    end_tag: String,
    reasoning_start: Vec<u32>,
    reasoning_end: Vec<u32>,
    answer_prefix: Vec<u32>,
    /// Under a grammar, reasoning must end with its end tag, and be followed by an answer.
    not_in_reasoning: Vec<u32>,
}

impl ControlTokens {
    /// Whether the model's vocabulary has all the tokens that reasoning needs.
    fn allow_reasoning(&self) -> bool {
        let mut all = self
            .reasoning_start
            .iter()
            .chain(&self.reasoning_end)
            .chain(&self.answer_prefix);
        !self.reasoning_start.is_empty()
            && !self.reasoning_end.is_empty()
            && all.all(|&token| (token as usize) < self.vocab_size)
    }

    fn mask_words(&self) -> usize {
        self.vocab_size.div_ceil(32)
    }
}

impl Guide {
    pub fn new(
        grammar: Option<Arc<Grammar>>,
        thinking: Option<&Thinking>,
        (tokenizer, vocab_size, eos_token_ids): (&Tokenizer, usize, &[u32]),
    ) -> Result<Self> {
        let start_tag = thinking.map(Thinking::start_tag).unwrap_or_default();
        let end_tag = thinking.map(Thinking::end_tag).unwrap_or_default();
        let answer_prefix = thinking.map(|thinking| thinking.format.answer_prefix());
        let answer_prefix = answer_prefix.unwrap_or_default();
        // A grammar with tool calls includes the prefix.
        let needs_prefix = grammar.as_ref().is_some_and(|grammar| !grammar.has_calls);
        let mut after_reasoning = thinking.map(Thinking::trailer).unwrap_or_default();
        if needs_prefix {
            after_reasoning += &answer_prefix;
        }
        let reasoning_end = tokenizer.encode_within(&end_tag)?;
        let markers = thinking.map(|thinking| thinking.format.markers());
        let mut not_in_reasoning = tokenizer.special_ids_within(&markers.unwrap_or_default());
        not_in_reasoning.retain(|token| !reasoning_end.contains(token));
        not_in_reasoning.extend(eos_token_ids);
        not_in_reasoning.retain(|&token| (token as usize) < vocab_size);
        let tokens = ControlTokens {
            vocab_size,
            reasoning_start: tokenizer.encode_within(&start_tag)?,
            reasoning_end,
            answer_prefix: tokenizer.encode_within(&after_reasoning)?,
            start_tag,
            end_tag,
            not_in_reasoning,
        };
        let can_reason = tokens.allow_reasoning();
        let is_open = thinking.is_some_and(|thinking| thinking.is_open);
        // An answer with a header may begin as reasoning does, so under a grammar the model must
        // reason first.
        let must_reason = can_reason && !is_open && !answer_prefix.is_empty() && grammar.is_some();
        // Any other token could begin an answer, and so escape the grammar.
        let starts_with_tag = tokens
            .reasoning_start
            .first()
            .is_some_and(|&first| tokens.reasoning_start.len() == 1 || tokenizer.is_special(first));
        let phase = if !can_reason {
            GuidePhase::Answer
        } else if is_open || must_reason {
            GuidePhase::Reasoning
        } else if grammar.is_some() && !starts_with_tag {
            GuidePhase::Answer
        } else {
            GuidePhase::Undecided
        };
        let mut guide = Self {
            grammar,
            matcher: None,
            phase,
            reasoning_budget: thinking
                .and_then(|thinking| thinking.budget)
                .unwrap_or(usize::MAX),
            tail: Vec::new(),
            forced: if must_reason {
                as_stack(&tokens.reasoning_start)
            } else {
                Vec::new()
            },
            mask: Vec::new(),
            tokens: Arc::new(tokens),
        };
        guide.update_mask();
        Ok(guide)
    }

    /// A bit for each token. It is empty if any token is allowed.
    pub fn mask(&self) -> &[u32] {
        &self.mask
    }

    /// Takes the mask from an [`MaskUpdate`].
    pub fn set_mask(&mut self, mask: Mask) {
        self.mask = mask;
        self.mask.resize(self.tokens.mask_words(), 0);
    }

    /// Accepts a token that does not end the sequence. It never blocks: if the grammar must compute
    /// the next mask, it returns `Pending`, and another thread runs `callback` later.
    pub fn accept(
        &mut self,
        token: u32,
        bytes: &[u8],
        callback: impl FnOnce(MaskUpdate) + Send + 'static,
    ) -> Poll<()> {
        let Some(grammar) = self.advance(token, bytes) else {
            return Poll::Ready(());
        };
        let matcher = self
            .matcher
            .get_or_insert_with(|| Arc::new(grammar.matcher()));
        matcher.consume(token, Box::new(callback));
        Poll::Pending
    }

    /// For speculative decoding: the guide as it would be after a draft token, with its mask.
    pub fn branch(
        &self,
        token: u32,
        bytes: &[u8],
        timeout: Duration,
    ) -> std::result::Result<Self, NoBranch> {
        let word = self.mask.get(token as usize / 32);
        if word.is_some_and(|bits| bits >> (token % 32) & 1 == 0) {
            return Err(NoBranch::Stopped);
        }
        let mut next = self.clone();
        let Some(grammar) = next.advance(token, bytes) else {
            return Ok(next);
        };
        let (sender, reply) = mpsc::channel();
        let matcher = grammar.matcher();
        let callback = Box::new(move |update| drop(sender.send(update)));
        matcher.branch(self.matcher.as_deref(), token, callback);
        let update = reply
            .recv_timeout(timeout)
            .map_err(|_| NoBranch::TimedOut)?;
        next.set_mask(update.ok().flatten().ok_or(NoBranch::Stopped)?);
        next.matcher = Some(Arc::new(matcher));
        Ok(next)
    }

    /// Gives the grammar if that must take the token, and compute the next mask.
    fn advance(&mut self, token: u32, bytes: &[u8]) -> Option<Arc<Grammar>> {
        let start_tag = self.tokens.start_tag.trim_start().as_bytes();
        let was_forced = self.forced.pop().is_some();
        if self.phase != GuidePhase::Answer {
            self.tail.extend(bytes);
        }
        match (self.phase, &self.grammar) {
            (GuidePhase::Reasoning, _) => self.accept_reasoning(was_forced),
            (GuidePhase::AnswerPrefix, _) if self.forced.is_empty() => {
                self.phase = GuidePhase::Answer
            }
            (GuidePhase::AnswerPrefix, _) => {}
            (GuidePhase::Undecided, _) if self.tail.trim_ascii_start().starts_with(start_tag) => {
                self.phase = GuidePhase::Reasoning
            }
            (GuidePhase::Undecided, Some(_)) if token == self.tokens.reasoning_start[0] => {
                self.forced = as_stack(&self.tokens.reasoning_start[1..]);
                self.phase = GuidePhase::Reasoning;
            }
            (GuidePhase::Undecided, None)
                if start_tag.starts_with(self.tail.trim_ascii_start()) => {}
            (_, None) => self.phase = GuidePhase::Answer,
            (_, Some(grammar)) => {
                self.phase = GuidePhase::Answer;
                return Some(grammar.clone());
            }
        }
        self.update_mask();
        None
    }

    fn accept_reasoning(&mut self, was_forced: bool) {
        let end_tag = self.tokens.end_tag.as_bytes();
        if self.tail.windows(end_tag.len()).any(|text| text == end_tag) {
            self.forced = as_stack(&self.tokens.answer_prefix);
            self.phase = if self.forced.is_empty() {
                GuidePhase::Answer
            } else {
                GuidePhase::AnswerPrefix
            };
            return;
        }
        self.tail
            .drain(..self.tail.len().saturating_sub(end_tag.len()));
        if !was_forced {
            self.reasoning_budget = self.reasoning_budget.saturating_sub(1);
        }
    }

    /// Computes the mask until the grammar gets its first token. Later masks come from the worker.
    fn update_mask(&mut self) {
        let Self {
            mask,
            tokens,
            forced,
            ..
        } = self;
        if self.phase == GuidePhase::Answer {
            forced.clear();
        } else if self.phase == GuidePhase::Reasoning
            && self.reasoning_budget == 0
            && forced.is_empty()
        {
            *forced = as_stack(&tokens.reasoning_end);
        }
        mask.clear();
        if let Some(&token) = forced.last() {
            mask.resize(tokens.mask_words(), 0);
            allow(mask, token);
            return;
        }
        let Some(grammar) = &self.grammar else {
            return;
        };
        if self.phase == GuidePhase::Reasoning {
            mask.resize(tokens.mask_words(), !0);
            for &token in &tokens.not_in_reasoning {
                forbid(mask, token);
            }
        } else {
            mask.extend(&grammar.first_mask);
            mask.resize(tokens.mask_words(), 0);
            if self.phase == GuidePhase::Undecided {
                allow(mask, tokens.reasoning_start[0]);
            }
        }
    }
}

fn as_stack(tokens: &[u32]) -> Vec<u32> {
    tokens.iter().rev().copied().collect()
}

fn allow(mask: &mut [u32], token: u32) {
    mask[token as usize / 32] |= 1 << (token % 32);
}

fn forbid(mask: &mut [u32], token: u32) {
    mask[token as usize / 32] &= !(1 << (token % 32));
}
