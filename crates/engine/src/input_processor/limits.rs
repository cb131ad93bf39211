//! Limits on the size of one call, and what its queued requests are charged.

use config::{Invalid, within};

use crate::request::ValidatedParams;

/// Prompts times `n`, in one call.
pub const MAX_SEQUENCES: usize = 16_384;
/// Prompt tokens times `n`, in one call.
const MAX_PROMPT_TOKENS: usize = 1 << 25;
/// What a queued sequence takes besides its prompt.
const SEQUENCE_BYTES: usize = 256;
/// What a repetition penalty keeps for each token of a prompt.
const PENALTY_BYTES_PER_TOKEN: usize = 20;

/// Both numbers count each prompt `n` times.
#[derive(Clone, Copy)]
pub struct CallSize {
    pub num_sequences: usize,
    pub num_tokens: usize,
}

impl CallSize {
    pub fn validate(self, field: &str) -> Result<(), Invalid> {
        let Self {
            num_sequences,
            num_tokens,
        } = self;
        if num_sequences <= MAX_SEQUENCES && num_tokens <= MAX_PROMPT_TOKENS {
            return Ok(());
        }
        let expected = format!(
            "at most {MAX_SEQUENCES} sequences and {MAX_PROMPT_TOKENS} tokens, counting each n \
             times"
        );
        let found = format!("{num_sequences} sequences and {num_tokens} tokens");
        Err(Invalid::value(field, expected, found))
    }

    pub fn charge(self, field: &str, params: &ValidatedParams) -> Result<(), Invalid> {
        let mut bytes_per_token = size_of::<u32>();
        if params.has_repetition_penalty() {
            bytes_per_token += PENALTY_BYTES_PER_TOKEN;
        }
        let bytes = self.num_sequences * SEQUENCE_BYTES + self.num_tokens * bytes_per_token;
        params
            .budget
            .charge(bytes)
            .map_err(|error| Invalid::new(field, error.message))
    }
}

/// Checks that an optional count is from `min` to `max`.
pub fn validate_count(
    field: &str,
    value: Option<i64>,
    min: usize,
    max: usize,
) -> Result<Option<usize>, Invalid> {
    let Some(value) = value else {
        return Ok(None);
    };
    Ok(Some(within(field, value, min as i64, max as i64)? as usize))
}
