//! Tokenizes a long text in overlapping windows, and gives the tokens that the whole text would.
//!
//! The library takes hundreds of bytes for each byte of text, and cannot be interrupted. A window's
//! tokens can be wrong only near its edges, so two windows are joined at a seam: a place in their
//! overlap where they agree.

use std::fmt::Display;
use std::ops::Range;

use budget::{Budget, CpuMeter};
use ops::{Error, Result, bail, error};
use tokenizers::{ModelWrapper, Tokenizer};

const WINDOW_BYTES: usize = 4 << 10;
const OVERLAP_BYTES: usize = 512;
/// No seam is closer to a window's edge.
const MARGIN_BYTES: usize = 128;
/// The library's peak, for text in which every byte is a word of its own.
const MEMORY_PER_BYTE: usize = 512;

struct TextWindow {
    bytes: Range<usize>,
    tokens: Vec<SpannedToken>,
}

#[derive(Clone, Copy)]
struct SpannedToken {
    id: u32,
    /// In the whole text.
    start: usize,
    end: usize,
    /// The index of its pre-tokenizer split.
    word: Option<u32>,
}

pub fn cannot_encode(cause: impl Display) -> Error {
    error!("bad-text", "the tokenizer cannot encode this text: {cause}")
}

/// Adds no special tokens.
pub fn tokenize(
    tokenizer: &Tokenizer,
    text: &str,
    max_tokens: Option<usize>,
    budget: &Budget,
) -> Result<Vec<u32>> {
    let mut encoder = WindowedEncoder::new(tokenizer, text, budget);
    if text.len() <= WINDOW_BYTES || budget.is_unlimited() && max_tokens.is_none() {
        return encoder.whole();
    }
    let max_tokens = max_tokens.unwrap_or(usize::MAX);
    let (ids, is_whole) = encoder.in_windows(max_tokens, |token| token.id)?;
    if !is_whole {
        bail!(
            "too-many-tokens",
            "the text has more than {max_tokens} tokens"
        );
    }
    Ok(ids)
}

/// The start of a text, cut between tokens, that has at most `max_tokens`.
pub fn truncate<'a>(
    tokenizer: &Tokenizer,
    mut text: &'a str,
    max_tokens: usize,
    budget: &Budget,
) -> Result<&'a str> {
    // A shorter text may tokenize differently, so it is counted again.
    while !text.is_empty() {
        let mut encoder = WindowedEncoder::new(tokenizer, text, budget);
        let past_the_edge = max_tokens.saturating_add(MARGIN_BYTES);
        let (spans, _) = encoder.in_windows(past_the_edge, |token| token.start..token.end)?;
        let Some(first_cut) = spans.get(max_tokens) else {
            break;
        };
        let kept_end = spans[..max_tokens].last().map_or(0, |span| span.end);
        text = &text[..encoder.char_start(kept_end.min(first_cut.start).min(text.len() - 1))];
    }
    Ok(text)
}

struct WindowedEncoder<'a> {
    tokenizer: &'a Tokenizer,
    text: &'a str,
    budget: &'a Budget,
    cpu: CpuMeter<'a>,
}

impl<'a> WindowedEncoder<'a> {
    fn new(tokenizer: &'a Tokenizer, text: &'a str, budget: &'a Budget) -> Self {
        Self {
            tokenizer,
            text,
            budget,
            cpu: CpuMeter::start(budget),
        }
    }

    fn whole(&mut self) -> Result<Vec<u32>> {
        let _memory = self.budget.lease(self.text.len() * MEMORY_PER_BYTE)?;
        let encoding = self
            .tokenizer
            .encode_fast(self.text, false)
            .map_err(cannot_encode)?;
        self.cpu.check()?;
        Ok(encoding.get_ids().into())
    }

