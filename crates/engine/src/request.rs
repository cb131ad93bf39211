//! Requests as callers write them, and the checks that turn them into what the engine trusts.

use std::fmt;
use std::sync::{Arc, Mutex};

use ops::{Penalties, Sampling};
use text::{CallFormat, Constraint, Grammars, Guide, Reasoning, Thinking};

use crate::pooling::PoolingRules;
use crate::{Engine, Prompt};

const MAX_STOPS: usize = 256;
const MAX_STOP_BYTES: usize = 1024;
/// Prompts times `n`, in one call.
pub const MAX_SEQUENCES: usize = 16_384;
/// Prompt tokens times `n`, in one call.
const MAX_PROMPT_TOKENS: usize = 1 << 25;
/// In one call's reply: the tokens that get logprobs, times one more than their alternatives.
const MAX_LOGPROBS: usize = 3_000_000;

/// Why a request was refused.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Invalid {
    pub field: String,
    pub message: String,
}

impl Invalid {
    pub fn new(field: &str, message: impl Into<String>) -> Self {
        Self { field: field.into(), message: message.into() }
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
    /// Whether each token is reported as it comes, or all at the end.
    pub stream: bool,
    /// With the name of the field that asked for it.
    pub constraint: Option<(String, Constraint)>,
    /// Given for a model that may reason first. A constraint then holds only after that.
    pub thinking: Option<Thinking>,
    /// Whether the tokens that mark reasoning and tool calls are shown, even where they are special.
    pub keep_markers: bool,
    /// The name of a LoRA adapter.
    pub adapter: Option<String>,
    /// The lowest goes first.
    pub priority: i64,
}

/// One sequence to generate, known to be valid for the engine that made it.
pub struct Request {
    pub(crate) prompt: Prompt,
    pub(crate) second_text: Option<usize>,
    pub(crate) max_tokens: usize,
    pub(crate) seed: Option<u64>,
    pub(crate) rules: Arc<Rules>,
}

/// The checked parameters that the requests of one call share.
pub(crate) struct Rules {
    pub pooling: Option<PoolingRules>,
    pub replica: Option<usize>,
    pub sampling: Sampling,
    pub penalties: Penalties,
    pub bias: Vec<(u32, f32)>,
    pub allowed: Vec<u32>,
    pub min_tokens: usize,
    pub stops: Arc<[String]>,
    /// The caller's own, in rising order.
    pub stop_ids: Vec<u32>,
    /// Those and the model's, in rising order.
    pub all_stop_ids: Vec<u32>,
    pub keep_stop: bool,
    pub keep_special_tokens: bool,
    pub logprobs: Option<usize>,
    pub prompt_logprobs: Option<usize>,
    pub salt: Arc<str>,
    pub stream: bool,
    /// Each sequence starts from a copy.
    pub guide: Option<Mutex<Guide>>,
    /// Special tokens that are shown all the same.
    pub markers: Vec<u32>,
    pub adapter: Option<usize>,
    pub priority: i64,
}

fn within<T: PartialOrd + fmt::Display + Copy>(field: &str, value: T, low: T, high: T) -> Result<T, Invalid> {
    if (low..=high).contains(&value) {
        Ok(value)
    } else {
        Err(Invalid::value(field, format_args!("from {low} to {high}"), value))
    }
}

fn count(field: &str, value: Option<i64>, low: usize, high: usize) -> Result<Option<usize>, Invalid> {
    value.map(|value| Ok(within(field, value, low as i64, high as i64)? as usize)).transpose()
}

pub(crate) fn limit_call(field: &str, sequences: usize, tokens: usize) -> Result<(), Invalid> {
    if sequences > MAX_SEQUENCES || tokens > MAX_PROMPT_TOKENS {
        let limit =
            format_args!("at most {MAX_SEQUENCES} sequences and {MAX_PROMPT_TOKENS} tokens, counting each n times");
        return Err(Invalid::value(field, limit, format_args!("{sequences} sequences and {tokens} tokens")));
    }
    Ok(())
}

impl Params {
    pub(crate) fn distribution(&self, defaults: &Self) -> Result<(Sampling, Penalties), Invalid> {
        macro_rules! read {
            ($field:ident, $neutral:expr, $low:expr, $high:expr) => {
                within(stringify!($field), self.$field.or(defaults.$field).unwrap_or($neutral), $low, $high)?
            };
            ($field:ident, $neutral:expr, above 0 to $high:expr) => {
                match self.$field.or(defaults.$field).unwrap_or($neutral) {
                    value if value > 0.0 && value <= $high => (value as f32).max(f32::MIN_POSITIVE),
                    value => {
                        return Err(Invalid::value(
                            stringify!($field),
                            format_args!("above 0 and at most {}", $high),
                            value,
                        ))
                    }
                }
            };
        }
        let temperature = read!(temperature, 1.0, 0.0, 2.0) as f32;
        let sampling = Sampling {
            temperature: if temperature < 1e-5 { 0.0 } else { temperature },
            min_p: read!(min_p, 0.0, 0.0, 1.0) as f32,
            top_k: read!(top_k, 0, -1, i64::MAX).max(0) as usize,
            top_p: read!(top_p, 1.0, above 0 to 1.0),
        };
        let penalties = Penalties {
            repetition: read!(repetition_penalty, 1.0, above 0 to 1e6),
            frequency: read!(frequency_penalty, 0.0, -2.0, 2.0) as f32,
            presence: read!(presence_penalty, 0.0, -2.0, 2.0) as f32,
        };
        Ok((sampling, penalties))
    }
}

impl Engine {
    /// Checks that each number is a token of the model.
    pub fn token_ids(&self, field: &str, ids: impl IntoIterator<Item = i64>) -> Result<Vec<u32>, Invalid> {
        let last = self.vocabulary() as i64 - 1;
        let outside = |id| Invalid::value(field, format_args!("token ids from 0 to {last}"), id);
        ids.into_iter().map(|id| if (0..=last).contains(&id) { Ok(id as u32) } else { Err(outside(id)) }).collect()
    }

