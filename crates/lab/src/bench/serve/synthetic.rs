//! The datasets that `bench serve` generates: `random`, `prefix_repetition` and `random-rerank`.

use fastrand::Rng;
use serde_json::json;

use super::BenchClient;
use super::dataset::{Prompt, Sample, SampleRequest};
use crate::bench::workload::sample_len;

/// With a leading space, each word is one token in nearly every vocabulary.
const WORDS: &str = "the of and to in is that for it as with was on be by at this have from or \
                     one had not but what all were when we there can an your which their said if \
                     do will each about how up out them then she many some so";

pub struct SyntheticDataset {
    pub pattern: PromptPattern,
    pub num_prompts: usize,
    /// The prompts in each request.
    pub batch_size: usize,
    /// Without the prefix.
    pub input_len: usize,
    pub output_len: usize,
    /// Each length is drawn uniformly from `len * (1 ± ratio)`.
    pub input_range_ratio: f64,
    pub output_range_ratio: f64,
    pub shuffles: bool,
}

#[derive(Clone, Copy)]
pub enum PromptPattern {
    /// Equally many prompts start with each of `count` prefixes, whose `len` may be 0.
    Prefixes { count: usize, len: usize },
    /// Each request starts with the same query. A cross-encoder reads it together with each
    /// document, so that they share `input_len`. Otherwise it is one of the batch.
    Query { is_cross_encoder: bool },
}

/// What prompts are made of: token ids where possible, because those have exact lengths, and
/// otherwise words.
enum Vocabulary {
    Tokens(Vec<u32>),
    Words(Vec<&'static str>),
}

impl Vocabulary {
    fn new(client: &BenchClient) -> Self {
        let words = || Self::Words(WORDS.split(' ').collect());
        tokenize_words(client).map_or_else(words, Self::Tokens)
    }

    /// Random indices into the vocabulary.
    fn draw(&self, len: usize, rng: &mut Rng) -> Vec<usize> {
        let size = match self {
            Self::Tokens(tokens) => tokens.len(),
            Self::Words(words) => words.len(),
        };
        (0..len).map(|_| rng.usize(..size)).collect()
    }

    /// `prefix`, and `len` more tokens.
    fn prompt(&self, prefix: &[usize], len: usize, rng: &mut Rng) -> Prompt {
        let indices = prefix.iter().copied().chain(self.draw(len, rng));
        match self {
            Self::Tokens(tokens) => Prompt::Tokens(indices.map(|index| tokens[index]).collect()),
            Self::Words(words) => {
                Prompt::Text(Vec::from_iter(indices.map(|index| words[index])).join(" "))
            }
        }
    }
}

/// The token ids of [`WORDS`], if the route takes token ids and the server has `/tokenize`.
fn tokenize_words(client: &BenchClient) -> Option<Vec<u32>> {
    if !client.api.takes_token_ids() {
        return None;
    }
    let model = &client.fields["model"];
    let body = json!({"model": model, "prompt": WORDS, "add_special_tokens": false});
    let reply = client.fetch_json("/tokenize", Some(body)).ok()?;
    let tokens: Vec<u32> = serde_json::from_value(reply["tokens"].clone()).ok()?;
    (!tokens.is_empty()).then_some(tokens)
}

impl SyntheticDataset {
    pub(super) fn sample(&self, client: &BenchClient, num_warmups: usize, rng: &mut Rng) -> Sample {
        let vocabulary = Vocabulary::new(client);
        let timed = self.requests(self.num_prompts, &vocabulary, rng);
        // These have prefixes of their own, so that the run finds none in the cache.
        let mut warmups = self.requests(num_warmups * self.batch_size, &vocabulary, rng);
        warmups.truncate(num_warmups);
        Sample { warmups, timed }
    }

    fn requests(&self, count: usize, vocabulary: &Vocabulary, rng: &mut Rng) -> Vec<SampleRequest> {
        let batches = match self.pattern {
            PromptPattern::Prefixes {
                count: num_prefixes,
                len,
            } => {
                let prefixes = (0..num_prefixes).map(|_| vocabulary.draw(len, rng));
                self.prefixed_batches(count, &Vec::from_iter(prefixes), vocabulary, rng)
            }
            PromptPattern::Query { is_cross_encoder } => {
                self.query_batches(count, is_cross_encoder, vocabulary, rng)
            }
        };
        let to_request = |prompts| {
            let output_len = sample_len(self.output_len, self.output_range_ratio, rng);
            SampleRequest::new(prompts, output_len)
        };
        batches.into_iter().map(to_request).collect()
    }

    fn prefixed_batches(
        &self,
        count: usize,
        prefixes: &[Vec<usize>],
        vocabulary: &Vocabulary,
        rng: &mut Rng,
    ) -> Vec<Vec<Prompt>> {
        let mut prompts = Vec::new();
        for index in 0..count {
            let prefix = &prefixes[index * prefixes.len() / count];
            let len = sample_len(self.input_len, self.input_range_ratio, rng);
            prompts.push(vocabulary.prompt(prefix, len, rng));
        }
        if self.shuffles {
            rng.shuffle(&mut prompts);
        }
        batched(prompts, self.batch_size)
    }

    fn query_batches(
        &self,
        count: usize,
        is_cross_encoder: bool,
        vocabulary: &Vocabulary,
        rng: &mut Rng,
    ) -> Vec<Vec<Prompt>> {
        let (len, num_documents, batch_size) = if is_cross_encoder {
            // The query and the document each leave room for a separator.
            let half = (self.input_len / 2).saturating_sub(1).max(1);
            (half, count, self.batch_size)
        } else {
            (self.input_len, count.saturating_sub(1), self.batch_size - 1)
        };
        let mut draw = || vocabulary.prompt(&[], sample_len(len, self.input_range_ratio, rng), rng);
        let query = draw();
        let mut batches = batched((0..num_documents).map(|_| draw()).collect(), batch_size);
        for batch in &mut batches {
            batch.insert(0, query.clone());
        }
        batches
    }
}

/// The last batch may be smaller.
fn batched(prompts: Vec<Prompt>, size: usize) -> Vec<Vec<Prompt>> {
    let num_batches = prompts.len().div_ceil(size);
    let mut prompts = prompts.into_iter();
    (0..num_batches)
        .map(|_| prompts.by_ref().take(size).collect())
        .collect()
}
