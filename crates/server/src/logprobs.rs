//! Logprobs in the three shapes that the protocol has.

use engine::{Logprob, Logprobs, Tokenizer};
use serde_json::{Map, Value, json};

/// How tokens are written.
#[derive(Clone, Copy)]
pub struct Names<'a> {
    pub tokenizer: Option<&'a Tokenizer>,
    pub as_ids: bool,
}

/// JSON has no infinity.
fn value(entry: &Logprob) -> f32 {
    entry.logprob.max(-9999.0)
}

/// The chosen token, then those of the `count` likeliest that are not it.
fn entries(logprobs: &Logprobs, count: usize) -> impl Iterator<Item = &Logprob> {
    let others = logprobs.top.iter().take(count).filter(|entry| entry.token != logprobs.chosen.token);
    [&logprobs.chosen].into_iter().chain(others)
}

impl Names<'_> {
    fn of(self, token: u32) -> String {
        self.tokenizer
            .filter(|_| !self.as_ids)
            .map_or_else(|| format!("token_id:{token}"), |tokenizer| tokenizer.text(token))
    }

    /// For completions. `offset` counts the characters of the tokens so far.
    pub fn columns<'a>(
        self,
        tokens: impl Iterator<Item = (u32, Option<&'a Logprobs>)>,
        count: usize,
        offset: &mut usize,
    ) -> Value {
        let (mut offsets, mut values, mut names, mut tops) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for (token, logprobs) in tokens {
            offsets.push(*offset);
            *offset += Self { as_ids: false, ..self }.of(token).chars().count();
            names.push(self.of(token));
            values.push(logprobs.map(|logprobs| value(&logprobs.chosen)));
            tops.push(logprobs.map(|logprobs| {
                let mut top = Map::new();
                for entry in entries(logprobs, count) {
                    // Parts of characters share a name, and the likeliest keeps it.
                    let kept = top.entry(self.of(entry.token)).or_insert(Value::Null);
                    *kept = kept.as_f64().unwrap_or(f64::MIN).max(value(entry).into()).into();
                }
                top
            }));
        }
        json!({"text_offset": offsets, "token_logprobs": values, "tokens": names, "top_logprobs": tops})
    }

    /// For chat completions.
    pub fn content(self, tokens: &[Logprobs]) -> Value {
        let describe = |entry: &Logprob| {
            let bytes = self.tokenizer.map(|tokenizer| tokenizer.bytes(entry.token));
            json!({"token": self.of(entry.token), "logprob": value(entry), "bytes": bytes})
        };
        let content = tokens.iter().map(|logprobs| {
            let mut entry = describe(&logprobs.chosen);
            entry["top_logprobs"] = logprobs.top.iter().map(describe).collect();
            entry
        });
        json!({"content": content.collect::<Value>()})
    }

    /// For `prompt_logprobs`, whose first token has none.
    pub fn ranked(self, tokens: &[Logprobs], count: usize) -> Value {
        let describe = |entry: &Logprob| {
            let text = self.tokenizer.map(|tokenizer| tokenizer.text(entry.token));
            (entry.token.to_string(), json!({"logprob": value(entry), "rank": entry.rank, "decoded_token": text}))
        };
        let rest = tokens.iter().map(|logprobs| entries(logprobs, count).map(describe).collect());
        [Value::Null].into_iter().chain(rest).collect()
    }
}