    /// Checks a number of logprobs against `--max-logprobs`.
    pub fn logprob_count(&self, field: &str, value: Option<i64>) -> Result<Option<usize>, Invalid> {
        count(field, value, 0, self.setup.max_logprobs)
    }

    /// Fails if the model pools.
    pub fn expect_generating(&self) -> Result<(), Invalid> {
        let message = "this model gives embeddings or scores, and does not generate; use /v1/embeddings, /v1/rerank, /score or /classify";
        self.setup.pooler.as_ref().map_or(Ok(()), |_| Err(Invalid::new("model", message)))
    }

    /// `n` requests for each prompt, prompt after prompt.
    pub fn requests(&self, prompts: Vec<impl Into<Prompt>>, params: &Params) -> Result<Vec<Request>, Invalid> {
        self.expect_generating()?;
        let prompts: Vec<Prompt> = prompts.into_iter().map(Into::into).collect();
        let n = count("n", params.n, 1, MAX_SEQUENCES)?.unwrap_or(1);
        limit_call("prompt", n * prompts.len(), n * prompts.iter().map(|prompt| prompt.tokens.len()).sum::<usize>())?;
        let (rules, mut requests) = (Arc::new(self.rules(params)?), Vec::new());
        for prompt in prompts {
            self.token_ids("prompt", prompt.tokens.iter().map(|&id| id.into()))?;
            let max_tokens = self.max_tokens(prompt.tokens.len(), rules.min_tokens, params)?;
            let seeds = (0..n as u64).map(|sample| params.seed.map(|seed| seed.wrapping_add(sample)));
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
            entries(request.prompt.tokens.len(), rules.prompt_logprobs) + entries(request.max_tokens, rules.logprobs)
        });
        match logprobs.fold(0, usize::saturating_add) {
            ..=MAX_LOGPROBS => Ok(requests),
            asked => Err(Invalid::new(
                "logprobs",
                format!(
                    "a reply may hold at most {MAX_LOGPROBS} logprobs, got {asked}; lower logprobs, max_tokens or n, or send fewer prompts"
                ),
            )),
        }
    }

    fn max_tokens(&self, prompt: usize, min_tokens: usize, params: &Params) -> Result<usize, Invalid> {
        if prompt == 0 {
            return Err(Invalid::value("prompt", "at least 1 token", 0));
        }
        let asked = match params.max_tokens {
            Some(negative @ ..0) => return Err(Invalid::value("max_tokens", "at least 0", negative)),
            asked => asked.map(|asked| asked as usize),
        };
        let (limit, least) = (self.max_model_len(), asked.unwrap_or(1));
        if prompt + least > limit {
            let (field, fix) = match limit.saturating_sub(prompt) {
                0 => ("prompt", "Shorten the prompt".into()),
                room => ("max_tokens", format!("Shorten the prompt, or lower max_tokens to {room}")),
            };
            // Clients recognize the first sentence.
            let message = format!(
                "This model's maximum context length is {limit} tokens. However, you requested {} tokens \
                 ({prompt} in the prompt, {least} for the completion). {fix}.",
                prompt + least
            );
            return Err(Invalid::new(field, message));
        }
        let default = params.default_max_tokens.or(self.setup.defaults.params.default_max_tokens).unwrap_or(limit);
        let max_tokens = asked.unwrap_or(default.max(min_tokens).min(limit - prompt));
        if min_tokens > max_tokens {
            return Err(Invalid::value("min_tokens", format_args!("at most max_tokens ({max_tokens})"), min_tokens));
        }
        Ok(max_tokens)
    }

