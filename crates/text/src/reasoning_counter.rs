//! Counts a reply's reasoning tokens as vLLM does: those between the tags, and not the tags.

use std::sync::Arc;

use crate::Thinking;

/// A token counts if any of its bytes is reasoning, so a tag need not be a token of its own.
#[derive(Clone)]
pub struct ReasoningCounter {
    start_tag: Arc<str>,
    end_tag: Arc<str>,
    phase: Phase,
    /// The bytes that may be the beginning of a tag, and the number of each one's token.
    held_bytes: Vec<u8>,
    held_tokens: Vec<usize>,
    /// Tokens are numbered from 1.
    last_token: usize,
    last_counted: usize,
    count: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// The reply may begin with the start tag, even if the prompt has already opened the reasoning.
    Start {
        is_open: bool,
    },
    Reasoning,
    Answer,
}

impl ReasoningCounter {
    pub fn new(thinking: &Thinking) -> Self {
        Self::between(&thinking.start_tag(), &thinking.end_tag(), thinking.is_open)
    }

    fn between(start_tag: &str, end_tag: &str, is_open: bool) -> Self {
        Self {
            start_tag: start_tag.trim().into(),
            end_tag: end_tag.trim().into(),
            phase: Phase::Start { is_open },
            held_bytes: Vec::new(),
            held_tokens: Vec::new(),
            last_token: 0,
            last_counted: 0,
            count: 0,
        }
    }

    /// It never falls: what may be part of a tag is counted once it proves not to be.
    pub fn count(&self) -> usize {
        self.count
    }

    /// Takes the bytes of more tokens, and reads none once the reasoning has ended.
    pub fn push(&mut self, mut tokens: impl Iterator<Item = Vec<u8>>, is_last: bool) {
        while self.phase != Phase::Answer
            && let Some(bytes) = tokens.next()
        {
            self.last_token += 1;
            for byte in bytes {
                self.push_byte(byte);
            }
        }
        if is_last
            && matches!(
                self.phase,
                Phase::Reasoning | Phase::Start { is_open: true }
            )
        {
            while !self.held_bytes.is_empty() {
                self.count_first_held();
            }
        }
    }

    fn push_byte(&mut self, byte: u8) {
        if self.phase == Phase::Answer {
            return;
        }
        let is_leading_space = self.held_bytes.is_empty() && byte.is_ascii_whitespace();
        self.held_bytes.push(byte);
        self.held_tokens.push(self.last_token);
        if let Phase::Start { is_open } = self.phase {
            if is_leading_space && is_open {
                self.count_first_held();
            } else if is_leading_space {
                self.drop_held();
            } else if self.held_bytes == self.start_tag.as_bytes() {
                self.drop_held();
                self.phase = Phase::Reasoning;
            } else if !self.start_tag.as_bytes().starts_with(&self.held_bytes) {
                self.phase = if is_open {
                    Phase::Reasoning
                } else {
                    Phase::Answer
                };
            }
        }
        if self.phase == Phase::Reasoning {
            while !self.end_tag.as_bytes().starts_with(&self.held_bytes) {
                self.count_first_held();
            }
            if self.held_bytes == self.end_tag.as_bytes() {
                self.phase = Phase::Answer;
            }
        }
    }

    fn count_first_held(&mut self) {
        self.held_bytes.remove(0);
        let token = self.held_tokens.remove(0);
        self.count += usize::from(token != self.last_counted);
        self.last_counted = token;
    }

    fn drop_held(&mut self) {
        self.held_bytes.clear();
        self.held_tokens.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_count_if_any_of_their_bytes_is_between_the_tags() {
        // A bar separates tokens.
        for (reply, is_open, expected) in [
            ("<think>|\n|a|b|</think>|c|<think>|d", false, 3),
            ("\n|<th|ink>a|<|b</|think|>c", false, 3),
            ("<think>|</think>|a", false, 0),
            ("a|<think>|b|</think>", false, 0),
            ("\n|a|</think>|b", true, 2),
            ("</think>|b", true, 0),
            ("<think>|a|</think>", true, 1),
            ("<think>|a|</|th", false, 3),
            ("<th", false, 0),
        ] {
            let mut counter = ReasoningCounter::between("<think>", "</think>", is_open);
            counter.push(reply.split('|').map(Vec::from), true);
            assert_eq!(counter.count(), expected, "{reply:?}");
        }
    }
}
