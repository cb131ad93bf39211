//! Validates sampling parameters, and merges them with the model's defaults.

use std::sync::Arc;

use config::{Invalid, MAX_STOP_BYTES, MAX_STOPS, Params, within};
use text::Guide;

use super::InputProcessor;
use super::limits::validate_count;
use crate::lora::LoraAdapter;
use crate::request::ValidatedParams;

fn sorted_set(mut ids: Vec<u32>) -> Vec<u32> {
    ids.sort_unstable();
    ids.dedup();
    ids
}

impl InputProcessor {
    /// Waits for a structured output's grammar to compile.
    pub(super) fn validate_params(&self, params: &Params) -> Result<ValidatedParams, Invalid> {
        let (sampling, penalties) = params.distribution(&self.defaults.params)?;

        let stop_token_ids = params.stop_token_ids.iter().copied();
        let stop_token_ids = sorted_set(self.validate_token_ids("stop_token_ids", stop_token_ids)?);
        let mut all_stop_token_ids = stop_token_ids.clone();
        // A grammar ends with an EOS token, so `ignore_eos` does not apply to it.
        if !params.ignore_eos || params.constraint.is_some() {
            all_stop_token_ids.extend(&self.defaults.eos_token_ids);
        }
        let all_stop_token_ids = sorted_set(all_stop_token_ids);

        let allowed = params.allowed_token_ids.iter().flatten().copied();
        let allowed_token_ids = sorted_set(self.validate_token_ids("allowed_token_ids", allowed)?);
        let min_tokens =
            validate_count("min_tokens", params.min_tokens, 0, self.max_model_len)?.unwrap_or(0);
        let banned: &[u32] = if min_tokens > 0 {
            &all_stop_token_ids
        } else {
            &[]
        };
        let are_all_allowed_banned = params.allowed_token_ids.is_some()
            && allowed_token_ids
                .iter()
                .all(|id| banned.binary_search(id).is_ok());
        if are_all_allowed_banned || banned.len() == self.vocab_size {
            let message = "allowed_token_ids and min_tokens must leave at least 1 token to choose";
            return Err(Invalid::new("allowed_token_ids", message));
        }

        let logit_bias = self.validate_logit_bias(params)?;
        self.validate_stop_strings(&params.stop)?;
        if params.cache_salt.len() > MAX_STOP_BYTES {
            let expected = format!("at most {MAX_STOP_BYTES} bytes");
            return Err(Invalid::value(
                "cache_salt",
                expected,
                params.cache_salt.len(),
            ));
        }
        Ok(ValidatedParams {
            sampling,
            penalties,
            logit_bias,
            suppression: self.suppression(params, &allowed_token_ids)?,
            allowed_token_ids,
            logprobs: self.validate_logprobs("logprobs", params.logprobs)?,
            prompt_logprobs: self.validate_logprobs("prompt_logprobs", params.prompt_logprobs)?,
            pooling: None,
            min_tokens,
            stop: self.defaults.stops(params),
            stop_token_ids,
            all_stop_token_ids,
            include_stop_str_in_output: params.include_stop_str_in_output,
            skip_special_tokens: !params.keep_special_tokens,
            marker_token_ids: self.marker_token_ids(params),
            stream: params.stream,
            cache_salt: format!("{} {}", params.tenant, params.cache_salt).into(),
            adapter: self.adapter(params)?,
            priority: params.priority,
            data_parallel_rank: self.data_parallel_rank(params)?,
            guide: self.compile_guide(params)?,
            budget: params.budget.clone(),
        })
    }

    pub fn validate_logprobs(
        &self,
        field: &str,
        value: Option<i64>,
    ) -> Result<Option<usize>, Invalid> {
        validate_count(field, value, 0, self.max_logprobs)
    }

    fn validate_logit_bias(&self, params: &Params) -> Result<Vec<(u32, f32)>, Invalid> {
        let ids = params.logit_bias.iter().map(|&(id, _)| id);
        let ids = self.validate_token_ids("logit_bias", ids)?;
        let mut logit_bias = Vec::new();
        for (id, &(_, bias)) in ids.into_iter().zip(&params.logit_bias) {
            logit_bias.push((id, within("logit_bias", bias, -100.0, 100.0)? as f32));
        }
        Ok(logit_bias)
    }

    fn validate_stop_strings(&self, stops: &[String]) -> Result<(), Invalid> {
        if stops.len() > MAX_STOPS {
            let expected = format!("at most {MAX_STOPS} strings");
            return Err(Invalid::value("stop", expected, stops.len()));
        }
        for stop in stops {
            if !(1..=MAX_STOP_BYTES).contains(&stop.len()) {
                let expected = format!("strings of 1 to {MAX_STOP_BYTES} bytes");
                return Err(Invalid::value(
                    "stop",
                    expected,
                    format!("one of {}", stop.len()),
                ));
            }
        }
        if !stops.is_empty() {
            self.tokenizer("stop")?;
        }
        Ok(())
    }

    fn marker_token_ids(&self, params: &Params) -> Vec<u32> {
        match &self.tokenizer {
            Some(tokenizer) if !params.markers.is_empty() => {
                tokenizer.special_ids_within(&params.markers)
            }
            _ => Vec::new(),
        }
    }

    fn adapter(&self, params: &Params) -> Result<Option<Arc<LoraAdapter>>, Invalid> {
        let name = params.adapter.as_deref();
        name.map(|name| self.adapters.get(name)).transpose()
    }

    fn data_parallel_rank(&self, params: &Params) -> Result<Option<usize>, Invalid> {
        let Some(rank) = params.replica else {
            return Ok(None);
        };
        if !(0..self.data_parallel_size as i64).contains(&rank) {
            let expected = format!("below --data-parallel-size ({})", self.data_parallel_size);
            return Err(Invalid::value("data_parallel_rank", expected, rank));
        }
        Ok(Some(rank as usize))
    }

    /// The guide that enforces a structured output or a thinking budget.
    fn compile_guide(&self, params: &Params) -> Result<Option<Guide>, Invalid> {
        let has_thinking_budget = params
            .thinking
            .as_ref()
            .is_some_and(|thinking| thinking.budget.is_some());
        let field = match &params.constraint {
            Some((field, _)) => field,
            None if has_thinking_budget => "thinking_token_budget",
            None => return Ok(None),
        };
        // Either could leave no token to sample.
        let conflict = |other: &str| {
            Invalid::new(
                other,
                format!("{other} cannot be combined with {field}; leave one out"),
            )
        };
        if params.allowed_token_ids.is_some() {
            return Err(conflict("allowed_token_ids"));
        }
        if params.constraint.is_some() && params.min_tokens.unwrap_or(0) > 0 {
            return Err(conflict("min_tokens"));
        }

        let tokenizer = self.tokenizer(field)?;
        let unenforceable =
            |error: ops::Error| Invalid::new(field, format!("{field} cannot be enforced: {error}"));
        let mut grammar = None;
        if let Some(compiler) = &self.grammar_compiler
            && let Some((_, constraint)) = &params.constraint
        {
            grammar = Some(
                compiler
                    .compile(constraint, &params.budget)
                    .map_err(unenforceable)?,
            );
        }
        let eos_token_ids = &self.defaults.eos_token_ids;
        let guide = Guide::new(
            grammar,
            params.thinking.as_ref(),
            (tokenizer, self.vocab_size, eos_token_ids),
        );
        Ok(Some(guide.map_err(unenforceable)?))
    }
}