    pub(crate) fn rules(&self, params: &Params) -> Result<Rules, Invalid> {
        let (sampling, penalties) = params.distribution(&self.setup.defaults.params)?;
        let sorted = |mut ids: Vec<u32>| {
            ids.sort_unstable();
            ids.dedup();
            ids
        };
        let stop_ids = sorted(self.token_ids("stop_token_ids", params.stop_token_ids.iter().copied())?);
        let own_stop_ids = if params.ignore_eos && params.constraint.is_none() {
            &[][..]
        } else {
            &self.setup.defaults.end_of_sequence
        };
        let all_stop_ids = sorted([&stop_ids, own_stop_ids].concat());
        let allowed = sorted(self.token_ids("allowed_token_ids", params.allowed_token_ids.iter().flatten().copied())?);
        let min_tokens = count("min_tokens", params.min_tokens, 0, self.max_model_len())?.unwrap_or(0);
        let goes_on = |id: &u32| min_tokens == 0 || all_stop_ids.binary_search(id).is_err();
        if params.allowed_token_ids.is_some() && !allowed.iter().any(goes_on)
            || all_stop_ids.len() == self.vocabulary() && min_tokens > 0
        {
            return Err(Invalid::new(
                "allowed_token_ids",
                "allowed_token_ids and min_tokens must leave at least 1 token to choose",
            ));
        }
        let biased = self.token_ids("logit_bias", params.logit_bias.iter().map(|&(id, _)| id))?;
        let bias = biased.into_iter().zip(&params.logit_bias);
        let bias = bias.map(|(id, &(_, bias))| Ok((id, within("logit_bias", bias, -100.0, 100.0)? as f32)));
        if params.stop.len() > MAX_STOPS {
            return Err(Invalid::value("stop", format_args!("at most {MAX_STOPS} strings"), params.stop.len()));
        }
        if let Some(stop) = params.stop.iter().find(|stop| !(1..=MAX_STOP_BYTES).contains(&stop.len())) {
            return Err(Invalid::value(
                "stop",
                format_args!("strings of 1 to {MAX_STOP_BYTES} bytes"),
                format_args!("one of {}", stop.len()),
            ));
        }
        if !params.stop.is_empty() {
            self.tokenizer("stop")?;
        }
        if params.cache_salt.len() > MAX_STOP_BYTES {
            return Err(Invalid::value(
                "cache_salt",
                format_args!("at most {MAX_STOP_BYTES} bytes"),
                params.cache_salt.len(),
            ));
        }
        let markers = CallFormat::MARKERS.into_iter().chain(Reasoning::MARKERS).filter(|_| params.keep_markers);
        let markers = markers.filter_map(|marker| self.tokenizer("").ok()?.special_id(marker));
        let adapter = |name: &String| {
            let place = self.adapters().iter().position(|known| known == name);
            place.ok_or_else(|| {
                Invalid::value(
                    "model",
                    format_args!("one of the adapters {:?}", self.adapters()),
                    format_args!("{name:?}"),
                )
            })
        };
        Ok(Rules {
            pooling: None,
            sampling,
            penalties,
            bias: bias.collect::<Result<_, _>>()?,
            allowed,
            min_tokens,
            stops: params.stop.clone().into(),
            stop_ids,
            all_stop_ids,
            keep_stop: params.include_stop_str_in_output,
            keep_special_tokens: params.keep_special_tokens,
            logprobs: self.logprob_count("logprobs", params.logprobs)?,
            prompt_logprobs: self.logprob_count("prompt_logprobs", params.prompt_logprobs)?,
            salt: params.cache_salt.as_str().into(),
            stream: params.stream,
            markers: markers.collect(),
            adapter: params.adapter.as_ref().map(adapter).transpose()?,
            priority: params.priority,
            replica: params.replica.map(|replica| self.replica(replica)).transpose()?,
            guide: self.guide(params)?.map(Mutex::new),
        })
    }

    /// Compiles the request's grammar, on the caller's thread.
    fn guide(&self, params: &Params) -> Result<Option<Guide>, Invalid> {
        let field = match (&params.constraint, params.thinking) {
            (Some((field, _)), _) => field,
            (None, Some(Thinking { budget: Some(_), .. })) => "thinking_token_budget",
            _ => return Ok(None),
        };
        // Either could leave no token to draw.
        if params.allowed_token_ids.is_some()
            || params.constraint.is_some() && params.min_tokens.is_some_and(|least| least > 0)
        {
            let other = if params.allowed_token_ids.is_some() { "allowed_token_ids" } else { "min_tokens" };
            return Err(Invalid::new(other, format!("{other} cannot be combined with {field}; leave one out")));
        }
        let (tokenizer, ends) = (self.shared_tokenizer(field)?, &self.setup.defaults.end_of_sequence);
        let refused = |error: &ops::Error| Invalid::new(field, format!("{field} cannot be enforced: {error}"));
        let grammar = params.constraint.as_ref().map(|(_, constraint)| {
            let grammars = self.grammars.get_or_init(|| Grammars::new(tokenizer.clone(), self.vocabulary(), ends));
            Ok((grammars.as_ref().map_err(refused)?, constraint))
        });
        let guide = Guide::new(grammar.transpose()?, params.thinking, (tokenizer, self.vocabulary(), ends));
        guide.map(Some).map_err(|error| refused(&error))
    }
}
