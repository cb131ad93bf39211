//! Requests as callers write them, and the checks that turn them into what the engine trusts.

use std::sync::Arc;

use crate::rules::{Rules, count};
use crate::{Engine, Invalid, Params, Prompt};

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
