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

struct Window {
    bytes: Range<usize>,
    tokens: Vec<Token>,
}

#[derive(Clone, Copy)]
struct Token {
    id: u32,
    /// In the whole text.
    start: usize,
    end: usize,
    /// Which piece of the pre-tokenizer it is in.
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
    let mut reader = Reader {
        tokenizer,
        text,
        budget,
        cpu: CpuMeter::start(budget),
    };
    if text.len() <= WINDOW_BYTES || budget.is_unlimited() && max_tokens.is_none() {
        return reader.whole();
    }
    reader.in_windows(max_tokens.unwrap_or(usize::MAX))
}

struct Reader<'a> {
    tokenizer: &'a Tokenizer,
    text: &'a str,
    budget: &'a Budget,
    cpu: CpuMeter<'a>,
}

impl Reader<'_> {
    fn whole(&mut self) -> Result<Vec<u32>> {
        let _memory = self.budget.lease(self.text.len() * MEMORY_PER_BYTE)?;
        let encoding = self
            .tokenizer
            .encode_fast(self.text, false)
            .map_err(cannot_encode)?;
        self.cpu.check()?;
        Ok(encoding.get_ids().into())
    }

    fn in_windows(&mut self, max_tokens: usize) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        let mut memory = self.budget.empty_lease();
        let mut window = self.window(0, WINDOW_BYTES)?;
        // The window's tokens before this byte belong to the window before it.
        let mut seam = 0;
        loop {
            let first = window.tokens.partition_point(|token| token.start < seam);
            let unsettled = &window.tokens[first..];
            memory.resize(2 * size_of::<u32>() * ids.len() + size_of_val(&*window.tokens))?;
            if window.bytes.end == self.text.len() {
                ids.extend(unsettled.iter().map(|token| token.id));
                return Ok(ids);
            }
            if ids.len() + unsettled.len() > max_tokens {
                bail!(
                    "too-many-tokens",
                    "the text has more than {max_tokens} tokens"
                );
            }
            let next = self.window(self.overlap_start(&window), WINDOW_BYTES)?;
            if let Some(index) = self
                .find_seam(&window, &next)
                .filter(|&index| index >= first)
            {
                ids.extend(window.tokens[first..index].iter().map(|token| token.id));
                seam = window.tokens[index].start;
                window = next;
            } else {
                // One word or one run of spaces fills the overlap.
                window = self.window(window.bytes.start, 2 * window.bytes.len())?;
            }
        }
    }

    fn window(&mut self, start: usize, len: usize) -> Result<Window> {
        let bytes = start..self.char_start(start + len);
        let _memory = self.budget.lease(bytes.len() * MEMORY_PER_BYTE)?;
        let encoding = self
            .tokenizer
            .encode(&self.text[bytes.clone()], false)
            .map_err(cannot_encode)?;
        self.cpu.check()?;
        let mut tokens = Vec::with_capacity(encoding.len());
        for ((&id, offsets), &word) in encoding
            .get_ids()
            .iter()
            .zip(encoding.get_offsets())
            .zip(encoding.get_word_ids())
        {
            tokens.push(Token {
                id,
                start: start + offsets.0,
                end: start + offsets.1,
                word,
            });
        }
        Ok(Window { bytes, tokens })
    }

    fn char_start(&self, byte: usize) -> usize {
        (0..=byte.min(self.text.len()))
            .rfind(|&byte| self.text.is_char_boundary(byte))
            .unwrap_or(0)
    }

    /// At a word or at least a token, so that the next window splits a long number or repetition as
    /// this one does.
    fn overlap_start(&self, window: &Window) -> usize {
        let latest = window.bytes.end - OVERLAP_BYTES;
        let nearby = latest - OVERLAP_BYTES..=latest;
        let mut pairs = window
            .tokens
            .windows(2)
            .rev()
            .filter(|pair| nearby.contains(&pair[1].start));
        let chosen = pairs
            .clone()
            .find(|pair| pair[0].word != pair[1].word)
            .or_else(|| pairs.next());
        self.char_start(chosen.map_or(latest, |pair| pair[1].start))
    }

    /// The index in `left` of a token from which `right` can take over.
    fn find_seam(&self, left: &Window, right: &Window) -> Option<usize> {
        // How a run of spaces is split depends on what follows it, however far away that is.
        let last_text = self.text[..left.bytes.end].trim_end().len();
        let safe = right.bytes.start + MARGIN_BYTES..last_text.min(left.bytes.end - MARGIN_BYTES);
        let in_overlap = |window: &Window| {
            let first = window
                .tokens
                .partition_point(|token| token.start < safe.start);
            first
                ..window
                    .tokens
                    .partition_point(|token| token.start < safe.end)
                    .max(first)
        };
        let left_range = in_overlap(left);
        let right_range = in_overlap(right);
        let left_tokens = &left.tokens[left_range.clone()];
        let right_tokens = &right.tokens[right_range];
        // BPE's tokens are right exactly if each two neighbours are, so it can also be joined
        // within a word.
        let is_one_word =
            |tokens: &[Token]| tokens.iter().all(|token| token.word == tokens[0].word);
        let joins_within_words = matches!(self.tokenizer.get_model(), ModelWrapper::BPE(_))
            && is_one_word(left_tokens)
            && is_one_word(right_tokens);
        let is_seam = |pair: &[Token]| {
            // The bytes of one character share their offsets.
            let is_distinct = pair[0].start < pair[1].start && pair[0].end <= pair[1].start;
            is_distinct && (joins_within_words || pair[0].word != pair[1].word)
        };
        let agree = |a: &Token, b: &Token| (a.id, a.start, a.end) == (b.id, b.start, b.end);
        let position = left_tokens.windows(2).position(|ours| {
            is_seam(ours)
                && right_tokens.windows(2).any(|theirs| {
                    agree(&ours[0], &theirs[0]) && agree(&ours[1], &theirs[1]) && is_seam(theirs)
                })
        })?;
        Some(left_range.start + position + 1)
    }
}
