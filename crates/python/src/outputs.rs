//! What the module returns. Each struct becomes a dict, whose type is in `_native.pyi`.

use std::collections::HashMap;
use std::iter::once;

use engine::{Engine, Finish, Output};
use models::Task;
use ops::{Logprob, Logprobs};
use pyo3::prelude::*;
use text::Tokenizer;

/// As over HTTP, in place of minus infinity.
const MIN_LOGPROB: f32 = -9999.0;

#[derive(IntoPyObject)]
pub struct PromptInfo {
    pub prompt: Option<String>,
    pub prompt_token_ids: Vec<u32>,
    pub num_sequences: usize,
    pub ignored_fields: Vec<String>,
}

#[derive(IntoPyObject)]
pub struct SequenceOutput {
    index: usize,
    text: String,
    token_ids: Vec<u32>,
    /// For each position, the sampled token and then the likeliest.
    logprobs: Vec<Vec<TokenLogprob>>,
    prompt_logprobs: Vec<Vec<TokenLogprob>>,
    pooled: Vec<f32>,
    num_cached_tokens: usize,
    finish_reason: Option<&'static str>,
    stop_reason: Option<StopReason>,
}

#[derive(IntoPyObject)]
struct TokenLogprob {
    token_id: u32,
    logprob: f32,
    rank: u32,
    decoded_token: Option<String>,
}

#[derive(IntoPyObject)]
enum StopReason {
    TokenId(u32),
    String(String),
}

#[derive(IntoPyObject)]
pub struct ModelInfo {
    sampling_defaults: SamplingDefaults,
    /// Only for a classifier.
    num_labels: Option<usize>,
    /// `None` for a generative model.
    pooling_task: Option<&'static str>,
    /// `None` without slots.
    max_lora_rank: Option<usize>,
    /// By keys such as `eos_token`. `None` without a tokenizer.
    special_tokens: Option<HashMap<String, String>>,
}

#[derive(IntoPyObject)]
struct SamplingDefaults {
    temperature: Option<f64>,
    top_p: Option<f64>,
    top_k: Option<i64>,
    min_p: Option<f64>,
    repetition_penalty: Option<f64>,
    max_tokens: Option<usize>,
}

impl SequenceOutput {
    pub fn new(output: Output, tokenizer: Option<&Tokenizer>) -> Self {
        let token = |entry: &Logprob| TokenLogprob {
            token_id: entry.token,
            logprob: entry.logprob.max(MIN_LOGPROB),
            rank: entry.rank,
            decoded_token: tokenizer.map(|tokenizer| tokenizer.text(entry.token)),
        };
        let position = |logprobs: &Logprobs| {
            once(&logprobs.chosen)
                .chain(&logprobs.top)
                .map(token)
                .collect()
        };
        let finish_reason = output.finish.as_ref().map(Finish::reason);
        let stop_reason = match output.finish {
            Some(Finish::StopToken(token_id)) => Some(StopReason::TokenId(token_id)),
            Some(Finish::StopString(stop)) => Some(StopReason::String(stop)),
            _ => None,
        };
        Self {
            index: output.index,
            text: output.text,
            token_ids: output.tokens,
            logprobs: output.logprobs.iter().map(position).collect(),
            prompt_logprobs: output.prompt_logprobs.iter().map(position).collect(),
            pooled: output.vector,
            num_cached_tokens: output.cached_tokens,
            finish_reason,
            stop_reason,
        }
    }
}

impl ModelInfo {
    pub fn new(engine: &Engine) -> Self {
        let defaults = engine.default_params();
        let classifier = engine
            .pooler()
            .ok()
            .filter(|pooler| pooler.task == Task::Classify);
        Self {
            sampling_defaults: SamplingDefaults {
                temperature: defaults.temperature,
                top_p: defaults.top_p,
                top_k: defaults.top_k,
                min_p: defaults.min_p,
                repetition_penalty: defaults.repetition_penalty,
                max_tokens: defaults.default_max_tokens,
            },
            num_labels: classifier.map(|pooler| pooler.width),
            pooling_task: engine.pooler().ok().map(|pooler| {
                match (pooler.task, pooler.per_token) {
                    (Task::Classify, false) => "classify",
                    (Task::Classify, true) => "token_classify",
                    (_, false) => "embed",
                    (_, true) => "token_embed",
                }
            }),
            max_lora_rank: engine.adapters().max_rank(),
            special_tokens: engine.tokenizer("").ok().map(special_tokens),
        }
    }
}

fn special_tokens(tokenizer: &Tokenizer) -> HashMap<String, String> {
    let tokens = tokenizer.special_tokens().into_iter();
    tokens
        .filter_map(|(key, token)| Some((key, token.as_str()?.into())))
        .collect()
}
