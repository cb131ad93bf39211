//! Makes the requests of a generation call.

use std::sync::Arc;

use config::{Invalid, Params};

use super::InputProcessor;
use super::limits::{CallSize, MAX_SEQUENCES, validate_count};
use crate::prompt::Prompt;
use crate::request::Request;

/// In one call's reply: the tokens that are certain to get logprobs, times one more than their top
/// logprobs.
const MAX_LOGPROBS: usize = 3_000_000;

impl InputProcessor {
    /// `n` requests for each prompt, prompt after prompt.
    pub fn generation_requests(
        &self,
        prompts: Vec<Prompt>,
        params: &Params,
    ) -> Result<Vec<Request>, Invalid> {
        self.expect_generating()?;
        let n = validate_count("n", params.n, 1, MAX_SEQUENCES)?.unwrap_or(1);
        let num_prompt_tokens: usize = prompts.iter().map(|prompt| prompt.tokens.len()).sum();
        let size = CallSize {
            num_sequences: n * prompts.len(),
            num_tokens: n * num_prompt_tokens,
        };
        size.validate("prompt")?;
        let validated = Arc::new(self.validate_params(params)?);
        size.charge("prompt", &validated)?;

        let mut requests = Vec::new();
        for prompt in prompts {
            self.validate_token_ids("prompt", prompt.tokens.iter().map(|&id| id.into()))?;
            let max_tokens = self.max_tokens(prompt.tokens.len(), validated.min_tokens, params)?;
            for sample in 0..n as u64 {
                requests.push(Request {
                    prompt: prompt.clone(),
                    second_text: None,
                    max_tokens,
                    seed: params.seed.map(|seed| seed.wrapping_add(sample)),
                    params: validated.clone(),
                });
            }
        }
        self.validate_total_logprobs(&requests)?;
        Ok(requests)
    }

    fn max_tokens(
        &self,
        num_prompt_tokens: usize,
        min_tokens: usize,
        params: &Params,
    ) -> Result<usize, Invalid> {
        if num_prompt_tokens == 0 {
            return Err(Invalid::value("prompt", "at least 1 token", 0));
        }
        if let Some(negative @ ..0) = params.max_tokens {
            return Err(Invalid::value("max_tokens", "at least 0", negative));
        }
        let requested = params.max_tokens.map(|requested| requested as usize);
        self.validate_length(num_prompt_tokens, requested.unwrap_or(1))?;

        let default = params
            .default_max_tokens
            .or(self.defaults.params.default_max_tokens)
            .unwrap_or(self.max_model_len)
            .max(min_tokens)
            .min(self.max_model_len - num_prompt_tokens);
        let max_tokens = requested
            .unwrap_or(default)
            .min(self.defaults.max_tokens_ceiling);
        if min_tokens > max_tokens {
            let expected = format!("at most max_tokens ({max_tokens})");
            return Err(Invalid::value("min_tokens", expected, min_tokens));
        }
        Ok(max_tokens)
    }

    fn validate_length(
        &self,
        num_prompt_tokens: usize,
        num_output_tokens: usize,
    ) -> Result<(), Invalid> {
        let total = num_prompt_tokens + num_output_tokens;
        if total <= self.max_model_len {
            return Ok(());
        }
        let (field, fix) = match self.max_model_len.saturating_sub(num_prompt_tokens) {
            0 => ("prompt", "Shorten the prompt".into()),
            room => (
                "max_tokens",
                format!("Shorten the prompt, or lower max_tokens to {room}"),
            ),
        };
        let details = format!(
            "However, you requested {total} tokens ({num_prompt_tokens} in the prompt, \
             {num_output_tokens} for the completion). {fix}."
        );
        Err(self.context_length_error(field, details))
    }

    fn validate_total_logprobs(&self, requests: &[Request]) -> Result<(), Invalid> {
        let per_token =
            |num_top: Option<usize>| num_top.map_or(0, |top| top.min(self.vocab_size) + 1);
        let mut total = 0usize;
        for request in requests {
            let params = &request.params;
            let min_output_tokens = if params.may_stop_early() {
                params.min_tokens
            } else {
                request.max_tokens
            };
            let in_prompt = request.prompt.tokens.len() * per_token(params.prompt_logprobs);
            let in_output = min_output_tokens * per_token(params.logprobs);
            total = total.saturating_add(in_prompt + in_output);
        }
        if total > MAX_LOGPROBS {
            let message = format!(
                "a reply may hold at most {MAX_LOGPROBS} logprobs, got {total}; lower logprobs, \
                 max_tokens or n, or send fewer prompts"
            );
            return Err(Invalid::new("logprobs", message));
        }
        Ok(())
    }
}
