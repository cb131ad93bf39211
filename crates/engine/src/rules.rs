//! Sampling parameters, checked and joined with the model's defaults.

use std::sync::Arc;

use budget::Budget;
use config::{MAX_STOP_BYTES, MAX_STOPS, within};
use ops::{Penalties, Sampling};
use plan::Suppression;
use plan::pooling::PoolingRules;
use text::{CallFormat, Guide, Reasoning, Thinking};

use crate::{Engine, Invalid, Params};

/// The checked parameters that the requests of one call share.
pub(crate) struct Rules {
    pub pooling: Option<PoolingRules>,
    pub replica: Option<usize>,
    pub sampling: Sampling,
    pub penalties: Penalties,
    pub bias: Vec<(u32, f32)>,
    pub allowed: Vec<u32>,
    pub min_tokens: usize,
    pub suppression: Option<Arc<Suppression>>,
    pub stops: Arc<[String]>,
    /// The caller's own, in rising order.
    pub stop_ids: Vec<u32>,
    /// Those and the model's, in rising order.
    pub all_stop_ids: Vec<u32>,
    pub keep_stop: bool,
    pub keep_special_tokens: bool,
    pub logprobs: Option<usize>,
    pub prompt_logprobs: Option<usize>,
    /// The tenant and its `cache_salt`.
    pub salt: Arc<str>,
    pub stream: bool,
    /// Each sequence starts from a copy.
    pub guide: Option<Guide>,
    /// Special tokens that are shown all the same.
    pub markers: Vec<u32>,
    pub adapter: Option<usize>,
    pub priority: i64,
    pub budget: Budget,
}

impl Rules {
    /// Whether anything but `max_tokens` can end a sequence.
    pub fn may_stop_early(&self) -> bool {
        !self.all_stop_ids.is_empty() || !self.stops.is_empty()
    }
}

pub(crate) fn count(
    field: &str,
    value: Option<i64>,
    low: usize,
    high: usize,
) -> Result<Option<usize>, Invalid> {
    value
        .map(|value| Ok(within(field, value, low as i64, high as i64)? as usize))
        .transpose()
}

impl Engine {
    pub(crate) fn rules(&self, params: &Params) -> Result<Rules, Invalid> {
        let (sampling, penalties) = params.distribution(&self.setup.defaults.params)?;
        let sorted = |mut ids: Vec<u32>| {
            ids.sort_unstable();
            ids.dedup();
            ids
        };
        let stop_ids =
            sorted(self.token_ids("stop_token_ids", params.stop_token_ids.iter().copied())?);
        let own_stop_ids = if params.ignore_eos && params.constraint.is_none() {
            &[][..]
        } else {
            &self.setup.defaults.end_of_sequence
        };
        let all_stop_ids = sorted([&stop_ids, own_stop_ids].concat());
        let allowed = sorted(self.token_ids(
            "allowed_token_ids",
            params.allowed_token_ids.iter().flatten().copied(),
        )?);
        let min_tokens =
            count("min_tokens", params.min_tokens, 0, self.max_model_len())?.unwrap_or(0);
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
        let bias = bias
            .map(|(id, &(_, bias))| Ok((id, within("logit_bias", bias, -100.0, 100.0)? as f32)));
        if params.stop.len() > MAX_STOPS {
            return Err(Invalid::value(
                "stop",
                format_args!("at most {MAX_STOPS} strings"),
                params.stop.len(),
            ));
        }
        if let Some(stop) = params
            .stop
            .iter()
            .find(|stop| !(1..=MAX_STOP_BYTES).contains(&stop.len()))
        {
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
        let markers = CallFormat::MARKERS
            .into_iter()
            .chain(Reasoning::MARKERS)
            .filter(|_| params.keep_markers);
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
            suppression: self.setup.defaults.suppression.clone(),
            stops: self.setup.defaults.stops(params),
            stop_ids,
            all_stop_ids,
            keep_stop: params.include_stop_str_in_output,
            keep_special_tokens: params.keep_special_tokens,
            logprobs: self.logprob_count("logprobs", params.logprobs)?,
            prompt_logprobs: self.logprob_count("prompt_logprobs", params.prompt_logprobs)?,
            salt: format!("{} {}", params.tenant, params.cache_salt).into(),
            stream: params.stream,
            markers: markers.collect(),
            adapter: params.adapter.as_ref().map(adapter).transpose()?,
            priority: params.priority,
            replica: params
                .replica
                .map(|replica| self.replica(replica))
                .transpose()?,
            guide: self.guide(params)?,
            budget: params.budget.clone(),
        })
    }

    /// Waits for the request's grammar to compile.
    fn guide(&self, params: &Params) -> Result<Option<Guide>, Invalid> {
        let field = match (&params.constraint, params.thinking) {
            (Some((field, _)), _) => field,
            (
                None,
                Some(Thinking {
                    budget: Some(_), ..
                }),
            ) => "thinking_token_budget",
            _ => return Ok(None),
        };
        // Either could leave no token to draw.
        if params.allowed_token_ids.is_some()
            || params.constraint.is_some() && params.min_tokens.is_some_and(|least| least > 0)
        {
            let other = if params.allowed_token_ids.is_some() {
                "allowed_token_ids"
            } else {
                "min_tokens"
            };
            return Err(Invalid::new(
                other,
                format!("{other} cannot be combined with {field}; leave one out"),
            ));
        }
        let tokenizer = self.tokenizer(field)?;
        let refused =
            |error: ops::Error| Invalid::new(field, format!("{field} cannot be enforced: {error}"));
        let grammar = match (&self.grammar_compiler, &params.constraint) {
            (Some(compiler), Some((_, constraint))) => Some(
                compiler
                    .compile(constraint, &params.budget)
                    .map_err(refused)?,
            ),
            _ => None,
        };
        let ends = &self.setup.defaults.end_of_sequence;
        Guide::new(
            grammar,
            params.thinking,
            (tokenizer, self.vocabulary(), ends),
        )
        .map(Some)
        .map_err(refused)
    }
}