    /// What `keep` takes of each token, and whether those are all of the text's. It stops in the
    /// window that passes `max_tokens`, whose last tokens may be wrong.
    fn in_windows<T>(
        &mut self,
        max_tokens: usize,
        keep: fn(&SpannedToken) -> T,
    ) -> Result<(Vec<T>, bool)> {
        let mut kept = Vec::new();
        let mut memory = self.budget.empty_lease();
        let mut window = self.window(0, WINDOW_BYTES)?;
        // The window's tokens before this byte belong to the window before it.
        let mut seam = 0;
        loop {
            let first = window.tokens.partition_point(|token| token.start < seam);
            let unsettled = &window.tokens[first..];
            memory.resize(2 * size_of::<T>() * kept.len() + size_of_val(&*window.tokens))?;
            let is_whole = window.bytes.end == self.text.len();
            if is_whole || kept.len() + unsettled.len() > max_tokens {
                kept.extend(unsettled.iter().map(keep));
                return Ok((kept, is_whole));
            }
            let next = self.window(self.overlap_start(&window), WINDOW_BYTES)?;
            if let Some(index) = self
                .find_seam(&window, &next)
                .filter(|&index| index >= first)
            {
                kept.extend(window.tokens[first..index].iter().map(keep));
                seam = window.tokens[index].start;
                window = next;
            } else {
                // One word or one run of spaces fills the overlap.
                window = self.window(window.bytes.start, 2 * window.bytes.len())?;
            }
        }
    }

    fn window(&mut self, start: usize, len: usize) -> Result<TextWindow> {
        let bytes = start..self.char_start(start + len);
        let _memory = self.budget.lease(bytes.len() * MEMORY_PER_BYTE)?;
        let encoding = self
            .tokenizer
            .encode(&self.text[bytes.clone()], false)
            .map_err(cannot_encode)?;
        self.cpu.check()?;
        let mut tokens = Vec::with_capacity(encoding.len());
        for (index, &id) in encoding.get_ids().iter().enumerate() {
            let (token_start, token_end) = encoding.get_offsets()[index];
            tokens.push(SpannedToken {
                id,
                start: start + token_start,
                end: start + token_end,
                word: encoding.get_word_ids()[index],
            });
        }
        Ok(TextWindow { bytes, tokens })
    }

    fn char_start(&self, byte: usize) -> usize {
        (0..=byte.min(self.text.len()))
            .rfind(|&byte| self.text.is_char_boundary(byte))
            .unwrap_or(0)
    }

    /// Where the next window starts: at a word, or at least at a token, so that it splits a long
    /// number or a repetition as this window does.
    fn overlap_start(&self, window: &TextWindow) -> usize {
        let latest = window.bytes.end - OVERLAP_BYTES;
        let nearby = latest - OVERLAP_BYTES..=latest;
        let mut last_token_start = None;
        for pair in window.tokens.windows(2).rev() {
            if let [previous, token] = pair
                && nearby.contains(&token.start)
            {
                if previous.word != token.word {
                    return self.char_start(token.start);
                }
                last_token_start.get_or_insert(token.start);
            }
        }
        self.char_start(last_token_start.unwrap_or(latest))
    }

    /// The index in `left` of a token from which `right` can take over.
    fn find_seam(&self, left: &TextWindow, right: &TextWindow) -> Option<usize> {
        // How a run of spaces is split depends on what follows it, however far away that is.
        let last_text = self.text[..left.bytes.end].trim_end().len();
        let safe = right.bytes.start + MARGIN_BYTES..last_text.min(left.bytes.end - MARGIN_BYTES);
        let in_overlap = |window: &TextWindow| {
            let first = window
                .tokens
                .partition_point(|token| token.start < safe.start);
            let end = window
                .tokens
                .partition_point(|token| token.start < safe.end);
            first..end.max(first)
        };
        let left_range = in_overlap(left);
        let right_range = in_overlap(right);
        let left_tokens = &left.tokens[left_range.clone()];
        let right_tokens = &right.tokens[right_range];
        // A BPE tokenization is right if and only if every adjacent pair is, so it can be joined
        // inside a word too.
        let is_one_word =
            |tokens: &[SpannedToken]| tokens.iter().all(|token| token.word == tokens[0].word);
        let joins_within_words = matches!(self.tokenizer.get_model(), ModelWrapper::BPE(_))
            && is_one_word(left_tokens)
            && is_one_word(right_tokens);
        let is_seam = |pair: &[SpannedToken]| {
            // The bytes of one character share their offsets.
            let is_distinct = pair[0].start < pair[1].start && pair[0].end <= pair[1].start;
            is_distinct && (joins_within_words || pair[0].word != pair[1].word)
        };
        let agree =
            |a: &SpannedToken, b: &SpannedToken| (a.id, a.start, a.end) == (b.id, b.start, b.end);
        let position = left_tokens.windows(2).position(|left_pair| {
            is_seam(left_pair)
                && right_tokens.windows(2).any(|right_pair| {
                    agree(&left_pair[0], &right_pair[0])
                        && agree(&left_pair[1], &right_pair[1])
                        && is_seam(right_pair)
                })
        })?;
        Some(left_range.start + position + 1)
    }
}
