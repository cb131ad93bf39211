//! Logprobs in their three formats: those of completions, chat completions and `prompt_logprobs`.

use std::iter::once;

use ops::{Logprob, Logprobs};
use serde::{Serialize, Serializer};
use serde_json::{Map, Value};
use text::Tokenizer;
use utoipa::ToSchema;

use super::json::LazyList;

/// JSON has no infinity.
const MIN_LOGPROB: f32 = -9999.0;

#[derive(Serialize, ToSchema)]
pub struct CompletionLogProbs<'a> {
    text_offset: Vec<usize>,
    #[schema(value_type = Vec<Option<f64>>)]
    token_logprobs: LazyList<'a, Option<f64>>,
    #[schema(value_type = Vec<String>)]
    tokens: LazyList<'a, String>,
    #[schema(value_type = Vec<Option<Object>>)]
    top_logprobs: LazyList<'a, Option<Map<String, Value>>>,
}

#[derive(Serialize, ToSchema)]
pub struct ChatCompletionLogProbs<'a> {
    #[schema(value_type = Vec<ChatCompletionLogProbsContent>)]
    content: LazyList<'a, ChatCompletionLogProbsContent>,
}

#[derive(Serialize, ToSchema)]
struct ChatCompletionLogProbsContent {
    #[serde(flatten)]
    sampled: ChatCompletionLogProb,
    top_logprobs: Vec<ChatCompletionLogProb>,
}

#[derive(Serialize, ToSchema)]
struct ChatCompletionLogProb {
    token: String,
    logprob: f64,
    #[schema(value_type = Option<Vec<u32>>)]
    bytes: Option<Vec<u8>>,
}

/// For each prompt token but the first, a map from token ids.
pub type PromptLogprobs<'a> = LazyList<'a, Option<OrderedMap<u32, RankedLogprob>>>;

#[derive(Serialize)]
pub struct RankedLogprob {
    logprob: f64,
    rank: u32,
    decoded_token: Option<String>,
}

/// A JSON object whose keys keep their order.
pub struct OrderedMap<K, V>(Vec<(K, V)>);

impl<K: Serialize, V: Serialize> Serialize for OrderedMap<K, V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

#[derive(Clone, Copy)]
pub struct LogprobFormatter<'a> {
    pub tokenizer: Option<&'a Tokenizer>,
    pub return_tokens_as_token_ids: bool,
}

fn finite(entry: &Logprob) -> f64 {
    entry.logprob.max(MIN_LOGPROB).into()
}

/// Counts the characters that begin in a token's bytes, which may hold parts of some.
fn count_char_starts(bytes: &[u8]) -> usize {
    bytes.iter().filter(|&byte| byte & 0xc0 != 0x80).count()
}

/// The sampled token, and then the others among the `count` likeliest.
fn sampled_and_top(logprobs: &Logprobs, count: usize) -> impl Iterator<Item = &Logprob> {
    let top = logprobs.top.iter().take(count);
    once(&logprobs.chosen).chain(top.filter(|entry| entry.token != logprobs.chosen.token))
}

impl<'a> LogprobFormatter<'a> {
    fn token_name(self, token: u32) -> String {
        match self.tokenizer {
            Some(tokenizer) if !self.return_tokens_as_token_ids => tokenizer.text(token),
            _ => format!("token_id:{token}"),
        }
    }

    fn token_bytes(self, token: u32) -> Option<Vec<u8>> {
        self.tokenizer.map(|tokenizer| tokenizer.bytes(token))
    }

    /// Where each token of a prompt begins in its text, which may lack the special tokens.
    pub fn prompt_offsets(self, text: &str, tokens: &[u32]) -> Vec<usize> {
        let mut rest = text.as_bytes();
        let mut offset = 0;
        let mut offsets = Vec::with_capacity(tokens.len());
        for &token in tokens {
            offsets.push(offset);
            let bytes = self.token_bytes(token).unwrap_or_default();
            let without_space = bytes.strip_prefix(b" ").unwrap_or(&bytes);
            let forms = [&bytes[..], without_space];
            if let Some(found) = forms.into_iter().find(|form| rest.starts_with(form)) {
                rest = &rest[found.len()..];
                offset += count_char_starts(found);
            }
        }
        offsets
    }

    /// The number of characters that a generated token adds to the text.
    pub fn num_chars(self, token: u32, keep_special_tokens: bool) -> usize {
        match self.tokenizer {
            Some(tokenizer) if keep_special_tokens || !tokenizer.is_special(token) => {
                count_char_starts(&tokenizer.bytes(token))
            }
            _ => 0,
        }
    }

    pub fn completion(
        self,
        tokens: impl Iterator<Item = (u32, Option<&'a Logprobs>)> + Clone + 'a,
        count: usize,
        text_offset: Vec<usize>,
    ) -> CompletionLogProbs<'a> {
        let logprobs = tokens.clone().map(|(_, logprobs)| logprobs);
        let sampled = logprobs
            .clone()
            .map(|logprobs| Some(finite(&logprobs?.chosen)));
        let top = logprobs.map(move |logprobs| Some(self.top_by_name(logprobs?, count)));
        CompletionLogProbs {
            text_offset,
            token_logprobs: LazyList::new(sampled),
            tokens: LazyList::new(tokens.map(move |(token, _)| self.token_name(token))),
            top_logprobs: LazyList::new(top),
        }
    }

    fn top_by_name(self, logprobs: &Logprobs, count: usize) -> Map<String, Value> {
        let mut top = Map::new();
        for entry in sampled_and_top(logprobs, count) {
            // Tokens that are parts of characters share a name, and the likeliest keeps it.
            let best = top
                .entry(self.token_name(entry.token))
                .or_insert(f64::MIN.into());
            *best = best.as_f64().unwrap_or(f64::MIN).max(finite(entry)).into();
        }
        top
    }

    pub fn chat(self, tokens: &'a [Logprobs]) -> ChatCompletionLogProbs<'a> {
        let describe = move |entry: &Logprob| ChatCompletionLogProb {
            token: self.token_name(entry.token),
            logprob: finite(entry),
            bytes: self.token_bytes(entry.token),
        };
        let content = tokens
            .iter()
            .map(move |logprobs| ChatCompletionLogProbsContent {
                sampled: describe(&logprobs.chosen),
                top_logprobs: logprobs.top.iter().map(describe).collect(),
            });
        ChatCompletionLogProbs {
            content: LazyList::new(content),
        }
    }

    pub fn prompt(self, tokens: &'a [Logprobs], count: usize) -> PromptLogprobs<'a> {
        let describe = move |entry: &Logprob| {
            let ranked = RankedLogprob {
                logprob: finite(entry),
                rank: entry.rank,
                decoded_token: self.tokenizer.map(|tokenizer| tokenizer.text(entry.token)),
            };
            (entry.token, ranked)
        };
        let rest = tokens.iter().map(move |logprobs| {
            Some(OrderedMap(
                sampled_and_top(logprobs, count).map(describe).collect(),
            ))
        });
        LazyList::new(once(None).chain(rest))
    }
}
