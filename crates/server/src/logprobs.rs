//! Logprobs in the three shapes that the protocol has.

use engine::{Logprob, Logprobs, Tokenizer};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::json::LazyList;

/// How tokens are written.
#[derive(Clone, Copy)]
pub struct Names<'a> {
    pub tokenizer: Option<&'a Tokenizer>,
    pub as_ids: bool,
}

#[derive(Serialize)]
struct Columns<V, N, T> {
    text_offset: Vec<usize>,
    token_logprobs: V,
    tokens: N,
    top_logprobs: T,
}

#[derive(Serialize)]
struct Content<C> {
    content: C,
}

/// JSON has no infinity.
fn value(entry: &Logprob) -> f64 {
    entry.logprob.max(-9999.0).into()
}

/// Moves an offset past the characters that begin in `bytes`, and returns where it was.
fn advance(offset: &mut usize, bytes: &[u8]) -> usize {
    std::mem::replace(
        offset,
        *offset + bytes.iter().filter(|&byte| byte & 0xc0 != 0x80).count(),
    )
}

/// The chosen token, then those of the `count` likeliest that are not it.
fn entries(logprobs: &Logprobs, count: usize) -> impl Iterator<Item = &Logprob> {
    let others = logprobs
        .top
        .iter()
        .take(count)
        .filter(|entry| entry.token != logprobs.chosen.token);
    [&logprobs.chosen].into_iter().chain(others)
}

impl Names<'_> {
    fn of(self, token: u32) -> String {
        self.tokenizer.filter(|_| !self.as_ids).map_or_else(
            || format!("token_id:{token}"),
            |tokenizer| tokenizer.text(token),
        )
    }

    /// Where each token of a prompt begins in its text, which may lack the special ones. Leaves
    /// `offset` at its end.
    pub fn offsets_in(self, text: &str, tokens: &[u32], offset: &mut usize) -> Vec<usize> {
        let mut rest = text.as_bytes();
        let mut at = 0;
        let offsets = tokens.iter().map(|&token| {
            let bytes = self
                .tokenizer
                .map(|tokenizer| tokenizer.bytes(token))
                .unwrap_or_default();
            let found = [&bytes[..], bytes.strip_prefix(b" ").unwrap_or(&bytes)]
                .into_iter()
                .find(|bytes| rest.starts_with(bytes))
                .unwrap_or_default();
            rest = &rest[found.len()..];
            advance(&mut at, found)
        });
        *offset = text.chars().count();
        offsets.collect()
    }

    pub fn offsets_after(
        self,
        tokens: &[u32],
        shows_special_tokens: bool,
        offset: &mut usize,
    ) -> Vec<usize> {
        let shown = |token| {
            self.tokenizer
                .filter(|tokenizer| shows_special_tokens || !tokenizer.is_special(token))
                .map(|tokenizer| tokenizer.bytes(token))
        };
        tokens
            .iter()
            .map(|&token| advance(offset, &shown(token).unwrap_or_default()))
            .collect()
    }

    /// For completions.
    pub fn columns<'a>(
        self,
        tokens: impl Iterator<Item = (u32, Option<&'a Logprobs>)> + Clone,
        count: usize,
        offsets: Vec<usize>,
    ) -> impl Serialize {
        let top = move |logprobs: &Logprobs| {
            let mut top = Map::new();
            for entry in entries(logprobs, count) {
                // Parts of characters share a name, and the likeliest keeps it.
                let kept = top.entry(self.of(entry.token)).or_insert(Value::Null);
                *kept = kept.as_f64().unwrap_or(f64::MIN).max(value(entry)).into();
            }
            top
        };
        Columns {
            text_offset: offsets,
            token_logprobs: LazyList(
                tokens
                    .clone()
                    .map(|(_, logprobs)| logprobs.map(|own| value(&own.chosen))),
            ),
            tokens: LazyList(tokens.clone().map(move |(token, _)| self.of(token))),
            top_logprobs: LazyList(tokens.map(move |(_, logprobs)| logprobs.map(top))),
        }
    }

    /// For chat completions.
    pub fn content(self, tokens: &[Logprobs]) -> impl Serialize {
        let describe = move |entry: &Logprob| {
            let bytes = self.tokenizer.map(|tokenizer| tokenizer.bytes(entry.token));
            json!({"token": self.of(entry.token), "logprob": value(entry), "bytes": bytes})
        };
        let content = tokens.iter().map(move |logprobs| {
            let mut entry = describe(&logprobs.chosen);
            entry["top_logprobs"] = logprobs.top.iter().map(describe).collect();
            entry
        });
        Content {
            content: LazyList(content),
        }
    }

    /// For `prompt_logprobs`, whose first token has none.
    pub fn ranked(self, tokens: &[Logprobs], count: usize) -> impl Serialize {
        let describe = move |entry: &Logprob| {
            let text = self.tokenizer.map(|tokenizer| tokenizer.text(entry.token));
            (
                entry.token.to_string(),
                json!({"logprob": value(entry), "rank": entry.rank, "decoded_token": text}),
            )
        };
        let rest = tokens
            .iter()
            .map(move |logprobs| entries(logprobs, count).map(describe).collect());
        LazyList([Value::Null].into_iter().chain(rest))
    }
}
