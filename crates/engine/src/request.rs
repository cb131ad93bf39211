//! Requests as callers write them, and the checks that turn them into what the engine trusts.

use std::fmt;
use std::sync::Arc;

use budget::Budget;
use text::{Constraint, Thinking};

use crate::rules::{Rules, count};
use crate::{Engine, Prompt};

/// Prompts times `n`, in one call.
pub const MAX_SEQUENCES: usize = 16_384;
/// Prompt tokens times `n`, in one call.
const MAX_PROMPT_TOKENS: usize = 1 << 25;
/// In one call's reply: the tokens that are certain to get logprobs, times one more than their
/// alternatives.
const MAX_LOGPROBS: usize = 3_000_000;
/// What a queued sequence takes besides its prompt.
const SEQUENCE_BYTES: usize = 256;
/// What a repetition penalty keeps for each token of a prompt.
const PENALTY_BYTES_PER_TOKEN: usize = 20;

/// Why a request was refused.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Invalid {
    pub field: String,
    pub message: String,
}

impl Invalid {
    pub fn new(field: &str, message: impl Into<String>) -> Self {
        Self {
            field: field.into(),
            message: message.into(),
        }
    }

    pub fn value(field: &str, expected: impl fmt::Display, found: impl fmt::Display) -> Self {
        Self::new(field, format!("{field} must be {expected}, got {found}"))
    }
}

impl fmt::Display for Invalid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Invalid {}

/// vLLM's sampling parameters, unchecked. What is `None` takes the model's default.
#[derive(Clone, Debug, Default)]
pub struct Params {
    /// The replica that must run it.
    pub replica: Option<i64>,
    pub n: Option<i64>,
    /// Refused if the context has no room for it.
    pub max_tokens: Option<i64>,
    /// Used without `max_tokens`, and cut to the room that the context has.
    pub default_max_tokens: Option<usize>,
    pub min_tokens: Option<i64>,
    pub temperature: Option<f64>,
    pub top_p: Option<f64>,
    pub top_k: Option<i64>,
    pub min_p: Option<f64>,
    pub repetition_penalty: Option<f64>,
    pub frequency_penalty: Option<f64>,
    pub presence_penalty: Option<f64>,
    pub logit_bias: Vec<(i64, f64)>,
    pub allowed_token_ids: Option<Vec<i64>>,
    pub seed: Option<u64>,
    pub stop: Vec<String>,
    pub stop_token_ids: Vec<i64>,
    pub ignore_eos: bool,
    pub include_stop_str_in_output: bool,
    pub keep_special_tokens: bool,
    pub logprobs: Option<i64>,
    pub prompt_logprobs: Option<i64>,
    pub cache_salt: String,
    /// Requests of different tenants share no prefix, whatever their salts.
    pub tenant: usize,
    /// Whether each token is reported as it comes, or all at the end.
    pub stream: bool,
    /// With the name of the field that asked for it.
    pub constraint: Option<(String, Constraint)>,
    /// Given for a model that may reason first. A constraint then holds only after that.
    pub thinking: Option<Thinking>,
    /// Whether the tokens that mark reasoning and tool calls are shown, even where they are
    /// special.
    pub keep_markers: bool,
    /// The name of a LoRA adapter.
    pub adapter: Option<String>,
    /// The lowest goes first.
    pub priority: i64,
    /// What its grammar, its prompts and its outputs are charged to.
    pub budget: Budget,
}

/// One sequence to generate, known to be valid for the engine that made it.
pub struct Request {
    pub(crate) prompt: Prompt,
    pub(crate) second_text: Option<usize>,
    pub(crate) max_tokens: usize,
    pub(crate) seed: Option<u64>,
    pub(crate) rules: Arc<Rules>,
}

pub(crate) fn limit_call(field: &str, sequences: usize, tokens: usize) -> Result<(), Invalid> {
    if sequences > MAX_SEQUENCES || tokens > MAX_PROMPT_TOKENS {
        let limit = format_args!(
            "at most {MAX_SEQUENCES} sequences and {MAX_PROMPT_TOKENS} tokens, counting each n \
             times"
        );
        return Err(Invalid::value(
            field,
            limit,
            format_args!("{sequences} sequences and {tokens} tokens"),
        ));
    }
    Ok(())
}

pub(crate) fn charge_call(
    field: &str,
    rules: &Rules,
    sequences: usize,
    tokens: usize,
) -> Result<(), Invalid> {
    let penalty_bytes = if rules.penalties.repetition == 1.0 {
        0
    } else {
        PENALTY_BYTES_PER_TOKEN
    };
    let bytes = sequences * SEQUENCE_BYTES + tokens * (size_of::<u32>() + penalty_bytes);
    rules
        .budget
        .charge(bytes)
        .map_err(|error| Invalid::new(field, error.message))
}

