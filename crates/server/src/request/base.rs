//! The fields of every request that runs the model: routing, priority and prompt truncation.

use config::Params;
use serde::Deserialize;
use text::Truncation;
use utoipa::ToSchema;

use super::context::RequestContext;
use crate::error::{ApiError, Result};
use crate::http::access::MAX_REQUEST_ID_BYTES;

#[derive(Default, Deserialize, ToSchema)]
pub struct BaseParams {
    /// A served model name, or the name of a LoRA adapter.
    model: Option<String>,
    #[schema(max_length = 256)]
    request_id: Option<String>,
    /// Under `--scheduling-policy priority`, the lowest goes first.
    priority: Option<i64>,
    /// Requests with different salts share no cached prefix.
    #[schema(max_length = 1024)]
    cache_salt: Option<String>,
    #[schema(minimum = 0)]
    data_parallel_rank: Option<i64>,
    /// How many prompt tokens to keep, or -1 for as many as fit.
    #[schema(minimum = -1)]
    truncate_prompt_tokens: Option<i64>,
    truncation_side: Option<TruncationSide>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum TruncationSide {
    Left,
    Right,
}

pub struct ValidatedBase {
    /// With no sampling parameter set.
    pub params: Params,
    pub request_id: Option<String>,
    pub truncation: Option<TruncationParams>,
}

#[derive(Clone, Copy)]
pub struct TruncationParams {
    /// `None` for as many as fit.
    max_tokens: Option<usize>,
    side: TruncationSide,
}

impl BaseParams {
    pub fn validate(
        self,
        context: &mut RequestContext,
        default_side: TruncationSide,
    ) -> Result<ValidatedBase> {
        let mut priority = self.priority.unwrap_or(0);
        if priority != 0 && !context.settings.has_priorities {
            context.ignored.push("priority");
            priority = 0;
        }
        if let Some(id) = &self.request_id
            && id.len() > MAX_REQUEST_ID_BYTES
        {
            let expected = format_args!("at most {MAX_REQUEST_ID_BYTES} bytes");
            return Err(ApiError::bad_value("request_id", expected, id.len()));
        }
        let truncation = self.truncation(context, default_side)?;
        // An adapter that was unloaded since admission must fail, and not become the base model.
        let base_names = &context.settings.served_model_names;
        let is_adapter = |name: &String| !name.is_empty() && !base_names.contains(name);
        let params = Params {
            cache_salt: self.cache_salt.unwrap_or_default(),
            replica: self.data_parallel_rank,
            adapter: self.model.filter(is_adapter),
            priority,
            tenant: context.tenant.0,
            budget: context.budget.clone(),
            ..Params::default()
        };
        Ok(ValidatedBase {
            params,
            request_id: self.request_id,
            truncation,
        })
    }

    fn truncation(
        &self,
        context: &mut RequestContext,
        default_side: TruncationSide,
    ) -> Result<Option<TruncationParams>> {
        let max_model_len = context.engine.max_model_len();
        let max_tokens = match self.truncate_prompt_tokens {
            None => {
                if self.truncation_side.is_some() {
                    context.ignored.push("truncation_side");
                }
                return Ok(None);
            }
            Some(-1) => None,
            Some(count) if (1..=max_model_len as i64).contains(&count) => Some(count as usize),
            Some(count) => {
                let expected = format_args!("-1, or from 1 to {max_model_len}");
                return Err(ApiError::bad_value(
                    "truncate_prompt_tokens",
                    expected,
                    count,
                ));
            }
        };
        let side = self.truncation_side.unwrap_or(default_side);
        Ok(Some(TruncationParams { max_tokens, side }))
    }
}

impl TruncationParams {
    /// `room` is the number of tokens that fit.
    pub fn cut(self, room: usize) -> Truncation {
        Truncation {
            keep: self.max_tokens.unwrap_or(room),
            from_start: self.side == TruncationSide::Left,
        }
    }
}

/// Gives `None` for a prompt that is short enough.
pub fn truncate(tokens: &[u32], cut: Truncation) -> Option<Vec<u32>> {
    if tokens.len() <= cut.keep {
        None
    } else if cut.from_start {
        Some(tokens[tokens.len() - cut.keep..].to_vec())
    } else {
        Some(tokens[..cut.keep].to_vec())
    }
}
