//! Sampling parameters, and their ranges.

use budget::Budget;
use ops::{Penalties, Sampling};
use text::{Constraint, Thinking};

use crate::{Invalid, within};

pub const MAX_STOPS: usize = 256;
pub const MAX_STOP_BYTES: usize = 1024;

/// vLLM's sampling parameters, unchecked. `None` takes the model's default.
#[derive(Clone, Debug, Default)]
pub struct Params {
    /// The data-parallel replica that must run the request.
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
    /// Words that the output must not have.
    pub bad_words: Vec<String>,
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
    /// The structured output constraint, and the name of the request field that set it.
    pub constraint: Option<(String, Constraint)>,
    /// Set for a reasoning model. The constraint then applies only after the reasoning.
    pub thinking: Option<Thinking>,
    /// The text that marks reasoning and tool calls. Its tokens are shown even if they are special.
    pub markers: String,
    /// The name of a LoRA adapter.
    pub adapter: Option<String>,
    /// Lower values are scheduled first.
    pub priority: i64,
    /// What its grammar, its prompts and its outputs are charged to.
    pub budget: Budget,
}

impl Params {
    /// Validates the sampling parameters, with `defaults` for those that are unset.
    pub fn distribution(&self, defaults: &Self) -> Result<(Sampling, Penalties), Invalid> {
        macro_rules! read {
            ($field:ident, $neutral:expr, $min:expr, $max:expr) => {
                within(
                    stringify!($field),
                    self.$field.or(defaults.$field).unwrap_or($neutral),
                    $min,
                    $max,
                )?
            };
            ($field:ident, $neutral:expr, above 0 to $max:expr) => {
                match self.$field.or(defaults.$field).unwrap_or($neutral) {
                    value if value > 0.0 && value <= $max => (value as f32).max(f32::MIN_POSITIVE),
                    value => {
                        return Err(Invalid::value(
                            stringify!($field),
                            format_args!("above 0 and at most {}", $max),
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