impl Engine {
    /// Checks that each number is a token of the model.
    pub fn token_ids(
        &self,
        field: &str,
        ids: impl IntoIterator<Item = i64>,
    ) -> Result<Vec<u32>, Invalid> {
        let last = self.vocabulary() as i64 - 1;
        let outside = |id| Invalid::value(field, format_args!("token ids from 0 to {last}"), id);
        ids.into_iter()
            .map(|id| {
                if (0..=last).contains(&id) {
                    Ok(id as u32)
                } else {
                    Err(outside(id))
                }
            })
            .collect()
    }

    /// Checks a number of logprobs against `--max-logprobs`.
    pub fn logprob_count(&self, field: &str, value: Option<i64>) -> Result<Option<usize>, Invalid> {
        count(field, value, 0, self.setup.max_logprobs)
    }

    /// Fails if the model pools.
    pub fn expect_generating(&self) -> Result<(), Invalid> {
        let message = "this model gives embeddings or scores, and does not generate; serve it, \
                       and use /v1/embeddings, /v1/rerank, /score or /classify";
        self.setup
            .pooler
            .as_ref()
            .map_or(Ok(()), |_| Err(Invalid::new("model", message)))
    }

    /// `n` requests for each prompt, prompt after prompt.
    pub fn requests(
        &self,
        prompts: Vec<impl Into<Prompt>>,
        params: &Params,
    ) -> Result<Vec<Request>, Invalid> {
        self.expect_generating()?;
        let prompts: Vec<Prompt> = prompts.into_iter().map(Into::into).collect();
        let n = count("n", params.n, 1, MAX_SEQUENCES)?.unwrap_or(1);
        let sequences = n * prompts.len();
        let tokens = n * prompts
            .iter()
            .map(|prompt| prompt.tokens.len())
            .sum::<usize>();
        limit_call("prompt", sequences, tokens)?;
        let rules = Arc::new(self.rules(params)?);
        charge_call("prompt", &rules, sequences, tokens)?;
        let mut requests = Vec::new();
        for prompt in prompts {
            self.token_ids("prompt", prompt.tokens.iter().map(|&id| id.into()))?;
            let max_tokens = self.max_tokens(prompt.tokens.len(), rules.min_tokens, params)?;
            let seeds =
                (0..n as u64).map(|sample| params.seed.map(|seed| seed.wrapping_add(sample)));
            requests.extend(seeds.map(|seed| Request {
                prompt: prompt.clone(),
                second_text: None,
                max_tokens,
                seed,
                rules: rules.clone(),
            }));
        }
        let entries = |tokens: usize, alternatives: Option<usize>| {
            alternatives.map_or(0, |count| tokens * (count.min(self.vocabulary()) + 1))
        };
        let logprobs = requests.iter().map(|request| {
            let generated = if rules.may_stop_early() {
                rules.min_tokens
            } else {
                request.max_tokens
            };
            entries(request.prompt.tokens.len(), rules.prompt_logprobs)
                + entries(generated, rules.logprobs)
        });
        match logprobs.fold(0, usize::saturating_add) {
            ..=MAX_LOGPROBS => Ok(requests),
            asked => Err(Invalid::new(
                "logprobs",
                format!(
                    "a reply may hold at most {MAX_LOGPROBS} logprobs, got {asked}; lower \
                     logprobs, max_tokens or n, or send fewer prompts"
                ),
            )),
        }
    }

    fn max_tokens(
        &self,
        prompt: usize,
        min_tokens: usize,
        params: &Params,
    ) -> Result<usize, Invalid> {
        if prompt == 0 {
            return Err(Invalid::value("prompt", "at least 1 token", 0));
        }
        let asked = match params.max_tokens {
            Some(negative @ ..0) => {
                return Err(Invalid::value("max_tokens", "at least 0", negative));
            }
            asked => asked.map(|asked| asked as usize),
        };
        let limit = self.max_model_len();
        let least = asked.unwrap_or(1);
        if prompt + least > limit {
            let (field, fix) = match limit.saturating_sub(prompt) {
                0 => ("prompt", "Shorten the prompt".into()),
                room => (
                    "max_tokens",
                    format!("Shorten the prompt, or lower max_tokens to {room}"),
                ),
            };
            // Clients recognize the first sentence.
            let message = format!(
                "This model's maximum context length is {limit} tokens. However, you requested {} \
                 tokens ({prompt} in the prompt, {least} for the completion). {fix}.",
                prompt + least
            );
            return Err(Invalid::new(field, message));
        }
        let default = params
            .default_max_tokens
            .or(self.setup.defaults.params.default_max_tokens)
            .unwrap_or(limit);
        let max_tokens = asked.unwrap_or(default.max(min_tokens).min(limit - prompt));
        let max_tokens = max_tokens.min(self.setup.defaults.max_tokens_ceiling);
        if min_tokens > max_tokens {
            return Err(Invalid::value(
                "min_tokens",
                format_args!("at most max_tokens ({max_tokens})"),
                min_tokens,
            ));
        }
        Ok(max_tokens)
    }
}
